//! A copy, under `--run-dir`, of the records that say what is in use on this machine in this boot.
//!
//! A store that has been restored, replaced or deleted does not know what is running, but the mirror does. The
//! mirror is never synced, because a reboot ends everything that it describes.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rusqlite::{Connection, OpenFlags};

use super::schema::{beside, directory_of};
use super::tables::{self, Change, Contents, Table};
use crate::base::layout::create_open_dir;

const FILE_NAME: &str = "in-use.db";
const TABLES: [Table; 10] = [
    Table::Queue,
    Table::Cordons,
    Table::EngineVolumes,
    Table::Grants,
    Table::Mounts,
    Table::Claims,
    Table::Hooks,
    Table::Cluster,
    Table::Objects,
    Table::Api,
];
/// The write-ahead log keeps a commit atomic even if the daemon is killed during it. The small sizes save memory.
const SETTINGS: &str = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL;
    PRAGMA wal_autocheckpoint = 64; PRAGMA cache_size = 16";

pub struct Mirror {
    file: PathBuf,
    boot: String,
    /// Unset until the first rebuild. After a failure, it says why there is no mirror.
    connection: Option<Result<Connection>>,
}

impl Mirror {
    pub fn new(run_dir: &Path, boot: &str) -> Self {
        Self { file: run_dir.join(FILE_NAME), boot: boot.to_owned(), connection: None }
    }

    /// Opens the mirror if it was written in this boot, and its latest commit is not one of the store's last two.
    pub(super) fn open_if_ahead_of(&self, store: &Contents) -> Result<Option<Connection>> {
        let Some((mirror, mirrored)) = self.open() else { return Ok(None) };
        // The mirror may be from before an upgrade.
        create_tables(&mirror)?;
        // A crash may have come between the store's commit and the mirror's.
        let (latest, previous) = store.commits()?;
        Ok((mirrored != latest && mirrored != previous).then_some(mirror))
    }

    pub(super) fn exists(&self) -> bool {
        self.open().is_some()
    }

    /// Returns the mirror of this boot, with the number of its latest commit.
    fn open(&self) -> Option<(Connection, i64)> {
        let mirror = Connection::open_with_flags(&self.file, OpenFlags::SQLITE_OPEN_READ_WRITE).ok()?;
        mirror.execute_batch(SETTINGS).ok()?;
        let latest =
            mirror.query_row("SELECT latest FROM commits WHERE boot = ?", [&self.boot], |row| row.get(0));
        Some((mirror, latest.ok()?))
    }

    pub(super) fn problem(&self) -> Option<String> {
        let cause = self.connection.as_ref()?.as_ref().err()?;
        Some(format!(
            "cannot write {}, without which a restore is not safe: {cause}; check its disk",
            self.file.display()
        ))
    }

    pub(super) fn rebuild(&mut self, store: &Contents) {
        self.connection = None;
        self.remove();
        let built = self.build(store);
        self.note(built);
    }

    /// Copies the changes that the store has just committed.
    pub(super) fn follow(&mut self, changes: &[&Change], number: i64) {
        if let Some(Ok(mirror)) = self.connection.take_if(|it| it.is_ok()) {
            let result = copy(&mirror, changes, number);
            self.note(result.map(|()| mirror).map_err(Into::into));
        }
    }

    pub(super) fn release_memory(&self) {
        if let Some(Ok(mirror)) = &self.connection {
            let _ = mirror.release_memory();
        }
    }

    fn note(&mut self, result: Result<Connection>) {
        // Remove a mirror that has fallen behind. The next start would take it to be newer than the store.
        if result.is_err() {
            self.remove();
        }
        self.connection = Some(result);
    }

    fn remove(&self) {
        for file in [self.file.clone(), beside(&self.file, "-wal")] {
            let _ = fs::remove_file(file);
        }
    }

    fn build(&self, store: &Contents) -> Result<Connection> {
        create_open_dir(directory_of(&self.file))?;
        // Only the owner may read the file, because the records hold the plugins' environment variables.
        File::options().write(true).create_new(true).mode(0o600).open(&self.file)?;
        let mirror = Connection::open(&self.file)?;
        mirror.execute_batch(SETTINGS)?;
        let transaction = mirror.unchecked_transaction()?;
        create_tables(&mirror)?;
        for table in TABLES {
            for (name, record) in store.rows(table)? {
                if is_mirrored(table, &name, &record) {
                    tables::set(&mirror, table, &name, Some(&record))?;
                }
            }
        }
        mirror.execute_batch("CREATE TABLE commits (latest INTEGER, boot TEXT)")?;
        mirror.execute("INSERT INTO commits VALUES (?, ?)", (store.commits()?.0, &self.boot))?;
        transaction.commit()?;
        Ok(mirror)
    }
}

fn create_tables(mirror: &Connection) -> rusqlite::Result<()> {
    TABLES.iter().try_for_each(|table| {
        let name = table.name();
        mirror
            .execute_batch(&format!("CREATE TABLE IF NOT EXISTS {name} (name TEXT PRIMARY KEY, record TEXT)"))
    })
}

/// Whether the mirror has this row. Of the storage objects it has only the volumes, whose rows are named `pv
/// NAME`, because only they say whose data is where. Of the API's objects it has only the resource claims with a
/// finalizer or a reservation of ours.
fn is_mirrored(table: Table, name: &str, record: &str) -> bool {
    match table {
        Table::Objects => name.starts_with("pv "),
        Table::Api => name.starts_with("resourceclaims/") && record.contains("nodeplug.local"),
        _ => true,
    }
}

fn copy(mirror: &Connection, changes: &[&Change], number: i64) -> rusqlite::Result<()> {
    let transaction = mirror.unchecked_transaction()?;
    for change in changes {
        match change {
            Change::SaveGrant { name, record, .. } => tables::set(mirror, Table::Grants, name, Some(record))?,
            Change::DeleteGrant { name, .. } => tables::set(mirror, Table::Grants, name, None)?,
            Change::Write(table, records) if TABLES.contains(table) => {
                for (name, record) in records {
                    let mirrored = record.as_deref().filter(|record| is_mirrored(*table, name, record));
                    tables::set(mirror, *table, name, mirrored)?;
                }
            }
            _ => {}
        }
    }
    mirror.prepare_cached("UPDATE commits SET latest = ?")?.execute([number])?;
    transaction.commit()
}
