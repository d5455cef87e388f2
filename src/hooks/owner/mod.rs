//! The hooks' owner thread: the catalog, the queues, what grants owe, and the metrics.
//!
//! Invariant: a queue has at most one run in flight. The thread wakes only for a message, a schedule or a wait
//! that ends.

mod debts;
mod loading;
mod report;
mod reviews;
mod roster;
mod runs;
mod scans;
mod triggers;
mod watching;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam_channel::{Receiver, Sender, at, never, select};
use prometheus::proto::MetricFamily;

use super::catalog::{Backlog, Catalog, Hook, Startup};
use super::config::Config;
use super::discovery::{Discovery, Found};
use super::job::Ran;
use super::metrics::{Builtin, Series};
use super::queue::Queue;
use super::sieve::{Offer, Verdict};
use super::watches::{self, Hub};
use super::webhooks::{Call, Mailbox, Webhooks};
use super::{Report, Stored, Surroundings};
use crate::base::threads::{JobFailed, tell};
use crate::kube::Cluster;
use debts::Ledger;
use reviews::Reviews;
use roster::Roster;
use runs::Running;
use scans::Scans;

/// How long each phase of the start waits for a slow hook, so that the others start in their order.
const STARTUP_PATIENCE: Duration = Duration::from_secs(5);

pub enum Message {
    FilesChanged,
    Reload,
    /// With whether every path is watched.
    Scanned(Result<(Found, bool), JobFailed>),
    Answered {
        hook: String,
        serial: u64,
        answer: Result<Config, String>,
    },
    Saved(Result<(), String>),
    Sifted(String, Offer, Verdict),
    /// With the queue's name.
    Ran(String, Ran),
    /// With the hook's name and the mirror's ID.
    Watched(String, u64, watches::Report),
    Webhooks(Call),
    Report(Sender<Report>),
    GatherRuns(Sender<Vec<MetricFamily>>),
    GatherWritten(Sender<Vec<MetricFamily>>),
    Ping(Sender<()>),
    Close(Sender<()>),
}

/// Each ends by its time at the latest.
enum Phase {
    /// Nothing runs.
    Loading(Instant),
    /// Only the main queue runs.
    StartingUp(Instant),
    Serving,
    /// Nothing but reviews starts. Once the time is up, what still runs is ended.
    Closing(Option<Instant>, Sender<()>),
}

pub struct Owner {
    settings: Arc<super::Config>,
    started: Instant,
    phase: Phase,
    catalog: Catalog,
    scans: Scans,
    /// Set until the first scan has ended.
    backlog: Option<Backlog>,
    queues: BTreeMap<String, Queue>,
    /// By queue.
    running: HashMap<String, Running>,
    /// Unset without a cluster.
    hub: Option<Hub>,
    /// Set while the first Synchronizations are held back.
    ordering_until: Option<Instant>,
    reviews: Reviews,
    roster: Roster,
    ledger: Ledger,
    builtin: Builtin,
    written: Series,
    around: Surroundings,
    inbox: Sender<Message>,
}

impl Owner {
    pub fn new(
        settings: super::Config,
        discovery: Arc<dyn Discovery>,
        stored: Stored,
        around: Surroundings,
        inbox: Sender<Message>,
    ) -> Result<Self> {
        let start = |it: &Cluster| Hub::start(it.api.clone().for_hooks(), it.config.retries);
        let hub = around.cluster.as_ref().map(start).transpose()?;
        let webhooks = match (&settings.webhooks, &around.cluster, &hub) {
            (Some(config), Some(cluster), Some(hub)) => {
                Some(Webhooks::start(config, cluster, hub, Mailbox(inbox.clone()))?)
            }
            _ => None,
        };
        Ok(Self {
            hub,
            ordering_until: Some(Instant::now() + STARTUP_PATIENCE),
            reviews: Reviews::new(webhooks),
            settings: settings.into(),
            started: Instant::now(),
            phase: Phase::Loading(Instant::now() + STARTUP_PATIENCE),
            catalog: Catalog::default(),
            scans: Scans::new(discovery),
            backlog: Some(Backlog::default()),
            queues: BTreeMap::new(),
            running: HashMap::new(),
            roster: Roster::new(stored),
            ledger: Ledger::default(),
            builtin: Builtin::new()?,
            written: Series::default(),
            around,
            inbox,
        })
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        let (feed, mut requests) = (self.around.feed.clone(), self.around.desk.requests.clone());
        loop {
            self.serve_releases();
            let waits = [
                self.scan_if_due(),
                self.ring_alarms(),
                self.advance_phase(),
                self.order_synchronizations(),
                self.start_runs(),
                self.start_reviews(),
            ];
            let alarm = waits.into_iter().flatten().min().map_or_else(never, at);
            select! {
                recv(feed) -> event => {
                    event.into_iter().chain(feed.try_iter().take(feed.len())).for_each(|it| self.note_event(it));
                }
                recv(requests) -> request => match request {
                    Ok(request) => self.serve(request),
                    // The grants have failed to start, so the daemon is about to end.
                    Err(_) => requests = never(),
                },
                recv(messages) -> message => {
                    // A client that has seen an event expects us to know of it.
                    feed.try_iter().take(feed.len()).for_each(|event| self.note_event(event));
                    message.into_iter().chain(messages.try_iter().take(messages.len())).for_each(|it| self.handle(it));
                }
                recv(alarm) -> _ => {}
            }
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::FilesChanged => self.scans.note_change(),
            Message::Reload => self.scans.ask_all(),
            Message::Scanned(scanned) => self.finish_scan(scanned),
            Message::Answered { hook, serial, answer } => self.note_answer(&hook, serial, answer),
            Message::Saved(result) => self.note_saved(result),
            Message::Sifted(hook, offer, verdict) => self.note_verdict(&hook, offer, verdict),
            Message::Ran(queue, ran) => self.finish_run(&queue, ran),
            Message::Watched(hook, id, report) => self.note_watched(&hook, id, report),
            Message::Webhooks(call) => self.note_call(call),
            Message::Report(reply) => tell(&reply, self.report()),
            Message::GatherRuns(reply) => tell(&reply, self.builtin.gather()),
            Message::GatherWritten(reply) => tell(&reply, self.written.gather()),
            Message::Ping(reply) => tell(&reply, ()),
            Message::Close(reply) => self.close(reply),
        }
    }

    /// Returns when the phase ends at the latest.
    fn advance_phase(&mut self) -> Option<Instant> {
        let (now, mut hooks) = (Instant::now(), self.catalog.0.values());
        match &mut self.phase {
            Phase::Loading(until) => {
                if now < *until && (self.backlog.is_some() || hooks.any(Hook::is_loading)) {
                    return Some(*until);
                }
                self.phase = Phase::StartingUp(now + STARTUP_PATIENCE);
                self.advance_phase()
            }
            Phase::StartingUp(until) if now < *until && hooks.any(|hook| hook.startup == Startup::Queued) => {
                Some(*until)
            }
            Phase::StartingUp(_) | Phase::Serving => {
                self.phase = Phase::Serving;
                None
            }
            Phase::Closing(until, closed) => {
                if until.take_if(|until| *until <= now).is_some() {
                    self.running
                        .values_mut()
                        .chain(self.reviews.running.values_mut())
                        .for_each(Running::stop);
                }
                if self.running.is_empty() && self.scans.calls == 0 && self.reviews.wind_down() {
                    let _ = closed.try_send(());
                }
                *until
            }
        }
    }

    fn close(&mut self, reply: Sender<()>) {
        let patience = self.settings.stop_timeout;
        self.phase = Phase::Closing(Some(Instant::now() + patience), reply);
        self.catalog.0.values_mut().for_each(|hook| hook.asking = None);
        for run in self.running.values() {
            let patience = humantime::format_duration(patience);
            log::info!("waiting up to {patience} for the hook {} before stopping", run.batch.hook);
        }
    }
}
