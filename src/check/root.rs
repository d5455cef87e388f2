//! The root directory of the throwaway host, and the mount namespace that puts it at kubelet's path.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind_recursive, mount_change};
use rustix::process::{getegid, geteuid};
use tempfile::TempDir;
use walkdir::WalkDir;

use super::Config;
use super::command::mentions_root;
use crate::base::layout::{KUBELET_ROOT, Layout};
use crate::daemon::{Locks, remove_socket};
use crate::rpc::SocketFile;

pub struct Root {
    pub(super) path: PathBuf,
    _locks: Locks,
    _scratch: Option<TempDir>,
}

impl Root {
    /// Prepares the root directory. Call this before any thread starts, since only then can a process enter a user
    /// namespace.
    pub fn prepare(config: &Config) -> Result<Self> {
        let (scratch, dir) = match &config.root_dir {
            Some(dir) => (None, dir.clone()),
            None => {
                // The name is short, so that a socket's path that fits under kubelet fits here too.
                let scratch = TempDir::with_prefix("np.");
                let scratch =
                    scratch.context("cannot make a scratch directory; set TMPDIR, or give --root-dir")?;
                let dir = scratch.path().to_owned();
                (Some(scratch), dir)
            }
        };
        let locks = Locks::of_root(&dir)?;
        clear_dead_sockets(&dir)?;
        let needs_namespace = !mentions_root(&config.command) && dir != Path::new(KUBELET_ROOT);
        if needs_namespace {
            show_at_kubelets_path(&dir).map_err(|cause| {
                anyhow!(
                    "cannot make a private mount namespace with the host at {KUBELET_ROOT}: {cause}; pass {{root}} \
                     to the plugin's flag for that path, or give --root-dir={KUBELET_ROOT} as a user who may write there"
                )
            })?;
        }
        let path = if needs_namespace { KUBELET_ROOT.into() } else { dir };
        Ok(Self { path, _locks: locks, _scratch: scratch })
    }
}

/// Removes the sockets that an earlier check has left, so that they do not count against this command. It fails if
/// a plugin still listens on one, since no other plugin may be disturbed.
fn clear_dead_sockets(root: &Path) -> Result<()> {
    let Layout { registry, device_plugins, .. } = Layout::new(root);
    for entry in [registry, device_plugins].into_iter().flat_map(WalkDir::new).flatten() {
        if SocketFile::pin(entry.path()).is_ok() {
            ensure!(
                SocketFile::listener_at(entry.path()).is_err_and(|error| error.nobody_listens()),
                "{} is in use: a plugin listens on {}; stop it, or choose another --root-dir",
                root.display(),
                entry.path().display()
            );
            remove_socket(entry.path())?;
        }
    }
    Ok(())
}

fn show_at_kubelets_path(dir: &Path) -> io::Result<()> {
    if unshare(CloneFlags::CLONE_NEWNS).is_err() {
        let user = geteuid().as_raw();
        let group = getegid().as_raw();
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
        // The plugin appears to run as root, as in its pod, but has only the user's rights.
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
    }
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let mount_point = Path::new(KUBELET_ROOT);
    if let Some(parent) = mount_point.parent().filter(|_| !mount_point.is_dir()) {
        replace_with_writable_copy(parent, mount_point)?;
        fs::create_dir(mount_point)?;
    }
    Ok(mount_bind_recursive(dir, mount_point)?)
}

/// Covers `dir` with a tmpfs that shows the same entries, except for `without`. Only root could make a mount point
/// in the real directory, and that mount point would outlast the check.
fn replace_with_writable_copy(dir: &Path, without: &Path) -> io::Result<()> {
    let original = File::open(dir)?;
    mount("tmpfs", dir, "tmpfs", MountFlags::empty(), c"mode=755")?;
    for entry in fs::read_dir(format!("/proc/self/fd/{}", original.as_raw_fd()))? {
        let entry = entry?;
        let kind = entry.file_type()?;
        let copy = dir.join(entry.file_name());
        if copy == without {
            continue;
        }
        if kind.is_symlink() {
            symlink(fs::read_link(entry.path())?, copy)?;
        } else {
            if kind.is_dir() {
                fs::create_dir(&copy)?;
            } else {
                fs::write(&copy, "")?;
            }
            mount_bind_recursive(entry.path(), copy)?;
        }
    }
    Ok(())
}
