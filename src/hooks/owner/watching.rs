//! Starts the mirrors of `kubernetes` bindings, and turns what they learn into tasks.

use std::sync::Arc;
use std::time::Instant;

use super::{Message, Owner};
use crate::base::threads::{JobFailed, tell};
use crate::hooks::catalog::Hook;
use crate::hooks::config::{Binding, Config};
use crate::hooks::context;
use crate::hooks::filter::Filters;
use crate::hooks::queue::Task;
use crate::hooks::watches::{Mirror, Report, Stage};

impl Owner {
    /// A binding that has not changed keeps its mirror, and so is not synchronized again.
    pub(super) fn fit_mirrors(&mut self, name: &str, config: &Config) -> Result<(), JobFailed> {
        let Some((hook, hub)) = self.catalog.named_mut(name).zip(self.hub.as_ref()) else { return Ok(()) };
        let mut earlier = std::mem::take(&mut hook.mirrors);
        let is_active = config.inactive_because(self.settings.means).is_none();
        let active = config.bindings.iter().filter(|_| is_active);
        for (binding, watched) in active.filter_map(|binding| Some((binding, binding.watched()?))) {
            let (inbox, name) = (self.inbox.clone(), name.to_owned());
            let report = move |id, report| tell(&inbox, Message::Watched(name.clone(), id, report));
            let filters = Filters::new(self.settings.runner.environment.clone());
            hook.mirrors.push(match earlier.iter().position(|mirror| mirror.binding == *binding) {
                Some(position) => earlier.remove(position),
                None => Mirror::start((binding, watched), hub, filters, report)?,
            });
        }
        // A Synchronization goes with its binding, though it may have stood for others.
        for gone in earlier {
            synchronized_by(hook, &gone.binding).for_each(|mirror| mirror.stage = Stage::Listed);
        }
        Ok(())
    }

    pub(super) fn note_watched(&mut self, name: &str, id: u64, report: Report) {
        let mirrors = self.catalog.named_mut(name).map(|hook| &mut hook.mirrors);
        let Some(mirror) = mirrors.into_iter().flatten().find(|mirror| mirror.id == id) else { return };
        let earlier = mirror.standing.error.clone();
        let (differences, now) = (mirror.note(report), Instant::now());
        // An outage has its one line in the log already.
        let is_news =
            mirror.standing.error.as_ref().is_some_and(|it| !it.is_outage() && earlier.as_ref() != Some(it));
        mirror.watch_error().filter(|_| is_news).inspect(|error| log::warn!("hook {name}: {error}"));
        let (binding, kind) = (mirror.binding.clone(), mirror.standing.kind.clone());
        for difference in differences {
            let context = context::of_change(&binding, &kind, &difference);
            self.enqueue(name, Task::new(binding.clone(), context, None, now));
        }
        self.queue_synchronizations(name);
        self.announce(name);
    }

    /// Once all are listed, so that every snapshot is whole. A group is synchronized once, for all its bindings.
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
            self.enqueue(name, Task::synchronization(binding, context, Instant::now()));
        }
    }

    /// Its objects are read now, and show all that the events which wait would.
    pub(super) fn begin_synchronization(&mut self, name: &str, binding: &Binding) {
        let Some(hook) = self.catalog.named_mut(name) else { return };
        for mirror in synchronized_by(hook, binding) {
            mirror.stage = Stage::Synchronizing;
            if mirror.watched.synchronization_covers_events() {
                let is_wanted = |task: &Task| task.is_synchronization || task.binding != mirror.binding;
                self.queues.values_mut().for_each(|queue| drop(queue.prune(name, is_wanted)));
            }
        }
    }

    pub(super) fn end_synchronization(&mut self, name: &str, binding: &Binding) {
        let mirrors =
            self.catalog.named_mut(name).into_iter().flat_map(|hook| synchronized_by(hook, binding));
        mirrors.filter(|it| it.stage == Stage::Synchronizing).for_each(|mirror| mirror.stage = Stage::Live);
    }

    /// For a hook that has lost events, once it has worked off those that waited then. `done` is when the latest
    /// task that it has finished came.
    pub(super) fn resynchronize_if_behind(&mut self, name: &str, done: Option<Instant>) {
        let Some(since) = self.catalog.named(name).and_then(|hook| hook.behind_since) else { return };
        if done < Some(since) && self.waiting_tasks(name) > 0 {
            return;
        }
        if let Some(hook) = self.catalog.named_mut(name) {
            hook.behind_since = None;
            hook.mirrors
                .iter_mut()
                .filter(|it| it.stage == Stage::Live)
                .for_each(|it| it.stage = Stage::Listed);
        }
        self.queue_synchronizations(name);
    }

    /// At the start, hooks are synchronized in the order of their names. Returns when that is given up.
    pub(super) fn order_synchronizations(&mut self) -> Option<Instant> {
        let until = self.ordering_until?;
        let is_listing = |mirror: &Mirror| mirror.stage == Stage::Listing && mirror.standing.error.is_none();
        let is_coming = |hook: &Hook| hook.is_loading() || hook.mirrors.iter().any(is_listing);
        if Instant::now() < until && (self.backlog.is_some() || self.catalog.0.values().any(is_coming)) {
            return Some(until);
        }
        self.ordering_until = None;
        Vec::from_iter(self.catalog.0.keys().cloned())
            .iter()
            .for_each(|name| self.queue_synchronizations(name));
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
