//! The steps by which a task begins the job of a `nodeplug run`, and ends whatever runs with a grant.

use std::collections::HashSet;
use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};

use super::Task;
use crate::base::files::advice;
use crate::base::text::listed;
use crate::base::threads::Backoff;
use crate::workloads::jobs::{Cgroup, Filter, Job, Process, Running};

/// A process that is stuck in a driver does not end even on SIGKILL.
const KILL_PATIENCE: Duration = Duration::from_secs(10);
const PAUSES: Backoff = Backoff { first: Duration::from_millis(1), longest: Duration::from_millis(50) };

impl Task {
    /// Chooses how the job will be followed. This comes before the grant is first stored, so that the record
    /// names the cgroup by the time that has a device filter.
    pub(super) fn plan_job(&mut self) -> Result<()> {
        let Some(command) = self.grant.job_command() else { return Ok(()) };
        self.grant.job = Some(Job::plan(&self.grant.name, command, self.grant.user.uid)?);
        Ok(())
    }

    /// Moves the client into its cgroup, which has its device filter by then.
    pub(super) fn begin_job(&self, command: Process) -> Result<()> {
        let is_confined = match self.grant.job.as_ref().and_then(Job::cgroup) {
            Some(cgroup) => self.enter(cgroup, command).map_err(|cause| {
                let advice = advice(&cause, "check the limits of the cgroup above it");
                anyhow!("cannot put the command in the cgroup {}: {cause}; {advice}", cgroup.path().display())
            })?,
            None => false,
        };
        if let Some(volume) =
            self.grant.volumes().and_then(|part| part.read_only_device()).filter(|_| !is_confined)
        {
            bail!(
                "cannot make the pv {volume} read-only for a command, since the daemon cannot confine one; \
                 see `nodeplug status`, or use `acquire` and a container"
            );
        }
        Ok(())
    }

    /// Creates the cgroup and moves the command into it. Returns whether the cgroup has a device filter.
    fn enter(&self, cgroup: &Cgroup, command: Process) -> io::Result<bool> {
        let client = Running::find_again(command)?.ok_or_else(|| io::Error::other("it has ended"))?;
        cgroup.create()?;
        let is_confined = Filter::is_supported();
        if is_confined {
            self.context.device_files.confine(self.grant.id, cgroup)?;
        }
        cgroup.admit(&client).map(|()| is_confined)
    }

    /// Removes the job's cgroup. A failure is only logged, since the cgroup is empty and is no reason to keep the
    /// devices.
    pub(super) fn remove_cgroup(&self) {
        if let Some(cgroup) = self.grant.job.as_ref().and_then(Job::cgroup)
            && let Err(cause) = cgroup.remove()
        {
            log::warn!("cannot remove the cgroup {}: {cause}; remove it yourself", cgroup.path().display());
        }
    }

    /// Sends SIGTERM to each container and to each process of the job, once.
    pub(super) fn terminate_users(&self) -> io::Result<()> {
        let survivors = self.grant.job.as_ref().map(Job::survivors).transpose()?.flatten();
        let of_job = survivors.into_iter().flatten().map(|it| Process::new(it.pid, it.started));
        let mut seen = HashSet::new();
        for process in self.grant.processes().chain(of_job).filter(|process| seen.insert(*process)) {
            if let Some(running) = Running::find_again(process)? {
                running.terminate()?;
            }
        }
        Ok(())
    }

    /// Kills the grant's containers and its job, and returns once all their processes are gone.
    pub(super) fn kill_users(&self) -> Result<()> {
        let deadline = Instant::now() + KILL_PATIENCE;
        for round in 1.. {
            let left = self.kill_once().context("cannot end what runs with it")?;
            let Some(pids) = left else { break };
            if Instant::now() > deadline {
                bail!(
                    "process {} has not ended, though it was killed",
                    listed(pids.iter().map(i32::to_string))
                );
            }
            std::thread::sleep(PAUSES.after(round));
        }
        Ok(())
    }

    /// Kills what runs with the grant. Returns the processes that it has found, or `None` if nothing runs.
    fn kill_once(&self) -> io::Result<Option<Vec<i32>>> {
        let mut pids = Vec::new();
        for process in self.grant.processes() {
            if let Some(running) = Running::find_again(process)? {
                running.kill()?;
                pids.push(process.pid);
            }
        }
        if let Some(job) = &self.grant.job
            && let Some(survivors) = job.survivors()?
        {
            job.kill()?;
            pids.extend(survivors.iter().map(|process| process.pid));
            pids.sort_unstable();
            pids.dedup();
            return Ok(Some(pids));
        }
        Ok((!pids.is_empty()).then_some(pids))
    }
}
