//! The output of a detached job. It is a file of the job's user, which only that user's processes ever open.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use super::args::Logs;
use super::output::unless_reader_left;
use crate::base::files::advice;

const FOLLOW_PERIOD: Duration = Duration::from_millis(100);
const BLOCK_BYTES: u64 = 64 << 10;

pub struct JobLog {
    pub path: PathBuf,
}

impl JobLog {
    pub fn directory() -> Result<PathBuf> {
        let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
        let state = named.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        Ok(state
            .context("you have no home directory for the job's log; set XDG_STATE_HOME")?
            .join("nodeplug/logs"))
    }

    pub fn of(name: &str) -> Result<Self> {
        Ok(Self { path: Self::directory()?.join(format!("{name}.log")) })
    }

    /// Opens it to append, so that a job never wipes out the output of an earlier one of its name.
    pub fn open(&self) -> Result<File> {
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(self.path.with_file_name(""))?;
            File::options().append(true).create(true).mode(0o600).open(&self.path)
        };
        open().map_err(|cause| {
            let advice = advice(&cause, "set XDG_STATE_HOME to a directory of yours");
            anyhow!("cannot write the job's log {}: {cause}; {advice}", self.path.display())
        })
    }

    pub fn remove_if_empty(&self) {
        if fs::metadata(&self.path).is_ok_and(|file| file.len() == 0) {
            let _ = fs::remove_file(&self.path);
        }
    }

    /// The lock tells readers that more may come. It lasts until the file is dropped.
    pub fn lock_for_writing(&self) -> Result<File> {
        let file = self.open()?;
        file.lock()?;
        Ok(file)
    }

    pub fn is_being_written(&self) -> io::Result<bool> {
        match File::open(&self.path)?.try_lock_shared() {
            Ok(()) => Ok(false),
            Err(TryLockError::WouldBlock) => Ok(true),
            Err(TryLockError::Error(cause)) => Err(cause),
        }
    }
}

/// Prints the output as it is, as the job would have in the foreground.
pub fn show(Logs { name, follow, tail }: &Logs) -> Result<()> {
    let log = JobLog::of(name)?;
    let as_root = if rustix::process::geteuid().is_root() {
        ""
    } else {
        "; only root may read an install's log, so use sudo for that"
    };
    ensure!(
        log.path.exists(),
        "there is no log of {name}; only a job that you have run with --detach has one, in {}{as_root}",
        JobLog::directory()?.display()
    );
    let copy = || -> io::Result<()> {
        let mut file = File::open(&log.path)?;
        if let Some(count) = tail {
            file.seek(SeekFrom::Start(start_of_last_lines(&file, *count)?))?;
        }
        loop {
            let may_grow = *follow && log.is_being_written()?;
            io::copy(&mut file, &mut io::stdout())?;
            io::Write::flush(&mut io::stdout())?;
            if !may_grow {
                return Ok(());
            }
            std::thread::sleep(FOLLOW_PERIOD);
        }
    };
    copy().or_else(unless_reader_left).with_context(|| format!("cannot show {}", log.path.display()))
}

/// It reads from the end, since a log may be huge.
fn start_of_last_lines(file: &File, count: u32) -> io::Result<u64> {
    let length = file.metadata()?.len();
    if count == 0 {
        return Ok(length);
    }
    let mut lacking = count;
    // A line break at the very end begins no line.
    let mut end = length.saturating_sub(1);
    while end > 0 {
        let start = end.saturating_sub(BLOCK_BYTES);
        let mut block = vec![0; (end - start) as usize];
        file.read_exact_at(&mut block, start)?;
        for (offset, _) in block.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
            lacking -= 1;
            if lacking == 0 {
                return Ok(start + offset as u64 + 1);
            }
        }
        end = start;
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_lines_are_found_from_the_end() {
        let long = "x".repeat(3 * BLOCK_BYTES as usize);
        let with_long = format!("a\n{long}\nb\n");
        let cases = [
            ("", 1, 0),
            ("a\nb\n", 0, 4),
            ("a\nb\n", 1, 2),
            ("a\nb", 1, 2),
            ("a\nb\n", 5, 0),
            (&with_long, 2, 2),
        ];
        for (text, count, expected) in cases {
            let file = tempfile::tempfile().unwrap();
            file.write_all_at(text.as_bytes(), 0).unwrap();
            assert_eq!(start_of_last_lines(&file, count).unwrap(), expected, "{count} of {text:.9}");
        }
    }
}
