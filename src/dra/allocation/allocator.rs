//! What the allocator knows about the cluster. One thread owns it, and feeds it from watches.

mod survey;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;
use roaring::RoaringBitmap;

use super::devices::holdings::Holdings;
use super::devices::inventory::Inventory;
use super::devices::pools::Pools;
use super::devices::unusable::{Unusable, Withheld};
use super::devices::verdicts::Verdicts;
use super::finder::{Finder, Misfits};
use super::plan::Planner;
use super::spec::Claim;
use super::study::Study;
use super::waiters::Waiters;
use super::{Class, DeviceId, Refusal, Slice, TaintRule, explain, outcome};
use crate::dra::objects::{AllocationResult, ResourceClaim};
use crate::kube::Node;

#[derive(Default)]
pub struct Allocator {
    node: Node,
    pools: Pools,
    classes: HashMap<String, Class>,
    rules: BTreeMap<String, TaintRule>,
    holdings: Holdings,
    /// The holders whose time is limited, with the first to end first.
    ends: Vec<(Instant, String)>,
    unusable: Unusable,
    waiters: Waiters,

    inventory: Inventory,
    /// Whether `pools` has changed since `inventory` was made. Slices tend to change in bursts, so the next
    /// inventory is made only when it is needed.
    is_outdated: bool,
    verdicts: Verdicts,
    misfits: Misfits,
}

impl Allocator {
    pub fn new(node: Node) -> Self {
        Self { node, ..Self::default() }
    }

    /// Takes the node's new labels. If its name is new too, [`Self::replace_slices`] has to follow.
    pub fn set_node(&mut self, node: Node) {
        if node != self.node {
            self.pools.set_node(&node);
            self.node = node;
            self.is_outdated = true;
        }
    }

    /// It needs the slices of all nodes, since a pool may span several.
    pub fn put_slice(&mut self, slice: Slice) {
        self.is_outdated |= self.pools.put(slice, &self.node);
    }

    pub fn remove_slice(&mut self, name: &str) {
        self.is_outdated |= self.pools.remove(name, &self.node);
    }

    pub fn replace_slices(&mut self, slices: Vec<Slice>) {
        self.pools = Pools::default();
        self.is_outdated = true;
        slices.into_iter().for_each(|slice| self.put_slice(slice));
    }

    pub fn put_class(&mut self, class: Class) {
        self.classes.insert(class.name().to_owned(), class);
        self.forget_conclusions();
    }

    pub fn remove_class(&mut self, name: &str) {
        self.classes.remove(name);
        self.forget_conclusions();
    }

    pub fn replace_classes(&mut self, classes: Vec<Class>) {
        self.classes = classes.into_iter().map(|class| (class.name().to_owned(), class)).collect();
        self.forget_conclusions();
    }

    pub fn put_taint_rule(&mut self, rule: TaintRule) {
        self.rules.insert(rule.name().to_owned(), rule);
        self.forget_conclusions();
    }

    pub fn remove_taint_rule(&mut self, name: &str) {
        self.rules.remove(name);
        self.forget_conclusions();
    }

    pub fn replace_taint_rules(&mut self, rules: Vec<TaintRule>) {
        self.rules = rules.into_iter().map(|rule| (rule.name().to_owned(), rule)).collect();
        self.forget_conclusions();
    }

    /// Replaces what the `holder` has. It is the UID of a resource claim, and `title` is its `namespace/name`.
    pub fn set_holding(&mut self, holder: &str, title: &str, results: &[DeviceRequestAllocationResult]) {
        let released = self.holdings.set(holder, title, results, &self.inventory);
        // Another share of a device needs none of its counters, so a device that lacked them may fit now.
        let shared = results.iter().filter(|result| result.share_id.is_some());
        let shared = shared.filter_map(|result| self.inventory.number_of(&DeviceId::of(result)));
        self.reconsider(released | RoaringBitmap::from_iter(shared));
    }

    pub fn remove_holding(&mut self, holder: &str) {
        let released = self.holdings.remove(holder, &self.inventory);
        self.reconsider(released);
    }

    pub fn set_unhealthy(&mut self, devices: HashSet<DeviceId>) {
        if devices != self.unusable.unhealthy {
            self.unusable.unhealthy = devices;
            self.review_unusable();
        }
    }

    pub fn set_withheld(&mut self, devices: Withheld) {
        self.unusable.withheld = devices;
        self.review_unusable();
    }

    /// Takes the end of each holder whose time is limited.
    pub fn set_ends(&mut self, mut ends: Vec<(Instant, String)>) {
        ends.sort();
        if ends != self.ends {
            self.ends = ends;
            self.waiters.forget_starts();
        }
    }

    /// The `places` come first, in this order. The others follow, with the lowest first.
    pub fn set_order(&mut self, places: &[u64]) {
        self.waiters.set_order(places);
    }

    /// Keeps what the `claims` could use from every allocation whose `place` comes later, unless they could not be met
    /// even if nothing were held. Refusals mention the `name`. `time` is how long the waiter will hold them at most.
    pub fn add_waiter(&mut self, place: u64, name: &str, time: Option<Duration>, claims: &[ResourceClaim]) {
        self.waiters.add(place, name, time, claims);
    }

    pub fn remove_waiter(&mut self, place: u64) {
        self.waiters.remove(place);
    }

    /// When the waiter will have its devices at the latest. That is known only for the first who wants them.
    pub fn expected_start(&mut self, place: u64) -> Option<Instant> {
        let (mut study, waiters) = self.study();
        waiters.start_if_first(place, &mut study)
    }

    pub fn allocate(
        &mut self,
        claims: &[&ResourceClaim],
        place: u64,
    ) -> Result<Vec<AllocationResult>, Refusal> {
        self.allocate_for(claims, place, None)
    }

    /// Returns the `status.allocation` for each resource claim. If any choice of devices serves them all, it is
    /// found, or the search says that it gave up. Nothing is booked until [`Self::set_holding`] is called.
    ///
    /// `hold` is from now to the end of a limited time. With it, the devices that are kept for a waiter who cannot
    /// start before that end may be taken too.
    pub fn allocate_for(
        &mut self,
        claims: &[&ResourceClaim],
        place: u64,
        hold: Option<Range<Instant>>,
    ) -> Result<Vec<AllocationResult>, Refusal> {
        let claims: Vec<_> = claims.iter().map(|claim| Claim::read(claim)).collect::<Result<_, _>>()?;
        self.update_inventory();
        let Self { inventory, classes, rules, unusable, verdicts, holdings, ends, .. } = self;

        let mut study = Study { inventory, classes, rules, unusable, verdicts, holdings, ends };
        let kept = self.waiters.ahead_of(place, hold, &mut study);
        // A long queue is mostly made of equal requests, and these need no look at the devices.
        if let Some(waiter) = kept.equal_waiter(&claims) {
            return Err(explain::behind(&claims, waiter));
        }
        verdicts.restart_count();
        let misfits = &mut self.misfits;
        let finder = Finder { inventory, classes, rules, unusable, holdings, kept: &kept, verdicts, misfits };
        let picks = Planner::new(finder, &claims).and_then(Planner::pick);
        if verdicts.is_out_of_steps() {
            misfits.clear();
            return Err(explain::selectors_out_of_steps(&claims));
        }

        let picks = picks?;
        let mut rest = picks.as_slice();
        let mut allocations = Vec::new();
        for claim in &claims {
            let own = rest.split_off(..claim.requests.len()).unwrap_or_default();
            allocations.push(outcome::allocation(claim, own, &self.node.name)?);
        }
        Ok(allocations)
    }

    fn update_inventory(&mut self) {
        if !self.is_outdated {
            return;
        }
        let inventory = Inventory::of(&self.pools, &self.node);
        self.verdicts.renumber(&self.inventory.numbers_in(&inventory));
        self.holdings.recount(&inventory);
        self.inventory = inventory;
        self.is_outdated = false;
        self.unusable.renumber(&self.inventory);
        self.forget_conclusions();
    }

    fn study(&mut self) -> (Study<'_>, &mut Waiters) {
        self.update_inventory();
        let Self { inventory, classes, rules, unusable, verdicts, holdings, ends, waiters, .. } = self;
        (Study { inventory, classes, rules, unusable, verdicts, holdings, ends }, waiters)
    }

    fn review_unusable(&mut self) {
        self.unusable.renumber(&self.inventory);
        self.waiters.forget_wanted();
    }

    /// Forgets all that was concluded from slices, classes and taint rules, except the verdicts of selectors.
    fn forget_conclusions(&mut self) {
        self.misfits.clear();
        self.waiters.forget_wanted();
    }

    /// Makes later allocations look again at the `devices`, and at those that have a counter in common with them.
    fn reconsider(&mut self, devices: RoaringBitmap) {
        self.waiters.forget_starts();
        for number in self.inventory.with_rivals(devices) {
            for misfits in self.misfits.values_mut() {
                misfits.remove(number);
            }
        }
    }
}
