//! What clients, the log and the journal are told about hooks.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Core;
use super::catalog::Hook;
use super::faults::Faults;
use super::messages::{Effect, Effects};
use super::mirror::Mirror;
use super::reviews::Registration;
use crate::hooks::Report;
use crate::hooks::config::MAIN_QUEUE;
use crate::hooks::view::describe;
use crate::telemetry::events::Event;
use crate::views::{HookState, HookView};

/// How long a drop needs attention.
const DROP_SHOWN_FOR: Duration = Duration::from_secs(3600);
const DROP_LOGGED_EVERY: Duration = Duration::from_secs(60);

impl Core {
    pub fn report(&self) -> Report {
        let bound = self.catalog.bound(|binding| !binding.is_webhook());
        let names =
            bound.into_iter().map(|(_, binding)| binding.queue.clone()).chain([MAIN_QUEUE.to_owned()]);
        let mut queues: BTreeMap<_, _> = names.map(|name| (name, 0)).collect();
        for lane in self.runs.lanes() {
            *queues.entry(lane.queue.to_owned()).or_default() += lane.tasks;
        }
        let totals = self.runs.totals();
        let hooks = self.catalog.hooks().map(|hook| {
            let (tasks, retry_at) = totals.get(hook.file.name.as_str()).copied().unwrap_or_default();
            self.view(hook, tasks, retry_at)
        });

        let orphans = self.runs.in_flight().filter(|(_, run)| self.catalog.named(&run.batch.hook).is_none());
        let orphans = orphans.map(|(queue, run)| {
            let hook = &run.batch.hook;
            format!("the hook {hook} has been removed, and holds the queue {queue} until its run ends or times out")
        });
        let problems = self.scans.problems().chain(self.blocking_problems()).chain(orphans);
        let problems = problems.chain(self.reviews.problems().iter().cloned());
        Report {
            hooks: hooks.collect(),
            problems: problems.collect(),
            queues,
            age: self.now.steady - self.started,
        }
    }

    fn view(&self, hook: &Hook, waiting_tasks: usize, retry_at: Option<Instant>) -> HookView {
        let runs = self.runs.in_flight().map(|(_, run)| run).chain(self.reviews.in_flight());
        let own_runs = runs.filter(|run| run.batch.hook == hook.file.name);
        let running_since = own_runs.map(|run| run.started.timestamp()).min();
        let mut view = describe(&hook.file, hook.config.as_deref());
        let watch_error = hook.mirrors.iter().find_map(Mirror::watch_error);
        let registration = self.reviews.registration(&hook.file.name);
        let state = match hook {
            Hook { broken: Some(_), .. } => HookState::Broken,
            Hook { config: None, .. } => HookState::Loading,
            Hook { inactive: Some(_), .. } => HookState::Inactive,
            _ if hook.error().is_some() => HookState::Failing,
            _ if !hook.is_listed() || watch_error.is_some() || registration != Registration::Settled => {
                HookState::Waiting
            }
            _ if running_since.is_some() => HookState::Running,
            _ => HookState::Ready,
        };
        let scheduled = view.bindings.iter_mut().filter(|binding| binding.crontab.is_some());
        for (binding, (_, alarm)) in scheduled.zip(hook.active_config().map_or(&[][..], |_| &hook.alarms)) {
            binding.next_run = alarm.due(self.now);
        }
        let watching = view.bindings.iter_mut().filter(|binding| binding.kind.is_some());
        watching
            .zip(&hook.mirrors)
            .for_each(|(binding, mirror)| binding.objects = Some(mirror.objects.all.len()));
        let times = view.bindings.iter().filter_map(|binding| binding.next_run);
        let retry = retry_at.filter(|_| hook.active_config().is_some()).map(|at| self.now.timestamp_of(at));
        let registration_error =
            if let Registration::Failed(error) = registration { Some(error) } else { None };
        let last_drop = hook.last_drop.as_ref().filter(|(when, _)| self.now.steady - *when < DROP_SHOWN_FOR);
        HookView {
            state,
            error: hook.error().or(hook.inactive.clone()).or(watch_error).or(registration_error),
            warning: last_drop.map(|(_, warning)| warning.clone()),
            queued: waiting_tasks + hook.filter_backlog(),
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
        let name = name.to_owned();
        let error = hook.error();
        let is_still_failing = error.is_some() && hook.announced.is_some() && hook.broken.is_none();
        if error == hook.announced || is_still_failing {
            return false;
        }
        self.effects.push(Effect::Emit(match error.clone() {
            Some(error) => Event::HookFailed { name, error },
            None => Event::HookRecovered { name },
        }));
        hook.announced = error;
        true
    }

    /// For a hook that has been edited: its past faults no longer need attention, unless a retry is to come.
    pub(super) fn clear_old_faults(&mut self, name: &str) {
        let has_tasks = self.runs.waiting_tasks(name) > 0;
        let Some(hook) = self.catalog.named_mut(name) else { return };
        if !has_tasks {
            hook.faults = Faults::default();
        }
        hook.last_drop = None;
    }

    pub(super) fn note_dropped_tasks(&mut self, name: &str, count: usize, reason: &str) {
        if let Some(hook) = self.catalog.named_mut(name).filter(|_| count > 0) {
            hook.dropped.tasks += count as u64;
            let warning = format!("tasks were dropped, {} so far: {reason}", hook.dropped.tasks);
            note_drop(hook, warning, self.now.steady, &mut self.effects);
        }
    }

    pub(super) fn note_dropped_lines(&mut self, name: &str, count: u64) {
        if let Some(hook) = self.catalog.named_mut(name).filter(|_| count > 0) {
            hook.dropped.lines += count;
            let advice = "a run may log 5,000 lines or 1 MiB; make it print less";
            let warning =
                format!("lines of its output were dropped, {} so far: {advice}", hook.dropped.lines);
            note_drop(hook, warning, self.now.steady, &mut self.effects);
        }
    }
}

fn note_drop(hook: &mut Hook, warning: String, now: Instant, effects: &mut Effects) {
    if hook.drop_logged.is_none_or(|when| now - when >= DROP_LOGGED_EVERY) {
        effects.warn(format!("hook {}: {warning}", hook.file.name));
        hook.drop_logged = Some(now);
    }
    hook.last_drop = Some((now, warning));
}
