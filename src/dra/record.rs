//! How far a claim is prepared on this machine, as the store holds it. Every later release must read these.
//!
//! Invariant: a record is there from before the first call to a driver until every driver has unprepared it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{DeviceId, Reserved};

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub(super) claim: Reserved,
    /// The UIDs of the grants that share it.
    pub(super) users: BTreeSet<String>,
    /// The boot in which it was prepared.
    pub(super) boot: String,
    /// By driver. One that is missing may have done anything, or nothing.
    pub(super) prepared: BTreeMap<String, Vec<PreparedDevice>>,
}

/// Grants' records hold it too.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PreparedDevice {
    pub id: DeviceId,
    pub cdi_names: Vec<String>,
    pub share_id: Option<String>,
}
