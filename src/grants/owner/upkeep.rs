//! Starts each grant's next task, and takes in what tasks report.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::entry::{Entry, Purpose, Upkeep};
use super::jobs::LiveJob;
use super::orders::{released, released_early};
use super::{Message, Owner, Request};
use crate::base::linux::acl::Guest;
use crate::base::linux::users::is_admin;
use crate::base::threads::{Backoff, Cancel, Fault, JobFailed, tell};
use crate::grants::part::Plugins;
use crate::grants::record::Phase;
use crate::grants::task::{AlreadyHeld, Release, Task};
use crate::rpc::{Code, Failure, Status};
use crate::telemetry::events::Event;
use crate::views::GrantState;
use crate::workloads::jobs::Running;

const RETRIES: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(30) };

/// How an attempt to acquire stood when it ended.
struct Attempt {
    is_wanted: bool,
    /// It failed for want of a claim, a volume or a driver's answer.
    may_pass: bool,
    is_outdated: bool,
    command: Option<Running>,
    already_held: Option<AlreadyHeld>,
}

impl Owner {
    /// Starts the grant's next task, unless one is in flight.
    pub(super) fn advance(&mut self, name: &str) {
        while let Some(entry) = self.grants.get_mut(name).filter(|entry| entry.task.is_none()) {
            match entry.orders.pop_front() {
                Some(order) => self.carry_out(name, order),
                None => return self.keep_up(name),
            }
        }
    }

    fn keep_up(&mut self, name: &str) {
        let entry = &self.grants[name];
        if entry.fault.as_ref().is_some_and(Fault::is_resting) {
            return;
        }
        let is_in_use = entry.is_in_use();
        let upkeep = match entry.upkeep(&self.workshop.boot) {
            _ if self.should_replace_devices(entry) => Upkeep::Release,
            Some(Upkeep::PrepareAgain) if self.trouble(&entry.grant).is_some() => return,
            Some(upkeep) => upkeep,
            None => return,
        };
        self.launch(name, Purpose::Upkeep(upkeep), move |task| match upkeep {
            Upkeep::Release => task.release(is_in_use, Release::default()),
            Upkeep::TearDown => task.finish_release(),
            Upkeep::PrepareAgain => task.prepare_again(),
            Upkeep::WriteSpec => task.write_spec(),
            Upkeep::Save => task.save(),
        });
    }

    pub(super) fn task(&self, entry: &Entry, cancel: Cancel) -> Task {
        let resources = entry.grant.wants.devices.keys();
        let allocators =
            resources.filter_map(|name| Some((name.clone(), self.allocators.get(name)?.clone())));
        let (storage, timeout) = (self.around.storage.clone(), self.workshop.timeout);
        let (inbox, name) = (self.inbox.clone(), entry.grant.name.clone());
        Task {
            workshop: self.workshop.clone(),
            plugins: Plugins {
                allocators: allocators.collect(),
                storage,
                claims: self.around.claims.clone(),
                timeout,
                cancel,
            },
            catalog: self.catalog.clone(),
            grant: entry.current(),
            spec: entry.spec.clone(),
            reader: match entry.grant.user.uid {
                _ if entry.grant.is_for_all_members() => self.control_group.map(Guest::Group),
                uid => (!is_admin(uid)).then_some(Guest::User(uid)),
            },
            is_gone: false,
            awaits_hooks: false,
            collection: None,
            restored: Vec::new(),
            free_devices: Box::new(move || tell(&inbox, Message::DevicesFreed(name.clone()))),
        }
    }

    pub(super) fn launch(
        &mut self,
        name: &str,
        purpose: Purpose,
        step: impl FnOnce(&mut Task) -> Result<()> + Send + 'static,
    ) {
        let (wanted, cancel) = Cancel::pair();
        let mut task = Box::new(self.task(&self.grants[name], cancel));
        let is_release =
            matches!(purpose, Purpose::Release(..)) || self.grants[name].state() == GrantState::Releasing;
        task.collection = is_release.then(|| self.collection(&self.grants[name]));
        if let Some(entry) = self.grants.get_mut(name) {
            // Whatever happens while the task runs takes this back.
            (entry.awaits_hooks, entry.paid_at) = (is_release, None);
            entry.spec_is_stale &= !matches!(purpose, Purpose::Upkeep(..));
            (entry.task, entry.wanted, entry.openings) = (Some(purpose), Some(wanted), self.openings);
        }
        let (name, inbox) = (name.to_owned(), self.inbox.clone());
        let pool =
            if task.grant.wants.needs_drivers() { &self.around.storage_pool } else { &self.around.pool };
        let work = move || {
            let result = step(&mut task);
            (task, result)
        };
        pool.run(work, move |report| tell(&inbox, Message::Done(name, report)));
    }

    pub(super) fn finish(&mut self, name: &str, report: Result<(Box<Task>, Result<()>), JobFailed>) {
        let Some(entry) = self.grants.get_mut(name) else { return };
        let Some(purpose) = entry.task.take() else { return };
        let is_wanted = entry.wanted.take().is_some();
        entry.step_failure = None;
        // What it failed for want of may have come meanwhile.
        let is_outdated = entry.grant.wants.needs_drivers() && entry.openings != self.openings;
        let is_blocked = matches!(&report, Ok((task, Ok(()))) if task.awaits_hooks);
        entry.awaits_hooks &= is_blocked;
        if is_blocked {
            entry.blocked_since.get_or_insert_with(Instant::now);
            entry.fault = None;
        }
        let (mut may_pass, mut already_held) = (false, None);
        let (is_gone, result) = match report {
            Ok((task, result)) => {
                may_pass =
                    result.as_ref().is_err_and(|error| error.downcast_ref().is_some_and(Failure::may_pass));
                entry.adopt(task.grant, task.spec);
                let followed = entry.follow_all(task.restored, &self.exits);
                let result = result.and(followed.context("cannot follow a restored container"));
                let describe = |error: anyhow::Error| {
                    let message = error.to_string();
                    already_held = error.downcast().ok();
                    message
                };
                (task.is_gone, result.map_err(describe))
            }
            Err(cause) => (false, Err(cause.to_string())),
        };
        match (&purpose, &result) {
            (Purpose::Upkeep(Upkeep::PrepareAgain), Ok(())) => entry.has_lost_a_part = false,
            (Purpose::Upkeep(Upkeep::Save), Ok(())) => entry.is_adopted = false,
            (Purpose::Acquire(_), Ok(())) => entry.job = entry.grant.job.as_ref().map(|_| LiveJob::default()),
            _ => {}
        }
        // Its command has not begun, so that keeps nothing from being undone.
        let has_failed_early = matches!(purpose, Purpose::Acquire(_)) && result.is_err();
        let command =
            entry.grant.command.filter(|_| has_failed_early).and_then(|it| entry.running.remove(&it));
        let command = command.map(|command| command.unwatched(&self.exits));
        if matches!(purpose, Purpose::Upkeep(Upkeep::PrepareAgain)) && result.is_ok() {
            self.free_aliases(name);
            self.announce_health(name);
        }
        if matches!(purpose, Purpose::Acquire(_)) {
            self.review_job(name);
        }
        self.note_absence(name);
        let removed = if is_gone { self.remove(name) } else { None };

        let failed = |error| Status::new(Code::FAILED_PRECONDITION, error);
        match purpose {
            Purpose::Acquire(request) => {
                let attempt = Attempt { is_wanted, may_pass, is_outdated, command, already_held };
                self.finish_acquire(*request, attempt, result);
            }
            Purpose::Start(reply) if is_wanted => tell(&reply, result.map_err(failed)),
            Purpose::Start(reply) => tell(&reply, Err(released(name))),
            Purpose::Release(how, reply) if !is_wanted && result.is_err() && !is_gone => {
                self.start_release(name, how, reply);
            }
            Purpose::Release(_, reply) => tell(&reply, self.explain_release(name, result).map_err(failed)),
            Purpose::Upkeep(_) if !is_wanted => {}
            Purpose::Upkeep(..) => {
                if let Some(earlier) = self.grants.get_mut(name).map(|entry| entry.fault.take()) {
                    let fault = result.err().map(|error| self.fault(name, error, earlier, is_outdated));
                    self.grants.entry(name.to_owned()).and_modify(|entry| entry.fault = fault);
                }
            }
        }
        removed.into_iter().flat_map(|entry| entry.orders).for_each(|order| order.find_nothing(name, None));
        self.advance(name);
    }

    fn finish_acquire(&mut self, mut request: Request, attempt: Attempt, result: Result<(), String>) {
        let Attempt { is_wanted, may_pass, is_outdated, command, already_held } = attempt;
        match (result, self.grants.get(&request.name)) {
            (Ok(()), Some(entry)) => {
                self.around.events.emit(Event::GrantAcquired(self.summary(&entry.grant)));
                request.answer(if is_wanted {
                    Ok(self.acquired(entry))
                } else {
                    Err(released_early(&request.name))
                });
                self.announce_health(&request.name);
            }
            _ if request.client.is_some() && (!is_wanted || request.is_abandoned()) => {
                request.answer(Err(released_early(&request.name)));
            }
            // It keeps its place in the queue, and gets other devices or waits for these.
            (Err(error), _) if request.retries_left > 0 && already_held.is_some() => {
                log::debug!("the grant {} needs other devices: {error}", request.name);
                already_held.inspect(|held| self.book_aliases(held));
                request.retries_left -= 1;
                if let Some(client) = &mut request.client {
                    client.command = command;
                }
                self.queue.push_front(request);
            }
            (result, _) => {
                let error = result.err().unwrap_or_default();
                request.fault =
                    Some(self.fault(&request.name, error.clone(), request.fault.take(), is_outdated));
                // Its driver has not undone the attempt yet.
                if let Some(entry) =
                    self.grants.get_mut(&request.name).filter(|it| it.grant.wants.needs_drivers())
                {
                    let error = format!("it is being undone, after this: {error}");
                    entry.fault = Some(Fault { error, failures: 0, retry_at: Instant::now() });
                }
                let ended = if may_pass { self.wait_again(request, command) } else { Some(request) };
                let Some(request) = ended else { return };
                request.answer(Err(Status::new(Code::FAILED_PRECONDITION, error)));
                if request.client.is_none() {
                    self.queue.push_back(request);
                }
            }
        }
    }

    /// Announces the error, unless it only repeats.
    fn fault(&self, name: &str, error: String, earlier: Option<Fault>, retry_now: bool) -> Fault {
        if Fault::is_news(earlier.as_ref(), &error) {
            self.around.events.emit(Event::GrantFailed { name: name.to_owned(), error: error.clone() });
        }
        let fault = Fault::following(earlier.as_ref(), error, RETRIES);
        if retry_now { Fault { retry_at: Instant::now(), ..fault } } else { fault }
    }

    fn remove(&mut self, name: &str) -> Option<Entry> {
        self.free_aliases(name);
        let entry = self.grants.remove(name)?;
        self.tally.subtract(entry.grant.user.uid);
        self.workshop.device_files.let_go(entry.grant.id);
        self.unbook(&entry.grant);
        if entry.grant.phase != Phase::Acquiring {
            let mut summary = self.summary(&entry.grant);
            summary.devices.extend(entry.freed.iter().cloned());
            self.around.events.emit(Event::GrantReleased(summary));
            self.request_standing_again(name);
        }
        Some(entry)
    }

    pub(super) fn note_exits(&mut self) {
        loop {
            let ids: HashSet<_> = self.exits.ended().into_iter().collect();
            let mut names = Vec::new();
            for entry in self
                .grants
                .values_mut()
                .take_while(|_| !ids.is_empty())
                .filter(|entry| ids.contains(&entry.grant.id))
            {
                entry.running.retain(|_, process| !process.has_ended());
                (entry.fault, entry.awaits_hooks) = (None, false);
                names.push(entry.grant.name.clone());
            }
            if names.is_empty() {
                return;
            }
            for name in &names {
                self.review_job(name);
                self.advance(name);
            }
        }
    }

    /// Retries, gives up on calls that nobody waits for, and looks for changes in the files behind the specs.
    pub(super) fn tick(&mut self) {
        self.note_exits();
        let (mut faulty, mut lingering) = (Vec::new(), Vec::new());
        for (name, entry) in &mut self.grants {
            if matches!(&entry.task, Some(Purpose::Acquire(request)) if request.is_abandoned())
                || entry.keeps_wiped_devices()
            {
                entry.wanted = None;
            }
            // A device that could replace a standing grant's may have become free.
            let may_be_replaced = entry.grant.standing && entry.announced.is_some();
            faulty.extend((entry.fault.is_some() || may_be_replaced).then(|| name.clone()));
            lingering.extend(entry.is_lingering().then(|| name.clone()));
        }
        faulty.iter().for_each(|name| self.advance(name));
        lingering.iter().for_each(|name| self.count_survivors(name));
        self.start_survey();
        self.is_calm = self.queue.is_empty() && self.grants.values().all(Entry::is_at_rest);
    }
}
