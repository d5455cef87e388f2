//! The commands and containers that use grants. Each is identified so that a later process with the same PID is
//! not mistaken for it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{fs, io};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use crate::base::linux::processes::Stat;
use crate::base::threads::is_ready;

/// A PID and a start time, which together are unique within one boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    /// In clock ticks since the boot.
    pub started: u64,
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
            // `INVAL` and `NOENT` mean that the number belongs to a thread.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
            opened => opened?,
        };
        let stat = Stat::read(pid);
        // Check for the end after the read. If the process still runs, the PID was its own throughout the read.
        if is_ready(&pidfd, PollFlags::IN) {
            return Ok(None);
        }
        Ok(Some(Self { process: Process { pid, started: stat?.started }, pidfd }))
    }

    pub fn find_again(process: Process) -> io::Result<Option<Self>> {
        Ok(Self::find(process.pid)?.filter(|found| found.process == process))
    }

    /// Sends SIGKILL, and does not wait. A process that has ended already is no error.
    pub fn kill(&self) -> io::Result<()> {
        self.signal(Signal::KILL)
    }

    /// Sends SIGTERM, and does not wait. SIGCONT follows, since a process that was stopped could not act on it.
    pub fn terminate(&self) -> io::Result<()> {
        self.signal(Signal::TERM)?;
        self.signal(Signal::CONT)
    }

    fn signal(&self, signal: Signal) -> io::Result<()> {
        match pidfd_send_signal(&self.pidfd, signal) {
            Err(Errno::SRCH) => Ok(()),
            sent => Ok(sent?),
        }
    }

    pub fn has_ended(&self) -> bool {
        is_ready(&self.pidfd, PollFlags::IN)
    }
}

/// The descriptor becomes readable when the process ends.
impl AsFd for Running {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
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
