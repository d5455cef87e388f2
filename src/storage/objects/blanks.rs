//! Clears a manifest of the blanks that templates leave, so that it means what it does to kubectl and the API server.

use serde_json::Value;

/// An empty map refers to nothing if it is in a field whose name ends with one of these.
const REFERENCES: [&str; 3] = ["dataSource", "dataSourceRef", "SecretRef"];

pub fn clear_blanks(content: &mut Value) {
    // kubectl reads the annotations as text, to add its own.
    if let Some(Value::Object(annotations)) = content.pointer_mut("/metadata/annotations") {
        annotations.values_mut().for_each(null_to_text);
    }
    clear(content);
}

fn clear(value: &mut Value) {
    match value {
        Value::Array(items) => {
            items.retain(|item| !item.is_null());
            items.iter_mut().for_each(clear);
        }
        Value::Object(fields) => fields.retain(|name, field| {
            // A selector matches a label that has no value by the empty text.
            if let ("values", Value::Array(values)) = (name.as_str(), &mut *field) {
                values.iter_mut().for_each(null_to_text);
            }
            clear(field);
            !field.is_null() && !is_empty_reference(name, field)
        }),
        _ => {}
    }
}

fn null_to_text(value: &mut Value) {
    if value.is_null() {
        *value = "".into();
    }
}

fn is_empty_reference(name: &str, field: &Value) -> bool {
    let is_empty = field.as_object().is_some_and(|parts| parts.values().all(|part| part == ""));
    is_empty && REFERENCES.iter().any(|end| name.ends_with(end))
}
