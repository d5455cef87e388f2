//! Keeps what has been learned in a file under `--run-dir`, so that a restart of the daemon loosens no filter.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::Giver;
use super::learned::{Learned, Record};
use crate::base::files::advice;

const FILE_NAME: &str = "device-files.json";
/// The pause after a write, as a multiple of the time that the write took. This keeps the writing of a long
/// list from slowing requests by much.
const PAUSE: u32 = 50;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

pub struct SavedFile {
    path: PathBuf,
    not_before: Instant,
    is_outdated: bool,
    is_failing: bool,
}

impl SavedFile {
    pub fn in_dir(run_dir: &Path) -> Self {
        Self {
            path: run_dir.join(FILE_NAME),
            not_before: Instant::now(),
            is_outdated: false,
            is_failing: false,
        }
    }

    /// A file that cannot be read counts as empty, since the plugins' replies will show the same facts again.
    pub fn read(&self) -> impl Iterator<Item = (Giver, Learned)> {
        let records = self.records().unwrap_or_else(|cause| {
            log::warn!(
                "cannot read {}: {cause}; a job may be able to open a device until that is next handed out",
                self.path.display()
            );
            Vec::new()
        });
        records.into_iter().map(|(giver, record)| (giver, record.into()))
    }

    fn records(&self) -> io::Result<Vec<(Giver, Record)>> {
        match fs::read(&self.path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            bytes => Ok(serde_json::from_slice(&bytes?)?),
        }
    }

    pub fn outdate(&mut self) {
        self.is_outdated = true;
    }

    /// When the file should be written next.
    pub fn due(&self) -> Option<Instant> {
        self.is_outdated.then_some(self.not_before)
    }

    /// After a failure the file stays due, since there may be no further news before the daemon restarts.
    pub fn write<'a>(&mut self, learned: impl Iterator<Item = (&'a Giver, &'a Learned)>) {
        let began = Instant::now();
        let records: Vec<_> = learned.map(|(giver, learned)| (giver, learned.record())).collect();
        let written = self.replace(&records);
        self.not_before = Instant::now() + began.elapsed() * PAUSE;
        self.is_outdated = written.is_err();
        if let Err(cause) = &written {
            self.not_before += PAUSE_AFTER_FAILURE;
            if !self.is_failing {
                let advice = advice(cause, "check its directory");
                log::warn!("cannot write {} yet: {cause}; {advice}", self.path.display());
            }
        }
        self.is_failing = written.is_err();
    }

    fn replace(&self, records: &[(&Giver, Record)]) -> io::Result<()> {
        let draft = self.path.with_extension("draft");
        let mut file = BufWriter::new(fs::File::create(&draft)?);
        serde_json::to_writer(&mut file, records)?;
        file.flush()?;
        fs::rename(draft, &self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_has_failed_is_due_again() {
        let scratch = tempfile::tempdir().unwrap();
        let run_dir = scratch.path().join("run");
        let mut file = SavedFile::in_dir(&run_dir);
        let giver = Giver::Resource("a.com/gpu".to_owned());
        let learned = Learned::default();
        let began = Instant::now();

        file.outdate();
        file.write([(&giver, &learned)].into_iter());
        assert!(file.due().unwrap() >= began + PAUSE_AFTER_FAILURE);

        fs::create_dir(&run_dir).unwrap();
        file.write([(&giver, &learned)].into_iter());
        assert_eq!(file.due(), None);
        assert_eq!(Vec::from_iter(file.read().map(|(giver, _)| giver)), [giver]);
    }
}
