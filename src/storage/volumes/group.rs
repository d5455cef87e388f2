//! Gives a volume's files to a group, as kubelet does for a pod's `fsGroup`.

use std::io;
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Gid, Mode, chmod, chownat};

use super::walk::{HeldFile, change_all};
use crate::base::threads::Cancel;
use crate::rpc::Failure;

const DIRECTORY_BITS: u32 = 0o2770;
const FILE_BITS: u32 = 0o660;
/// The permission bits, with and without the set-ID and sticky bits.
const ALL_MODE_BITS: u32 = 0o7777;
const PERMISSION_BITS: u32 = 0o777;

/// Gives the files at and below `top` to the group. If the top directory already has the right group and mode, the
/// rest is assumed to have them too. Returns a warning about any files that keep their group.
pub fn give_to_group(top: &Path, group: u32, cancel: &Cancel) -> Result<Option<String>, Failure> {
    let walk = || {
        let top = HeldFile::open(top)?;
        if top.stat.st_gid == group && top.stat.st_mode & DIRECTORY_BITS == DIRECTORY_BITS {
            return Ok(None);
        }
        change_all(&top, cancel, &|file| give(file, group))
    };
    let unchanged = walk().map_err(|cause| {
        let failed = format!("cannot give {} to group {group}", top.display());
        Failure::of_io(failed, &cause, "leave --fs-group out")
    })?;
    Ok(unchanged
        .map(|files| format!("cannot give {files} to group {group}; if it needs them, change them yourself")))
}

fn give(file: &HeldFile, group: u32) -> io::Result<()> {
    let mode = match file.kind() {
        FileType::Directory => file.stat.st_mode & ALL_MODE_BITS | DIRECTORY_BITS,
        // The set-ID bits are cleared, since a set-ID program would hand the group to whoever runs it.
        FileType::RegularFile | FileType::Fifo | FileType::Socket => {
            file.stat.st_mode & PERMISSION_BITS | FILE_BITS
        }
        _ => return Ok(()),
    };
    // If the group cannot be changed, neither is the mode, so that the old group gains nothing.
    chownat(&file.descriptor, "", None, Some(Gid::from_raw(group)), AtFlags::EMPTY_PATH)?;
    Ok(chmod(file.path(), Mode::from_raw_mode(mode))?)
}
