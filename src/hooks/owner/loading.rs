//! Keeps the catalog in line with the files, and with what each hook says for `--config`.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Message, Owner, Phase};
use crate::hooks::alarm::{Alarm, Now};
use crate::hooks::catalog::{Asking, Hook, Startup};
use crate::hooks::config::{Config, Trigger};
use crate::hooks::context;
use crate::hooks::discovery::{Coverage, Discovery, Found, HookFile};
use crate::hooks::metrics::RunLabels;
use crate::hooks::queue::Task;
use crate::hooks::sieve::Sieve;
use crate::hooks::watch::Watch;
use crate::threads::{Backoff, JobFailed, tell};

/// After a change, so that an editor or a package manager can finish. It grows while changes keep coming.
const SETTLING: Backoff = Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(1) };
/// For the faults whose end no event would report.
const RETRIES: Backoff = Backoff { first: Duration::from_secs(5), longest: Duration::from_secs(300) };
/// A file may be moved aside while its successor is written.
const ABSENCE_PATIENCE: Duration = Duration::from_secs(2);

pub struct Scans {
    discovery: Arc<dyn Discovery>,
    watch: Option<Watch>,
    awaits_change: bool,
    is_under_way: bool,
    due: Option<Instant>,
    latest: Instant,
    changes_in_a_row: u32,
    retries: u32,
    asks_all: bool,
    /// The latest result, without its hooks.
    pub found: Found,
    /// A hook that the latest did not find has been removed.
    pub is_conclusive: bool,
    serial: u64,
    /// `--config` calls in flight.
    pub calls: usize,
}

impl Scans {
    pub fn new(discovery: Arc<dyn Discovery>) -> Self {
        Self {
            discovery,
            watch: None,
            awaits_change: false,
            is_under_way: false,
            due: Some(Instant::now()),
            latest: Instant::now(),
            changes_in_a_row: 0,
            retries: 0,
            asks_all: false,
            found: Found::default(),
            is_conclusive: false,
            serial: 0,
            calls: 0,
        }
    }

    pub fn note_change(&mut self) {
        let is_in_a_row = self.latest.elapsed() < SETTLING.after(self.changes_in_a_row);
        self.changes_in_a_row = if is_in_a_row { self.changes_in_a_row.saturating_add(1) } else { 1 };
        (self.awaits_change, self.retries) = (false, 0);
        self.look_within(SETTLING.after(self.changes_in_a_row));
    }

    pub fn ask_all(&mut self) {
        self.asks_all = true;
        self.look_within(Duration::ZERO);
    }

    pub fn look_soon(&mut self) {
        self.look_within(SETTLING.first);
    }

    pub fn look_later(&mut self) {
        if self.due.is_none() {
            self.retries = self.retries.saturating_add(1);
            self.look_within(RETRIES.after(self.retries));
        }
    }

    /// A new fault does not wait as long as the old ones have come to.
    pub fn retry(&mut self, is_new_fault: bool) {
        if is_new_fault {
            self.retries = 1;
            self.look_within(RETRIES.first);
        }
        self.look_later();
    }

    fn look_within(&mut self, wait: Duration) {
        self.due = self.due.into_iter().chain([Instant::now() + wait]).min();
    }
}

impl Owner {
    /// Returns when the next is due.
    pub(super) fn scan_if_due(&mut self) -> Option<Instant> {
        let scans = &mut self.scans;
        if scans.is_under_way || matches!(self.phase, Phase::Closing(..)) {
            return None;
        }
        if scans.due.take_if(|due| *due <= Instant::now()).is_none() {
            return scans.due;
        }
        (scans.is_under_way, scans.watch) = (true, scans.watch.take().or_else(|| Watch::new().ok()));
        let (discovery, watch, inbox) = (scans.discovery.clone(), scans.watch.clone(), self.inbox.clone());
        let at_start = self.backlog.as_ref().map(|_| self.settings.clone());
        let scan = move || {
            at_start.inspect(|settings| settings.runner.clear_up());
            watch.iter().for_each(Watch::forget_changes);
            let mut is_watched = true;
            let found =
                discovery.find(&mut |path| is_watched &= watch.as_ref().is_some_and(|it| it.add(path)));
            (found, is_watched)
        };
        self.around.pool.run(scan, move |scanned| tell(&inbox, Message::Scanned(scanned)));
        None
    }

    pub(super) fn finish_scan(&mut self, scanned: Result<(Found, bool), JobFailed>) {
        (self.scans.is_under_way, self.scans.latest) = (false, Instant::now());
        let (mut found, is_watched) = match scanned {
            Ok(scanned) => scanned,
            Err(cause) => {
                self.scans.found.coverage = Coverage::Partial(cause.to_string());
                return self.scans.look_later();
            }
        };
        self.await_change(is_watched);
        let earlier: HashSet<_> = self.scans.found.problems().collect();
        found.problems().filter(|it| !earlier.contains(it)).for_each(|problem| log::warn!("{problem}"));

        let files = std::mem::take(&mut found.hooks);
        let present: HashSet<_> = files.iter().map(|file| file.name.clone()).collect();
        if let Coverage::Partial(_) = found.coverage {
            self.scans.look_later();
        } else {
            let absent: Vec<_> =
                self.catalog.0.keys().filter(|name| !present.contains(*name)).cloned().collect();
            // One that has been renamed will not be back, and a release must not come to owe its old name.
            let has_newcomer = present.iter().any(|name| self.catalog.named(name).is_none());
            let patience = if has_newcomer { Duration::ZERO } else { ABSENCE_PATIENCE };
            absent.iter().for_each(|name| self.note_absence(name, patience));
        }
        // A directory that is missing or empty may be one that is not mounted, unless we saw it being emptied.
        let was_emptied = self.scans.is_conclusive && found.identity == self.scans.found.identity;
        self.scans.is_conclusive = found.coverage == Coverage::Whole && (!found.is_empty || was_emptied);
        let asks_all = std::mem::take(&mut self.scans.asks_all) || found.sources != self.scans.found.sources;
        self.scans.found = found;
        files.into_iter().for_each(|file| self.note_file(file, asks_all));
        self.backlog = None;
        self.ledger.retry_filters();
        self.review_roster();
        self.review_plan();
        self.review_debts();
    }

    fn await_change(&mut self, is_watched: bool) {
        let (scans, inbox) = (&mut self.scans, self.inbox.clone());
        if let Some(watch) = scans.watch.as_ref().filter(|_| !scans.awaits_change) {
            scans.awaits_change = watch.on_change(move || tell(&inbox, Message::FilesChanged)).is_ok();
        }
        if !(is_watched && scans.awaits_change) {
            log::debug!("inotify cannot watch all of the hooks, so they are polled");
            scans.look_within(RETRIES.first);
        }
    }

    fn note_file(&mut self, file: HookFile, asks_all: bool) {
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
        backlog.into_iter().for_each(|backlog| self.replay(name, backlog, was_broken));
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

    fn note_absence(&mut self, name: &str, patience: Duration) {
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
