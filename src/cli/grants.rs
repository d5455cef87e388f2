//! The subcommands that acquire, release, wait for and run with grants.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command, ExitCode};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use super::args::{Acquire, Output, Release, Request, Run, Wait};
use super::client::{Client, Failure};
use super::output::{Stdout, write_json};
use super::queries::{parse, parse_all};
use super::{Severity, complain};
use crate::base::text::{filled_in, listed};
use crate::rpc::protos::control::{AcquireRequest, AcquireResponse, ReleaseRequest};
use crate::views::{GrantState, GrantView};
use crate::workloads::cdi::{device_name, failed_device_name};
use crate::workloads::jobs::{self, Mark};

pub fn acquire(flags: &Acquire) -> Result<()> {
    let acquired = obtain(&flags.name, &flags.request, false, &flags.query.daemon.run_dir);
    let mut out = Stdout;
    // Podman ignores an empty `--device "$(nodeplug acquire ...)"`, and would run the job without devices.
    if acquired.is_err() && flags.query.output == Output::Text && !io::stdout().is_terminal() {
        let _ = writeln!(out, "{}", failed_device_name(&flags.name));
    }
    let acquired = acquired?;
    match flags.query.output {
        Output::Json => write_json(&mut out, &parse(&acquired.grant)?)?,
        Output::Text => writeln!(out, "{}", device_name(&flags.name))?,
    }
    Ok(())
}

pub fn release(flags: &Release) -> Result<()> {
    let Release { name, force, abandon, skip_hooks, daemon } = flags;
    let (name, force, abandon, skip_hooks) = (name.clone(), *force, *abandon, *skip_hooks);
    let request = ReleaseRequest { name, force, abandon, skip_hooks, ..Default::default() };
    let notice = Client::connect(&daemon.run_dir)?.release(&request)?;
    if !notice.is_empty() {
        complain(Severity::Notice, &notice);
    }
    Ok(())
}

/// Returns only if it fails. The command takes this process over, so it has the identity that the daemon has
/// stored, and its signals, terminal and exit status need no forwarding.
pub fn run(flags: &Run) -> Result<()> {
    jobs::announce_job();
    let made_up = || format!("run-{}-{:04x}", process::id(), fastrand::u16(..));
    let name = flags.name.clone().unwrap_or_else(made_up);
    let acquired = obtain(&name, &flags.request, true, &flags.daemon.run_dir)?;
    let cdi_name = device_name(&name);
    let (program, arguments) = flags.command.split_first().context("give a command after --")?;
    let arguments = arguments.iter().map(|argument| filled_in(argument, "{cdi}", cdi_name.as_ref()));
    if let Some(mark) = acquired.mark {
        Mark(mark).apply().context("cannot mark the job's processes; lift the hard limit of `ulimit -x`")?;
    }
    let mut command = Command::new(program);
    acquired.unset.iter().for_each(|name| _ = command.env_remove(name));
    let cause = command.args(arguments).envs(acquired.env).env("NODEPLUG_CDI", &cdi_name).exec();
    Err(CannotRun { program: program.clone(), cause }.into())
}

#[derive(Debug, thiserror::Error)]
#[error("cannot run {}: {cause}; check the command", program.display())]
pub struct CannotRun {
    program: OsString,
    cause: io::Error,
}

impl CannotRun {
    /// As a shell has it.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(if self.cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
    }
}

/// Asking again after the daemon restarts is safe, since a repeated request gets the same grant.
fn obtain(name: &str, flags: &Request, tied_to_caller: bool, run_dir: &Path) -> Result<AcquireResponse> {
    #[derive(Deserialize)]
    struct Remarks {
        warnings: Vec<String>,
    }

    let (deadline, progress) = (Instant::now() + flags.wait, Progress::default());
    let acquired = Client::persist(
        run_dir,
        deadline,
        |failure| progress.show(&failure.to_string()),
        |client| {
            let left = deadline.saturating_duration_since(Instant::now());
            let request = AcquireRequest {
                name: name.to_owned(),
                devices: flags.devices(),
                volumes: flags.volume.clone(),
                claims: flags.claim.clone(),
                fs_group: flags.fs_group,
                wait_millis: left.as_micros().div_ceil(1000).try_into().unwrap_or(u64::MAX),
                tied_to_caller,
                ..Default::default()
            };
            client.acquire(&request, || progress.show_grant(client, name))
        },
    );
    let acquired = acquired.with_context(|| format!("cannot acquire {name}"))?;
    parse::<Remarks>(&acquired.grant)?
        .warnings
        .iter()
        .for_each(|warning| complain(Severity::Warning, warning));
    Ok(acquired)
}

pub fn wait(flags: &Wait) -> Result<()> {
    let (deadline, progress) = (Instant::now() + flags.timeout, Progress::default());
    let look = |client: &Client| match listed(unready(client, &flags.names)?) {
        reasons if reasons.is_empty() => Ok(()),
        reasons => Err(Failure::passing(reasons)),
    };
    match Client::persist(
        &flags.daemon.run_dir,
        deadline,
        |failure| progress.show(&failure.to_string()),
        look,
    ) {
        Err(failure) if failure.may_pass() => {
            bail!("gave up waiting after {}: {failure}", humantime::format_duration(flags.timeout))
        }
        outcome => Ok(outcome?),
    }
}

/// Why each of the grants is not ready. Other clients' requests that wait are not among "all".
fn unready(client: &Client, names: &[String]) -> Result<Vec<String>, Failure> {
    let get = |name| parse_all::<GrantView>(&client.get("grants", name)?).map_err(Failure::lasting);
    let mut grants = Vec::new();
    for name in names {
        // A name may have a grant, and after it a request that waits to take its place.
        let mut namesakes = get(name)?;
        // A member's grant that has the name of a standing one is not what the caller waits for.
        if namesakes.iter().any(|grant| grant.standing) {
            namesakes.retain(|grant| grant.standing);
        }
        if namesakes.iter().all(|grant| grant.reason.is_some()) {
            grants.extend(namesakes.into_iter().last());
        }
    }
    if names.is_empty() {
        grants = get("")?;
        grants.retain(|grant| {
            grant.standing || matches!(grant.state, GrantState::Preparing | GrantState::Ready)
        });
        grants.retain(|grant| grant.state != GrantState::Releasing);
    }
    Ok(grants.into_iter().filter_map(|grant| Some(format!("{} ({})", grant.name, grant.reason?))).collect())
}

/// Tells a person at a terminal what is being waited for, whenever that changes.
#[derive(Default)]
struct Progress(std::cell::Cell<String>);

impl Progress {
    fn show(&self, reason: &str) {
        if io::stderr().is_terminal() && self.0.replace(reason.to_owned()) != reason {
            complain(Severity::Waiting, reason);
        }
    }

    fn show_grant(&self, client: &Client, name: &str) {
        let latest = || parse::<GrantView>(client.get("grants", name).ok()?.last()?).ok()?.reason;
        io::stderr().is_terminal().then(latest).flatten().inspect(|reason| self.show(reason));
    }
}
