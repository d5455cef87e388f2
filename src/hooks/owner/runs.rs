//! Starts each queue's next run, and takes in what runs report.

use std::io::{self, PipeWriter};
use std::time::Instant;

use super::{Message, Owner, Phase};
use crate::base::threads::{earliest, tell};
use crate::base::timestamp::Timestamp;
use crate::hooks::catalog::{Catalog, Startup};
use crate::hooks::config::MAIN_QUEUE;
use crate::hooks::context::Contexts;
use crate::hooks::job::{Ended, Job, Ran};
use crate::hooks::metrics::{Operations, RunLabels};
use crate::hooks::queue::{Batch, Next, Permit, Task};
use crate::hooks::watches::Stage;
use crate::views::{RunResult, RunView};

/// Of the snapshots that combining adds to a run's contexts.
const MAX_COPIED_BYTES: usize = 16 << 20;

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
                    self.catalog.take_token(&batch.hook);
                    batches.push((name.clone(), batch));
                }
                Next::Wait(until) => wake_at = earliest(wake_at, until),
            }
        }
        batches.into_iter().for_each(|(queue, batch)| self.launch(queue, batch));
        wake_at
    }

    pub(super) fn prepare(&self, batch: Batch) -> (Running, Result<Job, String>) {
        let job = self.catalog.named(&batch.hook).ok_or("it has been removed".to_owned()).and_then(|hook| {
            let (stop, wanted) = io::pipe().map_err(|cause| no_pipe(&cause))?;
            let timeout = hook.config.as_ref().and_then(|config| config.settings.timeout);
            let job = Job {
                settings: self.settings.clone(),
                api: self.hub.as_ref().map(|hub| hub.api.clone()),
                file: hook.file.clone(),
                binding: batch.head.binding.clone(),
                contexts: Contexts(batch.shown().map(|task| hook.context(task)).collect()),
                timeout: timeout.unwrap_or(self.settings.runner.timeout),
                stop,
                is_dry_run: false,
            };
            Ok((job, wanted))
        });
        let (job, wanted) =
            job.map_or_else(|error| (Err(error), None), |(job, wanted)| (Ok(job), Some(wanted)));
        (Running { batch, started: (Instant::now(), Timestamp::now()), wanted, is_stopped: false }, job)
    }

    fn launch(&mut self, queue: String, batch: Batch) {
        if batch.head.is_synchronization {
            self.begin_synchronization(&batch.hook, &batch.head.binding);
        }
        let (is_debt, (running, job)) = (batch.head.grant_id.is_some(), self.prepare(batch));
        self.running.insert(queue.clone(), running);
        let run = move |job: Job| {
            let (file, ran) = (job.file.clone(), job.run(&mut |_| Ok(())));
            // A script that an editor has just emptied exits with 0, and has wiped nothing.
            if is_debt && !file.is_current() { Ran::Stale } else { ran }
        };
        let inbox = self.inbox.clone();
        self.around.pool.run(
            move || job.map_or_else(Ran::failed, run),
            move |ran| {
                tell(&inbox, Message::Ran(queue, ran.unwrap_or_else(|cause| Ran::failed(cause.to_string()))));
            },
        );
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
                self.note_stale(&name);
            }
            Ran::Ended(ended) => {
                let error = self.record(&batch, started, ended);
                if batch.head.is_synchronization && (error.is_none() || batch.head.binding.allow_failure) {
                    self.end_synchronization(&name, &batch.head.binding);
                }
                let done = batch.tasks().last().filter(|_| error.is_none()).map(|task| task.since);
                match error {
                    None => self.note_success(&batch),
                    Some(error) => self.note_failure(queue, batch, error),
                }
                self.resynchronize_if_behind(&name, done);
            }
        }
        self.review_debts();
    }

    pub(super) fn note_stale(&mut self, name: &str) {
        self.catalog.named_mut(name).into_iter().for_each(|hook| hook.is_stale = true);
        self.scans.look_soon();
    }

    fn apply_metrics(&mut self, name: &str, operations: Operations) -> Result<(), String> {
        if self.catalog.named(name).is_some() {
            self.written.apply(name, operations)?.inspect(|warning| log::warn!("hook {name}: {warning}"));
        }
        Ok(())
    }

    /// Returns why the run has failed, if it has.
    pub(super) fn record(
        &mut self,
        batch: &Batch,
        (began, started): (Instant, Timestamp),
        ended: Ended,
    ) -> Option<String> {
        let Ended { result, usage, dropped_lines } = ended;
        self.note_dropped_lines(&batch.hook, dropped_lines);
        let error = result.and_then(|operations| self.apply_metrics(&batch.hook, operations)).err();
        let Some(hook) = self.catalog.named_mut(&batch.hook) else { return error };
        let result = match error {
            None => RunResult::Succeeded,
            Some(_) if batch.tasks().all(|task| task.binding.allow_failure) => RunResult::AllowedToFail,
            Some(_) => RunResult::Failed,
        };
        let (binding, took, waited) = (&batch.head.binding, began.elapsed(), began - batch.head.since);
        self.builtin.count(&RunLabels::new(&batch.hook, binding), result, waited, took, usage);
        hook.last_run = Some(RunView {
            binding: binding.name.clone(),
            queue: batch.head.queue().to_owned(),
            contexts: batch.shown().count(),
            started,
            seconds: took.as_secs_f64(),
            result,
            error: error.clone(),
            user_cpu_seconds: usage.map(|usage| usage.user.as_secs_f64()),
            system_cpu_seconds: usage.map(|usage| usage.system.as_secs_f64()),
            max_rss_bytes: usage.map(|usage| usage.max_rss_bytes),
        });
        error
    }

    pub(super) fn note_success(&mut self, batch: &Batch) {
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
    let needed = match task.binding.watched() {
        _ if task.is_obligation() && !task.is_synchronization => Stage::Listing,
        Some(watched) if task.is_synchronization || !watched.awaits_synchronization => Stage::Listed,
        _ => Stage::Live,
    };
    let settings =
        &hook.active_config().filter(|_| hook.mirrors.iter().all(|it| it.stage >= needed))?.settings;
    Some(Permit {
        from: hook.bucket.next_token(settings, now),
        combine: settings.combine && !task.is_synchronization,
        snapshot_copies: MAX_COPIED_BYTES
            / hook.mirrors.iter().map(|it| it.objects.bytes).sum::<usize>().max(1),
    })
}
