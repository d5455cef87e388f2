//! Lists the devices in the slices of a node, each with the reason why it cannot be picked, if there is one.

use std::collections::{BTreeMap, HashSet};

use k8s_openapi::api::resource::v1::{Device as PublishedDevice, ResourcePool};

use super::{DeviceId, NodeState};
use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::dra::objects::ResourceSlice;

#[derive(Default)]
pub struct Inventory<'a> {
    /// Sorted by driver, pool and slice. Within a slice, they are in the driver's order.
    pub devices: Vec<Device<'a>>,
    pub incomplete_pools: Vec<IncompletePool<'a>>,
    /// The names of the slices whose driver or pool cannot be read.
    pub malformed: Vec<String>,
}

pub struct Device<'a> {
    pub id: DeviceId,
    pub published: &'a PublishedDevice,
    pub obstacle: Option<Obstacle<'a>>,
}

/// Why a device cannot be picked.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle<'a> {
    HeldBy(&'a str),
    Unhealthy,
    Tainted(&'a str),
    /// The device sets this field, which the allocator does not support.
    Unsupported(&'static str),
}

/// A pool that may have devices which are not in the inventory.
pub struct IncompletePool<'a> {
    pub driver: &'a str,
    pub reason: String,
}

/// A slice whose driver and pool are known.
struct Slice<'a> {
    name: &'a str,
    pool: &'a ResourcePool,
    /// `None` if the list is malformed.
    devices: Option<&'a [PublishedDevice]>,
}

impl<'a> Inventory<'a> {
    pub(super) fn of(node: &NodeState<'a>) -> Self {
        let mut inventory = Self::default();
        let mut pools = BTreeMap::<_, Vec<_>>::new();
        for slice in node.slices {
            let name = if slice.metadata.name.is_empty() { "(unnamed)" } else { &slice.metadata.name };
            let driver = slice.spec.driver.as_str();
            match valid_pool(slice) {
                Some(pool) if !driver.is_empty() => {
                    let slices = pools.entry((driver, &pool.name)).or_default();
                    slices.push(Slice { name, pool, devices: valid_devices(slice) });
                }
                _ => inventory.malformed.push(clipped(name)),
            }
        }
        inventory.malformed.sort();
        for ((driver, pool), slices) in pools {
            if let Err(why) = inventory.add_pool(node, driver, slices) {
                let reason = clipped(&format!("the pool {driver}/{pool} {why}"));
                inventory.incomplete_pools.push(IncompletePool { driver, reason });
            }
        }
        inventory
    }

    /// Adds those devices of a pool that can be trusted. An error says why the pool may have more.
    fn add_pool(
        &mut self,
        node: &NodeState<'a>,
        driver: &str,
        mut slices: Vec<Slice<'a>>,
    ) -> Result<(), Invalid> {
        let newest = slices.iter().map(|slice| slice.pool.generation).max();
        slices.retain(|slice| Some(slice.pool.generation) == newest);
        slices.sort_by_key(|slice| slice.name);
        let mut expected_counts = slices.iter().map(|slice| slice.pool.resource_slice_count);
        if let Some(expected) = expected_counts.find(|count| usize::try_from(*count) != Ok(slices.len())) {
            return Err(Invalid(format!("is incomplete, with {} of {expected} slices", slices.len())));
        }

        let mut devices = Vec::new();
        let mut names = HashSet::new();
        let mut result = Ok(());
        for slice in slices {
            let Some(listed) = slice.devices else {
                result = Err(Invalid(format!("has the malformed resourceslice {}", slice.name)));
                continue;
            };
            for published in listed {
                let name = &published.name;
                if !names.insert(name) {
                    return Err(Invalid(format!("lists the device {name} twice")));
                }
                let id =
                    DeviceId { driver: driver.into(), pool: slice.pool.name.clone(), device: name.clone() };
                devices.push(Device { obstacle: obstacle(node, &id, published), id, published });
            }
        }
        self.devices.append(&mut devices);
        result
    }
}

/// `k8s_openapi` reads a missing name or count as empty or 0, so those values count as malformed too.
fn valid_pool(slice: &ResourceSlice) -> Option<&ResourcePool> {
    let pool = slice.spec.pool.0.as_ref().ok()?;
    (!pool.name.is_empty() && pool.resource_slice_count > 0).then_some(pool)
}

/// Returns `None` if any device is malformed or has no name.
fn valid_devices(slice: &ResourceSlice) -> Option<&[PublishedDevice]> {
    let devices = slice.spec.devices.0.as_deref().ok()?;
    devices.iter().all(|device| !device.name.is_empty()).then_some(devices)
}

/// Lasting obstacles come first, so that no message advises releasing a device that would still be unusable.
fn obstacle<'a>(node: &NodeState<'a>, id: &DeviceId, device: &'a PublishedDevice) -> Option<Obstacle<'a>> {
    if let Some(field) = unsupported_field(device) {
        return Some(Obstacle::Unsupported(field));
    }
    let mut taints = device.taints.iter().flatten();
    if let Some(taint) = taints.find(|taint| matches!(taint.effect.as_str(), "NoSchedule" | "NoExecute")) {
        return Some(Obstacle::Tainted(&taint.key));
    }
    if node.unhealthy.contains(id) {
        return Some(Obstacle::Unhealthy);
    }
    node.held.get(id).map(|claim| Obstacle::HeldBy(claim))
}

/// Each of these fields needs bookkeeping that only the scheduler does.
fn unsupported_field(device: &PublishedDevice) -> Option<&'static str> {
    if device.consumes_counters.as_ref().is_some_and(|counters| !counters.is_empty()) {
        Some("consumesCounters")
    } else if device.binding_conditions.as_ref().is_some_and(|conditions| !conditions.is_empty()) {
        Some("bindingConditions")
    } else if device.allow_multiple_allocations == Some(true) {
        Some("allowMultipleAllocations")
    } else {
        None
    }
}
