//! The devices that are given to nobody for now, whoever holds them.

use std::collections::{HashMap, HashSet};

use roaring::RoaringBitmap;

use super::inventory::Inventory;
use crate::dra::allocation::DeviceId;

/// Each device with why it is kept from requests, such as "cordoned".
pub type Withheld = HashMap<DeviceId, &'static str>;

#[derive(Default)]
pub struct Unusable {
    pub unhealthy: HashSet<DeviceId>,
    pub withheld: Withheld,
    /// Those of both kinds. It holds for the inventory that [`Self::renumber`] was last given.
    pub numbers: RoaringBitmap,
}

impl Unusable {
    pub fn renumber(&mut self, inventory: &Inventory) {
        let ids = self.unhealthy.iter().chain(self.withheld.keys());
        self.numbers = ids.filter_map(|id| inventory.number_of(id)).collect();
    }
}
