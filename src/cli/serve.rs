//! The subcommands that run as services, and those that check and reload the daemon's flags.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::args::{Command, RunDir, Serve, Share};
use super::invocation::{Invocation, Refusal};
use super::output::Stdout;
use super::signals::{OnHangUp, listen};
use super::{Severity, complain, hooks};
use crate::base::text::printable;
use crate::daemon::control::client::Client;
use crate::daemon::{self, Ending, Written};
use crate::kube::check_kubeconfig;
use crate::rpc::trace;
use crate::share;
use crate::telemetry::events::restart_advice;
use crate::telemetry::logging;

pub fn serve(flags: &Serve, written: Written, files: &[PathBuf]) -> Result<()> {
    let config = flags.config(written);
    logging::configure(config.logging);
    trace::switch(config.trace);
    // The path is read at the start, since the kernel forgets it once an upgrade has replaced the file.
    let program = std::env::current_exe().context("cannot find our own program; mount /proc")?;
    let check_restart = || {
        let written = if files.is_empty() { config.written.clone() } else { reread(files)?.0.written };
        let has_moved =
            ["--run-dir", "--state-dir"].iter().any(|flag| written.get(*flag) != config.written.get(*flag));
        ensure!(!has_moved, "--run-dir or --state-dir has changed; restart the daemon first");
        ensure!(program.exists(), "{} is gone; put it back", program.display());
        Ok(())
    };
    match daemon::serve(&config, &listen(OnHangUp::Reload)?, &|| reread(files), &check_restart)? {
        Ending::Stop => Ok(()),
        // The process keeps its ID, so whatever supervises it sees no exit.
        Ending::Restart => {
            let cause = std::process::Command::new(&program).args(std::env::args_os().skip(1)).exec();
            Err(cause).context("the backup is restored, but the daemon cannot start again; start it yourself")
        }
    }
}

pub fn share(flags: Share) -> Result<()> {
    if flags.check {
        return Ok(writeln!(Stdout, "The flags are valid: {}.", printable(&flags.config().describe()))?);
    }
    logging::configure(flags.logging.settings());
    share::run(&flags.config(), &listen(OnHangUp::Inherit)?.stop, daemon::report_ready);
    Ok(())
}

/// Reads the flags again. `files` are the flag files that were read at start-up.
fn reread(files: &[PathBuf]) -> Result<(daemon::Config, Vec<String>)> {
    ensure!(!files.is_empty(), "the daemon was started without a flag file; restart it with --flagfile");
    // A pipe would be empty on a second reading, which would look like the removal of every flag.
    if let Some(pipe) = files.iter().find(|file| file.exists() && !file.is_file()) {
        bail!("{} is not a regular file, so it cannot be read again; restart the daemon", pipe.display());
    }
    let (invocation, warnings) = Invocation::read();
    match invocation {
        // Only the default file may be missing without an error.
        Ok(Invocation { files: now, .. }) if now.is_empty() => {
            bail!("{} is gone; put it back", files[0].display())
        }
        Ok(Invocation { command: Command::Serve(flags), written, .. }) => {
            Ok((flags.config(written), warnings))
        }
        Ok(_) => bail!("internal error: the daemon's command line is not that of `serve`"),
        Err(Refusal::Flags(errors)) => Err(anyhow!(errors.join(". "))),
        Err(Refusal::Usage(error)) => Err(anyhow!(error.to_string())),
    }
}

pub fn reload(daemon: &RunDir) -> Result<()> {
    let service = std::env::var("MAINPID")
        .ok()
        .and_then(|pid| Pid::from_raw(pid.parse::<u32>().ok()?.try_into().ok()?));
    let client = match (Client::connect(&daemon.run_dir), service) {
        (Ok(client), _) => client,
        // After a change to --run-dir, the socket is not where the file says. systemd still knows the process.
        (Err(_), Some(service)) => {
            return kill_process(service, Signal::HUP).context("cannot signal the daemon");
        }
        (Err(failure), None) => {
            bail!("{failure}. If --run-dir has changed, restart the daemon to apply that")
        }
    };
    let reloaded = client.reload()?;
    for warning in &reloaded.warnings {
        complain(Severity::Warning, warning);
    }
    match &reloaded.applied[..] {
        [] if reloaded.needs_restart.is_empty() => writeln!(Stdout, "Nothing has changed.")?,
        [] => {}
        applied => writeln!(Stdout, "Applied {}.", printable(&applied.join(", ")))?,
    }
    if !reloaded.needs_restart.is_empty() {
        complain(Severity::Warning, &restart_advice(&reloaded.needs_restart));
    }
    Ok(())
}

pub fn validate(flags: &Serve, files: &[PathBuf]) -> Result<()> {
    let config = flags.config(Written::new());
    let unknown = config.grants.limits.unknown_names();
    ensure!(unknown.is_empty(), unknown.join(". "));
    let mut out = Stdout;
    let server = config.kubeconfig.as_ref().map(|file| check_kubeconfig(file, &config.node)).transpose()?;
    match files.first() {
        Some(file) => write!(out, "The flags are valid in {}.", printable(&file.to_string_lossy()))?,
        None => write!(out, "No flag file was read.")?,
    }
    writeln!(out, " The daemon would use:")?;
    for (flag, dir) in flags.directories() {
        writeln!(out, "  {flag}={}", printable(&dir.to_string_lossy()))?;
    }
    if let Some(server) = server {
        writeln!(out, "  the cluster at {}, as the node {}", printable(&server), config.node.name)?;
    }
    for (name, wants) in config.grants.standing.into_iter().collect::<BTreeMap<_, _>>() {
        writeln!(out, "  the standing grant {name}, of {}", printable(&wants.to_string()))?;
    }
    if let Some(webhooks) = config.hooks.webhooks.filter(|_| config.hooks.means.cluster) {
        writeln!(out, "  webhooks at {}", printable(&webhooks.url))?;
        webhooks.check()?;
    }
    hooks::validate(config.hooks.runner, config.hooks.means)
}
