//! Picks the devices of ResourceClaims, as the scheduler does in a cluster. It does no I/O and changes no object.
//!
//! [`Allocator`] keeps the `devices`. For an allocation, `spec` checks the resource claims, and `finder` lists the
//! devices that could serve each request. `plan` then chooses among the subrequests, and `search` among the devices.
//! `outcome` writes the result, or `explain` the refusal.

mod allocator;
mod cache;
mod devices;
mod explain;
mod finder;
mod offers;
mod outcome;
mod plan;
mod quantity;
mod search;
mod selector;
mod spec;
mod study;
#[cfg(test)]
mod tests;
mod trial;
mod waiters;

use std::collections::BTreeSet;
use std::fmt;

use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;
use serde::{Deserialize, Serialize};

use super::objects::ResourceClaim;
use spec::Claim;

pub use allocator::Allocator;
pub use devices::slice::Slice;
pub use devices::taints::TaintRule;
pub use devices::unusable::Withheld;
pub use selector::check_selector;
pub use spec::Class;
pub use trial::allocate_among;

/// The most devices that the API server takes in one allocation.
const MAX_DEVICES: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceId {
    pub driver: String,
    pub pool: String,
    pub device: String,
}

impl DeviceId {
    pub fn of(result: &DeviceRequestAllocationResult) -> Self {
        Self { driver: result.driver.clone(), pool: result.pool.clone(), device: result.device.clone() }
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.driver, self.pool, self.device)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The resource claim or its class is wrong, so waiting cannot help.
    #[error("{0}")]
    Invalid(String),
    /// The same resource claims may be allocated later.
    #[error("{0}")]
    Unavailable(String),
}

/// Returns the names of the DeviceClasses that the resource claim asks for. It fails if the spec is not supported.
pub fn classes_of(claim: &ResourceClaim) -> Result<BTreeSet<String>, Refusal> {
    let alternatives = Claim::read(claim)?.requests.into_iter().flat_map(|request| request.alternatives);
    Ok(alternatives.map(|alternative| alternative.class).collect())
}
