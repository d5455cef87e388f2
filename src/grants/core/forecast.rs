//! What each waiting request is told: its position, whom it waits for, and when it will start at the latest.
//!
//! The start is that of serving the queue in its present order, with every grant lasting its whole time. A grant that
//! ends early makes it sooner, and a user who comes with less use makes it later.

use std::collections::HashMap;
use std::time::Instant;

use super::Core;
use super::allowances::{Bound, bounds};
use super::entry::Entry;
use super::outlook::FreeTimes;
use super::queue::{Obstacle, Request};
use super::shares::{ANY_DRA, supplies};
use crate::grants::record::User;
use crate::views::AwaitedView;

/// How many requests ahead are named, and how many holders.
const MAX_NAMED: usize = 8;

pub struct Prospect {
    pub position: usize,
    pub waits_for: Vec<AwaitedView>,
    pub start: Option<Instant>,
}

/// One supply, as far as the forecast has come.
struct Line<'a> {
    holders: Vec<&'a Entry>,
    length: usize,
    /// Those that may get devices.
    ahead: Vec<&'a Request>,
    free: FreeTimes,
}

struct Forecast<'a> {
    core: &'a Core,
    lines: HashMap<&'a str, Line<'a>>,
    /// By user and counted name, the room under a limit.
    room: HashMap<(u32, &'a str), FreeTimes>,
}

impl Core {
    /// The waiting requests that `is_wanted` accepts, in order. One that only repeats another is left out.
    pub(super) fn prospects(&self, is_wanted: impl Fn(&Request) -> bool) -> Vec<(&Request, Prospect)> {
        let waiting = || self.queue.iter().filter(|request| request.obstacle != Obstacle::SameGrant);
        let count = waiting().filter(|request| is_wanted(request)).count();
        let mut forecast = Forecast { core: self, lines: HashMap::new(), room: HashMap::new() };
        let prospects =
            waiting().filter_map(|request| Some((request, forecast.add(request, is_wanted(request))?)));
        prospects.take(count).collect()
    }
}

impl<'a> Forecast<'a> {
    /// Returns the request's prospect if that is wanted.
    fn add(&mut self, request: &'a Request, is_wanted: bool) -> Option<Prospect> {
        let core = self.core;
        let mut prospect = Prospect { position: 1, waits_for: Vec::new(), start: None };
        // A request that no release could satisfy waits for nobody, and nobody waits for it.
        let could_be_met = core.supply.could_meet(&request.wants);
        for (supply, _) in supplies(&request.amounts) {
            let line = self.lines.entry(supply).or_insert_with(|| Line {
                holders: core.grants.iter().filter(|entry| entry.has_devices_of(supply)).collect(),
                length: 0,
                ahead: Vec::new(),
                free: core.outlook().of_resource(supply),
            });
            line.length += 1;
            prospect.position = prospect.position.max(line.length);
            if is_wanted && could_be_met {
                for awaited in line.awaited_by(request) {
                    if !prospect.waits_for.contains(&awaited) {
                        prospect.waits_for.push(awaited);
                    }
                }
            }
            line.ahead.extend(could_be_met.then_some(request));
        }
        if core.is_in_line(request) {
            prospect.start = self.plan(request);
        }
        is_wanted.then_some(prospect)
    }

    /// Returns the request's start, and takes its devices from then on.
    fn plan(&mut self, request: &'a Request) -> Option<Instant> {
        let core = self.core;
        let outlook = core.outlook();
        let of_plugins = || core.supply.for_plugins(&request.wants);
        let bounds = bounds(request, &core.limits, &core.supply);

        let of_dra = request.amounts.contains_key(ANY_DRA).then(|| core.line.expected_start(request.place));
        let by_plugins = of_plugins().map(|(resource, want)| {
            outlook.start_among(&self.lines.get(resource.as_str())?.free, resource, want)
        });
        let by_devices = latest(outlook.now, by_plugins.chain(of_dra));
        let uid = request.user.uid;
        let by_limits = bounds.iter().map(|Bound { name, most, needed, .. }| {
            self.room.entry((uid, name)).or_insert_with(|| outlook.of_limit(uid, name, *most)).when(*needed)
        });
        let by_limits = latest(outlook.now, by_limits);
        let start = latest(outlook.now, [by_devices, by_limits].into_iter());

        let end = start.zip(request.time_limit(&core.limits)).map(|(start, time)| start + time);
        for Bound { name, needed, .. } in bounds {
            self.room.entry((uid, name)).or_default().take(needed, end);
        }
        // Others pass a request for as long as a limit holds it back.
        if by_limits.is_some_and(|limits| by_devices.is_none_or(|devices| limits <= devices)) {
            for (resource, want) in of_plugins() {
                self.lines.get_mut(resource.as_str())?.free.take(want.total(), end);
            }
        }
        start
    }
}

impl Line<'_> {
    /// A request that a limit holds back waits only for its own user.
    fn awaited_by(&self, request: &Request) -> impl Iterator<Item = AwaitedView> {
        let only = request.obstacle.is_limit_that_bars().then_some(request.user.uid);
        let view = move |(name, user): (&String, &User)| {
            let is_awaited = only.is_none_or(|uid| uid == user.uid);
            is_awaited.then(|| AwaitedView { name: name.clone(), user: user.name.clone() })
        };
        let holders = self.holders.iter().map(|entry| (&entry.grant.name, &entry.grant.user));
        let ahead = self.ahead.iter().map(|earlier| (&earlier.name, &earlier.user));
        holders.filter_map(view).take(MAX_NAMED).chain(ahead.filter_map(view).take(MAX_NAMED))
    }
}

/// It is unknown if any of the times is.
fn latest(now: Instant, mut times: impl Iterator<Item = Option<Instant>>) -> Option<Instant> {
    times.try_fold(now, |latest, time| Some(latest.max(time?)))
}
