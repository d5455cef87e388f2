//! Gives free volumes to claims: a maximum matching, by augmenting paths.
//!
//! A search for a path passes over each volume that an earlier search has tried, as in Pothen and Fan's
//! algorithm. So many claims that compete for the same volumes cost one pass together, and not one each. Only when
//! a search fails are the tried volumes put back, and then the search is repeated.

use std::collections::HashMap;
use std::sync::Arc;

use super::index::{Rank, VolumeIndex, lowest_rank, rank};
use crate::storage::objects::{Claim, Volume};

struct Matching<'a> {
    claims: &'a [&'a Claim],
    /// For each claim, the number of its group. The claims of a group ask for the same, except for the size.
    groups: Vec<usize>,
    free: &'a mut VolumeIndex,
    in_free: Progress,
    /// The volumes that are given out, and that no search has tried since they were last put back.
    untried: VolumeIndex,
    in_untried: Progress,
    /// The other volumes that are given out, except for those whose claims are known to have no other choice.
    tried: Vec<Arc<Volume>>,
    holders: HashMap<String, usize>,
    given: Vec<Option<Arc<Volume>>>,
}

/// For each group of claims, a range of ranks in which no volume suits them any more. The range stays valid as long
/// as volumes are only taken out of the index.
#[derive(Default)]
struct Progress(HashMap<usize, (Rank, Option<Rank>)>);

/// Each claim in turn gets the smallest free volume that suits it. If there is none, earlier claims move to
/// other volumes to make room, but never lose theirs. `free` is left as it was.
pub fn assign(free: &mut VolumeIndex, claims: &[&Claim]) -> Vec<Option<Arc<Volume>>> {
    let mut matching = Matching {
        claims,
        groups: group_numbers(claims),
        free,
        in_free: Progress::default(),
        untried: VolumeIndex::default(),
        in_untried: Progress::default(),
        tried: Vec::new(),
        holders: HashMap::new(),
        given: vec![None; claims.len()],
    };
    for claim in 0..claims.len() {
        matching.serve(claim);
    }
    for volume in matching.given.iter().flatten() {
        matching.free.insert(volume);
    }
    matching.given
}

fn group_numbers(claims: &[&Claim]) -> Vec<usize> {
    if claims.len() == 1 {
        return vec![0];
    }
    let mut numbers = HashMap::new();
    let number = |claim: &&Claim| {
        let spec = claim.spec();
        let request = (
            claim.class(),
            &spec.access_modes,
            &spec.volume_mode,
            &spec.volume_attributes_class_name,
            &spec.selector,
        );
        let next = numbers.len();
        *numbers.entry(format!("{request:?}")).or_insert(next)
    };
    claims.iter().map(number).collect()
}

impl Matching<'_> {
    fn serve(&mut self, new_claim: usize) {
        let was_complete = self.tried.is_empty();
        if self.search(new_claim) {
            return;
        }
        if !was_complete {
            for volume in self.tried.drain(..) {
                self.untried.insert(&volume);
            }
            self.in_untried = Progress::default();
            if self.search(new_claim) {
                return;
            }
        }
        // This search was free to try every volume, so none of those that it has tried can ever lead to a free
        // volume.
        self.tried.clear();
    }

    /// Looks, depth first, for a chain of claims in which each can take the next claim's volume, and the last can
    /// take a free volume.
    fn search(&mut self, new_claim: usize) -> bool {
        let mut chain = vec![new_claim];
        while let Some(&last) = chain.last() {
            let claim = self.claims[last];
            let group = self.groups[last];
            if let Some(volume) = self.in_free.take(self.free, claim, group) {
                self.tried.push(volume.clone());
                self.shift(&chain, volume);
                return true;
            }
            match self.in_untried.take(&mut self.untried, claim, group) {
                Some(volume) => {
                    chain.push(self.holders[volume.name()]);
                    self.tried.push(volume);
                }
                None => {
                    chain.pop();
                }
            }
        }
        false
    }

    /// Gives the last claim the `free` volume, and each other claim the volume of the one after it.
    fn shift(&mut self, chain: &[usize], free: Arc<Volume>) {
        let mut passed_on = Some(free);
        for &claim in chain.iter().rev() {
            let Some(volume) = passed_on else { break };
            self.holders.insert(volume.name().to_owned(), claim);
            passed_on = self.given[claim].replace(volume);
        }
    }
}

impl Progress {
    /// Takes the smallest volume that suits the claim out of the index.
    fn take(&mut self, index: &mut VolumeIndex, claim: &Claim, group: usize) -> Option<Arc<Volume>> {
        let lowest = lowest_rank(claim);
        let (from, start) = match self.0.remove(&group).filter(|(from, _)| *from <= lowest) {
            Some((from, None)) => (from, None),
            Some((from, Some(until))) if lowest <= until => (from, Some(until)),
            _ => (lowest.clone(), Some(lowest)),
        };
        let found = start.and_then(|start| index.first_from(claim, &start));
        self.0.insert(group, (from, found.as_deref().map(rank)));
        if let Some(volume) = &found {
            index.remove(volume);
        }
        found
    }
}
