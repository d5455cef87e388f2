//! Keeps what has been learned in a file under `--run-dir`, so that a restart of the daemon loosens no filter.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use super::Giver;
use super::learned::{Learned, Record};

const FILE_NAME: &str = "device-files.json";
/// The pause after a write, as a multiple of the time that the write took. This keeps the writing of a long
/// list from slowing requests by much.
const PAUSE: u32 = 50;

pub struct SavedFile {
    path: PathBuf,
    not_before: Instant,
    is_outdated: bool,
}

impl SavedFile {
    pub fn in_dir(run_dir: &Path) -> Self {
        Self { path: run_dir.join(FILE_NAME), not_before: Instant::now(), is_outdated: false }
    }

    /// A file that cannot be read counts as empty, since the plugins' replies will show the same facts again.
    pub fn read(&self) -> impl Iterator<Item = (Giver, Learned)> {
        let bytes = fs::read(&self.path).unwrap_or_default();
        let records: Vec<(Giver, Record)> = serde_json::from_slice(&bytes).unwrap_or_default();
        records.into_iter().map(|(giver, record)| (giver, record.into()))
    }

    pub fn outdate(&mut self) {
        self.is_outdated = true;
    }

    /// When the file should be written next.
    pub fn due(&self) -> Option<Instant> {
        self.is_outdated.then_some(self.not_before)
    }

    pub fn write<'a>(&mut self, learned: impl Iterator<Item = (&'a Giver, &'a Learned)>) {
        let began = Instant::now();
        let records: Vec<_> = learned.map(|(giver, learned)| (giver, learned.record())).collect();
        if let Err(cause) = self.replace(&records) {
            log::debug!("cannot write {}: {cause}", self.path.display());
        }
        self.is_outdated = false;
        self.not_before = Instant::now() + began.elapsed() * PAUSE;
    }

    fn replace(&self, records: &[(&Giver, Record)]) -> io::Result<()> {
        let draft = self.path.with_extension("draft");
        let mut file = BufWriter::new(fs::File::create(&draft)?);
        serde_json::to_writer(&mut file, records)?;
        file.flush()?;
        fs::rename(draft, &self.path)
    }
}
