//! The stored record of how far a resource claim is prepared on this machine. Every later version of nodeplug must be
//! able to read these records.
//!
//! Invariant: a record exists from before the first call to a driver until every driver has unprepared the claim.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{DeviceId, Reserved};

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub(super) claim: Reserved,
    /// The UIDs of the grants that share the resource claim.
    pub(super) users: BTreeSet<String>,
    /// The boot in which the resource claim was prepared.
    pub(super) boot: String,
    /// Set from a reboot until its CDI devices are known to be defined again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) may_lack_specs: bool,
    /// The prepared devices, by driver. A driver that is missing here may have done all, some or none of its work.
    pub(super) prepared: BTreeMap<String, Vec<PreparedDevice>>,
}

/// The records of grants store this type too.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PreparedDevice {
    pub id: DeviceId,
    pub cdi_names: Vec<String>,
    pub share_id: Option<String>,
}
