//! Quick tests that demands must pass if they can be met. Passing them does not prove that they can.

use std::collections::{BTreeMap, BTreeSet};

use super::matching::{Matching, Taker};
use super::{Cause, Demand, Offer, Search, Stop, conflict, size};
use crate::dra::allocation::quantity::Quantity;
use crate::dra::allocation::spec::Relation;

impl Search<'_> {
    pub(super) fn check(&mut self, demands: &[Demand]) -> Result<(), Stop> {
        self.check_devices(demands)?;
        self.check_distinct(demands)?;
        let offers = demands.iter().flat_map(|demand| &demand.offers);
        let uses: usize = offers.map(|offer| offer.uses.len()).sum();
        if uses == 0 {
            return Ok(());
        }
        self.spend(uses)?;
        let ordinary: Vec<_> = demands.iter().filter(|demand| !demand.is_admin).collect();
        for demand in &ordinary {
            self.check_room(&[demand])?;
        }
        if ordinary.len() > 1 {
            self.check_room(&ordinary)?;
        }
        self.check_totals(&ordinary)
    }

    /// Returns a bound on the number of devices that the demands could get.
    pub(super) fn most_devices(&mut self, demands: &[Demand]) -> Result<usize, Stop> {
        let (admin, ordinary): (Vec<_>, Vec<_>) = demands.iter().partition(|demand| demand.is_admin);
        let limits = self.share_limits(&ordinary);
        let takers = takers(&ordinary);
        let matching = Matching::of(&takers, &limits);
        self.spend(size(demands) + matching.steps)?;
        Ok(matching.size + admin.iter().map(|demand| demand.count.min(demand.offers.len())).sum::<usize>())
    }

    pub(super) fn check_devices(&mut self, demands: &[Demand]) -> Result<(), Stop> {
        self.spend(size(demands))?;
        let ordinary: Vec<_> = demands.iter().filter(|demand| !demand.is_admin).collect();
        self.check_matching(&ordinary, &self.share_limits(&ordinary))?;

        // Admin access competes only with the other requests of its own resource claim.
        let claims: BTreeSet<_> = demands.iter().filter(|it| it.is_admin).map(|it| it.claim).collect();
        for claim in claims {
            let own: Vec<_> = demands.iter().filter(|demand| demand.claim == claim).collect();
            let shared = own.iter().flat_map(|demand| &demand.offers).filter(|offer| offer.is_shared);
            self.check_matching(&own, &shared.map(|offer| (offer.device, usize::MAX)).collect())?;
        }
        Ok(())
    }

    fn check_matching(&mut self, demands: &[&Demand], limits: &BTreeMap<u32, usize>) -> Result<(), Stop> {
        let takers = takers(demands);
        let matching = Matching::of(&takers, limits);
        self.spend(matching.steps)?;
        if matching.competing.is_empty() {
            return Ok(());
        }
        let competing: Vec<_> = matching.competing.iter().map(|index| demands[*index]).collect();
        if !competing.iter().flat_map(|demand| &demand.offers).any(|offer| offer.is_shared) {
            return Err(conflict(competing, Cause::Devices));
        }
        let most = matching.pairs().filter(|(taker, _)| matching.competing.contains(taker)).count();
        Err(conflict(competing, Cause::Room { most }))
    }

    /// Returns how many of the demands each shared device could serve at most.
    fn share_limits(&self, demands: &[&Demand]) -> BTreeMap<u32, usize> {
        let mut by_device = BTreeMap::<_, Vec<&Offer>>::new();
        for offer in demands.iter().flat_map(|demand| &demand.offers).filter(|offer| offer.is_shared) {
            by_device.entry(offer.device).or_default().push(offer);
        }
        by_device.into_iter().map(|(device, offers)| (device, self.most_that_fit(&offers))).collect()
    }

    /// Under a `distinctAttribute`, each device needs a value of its own.
    fn check_distinct(&mut self, demands: &[Demand]) -> Result<(), Stop> {
        for index in (0..self.relations.len()).filter(|index| self.relations[*index] == Relation::Distinct) {
            let covered: Vec<_> = demands.iter().filter(|demand| demand.is_under(index)).collect();
            // Lists that have nothing in common also differ in their first values.
            let taker = |demand: &&Demand| {
                let values = demand.offers.iter().filter_map(|offer| offer.values_for(index).first());
                Taker { count: demand.count, items: values.copied().collect() }
            };
            let takers: Vec<_> = covered.iter().map(taker).collect();
            let limits = BTreeMap::new();
            let matching = Matching::of(&takers, &limits);
            self.spend(takers.iter().map(|taker| taker.items.len()).sum::<usize>() + matching.steps)?;
            if !matching.competing.is_empty() {
                return Err(conflict(covered, Cause::Constraint { index, most: matching.size }));
            }
        }
        Ok(())
    }

    /// Adds up how many picks each group of supplies could allow.
    fn check_room(&self, demands: &[&Demand]) -> Result<(), Stop> {
        let mut groups = BTreeMap::<_, Vec<&Offer>>::new();
        let mut seen = BTreeSet::new();
        for offer in demands.iter().flat_map(|demand| &demand.offers) {
            if offer.is_shared || seen.insert(offer.device) {
                let group = offer.uses.first().map(|first| self.supplies[first.supply].group);
                groups.entry(group).or_default().push(offer);
            }
        }
        let most = groups.values().map(|offers| self.most_that_fit(offers)).sum();
        if most < demands.iter().map(|demand| demand.count).sum() {
            return Err(conflict(demands.iter().copied(), Cause::Room { most }));
        }
        Ok(())
    }

    /// Returns a bound on how many of the offers can be picked together. For each supply, it takes the smallest first.
    fn most_that_fit(&self, offers: &[&Offer]) -> usize {
        let mut uses: Vec<_> = offers.iter().flat_map(|offer| &offer.uses).collect();
        uses.sort_unstable_by_key(|it| (it.supply, it.amount));
        let mut most_left_out = 0;
        for of_supply in uses.chunk_by(|one, other| one.supply == other.supply) {
            let mut total = Quantity::ZERO;
            let left_out = of_supply.iter().filter(|it| {
                total += it.amount;
                total > self.left[it.supply]
            });
            most_left_out = most_left_out.max(left_out.count());
        }
        offers.len() - most_left_out
    }

    /// Compares the least that the demands need with all that is left, over the supplies of each name.
    fn check_totals(&self, demands: &[&Demand]) -> Result<(), Stop> {
        let amount_in = |offer: &Offer, name| -> Quantity {
            offer.uses.iter().filter(|it| self.supplies[it.supply].name == name).map(|it| it.amount).sum()
        };
        // A demand can only depend on a name that its first offer uses.
        let first_uses = demands.iter().filter_map(|demand| demand.offers.first()).flat_map(|it| &it.uses);
        let names: BTreeSet<_> = first_uses.map(|it| self.supplies[it.supply].name).collect();
        for name in names {
            let mut needed = Quantity::ZERO;
            let mut dependent = Vec::new();
            for demand in demands {
                let least =
                    demand.offers.iter().map(|offer| amount_in(offer, name)).min().unwrap_or_default();
                if least > Quantity::ZERO {
                    needed += least * demand.count;
                    dependent.push(*demand);
                }
            }
            let uses = dependent.iter().flat_map(|demand| &demand.offers).flat_map(|offer| &offer.uses);
            let supplies = uses.map(|it| it.supply).filter(|supply| self.supplies[*supply].name == name);
            let left = supplies.collect::<BTreeSet<_>>().into_iter().map(|supply| self.left[supply]).sum();
            if needed > left {
                return Err(conflict(dependent, Cause::Total { name, needed, left }));
            }
        }
        Ok(())
    }
}

pub(super) fn takers(demands: &[&Demand]) -> Vec<Taker> {
    let devices = |demand: &Demand| demand.offers.iter().map(|offer| offer.device).collect();
    demands.iter().map(|demand| Taker { count: demand.count, items: devices(demand) }).collect()
}
