//! Admission and conversion, as the API server drives them.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::plane::{Plane, definition};
use crate::support::*;

const CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
const RULES: &str = "rules: [{apiGroups: [''], apiVersions: [v1], resources: [configmaps], operations: [CREATE]}], \
    namespace: {labelSelector: {matchLabels: {kubernetes.io/metadata.name: default}}}";

/// It has the shipped roles, and no more.
fn host(plane: &Plane) -> Host {
    let binding = "create clusterrolebinding webhooks --clusterrole=nodeplug-webhooks --group=nodeplug:nodes";
    Run::of(&mut plane.kubectl(binding)).succeeds();
    plane.host("n1", &[&webhook_flags(&plane.file("")).1])
}

#[test]
fn objects_are_denied_and_mutated_for_as_long_as_the_daemon_serves() {
    let plane = Plane::start();
    let (mut host, admin) = (host(&plane), plane.admin());
    let try_to_create = |name: &str| {
        Run::of(&mut plane.kubectl(&format!("create configmap {name} --dry-run=server -o json")))
    };
    let denies = |name: &str, cause: &str| {
        drop(eventually(|| try_to_create(name), |run| run.code == Some(1) && run.stderr.contains(cause)))
    };
    let policy = r#"jq '.[0] | {allowed: (.review.request.name != "bad"), message: "\(.snapshots.nodes[0].filterResult) says no", warnings: ["careful"]}' $BINDING_CONTEXT_PATH >$VALIDATING_RESPONSE_PATH"#;
    let nodes = "kubernetes: [{name: nodes, kind: Node, jqFilter: .metadata.name, executeHookOnSynchronization: false}]";
    host.add_hook(
        "policy",
        &format!(
            "{nodes}\nkubernetesValidating: [{{name: a.example.com, includeSnapshotsFrom: [nodes], {RULES}}}]"
        ),
        policy,
    );
    let patch = r#"$(echo '[{"op": "add", "path": "/data", "value": {"stamp": "a value that takes more than one line"}}]' | base64 | jq -Rs .)"#;
    host.add_hook(
        "stamp",
        &format!("kubernetesMutating: [{{name: a.example.com, {RULES}}}]"),
        &format!("cat >$ADMISSION_RESPONSE_PATH <<END\n{{\"allowed\": true, \"patch\": {patch}}}\nEND"),
    );
    host.add_hook(
        "refused",
        "kubernetesValidating: [{name: a.example.com, matchConditions: [{name: a, expression: '1 +'}]}]",
        "",
    );
    host.hook_is("refused", "Waiting", "compilation failed");
    denies("bad", "denied the request: n1 says no");
    eventually(|| try_to_create("good"), |run| run.stdout.contains("more than one line"))
        .fails(0, &["Warning: careful"]);
    Run::of(&mut plane.kubectl("create configmap good")).succeeds();
    assert!(admin.get("/api/v1/namespaces/default/configmaps/good")["data"]["stamp"].is_string());

    let crash = |policy: &str| {
        let only = "matchConditions: [{name: a, expression: \"request.name == 'crash'\"}]";
        drop(host.write_hook(
            "crash",
            &format!(
                "kubernetesValidating: [{{name: a.example.com, failurePolicy: {policy}, {only}, {RULES}}}]"
            ),
            "exit 3",
        ));
    };
    crash("Fail");
    denies("crash", "hook crash: it failed (exit status: 3)");
    crash("Ignore");
    eventually(|| try_to_create("crash"), |run| run.code == Some(0))
        .fails(0, &["Warning: hook crash: it failed"]);

    let configuration = |hook: &str| format!("{CONFIGURATIONS}/nodeplug-n1-{}", slug(hook));
    admin.delete(&configuration("policy"));
    let bundle = |it: &Value| it["webhooks"][0]["clientConfig"]["caBundle"].clone();
    let old = bundle(&plane.shows(&configuration("policy"), Value::is_object));
    make_certificate(&plane.file(""), "tls", "127.0.0.1");
    plane.shows(&configuration("policy"), |it| bundle(it) != old);
    denies("bad", "n1 says no");

    // What a killed daemon leaves is put right by the next, except for a hook that cannot say what it wants.
    host.daemon = None;
    fs::remove_file(host.scratch("hooks/crash")).unwrap();
    host.script("policy", "exit 1");
    host.start_with(&["--webhook-stay-registered"]);
    plane.shows(&configuration("crash"), Value::is_null);
    denies("good2", "failed calling webhook");
    let stop = |host: &mut Host| {
        host.hook_is("stamp", "Ready", "");
        host.daemon().signal(Signal::TERM);
        assert_eq!(host.daemon.as_mut().unwrap().exit_code(), Some(0));
        items(&admin.get(CONFIGURATIONS)["items"]).len()
    };
    assert_eq!(stop(&mut host), 1);
    host.start_with(&[&format!("--hooks-dir={}", host.scratch("unmounted").display())]);
    host.daemon().says("stay registered, since --hooks-dir is missing");
    assert!(admin.get(&configuration("policy")).is_object());
    host.start();
    assert_eq!(stop(&mut host), 0);
    assert!(!eventually(|| try_to_create("bad"), |run| run.code == Some(0)).stdout.contains("one line"));
}

#[test]
fn an_object_is_converted_through_two_hooks() {
    let plane = Plane::start();
    let host = host(&plane);
    for (hook, from, to) in [("first", "v1", "v2"), ("second", "v2", "v3")] {
        let binding = format!(
            "{{name: up, crdName: widgets.example.com, conversions: [{{fromVersion: {from}, toVersion: {to}}}]}}"
        );
        let convert = format!(
            r#"{{convertedObjects: map(.apiVersion = "example.com/{to}" | .spec.way += ["{hook}"])}}"#
        );
        let answer = format!(r#"if any(.spec.odd) then {{failedMessage: "it is odd"}} else {convert} end"#);
        let action = format!(
            "jq '.[0].review.request.objects | {answer}' $BINDING_CONTEXT_PATH >$CONVERSION_RESPONSE_PATH"
        );
        host.add_hook(hook, &format!("kubernetesCustomResourceConversion: [{binding}]"), &action);
    }
    host.hook_is("second", "Waiting", "no CustomResourceDefinition widgets.example.com");
    plane.define(&definition(&["v1", "v2", "v3"]));
    host.hook_is("second", "Ready", "");
    let create = |name: &str, spec: Value| {
        let widget = json!({ "apiVersion": "example.com/v1", "kind": "Widget", "metadata": { "name": name }, "spec": spec });
        plane.admin().create("/apis/example.com/v1/widgets", &widget);
    };
    create("w", json!({}));
    plane.shows("/apis/example.com/v3/widgets/w", |it| it["spec"]["way"] == json!(["first", "second"]));
    create("odd", json!({ "odd": true }));
    Run::of(&mut plane.kubectl("get --raw /apis/example.com/v3/widgets/odd")).fails(1, &["it is odd"]);

    // Its list needs its own conversion.
    plane.empower_nodes();
    let binding = "{name: a, crdName: widgets.example.com, includeSnapshotsFrom: [kubernetes], conversions: [{fromVersion: v1, toVersion: v3}]}";
    let action = r#"jq '{convertedObjects: [.[0].review.request.objects[]? | .apiVersion = "example.com/v3"]}' $BINDING_CONTEXT_PATH >$CONVERSION_RESPONSE_PATH"#;
    let watch = "kubernetes: [{kind: Widget, apiVersion: example.com/v3}]";
    host.add_hook("short", &format!("{watch}\nkubernetesCustomResourceConversion: [{binding}]"), action);
    host.hook("short", |hook| hook["bindings"][0]["objects"] == 2);

    let crd = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.example.com";
    plane.admin().patch(crd, json!({ "spec": { "conversion": null } }));
    plane.shows(crd, |it| it["spec"]["conversion"]["strategy"] == "Webhook");
    let elsewhere = json!({ "clientConfig": { "url": "https://127.0.0.1:1/convert/widgets.example.com" } });
    plane.admin().patch(crd, json!({ "spec": { "conversion": { "webhook": elsewhere } } }));
    host.hook_is("first", "Waiting", "is now converted at https://127.0.0.1:1/");
}
