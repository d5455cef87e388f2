//! Runs the allocator on a list of objects, so that a test can compare it with kube-scheduler.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::{Allocator, Class, Refusal, Slice, TaintRule};
use crate::dra::objects::ResourceClaim;
use crate::kube::Node;

/// Allocates together those resource claims among the `objects` that have no allocation. The inner result has their
/// allocations, or the refusal.
pub fn allocate_among(
    objects: &[Value],
    node: &str,
    labels: BTreeMap<String, String>,
) -> Result<Result<Vec<Value>, Refusal>> {
    let mut allocator = Allocator::new(Node { name: node.to_owned(), labels });
    let mut wanted = Vec::new();
    for object in objects {
        let json = object.to_string();
        match object["kind"].as_str() {
            Some("ResourceSlice") => allocator.put_slice(Slice::read(&json)?),
            Some("DeviceClass") => allocator.put_class(Class::read(&json)?),
            Some("DeviceTaintRule") => allocator.put_taint_rule(TaintRule::read(&json)?),
            Some("ResourceClaim") => {
                let claim: ResourceClaim = serde_json::from_str(&json)?;
                let name = &claim.metadata.name;
                match &claim.status.allocation {
                    Some(allocation) => allocator.set_holding(name, name, &allocation.devices.results),
                    None => wanted.push(claim),
                }
            }
            _ => bail!("the allocator has no use for the kind {}", object["kind"]),
        }
    }
    let allocations = allocator.allocate(&Vec::from_iter(&wanted), 0);
    Ok(allocations.map(|allocations| allocations.iter().map(|allocation| json!(allocation)).collect()))
}
