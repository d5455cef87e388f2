//! Allocates devices, and keeps the line of the requests that wait for them.
//!
//! The allocator keeps free devices for the waiters in the order that the grants have set. After each change that could help,
//! the waiters are reviewed, and only those that could now be met are called to try again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;

use super::{Message, Owner};
use crate::base::threads::tell;
use crate::dra::allocation::Refusal;
use crate::dra::objects::{AllocationResult, ResourceClaim};
use crate::dra::{ClaimKey, Turn, Update};

/// What one request needs of the allocator.
#[derive(Clone)]
pub struct Plan {
    pub turn: Turn,
    pub waiter: Waiter,
}

#[derive(Clone)]
pub struct Waiter {
    pub grant: String,
    /// How long it will hold the devices at most.
    pub time: Option<Duration>,
    /// The resource claims that need devices. It is empty while the request waits for something else.
    pub claims: Vec<ResourceClaim>,
    /// The request is called when one of these resource claims is past this version.
    pub awaited: Vec<(ClaimKey, u64)>,
}

/// Asks whether the allocations that were written for a plan still fit beside those of others.
pub struct Confirmation {
    pub plan: Plan,
    pub allocations: Vec<AllocationResult>,
    /// The answer comes once the watch of the resource claims has come this far.
    pub version: u64,
    /// It is dropped if the watch breaks off first.
    pub reply: Sender<bool>,
}

#[derive(Default)]
pub struct Line {
    /// The places for which the allocator keeps devices. It goes on doing so for a waiter that has been called.
    promised: BTreeSet<u64>,
    /// By place.
    uncalled: BTreeMap<u64, Waiter>,
    /// By place, the start that the grants were last told of.
    expected: HashMap<u64, Instant>,
    /// The place at which the review goes on. It is set while a [`Message::ReviewNextWaiter`] is on its way.
    review_from: Option<u64>,
}

impl Owner {
    pub(super) fn allocate(&mut self, plan: Plan) -> Result<Vec<AllocationResult>, Refusal> {
        // A task that has given up may have left its question, whose answer would end this allocation's check.
        self.confirmation = None;
        let answer = self.try_waiter(plan.turn.place, &plan.waiter);
        let claims = &plan.waiter.claims;
        match &answer {
            Ok(allocations) => {
                let devices = allocations.iter().flat_map(AllocationResult::device_ids);
                self.claims.begin_allocation(claims.iter().map(ClaimKey::of).collect(), devices);
            }
            Err(Refusal::Unavailable(_)) => self.join_line(plan),
            Err(Refusal::Invalid(_)) => self.leave_line(plan.turn.place),
        }
        answer
    }

    fn try_waiter(&mut self, place: u64, waiter: &Waiter) -> Result<Vec<AllocationResult>, Refusal> {
        let ends =
            self.holds.ends().filter_map(|(end, key)| Some((end, self.claims.get(key)?.uid.to_string())));
        self.allocator.set_ends(ends.collect());
        let now = Instant::now();
        let hold = waiter.time.map(|time| now..now + time);
        self.allocator.allocate_for(&Vec::from_iter(&waiter.claims), place, hold)
    }

    fn announce_start(&mut self, place: u64) {
        let start = self.allocator.expected_start(place);
        let earlier = match start {
            Some(start) => self.line.expected.insert(place, start),
            None => self.line.expected.remove(&place),
        };
        if start != earlier {
            tell(&self.peers.updates, Update::Expected(place, start));
        }
    }

    pub(super) fn answer_confirmation(&mut self) {
        let reached = self.claims.progress.version();
        if let Some(asked) = self.confirmation.take_if(|asked| asked.version <= reached) {
            tell(&asked.reply, self.confirm(&asked.plan, &asked.allocations));
        }
        self.confirmation.take_if(|_| !self.claims.progress.is_synced());
    }

    /// Whether the allocations still fit. If another allocator has used one of their pools meanwhile, they fit only if
    /// the same devices would be chosen again.
    fn confirm(&mut self, plan: &Plan, allocations: &[AllocationResult]) -> bool {
        if !self.claims.end_allocation() {
            return true;
        }
        let keys = plan.waiter.claims.iter().map(ClaimKey::of);
        let holders: Option<Vec<_>> = keys.map(|key| Some(self.claims.get(&key)?.uid.clone())).collect();
        let Some(holders) = holders else { return false };
        for holder in &holders {
            self.allocator.remove_holding(holder);
        }
        let again = self.try_waiter(plan.turn.place, &plan.waiter);
        let title = format!("the grant {}", plan.waiter.grant);
        for (holder, allocation) in holders.iter().zip(allocations) {
            self.allocator.set_holding(holder, &title, &allocation.devices.results);
        }
        let devices =
            |all: &[AllocationResult]| Vec::from_iter(all.iter().flat_map(AllocationResult::device_ids));
        again.is_ok_and(|again| devices(&again) == devices(allocations))
    }

    pub(super) fn join_line(&mut self, Plan { turn, waiter }: Plan) {
        if !turn.will_wait {
            return self.leave_line(turn.place);
        }
        if self.deserves_a_promise(&waiter) {
            self.promise(turn.place, &waiter);
        } else {
            self.leave_line(turn.place);
        }
        self.line.uncalled.insert(turn.place, waiter);
        self.announce_start(turn.place);
    }

    pub(super) fn leave_line(&mut self, place: u64) {
        self.line.uncalled.remove(&place);
        self.line.expected.remove(&place);
        if self.end_promise(place) {
            self.review_line();
        }
    }

    /// Devices are kept only for a waiter that releases could satisfy. The allocator checks the rest of that itself.
    fn deserves_a_promise(&mut self, waiter: &Waiter) -> bool {
        let standing = self.holds.of_standing_grants().into_iter().filter_map(|key| self.claims.get(key));
        let held: Vec<_> = standing.flat_map(|claim| &claim.own_results).cloned().collect();
        !waiter.claims.is_empty()
            && (held.is_empty() || self.allocator.could_meet_beside(&waiter.claims, &held))
    }

    fn promise(&mut self, place: u64, waiter: &Waiter) {
        self.line.promised.insert(place);
        self.allocator.add_waiter(place, &waiter.grant, waiter.time, &waiter.claims);
    }

    /// Returns whether there was one.
    fn end_promise(&mut self, place: u64) -> bool {
        self.allocator.remove_waiter(place);
        self.line.promised.remove(&place)
    }

    /// Begins a review of all waiters. It takes one waiter for each message, so that a long line delays nothing else.
    pub(super) fn review_line(&mut self) {
        if !self.line.uncalled.is_empty() && self.line.review_from.replace(0).is_none() {
            tell(&self.inbox, Message::ReviewNextWaiter);
        }
    }

    pub(super) fn review_next_waiter(&mut self) {
        let Some(from) = self.line.review_from.take() else { return };
        let next = self.line.uncalled.range(from..).find(|(_, waiter)| !waiter.claims.is_empty());
        let next = next.map(|(place, _)| *place);
        let Some((place, waiter)) = next.and_then(|place| self.line.uncalled.remove_entry(&place)) else {
            return;
        };
        if !self.deserves_a_promise(&waiter) {
            self.end_promise(place);
        } else if !self.line.promised.contains(&place) {
            self.promise(place, &waiter);
        }
        match self.try_waiter(place, &waiter) {
            Err(Refusal::Unavailable(_)) => {
                self.line.uncalled.insert(place, waiter);
                self.announce_start(place);
            }
            _ => self.call(place),
        }
        self.line.review_from = Some(place + 1);
        tell(&self.inbox, Message::ReviewNextWaiter);
    }

    /// Calls the requests that have seen an earlier version of the resource claim.
    pub(super) fn call_those_awaiting(&mut self, key: &ClaimKey, version: u64) {
        let awaits = |waiter: &Waiter| waiter.awaited.iter().any(|(it, seen)| it == key && *seen < version);
        let waiters = self.line.uncalled.iter().filter(|(_, waiter)| awaits(waiter));
        for place in Vec::from_iter(waiters.map(|(place, _)| *place)) {
            self.call(place);
        }
    }

    fn call(&mut self, place: u64) {
        self.line.uncalled.remove(&place);
        tell(&self.peers.updates, Update::Called(place));
    }
}
