//! What happens in each period: retries, and a survey of the files and mounts behind the grants.

use std::time::{Duration, Instant};

use super::Core;
use super::entry::Entry;
use super::messages::{Effect, Survey, SurveyPlan};
use crate::base::threads::earliest;
use crate::telemetry::events::Event;
use crate::views::GrantState;

/// While all grants are at rest, a tick looks only for a deleted spec, which is rare.
const PERIODS_PER_CALM_TICK: u32 = 5;

pub struct Ticks {
    period: Duration,
    /// It is unset while there is nothing to look after, so that an idle daemon sleeps.
    due: Option<Instant>,
    /// The latest tick found all grants at rest, and nothing has happened since.
    is_calm: bool,
    is_surveying: bool,
}

impl Ticks {
    pub fn new(period: Duration) -> Self {
        Self { period, due: None, is_calm: false, is_surveying: false }
    }

    pub fn note_activity(&mut self) {
        self.is_calm = false;
    }

    pub fn schedule(&mut self, now: Instant) {
        let periods = if self.is_calm { PERIODS_PER_CALM_TICK } else { 1 };
        self.due = earliest(self.due, Some(now + self.period * periods));
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn take_due(&mut self, now: Instant) -> bool {
        self.due.take_if(|due| *due <= now).is_some()
    }
}

impl Core {
    pub(super) fn tick(&mut self) {
        // A device that could replace a broken one of a standing grant may have become free.
        let has_cordons = self.withheld().cordons().next().is_some();
        let may_get_other_devices =
            |entry: &Entry| entry.grant.standing && (entry.announced.is_some() || has_cordons);
        for name in self.grants.names_where(|entry| entry.fault.is_some() || may_get_other_devices(entry)) {
            self.advance(&name);
        }
        for name in self.grants.names_where(Entry::is_lingering) {
            self.count_survivors(&name);
        }
        self.check_starts();
        if let outsiders @ [_, ..] = self.supply.withheld.outsiders() {
            self.effects.push(Effect::CheckOutsiders(outsiders.to_vec()));
        }
        if !self.grants.is_empty() && !self.ticks.is_surveying {
            self.ticks.is_surveying = true;
            self.effects.push(Effect::Survey(self.plan_survey()));
        }
        let is_nothing_awaited = self.queue.is_empty() && self.withheld().outsiders().is_empty();
        self.ticks.is_calm = is_nothing_awaited && self.grants.iter().all(Entry::is_at_rest);
    }

    fn plan_survey(&self) -> SurveyPlan {
        let mut plan = SurveyPlan { needs_vendor_specs: false, loose_paths: Vec::new(), volumes: Vec::new() };
        for entry in self.grants.iter() {
            let Some(spec) = &entry.spec else { continue };
            plan.needs_vendor_specs |= spec.catalog.is_some();
            if !spec.loose_paths.is_empty() {
                plan.loose_paths.push((entry.grant.name.clone(), spec.loose_paths.clone()));
            }
            if let Some(part) = entry.grant.volumes().filter(|_| entry.state() == GrantState::Ready) {
                plan.volumes.push((entry.grant.id, part.clone()));
            }
        }
        plan
    }

    /// A spec that was written during the survey may be taken for stale, which costs one comparison.
    pub(super) fn finish_survey(&mut self, survey: Option<Survey>) {
        self.ticks.is_surveying = false;
        let Some(Survey { vendor_specs, intact, unmounted }) = survey else { return };
        let is_affected = |entry: &Entry| {
            let Some(spec) = &entry.spec else { return false };
            let catalogs = spec.catalog.as_ref().zip(vendor_specs.as_ref());
            let has_other_vendor_specs = catalogs.is_some_and(|(then, now)| then.stamp != now.stamp);
            unmounted.contains_key(&entry.grant.id)
                || !intact.contains(&entry.grant.name)
                || has_other_vendor_specs
        };
        for name in self.grants.names_where(is_affected) {
            let Some(entry) = self.grants.get_mut(&name) else { continue };
            match unmounted.get(&entry.grant.id) {
                Some(loss) => self.note_lost_mount(&name, loss),
                None => entry.spec_is_stale = true,
            }
            self.advance(&name);
        }
    }

    fn note_lost_mount(&mut self, name: &str, loss: &str) {
        let Some(entry) = self.grants.get_mut(name) else { return };
        entry.has_lost_a_part = true;
        entry.announced = Some(loss.to_owned());
        let Some(entry) = self.grants.get(name) else { return };
        let grant = self.report().summary(&entry.grant);
        self.effects.push(Effect::Emit(Event::GrantDegraded { grant, error: loss.to_owned() }));
    }
}
