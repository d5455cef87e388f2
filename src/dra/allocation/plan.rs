//! Chooses an alternative and devices for every request.
//!
//! The search is first shown only the first few devices that suit each request, and more only if those are not enough.
//! So an allocation that succeeds costs about the same however many devices there are.

use std::collections::BTreeMap;
use std::rc::Rc;

use roaring::RoaringBitmap;

use super::devices::slice::Device;
use super::finder::{Candidates, Finder};
use super::offers::Offers;
use super::search::{Cause, Conflict, Demand, Offer, Search, Solution, Stop};
use super::spec::{Alternative, Claim, ClassRules, Constraint, check_total};
use super::{MAX_DEVICES, Refusal, explain};

/// How long the search for one allocation may go on. One step is one look at a device.
pub const MAX_STEPS: usize = 10_000_000;
/// A search among only some of the devices gets this fraction of the steps, since more devices may make it easy.
const PARTIAL_SEARCH_DIVISOR: usize = 8;
const WIDENING_FACTOR: usize = 4;

pub struct Planner<'a, 'caches> {
    pub(super) finder: Finder<'a, 'caches>,
    /// Those of all resource claims, in order.
    pub(super) requests: Vec<PlannedRequest<'a>>,
    /// Those of all resource claims, each with the position of its claim.
    pub(super) constraints: Vec<(usize, &'a Constraint)>,
    pub(super) offers: Offers,
    steps_left: usize,
}

pub(super) struct PlannedRequest<'a> {
    claim: usize,
    pub alternatives: Vec<Candidates<'a>>,
    /// For each alternative, the offers of the first of its candidates.
    offers: Vec<Vec<Rc<Offer>>>,
    /// The positions of the alternatives that may still be chosen.
    pub open: Vec<usize>,
}

/// How one request is met.
pub struct Pick<'a> {
    pub alternative: &'a Alternative,
    pub class: &'a ClassRules,
    pub devices: Vec<&'a Device>,
}

impl<'a, 'caches> Planner<'a, 'caches> {
    /// Fails if a request could not be met even without the others.
    pub fn new(mut finder: Finder<'a, 'caches>, claims: &'a [Claim]) -> Result<Self, Refusal> {
        let mut requests = Vec::new();
        let mut constraints = Vec::new();
        // An invalid request is reported first, so that nobody waits for one request when another can never be met.
        let mut unavailable = None;
        for (position, claim) in claims.iter().enumerate() {
            constraints.extend(claim.constraints.iter().map(|constraint| (position, constraint)));
            let mut fewest_devices = 0;
            for request in &claim.requests {
                let mut alternatives = Vec::new();
                for alternative in &request.alternatives {
                    match finder.start(claim, alternative) {
                        Ok(candidates) => alternatives.push(candidates),
                        Err(Refusal::Unavailable(why)) => unavailable = unavailable.or(Some(why)),
                        Err(invalid) => return Err(invalid),
                    }
                }
                fewest_devices += alternatives.iter().map(|it| it.count).min().unwrap_or_default();
                requests.push(PlannedRequest::new(position, alternatives));
            }
            check_total(fewest_devices).map_err(|why| Refusal::Invalid(format!("{}: {why}", claim.title)))?;
        }
        if let Some(why) = unavailable {
            return Err(Refusal::Unavailable(why));
        }

        let mut planner =
            Self { finder, requests, constraints, offers: Offers::default(), steps_left: MAX_STEPS };
        let unmet: Vec<_> =
            (0..planner.requests.len()).filter(|it| planner.requests[*it].open.is_empty()).collect();
        planner.report_failed_selectors(&unmet)?;
        match unmet.first() {
            Some(request) => {
                Err(explain::shortage(&mut planner.finder, &planner.requests[*request].alternatives))
            }
            None => Ok(planner),
        }
    }

    /// Returns how each request is met. Earlier requests have the first choice of alternatives.
    pub fn pick(mut self) -> Result<Vec<Pick<'a>>, Refusal> {
        let solution = self.solve_or_refuse()?;
        let mut picks = Vec::new();
        let mut picked = RoaringBitmap::new();
        for (request, numbers) in self.requests.iter().zip(solution) {
            let chosen = request.open[0];
            // As in the scheduler, a selector's failure counts if it is on a device that was passed over.
            for (position, candidates) in request.alternatives[..=chosen].iter().enumerate() {
                let was_passed_over = |it: &&u32| position < chosen || Some(*it) < numbers.last();
                let mut reached = candidates.failed.iter().filter(was_passed_over);
                if let Some(number) = reached.find(|number| !picked.contains(**number)) {
                    self.finder.selects(candidates, *number)?;
                }
            }
            picked.extend(&numbers);
            let Candidates { alternative, class, .. } = request.alternatives[chosen];
            let devices =
                numbers.iter().map(|number| &*self.finder.inventory.entry(*number).device).collect();
            picks.push(Pick { alternative, class, devices });
        }
        Ok(picks)
    }

    /// Returns every device that the requests could take from others, provided that they can all be met.
    pub fn usable_devices(mut self) -> Result<RoaringBitmap, Refusal> {
        let viable: Vec<_> = self.requests.iter().map(|request| request.open.clone()).collect();
        if self.choose_alternatives().is_err() {
            return Ok(RoaringBitmap::new());
        }
        let mut devices = RoaringBitmap::new();
        for (request, viable) in self.requests.iter_mut().zip(viable) {
            for position in viable {
                let candidates = &mut request.alternatives[position];
                if !candidates.alternative.terms.is_admin {
                    self.finder.find(candidates, usize::MAX);
                    devices.extend(&candidates.found);
                }
            }
        }
        Ok(devices)
    }

    fn solve_or_refuse(&mut self) -> Result<Solution, Refusal> {
        match self.choose_alternatives() {
            Ok(solution) => Ok(solution),
            Err(Stop::OutOfSteps) => Err(explain::out_of_steps(self)),
            Err(Stop::Conflict(conflict)) => {
                self.report_failed_selectors(&conflict.requests)?;
                Err(explain::conflict(self, &conflict))
            }
        }
    }

    /// Fails if a selector of one of the `requests` has failed on a device that could have been picked.
    fn report_failed_selectors(&mut self, requests: &[usize]) -> Result<(), Refusal> {
        for candidates in requests.iter().flat_map(|request| &self.requests[*request].alternatives) {
            if let Some(number) = candidates.failed.first() {
                self.finder.selects(candidates, *number)?;
            }
        }
        Ok(())
    }

    /// On success, every request has one open alternative left.
    fn choose_alternatives(&mut self) -> Result<Solution, Stop> {
        let solution = self.choose_devices()?;
        let Some(request) = self.requests.iter().position(|request| request.open.len() > 1) else {
            return Ok(solution);
        };
        let open = self.requests[request].open.clone();
        for alternative in &open {
            self.requests[request].open = vec![*alternative];
            match self.choose_alternatives() {
                Err(Stop::Conflict(_)) => {}
                outcome => return outcome,
            }
        }
        self.requests[request].open = open;
        let placed = solution[..request].iter().map(Vec::len).sum();
        let requests = (0..self.requests.len()).collect();
        Err(Stop::Conflict(Conflict { requests, cause: Cause::Combination { placed } }))
    }

    fn choose_devices(&mut self) -> Result<Solution, Stop> {
        self.check_sizes()?;
        let relations: Vec<_> = self.constraints.iter().map(|(_, constraint)| constraint.relation).collect();
        let mut limit = self.requests.iter().map(PlannedRequest::most_devices).sum();
        loop {
            let demands = (0..self.requests.len()).map(|request| self.demand(request, limit)).collect();
            let is_complete = |request: &PlannedRequest| request.open().all(|it| it.ends_within(limit));
            let sees_all = self.requests.iter().all(is_complete);
            let steps = if sees_all { self.steps_left } else { self.steps_left / PARTIAL_SEARCH_DIVISOR };
            let mut search = Search::new(&self.offers.supplies, &relations, steps);
            let outcome = search.solve(demands);
            self.steps_left -= steps - search.steps_left;

            let is_final = match &outcome {
                Ok(_) => true,
                Err(Stop::OutOfSteps) => sees_all,
                // Through a constraint, more devices for one request can make those of another usable.
                Err(Stop::Conflict(_)) if !relations.is_empty() => sees_all,
                Err(Stop::Conflict(conflict)) => {
                    conflict.requests.iter().all(|it| is_complete(&self.requests[*it]))
                }
            };
            if is_final {
                return outcome;
            }
            limit *= WIDENING_FACTOR;
        }
    }

    fn check_sizes(&self) -> Result<(), Stop> {
        let positions = Vec::from_iter(0..self.requests.len());
        for requests in
            positions.chunk_by(|one, other| self.requests[*one].claim == self.requests[*other].claim)
        {
            if requests.iter().map(|it| self.requests[*it].fewest_devices()).sum::<usize>() > MAX_DEVICES {
                return Err(Stop::Conflict(Conflict { requests: requests.to_vec(), cause: Cause::Size }));
            }
        }
        Ok(())
    }

    /// With several open alternatives, the demand asks no more than any of them. So if it cannot be met, none can.
    fn demand(&mut self, position: usize, limit: usize) -> Demand {
        let request = &mut self.requests[position];
        let mut common = Vec::from_iter(0..self.constraints.len());
        let mut offers = BTreeMap::<u32, Rc<Offer>>::new();
        for alternative in &request.open {
            let candidates = &mut request.alternatives[*alternative];
            let mut attributes = Vec::new();
            for (index, (claim, constraint)) in self.constraints.iter().enumerate() {
                if *claim == request.claim && constraint.scope.covers(candidates.alternative) {
                    attributes.push((index, constraint.attribute.as_str()));
                }
            }
            common.retain(|index| attributes.iter().any(|(other, _)| other == index));

            self.finder.find(candidates, limit);
            let made = &mut request.offers[*alternative];
            let terms = &candidates.alternative.terms;
            for number in candidates.found.iter().take(limit).skip(made.len()) {
                made.push(Rc::new(self.offers.make(&self.finder, terms, *number, &attributes)));
            }
            for offer in made.iter().take(limit) {
                offers.entry(offer.device).and_modify(|it| keep_smaller(it, offer)).or_insert(offer.clone());
            }
        }
        Demand {
            request: position,
            claim: request.claim,
            is_admin: request.open().any(|candidates| candidates.alternative.terms.is_admin),
            count: request.fewest_devices(),
            constraints: common.into(),
            offers: offers.into_values().collect(),
        }
    }
}

impl<'a> PlannedRequest<'a> {
    fn new(claim: usize, alternatives: Vec<Candidates<'a>>) -> Self {
        let has_enough = |it: &Candidates| it.count <= MAX_DEVICES && it.found.len() >= it.count;
        let open = (0..alternatives.len()).filter(|position| has_enough(&alternatives[*position])).collect();
        Self { claim, offers: vec![Vec::new(); alternatives.len()], alternatives, open }
    }

    pub fn open(&self) -> impl Iterator<Item = &Candidates<'a>> {
        self.open.iter().map(|position| &self.alternatives[*position])
    }

    /// Names the subrequest too, if only one is open.
    pub fn title(&self) -> String {
        let Candidates { claim, alternative, .. } = self.alternatives[self.open[0]];
        match alternative.name.split_once('/') {
            Some((request, _)) if self.open.len() > 1 => claim.title_of(request),
            _ => claim.title_of(&alternative.name),
        }
    }

    /// Whether the constraint of that resource claim applies to one of the open alternatives.
    pub fn is_under(&self, (claim, constraint): (usize, &Constraint)) -> bool {
        claim == self.claim && self.open().any(|candidates| constraint.scope.covers(candidates.alternative))
    }

    pub fn fewest_devices(&self) -> usize {
        self.open().map(|candidates| candidates.count).min().unwrap_or_default()
    }

    fn most_devices(&self) -> usize {
        self.open().map(|candidates| candidates.count).max().unwrap_or_default()
    }
}

/// Two offers of one device use the same supplies in the same order.
fn keep_smaller(offer: &mut Rc<Offer>, other: &Offer) {
    for (own, others) in Rc::make_mut(offer).uses.iter_mut().zip(&other.uses) {
        own.amount = own.amount.min(others.amount);
    }
}
