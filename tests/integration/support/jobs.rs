//! Processes that outlive the command of a job.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use super::{Process, eventually, has_ended, until};

/// A script that ends at once. It leaves a child that has forked twice, left its session, dropped its variables
/// and closed its files, and prints that child's PID.
pub const LEAVE_A_CHILD: &str = "(setsid env -i /bin/sleep 600 </dev/null >&- 2>&- & echo child $!)";

/// Killed when dropped.
pub struct Orphan(pub i32);

impl Orphan {
    /// Waits until the command has printed the PID, and the child has become `sleep`.
    #[track_caller]
    pub fn of(command: &Process) -> Self {
        let printed = || command.output().split_once("child ")?.1.split_once('\n')?.0.parse().ok();
        let pid = eventually(printed, Option::is_some).unwrap();
        until(|| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "sleep\n"));
        Self(pid)
    }

    pub fn has_ended(&self) -> bool {
        has_ended(&self.0.to_string())
    }
}

impl Drop for Orphan {
    fn drop(&mut self) {
        if !self.has_ended() {
            let _ = kill_process(Pid::from_raw(self.0).unwrap(), Signal::KILL);
            until(|| self.has_ended());
        }
    }
}
