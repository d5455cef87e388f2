//! When devices will be free at the latest, going by the time limits. It changes nothing.
//!
//! A grant without a time limit may last for ever, so a time that depends on one is unknown.

use std::collections::BTreeMap;
use std::time::Instant;

use super::entry::Entry;
use super::shares::Shares;
use super::supply::Supply;
use super::table::Table;
use super::time_limits::Deadlines;
use crate::grants::wants::{Want, Wants};
use crate::views::GrantState;

/// How many devices become free at each time.
#[derive(Default)]
pub struct FreeTimes(BTreeMap<Instant, usize>);

impl FreeTimes {
    fn add(&mut self, time: Instant, count: usize) {
        if count > 0 {
            *self.0.entry(time).or_default() += count;
        }
    }

    /// When this many are free.
    pub fn when(&self, count: usize) -> Option<Instant> {
        let mut free = 0;
        self.0.iter().find_map(|(time, more)| {
            free += more;
            (free >= count).then_some(*time)
        })
    }

    pub fn free_at(&self, time: Instant) -> usize {
        self.0.range(..=time).map(|(_, count)| count).sum()
    }

    /// Takes the first `count` to become free, and gives them back at `until` if that is known.
    pub fn take(&mut self, count: usize, until: Option<Instant>) {
        let mut lacking = count;
        while lacking > 0
            && let Some((time, free)) = self.0.pop_first()
        {
            self.add(time, free.saturating_sub(lacking));
            lacking = lacking.saturating_sub(free);
        }
        until.into_iter().for_each(|until| self.add(until, count));
    }
}

#[derive(Clone, Copy)]
pub struct Outlook<'a> {
    pub grants: &'a Table,
    pub supply: &'a Supply,
    pub shares: &'a Shares,
    pub deadlines: &'a Deadlines,
    pub now: Instant,
}

impl Outlook<'_> {
    pub fn of_resource(&self, resource: &str) -> FreeTimes {
        let mut times = FreeTimes::default();
        let Some(stock) = self.supply.stocks().get(resource) else { return times };
        times.add(self.now, stock.free());
        for (end, entry) in self.ends() {
            let usable = entry.grant.devices().filter(|(of, id)| *of == resource && stock.is_usable(id));
            times.add(end, usable.count());
        }
        times
    }

    /// When the user's `limit` on the devices of this name leaves room for more.
    pub fn of_limit(&self, uid: u32, name: &str, limit: usize) -> FreeTimes {
        let mut times = FreeTimes::default();
        let held = self.shares.held(uid, name);
        times.add(self.now, limit.saturating_sub(held));
        for (end, entry) in self.ends().filter(|(_, entry)| entry.grant.user.uid == uid) {
            times.add(end, entry.charge.amounts.get(name).copied().unwrap_or(0));
        }
        // The user may hold more than the limit, if that has been lowered.
        times.take(held.saturating_sub(limit), None);
        times
    }

    /// When the plugins' devices will do for `wants`, if nobody else takes any.
    pub fn start_of(&self, wants: &Wants) -> Option<Instant> {
        self.supply.for_plugins(wants).try_fold(self.now, |start, (resource, want)| {
            Some(start.max(self.start_among(&self.of_resource(resource), resource, want)?))
        })
    }

    pub fn start_among(&self, times: &FreeTimes, resource: &str, want: &Want) -> Option<Instant> {
        let holders = self.supply.stocks().get(resource)?.holders();
        let mut named_holders = want.ids.iter().filter_map(|id| holders.get(id));
        named_holders.try_fold(times.when(want.total())?, |start, holder| {
            Some(start.max(self.end_of(self.grants.get(holder)?)?))
        })
    }

    fn ends(&self) -> impl Iterator<Item = (Instant, &Entry)> {
        let entries = self.deadlines.names().filter_map(|name| self.grants.get(name));
        entries.filter_map(|entry| Some((self.end_of(entry)?, entry)))
    }

    fn end_of(&self, entry: &Entry) -> Option<Instant> {
        let ends = entry.time_limit?.ends;
        let is_over = entry.state() == GrantState::Releasing && !entry.is_in_use();
        Some(if is_over { self.now } else { ends.max(self.now) })
    }
}
