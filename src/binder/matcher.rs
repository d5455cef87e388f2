//! Gives free volumes to claims: a maximum matching, by augmenting paths.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::shelves::Shelves;
use crate::objects::{Claim, Volume};

struct Matching<'a> {
    claims: &'a [&'a Claim],
    free: &'a mut Shelves,
    /// The volumes that are given out, less those whose claims are known to have no other choice.
    movable: Shelves,
    holders: HashMap<String, usize>,
    given: Vec<Option<Arc<Volume>>>,
}

/// Each claim in turn gets the smallest free volume that suits it. If there is none, earlier claims move to
/// other volumes to make room, but never lose theirs. `free` is left as it was.
pub fn assign(free: &mut Shelves, claims: &[&Claim]) -> Vec<Option<Arc<Volume>>> {
    let (movable, holders) = Default::default();
    let mut matching = Matching { claims, free, movable, holders, given: vec![None; claims.len()] };
    (0..claims.len()).for_each(|claim| matching.seat(claim));
    matching.given.iter().flatten().for_each(|volume| matching.free.insert(volume));
    matching.given
}

impl Matching<'_> {
    fn seat(&mut self, newcomer: usize) {
        let (mut asked, mut seen) = (VecDeque::from([newcomer]), Vec::new());
        // For each claim that is asked to move, the one that wants its volume.
        let mut pressed_by = HashMap::new();
        while let Some(claim) = asked.pop_front() {
            if let Some(volume) = self.free.smallest_for(self.claims[claim]) {
                self.free.remove(&volume);
                seen.iter().chain([&volume]).for_each(|volume| self.movable.insert(volume));
                let mut shift = Some((claim, volume));
                while let Some((claim, volume)) = shift {
                    self.holders.insert(volume.name().to_owned(), claim);
                    shift = pressed_by.get(&claim).copied().zip(self.given[claim].replace(volume));
                }
                return;
            }
            while let Some(volume) = self.movable.smallest_for(self.claims[claim]) {
                self.movable.remove(&volume);
                pressed_by.insert(self.holders[volume.name()], claim);
                asked.push_back(self.holders[volume.name()]);
                seen.push(volume);
            }
        }
    }
}
