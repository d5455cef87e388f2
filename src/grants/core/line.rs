//! The requests that have asked for DRA devices, and still want them.
//!
//! The core does not know those devices. `dra` keeps free ones for the requests in the order of their places, and
//! calls a request once it could be met.
//!
//! Invariant: each place that `dra` was told of is left once its request has ended, or waits in vain for another thing.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::Core;
use super::entry::{Entry, Purpose};
use super::messages::Effect;
use super::queue::{Obstacle, Request};

#[derive(Default)]
pub struct Line {
    /// By place, the name of the grant.
    names: BTreeMap<u64, String>,
    /// The places that were called since their latest attempt began.
    called: BTreeSet<u64>,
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

    pub fn take_call(&mut self, place: u64) -> bool {
        self.called.remove(&place)
    }
}

impl Core {
    pub(super) fn tidy_line(&mut self) {
        if self.line.names.is_empty() {
            return;
        }
        let keeps_place = |request: &&Request| match request.obstacle {
            Obstacle::Shortage(_) => self.supply.could_meet(&request.wants),
            Obstacle::TooManyGrants(_) => false,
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
            self.effects.push(Effect::LeaveLine(place));
        }
    }
}
