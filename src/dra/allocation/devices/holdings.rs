//! What allocated resource claims hold: whole devices, shares of capacity, and through both of them counters.
//!
//! Invariant: `taken` and `counters` agree with `uses` for the inventory that [`Holdings::recount`] was last given.

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;
use roaring::RoaringBitmap;

use super::inventory::Inventory;
use crate::dra::allocation::DeviceId;
use crate::dra::allocation::quantity::Quantity;

#[derive(Clone, Default)]
pub struct Holdings {
    by_holder: HashMap<Box<str>, Holding>,
    /// A device may be held although no slice lists it.
    uses: HashMap<Arc<DeviceId>, Use>,
    /// The devices of which nobody else can have any part.
    pub taken: RoaringBitmap,
    /// How much of each counter is used up, by its index.
    counters: HashMap<usize, Quantity>,
}

#[derive(Clone, PartialEq)]
struct Holding {
    title: Arc<str>,
    parts: Box<[Part]>,
}

#[derive(Clone, PartialEq)]
struct Part {
    id: Arc<DeviceId>,
    /// `None` stands for the whole device.
    share: Option<Box<[(String, Quantity)]>>,
}

#[derive(Clone, Default)]
struct Use {
    /// The title of the holder of each part.
    titles: Vec<Arc<str>>,
    whole_parts: usize,
    capacity: Vec<(String, Quantity)>,
}

impl Holdings {
    /// Returns the devices of which the holder has given something up.
    pub fn set(
        &mut self,
        holder: &str,
        title: &str,
        results: &[DeviceRequestAllocationResult],
        inventory: &Inventory,
    ) -> RoaringBitmap {
        // Admin access takes a device from nobody.
        let results = results.iter().filter(|result| result.admin_access != Some(true));
        let holding =
            Holding { title: title.into(), parts: results.map(|it| Part::of(it, inventory)).collect() };
        if self.by_holder.get(holder) == Some(&holding) {
            return RoaringBitmap::new();
        }
        let released = self.remove(holder, inventory);
        for part in &holding.parts {
            self.add_part(part, &holding.title, inventory);
        }
        self.by_holder.insert(holder.into(), holding);
        released
    }

    /// Returns the devices that the holder had.
    pub fn remove(&mut self, holder: &str, inventory: &Inventory) -> RoaringBitmap {
        let Some(holding) = self.by_holder.remove(holder) else { return RoaringBitmap::new() };
        for part in &holding.parts {
            self.remove_part(part, &holding.title, inventory);
        }
        holding.parts.iter().filter_map(|part| inventory.number_of(&part.id)).collect()
    }

    pub fn recount(&mut self, inventory: &Inventory) {
        self.taken.clear();
        self.counters.clear();
        for (id, used) in &self.uses {
            let Some(number) = inventory.number_of(id) else { continue };
            if used.leaves_nothing(number, inventory) {
                self.taken.insert(number);
            }
            for (index, amount) in &inventory.entry(number).consumes {
                *self.counters.entry(*index).or_default() += *amount;
            }
        }
    }

    /// Returns the titles of the resource claims that have the device or a share of it.
    pub fn holders(&self, id: &DeviceId) -> &[Arc<str>] {
        self.uses.get(id).map(|used| used.titles.as_slice()).unwrap_or_default()
    }

    pub fn used_capacity(&self, id: &DeviceId, name: &str) -> Quantity {
        let amounts = self.uses.get(id).into_iter().flat_map(|used| &used.capacity);
        amounts.filter(|(other, _)| other == name).map(|(_, amount)| *amount).sum()
    }

    pub fn counter_left(&self, index: usize, inventory: &Inventory) -> Quantity {
        inventory.counters[index].total - self.counters.get(&index).copied().unwrap_or_default()
    }

    fn add_part(&mut self, part: &Part, title: &Arc<str>, inventory: &Inventory) {
        let used = self.uses.entry(part.id.clone()).or_default();
        // Most devices have one holder, and a `Vec` would make room for four.
        if used.titles.is_empty() {
            used.titles.reserve_exact(1);
        }
        used.titles.push(title.clone());
        used.whole_parts += usize::from(part.share.is_none());
        for (name, amount) in part.share.iter().flatten() {
            *used.capacity_mut(name) += *amount;
        }

        let Some(number) = inventory.number_of(&part.id) else { return };
        if used.leaves_nothing(number, inventory) {
            self.taken.insert(number);
        }
        // A shared device takes its counters only once.
        if used.titles.len() == 1 {
            for (index, amount) in &inventory.entry(number).consumes {
                *self.counters.entry(*index).or_default() += *amount;
            }
        }
    }

    fn remove_part(&mut self, part: &Part, title: &Arc<str>, inventory: &Inventory) {
        let Some(used) = self.uses.get_mut(&part.id) else { return };
        if let Some(position) = used.titles.iter().rposition(|other| Arc::ptr_eq(other, title)) {
            used.titles.swap_remove(position);
        }
        used.whole_parts -= usize::from(part.share.is_none());
        for (name, amount) in part.share.iter().flatten() {
            *used.capacity_mut(name) -= *amount;
        }

        let is_unused = used.titles.is_empty();
        if let Some(number) = inventory.number_of(&part.id) {
            if !used.leaves_nothing(number, inventory) {
                self.taken.remove(number);
            }
            for (index, amount) in inventory.entry(number).consumes.iter().filter(|_| is_unused) {
                *self.counters.entry(*index).or_default() -= *amount;
            }
        }
        if is_unused {
            self.uses.remove(&part.id);
        }
    }
}

impl Part {
    fn of(result: &DeviceRequestAllocationResult, inventory: &Inventory) -> Self {
        let id = DeviceId::of(result);
        // The inventory's copy of the ID is used where there is one, to save memory.
        let id =
            inventory.number_of(&id).map_or_else(|| Arc::new(id), |it| inventory.entry(it).device.id.clone());
        let amounts = result.consumed_capacity.iter().flatten();
        let amounts = amounts.map(|(name, amount)| Some((name.clone(), Quantity::parse(&amount.0)?)));
        // A share whose size cannot be read counts as the whole device.
        Self { id, share: result.share_id.as_ref().and_then(|_| amounts.collect()) }
    }
}

impl Use {
    fn leaves_nothing(&self, number: u32, inventory: &Inventory) -> bool {
        if inventory.entry(number).device.is_shared { self.whole_parts > 0 } else { !self.titles.is_empty() }
    }

    fn capacity_mut(&mut self, name: &str) -> &mut Quantity {
        let position = self.capacity.iter().position(|(other, _)| other == name).unwrap_or_else(|| {
            self.capacity.push((name.to_owned(), Quantity::ZERO));
            self.capacity.len() - 1
        });
        &mut self.capacity[position].1
    }
}
