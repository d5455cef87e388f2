//! The elements of the file at `BINDING_CONTEXT_PATH`, as JSON text. They are a promise.

use serde::Serialize;
use serde_json::{Value, json};

use super::config::{Binding, Trigger, Version};
use super::filter::Filters;

/// For a binding that no event triggers.
pub fn of_time(binding: &Binding, version: Version) -> String {
    let name = &binding.name;
    let context = match (&binding.trigger, version) {
        (Trigger::Schedule { group: Some(group), .. }, _) => {
            json!({ "binding": name, "type": "Group", "groupName": group })
        }
        (Trigger::Schedule { .. }, Version::V1) => json!({ "binding": name, "type": "Schedule" }),
        _ => json!({ "binding": name }),
    };
    context.to_string()
}

pub fn of_event(binding: &Binding, event: &impl Serialize, filter_result: Option<Value>) -> String {
    let mut context = json!({ "binding": binding.name, "type": "NodeplugEvent", "event": event });
    if let Some(result) = filter_result {
        context["filterResult"] = result;
    }
    context.to_string()
}

/// `None` if the binding's filter turns the event down.
pub fn of_filtered_event(
    binding: &Binding,
    event: &impl Serialize,
    filters: &mut Filters,
) -> Result<Option<String>, String> {
    let result = binding.filter().map(|filter| filters.apply(filter, json!(event).to_string())).transpose();
    let result = result.map_err(|error| format!("the jqFilter of {:?} {error}", binding.name))?;
    let passes = !matches!(result, Some(Value::Null | Value::Bool(false)));
    Ok(passes.then(|| of_event(binding, event, result)))
}

pub fn array<'a>(contexts: impl IntoIterator<Item = &'a str>) -> String {
    format!("[{}]\n", contexts.into_iter().collect::<Vec<_>>().join(","))
}
