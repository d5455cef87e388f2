//! Has a job wait in its cgroup. The kernel takes some 10 ms to move a process, and a freed device would be idle for
//! that time. The cgroup has no device filter until the job's turn has come.

use super::Grants;
use crate::views::GrantView;
use crate::workloads::jobs::{Cgroup, Running};

/// A failure is not reported here. It comes again when the job begins.
pub fn enter_cgroup(name: &str, command: &Running) -> Option<Cgroup> {
    let cgroup = Cgroup::plan(name, command.process).ok()??;
    let _ = cgroup.create().and_then(|()| cgroup.admit(command));
    Some(cgroup)
}

impl Grants {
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
