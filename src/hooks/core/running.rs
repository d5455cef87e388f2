//! Starts each queue's next run, and takes in what runs report.

use std::time::Instant;

use super::catalog::Startup;
use super::messages::{Effect, RunSpec};
use super::queue::{Batch, Next};
use super::runs::Running;
use super::{Core, Phase};
use crate::base::threads::earliest;
use crate::base::timestamp::Now;
use crate::hooks::config::MAIN_QUEUE;
use crate::hooks::context::Contexts;
use crate::hooks::error::RunFailed;
use crate::hooks::metrics::{Operations, RunLabels};
use crate::hooks::tasks::{Ended, Ran};
use crate::views::{RunResult, RunView};

impl Core {
    /// Returns when a queue that has to wait may go on.
    pub(super) fn start_runs(&mut self) -> Option<Instant> {
        let now = self.now.steady;
        let mut wake_at = None;
        let mut batches = Vec::new();
        for queue in self.runs.idle_queues() {
            let is_starting_up = matches!(self.phase, Phase::StartingUp(_)) && queue == MAIN_QUEUE;
            if self.phase != Phase::Serving && !is_starting_up {
                continue;
            }
            match self.runs.next(&queue, now, |hook, task| self.catalog.named(hook)?.permit(task, now)) {
                Next::Run(batch) => {
                    // The token is taken at once, since the hook may be next in another queue too.
                    self.catalog.take_token(&batch.hook, now);
                    batches.push((queue, batch));
                }
                Next::Wait(until) => wake_at = earliest(wake_at, until),
            }
        }
        for (queue, batch) in batches {
            if batch.head.is_synchronization {
                self.begin_synchronization(&batch.hook, &batch.head.binding);
            }
            self.effects.push(Effect::Run { queue: queue.clone(), run: self.specify(&batch) });
            self.runs.begin(queue, batch, self.now);
        }
        wake_at
    }

    pub(super) fn specify(&self, batch: &Batch) -> Result<RunSpec, RunFailed> {
        let hook =
            self.catalog.named(&batch.hook).ok_or_else(|| RunFailed("it has been removed".to_owned()))?;
        let timeout = hook.config.as_ref().and_then(|config| config.settings.timeout);
        Ok(RunSpec {
            file: hook.file.clone(),
            binding: batch.head.binding.clone(),
            contexts: Contexts(batch.shown().map(|task| hook.context(task)).collect()),
            timeout: timeout.unwrap_or(self.settings.run_timeout),
            grant_id: batch.head.grant_id,
        })
    }

    pub(super) fn finish_run(&mut self, queue: &str, ran: Ran) {
        let Some(Running { batch, started, is_stopped }) = self.runs.end(queue) else { return };
        let name = batch.hook.clone();
        match ran {
            _ if is_stopped => self.effects.info(format!("the hook {name} was stopped")),
            Ran::Stale => {
                let overflow = self.runs.put_back(queue, batch);
                self.note_overflow(&name, overflow);
                self.prune(&name);
                self.note_stale(&name);
            }
            Ran::Ended(ended) => {
                let result = self.record(&batch, started, ended);
                if batch.head.is_synchronization && (result.is_ok() || batch.head.binding.allow_failure) {
                    self.end_synchronization(&name, &batch.head.binding);
                }
                let done = batch.tasks().last().filter(|_| result.is_ok()).map(|task| task.since);
                match result {
                    Ok(()) => self.note_success(&batch),
                    Err(error) => self.note_failure(queue, batch, &error),
                }
                self.resynchronize_if_behind(&name, done);
            }
        }
        self.review_releases();
    }

    pub(super) fn note_stale(&mut self, name: &str) {
        if let Some(hook) = self.catalog.named_mut(name) {
            hook.is_stale = true;
        }
        self.scans.look_soon(self.now.steady);
    }

    fn apply_metrics(&mut self, name: &str, operations: Operations) -> Result<(), RunFailed> {
        if self.catalog.named(name).is_some()
            && let Some(warning) = self.written_metrics.apply(name, operations)?
        {
            self.effects.warn(format!("hook {name}: {warning}"));
        }
        Ok(())
    }

    /// Applies the metrics that the run has written, and counts the run.
    pub(super) fn record(&mut self, batch: &Batch, started: Now, ended: Ended) -> Result<(), RunFailed> {
        let Ended { result, usage, dropped_lines, .. } = ended;
        self.note_dropped_lines(&batch.hook, dropped_lines);
        let outcome = result.and_then(|operations| self.apply_metrics(&batch.hook, operations));
        let Some(hook) = self.catalog.named_mut(&batch.hook) else { return outcome };
        let result = match outcome {
            Ok(()) => RunResult::Succeeded,
            Err(_) if batch.tasks().all(|task| task.binding.allow_failure) => RunResult::AllowedToFail,
            Err(_) => RunResult::Failed,
        };
        let binding = &batch.head.binding;
        let waited = started.steady - batch.head.since;
        let took = self.now.steady - started.steady;
        self.metrics_of_runs.count(&RunLabels::new(&batch.hook, binding), result, waited, took, usage);
        hook.last_run = Some(RunView {
            binding: binding.name.clone(),
            queue: batch.head.queue().to_owned(),
            contexts: batch.shown().count(),
            started: started.timestamp(),
            seconds: took.as_secs_f64(),
            result,
            error: outcome.as_ref().err().map(RunFailed::to_string),
            user_cpu_seconds: usage.map(|usage| usage.user.as_secs_f64()),
            system_cpu_seconds: usage.map(|usage| usage.system.as_secs_f64()),
            max_rss_bytes: usage.map(|usage| usage.max_rss_bytes),
        });
        outcome
    }

    pub(super) fn note_success(&mut self, batch: &Batch) {
        if let Some(hook) = self.catalog.named_mut(&batch.hook) {
            batch.tasks().for_each(|task| hook.faults.note_success(task));
            if batch.head.binding.is_startup() {
                hook.startup = Startup::Done;
            }
        }
        if let Some(grant_id) = batch.head.grant_id {
            self.releases.note_success(grant_id, &batch.hook, &batch.head.binding, &mut self.effects);
        }
        self.announce(&batch.hook);
    }

    fn note_failure(&mut self, queue: &str, batch: Batch, RunFailed(error): &RunFailed) {
        let name = batch.hook.clone();
        if let Some(hook) = self.catalog.named_mut(&name) {
            for task in batch.tasks().filter(|task| !task.binding.allow_failure) {
                hook.faults.note_failure(task, error);
            }
            if batch.head.binding.is_startup() {
                hook.startup = Startup::Failing;
            }
        }
        if let Some(grant_id) = batch.head.grant_id {
            self.releases.note_failure(grant_id, &name, &batch.head.binding, error);
        }
        let retry = self.runs.retry(queue, batch, self.now.steady);
        self.note_overflow(&name, retry.overflow);
        self.prune(&name);
        let has_announced = self.announce(&name);
        match retry.retry_in {
            _ if retry.has_given_up => {
                let attempts = self.settings.policy.max_attempts;
                let reason =
                    format!("it gave up after {attempts} attempts, of which the last ended so: {error}");
                self.note_dropped_tasks(&name, 1, &reason);
            }
            Some(_) if has_announced => {}
            Some(delay) => {
                self.effects.warn(format!("hook {name}: {error}. It is tried again in {delay:.1?}"))
            }
            None => self.effects.warn(format!("hook {name}: {error}. allowFailure lets that pass")),
        }
    }
}
