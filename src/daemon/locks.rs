//! Takes the directories for this daemon alone, and makes them ready for plugins.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rustix::fs::{FlockOperation, flock};

use super::{Config, control};
use crate::base::layout::{self, CreateDir, Layout, create_private_dir};
use crate::base::threads::{Backoff, Cancel};
use crate::rpc::{FileId, SocketFile};

/// The lock is on a file that only its owner can open. Anyone who can open a directory could lock the directory,
/// and so keep the daemon out.
const LOCK_FILE: &str = ".nodeplug.lock";
/// How long to wait for a directory that is in use. A hook that a killed daemon was just starting holds that
/// daemon's locks and sockets until its exec.
const PATIENCE: Duration = Duration::from_millis(500);
const LOOK_PERIOD: Duration = Duration::from_millis(20);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct InUse(String);

struct Directory<'a> {
    path: &'a Path,
    /// The flag that names the directory.
    flag: &'static str,
    create: CreateDir,
}

/// A lock for each directory. They keep out a second daemon that starts at the same moment.
pub struct Locks {
    _files: Vec<File>,
}

impl Locks {
    pub fn of_daemon(config: &Config) -> Result<Self> {
        let run_dir = &config.run_dir;
        let others = [
            // The directory can be open, since the socket's own mode guards the socket.
            Directory { path: run_dir, flag: "--run-dir", create: layout::create_open_dir },
            Directory { path: &config.state_dir, flag: "--state-dir", create: create_private_dir },
            Directory { path: &config.grants.cdi_dir, flag: "--cdi-dir", create: layout::create_open_dir },
        ];
        Self::take(&config.root_dir, &others, || {
            refuse_if_served(&control::socket_path(run_dir), "--run-dir", run_dir)
        })
    }

    pub fn of_root(root: &Path) -> Result<Self> {
        Self::take(root, &[], || Ok(()))
    }

    /// Locks the state directory, so that the store can be replaced while no daemon runs.
    pub fn of_store(state_dir: &Path) -> Result<Self> {
        create_or_explain(state_dir, "--state-dir", create_private_dir)?;
        Ok(Self { _files: vec![lock(state_dir, "--state-dir")?] })
    }

    /// Locks the directories. It disturbs nothing in any of them unless all are free.
    fn take(root: &Path, others: &[Directory], check_others: impl Fn() -> Result<()>) -> Result<Self> {
        let layout = Layout::new(root);
        let deadline = Instant::now() + PATIENCE;
        let attempt = || {
            refuse_if_served(&layout.register_socket(), "--root-dir", root)?;
            refuse_if_served(&layout.pod_resources_socket(), "--root-dir", root)?;
            check_others()?;
            Self::lock_all(&layout, others)
        };
        Backoff::fixed(LOOK_PERIOD)
            .retry(&Cancel::never(), attempt, |error| error.is::<InUse>() && Instant::now() < deadline)
    }

    fn lock_all(layout: &Layout, others: &[Directory]) -> Result<Self> {
        let root = Directory { path: &layout.root, flag: "--root-dir", create: layout::create_dir };
        let mut locks = Vec::new();
        let mut locked = Vec::new();
        for &Directory { path: dir, flag, create } in [root].iter().chain(others) {
            create_or_explain(dir, flag, create)?;
            let id = FileId::from(&fs::metadata(dir)?);
            if !locked.contains(&id) {
                locks.push(lock(dir, flag)?);
                locked.push(id);
            }
        }
        for (dir, create) in layout.directories() {
            create_or_explain(dir, "--root-dir", create)?;
        }
        Ok(Self { _files: locks })
    }
}

/// Creates a private directory. Its parents are not private, since the other directories may share them.
fn refuse_if_served(socket: &Path, flag: &str, dir: &Path) -> Result<()> {
    let listener = match SocketFile::listener_at(socket) {
        Ok(peer) => peer.pid.map(describe_process),
        Err(error) if error.is_busy() => None,
        Err(error) if error.nobody_listens() => return Ok(()),
        Err(error) => {
            bail!(
                "cannot tell whether {} is in use: {error}; fix that, or choose another {flag}",
                dir.display()
            )
        }
    };
    bail!(InUse(format!(
        "{} is in use: {} listens on {}; stop it, or choose another {flag}",
        dir.display(),
        listener.as_deref().unwrap_or("a kubelet or another nodeplug"),
        socket.display()
    )))
}

fn describe_process(pid: i32) -> String {
    let name = fs::read_to_string(format!("/proc/{pid}/comm"));
    format!("{} (pid {pid})", name.as_deref().map_or("a process", str::trim_end))
}

fn create_or_explain(dir: &Path, flag: &str, create: CreateDir) -> Result<()> {
    let Err(cause) = create(dir) else { return Ok(()) };
    bail!("cannot create {}: {cause}; run as a user who may, or choose another {flag}", dir.display())
}

fn lock(dir: &Path, flag: &str) -> Result<File> {
    let opened =
        File::options().write(true).create(true).truncate(false).mode(0o600).open(dir.join(LOCK_FILE));
    let locked =
        opened.and_then(|file| Ok(flock(&file, FlockOperation::NonBlockingLockExclusive).map(|()| file)?));
    match locked {
        Ok(file) => Ok(file),
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
            bail!(InUse(format!(
                "{} is in use by another nodeplug; stop it, or choose another {flag}",
                dir.display()
            )))
        }
        Err(cause) => bail!("cannot lock {}: {cause}; choose another {flag}", dir.display()),
    }
}
