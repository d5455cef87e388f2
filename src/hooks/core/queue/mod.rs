//! One named queue: which tasks run next and together, and what becomes of them when they fail. No I/O or
//! clock is used here.
//!
//! Tasks run in order of arrival, but each hook has a lane of its own. So a hook that waits for a retry or for its
//! rate limit keeps its tasks in order, and holds up no other hook.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::threads::earliest;
use crate::hooks::config::{Binding, MAIN_QUEUE, Trigger};

/// The limit on the contexts that wait in one lane.
const MAX_LANE_BYTES: usize = 64 << 20;
const MAX_COMBINED: usize = 1000;
/// The tasks of a lane this long are combined even if other hooks' tasks arrived between them. Otherwise two busy
/// hooks would never catch up.
const COMPACT_FROM: usize = 100;
const CATCH_UP_IN_RETRY_DELAYS: u32 = 120;

#[derive(Clone, Copy)]
pub struct Policy {
    /// The tasks that may wait in one lane.
    pub limit: usize,
    pub retry_delay: Duration,
    pub max_attempts: u32,
}

impl Policy {
    /// How far back a hook that was broken is told of events: 10 minutes by default.
    pub fn catch_up(&self) -> Duration {
        self.retry_delay.saturating_mul(CATCH_UP_IN_RETRY_DELAYS)
    }

    /// shell-operator's series, which is 5, 6, 7, 9, 13, 21 and 32 s when the first is 5 s. `jitter` is below 1.
    fn delay(&self, failures: u32, jitter: f64) -> Duration {
        let fifths = match failures {
            ..2 => 5.0,
            2..7 => 5.0 + f64::from(1 << (failures - 2)) + jitter,
            7.. => 32.0,
        };
        (self.retry_delay / 5).mul_f64(fifths)
    }
}

pub struct Task {
    pub binding: Arc<Binding>,
    pub context: String,
    /// The grant whose devices it blocks.
    pub grant_id: Option<u64>,
    pub since: Instant,
    pub is_synchronization: bool,
    rank: Rank,
    attempts: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Startup(i64),
    Arrival(u64),
}

impl Task {
    pub fn new(binding: Arc<Binding>, mut context: String, grant_id: Option<u64>, since: Instant) -> Self {
        // Thousands may wait, and the limit on their bytes counts only the text.
        context.shrink_to_fit();
        Self {
            binding,
            context,
            grant_id,
            since,
            is_synchronization: false,
            rank: Rank::Arrival(0),
            attempts: 0,
        }
    }

    pub fn synchronization(binding: Arc<Binding>, context: String, since: Instant) -> Self {
        Self { is_synchronization: true, ..Self::new(binding, context, None, since) }
    }

    pub fn queue(&self) -> &str {
        if self.is_synchronization { MAIN_QUEUE } else { &self.binding.queue }
    }

    /// When consecutive tasks are of one group, the hook gets only the context of the last.
    fn is_superseded_by(&self, next: &Self) -> bool {
        next.binding.group.is_some() && self.binding.group == next.binding.group
    }

    /// Whether the task must not be dropped to make room, or be given up. Such a task has a lane apart from the
    /// hook's other tasks.
    pub fn is_obligation(&self) -> bool {
        self.binding.is_startup() || self.is_synchronization || self.grant_id.is_some()
    }
}

/// The hook, and for an obligation its binding and grant. Synchronizations share a lane, which keeps their order.
type LaneKey = (String, Option<(String, Option<u64>)>);

#[derive(Default)]
struct Lane {
    tasks: VecDeque<Task>,
    bytes: usize,
    retry_at: Option<Instant>,
}

impl Lane {
    fn pop(&mut self) -> Option<Task> {
        let task = self.tasks.pop_front()?;
        self.bytes -= task.context.len();
        Some(task)
    }

    /// Counts the tasks at the front that may join `head` in one run, up to `most`. They must rank before `rival`,
    /// which is the next task of another lane.
    fn count_followers(
        &self,
        head: &Task,
        most: usize,
        rival: Option<Rank>,
        mut snapshot_copies: usize,
    ) -> usize {
        let mut count = 0;
        let mut previous = head;
        for task in self.tasks.iter().take(most) {
            if rival.is_some_and(|rival| rival <= task.rank) {
                break;
            }
            if !task.binding.snapshots.is_empty() && !previous.is_superseded_by(task) {
                if snapshot_copies == 0 {
                    break;
                }
                snapshot_copies -= 1;
            }
            count += 1;
            previous = task;
        }
        count
    }

    /// Drops the oldest tasks that do not fit, and returns how many.
    fn trim(&mut self, limit: usize) -> usize {
        let before = self.tasks.len();
        let may_drop = !self.tasks.front().is_some_and(Task::is_obligation);
        while may_drop && (self.tasks.len() > limit || (self.tasks.len() > 1 && self.bytes > MAX_LANE_BYTES))
        {
            self.pop();
        }
        before - self.tasks.len()
    }
}

/// What a hook allows for the task at the head of a lane.
pub struct Permit {
    pub from: Instant,
    pub combine: bool,
    /// How many tasks with snapshots may follow the first in one run. They are limited because each context repeats
    /// its snapshots.
    pub snapshot_copies: usize,
}

/// The tasks of one run.
pub struct Batch {
    pub hook: String,
    pub head: Task,
    pub rest: Vec<Task>,
}

impl Batch {
    pub fn tasks(&self) -> impl Iterator<Item = &Task> {
        [&self.head].into_iter().chain(&self.rest)
    }

    /// The tasks whose contexts the hook gets.
    pub fn shown(&self) -> impl Iterator<Item = &Task> {
        let pairs = self.tasks().zip(self.rest.iter().map(Some).chain([None]));
        pairs
            .filter(|(task, next)| !next.is_some_and(|next| task.is_superseded_by(next)))
            .map(|(task, _)| task)
    }
}

pub enum Next {
    Run(Batch),
    /// Until this time, or until something changes.
    Wait(Option<Instant>),
}

#[derive(Debug, Default, PartialEq)]
pub struct RetryOutcome {
    pub retry_in: Option<Duration>,
    pub has_given_up: bool,
    pub overflow: usize,
}

#[derive(Default)]
pub struct Queue {
    /// No lane is empty.
    lanes: BTreeMap<LaneKey, Lane>,
    arrivals: u64,
}

impl Queue {
    /// Adds the task, and returns how many older tasks were dropped to make room for it.
    pub fn push(&mut self, hook: &str, mut task: Task, policy: &Policy) -> usize {
        self.arrivals += 1;
        task.rank = match task.binding.trigger {
            Trigger::Startup { order } => Rank::Startup(order),
            _ => Rank::Arrival(self.arrivals),
        };
        let lane = self.lanes.entry(key(hook, &task)).or_default();
        lane.bytes += task.context.len();
        lane.tasks.push_back(task);
        lane.trim(policy.limit)
    }

    pub fn next(
        &mut self,
        now: Instant,
        policy: &Policy,
        permit: impl Fn(&str, &Task) -> Option<Permit>,
    ) -> Next {
        let mut ready = Vec::new();
        let mut wake_at = None;
        for (key, lane) in &self.lanes {
            let Some(Permit { from, combine, snapshot_copies }) = permit(&key.0, &lane.tasks[0]) else {
                continue;
            };
            match lane.retry_at.map_or(from, |retry_at| retry_at.max(from)) {
                from if from <= now => ready.push((lane.tasks[0].rank, key, combine, snapshot_copies)),
                from => wake_at = earliest(wake_at, Some(from)),
            }
        }
        let Some((_, key, combine, snapshot_copies)) = ready.iter().min().copied() else {
            return Next::Wait(wake_at);
        };
        let rival = ready.iter().filter(|other| other.1 != key).map(|other| other.0).min();

        let key = key.clone();
        let Some(mut lane) = self.lanes.remove(&key) else { return Next::Wait(wake_at) };
        let rival = rival.filter(|_| lane.tasks.len() < COMPACT_FROM);
        let Some(head) = lane.pop() else { return Next::Wait(wake_at) };
        // The last attempt at each task runs alone, so that a task that fails every run does not get the others given
        // up with it.
        let most = if combine && head.attempts + 1 < policy.max_attempts { MAX_COMBINED - 1 } else { 0 };
        let followers = lane.count_followers(&head, most, rival, snapshot_copies);
        let rest = (0..followers).filter_map(|_| lane.pop()).collect();
        if !lane.tasks.is_empty() {
            self.lanes.insert(key.clone(), Lane { retry_at: None, ..lane });
        }
        Next::Run(Batch { hook: key.0, head, rest })
    }

    /// Takes back a batch that has failed. Each task follows its own `allowFailure`.
    pub fn retry(&mut self, batch: Batch, now: Instant, policy: &Policy, jitter: f64) -> RetryOutcome {
        let Batch { hook, head, rest } = batch;
        let mut tasks: Vec<_> =
            [head].into_iter().chain(rest).filter(|task| !task.binding.allow_failure).collect();
        for task in &mut tasks {
            task.attempts = task.attempts.saturating_add(1);
        }
        let Some(first) = tasks.first() else { return RetryOutcome::default() };
        if first.attempts >= policy.max_attempts && tasks.len() == 1 && !first.is_obligation() {
            return RetryOutcome { has_given_up: true, ..RetryOutcome::default() };
        }
        let delay = policy.delay(first.attempts, jitter);
        let overflow = self.restore(&hook, tasks, Some(now + delay), policy);
        RetryOutcome { retry_in: Some(delay), has_given_up: false, overflow }
    }

    /// Takes back a batch that was not run, and returns how many tasks no longer fit.
    pub fn put_back(&mut self, Batch { hook, head, rest }: Batch, policy: &Policy) -> usize {
        self.restore(&hook, [head].into_iter().chain(rest).collect(), None, policy)
    }

    fn restore(&mut self, hook: &str, tasks: Vec<Task>, retry_at: Option<Instant>, policy: &Policy) -> usize {
        let lane = self.lanes.entry(key(hook, &tasks[0])).or_default();
        for task in tasks.into_iter().rev() {
            lane.bytes += task.context.len();
            lane.tasks.push_front(task);
        }
        lane.retry_at = retry_at;
        lane.trim(policy.limit)
    }

    /// Removes and returns those of the hook's tasks that are not `wanted`.
    pub fn prune(&mut self, hook: &str, wanted: impl Fn(&Task) -> bool) -> Vec<Task> {
        let mut removed = Vec::new();
        for (_, lane) in self.lanes.iter_mut().filter(|(key, _)| key.0 == hook) {
            let (kept, unwanted): (VecDeque<_>, _) = lane.tasks.drain(..).partition(&wanted);
            lane.bytes = kept.iter().map(|task| task.context.len()).sum();
            lane.tasks = kept;
            removed.extend(unwanted);
        }
        self.lanes.retain(|_, lane| !lane.tasks.is_empty());
        removed
    }

    pub fn withdraw(&mut self, grant_id: u64) {
        self.lanes.retain(|_, lane| lane.tasks[0].grant_id != Some(grant_id));
    }

    /// Ends the hook's waits for retries.
    pub fn hasten(&mut self, hook: &str) {
        for (_, lane) in self.lanes.iter_mut().filter(|(key, _)| key.0 == hook) {
            lane.retry_at = None;
        }
    }

    /// For each lane its hook, its length and when it is retried.
    pub fn lanes(&self) -> impl Iterator<Item = (&str, usize, Option<Instant>)> {
        self.lanes.iter().map(|(key, lane)| (key.0.as_str(), lane.tasks.len(), lane.retry_at))
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }
}

fn key(hook: &str, task: &Task) -> LaneKey {
    let binding = if task.is_synchronization { "" } else { &task.binding.name };
    (hook.to_owned(), task.is_obligation().then(|| (binding.to_owned(), task.grant_id)))
}

#[cfg(test)]
mod tests;
