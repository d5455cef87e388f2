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

/// The most requests that share one commit.
const MAX_SHARED: usize = 256;

/// A change that is to be committed.
pub struct Request {
    pub change: Change,
    /// Without this, the change outlasts a crash of the daemon, but perhaps not a power cut.
    pub needs_sync: bool,
    /// If it is unset, a failure is logged.
    pub reply: Option<Sender<Result<()>>>,
}

pub enum Message {
    Commit(Request),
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
        // This is the message that has ended the latest batch of requests.
        let mut next = None;
        loop {
            let message = match next.take() {
                Some(message) => Ok(message),
                None => select! {
                    recv(messages) -> message => message,
                    recv(self.fold_due.map_or_else(never, at)) -> _ => {
                        self.fold();
                        continue;
                    }
                },
            };
            match message {
                Ok(Message::Commit(first)) => {
                    let mut requests = vec![first];
                    while next.is_none() && requests.len() < MAX_SHARED {
                        match messages.try_recv() {
                            Ok(Message::Commit(request)) => requests.push(request),
                            Ok(other) => next = Some(other),
                            Err(_) => break,
                        }
                    }
                    self.serve(requests);
                }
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

    /// The requests share one commit, and so one wait for the disk.
    fn serve(&mut self, requests: Vec<Request>) {
        let was_failing = self.is_failing;
        let changes: Vec<_> = requests.iter().map(|request| &request.change).collect();
        let result =
            if needs_sync(&requests) { self.commit(&changes) } else { self.commit_unsynced(&changes) };
        match (result, &requests[..]) {
            (Ok(()), _) => requests.iter().flat_map(|it| &it.reply).for_each(|reply| tell(reply, Ok(()))),
            (Err(error), [Request { reply: Some(reply), .. }]) => tell(reply, Err(error)),
            (Err(error), [_]) if !was_failing => log::warn!("a change is not stored: {error}"),
            (Err(_), [_]) => {}
            // Each gets a commit of its own, so that a change that cannot be made fails no other.
            (Err(_), _) => {
                self.is_failing = was_failing;
                requests.into_iter().for_each(|request| self.serve(vec![request]));
            }
        }
    }

    /// Commits the deferred records, and the changes with them.
    fn commit(&mut self, changes: &[&Change]) -> Result<()> {
        self.is_failing = true;
        self.guard.check()?;
        self.fold_due.get_or_insert_with(|| Instant::now() + FOLD_DELAY);
        let deferred: Vec<_> = self
            .deferred
            .iter()
            .map(|(table, records)| Change::Write(*table, records.clone().into_iter().collect()))
            .collect();
        let changes: Vec<_> = deferred.iter().chain(changes.iter().copied()).collect();
        let number = fastrand::i64(..);
        let result = tables::commit(&self.store, &changes, number);
        self.guard.note_own_write(result.is_ok().then_some(number));
        result.map_err(|cause| self.explain(&cause))?;
        self.is_failing = false;
        self.deferred.clear();
        self.mirror.follow(&changes, number);
        Ok(())
    }

    /// The next commit or fold syncs the log, and so these changes too.
    fn commit_unsynced(&mut self, changes: &[&Change]) -> Result<()> {
        self.store.pragma_update(None, "synchronous", "NORMAL")?;
        let result = self.commit(changes);
        self.store.pragma_update(None, "synchronous", "FULL")?;
        result
    }

    /// Returns whether nothing is left deferred.
    fn commit_deferred(&mut self) -> bool {
        self.deferred.is_empty() || self.commit(&[]).is_ok()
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
        let result = if self.is_failing { self.commit(&[]) } else { self.guard.check() };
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
        // The cached pages are of little use to a later commit, and would stay for as long as the daemon is idle.
        let _ = self.store.release_memory();
        self.mirror.release_memory();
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

fn needs_sync(batch: &[Request]) -> bool {
    batch.iter().any(|request| request.needs_sync)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use crossbeam_channel::{bounded, unbounded};

    use super::*;
    use crate::store::schema;

    /// Has an owner find all these messages in its inbox. Returns its store, and whether it took only one commit.
    fn serve_all(dir: &Path, waiting: impl IntoIterator<Item = Message>) -> (Connection, bool) {
        let file = dir.join("store.db");
        let (store, (first_commit, _)) =
            schema::open(&file, schema::MIGRATIONS, |store| Ok(Contents(store).commits()?)).unwrap();
        let owner = Owner::new(file.clone(), store, Mirror::new(dir, "boot"), Box::new(|_| Ok(())));
        let (inbox, messages) = unbounded();
        waiting.into_iter().for_each(|message| tell(&inbox, message));
        tell(&inbox, Message::Close(bounded(1).0));
        owner.unwrap().run(&messages);

        let reader = Connection::open(file).unwrap();
        let took_one_commit = Contents(&reader).commits().unwrap().1 == first_commit;
        (reader, took_one_commit)
    }

    /// Saves a grant for each device. Returns whether each has succeeded, and whether they took only one commit.
    fn save_together(devices: &[&str]) -> (Vec<bool>, bool) {
        let dir = tempfile::tempdir().unwrap();
        let (reply, results) = unbounded();
        let requests = devices.iter().enumerate().map(|(number, device)| {
            let holds = vec![("gpu".to_owned(), device.to_string())];
            let change = Change::SaveGrant { name: number.to_string(), record: "{}".to_owned(), holds };
            Message::Commit(Request { change, needs_sync: true, reply: Some(reply.clone()) })
        });
        let (reader, took_one_commit) = serve_all(dir.path(), requests);

        let successes: Vec<_> = results.try_iter().map(|result| result.is_ok()).collect();
        let stored = Contents(&reader).rows(Table::Grants).unwrap();
        assert_eq!(stored.len(), successes.iter().filter(|is_saved| **is_saved).count());
        (successes, took_one_commit)
    }

    fn row(name: &str, record: &str) -> Vec<(String, Option<String>)> {
        vec![(name.to_owned(), Some(record.to_owned()))]
    }

    fn write(name: &str, record: &str, needs_sync: bool) -> Request {
        Request { change: Change::Write(Table::Api, row(name, record)), needs_sync, reply: None }
    }

    #[test]
    fn a_batch_is_synced_if_any_of_its_requests_needs_that() {
        let cases = [([false, false], false), ([true, false], true), ([false, true], true)];
        for (wishes, expected) in cases {
            assert_eq!(needs_sync(&wishes.map(|wish| write("a", "1", wish))), expected, "{wishes:?}");
        }
    }

    #[test]
    fn a_deferred_record_replaces_one_whose_commit_was_asked_for_earlier() {
        let dir = tempfile::tempdir().unwrap();
        let waiting = [
            Message::Commit(write("a", "1", true)),
            Message::Defer(Table::Api, row("a", "2")),
            Message::Commit(write("b", "3", true)),
        ];
        let (reader, _) = serve_all(dir.path(), waiting);
        let stored = Contents(&reader).rows(Table::Api).unwrap();
        assert_eq!(stored, [("a".to_owned(), "2".to_owned()), ("b".to_owned(), "3".to_owned())]);
    }

    #[test]
    fn requests_that_wait_share_a_commit_and_fail_alone() {
        assert_eq!(save_together(&["a", "b", "c"]), (vec![true, true, true], true));
        assert_eq!(save_together(&["a", "a", "c"]), (vec![true, false, true], false));
    }
}
