//! Decides which volume each claim gets, and which grant may have each claim. No I/O or channel is used here, and
//! no decision reads a clock.
//!
//! Both modes have the same inputs, effects and [`Shared`] state, and find volumes with the same planner. They differ
//! in who keeps the objects. [`Standalone`] keeps them in the store, and binds and provisions by itself. [`InCluster`]
//! follows an API server, and asks the cluster's controllers to bind.
//!
//! Invariants: a volume is bound to at most one claim. A grant gets all of its claims or none. An object has at most
//! one call or write in flight.

mod access;
mod bindings;
mod catalog;
mod cluster;
mod holds;
mod index;
mod matcher;
mod messages;
mod plan;
pub mod provision;
mod shared;
pub mod snapshots;
mod sources;
mod standalone;
#[cfg(test)]
mod tests;

use std::time::Instant;

use super::Summary;
use super::error::Refusal;
use crate::base::linux::mount_table::MountTable;
use crate::base::timestamp::Now;
use crate::storage::objects::{Key, Kind, Object};

pub use cluster::{FOLLOWED, InCluster};
pub use messages::*;
pub use shared::Shared;
pub use standalone::Standalone;

pub enum Core {
    Standalone(Standalone),
    InCluster(InCluster),
}

impl Core {
    pub fn step(&mut self, inputs: impl IntoIterator<Item = Input>, now: Now) -> Vec<Effect> {
        self.shared_mut().now = now;
        match self {
            Self::Standalone(mode) => mode.step(inputs),
            Self::InCluster(mode) => mode.step(inputs),
        }
        std::mem::take(&mut self.shared_mut().effects)
    }

    /// When to take a step even if there is no input.
    pub fn next_alarm(&self) -> Option<Instant> {
        match self {
            Self::Standalone(mode) => mode.next_alarm(),
            Self::InCluster(mode) => mode.next_alarm(),
        }
    }

    /// As clients may see them, sorted by namespace and name.
    pub fn list(&mut self, kind: Kind, only: Option<&Key>) -> Result<Vec<Object>, Refusal> {
        match self {
            Self::Standalone(mode) => Ok(mode.list(kind, only)),
            Self::InCluster(mode) => mode.list(kind, only),
        }
    }

    /// The object as it is durable, with any secret in it.
    pub fn stored(&self, key: &Key) -> Option<&Object> {
        self.shared().catalog.stored(key)
    }

    pub fn all_stored(&self, kind: Kind) -> Vec<Object> {
        self.shared().catalog.all_stored(kind)
    }

    /// Whether [`Self::summary`] has any use for the table of mounts.
    pub fn has_local_disks(&self) -> bool {
        matches!(self, Self::Standalone(_))
            && self.shared().catalog.volumes().any(|volume| volume.disk().is_some())
    }

    pub fn summary(&mut self, mounts: Option<&MountTable>) -> Summary {
        let problems = match self {
            Self::Standalone(mode) => mode.problems(mounts),
            Self::InCluster(mode) => mode.problems(),
        };
        Summary { phases: self.shared().catalog.count_phases(), problems }
    }

    fn shared(&self) -> &Shared {
        match self {
            Self::Standalone(mode) => &mode.shared,
            Self::InCluster(mode) => &mode.shared,
        }
    }

    fn shared_mut(&mut self) -> &mut Shared {
        match self {
            Self::Standalone(mode) => &mut mode.shared,
            Self::InCluster(mode) => &mut mode.shared,
        }
    }
}
