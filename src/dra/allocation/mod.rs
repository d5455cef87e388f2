//! Picks the devices of ResourceClaims, as the scheduler does in a cluster. It changes no object.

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
use serde_json::Value;

use demand::Survey;
use inventory::Inventory;
use spec::{Claim, Class};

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
    /// No wait can help.
    #[error("{0}")]
    Invalid(String),
    /// The same claims may pass later.
    #[error("{0}")]
    Unavailable(String),
}

pub struct Stock<'a> {
    pub node: &'a str,
    /// The ResourceSlices of this node.
    pub slices: &'a [Value],
    /// DeviceClasses, by name.
    pub classes: &'a BTreeMap<String, Value>,
    /// With the `namespace/name` of the claim that has each.
    pub held: &'a HashMap<DeviceId, String>,
    pub unhealthy: &'a HashSet<DeviceId>,
}

/// The DeviceClasses that the `spec` of a claim names, unless it uses anything that is not supported.
pub fn classes_of(claim: &str, spec: &Value) -> Result<BTreeSet<String>, Refusal> {
    Ok(Claim::read(claim, spec)?.requests.iter().map(|request| request.class.to_owned()).collect())
}

/// The `status.allocation` for each `namespace/name` and `spec`. If all claims can be served, all are.
pub fn allocate(claims: &[(&str, &Value)], stock: &Stock) -> Result<Vec<Value>, Refusal> {
    let claims: Vec<_> =
        claims.iter().map(|(name, spec)| Claim::read(name, spec)).collect::<Result<_, _>>()?;
    let requests = || claims.iter().flat_map(|claim| &claim.requests);
    let mut classes = BTreeMap::new();
    for name in requests().map(|request| request.class).collect::<BTreeSet<_>>() {
        if let Some(class) = stock.classes.get(name) {
            classes.insert(name, Class::read(name, class)?);
        }
    }

    let inventory = Inventory::take(stock);
    let mut survey = Survey::new(&inventory);
    let demands: Vec<_> = requests().map(|it| survey.demand_of(it, classes.get(it.class))).collect();
    // Nobody should wait for one request when another can never pass.
    if let Some(Err(invalid)) = demands.iter().find(|it| matches!(it, Err(Refusal::Invalid(_)))) {
        return Err(invalid.clone());
    }
    let demands: Vec<_> = demands.into_iter().collect::<Result<_, _>>()?;

    let shares = matching::share_out(&demands, inventory.devices.len()).map_err(|rivals| {
        let requests: Vec<_> = requests().collect();
        let rivals: Vec<_> = rivals.into_iter().map(|index| (requests[index], &demands[index])).collect();
        survey.contention(&rivals)
    })?;
    let mut shares =
        shares.iter().map(|share| share.iter().map(|index| &inventory.devices[*index].id).collect());
    let allocation = |claim: &Claim| {
        let shares: Vec<_> = shares.by_ref().take(claim.requests.len()).collect();
        outcome::allocation(claim, &shares, &classes, stock.node)
    };
    claims.iter().map(allocation).collect()
}
