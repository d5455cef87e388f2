//! The devices that the slices of a node add up to, and what keeps each from being picked.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use serde_json::Value;

use super::spec::is_set;
use super::{DeviceId, Stock};
use crate::base::error::Invalid;
use crate::base::text::clipped;

/// Each needs bookkeeping that only the scheduler does.
const UNSUPPORTED: [&str; 3] = ["consumesCounters", "bindingConditions", "allowMultipleAllocations"];

#[derive(Default)]
pub struct Inventory<'a> {
    /// By driver, pool and slice, and then as the driver listed them.
    pub devices: Vec<Device<'a>>,
    pub gaps: Vec<Gap<'a>>,
    /// The names of the slices that could not be placed in a pool.
    pub malformed: Vec<String>,
}

pub struct Device<'a> {
    pub id: DeviceId,
    pub published: &'a Value,
    pub obstacle: Option<Obstacle<'a>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle<'a> {
    HeldBy(&'a str),
    Unhealthy,
    Tainted(&'a str),
    Uses(&'static str),
}

/// A pool that may have devices which are not in the inventory.
pub struct Gap<'a> {
    pub driver: &'a str,
    pub reason: String,
}

#[derive(Deserialize)]
struct Pool<'a> {
    name: &'a str,
    #[serde(default)]
    generation: i64,
    #[serde(rename = "resourceSliceCount")]
    slice_count: usize,
}

struct Slice<'a> {
    name: &'a str,
    pool: Pool<'a>,
    devices: &'a Value,
}

impl<'a> Inventory<'a> {
    pub fn take(stock: &Stock<'a>) -> Self {
        let mut inventory = Self::default();
        let mut pools = BTreeMap::<_, Vec<_>>::new();
        for slice in stock.slices {
            let (name, spec) = (slice["metadata"]["name"].as_str().unwrap_or("(unnamed)"), &slice["spec"]);
            match (spec["driver"].as_str(), Pool::deserialize(&spec["pool"])) {
                (Some(driver), Ok(pool)) => {
                    let slices = pools.entry((driver, pool.name)).or_default();
                    slices.push(Slice { name, pool, devices: &spec["devices"] });
                }
                _ => inventory.malformed.push(clipped(name)),
            }
        }
        inventory.malformed.sort();
        for ((driver, pool), slices) in pools {
            if let Err(why) = inventory.add_pool(stock, driver, slices) {
                inventory
                    .gaps
                    .push(Gap { driver, reason: clipped(&format!("the pool {driver}/{pool} {why}")) });
            }
        }
        inventory
    }

    /// Adds the devices that can be trusted. An error says why those may not be all.
    fn add_pool(
        &mut self,
        stock: &Stock<'a>,
        driver: &str,
        mut slices: Vec<Slice<'a>>,
    ) -> Result<(), Invalid> {
        let newest = slices.iter().map(|slice| slice.pool.generation).max();
        slices.retain(|slice| Some(slice.pool.generation) == newest);
        slices.sort_by_key(|slice| slice.name);
        if let Some(slice) = slices.iter().find(|slice| slice.pool.slice_count != slices.len()) {
            return Err(Invalid(format!(
                "is incomplete, with {} of {} slices",
                slices.len(),
                slice.pool.slice_count
            )));
        }

        let (mut devices, mut names, mut whole) = (Vec::new(), HashSet::new(), Ok(()));
        for slice in slices {
            let Some(listed) = named_devices(slice.devices) else {
                whole = Err(Invalid(format!("has the malformed resourceslice {}", slice.name)));
                continue;
            };
            for (name, published) in listed {
                if !names.insert(name) {
                    return Err(Invalid(format!("lists the device {name} twice")));
                }
                let id =
                    DeviceId { driver: driver.into(), pool: slice.pool.name.into(), device: name.into() };
                devices.push(Device { obstacle: obstacle(stock, &id, published), id, published });
            }
        }
        self.devices.append(&mut devices);
        whole
    }
}

fn named_devices(devices: &Value) -> Option<Vec<(&str, &Value)>> {
    if devices.is_null() {
        return Some(Vec::new());
    }
    devices.as_array()?.iter().map(|device| Some((device["name"].as_str()?, device))).collect()
}

fn obstacle<'a>(stock: &Stock<'a>, id: &DeviceId, device: &'a Value) -> Option<Obstacle<'a>> {
    // What lasts comes first, so that no message advises to release a device that would still not do.
    let mut taints = device["taints"].as_array().into_iter().flatten();
    let taint = taints.find(|taint| matches!(taint["effect"].as_str(), Some("NoSchedule" | "NoExecute")));
    let unsupported = UNSUPPORTED.into_iter().find(|field| is_set(&device[field]));
    unsupported
        .map(Obstacle::Uses)
        .or(taint.map(|taint| Obstacle::Tainted(taint["key"].as_str().unwrap_or_default())))
        .or(stock.unhealthy.contains(id).then_some(Obstacle::Unhealthy))
        .or(stock.held.get(id).map(|claim| Obstacle::HeldBy(claim)))
}
