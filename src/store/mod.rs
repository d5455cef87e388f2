//! What must outlive the daemon, in SQLite. One thread makes every commit.

mod schema;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use crossbeam_channel::{Receiver, Sender, after, bounded, never, select, unbounded};
use rusqlite::{Connection, ErrorCode};

use crate::threads::{Probe, spawn_owner, tell};

const FILE_NAME: &str = "nodeplug.db";
/// SQLite takes a damaged or missing log for an empty one, so no change stays only there for longer than this.
const FOLD_DELAY: Duration = Duration::from_secs(1);

/// The tables that hold a JSON record under each name.
#[derive(Clone, Copy)]
pub enum Table {
    Grants,
    Objects,
    Mounts,
    Hooks,
    Claims,
    Cluster,
}

impl Table {
    fn name(self) -> &'static str {
        match self {
            Self::Grants => "grants",
            Self::Objects => "objects",
            Self::Mounts => "mounts",
            Self::Hooks => "hooks",
            Self::Claims => "claims",
            Self::Cluster => "cluster",
        }
    }
}

/// What a store holds as it is opened.
pub struct Contents<'a>(&'a Connection);

impl Contents<'_> {
    pub fn records<T>(&self, table: Table, parse: fn(&str) -> serde_json::Result<T>) -> Result<Vec<T>> {
        let (table, mut records) = (table.name(), Vec::new());
        for row in self
            .0
            .prepare(&format!("SELECT name, record FROM {table}"))?
            .query_map([], |row| row.try_into())?
        {
            let (name, record): (String, String) = row?;
            records.push(
                parse(&record)
                    .with_context(|| format!("the record {name:?} among the {table} is not valid"))?,
            );
        }
        Ok(records)
    }

    pub fn resources(&self) -> Result<Vec<String>> {
        let mut resources = self.0.prepare("SELECT name FROM resources UNION SELECT resource FROM holds")?;
        Ok(resources.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }
}

enum Change {
    /// `holds` are pairs of resource and device.
    SaveGrant {
        name: String,
        record: String,
        holds: Vec<(String, String)>,
    },
    Write(Table, Vec<(String, Option<String>)>),
    RememberResource(String),
    ForgetResource(String),
}

enum Message {
    Commit(Change, Option<Sender<rusqlite::Result<()>>>),
    Ping(Sender<()>),
    Close(Sender<()>),
}

#[derive(Clone)]
pub struct Store {
    inbox: Sender<Message>,
    file: PathBuf,
    inode: u64,
}

impl Store {
    /// Opens the store in `dir`, or creates one. A store that cannot be read whole is left as it is.
    pub fn open<T>(dir: &Path, read: impl FnOnce(Contents) -> Result<T>) -> Result<(Self, T)> {
        let file = dir.join(FILE_NAME);
        let (connection, contents) = schema::open(&file, schema::MIGRATIONS, |store| read(Contents(store)))?;
        let inode = fs::metadata(&file).with_context(|| format!("cannot find {}", file.display()))?.ino();
        let (inbox, messages) = unbounded();
        spawn_owner("store", move || commit_all(connection, &messages))
            .context("cannot start the store's thread")?;
        Ok((Self { inbox, file, inode }, contents))
    }

    pub fn probe(&self) -> Probe {
        Probe::new("store", &self.inbox, Message::Ping)
    }

    /// SQLite would go on writing to a file that the next start does not find.
    pub fn check_in_place(&self) -> Result<()> {
        ensure!(
            fs::metadata(&self.file).is_ok_and(|file| file.ino() == self.inode),
            "{} was moved or deleted; put it back. A restart without it forgets every grant, claim and volume",
            self.file.display()
        );
        Ok(())
    }

    /// Returns once the grant is durable. It fails if another grant holds one of the devices.
    pub fn save_grant(&self, name: &str, record: String, holds: Vec<(String, String)>) -> Result<()> {
        self.commit(Change::SaveGrant { name: name.to_owned(), record, holds })
    }

    pub fn delete_grant(&self, name: &str) -> Result<()> {
        self.write(Table::Grants, vec![(name.to_owned(), None)])
    }

    /// Sets or deletes each of the named records, in one transaction. It returns once that is durable.
    pub fn write(&self, table: Table, records: Vec<(String, Option<String>)>) -> Result<()> {
        self.commit(Change::Write(table, records))
    }

    /// Does not wait: the list only informs.
    pub fn note_resource(&self, name: &str, exists: bool) {
        let change = if exists { Change::RememberResource } else { Change::ForgetResource };
        tell(&self.inbox, Message::Commit(change(name.to_owned()), None));
    }

    /// Folds the write-ahead log into the store, so that one file holds everything.
    pub fn close(&self) {
        let (closed, done) = bounded(1);
        tell(&self.inbox, Message::Close(closed));
        let _ = done.recv();
    }

    /// Has no deadline, since giving up would leave it unknown whether the change was made.
    fn commit(&self, change: Change) -> Result<()> {
        self.check_in_place()?;
        let (reply, result) = bounded(1);
        tell(&self.inbox, Message::Commit(change, Some(reply)));
        result.recv().context("the daemon is stopping; try again once it has started")?.map_err(|cause| {
            let advice = match cause.sqlite_error_code() {
                Some(ErrorCode::DiskFull) => "free some space there, and try again",
                Some(ErrorCode::DatabaseBusy) => "close the other program that writes to it, and try again",
                _ => "check its disk and the daemon's log",
            };
            anyhow!("cannot write to {}: {cause}; {advice}", self.file.display())
        })
    }
}

fn commit_all(mut store: Connection, messages: &Receiver<Message>) {
    let (mut fold, mut is_failing) = (Some(after(FOLD_DELAY)), false);
    loop {
        let message = select! {
            recv(messages) -> message => message,
            recv(fold.clone().unwrap_or_else(never)) -> _ => {
                fold = None;
                // If this fails, the changes are still in the log.
                let _ = store.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
                continue;
            }
        };
        match message {
            Ok(Message::Commit(change, reply)) => {
                fold.get_or_insert_with(|| after(FOLD_DELAY));
                let result = commit(&mut store, &change);
                let was_failing = std::mem::replace(&mut is_failing, result.is_err());
                match (result, reply) {
                    (result, Some(reply)) => tell(&reply, result),
                    (Err(cause), None) if !was_failing => {
                        log::warn!("cannot store the list of resources: {cause}");
                    }
                    (_, None) => {}
                }
            }
            Ok(Message::Ping(reply)) => tell(&reply, ()),
            Ok(Message::Close(closed)) => {
                drop(store);
                return tell(&closed, ());
            }
            Err(_) => return,
        }
    }
}

fn commit(store: &mut Connection, change: &Change) -> rusqlite::Result<()> {
    let transaction = store.transaction()?;
    let execute = |sql: &str, values: &[&String]| {
        transaction.prepare_cached(sql)?.execute(rusqlite::params_from_iter(values)).map(drop)
    };
    let delete =
        |table: Table, name| execute(&format!("DELETE FROM {} WHERE name = ?", table.name()), &[name]);
    let insert = |table: Table, name, record| {
        execute(&format!("INSERT INTO {} (name, record) VALUES (?, ?)", table.name()), &[name, record])
    };
    match change {
        Change::SaveGrant { name, record, holds } => {
            delete(Table::Grants, name)?;
            insert(Table::Grants, name, record)?;
            for (resource, device) in holds {
                execute(
                    "INSERT INTO holds (resource, device, holder) VALUES (?, ?, ?)",
                    &[resource, device, name],
                )?;
            }
        }
        Change::Write(table, records) => {
            for (name, record) in records {
                delete(*table, name)?;
                record.iter().try_for_each(|record| insert(*table, name, record))?;
            }
        }
        Change::RememberResource(name) => {
            execute("INSERT OR IGNORE INTO resources (name) VALUES (?)", &[name])?
        }
        Change::ForgetResource(name) => execute("DELETE FROM resources WHERE name = ?", &[name])?,
    }
    transaction.commit()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_has_one_holder() {
        let dir = tempfile::tempdir().unwrap();
        let read = |it: Contents| {
            Ok((it.records::<u8>(Table::Grants, |it| serde_json::from_str(it))?, it.resources()?))
        };
        let open = || Store::open(dir.path(), read).unwrap();
        let gpu = || vec![("gpu".to_owned(), "0".to_owned())];
        let (store, _) = open();
        store.save_grant("a", "1".into(), gpu()).unwrap();
        store.save_grant("a", "2".into(), gpu()).unwrap();
        assert!(store.save_grant("b", "3".into(), gpu()).unwrap_err().to_string().contains("UNIQUE"));
        store.close();

        let (store, contents) = open();
        assert_eq!(contents, (vec![2], vec!["gpu".to_owned()]));
        store.delete_grant("a").unwrap();
        store.save_grant("b", "3".into(), gpu()).unwrap();
    }
}
