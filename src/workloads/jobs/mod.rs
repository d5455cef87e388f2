//! The processes of one `nodeplug run`: how they are followed, kept from devices and ended.
//!
//! Everything here may block for some milliseconds, so it is for pool threads.

mod cgroup;
mod filter;
mod helpers;
mod mark;
mod process;

use std::ffi::CStr;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::base::files::{advice, unless_short};
use crate::base::linux::processes::Stat;
use cgroup::OutOfReach;

pub use cgroup::Cgroup;
pub use filter::{DeviceNumber, Filter, Rights};
pub use helpers::is_shared_helper;
pub use mark::Mark;
pub use process::{Process, Running, boot_id};

/// The name that a client has from its start until it becomes its job's command.
const CLIENT_NAME: &CStr = c"nodeplug-run";

/// How the processes of a job are told from all others. It is part of a grant's record.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Job {
    Cgroup(Cgroup),
    /// For a daemon that may not make the cgroup.
    Marked {
        mark: Mark,
        user: u32,
    },
}

/// Why a process cannot become a job.
#[derive(Debug, thiserror::Error)]
pub enum CannotPlan {
    #[error("cannot follow the command: {}; {}", .0, advice(.0, "run it again"))]
    Unreadable(io::Error),
    #[error("cannot confine the command to its devices, since {0}")]
    Unconfined(OutOfReach),
}

impl Job {
    /// Decides how a job that this process begins is followed. It changes nothing.
    pub fn plan(grant: &str, command: Process, user: u32) -> Result<Self, CannotPlan> {
        match Self::plan_cgroup(grant, command)? {
            Some(cgroup) => Ok(Self::Cgroup(cgroup)),
            None => Ok(Self::Marked { mark: Mark::plan(command.pid).map_err(CannotPlan::Unreadable)?, user }),
        }
    }

    /// Chooses the job's cgroup. A job may go without one only if the daemon confines no job at all, which
    /// `nodeplug status` says. Otherwise users rely on every job being confined.
    pub fn plan_cgroup(grant: &str, command: Process) -> Result<Option<Cgroup>, CannotPlan> {
        match Cgroup::plan(grant, command).map_err(CannotPlan::Unreadable)? {
            Ok(cgroup) => Ok(Some(cgroup)),
            Err(reason) if can_confine().map_err(CannotPlan::Unreadable)? => {
                Err(CannotPlan::Unconfined(reason))
            }
            Err(_) => Ok(None),
        }
    }

    pub fn cgroup(&self) -> Option<&Cgroup> {
        match self {
            Self::Cgroup(cgroup) => Some(cgroup),
            Self::Marked { .. } => None,
        }
    }

    /// The mark that the client must put on itself.
    pub fn mark(&self) -> Option<Mark> {
        match self {
            Self::Cgroup(_) => None,
            Self::Marked { mark, .. } => Some(*mark),
        }
    }

    /// Returns `None` once no process is left. Podman's shared helpers do not count.
    ///
    /// The oldest process comes first. The list may be empty for a moment, as one process takes over from another.
    pub fn survivors(&self) -> io::Result<Option<Vec<Stat>>> {
        let pids = match self {
            Self::Cgroup(cgroup) => cgroup.survivors()?,
            Self::Marked { mark, user } => mark.survivors(*user)?,
        };
        let Some(pids) = pids else { return Ok(None) };
        let mut processes = Vec::new();
        for pid in pids {
            processes.extend(unless_short(Stat::read(pid))?);
        }
        processes.sort_by_key(|process| (process.started, process.pid));
        Ok(Some(processes))
    }

    /// Sends SIGKILL to every process, and does not wait. Repeat it until there are no survivors.
    pub fn kill(&self) -> io::Result<()> {
        match self {
            Self::Cgroup(cgroup) => cgroup.kill(),
            Self::Marked { mark, user } => mark.kill(*user),
        }
    }
}

/// Renames the client, so that the daemon can tell as soon as it connects that a job will follow. gRPC takes
/// several milliseconds to send the request, and [`Cgroup::expect_a_move`] can run meanwhile. This only saves
/// time.
pub fn announce_job() {
    let _ = rustix::thread::set_name(CLIENT_NAME);
}

/// Whether the process has called [`announce_job`]. Unlike the rest of this module, this never blocks.
pub fn has_announced_job(pid: i32) -> bool {
    fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name.trim_ascii_end() == CLIENT_NAME.to_bytes())
}

/// A shortage is an error, so that it fails a job instead of leaving it unconfined.
fn can_confine() -> io::Result<bool> {
    let has_cgroups = unless_short(Cgroup::check_access())?.is_some();
    Ok(has_cgroups && Filter::is_supported())
}

/// Says what the daemon cannot do for jobs on this machine, and why.
pub fn limitation() -> Option<String> {
    let cause = match Cgroup::check_access() {
        Ok(()) => Filter::obstacle()?.to_owned(),
        Err(cause) => cause.to_string(),
    };
    Some(format!(
        "the daemon follows their children, but cannot confine them to their devices: {cause}; \
         run it as root, on a machine with cgroup v2"
    ))
}
