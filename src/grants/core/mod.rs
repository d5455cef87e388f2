//! Decides who holds what, who waits, and what each grant needs next. No I/O, clock or channel is used here.
//!
//! Invariants:
//! - A device has one holder. It is booked before any task hears of it, and until a task has given it back.
//! - A grant has at most one task in flight, and only that task changes its record, its spec and its parts.
//! - Nothing is taken from a process that still runs. A forced release and a time limit end the process first.
//! - No user is given more than their limit.
//! - Each client gets exactly one answer.
//!
//! The state is in pieces, which know nothing of each other: [`Table`], [`Supply`], [`Queue`], [`Line`], [`Standing`],
//! [`Shares`] and [`Deadlines`].

mod accounting;
mod acquire;
mod admission;
mod allowances;
mod entry;
mod forecast;
mod judge;
mod line;
mod messages;
mod numa;
mod order;
mod orders;
mod outlook;
mod processes;
mod promises;
mod queue;
mod quotas;
mod recovery;
mod replicas;
mod report;
mod shares;
mod standing;
mod stock;
mod supply;
mod table;
#[cfg(test)]
mod tests;
mod tickets;
mod ticks;
mod time_limits;
mod upkeep;
mod withheld;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Holders;
use super::limits::Limits;
use super::record::{Grant, User};
use crate::base::threads::earliest;
use crate::base::timestamp::{Boot, Now};
use crate::dra::DeviceId;
use crate::plugins::devices::{PluginOptions, Resource};
use crate::storage::objects::Key;
use crate::views::GrantView;
use line::Line;
use outlook::Outlook;
use queue::Queue;
use report::Report;
use shares::Shares;
use standing::Standing;
use supply::Supply;
use table::Table;
use ticks::Ticks;
use time_limits::Deadlines;

pub use messages::*;
pub use order::Moved;
pub use queue::{Client, Request};
pub use recovery::StoredGrant;
pub use report::want_views;
pub use shares::{ANY_DRA, Amounts};
pub use withheld::{Outsider, Withheld};

pub struct Settings {
    /// Standing grants belong to this user.
    pub daemon_user: User,
    pub boot: String,
    pub booted: Boot,
    /// Whether the volume claims are a cluster's.
    pub in_cluster: bool,
    /// Of the ticks.
    pub period: Duration,
    /// How long a request that would not wait sits out the daemon's own work.
    pub timeout: Duration,
    /// How long an engine has to start a container that it has created with a grant of its own.
    pub start_timeout: Duration,
    /// How long after SIGTERM a grant whose time is up gets SIGKILL.
    pub time_grace: Duration,
}

pub struct Core {
    settings: Settings,
    grants: Table,
    supply: Supply,
    queue: Queue,
    line: Line,
    standing: Standing,
    limits: Limits,
    shares: Shares,
    /// When the recent use is next to be stored.
    checkpoint_due: Instant,
    deadlines: Deadlines,
    ticks: Ticks,
    /// Who waits for the releases of the grants with a volume claim.
    release_waiters: Vec<(ClientId, Key)>,
    /// How many there have been. A task that has failed is retried at once if one came while it ran.
    retry_hints: u64,
    /// The time of the step that is being taken, and its effects so far.
    now: Now,
    effects: Vec<Effect>,
}

impl Core {
    pub fn new(settings: Settings, now: Now) -> Self {
        Self {
            grants: Table::default(),
            supply: Supply::default(),
            queue: Queue::default(),
            line: Line::default(),
            standing: Standing::new(settings.daemon_user.clone()),
            limits: Limits::default(),
            shares: Shares::default(),
            checkpoint_due: now.steady,
            deadlines: Deadlines::default(),
            ticks: Ticks::new(settings.period),
            release_waiters: Vec::new(),
            retry_hints: 0,
            now,
            effects: Vec::new(),
            settings,
        }
    }

    /// It takes many inputs at once, because serving the queue costs its whole length.
    pub fn step(&mut self, inputs: impl IntoIterator<Item = Input>, now: Now) -> Vec<Effect> {
        self.now = now;
        for input in inputs {
            self.take(input);
        }
        if self.ticks.take_due(now.steady) {
            self.tick();
        }
        self.enforce_time_limits();
        self.serve_queue();
        self.tidy_line();
        self.checkpoint_if_due();
        self.grants.forget_those_that_stay();
        self.answer_release_waiters();
        for (name, expires_at) in self.supply.take_unused() {
            self.effects.push(Effect::ResourceUnused { name, expires_at });
        }
        if !self.grants.is_empty() || !self.queue.is_empty() || !self.withheld().outsiders().is_empty() {
            self.ticks.schedule(now.steady);
        }
        std::mem::take(&mut self.effects)
    }

    /// Call it instead of [`Self::step`] if there is no input, and the next alarm is not due yet.
    pub fn set_time(&mut self, now: Now) {
        self.now = now;
    }

    /// When to take a step even if there is no input.
    pub fn next_alarm(&self) -> Option<Instant> {
        [self.queue.due(), self.deadlines.next_alarm()].into_iter().fold(self.ticks.due(), earliest)
    }

    /// The grants and waiting requests of this name, or all of them, sorted by name.
    pub fn views(&self, name: Option<&str>) -> Vec<GrantView> {
        let report = self.report();
        let mut views: Vec<_> = match name {
            Some(name) => self.grants.get(name).into_iter().map(|entry| report.view(entry)).collect(),
            None => self.grants.iter().map(|entry| report.view(entry)).collect(),
        };
        views.extend(self.waiting_views(name));
        views.sort_by(|a, b| a.name.cmp(&b.name));
        views
    }

    /// The waiting requests of this name, or all of them, in the order in which they are served.
    pub fn waiting_views(&self, name: Option<&str>) -> Vec<GrantView> {
        let prospects = self.prospects(|request| name.is_none_or(|name| name == request.name));
        let view = |(request, prospect)| self.report().waiting_view(request, prospect, &self.limits);
        prospects.into_iter().map(view).collect()
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The grants with these IDs, each with the containers that still run.
    pub fn records(&self, ids: &BTreeSet<u64>) -> Vec<Grant> {
        self.grants
            .iter()
            .filter(|entry| ids.contains(&entry.grant.id))
            .map(|entry| entry.current())
            .collect()
    }

    /// Those of this resource, or of all.
    pub fn holders(&self, resource: Option<&str>) -> Holders {
        let stocks = self.supply.stocks().iter().filter(|(name, _)| resource.is_none_or(|it| it == *name));
        stocks.map(|(name, stock)| (name.clone(), stock.holders().clone())).collect()
    }

    fn report(&self) -> Report<'_> {
        Report { grants: &self.grants, supply: &self.supply, now: self.now }
    }

    fn outlook(&self) -> Outlook<'_> {
        let Self { grants, supply, shares, deadlines, .. } = self;
        Outlook { grants, supply, shares, deadlines, now: self.now.steady }
    }

    fn take(&mut self, input: Input) {
        if !matches!(input, Input::Surveyed(_)) {
            self.ticks.note_activity();
        }
        match input {
            Input::Acquire(request) => self.take_request(*request),
            Input::Move(name, client, side) => self.move_request(&name, client, side),
            Input::Cordon(cordon) => self.cordon(cordon),
            Input::Uncordon(device) => self.uncordon(device),
            Input::OutsidersFound(found) => self.add_outsiders(found),
            Input::OutsidersGone(gone) => self.remove_outsiders(&gone),
            Input::Order(name, client, order) => self.take_order(&name, client, order),
            Input::AwaitReleases(client, claim) => self.release_waiters.push((client, claim)),
            Input::ClientGone(name, client) => self.abandon_request(&name, |it| it.id == Some(client)),
            Input::ProcessEnded(name, watch) => self.note_exit(&name, watch),
            Input::Resource { name, resource, plugin } => self.note_resource(name, resource, plugin),
            Input::DraDriver { name, health } => self.note_dra_driver(&name, health),
            Input::DeviceClasses(names) => {
                self.supply.update_classes(names);
                self.count_requests_anew();
            }
            Input::Expected(place, start) => self.line.note_expected_start(place, start),
            Input::Reserved(name, amounts) => self.note_reservation(name, amounts),
            Input::Called(place) => self.line.call(place),
            Input::RetryHint => self.retry_what_needs_drivers(),
            Input::Redeclare(declared) => self.redeclare(declared),
            Input::Preferred { grant, resource, ids } => self.settle_choice(grant, &resource, ids),
            Input::Repeating(name, error) => self.note_repetition(&name, error),
            Input::Waiting(name, reason) => self.note_wait(&name, reason),
            Input::DevicesFreed(name) => self.free_devices(&name),
            Input::Done(name, outcome) => self.finish(&name, *outcome),
            Input::FromHooks { grant, id, news } => self.note_hooks(&grant, id, news),
            Input::Counted { grant, id, survivors } => self.note_count(&grant, id, survivors),
            Input::Surveyed(survey) => self.finish_survey(survey),
        }
    }

    fn note_resource(&mut self, name: String, resource: Option<Resource>, plugin: Option<PluginOptions>) {
        let exists = resource.is_some();
        let change = self.supply.update_resource(&name, resource.clone(), plugin);
        if change.has_come_or_gone {
            self.count_requests_anew();
            self.effects.push(Effect::StoreResource { name: name.clone(), exists });
        }
        let Some(holders) = change.affected_holders else { return };
        self.effects.push(Effect::ResourceChanged { name, resource });
        for holder in holders {
            // The IDs may lead to other files now. If they do not, the next request shows that again.
            self.supply.free_aliases(&holder);
            self.note_missing_devices(&holder);
            self.announce_health(&holder);
            self.advance(&holder);
        }
    }

    /// A name that a request has asked for may have come to mean a class, or a plugin's resource.
    fn count_requests_anew(&mut self) {
        for request in self.queue.iter_mut() {
            request.amounts = self.supply.amounts_of(&request.wants);
        }
    }

    fn note_dra_driver(&mut self, driver: &str, health: Option<Arc<HashMap<DeviceId, bool>>>) {
        self.supply.update_dra_driver(driver, health);
        let is_served = |grant: &Grant| grant.claim_devices().any(|device| device.driver == driver);
        for name in self.grants.names_where(|entry| is_served(&entry.grant)) {
            self.announce_health(&name);
            self.advance(&name);
        }
        self.retry_what_needs_drivers();
    }

    fn retry_what_needs_drivers(&mut self) {
        self.retry_hints += 1;
        self.queue.retry_what_needs_drivers(self.now.steady);
        for name in self.grants.names_where(|entry| entry.grant.needs_drivers() && entry.fault.is_some()) {
            if let Some(fault) = self.grants.get_mut(&name).and_then(|entry| entry.fault.as_mut()) {
                fault.retry_at = self.now.steady;
            }
            self.advance(&name);
        }
    }

    fn answer_release_waiters(&mut self) {
        let now = self.now.steady;
        let is_settled =
            |(_, claim): &mut (_, Key)| self.grants.leaving_with_volume_claim(claim, now).is_none();
        for (client, _) in self.release_waiters.extract_if(.., is_settled) {
            self.effects.push(Effect::Answer(client, Ok(None)));
        }
    }
}
