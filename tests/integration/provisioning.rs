//! What a driver's controller is asked to create, expand and delete.

use nodeplug::rpc::Code;
use nodeplug::rpc::protos::csi::{
    CONTROLLER_GET_CAPABILITIES, CONTROLLER_PUBLISH_VOLUME, CREATE_VOLUME, DELETE_VOLUME, Mode,
};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const FAST: &str = "storageClassName: fast";

fn host_with(flags: &[&str], traits: Traits, class_fields: &str) -> (Host, Driver) {
    let host = Host::running(flags);
    let driver = host.plug_driver(traits);
    host.apply(&class("fast", class_fields)).succeeds();
    (host, driver)
}

#[test]
fn a_volume_is_created_as_its_class_says_and_deleted_with_its_claim() {
    let parameters = "type: ssd, csi.storage.k8s.io/fstype: xfs, \
        csi.storage.k8s.io/provisioner-secret-name: '${pvc.name}-key', csi.storage.k8s.io/provisioner-secret-namespace: '${pvc.namespace}', \
        csi.storage.k8s.io/secret-name: \"${pvc.annotations['key']}\", csi.storage.k8s.io/secret-namespace: '${pv.name}'";
    let (host, driver) =
        host_with(&[], Traits::default(), &format!("mountOptions: [noatime], parameters: {{{parameters}}}"));
    let manifest =
        claim("team/data", "1.1Gi", &format!("{FAST}, accessModes: [ReadOnlyMany, ReadWriteOnce]"));
    host.apply(&manifest).succeeds();
    host.claim_says("team/data", "it needs the claim's annotation key");
    host.apply(&manifest.replace("metadata: {", "metadata: {annotations: {key: mine}, ")).succeeds();
    host.claim_says("team/data", "there is no secret team/data-key");
    host.apply(&secret("team/data-key", "hunter2")).succeeds();

    let volume = host.bound("team/data");
    let name = format!("pvc-{}", host.object("pvc", "team/data")["metadata"]["uid"].as_str().unwrap());
    let [request] = &driver.requests(&CREATE_VOLUME)[..] else { panic!("{}", driver.calls()) };
    let modes: Vec<_> = request.volume_capabilities.iter().map(|it| it.access_mode.mode.unwrap()).collect();
    assert_eq!(modes, [Mode::MULTI_NODE_READER_ONLY, Mode::SINGLE_NODE_MULTI_WRITER]);
    let (mount, topology) = (&request.volume_capabilities[0].mount, &request.accessibility_requirements);
    assert_eq!(
        json!([
            request.name,
            request.capacity_range.required_bytes,
            mount.fs_type,
            mount.mount_flags,
            request.secrets
        ]),
        json!([name, 1_181_116_007, "xfs", ["noatime"], {"password": "hunter2"}])
    );
    assert_eq!(
        json!([request.parameters, topology.requisite[0].segments, topology.preferred[0].segments]),
        json!([
            {"type": "ssd", "csi.storage.k8s.io/pvc/name": "data", "csi.storage.k8s.io/pvc/namespace": "team", "csi.storage.k8s.io/pv/name": name},
            {"zone": "a"}, {"zone": "a"},
        ])
    );
    let spec = &volume["spec"];
    assert_eq!(
        json!([
            spec["csi"]["nodeStageSecretRef"],
            spec["csi"]["volumeAttributes"],
            spec["mountOptions"],
            spec["nodeAffinity"]["required"]
        ]),
        json!([
            {"name": "mine", "namespace": name}, {"share": "one"}, ["noatime"],
            {"nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}]},
        ])
    );

    host.text(&["delete", "sc", "fast", "--force"]);
    assert_eq!(host.cli(&["delete", "pvc", "team/data"]).stderr, "");
    assert_eq!(driver.requests(&DELETE_VOLUME)[0].secrets["password"], "hunter2");
    assert_eq!((host.get("pv").len(), driver.volumes().len()), (0, 0));
    assert_eq!(driver.requests(&CONTROLLER_GET_CAPABILITIES).len(), 1);
}

#[test]
fn only_the_deletion_of_its_claim_deletes_storage() {
    let (host, driver) = host_with(&[], Traits::default(), "reclaimPolicy: Retain");
    host.apply(&claim("data", "1Gi", FAST)).succeeds();
    let mut volume = host.bound("data");
    let name = volume["metadata"]["name"].as_str().unwrap().to_owned();
    host.text(&["delete", "pvc", "data"]);
    assert_mentions(host.cli(&["delete", "pv", &name]).stderr, &["the storage of the pv", "stays"]);

    // As from a cluster, in which its claim may live on.
    volume["spec"]["persistentVolumeReclaimPolicy"] = "Delete".into();
    host.apply(&volume.to_string()).succeeds();
    assert_eq!(host.phases("pv"), format!("{name}=Released"));
    host.text(&["delete", "pv", &name]);

    volume["spec"]["claimRef"] = Value::Null;
    let twin = host.volume("twin", "1Gi", &format!("csi: {{driver: {DRIVER}, volumeHandle: {name}}}"));
    host.apply(&format!("{twin}{}{volume}", claim("again", "1Gi", FAST))).succeeds();
    assert_mentions(host.cli(&["delete", "pvc", "again"]).stderr, &["the pv twin has the same volumeHandle"]);
    assert_eq!(driver.calls(), "Create");

    host.text(&["delete", "pv", "twin", &name]);
    assert_eq!((driver.calls(), host.phases("pv")), ("Delete".into(), String::new()));
}

#[test]
fn storage_that_came_from_a_cluster_is_deleted_only_once_it_is_taken_over() {
    let (host, driver) = host_with(&[], Traits::default(), "reclaimPolicy: Retain");
    host.apply(&claim("data", "1Gi", FAST)).succeeds();
    let mut volume = host.bound("data");
    let name = volume["metadata"]["name"].as_str().unwrap().to_owned();
    host.text(&["delete", "pvc", "data"]);
    host.text(&["delete", "pv", &name]);

    volume["metadata"]["resourceVersion"] = "420".into();
    volume["spec"]["persistentVolumeReclaimPolicy"] = "Delete".into();
    volume["spec"]["claimRef"] = Value::Null;
    host.apply(&format!("{}{volume}", claim("again", "1Gi", FAST))).succeeds();
    assert_mentions(host.cli(&["delete", "pvc", "again"]).stderr, &["keeps its data", "came from a cluster"]);
    assert_eq!(driver.calls(), "Create");

    let mut volume = host.object("pv", &name);
    volume["metadata"]["annotations"]["nodeplug.local/imported"] = "no".into();
    host.apply(&volume.to_string()).succeeds();
    host.text(&["delete", "pv", &name]);
    assert_eq!(driver.calls(), "Delete");
}

#[test]
fn a_drivers_error_is_shown_without_secrets_and_retried() {
    let names =
        "parameters: {csi.storage.k8s.io/secret-name: key, csi.storage.k8s.io/secret-namespace: default}";
    let (host, driver) = host_with(&[], Traits::default(), names);
    driver.upset("CreateVolume", Moment::Before, Fault::Fail(Code::INVALID_ARGUMENT));
    host.apply(&(secret("key", r#""hunter2\nswordfish""#) + &claim("data", "1Gi", FAST))).succeeds();
    driver.await_faults(3);
    host.claim_says("data", "with the password ******");
    host.cli(&["acquire", "db", "--volume=data:/data", "--wait"])
        .fails(1, &["CreateVolume failed", "check its log"]);
    assert_eq!(host.events("ClaimFailed").len(), 1);
    driver.mend();
    let handle = host.bound("data")["spec"]["csi"]["volumeHandle"].clone();

    driver.upset("DeleteVolume", Moment::Before, Fault::Fail(Code::INTERNAL));
    assert_mentions(host.cli(&["delete", "pvc", "data"]).stderr, &["is retried", "DeleteVolume failed"]);
    assert_mentions(host.text(&["get", "pv"]), &["Terminating"]);
    assert_mentions(host.text(&["status"]), &["cannot delete its storage yet"]);
    let rescue = host.volume("rescue", "1Gi", &format!("csi: {{driver: {DRIVER}, volumeHandle: {handle}}}"));
    host.apply(&rescue).fails(1, &["that storage is being deleted", "--force"]);
    driver.mend();
    eventually(|| host.get("pv"), Vec::is_empty);
    assert!(!host.daemon().output().contains("hunter2"));
}

#[test]
fn a_claim_that_is_deleted_during_a_call_leaves_no_volume_even_across_a_stop() {
    let (mut host, driver) = host_with(&[], Traits::default(), "");
    driver.upset("CreateVolume", Moment::Before, Fault::Hang);
    host.apply(&claim("data", "1Gi", FAST)).succeeds();
    driver.await_faults(1);
    assert_mentions(host.cli(&["delete", "pvc", "data"]).stderr, &["once its driver has said"]);
    host.apply(&claim("data", "1Gi", FAST)).fails(1, &["it is being deleted"]);
    host.daemon().signal(Signal::TERM);
    assert_eq!(host.daemon.take().unwrap().exit_code(), Some(0));
    driver.mend();
    eventually(|| driver.volumes(), |volumes| volumes.len() == 1);

    host.start();
    eventually(|| driver.volumes(), Vec::is_empty);
    eventually(|| host.phases("pvc") + &host.phases("pv"), String::is_empty);
}

#[test]
fn an_error_after_an_open_outcome_does_not_settle_it() {
    let (host, driver) = host_with(&[], Traits::default(), "");
    driver.upset("CreateVolume", Moment::After, Fault::Fail(Code::UNAVAILABLE));
    host.apply(&claim("data", "1Gi", FAST)).succeeds();
    driver.await_faults(1);
    driver.upset("CreateVolume", Moment::Before, Fault::Fail(Code::RESOURCE_EXHAUSTED));
    driver.await_faults(2);
    host.cli(&["delete", "sc", "fast", "--force"]).fails(1, &["the pvc data, whose driver has not answered"]);
    host.text(&["delete", "pvc", "data"]);
    driver.mend();
    eventually(|| driver.volumes(), Vec::is_empty);
}

#[test]
fn an_attachment_that_may_have_been_made_is_undone_however_long_that_takes() {
    let (host, driver) = host_with(&[], Traits::default(), "");
    host.apply(&claim("data", "1Gi", FAST)).succeeds();
    driver.upset("ControllerPublishVolume", Moment::After, Fault::Fail(Code::INTERNAL));
    driver.upset("ControllerUnpublishVolume", Moment::Before, Fault::Fail(Code::INTERNAL));
    host.cli(&["acquire", "db", "--volume=data:/data"]).fails(1, &["ControllerPublishVolume failed"]);
    assert_mentions(host.text(&["status"]), &["grant db: "]);
    driver.mend();
    driver.await_idle();
    host.holds_nothing();
}

#[test]
fn two_requests_that_keep_failing_both_back_off() {
    let (host, driver) = host_with(&[], Traits::default(), "");
    host.apply(&claim("data", "1Gi", &format!("{FAST}, accessModes: [ReadWriteOncePod]"))).succeeds();
    host.bound("data");
    driver.upset("ControllerPublishVolume", Moment::Before, Fault::Fail(Code::UNAVAILABLE));
    let clients = ["a", "b"].map(|name| host.spawn(&["acquire", name, "--volume=data:/data", "--wait=1s"]));
    assert_eq!(clients.map(|mut client| client.exit_code()), [Some(1); 2]);
    assert!((1..=10).contains(&driver.requests(&CONTROLLER_PUBLISH_VOLUME).len()));
}

#[test]
fn a_volume_that_is_too_small_is_deleted_and_one_of_unknown_size_is_taken() {
    let (host, driver) = host_with(
        &["--initial-backoff=1h", "--max-backoff=1h"],
        Traits::default(),
        "parameters: {size: '1024'}",
    );
    host.apply(
        &(class("vague", "parameters: {size: '0'}")
            + &claim("a", "1Gi", FAST)
            + &claim("b", "1G", "storageClassName: vague")),
    )
    .succeeds();
    host.claim_says("a", "made a volume of 1Ki when asked for 1Gi");
    assert_eq!(host.bound("b")["spec"]["capacity"]["storage"], "1G");
    assert_eq!(driver.volumes().len(), 1);
}

#[test]
fn each_claim_needs_room_for_itself_by_the_largest_volume_if_the_driver_has_one() {
    let tracking = format!(
        "{{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {{name: {DRIVER}}}, spec: {{storageCapacity: true}}}}\n---\n"
    );
    let thick = Traits { room: 3 << 30, ..Traits::default() };
    let thin = Traits { room: 1 << 20, largest_volume: Some(2 << 30), ..Traits::default() };
    for (traits, room) in [(thick, "1.0Gi"), (thin, "2.0Gi")] {
        let (host, driver) = host_with(&[], traits, "");
        host.apply(&(tracking.clone() + &claim("fits", "2Gi", FAST))).succeeds();
        host.bound("fits");
        host.apply(&claim("large", "3Gi", FAST)).succeeds();
        host.claim_says("large", &format!("has room for {room}, and 3.0Gi is needed"));
        assert_eq!(driver.calls(), "Create");
    }
}

#[test]
fn storage_that_the_driver_cannot_find_is_not_taken_for_deleted() {
    let (host, driver) = host_with(&[], Traits::default(), "");
    host.apply(&claim("data", "1Gi", FAST)).succeeds();
    let name = host.bound("data")["metadata"]["name"].as_str().unwrap().to_owned();
    driver.upset("DeleteVolume", Moment::Before, Fault::Fail(Code::NOT_FOUND));
    assert_mentions(host.cli(&["delete", "pvc", "data"]).stderr, &["DeleteVolume failed", "--force"]);
    driver.await_faults(3);
    assert_eq!(host.get("pv").len(), 1);
    eventually(|| host.cli(&["delete", "pv", &name, "--force"]), |run| run.code == Some(0));
    assert_eq!((host.get("pv").len(), driver.volumes().len()), (0, 1));
}

#[test]
fn a_topology_counts_only_from_a_driver_that_announces_one() {
    let (host, _driver) = host_with(&[], Traits { has_topology: false, ..Traits::default() }, "");
    host.apply(&claim("data", "1Gi", FAST)).succeeds();
    assert_eq!(host.bound("data")["spec"].get("nodeAffinity"), None);
}

#[test]
fn a_drivers_default_file_system_serves_a_class_that_names_none() {
    let (host, driver) = host_with(&[&format!("--default-fstype={DRIVER}=ext4")], Traits::default(), "");
    host.apply(&class("own", "parameters: {csi.storage.k8s.io/fstype: xfs}")).succeeds();
    for (name, more, fs_type) in [
        ("plain", FAST, json!("ext4")),
        ("own", "storageClassName: own", json!("xfs")),
        ("raw", "storageClassName: fast, volumeMode: Block", Value::Null),
    ] {
        host.apply(&claim(name, "1Gi", more)).succeeds();
        assert_eq!(host.bound(name)["spec"]["csi"]["fsType"], fs_type, "{name}");
        let asked = driver.requests(&CREATE_VOLUME).pop().unwrap();
        assert_eq!(asked.volume_capabilities[0].mount.fs_type, fs_type.as_str().unwrap_or_default());
    }
}

#[test]
fn the_old_names_of_the_secret_parameters_count() {
    let uses = ["Provisioner", "ControllerPublish", "NodeStage", "NodePublish"];
    let parameters = uses.map(|it| format!("csi{it}SecretName: key, csi{it}SecretNamespace: team"));
    let (host, driver) =
        host_with(&[], Traits::default(), &format!("parameters: {{{}}}", parameters.join(", ")));
    host.apply(&(secret("team/key", "hunter2") + &claim("data", "1Gi", FAST))).succeeds();
    let volume = host.bound("data");
    assert_eq!(driver.requests(&CREATE_VOLUME)[0].secrets["password"], "hunter2");
    for field in ["controllerPublishSecretRef", "nodeStageSecretRef", "nodePublishSecretRef"] {
        assert_eq!(volume["spec"]["csi"][field], json!({ "name": "key", "namespace": "team" }));
    }
}

#[test]
fn a_class_with_a_wrong_parameter_is_taken_with_a_warning_and_provisions_nothing() {
    let host = Host::running(&[]);
    let driver = host.plug_driver(Traits::default());
    let cases = [
        ("csi.storage.k8s.io/fsType: ext4", "did you mean fstype?"),
        ("csi.storage.k8s.io/node-stage-secret-name: key", "give both"),
        (
            "csi.storage.k8s.io/secret-name: a, csi.storage.k8s.io/secret-namespace: '${pvc.name}'",
            "cannot be filled in",
        ),
        ("csi.storage.k8s.io/node-stage-secret-name: a, csiNodeStageSecretName: a", "an old name"),
    ];
    for (number, (parameters, cause)) in cases.into_iter().enumerate() {
        let name = format!("c{number}");
        let class = class(&name, &format!("parameters: {{{parameters}}}"));
        host.apply(&(class + &claim(&name, "1Gi", &format!("storageClassName: {name}"))))
            .fails(0, &["warning", "it can provision nothing", cause]);
        host.claim_says(&name, cause);
    }
    assert_eq!(driver.calls(), "");
}

#[test]
fn a_controller_may_be_another_process() {
    let mut host = Host::running(&[]);
    let socket = host.scratch("controller.sock");
    let mut driver =
        host.plug_driver(Traits { controller_socket: Some(socket.clone()), ..Traits::default() });
    host.apply(&(class("fast", "") + &claim("data", "1Gi", FAST))).succeeds();
    host.claim_says("data", &format!("give the daemon --controller-endpoint={DRIVER}=SOCKET"));
    let flag =
        |socket: &std::path::Path| format!("--controller-endpoint={DRIVER}=unix://{}", socket.display());
    host.start_with(&[&flag(&host.scratch("nothing.sock"))]);
    host.claim_says("data", "nothing.sock");

    host.start_with(&[&flag(&socket)]);
    host.bound("data");
    driver.restart_controller();
    host.text(&["delete", "pvc", "data"]);
    eventually(|| driver.volumes(), Vec::is_empty);
}

#[test]
fn a_claim_grows_if_its_class_allows_and_a_refused_growth_can_be_taken_back() {
    let (host, driver) = host_with(&[], Traits { node: vec![1], ..Traits::default() }, "");
    let sized = |size| claim("data", size, FAST);
    host.apply(&sized("1Gi")).succeeds();
    host.bound("data");
    host.apply(&sized("2Gi")).fails(1, &["set allowVolumeExpansion"]);
    host.apply(&(sized("2Gi") + &class("fast", "allowVolumeExpansion: true"))).succeeds();
    eventually(|| host.events("ClaimResized"), |events| events.len() == 1 && events[0]["capacity"] == "2Gi");
    assert_eq!(
        (driver.volumes()[0].bytes, &host.bound("data")["spec"]["capacity"]["storage"]),
        (2 << 30, &json!("2Gi"))
    );

    driver.upset("ControllerExpandVolume", Moment::Before, Fault::Fail(Code::OUT_OF_RANGE));
    host.apply(&sized("1Ei")).succeeds();
    assert_eq!(host.claim_says("data", "cannot grow it to 1Ei yet")["status"]["capacity"]["storage"], "2Gi");
    host.apply(&sized("2Gi")).succeeds();
    assert_mentions(host.text(&["status"]), &["Nothing needs attention"]);
}

#[test]
fn a_mount_that_the_host_cannot_see_fails_the_grant_and_is_undone() {
    let (host, driver) = host_with(&[], Traits::default(), "");
    host.apply(&claim("data", "1Gi", FAST)).succeeds();
    host.cli(&["acquire", "db", "--volume=data:/data"]).fails(1, &["the host sees no mount at", "rshared"]);
    assert_eq!(
        driver.calls(),
        "Create ControllerPublish NodeStage NodePublish NodeUnpublish NodeUnstage ControllerUnpublish"
    );
    host.holds_nothing();
    driver.await_idle();
    assert!(driver.storage(&host.bound("data")).is_dir() && mounts_under(&host.root).is_empty());
    assert_eq!(driver.overlaps(), 0);
}
