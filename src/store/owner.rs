//! The store's thread. It commits, mirrors each commit, and folds the write-ahead log into the store.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use crossbeam_channel::{Receiver, Sender, at, never, select};
use rusqlite::{Connection, ErrorCode};

use super::guard::{Guard, ReadAll};
use super::schema::{BUSY_PATIENCE, KEEP_LOG};
use super::tables::{self, Change, Contents};
use super::{Durability, Mirror};
use crate::base::threads::tell;

/// How long a change may stay only in the log. It is short, because SQLite treats a damaged or missing log as
/// empty.
const FOLD_DELAY: Duration = Duration::from_secs(1);

pub enum Message {
    Commit(Change, Durability, Option<Sender<Result<()>>>),
    Problem(Sender<Option<String>>),
    Ping(Sender<()>),
    Close(Sender<()>),
}

pub struct Owner {
    file: PathBuf,
    store: Connection,
    guard: Guard,
    mirror: Mirror,
    /// The numbers of the latest commits of the store and of the mirror.
    latest_commit: i64,
    mirrored_commit: i64,
    /// The changes between those two.
    unmirrored: Vec<Change>,
    /// Set while the log has changes that the store's own file lacks, or the mirror is behind.
    fold_due: Option<Instant>,
    /// Whether the latest commit has failed.
    is_failing: bool,
    /// What the connection is set to.
    durability: Durability,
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
            latest_commit,
            mirrored_commit: latest_commit,
            unmirrored: Vec::new(),
            fold_due: Some(Instant::now() + FOLD_DELAY),
            is_failing: false,
            durability: Durability::PowerLoss,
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
                Ok(Message::Commit(change, durability, Some(reply))) => {
                    tell(&reply, self.commit(vec![change], durability))
                }
                Ok(Message::Commit(change, durability, None)) => {
                    let was_failing = self.is_failing;
                    if let Err(error) = self.commit(vec![change], durability)
                        && !was_failing
                    {
                        log::warn!("cannot store the list of resources: {error}");
                    }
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

    fn commit(&mut self, changes: Vec<Change>, durability: Durability) -> Result<()> {
        self.is_failing = true;
        self.guard.check()?;
        self.fold_due.get_or_insert_with(|| Instant::now() + FOLD_DELAY);
        let number = fastrand::i64(..);
        let result = self
            .set_durability(durability)
            .and_then(|()| tables::commit(&self.store, &changes, number, self.mirrored_commit));
        self.guard.note_own_write(result.is_ok().then_some(number));
        result.map_err(|cause| self.explain(&cause))?;
        self.is_failing = false;
        self.latest_commit = number;
        self.unmirrored.extend(changes);
        // Nothing starts to run on the word of another commit, so the mirror can take those later.
        if durability == Durability::PowerLoss {
            self.update_mirror();
        }
        Ok(())
    }

    fn update_mirror(&mut self) {
        if self.mirrored_commit != self.latest_commit {
            self.mirror.follow(&std::mem::take(&mut self.unmirrored), self.latest_commit);
            self.mirrored_commit = self.latest_commit;
        }
    }

    fn set_durability(&mut self, durability: Durability) -> rusqlite::Result<()> {
        if durability != self.durability {
            // With a write-ahead log, NORMAL syncs only when the log is folded into the store.
            let level = if durability == Durability::Crash { "NORMAL" } else { "FULL" };
            self.store.pragma_update(None, "synchronous", level)?;
            self.durability = durability;
        }
        Ok(())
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
        let result =
            if self.is_failing { self.commit(Vec::new(), Durability::PowerLoss) } else { self.guard.check() };
        result.err().map(|error| error.to_string()).or_else(|| self.mirror.problem())
    }

    /// Folds the log into the store. If a reader, such as a backup, or a full disk prevents that, it schedules
    /// a retry.
    fn fold(&mut self) {
        self.update_mirror();
        let is_folded = self.guard.check().is_ok() && self.checkpoint().unwrap_or(false);
        if self.mirror.problem().is_some() && is_folded {
            self.mirror.rebuild(&Contents(&self.store));
        }
        let is_done = is_folded && self.mirror.problem().is_none();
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
        self.update_mirror();
        // If the store's file was replaced or damaged, keep SQLite from folding the log into it on closing.
        if self.guard.check().is_err() {
            let _ = self.store.set_db_config(KEEP_LOG, true);
        }
    }
}
