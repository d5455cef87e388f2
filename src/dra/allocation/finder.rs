//! Finds the devices that could serve one alternative of a request, and looks at no more of them than it has to.

use std::collections::{BTreeMap, HashMap};

use roaring::RoaringBitmap;

use super::Refusal;
use super::cache::Cache;
use super::devices::capacity::{Share, shares};
use super::devices::holdings::Holdings;
use super::devices::inventory::Inventory;
use super::devices::taints::{TaintRule, repels};
use super::devices::unusable::Unusable;
use super::devices::verdicts::Verdicts;
use super::quantity::Quantity;
use super::spec::{Alternative, Amount, Claim, Class, ClassRules, Terms};
use super::waiters::Kept;
use crate::base::text::{clipped, listed};

pub const WAIT_FOR_DRIVER: &str = "wait for the driver to publish the rest, or read its log";

/// For each kind of request, the devices that are known to be unsupported, tainted, too small, or short of a counter
/// or of capacity. The owner has to take a device out when one of those may have changed.
pub type Misfits = Cache<Terms, RoaringBitmap>;

/// What it finds may outlive the caches that it borrows.
pub struct Finder<'a, 'caches> {
    pub inventory: &'a Inventory,
    pub classes: &'a HashMap<String, Class>,
    pub rules: &'a BTreeMap<String, TaintRule>,
    pub unusable: &'a Unusable,
    pub holdings: &'a Holdings,
    pub kept: &'a Kept<'a>,
    pub verdicts: &'caches mut Verdicts,
    pub misfits: &'caches mut Misfits,
}

/// Why a device that matches cannot be picked.
pub enum Obstacle<'a> {
    /// The device sets this field, which the allocator does not support.
    Unsupported(&'a str),
    Tainted(&'a str),
    Unhealthy,
    /// With why, such as "cordoned".
    Withheld(&'static str),
    Held,
    /// Too little is left of this capacity.
    Capacity(String),
    /// Too little is left of this counter.
    Counter(&'a str),
    /// A request that waits ahead could use the device.
    Kept,
}

/// An alternative of a request, and the devices that have been found for it so far.
pub struct Candidates<'a> {
    pub claim: &'a Claim,
    pub alternative: &'a Alternative,
    pub class: &'a ClassRules,
    /// How many devices it needs.
    pub count: usize,
    /// In order of preference.
    pub found: Vec<u32>,
    /// The devices that could be picked, if a selector did not fail on them.
    pub failed: Vec<u32>,
    unseen: roaring::bitmap::IntoIter,
}

impl Candidates<'_> {
    pub fn title(&self) -> String {
        self.claim.title_of(&self.alternative.name)
    }

    /// Whether the first `limit` devices that were found are all there are.
    pub fn ends_within(&self, limit: usize) -> bool {
        self.found.len() <= limit && self.unseen.len() == 0
    }

    pub fn expressions(&self) -> impl Iterator<Item = &String> {
        self.class.selectors.iter().chain(&self.alternative.selectors)
    }

    fn invalid_selector(&self, position: usize, why: &str) -> Refusal {
        let owner = match position < self.class.selectors.len() {
            true => format!("deviceclass {}", self.alternative.class),
            false => self.title(),
        };
        let words = self.expressions().nth(position).into_iter().flat_map(|it| it.split_whitespace());
        Refusal::Invalid(format!(
            "{owner}: the selector `{}` {why}",
            clipped(&Vec::from_iter(words).join(" "))
        ))
    }
}

impl<'a> Finder<'a, '_> {
    /// Checks the class and the selectors, and finds as many devices as the alternative needs, if there are so many.
    pub fn start(
        &mut self,
        claim: &'a Claim,
        alternative: &'a Alternative,
    ) -> Result<Candidates<'a>, Refusal> {
        static NO_CLASS: ClassRules = ClassRules { selectors: Vec::new(), opaque: Vec::new() };
        let name = clipped(&alternative.class);
        let class = self.classes.get(&alternative.class).map(|class| class.spec.as_ref()).transpose();
        let class = class.map_err(|why| Refusal::Invalid(format!("deviceclass {name}: {why}")))?;
        let mut candidates = Candidates {
            claim,
            alternative,
            class: class.unwrap_or(&NO_CLASS),
            count: 0,
            found: Vec::new(),
            failed: Vec::new(),
            unseen: RoaringBitmap::new().into_iter(),
        };
        for (position, expression) in candidates.expressions().enumerate() {
            self.verdicts.compile(expression).map_err(|why| candidates.invalid_selector(position, &why.0))?;
        }
        if class.is_none() {
            let title = candidates.title();
            return Err(Refusal::Unavailable(format!(
                "{title}: there is no deviceclass {name}; apply it, or name another"
            )));
        }
        match alternative.amount {
            Amount::Exactly(count) => {
                candidates.count = count;
                candidates.unseen = self.worth_a_look(&candidates).into_iter();
                self.find(&mut candidates, count);
            }
            Amount::All => self.find_all(&mut candidates)?,
        }
        Ok(candidates)
    }

    /// Goes on until `wanted` devices have been found, or none is left.
    pub fn find(&mut self, candidates: &mut Candidates, wanted: usize) {
        let terms = &candidates.alternative.terms;
        while candidates.found.len() < wanted
            && let Some(number) = candidates.unseen.next()
        {
            let verdict = self.selects(candidates, number);
            if verdict == Ok(false) {
                continue;
            }
            let shares = self.shares(terms, number);
            if shares.is_none_or(|shares| self.obstacle(terms, number, &shares).is_some()) {
                self.misfits.get_or_make(terms, RoaringBitmap::new).insert(number);
            } else if verdict.is_ok() {
                candidates.found.push(number);
            } else {
                candidates.failed.push(number);
            }
        }
    }

    /// The failure of one selector does not count if another rejects the device.
    pub fn selects(&mut self, candidates: &Candidates, number: u32) -> Result<bool, Refusal> {
        let mut failure = None;
        for (position, expression) in candidates.expressions().enumerate() {
            match self.verdicts.selects(expression, number, self.inventory) {
                Ok(true) => {}
                Ok(false) => return Ok(false),
                Err(why) => failure = failure.or(Some((position, why))),
            }
        }
        let Some((position, why)) = failure else { return Ok(true) };
        let id = &self.inventory.entry(number).device.id;
        Err(candidates.invalid_selector(position, &format!("fails on the device {id}: {why}")))
    }

    pub fn shares(&self, terms: &Terms, number: u32) -> Option<Vec<Share>> {
        shares(&self.inventory.entry(number).device, &terms.capacity)
    }

    pub fn capacity_left(&self, number: u32, share: &Share) -> Quantity {
        share.total - self.holdings.used_capacity(&self.inventory.entry(number).device.id, &share.name)
    }

    /// Returns the counters that picking the device would take. A shared device that is in use has them already.
    pub fn counters_needed(&self, number: u32) -> &'a [(usize, Quantity)] {
        let entry = self.inventory.entry(number);
        if self.holdings.holders(&entry.device.id).is_empty() { &entry.consumes } else { &[] }
    }

    /// Lasting obstacles come first, so that no message advises releasing a device that would still be unusable.
    pub fn obstacle(&mut self, terms: &Terms, number: u32, shares: &[Share]) -> Option<Obstacle<'a>> {
        if let Some(field) = self.inventory.unsupported_field(number) {
            return Some(Obstacle::Unsupported(field));
        }
        if let Some(key) = self.untolerated_taint(terms, number) {
            return Some(Obstacle::Tainted(key));
        }
        // Admin access is for looking after devices, so it also gets those that are unhealthy or in use.
        if terms.is_admin {
            return None;
        }
        if self.unusable.numbers.contains(number) {
            let why = self.unusable.withheld.get(&*self.inventory.entry(number).device.id);
            return Some(why.map_or(Obstacle::Unhealthy, |why| Obstacle::Withheld(why)));
        }
        if self.holdings.taken.contains(number) {
            return Some(Obstacle::Held);
        }
        if let Some(share) = shares.iter().find(|share| share.amount > self.capacity_left(number, share)) {
            return Some(Obstacle::Capacity(share.name.clone()));
        }
        for (index, amount) in self.counters_needed(number) {
            if *amount > self.holdings.counter_left(*index, self.inventory) {
                return Some(Obstacle::Counter(&self.inventory.counters[*index].name));
            }
        }
        self.kept.devices.contains(number).then_some(Obstacle::Kept)
    }

    /// Returns the devices on this node that no selector is known to reject.
    pub fn not_rejected(&mut self, candidates: &Candidates) -> RoaringBitmap {
        let mut devices = self.inventory.offered.clone();
        for expression in candidates.expressions() {
            devices -= self.verdicts.rejected(expression);
        }
        devices
    }

    /// Returns what is wrong with each incomplete pool, except the pools that a selector rules out by driver alone.
    pub fn pool_problems(&mut self, candidates: &Candidates) -> Vec<&'a str> {
        let mut rules_out =
            |driver| candidates.expressions().any(|it| self.verdicts.rejects_driver(it, driver));
        let relevant = self.inventory.incomplete_pools.iter().filter(|pool| !rules_out(&pool.driver));
        relevant.map(|pool| pool.reason.as_str()).collect()
    }

    fn worth_a_look(&mut self, candidates: &Candidates) -> RoaringBitmap {
        let terms = &candidates.alternative.terms;
        let mut devices = self.not_rejected(candidates);
        devices -= &*self.misfits.get_or_make(terms, RoaringBitmap::new);
        if !terms.is_admin {
            devices -= &self.holdings.taken;
            devices -= &self.unusable.numbers;
            devices -= &self.kept.devices;
        }
        devices
    }

    fn find_all(&mut self, candidates: &mut Candidates) -> Result<(), Refusal> {
        let terms = &candidates.alternative.terms;
        for number in self.not_rejected(candidates) {
            if !self.selects(candidates, number)? {
                continue;
            }
            let Some(shares) = self.shares(terms, number) else { continue };
            match self.obstacle(terms, number, &shares) {
                // As in the scheduler, a shared device without enough room is not one of "all".
                Some(Obstacle::Capacity(_)) => continue,
                Some(_) => {}
                None => candidates.found.push(number),
            }
            candidates.count += 1;
        }
        candidates.count = candidates.count.max(1);

        let problems = self.pool_problems(candidates);
        if problems.is_empty() {
            return Ok(());
        }
        let (title, problems) = (candidates.title(), listed(problems));
        Err(Refusal::Unavailable(format!(
            "{title}: it asks for all devices, and {problems}; {WAIT_FOR_DRIVER}"
        )))
    }

    /// Returns the key of the taint.
    fn untolerated_taint(&mut self, terms: &Terms, number: u32) -> Option<&'a str> {
        let mut own = self.inventory.entry(number).device.taints.iter();
        if let Some(taint) = own.find(|taint| repels(taint, &terms.tolerations)) {
            return Some(&taint.key);
        }
        let mut rules = self.rules.values().filter(|rule| repels(rule.taint(), &terms.tolerations));
        let rule = rules.find(|rule| rule.applies_to(number, self.inventory, self.classes, self.verdicts))?;
        Some(&rule.taint().key)
    }
}
