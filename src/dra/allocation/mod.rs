//! Picks the devices of ResourceClaims, as the scheduler does in a cluster. It changes no object.

#[allow(dead_code)]
mod allocator;
mod demand;
mod inventory;
mod matching;
mod outcome;
mod selector;
mod spec;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::objects::{AllocationResult, DeviceClass, ResourceClaim, ResourceSlice};
#[allow(unused_imports)]
pub use allocator::{Allocator, Class, Slice, TaintRule};
use demand::CandidateFinder;
use inventory::Inventory;
use spec::Claim;

pub use selector::check_selector;

/// The most devices that the API server takes in one allocation.
const MAX_DEVICES: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceId {
    pub driver: String,
    pub pool: String,
    pub device: String,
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

/// Everything that the allocator knows besides the resource claims.
struct NodeState<'a> {
    pub name: &'a str,
    /// The ResourceSlices of this node.
    pub slices: &'a [ResourceSlice],
    /// DeviceClasses, by name.
    pub classes: &'a BTreeMap<String, DeviceClass>,
    /// The devices that are taken, each with the `namespace/name` of its resource claim.
    pub held: &'a HashMap<DeviceId, String>,
    pub unhealthy: &'a HashSet<DeviceId>,
}

/// Returns the names of the DeviceClasses that the resource claim asks for. It fails if the spec is not supported.
pub fn classes_of(claim: &ResourceClaim) -> Result<BTreeSet<String>, Refusal> {
    Ok(Claim::read(claim)?.requests.iter().map(|request| request.class.to_owned()).collect())
}

/// Returns the `status.allocation` for each resource claim. If any choice of devices serves them all, it is found.
fn allocate(claims: &[&ResourceClaim], node: &NodeState) -> Result<Vec<AllocationResult>, Refusal> {
    let claims: Vec<_> = claims.iter().map(|claim| Claim::read(claim)).collect::<Result<_, _>>()?;
    let requests: Vec<_> = claims.iter().flat_map(|claim| &claim.requests).collect();
    let class_names: BTreeSet<_> = requests.iter().map(|request| request.class).collect();
    let mut classes = BTreeMap::new();
    for name in class_names {
        if let Some(class) = node.classes.get(name) {
            classes.insert(name, spec::Class::read(name, class)?);
        }
    }

    let inventory = Inventory::of(node);
    let mut finder = CandidateFinder::new(&inventory);
    let demands: Vec<_> =
        requests.iter().map(|request| finder.demand_of(request, classes.get(request.class))).collect();
    // An invalid request is reported first, so that nobody waits for one request when another can never be met.
    if let Some(Err(invalid)) = demands.iter().find(|demand| matches!(demand, Err(Refusal::Invalid(_)))) {
        return Err(invalid.clone());
    }
    let demands: Vec<_> = demands.into_iter().collect::<Result<_, _>>()?;

    let shares = matching::share_out(&demands, inventory.devices.len()).map_err(|competing| {
        let competing: Vec<_> =
            competing.into_iter().map(|index| (requests[index], &demands[index])).collect();
        finder.explain_contention(&competing)
    })?;
    let mut shares =
        shares.iter().map(|share| share.iter().map(|index| &inventory.devices[*index].id).collect());
    let mut allocations = Vec::new();
    for claim in &claims {
        let shares_of_claim: Vec<_> = shares.by_ref().take(claim.requests.len()).collect();
        allocations.push(outcome::allocation(claim, &shares_of_claim, &classes, node.name)?);
    }
    Ok(allocations)
}
