//! Follows a job without a cgroup, by a number that every process inherits.
//!
//! The number is the soft limit on file locks, which Linux has not enforced since 2.4.25. Unlike a variable or
//! a descriptor, a limit survives `env -i`, `setsid` and a program that closes all its files.

use std::collections::HashSet;
use std::{fs, io};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::Running;
use super::helpers::is_shared_helper;
use crate::base::files::unless_short;
use crate::base::linux::processes::{self, Stat, Users};

/// Every mark has this bit as its highest, and so is far above any limit that a person would set.
const FLAG: u64 = 1 << 62;
/// The bits of a mark that identify a job, a job inside that job, and a job inside the second one.
const LEVELS: [u64; 3] = [0x3fff_ffff_0000_0000, 0xffff_0000, 0xffff];
/// The most times that one search lists the processes. On a busy machine, every listing may have a process that
/// ends at once.
const MAX_ROUNDS: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark(pub u64);

enum Finding {
    InJob,
    Outside,
    /// The process ended before it could be examined, and may have started a child first.
    Gone,
}

impl Mark {
    /// A process that is in a job already gets a mark that still counts for that job.
    pub(super) fn plan(pid: i32) -> io::Result<Self> {
        let outer = Self::of(pid)?.unwrap_or(Self(FLAG));
        outer.inner(fastrand::u64(..)).ok_or_else(|| {
            io::Error::other(format!(
                "without root, the daemon follows jobs inside jobs only {} deep",
                LEVELS.len()
            ))
        })
    }

    /// Puts the mark on the calling process.
    pub fn apply(self) -> io::Result<()> {
        let limit = Rlimit { current: Some(self.0), maximum: getrlimit(Resource::Locks).maximum };
        Ok(setrlimit(Resource::Locks, limit)?)
    }

    fn inner(self, random: u64) -> Option<Self> {
        let level = LEVELS.into_iter().find(|level| self.0 & level == 0)?;
        // A level that is in use is never zero.
        let lowest_bit = 1 << level.trailing_zeros();
        Some(Self(self.0 | (random & level).max(lowest_bit)))
    }

    fn covers(self, other: Self) -> bool {
        LEVELS.into_iter().all(|level| self.0 & level == 0 || self.0 & level == other.0 & level)
    }

    fn of(pid: i32) -> io::Result<Option<Self>> {
        let limits = fs::read_to_string(format!("/proc/{pid}/limits"))?;
        // The file is empty for a process that has just ended.
        let line = limits.lines().find_map(|line| line.strip_prefix("Max file locks"));
        let soft = line.ok_or(io::ErrorKind::NotFound)?.split_whitespace().next();
        Ok(soft.and_then(|soft| soft.parse().ok()).filter(|soft| (FLAG..2 * FLAG).contains(soft)).map(Self))
    }

    /// Returns the job's processes, or `None` if none is left. A process may fork and end after it is listed
    /// and before it is examined. So the listing is repeated until every new process in it could be examined.
    pub(super) fn survivors(self, user: u32) -> io::Result<Option<Vec<i32>>> {
        let mut seen = HashSet::new();
        for _ in 0..MAX_ROUNDS {
            let new: Vec<_> = processes::pids()?.filter(|pid| seen.insert(*pid)).collect();
            let mut in_job = Vec::new();
            let mut is_certain = true;
            for pid in new {
                match unless_short(self.examine(pid, user))?.unwrap_or(Finding::Gone) {
                    Finding::InJob => in_job.push(pid),
                    Finding::Outside => {}
                    Finding::Gone => is_certain = false,
                }
            }
            if !in_job.is_empty() || is_certain {
                return Ok((!in_job.is_empty()).then_some(in_job));
            }
        }
        Ok(Some(Vec::new()))
    }

    fn examine(self, pid: i32, user: u32) -> io::Result<Finding> {
        if !Self::of(pid)?.is_some_and(|mark| self.covers(mark)) {
            return Ok(Finding::Outside);
        }
        // Anyone could copy a mark, so check the user too. Root's job may become any user, and a member's job
        // may become root through sudo.
        if user != 0 && ![0, user].contains(&Users::of(pid)?.real) {
            return Ok(Finding::Outside);
        }
        // A process whose first thread has ended shows as dead, though its other threads may run.
        if Stat::read(pid)?.is_dead && Running::find(pid)?.is_none() {
            return Ok(Finding::Gone);
        }
        Ok(if is_shared_helper(pid) { Finding::Outside } else { Finding::InJob })
    }

    pub(super) fn kill(self, user: u32) -> io::Result<()> {
        for pid in self.survivors(user)?.unwrap_or_default() {
            // Examine the process again once its pidfd is open, so that a later process with the same PID is
            // not killed.
            if let Some(process) = Running::find(pid)?
                && matches!(self.examine(pid, user), Ok(Finding::InJob))
            {
                process.kill()?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn a_job_covers_those_inside_it_and_no_other(randoms in prop::array::uniform3(prop_oneof![Just(0), any::<u64>()])) {
            let outer = Mark(FLAG).inner(randoms[0]).unwrap();
            let middle = outer.inner(randoms[1]).unwrap();
            let innermost = middle.inner(randoms[2]).unwrap();
            prop_assert!(outer.covers(outer) && outer.covers(innermost) && middle.covers(innermost));
            prop_assert!(!middle.covers(outer) && !innermost.covers(middle));
            prop_assert!(!outer.covers(Mark(outer.0 ^ 1 << 40)));
            prop_assert_eq!(innermost.inner(1), None);
        }
    }
}
