//! Builds the `status.allocation` of a resource claim.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm};
use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::Value;

use super::Refusal;
use super::devices::capacity::shares;
use super::devices::slice::{Device, Reach};
use super::plan::Pick;
use super::spec::{Alternative, Claim, Scope, Toleration};
use crate::dra::objects::{AllocatedConfig, AllocatedDevices, AllocationResult, ConfigSource};
use crate::kube::new_uid;

/// The most config entries that the API server takes in one allocation.
const MAX_CONFIGS: usize = 64;

/// `picks` has one entry for each request of the resource claim.
pub fn allocation(claim: &Claim, picks: &[Pick], node: &str) -> Result<AllocationResult, Refusal> {
    let config = config(claim, picks);
    if config.len() > MAX_CONFIGS {
        return Err(Refusal::Invalid(format!(
            "{}: it has {} config entries with those of its classes, and can have {MAX_CONFIGS}; remove some",
            claim.title,
            config.len()
        )));
    }
    let mut results = Vec::new();
    for pick in picks {
        results.extend(pick.devices.iter().map(|device| result(pick.alternative, device)));
    }
    let node_selector = node_selector(picks.iter().flat_map(|pick| pick.devices.iter().copied()), node);
    Ok(AllocationResult { devices: AllocatedDevices { results, config }, node_selector })
}

fn result(alternative: &Alternative, device: &Device) -> DeviceRequestAllocationResult {
    let terms = &alternative.terms;
    let published = device.published();
    let shares = shares(device, &terms.capacity).unwrap_or_default();
    let consumed = shares.into_iter().map(|share| (share.name, Quantity(share.amount.to_string())));
    DeviceRequestAllocationResult {
        request: alternative.name.clone(),
        driver: device.id.driver.clone(),
        pool: device.id.pool.clone(),
        device: device.id.device.clone(),
        admin_access: terms.is_admin.then_some(true),
        tolerations: unless_empty(terms.tolerations.iter().map(Toleration::for_result)),
        share_id: device.is_shared.then(new_uid),
        consumed_capacity: unless_empty(consumed),
        binding_conditions: published.binding_conditions,
        binding_failure_conditions: published.binding_failure_conditions,
        ..Default::default()
    }
}

/// Selects the nodes that can use all of the devices. `None` stands for every node.
fn node_selector<'a>(devices: impl Iterator<Item = &'a Device>, node: &str) -> Option<NodeSelector> {
    let mut merged = NodeSelectorTerm::default();
    for device in devices {
        if device.published().binds_to_node == Some(true) {
            return Some(only(node));
        }
        match &device.reach {
            Reach::All => {}
            Reach::Selected(selector) if selector.node_selector_terms.len() == 1 => {
                let term = &selector.node_selector_terms[0];
                add_new(&mut merged.match_expressions, &term.match_expressions);
                add_new(&mut merged.match_fields, &term.match_fields);
            }
            _ => return Some(only(node)),
        }
    }
    (merged != NodeSelectorTerm::default()).then(|| NodeSelector { node_selector_terms: vec![merged] })
}

fn add_new(to: &mut Option<Vec<NodeSelectorRequirement>>, from: &Option<Vec<NodeSelectorRequirement>>) {
    for requirement in from.iter().flatten() {
        let known = to.get_or_insert_default();
        if !known.contains(requirement) {
            known.push(requirement.clone());
        }
    }
}

fn only(node: &str) -> NodeSelector {
    let has_name = NodeSelectorRequirement {
        key: "metadata.name".to_owned(),
        operator: "In".to_owned(),
        values: Some(vec![node.to_owned()]),
    };
    let term = NodeSelectorTerm { match_fields: Some(vec![has_name]), match_expressions: None };
    NodeSelector { node_selector_terms: vec![term] }
}

/// Lists the config of the classes, and then that of the resource claim, because drivers let later entries win.
fn config(claim: &Claim, picks: &[Pick]) -> Vec<AllocatedConfig> {
    let entry = |source, scope: &Scope, opaque: &Value| {
        let names_all = picks.iter().all(|pick| scope.covers(pick.alternative));
        // An empty list stands for all requests.
        let requests = if names_all { Vec::new() } else { scope.0.clone() };
        AllocatedConfig { source, opaque: opaque.clone(), requests }
    };
    let mut entries = Vec::new();
    let mut seen = HashSet::new();
    for Pick { alternative, class, .. } in picks.iter().filter(|pick| seen.insert(&pick.alternative.class)) {
        let of_class = picks.iter().filter(|pick| pick.alternative.class == alternative.class);
        let scope = Scope(of_class.map(|pick| pick.alternative.name.clone()).collect());
        entries.extend(class.opaque.iter().map(|opaque| entry(ConfigSource::FromClass, &scope, opaque)));
    }
    for config in &claim.config {
        // Config that is only for subrequests which were not chosen is left out.
        if config.scope.0.is_empty() || picks.iter().any(|pick| config.scope.covers(pick.alternative)) {
            entries.push(entry(ConfigSource::FromClaim, &config.scope, &config.opaque));
        }
    }
    entries
}

fn unless_empty<Item, List: FromIterator<Item>>(items: impl Iterator<Item = Item>) -> Option<List> {
    let mut items = items.peekable();
    items.peek().is_some().then(|| items.collect())
}
