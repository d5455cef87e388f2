//! The requests that wait for devices. Those with equal specs form a group, and are judged once.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use roaring::RoaringBitmap;

use super::spec::Claim;
use crate::dra::objects::ResourceClaim;

#[derive(Default)]
pub struct Waiters {
    specs: HashMap<u64, Arc<[Claim]>>,
    groups: HashMap<Arc<[Claim]>, Group>,
}

#[derive(Default)]
struct Group {
    /// The names of the waiters, by place. It is never empty.
    names: BTreeMap<u64, String>,
    /// The devices that others must leave alone. `None` until that is needed.
    wanted: Option<RoaringBitmap>,
}

/// The devices that are kept for the waiters ahead of some place.
#[derive(Default)]
pub struct Kept<'a> {
    pub devices: RoaringBitmap,
    /// The first waiter of each group.
    waiters: Vec<Ahead<'a>>,
}

struct Ahead<'a> {
    place: u64,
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
        let group = self.groups.entry(specs);
        self.specs.insert(place, group.key().clone());
        group.or_default().names.insert(place, name.to_owned());
    }

    pub fn remove(&mut self, place: u64) {
        let Some(specs) = self.specs.remove(&place) else { return };
        let Some(group) = self.groups.get_mut(&specs) else { return };
        group.names.remove(&place);
        if group.names.is_empty() {
            self.groups.remove(&specs);
        }
    }

    /// Must be called when anything but a holding has changed.
    pub fn forget_wanted(&mut self) {
        self.groups.values_mut().for_each(|group| group.wanted = None);
    }

    /// `find_wanted` returns the devices that are to be kept for a waiter with the given resource claims.
    pub fn ahead_of(
        &mut self,
        place: u64,
        mut find_wanted: impl FnMut(&[Claim]) -> RoaringBitmap,
    ) -> Kept<'_> {
        let mut kept = Kept::default();
        for (specs, Group { names, wanted }) in &mut self.groups {
            if let Some((first, name)) = names.first_key_value().filter(|(first, _)| **first < place) {
                let wanted = &*wanted.get_or_insert_with(|| find_wanted(specs));
                kept.devices |= wanted;
                kept.waiters.push(Ahead { place: *first, name, specs, wanted });
            }
        }
        kept
    }
}

impl<'a> Kept<'a> {
    /// Returns, in order, the names of the waiters that one of the `devices` is kept for.
    pub fn names(&self, devices: &RoaringBitmap) -> Vec<&'a str> {
        let mut waiters: Vec<_> = self.waiters.iter().filter(|it| !it.wanted.is_disjoint(devices)).collect();
        waiters.sort_by_key(|waiter| waiter.place);
        waiters.into_iter().map(|waiter| waiter.name).collect()
    }

    /// Returns the name of a waiter that asks for just the same, and so has every device kept that would suit.
    pub fn equal_waiter(&self, claims: &[Claim]) -> Option<&'a str> {
        let is_same = |(one, other): (&Claim, &Claim)| {
            one.requests == other.requests && one.constraints == other.constraints
        };
        let is_equal = |waiter: &&Ahead| {
            waiter.specs.len() == claims.len() && waiter.specs.iter().zip(claims).all(is_same)
        };
        let mut holding_back = self.waiters.iter().filter(|waiter| !waiter.wanted.is_empty());
        holding_back.find(is_equal).map(|waiter| waiter.name)
    }
}
