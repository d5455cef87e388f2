//! Reads files up to a limit, replaces private files, and tells a file's own fault from a shortage of descriptors, memory or disk.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use rustix::io::Errno;
use tempfile::NamedTempFile;

/// Reads at most `limit` bytes, which must be whole mebibytes. A longer source fails with `FileTooLarge`.
pub fn read_at_most(source: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if source.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("it is larger than {} MiB", limit >> 20),
        ));
    }
    Ok(bytes)
}

/// Reads the file that a command's argument names. `-` stands for standard input.
pub fn read_input(file: &Path, limit: u64) -> io::Result<Vec<u8>> {
    if file == "-" { read_at_most(io::stdin(), limit) } else { read_at_most(File::open(file)?, limit) }
}

/// Replaces the file in one step, with one that only its owner can read.
pub fn write_privately(file: &Path, content: &str) -> io::Result<()> {
    draft_of(file, content)?.persist(file)?;
    Ok(())
}

/// As [`write_privately`], and returns once the file is on disk.
pub fn write_durably(file: &Path, content: &str) -> io::Result<()> {
    let draft = draft_of(file, content)?;
    draft.as_file().sync_all()?;
    draft.persist(file)?;
    File::open(directory_of(file))?.sync_all()
}

fn draft_of(file: &Path, content: &str) -> io::Result<NamedTempFile> {
    let mut draft = tempfile::Builder::new().prefix(".nodeplug-draft-").tempfile_in(directory_of(file))?;
    draft.write_all(content.as_bytes())?;
    Ok(draft)
}

fn directory_of(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

/// Whether we have run out of descriptors, memory or disk. Such an error says nothing about the file, and may pass.
pub fn is_shortage(error: &io::Error) -> bool {
    const SHORTAGES: [Errno; 5] = [Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::NOSPC, Errno::DQUOT];
    Errno::from_io_error(error).is_some_and(|errno| SHORTAGES.contains(&errno))
}

/// `None` if the file is missing or cannot be used. Only a shortage is an error.
pub fn unless_short<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if is_shortage(&error) => Err(error),
        result => Ok(result.ok()),
    }
}

/// Returns what the user should do about `error`: how to end the shortage if it is one, and otherwise `usually`.
pub fn advice<'a>(error: &io::Error, usually: &'a str) -> &'a str {
    match Errno::from_io_error(error) {
        Some(Errno::MFILE | Errno::NFILE) => "raise the daemon's limit on open files",
        Some(Errno::NOSPC | Errno::DQUOT) => "free some space",
        Some(Errno::NOMEM) => "free some memory",
        _ => usually,
    }
}

/// Returns a sentence for the user if the disk that holds `dir` has no room left.
pub fn full_disk(dir: &Path) -> Option<String> {
    let disk = rustix::fs::statvfs(dir).ok()?;
    // A file system that has no such limit reports a total of zero.
    let lacks_blocks = disk.f_blocks > 0 && disk.f_bavail == 0;
    let lacks_inodes = disk.f_files > 0 && disk.f_favail == 0;
    (lacks_blocks || lacks_inodes)
        .then(|| format!("the disk of {} is full; free some space there", dir.display()))
}
