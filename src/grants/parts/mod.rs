//! The parts of a grant. Each can be done and undone more than once, so a grant is made whole or not at all.

mod resource_claims;
mod volumes;

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use serde::{Deserialize, Serialize};

use super::allocation::Allocation;
use crate::base::threads::Cancel;
use crate::dra::{Claims, Turn};
use crate::plugins::devices::{Allocator, no_plugin};
use crate::rpc::CallError;
use crate::storage::volumes::mount_table;

pub use resource_claims::{ClaimPart, resource_claim_views};
pub use volumes::{Storage, VolumePart, volume_views};

/// By ID, the NUMA nodes of each device.
pub type HeldDevices = BTreeMap<String, Vec<i64>>;

/// What one task may call.
pub struct Plugins {
    /// By resource.
    pub allocators: HashMap<String, Allocator>,
    pub storage: Storage,
    pub claims: Claims,
    pub timeout: Duration,
    pub cancel: Cancel,
}

impl Plugins {
    pub fn call<T>(
        &self,
        resource: &str,
        call: impl FnOnce(&Allocator, Duration, &Cancel) -> Result<T, CallError>,
    ) -> Result<T> {
        let plugin = self.allocators.get(resource).ok_or_else(|| anyhow!(no_plugin(resource)))?;
        call(plugin, self.timeout, &self.cancel).map_err(|error| match error {
            CallError::TimedOut { .. } => {
                anyhow!("the plugin of {resource}: {error}; check its log, or raise --allocate-timeout")
            }
            _ => anyhow!("the plugin of {resource}: {error}; check its log"),
        })
    }
}

/// How a grant's volumes and resource claims are undone.
#[derive(Clone, Copy)]
pub struct UndoOptions {
    /// Whether the grant was never completed.
    pub is_rollback: bool,
    /// Whether to forget what a driver cannot undo.
    pub abandon: bool,
    /// When to stop waiting for the drivers. Their calls carry on after that.
    pub deadline: Option<Instant>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "kind")]
pub enum Part {
    Devices(DevicePart),
    Volumes(VolumePart),
    Claims(ClaimPart),
}

/// The devices of one resource.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DevicePart {
    pub resource: String,
    pub held: HeldDevices,
    /// Whether the plugin asked for PreStartContainer. It is used while the plugin is away.
    pub pre_start: bool,
    pub allocation: Allocation,
}

impl DevicePart {
    pub fn ids(&self) -> Vec<String> {
        self.held.keys().cloned().collect()
    }

    pub fn allocate(&mut self, plugins: &Plugins) -> Result<()> {
        let (reply, pre_start) = plugins.call(&self.resource, |plugin, timeout, cancel| {
            Ok((plugin.allocate(self.ids(), timeout, cancel)?, plugin.options.pre_start_required))
        })?;
        self.allocation = reply.into();
        self.pre_start = pre_start;
        self.allocation.create_mount_sources();
        Ok(())
    }
}

impl Part {
    pub fn devices(&self) -> Option<&DevicePart> {
        match self {
            Self::Devices(part) => Some(part),
            _ => None,
        }
    }

    pub fn devices_mut(&mut self) -> Option<&mut DevicePart> {
        match self {
            Self::Devices(part) => Some(part),
            _ => None,
        }
    }

    pub fn volumes(&self) -> Option<&VolumePart> {
        match self {
            Self::Volumes(part) => Some(part),
            _ => None,
        }
    }

    pub fn claims(&self) -> Option<&ClaimPart> {
        match self {
            Self::Claims(part) => Some(part),
            _ => None,
        }
    }

    /// Binds the volume claims or reserves the resource claims. This comes before the grant is stored, so a request
    /// that waits for a claim costs no commit and no Allocate.
    pub fn reserve(&mut self, plugins: &Plugins, turn: Turn) -> Result<()> {
        match self {
            Self::Devices(_) => {}
            Self::Volumes(part) => {
                part.bind(&plugins.storage, &plugins.cancel)?;
            }
            Self::Claims(part) => part.reserve(&plugins.claims, turn, &plugins.cancel)?,
        }
        Ok(())
    }

    /// Sets the part up. It is repeated in each boot, and after a device or a mount has been away.
    pub fn prepare(&mut self, plugins: &Plugins) -> Result<()> {
        match self {
            Self::Devices(part) => part.allocate(plugins)?,
            Self::Volumes(part) => part.mount(&plugins.storage, &plugins.cancel)?,
            Self::Claims(part) => part.prepare(&plugins.claims, &plugins.cancel)?,
        }
        Ok(())
    }

    /// Runs before each command or container starts with the grant.
    pub fn before_start(&self, plugins: &Plugins) -> Result<()> {
        match self {
            Self::Devices(part) => {
                let plugin = plugins.allocators.get(&part.resource);
                if plugin.map_or(part.pre_start, |plugin| plugin.options.pre_start_required) {
                    plugins.call(&part.resource, |plugin, timeout, cancel| {
                        plugin.pre_start(part.ids(), timeout, cancel)
                    })?;
                }
            }
            // The runtime has already made the container's mounts, so it is too late to repair a lost one.
            Self::Volumes(part) => {
                if let Some(loss) = part.lost_mount(&mount_table()?) {
                    bail!("{loss}; start it again once the grant is ready");
                }
            }
            Self::Claims(_) => {}
        }
        Ok(())
    }

    /// Undoes the part. This must also succeed for a part that was never prepared, or only half prepared.
    pub fn undo(&mut self, plugins: &Plugins, options: UndoOptions) -> Result<()> {
        match self {
            // The device plugin API has no call for this. The devices are free once the grant is gone.
            Self::Devices(part) => part.allocation = Allocation::default(),
            Self::Volumes(part) => part.unmount(&plugins.storage, options, &plugins.cancel)?,
            Self::Claims(part) => part.unprepare(&plugins.claims, options, &plugins.cancel)?,
        }
        Ok(())
    }
}
