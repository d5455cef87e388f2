//! Reads objects that are plain JSON.

use serde_json::Value;

use crate::base::error::Invalid;
use crate::base::yaml::{MAX_NODES, too_many_nodes};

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

/// Counts the value itself, and each one within it.
pub fn count_values(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(count_values).sum::<usize>(),
        Value::Object(fields) => 1 + fields.values().map(count_values).sum::<usize>(),
        _ => 1,
    }
}

/// Counts them in the text, since a parsed map takes hundreds of times as much memory as `{}` does.
pub fn count_maps_and_lists(json: &[u8]) -> usize {
    count_outside_strings(json, b"{[")
}

/// Refuses text that would take far more memory, once parsed, than real objects of its size do.
pub fn check_node_count(json: &[u8]) -> Result<(), Invalid> {
    // One of these characters precedes every key or value, except a map's first key.
    if count_outside_strings(json, b",:[") > MAX_NODES { Err(Invalid(too_many_nodes())) } else { Ok(()) }
}

fn count_outside_strings(json: &[u8], wanted: &[u8]) -> usize {
    let mut count = 0;
    let mut is_in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => is_in_string = !is_in_string,
            _ if !is_in_string && wanted.contains(byte) => count += 1,
            _ => {}
        }
    }
    count
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::{mangled_values, pointers};

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn the_count_in_the_text_is_that_in_the_tree(value in mangled_values("{a: [{b: c}, [d]], e: {}}"), text in r#"[{\["\\]{0,5}"#) {
            let value = serde_json::json!({ &text: [value, text] });
            let is_map_or_list = |pointer: &&String| value.pointer(pointer).is_some_and(|it| depth_of(it) > 0);
            prop_assert_eq!(count_maps_and_lists(value.to_string().as_bytes()), pointers(&value).iter().filter(is_map_or_list).count());
        }
    }
}
