//! Reads objects that are plain JSON.

use serde_json::Value;

/// The limit on how deep an object nests. Lists, watch events and allocations wrap its parts in a few more levels, and
/// common parsers stop at 128.
pub const MAX_DEPTH: usize = 100;

/// Kubernetes makes no difference between a list that is unset and one that is empty.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Kubernetes makes no difference between a string that is unset and one that is empty.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// How many maps and lists lie within each other.
pub fn depth_of(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth_of).max().unwrap_or_default(),
        Value::Object(fields) => 1 + fields.values().map(depth_of).max().unwrap_or_default(),
        _ => 0,
    }
}
