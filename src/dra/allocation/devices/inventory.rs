//! Numbers the devices in order of preference, so that a set of devices is a bitmap.
//!
//! An inventory never changes. A new one is made when a slice for this node has changed, which reads no JSON.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use roaring::RoaringBitmap;

use super::pools::Pools;
use super::slice::{Content, Counters, Device, Slice};
use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::dra::allocation::DeviceId;
use crate::dra::allocation::quantity::Quantity;
use crate::kube::Node;

#[derive(Default)]
pub struct Inventory {
    entries: Vec<Entry>,
    numbers: HashMap<Arc<DeviceId>, u32>,
    /// The devices that this node can reach. The others are listed only because they use up counters.
    pub offered: RoaringBitmap,
    pub counters: Vec<Counter>,
    pub incomplete_pools: Vec<IncompletePool>,
    /// The names of the slices whose driver or pool cannot be read.
    pub malformed: Vec<String>,
}

pub struct Entry {
    pub device: Arc<Device>,
    /// What the device takes while anyone has it, by the index of the counter.
    pub consumes: Box<[(usize, Quantity)]>,
}

pub struct Counter {
    /// The index of the first counter of the same set.
    pub set: usize,
    pub name: String,
    pub total: Quantity,
    /// The devices that take some of it.
    pub consumers: Vec<u32>,
    /// An unsupported field of a consumer, which may restrict the other consumers of the set too.
    pub unsupported: Option<Box<str>>,
}

/// A pool that may have devices which are not in the inventory.
pub struct IncompletePool {
    pub driver: String,
    pub reason: String,
}

/// The counter sets of a pool by name, each with the name of its slice and the index of its first counter.
type CounterSets<'a> = HashMap<&'a str, Vec<(&'a str, usize, &'a Counters)>>;

impl Inventory {
    pub fn of(pools: &Pools, node: &Node) -> Self {
        let mut inventory = Self { malformed: pools.malformed().map(clipped).collect(), ..Self::default() };
        for ((driver, pool), slices) in pools.nearby(node) {
            if let Err(why) = slices.and_then(|slices| inventory.add_pool(&slices)) {
                let reason = clipped(&format!("the pool {driver}/{pool} {why}"));
                inventory.incomplete_pools.push(IncompletePool { driver: driver.clone(), reason });
            }
        }
        // A device with binding conditions has to be waited for, so it comes last. The sort is stable.
        inventory.entries.sort_by_key(|entry| entry.device.has_binding_conditions);
        for (number, Entry { device, consumes }) in (0..).zip(&inventory.entries) {
            inventory.numbers.insert(device.id.clone(), number);
            if device.reach.includes(node) {
                inventory.offered.insert(number);
            }
            for (index, _) in consumes {
                inventory.counters[*index].consumers.push(number);
                if device.unsupported.as_ref().is_some_and(|field| field.starts_with("consumesCounters")) {
                    let set = inventory.counters[*index].set;
                    inventory.counters[set].unsupported = device.unsupported.clone();
                }
            }
        }
        inventory
    }

    pub fn entry(&self, number: u32) -> &Entry {
        &self.entries[number as usize]
    }

    pub fn number_of(&self, id: &DeviceId) -> Option<u32> {
        self.numbers.get(id).copied()
    }

    /// Returns the field that keeps the device from being allocated, if there is one.
    pub fn unsupported_field(&self, number: u32) -> Option<&str> {
        let Entry { device, consumes } = self.entry(number);
        let mut sets = consumes.iter().map(|(index, _)| &self.counters[self.counters[*index].set]);
        device.unsupported.as_deref().or_else(|| sets.find_map(|set| set.unsupported.as_deref()))
    }

    /// Returns the `devices`, and all others that take from one of the same counters.
    pub fn with_rivals(&self, mut devices: RoaringBitmap) -> RoaringBitmap {
        let consumed = devices.iter().flat_map(|number| &self.entry(number).consumes);
        let counters: HashSet<_> = consumed.map(|(index, _)| *index).collect();
        devices.extend(counters.into_iter().flat_map(|index| &self.counters[index].consumers));
        devices
    }

    /// Returns, by old number, the number that each device has in the `newer` inventory if it is unchanged.
    pub fn numbers_in(&self, newer: &Self) -> Vec<Option<u32>> {
        let unchanged = |old: &Entry| {
            let number = newer.number_of(&old.device.id)?;
            Arc::ptr_eq(&old.device, &newer.entry(number).device).then_some(number)
        };
        self.entries.iter().map(unchanged).collect()
    }

    /// Adds those devices of a pool that can be trusted. An error says why the pool may have more.
    fn add_pool(&mut self, slices: &[&Slice]) -> Result<(), Invalid> {
        let malformed = slices.iter().find(|slice| slice.content.is_none());
        let readable: Vec<_> =
            slices.iter().filter_map(|it| Some((it.name(), it.content.as_ref()?))).collect();
        let sets = self.add_counters(&readable);

        let mut entries = Vec::new();
        let mut names = HashSet::new();
        for (slice, content) in readable {
            for device in &content.devices {
                if !names.insert(&device.id.device) {
                    return Err(Invalid(format!("lists the device {} twice", device.id.device)));
                }
                // Nobody knows what the devices of a malformed slice leave of the counters.
                if malformed.is_none() || device.consumes.is_empty() {
                    entries
                        .push(Entry { consumes: consumption(device, slice, &sets)?, device: device.clone() });
                }
            }
        }
        self.entries.append(&mut entries);
        match malformed {
            Some(slice) => Err(Invalid(format!("has the malformed resourceslice {}", slice.name()))),
            None => Ok(()),
        }
    }

    fn add_counters<'a>(&mut self, slices: &[(&'a str, &'a Content)]) -> CounterSets<'a> {
        let mut sets = CounterSets::new();
        for (slice, content) in slices {
            for counters in &content.counter_sets {
                let set = self.counters.len();
                sets.entry(&counters.set).or_default().push((slice, set, counters));
                for (name, total) in counters.amounts.iter().cloned() {
                    self.counters.push(Counter {
                        set,
                        name,
                        total,
                        consumers: Vec::new(),
                        unsupported: None,
                    });
                }
            }
        }
        sets
    }
}

/// Finds the counters that the device names. In Kubernetes 1.34 they are in the device's own slice, and other
/// slices may use the same names. In later releases they are in another slice of the pool.
fn consumption(
    device: &Device,
    slice: &str,
    sets: &CounterSets,
) -> Result<Box<[(usize, Quantity)]>, Invalid> {
    let mut consumed = Vec::new();
    for Counters { set, amounts } in &device.consumes {
        let same_name = sets.get(set.as_str()).map(Vec::as_slice).unwrap_or_default();
        let (_, first, counters) = match (same_name.iter().find(|(home, ..)| *home == slice), same_name) {
            (Some(found), _) | (None, [found]) => found,
            (None, []) => return Err(Invalid(format!("lacks the counter set {set}"))),
            (None, _) => return Err(Invalid(format!("lists the counter set {set} twice"))),
        };
        for (name, amount) in amounts {
            let Some(position) = counters.amounts.iter().position(|(other, _)| other == name) else {
                return Err(Invalid(format!("lacks the counter {name} in the set {set}")));
            };
            if consumed.iter().any(|(index, _)| *index == first + position) {
                return Err(Invalid(format!("has a device that names the counter set {set} twice")));
            }
            if *amount > Quantity::ZERO {
                consumed.push((first + position, *amount));
            }
        }
    }
    Ok(consumed.into())
}
