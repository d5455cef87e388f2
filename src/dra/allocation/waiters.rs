//! The requests that wait for devices. Those with equal specs form a group, and are judged once.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use roaring::RoaringBitmap;

use super::spec::Claim;
use super::study::Study;
use crate::dra::objects::ResourceClaim;

/// A waiter's position in the order that was set, and then its place. The lowest is met first.
type Rank = (usize, u64);

#[derive(Default)]
pub struct Waiters {
    /// By place.
    positions: HashMap<u64, usize>,
    specs: HashMap<u64, Arc<[Claim]>>,
    groups: HashMap<Arc<[Claim]>, Group>,
}

#[derive(Default)]
struct Group {
    /// The names of the waiters, by rank. It is never empty.
    names: BTreeMap<Rank, String>,
    /// The devices that others must leave alone. `None` until that is needed.
    wanted: Option<RoaringBitmap>,
    /// When the time limits will have freed enough for one of them, if that is known. `None` until that is needed.
    start: Option<Option<Instant>>,
}

/// The devices that are kept for the waiters ahead of some place.
#[derive(Default)]
pub struct Kept<'a> {
    pub devices: RoaringBitmap,
    /// The first waiter of each group, in order.
    waiters: Vec<Ahead<'a>>,
}

struct Ahead<'a> {
    name: &'a str,
    specs: &'a [Claim],
    wanted: &'a RoaringBitmap,
}

impl Waiters {
    pub fn add(&mut self, place: u64, name: &str, claims: &[ResourceClaim]) {
        let unallocated = claims.iter().filter(|claim| claim.status.allocation.is_none());
        // Neither the title nor the config has a bearing on devices.
        let specs =
            unallocated.map(|it| Ok(Claim { title: String::new(), config: Vec::new(), ..Claim::read(it)? }));
        // A waiter with an invalid resource claim can never be met, so it holds back nobody.
        let Ok::<Arc<[Claim]>, super::Refusal>(specs) = specs.collect() else { return self.remove(place) };
        if self.specs.get(&place).is_some_and(|earlier| *earlier != specs) {
            self.remove(place);
        }
        let rank = rank_among(&self.positions, place);
        let group = self.groups.entry(specs);
        self.specs.insert(place, group.key().clone());
        group.or_default().names.insert(rank, name.to_owned());
    }

    pub fn remove(&mut self, place: u64) {
        let Some(specs) = self.specs.remove(&place) else { return };
        let Some(group) = self.groups.get_mut(&specs) else { return };
        group.names.remove(&rank_among(&self.positions, place));
        if group.names.is_empty() {
            self.groups.remove(&specs);
        }
    }

    pub fn set_order(&mut self, places: &[u64]) {
        self.positions = places.iter().copied().zip(0..).collect();
        for group in self.groups.values_mut() {
            let names = std::mem::take(&mut group.names).into_iter();
            group.names =
                names.map(|((_, place), name)| (rank_among(&self.positions, place), name)).collect();
        }
    }

    /// Must be called when anything but a holding has changed.
    pub fn forget_wanted(&mut self) {
        self.groups.values_mut().for_each(|group| group.wanted = None);
        self.forget_starts();
    }

    /// Must be called when a holding or its end has changed.
    pub fn forget_starts(&mut self) {
        self.groups.values_mut().for_each(|group| group.start = None);
    }

    /// Each device is kept for the first waiter who wants it, unless that waiter cannot start before `end`.
    pub fn ahead_of(&mut self, place: u64, end: Option<Instant>, study: &mut Study) -> Kept<'_> {
        let own_rank = rank_among(&self.positions, place);
        let mut groups: Vec<_> = self.groups.iter_mut().filter(|(_, it)| it.rank() < own_rank).collect();
        groups.sort_by_key(|(_, group)| group.rank());

        let mut kept = Kept::default();
        let mut wanted_earlier = RoaringBitmap::new();
        for (specs, Group { names, wanted, start }) in groups {
            let wanted = &*wanted.get_or_insert_with(|| study.wanted(specs));
            let its_own = wanted - &wanted_earlier;
            wanted_earlier |= wanted;
            let mut starts_after =
                |end| start.get_or_insert_with(|| study.start(specs)).is_some_and(|it| end <= it);
            if !its_own.is_empty() && !end.is_some_and(&mut starts_after) {
                kept.devices |= its_own;
            }
            kept.waiters.extend(names.values().next().map(|name| Ahead { name, specs, wanted }));
        }
        kept
    }

    /// When the waiter can start, if that is known and nobody ahead of it wants any of its devices.
    pub fn start_if_first(&mut self, place: u64, study: &mut Study) -> Option<Instant> {
        let specs = self.specs.get(&place).filter(|_| !study.ends.is_empty())?.clone();
        let kept = self.ahead_of(place, None, study).devices;
        let Group { wanted, start, .. } = self.groups.get_mut(&specs)?;
        let is_first = wanted.get_or_insert_with(|| study.wanted(&specs)).is_disjoint(&kept);
        *is_first.then(|| start.get_or_insert_with(|| study.start(&specs)))?
    }
}

fn rank_among(positions: &HashMap<u64, usize>, place: u64) -> Rank {
    (positions.get(&place).copied().unwrap_or(usize::MAX), place)
}

impl Group {
    /// That of its first waiter.
    fn rank(&self) -> Rank {
        self.names.keys().next().copied().unwrap_or_default()
    }
}

impl<'a> Kept<'a> {
    /// Returns, in order, the names of the waiters that one of the `devices` is kept for.
    pub fn names(&self, devices: &RoaringBitmap) -> Vec<&'a str> {
        self.waiters.iter().filter(|it| !it.wanted.is_disjoint(devices)).map(|waiter| waiter.name).collect()
    }

    /// Returns the name of a waiter that asks for just the same, and so has every device kept that would suit.
    pub fn equal_waiter(&self, claims: &[Claim]) -> Option<&'a str> {
        let is_same = |(one, other): (&Claim, &Claim)| {
            one.requests == other.requests && one.constraints == other.constraints
        };
        let is_equal = |waiter: &&Ahead| {
            waiter.specs.len() == claims.len() && waiter.specs.iter().zip(claims).all(is_same)
        };
        let has_all_kept =
            |waiter: &&Ahead| !waiter.wanted.is_empty() && waiter.wanted.is_subset(&self.devices);
        let mut holding_back = self.waiters.iter().filter(has_all_kept);
        holding_back.find(is_equal).map(|waiter| waiter.name)
    }
}
