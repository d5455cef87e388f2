//! Desired and actual state, and what to do about the difference. No I/O, clock or channel is used here.
//!
//! Invariants:
//! - A socket has at most one operation. Only `advance` starts one and only its `Input::Finished` ends it, so
//!   every task must report, even if it is cancelled or panics.
//! - With `order_by_name`, handler tasks for one plugin name run one at a time, in the order in which they
//!   became due.

mod desired;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{Generation, Identity, Options};
use crate::base::queues::SerialQueue;
use crate::base::threads::Backoff;
use crate::telemetry::events::Event;
use desired::Desired;

#[derive(Clone, Debug)]
pub enum Input {
    Found(PathBuf, Generation),
    Gone(PathBuf),
    Finished(PathBuf, Outcome),
    HandlerAdded(String),
    Pass,
}

#[derive(Clone, Debug)]
pub enum Outcome {
    Answered(Identity),
    Registered,
    Deregistered,
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub kind: FailureKind,
    pub error: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FailureKind {
    /// The handshake itself broke, so the plugin could not be told.
    Handshake,
    /// The handler's fault may pass, and the plugin has not been told.
    Temporary,
    Refused,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Task {
    GetInfo,
    /// With `last_chance`, a temporary fault is a refusal too.
    Register {
        identity: Identity,
        generation: Generation,
        last_chance: bool,
    },
    Deregister(Identity),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Start(PathBuf, Task),
    Cancel(PathBuf),
    Emit(Event),
}

pub struct SocketReport {
    pub path: PathBuf,
    pub identity: Option<Identity>,
    pub found_at: Instant,
    pub progress: Progress,
}

pub enum Progress {
    Registering,
    Registered,
    /// `retry_at` is in the past while a retry is under way.
    Failing {
        refused: bool,
        error: String,
        failures: u32,
        retry_at: Instant,
    },
}

enum Operation {
    /// The identity is known once GetInfo has answered.
    Registering {
        generation: Generation,
        identity: Option<Identity>,
        cancelled: bool,
    },
    Deregistering(Identity),
}

#[derive(Default)]
struct Slot {
    desired: Option<Desired>,
    actual: Option<(Generation, Identity)>,
    operation: Option<Operation>,
}

/// A plugin's type and name.
type NameKey = (String, String);

/// The handler tasks that are running or waiting. Each is the `Effect::Start` that starts it.
struct HandlerTasks {
    order_by_name: bool,
    queue: SerialQueue<NameKey, Effect>,
}

impl HandlerTasks {
    /// Adds a task about this plugin, and returns the tasks that may start.
    fn push(&mut self, identity: &Identity, start: Effect) -> Vec<Effect> {
        self.queue.push(self.keys(identity), start);
        self.start_ready()
    }

    /// Ends the running task about this plugin, and returns the tasks that may start.
    fn finish(&mut self, identity: &Identity) -> Vec<Effect> {
        self.queue.finish(&self.keys(identity));
        self.start_ready()
    }

    fn start_ready(&mut self) -> Vec<Effect> {
        self.queue.start_ready().into_iter().map(|(_, start)| start).collect()
    }

    /// Without `order_by_name`, a task has no key, and so it waits for no other task.
    fn keys(&self, identity: &Identity) -> Vec<NameKey> {
        if self.order_by_name {
            vec![(identity.plugin_type.clone(), identity.name.clone())]
        } else {
            Vec::new()
        }
    }
}

pub struct State {
    backoff: Backoff,
    refuse_after: Duration,
    on_event: bool,
    slots: BTreeMap<PathBuf, Slot>,
    handler_tasks: HandlerTasks,
    effects: Vec<Effect>,
}

impl State {
    pub fn new(options: &Options) -> Self {
        Self {
            backoff: Backoff { first: options.initial_backoff, longest: options.max_backoff },
            refuse_after: options.refuse_after,
            on_event: options.reconcile_on_event,
            slots: BTreeMap::new(),
            handler_tasks: HandlerTasks {
                order_by_name: options.order_by_name,
                queue: SerialQueue::default(),
            },
            effects: Vec::new(),
        }
    }

    pub fn step(&mut self, input: Input, now: Instant) -> Vec<Effect> {
        let is_pass = matches!(input, Input::Pass);
        let due = match input {
            Input::Found(path, generation) => {
                self.slots.entry(path.clone()).or_default().desired = Some(Desired::new(generation, now));
                vec![path]
            }
            Input::Gone(path) => {
                self.slots.entry(path.clone()).or_default().desired = None;
                vec![path]
            }
            Input::Finished(path, outcome) => {
                let has_more_to_do = self.finish(&path, outcome, now);
                if has_more_to_do { vec![path] } else { Vec::new() }
            }
            Input::HandlerAdded(plugin_type) => self.note_new_handler(&plugin_type, now),
            Input::Pass => {
                let mut unsettled: Vec<_> =
                    self.slots.iter().filter(|(_, slot)| !slot.is_settled()).collect();
                unsettled.sort_by_key(|(_, slot)| slot.actual.is_none());
                unsettled.into_iter().map(|(path, _)| path.clone()).collect()
            }
        };
        if is_pass || self.on_event {
            for path in due {
                self.advance(path, now);
            }
        }
        std::mem::take(&mut self.effects)
    }

    /// Whether the socket is registered or has an operation under way.
    pub fn is_in_use(&self, path: &Path) -> bool {
        self.slots.get(path).is_some_and(|slot| slot.actual.is_some() || slot.operation.is_some())
    }

    pub fn report(&self) -> Vec<SocketReport> {
        let report = |(path, slot): (&PathBuf, &Slot)| {
            let desired = slot.desired.as_ref()?;
            let progress = if slot.is_settled() { Progress::Registered } else { desired.progress() };
            let identity = desired.identity.clone();
            Some(SocketReport { path: path.clone(), identity, found_at: desired.found_at, progress })
        };
        self.slots.iter().filter_map(report).collect()
    }

    fn advance(&mut self, path: PathBuf, now: Instant) {
        let Some(slot) = self.slots.get_mut(&path) else { return };
        let wanted = slot.desired.as_ref().map(|desired| desired.generation);
        match (&mut slot.operation, &slot.actual, &slot.desired) {
            (Some(Operation::Registering { generation, cancelled, .. }), ..) => {
                if wanted != Some(*generation) && !std::mem::replace(cancelled, true) {
                    self.effects.push(Effect::Cancel(path));
                }
            }
            (Some(Operation::Deregistering(_)), ..) => {}
            (None, Some((generation, identity)), _) => {
                if wanted != Some(*generation) {
                    let start = Effect::Start(path, Task::Deregister(identity.clone()));
                    self.effects.extend(self.handler_tasks.push(identity, start));
                    slot.operation = Some(Operation::Deregistering(identity.clone()));
                }
            }
            (None, None, Some(desired)) => {
                if !desired.is_backing_off(now) {
                    let generation = desired.generation;
                    slot.operation =
                        Some(Operation::Registering { generation, identity: None, cancelled: false });
                    self.effects.push(Effect::Start(path, Task::GetInfo));
                }
            }
            (None, None, None) => drop(self.slots.remove(&path)),
        }
    }

    /// Returns whether the socket may have more to do before the next pass.
    fn finish(&mut self, path: &Path, outcome: Outcome, now: Instant) -> bool {
        let Some(slot) = self.slots.get_mut(path) else { return false };
        let (generation, identity) = match slot.operation.take() {
            Some(Operation::Registering { generation, identity, .. }) => (generation, identity),
            Some(Operation::Deregistering(identity)) => {
                slot.actual = None;
                self.effects.push(Effect::Emit(Event::PluginDeregistered(identity.subject())));
                self.effects.extend(self.handler_tasks.finish(&identity));
                return true;
            }
            None => return false,
        };
        let unblocked = match &identity {
            Some(identity) => self.handler_tasks.finish(identity),
            None => Vec::new(),
        };
        let still_wanted = slot.desired.as_mut().filter(|desired| desired.generation == generation);
        let mut more_to_do = true;
        match (outcome, identity, still_wanted) {
            (Outcome::Registered, Some(identity), _) => {
                self.effects.push(Effect::Emit(Event::PluginRegistered(identity.subject())));
                slot.actual = Some((generation, identity));
            }
            (Outcome::Answered(identity), None, Some(desired)) => {
                let lasted = desired.first_temporary_fault.map_or(Duration::ZERO, |first| now - first);
                let last_chance = lasted >= self.refuse_after;
                let task = Task::Register { identity: identity.clone(), generation, last_chance };
                self.effects.extend(self.handler_tasks.push(&identity, Effect::Start(path.to_owned(), task)));
                desired.identity = Some(identity.clone());
                desired.has_new_handler = false;
                slot.operation =
                    Some(Operation::Registering { generation, identity: Some(identity), cancelled: false });
            }
            (Outcome::Failed(_), Some(_), Some(desired)) if desired.has_new_handler => {}
            (Outcome::Failed(failure), _, Some(desired)) => {
                self.effects.extend(desired.fail(path, failure, self.backoff, now).map(Effect::Emit));
                more_to_do = false;
            }
            _ => {}
        }
        self.effects.extend(unblocked);
        more_to_do
    }

    /// Ends the back-off of the sockets that a new handler may take, and returns their paths.
    fn note_new_handler(&mut self, plugin_type: &str, now: Instant) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for (path, slot) in &mut self.slots {
            if let Some(desired) = &mut slot.desired
                && desired.identity.as_ref().is_some_and(|identity| identity.plugin_type == plugin_type)
            {
                desired.note_new_handler(now);
                paths.push(path.clone());
            }
        }
        paths
    }
}

impl Slot {
    fn is_settled(&self) -> bool {
        matches!((&self.desired, &self.actual), (Some(desired), Some((actual, _))) if desired.generation == *actual)
    }
}
