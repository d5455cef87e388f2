//! The hooks as the core holds them, by name and by binding.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::alarm::Alarm;
use super::faults::Faults;
use super::messages::{Call, Effect, Effects};
use super::mirror::{Mirror, Stage};
use super::queue::{Permit, Task};
use super::rate::Bucket;
use crate::hooks::config::{Binding, Config};
use crate::hooks::context::Context;
use crate::hooks::discovery::HookFile;
use crate::telemetry::events::Record;
use crate::views::{Dropped, RunView};

/// The limit on the snapshots that combining tasks adds to a run's contexts.
const MAX_COPIED_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Startup {
    /// The hook has no onStartup binding, or has not given its configuration yet.
    #[default]
    Unbound,
    Queued,
    Failing,
    Done,
}

/// The events that came while a hook had not said which it wants.
#[derive(Clone, Default)]
pub struct Backlog {
    pub events: VecDeque<(Arc<Record>, Instant)>,
    pub overflow: usize,
}

impl Backlog {
    pub fn push(&mut self, event: Arc<Record>, now: Instant, limit: usize) {
        if self.events.len() == limit {
            self.events.pop_front();
            self.overflow += 1;
        }
        self.events.push_back((event, now));
    }

    pub fn take_older_than(&mut self, age: Duration, now: Instant) -> Self {
        let old = self.events.partition_point(|(_, since)| now - *since > age);
        Self { events: self.events.drain(..old).collect(), overflow: 0 }
    }
}

#[derive(Default)]
pub struct Hook {
    pub file: HookFile,
    /// The latest configuration that was valid.
    pub config: Option<Arc<Config>>,
    /// Why the latest `--config` call failed.
    pub broken: Option<String>,
    pub inactive: Option<String>,
    /// The serial number of the `--config` call whose answer it waits for.
    pub asking: Option<u64>,
    pub must_ask: bool,
    /// Its file has changed since `config` was read, so it is not run.
    pub is_stale: bool,
    /// When a scan last found its file new or changed.
    pub changed: Option<Instant>,
    /// When a scan first failed to find its file.
    pub missing_since: Option<Instant>,
    /// Set while it is loading or broken.
    pub backlog: Option<Backlog>,
    pub startup: Startup,
    pub alarms: Vec<(Arc<Binding>, Alarm)>,
    pub has_event_filter: bool,
    pub lacks_filter_thread: bool,
    /// The offers that its event filter has yet to report on.
    pub offers_in_filter: usize,
    /// One for each `kubernetes` binding, in their order.
    pub mirrors: Vec<Mirror>,
    /// When its queue first overflowed, until it has been synchronized again.
    pub behind_since: Option<Instant>,
    pub bucket: Bucket,
    pub faults: Faults,
    /// The error that the latest event about this hook has announced.
    pub announced: Option<String>,
    pub last_run: Option<RunView>,
    pub dropped: Dropped,
    /// When and why something was last dropped.
    pub last_drop: Option<(Instant, String)>,
    pub drop_logged: Option<Instant>,
}

impl Hook {
    /// The configuration, if the hook takes new tasks.
    pub fn active_config(&self) -> Option<&Arc<Config>> {
        self.config.as_ref().filter(|_| self.broken.is_none() && self.inactive.is_none())
    }

    pub fn is_loading(&self) -> bool {
        self.config.is_none() && self.broken.is_none()
    }

    /// Whether its file is new or has changed, and it has yet to say what its bindings are.
    pub fn is_unsettled(&self) -> bool {
        self.is_stale && self.missing_since.is_none()
    }

    pub fn has_started(&self) -> bool {
        matches!(self.startup, Startup::Unbound | Startup::Done)
    }

    pub fn is_listed(&self) -> bool {
        self.mirrors.iter().all(|mirror| mirror.stage > Stage::Listing)
    }

    pub fn error(&self) -> Option<String> {
        let of_filters = || self.mirrors.iter().find_map(Mirror::filter_error);
        self.broken.as_ref().or(self.faults.first()).cloned().or_else(of_filters)
    }

    /// How many offers wait behind the one that its event filter works on.
    pub fn filter_backlog(&self) -> usize {
        self.offers_in_filter.saturating_sub(1)
    }

    pub fn stop_asking(&mut self, effects: &mut Effects) {
        if let Some(serial) = self.asking.take() {
            effects.push(Effect::Stop(Call::Config(serial)));
        }
    }

    /// Returns `None` while the hook cannot run this task.
    pub fn permit(&self, task: &Task, now: Instant) -> Option<Permit> {
        let settings = &self.active_config()?.settings;
        let needed = match task.binding.watched() {
            _ if task.is_obligation() && !task.is_synchronization => Stage::Listing,
            Some(watched) if task.is_synchronization || !watched.awaits_synchronization => Stage::Listed,
            _ => Stage::Live,
        };
        let awaits_startup = !self.has_started() && !task.binding.is_startup();
        if self.is_stale || awaits_startup || self.mirrors.iter().any(|mirror| mirror.stage < needed) {
            return None;
        }
        let snapshot_bytes: usize = self.mirrors.iter().map(|mirror| mirror.objects.bytes).sum();
        Some(Permit {
            from: self.bucket.next_token(settings, now),
            combine: settings.combine && !task.is_synchronization,
            snapshot_copies: MAX_COPIED_BYTES / snapshot_bytes.max(1),
        })
    }

    /// The task's context, with the objects as they are now.
    pub fn context(&self, task: &Task) -> Context {
        let binding = &task.binding;
        let mut mirrors = self.mirrors.iter().filter(|_| task.is_synchronization && binding.group.is_none());
        let snapshot = |name: &String| {
            let mirror = self.mirrors.iter().find(|mirror| mirror.binding.name == *name)?;
            Some((name.clone(), mirror.objects.all.clone()))
        };
        Context {
            text: task.context.clone(),
            objects: mirrors
                .find(|mirror| mirror.binding == *binding)
                .map(|mirror| mirror.objects.all.clone()),
            snapshots: binding.snapshots.iter().filter_map(snapshot).collect(),
        }
    }
}

#[derive(Default)]
pub struct Catalog {
    hooks: BTreeMap<String, Hook>,
    config_calls_begun: u64,
    /// Calls that were stopped count until they have ended.
    config_calls_in_flight: usize,
}

impl Catalog {
    pub fn named(&self, name: &str) -> Option<&Hook> {
        self.hooks.get(name)
    }

    pub fn named_mut(&mut self, name: &str) -> Option<&mut Hook> {
        self.hooks.get_mut(name)
    }

    /// A new hook begins with the `early_events` in its backlog.
    pub fn named_or_new(&mut self, name: &str, early_events: Option<&Backlog>) -> &mut Hook {
        let new = || Hook { backlog: Some(early_events.cloned().unwrap_or_default()), ..Hook::default() };
        self.hooks.entry(name.to_owned()).or_insert_with(new)
    }

    pub fn remove(&mut self, name: &str, effects: &mut Effects) {
        let Some(hook) = self.hooks.remove(name) else { return };
        for mirror in &hook.mirrors {
            effects.push(Effect::Unfollow { mirror: mirror.id });
        }
        effects.push(Effect::SetFilter(name.to_owned(), None));
    }

    /// In the order of their names.
    pub fn hooks(&self) -> impl Iterator<Item = &Hook> {
        self.hooks.values()
    }

    pub fn hooks_mut(&mut self) -> impl Iterator<Item = &mut Hook> {
        self.hooks.values_mut()
    }

    pub fn names(&self) -> Vec<String> {
        self.hooks.keys().cloned().collect()
    }

    pub fn ask_if_needed(&mut self, name: &str, effects: &mut Effects) {
        let Some(hook) = self.hooks.get_mut(name).filter(|hook| hook.must_ask && hook.asking.is_none())
        else {
            return;
        };
        self.config_calls_begun += 1;
        self.config_calls_in_flight += 1;
        hook.must_ask = false;
        hook.asking = Some(self.config_calls_begun);
        effects.push(Effect::AskConfig { serial: self.config_calls_begun, file: hook.file.clone() });
    }

    /// Returns whether the hook still waits for this answer.
    pub fn end_config_call(&mut self, name: &str, serial: u64) -> bool {
        self.config_calls_in_flight -= 1;
        self.named_mut(name).and_then(|hook| hook.asking.take_if(|asking| *asking == serial)).is_some()
    }

    pub fn has_config_calls(&self) -> bool {
        self.config_calls_in_flight > 0
    }

    /// Counts a run against the hook's rate limit.
    pub fn take_token(&mut self, name: &str, now: Instant) {
        if let Some(Hook { config: Some(config), bucket, .. }) = self.named_mut(name) {
            bucket.take(&config.settings, now);
        }
    }

    /// The active bindings that are `wanted`: by their hooks' names, and then as each hook lists them.
    pub fn bound(&self, wanted: impl Fn(&Binding) -> bool) -> Vec<(String, Arc<Binding>)> {
        let active = self.hooks.iter().filter_map(|(name, hook)| Some((name, hook.active_config()?)));
        let bindings =
            active.flat_map(|(name, config)| config.bindings.iter().map(move |binding| (name, binding)));
        bindings.filter(|(_, binding)| wanted(binding)).map(|(name, it)| (name.clone(), it.clone())).collect()
    }
}
