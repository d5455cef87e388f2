//! Hooks: executables that run at start-up, on a schedule, on events and for a cluster, under shell-operator's contract.

pub mod blocking;
mod config;
mod context;
mod core;
mod cron;
mod discovery;
mod error;
mod event_filter;
mod filter;
mod inotify;
mod judges;
mod metrics;
mod owner;
mod patch;
mod record;
mod run;
mod tasks;
mod trial;
mod trust;
mod view;
mod watches;
mod webhooks;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use prometheus::proto::MetricFamily;

use self::core::Input;
use crate::base::threads::{NoAnswer, Pool, Probe, ask, spawn_named, tell};
use crate::kube::Cluster;
use crate::store::Store;
use crate::telemetry::events::{Events, Record};
use crate::views::HookView;
use blocking::ReleaseRequests;
use owner::{Message, Owner};

pub use self::core::Policy;
pub use config::Means;
pub use judges::{Judges, Objection};
pub use record::Stored;
pub use run::{Environment, Runner, Stream};
pub use trial::Trials;
pub use webhooks::Config as WebhookConfig;

/// How long a run may take to end, once it has been told to.
const LONGEST_KILL: Duration = Duration::from_secs(5);
/// How long to wait for the owner to take a message. The owner may be blocked forever, if nobody reads the log.
const CLOSE_PATIENCE: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Config {
    pub runner: Runner,
    pub policy: Policy,
    pub means: Means,
    pub webhooks: Option<WebhookConfig>,
    pub json_key: String,
    pub stop_timeout: Duration,
}

/// What the hooks' owner takes from the rest of the daemon.
pub struct Peers {
    /// Every event since the daemon started.
    pub feed: Receiver<Arc<Record>>,
    pub releases: ReleaseRequests,
    pub cluster: Option<Cluster>,
    pub events: Events,
    pub store: Store,
    pub pool: Pool,
}

pub struct Report {
    /// Sorted by name.
    pub hooks: Vec<HookView>,
    /// What an operator should look at, apart from the errors of single hooks.
    pub problems: Vec<String>,
    /// The tasks that wait in each queue.
    pub queues: BTreeMap<String, usize>,
    pub age: Duration,
}

/// A handle on the hooks' owner thread.
pub struct Hooks {
    pub judges: Judges,
    owner: Sender<Message>,
    pool: Pool,
    has_webhooks: bool,
    stop_timeout: Duration,
}

impl Hooks {
    /// Returns before any hook is looked at.
    pub fn start(config: &Config, stored: Stored, peers: Peers) -> Result<Self> {
        let (inbox, messages) = unbounded();
        let pool = peers.pool.clone();
        let owner = Owner::new(config, stored, peers, inbox.clone())?;
        let judges = owner.judges();
        spawn_named("hooks", move || owner.run(&messages))?;
        Ok(Self {
            judges,
            owner: inbox,
            pool,
            has_webhooks: config.means.cluster && config.means.webhooks,
            stop_timeout: config.stop_timeout,
        })
    }

    pub fn probe(&self) -> Probe {
        Probe::new("hooks", &self.owner, Message::Ping)
    }

    pub fn report(&self) -> Result<Report, NoAnswer> {
        ask("hooks", &self.owner, Message::Report)
    }

    pub fn metrics_of_runs(&self) -> Result<Vec<MetricFamily>, NoAnswer> {
        ask("hooks", &self.owner, Message::GatherRuns)
    }

    pub fn written_metrics(&self) -> Result<Vec<MetricFamily>, NoAnswer> {
        ask("hooks", &self.owner, Message::GatherWritten)
    }

    /// Asks every hook for its configuration again.
    pub fn reload(&self) {
        tell(&self.owner, Message::Input(Input::Reload));
    }

    /// Starts no more runs, and withdraws the webhooks. If closing takes time, returns a channel that signals its
    /// end, and the longest time that it can take.
    pub fn close(&self) -> Option<(Receiver<()>, Duration)> {
        let (reply, closed) = bounded(1);
        tell(&self.owner, Message::Close(reply));
        // The owner may be starting a run at this moment, so its answer is awaited before the pool is looked at.
        let is_idle = closed.recv_timeout(CLOSE_PATIENCE).is_ok()
            || (self.pool.unfinished_tasks() == 0 && !self.has_webhooks);
        (!is_idle).then_some((closed, self.stop_timeout + LONGEST_KILL))
    }
}
