//! Ends a container that its engine has created and never started.
//!
//! If Podman is killed between the two, it forgets the container's process, which would wait for ever.

use std::path::Path;
use std::{fs, io};

use crate::workloads::jobs::{Process, Running};

/// Under runc and crun, the process has this file open while it waits, in a directory that is named after the container.
/// The runtime deletes it to start the container.
const SIGNAL_FILE: &str = "exec.fifo";
/// A process that waits has only a few descriptors, and those of `--preserve-fds`.
const MAX_DESCRIPTORS: usize = 4096;

/// Kills the process if it still waits to be started, and returns whether it did.
pub fn kill_if_unstarted(container: &str, process: Process) -> io::Result<bool> {
    let Some(running) = Running::find_again(process)? else { return Ok(false) };
    let descriptors = fs::read_dir(format!("/proc/{}/fd", process.pid))?.flatten().take(MAX_DESCRIPTORS);
    let mut files = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
    let signal_file = Path::new(container).join(SIGNAL_FILE);
    if !files.any(|file| file.ends_with(&signal_file)) {
        return Ok(false);
    }
    running.kill().map(|()| true)
}
