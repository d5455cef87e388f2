//! Fetches the things of one kind that a command line chooses.

use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;
use serde_json::Value;

use crate::cli::args::{Listing, Scope};
use crate::cli::queries::parse_all;
use crate::daemon::control::client::Client;
use crate::install::{self, require_root};
use crate::kube::DEFAULT_NAMESPACE;

/// The fields in which an event says what it is about.
const SUBJECTS: [&str; 9] =
    ["name", "resource", "device", "claim", "volume", "snapshot", "hook", "socket", "user"];

pub struct Chosen<'a> {
    pub kind: Listing,
    /// If there are none, all things within the scope are chosen.
    pub labels: Vec<String>,
    pub scope: &'a Scope,
    pub run_dir: &'a Path,
    pub state_dir: &'a Path,
}

impl Chosen<'_> {
    /// A name that nothing has is an error.
    pub fn fetch(&self) -> Result<Vec<Value>> {
        let mut items = Vec::new();
        if self.labels.is_empty() || self.kind == Listing::Events {
            items = self.fetch_one(None)?;
        } else {
            for label in &self.labels {
                items.extend(self.fetch_one(Some(label))?);
            }
        }
        items.retain(|item| self.takes(item));
        Ok(items)
    }

    /// The things of this name, or all of the kind, whatever the scope.
    pub fn fetch_one(&self, label: Option<&str>) -> Result<Vec<Value>> {
        match self.kind {
            Listing::Installs => {
                require_root("list installs")?;
                let installs = install::list(self.state_dir, self.run_dir, label)?;
                Ok(installs.iter().map(serde_json::to_value).collect::<Result<_, _>>()?)
            }
            Listing::Events => parse_all(&Client::connect(self.run_dir)?.events(0, false)?.events),
            kind => {
                parse_all(&Client::connect(self.run_dir)?.get(&kind.plural(), label.unwrap_or_default())?)
            }
        }
    }

    pub fn takes(&self, item: &Value) -> bool {
        let is_named = self.kind != Listing::Events
            || self.labels.is_empty()
            || self.labels.iter().any(|label| is_about(item, label));
        is_named && is_in_scope(self.kind, item, self.scope)
    }
}

pub fn is_in_scope(kind: Listing, item: &Value, scope: &Scope) -> bool {
    let labels = if matches!(kind, Listing::Objects(_)) { &item["metadata"]["labels"] } else { item };
    let label = |key: &str| match &labels[key] {
        Value::String(text) => Some(text.clone()),
        Value::Null => None,
        other => Some(other.to_string()),
    };
    let namespace = scope.namespace().filter(|_| kind.is_namespaced());
    namespace.is_none_or(|namespace| namespace == namespace_of(item))
        && scope.selector.as_ref().is_none_or(|selector| selector.selects(label))
}

/// `label` may begin with its kind, as in `grant/train`.
pub fn is_about(event: &Value, label: &str) -> bool {
    let after_kind = label.split_once('/').filter(|(kind, _)| Listing::from_str(kind, true).is_ok());
    let is_named = |field: &Value| field == label || after_kind.is_some_and(|(_, name)| field == name);
    SUBJECTS.iter().any(|field| is_named(&event[field]))
}

/// The name by which a command finds the thing again.
pub fn label_of(kind: Listing, item: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    match kind {
        Listing::Objects(_) if kind.is_namespaced() && namespace_of(item) != DEFAULT_NAMESPACE => {
            format!("{}/{}", namespace_of(item), text(&item["metadata"]["name"]))
        }
        Listing::Objects(_) => text(&item["metadata"]["name"]),
        Listing::Plugins if item["name"] == "" => text(&item["socket"]),
        Listing::Events => text(&item["type"]),
        _ => text(&item["name"]),
    }
}

fn namespace_of(object: &Value) -> &str {
    object["metadata"]["namespace"].as_str().filter(|name| !name.is_empty()).unwrap_or(DEFAULT_NAMESPACE)
}
