//! The plugin's command, and every process that it starts.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, set_parent_process_death_signal,
    wait,
};

use super::LOOK_PERIOD;
use crate::base::linux::processes::{Stat, living};
use crate::base::text::{filled_in, listed};
use crate::base::threads::Cancel;
use crate::check::rules::Violation;

const PLACEHOLDER: &str = "{root}";
/// For a check that is cut short. The thread that takes signals ends the process soon after this.
const HASTY_STOP: Duration = Duration::from_secs(2);

pub fn mentions_root(command: &[OsString]) -> bool {
    command.iter().any(|word| word.to_string_lossy().contains(PLACEHOLDER))
}

/// Dropping it ends all its processes.
pub struct PluginCommand {
    command: Command,
    leader: Child,
    /// Children that this process had before it became nodeplug.
    strangers: HashSet<i32>,
}

impl PluginCommand {
    pub fn start(words: &[OsString], root: &Path) -> Result<Self> {
        let mut words = words.iter().map(|word| filled_in(word, PLACEHOLDER, root.as_os_str()));
        let mut command = Command::new(words.next().context("give the plugin's command after --")?);
        // Standard output is for the report. In a group of its own, the plugin hears of Ctrl-C only from us.
        command.args(words).stdin(Stdio::null()).stdout(io::stderr()).process_group(0);
        // SAFETY: the closure makes one system call, and does not allocate.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        // What a script leaves behind becomes our child, so it can be found and stopped.
        set_child_subreaper(Some(getpid())).context("cannot adopt the plugin's processes")?;
        let strangers = children().map(|child| child.pid).collect();
        Ok(Self { leader: spawn(&mut command)?, command, strangers })
    }

    pub fn start_again(&mut self) -> Result<()> {
        let _ = self.stop(HASTY_STOP, &Cancel::never());
        spawn(&mut self.command).map(|leader| self.leader = leader)
    }

    /// How it has ended, if it has. As in a container, what it has left running does not count.
    pub fn ending(&mut self) -> Option<String> {
        // With SIGCHLD ignored, the kernel keeps no status.
        let status = self.leader.try_wait().transpose()?.map(|status| format!(" with {status}"));
        Some(format!("the command has ended{}", status.unwrap_or_default()))
    }

    fn has_processes(&mut self) -> bool {
        if self.ending().is_none() || !self.processes().is_empty() {
            return true;
        }
        // Orphans that have ended would otherwise pass to init, which in a container may never reap them.
        while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
        false
    }

    /// Sends SIGTERM to the command, and then to each process that outlives its parent. None gets it twice from
    /// us, since many programs skip their clean-up at the second. Whatever is left after `patience` is killed.
    pub fn stop(&mut self, patience: Duration, cancel: &Cancel) -> Result<Duration, Violation> {
        let (began, mut told) = (Instant::now(), HashSet::new());
        while self.has_processes() {
            let (processes, leader) = (self.processes(), Pid::from_child(&self.leader).as_raw_pid());
            if began.elapsed() > patience || cancel.is_cancelled() {
                self.kill();
                return Err(Violation(listed(processes.iter().map(|process| &process.name))));
            }
            let has_leader = processes.iter().any(|process| process.pid == leader);
            let due = processes.iter().filter(|process| !has_leader || process.pid == leader);
            due.filter(|process| told.insert(process.pid)).for_each(|process| signal(process, Signal::TERM));
            cancel.sleep(LOOK_PERIOD);
        }
        Ok(began.elapsed())
    }

    fn kill(&mut self) {
        let began = Instant::now();
        // Each round makes orphans for the next. A process that is stuck in the kernel is given up on.
        while self.has_processes() && began.elapsed() < HASTY_STOP {
            self.processes().iter().for_each(|process| signal(process, Signal::KILL));
            std::thread::sleep(LOOK_PERIOD);
        }
    }

    fn processes(&self) -> Vec<Stat> {
        children().filter(|child| !self.strangers.contains(&child.pid)).collect()
    }
}

impl Drop for PluginCommand {
    fn drop(&mut self) {
        let _ = self.stop(HASTY_STOP, &Cancel::never());
    }
}

fn spawn(command: &mut Command) -> Result<Child> {
    let program = command.get_program().to_owned();
    command.spawn().map_err(|cause| anyhow!("cannot run {}: {cause}; check the command", program.display()))
}

fn children() -> impl Iterator<Item = Stat> {
    living(|_| true).into_iter().flatten().filter(|process| process.parent == getpid().as_raw_pid())
}

/// A child's number cannot pass to another process before we reap it.
fn signal(child: &Stat, signal: Signal) {
    // It fails for one that has become another user's, which `stop` then reports as still running.
    let _ = Pid::from_raw(child.pid).map(|pid| kill_process(pid, signal));
}
