//! Starts each grant's next task, and takes in what tasks report.

use std::time::Duration;

use super::Core;
use super::entry::{Entry, LiveJob, Purpose, TaskInFlight, Upkeep};
use super::messages::{Effect, Outcome, Progress, Release, Step, Subject, Watched};
use crate::base::linux::acl::Guest;
use crate::base::linux::users::is_admin;
use crate::base::queues::Fault;
use crate::base::threads::Backoff;
use crate::grants::error::StepError;
use crate::grants::record::Phase;
use crate::hooks::blocking::News;
use crate::telemetry::events::Event;
use crate::views::{GrantState, Health, HoldView};

const RETRIES: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(30) };

/// How a task has ended.
pub struct TaskEnd {
    pub result: Result<(), StepError>,
    pub is_cancelled: bool,
    /// What it has failed for want of may have come while it ran.
    pub is_outdated: bool,
}

impl Core {
    /// Starts the grant's next task, unless one is in flight. Orders come before upkeep.
    pub(super) fn advance(&mut self, name: &str) {
        while let Some(entry) = self.grants.get_mut(name).filter(|entry| entry.task.is_none()) {
            match entry.orders.pop_front() {
                Some((client, order)) => self.carry_out(name, client, order),
                None => return self.keep_up(name),
            }
        }
    }

    fn keep_up(&mut self, name: &str) {
        let Some(entry) = self.grants.get(name) else { return };
        if entry.fault.as_ref().is_some_and(|fault| fault.is_resting(self.now.steady)) {
            return;
        }
        let upkeep = match entry.upkeep(&self.settings.boot) {
            _ if !entry.is_in_use() && self.supply.has_replacements_for(&entry.grant) => Upkeep::Release,
            Some(Upkeep::PrepareAgain) if self.supply.trouble(&entry.grant).is_some() => return,
            Some(upkeep) => upkeep,
            None => return,
        };
        let by_daemon = Release { uid: Some(self.settings.daemon_user.uid), ..Release::default() };
        let step = match upkeep {
            Upkeep::Terminate => {
                Step::Release { is_in_use: true, how: Release { terminate: true, ..by_daemon } }
            }
            Upkeep::Kill => Step::Release { is_in_use: true, how: Release { force: true, ..by_daemon } },
            Upkeep::Release => Step::Release { is_in_use: entry.is_in_use(), how: Release::default() },
            Upkeep::FinishRelease => Step::FinishRelease,
            Upkeep::PrepareAgain => Step::PrepareAgain,
            Upkeep::WriteSpec => Step::WriteSpec,
            Upkeep::Save => Step::Save,
        };
        self.start(name, Purpose::Upkeep(upkeep), step);
    }

    /// The grant must have no task in flight.
    pub(super) fn start(&mut self, name: &str, purpose: Purpose, step: Step) {
        let Some(entry) = self.grants.get_mut(name) else { return };
        let is_release = matches!(step, Step::Release { .. } | Step::FinishRelease);
        // Whatever happens while the task runs takes this back.
        entry.hooks.is_all_that_is_left = is_release;
        if matches!(purpose, Purpose::Upkeep(_)) {
            entry.spec_is_stale = false;
        }
        let retry_hints = self.retry_hints;
        entry.task = Some(TaskInFlight {
            purpose,
            is_cancelled: false,
            retry_hints,
            step_failure: None,
            awaited: None,
            has_reserved_claims: false,
        });

        let Some(entry) = self.grants.get(name) else { return };
        let mut subject = self.subject(entry);
        if is_release {
            subject.summary = Some(self.report().summary_for_hooks(&entry.grant));
        }
        if is_release && entry.grant.phase != Phase::Acquiring {
            let ending = Some(entry.ending(&self.settings.boot));
            subject.grant.ending = ending;
            subject.hold = Some(HoldView { until: entry.last_seen_running, ending, ..entry.hold() });
        }
        self.effects.push(Effect::Start(Box::new(subject), step));
    }

    pub(super) fn subject(&self, entry: &Entry) -> Subject {
        let uid = entry.grant.user.uid;
        let reader = if entry.grant.is_for_all_members() {
            self.standing.control_group().map(Guest::Group)
        } else {
            (!is_admin(uid)).then_some(Guest::User(uid))
        };
        Subject { grant: entry.current(), spec: entry.spec.clone(), reader, summary: None, hold: None }
    }

    pub(super) fn cancel(&mut self, name: &str) {
        let task = self.grants.get_mut(name).and_then(|entry| entry.task.as_mut());
        if let Some(task) = task.filter(|task| !task.is_cancelled) {
            task.is_cancelled = true;
            self.effects.push(Effect::Cancel(name.to_owned()));
        }
    }

    pub(super) fn finish(&mut self, name: &str, Outcome { result, progress }: Outcome) {
        let Some(entry) = self.grants.get_mut(name) else { return };
        let Some(TaskInFlight { mut purpose, is_cancelled, retry_hints, .. }) = entry.task.take() else {
            return;
        };
        let is_outdated = entry.grant.needs_drivers() && retry_hints != self.retry_hints;
        let is_gone = progress.as_ref().is_some_and(|progress| progress.is_gone);

        if result.is_ok() && progress.as_ref().is_some_and(|progress| progress.awaits_hooks) {
            entry.hooks.since.get_or_insert(self.now.steady);
            entry.fault = None;
        } else {
            entry.hooks.is_all_that_is_left = false;
        }
        if result.is_ok() && matches!(purpose, Purpose::Upkeep(Upkeep::Save)) {
            entry.is_unsaved = false;
        }
        if let Some(Progress { grant, spec, restored, .. }) = progress {
            self.effects.extend(entry.take_over(grant, spec, restored).into_iter().map(Effect::Unwatch));
        }
        match (&mut purpose, &result) {
            (Purpose::Acquire(_), Ok(())) => {
                entry.job = entry.grant.job.as_ref().map(|_| LiveJob::default());
                self.review_job(name);
                self.review_time_limit(name);
            }
            // The command has not begun, so it keeps nothing from being undone. It goes back to the request.
            (Purpose::Acquire(request), Err(_)) => {
                if let Some((client, process)) = request.client.as_mut().zip(entry.grant.command) {
                    client.command = entry.running.remove(&process).map(|watch| Watched { process, watch });
                }
            }
            (Purpose::Upkeep(Upkeep::PrepareAgain), Ok(())) => {
                entry.has_lost_a_part = false;
                self.supply.free_aliases(name);
                self.announce_health(name);
            }
            (Purpose::Upkeep(Upkeep::Terminate), Ok(())) => self.note_termination(name),
            _ => {}
        }
        self.charge_as_recorded(name);
        self.note_missing_devices(name);
        let removed = if is_gone { self.remove(name) } else { None };

        let end = TaskEnd { result, is_cancelled, is_outdated };
        match purpose {
            Purpose::Acquire(request) => self.finish_acquire(*request, end),
            Purpose::StartContainer(client) => self.finish_container_start(name, client, end),
            Purpose::Release(client, how) => self.finish_release(name, client, how, end),
            Purpose::Upkeep(_) => self.finish_upkeep(name, end),
        }
        for (client, order) in removed.into_iter().flat_map(|entry| entry.orders) {
            self.answer_without_grant(name, client, order, None);
        }
        self.advance(name);
    }

    fn finish_upkeep(&mut self, name: &str, end: TaskEnd) {
        let Some(entry) = self.grants.get_mut(name).filter(|_| !end.is_cancelled) else { return };
        let earlier = entry.fault.take();
        let Err(error) = end.result else { return };
        let fault = self.count_failure(name, earlier, &error, end.is_outdated);
        if let Some(entry) = self.grants.get_mut(name) {
            entry.fault = fault;
        }
    }

    /// Announces the error, unless it only repeats. Returns `fault` with this failure counted in.
    pub(super) fn count_failure(
        &mut self,
        name: &str,
        mut fault: Option<Fault<String>>,
        error: &StepError,
        retry_now: bool,
    ) -> Option<Fault<String>> {
        let now = self.now.steady;
        let is_new = Fault::record(&mut fault, error.to_string(), RETRIES, now);
        // A shortage of a plugin's devices makes no event either.
        if is_new && !matches!(error, StepError::TooFewDevices(_)) {
            self.effects
                .push(Effect::Emit(Event::GrantFailed { name: name.to_owned(), error: error.to_string() }));
        }
        fault.map(|fault| if retry_now { Fault { retry_at: now, ..fault } } else { fault })
    }

    /// For a grant that has only its volumes and resource claims left to undo.
    pub(super) fn free_devices(&mut self, name: &str) {
        let Some(entry) = self.grants.get(name) else { return };
        let freed = self.report().summary(&entry.grant).devices;
        let Some(entry) = self.grants.get_mut(name) else { return };
        self.effects.push(Effect::LetGoOfResourceFiles(entry.grant.id));
        self.supply.unbook(&entry.grant);
        entry.grant.drop_devices();
        entry.freed = freed;
        if entry.grant.phase != Phase::Acquiring {
            // Its task has committed that.
            entry.grant.phase = Phase::Released;
            self.request_standing_again(name);
        }
        self.charge_as_recorded(name);
    }

    fn remove(&mut self, name: &str) -> Option<Entry> {
        self.charge(name, Default::default(), false);
        self.set_time_limit(name, None);
        let entry = self.grants.remove(name)?;
        self.effects.extend(entry.watches().map(Effect::Unwatch));
        self.effects.push(Effect::LetGoOfAllFiles(entry.grant.id));
        self.supply.unbook(&entry.grant);
        if entry.grant.phase != Phase::Acquiring {
            let mut summary = self.report().summary(&entry.grant);
            summary.devices.extend(entry.freed.iter().cloned());
            self.effects.push(Effect::Emit(Event::GrantReleased(summary)));
            self.request_standing_again(name);
        }
        Some(entry)
    }

    pub(super) fn note_hooks(&mut self, name: &str, id: u64, news: News) {
        let Some(entry) = self.grants.with_id(name, id) else { return };
        match news {
            News::Trouble(trouble) => entry.hooks.trouble = trouble,
            News::Progress => {
                entry.stop_waiting();
                // The task in flight may be waiting for a slow driver. A new one frees the devices first.
                let is_releasing = entry.state() == GrantState::Releasing;
                if is_releasing && entry.grant.needs_drivers() && entry.grant.has_devices() {
                    self.cancel(name);
                }
                self.advance(name);
            }
        }
    }

    pub(super) fn note_missing_devices(&mut self, name: &str) {
        let Some(entry) = self.grants.get_mut(name) else { return };
        if entry.grant.devices().any(|(resource, id)| self.supply.health(resource, id) == Health::Missing) {
            entry.has_lost_a_part = true;
        }
    }

    /// Makes an event if what is wrong with the grant's devices has changed.
    pub(super) fn announce_health(&mut self, name: &str) {
        let Some(entry) = self.grants.get(name).filter(|entry| entry.grant.phase != Phase::Acquiring) else {
            return;
        };
        let trouble = self.supply.trouble(&entry.grant);
        if trouble == entry.announced {
            return;
        }
        let grant = self.report().summary(&entry.grant);
        self.effects.push(Effect::Emit(match trouble.clone() {
            Some(error) => Event::GrantDegraded { grant, error },
            None => Event::GrantRecovered(grant),
        }));
        if let Some(entry) = self.grants.get_mut(name) {
            entry.announced = trouble;
        }
    }
}
