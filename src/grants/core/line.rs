//! The requests that have asked for DRA devices, and still want them.
//!
//! The core does not know those devices. `dra` keeps free ones for the requests in the order that it is told, and
//! calls a request once it could be met.
//!
//! Invariant: each place that `dra` was told of is left once its request has ended, or waits in vain for another thing.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::time::Instant;

use super::Core;
use super::entry::{Entry, Purpose};
use super::messages::Effect;
use super::order::Rank;
use super::queue::{Obstacle, Request};
use super::shares::ANY_DRA;

#[derive(Default)]
pub struct Line {
    /// By place, the name of the grant.
    names: BTreeMap<u64, String>,
    /// The places that were called since their latest attempt began.
    called: BTreeSet<u64>,
    expected_starts: BTreeMap<u64, Instant>,
    /// As `dra` was last told it. It is empty while the places themselves are in order.
    order: Vec<u64>,
}

impl Line {
    pub fn join(&mut self, request: &Request) {
        self.names.insert(request.place, request.name.clone());
    }

    pub fn has(&self, place: u64) -> bool {
        self.names.contains_key(&place)
    }

    pub fn call(&mut self, place: u64) {
        if self.has(place) {
            self.called.insert(place);
        }
    }

    pub fn note_expected_start(&mut self, place: u64, start: Option<Instant>) {
        match start.filter(|_| self.has(place)) {
            Some(start) => self.expected_starts.insert(place, start),
            None => self.expected_starts.remove(&place),
        };
    }

    pub fn expected_start(&self, place: u64) -> Option<Instant> {
        self.expected_starts.get(&place).copied()
    }

    pub fn take_call(&mut self, place: u64) -> bool {
        self.called.remove(&place)
    }
}

impl Core {
    /// Tells `dra` the order of the `waiting` requests and of those that are being tried, if it has changed.
    pub(super) fn order_line(&mut self, waiting: &VecDeque<Request>) {
        let waiting = waiting.iter().filter(|request| request.amounts.contains_key(ANY_DRA));
        let all = waiting.chain(self.attempts_at_claims());
        let mut ranked: Vec<_> = all.map(|request| (request.rank, request.place)).collect();
        ranked.sort();
        let mut order: Vec<_> = ranked.into_iter().map(|(_, place)| place).collect();
        if order.is_sorted() {
            order.clear();
        }
        if order != self.line.order {
            self.line.order = order.clone();
            self.effects.push(Effect::OrderOfLine(order));
        }
    }

    /// The first of the requests that have waited, and are now reserving their resource claims. Tasks run in any
    /// order, so a later request could take its devices until `dra` has heard of it.
    pub(super) fn first_to_reserve(&self) -> Option<(Rank, String)> {
        let waited = self.attempts_at_claims().filter(|request| request.has_waited);
        waited.map(|request| (request.rank, request.name.clone())).min()
    }

    /// The requests whose task in flight has yet to reserve their resource claims.
    fn attempts_at_claims(&self) -> impl Iterator<Item = &Request> {
        self.line.names.iter().filter_map(|(place, name)| {
            let task = self.grants.get(name)?.task.as_ref().filter(|task| !task.has_reserved_claims)?;
            match &task.purpose {
                Purpose::Acquire(request) if request.place == *place => Some(&**request),
                _ => None,
            }
        })
    }

    pub(super) fn tidy_line(&mut self) {
        if self.line.names.is_empty() {
            return;
        }
        let keeps_place = |request: &&Request| match request.obstacle {
            Obstacle::Shortage(_) => self.supply.could_meet(&request.wants),
            Obstacle::OverLimit(_) => !request.obstacle.is_limit_that_bars(),
            Obstacle::TooManyGrants(_) | Obstacle::TooLong(_) => false,
            Obstacle::Absent | Obstacle::Behind(_) => true,
            Obstacle::Fault | Obstacle::Leaver(_) | Obstacle::NameTaken | Obstacle::SameGrant => true,
        };
        let waiting: HashSet<_> =
            self.queue.iter().filter(keeps_place).map(|request| request.place).collect();
        let is_under_way = |place: u64, name: &str| {
            let purpose = self.grants.get(name).and_then(Entry::purpose);
            matches!(purpose, Some(Purpose::Acquire(request)) if request.place == place)
        };
        let has_left =
            |place: &u64, name: &mut String| !waiting.contains(place) && !is_under_way(*place, name);
        for (place, _) in self.line.names.extract_if(.., has_left) {
            self.line.called.remove(&place);
            self.line.expected_starts.remove(&place);
            self.effects.push(Effect::LeaveLine(place));
        }
    }
}
