//! Finds a run's processes in `/proc`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::{fs, io};

use nix::unistd::{self, getpgrp, getsid};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::base::files::unless_short;
use crate::base::linux::processes::{Stat, living};

const VARIABLE: &str = "NODEPLUG_HOOK_RUN";

/// An environment variable that a run's processes inherit. It identifies the processes that have made a group of
/// their own, as `timeout` does, and those whose daemon has died. Its value includes the session, so a process that
/// has called setsid is left alone.
pub struct Mark(OsString);

impl Mark {
    pub fn of_all(tmp_dir: &Path) -> Self {
        Self(tmp_dir.join("").into())
    }

    pub fn of_one(tmp_dir: &Path) -> Self {
        Self(tmp_dir.join(format!("{:016x}", fastrand::u64(..))).into())
    }

    pub fn variable(&self) -> (&'static str, OsString) {
        (VARIABLE, self.in_session(session_of(0).unwrap_or_default()))
    }

    /// The groups of the run that `leader` began, each with the name of a process that is still in it. An
    /// orphan that has ended does not count: it stays until init reaps it, which in a container may be never.
    pub fn remains(&self, leader: Pid) -> io::Result<Vec<(Pid, String)>> {
        // This runs after every run, and `getsid` is far quicker than reading a file of each process.
        let own_pid = std::process::id() as i32;
        let own_session = session_of(0);
        let in_session = living(|pid| pid != own_pid && session_of(pid) == own_session)?;
        self.groups_among(in_session, Some(leader))
    }

    pub fn kill(&self) -> io::Result<()> {
        for (group, _) in self.groups_among(living(|_| true)?, None)? {
            // The group may have ended by now.
            let _ = kill_process_group(group, Signal::KILL);
        }
        Ok(())
    }

    fn groups_among(&self, processes: Vec<Stat>, leader: Option<Pid>) -> io::Result<Vec<(Pid, String)>> {
        let mut groups = BTreeMap::new();
        for process in processes.into_iter().filter(|process| process.group > 1) {
            if Pid::from_raw(process.group) == leader || self.is_on(&process)? {
                groups.insert(process.group, process.name);
            }
        }
        Ok(groups.into_iter().filter_map(|(group, name)| Some((Pid::from_raw(group)?, name))).collect())
    }

    fn is_on(&self, process: &Stat) -> io::Result<bool> {
        if [process.session, getpgrp().as_raw()].contains(&process.group) {
            return Ok(false);
        }
        let wanted =
            [VARIABLE.as_bytes(), b"=", self.in_session(process.session).as_encoded_bytes()].concat();
        let environment =
            unless_short(fs::read(format!("/proc/{}/environ", process.pid)))?.unwrap_or_default();
        Ok(environment.split(|byte| *byte == 0).any(|variable| variable.starts_with(&wanted)))
    }

    fn in_session(&self, session: i32) -> OsString {
        let mut value = OsString::from(format!("{session}:"));
        value.push(&self.0);
        value
    }
}

/// 0 stands for this process.
fn session_of(pid: i32) -> Option<i32> {
    getsid(Some(unistd::Pid::from_raw(pid))).ok().map(unistd::Pid::as_raw)
}
