//! Turns events and the time into tasks.

use std::sync::Arc;
use std::time::Instant;

use super::Owner;
use crate::base::threads::earliest;
use crate::hooks::alarm::Now;
use crate::hooks::catalog::{Backlog, Hook, Startup};
use crate::hooks::config::{Binding, Config};
use crate::hooks::context;
use crate::hooks::queue::Task;
use crate::hooks::sieve::{Offer, Verdict};
use crate::telemetry::events::{Event, Record};
use crate::views::Blocker;

const QUEUE_IS_FULL: &str = "its queue was full; make it quicker, or raise --hook-queue-limit";

impl Owner {
    pub(super) fn note_event(&mut self, event: Arc<Record>) {
        let (since, limit) = (Instant::now(), self.settings.policy.limit);
        let backlogs = self.catalog.0.values_mut().map(|hook| &mut hook.backlog).chain([&mut self.backlog]);
        backlogs.flatten().for_each(|backlog| backlog.push(event.clone(), since, limit));
        for (name, binding) in self.catalog.bound(|binding| binding.takes((&event.event).into())) {
            if concerns(&event.event, &name, &binding) {
                self.offer(&name, Offer { binding, event: event.clone(), grant_id: None, since });
            }
        }
    }

    /// `blockers` are those that releases waited for before the hook answered.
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
            let outdated = backlog.take_older_than(self.settings.policy.catch_up());
            let missed = offers(&config, &outdated).filter(|it| concerns(&it.event.event, name, &it.binding));
            self.note_dropped_tasks(name, missed.count(), "it was broken for too long to act on them now");
        }
        for offer in offers(&config, &backlog) {
            if concerns(&offer.event.event, name, &offer.binding) {
                self.offer(name, offer);
            } else if let Event::GrantReleased(grant) = &offer.event.event {
                // One that was waited for, and not skipped, has run before the daemon's restart.
                let us = Blocker { hook: name.to_owned(), binding: offer.binding.name.clone() };
                if !blockers.contains(&us) || grant.skipped_hooks.contains(&us) {
                    self.note_dropped_tasks(name, 1, "a grant's devices were freed while it was not loaded");
                }
            }
        }
    }

    pub(super) fn offer(&mut self, name: &str, offer: Offer) {
        match self.catalog.named(name).and_then(|hook| hook.sieve.as_ref()) {
            Some(sieve) if sieve.backlog() < self.settings.policy.limit || offer.grant_id.is_some() => {
                sieve.offer(offer)
            }
            Some(_) => {
                self.note_dropped_tasks(name, 1, "its jqFilter fell behind the events; make it quicker")
            }
            None => {
                let context = context::of_event(&offer.binding, &offer.event, None);
                self.note_verdict(name, offer, Ok(Some(context)));
            }
        }
    }

    pub(super) fn note_verdict(
        &mut self,
        name: &str,
        Offer { binding, grant_id, since, .. }: Offer,
        verdict: Verdict,
    ) {
        let is_wanted = self.still_has(name, &binding, grant_id.is_some());
        let verdict = match grant_id {
            Some(grant_id) => {
                Ok(self.note_debts_verdict(grant_id, name, &binding, is_wanted.then_some(verdict)))
            }
            None => verdict,
        };
        match verdict {
            Ok(Some(context)) if is_wanted => {
                self.enqueue(name, Task::new(binding, context, grant_id, since))
            }
            Ok(_) => {}
            Err(error) => self.note_dropped_tasks(name, 1, &error),
        }
    }

    /// Returns when to look again.
    pub(super) fn ring_alarms(&mut self) -> Option<Instant> {
        let (now, mut due, mut next) = (Now::read(), Vec::new(), None);
        for (name, hook) in &mut self.catalog.0 {
            let version = hook
                .active_config()
                .filter(|_| hook.startup != Startup::Failing && hook.is_listed())
                .map(|it| it.version);
            for (binding, alarm) in &mut hook.alarms {
                if let (true, Some(version)) = (alarm.rings(now), version) {
                    let context = context::of_time(binding, version);
                    due.push((name.clone(), Task::new(binding.clone(), context, None, now.steady)));
                }
                next = earliest(next, alarm.next_look(now));
            }
        }
        due.into_iter().for_each(|(name, task)| self.enqueue(&name, task));
        next
    }

    pub(super) fn enqueue(&mut self, name: &str, task: Task) {
        let queue = self.queues.entry(task.queue().to_owned()).or_default();
        let overflow = queue.push(name, task, &self.settings.policy);
        self.note_overflow(name, overflow);
    }

    pub(super) fn note_overflow(&mut self, name: &str, tasks: usize) {
        self.note_dropped_tasks(name, tasks, QUEUE_IS_FULL);
        if let Some(hook) = self.catalog.named_mut(name).filter(|_| tasks > 0) {
            hook.behind_since.get_or_insert_with(Instant::now);
        }
    }

    /// Removes the tasks and faults of the bindings that the hook no longer has. What a grant owes stays owed.
    pub(super) fn prune(&mut self, name: &str) {
        if let Some(Hook { config: Some(config), faults, .. }) = self.catalog.named_mut(name) {
            faults.retain(|work| config.bindings.iter().any(|binding| work.is_for(binding)));
        }
        let mut queues = std::mem::take(&mut self.queues);
        let wanted = |task: &Task| {
            self.still_has(name, &task.binding, task.grant_id.is_some() || task.is_synchronization)
        };
        let removed: Vec<_> = queues.values_mut().flat_map(|queue| queue.prune(name, wanted)).collect();
        self.queues = queues;
        for task in removed {
            if let Some(grant_id) = task.grant_id {
                self.ledger.unqueue(grant_id, name, &task.binding);
            } else if let Some(hook) = self.catalog.named_mut(name).filter(|_| task.binding.is_startup()) {
                hook.startup = Startup::Unbound;
            }
        }
    }

    fn still_has(&self, name: &str, old: &Binding, must_be_equal: bool) -> bool {
        let config = self.catalog.named(name).and_then(|hook| hook.config.as_ref());
        let mut bindings = config.into_iter().flat_map(|config| &config.bindings);
        // A debt is put to its binding anew after any change, since another filter may turn it down. And an
        // old event must not follow the Synchronization of a binding that has changed.
        bindings.any(|new| {
            let synchronizes = new.watched().is_some_and(|it| it.synchronization_covers_events());
            if must_be_equal || synchronizes {
                **new == *old
            } else {
                (new.kind(), &new.name) == (old.kind(), &old.name)
            }
        })
    }
}

/// Each event, for each binding that takes its type.
fn offers(config: &Config, backlog: &Backlog) -> impl Iterator<Item = Offer> {
    backlog.events.iter().flat_map(|(event, since)| {
        let takers = config.bindings.iter().filter(|binding| binding.takes((&event.event).into()));
        takers.map(|it| Offer { binding: it.clone(), event: event.clone(), grant_id: None, since: *since })
    })
}

/// For an event of a type that the binding takes.
fn concerns(event: &Event, hook: &str, binding: &Binding) -> bool {
    match event {
        // It has had this one as a debt. By now, the devices may be another user's.
        Event::GrantReleased(grant) if binding.is_blocking() => grant.devices.is_empty(),
        Event::HookFailed { name, .. } | Event::HookRecovered { name } => name != hook,
        _ => true,
    }
}
