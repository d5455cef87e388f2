//! A job's cgroup. It is below the client's cgroup, so a systemd unit's limits still apply to the job, and
//! stopping the unit stops the job.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use once_cell::sync::OnceCell;
use rustix::fs::{Access, access};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::helpers::is_shared_helper;
use super::{Process, Running};
use crate::base::linux::mount_table::{MountEntry, MountTable};
use crate::base::linux::processes::cgroup_of;
use crate::base::threads::{Backoff, Cancel};

const PROCESSES: &str = "cgroup.procs";
/// How long to wait for a cgroup to become empty. The kernel still counts a process for a moment after the
/// process has left `cgroup.procs`.
const EXIT_PATIENCE: Duration = Duration::from_millis(200);
const POLLING: Backoff = Backoff { first: Duration::from_micros(200), longest: Duration::from_millis(10) };

/// Holds the cgroup's directory, in the hierarchy of cgroup v2.
#[derive(Clone, Serialize, Deserialize)]
pub struct Cgroup(PathBuf);

/// Why the daemon cannot make a cgroup below that of a process.
#[derive(Debug, thiserror::Error)]
pub enum OutOfReach {
    #[error(
        "the daemon cannot see its cgroup; \
         run it in the daemon's container, or start the daemon in the host's cgroup namespace"
    )]
    Unseen,
    #[error("the daemon cannot write in its cgroup {}: {}; run the daemon as root", .0.display(), .1)]
    Unwritable(PathBuf, io::Error),
}

impl Cgroup {
    /// Chooses the cgroup for a job.
    ///
    /// The same request always gets the same cgroup, so a command that is already in it stays there.
    pub(super) fn plan(grant: &str, command: Process) -> io::Result<Result<Self, OutOfReach>> {
        let Some(present) = directory_of(&command.pid.to_string())? else {
            return Ok(Err(OutOfReach::Unseen));
        };
        if let Err(cause) = may_write(&present) {
            return Ok(Err(OutOfReach::Unwritable(present, cause)));
        }
        let name = format!("nodeplug-{grant}-{}-{}", command.pid, command.started);
        Ok(Ok(Self(if present.ends_with(&name) { present } else { present.join(name) })))
    }

    /// Takes the [`Self::path`] of a cgroup that was planned earlier.
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    /// The process that it was planned for.
    pub fn command(&self) -> Option<Process> {
        let (rest, started) = self.0.file_name()?.to_str()?.rsplit_once('-')?;
        let (_, pid) = rest.rsplit_once('-')?;
        Some(Process::new(pid.parse().ok()?, started.parse().ok()?))
    }

    pub(super) fn check_access() -> io::Result<()> {
        let ours = directory_of("self")?.ok_or_else(|| io::Error::other("cgroup v2 is not mounted"))?;
        may_write(&ours)
            .map_err(|cause| io::Error::other(format!("cannot write in {}: {cause}", ours.display())))
    }

    /// Moves the daemon into the cgroup that it is already in. The kernel waits some 10 ms to move a process,
    /// unless it has just moved one. This way, that wait passes while a job's grant is requested and prepared.
    pub fn expect_a_move() {
        // The mount table grows with each container, and takes longer to read than all the rest.
        static MOUNTS: OnceCell<Vec<MountEntry>> = OnceCell::new();
        if let Ok(mounts) = MOUNTS.get_or_try_init(cgroup_mounts)
            && let Ok(Some(ours)) = directory_among(mounts, "self")
        {
            let _ = write(&ours, PROCESSES, std::process::id());
        }
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// It is safe to repeat.
    pub fn create(&self) -> io::Result<()> {
        match fs::create_dir(&self.0) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => return Ok(()),
            created => created?,
        }
        // The job must be able to read its own cgroup's files, whatever our umask is.
        fs::set_permissions(&self.0, Permissions::from_mode(0o755))?;
        // A user who could make cgroups where the client was can still do that inside the job.
        let parent = fs::metadata(self.parent())?;
        if parent.uid() != rustix::process::geteuid().as_raw() {
            for name in ["", PROCESSES, "cgroup.threads", "cgroup.subtree_control"] {
                chown(self.0.join(name), Some(parent.uid()), Some(parent.gid()))?;
            }
        }
        Ok(())
    }

    pub fn admit(&self, process: &Running) -> io::Result<()> {
        // The kernel takes only a PID, and another process may have the PID of one that has ended.
        if process.has_ended() {
            return Err(Errno::SRCH.into());
        }
        let pid = process.process.pid;
        // The kernel takes as long over a process that is already there.
        let is_inside = cgroup_of(pid)?.is_some_and(|path| path.file_name() == self.0.file_name());
        if is_inside { Ok(()) } else { write(&self.0, PROCESSES, pid) }
    }

    pub(super) fn survivors(&self) -> io::Result<Option<Vec<i32>>> {
        let deadline = Instant::now() + EXIT_PATIENCE;
        for polls in 1.. {
            if !self.is_populated()? {
                return Ok(None);
            }
            let pids = self.without_helpers()?;
            if !pids.is_empty() || Instant::now() > deadline {
                return Ok(Some(pids));
            }
            std::thread::sleep(POLLING.after(polls));
        }
        Ok(Some(Vec::new()))
    }

    pub(super) fn kill(&self) -> io::Result<()> {
        self.without_helpers()?;
        let killed = match write(&self.0, "cgroup.kill", 1) {
            // Linux has that file from 5.14 on.
            Err(cause) if cause.kind() == ErrorKind::NotFound => self.freeze_and_kill(),
            killed => killed,
        };
        unless_gone(killed).map(drop)
    }

    /// Freezes the cgroup while its processes are killed. A frozen process cannot fork, and still dies of SIGKILL.
    fn freeze_and_kill(&self) -> io::Result<()> {
        write(&self.0, "cgroup.freeze", 1)?;
        let kill = |pid| Running::find(pid)?.map_or(Ok(()), |process| process.kill());
        let killed = self.pids().and_then(|pids| pids.into_iter().try_for_each(kill));
        write(&self.0, "cgroup.freeze", 0).and(killed)
    }

    /// Moves whatever is still there back to where the client was, and removes the cgroup.
    pub fn remove(&self) -> io::Result<()> {
        let attempt = || {
            self.pids()?.into_iter().try_for_each(|pid| self.move_out(pid))?;
            self.directories()?.iter().try_for_each(|dir| unless_gone(fs::remove_dir(dir)).map(drop))
        };
        let deadline = Instant::now() + EXIT_PATIENCE;
        let is_busy =
            |cause: &io::Error| cause.kind() == ErrorKind::ResourceBusy && Instant::now() < deadline;
        POLLING.retry(&Cancel::never(), attempt, is_busy)
    }

    pub fn remove_if_empty(&self) {
        let _ = fs::remove_dir(&self.0);
    }

    /// Moves the shared helpers out, and returns the other processes.
    fn without_helpers(&self) -> io::Result<Vec<i32>> {
        let (helpers, others): (Vec<_>, _) = self.pids()?.into_iter().partition(|pid| is_shared_helper(*pid));
        helpers.into_iter().try_for_each(|pid| self.move_out(pid))?;
        Ok(others)
    }

    fn move_out(&self, pid: i32) -> io::Result<()> {
        unless_gone(write(self.parent(), PROCESSES, pid)).map(drop)
    }

    /// Whether any process is in the cgroup or below it. Unlike `cgroup.procs`, this cannot miss a process that
    /// forks.
    fn is_populated(&self) -> io::Result<bool> {
        let events = unless_gone(fs::read_to_string(self.0.join("cgroup.events")))?;
        Ok(events.is_some_and(|events| events.lines().any(|line| line == "populated 1")))
    }

    fn pids(&self) -> io::Result<Vec<i32>> {
        let mut pids = Vec::new();
        for dir in self.directories()? {
            let list = match unless_gone(fs::read_to_string(dir.join(PROCESSES))) {
                // A threaded cgroup's processes are listed in a cgroup above it.
                Err(cause) if cause.kind() == ErrorKind::Unsupported => None,
                list => list?,
            };
            // A process outside our PID namespace is listed as 0, which would mean the daemon itself.
            let numbers =
                list.iter().flat_map(|list| list.lines()).filter_map(|line| line.parse::<i32>().ok());
            pids.extend(numbers.filter(|pid| *pid > 0));
        }
        Ok(pids)
    }

    /// Returns the cgroup's directory and the directories below it, each before its parent.
    fn directories(&self) -> io::Result<Vec<PathBuf>> {
        let mut found = Vec::new();
        for entry in WalkDir::new(&self.0).contents_first(true) {
            let entry = unless_gone(
                entry.map_err(|failure| failure.into_io_error().unwrap_or(ErrorKind::Other.into())),
            )?;
            found.extend(entry.filter(|it| it.file_type().is_dir()).map(walkdir::DirEntry::into_path));
        }
        Ok(found)
    }

    fn parent(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }
}

/// Returns the directory of a process's cgroup, if a mount shows it. `process` is the process's name in `/proc`.
fn directory_of(process: &str) -> io::Result<Option<PathBuf>> {
    directory_among(&cgroup_mounts()?, process)
}

fn cgroup_mounts() -> io::Result<Vec<MountEntry>> {
    Ok(MountTable::read()?.entries().filter(|mount| mount.file_system == "cgroup2").cloned().collect())
}

fn directory_among(mounts: &[MountEntry], process: &str) -> io::Result<Option<PathBuf>> {
    let Some(path) = cgroup_of(process)? else { return Ok(None) };
    // The kernel writes `..` for a cgroup outside our cgroup namespace.
    if path.iter().any(|name| name == "..") {
        return Ok(None);
    }
    let dirs: Vec<_> = mounts
        .iter()
        .filter_map(|mount| Some(mount.point.join(path.strip_prefix(&mount.root).ok()?)))
        .collect();
    // Prefer the usual mount point, because containers' mounts of the hierarchy come and go.
    let usual = dirs.iter().find(|dir| dir.starts_with("/sys/fs/cgroup"));
    Ok(usual.or(dirs.first()).cloned())
}

fn may_write(dir: &Path) -> io::Result<()> {
    access(dir, Access::WRITE_OK)?;
    Ok(access(dir.join(PROCESSES), Access::WRITE_OK)?)
}

fn write(dir: &Path, file: &str, number: impl ToString) -> io::Result<()> {
    File::options().write(true).open(dir.join(file))?.write_all(number.to_string().as_bytes())
}

/// Returns `None` if the cgroup or the process has gone. systemd removes the cgroups of a unit that has
/// stopped, and any process may end at any moment.
fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause)
            if matches!(Errno::from_io_error(&cause), Some(Errno::NOENT | Errno::NODEV | Errno::SRCH)) =>
        {
            Ok(None)
        }
        result => result.map(Some),
    }
}
