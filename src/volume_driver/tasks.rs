//! What is done to one volume, on a pool thread that has exclusive use of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::claims::Claims;
use super::core::{Engine, Mount, Mounted, Record, own_claim, slug};
use super::error::Refusal;
use super::options::Order;
use super::podman;
use crate::grants::Grants;
use crate::rpc::Caller;
use crate::storage::volumes::Containers;
use crate::store::{Store, Table};
use crate::workloads::jobs::{Process, Running};

const MAX_MOUNTS: usize = 4096;

/// What all tasks share.
pub struct TaskContext {
    pub claims: Claims,
    pub grants: Grants,
    pub store: Store,
    pub boot: String,
    pub grace_period: Duration,
}

pub struct Task {
    pub context: Arc<TaskContext>,
    /// As the store has it.
    pub record: Record,
    /// Tells the owner of a new record.
    pub announce: Box<dyn Fn(Record) + Send>,
}

impl Task {
    pub fn create(&mut self, order: Order, engine: Engine, caller: &Caller) -> Result<(), Refusal> {
        let name = &self.record.name;
        let claims = &self.context.claims;
        let has_own_claim = claims.find(&own_claim(name))?.is_some();
        match order {
            Order::New(order) if self.record.alias.is_none() => claims.create(name, order, engine, caller),
            Order::Alias(claim) if claim == self.record.claim() => claims.require(&claim).map(drop),
            Order::Alias(claim) if self.record.alias.is_none() && !has_own_claim => {
                claims.require(&claim)?;
                self.save(Record { alias: Some(claim), ..self.record.clone() })
            }
            _ => Err(Refusal::Failed(format!(
                "{name} stands for the {} already; choose another name",
                self.record.claim()
            ))),
        }
    }

    pub fn remove(&mut self, engine: Engine) -> Result<(), Refusal> {
        // Podman unmounts a volume before it removes it.
        self.take_back(engine == Engine::Podman)?;
        if self.record.mounted.is_some() {
            return Err(Refusal::Failed(format!(
                "the volume {} is in use; stop each container that has the {}, under any name, or wait {} if its \
                 engine has crashed",
                self.record.name,
                self.record.claim(),
                humantime::format_duration(self.context.grace_period)
            )));
        }
        if self.record.alias.is_some() {
            return self.save(Record::new(self.record.name.clone()));
        }
        self.context.grants.await_releases(self.record.claim());
        self.context.claims.delete(&self.record.name, engine)
    }

    /// Returns the volume's path.
    pub fn mount(&mut self, id: String, engine: Engine, caller: Caller) -> Result<String, Refusal> {
        let claim = self.context.claims.require(&self.record.claim())?.key();
        // The engine is looked at first, since it may be killed while the volume is being mounted.
        let mount = new_mount(engine, &caller);
        let of_this_boot = self.record.mounted.clone().filter(|mounted| mounted.boot == self.context.boot);
        let is_first = of_this_boot.is_none();
        let mut mounted = of_this_boot.unwrap_or_else(|| Mounted {
            // A name that could be guessed could be taken by a member.
            grant: format!("volume-{}-{:06x}", slug(&self.record.name), fastrand::u32(..1 << 24)),
            boot: self.context.boot.clone(),
            path: None,
            mounts: Default::default(),
        });
        mounted.drop_lapsed(Instant::now(), is_running);
        if mounted.mounts.len() >= MAX_MOUNTS {
            return Err(Refusal::Failed(format!("the volume has {MAX_MOUNTS} mounts; stop some containers")));
        }
        if is_first {
            self.save_mounts(Some(mounted.clone()))?;
        }
        let result = self.context.grants.mount_for_engine(caller, &mounted.grant, &claim);
        let result = result.map_err(Refusal::from).and_then(|path| {
            mounted.path = Some(path.clone());
            mounted.add(id, Mount { grace_ends: Some(Instant::now() + self.context.grace_period), ..mount });
            self.save_mounts(Some(mounted)).map(|()| path)
        });
        if result.is_err() && self.record.path().is_none() {
            // If this fails too, the owner's next look repeats it.
            let _ = self.take_back(false);
        }
        result
    }

    /// `answer` lets the engine go on. That comes before the record changes, so that after a crash we never count
    /// fewer mounts than the engine does.
    pub fn unmount(&mut self, id: &str, answer: impl FnOnce()) {
        let Some(mut mounted) = self.record.mounted.clone() else { return };
        mounted.subtract(id);
        let left = self.release_if_unused(mounted);
        answer();
        if let Err(refusal) = self.save_mounts(left) {
            log::warn!("cannot note that the volume {} was unmounted: {refusal}", self.record.name);
        }
    }

    /// Unmounts the volume if nothing has it. `has_podman_let_go` says that Podman is known to count no mount of it.
    pub fn take_back(&mut self, has_podman_let_go: bool) -> Result<(), Refusal> {
        let Some(mut mounted) = self.record.mounted.clone() else { return Ok(()) };
        if has_podman_let_go {
            mounted.drop_podmans();
        }
        let left = self.release_if_unused(mounted);
        self.save_mounts(left)
    }

    /// Returns what is still mounted.
    fn release_if_unused(&self, mut mounted: Mounted) -> Option<Mounted> {
        mounted.drop_lapsed(Instant::now(), is_running);
        // A look that fails does not show that no container has it.
        let is_in_container =
            |path: &String| Containers::read().map_or(true, |containers| containers.have(path.as_ref()));
        if !mounted.mounts.is_empty() || mounted.path.as_ref().is_some_and(is_in_container) {
            return Some(mounted);
        }
        let grants = &self.context.grants;
        let Err(failure) = grants.unmount_for_engine(&mounted.grant) else { return None };
        log::debug!("cannot unmount the volume {} yet: {}", self.record.name, failure.message());
        // Once the release is stored, the grants' owner retries it and reports on it.
        Some(mounted).filter(|mounted| !grants.is_released(&mounted.grant))
    }

    fn save_mounts(&mut self, mounted: Option<Mounted>) -> Result<(), Refusal> {
        self.save(Record { mounted, ..self.record.clone() })
    }

    fn save(&mut self, record: Record) -> Result<(), Refusal> {
        if record == self.record {
            return Ok(());
        }
        let failed = |cause: anyhow::Error| Refusal::Failed(cause.to_string());
        let json = record.to_stored().map_err(|cause| failed(cause.into()))?;
        self.context.store.write(Table::EngineVolumes, vec![(record.name.clone(), json)]).map_err(failed)?;
        (self.announce)(record.clone());
        self.record = record;
        Ok(())
    }
}

fn new_mount(engine: Engine, caller: &Caller) -> Mount {
    let maker = caller.peer.pid.and_then(|pid| Running::find(pid).ok()?).map(|running| running.process);
    let ours = rustix::process::geteuid();
    let sees_its_containers =
        caller.peer.pid.is_some() && (ours.is_root() || ours.as_raw() == caller.peer.uid);
    let is_for_the_host = engine == Engine::Podman && maker.is_some_and(podman::mounts_for_the_host);
    Mount { engine, count: 1, is_pinned: is_for_the_host || !sees_its_containers, maker, grace_ends: None }
}

/// A process counts as running if that cannot be told.
pub fn is_running(process: Process) -> bool {
    !matches!(Running::find_again(process), Ok(None))
}
