//! Runs a program in a process group of its own, and sees to it that the group ends with it.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open, pidfd_send_signal};

use super::strays::Mark;
use crate::base::threads::{Backoff, Cancel, when_ready};

/// How long processes may outlive the program, and also the time between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
/// The group is polled, since nothing tells us when it is empty.
const LOOK_PERIOD: Duration = Duration::from_millis(20);
const CHUNK_BYTES: usize = 16 << 10;
/// How many chunks are read after the end. They empty a pipe of the largest size, so any more come from a process
/// that has left the group.
const MAX_LAST_CHUNKS: usize = (1 << 20) / CHUNK_BYTES;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// The resources used by the program, and by the children that it has waited for.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub user: Duration,
    pub system: Duration,
    pub max_rss_bytes: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("was not started: {0}")]
    NotStarted(io::Error),
    #[error("failed ({0})")]
    Failed(ExitStatus),
    #[error("timed out after {}, and was killed", humantime::format_duration(*.0))]
    TimedOut(Duration),
    #[error("flooded its output, and was killed")]
    Flooded,
    #[error("left the process {0:?} behind, which was killed")]
    LeftBehind(String),
    #[error("may have left a process behind, and we cannot look for it: {0}; raise the daemon's limits")]
    Unaccounted(io::Error),
    #[error("was stopped")]
    Stopped,
}

/// Takes each chunk of output, and returns whether more is welcome.
type Output<'a> = &'a mut dyn FnMut(Stream, &[u8]) -> bool;

/// Returns once the group has ended, or has been killed and does not die.
pub fn supervise(
    command: &mut Command,
    mark: &Mark,
    timeout: Duration,
    stop: &PipeReader,
    output: Output,
) -> (Option<Usage>, Result<(), Fault>) {
    let mut group = match Group::start(command, mark, output) {
        Ok(group) => group,
        Err(cause) => return (None, Err(Fault::NotStarted(cause))),
    };
    let ended = group.await_end(timeout, stop);
    if ended.is_err() {
        group.end();
    }
    for _ in 0..MAX_LAST_CHUNKS {
        if !group.poll_once(Duration::ZERO, None).is_ok_and(|had_output| had_output) {
            break;
        }
    }
    let Some((status, usage)) = group.exit else {
        // The leader is stuck in the kernel, as on a dead disk. It is reaped whenever it ends, and at worst it stays
        // a zombie.
        let _ = when_ready(group.pidfd, EventFlags::IN, move || _ = reap(group.leader));
        return (None, ended);
    };
    match ended {
        Ok(()) | Err(Fault::LeftBehind(_)) if !status.success() => (Some(usage), Err(Fault::Failed(status))),
        Ok(()) if group.is_flooding => (Some(usage), Err(Fault::Flooded)),
        ended => (Some(usage), ended),
    }
}

struct Group<'a> {
    leader: Pid,
    mark: &'a Mark,
    pidfd: Arc<OwnedFd>,
    exit: Option<(ExitStatus, Usage)>,
    pipes: Vec<(Stream, File)>,
    output: Output<'a>,
    is_flooding: bool,
}

impl<'a> Group<'a> {
    fn start(command: &mut Command, mark: &'a Mark, output: Output<'a>) -> io::Result<Self> {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut child = spawn(command)?;
        let leader = Pid::from_child(&child);
        let pidfd = pidfd_open(leader, PidfdFlags::empty()).inspect_err(|_| {
            let _ = kill_process_group(leader, Signal::KILL);
            let _ = child.wait();
        })?;
        expose_to_oom_killer(leader);
        let stdout = child.stdout.map(|pipe| (Stream::Stdout, OwnedFd::from(pipe).into()));
        let stderr = child.stderr.map(|pipe| (Stream::Stderr, OwnedFd::from(pipe).into()));
        let pipes = stdout.into_iter().chain(stderr).collect();
        Ok(Self { leader, mark, pidfd: pidfd.into(), exit: None, pipes, output, is_flooding: false })
    }

    fn await_end(&mut self, timeout: Duration, stop: &PipeReader) -> Result<(), Fault> {
        let deadline = Instant::now() + timeout;
        while self.exit.is_none() {
            let left = deadline.checked_duration_since(Instant::now()).ok_or(Fault::TimedOut(timeout))?;
            self.poll_once(left, Some(stop))?;
            if self.is_flooding {
                return Err(Fault::Flooded);
            }
        }
        self.await_remaining()
            .map_err(Fault::Unaccounted)?
            .map_or(Ok(()), |name| Err(Fault::LeftBehind(name)))
    }

    /// Waits up to [`GRACE`] for the run's processes to end, and returns the name of a process that is still there.
    fn await_remaining(&mut self) -> io::Result<Option<String>> {
        let deadline = Instant::now() + GRACE;
        loop {
            let member = self.mark.remains(self.leader).map(|mut groups| groups.pop().map(|(_, name)| name));
            if (matches!(member, Ok(None)) && self.exit.is_some()) || deadline <= Instant::now() {
                return member;
            }
            let next_look = Instant::now() + LOOK_PERIOD;
            while let Some(left) = next_look.checked_duration_since(Instant::now()) {
                // This cannot fail without a `stop` pipe.
                let _ = self.poll_once(left, None);
            }
        }
    }

    fn end(&mut self) {
        for signal in [Signal::TERM, Signal::KILL] {
            let groups =
                self.mark.remains(self.leader).unwrap_or_else(|_| vec![(self.leader, String::new())]);
            // A signal fails only if there is nothing left to signal.
            for (group, _) in groups {
                let _ = kill_process_group(group, signal);
            }
            if signal == Signal::KILL {
                let _ = pidfd_send_signal(&self.pidfd, signal);
            }
            let _ = self.await_remaining();
        }
    }

    /// Waits for output or the leader's exit, and takes it in. Returns whether a pipe had anything.
    fn poll_once(&mut self, timeout: Duration, stop: Option<&PipeReader>) -> Result<bool, Fault> {
        let pipes = self.pipes.iter().map(|(_, pipe)| pipe.as_fd());
        let awaited =
            pipes.chain(self.exit.is_none().then(|| self.pidfd.as_fd())).chain(stop.map(AsFd::as_fd));
        let mut polled: Vec<_> = awaited.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
        // With valid descriptors, `poll` fails only on a signal, and then nothing is ready.
        let _ = poll(&mut polled, timeout.try_into().ok().as_ref());
        let ready: Vec<_> = polled.iter().map(|it| !it.revents().is_empty()).collect();

        let mut ready = ready.into_iter();
        let mut had_output = false;
        let mut chunk = [0; CHUNK_BYTES];
        self.pipes.retain_mut(|(stream, pipe)| {
            if ready.next() != Some(true) {
                return true;
            }
            let bytes = pipe.read(&mut chunk).unwrap_or(0);
            had_output = true;
            self.is_flooding = self.is_flooding || !(self.output)(*stream, &chunk[..bytes]);
            bytes > 0 && !self.is_flooding
        });
        if self.exit.is_none() && ready.next() == Some(true) {
            self.exit = reap(self.leader);
        }
        if ready.next() == Some(true) && self.exit.is_none() { Err(Fault::Stopped) } else { Ok(had_output) }
    }
}

/// A file cannot be run while it is open for writing, as for a moment when it is saved.
fn spawn(command: &mut Command) -> io::Result<Child> {
    let deadline = Instant::now() + GRACE;
    let is_busy =
        |cause: &io::Error| cause.kind() == io::ErrorKind::ExecutableFileBusy && Instant::now() < deadline;
    Backoff::fixed(LOOK_PERIOD).retry(&Cancel::never(), || command.spawn(), is_busy)
}

/// Takes back the protection from the OOM killer that the child inherits from the service. Otherwise a hook that
/// leaks memory would get workloads killed.
fn expose_to_oom_killer(child: Pid) -> Option<()> {
    const PROTECTION: i32 = 500;
    const HIGHEST: i32 = 1000;
    // Doing this before the exec would take a fork, which is slower than the spawn.
    let file = format!("/proc/{}/oom_score_adj", child.as_raw_pid());
    let inherited: i32 = fs::read_to_string(&file).ok()?.trim().parse().ok()?;
    fs::write(file, (inherited + PROTECTION).min(HIGHEST).to_string()).ok()
}

/// Collects the status and the usage of a child that has ended.
fn reap(child: Pid) -> Option<(ExitStatus, Usage)> {
    let mut status = 0;
    let mut usage = MaybeUninit::<libc::rusage>::uninit();
    // SAFETY: both pointers are valid for the call, which fills them in when it returns the child's ID.
    // Neither std nor rustix offers wait4, the only call that gives one child's usage.
    let usage = unsafe {
        let reaped = libc::wait4(child.as_raw_pid(), &mut status, libc::WNOHANG, usage.as_mut_ptr());
        (reaped == child.as_raw_pid()).then(|| usage.assume_init())?
    };
    let time =
        |it: libc::timeval| Duration::from_secs(it.tv_sec as u64) + Duration::from_micros(it.tv_usec as u64);
    let max_rss_bytes = usage.ru_maxrss as u64 * 1024;
    Some((
        ExitStatus::from_raw(status),
        Usage { user: time(usage.ru_utime), system: time(usage.ru_stime), max_rss_bytes },
    ))
}
