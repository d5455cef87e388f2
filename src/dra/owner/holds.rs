//! Brings the reservations in the cluster in line with the grants that hold resource claims.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::time::Instant;

use crossbeam_channel::Sender;

use super::{Message, Owner};
use crate::base::queues::WorkQueue;
use crate::base::threads::{Backoff, Cancel, tell};
use crate::dra::marks::{Marks, PresentMarks};
use crate::dra::objects::ResourceClaim;
use crate::dra::reservation::{Reservation, remove_unneeded_marks};
use crate::dra::{ClaimKey, Consumer, NO_CLUSTER, Reserved, Update};
use crate::kube::{ApiError, Change, Node};
use crate::rpc::Failure;

/// The most resource claims of failed attempts that are remembered. Past this number they are all forgotten, which
/// costs each waiting request one retry.
const MAX_AWAITED: usize = 4096;

/// What is kept of a resource claim from the watch. It is small, since every claim in the cluster is kept.
pub struct WatchedClaim {
    claim: Reserved,
    marks: PresentMarks,
}

impl WatchedClaim {
    pub fn read(json: &str, node: &str) -> serde_json::Result<Self> {
        let claim = ResourceClaim::read_without_spec(json)?;
        Ok(Self { claim: Reserved::of(&claim), marks: Marks { node }.present_on(&claim) })
    }
}

pub struct Holds {
    grants: crate::base::holds::Holds<ClaimKey, Consumer>,
    watched: HashMap<ClaimKey, WatchedClaim>,
    /// The resource claims of attempts that have failed.
    awaited: HashSet<ClaimKey>,
    /// The resource claims whose allocation a failed attempt is taking back. Freeing their devices sends no retry
    /// hint, because the attempt would then trigger its own retry forever.
    rolled_back: HashSet<ClaimKey>,
    /// The resource claims whose marks could not be removed, and when to try again.
    retries: WorkQueue<ClaimKey, String>,
}

impl Holds {
    pub fn new(retries: Backoff) -> Self {
        Self {
            grants: Default::default(),
            watched: HashMap::new(),
            awaited: HashSet::new(),
            rolled_back: HashSet::new(),
            retries: WorkQueue::new(retries),
        }
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.retries.next_due()
    }

    pub fn add(&mut self, consumer: &Consumer, claims: &[ClaimKey]) {
        self.grants.add(&consumer.uid, consumer, claims);
    }

    pub fn of(&self, claim: &ClaimKey) -> impl Iterator<Item = &Consumer> + use<'_> {
        self.grants.of(claim)
    }

    pub fn allocations(&self) -> impl Iterator<Item = &Reserved> {
        self.watched.values().map(|watched| &watched.claim)
    }

    fn uids(&self, claim: &ClaimKey) -> BTreeSet<String> {
        self.of(claim).map(|consumer| consumer.uid.clone()).collect()
    }

    fn has_unneeded_marks(&self, claim: &ClaimKey) -> bool {
        let holders = self.uids(claim);
        self.watched.get(claim).is_some_and(|WatchedClaim { marks, .. }| {
            !marks.reservations.is_subset(&holders) || (marks.has_finalizer && holders.is_empty())
        })
    }
}

impl Owner {
    pub(super) fn reserve(
        &mut self,
        consumer: Consumer,
        claims: Vec<ClaimKey>,
        cancel: Cancel,
        reply: Sender<Result<Vec<Reserved>, Failure>>,
    ) {
        let (cluster, labels) = match (self.peers.cluster.clone(), self.membership.labels()) {
            (Some(cluster), Ok(labels)) => (cluster, labels.clone()),
            (Some(_), Err(reason)) => return tell(&reply, Err(Failure::postponed(reason))),
            (None, _) => return tell(&reply, Err(Failure::lasting(NO_CLUSTER))),
        };
        self.holds.add(&consumer, &claims);
        let running = self.drivers.iter().filter(|(_, entry)| entry.driver.is_running);
        let reports = self.drivers.values().flat_map(|entry| &entry.driver.reports);
        let reservation = Reservation {
            node: Node { name: cluster.node_name.to_string(), labels },
            running_drivers: running.map(|(name, _)| name.clone()).collect(),
            unhealthy: reports.filter(|(_, report)| !report.healthy).map(|(id, _)| id.clone()).collect(),
            prepared: self.records.values().map(|record| record.claim.clone()).collect(),
            cluster,
            consumer,
            claims,
        };
        let make = move || {
            if cancel.is_cancelled() {
                Err(Failure::postponed("it was withdrawn"))
            } else {
                reservation.make()
            }
        };
        self.writer
            .run(make, move |made| tell(&reply, made.unwrap_or_else(|cause| Err(Failure::unknown(cause)))));
    }

    pub(super) fn release(&mut self, grant: &str, was_granted: bool, done: &Sender<Infallible>) {
        for claim in self.holds.grants.remove(grant) {
            if was_granted {
                self.holds.rolled_back.remove(&claim);
            } else {
                for claims in [&mut self.holds.awaited, &mut self.holds.rolled_back] {
                    if claims.len() >= MAX_AWAITED {
                        claims.clear();
                    }
                    claims.insert(claim.clone());
                }
            }
            self.clean_up(claim, Some(done.clone()));
        }
    }

    /// Starts a task that removes the marks that no grant needs, and drops `release` when the task ends.
    ///
    /// For a release the task always runs, because the watch may not have shown the reservation yet.
    fn clean_up(&mut self, claim: ClaimKey, release: Option<Sender<Infallible>>) {
        let cluster = self.peers.cluster.clone().filter(|_| self.membership.labels().is_ok());
        let Some(cluster) = cluster else { return };
        if release.is_none() && !self.holds.has_unneeded_marks(&claim) {
            return self.note_cleanup(claim, Ok(()));
        }
        let inbox = self.inbox.clone();
        let key = claim.clone();
        let holders = self.holds.uids(&claim);
        self.writer.run(
            move || remove_unneeded_marks(&cluster, &key, &holders),
            move |result| {
                tell(&inbox, Message::CleanedUp(claim, ApiError::flatten(result)));
                drop(release);
            },
        );
    }

    pub(super) fn clean_up_all(&mut self) {
        let claims: Vec<_> =
            self.holds.watched.keys().filter(|claim| self.holds.has_unneeded_marks(claim)).cloned().collect();
        for claim in claims {
            self.clean_up(claim, None);
        }
    }

    pub(super) fn retry_cleanups(&mut self) {
        for claim in self.holds.retries.take_due(Instant::now()) {
            self.clean_up(claim, None);
        }
    }

    fn clean_up_unless_backing_off(&mut self, claim: ClaimKey) {
        if self.holds.retries.fault(&claim).is_none_or(|fault| !fault.is_resting(Instant::now())) {
            self.clean_up(claim, None);
        }
    }

    pub(super) fn note_cleanup(&mut self, claim: ClaimKey, result: Result<(), ApiError>) {
        let Some(cluster) = &self.peers.cluster else { return };
        let topic = format!("cannot give up the resourceclaim {claim}");
        match result {
            Ok(()) => {
                if self.holds.retries.succeed(claim).is_some() {
                    cluster.report(topic, None);
                }
            }
            Err(error) => {
                self.holds.retries.fail(claim, error.message.clone(), Instant::now());
                cluster.report(topic, Some(error));
            }
        }
    }

    pub(super) fn note_claims(&mut self, change: Change<WatchedClaim>) {
        let (key, current) = match change {
            Change::Listed(all) => {
                self.holds.watched =
                    all.into_iter().map(|watched| (watched.claim.key.clone(), watched)).collect();
                self.clean_up_all();
                return self.hint_at_retry();
            }
            Change::Put(watched) => (watched.claim.key.clone(), Some(watched)),
            Change::Deleted(watched) => (watched.claim.key, None),
            Change::Interrupted(_) | Change::Resumed => return,
        };
        let before = self.holds.watched.remove(&key).map(|watched| watched.claim.devices);
        let is_unallocated = current.as_ref().is_none_or(|watched| watched.claim.devices.is_empty());
        let is_awaited = self.holds.awaited.contains(&key) || self.holds.of(&key).next().is_some();
        let is_worth_a_retry = match before {
            None => is_awaited,
            Some(freed) if is_unallocated && !freed.is_empty() => {
                let is_here =
                    self.drivers.contains_key(&freed[0].driver) && self.devices().contains(&freed[0]);
                let is_own_rollback = self.holds.rolled_back.remove(&key) && is_here;
                !is_own_rollback && (is_here || is_awaited)
            }
            Some(_) => false,
        };
        if let Some(watched) = current {
            self.holds.watched.insert(key.clone(), watched);
        }
        self.clean_up_unless_backing_off(key);
        if is_worth_a_retry {
            self.hint_at_retry();
        }
    }

    pub(super) fn hint_at_retry(&mut self) {
        self.holds.awaited.clear();
        tell(&self.peers.updates, Update::RetryHint);
    }
}
