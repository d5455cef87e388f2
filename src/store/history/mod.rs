//! What has happened on this machine: the grants that have ended, the latest events, and each user's recent use.
//!
//! It is a file of its own beside the store. So its size costs a start, a commit and a backup nothing, and damage to
//! it stops no grant.
//!
//! Invariant: a grant that has ended is in the store's [`Table::Ended`] until this file has it durably.

mod bounds;
mod owner;
mod queries;
mod schema;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use crossbeam_channel::{Sender, unbounded};
use serde::{Deserialize, Serialize};

use super::{Contents, Store, Table};
use crate::base::threads::{Probe, ask, spawn_named, tell};
use crate::base::timestamp::Timestamp;
use crate::views::{HoldView, UsageView};
use owner::{Message, Owner};
use queries::Totals;

pub use bounds::Bounds;
pub use queries::Filter;

const FILE_NAME: &str = "history.db";

/// One grant, as the history has it or will have it.
#[derive(Clone, Serialize, Deserialize)]
pub struct HistoryRow {
    pub id: u64,
    pub hold: HoldView,
}

impl HistoryRow {
    /// Those that have ended, and that the file may lack.
    pub fn read_all(contents: &Contents) -> Result<Vec<Self>> {
        contents.records(Table::Ended, |record| serde_json::from_str(record))
    }
}

/// How much one user has lately used of one resource, as the queue weighs it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RecentUse {
    pub uid: u32,
    pub resource: String,
    pub device_seconds: f64,
    pub at: Timestamp,
}

/// What the file held when the daemon started.
#[derive(Default)]
pub struct Past {
    /// As JSON, with the oldest first.
    pub events: Vec<Arc<str>>,
    pub recent_use: Vec<RecentUse>,
    /// When the previous daemon was last known to run.
    pub last_alive: Option<Timestamp>,
}

/// A handle to the thread that writes the file.
#[derive(Clone)]
pub struct History {
    owner: Sender<Message>,
    file: Arc<PathBuf>,
}

impl History {
    /// A file that cannot be opened is left as it is, and [`Self::problem`] says so.
    pub fn start(
        dir: &Path,
        bounds: Bounds,
        store: Store,
        ended: Vec<HistoryRow>,
    ) -> io::Result<(Self, Past)> {
        let file = dir.join(FILE_NAME);
        let (owner, past) = Owner::new(file.clone(), bounds, store, ended);
        let (inbox, messages) = unbounded();
        spawn_named("history", move || owner.run(&messages))?;
        Ok((Self { owner: inbox, file: Arc::new(file) }, past))
    }

    pub fn probe(&self) -> Probe {
        Probe::new("history", &self.owner, Message::Ping)
    }

    /// Call it once the store has the grant among those that have ended.
    pub fn add_grant(&self, grant: HistoryRow) {
        tell(&self.owner, Message::Grant(Box::new(grant)));
    }

    /// Each is JSON.
    pub fn add_events(&self, events: Vec<Arc<str>>) {
        tell(&self.owner, Message::Events(events));
    }

    /// Replaces the recent use of all users.
    pub fn note_recent_use(&self, all: Vec<RecentUse>) {
        tell(&self.owner, Message::RecentUse(all));
    }

    /// Writes what it has been given so far. Returns the problem, if any, that keeps it from doing so.
    pub fn problem(&self) -> Option<String> {
        ask("history", &self.owner, Message::Flush).unwrap_or_else(|silence| Some(silence.to_string()))
    }

    /// The `current` grants that the filter takes, and then up to `count` that have ended, with the latest first.
    /// `before` is the number at which the previous page has ended.
    pub fn page(
        &self,
        filter: &Filter,
        current: Vec<HistoryRow>,
        before: Option<i64>,
        count: usize,
    ) -> Result<Vec<HoldView>> {
        self.read(|file| {
            let mut holds = queries::not_added(file, current)?;
            holds.retain(|hold| filter.takes(hold));
            holds.sort_by_key(|hold| std::cmp::Reverse(hold.since));
            holds.extend(queries::page(file, filter, before, count)?);
            Ok(holds)
        })
    }

    /// Sums the device-hours of the `current` grants and of those that have ended.
    pub fn usage(&self, filter: Filter, current: Vec<HistoryRow>) -> Result<Vec<UsageView>> {
        self.read(|file| {
            let mut totals = Totals::new(filter);
            let now = Timestamp::now();
            for hold in queries::not_added(file, current)? {
                totals.add_current(&hold, now);
            }
            queries::usage(file, totals)
        })
    }

    /// It must come before the store is closed.
    pub fn close(&self) {
        let _ = ask("history", &self.owner, Message::Close);
    }

    /// A query has a connection of its own on the caller's thread, so a long one delays no write.
    fn read<T>(&self, query: impl FnOnce(&rusqlite::Connection) -> Result<T>) -> Result<T> {
        if let Some(problem) = self.problem() {
            return Err(anyhow!(problem));
        }
        let result = schema::open_to_read(&self.file).and_then(|mut file| query(&*file.transaction()?));
        result.map_err(|cause| anyhow!(schema::explain(&self.file, &cause)))
    }
}
