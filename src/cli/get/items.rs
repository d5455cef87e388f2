//! Fetches the things of one kind that a command line chooses.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::selection::{is_about, is_in_scope, keep_selected_devices, namespace_of};
use crate::cli::args::{Listing, Scope};
use crate::cli::queries::parse_all;
use crate::daemon::control::client::Client;
use crate::install::{self, require_root};
use crate::kube::DEFAULT_NAMESPACE;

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
        Ok(self.narrow(items))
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

    /// Leaves out what is not chosen.
    pub fn narrow(&self, mut items: Vec<Value>) -> Vec<Value> {
        match (self.kind, &self.scope.selector) {
            (Listing::Devices, Some(selector)) => items.retain_mut(|it| keep_selected_devices(it, selector)),
            _ => items.retain(|item| self.takes(item)),
        }
        items
    }

    pub fn takes(&self, item: &Value) -> bool {
        let is_about_it = |label: &String| {
            let in_namespace = self.scope.namespace().map(|namespace| format!("{namespace}/{label}"));
            is_about(item, label) || in_namespace.is_some_and(|label| is_about(item, &label))
        };
        let is_named =
            self.kind != Listing::Events || self.labels.is_empty() || self.labels.iter().any(is_about_it);
        is_named && is_in_scope(self.kind, item, self.scope)
    }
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
