//! The elements of the file at `BINDING_CONTEXT_PATH`, as JSON text. Hooks rely on their format, so it must not
//! change.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;
use serde_json::{Value, json};

use super::config::{Binding, Rule, Trigger, Version, WatchEvent};
use super::filter::Filters;
use super::watches::{Difference, Item, Snapshot};
use crate::hooks::error::FilterFailed;

/// The whole file. Objects are added to the text only as the file is written, so that they are as recent as possible
/// and are not copied.
#[derive(Default)]
pub struct Contexts(pub Vec<Context>);

#[derive(Default)]
pub struct Context {
    /// A JSON object.
    pub text: String,
    pub objects: Option<Snapshot>,
    pub snapshots: Vec<(String, Snapshot)>,
}

/// Displays an item's JSON fields under the given keys, each after a comma.
struct Fields<'a>(&'a Item, [&'static str; 2]);

const CURRENT: [&str; 2] = ["object", "filterResult"];
const PREVIOUS: [&str; 2] = ["oldObject", "oldFilterResult"];

/// The context for a binding that no event triggers.
pub fn of_time(binding: &Binding, version: Version) -> String {
    let name = &binding.name;
    of_group(binding).unwrap_or_else(|| match (&binding.trigger, version) {
        (Trigger::Schedule { .. }, Version::V1) => json!({ "binding": name, "type": "Schedule" }).to_string(),
        _ => json!({ "binding": name }).to_string(),
    })
}

fn of_group(binding: &Binding) -> Option<String> {
    Some(
        json!({ "binding": binding.name, "type": "Group", "groupName": binding.group.as_ref()? }).to_string(),
    )
}

pub fn of_synchronization(binding: &Binding) -> String {
    of_group(binding)
        .unwrap_or_else(|| json!({ "binding": binding.name, "type": "Synchronization" }).to_string())
}

pub fn of_change(
    binding: &Binding,
    kind: &str,
    Difference { event, key, item, previous }: &Difference,
) -> String {
    let name = json!(binding.name);
    if binding.watched().is_some_and(|watched| watched.version == Version::V0) {
        let event = match event {
            WatchEvent::Added => "add",
            WatchEvent::Modified => "update",
            WatchEvent::Deleted => "delete",
        };
        let context = json!({
            "binding": name, "resourceEvent": event,
            "resourceNamespace": key.namespace, "resourceKind": kind, "resourceName": key.name,
        });
        return context.to_string();
    }
    of_group(binding).unwrap_or_else(|| {
        let now = Fields(item, CURRENT);
        let before = previous.as_ref().map(|it| Fields(it, PREVIOUS).to_string());
        format!(
            r#"{{"binding":{name},"type":"Event","watchEvent":"{event:?}"{now}{}}}"#,
            before.unwrap_or_default()
        )
    })
}

/// `request` is JSON text.
pub fn of_admission(binding: &Binding, is_mutating: bool, request: &str) -> String {
    let kind = if is_mutating { "Mutating" } else { "Validating" };
    format!(r#"{{"binding":{},"type":"{kind}","review":{{"request":{request}}}}}"#, json!(binding.name))
}

pub fn of_conversion(binding: &Binding, rule: &Rule, request: &impl Serialize) -> String {
    let context = json!({
        "binding": binding.name, "type": "Conversion",
        "fromVersion": rule.from_version, "toVersion": rule.to_version, "review": { "request": request },
    });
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
) -> Result<Option<String>, FilterFailed> {
    let result = binding.filter().map(|filter| filters.apply(filter, &json!(event).to_string())).transpose();
    let result =
        result.map_err(|error| FilterFailed(format!("the jqFilter of {:?} {error}", binding.name)))?;
    let passes = !matches!(result, Some(Value::Null | Value::Bool(false)));
    Ok(passes.then(|| of_event(binding, event, result)))
}

impl FromIterator<String> for Contexts {
    fn from_iter<T: IntoIterator<Item = String>>(texts: T) -> Self {
        Self(texts.into_iter().map(|text| Context { text, ..Context::default() }).collect())
    }
}

impl Display for Contexts {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write_list(f, ["[", "]\n"], &self.0, |f, Context { text, objects, snapshots }| {
            let Some(open) = text.strip_suffix('}') else { return f.write_str(text) };
            f.write_str(open)?;
            if let Some(objects) = objects {
                write_items(f, r#","objects""#, objects)?;
            }
            if !snapshots.is_empty() {
                let write =
                    |f: &mut Formatter, (name, items): &(String, _)| write_items(f, json!(name), items);
                write_list(f, [r#","snapshots":{"#, "}"], snapshots, write)?;
            }
            f.write_str("}")
        })
    }
}

impl Display for Fields<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self(item, keys) = self;
        let error = item.filter_error().filter(|_| *keys == CURRENT).map(|error| json!(error).to_string());
        let fields = [
            (keys[0], item.object.as_deref()),
            (keys[1], item.filter_result()),
            ("filterError", error.as_deref()),
        ];
        for (key, json) in fields {
            if let Some(json) = json {
                write!(f, r#","{key}":{json}"#)?;
            }
        }
        Ok(())
    }
}

fn write_items(f: &mut Formatter, key: impl Display, items: &Snapshot) -> fmt::Result {
    write!(f, "{key}:")?;
    write_list(f, ["[", "]"], items.values(), |f, item| {
        write!(f, "{{{}}}", Fields(item, CURRENT).to_string().trim_start_matches(','))
    })
}

fn write_list<T>(
    f: &mut Formatter,
    [open, close]: [&str; 2],
    all: impl IntoIterator<Item = T>,
    write: impl Fn(&mut Formatter, T) -> fmt::Result,
) -> fmt::Result {
    f.write_str(open)?;
    for (position, one) in all.into_iter().enumerate() {
        f.write_str(if position == 0 { "" } else { "," })?;
        write(f, one)?;
    }
    f.write_str(close)
}
