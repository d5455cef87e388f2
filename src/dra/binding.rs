//! The binding conditions of a resource claim's devices. A driver's controller sets them once it has attached a
//! device to this machine, and the device must not be prepared before that.

use serde::Deserialize;

use super::ClaimKey;
use crate::base::text::clipped;

/// Why a resource claim cannot be prepared yet.
#[derive(Clone, Debug, PartialEq)]
pub struct Unbound {
    pub reason: String,
    /// A failure condition is true, so the allocation has to be taken back.
    pub has_failed: bool,
}

#[derive(Deserialize)]
struct Claim {
    status: Option<Status>,
}

#[derive(Deserialize)]
struct Status {
    allocation: Option<Allocation>,
    devices: Option<Vec<Device>>,
}

#[derive(Deserialize)]
struct Allocation {
    devices: Option<Results>,
}

#[derive(Deserialize)]
struct Results {
    results: Option<Vec<Device>>,
}

/// An entry of the allocation names the conditions, and an entry of `status.devices` has them.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Device {
    driver: String,
    pool: String,
    device: String,
    #[serde(rename = "shareID")]
    share_id: Option<String>,
    binding_conditions: Option<Vec<String>>,
    binding_failure_conditions: Option<Vec<String>>,
    conditions: Option<Vec<Condition>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
    message: Option<String>,
}

impl Device {
    fn describes(&self, other: &Self) -> bool {
        let is_same_share = self.share_id.is_none() || self.share_id == other.share_id;
        (&self.driver, &self.pool, &self.device) == (&other.driver, &other.pool, &other.device)
            && is_same_share
    }
}

impl Unbound {
    /// Returns `None` if every binding condition of the resource claim is true.
    pub fn read(json: &str, key: &ClaimKey) -> serde_json::Result<Option<Self>> {
        let Some(status) = serde_json::from_str::<Claim>(json)?.status else { return Ok(None) };
        let results = status.allocation.and_then(|allocation| allocation.devices?.results);
        let mut pending = None;
        for result in results.iter().flatten() {
            let reports = || status.devices.iter().flatten().filter(|report| report.describes(result));
            let true_condition = |name: &String| {
                let mut conditions = reports().flat_map(|report| report.conditions.iter().flatten());
                conditions.find(|condition| condition.r#type == *name && condition.status == "True")
            };
            let Device { driver, pool, device, .. } = result;
            let describe = |what: String| {
                format!(
                    "device {pool}/{device} of the resourceclaim {key} {what}; check the controller of {driver}"
                )
            };
            if let Some(failure) = result.binding_failure_conditions.iter().flatten().find_map(true_condition)
            {
                let message = failure.message.as_deref().filter(|message| !message.is_empty());
                let detail = message.map(|message| format!(" ({})", clipped(message))).unwrap_or_default();
                let reason = describe(format!("has the failure condition {}{detail}", failure.r#type));
                return Ok(Some(Self { reason, has_failed: true }));
            }
            if let Some(name) =
                result.binding_conditions.iter().flatten().find(|it| true_condition(it).is_none())
            {
                pending.get_or_insert_with(|| describe(format!("still lacks the binding condition {name}")));
            }
        }
        Ok(pending.map(|reason| Self { reason, has_failed: false }))
    }
}
