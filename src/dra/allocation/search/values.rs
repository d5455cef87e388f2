//! Settles which value the devices under each `matchAttribute` have in common.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use super::{Cause, Demand, Offer, Search, Stop, conflict, size};
use crate::dra::allocation::spec::Relation;

/// The values that a `matchAttribute` could be met with.
pub(super) struct Choice {
    constraint: usize,
    /// In order of preference.
    values: Vec<u32>,
    /// The position of an earlier choice for demands that are just the same. Swapping their values changes
    /// nothing, so only one order of them is tried.
    twin: Option<usize>,
}

impl Search<'_> {
    /// Drops the offers that lack a constraint's attribute, or have only values that too few other devices have.
    pub(super) fn viable_values(&mut self, demands: &mut [Demand]) -> Result<Vec<Choice>, Stop> {
        let mut choices = Vec::new();
        for (constraint, relation) in self.relations.iter().enumerate() {
            if !demands.iter().any(|demand| demand.is_under(constraint)) {
                continue;
            }
            self.spend(size(demands))?;
            let mut viable = None;
            if *relation == Relation::Match {
                let values = self.values_with_enough_devices(demands, constraint)?;
                viable = Some(HashSet::<u32>::from_iter(values.iter().copied()));
                choices.push(Choice { constraint, values, twin: None });
            }
            let is_viable = |value: &u32| viable.as_ref().is_none_or(|viable| viable.contains(value));
            for demand in demands.iter_mut().filter(|demand| demand.is_under(constraint)) {
                *demand = demand.keeping(|offer| offer.values_for(constraint).iter().any(is_viable));
            }
        }
        for later in 0..choices.len() {
            self.spend(later * demands.len())?;
            choices[later].twin =
                (0..later).rfind(|earlier| are_twins(demands, &choices[*earlier], &choices[later]));
        }
        Ok(choices)
    }

    /// Tries the values of each remaining choice, and then picks devices. `chosen` has the position of each value
    /// that is settled.
    pub(super) fn choose_values(
        &mut self,
        demands: &[Demand],
        choices: &[Choice],
        chosen: &mut Vec<usize>,
    ) -> Result<bool, Stop> {
        let Some(Choice { constraint, values, twin }) = choices.get(chosen.len()) else {
            return self.pick_devices(demands);
        };
        for (position, value) in values.iter().enumerate().skip(twin.map_or(0, |twin| chosen[twin])) {
            self.spend(size(demands))?;
            let narrow = |demand: &Demand| match demand.is_under(*constraint) {
                true => demand.keeping(|offer| offer.values_for(*constraint).contains(value)),
                false => demand.clone(),
            };
            let narrowed: Vec<_> = demands.iter().map(narrow).collect();
            if !self.may_be_met(&narrowed)? {
                continue;
            }
            chosen.push(position);
            let settled = narrowed
                .iter()
                .filter(|it| choices[..chosen.len()].iter().any(|c| it.is_under(c.constraint)));
            self.most_picks = self.most_picks.max(settled.map(|demand| demand.count).sum());
            if self.choose_values(&narrowed, choices, chosen)? {
                return Ok(true);
            }
            chosen.pop();
        }
        Ok(false)
    }

    fn values_with_enough_devices(
        &mut self,
        demands: &[Demand],
        constraint: usize,
    ) -> Result<Vec<u32>, Stop> {
        let covered: Vec<_> = demands.iter().filter(|demand| demand.is_under(constraint)).collect();
        let mut values = Vec::new();
        let mut by_value = HashMap::<u32, Vec<Demand>>::new();
        for (position, demand) in covered.iter().enumerate() {
            for offer in &demand.offers {
                for value in offer.values_for(constraint) {
                    let group = by_value.entry(*value).or_insert_with(|| {
                        values.push(*value);
                        covered.iter().map(|demand| demand.with_offers(Vec::new())).collect()
                    });
                    group[position].offers.push(offer.clone());
                }
            }
        }

        let needed: usize = covered.iter().map(|demand| demand.count).sum();
        let mut most = 0;
        let mut viable = Vec::new();
        for value in values {
            let devices = self.most_devices(&by_value[&value])?;
            most = most.max(devices);
            if devices == needed {
                viable.push(value);
            }
        }
        if viable.is_empty() {
            return Err(conflict(covered, Cause::Constraint { index: constraint, most }));
        }
        Ok(viable)
    }
}

fn are_twins(demands: &[Demand], one: &Choice, other: &Choice) -> bool {
    let covered =
        |choice: &Choice| Vec::from_iter(demands.iter().filter(|it| it.is_under(choice.constraint)));
    let same_offer = |(first, second): (&Rc<Offer>, &Rc<Offer>)| {
        (first.device, &first.uses) == (second.device, &second.uses)
            && first.values_for(one.constraint) == second.values_for(other.constraint)
    };
    let same_demand = |(first, second): (&&Demand, &&Demand)| {
        (first.constraints.len(), second.constraints.len()) == (1, 1)
            && (first.count, first.offers.len()) == (second.count, second.offers.len())
            && first.offers.iter().zip(&second.offers).all(same_offer)
    };
    let (of_one, of_other) = (covered(one), covered(other));
    // With admin access it matters which resource claim a demand belongs to.
    !demands.iter().any(|demand| demand.is_admin)
        && one.values == other.values
        && of_one.len() == of_other.len()
        && of_one.iter().zip(&of_other).all(same_demand)
}
