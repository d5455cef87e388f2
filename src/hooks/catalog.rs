//! The hooks as their owner holds them, by name and by binding.

use std::collections::{BTreeMap, VecDeque};
use std::io::PipeWriter;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::alarm::Alarm;
use super::config::{Binding, Config};
use super::context::Context;
use super::discovery::HookFile;
use super::faults::Faults;
use super::queue::Task;
use super::rate::Bucket;
use super::sieve::Sieve;
use super::watches::{Mirror, Stage};
use crate::telemetry::events::Record;
use crate::views::{Dropped, RunView};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Startup {
    /// It has no onStartup, or has not said so yet.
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

    pub fn take_older_than(&mut self, age: Duration) -> Self {
        let old = self.events.partition_point(|(_, since)| since.elapsed() > age);
        Self { events: self.events.drain(..old).collect(), overflow: 0 }
    }
}

/// A `--config` call in flight.
pub struct Asking {
    pub serial: u64,
    /// Dropping it ends the call.
    pub _wanted: PipeWriter,
}

#[derive(Default)]
pub struct Hook {
    pub file: HookFile,
    /// The latest that was valid.
    pub config: Option<Arc<Config>>,
    /// Why the latest `--config` call failed.
    pub broken: Option<String>,
    pub inactive: Option<String>,
    pub asking: Option<Asking>,
    pub must_ask: bool,
    /// Its file has changed since `config` was read, so it is not run.
    pub is_stale: bool,
    /// When a scan first failed to find its file.
    pub missing_since: Option<Instant>,
    /// Set while it is loading or broken.
    pub backlog: Option<Backlog>,
    pub startup: Startup,
    pub alarms: Vec<(Arc<Binding>, Alarm)>,
    pub sieve: Option<Sieve>,
    /// One for each `kubernetes` binding, in their order.
    pub mirrors: Vec<Mirror>,
    /// When its queue first overflowed, until it has been synchronized again.
    pub behind_since: Option<Instant>,
    pub bucket: Bucket,
    pub faults: Faults,
    /// What the latest event said is wrong with it.
    pub announced: Option<String>,
    pub last_run: Option<RunView>,
    pub dropped: Dropped,
    /// When and why something was last dropped.
    pub last_drop: Option<(Instant, String)>,
    pub drop_logged: Option<Instant>,
}

impl Hook {
    /// Unset unless it takes new tasks.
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

    /// With the objects as they are now.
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
pub struct Catalog(pub BTreeMap<String, Hook>);

impl Catalog {
    pub fn named(&self, name: &str) -> Option<&Hook> {
        self.0.get(name)
    }

    pub fn named_mut(&mut self, name: &str) -> Option<&mut Hook> {
        self.0.get_mut(name)
    }

    /// From its rate limit.
    pub fn take_token(&mut self, name: &str) {
        if let Some(Hook { config: Some(config), bucket, .. }) = self.0.get_mut(name) {
            bucket.take(&config.settings, Instant::now());
        }
    }

    /// The active bindings that are `wanted`: by their hooks' names, and then as each hook lists them.
    pub fn bound(&self, wanted: impl Fn(&Binding) -> bool) -> Vec<(String, Arc<Binding>)> {
        let active = self.0.iter().filter_map(|(name, hook)| Some((name, hook.active_config()?)));
        let bindings =
            active.flat_map(|(name, config)| config.bindings.iter().map(move |binding| (name, binding)));
        bindings.filter(|(_, binding)| wanted(binding)).map(|(name, it)| (name.clone(), it.clone())).collect()
    }
}
