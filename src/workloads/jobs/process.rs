//! The commands and containers that use grants, known so that no later process is taken for one of them.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::{fs, io};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use crate::base::linux::processes::Stat;
use crate::base::threads::{is_ready, when_ready};

/// Unique within one boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    /// In clock ticks since the boot.
    started: u64,
}

impl Process {
    pub fn new(pid: i32, started: u64) -> Self {
        Self { pid, started }
    }
}

pub fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// A process that was running when it was found.
pub struct Running {
    pub process: Process,
    pidfd: OwnedFd,
}

impl Running {
    /// `None` means that no such process runs. An error means that we cannot tell.
    pub fn find(pid: i32) -> io::Result<Option<Self>> {
        let Some(id) = Pid::from_raw(pid.max(0)) else { return Ok(None) };
        let pidfd = match pidfd_open(id, PidfdFlags::empty()) {
            // The last two are for a number that now belongs to a thread.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
            opened => opened?,
        };
        let stat = Stat::read(pid);
        // Checked after the read: a process that still runs has kept its number throughout.
        if is_ready(&pidfd, PollFlags::IN) {
            return Ok(None);
        }
        Ok(Some(Self { process: Process { pid, started: stat?.started }, pidfd }))
    }

    pub fn find_again(process: Process) -> io::Result<Option<Self>> {
        Ok(Self::find(process.pid)?.filter(|found| found.process == process))
    }

    /// So that it can be watched for another grant.
    pub fn unwatched(self, exits: &Exits) -> Self {
        // It fails only if there is no such watch.
        let _ = epoll::delete(&exits.0, &self.pidfd);
        self
    }

    /// Sends SIGKILL, and does not wait. A process that has ended already is no error.
    pub fn kill(&self) -> io::Result<()> {
        match pidfd_send_signal(&self.pidfd, Signal::KILL) {
            Err(Errno::SRCH) => Ok(()),
            sent => Ok(sent?),
        }
    }

    pub fn has_ended(&self) -> bool {
        is_ready(&self.pidfd, PollFlags::IN)
    }
}

/// Tells which processes have ended, at a cost that does not grow with those that have not.
pub struct Exits(Arc<OwnedFd>);

impl Exits {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(epoll::create(CreateFlags::CLOEXEC)?)))
    }

    /// The watch lasts until `process` is dropped.
    pub fn watch(&self, process: &Running, token: u64) -> io::Result<()> {
        Ok(epoll::add(&self.0, &process.pidfd, EventData::new_u64(token), EventFlags::IN)?)
    }

    /// The tokens of some of the processes that have ended; of none only if none has.
    pub fn ended(&self) -> Vec<u64> {
        let mut buffer = [MaybeUninit::uninit(); 256];
        let events = epoll::wait(&self.0, &mut buffer, Some(&Timespec::default()));
        events.map(|(events, _)| events.iter().map(|event| event.data.u64()).collect()).unwrap_or_default()
    }

    /// Runs `callback` once, when a process has ended.
    pub fn on_next(&self, callback: impl FnOnce() + Send + 'static) -> io::Result<()> {
        when_ready(self.0.clone(), EventFlags::IN, callback)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_process_with_the_same_number_is_another() {
        let us = Running::find(std::process::id().try_into().unwrap()).unwrap().unwrap().process;
        assert!(Running::find_again(us).unwrap().is_some());
        assert!(Running::find_again(Process { started: us.started - 1, ..us }).unwrap().is_none());
    }
}
