//! The DRA handler's owner thread.
//!
//! It owns the allocator, and feeds it from watches. The task that writes to resource claims asks it for each
//! allocation.
//!
//! Invariants: at most one task at a time calls the drivers about a resource claim. Writes to resource claims in the
//! cluster run one at a time, in the order in which they were asked for, so each write knows of every earlier hold.

mod claims;
mod drivers;
mod feeds;
mod holds;
mod line;
mod messages;
mod report;
mod streams;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};

use super::allocation::Allocator;
use super::cache::KnownClaims;
use super::calls::{Plugin, Session};
use super::{ClaimKey, Peers, Record};
use crate::base::queues::SerialQueue;
use crate::base::threads::{Backoff, Pool, Timers, alarm, earliest, tell};
use crate::kube::{Membership, Node};
use crate::plugins::dra::{Dra, services_among};
use crate::plugins::instances::{Key, Monitor, Turn};
use claims::BindingWait;
use drivers::DriverEntry;
use feeds::Feeds;
use holds::Holds;
use line::Line;
use streams::{Stream, StreamId};

pub use line::{Confirmation, Plan, Waiter};
pub use messages::{Link, Message, Task};

enum Reminder {
    Review(String),
    Reopen(StreamId),
}

pub struct Owner {
    monitor: Monitor<Dra>,
    drivers: BTreeMap<String, DriverEntry>,
    streams: HashMap<Key, Stream>,
    records: BTreeMap<ClaimKey, Record>,
    tasks: SerialQueue<ClaimKey, Task>,
    holds: Holds,
    allocator: Allocator,
    feeds: Feeds,
    claims: KnownClaims,
    line: Line,
    /// The one that the writing task waits for.
    confirmation: Option<Confirmation>,
    binding_waits: Vec<BindingWait>,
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
            feeds::follow_cluster(cluster, &Link(inbox.clone()))?;
        }
        let name = peers.cluster.as_ref().map(|cluster| cluster.node_name.to_string()).unwrap_or_default();
        let mut allocator = Allocator::new(Node { name, ..Node::default() });
        let mut claims = KnownClaims::default();
        for Record { claim, .. } in &records {
            claims.set_prepared(&claim.key, Some(claim), &mut allocator);
        }
        let records = records.into_iter().map(|record| (record.claim.key.clone(), record)).collect();
        // Without a cluster there is nothing to retry.
        let retries =
            peers.cluster.as_ref().map_or(Backoff::fixed(Duration::ZERO), |cluster| cluster.config.retries);
        Ok(Self {
            monitor,
            drivers: BTreeMap::new(),
            streams: HashMap::new(),
            records,
            tasks: SerialQueue::default(),
            holds: Holds::new(retries),
            allocator,
            feeds: Feeds::default(),
            claims,
            line: Line::default(),
            confirmation: None,
            binding_waits: Vec::new(),
            membership: Membership::default(),
            writer: Pool::new("claims-pool", 1),
            timers: Timers::default(),
            peers,
            inbox,
        })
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
            if self.claims.take_freed() {
                self.review_line();
            }
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Hold(consumer, claims) => self.holds.add(&consumer, &claims),
            Message::AllHeld => self.note_all_holds(),
            Message::Standing(grants) => {
                self.holds.standing = grants;
                self.review_line();
            }
            Message::Reserve(order, cancel, reply) => self.reserve(order, cancel, reply),
            Message::AwaitBinding(claims, cancel, reasons) => self.await_binding(claims, cancel, reasons),
            Message::LeaveLine(place) => self.leave_line(place),
            Message::Order(places) => {
                self.allocator.set_order(&places);
                self.review_line();
            }
            Message::End(grant, end) => {
                self.holds.set_end(grant, end);
                self.review_line();
            }
            Message::Withhold(devices) => {
                self.allocator.set_withheld(devices);
                self.review_line();
            }
            Message::Release { grant, done } => self.release(&grant, &done),
            Message::Run(claims, task) => {
                self.tasks.push(claims, task);
                self.start_tasks();
            }
            Message::LookForClass(name, reply) => self.look_for_class(name, reply),

            Message::Membership(membership) => self.note_membership(membership),
            Message::Slices(change) => self.note_slices(change),
            Message::Classes(change) => self.note_classes(change),
            Message::TaintRules(source, change) => self.note_taint_rules(source, *change),
            Message::Claims(change) => self.note_claims(change),

            Message::Epoch(kind, reply) => tell(&reply, self.epoch(kind)),
            Message::Listed(listed, reply) => tell(&reply, self.note_list(listed)),
            Message::FoundTaintRules(path) => self.follow_taint_rules(path),
            Message::HasClass(name, reply) => tell(&reply, self.feeds.class_names.resolve(&name).is_some()),

            Message::AllocateIfSynced(plan, reply) => {
                let unsynced = self.unsynced();
                tell(&reply, if unsynced.is_empty() { Ok(self.allocate(plan)) } else { Err(unsynced) });
            }
            Message::Allocate(plan, reply) => tell(&reply, self.allocate(plan)),
            Message::Rival(claim, devices, reply) => tell(&reply, self.rival(&claim, &devices)),
            Message::Withholding(devices, reply) => {
                let withheld = |id| self.allocator.withholding(&id).map(|why| (id, why));
                tell(&reply, devices.into_iter().find_map(withheld));
            }
            Message::CountByClass(devices, reply) => tell(&reply, self.allocator.count_by_class(&devices)),
            Message::Wait(plan) => self.join_line(plan),
            Message::FollowTemplates => self.follow_templates(),
            Message::Answered(claim) => self.claims.take_answer(*claim, &mut self.allocator),
            Message::Deleted(claim, version) => {
                self.claims.take_deletion(&claim, version, &mut self.allocator)
            }
            Message::Doubt(claim, version, results) => {
                self.claims.take_doubt(&claim, version, &results, &mut self.allocator);
            }
            Message::Confirm(confirmation) => {
                self.confirmation = Some(confirmation);
                self.answer_confirmation();
            }
            Message::CleanedUp(claim, result) => self.note_cleanup(claim, result),

            Message::Ran(claims, session) => self.finish_task(&claims, session),
            Message::Wiped(driver, result) => self.note_wipe(&driver, result),
            Message::Streamed(stream, item) => self.note_item(stream, item),
            Message::Decoded(stream, list) => self.note_health(&stream, list.map(|(list, _applied)| list)),
            Message::ReviewNextWaiter => self.review_next_waiter(),

            Message::Report(reply) => tell(&reply, self.report()),
            Message::Describe(name, reply) => tell(&reply, self.describe(name.as_deref())),
            Message::Ping(reply) => tell(&reply, ()),
        }
    }

    fn link(&self) -> Link {
        Link(self.inbox.clone())
    }

    fn note_membership(&mut self, membership: Membership) {
        if let (Some(cluster), Ok(labels)) = (&self.peers.cluster, membership.labels()) {
            self.allocator.set_node(Node { name: cluster.node_name.to_string(), labels: labels.clone() });
        }
        self.membership = membership;
        self.review_all();
        self.clean_up_all();
        self.hint_at_retry();
    }

    fn finish_task(&mut self, claims: &[ClaimKey], session: Option<Box<Session>>) {
        if let Some(mut session) = session {
            for key in claims {
                let record = session.records.remove(key);
                self.claims.set_prepared(key, record.as_ref().map(|it| &it.claim), &mut self.allocator);
                match record {
                    Some(record) => self.records.insert(key.clone(), record),
                    None => self.records.remove(key),
                };
            }
        }
        self.tasks.finish(claims);
        self.start_tasks();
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
                cdi_dirs: self.peers.cdi_dirs.clone(),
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
