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

use crate::base::files::unless_short;
use crate::base::linux::processes::Stat;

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

impl Job {
    /// Decides how a job that this process begins is followed. It changes nothing.
    pub fn plan(grant: &str, command: Process, user: u32) -> io::Result<Self> {
        match Cgroup::plan(grant, command)? {
            Some(cgroup) => Ok(Self::Cgroup(cgroup)),
            None => Ok(Self::Marked { mark: Mark::plan(command.pid)?, user }),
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
