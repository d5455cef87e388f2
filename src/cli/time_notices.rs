//! Tells a job on its standard error that its time is nearly up, and then that it is up.
//!
//! `nodeplug run` becomes the job's command, so a small process of its own does this. The daemon could not, since root
//! must not write to a file that a user has chosen.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{ForkResult, fork};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::args::TimeNotices;
use super::queries::parse_all;
use super::{Severity, complain};
use crate::base::timestamp::{Timestamp, in_two_units};
use crate::daemon::control::client::Client;
use crate::grants::warning_before;
use crate::views::GrantView;
use crate::workloads::jobs::Running;

/// The last notice is due this long before the SIGTERM, so that it comes before what the job then prints.
const LEAD: Duration = Duration::from_millis(100);
/// The wall clock may be set, and a reload may change the limit.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);
/// How long to wait before asking again, while the daemon is away.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// The job's time, and when that is up.
type Limit = (Duration, Timestamp);

/// Starts the process that gives the notices. The job runs even if that fails.
pub fn start(name: &str, run_dir: &Path) {
    let start = || -> io::Result<_> {
        // An upgrade may have replaced the program's file while the job waited.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("nodeplug");
        command.args(["time-notices", name, &process::id().to_string(), "--run-dir"]).arg(run_dir);
        command.stdin(Stdio::null()).stdout(Stdio::null()).process_group(0);
        // The process must not stay a child of the command, which may wait for all of its children.
        // SAFETY: between the two forks and the exec, only async-signal-safe functions are called.
        unsafe {
            command.pre_exec(|| match fork()? {
                // The job's SIGTERM reaches this process too, and on a busy machine may do so before the last notice.
                ForkResult::Child => Ok(signal(Signal::SIGTERM, SigHandler::SigIgn).map(drop)?),
                ForkResult::Parent { .. } => libc::_exit(0),
            })
        };
        command.status()
    };
    if let Err(cause) = start() {
        complain(Severity::Warning, &format!("there will be no notice before the job's time is up: {cause}"));
    }
}

pub fn give(TimeNotices { name, pid, daemon }: &TimeNotices) -> Result<()> {
    let _ = rustix::thread::set_name(c"nodeplug");
    let Some(command) = Running::find(*pid)? else { return Ok(()) };
    if let Some((time, until)) = follow(name, &command, &daemon.run_dir)?
        && until.remaining() <= LEAD
    {
        complain(
            Severity::Warning,
            &format!("the time of {name} is up after {}; it gets SIGTERM", in_two_units(time)),
        );
    }
    Ok(())
}

/// Gives the early warning, and returns once the time is up or the command has ended. The result is the latest limit.
fn follow(name: &str, command: &Running, run_dir: &Path) -> Result<Option<Limit>> {
    let mut limit = None;
    let mut has_warned = false;
    loop {
        match limit_of(name, command.process.pid, run_dir) {
            Ok(None) => return Ok(limit.filter(|_| command.has_ended())),
            Ok(known) => limit = known,
            // The limit that is known stays good while the daemon is away.
            Err(_) => {}
        }
        let pause = match limit {
            None => RETRY_PAUSE,
            Some((_, until)) if until.remaining() <= LEAD => return Ok(limit),
            Some((time, until)) if until.remaining() <= warning_before(time) => {
                if !std::mem::replace(&mut has_warned, true) {
                    let left = in_two_units(
                        (until.remaining() + Duration::from_millis(500)).max(Duration::from_secs(1)),
                    );
                    complain(
                        Severity::Warning,
                        &format!("the time of {name} is up in {left}; save your work"),
                    );
                }
                until.remaining().saturating_sub(LEAD)
            }
            Some((time, until)) => {
                has_warned = false;
                until.remaining().saturating_sub(warning_before(time).max(LEAD))
            }
        };
        let timeout = Timespec::try_from(pause.min(LONGEST_SLEEP))?;
        if poll(&mut [PollFd::new(command, PollFlags::IN)], Some(&timeout)).is_ok_and(|ready| ready > 0) {
            return Ok(limit);
        }
    }
}

/// It is `None` if the job has no limit any more.
fn limit_of(name: &str, pid: i32, run_dir: &Path) -> Result<Option<Limit>> {
    let grants: Vec<GrantView> = parse_all(&Client::connect(run_dir)?.get("grants", name)?)?;
    let own = grants.into_iter().find(|grant| grant.pid == Some(pid));
    Ok(own.and_then(|grant| Some((Duration::try_from_secs_f64(grant.time_seconds?).ok()?, grant.until?))))
}
