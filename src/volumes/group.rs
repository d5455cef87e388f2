//! Gives a volume's files to a group, as kubelet does for a pod's `fsGroup`.
//!
//! Another container may be changing the tree meanwhile. So each file is reached through its directory's
//! descriptor, and no link is followed and no mount entered.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{
    AtFlags, Dir, FileType, Gid, Mode, OFlags, ResolveFlags, Stat, chmod, chownat, fstat, open, openat2,
};
use rustix::io::Errno;

use crate::rpc::Failure;
use crate::threads::Cancel;

const MAX_DEPTH: usize = 512;
const DIRECTORY_BITS: u32 = 0o2770;
const FILE_BITS: u32 = 0o660;

struct Walk<'a> {
    group: u32,
    cancel: &'a Cancel,
}

/// The top directory comes last. So if that is as it should be, the rest is taken to be too.
pub fn give_to_group(top: &Path, group: u32, cancel: &Cancel) -> Result<(), Failure> {
    let walk = || {
        let top = open(top, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let stat = fstat(&top)?;
        if stat.st_gid == group && stat.st_mode & DIRECTORY_BITS == DIRECTORY_BITS {
            return Ok(());
        }
        Walk { group, cancel }.visit(&top, &stat, 0)
    };
    walk().map_err(|cause: io::Error| {
        Failure::of_io(
            format!("cannot give {} to group {group}", top.display()),
            &cause,
            "leave --fs-group out",
        )
    })
}

impl Walk<'_> {
    fn visit(&self, file: &OwnedFd, stat: &Stat, depth: usize) -> io::Result<()> {
        let mode = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => {
                self.visit_entries(file, depth)?;
                stat.st_mode & 0o7777 | DIRECTORY_BITS
            }
            // A set-ID program would hand the group to whoever runs it.
            FileType::RegularFile | FileType::Fifo | FileType::Socket => stat.st_mode & 0o777 | FILE_BITS,
            _ => return Ok(()),
        };
        chownat(file, "", None, Some(Gid::from_raw(self.group)), AtFlags::EMPTY_PATH)?;
        Ok(chmod(format!("/proc/self/fd/{}", file.as_raw_fd()), Mode::from_raw_mode(mode))?)
    }

    fn visit_entries(&self, dir: &OwnedFd, depth: usize) -> io::Result<()> {
        if depth == MAX_DEPTH {
            return Err(io::Error::other(format!("it is nested more than {MAX_DEPTH} deep")));
        }
        let at = |name: &CStr, flags| {
            openat2(
                dir,
                name,
                flags | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
                ResolveFlags::NO_XDEV,
            )
        };
        for entry in Dir::new(at(c".", OFlags::DIRECTORY)?)? {
            let entry = entry?;
            if self.cancel.is_cancelled() {
                return Err(io::ErrorKind::Interrupted.into());
            }
            match at(entry.file_name(), OFlags::PATH) {
                _ if [c".", c".."].contains(&entry.file_name()) => {}
                Err(Errno::NOENT | Errno::XDEV) => {}
                opened => {
                    let file = opened?;
                    self.visit(&file, &fstat(&file)?, depth + 1)?;
                }
            }
        }
        Ok(())
    }
}
