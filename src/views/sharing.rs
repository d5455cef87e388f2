//! What clients see of a shared machine: who has held what, and the devices that are kept from requests.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::timestamp::Timestamp;

/// How a grant has ended. It is also stored in grants' records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// Its job or its container has ended by itself.
    Finished,
    Released,
    /// `release --force` has killed what ran with it.
    Killed,
    TimeLimit,
    Reboot,
}

/// One grant in the history. It is also stored, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HoldView {
    /// A grant that has ended later has a higher number. It is unset until the grant is gone.
    pub number: Option<i64>,
    pub name: String,
    pub user: String,
    pub uid: u32,
    /// A very long list is cut short, but `counts` is whole.
    pub devices: Vec<DeviceName>,
    /// By resource or DRA driver.
    pub counts: BTreeMap<String, usize>,
    pub volume_claims: Vec<String>,
    pub waited_seconds: f64,
    pub since: Timestamp,
    /// This field and `ending` are unset while the grant is held.
    pub until: Option<Timestamp>,
    pub ending: Option<Ending>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceName {
    /// A plugin's resource or a DRA driver.
    pub resource: String,
    /// For a DRA device it is `POOL/DEVICE`.
    pub id: String,
}

/// What one user has had of one resource or DRA driver.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UsageView {
    pub user: String,
    pub uid: u32,
    pub resource: String,
    pub device_hours: f64,
    pub grants: u64,
}

/// A device that root has taken out of service. It is also stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CordonView {
    #[serde(flatten)]
    pub device: DeviceName,
    pub reason: String,
    pub since: Timestamp,
}

/// A process that has a managed device open, and no grant for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutsiderView {
    pub resource: String,
    /// It is unset if the file belongs to one of several devices that were only ever given out together.
    pub id: Option<String>,
    pub path: String,
    pub pid: i32,
    pub name: String,
    pub user: String,
}

impl OutsiderView {
    pub fn process(&self) -> String {
        format!("process {} ({}) of {}", self.pid, self.name, self.user)
    }
}

impl std::fmt::Display for OutsiderView {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { resource, id, path, .. } = self;
        let device = id.as_ref().map_or("a device".to_owned(), |id| format!("device {id}"));
        write!(f, "{} uses {path}, {device} of {resource}, without a grant", self.process())
    }
}

/// A grant or an earlier request that a request waits for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AwaitedView {
    pub name: String,
    pub user: String,
}
