//! Tries resource claims against holdings other than the present ones, to learn what a waiter needs and when.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use roaring::RoaringBitmap;

use super::devices::holdings::Holdings;
use super::devices::inventory::Inventory;
use super::devices::unusable::Unusable;
use super::devices::verdicts::Verdicts;
use super::finder::{Finder, Misfits};
use super::plan::Planner;
use super::spec::Claim;
use super::waiters::Kept;
use super::{Class, Refusal, TaintRule};

/// When the time limits will have freed enough for some resource claims.
#[derive(Clone, Copy)]
pub enum Start {
    Now,
    At(Instant),
    /// A holder without a time limit has to go first.
    Unknown,
}

impl Start {
    pub fn time(self, now: Instant) -> Option<Instant> {
        match self {
            Self::Now => Some(now),
            Self::At(start) => Some(start),
            Self::Unknown => None,
        }
    }
}

pub struct Study<'a> {
    pub inventory: &'a Inventory,
    pub classes: &'a HashMap<String, Class>,
    pub rules: &'a BTreeMap<String, TaintRule>,
    pub unusable: &'a Unusable,
    pub verdicts: &'a mut Verdicts,
    pub holdings: &'a Holdings,
    /// The holders whose time is limited, with the first to end first.
    pub ends: &'a [(Instant, String)],
}

impl Study<'_> {
    /// The devices that others must leave alone for these resource claims. There are none if the claims could not be
    /// met even if nothing were held.
    pub fn wanted(&mut self, claims: &[Claim]) -> RoaringBitmap {
        let usable = self.plan(claims, &Holdings::default(), |planner| planner.usable_devices());
        self.inventory
            .with_rivals(usable.ok().filter(|_| !self.verdicts.is_out_of_steps()).unwrap_or_default())
    }

    pub fn could_meet(&mut self, claims: &[Claim], holdings: &Holdings) -> bool {
        self.plan(claims, holdings, |planner| planner.pick().map(drop)).is_ok()
    }

    pub fn start(&mut self, claims: &[Claim]) -> Start {
        if self.ends.is_empty() {
            return Start::Unknown;
        }
        if self.could_meet(claims, self.holdings) {
            return Start::Now;
        }
        let mut holdings = self.holdings.clone();
        for (end, holder) in self.ends {
            if !holdings.remove(holder, self.inventory).is_empty() && self.could_meet(claims, &holdings) {
                return Start::At(*end);
            }
        }
        Start::Unknown
    }

    fn plan<T>(
        &mut self,
        claims: &[Claim],
        holdings: &Holdings,
        ask: impl FnOnce(Planner) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        self.verdicts.restart_count();
        let finder = Finder {
            inventory: self.inventory,
            classes: self.classes,
            rules: self.rules,
            unusable: self.unusable,
            holdings,
            kept: &Kept::default(),
            verdicts: self.verdicts,
            misfits: &mut Misfits::default(),
        };
        Planner::new(finder, claims).and_then(ask)
    }
}
