//! Writes the `status.allocation` of a claim.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};

use super::spec::{Claim, Class, check_total};
use super::{DeviceId, Refusal};
use crate::base::error::Invalid;

/// The most that the API server takes in one allocation.
const MAX_CONFIGS: usize = 64;

/// `shares` has the devices of each request.
pub fn allocation(
    claim: &Claim,
    shares: &[Vec<&DeviceId>],
    classes: &BTreeMap<&str, Class>,
    node: &str,
) -> Result<Value, Refusal> {
    let invalid = |why| Refusal::Invalid(format!("{}: {why}", claim.title));
    let mut results = Vec::new();
    for (request, share) in claim.requests.iter().zip(shares) {
        for DeviceId { driver, pool, device } in share {
            results.push(json!({"request": request.name, "driver": driver, "pool": pool, "device": device}));
        }
    }
    check_total(results.len()).map_err(invalid)?;
    let config = config(claim, classes);
    if config.len() > MAX_CONFIGS {
        return Err(invalid(Invalid(format!(
            "it has {} config entries with those of its classes, and can have {MAX_CONFIGS}; remove some",
            config.len()
        ))));
    }

    let mut allocation = json!({"devices": {}});
    // A claim without devices is at home on any node.
    if !results.is_empty() {
        allocation["devices"]["results"] = results.into();
        let this_node = json!({"key": "metadata.name", "operator": "In", "values": [node]});
        allocation["nodeSelector"] = json!({"nodeSelectorTerms": [{"matchFields": [this_node]}]});
    }
    if !config.is_empty() {
        allocation["devices"]["config"] = config.into();
    }
    Ok(allocation)
}

/// Drivers let later entries win, so those of the claim come last.
fn config(claim: &Claim, classes: &BTreeMap<&str, Class>) -> Vec<Value> {
    let entry = |source: &str, requests: &[&str], opaque: &Value| {
        let mut entry = json!({"source": source, "opaque": opaque});
        // No list stands for all requests.
        if !requests.is_empty() && claim.requests.iter().any(|request| !requests.contains(&request.name)) {
            entry["requests"] = requests.into();
        }
        entry
    };
    let (mut entries, mut seen) = (Vec::new(), HashSet::new());
    for name in claim.requests.iter().map(|request| request.class).filter(|name| seen.insert(*name)) {
        let users: Vec<_> = claim.requests.iter().filter(|it| it.class == name).map(|it| it.name).collect();
        let opaque = classes.get(name).into_iter().flat_map(|class| &class.opaque);
        entries.extend(opaque.map(|opaque| entry("FromClass", &users, opaque)));
    }
    entries.extend(claim.config.iter().map(|config| entry("FromClaim", &config.requests, config.opaque)));
    entries
}
