//! Creates and opens the history's file.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Result, ensure};
use rusqlite::{Connection, ErrorCode, OpenFlags};

use crate::store::schema::{BUSY_PATIENCE, migrate};

/// Step N makes version N + 1. Append a step for each change to a table or to a record; never edit one.
///
/// Times are milliseconds since 1970. `span` is a grant's class of length, which `queries.rs` explains.
/// `groups` counts the grants of each user and span, for `bounds.rs`.
const MIGRATIONS: &[&str] = &["
    CREATE TABLE holds (
        number INTEGER PRIMARY KEY,
        grant_id INTEGER NOT NULL,
        span INTEGER NOT NULL,
        since INTEGER NOT NULL,
        until INTEGER NOT NULL,
        name TEXT NOT NULL,
        uid INTEGER NOT NULL,
        user TEXT NOT NULL,
        counts TEXT NOT NULL,
        record TEXT NOT NULL
    ) STRICT;
    CREATE UNIQUE INDEX holds_by_time ON holds (span, until, grant_id);
    CREATE INDEX holds_by_group ON holds (uid, span);
    CREATE TABLE groups (uid INTEGER, span INTEGER, size INTEGER NOT NULL, PRIMARY KEY (uid, span)) STRICT;
    CREATE TRIGGER hold_added AFTER INSERT ON holds BEGIN
        INSERT INTO groups VALUES (new.uid, new.span, 1) ON CONFLICT DO UPDATE SET size = size + 1;
    END;
    CREATE TRIGGER hold_deleted AFTER DELETE ON holds BEGIN
        UPDATE groups SET size = size - 1 WHERE uid = old.uid AND span = old.span;
    END;
    CREATE TABLE events (number INTEGER PRIMARY KEY, record TEXT NOT NULL) STRICT;
    CREATE TABLE facts (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
"];

/// A commit outlasts a crash of the daemon. It outlasts a power cut from the next checkpoint on.
const SETTINGS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = 16";
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"nplh");

pub fn open_to_write(file: &Path) -> Result<Connection> {
    // SQLite gives its other files this mode too.
    File::options().append(true).create(true).mode(0o600).open(file)?;
    let mut history = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    history.busy_timeout(BUSY_PATIENCE)?;
    let number = |pragma| history.pragma_query_value(None, pragma, |row| row.get::<_, i32>(0));
    let is_new = number("page_count")? == 0;
    ensure!(is_new || number("application_id")? == APPLICATION_ID, "it is another program's database");
    let version = usize::try_from(number("user_version")?)?;
    ensure!(version <= MIGRATIONS.len(), "a newer nodeplug has written it");
    if is_new {
        history.pragma_update(None, "application_id", APPLICATION_ID)?;
    }
    history.execute_batch(SETTINGS)?;
    if version < MIGRATIONS.len() {
        migrate(&mut history, MIGRATIONS, version)?;
    }
    Ok(history)
}

pub fn open_to_read(file: &Path) -> Result<Connection> {
    let history = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    history.busy_timeout(BUSY_PATIENCE)?;
    history.execute_batch("PRAGMA cache_size = 64")?;
    Ok(history)
}

pub fn explain(file: &Path, cause: &anyhow::Error) -> String {
    let file = file.display();
    let advice = match cause.downcast_ref().and_then(rusqlite::Error::sqlite_error_code) {
        Some(ErrorCode::DiskFull) => "free some space there".to_owned(),
        Some(ErrorCode::DatabaseBusy) => "close the other program that writes to it".to_owned(),
        _ => format!("check its disk, or move {file}* to another directory to begin a new history"),
    };
    format!("cannot use the history in {file}: {cause}; {advice}")
}
