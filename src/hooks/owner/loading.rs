//! Keeps the catalog in line with what each hook says for `--config`.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Message, Owner, Phase};
use crate::base::threads::{JobFailed, tell};
use crate::hooks::alarm::{Alarm, Now};
use crate::hooks::catalog::{Asking, Hook, Startup};
use crate::hooks::config::{Config, Trigger};
use crate::hooks::context;
use crate::hooks::discovery::HookFile;
use crate::hooks::metrics::RunLabels;
use crate::hooks::queue::Task;
use crate::hooks::sieve::Sieve;

impl Owner {
    pub(super) fn note_file(&mut self, file: HookFile, asks_all: bool) {
        let name = file.name.clone();
        let new = || Hook { backlog: Some(self.backlog.clone().unwrap_or_default()), ..Hook::default() };
        let hook = self.catalog.0.entry(name.clone()).or_insert_with(new);
        hook.missing_since = None;
        if hook.file != file {
            (hook.file, hook.is_stale, hook.asking) = (file, true, None);
        }
        hook.must_ask |= asks_all || (hook.asking.is_none() && (hook.is_stale || hook.broken.is_some()));
        self.ask_if_needed(&name);
    }

    fn ask_if_needed(&mut self, name: &str) {
        let Some(hook) = self.catalog.named_mut(name) else { return };
        if !hook.must_ask || hook.asking.is_some() || matches!(self.phase, Phase::Closing(..)) {
            return;
        }
        hook.must_ask = false;
        let (stop, wanted) = match io::pipe() {
            Ok(ends) => ends,
            Err(cause) => return self.take_answer(name, Err(super::runs::no_pipe(&cause))),
        };
        (self.scans.serial, self.scans.calls) = (self.scans.serial + 1, self.scans.calls + 1);
        let (serial, settings, inbox) = (self.scans.serial, self.settings.clone(), self.inbox.clone());
        hook.asking = Some(Asking { serial, _wanted: wanted });
        let (file, hook) = (hook.file.clone(), name.to_owned());
        self.around.pool.run(
            move || settings.runner.load(&file, &stop),
            move |answer| {
                let answer = answer.unwrap_or_else(|cause| Err(cause.to_string()));
                tell(&inbox, Message::Answered { hook, serial, answer });
            },
        );
    }

    pub(super) fn note_answer(&mut self, name: &str, serial: u64, answer: Result<Config, String>) {
        self.scans.calls -= 1;
        let asking =
            self.catalog.named_mut(name).and_then(|hook| hook.asking.take_if(|it| it.serial == serial));
        if asking.is_some() {
            self.take_answer(name, answer);
            self.ask_if_needed(name);
        }
    }

    fn take_answer(&mut self, name: &str, answer: Result<Config, String>) {
        let blockers: Vec<_> = self.roster.blockers().collect();
        let broken = answer.and_then(|config| self.install(name, config)).err();
        let Some(hook) = self.catalog.named_mut(name) else { return };
        let (was_stale, mut backlog) = (std::mem::take(&mut hook.is_stale), hook.backlog.take());
        let was_broken = hook.broken.is_some();
        if broken.is_some() {
            self.scans.retry(!was_broken);
            hook.backlog = Some(backlog.take().unwrap_or_default());
        }
        hook.broken = broken;
        self.review_roster();
        self.review_plan();
        if was_stale {
            self.queues.values_mut().for_each(|queue| queue.hasten(name));
            self.forgive(name);
        }
        self.queue_startup(name);
        backlog.into_iter().for_each(|backlog| self.replay(name, backlog, was_broken, &blockers));
        self.announce(name);
        self.review_debts();
    }

    fn install(&mut self, name: &str, config: Config) -> Result<(), String> {
        self.fit_mirrors(name, &config).map_err(|cause| cause.to_string())?;
        let Some(hook) = self.catalog.named_mut(name).filter(|hook| hook.config.as_deref() != Some(&config))
        else {
            return Ok(());
        };
        let (config, inbox, owner) = (Arc::new(config), self.inbox.clone(), name.to_owned());
        let report = move |offer, verdict| tell(&inbox, Message::Sifted(owner.clone(), offer, verdict));
        let start = |_| Sieve::start(config.clone(), self.settings.runner.environment.clone(), report);
        let sieve = config.filters().find(|(binding, _)| binding.takes_events()).map(start).transpose();
        hook.sieve = sieve.map_err(|cause| JobFailed::NoThread(cause).to_string())?;

        let alarms = config.bindings.iter().filter_map(|binding| match &binding.trigger {
            Trigger::Schedule { schedule, .. } => Some((binding.clone(), Alarm::new(schedule, Now::read()))),
            _ => None,
        });
        (hook.alarms, hook.inactive, hook.config) =
            (alarms.collect(), config.inactive_because(self.settings.means), Some(config.clone()));
        match &hook.inactive {
            Some(reason) => log::warn!("the hook {name} is inactive: {reason}"),
            None => log::info!("loaded the hook {name}"),
        }
        let labels: Vec<_> = config.bindings.iter().map(|binding| RunLabels::new(name, binding)).collect();
        self.builtin.keep_only(name, &labels);
        labels.iter().for_each(|labels| self.builtin.declare(labels));
        self.roster.note_config(name, &config);
        self.prune(name);
        self.queue_synchronizations(name);
        Ok(())
    }

    fn queue_startup(&mut self, name: &str) {
        let Some(hook) = self.catalog.named_mut(name).filter(|hook| hook.startup == Startup::Unbound) else {
            return;
        };
        let Some(config) = hook.active_config().cloned() else { return };
        if let Some(binding) = config.bindings.iter().find(|binding| binding.is_startup()) {
            hook.startup = Startup::Queued;
            let context = context::of_time(binding, config.version);
            self.enqueue(name, Task::new(binding.clone(), context, None, Instant::now()));
        }
    }

    pub(super) fn note_absence(&mut self, name: &str, patience: Duration) {
        let Some(hook) = self.catalog.named_mut(name) else { return };
        (hook.is_stale, hook.must_ask, hook.asking) = (true, false, None);
        match patience.checked_sub(hook.missing_since.get_or_insert_with(Instant::now).elapsed()) {
            Some(left) if !left.is_zero() => self.scans.look_within(left),
            _ => self.remove(name),
        }
    }

    fn remove(&mut self, name: &str) {
        match self.waiting_tasks(name) {
            0 => log::info!("the hook {name} has been removed"),
            tasks => log::warn!("the hook {name} has been removed, with {tasks} waiting tasks"),
        }
        self.catalog.0.remove(name);
        self.prune(name);
        self.builtin.keep_only(name, &[]);
        self.written.forget(name);
    }
}
