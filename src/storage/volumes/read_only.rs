//! Read-only mounts of volumes, for jobs. A job has no runtime that would make them.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags, move_mount, open_tree, unmount};
use serde::{Deserialize, Serialize};

use super::paths::let_user_reach;
use super::{Consumer, Mounted, mount_table};
use crate::base::layout::{Layout, create_dir};
use crate::rpc::Failure;

/// A grant's mount directory, its `volumes` directory and its directory below `pods/`.
const GRANT_DIR_LEVELS: usize = 3;

/// The directory of one grant's read-only mounts. It is stored with the grant before any mount is made.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReadOnlyMounts(PathBuf);

impl ReadOnlyMounts {
    pub fn new(root: &Path, consumer: &Consumer) -> Self {
        Self(Layout::new(root).pods.join(&consumer.uid).join("volumes/nodeplug.local~read-only"))
    }

    /// Returns a path at which the volume, and every mount below it, is read-only.
    pub fn show(&self, root: &Path, consumer: &Consumer, volume: &Mounted) -> Result<String, Failure> {
        let real = volume.real_path();
        if mount_table()?.is_read_only_throughout(real) {
            return Ok(volume.host_path.clone());
        }
        let target = self.0.join(&volume.volume);
        self.mount(real, &target).map_err(|cause| {
            let advice = "that needs Linux 5.12 and a daemon that runs as root; otherwise use `acquire` and a container";
            Failure::of_io(format!("cannot make the pv {} read-only", volume.volume), &cause, advice)
        })?;
        let_user_reach(&Layout::new(root), &target, consumer.user)?;
        Ok(target.display().to_string())
    }

    fn mount(&self, source: &Path, target: &Path) -> io::Result<()> {
        let flags =
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
        let copy = File::from(open_tree(CWD, source, flags)?);
        // A copy that is not private would pass its unmounting on to the mounts below the volume.
        let change = libc::mount_attr {
            attr_set: libc::MOUNT_ATTR_RDONLY,
            attr_clr: 0,
            propagation: rustix::mount::MountPropagationFlags::PRIVATE.bits().into(),
            userns_fd: 0,
        };
        let scope = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
        // SAFETY: the call reads the empty path and `change`, whose size it is given, and keeps neither.
        let result = unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                copy.as_raw_fd(),
                c"".as_ptr(),
                scope,
                &raw const change,
                size_of_val(&change),
            )
        };
        if result < 0 {
            return Err(io::Error::last_os_error());
        }
        create_dir(&self.0)?;
        if copy.metadata()?.is_dir() {
            create_dir(target)?;
        } else {
            File::create_new(target)?;
        }
        Ok(move_mount(&copy, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
    }

    /// Unmounts and removes the mounts. No data can be lost, since nothing is removed recursively and the kernel
    /// refuses to remove a mount point.
    pub fn remove(&self) -> Result<(), Failure> {
        let remove = |entry: io::Result<fs::DirEntry>| {
            let target = entry?.path();
            // This fails if nothing is mounted there. If it fails for another reason, the removal below fails too.
            let _ = unmount(&target, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
            fs::remove_dir(&target).or_else(|cause| match cause.kind() {
                ErrorKind::NotADirectory => fs::remove_file(&target),
                _ => Err(cause),
            })
        };
        match fs::read_dir(&self.0).and_then(|mut entries| entries.try_for_each(remove)) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Failure::of_io(
                format!("cannot clear {}", self.0.display()),
                &cause,
                "unmount what is there",
            )),
            _ => {
                // A directory that still holds a driver's volume stays.
                for dir in self.0.ancestors().take(GRANT_DIR_LEVELS) {
                    let _ = fs::remove_dir(dir);
                }
                Ok(())
            }
        }
    }
}
