//! Notices that another program has moved, cut short or overwritten the store's files.
//!
//! SQLite does not notice such damage. It would go on acknowledging commits that the next start cannot read.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};

use super::schema::{self, beside};
use super::tables::Contents;

#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    inode: u64,
    size: u64,
    modified: SystemTime,
}

/// The stamps of the store's own file and of its log. A stamp is unset if its file is missing.
type Stamps = [Option<Stamp>; 2];

/// The index of the store's own file in `Stamps` and in `Guard::files`.
const STORE: usize = 0;

/// Reads every record, as a start of the daemon does.
pub type ReadAll = Box<dyn Fn(Contents) -> Result<()> + Send>;

pub struct Guard {
    files: [PathBuf; 2],
    /// The stamps with which the daemon has left the files.
    expected: Stamps,
    latest_commit: i64,
    read_all: ReadAll,
    /// The damage that was found, which is not looked for again while the files stay as they are.
    damage: Option<(Stamps, String)>,
}

impl Guard {
    pub fn new(file: &Path, latest_commit: i64, read_all: ReadAll) -> Result<Self> {
        let files = [file.to_owned(), beside(file, "-wal")];
        let expected = stamps(&files);
        expected[STORE].with_context(|| format!("cannot find {}", file.display()))?;
        Ok(Self { files, expected, latest_commit, read_all, damage: None })
    }

    /// Call it after each attempt to write, with the number of the commit if one was made.
    pub fn note_own_write(&mut self, commit: Option<i64>) {
        self.latest_commit = commit.unwrap_or(self.latest_commit);
        let now = stamps(&self.files);
        // We never shrink or replace the store's own file. If that has happened, another program did it.
        let is_ours = now[STORE]
            .zip(self.expected[STORE])
            .is_some_and(|(now, was)| now.inode == was.inode && now.size >= was.size);
        if is_ours {
            self.expected = now;
        }
    }

    pub fn check(&mut self) -> Result<()> {
        let now = stamps(&self.files);
        if now == self.expected {
            return Ok(());
        }
        for ((file, now), expected) in self.files.iter().zip(now).zip(self.expected) {
            ensure!(
                expected.is_none_or(|was| now.is_some_and(|now| now.inode == was.inode)),
                "{} was moved or deleted; put it back, or run `nodeplug restore` with a backup",
                file.display()
            );
        }
        if self.damage.as_ref().is_none_or(|(then, _)| *then != now) {
            self.damage = self.verify().err().map(|cause| (now, format!("{cause:#}")));
        }
        if let Some((_, cause)) = &self.damage {
            bail!(
                "another program has damaged {}: {cause}; nothing is stored until you run `nodeplug restore` with a backup",
                self.files[STORE].display()
            );
        }
        self.expected = now;
        Ok(())
    }

    /// Reads the files as the next start would. A harmless change, such as a new time of modification, passes.
    fn verify(&self) -> Result<()> {
        let (store, _) = schema::inspect(&self.files[STORE])?;
        let (latest, _) = Contents(&store).commits()?;
        ensure!(latest == self.latest_commit, "it lacks the latest changes");
        (self.read_all)(Contents(&store))
    }
}

fn stamps(files: &[PathBuf; 2]) -> Stamps {
    files.each_ref().map(|file| {
        let metadata = fs::metadata(file).ok()?;
        Some(Stamp { inode: metadata.ino(), size: metadata.len(), modified: metadata.modified().ok()? })
    })
}
