//! A real kubectl against the built-in API.

use std::fs;
use std::process::Command;

use serde_json::json;

use super::plane::PROGRAMS;
use crate::support::*;

/// The request spells its default out, since kubectl takes a list for changed once any server has added to it.
const MANIFEST: &str = "
apiVersion: v1
kind: Namespace
metadata: {name: team}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpu, labels: {old: label}, finalizers: []}
spec: {selectors: [{cel: {expression: \"device.driver == 'a'\"}}]}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: two, namespace: team}
spec: {devices: {requests: [{name: r, exactly: {deviceClassName: gpu, allocationMode: ExactCount, count: 2}}]}}
---
apiVersion: v1
kind: Secret
metadata: {name: key, namespace: team, labels: {old: label}}
data: {a: YQ==}
";

fn kubectl(host: &Host, arguments: &str) -> Command {
    let mut command = Command::new(format!("{PROGRAMS}/kubectl"));
    command.args(arguments.split_whitespace()).env_clear().current_dir(host.scratch(""));
    command.env("KUBECONFIG", host.kubeconfig()).env("HOME", host.scratch(""));
    command
}

#[test]
fn kubectl_works_with_no_flag_and_no_warning() {
    let (host, _plugin) = Host::with_gpus(&["--node-name=n1"], &["a", "b"]);
    let run = |arguments| {
        let run = Run::of(&mut kubectl(&host, arguments));
        assert_eq!(run.stderr, "", "{arguments}");
        run.succeeds()
    };
    let apply = |manifest: &str| {
        fs::write(host.scratch("manifest"), manifest).unwrap();
        Run::of(&mut kubectl(&host, "apply -f manifest"))
    };
    assert_eq!(apply(MANIFEST).succeeds().matches(" created\n").count(), 4);
    let watch = Process::spawn(
        &mut kubectl(&host, "get resourceclaims -A -w --output-watch-events"),
        &host.scratch(""),
    );
    watch.says("pending");
    assert_mentions(run("apply -f manifest"), &["team unchanged", "two unchanged", "key unchanged"]);
    let changed = apply(&MANIFEST.replace("old: label", "new: label").replace("'a'", "'b'"));
    assert_eq!((changed.stdout.matches(" configured\n").count(), &*changed.stderr), (2, ""));
    for (kind, name) in [("deviceclass", "gpu"), ("secret", "team/key")] {
        assert_eq!(host.object(kind, name)["metadata"]["labels"], json!({ "new": "label" }));
    }
    apply(&MANIFEST.replace("count: 2", "cuont: 2").replace("two", "other"))
        .fails(1, &["unknown field", "cuont"]);
    apply(&MANIFEST.replace("count: 2", "count: 3"))
        .fails(1, &["The ResourceClaim \"two\" is invalid: spec"]);

    // These commands send the binary form.
    run("create namespace other");
    run("create configmap settings -n other --from-literal=a=b");
    run("create secret generic login -n other --from-literal=a=b");
    run(r#"patch configmap settings -n other -p {"data":{"c":"d"}}"#);
    run(r#"patch secret login -n other --type=json -p [{"op":"add","path":"/data/c","value":"ZA=="}]"#);
    run("label node n1 team=ml");
    assert_eq!(
        run("get cm,secrets -n other -o jsonpath={..data}"),
        r#"{"a":"b","c":"d"} {"a":"Yg==","c":"ZA=="}"#
    );
    assert_mentions(run("describe node -l team=ml"), &["example.com/gpu:  2", "Non-terminated Pods:"]);
    assert_mentions(run("describe resourceclaim two -n team"), &["Device Class Name:  gpu", "Events:"]);
    assert_eq!(words(&run("get resourceclaims -n team"))[1][..3], ["two", "pending", "gpu=2"]);
    fs::write(host.scratch("list"), run("get deviceclasses -o yaml")).unwrap();
    run("replace -f list");

    // A busy machine may take longer between the deletions than the namespace waits.
    run("delete -f manifest --ignore-not-found");
    watch.says("DELETED");
    assert!(host.get("deviceclasses").is_empty() && host.get("secret").len() == 1);
    assert_eq!(host.json(&["status"])["api"]["unserved"], json!([]));
}
