//! The state that the binder has in both of its modes.

use std::collections::HashSet;
use std::time::Instant;

use super::bindings::BindingCache;
use super::catalog::Catalog;
use super::holds::Holds;
use super::messages::Effect;
use crate::base::queues::WorkQueue;
use crate::base::threads::Backoff;
use crate::base::timestamp::Now;
use crate::kube::Node;
use crate::rpc::Failure;
use crate::storage::objects::{Key, Kind, Object};
use crate::storage::volumes::Consumer;
use crate::telemetry::events::Event;

pub struct Shared {
    pub(super) catalog: Catalog,
    pub(super) cache: BindingCache,
    pub(super) holds: Holds,
    /// In order of arrival.
    pub(super) waiters: Vec<Waiter>,
    /// The objects that need a look, have work in flight, or rest after a failure.
    pub(super) work: WorkQueue<Key, String>,
    /// The time of the step that is being taken, and its effects so far.
    pub(super) now: Now,
    pub(super) effects: Vec<Effect>,
}

/// A grant that waits for its claims to be bound.
pub struct Waiter {
    pub client: u64,
    pub consumer: Consumer,
    pub claims: Vec<Key>,
    pub arrived: Instant,
    /// In a cluster, since when the objects have not been as it needs them.
    pub refused_since: Option<Instant>,
    /// In a cluster, the claims that have been seen with this node selected.
    pub selected: HashSet<Key>,
}

impl Shared {
    /// `node` has the labels that do not come from drivers.
    pub fn new(node: Node, objects: Vec<Object>, retries: Backoff, now: Now) -> Self {
        Self {
            catalog: Catalog::new(node, objects),
            cache: BindingCache::default(),
            holds: Holds::default(),
            waiters: Vec::new(),
            work: WorkQueue::new(retries),
            now,
            effects: Vec::new(),
        }
    }

    /// It replaces an earlier request of the same grant, which has stopped waiting.
    pub(super) fn add_waiter(&mut self, client: u64, consumer: Consumer, claims: Vec<Key>) {
        self.withdraw_waiter(&consumer.uid);
        let arrived = self.now.steady;
        self.waiters.push(Waiter {
            client,
            consumer,
            claims,
            arrived,
            refused_since: None,
            selected: HashSet::new(),
        });
    }

    fn withdraw_waiter(&mut self, grant: &str) {
        self.fail_waiters(
            |waiter| waiter.consumer.uid == grant,
            &Failure::unknown("the request was withdrawn"),
        );
    }

    pub(super) fn fail_waiters(&mut self, is_concerned: impl Fn(&Waiter) -> bool, failure: &Failure) {
        for waiter in self.waiters.extract_if(.., |waiter| is_concerned(waiter)) {
            self.cache.delete(&mut self.catalog, &waiter.consumer.uid);
            self.effects.push(Effect::Bound(waiter.client, Err(failure.clone())));
        }
    }

    /// Lets go of a grant's claims and of the volumes that were chosen for it. Returns those claims.
    pub(super) fn release(&mut self, grant: &str, was_granted: bool) -> Vec<Key> {
        self.withdraw_waiter(grant);
        self.cache.delete(&mut self.catalog, grant);
        let (claims, is_worth_a_retry) = self.holds.remove(grant, was_granted);
        if is_worth_a_retry {
            self.effects.push(Effect::RetryHint);
        }
        claims
    }

    pub(super) fn unbound_among(&self, claims: &[Key]) -> impl Iterator<Item = Key> {
        claims.iter().filter(|key| self.catalog.claim(key).is_some_and(|claim| !claim.is_bound())).cloned()
    }

    /// Has the object looked at soon, or after its rest if its latest work has failed.
    pub(super) fn look_at(&mut self, key: Key) {
        self.work.add(key, self.now.steady);
    }

    /// Has the object looked at soon, even if it is resting.
    pub(super) fn hasten(&mut self, key: Key) {
        self.work.hasten(key, self.now.steady);
    }

    /// Schedules a retry, and announces the error unless it only repeats.
    pub(super) fn fail(&mut self, key: &Key, error: String) {
        if self.work.fail(key.clone(), error.clone(), self.now.steady) {
            self.effects.push(Effect::Emit(match key.kind {
                Kind::Claim => Event::ClaimFailed { claim: key.label(), error },
                Kind::SnapshotContent => {
                    let snapshot =
                        self.catalog.content(key).map_or(key.clone(), |content| content.snapshot());
                    Event::SnapshotFailed { snapshot: snapshot.label(), error }
                }
                Kind::Snapshot => Event::SnapshotFailed { snapshot: key.label(), error },
                _ => Event::VolumeFailed { volume: key.label(), error },
            }));
        }
    }
}
