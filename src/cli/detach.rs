//! `nodeplug run --detach`. The daemon has systemd start `nodeplug supervise`, which runs the same command line again
//! with its output in the job's log.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use protobuf::Message;
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, wait};

use super::job_log::JobLog;
use super::output::Stdout;
use super::queries::parse_all;
use super::tables::explain_wait;
use super::{Severity, complain};
use crate::base::threads::Backoff;
use crate::base::timestamp::Timestamp;
use crate::daemon::control::client::Client;
use crate::rpc::protos::control::{DetachRequest, HistoryRequest};
use crate::views::{GrantState, GrantView, HoldView};
use crate::workloads::jobs::is_shared_helper;

/// It tells `nodeplug run` that it is detached already, and under which name.
pub const NAME_VARIABLE: &str = "NODEPLUG_DETACHED_AS";
/// After this time the job is left to itself, even if its request is not in the queue yet.
const START_PATIENCE: Duration = Duration::from_secs(10);
const PAUSES: Backoff = Backoff { first: Duration::from_millis(5), longest: Duration::from_millis(200) };
/// Begins the lines that the supervisor adds to the log.
const PREFIX: &str = "nodeplug: ";

/// Returns once the job runs or waits, so that a request which is refused fails here.
pub fn start(name: &str, run_dir: &Path) -> Result<()> {
    let client = Client::connect(run_dir)?;
    let log = JobLog::of(name)?;
    let length = log.open()?.metadata()?.len();
    let variable = |(name, value): (OsString, OsString)| [name.as_bytes(), b"=", value.as_bytes()].concat();
    let directory =
        std::env::current_dir().context("cannot find the working directory; change to another")?;
    let request = DetachRequest {
        name: name.to_owned(),
        arguments: std::env::args_os().skip(1).map(OsString::into_vec).collect(),
        variables: std::env::vars_os().map(variable).collect(),
        directory: directory.into_os_string().into_vec(),
        log_file: log.path.as_os_str().as_bytes().to_vec(),
        ..Default::default()
    };
    let began = Timestamp::now();
    let unit = client.detach(&request).inspect_err(|_| log.remove_if_empty());
    let unit = unit.with_context(|| format!("cannot detach {name}"))?;

    let deadline = Instant::now() + START_PATIENCE;
    for round in 1.. {
        let has_begun = log.open()?.metadata()?.len() > length;
        let has_ended = has_begun && !log.is_being_written()?;
        if let Some(grant) = own_grant(&client, name).filter(|grant| grant.state != GrantState::Preparing) {
            if let Some(reason) = explain_wait(&grant).filter(|_| grant.state == GrantState::Waiting) {
                complain(Severity::Waiting, &reason);
            }
            break;
        }
        match (has_ended, Instant::now() > deadline) {
            (true, _) if has_run(&client, name, began) => break,
            (true, _) => bail!(refusal_in(&log, length)?),
            (_, true) if has_begun => break,
            (_, true) => bail!("the job {name} has not started; see `journalctl -u {unit}`"),
            _ => std::thread::sleep(PAUSES.after(round)),
        }
    }
    complain(Severity::Notice, &format!("{name} is detached; `nodeplug logs -f {name}` follows its output"));
    Ok(writeln!(Stdout, "{name}")?)
}

/// An earlier grant of the name may still be on its way out.
fn own_grant(client: &Client, name: &str) -> Option<GrantView> {
    let grants: Vec<GrantView> = parse_all(&client.get("grants", name).ok()?).ok()?;
    let uid = rustix::process::geteuid().as_raw();
    grants.into_iter().find(|grant| grant.uid == uid && grant.state != GrantState::Releasing)
}

/// If the history cannot say, the job's log will.
fn has_run(client: &Client, name: &str, began: Timestamp) -> bool {
    let since_millis = Some(began.unix_millis());
    let request =
        HistoryRequest { name: Some(name.to_owned()), since_millis, count: 2, ..Default::default() };
    let holds = client.history(request).ok().and_then(|page| parse_all::<HoldView>(&page.items).ok());
    holds.is_none_or(|holds| holds.iter().any(|hold| Some(hold.since.unix_millis()) >= since_millis))
}

/// The error that the job has added to its log after the first `length` bytes.
fn refusal_in(log: &JobLog, length: u64) -> Result<String> {
    let mut file = File::open(&log.path)?;
    file.seek(SeekFrom::Start(length))?;
    let text = io::read_to_string(file)?;
    let error = text.lines().rev().find_map(|line| line.strip_prefix("error: "));
    Ok(error.or(text.lines().last()).unwrap_or_default().to_owned())
}

/// The main process of the job's unit. Its standard input is the request.
pub fn supervise() -> Result<()> {
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    let request = DetachRequest::parse_from_bytes(&bytes)?;
    let name = &request.name;
    let log = JobLog { path: OsStr::from_bytes(&request.log_file).into() };
    let _lock = log.lock_for_writing()?;
    let mut file = log.open()?;
    writeln!(file, "{PREFIX}{name} was detached at {}", Timestamp::now().local("%F %T"))?;

    // Those of the job's processes that outlive their parents become ours, so that we can wait for them.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let outcome = match run(&request, &file) {
        Ok(status) => format!("{PREFIX}{name} ended at {}, with {status}", Timestamp::now().local("%F %T")),
        Err(cause) => format!(
            "error: cannot start {name} in {}: {cause}",
            OsStr::from_bytes(&request.directory).display()
        ),
    };
    // A full disk is no reason to end what is left of the job.
    let _ = writeln!(file, "{outcome}");
    await_rest_of_job();
    Ok(())
}

fn run(request: &DetachRequest, log: &File) -> io::Result<std::process::ExitStatus> {
    let variables = request.variables.iter().filter_map(|pair| {
        let (name, value) = pair.split_at(pair.iter().position(|byte| *byte == b'=')?);
        Some((OsStr::from_bytes(name), OsStr::from_bytes(&value[1..])))
    });
    let child = Command::new(std::env::current_exe()?)
        .args(request.arguments.iter().map(|argument| OsStr::from_bytes(argument)))
        .env_clear()
        .envs(variables)
        .env(NAME_VARIABLE, &request.name)
        .current_dir(OsStr::from_bytes(&request.directory))
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log.try_clone()?)
        .spawn()?;
    // Orphans are reaped meanwhile, since a job of many days may leave thousands.
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == Pid::from_child(&child) => {
                return Ok(ExitStatusExt::from_raw(status.as_raw()));
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(cause) => return Err(cause.into()),
        }
    }
}

/// systemd kills what is left of a unit once its main process has ended. A job lasts until its last process is gone.
fn await_rest_of_job() {
    for round in 1.. {
        while matches!(wait(WaitOptions::NOHANG), Ok(Some(_))) {}
        if !has_children_in_job() {
            return;
        }
        std::thread::sleep(PAUSES.after(round));
    }
}

/// Podman's shared helpers may have become our children too, and never end.
fn has_children_in_job() -> bool {
    let children = std::fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    children.split_whitespace().filter_map(|pid| pid.parse().ok()).any(|pid| !is_shared_helper(pid))
}
