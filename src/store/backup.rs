//! Copies the store to a private file, and puts such a file in the store's place.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::schema::{self, MIGRATIONS, beside};
use super::{Contents, FILE_NAME, Mirror};

/// Copies the store to `backup`. The copy is consistent even while a daemon writes to the store. A store that
/// `check` cannot read is refused, so that its copy does not replace a sound backup.
pub fn back_up(state_dir: &Path, backup: &Path, check: fn(Contents) -> Result<()>) -> Result<()> {
    let file = state_dir.join(FILE_NAME);
    fs::metadata(&file).map_err(|cause| {
        anyhow!(
            "cannot read {}: {cause}; run this as root or the daemon's user, with its --state-dir",
            file.display()
        )
    })?;
    ensure!(
        !is_part_of_store(backup, state_dir),
        "{} is a file of the store itself; choose another",
        backup.display()
    );
    ensure!(
        !backup.exists() || backup.is_file(),
        "{} is not a regular file; give the name of one",
        backup.display()
    );
    let (store, version) = schema::inspect(&file).map_err(|cause| schema::unreadable(&file, &cause))?;
    if version == MIGRATIONS.len() {
        check(Contents(&store)).map_err(|cause| schema::unreadable(&file, &cause))?;
    }
    schema::copy(&store, backup).map_err(|cause| {
        anyhow!("cannot write {}: {cause}; check its directory and its disk", backup.display())
    })
}

fn is_part_of_store(file: &Path, state_dir: &Path) -> bool {
    let dir = schema::directory_of(file).canonicalize().ok();
    let has_name =
        |suffix: &&str| file.file_name().is_some_and(|name| *name == *format!("{FILE_NAME}{suffix}"));
    dir == state_dir.canonicalize().ok() && ["", "-wal", "-shm"].iter().any(has_name)
}

/// A backup that has been checked, and waits beside the store to take its place.
pub struct StagedBackup {
    store: PathBuf,
}

impl StagedBackup {
    pub fn in_dir(state_dir: &Path) -> Self {
        Self { store: state_dir.join(FILE_NAME) }
    }

    fn file(&self) -> PathBuf {
        beside(&self.store, ".restore")
    }

    /// Where the replaced store is kept.
    pub fn replaced(&self) -> PathBuf {
        beside(&self.store, ".replaced")
    }

    /// Checks the backup, and puts a migrated copy beside the store, which is not touched. A backup that
    /// `check` cannot read is refused.
    pub fn stage(&self, backup: &Path, check: fn(Contents) -> Result<()>) -> Result<()> {
        let dir = schema::directory_of(&self.store);
        let scratch = tempfile::tempdir_in(dir).map_err(|cause| {
            anyhow!("cannot write in {}: {cause}; run this as root or the daemon's user", dir.display())
        })?;
        // Work on a copy, because SQLite writes beside a file that it opens and a migration changes the file.
        let copy = scratch.path().join(FILE_NAME);
        copy_with_log(backup, &copy)
            .map_err(|cause| anyhow!("cannot read {}: {cause}; check the path", backup.display()))?;
        let unusable = |cause: anyhow::Error| {
            anyhow!(
                "{} is not a backup that can be used: {cause:#}; the store is unchanged",
                backup.display()
            )
        };
        let (mut store, version) = schema::inspect(&copy).map_err(unusable)?;
        ensure!(
            version <= MIGRATIONS.len(),
            "{} has format version {version}, and this nodeplug reads up to {}; install the newer one",
            backup.display(),
            MIGRATIONS.len()
        );
        schema::migrate(&mut store, MIGRATIONS, version)
            .and_then(|()| check(Contents(&store)))
            .map_err(unusable)?;
        schema::copy(&store, &self.file())
            .with_context(|| format!("cannot write {}", self.file().display()))?;
        // Root may be restoring the store of a daemon that runs as another user.
        Ok(chown(self.file(), Some(fs::metadata(dir)?.uid()), None)?)
    }

    pub fn discard(&self) {
        let _ = fs::remove_file(self.file());
    }

    /// Replaces the store with the staged backup, so that a store exists under its name at every moment. No
    /// daemon may have the store open.
    pub fn put_in_place(&self, mut mirror: Mirror) -> Result<()> {
        // If there is no mirror, build one from the outgoing store. Nothing else can tell the next start what
        // is in use.
        if !mirror.exists()
            && let Ok((outgoing, version)) = schema::inspect(&self.store)
            && version == MIGRATIONS.len()
        {
            mirror.rebuild(&Contents(&outgoing));
            if let Some(problem) = mirror.problem() {
                bail!("{problem}; the store is unchanged");
            }
        }
        self.swap()
            .map_err(|cause| anyhow!("cannot replace {}: {cause}; check its disk", self.store.display()))
    }

    fn swap(&self) -> io::Result<()> {
        let replaced = self.replaced();
        for file in [replaced.clone(), beside(&replaced, "-wal"), beside(&self.store, "-shm")] {
            unless_missing(fs::remove_file(file))?;
        }
        unless_missing(fs::hard_link(&self.store, &replaced))?;
        unless_missing(fs::rename(beside(&self.store, "-wal"), beside(&replaced, "-wal")))?;
        fs::rename(self.file(), &self.store)?;
        File::open(schema::directory_of(&self.store))?.sync_all()
    }
}

/// A store that was copied by hand may have its latest changes in the log beside it.
fn copy_with_log(from: &Path, to: &Path) -> io::Result<()> {
    let copy = |from: &Path, to: &Path| {
        if !fs::metadata(from)?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        io::copy(&mut File::open(from)?, &mut File::create(to)?).map(drop)
    };
    copy(from, to)?;
    unless_missing(copy(&beside(from, "-wal"), &beside(to, "-wal")))
}

fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|cause| if cause.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(cause) })
}
