//! Keeps the catalog in line with the hooks' files, and with what each hook says for `--config`.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Core;
use super::alarm::Alarm;
use super::catalog::Startup;
use super::messages::{Effect, Scan};
use super::queue::Task;
use super::scans::Findings;
use crate::base::threads::TaskFailed;
use crate::hooks::config::{Config, Trigger};
use crate::hooks::context;
use crate::hooks::discovery::HookFile;
use crate::hooks::error::RunFailed;
use crate::hooks::metrics::RunLabels;

/// A file may be moved aside for this long, while its successor is written.
const ABSENCE_PATIENCE: Duration = Duration::from_secs(2);

impl Core {
    /// Returns when the next scan is due.
    pub(super) fn scan_if_due(&mut self) -> Option<Instant> {
        let due = self.scans.due().filter(|_| !self.is_closing())?;
        if self.now.steady < due {
            return Some(due);
        }
        self.scans.begin();
        self.effects.push(Effect::Scan { is_first: !self.has_scanned() });
        None
    }

    pub(super) fn finish_scan(&mut self, scanned: Result<Scan, TaskFailed>) {
        let findings = self.scans.end(scanned, self.now.steady, &mut self.effects);
        let Some(Findings { files, is_partial, asks_all }) = findings else { return };
        if !is_partial {
            let present: HashSet<_> = files.iter().map(|file| &file.name).collect();
            // A hook that has been renamed will not be back, and no release must come to wait for its old name.
            let has_newcomer = present.iter().any(|name| self.catalog.named(name).is_none());
            let patience = if has_newcomer { Duration::ZERO } else { ABSENCE_PATIENCE };
            for name in self.catalog.names().iter().filter(|name| !present.contains(name)) {
                self.note_absence(name, patience);
            }
        }
        for file in files {
            self.note_file(file, asks_all);
        }
        self.early_events = None;
        self.releases.retry_filters();
        self.review_blocking();
        self.review_webhooks();
        self.review_releases();
    }

    fn note_file(&mut self, file: HookFile, asks_all: bool) {
        let name = file.name.clone();
        let hook = self.catalog.named_or_new(&name, self.early_events.as_ref());
        hook.missing_since = None;
        if hook.file != file {
            hook.file = file;
            hook.changed = Some(self.now.steady);
            hook.is_stale = true;
            hook.stop_asking(&mut self.effects);
        }
        hook.must_ask |= asks_all || (hook.asking.is_none() && (hook.is_stale || hook.broken.is_some()));
        self.ask_if_needed(&name);
    }

    fn ask_if_needed(&mut self, name: &str) {
        if !self.is_closing() {
            self.catalog.ask_if_needed(name, &mut self.effects);
        }
    }

    pub(super) fn note_answer(&mut self, name: &str, serial: u64, answer: Result<Config, RunFailed>) {
        if self.catalog.end_config_call(name, serial) {
            self.take_answer(name, answer);
            self.ask_if_needed(name);
        }
    }

    pub(super) fn take_answer(&mut self, name: &str, answer: Result<Config, RunFailed>) {
        let blockers: Vec<_> = self.blocking.blockers().collect();
        let broken = answer.map(|config| self.install(name, config)).err();
        let Some(hook) = self.catalog.named_mut(name) else { return };
        let was_stale = std::mem::take(&mut hook.is_stale);
        let was_broken = hook.broken.is_some();
        let mut missed_events = None;
        if broken.is_some() {
            self.scans.retry(!was_broken, self.now.steady);
            hook.backlog.get_or_insert_default();
        } else {
            missed_events = hook.backlog.take();
        }
        hook.broken = broken.map(|RunFailed(error)| error);
        self.review_blocking();
        self.review_webhooks();
        if was_stale {
            self.runs.hasten(name);
            self.clear_old_faults(name);
        }
        self.queue_startup(name);
        if let Some(backlog) = missed_events {
            self.replay(name, backlog, was_broken, &blockers);
        }
        self.announce(name);
        self.review_releases();
    }

    /// Each kind of binding that needs setting up gets that here.
    fn install(&mut self, name: &str, config: Config) {
        self.fit_mirrors(name, &config);
        let Some(hook) = self.catalog.named_mut(name) else { return };
        let lacks_filter_thread = std::mem::take(&mut hook.lacks_filter_thread);
        if hook.config.as_deref() == Some(&config) && !lacks_filter_thread {
            return;
        }
        let config = Arc::new(config);
        let alarms = config.bindings.iter().filter_map(|binding| match &binding.trigger {
            Trigger::Schedule { schedule, .. } => Some((binding.clone(), Alarm::new(schedule, self.now))),
            _ => None,
        });
        hook.alarms = alarms.collect();
        hook.inactive = config.inactive_because(self.settings.means);
        hook.config = Some(config.clone());
        hook.offers_in_filter = 0;
        hook.has_event_filter = config.filters().any(|(binding, _)| binding.takes_events());
        self.effects.push(Effect::SetFilter(name.to_owned(), hook.has_event_filter.then(|| config.clone())));
        match &hook.inactive {
            Some(reason) => self.effects.warn(format!("the hook {name} is inactive: {reason}")),
            None => self.effects.info(format!("loaded the hook {name}")),
        }
        let labels: Vec<_> = config.bindings.iter().map(|binding| RunLabels::new(name, binding)).collect();
        self.metrics_of_runs.keep_only(name, &labels);
        labels.iter().for_each(|labels| self.metrics_of_runs.declare(labels));
        self.blocking.note_config(name, &config);
        self.prune(name);
        self.queue_synchronizations(name);
    }

    fn queue_startup(&mut self, name: &str) {
        let Some(hook) = self.catalog.named_mut(name).filter(|hook| hook.startup == Startup::Unbound) else {
            return;
        };
        let Some(config) = hook.active_config().cloned() else { return };
        if let Some(binding) = config.bindings.iter().find(|binding| binding.is_startup()) {
            hook.startup = Startup::Queued;
            let context = context::of_time(binding, config.version);
            self.enqueue(name, Task::new(binding.clone(), context, None, self.now.steady));
        }
    }

    fn note_absence(&mut self, name: &str, patience: Duration) {
        let now = self.now.steady;
        let Some(hook) = self.catalog.named_mut(name) else { return };
        hook.is_stale = true;
        hook.must_ask = false;
        hook.stop_asking(&mut self.effects);
        let gone_at = *hook.missing_since.get_or_insert(now) + patience;
        if now < gone_at {
            self.scans.look_within(gone_at - now, now);
        } else {
            self.remove(name);
        }
    }

    fn remove(&mut self, name: &str) {
        match self.runs.waiting_tasks(name) {
            0 => self.effects.info(format!("the hook {name} has been removed")),
            tasks => {
                self.effects.warn(format!("the hook {name} has been removed, with {tasks} waiting tasks"))
            }
        }
        self.catalog.remove(name, &mut self.effects);
        self.prune(name);
        self.metrics_of_runs.keep_only(name, &[]);
        self.written_metrics.forget(name);
    }
}
