//! Has Podman let go of a volume that no container has.
//!
//! Podman keeps a count and the path of each mounted volume, and mounts only when the count rises from zero. A crash,
//! or an Unmount that did not reach us, leaves the count too high until the next boot. If we unmounted the volume on
//! our own, Podman would give the old path to its next container.

use std::fs;
use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use serde::Deserialize;

use crate::base::linux::programs::find_program;
use crate::base::text::clipped;
use crate::base::timestamp::Timestamp;
use crate::workloads::jobs::{Process, Running};

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_OUTPUT_BYTES: u64 = 16 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Container {
    /// In seconds since 1970. It is negative for a container that has never run.
    exited_at: i64,
    state: String,
}

impl Container {
    /// Podman keeps the volumes of a container that it restarts, though that has no process for a moment.
    fn may_have_its_volumes(&self, recent: i64) -> bool {
        self.exited_at >= recent || !["created", "exited", "stopped"].contains(&self.state.as_str())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("podman has not answered within {TIMEOUT:?}")]
struct Busy;

/// Whether the process is a `podman volume mount`, after which no container has the volume.
pub fn mounts_for_the_host(process: Process) -> bool {
    let line = fs::read(format!("/proc/{}/cmdline", process.pid)).unwrap_or_default();
    let words = line.split(|byte| *byte == 0);
    words
        .take_while(|word| *word != b"run")
        .skip_while(|word| *word != b"volume")
        .any(|word| word == b"mount")
}

/// Takes one from Podman's count, unless a container runs or has ended within `lately`. Returns whether the count was zero.
pub fn let_go(volume: &str, lately: Duration) -> Result<bool> {
    // This fails if another Podman has mounted the volume, such as one with its own `--root`.
    if run(&["volume", "inspect", "--format={{.MountCount}}", volume])?.trim() == "0" {
        return Ok(true);
    }
    // Without --sync, it shows a container as it was before the wait for it.
    let containers =
        match run(&["ps", "--all", "--sync", "--format=json", &format!("--filter=volume={volume}")]) {
            // It waits for each container that is being started, and the count may be that container's.
            Err(cause) if cause.is::<Busy>() => return Ok(false),
            listed => listed?,
        };
    let containers: Vec<Container> =
        serde_json::from_str(&containers).context("cannot read what `podman ps` prints")?;
    let recent = Timestamp::now().unix_seconds().saturating_sub(lately.as_secs()).cast_signed();
    if !containers.iter().any(|container| container.may_have_its_volumes(recent)) {
        run(&["volume", "unmount", volume])?;
    }
    Ok(false)
}

/// Returns what Podman prints.
fn run(arguments: &[&str]) -> Result<String> {
    let program = find_program("podman").context("there is no podman")?;
    let mut outputs = [tempfile::tempfile()?, tempfile::tempfile()?];
    let mut command = Command::new(program);
    command.args(arguments).env_remove("NOTIFY_SOCKET").stdin(Stdio::null());
    let mut child = command.stdout(outputs[0].try_clone()?).stderr(outputs[1].try_clone()?).spawn()?;
    if let Ok(Some(running)) = Running::find(child.id().cast_signed()) {
        // Whether it has ended or the time is up, it is reaped below.
        let _ = poll(&mut [PollFd::new(&running, PollFlags::IN)], TIMEOUT.try_into().ok().as_ref());
    }
    let Some(status) = child.try_wait()? else {
        child.kill()?;
        child.wait()?;
        bail!(Busy);
    };
    let [printed, complaints] = outputs.each_mut().map(|file| -> Result<String> {
        let mut text = String::new();
        file.rewind()?;
        file.take(MAX_OUTPUT_BYTES).read_to_string(&mut text)?;
        Ok(text)
    });
    ensure!(status.success(), "podman ended with {status}: {}", clipped(complaints?.trim()));
    printed
}
