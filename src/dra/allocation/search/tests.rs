//! Compares the search with brute force.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::*;

struct Problem {
    supplies: Vec<Supply>,
    relations: Vec<Relation>,
    demands: Vec<Demand>,
}

fn quantity(units: usize) -> Quantity {
    Quantity::parse(&units.to_string()).unwrap()
}

/// The first four supplies are the counters of two sets. After them comes one capacity for each device.
fn random_problem(random: &mut Rng) -> Problem {
    let devices = random.usize(2..=7);
    let mut supply = |group, name| Supply { left: quantity(random.usize(2..=4)), group, name };
    let mut supplies: Vec<_> = (0..4).map(|index| supply(index / 2, index % 2)).collect();
    supplies.extend((0..devices).map(|device| supply(2 + device, 2)));
    let relations = (0..random.usize(..4))
        .map(|_| [Relation::Match, Relation::Match, Relation::Distinct][random.usize(..3)]);
    let relations: Vec<_> = relations.collect();

    // Devices and demands that are alike are common, since the search takes short cuts for them.
    let (counter_odds, shared_odds, offer_odds) = (random.u8(..4), random.u8(..3), random.u8(3..=5));
    let mut bases = Vec::new();
    for device in 0..devices {
        let mut first_uses = Vec::new();
        for supply in 0..4 {
            if random.u8(..6) < counter_odds {
                first_uses.push(Use { supply, amount: quantity(random.usize(1..=2)) });
            }
        }
        let values =
            BTreeSet::from_iter((0..[0, 1, 1, 1, 1, 1, 1, 2][random.usize(..8)]).map(|_| random.u32(..3)));
        let values = (0..relations.len()).map(|index| (index, Vec::from_iter(values.clone()))).collect();
        let is_shared = random.u8(..3) < shared_odds;
        bases.push(Offer { device: device as u32, is_shared, uses: Vec::new(), first_uses, values });
    }
    let mut demands = Vec::new();
    for request in 0..random.usize(1..=4) {
        let is_admin = random.u8(..10) == 0;
        let amount = quantity(random.usize(1..=2));
        let mut offers = bases.clone();
        offers.retain(|_| random.u8(..5) < offer_odds);
        for offer in &mut offers {
            if is_admin {
                offer.first_uses.clear();
            } else if offer.is_shared {
                offer.uses.push(Use { supply: 4 + offer.device as usize, amount });
            } else {
                offer.uses = std::mem::take(&mut offer.first_uses);
            }
        }
        let own_constraint = random.bool().then_some(request);
        let constraints =
            (0..relations.len()).filter(|index| own_constraint.map_or(random.bool(), |own| own == *index));
        demands.push(Demand {
            request,
            constraints: constraints.collect(),
            claim: request / 2,
            is_admin,
            count: random.usize(1..=2),
            offers: offers.into_iter().map(Rc::new).collect(),
        });
    }
    Problem { supplies, relations, demands }
}

impl Problem {
    fn allows(&self, picks: &[(&Demand, &Offer)]) -> bool {
        let mut used = BTreeMap::<usize, Quantity>::new();
        let mut opened = BTreeSet::new();
        for (position, (demand, offer)) in picks.iter().enumerate() {
            let is_first = !demand.is_admin && opened.insert(offer.device);
            for it in offer.uses.iter().chain(offer.first_uses.iter().filter(|_| is_first)) {
                *used.entry(it.supply).or_default() += it.amount;
            }
            for (other, _) in picks[..position].iter().filter(|(_, it)| it.device == offer.device) {
                let only_looks = other.claim != demand.claim && (other.is_admin || demand.is_admin);
                if other.request == demand.request || !(offer.is_shared || only_looks) {
                    return false;
                }
            }
        }
        let holds = |(index, relation): (usize, &Relation)| {
            let covered = picks.iter().filter(|(demand, _)| demand.is_under(index));
            let lists: Vec<_> = covered.map(|(_, offer)| offer.values_for(index)).collect();
            let mut times = (0..3).map(|value| lists.iter().filter(|list| list.contains(&value)).count());
            match relation {
                Relation::Match => times.any(|times| times == lists.len()),
                Relation::Distinct => {
                    times.all(|times| times <= 1) && lists.iter().all(|list| !list.is_empty())
                }
            }
        };
        used.iter().all(|(supply, amount)| *amount <= self.supplies[*supply].left)
            && self.relations.iter().enumerate().all(holds)
    }

    /// Tries every device in each of the `slots`.
    fn can_fill<'a>(&self, slots: &[&'a Demand], picks: &mut Vec<(&'a Demand, &'a Offer)>) -> bool {
        let Some((demand, rest)) = slots.split_first() else { return true };
        demand.offers.iter().any(|offer| {
            picks.push((demand, offer));
            let is_filled = self.allows(picks) && self.can_fill(rest, picks);
            picks.pop();
            is_filled
        })
    }
}

#[test]
fn it_agrees_with_brute_force() {
    const CASES: u64 = 5000;
    let mut met = 0;
    for seed in 0..CASES {
        let problem = random_problem(&mut Rng::with_seed(seed));
        let slots: Vec<_> = problem.demands.iter().flat_map(|demand| vec![demand; demand.count]).collect();
        match Search::new(&problem.supplies, &problem.relations, usize::MAX).solve(problem.demands.clone()) {
            Ok(solution) => {
                met += 1;
                let mut picks = Vec::new();
                for (demand, devices) in problem.demands.iter().zip(solution) {
                    let offers = demand.offers.iter().filter(|offer| devices.contains(&offer.device));
                    assert_eq!(
                        (offers.clone().count(), devices.len()),
                        (demand.count, demand.count),
                        "seed {seed}"
                    );
                    picks.extend(offers.map(|offer| (demand, &**offer)));
                }
                assert!(problem.allows(&picks), "seed {seed}");
            }
            Err(Stop::Conflict(conflict)) => {
                // Only a constraint ties the requests of a conflict to others.
                let is_blamed =
                    |it: &&Demand| conflict.requests.contains(&it.request) || !it.constraints.is_empty();
                let blamed: Vec<_> = slots.into_iter().filter(is_blamed).collect();
                assert!(!problem.can_fill(&blamed, &mut Vec::new()), "seed {seed}");
            }
            Err(Stop::OutOfSteps) => panic!("seed {seed} ran out of steps"),
        }
    }
    assert!((CASES / 4..CASES * 3 / 4).contains(&met), "both outcomes must be common, and {met} were met");
}
