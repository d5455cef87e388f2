//! The bindings that the API server calls: admission and conversion.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::schema::{Common, not_empty};
use super::selectors::LabelSelector;
use super::watches::is_api_version;
use super::{Binding, Trigger};
use crate::base::error::Invalid;
use crate::base::text::{clipped, is_dns_name};

const MAX_CONVERSIONS: usize = 256;
const DEFAULT_TIMEOUT_SECONDS: u64 = 10;
const MAX_TIMEOUT_SECONDS: u64 = 30;

#[derive(Debug, PartialEq)]
pub struct Admission {
    pub is_mutating: bool,
    pub ignores_failure: bool,
    pub timeout: Duration,
    /// Its entry in a webhook configuration, without `clientConfig`.
    pub entry: Value,
}

#[derive(Debug, PartialEq)]
pub struct Conversion {
    pub crd: String,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Rule {
    pub from_version: String,
    pub to_version: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WrittenAdmission {
    name: String,
    #[serde(default, deserialize_with = "not_empty")]
    rules: Vec<AdmissionRule>,
    #[serde(default)]
    failure_policy: FailurePolicy,
    #[serde(default)]
    side_effects: SideEffects,
    timeout_seconds: Option<u64>,
    #[serde(default)]
    label_selector: LabelSelector,
    #[serde(default)]
    namespace: NamespaceSelector,
    #[serde(default)]
    match_conditions: Vec<Condition>,
    group: Option<String>,
    #[serde(default, deserialize_with = "not_empty")]
    include_snapshots_from: Vec<String>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct AdmissionRule {
    #[serde(deserialize_with = "not_empty")]
    operations: Vec<Operation>,
    #[serde(deserialize_with = "not_empty")]
    api_groups: Vec<String>,
    #[serde(deserialize_with = "not_empty")]
    api_versions: Vec<String>,
    #[serde(deserialize_with = "not_empty")]
    resources: Vec<String>,
    #[serde(default)]
    scope: Scope,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "UPPERCASE")]
enum Operation {
    Create,
    Update,
    Delete,
    Connect,
    #[serde(rename = "*")]
    Any,
}

#[derive(Default, Deserialize, Serialize)]
enum Scope {
    Cluster,
    Namespaced,
    #[default]
    #[serde(rename = "*")]
    Any,
}

#[derive(Default, PartialEq, Deserialize, Serialize)]
enum FailurePolicy {
    #[default]
    Fail,
    Ignore,
}

#[derive(Default, Deserialize, Serialize)]
enum SideEffects {
    #[default]
    None,
    NoneOnDryRun,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NamespaceSelector {
    label_selector: LabelSelector,
}

#[derive(Deserialize, Serialize)]
struct Condition {
    name: String,
    expression: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WrittenConversion {
    name: String,
    crd_name: String,
    #[serde(deserialize_with = "not_empty")]
    conversions: Vec<Rule>,
    group: Option<String>,
    #[serde(default, deserialize_with = "not_empty")]
    include_snapshots_from: Vec<String>,
}

impl WrittenAdmission {
    pub fn into_binding(self, is_mutating: bool) -> Result<Binding, Invalid> {
        let Self { name, group, include_snapshots_from: snapshots, .. } = self;
        if !is_dns_name(&name) || name.split('.').count() < 3 {
            let name = clipped(&name);
            return Err(Invalid(format!(
                "{name:?} cannot name a webhook; use three lower-case parts, as in a.example.com"
            )));
        }
        let seconds = self.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        if !(1..=MAX_TIMEOUT_SECONDS).contains(&seconds) {
            return Err(Invalid(format!("timeoutSeconds is out of range; use 1 to {MAX_TIMEOUT_SECONDS}")));
        }
        self.label_selector.text()?;
        self.namespace.label_selector.text().map_err(|error| Invalid(format!("namespace.{error}")))?;
        // The entry spells out the server's defaults, so that it compares as equal to what the server stores.
        let mut entry = json!({
            "name": name,
            "rules": self.rules,
            "failurePolicy": self.failure_policy,
            "matchPolicy": "Equivalent",
            "namespaceSelector": self.namespace.label_selector,
            "objectSelector": self.label_selector,
            "sideEffects": self.side_effects,
            "timeoutSeconds": seconds,
            "admissionReviewVersions": ["v1", "v1beta1"],
        });
        if !self.match_conditions.is_empty() {
            entry["matchConditions"] = json!(self.match_conditions);
        }
        if is_mutating {
            entry["reinvocationPolicy"] = "Never".into();
        }
        let ignores_failure = self.failure_policy == FailurePolicy::Ignore;
        let admission =
            Admission { is_mutating, ignores_failure, timeout: Duration::from_secs(seconds), entry };
        Ok(Common { name: Some(name), group, snapshots, ..Common::default() }
            .bind(Trigger::Admission(admission)))
    }
}

impl WrittenConversion {
    pub fn into_binding(self) -> Result<Binding, Invalid> {
        let Self { name, crd_name: crd, conversions: rules, group, include_snapshots_from: snapshots } = self;
        if !is_dns_name(&crd) || !crd.contains('.') {
            return Err(Invalid(format!(
                "{:?} is no crdName; write one such as crontabs.example.com",
                clipped(&crd)
            )));
        }
        if rules.len() > MAX_CONVERSIONS {
            return Err(Invalid(format!("it has more than {MAX_CONVERSIONS} conversions; split it")));
        }
        let versions = rules.iter().flat_map(|rule| [&rule.from_version, &rule.to_version]);
        if let Some(wrong) = versions.into_iter().find(|it| !is_api_version(it)) {
            return Err(Invalid(format!(
                "{:?} is no version; write one such as v1 or example.com/v1",
                clipped(wrong)
            )));
        }
        let common = Common { name: Some(name), group, snapshots, ..Common::default() };
        Ok(common.bind(Trigger::Conversion(Conversion { crd, rules })))
    }
}
