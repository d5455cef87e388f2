//! The cluster's volumes. Its controller binds them, and the tests play its provisioner and its resizer.

use std::fs;

use nodeplug::rpc::protos::csi::{CREATE_VOLUME, NODE_EXPAND_VOLUME, NODE_STAGE_VOLUME};
use serde_json::{Value, json};

use super::plane::Plane;
use crate::machine::{DATA, acquire, is_clean};
use crate::support::*;

const CLAIMS: &str = "/api/v1/namespaces/default/persistentvolumeclaims";
const LATE: &str = "storageClassName: late";
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

fn late_class() -> String {
    class("late", "volumeBindingMode: WaitForFirstConsumer, allowVolumeExpansion: true")
}

/// The nodes whose finalizers it has.
fn users(claim: &Value) -> Vec<&str> {
    items(&claim["metadata"]["finalizers"])
        .iter()
        .filter_map(|it| it.as_str()?.strip_suffix(".nodeplug.local/in-use"))
        .collect()
}

/// Starts an `acquire` on each host at once, and returns the winner and the loser's error.
#[track_caller]
fn race<'a>(hosts: &'a [Host; 2], claims: [&str; 2]) -> (&'a Host, String) {
    let mut clients =
        [0, 1].map(|it| hosts[it].spawn(&["acquire", "job", &format!("--volume={}:/data", claims[it])]));
    let codes = clients.each_mut().map(Process::exit_code);
    let winner = usize::from(codes[1] == Some(0));
    assert_eq!([codes[winner], codes[1 - winner]], [Some(0), Some(1)], "{}", clients[winner].output());
    (&hosts[winner], clients[1 - winner].output())
}

#[test]
fn of_two_daemons_one_gets_the_volume() {
    let plane = Plane::start();
    let (hosts, admin) = (["n1", "n2"].map(|node| plane.host(node, &[])), plane.admin());
    let volume = |name: &str, more: &str| {
        fs::create_dir_all(hosts[0].scratch("disks").join(name)).unwrap();
        hosts[0].volume(name, "1Gi", &format!("{LATE}, {more}"))
    };
    plane.apply(&late_class().replace(DRIVER, "kubernetes.io/no-provisioner"));
    for round in 0..3 {
        let [ours, theirs, name] = ["a", "b", "v"].map(|it| format!("{it}{round}"));
        plane.apply(&(volume(&name, "") + &claim(&ours, "1Gi", LATE) + &claim(&theirs, "1Gi", LATE)));
        hosts.iter().for_each(|host| drop(eventually(|| host.phases("pv"), |it| it.contains("Available"))));
        let (winner, error) = race(&hosts, [&ours, &theirs]);
        assert_mentions(error, &["no free pv suits it"]);
        let bound = winner.grant_is("job", "Ready")["volumes"][0]["claim"].as_str().unwrap().to_owned();
        assert_eq!(
            admin.get(&format!("/api/v1/persistentvolumes/{name}"))["spec"]["claimRef"]["name"],
            bound
        );
        winner.text(&["release", "job"]);
        for it in [&ours, &theirs] {
            plane.shows(&format!("{CLAIMS}/{it}"), |claim| users(claim).is_empty());
        }

        let (winner, error) = race(&hosts, [&bound, &bound]);
        assert_mentions(error, &["is in use on the node"]);
        winner.text(&["release", "job"]);
    }

    let [first, second] = &hosts;
    let many = "accessModes: [ReadWriteMany]";
    plane.apply(
        &(volume("one", "")
            + &claim("data", "1Gi", LATE)
            + &volume("many", many)
            + &claim("shared", "1Gi", &format!("{LATE}, {many}"))),
    );
    first.text(&["acquire", "db", DATA, "--volume=shared:/shared"]);
    second.text(&["acquire", "reader", "--volume=shared:/shared"]);
    let mut waiting = second.spawn(&["acquire", "db", DATA, "--wait"]);
    second.grant("db", |it| it["reason"].as_str().is_some_and(|it| it.contains("on the node n1")));
    first.text(&["release", "db"]);
    assert_eq!(waiting.exit_code(), Some(0));

    // The cluster's own protection goes at once, since no pod has the claim.
    let data = format!("{CLAIMS}/data");
    admin.delete(&data);
    plane.shows(&data, |it| it["metadata"]["finalizers"] == json!(["n2.nodeplug.local/in-use"]));
    second.text(&["release", "db"]);
    plane.shows(&data, Value::is_null);
    first.apply(&late_class()).fails(1, &["use kubectl"]);
    first.cli(&["delete", "pvc", "shared"]).fails(1, &["use kubectl"]);
}

#[test]
fn a_volume_is_provisioned_by_the_cluster_and_mounted_here() {
    let mut plane = Plane::start();
    let (mut host, admin, data) = (plane.host("n1", &[]), plane.admin(), format!("{CLAIMS}/data"));
    let driver = host.plug_driver(Traits { mounts: true, ..Traits::default() });
    plane.apply(&(late_class() + &claim("data", "1Gi", LATE) + &secret("key", "hunter2")));
    let is_selected = |claim: &Value| claim["metadata"]["annotations"][SELECTED_NODE] == "n1";
    let mut refused = host.spawn(&["acquire", "db", DATA]);
    plane.shows(&data, is_selected);
    admin.patch(&data, json!({ "metadata": { "annotations": { SELECTED_NODE: null } } }));
    assert_eq!(refused.exit_code(), Some(1));
    assert_mentions(refused.output(), &["cannot make a volume on this node", "kubectl describe pvc"]);

    let mut client = host.spawn(&["acquire", "db", DATA, "--wait"]);
    let uid = plane.shows(&data, is_selected)["metadata"]["uid"].take();
    let source = format!(
        "csi: {{driver: {DRIVER}, volumeHandle: disk, nodeStageSecretRef: {{namespace: default, name: key}}}}"
    );
    driver.set_volume("disk", 1 << 30);
    plane.apply(&host.volume(
        "made",
        "1Gi",
        &format!("{LATE}, {source}, claimRef: {{namespace: default, name: data, uid: {uid}}}"),
    ));
    host.grant("db", |it| {
        it["reason"].as_str().is_some_and(|it| it.contains("secrets") && it.contains("rbac.yaml"))
    });
    Run::of(&mut plane.kubectl("create rolebinding s --clusterrole=nodeplug-secrets --group=nodeplug:nodes"))
        .succeeds();
    assert_eq!(client.exit_code(), Some(0));
    let path = acquire(&host, "db", &[DATA]);
    assert_eq!((mounts_under(&path).len(), users(&admin.get(&data))), (1, vec!["n1"]));
    assert_eq!(driver.requests(&NODE_STAGE_VOLUME)[0].secrets["password"], "hunter2");
    assert!(driver.requests(&CREATE_VOLUME).is_empty() && driver.volumes()[0].is_attached);

    let larger = json!({ "storage": "2Gi" });
    admin.patch(&data, json!({ "spec": { "resources": { "requests": larger } } }));
    admin.patch("/api/v1/persistentvolumes/made", json!({ "spec": { "capacity": larger } }));
    driver.set_volume("disk", 2 << 30);
    let pending = json!([{ "type": "FileSystemResizePending", "status": "True" }]);
    admin.patch(&format!("{data}/status"), json!({ "status": { "conditions": pending } }));
    plane.shows(&data, |it| it["status"]["capacity"] == larger && it["status"]["conditions"].is_null());
    assert_eq!(driver.requests(&NODE_EXPAND_VOLUME)[0].capacity_range.required_bytes, 2 << 30);

    // A restart keeps the finalizer, and a release needs no API server.
    host.start();
    acquire(&host, "second", &[DATA, "--wait"]);
    plane.kill_server();
    host.text(&["release", "db"]);
    host.text(&["release", "second"]);
    is_clean(&host, &driver);
    host.start();
    plane.start_server();
    plane.shows(&data, |it| it.is_object() && users(it).is_empty());
}

#[test]
fn a_driver_that_cannot_attach_here_is_refused() {
    let plane = Plane::start();
    let host = plane.host("n1", &[]);
    let controller_socket = Some(host.scratch("controller.sock"));
    let driver = host.plug_driver(Traits {
        mounts: true,
        controller: vec![1],
        controller_socket,
        ..Traits::default()
    });
    driver.set_volume("disk", 1 << 30);
    let objects = [
        host.volume("disk", "1Gi", &format!("csi: {{driver: {DRIVER}, volumeHandle: disk}}")),
        claim("data", "1Gi", "volumeName: disk"),
        host.volume("old", "1Gi", "csi: null, nfs: {server: nfs.invalid, path: /}"),
        claim("old", "1Gi", "volumeName: old"),
    ];
    plane.apply(&objects.concat());
    host.cli(&["acquire", "db", DATA, "--wait"])
        .fails(1, &["no controller service", "--controller-endpoint", "attachRequired"]);
    host.cli(&["acquire", "db", "--volume=old:/data"]).fails(1, &["not a csi, local or hostPath"]);
    plane.shows(&format!("{CLAIMS}/data"), |it| users(it).is_empty());

    plane.apply(&format!("{{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {{name: {DRIVER}}}, spec: {{attachRequired: false}}}}"));
    eventually(|| host.get("csidriver").len(), |count| *count == 1);
    acquire(&host, "db", &[DATA]);
    host.text(&["release", "db"]);
    is_clean(&host, &driver);
}

/// The claim `data` of 1Gi, bound to the driver's volume `disk`.
fn add_bound_claim(plane: &Plane, host: &Host, mode: &str) {
    let common = format!("{LATE}, accessModes: [{mode}]");
    let volume =
        host.volume("disk", "1Gi", &format!("{common}, csi: {{driver: {DRIVER}, volumeHandle: disk}}"));
    plane.apply(&(late_class() + &volume + &claim("data", "1Gi", &format!("{common}, volumeName: disk"))));
    plane.shows(&format!("{CLAIMS}/data"), |it| it["status"]["phase"] == "Bound");
}

/// Raises the request, and does what the resizer does before it leaves the rest to a node.
fn resize(plane: &Plane, drivers: &[&Driver], gibibytes: i64) {
    let (admin, size) = (plane.admin(), json!({ "storage": format!("{gibibytes}Gi") }));
    admin.patch(&format!("{CLAIMS}/data"), json!({ "spec": { "resources": { "requests": size } } }));
    drivers.iter().for_each(|driver| driver.set_volume("disk", gibibytes << 30));
    admin.patch("/api/v1/persistentvolumes/disk", json!({ "spec": { "capacity": size } }));
    let status = json!({
        "allocatedResources": size,
        "allocatedResourceStatuses": { "storage": "NodeResizePending" },
        "conditions": [{ "type": "FileSystemResizePending", "status": "True" }],
    });
    admin.patch(&format!("{CLAIMS}/data/status"), json!({ "status": status }));
}

#[track_caller]
fn has_grown(plane: &Plane, size: &str) {
    plane.shows(&format!("{CLAIMS}/data"), |it| {
        let status = &it["status"];
        status["capacity"]["storage"] == size
            && status["conditions"].is_null()
            && status["allocatedResourceStatuses"].is_null()
    });
}

#[test]
fn a_claim_that_is_raised_again_first_finishes_its_growth() {
    let plane = Plane::start();
    let host = plane.host("n1", &[]);
    let driver = host.plug_driver(Traits { mounts: true, ..Traits::default() });
    add_bound_claim(&plane, &host, "ReadWriteOnce");
    resize(&plane, &[&driver], 2);
    let higher = json!({ "spec": { "resources": { "requests": { "storage": "3Gi" } } } });
    plane.admin().patch(&format!("{CLAIMS}/data"), higher);
    acquire(&host, "db", &[DATA, "--wait"]);
    has_grown(&plane, "2Gi");
    resize(&plane, &[&driver], 3);
    has_grown(&plane, "3Gi");
    let sizes =
        driver.requests(&NODE_EXPAND_VOLUME).into_iter().map(|it| it.capacity_range.required_bytes >> 30);
    assert_eq!(Vec::from_iter(sizes), [2, 3]);
}

#[test]
fn every_node_grows_a_shared_volume_unless_its_driver_needs_no_such_step() {
    let plane = Plane::start();
    let [quick, mut slow] = ["n1", "n2"].map(|node| plane.host(node, &[]));
    let drivers = [&quick, &slow].map(|host| host.plug_driver(Traits { mounts: true, ..Traits::default() }));
    add_bound_claim(&plane, &quick, "ReadWriteMany");
    for (host, driver) in [&quick, &slow].into_iter().zip(&drivers) {
        driver.set_volume("disk", 1 << 30);
        acquire(host, "db", &[DATA, "--wait"]);
    }
    slow.daemon = None;
    resize(&plane, &drivers.each_ref(), 2);
    has_grown(&plane, "2Gi");
    slow.start();
    eventually(|| drivers[1].volumes()[0].node_bytes, |bytes| *bytes == 2 << 30);

    let (admin, data, size) = (plane.admin(), format!("{CLAIMS}/data"), json!({ "storage": "3Gi" }));
    let annotations = json!({ "volume.kubernetes.io/node-expansion-not-required": "true" });
    admin.patch(
        &data,
        json!({ "metadata": { "annotations": annotations }, "spec": { "resources": { "requests": size } } }),
    );
    admin.patch(&format!("{data}/status"), json!({ "status": { "capacity": size } }));
    for (host, driver) in [&quick, &slow].into_iter().zip(&drivers) {
        eventually(|| host.object("pvc", "data"), |it| it["status"]["capacity"] == size);
        host.text(&["release", "db"]);
        assert_eq!(driver.requests(&NODE_EXPAND_VOLUME).len(), 1);
    }
}
