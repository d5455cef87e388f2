//! Brings the reservations in the cluster in line with the grants that hold claims.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::time::Instant;

use crossbeam_channel::Sender;

use super::{Message, Owner};
use crate::base::queues::WorkQueue;
use crate::base::threads::{Backoff, Cancel, tell};
use crate::dra::marks::{Marks, Traces};
use crate::dra::reservation::{Reservation, tidy};
use crate::dra::{ClaimKey, Consumer, NO_CLUSTER, Reserved, Update};
use crate::kube::{ApiError, Change, Node};
use crate::rpc::Failure;

/// Past this, the failed attempts are forgotten, which costs each request that waits one retry.
const MAX_AWAITED: usize = 4096;

/// As little of a claim as will do, since every claim of the cluster has one.
pub struct Seen {
    claim: Reserved,
    traces: Traces,
}

impl Seen {
    pub fn read(json: &str, node: &str) -> serde_json::Result<Self> {
        let claim = serde_json::from_str(json)?;
        Ok(Self { claim: Reserved::of(&claim), traces: Marks(node).traces(&claim) })
    }
}

pub struct Holds {
    grants: crate::base::holds::Holds<ClaimKey, Consumer>,
    seen: HashMap<ClaimKey, Seen>,
    /// The claims of attempts that have failed.
    awaited: HashSet<ClaimKey>,
    /// If the end of such an attempt's allocation were announced, the attempt would wake itself without end.
    rolled_back: HashSet<ClaimKey>,
    /// The claims whose marks could not be taken back, and when to try again.
    retries: WorkQueue<ClaimKey, String>,
}

impl Holds {
    pub fn new(retries: Backoff) -> Self {
        Self {
            grants: Default::default(),
            seen: HashMap::new(),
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
        self.seen.values().map(|seen| &seen.claim)
    }

    fn uids(&self, claim: &ClaimKey) -> BTreeSet<String> {
        self.of(claim).map(|consumer| consumer.uid.clone()).collect()
    }

    fn is_untidy(&self, claim: &ClaimKey) -> bool {
        let holders = self.uids(claim);
        self.seen.get(claim).is_some_and(|Seen { traces, .. }| {
            !traces.reservations.is_subset(&holders) || (traces.has_finalizer && holders.is_empty())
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
            self.tidy(claim, Some(done.clone()));
        }
    }

    /// A `release` cannot go by the watch, which may not have shown the reservation yet.
    fn tidy(&mut self, claim: ClaimKey, release: Option<Sender<Infallible>>) {
        let cluster = self.peers.cluster.clone().filter(|_| self.membership.labels().is_ok());
        let Some(cluster) = cluster else { return };
        if release.is_none() && !self.holds.is_untidy(&claim) {
            return self.note_tidied(claim, Ok(()));
        }
        let (inbox, key, holders) = (self.inbox.clone(), claim.clone(), self.holds.uids(&claim));
        self.writer.run(
            move || tidy(&cluster, &key, &holders),
            move |result| {
                tell(&inbox, Message::Tidied(claim, ApiError::flatten(result)));
                drop(release);
            },
        );
    }

    pub(super) fn tidy_all(&mut self) {
        let untidy: Vec<_> =
            self.holds.seen.keys().filter(|claim| self.holds.is_untidy(claim)).cloned().collect();
        untidy.into_iter().for_each(|claim| self.tidy(claim, None));
    }

    pub(super) fn retry_tidying(&mut self) {
        for claim in self.holds.retries.take_due(Instant::now()) {
            self.tidy(claim, None);
        }
    }

    fn tidy_unless_resting(&mut self, claim: ClaimKey) {
        if self.holds.retries.fault(&claim).is_none_or(|fault| !fault.is_resting(Instant::now())) {
            self.tidy(claim, None);
        }
    }

    pub(super) fn note_tidied(&mut self, claim: ClaimKey, result: Result<(), ApiError>) {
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

    pub(super) fn note_claims(&mut self, change: Change<Seen>) {
        let (key, now) = match change {
            Change::Listed(all) => {
                self.holds.seen = all.into_iter().map(|seen| (seen.claim.key.clone(), seen)).collect();
                self.tidy_all();
                return self.hint_at_retry();
            }
            Change::Put(seen) => (seen.claim.key.clone(), Some(seen)),
            Change::Deleted(seen) => (seen.claim.key, None),
            Change::Interrupted(_) | Change::Resumed => return,
        };
        let before = self.holds.seen.remove(&key).map(|seen| seen.claim.devices);
        let is_unallocated = now.as_ref().is_none_or(|seen| seen.claim.devices.is_empty());
        let is_awaited = self.holds.awaited.contains(&key) || self.holds.of(&key).next().is_some();
        let is_worth_a_retry = match before {
            None => is_awaited,
            Some(freed) if is_unallocated && !freed.is_empty() => {
                let is_here =
                    self.drivers.contains_key(&freed[0].driver) && self.devices().contains(&freed[0]);
                let is_our_doing = self.holds.rolled_back.remove(&key) && is_here;
                !is_our_doing && (is_here || is_awaited)
            }
            Some(_) => false,
        };
        self.holds.seen.extend(now.map(|seen| (key.clone(), seen)));
        self.tidy_unless_resting(key);
        if is_worth_a_retry {
            self.hint_at_retry();
        }
    }

    pub(super) fn hint_at_retry(&mut self) {
        self.holds.awaited.clear();
        tell(&self.peers.updates, Update::RetryHint);
    }
}
