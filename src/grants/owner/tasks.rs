//! Runs the core's tasks on the pools, and turns their reports into inputs.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use crossbeam_channel::{Sender, bounded};

use super::{Message, Owner};
use crate::base::threads::{Cancel, CancelOnDrop, TaskFailed, tell};
use crate::grants::core::{Amounts, Input, Outcome, Progress, Step, Subject};
use crate::grants::error::StepError;
use crate::grants::parts::{HeldDevices, Plugins};
use crate::grants::tasks::Task;
use crate::hooks::blocking::Notify;

/// The owner's hold on a task in flight.
pub struct TaskHandle {
    wanted: Option<CancelOnDrop>,
    /// It is set while the task waits to hear which devices its grant holds.
    pub awaits_choice: Option<Sender<HeldDevices>>,
    /// It is set while the task waits to hear whether its resource claims fit its user's limits.
    pub awaits_limits: Option<Sender<bool>>,
}

impl TaskHandle {
    pub fn cancel(&mut self) {
        self.wanted = None;
    }
}

/// What a task can tell the owner before it has ended.
#[derive(Clone)]
pub struct Reporter {
    inbox: Sender<Message>,
    grant: String,
    id: u64,
}

impl Reporter {
    /// Returns the devices that the grant holds, now that the plugin has said which it prefers.
    pub fn settle_choice(&self, resource: &str, ids: Vec<String>) -> Result<HeldDevices> {
        let (reply, held) = bounded(1);
        tell(
            &self.inbox,
            Message::Preferred { grant: self.grant.clone(), resource: resource.to_owned(), ids, reply },
        );
        let held = held.recv().ok().filter(|held| !held.is_empty());
        held.context("internal error: the devices are no longer booked")
    }

    /// Whether the grant may go on, now that its resource claims have made it come to these `amounts`.
    pub fn fits_limits(&self, amounts: Amounts) -> bool {
        let (reply, fits) = bounded(1);
        tell(&self.inbox, Message::Reserved(self.grant.clone(), amounts, reply));
        fits.recv().unwrap_or(false)
    }

    pub fn note_repetition(&self, error: String) {
        tell(&self.inbox, Message::Input(Input::Repeating(self.grant.clone(), error)));
    }

    pub fn note_wait(&self, reason: String) {
        tell(&self.inbox, Message::Input(Input::Waiting(self.grant.clone(), reason)));
    }

    pub fn note_freed_devices(&self) {
        tell(&self.inbox, Message::Input(Input::DevicesFreed(self.grant.clone())));
    }

    /// The way by which the hooks' owner reaches the grant, even after the task has ended.
    pub fn for_hooks(&self) -> Notify {
        let Self { inbox, grant, id } = self.clone();
        Arc::new(move |news| {
            tell(&inbox, Message::Input(Input::FromHooks { grant: grant.clone(), id, news }))
        })
    }
}

impl Owner {
    pub(super) fn new_task(
        &self,
        Subject { grant, spec, reader, summary, hold }: Subject,
        cancel: Cancel,
    ) -> Task {
        let resources = grant.wants.devices.keys();
        let allocators =
            resources.filter_map(|name| Some((name.clone(), self.allocators.get(name)?.clone())));
        Task {
            context: self.context.clone(),
            plugins: Plugins {
                allocators: allocators.collect(),
                storage: self.peers.storage.clone(),
                claims: self.peers.claims.clone(),
                timeout: self.context.timeout,
                cancel,
            },
            owner: Reporter { inbox: self.inbox.clone(), grant: grant.name.clone(), id: grant.id },
            catalog: self.vendor_specs.clone(),
            grant,
            spec,
            reader,
            summary,
            hold,
            is_gone: false,
            awaits_hooks: false,
            restored: Vec::new(),
            waiting_commands: HashSet::new(),
        }
    }

    pub(super) fn start_task(&mut self, subject: Subject, step: Step) {
        let name = subject.grant.name.clone();
        let (wanted, cancel) = Cancel::pair();
        self.tasks.insert(
            name.clone(),
            TaskHandle { wanted: Some(wanted), awaits_choice: None, awaits_limits: None },
        );
        let caller = match &step {
            Step::Acquire { client: Some(client), .. } => {
                self.acquirers.get(client).map(|it| it.caller.clone())
            }
            _ => None,
        };
        let pool = if subject.grant.needs_drivers() { &self.peers.storage_pool } else { &self.peers.pool };
        let mut task = Box::new(self.new_task(subject, cancel));
        if matches!(step, Step::Acquire { .. }) {
            let jobs = self.acquirers.values().filter(|it| it.is_job);
            task.waiting_commands = jobs.filter_map(|it| it.caller.peer.pid).collect();
        }
        let inbox = self.inbox.clone();
        pool.run(
            move || {
                let result = task.run(step, caller.as_ref());
                (task, result)
            },
            move |report| tell(&inbox, Message::Done(name, report)),
        );
    }

    pub(super) fn take_report(&mut self, name: String, report: Result<(Box<Task>, Result<()>), TaskFailed>) {
        self.tasks.remove(&name);
        let outcome = match report {
            Ok((task, result)) => self.outcome_of(*task, result),
            Err(cause) => Outcome { result: Err(StepError::Lasting(cause.to_string())), progress: None },
        };
        self.inputs.push(Input::Done(name, Box::new(outcome)));
    }

    fn outcome_of(&mut self, task: Task, mut result: Result<()>) -> Outcome {
        let Task { grant, spec, is_gone, awaits_hooks, restored: processes, .. } = task;
        let mut restored = Vec::new();
        for process in processes {
            let watched = self.watches.add_process(&grant.name, process);
            result =
                result.and(watched.map(|it| restored.push(it)).context("cannot follow a restored container"));
        }
        let progress = Progress { grant, spec, is_gone, awaits_hooks, restored };
        Outcome { result: result.map_err(StepError::from), progress: Some(progress) }
    }
}
