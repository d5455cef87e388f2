//! Has a job wait in its cgroup. The kernel takes some 10 ms to move a process, and a freed device would be idle for
//! that time. The cgroup has no device filter until the job's turn has come.
//!
//! The cgroup is made before anything about the request is stored. So while the request is under way, a link in the
//! run directory names the cgroup, and the next daemon cleans up after the links that it finds.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::EventFlags;

use super::Grants;
use super::error::Refusal;
use crate::base::layout::create_private_dir;
use crate::base::threads::when_ready;
use crate::views::GrantView;
use crate::workloads::jobs::{Cgroup, Job, Running};

const LINKS_DIR: &str = "waiting-jobs";

fn link_to(cgroup: &Cgroup, run_dir: &str) -> PathBuf {
    Path::new(run_dir).join(LINKS_DIR).join(cgroup.path().file_name().unwrap_or_default())
}

/// Removes the cgroup of each request that the previous daemon has not answered, once its command has ended.
pub fn clean_up_after_crash(run_dir: &str) {
    for link in fs::read_dir(Path::new(run_dir).join(LINKS_DIR)).into_iter().flatten().flatten() {
        let Ok(cgroup) = fs::read_link(link.path()).map(Cgroup::at) else { continue };
        let command = cgroup.command().map_or(Ok(None), Running::find_again);
        let link = link.path();
        let remove = move || {
            // If the job has been granted since, and has left a child, its release removes the cgroup.
            cgroup.remove_if_empty();
            let _ = fs::remove_file(link);
        };
        // After an error the link stays, for the next daemon.
        match command {
            Ok(Some(command)) => _ = when_ready(Arc::new(command), EventFlags::IN, remove),
            Ok(None) => remove(),
            Err(_) => {}
        }
    }
}

impl Grants {
    /// Refuses a job that could not begin, before it has waited or bound a volume claim. Returns the cgroup that the
    /// job waits in, if it may wait and has one.
    pub(super) fn receive_job(
        &self,
        name: &str,
        command: &Running,
        wait: Duration,
    ) -> Result<Option<Cgroup>, Refusal> {
        let planned = Job::plan_cgroup(name, command.process);
        let planned = planned.map_err(|cause| Refusal::Failed(cause.to_string()))?;
        let to_wait_in = planned.filter(|_| !wait.is_zero());
        if let Some(cgroup) = &to_wait_in {
            self.enter_cgroup(cgroup, command);
        }
        Ok(to_wait_in)
    }

    /// A failure is not reported here. It comes again when the job begins.
    fn enter_cgroup(&self, cgroup: &Cgroup, command: &Running) {
        let _ = create_private_dir(&Path::new(&self.context.run_dir).join(LINKS_DIR));
        let _ = symlink(cgroup.path(), link_to(cgroup, &self.context.run_dir));
        let _ = cgroup.create().and_then(|()| cgroup.admit(command));
    }

    /// For a request that has its answer. By then the cgroup is gone, or in the record of a grant.
    pub(super) fn unlink_cgroup(&self, cgroup: &Cgroup) {
        let _ = fs::remove_file(link_to(cgroup, &self.context.run_dir));
    }

    /// For a request that was refused. The cgroup stays if the same process has a grant or a request of that name.
    pub(super) fn leave_cgroup(&self, name: &str, pid: Option<i32>, cgroup: &Cgroup) {
        if self.list(Some(name)).is_ok_and(|namesakes| namesakes.iter().all(|other| !has_command(other, pid)))
            && let Err(cause) = cgroup.remove()
        {
            log::warn!("cannot remove the cgroup {}: {cause}; remove it yourself", cgroup.path().display());
        }
    }
}

/// A job whose command has ended no longer says which process that was.
fn has_command(grant: &GrantView, pid: Option<i32>) -> bool {
    grant.pid == pid || !grant.lingering.is_empty()
}
