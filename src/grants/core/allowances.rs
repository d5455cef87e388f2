//! Whether a request fits within its user's limits, given what they hold and what they wait for.
//!
//! A request that a limit holds back is promised no devices, so it delays no other user. It does keep room under the
//! limit from its own user's later requests, which could otherwise starve it.
//!
//! One exception keeps backfill from delaying the first in line. A user's short job may take the room that their
//! waiting request had, and that request then stays promised its devices.

use std::collections::HashMap;
use std::fmt;
use std::time::Instant;

use super::outlook::Outlook;
use super::queue::Request;
use super::supply::Supply;
use crate::grants::limits::Limits;

/// One limit that bears on a request.
pub struct Bound<'a> {
    /// As the flag has it.
    pub written: &'a str,
    /// As [`super::shares::Amounts`] have it.
    pub name: &'a str,
    pub most: usize,
    pub needed: usize,
}

/// A standing grant has none.
pub fn bounds<'a>(request: &Request, limits: &'a Limits, supply: &'a Supply) -> Vec<Bound<'a>> {
    let bound = |(written, most): (&'a String, usize)| {
        let name = supply.counted_name(written);
        Some(Bound { written, name, most, needed: *request.amounts.get(name)? })
    };
    if request.is_standing() {
        return Vec::new();
    }
    limits.devices_of(&request.user).into_iter().filter_map(bound).collect()
}

/// Why a request does not fit.
#[derive(Clone, Debug, PartialEq)]
pub struct Excess {
    user: String,
    resource: String,
    most: usize,
    held: usize,
    needed: usize,
    /// It is set if the request would fit, but for this earlier one of the same user.
    behind: Option<String>,
    /// It is set if the request has had room, and will have it again by this time.
    room_returns: Option<Instant>,
}

impl Excess {
    /// Whether no release could make room.
    pub fn is_lasting(&self) -> bool {
        self.needed > self.most
    }

    pub fn room_returns(&self) -> Option<Instant> {
        self.room_returns
    }
}

impl fmt::Display for Excess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { user, resource, most, held, needed, behind, .. } = self;
        write!(f, "the limit of {user} is {most} of {resource}, with {needed} asked for")?;
        match behind {
            _ if self.is_lasting() => Ok(()),
            Some(earlier) => write!(f, ", {held} held, and their request {earlier} waiting ahead"),
            None => write!(f, " and {held} held"),
        }
    }
}

/// What one user's requests ahead will take of one thing.
struct Awaited {
    count: usize,
    /// The name of the first of those requests, and when it can start at the latest.
    first: String,
    start: Option<Instant>,
}

/// By user and counted name, as far as the queue has been served.
#[derive(Default)]
pub struct Allowances(HashMap<(u32, String), Awaited>);

impl Allowances {
    /// `end` is when the request's time would be up, if it started now.
    pub fn excess(
        &self,
        request: &Request,
        end: Option<Instant>,
        limits: &Limits,
        outlook: Outlook,
    ) -> Option<Excess> {
        let uid = request.user.uid;
        let excesses = bounds(request, limits, outlook.supply).into_iter().filter_map(|bound| {
            let Bound { written, name, most, needed } = bound;
            let held = outlook.shares.held(uid, name);
            // The user's earlier request that this one would delay by starting at `start`, when the limit leaves
            // `room` devices.
            let in_the_way = |start: Instant, room: usize| {
                let end = end.map(|end| end + (start - outlook.now));
                let earlier = self.0.get(&(uid, name.to_owned()))?;
                let ends_in_time = end.zip(earlier.start).is_some_and(|(end, start)| end <= start);
                (needed + earlier.count > room && !ends_in_time).then_some(&earlier.first)
            };
            let behind = match held + needed > most {
                true => None,
                false => Some(in_the_way(outlook.now, most - held)?.clone()),
            };
            let room_returns = || {
                let room = outlook.of_limit(uid, name, most);
                room.when(needed).filter(|time| in_the_way(*time, room.free_at(*time)).is_none())
            };
            Some(Excess {
                room_returns: (request.has_had_room && behind.is_none()).then(room_returns).flatten(),
                user: request.user.name.clone(),
                resource: written.to_owned(),
                most,
                held,
                needed,
                behind,
            })
        });
        excesses
            .max_by_key(|excess| (excess.is_lasting(), excess.room_returns.is_none(), excess.room_returns))
    }

    /// Keeps room for a request that goes on waiting. `start` is when the devices that it is promised will be free
    /// at the latest.
    pub fn add(
        &mut self,
        request: &Request,
        start: impl Fn() -> Option<Instant>,
        limits: &Limits,
        outlook: Outlook,
    ) {
        let uid = request.user.uid;
        for Bound { name, most, needed, .. } in bounds(request, limits, outlook.supply) {
            let first = || {
                let has_room = outlook.of_limit(uid, name, most).when(needed);
                let start = has_room.zip(start()).map(|(has_room, start)| has_room.max(start));
                Awaited { count: 0, first: request.name.clone(), start }
            };
            self.0.entry((uid, name.to_owned())).or_insert_with(first).count += needed;
        }
    }
}
