//! The binder in a cluster. The cluster's controller and provisioners do the binding. This module only says which
//! volume or node a claim is to have, and marks the claims that are in use here.
//!
//! Invariants: each write is guarded by the version that it was decided on. No grant gets a claim unless this node's
//! mark has been written on it since the latest attempt to remove that mark.

mod waiters;
mod writes;

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use super::messages::{Effect, Input};
use super::shared::Shared;
use crate::kube::{Change, Labels, Membership, is_older, text};
use crate::storage::binder::error::{Refusal, Unmet};
use crate::storage::objects::{Key, Kind, Object};

pub const FOLLOWED: [Kind; 4] = [Kind::Class, Kind::Driver, Kind::Volume, Kind::Claim];

pub struct InCluster {
    pub(super) shared: Shared,
    node_name: String,
    /// The labels from the flags, which win over the Node's.
    own_labels: Labels,
    bind_timeout: Duration,
    membership: Membership,
    /// The kinds that have not been listed yet, and why.
    unlisted: BTreeMap<Kind, Option<String>>,
    /// The sets of claims that were refused. Each is kept for as long as it would still be refused.
    refused: HashSet<Vec<Key>>,
    /// The claims whose mark has been written since they were last free.
    marked: HashSet<Key>,
}

impl InCluster {
    pub fn new(shared: Shared, node_name: String, bind_timeout: Duration) -> Self {
        Self {
            own_labels: shared.catalog.node().labels.clone(),
            shared,
            node_name,
            bind_timeout,
            membership: Membership::default(),
            unlisted: FOLLOWED.map(|kind| (kind, None)).into(),
            refused: HashSet::new(),
            marked: HashSet::new(),
        }
    }

    pub(super) fn step(&mut self, inputs: impl IntoIterator<Item = Input>) {
        for input in inputs {
            self.take(input);
        }
        self.serve_waiters();
        if self.check_ready().is_ok() {
            self.keep_up();
            self.review_refusals();
        }
    }

    pub(super) fn next_alarm(&self) -> Option<Instant> {
        let work = self.shared.work.next_due().filter(|_| self.check_ready().is_ok());
        self.shared.waiters.iter().map(|waiter| self.deadline(waiter)).chain(work).min()
    }

    fn take(&mut self, input: Input) {
        let shared = &mut self.shared;
        match input {
            Input::Apply { client, .. } => {
                shared.effects.push(Effect::Applied(client, Err(Refusal::InCluster)))
            }
            Input::Delete { client, .. } => {
                shared.effects.push(Effect::Deleted(client, Err(Refusal::InCluster)))
            }
            Input::Bind { client, consumer, claims } => shared.add_waiter(client, consumer, claims),
            Input::Hold(consumer, claims) => {
                shared.holds.add(&consumer, &claims);
                for claim in claims {
                    shared.look_at(claim);
                }
            }
            Input::Mounted(claim, _) => shared.look_at(claim),
            Input::Release { grant, was_granted } => {
                for claim in shared.release(&grant, was_granted) {
                    shared.look_at(claim);
                }
            }
            Input::Driver(name, topology) => {
                shared.catalog.set_driver(name, topology);
                shared.effects.push(Effect::RetryHint);
            }
            Input::Membership(membership) => {
                shared.catalog.set_labels(membership.labels().into_iter().flatten().chain(&self.own_labels));
                self.membership = membership;
            }
            Input::Seen(kind, change) => self.note_change(kind, change),
            Input::Written(claim, written) => self.note_written(claim, written),
            Input::Committed(_) | Input::Answered(..) => {}
        }
    }

    fn note_change(&mut self, kind: Kind, change: Change<Object>) {
        match change {
            Change::Listed(objects) => {
                for key in Vec::from_iter(self.shared.catalog.all(kind).map(|(key, _)| key.clone())) {
                    self.shared.catalog.set(key, None);
                }
                for object in objects {
                    self.observe(object);
                }
                self.unlisted.remove(&kind);
            }
            Change::Put(object) => self.observe(object),
            Change::Deleted(object) => self.forget(&object),
            Change::Interrupted(error) => {
                if let Some(cause) = self.unlisted.get_mut(&kind) {
                    *cause = Some(error.to_string());
                }
            }
            Change::Resumed => {}
        }
    }

    /// Takes in a version of an object, unless a newer one is known. The answer to a write may be ahead of the
    /// watch, or behind it.
    fn observe(&mut self, object: Object) {
        let key = object.key();
        let known =
            self.shared.catalog.get(&key).map_or("", |known| text(&known.metadata().resource_version));
        if is_older(text(&object.metadata().resource_version), known) {
            return;
        }
        let affected_claim = match &object {
            Object::Claim(_) => Some(key.clone()),
            // The watch on volumes may be behind the one that showed the claim's growth.
            Object::Volume(volume) => volume.claim().filter(|claim| self.shared.holds.is_held(claim)),
            _ => None,
        };
        if let Some(claim) = affected_claim {
            self.shared.look_at(claim);
        }
        self.shared.catalog.set(key, Some(object));
    }

    fn forget(&mut self, object: &Object) {
        let key = object.key();
        if self.shared.catalog.get(&key).is_some_and(|known| known.metadata().uid == object.metadata().uid) {
            self.marked.remove(&key);
            self.shared.catalog.set(key, None);
        }
    }

    fn check_listed(&self, kind: Kind) -> Result<(), Unmet> {
        let Some(cause) = self.unlisted.get(&kind) else { return Ok(()) };
        let cause = cause.as_deref().unwrap_or("the API server has not answered yet; try again in a moment");
        Err(Unmet(format!("the cluster's {} are not known: {cause}", kind.api_path())))
    }

    fn check_ready(&self) -> Result<(), Unmet> {
        self.membership.labels()?;
        FOLLOWED.into_iter().try_for_each(|kind| self.check_listed(kind))
    }

    pub(super) fn list(&self, kind: Kind, only: Option<&Key>) -> Result<Vec<Object>, Refusal> {
        if kind == Kind::Secret {
            return Err(Refusal::InCluster);
        }
        self.check_listed(kind).map_err(|Unmet(error)| Refusal::Failed(error))?;
        let mut objects = self.shared.catalog.chosen(kind, only);
        for object in &mut objects {
            if let Object::Claim(claim) = object {
                self.shared.holds.annotate(claim);
            }
        }
        Ok(objects)
    }

    pub(super) fn problems(&self) -> Vec<(Key, String)> {
        self.shared.work.errors().map(|(key, error)| (key.clone(), error.clone())).collect()
    }
}
