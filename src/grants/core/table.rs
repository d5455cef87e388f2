//! The grants, by name.
//!
//! Invariant: the tally counts each grant once, for its user. A grant with resource claims that is leaving is among
//! the `maybe_leaving`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::entry::Entry;
use super::quotas::{CONTAINERS, GRANTS, Tally};
use crate::base::linux::users::is_admin;
use crate::storage::objects::Key;

#[derive(Default)]
pub struct Table {
    entries: BTreeMap<String, Entry>,
    tally: Tally,
    /// The grants with resource claims that are being released, or have changed in this step. With these, a request
    /// need not look at every grant.
    maybe_leaving: BTreeSet<String>,
}

impl Table {
    /// No grant may have its name.
    pub fn insert(&mut self, entry: Entry) {
        self.tally.add(entry.grant.user.uid);
        self.maybe_leaving.extend(entry.grant.claims().map(|_| entry.grant.name.clone()));
        self.entries.insert(entry.grant.name.clone(), entry);
    }

    pub fn remove(&mut self, name: &str) -> Option<Entry> {
        let entry = self.entries.remove(name)?;
        self.tally.subtract(entry.grant.user.uid);
        Some(entry)
    }

    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.entries.get(name)
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut Entry> {
        let entry = self.entries.get_mut(name)?;
        self.maybe_leaving.extend(entry.grant.claims().map(|_| name.to_owned()));
        Some(entry)
    }

    /// Call it at the end of each step.
    pub fn forget_those_that_stay(&mut self) {
        self.maybe_leaving.retain(|name| self.entries.get(name).is_some_and(Entry::may_be_leaving));
    }

    /// For news that may be late, and so about an earlier grant of this name.
    pub fn with_id(&mut self, name: &str, id: u64) -> Option<&mut Entry> {
        self.get_mut(name).filter(|entry| entry.grant.id == id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn names_where(&self, is_wanted: impl Fn(&Entry) -> bool) -> Vec<String> {
        self.iter().filter(|entry| is_wanted(entry)).map(|entry| entry.grant.name.clone()).collect()
    }

    pub fn is_leaving(&self, name: &str, now: Instant) -> bool {
        self.get(name).is_some_and(|entry| entry.is_leaving(now))
    }

    /// The name of a grant that has the volume claim, and will be gone in a moment.
    pub fn leaving_with_volume_claim(&self, claim: &Key, now: Instant) -> Option<&String> {
        let has_claim = |entry: &&Entry| {
            let is_wanted = entry.grant.wants.volumes.mounts.values().any(|want| want.claim == *claim);
            // A grant that waits only for hooks has given its volumes up.
            is_wanted && entry.grant.volumes().is_some()
        };
        self.iter().filter(has_claim).find(|entry| entry.is_leaving(now)).map(|entry| &entry.grant.name)
    }

    /// The grants that have resource claims, and will be gone in a moment.
    pub fn leaving_with_resource_claims(&self, now: Instant) -> impl Iterator<Item = &Entry> {
        let entries = self.maybe_leaving.iter().filter_map(|name| self.get(name));
        entries.filter(move |entry| entry.grant.claims().is_some() && entry.is_leaving(now))
    }

    /// The limit, in words, that keeps this user from having one more grant.
    pub fn limit_on_grants(&self, uid: u32) -> Option<String> {
        self.tally.refusal(uid, &GRANTS)
    }

    /// The limit, in words, that keeps this user from starting one more container.
    pub fn limit_on_containers(&self, uid: u32) -> Option<String> {
        if is_admin(uid) {
            return None;
        }
        let mut tally = Tally::default();
        for user in self.iter().flat_map(Entry::running_containers).filter_map(|container| container.user) {
            tally.add(user);
        }
        tally.refusal(uid, &CONTAINERS)
    }
}
