//! What must outlive the daemon, in SQLite. One thread makes every commit.

mod schema;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use crossbeam_channel::{Sender, bounded, unbounded};
use rusqlite::{Connection, ErrorCode};

use crate::threads::{spawn_owner, tell};

const FILE_NAME: &str = "nodeplug.db";

pub struct Contents<Grant> {
    pub grants: Vec<Grant>,
    pub resources: Vec<String>,
}

enum Change {
    /// `holds` are pairs of resource and device.
    SaveGrant {
        name: String,
        record: String,
        holds: Vec<(String, String)>,
    },
    DeleteGrant(String),
    RememberResource(String),
    ForgetResource(String),
}

enum Message {
    Commit(Change, Option<Sender<rusqlite::Result<()>>>),
    Close(Sender<()>),
}

#[derive(Clone)]
pub struct Store {
    inbox: Sender<Message>,
    file: Arc<PathBuf>,
}

impl Store {
    /// Opens the store in `dir`, or creates one. A store that cannot be read whole is left as it is.
    pub fn open<Grant>(
        dir: &Path,
        parse: fn(&str) -> serde_json::Result<Grant>,
    ) -> Result<(Self, Contents<Grant>)> {
        let file = dir.join(FILE_NAME);
        let (mut connection, contents) = schema::open(&file, schema::MIGRATIONS, |store| read(store, parse))?;
        let (inbox, messages) = unbounded();
        let commit_all = move || {
            for message in messages {
                match message {
                    Message::Commit(change, reply) => match (commit(&mut connection, &change), reply) {
                        (result, Some(reply)) => tell(&reply, result),
                        (Err(cause), None) => log::warn!("cannot store the list of resources: {cause}"),
                        (Ok(()), None) => {}
                    },
                    Message::Close(closed) => {
                        drop(connection);
                        return tell(&closed, ());
                    }
                }
            }
        };
        spawn_owner("store", commit_all).context("cannot start the store's thread")?;
        Ok((Self { inbox, file: file.into() }, contents))
    }

    /// Returns once the grant is durable. It fails if another grant holds one of the devices.
    pub fn save_grant(&self, name: &str, record: String, holds: Vec<(String, String)>) -> Result<()> {
        self.commit(Change::SaveGrant { name: name.to_owned(), record, holds })
    }

    pub fn delete_grant(&self, name: &str) -> Result<()> {
        self.commit(Change::DeleteGrant(name.to_owned()))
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

fn read<Grant>(store: &Connection, parse: fn(&str) -> serde_json::Result<Grant>) -> Result<Contents<Grant>> {
    let mut grants = Vec::new();
    for row in store.prepare("SELECT name, record FROM grants")?.query_map([], |row| row.try_into())? {
        let (name, record): (String, String) = row?;
        grants
            .push(parse(&record).with_context(|| format!("the record of the grant {name:?} is not valid"))?);
    }
    let mut resources = store.prepare("SELECT name FROM resources UNION SELECT resource FROM holds")?;
    let resources = resources.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?;
    Ok(Contents { grants, resources })
}

fn commit(store: &mut Connection, change: &Change) -> rusqlite::Result<()> {
    let transaction = store.transaction()?;
    let execute = |sql, values: &[&String]| {
        transaction.prepare_cached(sql)?.execute(rusqlite::params_from_iter(values)).map(drop)
    };
    let delete_grant = |name| execute("DELETE FROM grants WHERE name = ?", &[name]);
    match change {
        Change::SaveGrant { name, record, holds } => {
            delete_grant(name)?;
            execute("INSERT INTO grants (name, record) VALUES (?, ?)", &[name, record])?;
            for (resource, device) in holds {
                execute(
                    "INSERT INTO holds (resource, device, holder) VALUES (?, ?, ?)",
                    &[resource, device, name],
                )?;
            }
        }
        Change::DeleteGrant(name) => delete_grant(name)?,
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
        let open = || Store::open::<u8>(dir.path(), |record| serde_json::from_str(record)).unwrap();
        let gpu = || vec![("gpu".to_owned(), "0".to_owned())];
        let (store, _) = open();
        store.save_grant("a", "1".into(), gpu()).unwrap();
        store.save_grant("a", "2".into(), gpu()).unwrap();
        assert!(store.save_grant("b", "3".into(), gpu()).unwrap_err().to_string().contains("UNIQUE"));
        store.close();

        let (store, contents) = open();
        assert_eq!((contents.grants, contents.resources), (vec![2], vec!["gpu".to_owned()]));
        store.delete_grant("a").unwrap();
        store.save_grant("b", "3".into(), gpu()).unwrap();
    }
}
