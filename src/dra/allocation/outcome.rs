//! Builds the `status.allocation` of a resource claim.

use std::collections::{BTreeMap, HashSet};

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm};
use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;
use serde_json::Value;

use super::spec::{Claim, Class, check_total};
use super::{DeviceId, Refusal};
use crate::base::error::Invalid;
use crate::dra::objects::{AllocatedConfig, AllocatedDevices, AllocationResult, ConfigSource};

/// The most config entries that the API server takes in one allocation.
const MAX_CONFIGS: usize = 64;

/// `shares` has the devices of each request, in the order of the requests.
pub fn allocation(
    claim: &Claim,
    shares: &[Vec<&DeviceId>],
    classes: &BTreeMap<&str, Class>,
    node: &str,
) -> Result<AllocationResult, Refusal> {
    let invalid = |why| Refusal::Invalid(format!("{}: {why}", claim.title));
    let mut results = Vec::new();
    for (request, share) in claim.requests.iter().zip(shares) {
        for id in share {
            results.push(DeviceRequestAllocationResult {
                request: request.name.to_owned(),
                driver: id.driver.clone(),
                pool: id.pool.clone(),
                device: id.device.clone(),
                ..Default::default()
            });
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

    // A resource claim without devices can be used on any node.
    let node_selector = (!results.is_empty()).then(|| selector_for(node));
    Ok(AllocationResult { devices: AllocatedDevices { results, config }, node_selector })
}

fn selector_for(node: &str) -> NodeSelector {
    let has_name = NodeSelectorRequirement {
        key: "metadata.name".to_owned(),
        operator: "In".to_owned(),
        values: Some(vec![node.to_owned()]),
    };
    let term = NodeSelectorTerm { match_fields: Some(vec![has_name]), match_expressions: None };
    NodeSelector { node_selector_terms: vec![term] }
}

/// Lists the config of the classes, and then that of the resource claim, because drivers let later entries win.
fn config(claim: &Claim, classes: &BTreeMap<&str, Class>) -> Vec<AllocatedConfig> {
    let entry = |source, requests: &[&str], opaque: &Value| {
        let names_all = claim.requests.iter().all(|request| requests.contains(&request.name));
        // An empty list stands for all requests.
        let requests =
            if names_all { Vec::new() } else { requests.iter().map(ToString::to_string).collect() };
        AllocatedConfig { source, opaque: opaque.clone(), requests }
    };
    let mut entries = Vec::new();
    let mut seen = HashSet::new();
    for class_name in claim.requests.iter().map(|request| request.class) {
        if seen.insert(class_name)
            && let Some(class) = classes.get(class_name)
        {
            let of_class = claim.requests.iter().filter(|request| request.class == class_name);
            let requests: Vec<_> = of_class.map(|request| request.name).collect();
            for opaque in &class.opaque {
                entries.push(entry(ConfigSource::FromClass, &requests, opaque));
            }
        }
    }
    for config in &claim.config {
        entries.push(entry(ConfigSource::FromClaim, &config.requests, config.opaque));
    }
    entries
}
