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
use super::api::ScratchApi;
use crate::base::linux::processes::{Stat, living};
use crate::base::text::{filled_in, listed};
use crate::base::threads::Cancel;
use crate::check::rules::Violation;

const PLACEHOLDER: &str = "{root}";
/// How long the processes get when a check is cut short. The thread that takes signals ends our own process soon
/// after this.
const HASTY_STOP: Duration = Duration::from_secs(2);

pub fn mentions_root(command: &[OsString]) -> bool {
    command.iter().any(|word| word.to_string_lossy().contains(PLACEHOLDER))
}

/// The running command. Dropping it ends all the command's processes.
pub struct PluginCommand {
    command: Command,
    leader: Child,
    /// The children that this process had before it executed nodeplug. They are not the plugin's.
    inherited_children: HashSet<i32>,
}

impl PluginCommand {
    pub fn start(words: &[OsString], root: &Path, api: &ScratchApi) -> Result<Self> {
        let values = [
            (PLACEHOLDER, root.as_os_str()),
            ("{kubeconfig}", api.kubeconfig.as_os_str()),
            ("{node}", api.node.as_ref()),
        ];
        let fill_in = |word: &OsString| {
            values.iter().fold(word.clone(), |word, (name, value)| filled_in(&word, name, value))
        };
        let mut words = words.iter().map(fill_in);
        let mut command = Command::new(words.next().context("give the plugin's command after --")?);
        // These replace the user's own, so that a driver never publishes to a real cluster by accident.
        command.env("KUBECONFIG", &api.kubeconfig).env("NODE_NAME", &api.node);
        // Standard output is for the report. The plugin gets a process group of its own, so that Ctrl-C reaches
        // only us.
        command.args(words).stdin(Stdio::null()).stdout(io::stderr()).process_group(0);
        // SAFETY: the closure makes one system call, and does not allocate.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        // What a script leaves behind becomes our child, so it can be found and stopped.
        set_child_subreaper(Some(getpid())).context("cannot adopt the plugin's processes")?;
        let inherited_children = children().map(|child| child.pid).collect();
        Ok(Self { leader: spawn(&mut command)?, command, inherited_children })
    }

    pub fn start_again(&mut self) -> Result<()> {
        let _ = self.stop(HASTY_STOP, &Cancel::never());
        self.leader = spawn(&mut self.command)?;
        Ok(())
    }

    /// Describes how the command has ended, if it has. As in a container, processes that it has left running do not
    /// count.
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

    /// Sends SIGTERM to the command, and then to each process that outlives its parent. No process gets the signal
    /// twice from us, since many programs skip their clean-up at a second one. Whatever is left after `patience` is
    /// killed.
    pub fn stop(&mut self, patience: Duration, cancel: &Cancel) -> Result<Duration, Violation> {
        let began = Instant::now();
        let mut told = HashSet::new();
        while self.has_processes() {
            let processes = self.processes();
            let leader = Pid::from_child(&self.leader).as_raw_pid();
            if began.elapsed() > patience || cancel.is_cancelled() {
                self.kill();
                return Err(Violation(listed(processes.iter().map(|process| &process.name))));
            }
            let has_leader = processes.iter().any(|process| process.pid == leader);
            let due = processes.iter().filter(|process| !has_leader || process.pid == leader);
            for process in due {
                if told.insert(process.pid) {
                    signal(process, Signal::TERM);
                }
            }
            cancel.sleep(LOOK_PERIOD);
        }
        Ok(began.elapsed())
    }

    fn kill(&mut self) {
        let began = Instant::now();
        // Each round turns the children of the killed processes into ours, for the next round. A process that is
        // stuck in the kernel is given up on.
        while self.has_processes() && began.elapsed() < HASTY_STOP {
            for process in &self.processes() {
                signal(process, Signal::KILL);
            }
            std::thread::sleep(LOOK_PERIOD);
        }
    }

    fn processes(&self) -> Vec<Stat> {
        children().filter(|child| !self.inherited_children.contains(&child.pid)).collect()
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

/// Signals a child. That is safe, since a child's PID cannot pass to another process before we reap the child.
fn signal(child: &Stat, signal: Signal) {
    if let Some(pid) = Pid::from_raw(child.pid) {
        // This fails for a process that has become another user's. `stop` then reports it as still running.
        let _ = kill_process(pid, signal);
    }
}
