//! Creates, checks and migrates the store's file.
//!
//! Invariant: a store appears under its name only when it is complete. So an empty or foreign file under that
//! name counts as damage, and is never taken for a new store.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};

/// Step N makes version N + 1. Append a step for each change to a table or to a record; never edit one.
pub const MIGRATIONS: &[&str] = &[
    "
    CREATE TABLE grants (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
    CREATE TABLE holds (
        resource TEXT NOT NULL,
        device TEXT NOT NULL,
        holder TEXT NOT NULL REFERENCES grants ON DELETE CASCADE,
        PRIMARY KEY (resource, device)
    ) STRICT, WITHOUT ROWID;
    CREATE INDEX holds_by_holder ON holds (holder);
    CREATE TABLE resources (name TEXT PRIMARY KEY) STRICT, WITHOUT ROWID;
",
    "
    CREATE TABLE objects (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
    CREATE TABLE mounts (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
",
    // From this version on, a grant's record may hold pending hooks, which an earlier release would not honour.
    "
    CREATE TABLE hooks (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
",
    // From this version on, a grant's record may hold resource claims and a cluster's volumes.
    "
    CREATE TABLE claims (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
    CREATE TABLE cluster (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
",
    // From this version on, a grant's record may hold a job. Each commit gets a random number, which
    // distinguishes a store from its backups.
    "
    CREATE TABLE commits (latest INTEGER NOT NULL, previous INTEGER NOT NULL) STRICT;
    INSERT INTO commits VALUES (random(), random());
",
    // The objects of the built-in API. From this version on, a grant's record may hold resource claims that were made
    // for it.
    "
    CREATE TABLE api (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
",
    // What the volume driver has mounted. From this version on, the objects include snapshots, and a grant may be a
    // container's or the volume driver's.
    "
    CREATE TABLE engine_volumes (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
",
    // The requests that wait, the cordons, and the grants that are on their way into the history. From this version on,
    // a grant's record may hold a time limit, and a hook's record the bindings that judge requests.
    "
    CREATE TABLE queue (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
    CREATE TABLE cordons (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
    CREATE TABLE ended (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT, WITHOUT ROWID;
",
];

pub const KEEP_LOG: DbConfig = DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
pub const BUSY_PATIENCE: Duration = Duration::from_secs(1);

/// `secure_delete` overwrites what is deleted, which may be a secret. The cache is small, since the owners keep what
/// they have read.
const SETTINGS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;
    PRAGMA cache_size = 64";
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"nplg");
const OWNER_RIGHTS: u32 = 0o700;

/// Returns the store at the latest version, and what `read` found in it.
pub fn open<T>(
    file: &Path,
    migrations: &[&str],
    read: impl FnOnce(&Connection) -> Result<T>,
) -> Result<(Connection, T)> {
    let shown = file.display();
    if !beside(file, "-wal").exists() && fs::symlink_metadata(file).is_err() {
        create(file, migrations).map_err(|cause| {
            anyhow!("cannot create {shown}: {cause:#}; check its disk, or choose another --state-dir")
        })?;
    }
    // Close the store to other users, because it holds secrets and its directory may be open to them. SQLite
    // gives its other files the same mode.
    for file in [file.to_owned(), beside(file, "-wal")] {
        if let Ok(metadata) = fs::metadata(&file) {
            let _ = fs::set_permissions(&file, Permissions::from_mode(metadata.mode() & OWNER_RIGHTS));
        }
    }
    let (mut store, version) = inspect(file).map_err(|cause| unreadable(file, &cause))?;
    let latest = migrations.len();
    if version > latest {
        bail!(
            "{shown} has format version {version}, and this nodeplug reads up to {latest}; it was left untouched. \
             Install the newer nodeplug again. Or run `nodeplug restore {}`, which loses \
             the changes since the upgrade",
            backup_path(file, latest).display()
        );
    }
    if version < latest {
        let backup = backup_path(file, version);
        copy(&store, &backup).and_then(|()| migrate(&mut store, migrations, version)).map_err(|cause| {
            anyhow!(
                "cannot bring {shown} from format version {version} to {latest}: {cause:#}; it is unchanged. \
                 Check its disk, or go back to the earlier nodeplug"
            )
        })?;
        log::info!("brought {shown} to format version {latest}; {} is its backup", backup.display());
    }
    store.pragma_update(None, "foreign_keys", true)?;
    let contents = read(&store).map_err(|cause| unreadable(file, &cause))?;
    store.set_db_config(KEEP_LOG, false)?;
    store.execute_batch(SETTINGS).map_err(|cause| unreadable(file, &cause.into()))?;
    Ok((store, contents))
}

fn create(file: &Path, migrations: &[&str]) -> Result<()> {
    publish(file, |draft| {
        let mut store = Connection::open(draft)?;
        // A draft that is cut short is thrown away, so it needs no journal.
        store.pragma_update(None, "journal_mode", "MEMORY")?;
        store.pragma_update(None, "application_id", APPLICATION_ID)?;
        migrate(&mut store, migrations, 0)
    })
}

pub fn copy(store: &Connection, backup: &Path) -> Result<()> {
    publish(backup, |draft| {
        let draft = draft.as_os_str().as_encoded_bytes();
        Ok(store.execute("VACUUM INTO CAST(? AS TEXT)", [draft]).map(drop)?)
    })
}

/// Lets `write` fill a draft that only its owner can read, and then renames the draft to `file` durably.
fn publish(file: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    // SQLite would take a relative path that begins with `file:` for a URI.
    let dir = std::path::absolute(directory_of(file))?;
    let draft = tempfile::Builder::new().prefix(".nodeplug-draft-").tempfile_in(&dir)?;
    write(draft.path())?;
    draft.as_file().sync_all()?;
    draft.persist(file).map_err(|failure| failure.error)?;
    Ok(File::open(dir)?.sync_all()?)
}

pub fn directory_of(file: &Path) -> &Path {
    file.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Opens the store without writing to it, and returns its version.
pub fn inspect(file: &Path) -> Result<(Connection, usize)> {
    // SQLite would start afresh in an empty file, and delete the log beside it.
    ensure!(fs::metadata(file).context("its log is there, but it is not")?.len() > 0, "it is empty");
    let store = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    store.set_db_config(KEEP_LOG, true)?;
    store.busy_timeout(BUSY_PATIENCE)?;
    let number = |pragma| store.pragma_query_value(None, pragma, |row| row.get::<_, i32>(0));
    ensure!(number("application_id")? == APPLICATION_ID, "it is another program's database");
    let version = usize::try_from(number("user_version")?).ok().filter(|version| *version > 0);
    let version = version.context("it has no format version")?;
    let verdict: String = store.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
    ensure!(verdict == "ok", "{verdict}");
    Ok((store, version))
}

pub fn migrate(store: &mut Connection, migrations: &[&str], from: usize) -> Result<()> {
    let transaction = store.transaction()?;
    for step in &migrations[from..] {
        transaction.execute_batch(step)?;
    }
    transaction.pragma_update(None, "user_version", i32::try_from(migrations.len())?)?;
    Ok(transaction.commit()?)
}

pub fn unreadable(file: &Path, cause: &anyhow::Error) -> anyhow::Error {
    use ErrorCode::{CannotOpen, DatabaseBusy, DiskFull, PermissionDenied, ReadOnly, SystemIoFailure};
    let shown = file.display();
    match cause.downcast_ref().and_then(rusqlite::Error::sqlite_error_code) {
        Some(CannotOpen | DatabaseBusy | DiskFull | PermissionDenied | ReadOnly | SystemIoFailure) => {
            anyhow!(
                "cannot open {shown}: {cause}; check that the daemon's user may write there, that the disk has space, \
             and that no other program has it open"
            )
        }
        _ => anyhow!(
            "{shown} is damaged: {cause:#}; it was left untouched. Run `nodeplug restore` with a backup, \
             or move {shown}* to another directory to start again with only what is in use"
        ),
    }
}

fn backup_path(file: &Path, version: usize) -> PathBuf {
    beside(file, &format!(".v{version}.backup"))
}

pub fn beside(file: &Path, suffix: &str) -> PathBuf {
    let mut path = file.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = "CREATE TABLE t (n); INSERT INTO t VALUES (1)";

    fn number(file: &Path, migrations: &[&str]) -> Result<i32> {
        Ok(open(file, migrations, |store| Ok(store.query_row("SELECT n FROM t", [], |row| row.get(0))?))?.1)
    }

    #[test]
    fn a_migration_is_whole_and_leaves_a_backup() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("store");
        assert_eq!(number(&file, &[FIRST]).unwrap(), 1);

        let broken = number(&file, &[FIRST, "UPDATE t SET n = 9", "nonsense"]).unwrap_err().to_string();
        assert!(broken.contains("from format version 1 to 3"), "{broken}");
        assert_eq!(number(&file, &[FIRST]).unwrap(), 1);

        let steps = [FIRST, "UPDATE t SET n = n + 1", "UPDATE t SET n = n * 10"];
        assert_eq!(number(&file, &steps).unwrap(), 20);
        assert_eq!(number(&file, &steps).unwrap(), 20);
        assert_eq!(number(&dir.path().join("store.v1.backup"), &[FIRST]).unwrap(), 1);

        let newer = number(&file, &[FIRST]).unwrap_err().to_string();
        assert!(newer.contains("version 3") && newer.contains("store.v1.backup"), "{newer}");
    }
}
