//! The free devices of one resource by NUMA node, and the choice of nodes for a request.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::plugins::devices::Device;

/// A set of NUMA nodes, one bit each, in the order in which the device list first mentions them.
pub type Nodes = u64;

/// Devices with no topology count as one node of their own.
const NO_NODE: Nodes = 1 << MAX_NODES;
/// This limit bounds the search. Devices on further sets of nodes count as having no topology.
const MAX_GROUPS: usize = 64;
/// Each node takes one bit, and `NO_NODE` takes the last.
const MAX_NODES: usize = 63;
/// Keeps the precision of a whole-number division by a count of nodes.
const GAIN_SCALE: usize = 64;

/// One way to extend a choice of nodes.
struct Extension {
    nodes: Nodes,
    added_nodes: usize,
    /// How many devices are free on all of `nodes`.
    free: usize,
}

/// The free devices, grouped by their nodes. A device is known by its position in the list, which is sorted by ID.
pub struct FreeDevices {
    nodes: Vec<Nodes>,
    groups: BTreeMap<Nodes, BTreeSet<usize>>,
}

impl FreeDevices {
    /// No device is free at first.
    pub fn new(devices: &[Device]) -> Self {
        let mut known = Vec::new();
        let mut bit = |node: &i64| {
            if known.len() < MAX_NODES && !known.contains(node) {
                known.push(*node);
            }
            known.iter().position(|known| known == node).map_or(NO_NODE, |position| 1 << position)
        };
        let mut groups = BTreeMap::from([(NO_NODE, BTreeSet::new())]);
        let mut group_of = |device: &Device| {
            let nodes = device.numa_nodes.iter().map(&mut bit).reduce(|a, b| a | b).unwrap_or(NO_NODE);
            if groups.len() < MAX_GROUPS {
                groups.entry(nodes).or_default();
            }
            if groups.contains_key(&nodes) { nodes } else { NO_NODE }
        };
        Self { nodes: devices.iter().map(&mut group_of).collect(), groups }
    }

    pub fn set_free(&mut self, device: usize, free: bool) {
        let group = self.groups.entry(self.nodes[device]).or_default();
        if free {
            group.insert(device);
        } else {
            group.remove(&device);
        }
    }

    /// The fewest nodes that have `count` free devices and include those of `fixed`. Where nodes would do
    /// equally well, the fullest are taken, which keeps room for larger requests.
    ///
    /// The result is the best possible if each device is on one node, and otherwise a greedy guess.
    pub fn choose_nodes(&self, count: usize, fixed: &[usize]) -> Nodes {
        let mut chosen = fixed.iter().fold(0, |nodes, &device| nodes | self.nodes[device]);
        while self.count_on(chosen) < count {
            let have = self.count_on(chosen);
            let useful = self.groups.iter().filter(|(nodes, free)| *nodes & !chosen != 0 && !free.is_empty());
            let options: Vec<_> = useful
                .map(|(nodes, _)| Extension {
                    nodes: chosen | nodes,
                    added_nodes: (nodes & !chosen).count_ones() as usize,
                    free: self.count_on(chosen | nodes),
                })
                .collect();
            let enough = options.iter().filter(|option| option.free >= count);
            let tightest =
                enough.min_by_key(|option| (option.added_nodes, option.nodes & NO_NODE, option.free));
            // If no option is enough, take the one that gains the most devices for each added node.
            let gain = |option: &Extension| (option.free - have) * GAIN_SCALE / option.added_nodes;
            let best = tightest.or_else(|| options.iter().min_by_key(|option| Reverse(gain(option))));
            let Some(best) = best else { break };
            chosen = best.nodes;
        }
        chosen
    }

    /// The first `limit` free devices on these nodes.
    pub fn first_on(&self, nodes: Nodes, limit: usize) -> Vec<usize> {
        let mut devices: Vec<_> =
            self.groups_on(nodes).flat_map(|free| free.iter().take(limit)).copied().collect();
        devices.sort_unstable();
        devices.truncate(limit);
        devices
    }

    fn count_on(&self, nodes: Nodes) -> usize {
        self.groups_on(nodes).map(BTreeSet::len).sum()
    }

    fn groups_on(&self, chosen: Nodes) -> impl Iterator<Item = &BTreeSet<usize>> {
        self.groups.iter().filter(move |(nodes, _)| *nodes & !chosen == 0).map(|(_, free)| free)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn choose(nodes: &[Vec<i64>], count: usize, fixed: &[usize]) -> Vec<usize> {
        let device =
            |nodes: &Vec<i64>| Device { id: String::new(), healthy: true, numa_nodes: nodes.clone() };
        let mut free = FreeDevices::new(&nodes.iter().map(device).collect::<Vec<_>>());
        for device in 0..nodes.len() {
            free.set_free(device, !fixed.contains(&device));
        }
        free.first_on(free.choose_nodes(count, fixed), count)
    }

    #[test]
    fn choices() {
        // Each word is a device, and its digits are its nodes.
        let cases: [(&str, usize, &[usize], &[usize]); 9] = [
            ("- - -", 2, &[], &[0, 1]),
            ("0 1 0 1", 2, &[], &[0, 2]),
            ("0 0 0 1 1", 2, &[], &[3, 4]),
            ("0 1 1 2 2 2", 4, &[], &[0, 3, 4, 5]),
            ("0 0 1 1", 1, &[3], &[2]),
            ("0 0 1 2 2 2", 2, &[2], &[0, 1]),
            ("01 0 0", 1, &[], &[1]),
            ("01 01 2 3", 2, &[], &[0, 1]),
            ("- 0 0", 1, &[], &[1]),
        ];
        for (devices, count, fixed, want) in cases {
            let nodes = |word: &str| word.chars().filter_map(|c| c.to_digit(10)).map(i64::from).collect();
            let nodes: Vec<_> = devices.split(' ').map(nodes).collect();
            assert_eq!(choose(&nodes, count, fixed), want, "{count} of {devices}");
        }
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn no_choice_uses_fewer_nodes(nodes in prop::collection::vec(0..5i64, 1..11), count: prop::sample::Index) {
            let count = count.index(nodes.len()) + 1;
            let spread = |devices: &[usize]| devices.iter().map(|&device| nodes[device]).collect::<BTreeSet<_>>().len();
            let subsets = (0..1u32 << nodes.len()).filter(|subset| subset.count_ones() as usize == count);
            let members = |subset: u32| (0..nodes.len()).filter(|device| subset >> device & 1 == 1).collect::<Vec<_>>();
            let chosen = choose(&nodes.iter().map(|&node| vec![node]).collect::<Vec<_>>(), count, &[]);
            prop_assert_eq!(chosen.len(), count);
            prop_assert_eq!(Some(spread(&chosen)), subsets.map(|subset| spread(&members(subset))).min());
        }

        #[test]
        fn any_topology_yields_enough(nodes in prop::collection::vec(prop::collection::vec(-2..90i64, 0..4), 1..90), count: prop::sample::Index) {
            let count = count.index(nodes.len()) + 1;
            prop_assert_eq!(choose(&nodes, count, &[]).len(), count);
        }
    }
}
