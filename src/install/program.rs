//! Runs Podman and systemd's commands.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use crate::base::text::clipped;
use crate::base::threads::Cancel;

const LOOK_PERIOD: Duration = Duration::from_millis(50);

pub fn command(program: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    // Podman would tell systemd that its container is the unit's main process.
    command.args(arguments).stdin(Stdio::null()).env_remove("NOTIFY_SOCKET");
    command
}

/// Returns what the command prints. Ctrl-C does not reach it, since it may be undoing something.
pub fn output_of(command: &mut Command) -> Result<String> {
    let output = command.process_group(0).output().map_err(|cause| cannot_run(command, &cause))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let last_line = complaint.trim().lines().last().unwrap_or("it gave no reason");
    ensure!(
        output.status.success(),
        "{} has failed ({}): {}",
        command.get_program().display(),
        output.status,
        clipped(last_line.trim_start_matches("Error: "))
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

pub fn spawn(command: &mut Command) -> Result<Child> {
    command.spawn().map_err(|cause| cannot_run(command, &cause))
}

/// Returns `None`, and kills the child, if it has not ended by `deadline` or `cancel`.
pub fn wait_for(mut child: Child, deadline: Option<Instant>, cancel: &Cancel) -> Result<Option<ExitStatus>> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        if cancel.is_cancelled() || deadline.is_some_and(|deadline| Instant::now() > deadline) {
            child.kill()?;
            child.wait()?;
            return Ok(None);
        }
        cancel.sleep(LOOK_PERIOD);
    }
}

fn cannot_run(command: &Command, cause: &io::Error) -> anyhow::Error {
    let program = command.get_program().display();
    let advice = if cause.kind() == io::ErrorKind::NotFound { "; install it" } else { "" };
    anyhow!("cannot run {program}: {cause}{advice}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_has_the_programs_last_line_or_says_that_there_is_none() {
        let failure = |script| output_of(&mut command("sh", &["-c", script])).unwrap_err().to_string();
        assert_eq!(failure("echo 'a\nError: b' >&2; exit 3"), "sh has failed (exit status: 3): b");
        assert_eq!(failure("exit 3"), "sh has failed (exit status: 3): it gave no reason");
    }
}
