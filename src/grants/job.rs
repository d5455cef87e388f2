//! The slow steps in a grant's life, each run from start to end on a pool thread.
//!
//! Invariant: the store hears of a step before the step has any effect, so a crash at any point leaves a
//! record that says what to finish or undo.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use super::allocation::{LoosePath, Translation};
use super::dues::Collection;
use super::part::{Parting, Plugins};
use super::record::{Container, Grant, Phase};
use crate::blocking::Blockers;
use crate::cdi::{Catalog, Hook, SpecDir};
use crate::files::advice;
use crate::rpc::Caller;
use crate::store::Store;

const MAX_WARNINGS: usize = 32;
/// How long a client waits for its error while a driver, which may have just timed out, undoes its work.
const ROLLBACK_PATIENCE: Duration = Duration::from_secs(5);

/// What all jobs share.
pub struct Workshop {
    pub store: Store,
    pub blockers: Blockers,
    pub specs: SpecDir,
    /// In rising order of priority.
    pub vendor_dirs: Vec<PathBuf>,
    /// The program that runtimes run as the OCI hook, and the daemon's `--run-dir`.
    pub program: String,
    pub run_dir: String,
    pub boot: String,
    pub timeout: Duration,
}

/// What there is to know about a spec that was written.
#[derive(Clone)]
pub struct Spec {
    pub warnings: Vec<String>,
    /// Why a CDI device that a plugin named is not in it. Containers are refused meanwhile.
    pub lack: Option<String>,
    /// Unset unless it draws on vendors' specs.
    pub catalog: Option<Arc<Catalog>>,
    pub loose_paths: Arc<[LoosePath]>,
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
pub struct Job {
    pub workshop: Arc<Workshop>,
    pub plugins: Plugins,
    pub catalog: Arc<Catalog>,
    pub grant: Grant,
    pub spec: Option<Spec>,
    pub is_gone: bool,
    /// Nothing is left to do until a blocking hook succeeds or a process ends.
    pub awaits_hooks: bool,
    pub collection: Option<Collection>,
    /// Tells the owner that the grant has let go of its devices.
    pub free_devices: Box<dyn Fn() + Send>,
}

impl Job {
    /// Makes the whole grant, or undoes what it began.
    pub fn acquire(
        &mut self,
        questions: Vec<Question>,
        settle: Settle,
        caller: Option<&Caller>,
    ) -> Result<()> {
        let acquired = self.ask_preferences(questions, settle).and_then(|()| self.build(caller));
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

    fn build(&mut self, caller: Option<&Caller>) -> Result<()> {
        // A binding is for good, so it comes after the reservations, which can be taken back.
        self.grant.parts.iter_mut().rev().try_for_each(|part| part.reserve(&self.plugins))?;
        self.save()?;
        self.grant.parts.iter_mut().try_for_each(|part| part.prepare(&self.plugins))?;
        if self.grant.command.is_some() {
            self.before_start()?;
        }
        self.write_spec_from(true)?;
        ensure!(!caller.is_some_and(Caller::has_gone), "its client has gone");
        self.commit(|grant| grant.phase = Phase::Held)
    }

    /// For a grant whose replies may name files that are gone, or are now another device's.
    pub fn prepare_again(&mut self) -> Result<()> {
        let mut parts = self.grant.parts.clone();
        parts.iter_mut().try_for_each(|part| part.prepare(&self.plugins))?;
        let boot = self.workshop.boot.clone();
        self.commit(|grant| (grant.parts, grant.boot) = (parts, boot))?;
        self.write_spec_from(true)
    }

    pub fn start_container(&mut self, container: Container) -> Result<()> {
        self.before_start()?;
        self.commit(|grant| {
            grant.containers.retain(|known| known.process != container.process);
            grant.containers.push(container);
        })
    }

    /// With `force`, the processes that run with the grant no longer count. Its volumes wait for them all the
    /// same, unless they are to be abandoned: they would be detached or deleted under a writer.
    pub fn release(&mut self, is_in_use: bool, how: Release) -> Result<()> {
        let mut dues = self.dues()?;
        if how.skip_hooks && !dues.owed.is_empty() {
            self.workshop.blockers.close(self.grant.id)?;
            log::warn!("the grant {} is released without its blocking hooks", self.grant.name);
            dues.skipped = std::mem::take(&mut dues.owed);
        }
        // Or a member could have the devices wiped early, and go on writing to them.
        let force = how.force && (how.is_by_admin || dues.owed.is_empty());
        dues.forced |= force;
        let (lets_go, is_forced) = (force && (how.abandon || self.grant.volumes().is_none()), dues.forced);
        self.commit(|grant| {
            (grant.phase, grant.dues) = (Phase::Released, Some(dues));
            if lets_go {
                (grant.command, grant.containers) = (None, Vec::new());
            }
        })?;
        if lets_go || !is_in_use {
            return self.tear_down(how.abandon, None);
        }
        self.remove_spec()?;
        if is_forced { self.give_devices_back() } else { Ok(()) }
    }

    /// Ahead of the volumes, unless a hook still blocks them.
    pub fn give_devices_back(&mut self) -> Result<()> {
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
    pub fn tear_down(&mut self, abandon: bool, deadline: Option<Instant>) -> Result<()> {
        self.remove_spec()?;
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
        let earlier = self.spec.as_ref().and_then(|spec| spec.catalog.as_ref()?.read);
        self.write_spec_from(self.catalog.read.is_none() || self.catalog.read < earlier)
    }

    /// A plugin may write its own spec during Allocate, so a new reply needs a `fresh_catalog`.
    fn write_spec_from(&mut self, fresh_catalog: bool) -> Result<()> {
        self.spec = None;
        let mut translation = Translation::default();
        let unlisted = |cause| {
            anyhow!("cannot look for devices and their specs: {cause}; {}", advice(&cause, "try again"))
        };
        let mut parts = self.grant.device_parts();
        parts.try_for_each(|part| translation.add(&part.resource, &part.allocation)).map_err(unlisted)?;
        drop(parts);
        let Translation { mut edits, mut warnings, loose_paths, .. } = translation;

        let names = self.grant.device_parts().flat_map(|part| part.allocation.cdi_names());
        let names: Vec<_> =
            names.chain(self.grant.claims().into_iter().flat_map(|part| part.cdi_names())).collect();
        if fresh_catalog && !names.is_empty() {
            self.catalog = self.catalog.refreshed(&self.workshop.vendor_dirs).map_err(unlisted)?;
        }
        let catalog = (!names.is_empty()).then(|| self.catalog.clone());
        let (vendor_edits, lacks) = self.catalog.resolve(&names);
        let lack =
            lacks.into_iter().next().map(|lack| format!("containers cannot start with it yet: {lack}"));
        warnings.extend(self.grant.claims().into_iter().flat_map(|part| part.warnings()));
        warnings.truncate(MAX_WARNINGS);

        // Ours runs first, so that vendors' hooks find the devices prepared.
        edits.hooks.push(self.hook(lack.is_none()));
        edits.append(vendor_edits);
        // Last, so that a path that the user chose wins over a plugin's.
        self.grant.volumes().inspect(|part| part.add_to(&mut edits, &mut warnings));
        self.workshop.specs.write(&self.grant.name, edits)?;
        self.spec = Some(Spec { warnings, lack, catalog, loose_paths: loose_paths.into() });
        Ok(())
    }

    /// An incomplete spec gets no grant's token, so a container made from it is refused even after it is mended.
    fn hook(&self, is_complete: bool) -> Hook {
        let id = if is_complete { self.grant.token() } else { 0 };
        let run_dir = format!("--run-dir={}", self.workshop.run_dir);
        Hook {
            hook_name: "createRuntime".to_owned(),
            path: self.workshop.program.clone(),
            args: ["nodeplug", "oci-hook", &run_dir, &self.grant.name, &id.to_string()]
                .map(String::from)
                .into(),
            ..Default::default()
        }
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
        let holds = grant.devices().filter(|_| grant.phase != Phase::Acquiring);
        let holds = holds.map(|(resource, id)| (resource.clone(), id.clone())).collect();
        self.workshop.store.save_grant(&grant.name, serde_json::to_string(&grant)?, holds)?;
        self.grant = grant;
        Ok(())
    }
}
