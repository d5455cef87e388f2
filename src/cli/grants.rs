//! The subcommands that acquire, release, wait for and run with grants.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use super::args::{Acquire, Output, Release, Request, Run, Wait};
use super::output::{Stdout, write_data};
use super::queries::{parse, parse_all};
use super::tables::explain_wait;
use super::{Severity, complain, detach, time_notices};
use crate::base::text::{filled_in, listed};
use crate::base::timestamp::Timestamp;
use crate::daemon::control::client::{Client, Failure};
use crate::grants::LONGEST_TIME;
use crate::rpc::protos::control::{AcquireRequest, AcquireResponse, ReleaseRequest};
use crate::views::{GrantState, GrantView};
use crate::workloads::cdi::{device_name, failed_device_name};
use crate::workloads::jobs::{self, Mark};

/// The exit codes that a shell gives for a command that it cannot run.
const EXIT_NOT_FOUND: u8 = 127;
const EXIT_NOT_EXECUTABLE: u8 = 126;
/// The daemon needs longer to describe a request the further back it is in the queue. So a client asks less often there.
const PAUSE_FOR_EACH_AHEAD: Duration = Duration::from_millis(100);

/// What keeps a grant.
#[derive(Clone, Copy, PartialEq)]
enum Holder {
    /// It lasts until it is released by its name.
    Name,
    Job,
    DetachedJob,
}

/// The fields of a new grant that the client acts on.
#[derive(Deserialize)]
struct Remarks {
    warnings: Vec<String>,
    until: Option<Timestamp>,
}

pub fn acquire(flags: &Acquire) -> Result<()> {
    let acquired = obtain(&flags.name, &flags.request, Holder::Name, &flags.query.daemon.run_dir);
    let mut out = Stdout;
    // Podman ignores an empty `--device "$(nodeplug acquire ...)"`, and would run the job without devices.
    if acquired.is_err() && flags.query.output == Output::Text && !io::stdout().is_terminal() {
        let _ = writeln!(out, "{}", failed_device_name(&flags.name));
    }
    let acquired = acquired?;
    match flags.query.output {
        Output::Text => writeln!(out, "{}", device_name(&flags.name))?,
        output => write_data(&mut out, output, &parse(&acquired.grant)?)?,
    }
    Ok(())
}

pub fn release(flags: &Release) -> Result<()> {
    let Release { name, force, abandon, skip_hooks, daemon } = flags;
    let request = ReleaseRequest {
        name: name.clone(),
        force: *force,
        abandon: *abandon,
        skip_hooks: *skip_hooks,
        ..Default::default()
    };
    let notice = Client::connect(&daemon.run_dir)?.release(&request)?;
    if !notice.is_empty() {
        complain(Severity::Notice, &notice);
    }
    Ok(())
}

/// Acquires a grant and executes the command, so it returns only if it fails. The command replaces this process. It
/// therefore has the identity that the daemon has stored, and its signals, terminal and exit status need no
/// forwarding.
pub fn run(flags: &Run) -> Result<()> {
    let run_dir = &flags.daemon.run_dir;
    let made_up = || format!("run-{}-{:04x}", process::id(), fastrand::u16(..));
    let (name, holder) = match std::env::var(detach::NAME_VARIABLE) {
        Ok(name) => (name, Holder::DetachedJob),
        Err(_) if flags.detach => return detach::start(&flags.name.clone().unwrap_or_else(made_up), run_dir),
        Err(_) => (flags.name.clone().unwrap_or_else(made_up), Holder::Job),
    };
    jobs::announce_job();
    let acquired = obtain(&name, &flags.request, holder, run_dir)?;
    if parse::<Remarks>(&acquired.grant)?.until.is_some() {
        time_notices::start(&name, run_dir);
    }
    let cdi_name = device_name(&name);
    let (program, arguments) = flags.command.split_first().context("give a command after --")?;
    let arguments = arguments.iter().map(|argument| filled_in(argument, "{cdi}", cdi_name.as_ref()));
    if let Some(mark) = acquired.mark {
        Mark(mark).apply().context("cannot mark the job's processes; lift the hard limit of `ulimit -x`")?;
    }
    let mut command = Command::new(program);
    command.env_remove(detach::NAME_VARIABLE);
    for name in &acquired.unset {
        command.env_remove(name);
    }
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
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(if self.cause.kind() == io::ErrorKind::NotFound {
            EXIT_NOT_FOUND
        } else {
            EXIT_NOT_EXECUTABLE
        })
    }
}

/// Asks the daemon for the grant. Asking again after the daemon restarts is safe, since a repeated request gets the
/// same grant.
fn obtain(name: &str, flags: &Request, holder: Holder, run_dir: &Path) -> Result<AcquireResponse> {
    let is_detached = holder == Holder::DetachedJob;
    let deadline = Instant::now() + flags.wait.or(is_detached.then_some(LONGEST_TIME)).unwrap_or_default();
    let progress = Progress::new(is_detached);
    let acquired = Client::persist(
        run_dir,
        deadline,
        |failure| progress.show(&failure.to_string()),
        |client| {
            let left = deadline.saturating_duration_since(Instant::now());
            let request = AcquireRequest {
                name: name.to_owned(),
                devices: flags.devices.0.clone(),
                volumes: flags.volume.clone(),
                claims: flags.claim.clone(),
                claim_templates: flags.claim_template.clone(),
                fs_group: flags.fs_group,
                wait_millis: left.as_micros().div_ceil(1000).try_into().unwrap_or(u64::MAX),
                time_millis: flags.time.map(|time| time.as_millis().try_into().unwrap_or(u64::MAX)),
                tied_to_caller: holder != Holder::Name,
                ..Default::default()
            };
            client.acquire(&request, || progress.show_grant(client, name))
        },
    );
    let acquired = acquired.with_context(|| format!("cannot acquire {name}"))?;
    let Remarks { mut warnings, until } = parse(&acquired.grant)?;
    if flags.time.is_some() && until.is_none() {
        warnings
            .push("the daemon has set no time limit; restart it if it is older than this program".to_owned());
    }
    for warning in warnings {
        complain(Severity::Warning, &warning);
    }
    Ok(acquired)
}

pub fn wait(flags: &Wait) -> Result<()> {
    let deadline = Instant::now() + flags.timeout;
    let progress = Progress::new(false);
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

/// Says why each of the grants is not ready. Without `names` it looks at all grants, but not at other clients'
/// requests that wait.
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

/// Tells a person what is being waited for, whenever that changes.
struct Progress {
    is_read: bool,
    latest: Cell<String>,
    next_look: Cell<Instant>,
}

impl Progress {
    /// A person reads a terminal, or the log of a detached job.
    fn new(is_detached: bool) -> Self {
        Self {
            is_read: is_detached || io::stderr().is_terminal(),
            latest: Cell::default(),
            next_look: Cell::new(Instant::now()),
        }
    }

    fn show(&self, reason: &str) {
        if self.is_read && self.latest.replace(reason.to_owned()) != reason {
            complain(Severity::Waiting, reason);
        }
    }

    fn show_grant(&self, client: &Client, name: &str) {
        if !self.is_read || Instant::now() < self.next_look.get() {
            return;
        }
        let Ok(grants) = client.get("grants", name) else { return };
        let latest = grants.last().and_then(|grant| parse::<GrantView>(grant).ok());
        let ahead = latest.as_ref().and_then(|grant| grant.position).unwrap_or(0).saturating_sub(1);
        self.next_look.set(Instant::now() + PAUSE_FOR_EACH_AHEAD * u32::try_from(ahead).unwrap_or(u32::MAX));
        if let Some(reason) = latest.as_ref().and_then(explain_wait) {
            self.show(&reason);
        }
    }
}
