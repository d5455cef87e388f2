//! Works out how much of a device's capacity a request would consume.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::CapacityRequestPolicy;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as Written;

use super::slice::Device;
use crate::dra::allocation::quantity::Quantity;

/// A part of one capacity of a device.
pub struct Share {
    pub name: String,
    pub amount: Quantity,
    pub total: Quantity,
}

/// Returns a share of each capacity of a shared device, and none for another device. The result is `None` if the
/// device could not give what is `requested` even if nobody held it.
pub fn shares(device: &Device, requested: &BTreeMap<String, Quantity>) -> Option<Vec<Share>> {
    if !device.is_shared && requested.is_empty() {
        return Some(Vec::new());
    }
    let capacities = device.published().capacity.unwrap_or_default();
    if !requested.keys().all(|name| capacities.contains_key(name)) {
        return None;
    }
    let mut shares = Vec::new();
    for (name, capacity) in capacities {
        let total = parse(&capacity.value)?;
        let policy = capacity.request_policy.unwrap_or_default();
        let amount = match (requested.get(&name), &policy.default) {
            (Some(amount), _) => rounded_up(*amount, &policy)?,
            (None, Some(default)) => parse(default)?,
            (None, None) => total,
        };
        if amount > total {
            return None;
        }
        if device.is_shared {
            shares.push(Share { name, amount, total });
        }
    }
    Some(shares)
}

/// Returns the least amount that the policy allows and that covers the request.
fn rounded_up(requested: Quantity, policy: &CapacityRequestPolicy) -> Option<Quantity> {
    if let Some(range) = &policy.valid_range {
        let min = parse(&range.min)?;
        let mut amount = requested.max(min);
        if let Some(step) = &range.step {
            amount = min + (amount - min).next_multiple_of(parse(step)?)?;
        }
        return match &range.max {
            Some(max) => (amount <= parse(max)?).then_some(amount),
            None => Some(amount),
        };
    }
    match policy.valid_values.as_deref() {
        None | Some([]) => Some(requested),
        Some(values) => values.iter().filter_map(parse).filter(|value| *value >= requested).min(),
    }
}

fn parse(written: &Written) -> Option<Quantity> {
    Quantity::parse(&written.0)
}
