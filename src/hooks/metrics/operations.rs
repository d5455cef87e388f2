//! Reads the file at `METRICS_PATH`.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::base::error::Invalid;
use crate::base::text::{clipped, decoded};

const MAX_NAME_BYTES: usize = 256;
const MAX_LABELS: usize = 32;
const MAX_LABEL_BYTES: usize = 4096;
const MAX_BUCKETS: usize = 128;
pub const HOOK_LABEL: &str = "hook";

pub type Labels = BTreeMap<String, String>;

#[derive(Debug, Default, PartialEq)]
pub struct Operations {
    pub list: Vec<Operation>,
    /// How many had no action that we know.
    pub unknown: usize,
}

#[derive(Debug, PartialEq)]
pub struct Operation {
    pub group: Option<String>,
    /// Unset for `expire`.
    pub sample: Option<Sample>,
}

#[derive(Debug, PartialEq)]
pub struct Sample {
    pub name: String,
    pub labels: Labels,
    pub action: Action,
    pub value: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Add,
    Set,
    Observe { buckets: Vec<f64> },
}

#[derive(Deserialize)]
struct Written {
    name: Option<String>,
    action: Option<String>,
    value: Option<f64>,
    add: Option<f64>,
    set: Option<f64>,
    buckets: Option<Vec<f64>>,
    labels: Option<Labels>,
    group: Option<String>,
}

pub fn parse_operations(bytes: &[u8]) -> Result<Operations, Invalid> {
    let mut operations = Operations::default();
    let text = decoded(bytes).map_err(|cause| Invalid(cause.to_string()))?;
    for (number, object) in (1..).zip(serde_json::Deserializer::from_str(&text).into_iter()) {
        let read = |object| serde_path_to_error::deserialize(serde_json::Value::Object(object));
        let operation = object
            .map_err(|cause| {
                Invalid(format!("{cause}; write JSON objects, with no commas or array around them"))
            })
            .and_then(|object| read(object).map_err(|cause| Invalid(format!("{cause}; correct that field"))))
            .and_then(Written::into_operation);
        match operation.map_err(|error| Invalid(format!("operation {number}: {}", clipped(&error.0))))? {
            Some(operation) => operations.list.push(operation),
            None => operations.unknown += 1,
        }
    }
    Ok(operations)
}

impl Written {
    fn into_operation(self) -> Result<Option<Operation>, Invalid> {
        let group = self.group.filter(|group| !group.is_empty());
        if group.as_ref().is_some_and(|group| group.len() > MAX_NAME_BYTES) {
            return Err(Invalid(format!("its group is longer than {MAX_NAME_BYTES} bytes; shorten it")));
        }
        let (action, value) = match (self.add, self.set) {
            (Some(value), None) => ("add", Some(value)),
            (None, Some(value)) => ("set", Some(value)),
            _ => (self.action.as_deref().unwrap_or_default(), self.value),
        };
        let action = match action {
            "expire" => return Ok(Some(Operation { group, sample: None })),
            "add" if value.is_some_and(|value| value < 0.0) => {
                return Err(Invalid("a counter cannot go down; use set".into()));
            }
            "add" => Action::Add,
            "set" => Action::Set,
            "observe" => Action::Observe { buckets: checked_buckets(self.buckets.unwrap_or_default())? },
            _ => return Ok(None),
        };
        let name = self.name.ok_or_else(|| Invalid("it has no name; add one".into()))?;
        check_name("metric", &name, "_:")?;
        let labels = checked_labels(self.labels.unwrap_or_default(), &action)?;
        let value = value.ok_or_else(|| Invalid("it has no value; add one".into()))?;
        Ok(Some(Operation { group, sample: Some(Sample { name, labels, action, value }) }))
    }
}

fn check_name(kind: &str, name: &str, punctuation: &str) -> Result<(), Invalid> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || punctuation.contains(c);
    if name.len() <= MAX_NAME_BYTES
        && name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(is_allowed)
    {
        return Ok(());
    }
    Err(Invalid(format!(
        "{name:.300?} is not a {kind} name; use up to {MAX_NAME_BYTES} letters, digits and _, with no digit first"
    )))
}

fn checked_labels(mut labels: Labels, action: &Action) -> Result<Labels, Invalid> {
    // Prometheus treats an empty label as absent, and the daemon sets the `hook` label itself.
    labels.retain(|name, value| !value.is_empty() && name != HOOK_LABEL);
    let bytes: usize = labels.iter().map(|(name, value)| name.len() + value.len()).sum();
    if labels.len() > MAX_LABELS || bytes > MAX_LABEL_BYTES {
        return Err(Invalid(format!(
            "it has more than {MAX_LABELS} labels, or {MAX_LABEL_BYTES} bytes of them; use fewer"
        )));
    }
    for name in labels.keys() {
        check_name("label", name, "_")?;
        if name.starts_with("__") || (name == "le" && matches!(action, Action::Observe { .. })) {
            return Err(Invalid(format!("the label {name} is Prometheus' own; rename it")));
        }
    }
    Ok(labels)
}

fn checked_buckets(buckets: Vec<f64>) -> Result<Vec<f64>, Invalid> {
    let is_valid = (1..=MAX_BUCKETS).contains(&buckets.len()) && buckets.is_sorted_by(|a, b| a < b);
    if !is_valid {
        return Err(Invalid(format!("observe needs buckets; give 1 to {MAX_BUCKETS}, in rising order")));
    }
    Ok(buckets)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::{is_readable, mangled_values};

    #[test]
    fn a_shortcut_alone_wins_and_an_unknown_action_is_counted() {
        let text = r#"{"name":"a","add":2,"action":"set","value":9}{"name":"a","set":3}
            {"name":"a","add":1,"set":1,"action":"set","value":4} {"name":"a","add":1,"set":1}
            {"name":"a","action":"multiply","value":1}"#;
        let operations = parse_operations(text.replace('\n', "\r\n\r\n").as_bytes()).unwrap();
        let samples: Vec<_> =
            operations.list.into_iter().filter_map(|it| it.sample).map(|it| (it.action, it.value)).collect();
        assert_eq!(samples, [(Action::Add, 2.0), (Action::Set, 3.0), (Action::Set, 4.0)]);
        assert_eq!(operations.unknown, 2);
    }

    #[test]
    fn an_error_names_the_operation_and_the_cause() {
        for (text, cause) in [
            (r#"{"name":"a","set":"#, "EOF"),
            (r#"[{"name":"a","set":1}]"#, "no commas or array"),
            (r#"{"set":1}"#, "no name"),
            (r#"{"name":"a","action":"add"}"#, "no value"),
            (r#"{"name":"a","set":"1"}"#, "set: invalid type"),
            (r#"{"name":"a","add":-1}"#, "cannot go down"),
            (r#"{"name":"a b\nc","set":1}"#, "not a metric name"),
            (r#"{"name":"","set":1}"#, "not a metric name"),
            (r#"{"name":"a","set":1,"labels":{"1":"b"}}"#, "not a label name"),
            (r#"{"name":"a","set":1,"labels":{"n":1}}"#, "labels.n: invalid type"),
            (r#"{"name":"a","set":1,"labels":{"__name__":"b"}}"#, "Prometheus' own"),
            (r#"{"name":"a","action":"observe","value":1}"#, "needs buckets"),
            (r#"{"name":"a","action":"observe","value":1,"buckets":[2,2]}"#, "rising order"),
            (
                r#"{"name":"a","action":"observe","value":1,"buckets":[2],"labels":{"le":"1"}}"#,
                "Prometheus' own",
            ),
        ] {
            let error =
                parse_operations(format!("{{\"action\":\"expire\"}}\n{text}").as_bytes()).unwrap_err();
            assert!(error.0.starts_with("operation 2: ") && error.0.contains(cause), "{text}: {error}");
        }
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(1000))]

        #[test]
        fn what_is_taken_is_fit_for_prometheus(
            written in mangled_values("{name: a_b, action: observe, value: 1, buckets: [1, 2], labels: {c: d}, group: g}"),
            label in "[a_0é-]{0,3}",
        ) {
            let is_name = |name: &str| name.starts_with(['a', 'c', '_', 'x']) && !name.contains(['é', '-', '/', ' ', '.']);
            match parse_operations(written.to_string().replace("\"c\":", &format!("\"{label}\":")).as_bytes()) {
                Ok(operations) => for Sample { name, labels, action, value } in operations.list.into_iter().filter_map(|it| it.sample) {
                    prop_assert!(is_name(&name) && labels.keys().all(|key| is_name(key)) && value.is_finite());
                    assert!(matches!(action, Action::Observe { buckets } if buckets.is_sorted() && !buckets.is_empty()));
                },
                Err(error) => prop_assert!(is_readable(&error.0)),
            }
        }
    }
}
