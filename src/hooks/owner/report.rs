//! What clients, the log and the journal are told about hooks.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use super::Owner;
use super::runs::Running;
use crate::base::threads::earliest;
use crate::base::timestamp::Timestamp;
use crate::hooks::Report;
use crate::hooks::catalog::Hook;
use crate::hooks::config::MAIN_QUEUE;
use crate::hooks::faults::Faults;
use crate::hooks::queue::Batch;
use crate::hooks::view::describe;
use crate::hooks::watches::Mirror;
use crate::telemetry::events::Event;
use crate::views::{HookState, HookView};

/// How long a drop needs attention.
const DROP_SHOWN_FOR: Duration = Duration::from_secs(3600);
const DROP_LOGGED_EVERY: Duration = Duration::from_secs(60);

/// A hook's tasks in all queues.
#[derive(Clone, Copy, Default)]
struct Waiting {
    tasks: usize,
    retry_at: Option<Instant>,
}

impl Owner {
    pub(super) fn report(&self) -> Report {
        let bound = self
            .catalog
            .bound(|binding| !binding.is_webhook())
            .into_iter()
            .map(|(_, binding)| binding.queue.clone());
        let mut queues: BTreeMap<_, _> = bound.chain([MAIN_QUEUE.to_owned()]).map(|name| (name, 0)).collect();
        let mut waiting = HashMap::<_, Waiting>::new();
        for (name, queue) in &self.queues {
            for (hook, tasks, retry_at) in queue.lanes() {
                *queues.entry(name.clone()).or_default() += tasks;
                let sum = waiting.entry(hook).or_default();
                *sum = Waiting { tasks: sum.tasks + tasks, retry_at: earliest(sum.retry_at, retry_at) };
            }
        }
        let hooks = self.catalog.0.iter();
        let hooks = hooks
            .map(|(name, hook)| self.view(hook, waiting.get(name.as_str()).copied().unwrap_or_default()));

        let orphans = self.running.iter().filter(|(_, run)| self.catalog.named(&run.batch.hook).is_none());
        let orphans = orphans.map(|(queue, Running { batch: Batch { hook, .. }, .. })| {
            format!("the hook {hook} has been removed, and holds the queue {queue} until its run ends or times out")
        });
        let problems = self.scans.found.problems().chain(self.roster_problems()).chain(orphans);
        let problems = problems.chain(self.reviews.registrations.problems.clone());
        Report { hooks: hooks.collect(), problems: problems.collect(), queues, age: self.started.elapsed() }
    }

    fn view(&self, hook: &Hook, waiting: Waiting) -> HookView {
        let runs = self
            .running
            .values()
            .chain(self.reviews.running.values())
            .filter(|run| run.batch.hook == hook.file.name);
        let running_since = runs.map(|run| run.started.1).min();
        let mut view = describe(&hook.file, hook.config.as_deref());
        let (watch_error, unregistered) =
            (hook.mirrors.iter().find_map(Mirror::watch_error), self.reviews.unregistered(&hook.file.name));
        let state = match hook {
            Hook { broken: Some(_), .. } => HookState::Broken,
            Hook { config: None, .. } => HookState::Loading,
            Hook { inactive: Some(_), .. } => HookState::Inactive,
            _ if hook.error().is_some() => HookState::Failing,
            _ if !hook.is_listed() || watch_error.is_some() || unregistered.is_some() => HookState::Waiting,
            _ if running_since.is_some() => HookState::Running,
            _ => HookState::Ready,
        };
        let scheduled = view.bindings.iter_mut().filter(|binding| binding.crontab.is_some());
        for (binding, (_, alarm)) in scheduled.zip(hook.active_config().map_or(&[][..], |_| &hook.alarms)) {
            binding.next_run = alarm.due();
        }
        let watching = view.bindings.iter_mut().filter(|binding| binding.kind.is_some());
        watching
            .zip(&hook.mirrors)
            .for_each(|(binding, mirror)| binding.objects = Some(mirror.objects.all.len()));
        let times = view.bindings.iter().filter_map(|binding| binding.next_run);
        let retry = waiting.retry_at.filter(|_| hook.active_config().is_some()).map(Timestamp::of_deadline);
        let last_drop = hook.last_drop.as_ref().filter(|(when, _)| when.elapsed() < DROP_SHOWN_FOR);
        HookView {
            state,
            error: hook.error().or(hook.inactive.clone()).or(watch_error).or(unregistered.flatten()),
            warning: last_drop.map(|(_, warning)| warning.clone()),
            queued: waiting.tasks + hook.sieve.as_ref().map_or(0, |sieve| sieve.backlog()),
            dropped: hook.dropped,
            running_since,
            last_run: hook.last_run.clone(),
            next_run: times.chain(retry).min(),
            ..view
        }
    }

    /// Makes an event, and returns true, if the hook has begun or ceased to fail, or is broken in a new way.
    pub(super) fn announce(&mut self, name: &str) -> bool {
        let Some(hook) = self.catalog.named_mut(name) else { return false };
        let (name, error) = (name.to_owned(), hook.error());
        if error == hook.announced || (error.is_some() && hook.announced.is_some() && hook.broken.is_none()) {
            return false;
        }
        self.around.events.emit(match error.clone() {
            Some(error) => Event::HookFailed { name, error },
            None => Event::HookRecovered { name },
        });
        hook.announced = error;
        true
    }

    /// For a hook that has been edited: its past faults no longer need attention, unless a retry is to come.
    pub(super) fn forgive(&mut self, name: &str) {
        let has_tasks = self.waiting_tasks(name) > 0;
        let Some(hook) = self.catalog.named_mut(name) else { return };
        if !has_tasks {
            hook.faults = Faults::default();
        }
        hook.last_drop = None;
    }

    pub(super) fn waiting_tasks(&self, name: &str) -> usize {
        let lanes = self.queues.values().flat_map(|queue| queue.lanes());
        lanes.filter(|(hook, ..)| *hook == name).map(|(_, tasks, _)| tasks).sum()
    }

    pub(super) fn note_dropped_tasks(&mut self, name: &str, count: usize, reason: &str) {
        if let Some(hook) = self.catalog.named_mut(name).filter(|_| count > 0) {
            hook.dropped.tasks += count as u64;
            note_drop(hook, format!("tasks were dropped, {} so far: {reason}", hook.dropped.tasks));
        }
    }

    pub(super) fn note_dropped_lines(&mut self, name: &str, count: u64) {
        if let Some(hook) = self.catalog.named_mut(name).filter(|_| count > 0) {
            hook.dropped.lines += count;
            let advice = "a run may log 5,000 lines or 1 MiB; make it print less";
            note_drop(
                hook,
                format!("lines of its output were dropped, {} so far: {advice}", hook.dropped.lines),
            );
        }
    }
}

fn note_drop(hook: &mut Hook, warning: String) {
    if hook.drop_logged.is_none_or(|when| when.elapsed() >= DROP_LOGGED_EVERY) {
        log::warn!("hook {}: {warning}", hook.file.name);
        hook.drop_logged = Some(Instant::now());
    }
    hook.last_drop = Some((Instant::now(), warning));
}
