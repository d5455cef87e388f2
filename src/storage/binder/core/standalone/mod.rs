//! The binder without a cluster. It works in turns. A turn takes the inputs that have come, makes all the changes
//! that follow from them in the catalog, and has those changes committed as one write.
//!
//! Invariants: no turn begins while a commit is in flight. No client and no driver hears of a change before it is
//! durable.

mod apply;
mod calls;
mod claims;
mod delete;
mod grants;
mod limit;
mod report;
mod snapshots;
mod users;

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use super::messages::{DriverCall, Effect, Input};
use super::plan::waits_for_grant;
use super::shared::Shared;
use crate::base::queues::Fault;
use crate::base::threads::earliest;
use crate::rpc::Failure;
use crate::storage::binder::error::{Files, Refusal};
use crate::storage::binder::{Applied, Bound};
use crate::storage::objects::{Key, Kind, Object};
use crate::storage::volumes::VolumeId;
use crate::telemetry::events::Event;
use delete::{Deletion, Reclaims};

/// What is done once the turn's commit has ended.
enum AfterCommit {
    AnswerApply(u64, Files<Applied>),
    AnswerDelete(u64, Result<Deletion, Refusal>),
    AnswerBind(u64, Result<Vec<Bound>, Failure>),
    Emit(Event),
    RetryHint,
    Call(Key, VolumeId, Box<DriverCall>),
    /// A call for this object has succeeded. The fault holds the failures that came before it.
    EndCall(Key, Option<Fault<String>>),
}

pub struct Standalone {
    pub(super) shared: Shared,
    /// By driver, the file system of a new volume whose class names none.
    default_fs_types: HashMap<String, String>,
    /// The inputs that wait for the next turn.
    inputs: VecDeque<Input>,
    is_committing: bool,
    after_commit: Vec<AfterCommit>,
    reclaims: Reclaims,
}

impl Standalone {
    pub fn new(shared: Shared, default_fs_types: HashMap<String, String>) -> Self {
        let mut mode = Self {
            shared,
            default_fs_types,
            inputs: VecDeque::new(),
            is_committing: false,
            after_commit: Vec::new(),
            reclaims: Reclaims::default(),
        };
        mode.look_at_everything();
        mode
    }

    pub(super) fn step(&mut self, inputs: impl IntoIterator<Item = Input>) {
        let now = self.shared.now.steady;
        for input in inputs {
            match input {
                Input::Committed(result) => self.end_turn(result.err().map(|error| error.to_string())),
                other => self.inputs.push_back(other),
            }
        }
        while !self.is_committing && (!self.inputs.is_empty() || self.shared.work.has_due(now)) {
            self.take_turn();
        }
        self.reclaims.end_overdue(now, &mut self.shared.effects);
    }

    pub(super) fn next_alarm(&self) -> Option<Instant> {
        earliest(self.shared.work.next_due().filter(|_| !self.is_committing), self.reclaims.next_deadline())
    }

    fn take_turn(&mut self) {
        while let Some(input) = self.inputs.pop_front() {
            self.take(input);
        }
        self.settle_objects();
        self.serve_waiters();
        let changes = self.shared.catalog.assumed_changes();
        if changes.is_empty() {
            self.end_turn(None);
        } else {
            self.is_committing = true;
            self.shared.effects.push(Effect::Commit(changes));
        }
    }

    fn take(&mut self, input: Input) {
        match input {
            Input::Apply { client, terms, files } => {
                let applied = self.apply(terms, files);
                self.after_commit.push(AfterCommit::AnswerApply(client, applied));
            }
            Input::Delete { client, actor, key, force } => {
                let deleted = self.delete(actor, &key, force);
                self.after_commit.push(AfterCommit::AnswerDelete(client, deleted));
            }
            Input::Bind { client, consumer, claims } => self.admit(client, consumer, claims),
            Input::Hold(consumer, claims) => self.shared.holds.add(&consumer, &claims),
            Input::Mounted(claim, disk) => self.note_mounted(claim, disk),
            Input::Release { grant, was_granted } => self.release(&grant, was_granted),
            Input::Driver(name, topology) => {
                self.shared.catalog.set_driver(name, topology);
                self.look_at_everything();
                self.hint_at_retry();
            }
            Input::Answered(key, answer) => self.take_answer(key, answer),
            Input::Committed(_) | Input::Membership(_) | Input::Seen(..) | Input::Written(..) => {}
        }
    }

    /// `error` says why the turn's commit has failed, if it has.
    fn end_turn(&mut self, error: Option<String>) {
        self.is_committing = false;
        let after_commit = std::mem::take(&mut self.after_commit);
        let Some(error) = error else {
            self.shared.catalog.confirm();
            for item in after_commit {
                self.follow_commit(item);
            }
            return;
        };
        let undone = self.shared.catalog.restore();
        for item in after_commit {
            self.follow_failed_commit(item, &error);
        }
        let failure = Failure::postponed(error);
        for key in undone {
            let needs_retry = match self.shared.catalog.get(&key) {
                Some(Object::Claim(claim)) => !waits_for_grant(&self.shared.catalog, claim),
                other => matches!(
                    other,
                    Some(Object::Volume(_) | Object::Snapshot(_) | Object::SnapshotContent(_))
                ),
            };
            // An object that has a call is looked at when the call's answer comes.
            if self.shared.work.is_running(&key) {
                self.shared.look_at(key);
            } else if needs_retry {
                self.fail(&key, &failure);
            }
        }
        self.shared.fail_waiters(|_| true, &failure);
    }

    fn follow_commit(&mut self, item: AfterCommit) {
        let effects = &mut self.shared.effects;
        match item {
            AfterCommit::AnswerApply(client, files) => effects.push(Effect::Applied(client, Ok(files))),
            AfterCommit::AnswerDelete(client, Ok(Deletion::Reclaiming(volume))) => {
                self.reclaims.add(client, volume, self.shared.now.steady);
            }
            AfterCommit::AnswerDelete(client, Ok(Deletion::Done(notice))) => {
                effects.push(Effect::Deleted(client, Ok(notice)))
            }
            AfterCommit::AnswerDelete(client, Err(refusal)) => {
                effects.push(Effect::Deleted(client, Err(refusal)))
            }
            AfterCommit::AnswerBind(client, answer) => effects.push(Effect::Bound(client, answer)),
            AfterCommit::Emit(event) => effects.push(Effect::Emit(event)),
            AfterCommit::RetryHint => effects.push(Effect::RetryHint),
            AfterCommit::Call(key, volume, call) => effects.push(Effect::Call(key, volume, call)),
            // A snapshot that was being taken when it was deleted needs a second call.
            AfterCommit::EndCall(key, _) if self.shared.catalog.content(&key).is_some() => {}
            AfterCommit::EndCall(key, _) => self.reclaims.end(&key, None, effects),
        }
    }

    fn follow_failed_commit(&mut self, item: AfterCommit, error: &str) {
        let effects = &mut self.shared.effects;
        let not_stored = || Refusal::Failed(error.to_owned());
        match item {
            AfterCommit::AnswerApply(client, _) => effects.push(Effect::Applied(client, Err(not_stored()))),
            AfterCommit::AnswerDelete(client, deleted) => {
                effects.push(Effect::Deleted(client, Err(deleted.err().unwrap_or_else(not_stored))));
            }
            AfterCommit::AnswerBind(client, _) => {
                effects.push(Effect::Bound(client, Err(Failure::postponed(error))))
            }
            AfterCommit::Emit(_) => {}
            AfterCommit::RetryHint => effects.push(Effect::RetryHint),
            AfterCommit::Call(key, _, call) => {
                self.inputs.push_back(Input::Answered(key, call.on_failure()(Failure::postponed(error))));
            }
            AfterCommit::EndCall(key, fault) => {
                self.reclaims.end(&key, Some(error), effects);
                // The call will be repeated, so its earlier failures still count.
                self.shared.work.restore_fault(key, fault);
            }
        }
    }

    /// Schedules another attempt for every object that is not yet as it asks to be, or is being deleted.
    fn look_at_everything(&mut self) {
        let catalog = &self.shared.catalog;
        let is_settled =
            |claim| catalog.volume_of(claim).is_some_and(|volume| claim.growth(&volume).is_none());
        let claims = catalog.claims().filter(|claim| !is_settled(claim)).map(|claim| claim.key());
        let volumes = catalog.volumes().filter(|volume| volume.is_being_deleted()).map(|volume| volume.key());
        let snapshots =
            catalog.all(Kind::Snapshot).filter(|(_, snapshot)| snapshot.awaited_source().is_some());
        let snapshots = snapshots.map(|(key, _)| key.clone());
        let contents =
            catalog.contents().filter(|content| content.is_being_deleted() || !content.status.ready_to_use);
        let contents = contents.map(|content| content.key());
        for key in claims.chain(volumes).chain(snapshots).chain(contents).collect::<Vec<_>>() {
            self.shared.hasten(key);
        }
    }

    fn emit(&mut self, event: Event) {
        self.after_commit.push(AfterCommit::Emit(event));
    }

    fn hint_at_retry(&mut self) {
        self.after_commit.push(AfterCommit::RetryHint);
    }
}
