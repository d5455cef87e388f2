//! Hooks with `kubernetes` bindings.

use serde_json::{Value, json};

use super::plane::{Plane, TOKEN, definition};
use crate::support::*;

const NAMESPACES: &str = "/api/v1/namespaces";
pub const LABELLED: &str = "kind: cm, labelSelector: {matchLabels: {app: web}}";

pub fn maps(namespace: &str) -> String {
    format!("{NAMESPACES}/{namespace}/configmaps")
}

pub fn map(name: &str, value: &str) -> Value {
    json!({ "metadata": { "name": name, "labels": { "app": "web" } }, "data": { "key": value } })
}

pub fn set(value: &str) -> Value {
    json!({ "data": { "key": value } })
}

/// Waits until the hook has had just these contexts, however they were combined, and returns them.
#[track_caller]
pub fn hears(host: &Host, hook: &str, wanted: &str) -> Vec<Value> {
    let name =
        |item: &Value| item["object"]["metadata"].get("name").unwrap_or(&item["filterResult"]).to_string();
    let brief = |context: &Value| match context["type"].as_str() {
        Some("Synchronization") => {
            format!("[{}]", Vec::from_iter(items(&context["objects"]).iter().map(name)).join(" "))
        }
        Some("Event") => format!("{} {}", context["watchEvent"], name(context)),
        _ => context.get("resourceEvent").unwrap_or(&context["type"]).to_string(),
    };
    let heard = || Vec::from_iter(host.runs(hook, 1).concat().iter().map(brief)).join(", ").replace('"', "");
    eventually(heard, |heard| heard == wanted);
    host.runs(hook, 1).concat()
}

#[test]
fn selectors_filters_snapshots_and_groups_decide_what_a_hook_hears() {
    let plane = Plane::start();
    let (host, admin) = (plane.host_for_hooks(&[ANY_PORT]), plane.admin());
    admin.create(NAMESPACES, &json!({ "metadata": { "name": "team" } }));
    [("team", "a"), ("default", "b")]
        .iter()
        .for_each(|(namespace, name)| admin.create(&maps(namespace), &map(name, "1")));
    let watch =
        |hook: &str, fields: &str| drop(host.add_hook(hook, &format!("kubernetes: [{{{fields}}}]"), ""));
    watch("whole", LABELLED);
    watch("lean", &format!("{LABELLED}, jqFilter: .data.key, keepFullObjectsInMemory: false"));
    watch(
        "named",
        "kind: ConfigMaps, apiVersion: v1, nameSelector: {matchNames: [a, c]}, executeHookOnEvent: [Deleted], namespace: {nameSelector: {matchNames: [team, default]}}",
    );
    watch(
        "fields",
        &format!(
            "{LABELLED}, fieldSelector: {{matchExpressions: [{{field: metadata.namespace, operator: '!=', value: team}}]}}"
        ),
    );
    watch(
        "roving",
        "kind: ConfigMap, namespace: {labelSelector: {matchExpressions: [{key: team, operator: Exists}]}}",
    );
    watch(
        "grouped",
        &format!(
            "name: maps, group: g, {LABELLED}}}, {{name: spaces, group: g, kind: ns, jqFilter: .metadata.name"
        ),
    );
    watch("twins", &format!("{LABELLED}}}, {{kind: Node"));
    let quiet = format!(
        "kubernetes: [{{name: maps, {LABELLED}, executeHookOnEvent: [], executeHookOnSynchronization: false}}]"
    );
    host.add_hook(
        "quiet",
        &format!("{quiet}\nschedule: [{{crontab: '@every 1s', includeSnapshotsFrom: [maps]}}]"),
        "",
    );
    let v0 = "{onKubernetesEvent: [{kind: configmap, event: [add, delete], objectName: c, namespaceSelector: {matchNames: [default]}}]}";
    host.script("old", &format!("[ \"$1\" ] && echo '{v0}' || cat $BINDING_CONTEXT_PATH >>old.runs"));
    host.hook_is("old", "Ready", "");
    for (hook, objects) in [
        ("whole", "[b a]"),
        ("lean", "[1 1]"),
        ("named", "[a]"),
        ("fields", "[b]"),
        ("roving", "[]"),
        ("grouped", "Group"),
        ("twins", "[b a], [n1]"),
    ] {
        hears(&host, hook, objects);
    }

    admin.patch(&format!("{NAMESPACES}/team"), json!({ "metadata": { "labels": { "team": "x" } } }));
    hears(&host, "roving", "[], Added a");
    admin.create(&maps("default"), &map("c", "2"));
    admin.patch(&(maps("team") + "/a"), json!({ "data": { "other": "x" } }));
    admin.patch(&(maps("team") + "/a"), set("3"));
    admin.patch(&(maps("default") + "/b"), json!({ "metadata": { "labels": null } }));
    admin.delete(&(maps("default") + "/c"));
    let whole = hears(&host, "whole", "[b a], Added c, Modified a, Modified a, Deleted b, Deleted c");
    assert_eq!(whole[0]["objects"][1]["object"], whole[2]["oldObject"]);
    assert_eq!(
        (&whole[2]["oldObject"]["kind"], &whole[3]["object"]["data"]["key"]),
        (&json!("ConfigMap"), &json!("3"))
    );
    let lean = hears(&host, "lean", "[1 1], Added 2, Modified 3, Deleted 1, Deleted 2");
    assert_eq!(
        lean[2],
        json!({ "binding": "kubernetes", "type": "Event", "watchEvent": "Modified", "filterResult": "3", "oldFilterResult": "1" })
    );
    hears(&host, "named", "[a], Deleted c");
    hears(&host, "fields", "[b], Added c, Deleted b, Deleted c");
    assert_eq!(
        hears(&host, "old", "add, delete")[1],
        json!({ "binding": "onKubernetesEvent", "resourceEvent": "delete", "resourceNamespace": "default", "resourceKind": "ConfigMap", "resourceName": "c" })
    );
    hears(&host, "roving", "[], Added a, Modified a, Modified a");
    admin.patch(&format!("{NAMESPACES}/team"), json!({ "metadata": { "labels": null } }));
    hears(&host, "roving", "[], Added a, Modified a, Modified a, Deleted a");

    let latest = |hook| host.runs(hook, 1).concat().pop().unwrap();
    let has_only_a = |context: &Value| matches!(items(&context["snapshots"]["maps"]), [only] if only["object"]["data"]["key"] == "3");
    let group = eventually(|| latest("grouped"), has_only_a);
    assert_eq!(
        (&group["groupName"], group.get("object"), &group["snapshots"]["spaces"][0]["filterResult"]),
        (&json!("g"), None, &json!("default"))
    );
    eventually(|| latest("quiet"), has_only_a);
    assert!(host.runs("quiet", 1).concat().iter().all(|context| context["type"] == "Schedule"));
    host.measures(&[r#"shell_operator_kube_snapshot_objects{binding="maps",hook="quiet",queue="main"} 1"#]);
    let streams = plane
        .requests()
        .into_iter()
        .filter(|it| it.starts_with("watch /api/v1/configmaps?labelSelector=app%3Dweb&watch"));
    assert_eq!(streams.count(), 1);
}

#[test]
fn a_bad_or_early_binding_delays_only_its_hook_and_goes_on_once_it_can() {
    let plane = Plane::start();
    let (host, admin) = (plane.host("n1", &[QUICK_RETRIES, "--hook-queue-limit=3"]), plane.admin());
    let watch = |hook: &str, fields: &str, action| {
        drop(host.add_hook(hook, &format!("kubernetes: [{{{fields}}}]"), action))
    };
    admin.create(&maps("default"), &map("a", "x"));
    admin.create(
        &format!("{NAMESPACES}/default/secrets"),
        &json!({ "metadata": { "name": "s" }, "data": { "a": "aHVzaA==" } }),
    );
    watch("numbers", &format!("{LABELLED}, jqFilter: .data.key | tonumber"), "");
    host.hook_is("numbers", "Waiting", "bind a role that allows it");
    plane.empower_nodes();
    host.hook_is("numbers", "Failing", "on ConfigMap default/a, the jqFilter of \"kubernetes\" failed");
    watch("early", "kind: Widget", "");
    watch("unsynchronized", "kind: Widget, executeHookOnSynchronization: false", "");
    watch("loops", &format!("{LABELLED}, jqFilter: 'last(repeat(1))'"), "");
    watch(
        "fields",
        "kind: cm, fieldSelector: {matchExpressions: [{field: data.a, operator: Equals, value: b}]}",
        "",
    );
    watch("scope", "kind: Node, namespace: {nameSelector: {matchNames: [default]}}", "");
    watch("secret", "kind: Secret, jqFilter: .data.a.b", "");
    watch("retries", &format!("{LABELLED}, queue: other"), "test -e mended");
    watch(
        "slow",
        &format!("{LABELLED}, queue: slow"),
        "grep -q Synchronization $BINDING_CONTEXT_PATH || await mended",
    );
    host.hook_is("early", "Waiting", "the cluster has no kind \"Widget\"");
    host.hook_is("fields", "Waiting", "is not a known field selector");
    host.hook_is("scope", "Waiting", "a Node is in no namespace");
    host.hook_is("secret", "Failing", "may quote the Secret");
    host.hook_is("retries", "Failing", "exit status: 1");
    hears(&host, "slow", "[a]");

    admin.patch(&(maps("default") + "/a"), set("1"));
    let numbers = hears(&host, "numbers", "[a], Modified a");
    assert!(numbers[0]["objects"][0]["filterError"].is_string() && numbers[1]["filterResult"] == 1);
    host.hook_is("numbers", "Ready", "");
    hears(&host, "slow", "[a], Modified a");
    ["b", "c", "d", "e"].iter().for_each(|name| admin.create(&maps("default"), &map(name, "1")));
    host.hook("slow", |hook| hook["dropped"]["tasks"] == 1);
    eventually(
        || host.runs("retries", 1).concat(),
        |all| all.iter().any(|it| items(&it["objects"]).len() == 5),
    );
    host.touch("mended");
    hears(&host, "slow", "[a], Modified a, Added c, Added d, Added e, [a b c d e]");
    host.hook("retries", |hook| hook["state"] == "Ready" && hook["queued"] == 0);
    assert!(host.runs("retries", 2).concat().iter().all(|context| context["type"] == "Synchronization"));

    let widget = "{apiVersion: example.com/v1, kind: Widget, metadata: {name: w}}";
    host.hook_is("unsynchronized", "Waiting", "no kind");
    host.daemon().freeze();
    plane.define(&definition(&["v1"]));
    plane.apply(widget);
    host.daemon().signal(rustix::process::Signal::CONT);
    hears(&host, "early", "[w]");
    hears(&host, "unsynchronized", "Added w");
    Run::of(&mut plane.kubectl("delete crd widgets.example.com")).succeeds();
    host.hook_is("early", "Waiting", "no kind");
    plane.define(&definition(&["v2"]));
    admin.create(
        "/apis/example.com/v2/widgets",
        &json!({ "apiVersion": "example.com/v2", "kind": "Widget", "metadata": { "name": "x" } }),
    );
    hears(&host, "early", "[w], Deleted w, Added x");
    host.hook_is("loops", "Waiting", "took more than 5 s");
    assert!(!host.daemon().output().contains("aHVzaA") && !host.daemon().output().contains(TOKEN));
}

#[test]
fn synchronizations_come_in_order_and_no_older_event_follows_one() {
    let plane = Plane::start();
    let (mut host, admin) = (plane.host_for_hooks(&["--hook-retry-delay=1h"]), plane.admin());
    host.daemon = None;
    admin.create(&maps("default"), &map("a", "1"));
    host.write_hook("1-slow", &format!("kubernetes: [{{{LABELLED}, jqFilter: 'last(range(1000000))'}}]"), "");
    host.write_hook(
        "2-edited",
        &format!("kubernetes: [{{{LABELLED}}}]"),
        "! grep -q Added $BINDING_CONTEXT_PATH",
    );
    host.start();
    assert_eq!(host.await_lines("order", 2), ["1-slow", "2-edited"]);

    admin.create(&maps("default"), &map("b", "1"));
    host.hook_is("2-edited", "Failing", "");
    admin.delete(&(maps("default") + "/b"));
    host.write_hook("2-edited", &format!("kubernetes: [{{{LABELLED}, jqFilter: .data}}]"), "");
    hears(&host, "2-edited", "[a], Added b, [a]");
    admin.delete(&(maps("default") + "/a"));
    hears(&host, "2-edited", "[a], Added b, [a], Deleted a");
}

#[test]
fn a_binding_may_pass_its_synchronization_by_and_be_listed_again() {
    let plane = Plane::start();
    let (host, admin) = (plane.host_for_hooks(&[]), plane.admin());
    let options = "queue: other, waitForSynchronization: false, resynchronizationPeriod: 1s";
    host.add_hook(
        "hook",
        &format!("kubernetes: [{{{LABELLED}, {options}}}]"),
        "grep -q Added $BINDING_CONTEXT_PATH || await go",
    );
    hears(&host, "hook", "[]");
    admin.create(&maps("default"), &map("a", "1"));
    hears(&host, "hook", "[], Added a");
    host.touch("go");
    let lists = || plane.requests().iter().filter(|it| it.ends_with("app%3Dweb&limit=250")).count();
    let before = lists();
    until(|| lists() > before + 1);
    hears(&host, "hook", "[], Added a");
}
