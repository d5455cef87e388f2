//! One attempt to acquire: from a request whose turn has come, to its answer or its return to the queue.

use std::time::{Duration, Instant};

use super::Core;
use super::allowances::bounds;
use super::entry::{Entry, Purpose};
use super::messages::{Effect, Question, Step};
use super::promises::Promises;
use super::queue::{Client, Leavers, MAX_EXCHANGES, Request};
use super::shares::Amounts;
use super::upkeep::TaskEnd;
use crate::base::queues::Fault;
use crate::dra::{Recipe, Turn};
use crate::grants::Acquired;
use crate::grants::error::{AlreadyHeld, Refusal, StepError};
use crate::grants::parts::{ClaimPart, Part, VolumePart};
use crate::grants::record::{Asker, Grant, Phase, Timing};
use crate::plugins::names_absent_driver;
use crate::telemetry::events::Event;

const FAILURES_TO_LOSE_A_PLACE: u32 = 3;

impl Core {
    /// Books our own choice of devices, so that nothing can take them while the plugins are called.
    /// `end` is when its time would be up.
    pub(super) fn admit(&mut self, mut request: Request, end: Option<Instant>, promises: &Promises) {
        let now = self.now.steady;
        let name = request.name.clone();
        let (parts, questions) = self.choose_parts(&request, end, promises);
        let mut entry = Entry::new(Grant {
            name: name.clone(),
            id: fastrand::u64(1..),
            phase: Phase::Acquiring,
            user: request.user.clone(),
            standing: request.is_standing(),
            asker: request.asker(),
            acquired: self.now.timestamp(),
            wants: request.wants.clone(),
            parts,
            boot: self.settings.boot.clone(),
            command: request.command(),
            job: None,
            containers: Vec::new(),
            pending_hooks: None,
            timing: Timing {
                asked: request.time,
                longest: request.longest_time(&self.limits),
                waited: now - request.queued,
                began_millis: self.settings.booted.millis_to(now),
            },
            ending: None,
            hold: None,
        });
        if let Some(command) = request.client.as_mut().and_then(|client| client.command.take()) {
            entry.follow(command);
        }
        assert!(self.supply.book(&entry.grant), "a device that was chosen as free has a holder");
        for question in &questions {
            self.supply.begin_choice(&question.resource, &name, now);
        }
        request.needs_drivers = entry.grant.needs_drivers();
        if entry.grant.claims().is_some() {
            self.line.join(&request);
            if matches!(request.leavers, Leavers::NotSeenYet) {
                let leavers = self.grants.leaving_with_resource_claims(now);
                request.leavers = Leavers::Noted(leavers.map(|entry| entry.grant.name.clone()).collect());
            }
        }
        self.grants.insert(entry);
        self.charge(&name, request.amounts.clone(), false);
        self.review_time_limit(&name);

        let client = request.client.as_ref();
        let wait = client.map(|client| (client.arrived + client.wait).saturating_duration_since(now));
        let has_leavers = matches!(&request.leavers, Leavers::Noted(names) if !names.is_empty());
        let will_wait = has_leavers || wait != Some(Duration::ZERO);
        let turn = Turn { place: request.place, time: request.time_limit(&self.limits), will_wait };
        let step = Step::Acquire { questions, client: client.and_then(|client| client.id), wait, turn };
        self.start(&name, Purpose::Acquire(Box::new(request)), step);
    }

    /// Each kind of part that a request can ask for is made here.
    fn choose_parts(
        &mut self,
        request: &Request,
        end: Option<Instant>,
        promises: &Promises,
    ) -> (Vec<Part>, Vec<Question>) {
        let Request { name, wants, user, .. } = request;
        let mut parts = Vec::new();
        let mut questions = Vec::new();
        let mut recipes = Vec::new();
        for (resource, want) in &wants.devices {
            if let Some(class) = self.supply.class_for(resource, want) {
                let requests = want.class_requests();
                recipes.push(Recipe::Class { resource: resource.clone(), class: class.clone(), requests });
                continue;
            }
            let named = self.standing.named_devices(resource);
            let (part, question) = self.supply.choose(resource, want, promises.ids(resource, end), named);
            parts.push(Part::Devices(part));
            questions.extend(question);
        }
        if wants.has_volumes() {
            let in_cluster = self.settings.in_cluster;
            let is_unattended = request.is_standing() || request.asker() == Asker::VolumeDriver;
            let part = VolumePart::new(name, user.uid, is_unattended, &wants.volumes, in_cluster);
            parts.push(Part::Volumes(part));
        }
        recipes.extend(wants.templates.iter().cloned().map(Recipe::Template));
        if !wants.claims.is_empty() || !recipes.is_empty() {
            parts.push(Part::Claims(ClaimPart::new(name, &wants.claims, recipes)));
        }
        (parts, questions)
    }

    pub(super) fn settle_choice(&mut self, name: String, resource: &str, preferred: Vec<String>) {
        let entry = self.grants.get_mut(&name);
        let held = entry.and_then(|entry| self.supply.settle_choice(&mut entry.grant, resource, preferred));
        self.effects.push(Effect::Chosen(name, held.unwrap_or_default()));
    }

    /// Only now is it known what the resource claims count for, so the limits are checked again.
    pub(super) fn note_reservation(&mut self, name: String, amounts: Amounts) {
        self.charge(&name, amounts.clone(), false);
        let mut fits = true;
        if let Some(task) = self.grants.get_mut(&name).and_then(|entry| entry.task.as_mut())
            && let Purpose::Acquire(request) = &mut task.purpose
        {
            task.has_reserved_claims = true;
            request.amounts = amounts;
            let bounds = bounds(request, &self.limits, &self.supply);
            fits = bounds.iter().all(|bound| self.shares.held(request.user.uid, bound.name) <= bound.most);
        }
        self.effects.push(Effect::FitsLimits(name, fits));
    }

    /// Announces the error, unless it only repeats.
    pub(super) fn note_repetition(&mut self, name: &str, error: String) {
        let Some(task) = self.grants.get_mut(name).and_then(|entry| entry.task.as_mut()) else { return };
        if task.step_failure.as_ref() != Some(&error) {
            task.step_failure = Some(error.clone());
            self.effects.push(Effect::Emit(Event::GrantFailed { name: name.to_owned(), error }));
        }
    }

    pub(super) fn note_wait(&mut self, name: &str, reason: String) {
        if let Some(task) = self.grants.get_mut(name).and_then(|entry| entry.task.as_mut()) {
            task.awaited = Some(reason);
        }
    }

    /// Ends the request of a client that has gone, whether it waits or is being met.
    pub(super) fn abandon_request(&mut self, name: &str, has_gone: impl Fn(&Client) -> bool) {
        let is_abandoned = |request: &Request| request.client.as_ref().is_some_and(&has_gone);
        for request in self.queue.withdraw(is_abandoned) {
            self.answer(request, Err(Refusal::withdrawn()));
        }
        let purpose = self.grants.get(name).and_then(Entry::purpose);
        if matches!(purpose, Some(Purpose::Acquire(request)) if is_abandoned(request)) {
            self.cancel(name);
        }
    }

    pub(super) fn answer(&mut self, request: Request, answer: Result<Box<Acquired>, Refusal>) {
        let Some(client) = request.client else { return };
        self.effects.extend(client.command.map(|command| Effect::Unwatch(command.watch)));
        self.effects.extend(client.id.map(|id| Effect::Acquired(id, answer)));
        self.effects.extend(request.stored.map(|_| Effect::DropTicket(request.name)));
    }

    pub(super) fn finish_acquire(&mut self, mut request: Request, end: TaskEnd) {
        let name = request.name.clone();
        match end.result {
            Ok(()) => self.announce_grant(request, end.is_cancelled),
            Err(_) if end.is_cancelled && !request.is_standing() => {
                self.answer(request, Err(Refusal::released_early(&name)));
            }
            Err(StepError::AlreadyHeld(held)) if request.exchanges < MAX_EXCHANGES => {
                self.effects.push(Effect::Debug(format!("the grant {name} needs other devices: {held}")));
                self.book_aliases(&held);
                request.exchanges += 1;
                self.queue.add_first(request);
            }
            Err(StepError::UsedByOutsiders(outsiders)) if request.exchanges < MAX_EXCHANGES => {
                self.add_outsiders(outsiders.0);
                request.exchanges += 1;
                self.queue.add_first(request);
            }
            // Its amounts are known now, so the queue has it wait or refuses it.
            Err(StepError::OverLimit(_)) if request.exchanges < MAX_EXCHANGES => {
                request.exchanges += 1;
                request.has_had_room = false;
                self.queue.add(request);
            }
            Err(error) => self.fail_attempt(request, &error, end.is_outdated),
        }
    }

    fn announce_grant(&mut self, request: Request, is_cancelled: bool) {
        let name = request.name.clone();
        let Some(entry) = self.grants.get(&name) else {
            return self.answer(request, Err(Refusal::released_early(&name)));
        };
        let event = Event::GrantAcquired(self.report().summary(&entry.grant));
        let answer = if is_cancelled {
            Err(Refusal::released_early(&name))
        } else {
            Ok(self.report().acquired(entry))
        };
        self.effects.push(Effect::Emit(event));
        self.answer(request, answer);
        self.announce_health(&name);
    }

    fn book_aliases(&mut self, AlreadyHeld { resource, ids, conflict }: &AlreadyHeld) {
        if let Some(holder) = self.grants.with_id(&conflict.holder, conflict.holder_id) {
            self.supply.book_aliases(&holder.grant, resource, ids);
        }
    }

    fn fail_attempt(&mut self, mut request: Request, error: &StepError, retry_now: bool) {
        let now = self.now.steady;
        // If the grant is still there, a driver has not undone the attempt yet.
        if let Some(entry) = self.grants.get_mut(&request.name).filter(|it| it.grant.needs_drivers()) {
            let error = format!("it is being undone, after this: {error}");
            entry.fault = Some(Fault { error, failures: 0, retry_at: now });
        }
        if matches!(error, StepError::Passing(reason) if names_absent_driver(reason)) {
            request.wait_for_plugin();
        }
        let may_pass = matches!(error, StepError::Passing(_) | StepError::TooFewDevices(_));
        match std::mem::replace(&mut request.leavers, Leavers::Done) {
            Leavers::Noted(names) if may_pass && !names.is_empty() => {
                // This failure is expected, so it is not announced. It is kept in case the client's time runs out.
                request.leavers = Leavers::Awaited(names);
                request.fault = Some(Fault { error: error.to_string(), failures: 0, retry_at: now });
                return self.queue.add(request);
            }
            Leavers::Awaited(_) => request.fault = None,
            _ => {}
        }
        request.fault = self.count_failure(&request.name, request.fault.take(), error, retry_now);
        let keeps_failing = request.fault.as_ref().is_some_and(|it| it.failures >= FAILURES_TO_LOSE_A_PLACE);
        let waits = |client: &Client| may_pass && now < client.arrived + client.wait;
        match &request.client {
            Some(client) if !waits(client) => {
                let refusal = refusal_after(error, client);
                self.answer(request, Err(refusal));
            }
            _ if self.line.has(request.place) || !keeps_failing => self.queue.add(request),
            _ => {
                // Otherwise a request that keeps failing would have devices kept for it again and again.
                request.go_to_back(self.queue.next_number());
                self.queue.add(request);
            }
        }
    }
}

fn refusal_after(error: &StepError, client: &Client) -> Refusal {
    match error {
        StepError::TooFewDevices(reason) if client.wait.is_zero() => {
            // The allocator's advice comes last, and says whether waiting can help.
            let advises_waiting = reason.rsplit("; ").next().is_some_and(|advice| advice.contains("wait"));
            let how = if client.asker == Asker::Runtime { " (add wait=TIME)" } else { " (add --wait)" };
            Refusal::NoRoom(format!("{reason}{}", if advises_waiting { how } else { "" }))
        }
        StepError::TooFewDevices(reason) => Refusal::NoRoom(format!("gave up waiting: {reason}")),
        _ => Refusal::Failed(error.to_string()),
    }
}
