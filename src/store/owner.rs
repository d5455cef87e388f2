//! The store's thread. It commits, mirrors each commit, and folds the write-ahead log into the store.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use crossbeam_channel::{Receiver, Sender, at, never, select};
use rusqlite::{Connection, ErrorCode};

use super::Mirror;
use super::guard::{Guard, ReadAll};
use super::schema::{BUSY_PATIENCE, KEEP_LOG};
use super::tables::{self, Change, Contents, Table};
use crate::base::threads::tell;

/// How long a change may stay only in the log. It is short, because SQLite treats a damaged or missing log as
/// empty.
const FOLD_DELAY: Duration = Duration::from_secs(1);

pub enum Message {
    Commit(Change, Option<Sender<Result<()>>>),
    /// It outlasts a crash of the daemon, but perhaps not a power cut.
    CommitUnsynced(Change, Sender<Result<()>>),
    Defer(Table, Vec<(String, Option<String>)>),
    Problem(Sender<Option<String>>),
    Ping(Sender<()>),
    Close(Sender<()>),
}

pub struct Owner {
    file: PathBuf,
    store: Connection,
    guard: Guard,
    mirror: Mirror,
    /// The records for the next commit that succeeds, by table and name.
    deferred: BTreeMap<Table, BTreeMap<String, Option<String>>>,
    /// Set while there are changes that the store's own file lacks, or the mirror is behind.
    fold_due: Option<Instant>,
    /// Whether the latest commit has failed.
    is_failing: bool,
}

impl Owner {
    pub fn new(file: PathBuf, store: Connection, mut mirror: Mirror, read_all: ReadAll) -> Result<Self> {
        let (latest_commit, _) = Contents(&store).commits()?;
        let guard = Guard::new(&file, latest_commit, read_all)?;
        mirror.rebuild(&Contents(&store));
        Ok(Self {
            file,
            store,
            guard,
            mirror,
            deferred: BTreeMap::new(),
            fold_due: Some(Instant::now() + FOLD_DELAY),
            is_failing: false,
        })
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        loop {
            let message = select! {
                recv(messages) -> message => message,
                recv(self.fold_due.map_or_else(never, at)) -> _ => {
                    self.fold();
                    continue;
                }
            };
            match message {
                Ok(Message::Commit(change, Some(reply))) => tell(&reply, self.commit(Some(change))),
                Ok(Message::Commit(change, None)) => {
                    let was_failing = self.is_failing;
                    if let Err(error) = self.commit(Some(change))
                        && !was_failing
                    {
                        log::warn!("cannot store the list of resources: {error}");
                    }
                }
                Ok(Message::CommitUnsynced(change, reply)) => tell(&reply, self.commit_unsynced(change)),
                Ok(Message::Defer(table, records)) => {
                    self.deferred.entry(table).or_default().extend(records);
                    self.fold_due.get_or_insert_with(|| Instant::now() + FOLD_DELAY);
                }
                Ok(Message::Problem(reply)) => tell(&reply, self.problem()),
                Ok(Message::Ping(reply)) => tell(&reply, ()),
                Ok(Message::Close(closed)) => {
                    self.close();
                    return tell(&closed, ());
                }
                Err(_) => return,
            }
        }
    }

    /// Commits the deferred records, and the change with them.
    fn commit(&mut self, change: Option<Change>) -> Result<()> {
        self.is_failing = true;
        self.guard.check()?;
        self.fold_due.get_or_insert_with(|| Instant::now() + FOLD_DELAY);
        let deferred = self
            .deferred
            .iter()
            .map(|(table, records)| Change::Write(*table, records.clone().into_iter().collect()));
        let changes: Vec<_> = deferred.chain(change).collect();
        let number = fastrand::i64(..);
        let result = tables::commit(&self.store, &changes, number);
        self.guard.note_own_write(result.is_ok().then_some(number));
        result.map_err(|cause| self.explain(&cause))?;
        self.is_failing = false;
        self.deferred.clear();
        self.mirror.follow(&changes, number);
        Ok(())
    }

    /// The next commit or fold syncs the log, and so this change too.
    fn commit_unsynced(&mut self, change: Change) -> Result<()> {
        self.store.pragma_update(None, "synchronous", "NORMAL")?;
        let result = self.commit(Some(change));
        self.store.pragma_update(None, "synchronous", "FULL")?;
        result
    }

    /// Returns whether nothing is left deferred.
    fn commit_deferred(&mut self) -> bool {
        self.deferred.is_empty() || self.commit(None).is_ok()
    }

    fn explain(&self, cause: &rusqlite::Error) -> anyhow::Error {
        let advice = match cause.sqlite_error_code() {
            Some(ErrorCode::DiskFull) => "free some space there, and try again",
            Some(ErrorCode::DatabaseBusy) => "close the other program that writes to it, and try again",
            _ => "check its disk and the daemon's log",
        };
        anyhow!("cannot write to {}: {cause}; {advice}", self.file.display())
    }

    fn problem(&mut self) -> Option<String> {
        // Only a commit shows whether the cause of a failure has passed.
        let result = if self.is_failing { self.commit(None) } else { self.guard.check() };
        result.err().map(|error| error.to_string()).or_else(|| self.mirror.problem())
    }

    /// Folds the log into the store. If a reader, such as a backup, or a full disk prevents that, it schedules
    /// a retry.
    fn fold(&mut self) {
        let is_committed = self.commit_deferred();
        let is_folded = self.guard.check().is_ok() && self.checkpoint().unwrap_or(false);
        if self.mirror.problem().is_some() && is_folded {
            self.mirror.rebuild(&Contents(&self.store));
        }
        let is_done = is_committed && is_folded && self.mirror.problem().is_none();
        self.fold_due = (!is_done).then(|| Instant::now() + FOLD_DELAY);
    }

    fn checkpoint(&mut self) -> rusqlite::Result<bool> {
        // Waiting for a reader would hold up every commit.
        self.store.busy_timeout(Duration::ZERO)?;
        let is_blocked =
            self.store.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get::<_, bool>(0));
        self.guard.note_own_write(None);
        self.store.busy_timeout(BUSY_PATIENCE)?;
        Ok(!is_blocked?)
    }

    fn close(mut self) {
        self.commit_deferred();
        // If the store's file was replaced or damaged, keep SQLite from folding the log into it on closing.
        if self.guard.check().is_err() {
            let _ = self.store.set_db_config(KEEP_LOG, true);
        }
    }
}
