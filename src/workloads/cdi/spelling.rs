//! Brings a vendor's spec to the one spelling that our types read.
//!
//! Runtimes read specs with Go's decoders, which accept a key in upper or lower case, and a bare number or
//! boolean in place of a string.

use serde_json::Value;

/// The keys that hold a string, or a list of strings.
const TEXT_KEYS: [&str; 18] = [
    "cdiVersion",
    "kind",
    "name",
    "env",
    "path",
    "hostPath",
    "containerPath",
    "type",
    "permissions",
    "options",
    "hookName",
    "args",
    "closID",
    "l3CacheSchema",
    "memBwSchema",
    "schemata",
    "hostInterfaceName",
    "annotations",
];
const OTHER_KEYS: [&str; 17] = [
    "devices",
    "containerEdits",
    "deviceNodes",
    "mounts",
    "hooks",
    "additionalGids",
    "netDevices",
    "intelRdt",
    "major",
    "minor",
    "fileMode",
    "uid",
    "gid",
    "timeout",
    "enableMonitoring",
    "enableCMT",
    "enableMBM",
];

pub fn respelled(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(respelled).collect(),
        Value::Object(fields) => Value::Object(fields.into_iter().map(respelled_field).collect()),
        scalar => scalar,
    }
}

fn respelled_field((key, value): (String, Value)) -> (String, Value) {
    let find =
        |known: &[&str]| known.iter().find(|known| known.eq_ignore_ascii_case(&key)).map(ToString::to_string);
    match find(&TEXT_KEYS) {
        Some(key) => (key, as_text(value)),
        None => (find(&OTHER_KEYS).unwrap_or(key), respelled(value)),
    }
}

fn as_text(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(as_text).collect(),
        Value::Number(_) | Value::Bool(_) => value.to_string().into(),
        other => other,
    }
}
