//! The Node does no harm to the cluster's DaemonSets, nor to tools that read every Node.

use serde_json::{Value, json};

use super::plane::{Plane, is_connected};
use crate::support::*;

const DAEMON_SETS: &str = "/apis/apps/v1/namespaces/default/daemonsets";
const PODS: &str = "/api/v1/namespaces/default/pods";
const NODE: &str = "/api/v1/nodes/n1";

fn template(image: &str, mut spec: Value, name: &str) -> Value {
    spec["containers"] = json!([{ "name": "it", "image": image }]);
    spec["tolerations"] = json!([{ "operator": "Exists" }]);
    json!({ "metadata": { "labels": { "app": name } }, "spec": spec })
}

/// Plays the kubelets of the other nodes until the rollout has ended, as `kubectl rollout status` judges that.
#[track_caller]
fn rolls_out(plane: &Plane, name: &str, generation: u32) {
    let admin = plane.admin();
    let step = || {
        for pod in items(&admin.get(PODS)["items"]) {
            let is_for_us = pod["spec"]["affinity"].to_string().contains("\"n1\"");
            if !is_for_us && pod["status"]["phase"] == "Pending" {
                let status =
                    json!({ "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] });
                let path = format!("{PODS}/{}/status", pod["metadata"]["name"].as_str().unwrap());
                admin.patch(&path, json!({ "status": status }));
            }
        }
        admin.get(&format!("{DAEMON_SETS}/{name}"))["status"].take()
    };
    eventually(step, |status| {
        let counts = ["desiredNumberScheduled", "updatedNumberScheduled", "numberAvailable"];
        status["observedGeneration"] == generation && counts.iter().all(|count| status[count] == 2)
    });
}

#[test]
fn the_rollout_of_a_daemon_set_that_tolerates_everything_ends() {
    let plane = Plane::start();
    let (_host, admin) = (plane.host("n1", &[]), plane.admin());
    let labels = json!({ "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64" });
    for name in ["worker-1", "worker-2"] {
        admin.create("/api/v1/nodes", &json!({ "metadata": { "name": name, "labels": labels } }));
    }
    plane.shows(NODE, |it| it["metadata"]["labels"]["nodeplug.local/no-pods"] == "true");
    let not_ours =
        json!([{ "matchExpressions": [{ "key": "nodeplug.local/no-pods", "operator": "DoesNotExist" }] }]);
    let required =
        json!({ "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": not_ours } });
    for (name, spec) in [
        ("by-os", json!({ "nodeSelector": { "kubernetes.io/os": "linux" } })),
        ("by-arch", json!({ "nodeSelector": { "kubernetes.io/arch": "amd64" } })),
        ("by-our-label", json!({ "affinity": { "nodeAffinity": required } })),
    ] {
        let first = json!({ "selector": { "matchLabels": { "app": name } }, "template": template("old", spec.clone(), name) });
        admin.create(DAEMON_SETS, &json!({ "metadata": { "name": name }, "spec": first }));
        rolls_out(&plane, name, 1);
        admin.patch(
            &format!("{DAEMON_SETS}/{name}"),
            json!({ "spec": { "template": template("new", spec, name) } }),
        );
        rolls_out(&plane, name, 2);
    }
}

#[test]
fn the_node_has_the_servers_version_and_loses_an_os_label_with_its_copy() {
    let plane = Plane::start();
    let [kubeconfig, name] = plane.flags("n1");
    let mut host = plane.host("n1", &["--node-labels=kubernetes.io/os=linux"]);
    let version = format!("{}+nodeplug", plane.admin().get("/version")["gitVersion"].as_str().unwrap());
    plane.shows(NODE, |it| {
        it["status"]["nodeInfo"]["kubeletVersion"] == version
            && it["metadata"]["labels"]["beta.kubernetes.io/os"] == "linux"
    });
    host.set_flags(&[&kubeconfig, &name]);
    host.start();
    is_connected(&host, true);
    plane.shows(NODE, |it| !it["metadata"]["labels"].to_string().contains("kubernetes.io/os"));
}
