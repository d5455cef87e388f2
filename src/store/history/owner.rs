//! The history's thread. It gathers what comes within a moment into one commit, and keeps the file within its bounds.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use crossbeam_channel::{Receiver, Sender, select};
use rusqlite::{Connection, OptionalExtension};
use serde::de::DeserializeOwned;

use super::{Bounds, HistoryRow, Past, RecentUse, queries, schema};
use crate::base::threads::{alarm, earliest, tell};
use crate::base::timestamp::Timestamp;
use crate::store::{Store, Table};

/// It is long enough for the request that has caused the write to be answered first.
const WRITE_DELAY: Duration = Duration::from_millis(20);
const SYNC_DELAY: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_secs(5);
/// While the file cannot be written, further grants wait in the store alone. The next start finds them there.
const MAX_UNWRITTEN_GRANTS: usize = 65_536;

const RECENT_USE: &str = "recent-use";
const LAST_ALIVE: &str = "last-alive";

pub enum Message {
    Grant(Box<HistoryRow>),
    Events(Vec<Arc<str>>),
    RecentUse(Vec<RecentUse>),
    Flush(Sender<Option<String>>),
    Ping(Sender<()>),
    Close(Sender<()>),
}

#[derive(Default)]
struct Unwritten {
    grants: Vec<HistoryRow>,
    events: VecDeque<Arc<str>>,
    recent_use: Option<Vec<RecentUse>>,
}

pub struct Owner {
    file: PathBuf,
    bounds: Bounds,
    store: Store,
    /// It is unset after a failure, so that the next attempt opens whatever is at the path by then.
    connection: Option<Connection>,
    problem: Option<String>,
    unwritten: Unwritten,
    write_due: Option<Instant>,
    /// The IDs of the grants that are written, and that a power cut could still take out of the file.
    unsynced: Vec<u64>,
    sync_due: Option<Instant>,
}

impl Owner {
    pub fn new(file: PathBuf, bounds: Bounds, store: Store, mut ended: Vec<HistoryRow>) -> (Self, Past) {
        ended.sort_by_key(|grant| grant.hold.until);
        let mut owner = Self {
            file,
            bounds,
            store,
            connection: None,
            problem: None,
            unwritten: Unwritten { grants: ended, ..Unwritten::default() },
            write_due: Some(Instant::now() + WRITE_DELAY),
            unsynced: Vec::new(),
            sync_due: None,
        };
        let past = owner.with_file(|_, history| read_past(history)).unwrap_or_default();
        (owner, past)
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        loop {
            // A steady stream of messages must not put these off.
            let now = Instant::now();
            if self.write_due.is_some_and(|due| due <= now) {
                self.write();
            }
            if self.sync_due.is_some_and(|due| due <= now) {
                self.sync();
            }
            let message = select! {
                recv(messages) -> message => message,
                recv(alarm(earliest(self.write_due, self.sync_due))) -> _ => continue,
            };
            match message {
                Ok(Message::Grant(grant)) if self.unwritten.grants.len() < MAX_UNWRITTEN_GRANTS => {
                    self.soon().grants.push(*grant);
                }
                Ok(Message::Grant(_)) => {}
                Ok(Message::Events(events)) => {
                    let unwritten = &mut self.unwritten.events;
                    unwritten.extend(events);
                    unwritten.drain(..unwritten.len().saturating_sub(self.bounds.events));
                    // The journal has gathered them already. After a failure they wait for the next attempt.
                    if self.problem.is_none() {
                        self.write_due = Some(Instant::now());
                    }
                    self.soon();
                }
                Ok(Message::RecentUse(all)) => self.soon().recent_use = Some(all),
                Ok(Message::Flush(reply)) => {
                    if self.write_due.is_some() {
                        self.write();
                    }
                    tell(&reply, self.problem.clone());
                }
                Ok(Message::Ping(reply)) => tell(&reply, ()),
                Ok(Message::Close(closed)) => {
                    self.write();
                    self.sync();
                    drop(self);
                    return tell(&closed, ());
                }
                Err(_) => return,
            }
        }
    }

    /// Whatever is put in the result is written in a moment.
    fn soon(&mut self) -> &mut Unwritten {
        self.write_due.get_or_insert_with(|| Instant::now() + WRITE_DELAY);
        &mut self.unwritten
    }

    /// Returns `None` after a failure, which it notes as the problem.
    fn with_file<T>(&mut self, work: impl FnOnce(&Self, &Connection) -> Result<T>) -> Option<T> {
        // SQLite would go on writing to a file that has been deleted.
        let open = self.connection.take().filter(|_| self.file.exists());
        let opened = open.map_or_else(|| schema::open_to_write(&self.file), Ok);
        match opened.and_then(|history| Ok((work(self, &history)?, history))) {
            Ok((result, history)) => {
                self.connection = Some(history);
                self.problem = None;
                Some(result)
            }
            Err(cause) => {
                self.problem = Some(schema::explain(&self.file, &cause));
                self.write_due = Some(Instant::now() + RETRY_DELAY);
                None
            }
        }
    }

    fn write(&mut self) {
        let Some(has_more_to_delete) = self.with_file(Self::commit) else { return };
        let written = std::mem::take(&mut self.unwritten);
        self.write_due = has_more_to_delete.then(|| Instant::now() + WRITE_DELAY);
        self.unsynced.extend(written.grants.iter().map(|grant| grant.id));
        self.sync_due.get_or_insert_with(|| Instant::now() + SYNC_DELAY);
    }

    /// Returns whether the file still has more grants than its bound.
    fn commit(&self, history: &Connection) -> Result<bool> {
        let transaction = history.unchecked_transaction()?;
        for grant in &self.unwritten.grants {
            queries::add(history, grant)?;
        }
        for event in &self.unwritten.events {
            history.prepare_cached("INSERT INTO events (record) VALUES (?)")?.execute([event])?;
        }
        if let Some(all) = &self.unwritten.recent_use {
            set_fact(history, RECENT_USE, all)?;
        }
        set_fact(history, LAST_ALIVE, &Timestamp::now())?;
        let has_more_to_delete = self.bounds.enforce(history)?;
        transaction.commit()?;
        Ok(has_more_to_delete)
    }

    /// Makes the file durable, and then takes the grants that it has out of the store.
    fn sync(&mut self) {
        self.sync_due = None;
        let checkpoint = |_: &Self, history: &Connection| {
            let (in_log, copied): (i64, i64) =
                history
                    .query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |row| Ok((row.get(1)?, row.get(2)?)))?;
            // The cached pages would otherwise stay for as long as the daemon is idle.
            history.release_memory()?;
            Ok(in_log == copied)
        };
        // A query that is under way can keep a checkpoint from being whole.
        if self.problem.is_some() || self.with_file(checkpoint) != Some(true) {
            self.sync_due = Some(Instant::now() + SYNC_DELAY);
        } else if !self.unsynced.is_empty() {
            self.store.write_later(
                Table::Ended,
                self.unsynced.drain(..).map(|id| (id.to_string(), None)).collect(),
            );
        }
    }
}

fn read_past(history: &Connection) -> Result<Past> {
    let mut select = history.prepare("SELECT record FROM events ORDER BY number")?;
    let events: Vec<Arc<str>> = select.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?;
    for event in &events {
        ensure!(serde_json::from_str::<serde::de::IgnoredAny>(event).is_ok(), "an event in it is damaged");
    }
    Ok(Past {
        events,
        recent_use: fact(history, RECENT_USE)?.unwrap_or_default(),
        last_alive: fact(history, LAST_ALIVE)?,
    })
}

fn fact<T: DeserializeOwned>(history: &Connection, name: &str) -> Result<Option<T>> {
    let record: Option<String> =
        history.query_row("SELECT record FROM facts WHERE name = ?", [name], |row| row.get(0)).optional()?;
    Ok(record.map(|record| serde_json::from_str(&record)).transpose()?)
}

fn set_fact(history: &Connection, name: &str, value: &impl serde::Serialize) -> Result<()> {
    let mut upsert = history
        .prepare_cached("INSERT INTO facts VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET record = ?2")?;
    upsert.execute((name, serde_json::to_string(value)?))?;
    Ok(())
}
