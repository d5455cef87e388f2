//! What the store holds about hooks: the names of their blocking bindings. Every later release must read these.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::store::{Contents, Store, Table};

/// By hook.
pub type BindingNames = BTreeMap<String, Names>;

/// The names of one hook's blocking bindings.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Names {
    #[serde(rename = "blocking")]
    pub of_releases: Vec<String>,
    #[serde(default, rename = "judging", skip_serializing_if = "Vec::is_empty")]
    pub of_requests: Vec<String>,
}

impl Names {
    pub fn is_empty(&self) -> bool {
        self.of_releases.is_empty() && self.of_requests.is_empty()
    }
}

#[derive(Serialize, Deserialize)]
struct Record {
    hook: String,
    #[serde(flatten)]
    names: Names,
}

pub struct Stored(pub(super) BindingNames);

impl Stored {
    pub fn read(contents: &Contents) -> Result<Self> {
        let records: Vec<Record> = contents.records(Table::Hooks, |record| serde_json::from_str(record))?;
        Ok(Self(records.into_iter().map(|record| (record.hook, record.names)).collect()))
    }
}

/// Returns once the change is durable.
pub fn save(store: &Store, present: BindingNames, gone: Vec<String>) -> Result<()> {
    let mut rows: Vec<_> = gone.into_iter().map(|hook| (hook, None)).collect();
    for (hook, names) in present {
        rows.push((hook.clone(), Some(serde_json::to_string(&Record { hook, names })?)));
    }
    store.write(Table::Hooks, rows)
}
