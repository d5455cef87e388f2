//! The slow steps in a grant's life, each run from start to end on a pool thread.
//!
//! Invariant: the store hears of a step before the step has any effect, so a crash at any point leaves a
//! record that says what to finish or undo.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};

use super::dues::Collection;
use super::part::{DevicePart, Part, Parting, Plugins};
use super::patience::Patience;
use super::record::{Container, Grant, Phase};
use super::spec::{self, Draft, Spec};
use crate::base::files::advice;
use crate::base::linux::acl::Guest;
use crate::hooks::blocking::Blockers;
use crate::rpc::{Caller, Failure};
use crate::store::Store;
use crate::workloads::cdi::{Catalog, Hook, SpecDir};
use crate::workloads::device_files::{Conflict, DeviceFiles, Giver};
use crate::workloads::jobs::{Filter, Job, Running};

/// After a conflict, each device is allocated alone to find the cause, unless there are more than this.
const MAX_TRIED_ALONE: usize = 64;
/// How long a client waits for its error while a driver, which may have just timed out, undoes its work.
const ROLLBACK_PATIENCE: Duration = Duration::from_secs(5);

/// What all tasks share.
pub struct Workshop {
    pub store: Store,
    pub blockers: Blockers,
    pub specs: SpecDir,
    pub device_files: DeviceFiles,
    /// In rising order of priority.
    pub vendor_dirs: Vec<PathBuf>,
    pub crun_dir: PathBuf,
    /// The program that runtimes run as the OCI hook, and the daemon's `--run-dir`.
    pub program: String,
    pub run_dir: String,
    pub boot: String,
    pub timeout: Duration,
}

/// The devices that were chosen for a grant have turned out to be another grant's, under other names.
#[derive(Debug, thiserror::Error)]
#[error("{conflict}")]
pub struct AlreadyHeld {
    pub resource: String,
    pub ids: Vec<String>,
    pub conflict: Conflict,
}

/// A GetPreferredAllocation call to make.
pub struct Question {
    pub resource: String,
    pub candidates: Vec<String>,
}

/// Takes a resource and the IDs that its plugin prefers, and returns the devices that the grant then holds.
pub type Settle<'a> = &'a dyn Fn(&str, Vec<String>) -> Result<BTreeMap<String, Vec<i64>>>;

/// How a grant is to be released.
#[derive(Clone, Copy, Default)]
pub struct Release {
    pub force: bool,
    pub abandon: bool,
    pub skip_hooks: bool,
    pub is_by_admin: bool,
}

/// Once a step has ended, in whatever way, the fields say how things stand.
pub struct Task {
    pub workshop: Arc<Workshop>,
    pub plugins: Plugins,
    pub catalog: Arc<Catalog>,
    pub grant: Grant,
    pub spec: Option<Spec>,
    /// Who may read the spec, beside root and the daemon's user.
    pub reader: Option<Guest>,
    pub is_gone: bool,
    /// Nothing is left to do until a blocking hook succeeds or a process ends.
    pub awaits_hooks: bool,
    pub collection: Option<Collection>,
    /// The containers that it has added to the grant, and that the owner does not follow yet.
    pub restored: Vec<Running>,
    /// Tells the owner that the grant has let go of its devices.
    pub free_devices: Box<dyn Fn() + Send>,
}

impl Task {
    /// Makes the whole grant, or undoes what it began.
    pub fn acquire(
        &mut self,
        questions: Vec<Question>,
        settle: Settle,
        caller: Option<&Caller>,
        patience: &Patience,
    ) -> Result<()> {
        let acquired = self.ask_preferences(questions, settle).and_then(|()| self.build(caller, patience));
        if acquired.is_err()
            && let Err(cause) = self.tear_down(false, Some(Instant::now() + ROLLBACK_PATIENCE))
        {
            log::debug!("cannot undo the grant {} yet: {cause}", self.grant.name);
        }
        acquired
    }

    fn ask_preferences(&mut self, questions: Vec<Question>, settle: Settle) -> Result<()> {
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
                part.held = settle(&resource, preferred)?;
            }
        }
        Ok(())
    }

    fn build(&mut self, caller: Option<&Caller>, patience: &Patience) -> Result<()> {
        // A binding is for good, so it comes after the reservations, which can be taken back.
        self.grant.parts.iter_mut().rev().try_for_each(|part| part.reserve(&self.plugins))?;
        self.plan_job()?;
        self.save()?;
        for part in &mut self.grant.parts {
            patience.repeat(&self.plugins.cancel, || part.prepare(&self.plugins))?;
        }
        self.refresh_catalog()?;
        if let Some(conflict) = self.hold_files()? {
            return Err(self.trace_conflict(conflict));
        }
        if let Some(volumes) = self.grant.volumes_mut() {
            volumes.protect_from_job(&self.plugins.storage)?;
        }
        let draft = self.draft()?;
        if let Some(command) = self.grant.command {
            if let Some(undefined) = draft.undefined_device {
                return Err(Failure::postponed(undefined).into());
            }
            self.before_start()?;
            self.begin_job(command)?;
        }
        self.publish(draft)?;
        ensure!(!caller.is_some_and(Caller::has_gone), "its client has gone");
        self.commit(|grant| grant.phase = Phase::Held)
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
            ids = if conflicting.is_empty() { ids } else { conflicting };
        }
        AlreadyHeld { resource: part.resource.clone(), ids, conflict }.into()
    }

    /// The device is booked for this grant, so allocating it once more disturbs nobody.
    fn conflicts_alone(&self, part: &DevicePart, id: &str) -> Result<bool> {
        let held = [(id.to_owned(), Vec::new())].into();
        let mut alone =
            Part::Devices(DevicePart { resource: part.resource.clone(), held, ..Default::default() });
        alone.prepare(&self.plugins)?;
        let Some(alone) = alone.devices() else { return Ok(false) };
        let holding = spec::holding_of(alone, &self.catalog)?;
        Ok(self.workshop.device_files.conflict(self.grant.id, holding)?.is_some())
    }

    /// For a grant whose replies may name files that are gone, or are now another device's.
    pub fn prepare_again(&mut self) -> Result<()> {
        let mut parts = self.grant.parts.clone();
        parts.iter_mut().try_for_each(|part| part.prepare(&self.plugins))?;
        let boot = self.workshop.boot.clone();
        self.commit(|grant| (grant.parts, grant.boot) = (parts, boot))?;
        self.refresh_catalog()?;
        self.hold_and_publish()
    }

    pub fn start_container(&mut self, container: Container) -> Result<()> {
        self.before_start()?;
        self.commit(|grant| {
            grant.containers.retain(|known| known.process != container.process);
            grant.containers.push(container);
        })
    }

    /// With `force`, whatever runs with the grant is killed first. Nothing is freed while it runs, unless it
    /// does not end and is to be abandoned.
    pub fn release(&mut self, is_in_use: bool, how: Release) -> Result<()> {
        let mut dues = self.dues()?;
        if how.skip_hooks && !dues.owed.is_empty() {
            self.workshop.blockers.close(self.grant.id)?;
            log::warn!("the grant {} is released without its blocking hooks", self.grant.name);
            dues.skipped = std::mem::take(&mut dues.owed);
        }
        self.commit(|grant| {
            grant.phase = Phase::Released;
            grant.dues = Some(dues);
        })?;
        self.remove_spec()?;
        let has_restored = self.record_restored_containers()?;
        if has_restored || is_in_use {
            if !how.force {
                return Ok(());
            }
            ensure!(
                !has_restored || how.is_by_admin,
                "root has restored a container with it, and only root may end that; ask them"
            );
            match self.kill_users() {
                Err(cause) if how.abandon => {
                    log::warn!("the grant {} is released while in use: {cause:#}", self.grant.name)
                }
                killed => killed
                    .map_err(|cause| anyhow!("{cause:#}. To free it all the same, root can add --abandon"))?,
            }
            self.commit(|grant| {
                grant.command = None;
                grant.containers.clear();
            })?;
        }
        self.tear_down(how.abandon, None)
    }

    /// For a grant that is released, once all that was known to run with it has ended.
    pub fn finish_release(&mut self) -> Result<()> {
        if self.grant.phase == Phase::Released && self.record_restored_containers()? {
            return Ok(());
        }
        self.tear_down(false, None)
    }

    /// Ahead of the volumes, unless a hook still blocks them.
    fn give_devices_back(&mut self) -> Result<()> {
        self.awaits_hooks = !self.collect_dues()?;
        if self.grant.has_devices() && !self.awaits_hooks {
            match self.grant.phase {
                Phase::Acquiring => self.grant.drop_devices(),
                _ => self.commit(Grant::drop_devices)?,
            }
            (self.free_devices)();
        }
        Ok(())
    }

    /// It waits for drivers until the `deadline`, and for no hook.
    fn tear_down(&mut self, abandon: bool, deadline: Option<Instant>) -> Result<()> {
        self.remove_spec()?;
        self.remove_cgroup();
        // A driver may take long over a volume, or never finish, and others may be waiting for the devices.
        if self.grant.needs_drivers() {
            self.give_devices_back()?;
        } else {
            self.awaits_hooks = !self.collect_dues()?;
        }
        let parting = Parting { is_rollback: self.grant.phase == Phase::Acquiring, abandon, deadline };
        // One driver's failure does not keep another's part.
        let parts = self.grant.parts.iter_mut().rev();
        parts.map(|part| part.undo(&self.plugins, parting)).fold(Ok(()), Result::and)?;
        if self.awaits_hooks {
            // Its claims may go to other grants now, so a restart must not hold them again.
            let drop_claims = |grant: &mut Grant| grant.parts.retain(|part| part.devices().is_some());
            return if self.grant.needs_drivers() { self.commit(drop_claims) } else { Ok(()) };
        }
        let deleted = self.workshop.store.delete_grant(&self.grant.name);
        // An intent holds no device in the store, and is safe to undo twice. So a full disk reserves nothing.
        if self.grant.phase != Phase::Acquiring {
            deleted?;
        }
        self.is_gone = true;
        Ok(())
    }

    /// Many grants may need this at once, so they share the catalog unless it is older than the spec.
    pub fn write_spec(&mut self) -> Result<()> {
        self.update_catalog()?;
        self.hold_and_publish()
    }

    /// For a stored grant. What it had before the daemon's restart, it keeps.
    pub fn take_up_files(&mut self) -> Result<()> {
        self.update_catalog()?;
        let files = spec::device_files(&self.grant, &self.catalog).map_err(unlisted)?;
        let cgroup = self.grant.job.as_ref().and_then(Job::cgroup).filter(|_| Filter::is_supported());
        self.workshop.device_files.take_up(files, cgroup.cloned());
        Ok(())
    }

    /// For a stored grant whose files have been taken up.
    pub fn restore_spec(&mut self) -> Result<()> {
        self.publish(self.draft()?)
    }

    fn hold_and_publish(&mut self) -> Result<()> {
        self.spec = None;
        if let Some(conflict) = self.hold_files()? {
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

    /// A plugin may write its own spec during Allocate, so each new reply needs this.
    fn refresh_catalog(&mut self) -> Result<()> {
        if !spec::cdi_names(&self.grant).is_empty() {
            self.catalog = self.catalog.refreshed(&self.workshop.vendor_dirs).map_err(unlisted)?;
        }
        Ok(())
    }

    /// Makes the grant the holder of its device files, unless another grant is.
    fn hold_files(&self) -> Result<Option<Conflict>> {
        let files = spec::device_files(&self.grant, &self.catalog).map_err(unlisted)?;
        Ok(self.workshop.device_files.hold(files)?.err())
    }

    fn draft(&self) -> Result<Draft> {
        spec::draft(&self.grant, &self.catalog).map_err(unlisted)
    }

    fn publish(&mut self, Draft { mut edits, spec, .. }: Draft) -> Result<()> {
        // Ours runs first, so that vendors' hooks find the devices prepared.
        edits.hooks.insert(0, self.hook(spec.lack.is_none()));
        self.workshop.specs.write(&self.grant.name, &edits, self.reader)?;
        self.spec = Some(spec);
        Ok(())
    }

    /// An incomplete spec gets no grant's token, so a container made from it is refused even after it is mended.
    fn hook(&self, is_complete: bool) -> Hook {
        let id = if is_complete { self.grant.token() } else { 0 };
        Hook {
            hook_name: "createRuntime".to_owned(),
            path: self.workshop.program.clone(),
            args: self.hook_arguments().into_iter().chain([id.to_string()]).collect(),
            ..Default::default()
        }
    }

    /// Those that name this daemon and the grant.
    pub(super) fn hook_arguments(&self) -> [String; 4] {
        let run_dir = format!("--run-dir={}", self.workshop.run_dir);
        ["nodeplug", "oci-hook", &run_dir, &self.grant.name].map(String::from)
    }

    fn remove_spec(&mut self) -> Result<()> {
        self.spec = None;
        self.workshop.specs.remove(&self.grant.name)
    }

    fn before_start(&self) -> Result<()> {
        self.grant.parts.iter().try_for_each(|part| part.before_start(&self.plugins))
    }

    pub fn save(&mut self) -> Result<()> {
        self.commit(|_| {})
    }

    /// The change takes effect only if it is durable.
    pub(super) fn commit(&mut self, change: impl FnOnce(&mut Grant)) -> Result<()> {
        let mut grant = self.grant.clone();
        change(&mut grant);
        self.workshop.store.save_grant(&grant.name, serde_json::to_string(&grant)?, grant.holds())?;
        self.grant = grant;
        Ok(())
    }
}

fn unlisted(cause: std::io::Error) -> anyhow::Error {
    anyhow!("cannot look for devices and their specs: {cause}; {}", advice(&cause, "try again"))
}
