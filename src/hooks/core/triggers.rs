//! Turns events and the time into tasks.

use std::sync::Arc;
use std::time::Instant;

use super::Core;
use super::catalog::{Backlog, Hook, Startup};
use super::messages::{Effect, Offer, Verdict};
use super::queue::Task;
use crate::base::threads::earliest;
use crate::hooks::config::{Binding, Config};
use crate::hooks::context;
use crate::hooks::error::FilterFailed;
use crate::telemetry::events::{Event, Record};
use crate::views::Blocker;

const QUEUE_IS_FULL: &str = "its queue was full; make it quicker, or raise --hook-queue-limit";

impl Core {
    pub(super) fn note_event(&mut self, event: &Arc<Record>) {
        let since = self.now.steady;
        let limit = self.settings.policy.limit;
        let backlogs = self.catalog.hooks_mut().map(|hook| &mut hook.backlog).chain([&mut self.early_events]);
        for backlog in backlogs.flatten() {
            backlog.push(event.clone(), since, limit);
        }
        for (name, binding) in self.catalog.bound(|binding| binding.takes((&event.event).into())) {
            if concerns(&event.event, &name, &binding) {
                self.offer(&name, Offer { binding, event: event.clone(), grant_id: None, since });
            }
        }
    }

    /// Offers the events that came while the hook was loading or broken. `blockers` are the bindings that releases
    /// waited for during that time.
    pub(super) fn replay(
        &mut self,
        name: &str,
        mut backlog: Backlog,
        was_broken: bool,
        blockers: &[Blocker],
    ) {
        let Some(config) = self.catalog.named(name).and_then(|hook| hook.active_config().cloned()) else {
            return;
        };
        if config.bindings.iter().any(|binding| binding.takes_events()) {
            let reason = "too many events came before it had answered --config";
            self.note_dropped_tasks(name, backlog.overflow, reason);
        }
        if was_broken {
            let outdated = backlog.take_older_than(self.settings.policy.catch_up(), self.now.steady);
            let missed = offers(&config, &outdated).filter(|it| concerns(&it.event.event, name, &it.binding));
            self.note_dropped_tasks(name, missed.count(), "it was broken for too long to act on them now");
        }
        for offer in offers(&config, &backlog) {
            if concerns(&offer.event.event, name, &offer.binding) {
                self.offer(name, offer);
            } else if let Event::GrantReleased(grant) = &offer.event.event {
                // If the release waited for this binding, and did not skip it, the binding has run for it already.
                let blocker = Blocker { hook: name.to_owned(), binding: offer.binding.name.clone() };
                if !blockers.contains(&blocker) || grant.skipped_hooks.contains(&blocker) {
                    self.note_dropped_tasks(name, 1, "a grant's devices were freed while it was not loaded");
                }
            }
        }
    }

    pub(super) fn offer(&mut self, name: &str, offer: Offer) {
        let Some(hook) = self.catalog.named_mut(name).filter(|hook| hook.has_event_filter) else {
            let context = context::of_event(&offer.binding, &offer.event, None);
            return self.note_verdict(name, offer, Ok(Some(context)));
        };
        if hook.filter_backlog() < self.settings.policy.limit || offer.grant_id.is_some() {
            hook.offers_in_filter += 1;
            self.effects.push(Effect::Filter(name.to_owned(), offer));
        } else {
            self.note_dropped_tasks(name, 1, "its jqFilter fell behind the events; make it quicker");
        }
    }

    pub(super) fn note_filtered(&mut self, name: &str, offer: Offer, verdict: Verdict) {
        // An offer for a binding of an earlier configuration was made to an earlier filter.
        let is_current = |hook: &&mut Hook| {
            hook.config.iter().flat_map(|config| &config.bindings).any(|it| Arc::ptr_eq(it, &offer.binding))
        };
        if let Some(hook) = self.catalog.named_mut(name).filter(is_current) {
            hook.offers_in_filter -= 1;
        }
        self.note_verdict(name, offer, verdict);
    }

    fn note_verdict(&mut self, name: &str, Offer { binding, grant_id, since, .. }: Offer, verdict: Verdict) {
        let is_wanted = still_has(self.catalog.named(name), &binding, grant_id.is_some());
        let verdict = match grant_id {
            Some(id) => Ok(self.note_verdict_on_release(id, name, &binding, is_wanted.then_some(verdict))),
            None => verdict,
        };
        match verdict {
            Ok(Some(context)) if is_wanted => {
                self.enqueue(name, Task::new(binding, context, grant_id, since))
            }
            Ok(_) => {}
            Err(FilterFailed(error)) => self.note_dropped_tasks(name, 1, &error),
        }
    }

    /// Queues a task for each schedule binding that is due, and returns when to look again.
    pub(super) fn queue_due_schedules(&mut self) -> Option<Instant> {
        let now = self.now;
        let mut due = Vec::new();
        let mut next = None;
        for hook in self.catalog.hooks_mut() {
            let version = hook
                .active_config()
                .filter(|_| hook.startup != Startup::Failing && hook.is_listed())
                .map(|it| it.version);
            for (binding, alarm) in &mut hook.alarms {
                // The alarm advances even if the hook cannot run.
                if alarm.advance_if_due(now)
                    && let Some(version) = version
                {
                    let context = context::of_time(binding, version);
                    due.push((hook.file.name.clone(), Task::new(binding.clone(), context, None, now.steady)));
                }
                next = earliest(next, alarm.next_look(now));
            }
        }
        for (name, task) in due {
            self.enqueue(&name, task);
        }
        next
    }

    pub(super) fn enqueue(&mut self, name: &str, task: Task) {
        let overflow = self.runs.push(name, task);
        self.note_overflow(name, overflow);
    }

    pub(super) fn note_overflow(&mut self, name: &str, tasks: usize) {
        self.note_dropped_tasks(name, tasks, QUEUE_IS_FULL);
        if let Some(hook) = self.catalog.named_mut(name).filter(|_| tasks > 0) {
            hook.behind_since.get_or_insert(self.now.steady);
        }
    }

    /// Removes the tasks and faults of the bindings that the hook no longer has. A release goes on waiting for them.
    pub(super) fn prune(&mut self, name: &str) {
        if let Some(Hook { config: Some(config), faults, .. }) = self.catalog.named_mut(name) {
            faults.retain(|work| config.bindings.iter().any(|binding| work.is_for(binding)));
        }
        let hook = self.catalog.named(name);
        let wanted =
            |task: &Task| still_has(hook, &task.binding, task.grant_id.is_some() || task.is_synchronization);
        for task in self.runs.prune(name, wanted) {
            if let Some(grant_id) = task.grant_id {
                self.releases.note_pruned(grant_id, name, &task.binding);
            } else if let Some(hook) = self.catalog.named_mut(name).filter(|_| task.binding.is_startup()) {
                hook.startup = Startup::Unbound;
            }
        }
    }
}

/// Whether work that was queued for the `old` binding still counts.
///
/// With `must_be_equal`, any change to the binding cancels the work. That applies to a Synchronization, and to a
/// release, which a changed filter might not block.
fn still_has(hook: Option<&Hook>, old: &Binding, must_be_equal: bool) -> bool {
    let config = hook.and_then(|hook| hook.config.as_ref());
    config.into_iter().flat_map(|config| &config.bindings).any(|new| {
        // An old event must not follow the Synchronization of a binding that has changed.
        let synchronizes = new.watched().is_some_and(|it| it.synchronization_covers_events());
        if must_be_equal || synchronizes {
            **new == *old
        } else {
            new.kind() == old.kind() && new.name == old.name
        }
    })
}

/// Each event, for each binding that takes its type.
fn offers(config: &Config, backlog: &Backlog) -> impl Iterator<Item = Offer> {
    backlog.events.iter().flat_map(|(event, since)| {
        let takers = config.bindings.iter().filter(|binding| binding.takes((&event.event).into()));
        takers.map(|it| Offer { binding: it.clone(), event: event.clone(), grant_id: None, since: *since })
    })
}

/// Whether the binding should run for the event, given that it takes events of this type.
fn concerns(event: &Event, hook: &str, binding: &Binding) -> bool {
    match event {
        // A blocking binding has run for this grant before its devices were freed. By now, they may be another
        // user's.
        Event::GrantReleased(grant) if binding.is_blocking() => grant.devices.is_empty(),
        // A blocking binding is run by the request itself, which waits for its answer.
        Event::GrantRequested(_) => !binding.is_blocking(),
        Event::HookFailed { name, .. } | Event::HookRecovered { name } => name != hook,
        _ => true,
    }
}
