//! Chooses devices for demands. It knows only numbers: of devices, supplies, constraints and attribute values.
//!
//! The search is exhaustive. It first settles the value of each `matchAttribute`, and then picks one device at a time.
//! After each choice, `bounds` tells whether the rest could still be met, which cuts off most dead ends at once.

mod bounds;
mod matching;
mod picking;
#[cfg(test)]
mod tests;
mod values;

use std::rc::Rc;

use super::quantity::Quantity;
use super::spec::Relation;

/// How many devices a request needs, and which could serve it.
#[derive(Clone)]
pub struct Demand {
    /// The position of its request among those of all resource claims.
    pub request: usize,
    pub claim: usize,
    pub is_admin: bool,
    pub count: usize,
    /// The indices of the constraints that apply to it.
    pub constraints: Rc<[usize]>,
    /// Sorted by device, which is the order of preference.
    pub offers: Vec<Rc<Offer>>,
}

/// A device that could serve a demand, and what picking it would take.
#[derive(Clone, Default)]
pub struct Offer {
    pub device: u32,
    pub is_shared: bool,
    /// Taken by each pick: the capacity of a shared device, or the counters of another device.
    pub uses: Vec<Use>,
    /// Taken only by the first pick: the counters of a shared device.
    pub first_uses: Vec<Use>,
    /// For each constraint that applies, the values of its attribute. Only a list has several.
    pub values: Vec<(usize, Vec<u32>)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Use {
    pub supply: usize,
    pub amount: Quantity,
}

/// A counter, or a capacity of a shared device.
pub struct Supply {
    pub left: Quantity,
    /// The same for the counters of one set, and for the capacities of one device.
    pub group: usize,
    /// The same for supplies of the same name.
    pub name: usize,
}

/// The devices of each demand.
pub type Solution = Vec<Vec<u32>>;

pub enum Stop {
    Conflict(Conflict),
    OutOfSteps,
}

/// Requests that cannot all be met, whatever the others get.
pub struct Conflict {
    pub requests: Vec<usize>,
    pub cause: Cause,
}

/// Each `most` is a bound on the number of devices that the requests can get.
pub enum Cause {
    /// Too few devices suit them.
    Devices,
    Constraint {
        index: usize,
        most: usize,
    },
    /// The counters or the capacity allow too few devices.
    Room {
        most: usize,
    },
    /// All supplies with this name have too little left.
    Total {
        name: usize,
        needed: Quantity,
        left: Quantity,
    },
    /// No single cause was found. `placed` is the most devices that any attempt had picked.
    Combination {
        placed: usize,
    },
    /// A resource claim would get too many devices.
    Size,
}

pub struct Search<'a> {
    supplies: &'a [Supply],
    /// Of each constraint.
    relations: &'a [Relation],
    /// What is left of each supply after the picks so far.
    left: Vec<Quantity>,
    /// The request and the device of each pick so far.
    picks: Vec<(usize, u32)>,
    most_picks: usize,
    /// One step is one look at an offer.
    pub steps_left: usize,
}

impl<'a> Search<'a> {
    pub fn new(supplies: &'a [Supply], relations: &'a [Relation], steps: usize) -> Self {
        let left = supplies.iter().map(|supply| supply.left).collect();
        Self { supplies, relations, left, picks: Vec::new(), most_picks: 0, steps_left: steps }
    }

    /// Each demand's `request` has to be its position.
    pub fn solve(&mut self, mut demands: Vec<Demand>) -> Result<Solution, Stop> {
        self.check_devices(&demands)?;
        let choices = self.viable_values(&mut demands)?;
        self.check(&demands)?;
        if !self.choose_values(&demands, &choices, &mut Vec::new())? {
            let needed: usize = demands.iter().map(|demand| demand.count).sum();
            return Err(conflict(&demands, Cause::Combination { placed: self.most_picks.min(needed - 1) }));
        }
        let mut solution = vec![Vec::new(); demands.len()];
        for (request, device) in &self.picks {
            solution[*request].push(*device);
        }
        Ok(solution)
    }

    fn spend(&mut self, steps: usize) -> Result<(), Stop> {
        self.steps_left = self.steps_left.checked_sub(steps).ok_or(Stop::OutOfSteps)?;
        Ok(())
    }

    /// Whether the demands pass [`Self::check`].
    fn may_be_met(&mut self, demands: &[Demand]) -> Result<bool, Stop> {
        match self.check(demands) {
            Err(Stop::Conflict(_)) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }
}

impl Demand {
    fn with_offers(&self, offers: Vec<Rc<Offer>>) -> Self {
        Self { offers, constraints: self.constraints.clone(), ..*self }
    }

    fn keeping(&self, keep: impl Fn(&Offer) -> bool) -> Self {
        self.with_offers(self.offers.iter().filter(|offer| keep(offer)).cloned().collect())
    }

    fn is_under(&self, constraint: usize) -> bool {
        self.constraints.contains(&constraint)
    }
}

impl Offer {
    fn values_for(&self, constraint: usize) -> &[u32] {
        let found = self.values.iter().find(|(index, _)| *index == constraint);
        found.map(|(_, values)| values.as_slice()).unwrap_or_default()
    }
}

fn conflict<'a>(demands: impl IntoIterator<Item = &'a Demand>, cause: Cause) -> Stop {
    Stop::Conflict(Conflict { requests: demands.into_iter().map(|demand| demand.request).collect(), cause })
}

/// The steps that one pass over the demands takes.
fn size(demands: &[Demand]) -> usize {
    demands.iter().map(|demand| demand.offers.len() + 1).sum()
}
