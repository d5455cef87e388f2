//! Checks single fields of a spec. Each `path` is the position of a value in its object, such as
//! `spec.devices.requests[0]`, and is used in messages.

use serde_json::Value;

use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::dra::objects::TypeMismatch;
use crate::dra::objects::spec::{DeviceSelector, UnsupportedFields};

pub const NOT_A_COUNT: &str = "is not a whole number above 0; make it one";
const MISSING: &str = "is missing; set it";

/// Returns the CEL expression.
pub fn read_selector(path: &str, selector: &DeviceSelector) -> Result<String, Invalid> {
    refuse_if_set(path, &selector.unsupported)?;
    refuse_if_set(&format!("{path}.cel"), &selector.cel.unsupported)?;
    required(&format!("{path}.cel.expression"), &selector.cel.expression)
}

/// Calls `read` with the path and the value of each item.
pub fn read_each<Item, Output>(
    path: &str,
    list: &Option<Vec<Item>>,
    read: impl Fn(&str, &Item) -> Result<Output, Invalid>,
) -> Result<Vec<Output>, Invalid> {
    let items = list.iter().flatten().enumerate();
    items.map(|(index, item)| read(&format!("{path}[{index}]"), item)).collect()
}

pub fn required(path: &str, text: &Option<String>) -> Result<String, Invalid> {
    text.clone().filter(|text| !text.is_empty()).ok_or_else(|| Invalid(format!("{path} {MISSING}")))
}

pub fn required_opaque(config_path: &str, opaque: &Value) -> Result<Value, Invalid> {
    if is_set(opaque) { Ok(opaque.clone()) } else { Err(Invalid(format!("{config_path}.opaque {MISSING}"))) }
}

pub fn unsupported(path: &str, field: &str) -> Invalid {
    Invalid(format!("{path}.{} is not supported; remove it", clipped(field)))
}

pub fn refuse_if_set(path: &str, fields: &UnsupportedFields) -> Result<(), Invalid> {
    match fields.iter().find(|(_, value)| is_set(value)) {
        Some((name, _)) => Err(unsupported(path, name)),
        None => Ok(()),
    }
}

/// Says which value of a spec has the wrong type, in the words of a manifest and not in those of serde.
pub fn wrong_type(mismatch: &TypeMismatch) -> Invalid {
    let path = match mismatch.path().iter().next() {
        Some(_) => format!("spec.{}", mismatch.path()),
        None => "spec".to_owned(),
    };
    // serde tells the expected type only at the end of its message.
    let problem = match mismatch.inner().to_string().rsplit(", expected ").next() {
        Some("a sequence") => "is not a list; make it one",
        Some("a string") => "is not a string; put it in quotes",
        Some("a boolean") => "is not true or false; make it one of them",
        Some("i64") if path.ends_with(".count") => NOT_A_COUNT,
        Some("i64") => "is not a whole number; make it one",
        _ => "is not a map; make it one",
    };
    Invalid(format!("{path} {problem}"))
}

/// Null, `false`, an empty string, an empty list and a map of such values all count as unset.
pub fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(_) => true,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.values().any(is_set),
    }
}
