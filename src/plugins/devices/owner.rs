//! The device handler's owner thread: keeps one ListAndWatch stream open to each connected plugin.
//!
//! Invariant: a resource's devices are the latest list of its active plugin. Standby plugins keep their own
//! lists current, so a takeover leaves no gap.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use super::inventory::{Inventory, Resource};
use super::list::DeviceList;
use super::refusals::{Refusal, Refusals};
use super::{Allocator, DevicePlugin, Update};
use crate::base::error::Invalid;
use crate::base::threads::{Backoff, Pool, Streak, Timers, tell};
use crate::plugins::instances::{Key, Monitor, Readiness, Settings, Ticket, Turn};
use crate::rpc::protos::device_plugin::{Empty, LIST_AND_WATCH};
use crate::rpc::{CallError, Code, Connection, StreamItem, Unacknowledged};
use crate::telemetry::events::Events;
use crate::views::PluginView;

const REOPEN: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(30) };

/// Identifies one stream, so that late messages from an earlier stream are ignored.
#[derive(Clone)]
pub struct StreamId {
    key: Key,
    number: u64,
}

pub enum Message {
    Streamed(StreamId, StreamItem),
    /// The stream stays paused until the list is applied, which keeps lists in order.
    Decoded(StreamId, Result<DeviceList, Invalid>, Option<Unacknowledged>),
    Refused(Box<PluginView>),
    Accepted(Key),
    Remember(String),
    LetExpire(String, Instant),
    Refusals(Sender<Vec<Refusal>>),
    Resources(Sender<Vec<Resource>>),
    Ping(Sender<()>),
}

enum Reminder {
    Reopen(StreamId),
    FirstListDue(StreamId),
    /// Holds the resource's name, and the end of the grace period for which the reminder was set.
    Expire(String, Instant),
}

struct Watch {
    connection: Ticket,
    stream: u64,
    opened_at: Instant,
    /// Whether the stream has delivered a message or ended.
    heard: bool,
    reopenings: Streak,
    /// The latest list. It is kept when the stream ends, so that a prompt reopening does not disturb the devices.
    list: Option<Arc<DeviceList>>,
}

pub struct Owner {
    monitor: Monitor<DevicePlugin>,
    watches: HashMap<Key, Watch>,
    streams_opened: u64,
    inventory: Inventory,
    refusals: Refusals,
    timers: Timers<Reminder>,
    inbox: Sender<Message>,
    pool: Pool,
    settings: Settings,
    events: Events,
    announce: Box<dyn Fn(Update) + Send>,
}

impl Owner {
    pub fn new(
        monitor: Monitor<DevicePlugin>,
        inbox: Sender<Message>,
        pool: Pool,
        settings: Settings,
        events: Events,
        announce: Box<dyn Fn(Update) + Send>,
    ) -> Self {
        Self {
            monitor,
            watches: HashMap::new(),
            streams_opened: 0,
            inventory: Inventory::default(),
            refusals: Refusals::default(),
            timers: Timers::default(),
            inbox,
            pool,
            settings,
            events,
            announce,
        }
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        loop {
            match self.monitor.next(messages, &self.timers.alarm()) {
                Turn::Changed(key) => self.follow_connection(&key),
                Turn::Message(message) => self.handle(message),
                Turn::Alarm => {
                    for reminder in self.timers.take_due() {
                        self.remind(reminder);
                    }
                }
            }
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Streamed(stream, StreamItem::Message(encoded)) => self.decode(stream, encoded),
            Message::Streamed(stream, StreamItem::End(end)) => self.note_end(stream, end),
            Message::Decoded(stream, decoded, _applied) => self.note_list(&stream, decoded),
            Message::Refused(call) => {
                if let Some(event) = self.refusals.note(*call) {
                    self.events.emit(event);
                }
            }
            Message::Accepted(key) => self.refusals.note_accepted(&key),
            Message::Remember(name) => {
                let expires_at = Instant::now() + self.settings.grace_period;
                self.inventory.remember(&name, expires_at);
                self.send_update(&name);
            }
            Message::LetExpire(name, expires_at) => {
                self.timers.set(expires_at, Reminder::Expire(name, expires_at))
            }
            Message::Refusals(reply) => tell(&reply, self.refusals.recent()),
            Message::Resources(reply) => tell(&reply, self.inventory.resources()),
            Message::Ping(reply) => tell(&reply, ()),
        }
    }

    fn remind(&mut self, reminder: Reminder) {
        match reminder {
            Reminder::Reopen(stream) => {
                if self.current(&stream).is_some() {
                    self.open_stream(&stream.key);
                }
            }
            Reminder::FirstListDue(stream) => {
                if self.current(&stream).is_some_and(|watch| !watch.heard) {
                    let waited = humantime::format_duration(self.settings.greeting_timeout);
                    let error =
                        format!("ListAndWatch sent no device list within {waited}; check the plugin's log");
                    self.fail(&stream.key, error, None);
                }
            }
            Reminder::Expire(name, expires_at) => self.expire(&name, expires_at),
        }
    }

    fn expire(&mut self, name: &str, expires_at: Instant) {
        if let Some(event) = self.inventory.expire(name, expires_at) {
            self.events.emit(event);
            self.send_update(name);
        }
    }

    /// Returns the plugin's watch, unless a later stream has replaced this one.
    fn current(&mut self, stream: &StreamId) -> Option<&mut Watch> {
        self.watches.get_mut(&stream.key).filter(|watch| watch.stream == stream.number)
    }

    fn follow_connection(&mut self, key: &Key) {
        match self.monitor.connection(key) {
            None => drop(self.watches.remove(key)),
            Some((ticket, _)) if self.watches.get(key).is_some_and(|watch| watch.connection == ticket) => {}
            Some((connection, _)) => {
                // A successor at the same endpoint inherits the list until it sends its own.
                let list = self.watches.remove(key).and_then(|predecessor| predecessor.list);
                if list.is_some() {
                    self.monitor.set_readiness(key, Readiness::Ready);
                }
                let watch = Watch {
                    connection,
                    stream: 0,
                    opened_at: Instant::now(),
                    heard: false,
                    reopenings: Streak::default(),
                    list,
                };
                self.watches.insert(key.clone(), watch);
                self.open_stream(key);
            }
        }
        self.publish(&key.name);
    }

    fn open_stream(&mut self, key: &Key) {
        let Some((_, connection)) = self.monitor.connection(key) else { return };
        let Some(watch) = self.watches.get_mut(key) else { return };
        self.streams_opened += 1;
        watch.stream = self.streams_opened;
        watch.opened_at = Instant::now();
        watch.heard = false;
        let stream = StreamId { key: key.clone(), number: watch.stream };
        self.timers
            .set(watch.opened_at + self.settings.greeting_timeout, Reminder::FirstListDue(stream.clone()));
        let inbox = self.inbox.clone();
        let deliver = move |item| tell(&inbox, Message::Streamed(stream.clone(), item));
        connection.subscribe(&LIST_AND_WATCH, &Empty::new(), deliver);
    }

    fn decode(&self, stream: StreamId, encoded: Unacknowledged) {
        let inbox = self.inbox.clone();
        self.pool.run(
            move || {
                let decoded = DeviceList::decode(&encoded.bytes).map_err(|error| Invalid(error.to_string()));
                (decoded, Some(encoded))
            },
            move |result| {
                let (decoded, encoded) =
                    result.unwrap_or_else(|cause| (Err(Invalid(cause.to_string())), None));
                tell(&inbox, Message::Decoded(stream, decoded, encoded));
            },
        );
    }

    fn note_list(&mut self, stream: &StreamId, decoded: Result<DeviceList, Invalid>) {
        let Some(watch) = self.current(stream) else { return };
        watch.heard = true;
        match decoded {
            Ok(list) => {
                watch.list = Some(Arc::new(list));
                self.monitor.set_readiness(&stream.key, Readiness::Ready);
                self.publish(&stream.key.name);
            }
            Err(error) => self.fail(&stream.key, error.to_string(), None),
        }
    }

    fn note_end(&mut self, stream: StreamId, end: Result<(), CallError>) {
        let Some(watch) = self.current(&stream) else { return };
        watch.heard = true;
        let wait = watch.reopenings.next_wait(REOPEN, Some(watch.opened_at));
        if wait.is_zero() {
            return self.open_stream(&stream.key);
        }
        let error = match end {
            Ok(()) => "the plugin keeps ending its ListAndWatch stream; check its log".to_owned(),
            Err(error) if error.has_code(Code::RESOURCE_EXHAUSTED) => format!(
                "{error}; a device list may take up to {} MiB, so configure the plugin to offer fewer devices",
                Connection::MAX_PLUGIN_MESSAGE >> 20
            ),
            Err(error) => format!("{error}; check the plugin's log"),
        };
        let retry_at = Instant::now() + wait;
        self.fail(&stream.key, error, Some(retry_at));
        self.timers.set(retry_at, Reminder::Reopen(stream));
    }

    fn fail(&mut self, key: &Key, error: String, retry_at: Option<Instant>) {
        if let Some(watch) = self.watches.get_mut(key) {
            watch.list = None;
        }
        self.monitor.set_readiness(key, Readiness::Failing { error, retry_at });
        self.publish(&key.name);
    }

    fn publish(&mut self, name: &str) {
        let expires_at = Instant::now() + self.settings.grace_period;
        let events = match self.monitor.active(name).and_then(|key| self.watches.get(key)?.list.as_ref()) {
            Some(list) => self.inventory.offer(name, list),
            None => {
                let Some(events) = self.inventory.withdraw(name, expires_at) else { return };
                events
            }
        };
        for event in events {
            self.events.emit(event);
        }
        self.send_update(name);
    }

    fn send_update(&self, name: &str) {
        let resource = self.inventory.get(name).cloned();
        let allocator = self.monitor.active(name).and_then(|key| {
            let (_, connection) = self.monitor.connection(key)?;
            Some(Allocator {
                resource: name.into(),
                connection: connection.clone(),
                options: *self.monitor.details(key)?,
            })
        });
        (self.announce)(Update { name: name.to_owned(), resource, allocator });
    }
}
