//! One grant as its owner holds it, and what it needs next.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use super::jobs::LiveJob;
use super::{Order, Request};
use crate::base::text::listed;
use crate::base::threads::{CancelOnDrop, Fault};
use crate::grants::Reply;
use crate::grants::record::{Container, Grant, Phase};
use crate::grants::spec::Spec;
use crate::grants::task::Release;
use crate::views::{GrantState, HeldDevice};
use crate::workloads::jobs::{Exits, Process, Running};

/// How long a request that would not wait sits out the blocking hooks of a release.
const HOOK_PATIENCE: Duration = Duration::from_secs(2);

/// Who waits for the task in flight.
pub enum Purpose {
    Acquire(Box<Request>),
    Start(Reply<()>),
    Release(Release, Reply<Option<String>>),
    Upkeep(Upkeep),
}

/// Work that nobody has to ask for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Upkeep {
    Release,
    TearDown,
    PrepareAgain,
    WriteSpec,
    Save,
}

pub struct Entry {
    /// As of the latest task that ended.
    pub grant: Grant,
    pub spec: Option<Spec>,
    /// Its file is missing, or a file that it draws on has changed.
    pub spec_is_stale: bool,
    /// Since it was last prepared. A mount has to be made again. A device may return as another file, and
    /// leave its own to another device.
    pub has_lost_a_part: bool,
    /// It is a standing grant whose line has gone or changed.
    pub is_undeclared: bool,
    /// The flags have made it a standing grant, and the store does not know yet.
    pub is_adopted: bool,
    pub running: HashMap<Process, Running>,
    /// Set until the last process of its job is known to be gone.
    pub job: Option<LiveJob>,
    /// Pairs of resource and ID that are booked for it because they are other names of its devices.
    pub aliases: Vec<(String, String)>,
    pub task: Option<Purpose>,
    /// Unsetting it cancels the calls to plugins of the task in flight.
    pub wanted: Option<CancelOnDrop>,
    pub orders: VecDeque<Order>,
    pub fault: Option<Fault>,
    /// Why the task in flight is repeating a driver's step.
    pub step_failure: Option<String>,
    /// What the latest event said is wrong with its devices.
    pub announced: Option<String>,
    /// The devices that it has given back ahead of its volumes.
    pub freed: Vec<HeldDevice>,
    /// How many openings the binder had announced when the latest task began.
    pub openings: u64,
    /// The latest task left only blocking hooks to wait for, and nothing has happened since it began.
    pub awaits_hooks: bool,
    /// When it first did.
    pub blocked_since: Option<Instant>,
    /// When one of them first succeeded during the task in flight.
    pub paid_at: Option<Instant>,
    /// What keeps those hooks from succeeding.
    pub hook_trouble: Option<String>,
}

impl Entry {
    pub fn new(grant: Grant) -> Self {
        let (spec, spec_is_stale, has_lost_a_part, running, task, wanted, orders, fault, announced) =
            Default::default();
        Self {
            grant,
            spec,
            spec_is_stale,
            has_lost_a_part,
            is_undeclared: false,
            is_adopted: false,
            running,
            job: None,
            aliases: Vec::new(),
            task,
            wanted,
            orders,
            fault,
            step_failure: None,
            announced,
            freed: Vec::new(),
            openings: 0,
            awaits_hooks: false,
            blocked_since: None,
            paid_at: None,
            hook_trouble: None,
        }
    }

    pub fn follow(&mut self, process: Running, exits: &Exits) -> std::io::Result<()> {
        exits.watch(&process, self.grant.id)?;
        self.running.insert(process.process, process);
        Ok(())
    }

    /// It passes over those that its record no longer has, since they were killed.
    pub fn follow_all(&mut self, mut processes: Vec<Running>, exits: &Exits) -> std::io::Result<()> {
        processes.retain(|running| self.grant.processes().any(|recorded| recorded == running.process));
        processes.into_iter().try_for_each(|process| self.follow(process, exits))
    }

    /// Takes over what a task has left, and stops following the processes that no longer count.
    pub fn adopt(&mut self, grant: Grant, spec: Option<Spec>) {
        let recorded: HashSet<_> = grant.processes().collect();
        self.running.retain(|process, _| recorded.contains(process));
        self.job.take_if(|_| grant.command.is_none());
        // A reload may have made it a standing grant while the task ran.
        let standing = self.grant.standing;
        (self.grant, self.spec) = (Grant { standing, ..grant }, spec);
    }

    pub fn latest_error(&self) -> Option<String> {
        self.step_failure.clone().or_else(|| Some(self.fault.as_ref()?.error.clone()))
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
        let is_job_over = self.grant.command != self.running_command() && self.job.is_none();
        let is_disowned = self.is_undeclared || is_job_over;
        match (self.grant.phase, &self.task) {
            (Phase::Acquiring, Some(Purpose::Acquire(..))) => GrantState::Preparing,
            (Phase::Acquiring | Phase::Released, _) | (_, Some(Purpose::Release(..))) => {
                GrantState::Releasing
            }
            (Phase::Held, _) if is_disowned => GrantState::Releasing,
            (Phase::Held, _) if self.spec.is_some() && !self.has_lost_a_part => GrantState::Ready,
            (Phase::Held, _) => GrantState::Preparing,
        }
    }

    /// Whether what it holds will be free in a moment.
    pub fn is_leaving(&self) -> bool {
        let is_slow = self.blocked_since.is_some_and(|since| since.elapsed() > HOOK_PATIENCE);
        let is_held_up = !self.grant.owed().is_empty() && (is_slow || self.hook_trouble.is_some());
        let is_free_to_go =
            self.state() == GrantState::Releasing && !self.is_in_use() && self.fault.is_none() && !is_held_up;
        is_free_to_go || self.job_is_in_doubt()
    }

    /// Whether it has no work ahead, and its spec draws on no file that may change.
    pub fn is_at_rest(&self) -> bool {
        let stands_alone = |spec: &Spec| spec.catalog.is_none() && spec.loose_paths.is_empty();
        let is_settled = self.awaits_hooks || self.spec.as_ref().is_some_and(stands_alone);
        self.task.is_none() && self.fault.is_none() && is_settled && !self.is_lingering()
    }

    pub fn upkeep(&self, boot: &str) -> Option<Upkeep> {
        match (self.state(), self.grant.phase) {
            (GrantState::Releasing, Phase::Held) => Some(Upkeep::Release),
            (GrantState::Releasing, _) if self.awaits_hooks => None,
            (GrantState::Releasing, _) => (!self.is_in_use()).then_some(Upkeep::TearDown),
            _ if self.grant.boot != boot || self.has_lost_a_part => Some(Upkeep::PrepareAgain),
            _ if self.spec.is_none() || self.spec_is_stale => Some(Upkeep::WriteSpec),
            _ => self.is_adopted.then_some(Upkeep::Save),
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
        let survivors = self.job.iter().flat_map(|job| &job.survivors);
        let survivors = survivors.map(|process| format!("process {} ({})", process.pid, process.name));
        let users = listed(command.into_iter().chain(containers).chain(survivors));
        if users.is_empty() && self.job.is_some() { "its job".to_owned() } else { users }
    }
}
