//! The built-in Kubernetes API, through its port. The system tests hold it against a real server, and try kubectl.

mod access;
mod commands;
mod hooks;
mod limits;
mod objects;
mod storage;

use serde_json::{Value, json};

use crate::support::api::version_of;

const MAPS: &str = "/api/v1/namespaces/default/configmaps";

fn config_map(name: &str, text: &str) -> Value {
    json!({ "metadata": { "name": name }, "data": { "text": text } })
}

/// Such as `ADDED a`.
fn summary(event: Value) -> String {
    let name = event["object"]["metadata"]["name"].as_str().unwrap_or_default();
    format!("{} {name}", event["type"].as_str().unwrap()).trim_end().to_owned()
}
