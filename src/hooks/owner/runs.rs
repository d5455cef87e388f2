//! Starts each queue's next run, and takes in what runs report.

use std::io::{self, PipeReader, PipeWriter};
use std::time::{Duration, Instant};

use serde_json::Map;

use super::{Message, Owner, Phase};
use crate::hooks::catalog::{Catalog, Startup};
use crate::hooks::config::{Binding, MAIN_QUEUE};
use crate::hooks::discovery::HookFile;
use crate::hooks::metrics::{Operations, RunLabels};
use crate::hooks::queue::{Batch, Next, Permit, Task};
use crate::hooks::run::{LogProxy, Outcome, Usage};
use crate::hooks::{Config, context};
use crate::logging;
use crate::threads::tell;
use crate::timestamp::Timestamp;
use crate::views::{RunResult, RunView};

pub struct Running {
    pub batch: Batch,
    pub started: (Instant, Timestamp),
    /// Unsetting it ends the run.
    wanted: Option<PipeWriter>,
    is_stopped: bool,
}

impl Running {
    pub fn stop(&mut self) {
        (self.wanted, self.is_stopped) = (None, true);
    }
}

pub enum Ran {
    /// With the lines of output that were dropped.
    Ended(Outcome, u64),
    /// It does not count, since its file is no longer the one that gave its configuration.
    Stale,
}

pub fn no_pipe(cause: &io::Error) -> String {
    format!("cannot start it: {cause}; raise the daemon's limit on open files")
}

impl Owner {
    /// Returns when a queue that has to wait may go on.
    pub(super) fn start_runs(&mut self) -> Option<Instant> {
        self.queues.retain(|_, queue| !queue.is_empty());
        let (now, mut batches, mut wake_at) = (Instant::now(), Vec::new(), None);
        for (name, queue) in self.queues.iter_mut().filter(|(name, _)| !self.running.contains_key(*name)) {
            if !(matches!(self.phase, Phase::Serving)
                || (matches!(self.phase, Phase::StartingUp(_)) && name == MAIN_QUEUE))
            {
                continue;
            }
            match queue.next(now, &self.settings.policy, |hook, task| permit(&self.catalog, hook, task, now))
            {
                Next::Run(batch) => {
                    // At once, since the hook may be next in another queue too.
                    if let Some(hook) = self.catalog.named_mut(&batch.hook) {
                        hook.config.iter().for_each(|config| hook.bucket.take(&config.settings, now));
                    }
                    batches.push((name.clone(), batch));
                }
                Next::Wait(until) => wake_at = wake_at.into_iter().chain(until).min(),
            }
        }
        batches.into_iter().for_each(|(queue, batch)| self.launch(queue, batch));
        wake_at
    }

    fn launch(&mut self, queue: String, batch: Batch) {
        let Some(hook) = self.catalog.named(&batch.hook) else { return };
        let (file, settings, binding) =
            (hook.file.clone(), self.settings.clone(), batch.head.binding.clone());
        let timeout = hook.config.as_ref().and_then(|config| config.settings.timeout);
        let (contexts, is_debt) = (context::array(batch.contexts()), batch.head.grant_id.is_some());
        let (stop, wanted) = match io::pipe() {
            Ok((stop, wanted)) => (Ok(stop), Some(wanted)),
            Err(cause) => (Err(no_pipe(&cause)), None),
        };
        let started = (Instant::now(), Timestamp::now());
        self.running.insert(queue.clone(), Running { batch, started, wanted, is_stopped: false });

        let failed = |error| Ran::Ended(Outcome::failed(error), 0);
        let work = move || {
            let ran =
                stop.map_or_else(failed, |stop| run(&settings, &file, &binding, timeout, &contexts, &stop));
            // A script that an editor has just emptied exits with 0, and has wiped nothing.
            if is_debt && !file.is_current() { Ran::Stale } else { ran }
        };
        let inbox = self.inbox.clone();
        self.around.pool.run(work, move |ran| {
            tell(&inbox, Message::Ran(queue, ran.unwrap_or_else(|cause| failed(cause.to_string()))));
        });
    }

    pub(super) fn finish_run(&mut self, queue: &str, ran: Ran) {
        let Some(Running { batch, started, is_stopped, .. }) = self.running.remove(queue) else { return };
        let name = batch.hook.clone();
        match ran {
            _ if is_stopped => log::info!("the hook {name} was stopped"),
            Ran::Stale => {
                let overflow =
                    self.queues.entry(queue.to_owned()).or_default().put_back(batch, &self.settings.policy);
                self.note_overflow(&name, overflow);
                self.prune(&name);
                self.catalog.named_mut(&name).into_iter().for_each(|hook| hook.is_stale = true);
                self.scans.look_soon();
            }
            Ran::Ended(Outcome { result, usage, .. }, dropped_lines) => {
                self.note_dropped_lines(&name, dropped_lines);
                let error = result.and_then(|operations| self.apply_metrics(&name, operations)).err();
                self.record(&batch, started, usage, error.clone());
                match error {
                    None => self.note_success(&batch),
                    Some(error) => self.note_failure(queue, batch, error),
                }
            }
        }
        self.review_debts();
    }

    fn apply_metrics(&mut self, name: &str, operations: Operations) -> Result<(), String> {
        if self.catalog.named(name).is_some() {
            self.written.apply(name, operations)?.inspect(|warning| log::warn!("hook {name}: {warning}"));
        }
        Ok(())
    }

    fn record(
        &mut self,
        batch: &Batch,
        (began, started): (Instant, Timestamp),
        usage: Option<Usage>,
        error: Option<String>,
    ) {
        let Some(hook) = self.catalog.named_mut(&batch.hook) else { return };
        let result = match error {
            None => RunResult::Succeeded,
            Some(_) if batch.tasks().all(|task| task.binding.allow_failure) => RunResult::AllowedToFail,
            Some(_) => RunResult::Failed,
        };
        let (binding, took, waited) = (&batch.head.binding, began.elapsed(), began - batch.head.since);
        self.builtin.count(&RunLabels::new(&batch.hook, binding), result, waited, took, usage);
        hook.last_run = Some(RunView {
            binding: binding.name.clone(),
            queue: binding.queue.clone(),
            contexts: batch.contexts().count(),
            started,
            seconds: took.as_secs_f64(),
            result,
            error,
            user_cpu_seconds: usage.map(|usage| usage.user.as_secs_f64()),
            system_cpu_seconds: usage.map(|usage| usage.system.as_secs_f64()),
            max_rss_bytes: usage.map(|usage| usage.max_rss_bytes),
        });
    }

    fn note_success(&mut self, batch: &Batch) {
        if let Some(hook) = self.catalog.named_mut(&batch.hook) {
            batch.tasks().for_each(|task| hook.faults.note_success(task));
            if batch.head.binding.is_startup() {
                hook.startup = Startup::Done;
            }
        }
        if let Some(grant_id) = batch.head.grant_id {
            self.ledger.pay(grant_id, &batch.hook, &batch.head.binding);
        }
        self.announce(&batch.hook);
    }

    fn note_failure(&mut self, queue: &str, batch: Batch, error: String) {
        let (name, policy) = (batch.hook.clone(), self.settings.policy);
        if let Some(hook) = self.catalog.named_mut(&name) {
            let tasks = batch.tasks().filter(|task| !task.binding.allow_failure);
            tasks.for_each(|task| hook.faults.note_failure(task, &error));
            if batch.head.binding.is_startup() {
                hook.startup = Startup::Failing;
            }
        }
        if let Some(grant_id) = batch.head.grant_id {
            self.ledger.note_failure(grant_id, &name, &batch.head.binding, &error);
        }
        let queue = self.queues.entry(queue.to_owned()).or_default();
        let aftermath = queue.retry(batch, Instant::now(), &policy, fastrand::f64());
        self.note_overflow(&name, aftermath.overflow);
        self.prune(&name);
        let has_announced = self.announce(&name);
        match aftermath.retry_in {
            _ if aftermath.has_given_up => {
                let reason = format!(
                    "it gave up after {} attempts, of which the last ended so: {error}",
                    policy.max_attempts
                );
                self.note_dropped_tasks(&name, 1, &reason);
            }
            Some(_) if has_announced => {}
            Some(delay) => log::warn!("hook {name}: {error}. It is tried again in {delay:.1?}"),
            None => log::warn!("hook {name}: {error}. allowFailure lets that pass"),
        }
    }
}

fn permit(catalog: &Catalog, name: &str, task: &Task, now: Instant) -> Option<Permit> {
    let hook = catalog
        .named(name)
        .filter(|hook| !hook.is_stale && (hook.has_started() || task.binding.is_startup()))?;
    let settings = &hook.active_config()?.settings;
    Some(Permit { from: hook.bucket.next_token(settings, now), combine: settings.combine })
}

fn run(
    settings: &Config,
    file: &HookFile,
    binding: &Binding,
    timeout: Option<Duration>,
    contexts: &str,
    stop: &PipeReader,
) -> Ran {
    if !file.is_current() {
        return Ran::Stale;
    }
    let fields = [
        ("hook", &*file.name),
        ("binding", &binding.name),
        ("event", binding.kind()),
        ("task", "HookRun"),
        ("queue", &binding.queue),
    ];
    let fields = Map::from_iter(fields.map(|(key, value)| (key.to_owned(), value.into())));
    let mut log = LogProxy::new(fields, settings.json_key.clone(), logging::log_with_fields);
    let outcome =
        settings.runner.run(file, timeout, contexts, stop, &mut |stream, chunk| log.take(stream, chunk));
    outcome
        .kept_files
        .iter()
        .for_each(|dir| log::info!("hook {}: its files are kept in {}", file.name, dir.display()));
    Ran::Ended(outcome, log.finish())
}
