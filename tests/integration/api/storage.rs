//! The storage objects, which the binder keeps and the API shows.

use serde_json::{Value, json};

use super::{summary, version_of};
use crate::support::api::MERGE;
use crate::support::*;

const CLAIMS: &str = "/api/v1/namespaces/default/persistentvolumeclaims";
const SECRETS: &str = "/api/v1/namespaces/default/secrets";

#[test]
fn both_ways_lead_to_the_same_objects_and_the_same_rules() {
    let host = Host::running(&[]);
    let api = host.api();
    host.apply(&host.volume("disk", "1Gi", "")).succeeds();
    std::fs::create_dir_all(host.scratch("disks/disk")).unwrap();
    assert_eq!(api.get("/api/v1/persistentvolumes/disk")["status"]["phase"], "Available");
    let mut events = api.watch(&format!("{CLAIMS}?resourceVersion={}", version_of(&api.get(CLAIMS))));

    let spec = json!({ "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "1Gi" } } });
    let claim = json!({ "metadata": { "name": "data" }, "spec": spec });
    assert_eq!(api.send("POST", &format!("{CLAIMS}?dryRun=All"), &claim).0, 201);
    assert!(host.get("pvc").is_empty());
    api.create(CLAIMS, &claim);
    assert!(events.any(|event| event["object"]["status"]["phase"] == "Bound"));
    assert_eq!(host.object("pvc", "data")["spec"]["volumeName"], "disk");

    let path = format!("{CLAIMS}/data");
    let (code, answer) = api.send("PATCH", &path, &json!({ "spec": { "volumeMode": "Block" } }));
    assert!(code == 422 && answer["message"].to_string().contains("spec.volumeMode"), "{answer}");
    api.patch(&path, json!({ "metadata": { "labels": { "team": "ml" } } }));
    assert_eq!(host.object("pvc", "data")["metadata"]["labels"]["team"], "ml");
    host.text(&["acquire", "job", "--volume=data:/data"]);
    let (code, answer) = api.send("DELETE", &path, &Value::Null);
    assert!(code == 403 && answer["message"].to_string().contains("job"), "{answer}");
    host.text(&["release", "job"]);
    host.text(&["delete", "pvc", "data"]);
    assert!(events.any(|event| summary(event) == "DELETED data") && api.get(&path).is_null());
}

#[test]
fn a_secrets_value_goes_only_to_a_client_that_asks_for_the_secret() {
    let host = Host::running(&["--log-level=trace"]);
    let api = host.api();
    let note = json!({ "kubectl.kubernetes.io/last-applied-configuration": "{\"password\": \"hunter22\"}" });
    let secret = json!({ "metadata": { "name": "key", "annotations": note }, "stringData": { "password": "hunter22" } });
    let created = api.create(SECRETS, &secret);
    assert_eq!(
        (&created["data"]["password"], &created["metadata"]["annotations"]),
        (&json!("aHVudGVyMjI="), &note)
    );

    let path = format!("{SECRETS}/key");
    let refusals = [
        api.send("PATCH", &path, &json!({ "data": { "password": "hunter22!" } })),
        api.send("PATCH", &path, &json!({ "data": "hunter22" })),
        api.send("PATCH", &path, &json!({ "stringData": { "password hunter22": "" } })),
        api.raw("PATCH", &path, MERGE, b"{\"data\": hunter22}"),
        api.raw("PUT", &path, "application/yaml", b"data: {a: *hunter22"),
        api.raw(
            "PATCH",
            &path,
            "application/json-patch+json",
            br#"[{"op": "test", "path": "/data/password", "value": "hunter22"}]"#,
        ),
    ];
    assert!(refusals.iter().all(|(code, _)| [400, 422].contains(code)), "{refusals:?}");
    let shown = [
        format!("{refusals:?}"),
        host.text(&["get", "secret", "-o", "json"]),
        host.text(&["events"]),
        host.text(&["status"]),
        host.daemon().output(),
    ];
    assert!(
        shown.iter().all(|text| !text.contains("hunter22") && !text.contains("aHVudGVyMjI")),
        "{shown:?}"
    );
}
