//! Who holds each device of one resource. No I/O, clock or channel is used here.
//!
//! Invariant: a device is free exactly when it is usable and has no holder. It is usable when it is healthy and not
//! withheld.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::numa::FreeDevices;
use super::replicas::FreeReplicas;
use crate::grants::wants::Want;
use crate::plugins::devices::{Device, Resource, physical_id};
use crate::views::Health;

/// These keep a GetPreferredAllocation request well below the 4 MiB that plugins accept.
const MAX_CANDIDATES: usize = 16_384;
const MAX_BYTES_OF_CANDIDATES: usize = 2 << 20;

/// By resource.
pub type Stocks = BTreeMap<String, Stock>;

#[derive(Default)]
pub struct Stock {
    resource: Option<Resource>,
    /// The grant that holds each device.
    holders: BTreeMap<String, String>,
    /// How many devices each grant holds.
    shares: BTreeMap<String, usize>,
    /// The devices of standing grants, which no release will free.
    kept: BTreeSet<String>,
    /// The ID of a physical device stands for its replicas too.
    withheld: BTreeSet<String>,
    usable: usize,
    free: usize,
    /// It is made on demand, so that a long list which keeps changing costs nothing until it is used.
    index: Option<Index>,
    pub chooser: Option<Chooser>,
}

/// The free devices, by their position in the list.
enum Index {
    ByNode(FreeDevices),
    /// The replicas on one NUMA node may all be of one device, so replicas are spread over devices regardless of
    /// their nodes.
    ByPhysicalDevice(FreeReplicas),
}

impl Index {
    fn new(devices: &[Device]) -> Self {
        FreeReplicas::new(devices)
            .map_or_else(|| Self::ByNode(FreeDevices::new(devices)), Self::ByPhysicalDevice)
    }

    fn set_free(&mut self, device: usize, free: bool) {
        match self {
            Self::ByNode(index) => index.set_free(device, free),
            Self::ByPhysicalDevice(index) => index.set_free(device, free),
        }
    }

    /// The `count` devices that go best with the `fixed` ones, and then others that would do, up to `limit` in all.
    fn best(&self, count: usize, fixed: &[usize], limit: usize) -> Vec<usize> {
        match self {
            Self::ByNode(index) => index.first_on(index.choose_nodes(count, fixed), limit),
            Self::ByPhysicalDevice(index) => index.spread(limit),
        }
    }
}

/// The grant whose plugin is being asked what it prefers. Other choices wait, so that the answer can be followed.
pub struct Chooser {
    pub grant: String,
    pub until: Instant,
}

pub struct Choice {
    pub ids: Vec<String>,
    /// The chosen devices, and the other free devices that would do as well. It is empty unless candidates were
    /// asked for.
    pub candidates: Vec<String>,
}

impl Stock {
    pub fn resource(&self) -> Option<&Resource> {
        self.resource.as_ref()
    }

    /// Returns whether the devices or their health may have changed.
    pub fn update(&mut self, resource: Option<Resource>) -> bool {
        if self.resource.as_ref().zip(resource.as_ref()).is_some_and(|(old, new)| old.has_same_devices(new)) {
            return false;
        }
        self.resource = resource;
        self.recount();
        true
    }

    pub fn withhold(&mut self, ids: BTreeSet<String>) {
        if ids != self.withheld {
            self.withheld = ids;
            self.recount();
        }
    }

    fn recount(&mut self) {
        self.index = None;
        self.usable = self.healthy();
        if let Some(resource) = self.resource.as_ref().filter(|_| !self.withheld.is_empty()) {
            let is_withheld =
                |(device, healthy): &(&Device, bool)| *healthy && covers(&self.withheld, &device.id);
            self.usable -= resource.devices().filter(is_withheld).count();
        }
        self.free = self.usable - self.holders.keys().filter(|id| self.is_usable(id)).count();
    }

    pub fn withheld(&self) -> &BTreeSet<String> {
        &self.withheld
    }

    pub fn usable(&self) -> usize {
        self.usable
    }

    pub fn healthy(&self) -> usize {
        self.resource.as_ref().map_or(0, Resource::allocatable)
    }

    pub fn free(&self) -> usize {
        self.free
    }

    /// Whether releases could ever satisfy `want`.
    pub fn could_meet(&self, want: &Want) -> bool {
        want.total() <= self.usable.saturating_sub(self.kept.len()).max(self.free)
            && want.ids.iter().all(|id| self.is_usable(id) && !self.kept.contains(id))
    }

    pub fn holders(&self) -> &BTreeMap<String, String> {
        &self.holders
    }

    pub fn shares(&self) -> &BTreeMap<String, usize> {
        &self.shares
    }

    pub fn health(&self, id: &str) -> Health {
        match self.resource.as_ref().filter(|resource| resource.is_active()).map(|resource| resource.find(id))
        {
            None => Health::Unknown,
            Some(None) => Health::Missing,
            Some(Some((_, device))) if device.healthy => Health::Healthy,
            Some(Some(_)) => Health::Unhealthy,
        }
    }

    pub fn is_usable(&self, id: &str) -> bool {
        self.health(id) == Health::Healthy && !covers(&self.withheld, id)
    }

    pub fn is_free(&self, id: &str) -> bool {
        self.is_usable(id) && !self.holders.contains_key(id)
    }

    pub fn numa_nodes(&self, id: &str) -> Vec<i64> {
        let found = self.resource.as_ref().and_then(|resource| resource.find(id));
        found.map(|(_, device)| device.numa_nodes.clone()).unwrap_or_default()
    }

    /// Gives the device to a grant. Returns false, and changes nothing, if the device has a holder.
    pub fn take(&mut self, id: &str, grant: &str, is_standing: bool) -> bool {
        if self.holders.contains_key(id) {
            return false;
        }
        self.holders.insert(id.to_owned(), grant.to_owned());
        *self.shares.entry(grant.to_owned()).or_default() += 1;
        if is_standing {
            self.kept.insert(id.to_owned());
        }
        self.count_as(id, false);
        true
    }

    /// Counts a held device as a standing grant's.
    pub fn keep(&mut self, id: &str) {
        self.kept.insert(id.to_owned());
    }

    /// Frees the device, if `grant` holds it.
    pub fn give_back(&mut self, id: &str, grant: &str) {
        if self.holders.get(id).is_some_and(|holder| holder == grant) {
            self.holders.remove(id);
            self.kept.remove(id);
            if let Some((grant, share @ 2..)) = self.shares.remove_entry(grant) {
                self.shares.insert(grant, share - 1);
            }
            self.count_as(id, true);
        }
    }

    /// Chooses devices for `want`, without taking them. It must be possible to meet `want` without the `promised`
    /// devices.
    pub fn choose(&mut self, want: &Want, promised: &BTreeSet<String>, with_candidates: bool) -> Choice {
        let mut choice = Choice { ids: want.ids.iter().cloned().collect(), candidates: Vec::new() };
        let Some(resource) = self.resource.as_ref().filter(|_| want.count > 0) else { return choice };
        let positions = |ids: &BTreeSet<String>| -> Vec<_> {
            ids.iter().filter(|id| self.is_free(id)).filter_map(|id| Some(resource.find(id)?.0)).collect()
        };
        let fixed = positions(&want.ids);
        let promised = positions(promised);
        let index = self.index.get_or_insert_with(|| {
            let mut index = Index::new(resource.list());
            for (position, device) in resource.list().iter().enumerate() {
                let is_usable = device.healthy && !covers(&self.withheld, &device.id);
                index.set_free(position, is_usable && !self.holders.contains_key(&device.id));
            }
            index
        });

        for &device in fixed.iter().chain(&promised) {
            index.set_free(device, false);
        }
        let limit = if with_candidates { want.count.max(MAX_CANDIDATES) } else { want.count };
        let found = index.best(want.count, &fixed, limit);
        for &device in fixed.iter().chain(&promised) {
            index.set_free(device, true);
        }

        choice.ids.extend(found.into_iter().map(|position| resource.list()[position].id.clone()));
        if with_candidates {
            let longest = choice.ids.iter().map(String::len).max().unwrap_or_default();
            let room = MAX_BYTES_OF_CANDIDATES / longest.max(1);
            choice.candidates = choice.ids.iter().take(room.max(want.total())).cloned().collect();
        }
        choice.ids.truncate(want.total());
        choice
    }

    fn count_as(&mut self, id: &str, free: bool) {
        let Some(resource) = self.resource.as_ref().filter(|resource| resource.is_active()) else { return };
        if let Some((position, _)) =
            resource.find(id).filter(|(_, it)| it.healthy && !covers(&self.withheld, id))
        {
            self.free = if free { self.free + 1 } else { self.free - 1 };
            if let Some(index) = &mut self.index {
                index.set_free(position, free);
            }
        }
    }
}

fn covers(withheld: &BTreeSet<String>, id: &str) -> bool {
    !withheld.is_empty() && (withheld.contains(id) || withheld.contains(physical_id(id)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn fewer_candidates_are_offered_if_their_ids_are_long() {
        for (id_bytes, expected) in [(8, MAX_CANDIDATES), (128, MAX_CANDIDATES), (256, MAX_CANDIDATES / 2)] {
            let ids = (0..=MAX_CANDIDATES).map(|number| format!("{number:0id_bytes$}"));
            let mut stock = Stock::default();
            stock.update(Some(Resource::of_ids(ids)));
            let choice = stock.choose(&Want { count: 1, ..Want::default() }, &BTreeSet::new(), true);
            assert_eq!(choice.candidates.len(), expected, "{id_bytes}");
        }
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn the_counts_and_the_index_follow_any_history(steps in prop::collection::vec((0..5, "[a-d]", "[xy]", "[a-dA-D]{0,5}"), 1..30)) {
            let mut stock = Stock::default();
            for (step, id, grant, list) in steps {
                match step {
                    0 => drop(stock.update((!list.is_empty()).then(|| Resource::of_letters(&list)))),
                    1 => stock.give_back(&id, &grant),
                    2 => stock.withhold(list.chars().map(String::from).collect()),
                    _ => drop(stock.take(&id, &grant, false)),
                }
                let free: Vec<_> = ["a", "b", "c", "d"].into_iter().filter(|id| stock.is_free(id)).collect();
                let all = Want { count: stock.free(), ..Want::default() };
                prop_assert_eq!(stock.choose(&all, &BTreeSet::new(), false).ids, free);
                prop_assert_eq!(stock.shares().values().sum::<usize>(), stock.holders().len());
            }
        }
    }
}
