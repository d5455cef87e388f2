//! Hooks with `kubernetes` bindings and patches, with no cluster.

use serde_json::json;

use super::{MAPS, config_map};
use crate::support::*;

#[test]
fn a_hook_follows_objects_writes_others_and_has_the_kubeconfig() {
    let host = Host::running(&[]);
    let api = host.api();
    api.create(MAPS, &config_map("early", "1"));
    let copy = "{operation: CreateOrUpdate, object: {apiVersion: v1, kind: Secret, \
        metadata: {name: copy, namespace: default}, stringData: {runs: '$(wc -l <order)'}}}";
    let action = format!("echo \"$KUBECONFIG\" >kubeconfig-path; echo \"{copy}\" >$KUBERNETES_PATCH_PATH");
    host.add_hook("copier", "kubernetes: [{kind: cm, jqFilter: .data.text}]", &action);
    assert_eq!(host.runs("copier", 1)[0][0]["objects"][0]["filterResult"], "1");

    api.patch(&format!("{MAPS}/early"), config_map("early", "2"));
    let event = &host.runs("copier", 2)[1][0];
    assert_eq!(
        json!([event["watchEvent"], event["object"]["kind"], event["filterResult"]]),
        json!(["Modified", "ConfigMap", "2"])
    );
    eventually(
        || api.get("/api/v1/namespaces/default/secrets/copy"),
        |secret| secret["data"]["runs"] == "Mg==",
    );
    assert_eq!(host.lines("kubeconfig-path"), [host.kubeconfig().display().to_string()]);
}

#[test]
fn a_hook_for_what_is_not_served_says_so_and_a_removed_hook_leaves_no_watch() {
    let host = Host::running(&[]);
    host.add_hook("deployments", "kubernetes: [{kind: Deployment}]", "");
    host.hook_is("deployments", "Waiting", "the built-in API has no kind \"Deployment\"");

    let feeds = || host.daemon().threads().iter().filter(|name| name.contains("feed")).count();
    let hook = host.add_hook("pods", "kubernetes: [{kind: Pod}]", "");
    assert_eq!((&host.runs("pods", 1)[0][0]["objects"], feeds()), (&json!([]), 1));
    std::fs::remove_file(hook).unwrap();
    until(|| feeds() == 0);
}
