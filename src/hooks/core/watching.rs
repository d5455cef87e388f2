//! Starts the mirrors of `kubernetes` bindings, and turns what they learn into tasks.

use std::sync::Arc;
use std::time::Instant;

use super::Core;
use super::catalog::Hook;
use super::messages::Effect;
use super::mirror::{Mirror, Stage};
use super::queue::Task;
use crate::hooks::config::{Binding, Config};
use crate::hooks::context;
use crate::hooks::error::RunFailed;
use crate::hooks::watches::Report;

impl Core {
    /// A binding that has not changed keeps its mirror, and so is not synchronized again.
    pub(super) fn fit_mirrors(&mut self, name: &str, config: &Config) {
        let Some(hook) = self.catalog.named_mut(name) else { return };
        let mut earlier = std::mem::take(&mut hook.mirrors);
        let is_active = config.inactive_because(self.settings.means).is_none();
        let active = config.bindings.iter().filter(|_| is_active);
        for (binding, watched) in active.filter_map(|binding| Some((binding, binding.watched()?))) {
            let mut mirror = match earlier.iter().position(|mirror| mirror.binding == *binding) {
                Some(position) => earlier.remove(position),
                None => Mirror::new(binding, watched),
            };
            if !mirror.has_follower {
                mirror.has_follower = true;
                self.effects.push(Effect::Follow {
                    hook: name.to_owned(),
                    mirror: mirror.id,
                    watched: watched.clone(),
                });
            }
            hook.mirrors.push(mirror);
        }
        for gone in earlier {
            self.effects.push(Effect::Unfollow { mirror: gone.id });
            // The binding's Synchronization is dropped with it, so the other bindings of its group need a new one.
            for mirror in synchronized_by(hook, &gone.binding) {
                mirror.stage = Stage::Listed;
            }
        }
    }

    /// The hook is broken until it has been loaded again, which tries to start the thread anew.
    pub(super) fn note_missing_thread(&mut self, name: &str, mirror: Option<u64>, error: RunFailed) {
        let Some(hook) = self.catalog.named_mut(name) else { return };
        match hook.mirrors.iter_mut().find(|it| Some(it.id) == mirror) {
            Some(mirror) => mirror.has_follower = false,
            None if mirror.is_none() => hook.lacks_filter_thread = true,
            None => return,
        }
        if !hook.is_stale {
            self.take_answer(name, Err(error));
        }
    }

    pub(super) fn note_watched(&mut self, name: &str, id: u64, report: Report) {
        let mirrors = self.catalog.named_mut(name).map(|hook| &mut hook.mirrors);
        let Some(mirror) = mirrors.into_iter().flatten().find(|mirror| mirror.id == id) else { return };
        let earlier = mirror.state.error.clone();
        let differences = mirror.note(report);
        // An outage has its one line in the log already.
        let is_news =
            mirror.state.error.as_ref().is_some_and(|it| !it.is_outage() && earlier.as_ref() != Some(it));
        if let Some(error) = mirror.watch_error().filter(|_| is_news) {
            self.effects.warn(format!("hook {name}: {error}"));
        }
        let binding = mirror.binding.clone();
        let kind = mirror.state.kind.clone();
        for difference in differences {
            let context = context::of_change(&binding, &kind, &difference);
            self.enqueue(name, Task::new(binding.clone(), context, None, self.now.steady));
        }
        self.queue_synchronizations(name);
        self.announce(name);
    }

    /// Queues the Synchronizations once all the hook's bindings are listed, so that every snapshot is whole. A group
    /// is synchronized once, for all its bindings.
    pub(super) fn queue_synchronizations(&mut self, name: &str) {
        let Some(hook) =
            self.catalog.named_mut(name).filter(|hook| hook.is_listed() && self.ordering_until.is_none())
        else {
            return;
        };
        let mut due: Vec<Arc<Binding>> = Vec::new();
        for mirror in hook.mirrors.iter_mut().filter(|mirror| mirror.stage == Stage::Listed) {
            mirror.stage = if mirror.watched.synchronizes { Stage::Queued } else { Stage::Live };
            if mirror.watched.synchronizes {
                due.retain(|other| !is_synchronized_by(other, &mirror.binding));
                due.push(mirror.binding.clone());
            }
        }
        for binding in due {
            let context = context::of_synchronization(&binding);
            self.enqueue(name, Task::synchronization(binding, context, self.now.steady));
        }
    }

    /// The Synchronization gets the objects as they are now, so the events that wait for it are no longer needed.
    pub(super) fn begin_synchronization(&mut self, name: &str, binding: &Binding) {
        let Some(hook) = self.catalog.named_mut(name) else { return };
        for mirror in synchronized_by(hook, binding) {
            mirror.stage = Stage::Synchronizing;
            if mirror.watched.synchronization_covers_events() {
                let is_wanted = |task: &Task| task.is_synchronization || task.binding != mirror.binding;
                self.runs.prune(name, is_wanted);
            }
        }
    }

    pub(super) fn end_synchronization(&mut self, name: &str, binding: &Binding) {
        let mirrors =
            self.catalog.named_mut(name).into_iter().flat_map(|hook| synchronized_by(hook, binding));
        for mirror in mirrors.filter(|it| it.stage == Stage::Synchronizing) {
            mirror.stage = Stage::Live;
        }
    }

    /// A hook that has lost events is synchronized again, once it has finished the tasks that were waiting at the
    /// time of the loss. `done` is the time at which its latest finished task was queued.
    pub(super) fn resynchronize_if_behind(&mut self, name: &str, done: Option<Instant>) {
        let Some(since) = self.catalog.named(name).and_then(|hook| hook.behind_since) else { return };
        if done <= Some(since) && self.runs.waiting_tasks(name) > 0 {
            return;
        }
        if let Some(hook) = self.catalog.named_mut(name) {
            hook.behind_since = None;
            for mirror in hook.mirrors.iter_mut().filter(|it| it.stage == Stage::Live) {
                mirror.stage = Stage::Listed;
            }
        }
        self.queue_synchronizations(name);
    }

    /// At the start, Synchronizations are held back until all hooks are listed, so that they run in the order of the
    /// hooks' names. Returns the time at which this wait ends at the latest.
    pub(super) fn order_synchronizations(&mut self) -> Option<Instant> {
        let until = self.ordering_until?;
        let is_listing = |mirror: &Mirror| mirror.stage == Stage::Listing && mirror.state.error.is_none();
        let is_coming = |hook: &Hook| hook.is_loading() || hook.mirrors.iter().any(is_listing);
        if self.now.steady < until && (!self.has_scanned() || self.catalog.hooks().any(is_coming)) {
            return Some(until);
        }
        self.ordering_until = None;
        for name in self.catalog.names() {
            self.queue_synchronizations(&name);
        }
        None
    }
}

fn is_synchronized_by(binding: &Binding, by: &Binding) -> bool {
    binding == by
        || (by.group.is_some() && (&binding.group, binding.allow_failure) == (&by.group, by.allow_failure))
}

fn synchronized_by<'a>(hook: &'a mut Hook, binding: &'a Binding) -> impl Iterator<Item = &'a mut Mirror> {
    let is_under_way = |mirror: &Mirror| matches!(mirror.stage, Stage::Queued | Stage::Synchronizing);
    hook.mirrors.iter_mut().filter(move |it| is_under_way(it) && is_synchronized_by(&it.binding, binding))
}
