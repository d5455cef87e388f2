//! Which objects a list or a watch is about: its namespace, its label selector and its field selector.

use super::Kind;
use super::object::Object;
use crate::base::error::Invalid;
use crate::base::text::{clipped, listed};
use crate::kube::is_valid_label;
use crate::kube::labels::holds;

#[derive(Clone)]
pub struct Selection {
    pub kind: Kind,
    /// Empty for all namespaces.
    pub namespace: String,
    labels: LabelSelector,
    fields: Vec<Requirement>,
}

#[derive(Clone)]
struct Requirement {
    key: String,
    /// As in a manifest's `matchExpressions`.
    operator: &'static str,
    values: Vec<String>,
}

/// A label selector in the form that kubectl takes.
#[derive(Clone, Default)]
pub struct LabelSelector(Vec<Requirement>);

impl LabelSelector {
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        label_requirements(text).map(Self).ok_or_else(|| {
            Invalid(format!(
                "the label selector {:?} is not valid; write it like a=b,c!=d,e in (f,g),!h",
                clipped(text)
            ))
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `label` gives the value of a key.
    pub fn selects<Text: AsRef<str>>(&self, label: impl Fn(&str) -> Option<Text>) -> bool {
        self.0.iter().all(|it| holds(it.operator, &it.values, label(&it.key).as_ref().map(AsRef::as_ref)))
    }
}

impl Selection {
    pub fn all(kind: Kind, namespace: &str) -> Self {
        Self { kind, namespace: namespace.to_owned(), labels: LabelSelector::default(), fields: Vec::new() }
    }

    pub fn parse(kind: Kind, namespace: &str, labels: &str, fields: &str) -> Result<Self, Invalid> {
        let labels = LabelSelector::parse(labels)?;
        let fields = field_terms(fields).filter(|term| !term.is_empty());
        let fields = fields.map(|term| field_requirement(kind, term)).collect::<Result<_, _>>()?;
        Ok(Self { kind, namespace: namespace.to_owned(), labels, fields })
    }

    pub fn has_selectors(&self) -> bool {
        !self.labels.is_empty() || !self.fields.is_empty()
    }

    /// What the path of each selected object begins with.
    pub fn prefix(&self) -> String {
        if self.namespace.is_empty() { String::new() } else { format!("{}/", self.namespace) }
    }

    pub fn includes(&self, object: &Object) -> bool {
        (self.namespace.is_empty() || self.namespace == object.key.namespace())
            && self.labels.selects(|key| object.label(key))
            && self.fields.iter().all(|it| holds(it.operator, &it.values, object.field(&it.key)))
    }
}

/// Returns the one name that a field selector asks for, if it does. A role may allow a list of only that object.
pub fn selected_name(fields: &str) -> Option<String> {
    // Every kind can be selected by name.
    let terms = field_terms(fields).filter_map(|term| field_requirement(Kind::Node, term).ok());
    terms
        .filter(|term| term.key == "metadata.name" && term.operator == "In")
        .flat_map(|term| term.values)
        .next()
}

/// Splits at each comma that is not after a backslash. A parenthesis means nothing here.
fn field_terms(selector: &str) -> impl Iterator<Item = &str> {
    let mut is_escaped = false;
    selector.split(move |character| {
        let is_separator = character == ',' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        is_separator
    })
}

/// Splits at each comma that is not within parentheses.
fn label_terms(selector: &str) -> impl Iterator<Item = &str> {
    let mut is_in_list = false;
    selector.split(move |character| {
        match character {
            '(' => is_in_list = true,
            ')' => is_in_list = false,
            _ => {}
        }
        character == ',' && !is_in_list
    })
}

fn label_requirements(selector: &str) -> Option<Vec<Requirement>> {
    if selector.trim().is_empty() {
        return Some(Vec::new());
    }
    label_terms(selector).map(|term| label_requirement(term.trim())).collect()
}

fn label_requirement(term: &str) -> Option<Requirement> {
    let (key, operator, values) = match term.strip_prefix('!') {
        Some(key) => (key.trim(), "DoesNotExist", Vec::new()),
        None => {
            let key_length = term.find(|c: char| c.is_whitespace() || "=!<>(".contains(c));
            let (key, condition) = term.split_at(key_length.unwrap_or(term.len()));
            let (operator, values) = label_condition(condition.trim())?;
            (key, operator, values)
        }
    };
    let is_valid = is_valid_label(key, "") && values.iter().all(|value| is_valid_label(key, value));
    let values = values.into_iter().map(str::to_owned).collect();
    is_valid.then(|| Requirement { key: key.to_owned(), operator, values })
}

/// Reads what follows the key, and returns the operator and its values.
fn label_condition(condition: &str) -> Option<(&'static str, Vec<&str>)> {
    if condition.is_empty() {
        return Some(("Exists", Vec::new()));
    }
    for (written, operator) in [("==", "In"), ("=", "In"), ("!=", "NotIn"), (">", "Gt"), ("<", "Lt")] {
        if let Some(value) = condition.strip_prefix(written).map(str::trim) {
            let needs_number = matches!(operator, "Gt" | "Lt");
            return (!needs_number || value.parse::<i64>().is_ok()).then(|| (operator, vec![value]));
        }
    }
    let (word, list) = condition.strip_suffix(')')?.split_once('(')?;
    let operator = match word.trim() {
        "in" => "In",
        "notin" => "NotIn",
        _ => return None,
    };
    Some((operator, list.split(',').map(str::trim).collect()))
}

fn field_requirement(kind: Kind, term: &str) -> Result<Requirement, Invalid> {
    let (key, value) = term.split_once('=').ok_or_else(|| {
        Invalid(format!("the field selector {:?} is not valid; write it like a=b,c!=d", clipped(term)))
    })?;
    let (key, operator, value) = match key.strip_suffix('!') {
        Some(key) => (key, "NotIn", value),
        None => (key, "In", value.strip_prefix('=').unwrap_or(value)),
    };
    let own = kind.selectable_fields().iter().map(|(name, _)| *name);
    let known: Vec<_> = ["metadata.name", "metadata.namespace"].into_iter().chain(own).collect();
    if !known.contains(&key) {
        return Err(Invalid(format!(
            "field label not supported: {}; use one of {}",
            clipped(key),
            listed(known)
        )));
    }
    let value = value.replace("\\,", ",").replace("\\=", "=").replace("\\\\", "\\");
    Ok(Requirement { key: key.to_owned(), operator, values: vec![value] })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::base::testing::gap;

    #[test]
    fn selectors() {
        let metadata = json!({ "name": "a", "labels": { "zone": "east", "cores": "8", "x.io/blank": "" } });
        let slice = json!({ "metadata": metadata, "spec": { "driver": "d,e" } });
        let slice = Object::new(Kind::ResourceSlice, slice, 1);
        let cases = [
            ("", "", Some(true)),
            (" zone = east , cores>7,cores<9", "", Some(true)),
            ("zone==west", "", Some(false)),
            ("zone in (west, east),rack notin(1),!rack,cores", "", Some(true)),
            ("zone notin (east)", "", Some(false)),
            ("rack!=1,x.io/blank=", "", Some(true)),
            ("rack=", "", Some(false)),
            ("zone=east,", "", None),
            ("zone in east", "", None),
            ("zone=a b", "", None),
            ("cores>many", "", None),
            ("!zone=east", "", None),
            ("", "metadata.name==a,spec.driver=d\\,e,spec.nodeName=", Some(true)),
            ("", "metadata.name!=a", Some(false)),
            ("", "spec.other=a", None),
            ("", "metadata.name", None),
        ];
        for (labels, fields, want) in cases {
            let selection = Selection::parse(Kind::ResourceSlice, "", labels, fields);
            assert_eq!(selection.ok().map(|it| it.includes(&slice)), want, "{labels} {fields}");
        }
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn a_label_selector_selects_what_its_requirements_do(
            terms in prop::collection::vec(("[ab]", 0..7usize, "[12]?", "[12]"), 1..4),
            labels in prop::collection::btree_map("[ab]", "[12]?", 0..3),
            gap in gap(),
        ) {
            let (written, holds): (Vec<_>, Vec<_>) = terms.iter().map(|(key, form, value, number)| {
                let actual = labels.get(key);
                match form {
                    0 => (key.clone(), actual.is_some()),
                    1 => (format!("!{gap}{key}"), actual.is_none()),
                    2 => (format!("{key}{gap}={gap}{value}"), actual == Some(value)),
                    3 => (format!("{key}{gap}!={gap}{value}"), actual != Some(value)),
                    4 => (format!("{key} in{gap}({value},{gap}{number})"), [Some(value), Some(number)].contains(&actual)),
                    5 => (format!("{key} notin ({gap}{number}{gap})"), actual != Some(number)),
                    _ => (format!("{key}{gap}>{number}"), actual > Some(number)),
                }
            }).unzip();
            let selector = LabelSelector::parse(&written.join(&format!("{gap},{gap}"))).unwrap();
            prop_assert_eq!(selector.selects(|key| labels.get(key)), !holds.contains(&false));
        }

        #[test]
        fn a_field_selector_reads_back_whatever_its_values(values in prop::collection::vec(r"[a,=!()\\ ]{0,4}", 1..4)) {
            let escaped = |value: &String| value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
            let terms = Vec::from_iter(values.iter().map(|value| format!("reason={}", escaped(value))));
            let selection = Selection::parse(Kind::Event, "", "", &terms.join(","));
            prop_assert_eq!(selection.map(|it| Vec::from_iter(it.fields.into_iter().flat_map(|it| it.values))), Ok(values));
        }
    }
}
