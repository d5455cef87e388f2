//! The DRA handler's owner thread.
//!
//! Invariants: a claim has one task with its drivers at most. Writes to claims in the cluster run one at a time, in
//! the order in which they were asked for, so each knows of every hold that came before it.

mod drivers;
mod holds;
mod streams;

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::io;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use k8s_openapi::api::resource::v1::ResourceClaim;

use super::calls::{Plugin, Session};
use super::driver::Slice;
use super::reservation::slices_of;
use super::{ClaimKey, Consumer, Peers, Record, Report, Reserved};
use crate::base::queues::SerialQueue;
use crate::base::threads::{Backoff, Cancel, Pool, Timers, alarm, earliest, tell};
use crate::kube::{ApiError, ApiPath, Change, Membership};
use crate::plugins::dra::{Dra, services_among};
use crate::plugins::instances::{Key, Monitor, Turn};
use crate::rpc::protos::dra_health::HealthList;
use crate::rpc::{Failure, StreamItem, Unacknowledged};
use drivers::Entry;
use holds::{Holds, Seen};
use streams::{Stream, StreamId};

/// A task that needs some claims to itself.
pub struct Work {
    /// A task that is cancelled before its turn is dropped.
    pub cancel: Cancel,
    pub work: Box<dyn FnOnce(&mut Session) + Send>,
}

pub enum Message {
    Hold(Consumer, Vec<ClaimKey>),
    Reserve(Consumer, Vec<ClaimKey>, Cancel, Sender<Result<Vec<Reserved>, Failure>>),
    /// `done` is dropped once the cluster has been told, or could not be.
    Release {
        grant: String,
        was_granted: bool,
        done: Sender<Infallible>,
    },
    Tidied(ClaimKey, Result<(), ApiError>),
    Run(Vec<ClaimKey>, Work),
    /// Without a session, the task has panicked or has not run.
    Ran(Vec<ClaimKey>, Option<Box<Session>>),
    Membership(Membership),
    Slices(Change<Slice>),
    Claims(Change<Seen>),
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
    drivers: BTreeMap<String, Entry>,
    knows_slices: bool,
    streams: HashMap<Key, Stream>,
    records: BTreeMap<ClaimKey, Record>,
    tasks: SerialQueue<ClaimKey, Work>,
    holds: Holds,
    membership: Membership,
    /// It has one thread.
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
            let [for_membership, for_slices, for_claims] = [(); 3].map(|()| inbox.clone());
            let node = cluster.node_name.clone();
            cluster.follow_membership(move |it| tell(&for_membership, Message::Membership(it)));
            cluster
                .watch(slices_of(cluster), Slice::read, move |it| tell(&for_slices, Message::Slices(it)))?;
            let read = move |json: &str| Seen::read(json, &node);
            cluster.watch(ApiPath::of::<ResourceClaim>(), read, move |it| {
                tell(&for_claims, Message::Claims(it))
            })?;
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

    pub fn run(mut self, messages: &Receiver<Message>) {
        loop {
            match self
                .monitor
                .next(messages, &alarm(earliest(self.timers.next_due(), self.holds.next_retry())))
            {
                Turn::Changed(key) => {
                    self.follow_connection(&key);
                    self.review(&key.name);
                }
                Turn::Message(message) => self.handle(message),
                Turn::Alarm => {
                    self.timers.take_due().into_iter().for_each(|due| self.remind(due));
                    self.retry_tidying();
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
            Message::Tidied(claim, result) => self.note_tidied(claim, result),
            Message::Run(claims, work) => {
                self.tasks.push(claims, work);
                self.start_tasks();
            }
            Message::Ran(claims, session) => {
                if let Some(session) = session {
                    claims.iter().for_each(|claim| drop(self.records.remove(claim)));
                    self.records.extend(session.records);
                }
                self.tasks.finish(&claims);
                self.start_tasks();
            }
            Message::Membership(membership) => {
                self.membership = membership;
                self.review_all();
                self.tidy_all();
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
        for (claims, Work { work, .. }) in self.tasks.start_ready() {
            let records =
                claims.iter().filter_map(|claim| Some((claim.clone(), self.records.get(claim)?.clone())));
            let mut session = Box::new(Session {
                records: records.collect(),
                plugins: self
                    .drivers
                    .keys()
                    .filter_map(|name| Some((name.clone(), self.plugin(name)?)))
                    .collect(),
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
