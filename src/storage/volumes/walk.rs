//! Changes each file of a volume, and goes on past those that cannot be changed.
//!
//! Another container may be changing the tree meanwhile. So each file is reached through its directory's
//! descriptor, and no link is followed and no mount entered.

use std::ffi::{CStr, OsStr};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Dir, FileType, Mode, OFlags, ResolveFlags, Stat, fstat, open, openat2};
use rustix::io::Errno;

use crate::base::files::is_shortage;
use crate::base::text::clipped;
use crate::base::threads::Cancel;

const MAX_DEPTH: usize = 512;

/// A file that is held open, without being opened for reading or writing.
pub struct HeldFile {
    pub descriptor: OwnedFd,
    pub stat: Stat,
}

impl HeldFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::of(open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
    }

    fn of(descriptor: OwnedFd) -> io::Result<Self> {
        Ok(Self { stat: fstat(&descriptor)?, descriptor })
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    /// A path for system calls that do not accept such a descriptor. It leads to this very file, even if the file
    /// is a link.
    pub fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.descriptor.as_raw_fd())
    }

    fn open_entry(&self, name: &CStr, flags: OFlags) -> Result<OwnedFd, Errno> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        openat2(&self.descriptor, name, flags, Mode::empty(), ResolveFlags::NO_XDEV)
    }
}

struct Walk<'a> {
    change: &'a dyn Fn(&HeldFile) -> io::Result<()>,
    cancel: &'a Cancel,
    /// The path of the file that is being visited, relative to the top directory.
    path: PathBuf,
    failures: usize,
    first_failure: Option<String>,
}

/// Applies `change` to each file, and returns a description of the files that could not be changed. The top
/// directory is changed last, so its state shows whether a walk has finished.
pub fn change_all(
    top: &HeldFile,
    cancel: &Cancel,
    change: &dyn Fn(&HeldFile) -> io::Result<()>,
) -> io::Result<Option<String>> {
    let mut walk = Walk { change, cancel, path: ".".into(), failures: 0, first_failure: None };
    walk.visit(top, 0)?;
    Ok(walk.first_failure.map(|first| match walk.failures {
        1 => first,
        all => format!("{first} and {} more", all - 1),
    }))
}

impl Walk<'_> {
    fn visit(&mut self, file: &HeldFile, depth: usize) -> io::Result<()> {
        if file.kind() == FileType::Directory {
            let entries = self.visit_entries(file, depth);
            self.tolerate(entries)?;
        }
        self.tolerate((self.change)(file))
    }

    fn visit_entries(&mut self, dir: &HeldFile, depth: usize) -> io::Result<()> {
        if depth == MAX_DEPTH {
            return Err(io::Error::other(format!("it is nested more than {MAX_DEPTH} deep")));
        }
        for entry in Dir::new(dir.open_entry(c".", OFlags::DIRECTORY)?)? {
            let entry = entry?;
            if self.cancel.is_cancelled() {
                return Err(ErrorKind::Interrupted.into());
            }
            let name = entry.file_name();
            if [c".", c".."].contains(&name) {
                continue;
            }
            self.path.push(OsStr::from_bytes(name.to_bytes()));
            let visited = match dir.open_entry(name, OFlags::PATH) {
                Err(Errno::NOENT | Errno::XDEV) => Ok(()),
                Err(cause) => Err(cause.into()),
                Ok(descriptor) => HeldFile::of(descriptor).and_then(|file| self.visit(&file, depth + 1)),
            };
            self.tolerate(visited)?;
            self.path.pop();
        }
        Ok(())
    }

    /// Records a failure that concerns only the current file. Any other failure ends the walk, so that the next
    /// walk starts over.
    fn tolerate(&mut self, result: io::Result<()>) -> io::Result<()> {
        let Err(cause) = result else { return Ok(()) };
        let is_kernel_too_old = cause.raw_os_error() == Some(libc::ENOSYS);
        if cause.kind() == ErrorKind::Interrupted || is_shortage(&cause) || is_kernel_too_old {
            return Err(cause);
        }
        self.failures += 1;
        self.first_failure
            .get_or_insert_with(|| format!("{} ({cause})", clipped(&self.path.display().to_string())));
        Ok(())
    }
}
