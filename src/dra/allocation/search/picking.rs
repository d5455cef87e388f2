//! Picks one device at a time, and goes back when the rest cannot be met.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use super::bounds::takers;
use super::matching::Matching;
use super::{Demand, Offer, Search, Stop, Use, size};
use crate::dra::allocation::quantity::Quantity;
use crate::dra::allocation::spec::Relation;

/// All that matters about a device to one demand. Two devices with the same traits for every demand can be swapped
/// in any solution, so if one leads to no solution, neither does the other.
#[derive(PartialEq, Eq, Hash)]
struct Traits<'a> {
    is_shared: bool,
    counters: &'a [Use],
    /// Each amount that would be taken, with what is left. No other device takes from the same supplies.
    capacity: Vec<(Quantity, Quantity)>,
    distinct_values: Vec<&'a [u32]>,
}

impl Search<'_> {
    /// Adds picks that meet the demands, if there are any. The demands have passed [`Self::check`].
    pub(super) fn pick_devices(&mut self, demands: &[Demand]) -> Result<bool, Stop> {
        if demands.iter().all(|demand| self.competes_only_for_devices(demand)) {
            let (takers, limits) = (takers(&Vec::from_iter(demands)), BTreeMap::new());
            let matching = Matching::of(&takers, &limits);
            self.picks.extend(matching.pairs().map(|(taker, device)| (demands[taker].request, device)));
            return Ok(true);
        }

        let demand = &demands[0];
        let mut failed = HashSet::new();
        // A demand gets its devices in ascending order, so the last few cannot be its next one.
        for (position, offer) in demand.offers[..=demand.offers.len() - demand.count].iter().enumerate() {
            self.spend(demands.len())?;
            let traits = Vec::from_iter(demands.iter().map(|demand| self.traits(demand, offer.device)));
            if failed.contains(&traits) {
                continue;
            }
            let uses: Vec<_> = offer.all_uses().copied().collect();
            uses.iter().for_each(|it| self.left[it.supply] -= it.amount);
            self.picks.push((demand.request, offer.device));
            self.most_picks = self.most_picks.max(self.picks.len());

            self.spend(size(demands))?;
            let rest = self.rest_after(demands, position);
            if self.may_be_met(&rest)? && self.pick_devices(&rest)? {
                return Ok(true);
            }
            self.picks.pop();
            uses.iter().for_each(|it| self.left[it.supply] += it.amount);
            failed.insert(traits);
        }
        Ok(false)
    }

    /// If this holds for all demands, any matching meets them.
    fn competes_only_for_devices(&self, demand: &Demand) -> bool {
        !demand.is_admin
            && self.distinct_constraints(demand).next().is_none()
            && demand.offers.iter().all(|offer| !offer.is_shared && offer.uses.is_empty())
    }

    /// Returns what is still needed and possible once the first demand has its offer at `position`.
    fn rest_after(&self, demands: &[Demand], position: usize) -> Vec<Demand> {
        let taker = &demands[0];
        let picked = &taker.offers[position];
        let mut unfinished = taker.with_offers(taker.offers[position + 1..].to_vec());
        unfinished.count -= 1;

        let rest = [&unfinished].into_iter().filter(|demand| demand.count > 0).chain(&demands[1..]);
        let narrow = |demand: &Demand| {
            let competes = demand.claim == taker.claim || !(demand.is_admin || taker.is_admin);
            let distinct: Vec<_> =
                self.distinct_constraints(demand).filter(|it| taker.is_under(*it)).collect();
            let mut narrowed = demand.clone();
            // A shared device takes its counters only once, and admin access takes none.
            if let Some(same) = narrowed.offers.iter_mut().find(|offer| offer.device == picked.device)
                && !taker.is_admin
            {
                Rc::make_mut(same).first_uses.clear();
            }
            narrowed.offers.retain(|offer| {
                let is_taken = competes && offer.device == picked.device && !offer.is_shared;
                let repeats_value = distinct.iter().any(|index| {
                    offer.values_for(*index).iter().any(|value| picked.values_for(*index).contains(value))
                });
                !is_taken && !repeats_value && offer.all_uses().all(|it| it.amount <= self.left[it.supply])
            });
            narrowed
        };
        rest.map(narrow).collect()
    }

    fn distinct_constraints(&self, demand: &Demand) -> impl Iterator<Item = usize> {
        demand.constraints.iter().copied().filter(|index| self.relations[*index] == Relation::Distinct)
    }

    /// Returns `None` if the device cannot serve the demand.
    fn traits<'a>(&self, demand: &'a Demand, device: u32) -> Option<Traits<'a>> {
        let offer = &demand.offers[demand.offers.binary_search_by_key(&device, |offer| offer.device).ok()?];
        let (counters, capacity) = match offer.is_shared {
            true => (offer.first_uses.as_slice(), offer.uses.as_slice()),
            false => (offer.uses.as_slice(), [].as_slice()),
        };
        Some(Traits {
            is_shared: offer.is_shared,
            counters,
            capacity: capacity.iter().map(|it| (it.amount, self.left[it.supply])).collect(),
            distinct_values: self.distinct_constraints(demand).map(|index| offer.values_for(index)).collect(),
        })
    }
}

impl Offer {
    fn all_uses(&self) -> impl Iterator<Item = &Use> {
        self.uses.iter().chain(&self.first_uses)
    }
}
