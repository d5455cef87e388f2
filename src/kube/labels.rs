//! Label selectors, node affinity and topology terms.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    NodeSelectorRequirement, NodeSelectorTerm, TopologySelectorTerm, VolumeNodeAffinity,
};
#[cfg(test)]
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::base::text::{is_dns_name, is_plain_name};

/// The limit on the length of a label's value, and of its key without the prefix.
const MAX_LABEL_PART: usize = 63;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub name: String,
    pub labels: Labels,
}

impl Node {
    pub fn meets(&self, affinity: &Option<VolumeNodeAffinity>) -> bool {
        let required = affinity.as_ref().and_then(|affinity| affinity.required.as_ref());
        required.is_none_or(|required| required.node_selector_terms.iter().any(|term| self.meets_term(term)))
    }

    /// An empty term matches nothing.
    fn meets_term(&self, term: &NodeSelectorTerm) -> bool {
        let is_empty = term.match_expressions.iter().chain(&term.match_fields).all(Vec::is_empty);
        !is_empty && self.unmet(term).next().is_none()
    }

    /// The requirements of the term that this node does not meet. The only field that a term can name is the node's name.
    pub fn unmet<'a>(
        &'a self,
        term: &'a NodeSelectorTerm,
    ) -> impl Iterator<Item = &'a NodeSelectorRequirement> {
        let fails = |it: &NodeSelectorRequirement, value: Option<&String>| {
            !holds(&it.operator, it.values.as_deref().unwrap_or_default(), value.map(String::as_str))
        };
        let labels =
            term.match_expressions.iter().flatten().filter(move |it| fails(it, self.labels.get(&it.key)));
        let fields = term.match_fields.iter().flatten().filter(move |it| fails(it, Some(&self.name)));
        labels.chain(fields)
    }

    /// Whether the node matches any of the terms. With no terms, every node matches.
    pub fn is_within(&self, terms: &[TopologySelectorTerm]) -> bool {
        let matches = |term: &TopologySelectorTerm| {
            let each = term.match_label_expressions.iter().flatten();
            let each = each.map(|it| self.labels.get(&it.key).is_some_and(|value| it.values.contains(value)));
            each.reduce(|all, this| all && this).unwrap_or(false)
        };
        terms.is_empty() || terms.iter().any(matches)
    }
}

/// Whether Kubernetes would accept the label.
pub fn is_valid_label(key: &str, value: &str) -> bool {
    let (prefix, name) = key.split_once('/').unwrap_or(("any", key));
    is_dns_name(prefix)
        && is_plain_name(name, MAX_LABEL_PART)
        && (value.is_empty() || is_plain_name(value, MAX_LABEL_PART))
}

#[cfg(test)]
pub fn selects(selector: &LabelSelector, labels: &Option<Labels>) -> bool {
    let label = |key| labels.as_ref().and_then(|labels| labels.get(key));
    selector.match_labels.iter().flatten().all(|(key, value)| label(key) == Some(value))
        && selector.match_expressions.iter().flatten().all(|it| {
            holds(&it.operator, it.values.as_deref().unwrap_or_default(), label(&it.key).map(String::as_str))
        })
}

/// Whether a label or a field with the value `actual` meets one requirement of a selector.
pub fn holds(operator: &str, values: &[String], actual: Option<&str>) -> bool {
    let is_listed = values.iter().any(|value| Some(value.as_str()) == actual);
    let numbers = || Some((actual?.parse::<i64>().ok()?, values.first()?.parse::<i64>().ok()?));
    match operator {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => actual.is_some(),
        "DoesNotExist" => actual.is_none(),
        "Gt" => numbers().is_some_and(|(actual, bound)| actual > bound),
        "Lt" => numbers().is_some_and(|(actual, bound)| actual < bound),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn node_affinity() {
        let labels = [("zone", "a"), ("cores", "8")].map(|(key, value)| (key.into(), value.into()));
        let node = Node { name: "n1".into(), labels: labels.into() };
        let cases = [
            ("[]", false),
            ("[{}]", false),
            ("[{matchExpressions: [{key: zone, operator: In, values: [b, a]}]}]", true),
            ("[{matchExpressions: [{key: rack, operator: In, values: [a]}]}]", false),
            ("[{matchExpressions: [{key: rack, operator: NotIn, values: [a]}]}]", true),
            ("[{matchExpressions: [{key: zone, operator: NotIn, values: [a]}]}]", false),
            (
                "[{matchExpressions: [{key: zone, operator: Exists}, {key: zone, operator: DoesNotExist}]}]",
                false,
            ),
            (
                "[{}, {matchExpressions: [{key: zone, operator: Exists}, {key: rack, operator: DoesNotExist}]}]",
                true,
            ),
            ("[{matchExpressions: [{key: cores, operator: Gt, values: ['7']}]}]", true),
            ("[{matchExpressions: [{key: cores, operator: Gt, values: ['8']}]}]", false),
            ("[{matchExpressions: [{key: cores, operator: Lt, values: ['10']}]}]", true),
            ("[{matchExpressions: [{key: zone, operator: Lt, values: ['10']}]}]", false),
            ("[{matchFields: [{key: metadata.name, operator: In, values: [n1]}]}]", true),
            ("[{matchFields: [{key: metadata.name, operator: In, values: [n2]}]}]", false),
        ];
        for (terms, want) in cases {
            let affinity =
                serde_saphyr::from_str(&format!("required: {{nodeSelectorTerms: {terms}}}")).unwrap();
            assert_eq!(node.meets(&Some(affinity)), want, "{terms}");
        }
        assert!(node.meets(&None));
    }
}
