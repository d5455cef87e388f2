//! Decides when hooks are loaded and run, and what releases wait for. No I/O, clock or channel is used here.
//!
//! Invariants:
//! - A queue has at most one run in flight.
//! - A hook is not run while its file is known to differ from the one that gave its configuration.
//! - A release is told that a blocking binding has succeeded only after it has, or its filter has let the grant go.
//! - No hook runs for a grant once its release has been closed.
//!
//! The state is in pieces that own their invariants: [`Catalog`], [`Scans`], [`Runs`], [`Releases`], [`Blocking`]
//! and [`Reviews`]. The other files of this folder take one kind of input each through those pieces.

mod alarm;
mod blocking;
mod catalog;
mod faults;
mod judges;
mod loading;
mod messages;
mod mirror;
mod queue;
mod rate;
mod releases;
mod report;
mod reviews;
mod running;
mod runs;
mod scans;
#[cfg(test)]
mod tests;
mod triggers;
mod watching;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::config::Means;
use super::metrics::{Builtin, Series};
use super::record::BindingNames;
use super::webhooks::Routes;
use crate::base::timestamp::Now;
use blocking::Blocking;
use catalog::{Backlog, Catalog, Hook, Startup};
use judges::AskerOfJudges;
use messages::Effects;
use releases::Releases;
use reviews::Reviews;
use runs::Runs;
use scans::Scans;

pub use messages::{Call, Effect, Input, Offer, RunSpec, Scan, Verdict};
pub use queue::Policy;

/// How long each phase of the start waits for a slow hook, so that the others start in their order.
const STARTUP_PATIENCE: Duration = Duration::from_secs(5);

pub struct Settings {
    pub policy: Policy,
    pub means: Means,
    pub hooks_dir: PathBuf,
    pub run_timeout: Duration,
    pub stop_timeout: Duration,
    /// How many reviews one hook may run at a time. It is unset unless the daemon serves webhooks.
    pub max_reviews: Option<usize>,
}

/// Each phase ends by its time at the latest.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Nothing runs.
    Loading(Instant),
    /// Only the main queue runs.
    StartingUp(Instant),
    Serving,
    /// Nothing but reviews starts. Once the time is up, it is unset, and what still runs is ended.
    Closing(Option<Instant>),
    Closed,
}

pub struct Core {
    settings: Settings,
    started: Instant,
    phase: Phase,
    catalog: Catalog,
    scans: Scans,
    /// The events so far, until the first scan has ended.
    early_events: Option<Backlog>,
    /// It is set while the first Synchronizations are held back.
    ordering_until: Option<Instant>,
    runs: Runs,
    reviews: Reviews,
    blocking: Blocking,
    releases: Releases,
    askers_of_judges: Vec<AskerOfJudges>,
    metrics_of_runs: Builtin,
    written_metrics: Series,
    next_alarm: Option<Instant>,
    /// The time of the step that is being taken, and its effects so far.
    now: Now,
    effects: Effects,
}

impl Core {
    pub fn new(settings: Settings, stored: BindingNames, now: Now) -> prometheus::Result<Self> {
        Ok(Self {
            started: now.steady,
            phase: Phase::Loading(now.steady + STARTUP_PATIENCE),
            catalog: Catalog::default(),
            scans: Scans::new(now.steady),
            early_events: Some(Backlog::default()),
            ordering_until: Some(now.steady + STARTUP_PATIENCE),
            runs: Runs::new(settings.policy),
            reviews: Reviews::default(),
            blocking: Blocking::new(stored),
            releases: Releases::default(),
            askers_of_judges: Vec::new(),
            metrics_of_runs: Builtin::new()?,
            written_metrics: Series::default(),
            next_alarm: None,
            now,
            effects: Effects::default(),
            settings,
        })
    }

    pub fn step(&mut self, inputs: impl IntoIterator<Item = Input>, now: Now) -> Vec<Effect> {
        self.now = now;
        for input in inputs {
            self.take(input);
        }
        self.list_blockers();
        let waits = [
            self.list_judges(),
            self.scan_if_due(),
            self.queue_due_schedules(),
            self.advance_phase(),
            self.order_synchronizations(),
            self.start_runs(),
            self.start_reviews(),
        ];
        self.next_alarm = waits.into_iter().flatten().min();
        std::mem::take(&mut self.effects.0)
    }

    /// When to take a step even if there is no input.
    pub fn next_alarm(&self) -> Option<Instant> {
        self.next_alarm
    }

    /// Whether any hook blocks releases, or may turn out to.
    pub fn may_block_releases(&self) -> bool {
        self.blocking.blocks_releases()
            || self.scans.is_outdated()
            || self.catalog.hooks().any(Hook::is_unsettled)
    }

    pub fn routes(&self) -> &Arc<Routes> {
        self.reviews.routes()
    }

    pub fn metrics_of_runs(&self) -> &Builtin {
        &self.metrics_of_runs
    }

    pub fn written_metrics(&self) -> &Series {
        &self.written_metrics
    }

    fn take(&mut self, input: Input) {
        let now = self.now.steady;
        match input {
            Input::Event(event) => self.note_event(&event),
            Input::FilesChanged => self.scans.note_change(now),
            Input::Reload => self.scans.ask_all(now),
            Input::Scanned(scanned) => self.finish_scan(scanned),
            Input::Answered { hook, serial, answer } => self.note_answer(&hook, serial, answer),
            Input::Filtered(hook, offer, verdict) => self.note_filtered(&hook, offer, verdict),
            Input::Ran(queue, ran) => self.finish_run(&queue, ran),
            Input::Watched { hook, mirror, report } => self.note_watched(&hook, mirror, report),
            Input::NoThread { hook, mirror, error } => self.note_missing_thread(&hook, mirror, error),
            Input::ListBlockers { asker } => self.take_list_request(asker),
            Input::ListJudges { asker, event } => self.take_request_for_judges(asker, &event),
            Input::RunBlockers { asker, grant } => self.open_release(asker, grant),
            Input::CloseRelease { asker, grant_id } => self.close_release(asker, grant_id),
            Input::Saved(result) => self.note_saved(result),
            Input::ReviewRequested(asker, request) => self.take_review_request(asker, request),
            Input::ReviewEnded(asker, ran) => self.finish_review(asker, ran),
            Input::Registered(registrations) => {
                self.reviews.note_registrations(registrations, &mut self.effects)
            }
            Input::Withdrawn => self.reviews.note_withdrawal(),
            Input::Close => self.close(),
        }
    }

    fn has_scanned(&self) -> bool {
        self.early_events.is_none()
    }

    fn is_closing(&self) -> bool {
        matches!(self.phase, Phase::Closing(_) | Phase::Closed)
    }

    /// Returns when the phase ends at the latest.
    fn advance_phase(&mut self) -> Option<Instant> {
        let now = self.now.steady;
        if let Phase::Loading(until) = self.phase {
            if now < until && (!self.has_scanned() || self.catalog.hooks().any(Hook::is_loading)) {
                return Some(until);
            }
            self.phase = Phase::StartingUp(now + STARTUP_PATIENCE);
        }
        if let Phase::StartingUp(until) = self.phase {
            if now < until && self.catalog.hooks().any(|hook| hook.startup == Startup::Queued) {
                return Some(until);
            }
            self.phase = Phase::Serving;
        }
        let Phase::Closing(mut until) = self.phase else { return None };
        if until.take_if(|until| *until <= now).is_some() {
            self.phase = Phase::Closing(None);
            self.runs.stop(|_| true, &mut self.effects);
            self.reviews.stop_all(&mut self.effects);
        }
        let has_webhooks = self.settings.max_reviews.is_some();
        let is_idle = self.runs.in_flight().next().is_none() && !self.catalog.has_config_calls();
        if is_idle && (!has_webhooks || self.reviews.wind_down(&mut self.effects)) {
            self.phase = Phase::Closed;
            self.effects.push(Effect::Closed);
        }
        until
    }

    fn close(&mut self) {
        self.phase = Phase::Closing(Some(self.now.steady + self.settings.stop_timeout));
        for hook in self.catalog.hooks_mut() {
            hook.stop_asking(&mut self.effects);
        }
        let patience = humantime::format_duration(self.settings.stop_timeout);
        for (_, run) in self.runs.in_flight() {
            self.effects
                .info(format!("waiting up to {patience} for the hook {} before stopping", run.batch.hook));
        }
    }
}
