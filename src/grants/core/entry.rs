//! One grant as the core holds it, and what it needs next.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use super::messages::{ClientId, Order, Release, Survivors, WatchId, Watched};
use super::queue::Request;
use super::shares::{ANY_DRA, Charge};
use super::time_limits::TimeLimit;
use crate::base::queues::Fault;
use crate::base::text::{listed, listed_with_more};
use crate::base::timestamp::Timestamp;
use crate::grants::record::{Asker, Container, Grant, Phase, Timing};
use crate::grants::spec::Spec;
use crate::views::{GrantState, HeldDevice};
use crate::workloads::jobs::Process;

/// A release counts as quick for this long after it has begun to wait for blocking hooks. Until then, even a
/// request without `--wait` waits for its devices.
const QUICK_HOOKS: Duration = Duration::from_secs(2);

pub struct Entry {
    /// As the latest task has left it.
    pub grant: Grant,
    pub spec: Option<Spec>,
    /// The spec's file is missing, or a file that it draws on has changed.
    pub spec_is_stale: bool,
    /// A mount or a device has been away since the grant was last prepared. The mount has to be made again. The
    /// device may have come back as another file.
    pub has_lost_a_part: bool,
    /// It is a standing grant whose flag has gone or changed.
    pub is_undeclared: bool,
    /// The flags have made it a standing grant or given it more time, and the store does not know yet.
    pub is_unsaved: bool,
    /// Its command and its containers, as far as they still run.
    pub running: HashMap<Process, WatchId>,
    /// It is set until the last process of its job is known to be gone.
    pub job: Option<LiveJob>,
    /// For a runtime's grant: when to check that its container has been started.
    pub start_due: Option<Instant>,
    pub task: Option<TaskInFlight>,
    /// These wait for the task in flight to end.
    pub orders: VecDeque<(ClientId, Order)>,
    /// Why its latest upkeep has failed.
    pub fault: Option<Fault<String>>,
    /// What the latest event said is wrong with its devices.
    pub announced: Option<String>,
    /// The devices that it has given back ahead of its other parts.
    pub freed: Vec<HeldDevice>,
    pub hooks: HookWait,
    /// What it counts for in its user's account.
    pub charge: Charge,
    pub time_limit: Option<TimeLimit>,
    /// It is set if what ran with it has ended while the daemon was down. That was no earlier than this.
    pub last_seen_running: Option<Timestamp>,
}

pub struct TaskInFlight {
    pub purpose: Purpose,
    pub is_cancelled: bool,
    /// The core's count when the task began.
    pub retry_hints: u64,
    /// Why it is repeating a driver's step.
    pub step_failure: Option<String>,
    /// What it has had to wait for.
    pub awaited: Option<String>,
    pub has_reserved_claims: bool,
}

/// Who waits for a task.
pub enum Purpose {
    Acquire(Box<Request>),
    StartContainer(ClientId),
    Release(ClientId, Release),
    Upkeep(Upkeep),
}

/// Work that nobody has to ask for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Upkeep {
    /// Its time is up.
    Terminate,
    /// Its grace period is over too.
    Kill,
    Release,
    FinishRelease,
    PrepareAgain,
    WriteSpec,
    Save,
}

/// A job that may still have processes.
#[derive(Default)]
pub struct LiveJob {
    /// As of the latest count.
    pub survivors: Survivors,
    /// The latest count may no longer hold, so the job may be over already.
    pub is_in_doubt: bool,
    pub is_being_counted: bool,
}

/// How a released grant stands with its blocking hooks.
#[derive(Default)]
pub struct HookWait {
    /// The latest task has left only hooks to wait for, and nothing has happened since it began.
    pub is_all_that_is_left: bool,
    /// When a task first ended that way.
    pub since: Option<Instant>,
    /// What keeps the hooks from succeeding.
    pub trouble: Option<String>,
}

impl Entry {
    pub fn new(grant: Grant) -> Self {
        Self {
            grant,
            spec: None,
            spec_is_stale: false,
            has_lost_a_part: false,
            is_undeclared: false,
            is_unsaved: false,
            running: HashMap::new(),
            job: None,
            start_due: None,
            task: None,
            orders: VecDeque::new(),
            fault: None,
            announced: None,
            freed: Vec::new(),
            hooks: HookWait::default(),
            charge: Charge::default(),
            time_limit: None,
            last_seen_running: None,
        }
    }

    /// Returns an earlier watch on the same process, which is no longer needed.
    pub fn follow(&mut self, watched: Watched) -> Option<WatchId> {
        self.running.insert(watched.process, watched.watch)
    }

    /// Takes over what a task has left. Returns the watches on the processes that no longer count.
    pub fn take_over(&mut self, grant: Grant, spec: Option<Spec>, restored: Vec<Watched>) -> Vec<WatchId> {
        let mut unneeded: Vec<_> = restored.into_iter().filter_map(|watched| self.follow(watched)).collect();
        let recorded: HashSet<_> = grant.processes().collect();
        unneeded.extend(
            self.running.extract_if(|process, _| !recorded.contains(process)).map(|(_, watch)| watch),
        );
        unneeded.extend(self.job.take_if(|_| grant.command.is_none()).and_then(|job| job.survivors.oldest));
        // A reload may have made it a standing grant, or given it more time, while the task ran.
        let timing = Timing { longest: self.grant.timing.longest, ..grant.timing };
        self.is_unsaved |= timing.longest != grant.timing.longest;
        self.grant = Grant { standing: self.grant.standing, timing, ..grant };
        self.spec = spec;
        unneeded
    }

    pub fn watches(&self) -> impl Iterator<Item = WatchId> {
        self.running.values().copied().chain(self.job.as_ref().and_then(|job| job.survivors.oldest))
    }

    /// What it has waited for may have come, so its next task need not wait.
    pub fn stop_waiting(&mut self) {
        self.fault = None;
        self.hooks.is_all_that_is_left = false;
    }

    pub fn purpose(&self) -> Option<&Purpose> {
        Some(&self.task.as_ref()?.purpose)
    }

    pub fn latest_error(&self) -> Option<String> {
        let of_task = self.task.as_ref().and_then(|task| task.step_failure.clone());
        of_task.or_else(|| Some(self.fault.as_ref()?.error.clone()))
    }

    pub fn running_command(&self) -> Option<Process> {
        self.grant.command.filter(|command| self.running.contains_key(command))
    }

    pub fn running_containers(&self) -> impl Iterator<Item = &Container> {
        self.grant.containers.iter().filter(|container| self.running.contains_key(&container.process))
    }

    pub fn is_in_use(&self) -> bool {
        !self.running.is_empty() || self.job.is_some()
    }

    /// Whether processes of its job have outlived the command.
    pub fn is_lingering(&self) -> bool {
        self.job.is_some() && self.running_command().is_none()
    }

    /// Whether a process of its job has just ended, which may have been the last.
    pub fn job_is_in_doubt(&self) -> bool {
        self.job.as_ref().is_some_and(|job| job.is_in_doubt)
    }

    pub fn state(&self) -> GrantState {
        let is_over = match self.grant.asker {
            Asker::Runtime => !self.is_in_use(),
            _ => self.grant.command != self.running_command() && self.job.is_none(),
        };
        match (self.grant.phase, self.purpose()) {
            (Phase::Acquiring, Some(Purpose::Acquire(..))) => GrantState::Preparing,
            (Phase::Acquiring | Phase::Released, _) => GrantState::Releasing,
            (Phase::Held, Some(Purpose::Release(..))) => GrantState::Releasing,
            (Phase::Held, _) if self.is_undeclared || is_over || self.time_is_up() => GrantState::Releasing,
            (Phase::Held, _) if self.spec.is_some() && !self.has_lost_a_part => GrantState::Ready,
            (Phase::Held, _) => GrantState::Preparing,
        }
    }

    pub fn will_stay(&self) -> bool {
        self.state() != GrantState::Releasing && !self.job_is_in_doubt()
    }

    /// `supply` is a plugin's resource, or [`ANY_DRA`].
    pub fn has_devices_of(&self, supply: &str) -> bool {
        match supply {
            ANY_DRA => self.grant.claim_devices().next().is_some(),
            resource => self.grant.device_parts().any(|part| part.resource == resource),
        }
    }

    /// Unlike [`Self::is_leaving`], this changes only when the entry does.
    pub fn may_be_leaving(&self) -> bool {
        self.state() == GrantState::Releasing || self.job_is_in_doubt()
    }

    /// Whether what it holds will be free in a moment.
    pub fn is_leaving(&self, now: Instant) -> bool {
        let hooks_are_slow = self.hooks.since.is_some_and(|since| now > since + QUICK_HOOKS);
        let is_held_up =
            !self.grant.blockers().is_empty() && (hooks_are_slow || self.hooks.trouble.is_some());
        let is_free_to_go = !self.is_in_use() && self.fault.is_none() && !is_held_up;
        (self.state() == GrantState::Releasing && is_free_to_go) || self.job_is_in_doubt()
    }

    /// Whether it has no work ahead, and its spec draws on no file that may change.
    pub fn is_at_rest(&self) -> bool {
        let stands_alone = |spec: &Spec| spec.catalog.is_none() && spec.loose_paths.is_empty();
        let is_settled = self.hooks.is_all_that_is_left || self.spec.as_ref().is_some_and(stands_alone);
        self.task.is_none()
            && self.fault.is_none()
            && is_settled
            && !self.is_lingering()
            && self.start_due.is_none()
    }

    pub fn upkeep(&self, boot: &str) -> Option<Upkeep> {
        if let Some(upkeep) = self.upkeep_for_time() {
            return Some(upkeep);
        }
        match (self.state(), self.grant.phase) {
            (GrantState::Releasing, Phase::Held) => Some(Upkeep::Release),
            (GrantState::Releasing, _) if self.hooks.is_all_that_is_left || self.is_in_use() => None,
            (GrantState::Releasing, _) => Some(Upkeep::FinishRelease),
            _ if self.grant.boot != boot || self.has_lost_a_part => Some(Upkeep::PrepareAgain),
            _ if self.spec.is_none() || self.spec_is_stale => Some(Upkeep::WriteSpec),
            _ => self.is_unsaved.then_some(Upkeep::Save),
        }
    }

    /// Its record, less the containers that have ended.
    pub fn current(&self) -> Grant {
        Grant { containers: self.running_containers().cloned().collect(), ..self.grant.clone() }
    }

    /// What runs with it, in words.
    pub fn users(&self) -> String {
        let command = self.running_command().map(|command| format!("process {}", command.pid));
        let containers = self.running_containers().map(|container| format!("container {:.12}", container.id));
        let survivors = self.job.iter().flat_map(|job| &job.survivors.listed);
        let survivors = survivors.map(|process| format!("process {} ({})", process.pid, process.name));
        let unlisted = self.job.as_ref().map_or(0, |job| job.survivors.unlisted);
        let users = listed_with_more(command.into_iter().chain(containers).chain(survivors), unlisted);
        if users.is_empty() && self.job.is_some() { "its job".to_owned() } else { users }
    }

    /// The hooks that it waits for, in words. It is empty if there are none.
    pub fn awaited_hooks(&self) -> String {
        let mut hooks: Vec<_> = self.grant.blockers().iter().map(|blocker| &blocker.hook).collect();
        hooks.dedup();
        listed(hooks)
    }

    /// What keeps those hooks from succeeding, and the way out.
    pub fn hook_error(&self) -> Option<String> {
        let trouble = self.hooks.trouble.as_ref().filter(|_| !self.grant.blockers().is_empty())?;
        let name = &self.grant.name;
        Some(format!(
            "its devices stay held by {trouble}. Root can free them with `nodeplug release {name} --skip-hooks`"
        ))
    }
}
