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
    /// Call it before any thread starts: only then can a process enter a user namespace.
    pub fn prepare(config: &Config) -> Result<Self> {
        let (scratch, dir) = match &config.root_dir {
            Some(dir) => (None, dir.clone()),
            None => {
                // Short, so that a socket's path that fits under kubelet fits here.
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

/// What an earlier check has left must not count against this command, and no other plugin may be disturbed.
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
        let (user, group) = (geteuid().as_raw(), getegid().as_raw());
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
        // The plugin takes itself for root, as in its pod, and has only the user's rights.
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
    }
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let place = Path::new(KUBELET_ROOT);
    if let Some(parent) = place.parent().filter(|_| !place.is_dir()) {
        replace_with_writable_twin(parent, place)?;
        fs::create_dir(place)?;
    }
    Ok(mount_bind_recursive(dir, place)?)
}

/// Only root could make a mount point in the real directory, and that would outlast the check.
fn replace_with_writable_twin(dir: &Path, without: &Path) -> io::Result<()> {
    let original = File::open(dir)?;
    mount("tmpfs", dir, "tmpfs", MountFlags::empty(), c"mode=755")?;
    for entry in fs::read_dir(format!("/proc/self/fd/{}", original.as_raw_fd()))? {
        let entry = entry?;
        let (kind, twin) = (entry.file_type()?, dir.join(entry.file_name()));
        if twin == without {
            continue;
        }
        if kind.is_symlink() {
            symlink(fs::read_link(entry.path())?, twin)?;
        } else {
            if kind.is_dir() { fs::create_dir(&twin) } else { fs::write(&twin, "") }?;
            mount_bind_recursive(entry.path(), twin)?;
        }
    }
    Ok(())
}
