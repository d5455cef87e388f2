//! The bindings that watch Kubernetes objects, in both versions.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::Deserialize;

use super::schema::{Common, not_empty};
use super::selectors::{FieldSelector, LabelSelector};
use super::{Binding, Trigger, Version};
use crate::base::error::Invalid;
use crate::base::text::{clipped, given, is_dns_name, is_plain_name};
use crate::hooks::cron::parse_duration;

/// The limit on one binding's watches. A binding needs a watch for each name in each namespace.
pub const MAX_WATCHES: usize = 1000;
const MAX_KIND_BYTES: usize = 253;
const SHORTEST_RELIST_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum WatchEvent {
    Added,
    Modified,
    Deleted,
}

#[derive(Debug, PartialEq)]
pub enum Namespaces {
    /// An empty set selects all.
    Named(BTreeSet<String>),
    Labelled(String),
}

#[derive(Debug, PartialEq)]
pub struct Watched {
    pub version: Version,
    pub api_version: Option<String>,
    pub kind: String,
    pub namespaces: Namespaces,
    /// An empty set selects all.
    pub names: BTreeSet<String>,
    pub labels: String,
    pub fields: String,
    pub events: Vec<WatchEvent>,
    pub filter: Option<String>,
    pub keeps_objects: bool,
    pub synchronizes: bool,
    pub awaits_synchronization: bool,
    pub relist_period: Option<Duration>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WatchV1 {
    name: Option<String>,
    kind: String,
    api_version: Option<String>,
    execute_hook_on_event: Option<Vec<WatchEvent>>,
    watch_event: Option<Vec<WatchEvent>>,
    execute_hook_on_synchronization: Option<bool>,
    wait_for_synchronization: Option<bool>,
    resynchronization_period: Option<String>,
    keep_full_objects_in_memory: Option<bool>,
    jq_filter: Option<String>,
    name_selector: Option<NameSelector>,
    label_selector: Option<LabelSelector>,
    field_selector: Option<FieldSelector>,
    namespace: Option<NamespaceSelector>,
    #[serde(default)]
    allow_failure: bool,
    queue: Option<String>,
    group: Option<String>,
    #[serde(default, deserialize_with = "not_empty")]
    include_snapshots_from: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NameSelector {
    match_names: BTreeSet<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NamespaceSelector {
    name_selector: Option<NameSelector>,
    label_selector: Option<LabelSelector>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WatchV0 {
    name: Option<String>,
    kind: String,
    #[serde(default)]
    event: Vec<EventV0>,
    selector: Option<LabelSelector>,
    object_name: Option<String>,
    namespace_selector: Option<NamespacesV0>,
    jq_filter: Option<String>,
    #[serde(default)]
    allow_failure: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum EventV0 {
    Add,
    Update,
    Delete,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NamespacesV0 {
    match_names: BTreeSet<String>,
    any: bool,
}

impl Watched {
    pub fn synchronization_covers_events(&self) -> bool {
        self.synchronizes && self.awaits_synchronization
    }
}

impl WatchV0 {
    pub fn into_binding(self) -> Result<Binding, Invalid> {
        let events = self.event.iter().map(|event| match event {
            EventV0::Add => WatchEvent::Added,
            EventV0::Update => WatchEvent::Modified,
            EventV0::Delete => WatchEvent::Deleted,
        });
        let namespaces = self.namespace_selector.filter(|it| !it.any);
        let name_selector = namespaces.map(|it| NameSelector { match_names: it.match_names });
        let newer = WatchV1 {
            name: self.name,
            kind: self.kind,
            execute_hook_on_event: Some(events.collect()),
            execute_hook_on_synchronization: Some(false),
            keep_full_objects_in_memory: Some(false),
            jq_filter: self.jq_filter,
            name_selector: given(self.object_name).map(|name| NameSelector { match_names: [name].into() }),
            label_selector: self.selector,
            namespace: Some(NamespaceSelector { name_selector, label_selector: None }),
            allow_failure: self.allow_failure,
            ..WatchV1::default()
        };
        newer.into_binding(Version::V0)
    }
}

impl WatchV1 {
    pub fn into_binding(self, version: Version) -> Result<Binding, Invalid> {
        use WatchEvent::{Added, Deleted, Modified};
        let kind = self.kind.trim().to_owned();
        let api_version = given(self.api_version);
        check_kind(api_version.as_deref(), &kind)?;
        let names = self.name_selector.unwrap_or_default().match_names;
        let fields = self.field_selector.unwrap_or_default();
        if !names.is_empty() && fields.tests_the_name() {
            return Err(Invalid(
                "it has both a nameSelector and a fieldSelector on metadata.name; remove one".into(),
            ));
        }
        if names.contains("") {
            return Err(Invalid("nameSelector has an empty name; remove it".into()));
        }
        let namespaces = self.namespace.unwrap_or_default().check(names.len())?;
        let watched = Watched {
            version,
            api_version,
            kind,
            namespaces,
            names,
            labels: self.label_selector.unwrap_or_default().text()?,
            fields: fields.text()?,
            events: self.execute_hook_on_event.or(self.watch_event).unwrap_or(vec![Added, Modified, Deleted]),
            filter: given(self.jq_filter),
            keeps_objects: self.keep_full_objects_in_memory.unwrap_or(true),
            synchronizes: self.execute_hook_on_synchronization.unwrap_or(true),
            awaits_synchronization: self.wait_for_synchronization.unwrap_or(true),
            relist_period: relist_period(self.resynchronization_period)?,
        };
        let Self { name, queue, allow_failure, group, include_snapshots_from: snapshots, .. } = self;
        Ok(Common { name, queue, allow_failure, group, snapshots }.bind(Trigger::Watch(watched.into())))
    }
}

impl NamespaceSelector {
    fn check(self, names: usize) -> Result<Namespaces, Invalid> {
        let named =
            self.name_selector.filter(|_| self.label_selector.is_none()).unwrap_or_default().match_names;
        if let Some(wrong) = named.iter().find(|name| !is_dns_name(name)) {
            return Err(Invalid(format!("{:?} cannot name a namespace; correct it", clipped(wrong))));
        }
        if named.len().max(1) * names.max(1) > MAX_WATCHES {
            return Err(Invalid(format!(
                "its names and namespaces need over {MAX_WATCHES} watches; select by labels"
            )));
        }
        let labelled = self.label_selector.map(|selector| selector.text()).transpose();
        Ok(labelled
            .map_err(|error| Invalid(format!("namespace.{error}")))?
            .map_or(Namespaces::Named(named), Namespaces::Labelled))
    }
}

/// Accepts a version with its group or without.
pub fn is_api_version(text: &str) -> bool {
    text.splitn(2, '/').all(is_dns_name)
}

pub fn check_kind(api_version: Option<&str>, kind: &str) -> Result<(), Invalid> {
    if !is_plain_name(kind, MAX_KIND_BYTES) {
        return Err(Invalid(format!("{:?} is no kind; write one such as ConfigMap", clipped(kind))));
    }
    match api_version.filter(|it| !is_api_version(it)) {
        Some(wrong) => {
            Err(Invalid(format!("{:?} is no apiVersion; write one such as v1 or apps/v1", clipped(wrong))))
        }
        None => Ok(()),
    }
}

fn relist_period(written: Option<String>) -> Result<Option<Duration>, Invalid> {
    let period = given(written).map(|text| parse_duration(&text)).transpose();
    let period = period.map_err(|error| Invalid(format!("resynchronizationPeriod: {error}")))?;
    Ok(period.filter(|period| !period.is_zero()).map(|period| period.max(SHORTEST_RELIST_PERIOD)))
}
