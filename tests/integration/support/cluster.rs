use std::fs;
use std::path::Path;

use serde_json::{Value, json};

/// Returns the flag that names it.
pub fn write_kubeconfig(file: &Path, cluster: Value, user: Value) -> String {
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "it",
        "contexts": [{ "name": "it", "context": { "cluster": "it", "user": "it" } }],
        "clusters": [{ "name": "it", "cluster": cluster }],
        "users": [{ "name": "it", "user": user }],
    });
    fs::write(file, config.to_string()).unwrap();
    format!("--kubeconfig={}", file.display())
}

/// A kubeconfig's cluster, for a test that fails or ends before a request.
pub fn absent_cluster() -> Value {
    json!({ "server": "https://127.0.0.1:1", "insecure-skip-tls-verify": true })
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
