//! Ends the grants whose time is up: a warning, then SIGTERM, and after a grace period SIGKILL.
//!
//! Invariant: [`Deadlines`] has exactly the grants that have a time limit, each with its next alarm.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::Core;
use super::entry::{Entry, Upkeep};
use super::messages::Effect;
use crate::grants::limits::warning_before;
use crate::grants::record::{Grant, Phase};
use crate::telemetry::events::Event;
use crate::views::{Ending, GrantState};

#[derive(Clone, Copy, PartialEq)]
pub struct TimeLimit {
    pub time: Duration,
    pub ends: Instant,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    /// The time begins anew once the grant is handed out.
    Preparing,
    Running,
    Warned,
    /// What runs with the grant has yet to be sent SIGTERM.
    Up,
    Terminated {
        kill_at: Instant,
    },
    PastGrace,
}

impl TimeLimit {
    fn alarm(self) -> Option<Instant> {
        match self.stage {
            Stage::Running => Some(self.ends - warning_before(self.time)),
            Stage::Warned => Some(self.ends),
            Stage::Terminated { kill_at } => Some(kill_at),
            Stage::Preparing | Stage::Up | Stage::PastGrace => None,
        }
    }
}

#[derive(Default)]
pub struct Deadlines {
    names: BTreeSet<String>,
    alarms: BTreeSet<(Instant, String)>,
}

impl Deadlines {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.names.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    pub fn next_alarm(&self) -> Option<Instant> {
        self.alarms.first().map(|(due, _)| *due)
    }

    fn replace(&mut self, name: &str, old: Option<TimeLimit>, new: Option<TimeLimit>) {
        if let Some(due) = old.and_then(TimeLimit::alarm) {
            self.alarms.remove(&(due, name.to_owned()));
        }
        self.alarms.extend(new.and_then(TimeLimit::alarm).map(|due| (due, name.to_owned())));
        match new {
            Some(_) => self.names.insert(name.to_owned()),
            None => self.names.remove(name),
        };
    }
}

impl Entry {
    pub fn time_is_up(&self) -> bool {
        self.time_limit.is_some_and(|limit| limit.stage >= Stage::Up)
    }

    /// What its time limit calls for now.
    pub fn upkeep_for_time(&self) -> Option<Upkeep> {
        match self.time_limit.filter(|_| self.is_in_use())?.stage {
            Stage::Up => Some(Upkeep::Terminate),
            Stage::PastGrace => Some(Upkeep::Kill),
            _ => None,
        }
    }
}

fn time_of(grant: &Grant) -> Option<Duration> {
    grant.timing.asked.into_iter().chain(grant.timing.longest).min().filter(|_| !grant.standing)
}

impl Core {
    /// New limits can lengthen or lift the time of a grant. They never shorten it, since its user has planned with it.
    pub(super) fn lengthen_time(&mut self, name: &str) {
        let Some(entry) = self.grants.get_mut(name) else { return };
        if entry.time_is_up() || entry.grant.ending == Some(Ending::TimeLimit) {
            return;
        }
        let of_user = self.limits.time_of(&entry.grant.user);
        let longest = entry.grant.timing.longest.zip(of_user).map(|(earlier, new)| earlier.max(new));
        entry.is_unsaved |= longest != entry.grant.timing.longest;
        entry.grant.timing.longest = longest;
    }

    /// Call it when the grant is booked, when it is handed out, and when the limits have changed.
    pub(super) fn review_time_limit(&mut self, name: &str) {
        let Some(entry @ Entry { grant, .. }) = self.grants.get(name).filter(|entry| !entry.time_is_up())
        else {
            return;
        };
        let began = self.settings.booted.after_millis(grant.timing.began_millis);
        let limit = time_of(grant).map(|time| {
            let ends = began + time;
            let stage = match entry.time_limit {
                _ if grant.phase == Phase::Acquiring => Stage::Preparing,
                // The previous daemon has sent SIGTERM. A second one would make many programs give up their checkpoint.
                _ if grant.ending == Some(Ending::TimeLimit) => {
                    Stage::Terminated { kill_at: self.now.steady + self.settings.time_grace }
                }
                Some(earlier) if earlier.ends == ends && earlier.stage == Stage::Warned => Stage::Warned,
                _ => Stage::Running,
            };
            TimeLimit { time, ends, stage }
        });
        if limit != entry.time_limit && grant.phase != Phase::Acquiring && grant.claims().is_some() {
            self.effects.push(Effect::EndOfClaims(name.to_owned(), limit.map(|limit| limit.ends)));
        }
        self.set_time_limit(name, limit);
    }

    pub(super) fn set_time_limit(&mut self, name: &str, new: Option<TimeLimit>) {
        let Some(entry) = self.grants.get_mut(name).filter(|entry| entry.time_limit != new) else { return };
        let old = std::mem::replace(&mut entry.time_limit, new);
        self.deadlines.replace(name, old, new);
    }

    pub(super) fn note_termination(&mut self, name: &str) {
        self.set_stage(name, Stage::Terminated { kill_at: self.now.steady + self.settings.time_grace });
    }

    pub(super) fn enforce_time_limits(&mut self) {
        while self.deadlines.next_alarm().is_some_and(|due| due <= self.now.steady)
            && let Some((_, name)) = self.deadlines.alarms.pop_first()
        {
            self.take_next_stage(&name);
        }
    }

    fn take_next_stage(&mut self, name: &str) {
        let Some(entry @ Entry { time_limit: Some(limit), .. }) = self.grants.get(name) else { return };
        if entry.state() == GrantState::Releasing && !entry.is_in_use() {
            return;
        }
        let grant = self.report().summary(&entry.grant);
        let left = limit.ends.saturating_duration_since(self.now.steady);
        match limit.stage {
            Stage::Running if !left.is_zero() => {
                let seconds_left = left.as_secs_f64().round() as u64;
                self.effects.push(Effect::Emit(Event::GrantExpiring { grant, seconds_left }));
                return self.set_stage(name, Stage::Warned);
            }
            Stage::Running | Stage::Warned => {
                self.effects.push(Effect::Emit(Event::GrantExpired(grant)));
                self.set_stage(name, Stage::Up);
                self.clear_the_way_for_release(name);
            }
            _ => self.set_stage(name, Stage::PastGrace),
        }
        self.grants.get_mut(name).into_iter().for_each(Entry::stop_waiting);
        self.advance(name);
    }

    fn set_stage(&mut self, name: &str, stage: Stage) {
        let limit = self.grants.get(name).and_then(|entry| entry.time_limit);
        self.set_time_limit(name, limit.map(|limit| TimeLimit { stage, ..limit }));
    }
}
