//! The requests that wait for devices. Those with equal specs form a group, and are judged once.
//!
//! A device is kept for the first waiter who wants it. It is also kept for a later waiter who could be done with it
//! before those ahead can start. Otherwise small jobs could starve that waiter for as long as the first one waits.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use roaring::{MultiOps, RoaringBitmap};

use super::spec::Claim;
use super::study::{Start, Study};
use crate::dra::objects::ResourceClaim;

/// Only so many groups, and so many waiters of each, are checked for whether they could pass those ahead. Each group
/// costs a look at all time limits.
const MAX_TRIED_AS_FIRST: usize = 8;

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
    /// It is never empty.
    waiters: BTreeMap<Rank, Waiter>,
    /// The devices that others must leave alone. `None` until that is needed.
    wanted: Option<RoaringBitmap>,
    /// When one of them could start, if nobody else waited. `None` until that is needed.
    start: Option<Start>,
}

struct Waiter {
    name: String,
    /// How long it will hold the devices at most.
    time: Option<Duration>,
}

/// The devices that are kept for one group, and when it could start.
struct Promise {
    devices: RoaringBitmap,
    start: Option<Instant>,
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
    pub fn add(&mut self, place: u64, name: &str, time: Option<Duration>, claims: &[ResourceClaim]) {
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
        group.or_default().waiters.insert(rank, Waiter { name: name.to_owned(), time });
    }

    pub fn remove(&mut self, place: u64) {
        let Some(specs) = self.specs.remove(&place) else { return };
        let Some(group) = self.groups.get_mut(&specs) else { return };
        group.waiters.remove(&rank_among(&self.positions, place));
        if group.waiters.is_empty() {
            self.groups.remove(&specs);
        }
    }

    pub fn set_order(&mut self, places: &[u64]) {
        self.positions = places.iter().copied().zip(0..).collect();
        for group in self.groups.values_mut() {
            let waiters = std::mem::take(&mut group.waiters).into_iter();
            group.waiters =
                waiters.map(|((_, place), waiter)| (rank_among(&self.positions, place), waiter)).collect();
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

    /// What a request must leave alone. `hold` is from now to when its time would be up, if its time is limited. It
    /// may take the devices of a waiter who cannot start before then.
    pub fn ahead_of(&mut self, place: u64, hold: Option<Range<Instant>>, study: &mut Study) -> Kept<'_> {
        let own_rank = rank_among(&self.positions, place);
        let mut groups: Vec<_> = self.groups.iter_mut().filter(|(_, it)| it.rank() < own_rank).collect();
        groups.sort_by_key(|(_, group)| group.rank());

        let mut kept = Kept::default();
        let mut promises = Vec::new();
        let mut all_promised = RoaringBitmap::new();
        for (index, (specs, group)) in groups.into_iter().enumerate() {
            let time = group.shortest_time(own_rank).filter(|_| index < MAX_TRIED_AS_FIRST);
            let Group { waiters, wanted, start } = group;
            let wanted = &*wanted.get_or_insert_with(|| study.wanted(specs));
            kept.waiters.extend(waiters.values().next().map(|it| Ahead { name: &it.name, specs, wanted }));
            let Some(hold) = &hold else {
                kept.devices |= wanted;
                continue;
            };

            let mut find_start = || start.get_or_insert_with(|| study.start(specs)).time(hold.start);
            let devices = match time.and_then(|time| Some(find_start()? + time)) {
                Some(end) => wanted - needed_before(end, &promises),
                None => wanted - &all_promised,
            };
            if devices.is_empty() {
                continue;
            }
            let promise = Promise { devices, start: find_start() };
            if promise.binds(hold.end) {
                kept.devices |= &promise.devices;
            }
            all_promised |= &promise.devices;
            promises.push(promise);
        }
        kept
    }

    /// When the waiter can start, if that is known and nobody ahead of it wants any of its devices.
    pub fn start_if_first(&mut self, place: u64, study: &mut Study) -> Option<Instant> {
        let specs = self.specs.get(&place).filter(|_| !study.ends.is_empty())?.clone();
        let kept = self.ahead_of(place, None, study).devices;
        let Group { wanted, start, .. } = self.groups.get_mut(&specs)?;
        if !wanted.get_or_insert_with(|| study.wanted(&specs)).is_disjoint(&kept) {
            return None;
        }
        match *start.get_or_insert_with(|| study.start(&specs)) {
            Start::At(start) => Some(start),
            Start::Now | Start::Unknown => None,
        }
    }
}

/// The promised devices that nobody may hold until `end`.
fn needed_before(end: Instant, promises: &[Promise]) -> RoaringBitmap {
    promises.iter().filter(|promise| promise.binds(end)).map(|promise| &promise.devices).union()
}

fn rank_among(positions: &HashMap<u64, usize>, place: u64) -> Rank {
    (positions.get(&place).copied().unwrap_or(usize::MAX), place)
}

impl Group {
    /// That of its first waiter.
    fn rank(&self) -> Rank {
        self.waiters.keys().next().copied().unwrap_or_default()
    }

    /// Among its waiters that are ahead of `rank`.
    fn shortest_time(&self, rank: Rank) -> Option<Duration> {
        self.waiters.range(..rank).take(MAX_TRIED_AS_FIRST).filter_map(|(_, waiter)| waiter.time).min()
    }
}

impl Promise {
    /// Whether a request that ends then would still hold its devices when this group can start.
    fn binds(&self, end: Instant) -> bool {
        self.start.is_none_or(|start| start < end)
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
