//! Turns the changes and the fresh lists of a collection without namespaces into edits of the allocator.

use std::collections::HashMap;

use serde::Deserialize;

use super::progress::{FreshList, Progress, Verdict, Versioned, version_from};
use crate::dra::objects::Metadata;
use crate::kube::Change;

pub struct Stamped<T> {
    name: String,
    version: u64,
    object: T,
}

impl<T> Stamped<T> {
    pub fn read(json: &str, read: impl Fn(&str) -> serde_json::Result<T>) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Object {
            metadata: Metadata,
        }

        let Object { metadata } = serde_json::from_str(json)?;
        Ok(Self {
            version: version_from(&metadata.resource_version),
            name: metadata.name,
            object: read(json)?,
        })
    }
}

impl<T> Versioned for Stamped<T> {
    fn version(&self) -> u64 {
        self.version
    }
}

#[derive(Debug, PartialEq)]
pub enum Edit<T> {
    Replace(Vec<T>),
    Put(T),
    /// It has the object's name.
    Remove(String),
}

#[derive(Default)]
pub struct Feed {
    pub progress: Progress,
    /// By name. With these, a fresh list edits only what has changed, and the allocator keeps what it has worked out.
    versions: HashMap<String, u64>,
}

impl Feed {
    pub fn is_empty(&self) -> bool {
        self.versions.is_empty()
    }

    pub fn take_change<T>(&mut self, change: Change<Stamped<T>>) -> Vec<Edit<T>> {
        if !self.progress.take_change(&change) {
            return Vec::new();
        }
        match change {
            Change::Listed(items) => {
                self.versions = items.iter().map(|item| (item.name.clone(), item.version)).collect();
                vec![Edit::Replace(items.into_iter().map(|item| item.object).collect())]
            }
            Change::Put(Stamped { name, version, object }) => {
                self.versions.insert(name, version);
                vec![Edit::Put(object)]
            }
            Change::Deleted(Stamped { name, .. }) => {
                self.versions.remove(&name);
                vec![Edit::Remove(name)]
            }
            Change::Interrupted(_) | Change::Resumed => Vec::new(),
        }
    }

    pub fn take_list<T>(&mut self, list: FreshList<Stamped<T>>) -> (Verdict, Vec<Edit<T>>) {
        let verdict = self.progress.take_list(&list);
        let mut edits = Vec::new();
        if verdict == Verdict::Apply {
            let mut before = std::mem::take(&mut self.versions);
            for Stamped { name, version, object } in list.items {
                if before.remove(&name) != Some(version) || version == 0 {
                    edits.push(Edit::Put(object));
                }
                self.versions.insert(name, version);
            }
            edits.extend(before.into_keys().map(Edit::Remove));
        }
        (verdict, edits)
    }
}
