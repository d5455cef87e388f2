//! The DRA handler's owner thread.
//!
//! Invariants: at most one task at a time calls the drivers about a resource claim. Writes to resource claims in the
//! cluster run one at a time, in the order in which they were asked for, so each write knows of every earlier hold.

mod drivers;
mod holds;
mod streams;

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::io;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};

use super::calls::{Plugin, Session};
use super::driver::Slice;
use super::reservation::{claims_path, slices_path};
use super::{ClaimKey, Consumer, Peers, Record, Report, Reserved};
use crate::base::queues::SerialQueue;
use crate::base::threads::{Backoff, Cancel, Pool, Timers, alarm, earliest, tell};
use crate::kube::{ApiError, Change, Cluster, Membership};
use crate::plugins::dra::{Dra, services_among};
use crate::plugins::instances::{Key, Monitor, Turn};
use crate::rpc::protos::dra_health::HealthList;
use crate::rpc::{Failure, StreamItem, Unacknowledged};
use drivers::DriverEntry;
use holds::{Holds, WatchedClaim};
use streams::{Stream, StreamId};

/// A task that needs exclusive use of some resource claims.
pub struct Task {
    /// A task that is cancelled before its turn is dropped.
    pub cancel: Cancel,
    pub work: Box<dyn FnOnce(&mut Session) + Send>,
}

pub enum Message {
    Hold(Consumer, Vec<ClaimKey>),
    Reserve(Consumer, Vec<ClaimKey>, Cancel, Sender<Result<Vec<Reserved>, Failure>>),
    /// `done` is dropped once the writes to the cluster have succeeded or failed.
    Release {
        grant: String,
        was_granted: bool,
        done: Sender<Infallible>,
    },
    CleanedUp(ClaimKey, Result<(), ApiError>),
    Run(Vec<ClaimKey>, Task),
    /// Without a session, the task has panicked or has not run.
    Ran(Vec<ClaimKey>, Option<Box<Session>>),
    Membership(Membership),
    Slices(Change<Slice>),
    Claims(Change<WatchedClaim>),
    Wiped(String, Result<(), ApiError>),
    Streamed(StreamId, StreamItem),
    /// The stream stays paused until the list is applied, which keeps lists in order.
    Decoded(StreamId, Option<(HealthList, Unacknowledged)>),
    Report(Sender<Report>),
    Ping(Sender<()>),
}

enum Reminder {
    Review(String),
    Reopen(StreamId),
}

pub struct Owner {
    monitor: Monitor<Dra>,
    drivers: BTreeMap<String, DriverEntry>,
    knows_slices: bool,
    streams: HashMap<Key, Stream>,
    records: BTreeMap<ClaimKey, Record>,
    tasks: SerialQueue<ClaimKey, Task>,
    holds: Holds,
    membership: Membership,
    /// Runs the writes to resource claims. It has one thread, which keeps them in order.
    writer: Pool,
    timers: Timers<Reminder>,
    peers: Peers,
    inbox: Sender<Message>,
}

impl Owner {
    pub fn new(
        monitor: Monitor<Dra>,
        records: Vec<Record>,
        peers: Peers,
        inbox: Sender<Message>,
    ) -> io::Result<Self> {
        if let Some(cluster) = &peers.cluster {
            Self::follow_cluster(cluster, &inbox)?;
        }
        let records = records.into_iter().map(|record| (record.claim.key.clone(), record)).collect();
        // Without a cluster there is nothing to retry.
        let retries =
            peers.cluster.as_ref().map_or(Backoff::fixed(Duration::ZERO), |cluster| cluster.config.retries);
        Ok(Self {
            monitor,
            drivers: BTreeMap::new(),
            knows_slices: false,
            streams: HashMap::new(),
            records,
            tasks: SerialQueue::default(),
            holds: Holds::new(retries),
            membership: Membership::default(),
            writer: Pool::new("claims-pool", 1),
            timers: Timers::default(),
            peers,
            inbox,
        })
    }

    /// Has the changes to the membership, the slices and the resource claims sent to `inbox`.
    fn follow_cluster(cluster: &Cluster, inbox: &Sender<Message>) -> io::Result<()> {
        let owner = inbox.clone();
        cluster.follow_membership(move |membership| tell(&owner, Message::Membership(membership)));

        let owner = inbox.clone();
        cluster
            .watch(slices_path(cluster), Slice::read, move |change| tell(&owner, Message::Slices(change)))?;

        let owner = inbox.clone();
        let node = cluster.node_name.clone();
        let read = move |json: &str| WatchedClaim::read(json, &node);
        cluster.watch(claims_path(), read, move |change| tell(&owner, Message::Claims(change)))
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        loop {
            let wake_at = earliest(self.timers.next_due(), self.holds.next_retry());
            match self.monitor.next(messages, &alarm(wake_at)) {
                Turn::Changed(key) => {
                    self.follow_connection(&key);
                    self.review(&key.name);
                }
                Turn::Message(message) => self.handle(message),
                Turn::Alarm => {
                    for reminder in self.timers.take_due() {
                        self.remind(reminder);
                    }
                    self.retry_cleanups();
                }
            }
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Hold(consumer, claims) => self.holds.add(&consumer, &claims),
            Message::Reserve(consumer, claims, cancel, reply) => {
                self.reserve(consumer, claims, cancel, reply)
            }
            Message::Release { grant, was_granted, done } => self.release(&grant, was_granted, &done),
            Message::CleanedUp(claim, result) => self.note_cleanup(claim, result),
            Message::Run(claims, task) => {
                self.tasks.push(claims, task);
                self.start_tasks();
            }
            Message::Ran(claims, session) => {
                if let Some(session) = session {
                    for claim in &claims {
                        self.records.remove(claim);
                    }
                    self.records.extend(session.records);
                }
                self.tasks.finish(&claims);
                self.start_tasks();
            }
            Message::Membership(membership) => {
                self.membership = membership;
                self.review_all();
                self.clean_up_all();
                self.hint_at_retry();
            }
            Message::Slices(change) => self.note_slices(change),
            Message::Claims(change) => self.note_claims(change),
            Message::Wiped(driver, result) => self.note_wipe(&driver, result),
            Message::Streamed(stream, item) => self.note_item(stream, item),
            Message::Decoded(stream, list) => self.note_health(&stream, list.map(|(list, _applied)| list)),
            Message::Report(reply) => tell(&reply, self.report()),
            Message::Ping(reply) => tell(&reply, ()),
        }
    }

    fn remind(&mut self, reminder: Reminder) {
        match reminder {
            Reminder::Review(driver) => self.review(&driver),
            Reminder::Reopen(stream) => self.open_stream(stream),
        }
    }

    fn start_tasks(&mut self) {
        self.tasks.retain(|task| !task.cancel.is_cancelled());
        for (claims, Task { work, .. }) in self.tasks.start_ready() {
            let records =
                claims.iter().filter_map(|claim| Some((claim.clone(), self.records.get(claim)?.clone())));
            let plugins = self.drivers.keys().filter_map(|name| Some((name.clone(), self.plugin(name)?)));
            let mut session = Box::new(Session {
                records: records.collect(),
                plugins: plugins.collect(),
                store: self.peers.store.clone(),
                boot: self.peers.boot.clone(),
                timeout: self.peers.config.timeout,
            });
            let inbox = self.inbox.clone();
            let task = move || {
                work(&mut session);
                session
            };
            self.peers.pool.run(task, move |session| tell(&inbox, Message::Ran(claims, session.ok())));
        }
    }

    fn plugin(&self, driver: &str) -> Option<Plugin> {
        let key = self.monitor.active(driver)?;
        let service = services_among(self.monitor.versions(key)).next()?;
        Some(Plugin { connection: self.monitor.connection(key)?.1.clone(), service })
    }
}
