//! The free replicas of one resource by physical device, and a choice that spreads over those devices.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap};

use crate::plugins::devices::{Device, physical_id};

#[derive(Default)]
struct Physical {
    healthy: usize,
    free: BTreeSet<usize>,
}

/// Replicas are known by their position in the list, which is sorted by ID.
pub struct FreeReplicas {
    physical_of: Vec<usize>,
    physical: Vec<Physical>,
}

impl FreeReplicas {
    /// Returns `None` unless the list has replicas. No replica is free at first.
    pub fn new(devices: &[Device]) -> Option<Self> {
        if devices.iter().all(|device| physical_id(&device.id) == device.id) {
            return None;
        }
        let mut positions = HashMap::new();
        let mut replicas = Self { physical_of: Vec::new(), physical: Vec::new() };
        for device in devices {
            let position = *positions.entry(physical_id(&device.id)).or_insert_with(|| {
                replicas.physical.push(Physical::default());
                replicas.physical.len() - 1
            });
            replicas.physical[position].healthy += usize::from(device.healthy);
            replicas.physical_of.push(position);
        }
        Some(replicas)
    }

    pub fn set_free(&mut self, replica: usize, free: bool) {
        let replicas = &mut self.physical[self.physical_of[replica]].free;
        if free {
            replicas.insert(replica);
        } else {
            replicas.remove(&replica);
        }
    }

    /// Chooses up to `limit` free replicas. Each is taken from the device that has the fewest in use, counting
    /// those chosen before it.
    pub fn spread(&self, limit: usize) -> Vec<usize> {
        let mut unchosen: Vec<_> = self.physical.iter().map(|device| device.free.iter()).collect();
        let in_use = self.physical.iter().map(|device| device.healthy - device.free.len());
        let mut least_used: BinaryHeap<_> = in_use.zip(0..).map(Reverse).collect();
        let mut chosen = Vec::new();
        while chosen.len() < limit
            && let Some(Reverse((in_use, device))) = least_used.pop()
        {
            let device: usize = device;
            if let Some(replica) = unchosen[device].next() {
                chosen.push(*replica);
                least_used.push(Reverse((in_use + 1, device)));
            }
        }
        chosen
    }
}
