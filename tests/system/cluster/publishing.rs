//! Joining a cluster, and what is published there.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::plane::{Plane, STRANGERS_TOKEN, TOKEN, is_connected};
use crate::support::*;

const NODE: &str = "/api/v1/nodes/n1";
const CSI_NODE: &str = "/apis/storage.k8s.io/v1/csinodes/n1";
const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/n1";
const QUICK: &str = "--heartbeat-period=200ms";

#[track_caller]
fn has_gpus(plane: &Plane, capacity: &str, allocatable: &str) -> Value {
    plane.shows(NODE, |it| {
        it["status"]["capacity"][GPU] == capacity && it["status"]["allocatable"][GPU] == allocatable
    })
}

#[track_caller]
fn await_heartbeats(plane: &Plane, count: usize) {
    let beats =
        || plane.requests().iter().filter(|it| it.starts_with("patch") && it.contains("/leases/")).count();
    let before = beats();
    eventually(beats, |now| *now >= before + count);
}

#[test]
fn the_node_follows_the_plugins() {
    let plane = Plane::start();
    let (mut host, admin) = (plane.host("n1", &[QUICK, "--node-labels=rack=7"]), plane.admin());
    let (gpus, csi) =
        (host.plug("gpu", Fake::device(GPU, &["a", "b!"])), host.plug("csi", Fake::csi("id-1")));
    has_gpus(&plane, "2", "1");
    // The node controller takes its own taint off a Node that is ready.
    let taints = json!([{ "key": "nodeplug.local/no-pods", "effect": "NoSchedule" }]);
    let node =
        plane.shows(NODE, |it| it["spec"]["taints"] == taints && it["metadata"]["labels"]["zone"] == "a");
    let (labels, status) = (&node["metadata"]["labels"], &node["status"]);
    assert_eq!(
        json!([
            labels["rack"],
            labels["kubernetes.io/hostname"],
            status["allocatable"]["pods"],
            status["conditions"][0]["status"]
        ]),
        json!(["7", "n1", "0", "True"])
    );
    let entry = |id| json!([{ "name": "csi.example.com", "nodeID": id, "topologyKeys": ["zone"], "allocatable": { "count": 7 } }]);
    plane.shows(CSI_NODE, |it| it["spec"]["drivers"] == entry("id-1"));
    host.acquire("job", 1);
    let described = || Run::of(&mut plane.kubectl("describe node n1")).succeeds();
    eventually(described, |it| {
        it.contains("GrantAcquired") && it.contains("device b of example.com/gpu is unhealthy")
    });

    // Neither a restart nor a list that is the same writes anything.
    let writes =
        || plane.requests().iter().filter(|it| it.starts_with("patch") && it.contains("nodes/")).count();
    let before = writes();
    host.start();
    host.offers(GPU, &["a"]);
    gpus.offer(&["b!", "a"]);
    await_heartbeats(&plane, 30);
    assert_eq!(writes(), before);

    drop(csi);
    let csi = host.plug("csi-2", Fake::csi("id-2"));
    plane.shows(CSI_NODE, |it| it["spec"]["drivers"] == entry("id-2"));
    admin.delete(NODE);
    let uid = plane.shows(NODE, |it| it.is_object() && it["metadata"]["uid"] != node["metadata"]["uid"])["metadata"]["uid"].take();
    has_gpus(&plane, "2", "1");
    plane.shows(LEASE, |it| it["metadata"]["ownerReferences"][0]["uid"] == uid);
    plane.shows(CSI_NODE, |it| {
        it["metadata"]["ownerReferences"][0]["uid"] == uid && it["spec"]["drivers"] == entry("id-2")
    });

    admin.patch(NODE, json!({ "metadata": { "labels": { "theirs": "yes" } } }));
    drop((gpus, csi));
    has_gpus(&plane, "0", "0");
    plane.shows(NODE, |it| {
        it["metadata"]["labels"]["zone"].is_null() && it["metadata"]["labels"]["theirs"] == "yes"
    });
    plane.shows(CSI_NODE, |it| items(&it["spec"]["drivers"]).is_empty());
}

#[test]
fn a_node_that_another_maintains_is_left_alone() {
    let plane = Plane::start();
    let kubelets =
        json!({ "metadata": { "name": "k" }, "status": { "nodeInfo": { "kubeletVersion": "v1.34.3" } } });
    plane.admin().create("/api/v1/nodes", &kubelets);
    let intruder = Host::running(&plane.flags("k").each_ref().map(String::as_str));
    assert_mentions(
        &is_connected(&intruder, false)["error"],
        &["kubelet v1.34.3 maintains the Node k", "--node-name"],
    );
    let _plugin = intruder.plug("gpu", Fake::device(GPU, &["a"]));
    intruder.acquire("job", 1);
    intruder.cli(&["acquire", "other", "--claim=gpu"]).fails(1, &["has not joined", "kubelet"]);
    let requests = plane.requests();
    assert!(requests.iter().all(|it| it.starts_with("list") || it.starts_with("watch")), "{requests:?}");

    let (first, [kubeconfig, name]) = (plane.host("n1", &[QUICK]), plane.flags("n1"));
    let twin = Host::running(&[&kubeconfig, &name, QUICK]);
    assert_mentions(
        &is_connected(&twin, false)["error"],
        &["another daemon, on ", "holds the Lease of the Node n1"],
    );
    // For longer than the lease lasts.
    await_heartbeats(&plane, 25);
    assert_eq!([&first, &twin].map(|it| it.json(&["status"])["cluster"]["connected"].take()), [true, false]);
    drop(first);
    is_connected(&twin, true);
}

#[test]
fn every_kind_of_credentials_works() {
    let plane = Plane::start();
    let host =
        |node: &str, user| Host::running(&[&plane.kubeconfig(node, user), &format!("--node-name={node}")]);
    is_connected(&host("files", json!({ "client-certificate": "node.crt", "client-key": "node.key" })), true);
    let encoded = |file| Run::of(command("base64", &[]).arg(plane.file(file))).succeeds();
    let inline =
        json!({ "client-certificate-data": encoded("node.crt"), "client-key-data": encoded("node.key") });
    is_connected(&host("inline", inline), true);

    fs::write(plane.file("token"), "an-old-token\r\n").unwrap();
    let renewed = host("renewed", json!({ "tokenFile": "token" }));
    assert_mentions(&is_connected(&renewed, false)["error"], &["does not accept our credentials"]);
    fs::write(plane.file("token"), STRANGERS_TOKEN).unwrap();
    eventually(
        || renewed.text(&["status"]),
        |it| it.contains("\"stranger\" cannot list") && it.contains("rbac.yaml"),
    );
    renewed.cli(&["get", "pvc"]).fails(1, &["persistentvolumeclaims are not known"]);

    let script = r#"echo "$KUBERNETES_EXEC_INFO" >> "$RUNS"
        printf '{"apiVersion": "%s", "kind": "ExecCredential", "status": {"token": "%s", "expirationTimestamp": "%s"}}' \
            "$0" "$(cat "$1")" "$(date -u -d '1 second' +%FT%TZ)""#;
    let version = "client.authentication.k8s.io/v1";
    fs::write(plane.file("secret"), TOKEN).unwrap();
    let exec = json!({
        "apiVersion": version, "command": "sh", "args": ["-c", script, version, plane.file("secret")],
        "env": [{ "name": "RUNS", "value": plane.file("runs") }], "provideClusterInfo": true,
    });
    let mut by_plugin =
        Host::stopped(&[&plane.kubeconfig("exec", json!({ "exec": exec })), "--node-name=exec", QUICK]);
    by_plugin.daemon = Some(Process::spawn(
        by_plugin.command(&["serve"]).env("RUST_LOG", "trace,ureq_proto=trace"),
        &plane.file(""),
    ));
    let runs = eventually(
        || fs::read_to_string(plane.file("runs")).unwrap_or_default(),
        |it| it.lines().count() > 2,
    );
    assert_mentions(runs, &["\"interactive\":false", "https://127.0.0.1"]);
    is_connected(&by_plugin, true);
    let log = by_plugin.daemon().output();
    assert!(!log.contains(TOKEN) && !log.contains("Bearer") && !log.contains("HTTP/1.1"));

    assert_mentions(&is_connected(&host("nobody", json!({})), false)["error"], &["takes us for nobody"]);
    let mut config: Value = serde_json::from_slice(&fs::read(plane.file("admin")).unwrap()).unwrap();
    config["clusters"][0]["cluster"]["certificate-authority"] = "node.crt".into();
    fs::write(plane.file("distrust"), config.to_string()).unwrap();
    let wary = Host::running(&[&format!("--kubeconfig={}", plane.file("distrust").display())]);
    assert_mentions(
        &is_connected(&wary, false)["error"],
        &["invalid peer certificate", "certificate-authority"],
    );
}

#[test]
fn local_work_goes_on_through_an_outage_and_publishing_catches_up() {
    let mut plane = Plane::start();
    let mut host = plane.host("n1", &[QUICK, ANY_PORT, "--api-timeout=2s"]);
    let plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
    has_gpus(&plane, "1", "1");
    host.measures(&["nodeplug_cluster_up 1", "nodeplug_cluster_problems 0"]);

    plane.server().freeze();
    assert_mentions(&is_connected(&host, false)["error"], &["cannot reach the API server", "timeout"]);
    host.acquire("frozen", 1);
    plane.server().signal(Signal::CONT);
    is_connected(&host, true);

    plane.kill_server();
    is_connected(&host, false);
    assert_mentions(
        host.text(&["status"]),
        &["as the node n1, unavailable", "cluster: cannot reach the API server"],
    );
    host.measures(&["nodeplug_cluster_up 0"]);
    assert!(!host.events("ClusterUnavailable").is_empty() && !host.events("ClusterRecovered").is_empty());
    host.start();
    plugin.offer(&["a", "b", "c!"]);
    host.offers(GPU, &["a", "b"]);
    host.acquire("away", 1);
    host.cli(&["acquire", "db", "--volume=data:/data"]).fails(1, &["cannot reach the API server"]);

    plane.start_server();
    has_gpus(&plane, "3", "2");
    plane.shows("/api/v1/namespaces/default/events", |it| it.to_string().contains("grant away"));
    // More than a page, made while a daemon that has listed them is not looking.
    is_connected(&host, true);
    eventually(|| host.cli(&["get", "pv"]), |it| it.code == Some(0));
    host.daemon().freeze();
    plane.apply(&String::from_iter((0..300).map(|number| host.volume(&format!("v{number}"), "1Gi", ""))));
    plane.kill_server();
    plane.start_server();
    Run::of(&mut plane.kubectl("delete pv v0")).succeeds();
    host.daemon().signal(Signal::CONT);
    eventually(|| host.get("pv").len(), |count| *count == 299);
    host.start();
    eventually(|| host.cli(&["get", "pv"]).stdout.lines().count(), |lines| *lines == 300);
    assert!(plane.requests().iter().any(|it| it.contains("persistentvolumes?") && it.contains("continue=")));
    eventually(|| host.json(&["status"])["cluster"]["problems"].take(), |problems| *problems == json!([]));
}
