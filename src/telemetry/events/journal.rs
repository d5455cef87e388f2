//! The thread that keeps recent events. Each reader tracks its own position, so a slow reader costs nothing.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, at, bounded, never, select, unbounded};

use super::recent::{KEPT, Page, Recent};
use super::repeats::Repeats;
use super::{Events, Record};
use crate::base::threads::{NoAnswer, Probe, alarm, ask, spawn_named, tell};

/// The events of this time are stored together, unless someone reads them sooner.
const STORE_DELAY: Duration = Duration::from_millis(100);
const FLUSH_PATIENCE: Duration = Duration::from_millis(500);

enum Message {
    Append(Arc<Record>),
    Read { from: u64, reply: Sender<Page> },
    WakeAt { position: u64, until: Instant, reply: Sender<()> },
    Ping(Sender<()>),
}

#[derive(Clone)]
pub struct Journal {
    inbox: Sender<Message>,
    subscriber: Sender<Arc<Record>>,
}

impl Journal {
    pub const KEPT: usize = KEPT;
    /// How long a read may wait for a new event.
    pub const LONGEST_WAIT: Duration = Duration::from_secs(20);

    /// `subscriber` gets every event, and must handle each without waiting for anything.
    /// `outlet` gets the events that are logged, except while it is full.
    /// `store` gets the events as JSON, and `earlier` has those that it got before the daemon's start.
    pub fn start(
        subscriber: Sender<Arc<Record>>,
        outlet: Sender<Arc<Record>>,
        earlier: Vec<Arc<str>>,
        store: impl Fn(Vec<Arc<str>>) + Send + 'static,
    ) -> io::Result<Self> {
        let (inbox, messages) = unbounded();
        let mut recent = Recent::default();
        earlier.into_iter().for_each(|json| recent.append(&json));
        spawn_named("events", move || keep(&messages, &outlet, recent, store))?;
        Ok(Self { inbox, subscriber })
    }

    pub(super) fn append(&self, record: Arc<Record>) {
        tell(&self.subscriber, record.clone());
        tell(&self.inbox, Message::Append(record));
    }

    pub fn probe(&self) -> Probe {
        Probe::new("events", &self.inbox, Message::Ping)
    }

    pub fn events(&self) -> Events {
        Events(Some(self.clone()))
    }

    /// The events from position `from` on. Positions begin at 1, and 0 means the oldest event kept.
    pub fn read(&self, from: u64) -> Result<Page, NoAnswer> {
        ask("events", &self.inbox, |reply| Message::Read { from, reply })
    }

    /// Returns once all events so far have been passed on to be stored, unless the journal is stuck on a log that
    /// nobody reads.
    pub fn flush(&self) {
        let (reply, passed_on) = bounded(1);
        tell(&self.inbox, Message::Read { from: u64::MAX, reply });
        let _ = passed_on.recv_timeout(FLUSH_PATIENCE);
    }

    /// Returns once the event at `position` has happened, or after [`Self::LONGEST_WAIT`].
    pub fn wait_for(&self, position: u64) {
        // The owner wakes us by dropping `reply`.
        let (reply, woken) = bounded(0);
        let until = Instant::now() + Self::LONGEST_WAIT;
        tell(&self.inbox, Message::WakeAt { position, until, reply });
        let _ = woken.recv_deadline(until);
    }
}

fn keep(
    inbox: &Receiver<Message>,
    outlet: &Sender<Arc<Record>>,
    mut recent: Recent,
    store: impl Fn(Vec<Arc<str>>),
) {
    let mut repeats = Repeats::default();
    let mut sleepers: Vec<(Instant, Sender<()>)> = Vec::new();
    let mut unstored = Vec::new();
    let mut store_due = None;
    loop {
        if store_due.take_if(|due| *due <= Instant::now()).is_some() {
            store(std::mem::take(&mut unstored));
        }
        let message = select! {
            recv(alarm(store_due)) -> _ => continue,
            recv(inbox) -> message => message,
            recv(repeats.period_ends().map_or_else(never, at)) -> _ => {
                for (event, count) in repeats.end_period(Instant::now()) {
                    log::log!(event.level(), "{event} (the latest of {count} like it in the past minute)");
                    let _ = outlet.try_send(Arc::new(event.into()));
                }
                continue;
            }
        };
        match message {
            Ok(Message::Append(record)) => {
                if repeats.admit(&record.event, Instant::now()) {
                    super::log(&record.event);
                    let _ = outlet.try_send(record.clone());
                } else {
                    log::debug!("{}", record.event);
                }
                let json = record.to_json();
                unstored.push(json.clone());
                store_due.get_or_insert_with(|| Instant::now() + STORE_DELAY);
                recent.append(&json);
                sleepers.clear();
            }
            Ok(Message::Read { from, reply }) => {
                if store_due.take().is_some() {
                    store(std::mem::take(&mut unstored));
                }
                tell(&reply, recent.read(from));
            }
            Ok(Message::WakeAt { position, until, reply }) if position >= recent.next() => {
                sleepers.retain(|(until, _)| *until > Instant::now());
                sleepers.push((until, reply));
            }
            Ok(Message::WakeAt { .. }) => {}
            Ok(Message::Ping(reply)) => tell(&reply, ()),
            Err(_) => return,
        }
    }
}
