//! The queues, and the run that each has in flight.
//!
//! Invariant: a queue has at most one run in flight.

use std::collections::BTreeMap;
use std::time::Instant;

use super::messages::{Call, Effect, Effects};
use super::queue::{Batch, Next, Permit, Policy, Queue, RetryOutcome, Task};
use crate::base::threads::earliest;
use crate::base::timestamp::Now;

pub struct Running {
    pub batch: Batch,
    pub started: Now,
    /// Its result does not count.
    pub is_stopped: bool,
}

pub struct Runs {
    policy: Policy,
    queues: BTreeMap<String, Queue>,
    /// By queue.
    running: BTreeMap<String, Running>,
}

/// The tasks of one hook that wait together in a queue.
pub struct LaneView<'a> {
    pub queue: &'a str,
    pub hook: &'a str,
    pub tasks: usize,
    pub retry_at: Option<Instant>,
}

impl Runs {
    pub fn new(policy: Policy) -> Self {
        Self { policy, queues: BTreeMap::new(), running: BTreeMap::new() }
    }

    /// Returns how many older tasks it has pushed out.
    pub fn push(&mut self, hook: &str, task: Task) -> usize {
        self.queues.entry(task.queue().to_owned()).or_default().push(hook, task, &self.policy)
    }

    /// The queues that have tasks, and no run in flight.
    pub fn idle_queues(&mut self) -> Vec<String> {
        self.queues.retain(|_, queue| !queue.is_empty());
        self.queues.keys().filter(|name| !self.running.contains_key(*name)).cloned().collect()
    }

    /// Takes the next batch out of an idle queue. [`Self::begin`] must follow.
    pub fn next(
        &mut self,
        queue: &str,
        now: Instant,
        permit: impl Fn(&str, &Task) -> Option<Permit>,
    ) -> Next {
        self.queues.get_mut(queue).map_or(Next::Wait(None), |queue| queue.next(now, &self.policy, permit))
    }

    pub fn begin(&mut self, queue: String, batch: Batch, now: Now) {
        self.running.insert(queue, Running { batch, started: now, is_stopped: false });
    }

    pub fn end(&mut self, queue: &str) -> Option<Running> {
        self.running.remove(queue)
    }

    /// Takes back a batch that has failed.
    pub fn retry(&mut self, queue: &str, batch: Batch, now: Instant) -> RetryOutcome {
        self.queues.entry(queue.to_owned()).or_default().retry(batch, now, &self.policy, fastrand::f64())
    }

    /// Takes back a batch that was not run, and returns how many tasks no longer fit.
    pub fn put_back(&mut self, queue: &str, batch: Batch) -> usize {
        self.queues.entry(queue.to_owned()).or_default().put_back(batch, &self.policy)
    }

    pub fn stop(&mut self, is_unwanted: impl Fn(&Batch) -> bool, effects: &mut Effects) {
        for (queue, run) in self.running.iter_mut().filter(|(_, run)| is_unwanted(&run.batch)) {
            run.is_stopped = true;
            effects.push(Effect::Stop(Call::Queue(queue.clone())));
        }
    }

    /// Drops the grant's tasks, and stops its runs.
    pub fn withdraw(&mut self, grant_id: u64, effects: &mut Effects) {
        self.queues.values_mut().for_each(|queue| queue.withdraw(grant_id));
        self.stop(|batch| batch.head.grant_id == Some(grant_id), effects);
    }

    /// Removes and returns those of the hook's waiting tasks that are not `wanted`.
    pub fn prune(&mut self, hook: &str, wanted: impl Fn(&Task) -> bool) -> Vec<Task> {
        self.queues.values_mut().flat_map(|queue| queue.prune(hook, &wanted)).collect()
    }

    /// Ends the hook's waits for retries.
    pub fn hasten(&mut self, hook: &str) {
        self.queues.values_mut().for_each(|queue| queue.hasten(hook));
    }

    /// Each with its queue.
    pub fn in_flight(&self) -> impl Iterator<Item = (&String, &Running)> {
        self.running.iter()
    }

    pub fn is_running_for(&self, grant_id: u64) -> bool {
        self.running.values().any(|run| run.batch.head.grant_id == Some(grant_id))
    }

    pub fn lanes(&self) -> impl Iterator<Item = LaneView<'_>> {
        self.queues.iter().flat_map(|(queue, lanes)| {
            lanes.lanes().map(|(hook, tasks, retry_at)| LaneView { queue, hook, tasks, retry_at })
        })
    }

    pub fn waiting_tasks(&self, hook: &str) -> usize {
        self.lanes().filter(|lane| lane.hook == hook).map(|lane| lane.tasks).sum()
    }

    /// By hook, its tasks in all queues and its earliest retry.
    pub fn totals(&self) -> BTreeMap<&str, (usize, Option<Instant>)> {
        let mut totals = BTreeMap::<_, (usize, _)>::new();
        for lane in self.lanes() {
            let (tasks, retry_at) = totals.entry(lane.hook).or_default();
            *tasks += lane.tasks;
            *retry_at = earliest(*retry_at, lane.retry_at);
        }
        totals
    }
}
