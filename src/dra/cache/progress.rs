//! How far the copy of one collection has come. It is fed by a watch, and by fresh lists that overtake the watch.
//!
//! Invariant: a change is applied only if it is newer than all that the copy shows, so the copy goes back in time only
//! when the watch itself begins anew.

use crate::kube::Change;

/// Reads a resource version. One that is no number is 0, and counts as newer than all.
pub fn version_from(text: &str) -> u64 {
    text.parse().unwrap_or(0)
}

pub trait Versioned {
    fn version(&self) -> u64;
}

/// A list that was made beside the watch.
pub struct FreshList<T> {
    pub items: Vec<T>,
    pub version: u64,
    /// The [`Progress::epoch`] from before the list was asked for.
    pub epoch: u64,
}

/// What to do with a fresh list.
#[derive(Debug, PartialEq)]
pub enum Verdict {
    Apply,
    /// The watch has come at least as far.
    Unneeded,
    /// Nothing says whether the list is older than the copy, so another is needed.
    ListAgain,
}

#[derive(Default)]
pub struct Progress {
    /// The copy shows every change up to this version.
    version: u64,
    /// Counts how often the watch has listed or broken off. A watch's own list comes without its version.
    epoch: u64,
    is_synced: bool,
}

impl Progress {
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Whether the watch is delivering changes.
    pub fn is_synced(&self) -> bool {
        self.is_synced
    }

    /// Returns whether the change is to be applied.
    pub fn take_change(&mut self, change: &Change<impl Versioned>) -> bool {
        match change {
            Change::Listed(items) => {
                self.version = items.iter().map(Versioned::version).max().unwrap_or(0);
                self.epoch += 1;
                self.is_synced = true;
            }
            Change::Put(item) | Change::Deleted(item) => {
                if (1..=self.version).contains(&item.version()) {
                    return false;
                }
                self.version = item.version();
            }
            Change::Interrupted(_) => {
                self.epoch += u64::from(self.is_synced);
                self.is_synced = false;
            }
            Change::Resumed => {
                self.epoch += u64::from(!self.is_synced);
                self.is_synced = true;
            }
        }
        true
    }

    pub fn take_list<T>(&mut self, list: &FreshList<T>) -> Verdict {
        if list.epoch != self.epoch {
            return Verdict::ListAgain;
        }
        // A server that has broken the watch off may have come back from a backup, with lower versions.
        if self.is_synced && (1..=self.version).contains(&list.version) {
            return Verdict::Unneeded;
        }
        self.version = list.version;
        Verdict::Apply
    }
}
