//! Brings the reservations in the cluster in line with the grants that hold resource claims.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::time::Instant;

use crossbeam_channel::Sender;

use super::{Message, Owner};
use crate::base::queues::WorkQueue;
use crate::base::threads::{Backoff, Cancel, tell};
use crate::dra::reservation::Reservation;
use crate::dra::writer::Writer;
use crate::dra::{Booking, ClaimKey, Consumer, DeviceId, NO_CLUSTER, Order, ReserveError};
use crate::kube::{ApiError, Node};
use crate::rpc::Failure;

pub struct Holds {
    grants: crate::base::holds::Holds<ClaimKey, Consumer>,
    /// By the name of a grant, its resource claims.
    by_name: HashMap<String, Vec<ClaimKey>>,
    /// By the name of a grant whose time is limited, when that is up.
    ends: HashMap<String, Instant>,
    /// The names of the standing grants.
    pub standing: Vec<String>,
    /// Whether the holds of all stored grants are known.
    are_complete: bool,
    /// The resource claims whose marks could not be removed, and when to try again.
    retries: WorkQueue<ClaimKey, String>,
}

impl Holds {
    pub fn new(retries: Backoff) -> Self {
        Self {
            grants: Default::default(),
            by_name: HashMap::new(),
            ends: HashMap::new(),
            standing: Vec::new(),
            are_complete: false,
            retries: WorkQueue::new(retries),
        }
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.retries.next_due()
    }

    pub fn add(&mut self, consumer: &Consumer, claims: &[ClaimKey]) {
        self.grants.add(&consumer.uid, consumer, claims);
        self.by_name.insert(consumer.name.clone(), claims.to_vec());
    }

    pub fn set_end(&mut self, grant: String, end: Option<Instant>) {
        match end {
            Some(end) => self.ends.insert(grant, end),
            None => self.ends.remove(&grant),
        };
    }

    /// The resource claims whose grants all have a time limit, each with the last of those ends.
    pub fn ends(&self) -> impl Iterator<Item = (Instant, &ClaimKey)> {
        let claims =
            BTreeSet::from_iter(self.ends.keys().filter_map(|name| self.by_name.get(name)).flatten());
        claims.into_iter().filter_map(|claim| {
            let ends: Option<Vec<_>> = self.of(claim).map(|grant| self.ends.get(&grant.name)).collect();
            Some((*ends?.into_iter().max()?, claim))
        })
    }

    pub fn of_standing_grants(&self) -> BTreeSet<&ClaimKey> {
        self.standing.iter().filter_map(|name| self.by_name.get(name)).flatten().collect()
    }

    pub fn of(&self, claim: &ClaimKey) -> impl Iterator<Item = &Consumer> + use<'_> {
        self.grants.of(claim)
    }

    fn uids(&self, claim: &ClaimKey) -> BTreeSet<String> {
        self.of(claim).map(|consumer| consumer.uid.clone()).collect()
    }
}

impl Owner {
    pub(super) fn reserve(
        &mut self,
        order: Order,
        cancel: Cancel,
        reply: Sender<Result<Result<Booking, ReserveError>, Failure>>,
    ) {
        let (cluster, labels) = match (self.peers.cluster.clone(), self.membership.labels()) {
            (Some(cluster), Ok(labels)) => (cluster, labels.clone()),
            (Some(_), Err(reason)) => return tell(&reply, Err(Failure::postponed(reason))),
            (None, _) => return tell(&reply, Err(Failure::lasting(NO_CLUSTER))),
        };
        self.holds.add(&order.consumer, &order.claims);
        let running = self.drivers.iter().filter(|(_, entry)| entry.driver.is_running);
        let reservation = Reservation {
            node: Node { name: cluster.node_name.to_string(), labels },
            running_drivers: running.map(|(name, _)| name.clone()).collect(),
            writer: Writer { cluster, owner: self.link() },
            order,
        };
        let owner = self.link();
        let make = move || {
            if cancel.is_cancelled() {
                return Err(Failure::postponed("it was withdrawn").into());
            }
            let made = reservation.make();
            // The request may have left the line before this task has put it there.
            if cancel.is_cancelled() {
                owner.tell(Message::LeaveLine(reservation.order.turn.place));
            }
            made
        };
        self.writer.run(make, move |made| tell(&reply, made.map_err(Failure::unknown)));
    }

    pub(super) fn rival(&self, claim: &ClaimKey, devices: &[DeviceId]) -> Option<(ClaimKey, DeviceId)> {
        self.claims
            .rival(claim, devices, |other, marks| self.holds.of(other).any(|grant| marks.are_for(grant)))
    }

    pub(super) fn note_all_holds(&mut self) {
        self.holds.are_complete = true;
        self.clean_up_all();
    }

    pub(super) fn release(&mut self, grant: &Consumer, done: &Sender<Infallible>) {
        self.holds.by_name.remove(&grant.name);
        self.holds.ends.remove(&grant.name);
        for claim in self.holds.grants.remove(&grant.uid) {
            self.clean_up(claim, Some(done.clone()));
        }
    }

    fn has_unneeded_marks(&self, claim: &ClaimKey) -> bool {
        let marks = self.claims.get(claim).and_then(|known| known.marks.as_ref());
        marks.is_some_and(|marks| marks.are_more_than_needed_by(&self.holds.uids(claim)))
    }

    /// Starts a task that removes the marks that no grant needs, and drops `release` when the task ends.
    ///
    /// For a release the task always runs, because a reservation may still be under way.
    fn clean_up(&mut self, claim: ClaimKey, release: Option<Sender<Infallible>>) {
        let may_write = self.holds.are_complete && self.membership.labels().is_ok();
        let Some(cluster) = self.peers.cluster.clone().filter(|_| may_write) else { return };
        if release.is_none() && !self.has_unneeded_marks(&claim) {
            return self.note_cleanup(claim, Ok(()));
        }
        let inbox = self.inbox.clone();
        let key = claim.clone();
        let holders = self.holds.uids(&claim);
        let writer = Writer { cluster, owner: self.link() };
        self.writer.run(
            move || writer.remove_unneeded_marks(&key, &holders),
            move |result| {
                tell(&inbox, Message::CleanedUp(claim, ApiError::flatten(result)));
                drop(release);
            },
        );
    }

    pub(super) fn clean_up_all(&mut self) {
        let keys = self.claims.iter().map(|(key, _)| key);
        let claims: Vec<_> = keys.filter(|claim| self.has_unneeded_marks(claim)).cloned().collect();
        for claim in claims {
            self.clean_up(claim, None);
        }
    }

    pub(super) fn retry_cleanups(&mut self) {
        for claim in self.holds.retries.take_due(Instant::now()) {
            self.clean_up(claim, None);
        }
    }

    pub(super) fn clean_up_unless_backing_off(&mut self, claim: ClaimKey) {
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
}
