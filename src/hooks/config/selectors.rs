//! Selectors as hooks write them, checked and put in the API's own syntax.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::kube::is_valid_label;

const LABEL_RULE: &str = "use up to 63 letters and digits with '-', '_' or '.' between them, and for a key perhaps a prefix such as example.com/";

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct LabelSelector {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    match_labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    match_expressions: Vec<LabelTest>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct LabelTest {
    key: String,
    operator: LabelOperator,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    values: Vec<String>,
}

#[derive(Debug, Deserialize, Serialize)]
enum LabelOperator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct FieldSelector {
    match_expressions: Vec<FieldTest>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FieldTest {
    field: String,
    operator: FieldOperator,
    value: String,
}

#[derive(Deserialize)]
enum FieldOperator {
    #[serde(alias = "=", alias = "==")]
    Equals,
    #[serde(alias = "!=")]
    NotEquals,
}

impl LabelSelector {
    /// Selectors that differ only in their order give the same text, and so share a watch.
    pub fn text(&self) -> Result<String, Invalid> {
        let equalities = self.match_labels.iter().map(|(key, value)| {
            check_label(key, value)?;
            Ok(format!("{key}={value}"))
        });
        let terms = equalities.chain(self.match_expressions.iter().map(LabelTest::text));
        terms
            .collect::<Result<_, Invalid>>()
            .map(sorted)
            .map_err(|error| Invalid(format!("labelSelector: {error}")))
    }
}

impl LabelTest {
    fn text(&self) -> Result<String, Invalid> {
        use LabelOperator::{DoesNotExist, Exists, In, NotIn};
        let Self { key, operator, values } = self;
        values.iter().map(String::as_str).chain([""]).try_for_each(|value| check_label(key, value))?;
        match (operator, values.is_empty()) {
            (In, false) => Ok(format!("{key} in ({})", sorted(values.clone()))),
            (NotIn, false) => Ok(format!("{key} notin ({})", sorted(values.clone()))),
            (Exists, true) => Ok(key.clone()),
            (DoesNotExist, true) => Ok(format!("!{key}")),
            (In | NotIn, true) => Err(Invalid(format!("{operator:?} has no values for {key}; give some"))),
            (Exists | DoesNotExist, false) => {
                Err(Invalid(format!("{operator:?} has values for {key}; remove them")))
            }
        }
    }
}

impl FieldSelector {
    pub fn tests_the_name(&self) -> bool {
        self.match_expressions.iter().any(|test| test.field == "metadata.name")
    }

    pub fn text(&self) -> Result<String, Invalid> {
        let term = |FieldTest { field, operator, value }: &FieldTest| {
            if field.is_empty() || !field.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)) {
                return Err(Invalid(format!(
                    "fieldSelector: {:?} is no field; write one like status.phase",
                    clipped(field)
                )));
            }
            let sign = if let FieldOperator::Equals = operator { "=" } else { "!=" };
            Ok(format!("{field}{sign}{}", escaped(value)))
        };
        self.match_expressions.iter().map(term).collect::<Result<_, _>>().map(sorted)
    }
}

/// Escapes a value for use in a field selector.
pub fn escaped(value: &str) -> String {
    value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=")
}

fn check_label(key: &str, value: &str) -> Result<(), Invalid> {
    if is_valid_label(key, value) {
        return Ok(());
    }
    let label = clipped(format!("{key}={value}").trim_end_matches('='));
    Err(Invalid(format!("{label:?} is no label; {LABEL_RULE}")))
}

fn sorted(mut terms: Vec<String>) -> String {
    terms.sort();
    terms.join(",")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use std::collections::BTreeSet;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(1000))]

        #[test]
        fn a_field_value_cannot_add_a_term(values in prop::collection::vec(r"[a,=!\\]{0,4}", 1..4)) {
            let test = |value: &String| FieldTest { field: "f".into(), operator: FieldOperator::Equals, value: value.clone() };
            let text = FieldSelector { match_expressions: values.iter().map(test).collect() }.text().unwrap();
            // As the API server reads it.
            let (mut terms, mut characters) = (vec![String::new()], text.chars());
            while let Some(character) = characters.next() {
                match character {
                    ',' => terms.push(String::new()),
                    '=' => prop_assert_eq!(std::mem::take(terms.last_mut().unwrap()), "f"),
                    '\\' => terms.last_mut().unwrap().extend(characters.next()),
                    _ => terms.last_mut().unwrap().push(character),
                }
            }
            prop_assert_eq!(terms.iter().collect::<BTreeSet<_>>(), values.iter().collect());
        }

        #[test]
        fn a_label_cannot_add_a_term(key in "[a/ ,()=!]{1,3}", value in "[a ,()=!]{0,3}") {
            if let Ok(text) = (LabelSelector { match_labels: [(key, value)].into(), ..Default::default() }).text() {
                prop_assert_eq!(text.replace(['a', '/'], ""), "=");
            }
        }
    }
}
