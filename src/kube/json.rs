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

/// Counts them in the text, since a parsed map takes hundreds of times as much memory as `{}` does.
pub fn count_maps_and_lists(json: &[u8]) -> usize {
    let mut count = 0;
    let mut is_in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => is_in_string = !is_in_string,
            b'{' | b'[' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}
