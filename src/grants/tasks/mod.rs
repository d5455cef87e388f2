//! The slow steps in a grant's life, each run from start to end on a pool thread.
//!
//! Invariant: a step is stored before it has any effect that lasts, so a crash at any point leaves a record that says
//! what to finish or undo.

mod hooks;
mod job;
mod outsiders;
mod release;
mod repeat;
mod restored;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};

use super::core::{Question, Step};
use super::error::{AlreadyHeld, OverLimit};
use super::outsiders::Search;
use super::owner::Reporter;
use super::parts::{DevicePart, Plugins};
use super::record::{Asker, Container, Grant, Phase};
use super::spec::{self, Draft, Spec};
use crate::base::files::advice;
use crate::base::linux::acl::Guest;
use crate::base::timestamp::{Boot, Timestamp};
use crate::dra::Turn;
use crate::hooks::blocking::Blockers;
use crate::rpc::{Caller, Failure};
use crate::store::history::History;
use crate::store::{Store, Table, WaitUntil};
use crate::telemetry::events::GrantSummary;
use crate::views::HoldView;
use crate::workloads::cdi::{Catalog, Hook, SpecDir};
use crate::workloads::device_files::{Conflict, DeviceFiles, Giver, Holding, SoleFile};
use crate::workloads::jobs::{Filter, Job, Running};
use repeat::Repeater;

/// After a conflict, each device is allocated alone to find the cause, unless there are more devices than this.
const MAX_TRIED_ALONE: usize = 64;
/// How long a client waits for its error while a driver, which may have just timed out, undoes its work.
const ROLLBACK_PATIENCE: Duration = Duration::from_secs(5);

/// What all tasks share.
pub struct TaskContext {
    pub store: Store,
    pub history: History,
    pub blockers: Blockers,
    pub specs: SpecDir,
    pub device_files: DeviceFiles,
    pub outsiders: Search,
    /// Whether the core knows of any. While it does not, a request need not ask the owner for them.
    pub has_outsiders: AtomicBool,
    /// In rising order of priority.
    pub vendor_dirs: Vec<PathBuf>,
    pub crun_dir: PathBuf,
    /// The program that runtimes run as the OCI hook, and the daemon's `--run-dir`.
    pub program: String,
    pub run_dir: String,
    pub boot: String,
    pub booted: Boot,
    pub timeout: Duration,
}

/// One step's work on a grant. Once the step has ended, even in failure, the fields hold the grant's state.
pub struct Task {
    pub context: Arc<TaskContext>,
    pub plugins: Plugins,
    pub owner: Reporter,
    pub catalog: Arc<Catalog>,
    pub grant: Grant,
    pub spec: Option<Spec>,
    /// Who may read the spec, beside root and the daemon's user.
    pub reader: Option<Guest>,
    pub is_gone: bool,
    /// Nothing is left to do until a blocking hook succeeds or a process ends.
    pub awaits_hooks: bool,
    /// What blocking hooks are told about the grant. It is set only during a release.
    pub summary: Option<GrantSummary>,
    /// What the history is to have of the grant. It is set only during a release.
    pub hold: Option<HoldView>,
    /// The containers that the task has added to the grant, and that the owner does not follow yet.
    pub restored: Vec<Running>,
    /// The commands that have yet to begin, and so use no device. It is set only for a request to acquire.
    pub waiting_commands: HashSet<i32>,
}

impl Task {
    /// `caller` is the client of a request to acquire.
    pub fn run(&mut self, step: Step, caller: Option<&Caller>) -> Result<()> {
        match step {
            Step::Acquire { questions, wait, turn, .. } => self.acquire(questions, caller, wait, turn),
            Step::StartContainer(container) => self.start_container(container),
            Step::Release { is_in_use, how } => self.release(is_in_use, how),
            Step::FinishRelease => self.finish_release(),
            Step::PrepareAgain => self.prepare_again(),
            Step::WriteSpec => self.write_spec(),
            Step::Save => self.save(),
        }
    }

    /// Makes the whole grant, or undoes what it began.
    fn acquire(
        &mut self,
        questions: Vec<Question>,
        caller: Option<&Caller>,
        wait: Option<Duration>,
        turn: Turn,
    ) -> Result<()> {
        let repeater = Repeater::new(wait, self.owner.clone());
        let acquired = self
            .ask_preferences(questions)
            .and_then(|()| self.reserve(turn, wait))
            .and_then(|()| self.build(caller, &repeater));
        if acquired.is_err()
            && let Err(cause) = self.tear_down(false, Some(Instant::now() + ROLLBACK_PATIENCE))
        {
            log::debug!("cannot undo the grant {} yet: {cause}", self.grant.name);
        }
        acquired
    }

    fn ask_preferences(&mut self, questions: Vec<Question>) -> Result<()> {
        for Question { resource, candidates } in questions {
            let want = &self.grant.wants.devices[&resource];
            let offered: HashSet<_> = candidates.iter().cloned().collect();
            let mut preferred = self.plugins.call(&resource, |plugin, timeout, cancel| {
                plugin.preferred(
                    candidates,
                    want.ids.iter().cloned().collect(),
                    want.total(),
                    timeout,
                    cancel,
                )
            })?;
            preferred.retain(|id| offered.contains(id));
            if let Some(part) = self.grant.devices_of(&resource) {
                part.held = self.owner.settle_choice(&resource, preferred)?;
            }
        }
        Ok(())
    }

    fn reserve(&mut self, turn: Turn, wait: Option<Duration>) -> Result<()> {
        // The parts are reserved in reverse. Binding a volume claim is permanent, so it comes after reserving the
        // resource claims, which can be taken back.
        for index in (0..self.grant.parts.len()).rev() {
            self.grant.parts[index].reserve(&self.plugins, turn)?;
            if let Some(part) = self.grant.parts[index].claims() {
                ensure!(self.owner.fits_limits(self.grant.amounts()), OverLimit);
                let on_wait = |reason| self.owner.note_wait(reason);
                part.await_binding(&self.plugins.claims, wait, &self.plugins.cancel, on_wait)?;
            }
        }
        Ok(())
    }

    fn build(&mut self, caller: Option<&Caller>, repeater: &Repeater) -> Result<()> {
        self.plan_job()?;
        // Jobs and the volume driver use the volumes' paths on the host, with no runtime to make those read-only.
        let uses_host_paths = self.grant.job.is_some() || self.grant.asker == Asker::VolumeDriver;
        if let Some(volumes) = self.grant.volumes_mut().filter(|_| uses_host_paths) {
            volumes.plan_read_only_paths(&self.plugins.storage);
        }
        self.save_intent()?;
        for part in &mut self.grant.parts {
            repeater.repeat(&self.plugins.cancel, || part.prepare(&self.plugins))?;
        }
        self.refresh_catalog()?;
        let sole_files = self.hold_files()?.map_err(|conflict| self.trace_conflict(conflict))?;
        self.check_for_outsiders(&sole_files, caller)?;
        if let Some(volumes) = self.grant.volumes_mut() {
            volumes.make_read_only_paths(&self.plugins.storage)?;
        }
        let draft = self.draft()?;
        if self.grant.asker == Asker::Runtime {
            if let Some(lack) = &draft.spec.lack {
                return Err(Failure::postponed(lack).into());
            }
            self.before_start()?;
        }
        if let Some(command) = self.grant.job_command() {
            if let Some(undefined) = draft.undefined_device {
                return Err(Failure::postponed(undefined).into());
            }
            self.before_start()?;
            self.begin_job(command)?;
        }
        self.publish(draft)?;
        ensure!(!caller.is_some_and(Caller::has_gone), "its client has gone");
        self.hand_out()
    }

    /// Stores the grant as held.
    fn hand_out(&mut self) -> Result<()> {
        // A runtime need not wait, since its container cannot run before `start_container` has stored the grant again.
        // If a crash loses this commit, that step refuses the container.
        let wait = if self.grant.asker == Asker::Runtime { WaitUntil::Queued } else { WaitUntil::Synced };
        let began_millis = self.context.booted.millis_to(Instant::now());
        self.commit_with(wait, |grant| {
            grant.phase = Phase::Held;
            grant.acquired = Timestamp::now();
            // The time that its drivers have taken counts as waiting, and not against its time limit.
            grant.timing.waited +=
                Duration::from_millis((began_millis - grant.timing.began_millis).unsigned_abs());
            grant.timing.began_millis = began_millis;
        })
    }

    /// Finds the devices behind a conflict, so that the request can be met with others.
    fn trace_conflict(&self, conflict: Conflict) -> anyhow::Error {
        let part =
            self.grant.device_parts().find(|part| conflict.giver == Giver::Resource(part.resource.clone()));
        let Some(part) = part else {
            return Failure::postponed(format!("{conflict}; release that first")).into();
        };
        let mut ids = part.ids();
        if (2..=MAX_TRIED_ALONE).contains(&ids.len()) {
            let conflicting: Vec<_> =
                ids.iter().filter(|id| self.conflicts_alone(part, id).unwrap_or(false)).cloned().collect();
            if !conflicting.is_empty() {
                ids = conflicting;
            }
        }
        AlreadyHeld { resource: part.resource.clone(), ids, conflict }.into()
    }

    /// Whether this one device conflicts with another grant.
    fn conflicts_alone(&self, part: &DevicePart, id: &str) -> Result<bool> {
        let holding = self.allocate_alone(&part.resource, id)?;
        Ok(self.context.device_files.conflict(self.grant.id, holding)?.is_some())
    }

    /// Finds the files of one device. It is booked for this grant, so allocating it once more disturbs nobody.
    fn allocate_alone(&self, resource: &str, id: &str) -> Result<Holding> {
        let held = [(id.to_owned(), Vec::new())].into();
        let mut alone = DevicePart { resource: resource.to_owned(), held, ..Default::default() };
        alone.allocate(&self.plugins)?;
        Ok(spec::holding_of(&alone, &self.catalog)?)
    }

    /// Prepares all parts again, for a grant whose replies may name files that are gone or have become another
    /// device's.
    fn prepare_again(&mut self) -> Result<()> {
        let mut parts = self.grant.parts.clone();
        for part in &mut parts {
            part.prepare(&self.plugins)?;
        }
        let boot = self.context.boot.clone();
        self.commit(|grant| {
            grant.parts = parts;
            grant.boot = boot;
        })?;
        self.refresh_catalog()?;
        self.hold_and_publish()
    }

    fn start_container(&mut self, container: Container) -> Result<()> {
        // A runtime's own container has had its call already, ahead of the vendors' hooks.
        if !self.grant.awaits_its_container() {
            self.before_start()?;
        }
        self.commit_with(WaitUntil::Written, |grant| {
            grant.containers.retain(|known| known.process != container.process);
            grant.containers.push(container);
        })
    }

    /// Writes the spec again. Many grants may need this at once, so they share the catalog unless it is older than
    /// the spec.
    fn write_spec(&mut self) -> Result<()> {
        self.update_catalog()?;
        self.hold_and_publish()
    }

    /// Takes up the device files of a stored grant, which keeps what it had before the daemon's restart.
    pub fn take_up_files(&mut self) -> Result<()> {
        self.update_catalog()?;
        let files = spec::device_files(&self.grant, &self.catalog).map_err(listing_error)?;
        let cgroup = self.grant.job.as_ref().and_then(Job::cgroup).filter(|_| Filter::is_supported());
        self.context.device_files.take_up(files, cgroup.cloned());
        Ok(())
    }

    /// Writes the spec of a stored grant whose files have been taken up.
    pub fn restore_spec(&mut self) -> Result<()> {
        self.publish(self.draft()?)
    }

    fn hold_and_publish(&mut self) -> Result<()> {
        self.spec = None;
        if let Err(conflict) = self.hold_files()? {
            self.remove_spec()?;
            bail!("{conflict}; release one of the two");
        }
        self.publish(self.draft()?)
    }

    fn update_catalog(&mut self) -> Result<()> {
        let earlier = self.spec.as_ref().and_then(|spec| spec.catalog.as_ref()?.read);
        let is_old = self.catalog.read.is_none() || self.catalog.read < earlier;
        if is_old { self.refresh_catalog() } else { Ok(()) }
    }

    /// Reads the vendors' specs again. Each new reply needs this, since a plugin may write its own spec during
    /// Allocate.
    fn refresh_catalog(&mut self) -> Result<()> {
        if spec::needs_catalog(&self.grant) {
            self.catalog = self.catalog.refreshed(&self.context.vendor_dirs).map_err(listing_error)?;
        }
        Ok(())
    }

    /// Makes the grant the holder of its device files, unless another grant is.
    fn hold_files(&self) -> Result<Result<Vec<SoleFile>, Conflict>> {
        let files = spec::device_files(&self.grant, &self.catalog).map_err(listing_error)?;
        Ok(self.context.device_files.hold(files)?)
    }

    fn draft(&self) -> Result<Draft> {
        spec::draft(&self.grant, &self.catalog).map_err(listing_error)
    }

    fn publish(&mut self, Draft { mut edits, spec, .. }: Draft) -> Result<()> {
        // Our hook runs first, so that vendors' hooks find the devices prepared.
        edits.hooks.insert(0, self.hook(spec.lack.is_none()));
        self.context.specs.write(&self.grant.name, &edits, self.reader)?;
        self.spec = Some(spec);
        Ok(())
    }

    /// Makes our OCI hook. An incomplete spec does not get the grant's token, so a container made from it is
    /// refused even after the spec is repaired.
    fn hook(&self, is_complete: bool) -> Hook {
        let id = if is_complete { self.grant.token() } else { 0 };
        Hook {
            hook_name: "createRuntime".to_owned(),
            path: self.context.program.clone(),
            args: self.hook_arguments().into_iter().chain([id.to_string()]).collect(),
            ..Default::default()
        }
    }

    /// The OCI hook's first arguments, which name this daemon and the grant.
    fn hook_arguments(&self) -> [String; 4] {
        let run_dir = format!("--run-dir={}", self.context.run_dir);
        ["nodeplug", "oci-hook", &run_dir, &self.grant.name].map(String::from)
    }

    fn remove_spec(&mut self) -> Result<()> {
        self.spec = None;
        self.context.specs.remove(&self.grant.name)
    }

    fn before_start(&self) -> Result<()> {
        self.grant.parts.iter().try_for_each(|part| part.before_start(&self.plugins))
    }

    /// Stores the grant before any part is prepared. Preparing resource claims begins with a commit of its own, so the
    /// record can go into that one. A grant that holds devices cannot, since only `save_grant` stores its holds.
    fn save_intent(&self) -> Result<()> {
        let grant = &self.grant;
        if !grant.needs_drivers() {
            // Allocate needs no undoing, and the next start removes a spec that has no grant. So only a job's cgroup
            // needs a record, and that need not be durable, since a power cut removes the cgroup.
            return if grant.job.is_some() { self.store(grant, WaitUntil::Written) } else { Ok(()) };
        }
        let begins_with_claims = grant.parts.first().is_some_and(|part| part.claims().is_some());
        if !begins_with_claims || !grant.holds().is_empty() {
            return self.store(grant, WaitUntil::Synced);
        }
        let record = serde_json::to_string(grant)?;
        self.context.store.write_later(Table::Grants, vec![(grant.name.clone(), Some(record))]);
        Ok(())
    }

    fn store(&self, grant: &Grant, wait: WaitUntil) -> Result<()> {
        self.context.store.save_grant(&grant.name, serde_json::to_string(grant)?, grant.holds(), wait)
    }

    fn save(&mut self) -> Result<()> {
        self.commit(|_| {})
    }

    /// Stores a change to the grant. The change takes effect only once it is durable.
    fn commit(&mut self, change: impl FnOnce(&mut Grant)) -> Result<()> {
        self.commit_with(WaitUntil::Synced, change)
    }

    fn commit_with(&mut self, wait: WaitUntil, change: impl FnOnce(&mut Grant)) -> Result<()> {
        let mut grant = self.grant.clone();
        change(&mut grant);
        self.store(&grant, wait)?;
        self.grant = grant;
        Ok(())
    }
}

fn listing_error(cause: std::io::Error) -> anyhow::Error {
    anyhow!("cannot look for devices and their specs: {cause}; {}", advice(&cause, "try again"))
}
