//! Bipartite matching: gives out items so that everyone gets as many as they need, whenever that is possible.

use std::collections::{BTreeMap, BTreeSet};

/// Someone who needs `count` different items.
pub struct Taker {
    pub count: usize,
    /// In order of preference.
    pub items: Vec<u32>,
}

pub struct Matching<'a> {
    takers: &'a [Taker],
    /// How many takers can have an item at once. That is 1 for an item that is not listed.
    limits: &'a BTreeMap<u32, usize>,
    owners: BTreeMap<u32, Vec<usize>>,
    /// How many of the needed items have been given out. No other matching gives out more.
    pub size: usize,
    /// Takers that together need more than suits them. It is empty if everyone is served.
    pub competing: BTreeSet<usize>,
    /// How many times an item was looked at.
    pub steps: usize,
}

impl<'a> Matching<'a> {
    pub fn of(takers: &'a [Taker], limits: &'a BTreeMap<u32, usize>) -> Self {
        let mut matching =
            Self { takers, limits, owners: BTreeMap::new(), size: 0, competing: BTreeSet::new(), steps: 0 };
        for (taker, Taker { count, items }) in takers.iter().enumerate() {
            let mut missing = *count;
            for item in items {
                if missing > 0 && matching.is_spare(*item, taker) {
                    matching.owners.entry(*item).or_default().push(taker);
                    missing -= 1;
                }
            }
            let mut asked = BTreeSet::new();
            while missing > 0 && matching.take_one_more(taker, &mut asked) {
                asked.clear();
                missing -= 1;
            }
            matching.size += count - missing;
            if matching.competing.is_empty() {
                matching.competing = asked;
            }
        }
        matching
    }

    /// Returns each taker with each of its items, in the order of the items.
    pub fn pairs(&self) -> impl Iterator<Item = (usize, u32)> {
        self.owners.iter().flat_map(|(item, owners)| owners.iter().map(|owner| (*owner, *item)))
    }

    fn is_spare(&mut self, item: u32, taker: usize) -> bool {
        self.steps += 1;
        let owners = self.owners.get(&item).map(Vec::as_slice).unwrap_or_default();
        owners.len() < self.limits.get(&item).copied().unwrap_or(1) && !owners.contains(&taker)
    }

    /// Gives the `taker` a spare item, or else an item whose owner can get a replacement. `asked` has the takers that
    /// this search has visited, so that none is visited twice.
    fn take_one_more(&mut self, taker: usize, asked: &mut BTreeSet<usize>) -> bool {
        if !asked.insert(taker) {
            return false;
        }
        let items = &self.takers[taker].items;
        if let Some(item) = items.iter().find(|item| self.is_spare(**item, taker)) {
            self.owners.entry(*item).or_default().push(taker);
            return true;
        }
        for item in items {
            let owners = self.owners.get(item).cloned().unwrap_or_default();
            if !owners.contains(&taker)
                && let Some(giver) = owners.into_iter().find(|owner| self.take_one_more(*owner, asked))
            {
                let owners = self.owners.entry(*item).or_default();
                owners.retain(|owner| *owner != giver);
                owners.push(taker);
                return true;
            }
        }
        false
    }
}
