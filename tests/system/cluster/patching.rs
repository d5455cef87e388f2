//! What hooks write to `KUBERNETES_PATCH_PATH`.

use serde_json::json;

use super::plane::{Plane, definition};
use crate::support::*;

const MAPS: &str = "/api/v1/namespaces/default/configmaps";

fn create(verb: &str, name: &str, metadata: &str, data: &str) -> String {
    format!(
        "{{operation: {verb}, object: {{apiVersion: v1, kind: ConfigMap, metadata: {{namespace: default, name: {name}, {metadata}}}, data: {{{data}}}}}}}"
    )
}

fn on_map(verb: &str, name: &str, rest: &str) -> String {
    format!("{{operation: {verb}, kind: cm, namespace: default, name: {name}, {rest}}}")
}

#[test]
fn every_operation_is_carried_out_and_a_bad_one_fails_only_its_run() {
    let plane = Plane::start();
    let (host, admin, runs) =
        (plane.host_for_hooks(&["--hook-retry-delay=1h"]), plane.admin(), std::cell::Cell::new(0));
    let run_and = |operations: &[String], then: &str| {
        let name = format!("hook{}", runs.replace(runs.get() + 1));
        let action =
            format!("cat >$KUBERNETES_PATCH_PATH <<'END'\n{}\nEND\n{then}", operations.join("\n---\n"));
        host.add_hook(&name, ON_STARTUP, &action);
        host.hook(&name, |hook| hook["lastRun"].is_object())["lastRun"]["error"]
            .as_str()
            .unwrap_or_default()
            .to_owned()
    };
    let run = |operations: &[String]| run_and(operations, "");
    let map = |name: &str| admin.get(&format!("{MAPS}/{name}"));

    let written = [
        create("Create", "a", "", "one: '1'"),
        create("CreateIfNotExists", "a", "", "two: '2'"),
        create("CreateOrUpdate", "b", "resourceVersion: '1'", "one: '1'"),
        create("CreateOrUpdate", "b", "resourceVersion: '1', uid: other", "two: '2'"),
        on_map("MergePatch", "a", "mergePatch: 'data: {three: \"3\"}'"),
        on_map("JSONPatch", "a", "jsonPatch: [{op: remove, path: /data/one}]"),
        on_map("JQPatch", "a", "jqFilter: '.metadata.labels.three = .data.three'"),
        on_map("JQPatch", "none", "jqFilter: ., ignoreMissingObject: true"),
        on_map("MergePatch", "none", "mergePatch: {a: b}, ignoreMissingObject: true"),
        on_map("Delete", "none", ""),
    ];
    assert_eq!(run(&written), "");
    assert_eq!(
        json!([map("a")["data"], map("a")["metadata"]["labels"], map("b")["data"]]),
        json!([{ "three": "3" }, { "three": "3" }, { "two": "2" }])
    );

    for (verb, keeps_child) in
        [("Delete", false), ("DeleteInBackground", false), ("DeleteNonCascading", true)]
    {
        let (parent, child) = (verb.to_lowercase(), verb.to_lowercase() + "-child");
        admin.create(MAPS, &json!({ "metadata": { "name": parent } }));
        let owner = json!({ "apiVersion": "v1", "kind": "ConfigMap", "name": parent, "uid": map(&parent)["metadata"]["uid"], "blockOwnerDeletion": true });
        admin.create(MAPS, &json!({ "metadata": { "name": child, "ownerReferences": [owner] } }));
        assert_eq!(run(&[on_map(verb, &parent, "")]), "");
        assert!(verb != "Delete" || map(&parent).is_null());
        until(|| map(&parent).is_null() && map(&child).is_object() == keeps_child);
    }

    let late = create("Create", "late", "", "");
    assert_mentions(
        run(&[late.clone(), on_map("JQPatch", "a", "jqFilter: '.['")]),
        &["operation 2 is wrong", "does not compile"],
    );
    assert_mentions(run_and(std::slice::from_ref(&late), "exit 1"), &["exit status: 1"]);
    assert!(map("late").is_null());
    let failing = [create("Create", "a", "", ""), on_map("JQPatch", "none", "jqFilter: ."), late];
    assert_mentions(run(&failing), &["Create of ConfigMap default/a", "already exists", "1 more"]);
    assert!(map("late").is_object());
    let secret = "{operation: Create, object: {apiVersion: v1, kind: Secret, metadata: {namespace: default, name: s}, data: {a: aHVzaA==}}}";
    for (operation, cause) in [
        (on_map("JQPatch", "a", "jqFilter: .data"), "give the whole object"),
        ("{operation: Delete, kind: cm, name: a}".into(), "is in a namespace"),
        ("{operation: Delete, kind: Gadget, name: a}".into(), "no kind \"Gadget\""),
        (
            format!(
                "{secret}\n---\n{{operation: MergePatch, kind: Secret, namespace: default, name: s, mergePatch: {{data: {{b: '?'}}}}}}"
            ),
            "may quote the Secret",
        ),
    ] {
        assert_mentions(run(&[operation]), &[cause]);
    }
    assert!(!host.daemon().output().contains("aHVzaA"));

    plane.define(&definition(&["v1"]));
    plane.apply("{apiVersion: example.com/v1, kind: Widget, metadata: {name: w}}");
    let status =
        |rest: &str| format!("{{operation: JQPatch, kind: Widget, name: w, subresource: /status, {rest}}}");
    let after_failure = [
        status("jqFilter: .status.failed = true, ignoreHookError: true"),
        status("jqFilter: .status.done = true"),
    ];
    assert_mentions(run_and(&after_failure, "exit 1"), &["exit status: 1"]);
    assert_eq!(admin.get("/apis/example.com/v1/widgets/w")["status"], json!({ "failed": true }));
}
