//! Whether a name, `-l` or `-n` chooses a thing.

use clap::ValueEnum;
use serde_json::Value;

use crate::cli::args::{Listing, Scope};
use crate::kube::DEFAULT_NAMESPACE;
use crate::kube::server::LabelSelector;

/// The fields in which an event says what it is about.
const SUBJECTS: [&str; 9] =
    ["name", "resource", "device", "claim", "volume", "snapshot", "hook", "socket", "user"];

pub fn is_in_scope(kind: Listing, item: &Value, scope: &Scope) -> bool {
    let is_in_namespace = |namespace: &str| match kind {
        Listing::Events => namespaces_in(item).any(|it| it == namespace),
        _ => !kind.is_namespaced() || namespace == namespace_of(item),
    };
    let labels = if matches!(kind, Listing::Objects(_)) { &item["metadata"]["labels"] } else { item };
    scope.namespace().is_none_or(is_in_namespace)
        && scope.selector.as_ref().is_none_or(|selector| selector.selects(|key| as_label(&labels[key])))
}

/// A device is chosen by its own fields, its attributes and its resource's fields. Returns whether any is left.
pub fn keep_selected_devices(resource: &mut Value, selector: &LabelSelector) -> bool {
    let Value::Array(mut devices) = resource["devices"].take() else { return false };
    devices.retain(|device| {
        let places = [device, &device["attributes"], &*resource];
        selector.selects(|key| places.iter().find_map(|fields| as_label(&fields[key])))
    });
    let is_any_left = !devices.is_empty();
    resource["devices"] = devices.into();
    is_any_left
}

/// `label` may begin with its kind, as in `grant/train`.
pub fn is_about(event: &Value, label: &str) -> bool {
    let after_kind = label.split_once('/').filter(|(kind, _)| Listing::from_str(kind, true).is_ok());
    subjects_of(event).any(|subject| subject == label || after_kind.is_some_and(|(_, name)| subject == name))
}

/// The names of the things that the event is about. A name may come twice.
pub fn subjects_of(event: &Value) -> impl Iterator<Item = &str> {
    SUBJECTS.iter().filter_map(|field| event[field].as_str())
}

pub fn namespace_of(object: &Value) -> &str {
    object["metadata"]["namespace"].as_str().filter(|name| !name.is_empty()).unwrap_or(DEFAULT_NAMESPACE)
}

/// The namespaces of the volume claims, snapshots and resource claims that an event names.
fn namespaces_in(event: &Value) -> impl Iterator<Item = &str> {
    let list = |field: &str| event[field].as_array().into_iter().flatten();
    let labels = [&event["claim"], &event["snapshot"]].into_iter().chain(list("claims"));
    let of_storage = labels
        .filter_map(Value::as_str)
        .map(|label| label.split_once('/').map_or(DEFAULT_NAMESPACE, |(namespace, _)| namespace));
    of_storage.chain(list("resourceClaims").filter_map(|claim| claim["namespace"].as_str()))
}

fn as_label(field: &Value) -> Option<String> {
    match field {
        Value::String(text) => Some(text.clone()),
        Value::Null => None,
        other => Some(other.to_string()),
    }
}
