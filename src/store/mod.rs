//! What must outlive the daemon, in SQLite. One thread makes every commit.

mod backup;
mod guard;
pub mod history;
mod mirror;
mod owner;
mod schema;
mod tables;

use std::path::Path;

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use rusqlite::Connection;

use crate::base::threads::{Probe, ask, spawn_named, tell};
use owner::{Message, Owner, Request};

pub use backup::{StagedBackup, back_up};
pub use mirror::Mirror;
pub use tables::{Change, Contents, Table};

const FILE_NAME: &str = "nodeplug.db";

const STOPPING: &str = "the daemon is stopping; try again once it has started";

/// How far a change has come when the call that saves it returns.
#[derive(Clone, Copy)]
pub enum WaitUntil {
    /// The change outlasts a power cut.
    Synced,
    /// The change outlasts a crash of the daemon, which is enough if it means nothing after a reboot.
    Written,
    /// The change is committed before any later one. A failure is not reported.
    Queued,
}

/// Takes a store that is out of date, and the mirror, which knows what this machine has done since. Returns the
/// changes to the store that keep whatever is in use from being handed out again.
pub type CatchUp = fn(&Contents, &Contents) -> Result<Vec<Change>>;

#[derive(Clone)]
pub struct Store(Sender<Message>);

impl Store {
    /// Opens the store in `dir`, or creates one. A store that cannot be read whole is left as it is.
    pub fn open<T>(
        dir: &Path,
        mirror: Mirror,
        catch_up: CatchUp,
        read: impl Fn(Contents) -> Result<T> + Send + 'static,
    ) -> Result<(Self, T)> {
        let file = dir.join(FILE_NAME);
        let read_up_to_date = |store: &Connection| {
            if let Some(newer) = mirror.open_if_ahead_of(&Contents(store))? {
                let changes = catch_up(&Contents(store), &Contents(&newer))?;
                tables::commit(store, &Vec::from_iter(&changes), fastrand::i64(..))?;
                log::warn!(
                    "{} is not the store that the daemon last used; what is still in use was added to it",
                    file.display()
                );
            }
            read(Contents(store))
        };
        let (connection, contents) = schema::open(&file, schema::MIGRATIONS, read_up_to_date)?;
        let owner = Owner::new(file, connection, mirror, Box::new(move |contents| read(contents).map(drop)))?;
        let (inbox, messages) = unbounded();
        spawn_named("store", move || owner.run(&messages)).context("cannot start the store's thread")?;
        Ok((Self(inbox), contents))
    }

    pub fn probe(&self) -> Probe {
        Probe::new("store", &self.0, Message::Ping)
    }

    /// Returns the problem, if any, that keeps changes from being stored or from being safe.
    pub fn problem(&self) -> Option<String> {
        ask("store", &self.0, Message::Problem).unwrap_or_else(|silence| Some(silence.to_string()))
    }

    /// Saves a grant. It fails if another grant holds one of the devices.
    pub fn save_grant(
        &self,
        name: &str,
        record: String,
        holds: Vec<(String, String)>,
        wait: WaitUntil,
    ) -> Result<()> {
        self.commit_until(wait, Change::SaveGrant { name: name.to_owned(), record, holds })
    }

    fn commit_until(&self, wait: WaitUntil, change: Change) -> Result<()> {
        match wait {
            WaitUntil::Synced => self.commit(change),
            WaitUntil::Written => self.request(change, false).recv().context(STOPPING)?,
            WaitUntil::Queued => {
                drop(self.begin(change));
                Ok(())
            }
        }
    }

    /// `ended` is what the history is to have of the grant. It is stored in the same commit, so no crash loses it.
    pub fn delete_grant(
        &self,
        name: &str,
        ended: Option<&history::HistoryRow>,
        wait: WaitUntil,
    ) -> Result<()> {
        let row =
            |grant: &history::HistoryRow| serde_json::to_string(grant).map(|it| (grant.id.to_string(), it));
        self.commit_until(
            wait,
            Change::DeleteGrant { name: name.to_owned(), ended: ended.map(row).transpose()? },
        )
    }

    /// Sets or deletes each of the named records, in one transaction. It returns once that is durable.
    pub fn write(&self, table: Table, records: Vec<(String, Option<String>)>) -> Result<()> {
        self.commit(Change::Write(table, records))
    }

    /// As [`Self::write`], but returns at once, with the channel on which the result will come.
    pub fn begin_write(&self, table: Table, records: Vec<(String, Option<String>)>) -> Receiver<Result<()>> {
        self.begin(Change::Write(table, records))
    }

    /// Returns at once. The records outlast a crash of the daemon a moment later, but perhaps not a power cut. A
    /// failure is not reported.
    pub fn write_unsynced(&self, table: Table, records: Vec<(String, Option<String>)>) {
        drop(self.request(Change::Write(table, records), false));
    }

    /// Returns at once. The records go into the next commit, or are stored within a second. A crash before that
    /// loses them. No later write is stored without them.
    pub fn write_later(&self, table: Table, records: Vec<(String, Option<String>)>) {
        tell(&self.0, Message::Defer(table, records));
    }

    /// Remembers or forgets a resource. It does not wait for the commit, because the list is only for information.
    pub fn note_resource(&self, name: &str, exists: bool) {
        let change = if exists { Change::RememberResource } else { Change::ForgetResource };
        tell(
            &self.0,
            Message::Commit(Request { change: change(name.to_owned()), needs_sync: false, reply: None }),
        );
    }

    /// Folds the write-ahead log into the store, so that one file holds everything.
    pub fn close(&self) {
        let (closed, done) = bounded(1);
        tell(&self.0, Message::Close(closed));
        let _ = done.recv();
    }

    /// Waits for the commit with no deadline, since giving up would leave it unknown whether the change was made.
    fn commit(&self, change: Change) -> Result<()> {
        self.begin(change).recv().context(STOPPING)?
    }

    fn begin(&self, change: Change) -> Receiver<Result<()>> {
        self.request(change, true)
    }

    fn request(&self, change: Change, needs_sync: bool) -> Receiver<Result<()>> {
        let (reply, result) = bounded(1);
        tell(&self.0, Message::Commit(Request { change, needs_sync, reply: Some(reply) }));
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deferred_records_go_with_the_next_commit_that_succeeds() {
        let dir = tempfile::tempdir().unwrap();
        let mirror = Mirror::new(dir.path(), "boot");
        let (store, ()) = Store::open(dir.path(), mirror, |_, _| Ok(Vec::new()), |_| Ok(())).unwrap();
        let reader = Connection::open(dir.path().join(FILE_NAME)).unwrap();
        let stored = || Contents(&reader).rows(Table::Api).unwrap();
        let row = |name: &str, record: &str| vec![(name.to_owned(), Some(record.to_owned()))];
        let gpu = || vec![("gpu".to_owned(), "0".to_owned())];
        store.save_grant("holder", "1".into(), gpu(), WaitUntil::Synced).unwrap();

        store.write_later(Table::Api, [row("a", "early"), row("b", "early")].concat());
        assert!(store.save_grant("rival", "2".into(), gpu(), WaitUntil::Synced).is_err());
        store.write(Table::Api, row("b", "late")).unwrap();
        assert_eq!(
            stored(),
            [("a", "early"), ("b", "late")].map(|(name, it)| (name.to_owned(), it.to_owned()))
        );

        store.write_later(Table::Api, vec![("a".to_owned(), None)]);
        store.close();
        assert_eq!(stored().len(), 1);
    }

    #[test]
    fn a_device_has_one_holder() {
        let dir = tempfile::tempdir().unwrap();
        let read = |it: Contents| {
            Ok((it.records::<u8>(Table::Grants, |it| serde_json::from_str(it))?, it.resources()?))
        };
        let open =
            || Store::open(dir.path(), Mirror::new(dir.path(), "boot"), |_, _| Ok(Vec::new()), read).unwrap();
        let gpu = || vec![("gpu".to_owned(), "0".to_owned())];
        let (store, _) = open();
        store.save_grant("a", "1".into(), gpu(), WaitUntil::Synced).unwrap();
        store.save_grant("a", "2".into(), gpu(), WaitUntil::Synced).unwrap();
        assert!(
            store
                .save_grant("b", "3".into(), gpu(), WaitUntil::Synced)
                .unwrap_err()
                .to_string()
                .contains("UNIQUE")
        );
        store.close();

        let (store, contents) = open();
        assert_eq!(contents, (vec![2], vec!["gpu".to_owned()]));
        store.delete_grant("a", None, WaitUntil::Synced).unwrap();
        store.save_grant("b", "3".into(), gpu(), WaitUntil::Synced).unwrap();
    }
}
