//! What the store holds about hooks: the names of their blocking bindings. Every later release must read these.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::store::{Contents, Store, Table};

/// By hook, the names of its blocking bindings.
pub type BindingNames = BTreeMap<String, Vec<String>>;

#[derive(Serialize, Deserialize)]
struct Record {
    hook: String,
    blocking: Vec<String>,
}

pub struct Stored(pub(super) BindingNames);

impl Stored {
    pub fn read(contents: &Contents) -> Result<Self> {
        let records: Vec<Record> = contents.records(Table::Hooks, |record| serde_json::from_str(record))?;
        Ok(Self(records.into_iter().map(|record| (record.hook, record.blocking)).collect()))
    }
}

/// Returns once the change is durable.
pub fn save(store: &Store, present: BindingNames, gone: Vec<String>) -> Result<()> {
    let mut rows: Vec<_> = gone.into_iter().map(|hook| (hook, None)).collect();
    for (hook, blocking) in present {
        rows.push((hook.clone(), Some(serde_json::to_string(&Record { hook, blocking })?)));
    }
    store.write(Table::Hooks, rows)
}
