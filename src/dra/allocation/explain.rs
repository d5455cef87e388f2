//! Says which request or constraint cannot be met, how near it came, and what the user can do.

use std::collections::{BTreeMap, BTreeSet};

use roaring::RoaringBitmap;

use super::finder::{Candidates, Finder, Obstacle, WAIT_FOR_DRIVER};
use super::plan::{MAX_STEPS, Planner};
use super::search::{Cause, Conflict};
use super::spec::{Claim, Constraint, Relation};
use super::{MAX_DEVICES, Refusal};
use crate::base::text::{clipped, listed};

const RELEASE: &str = "release a claim that holds one, or wait for that";
const WAIT_FOR_TURN: &str = "wait for your turn";
const ASK_FOR_FEWER: &str = "ask for fewer, or select more widely";

/// The devices that match some requests, by what keeps them from being picked.
#[derive(Default)]
struct Tally<'a> {
    matching: usize,
    free: usize,
    held: usize,
    holders: BTreeSet<&'a str>,
    /// How many are short of a counter or of capacity. They are in `others` too.
    crowded: usize,
    others: BTreeMap<String, usize>,
    kept: RoaringBitmap,
    waiters: Vec<&'a str>,
}

/// Explains why none of the `alternatives` of one request finds enough devices.
pub fn shortage(finder: &mut Finder, alternatives: &[Candidates]) -> Refusal {
    let sentences: Vec<_> = alternatives.iter().map(|candidates| shortage_of(finder, candidates)).collect();
    Refusal::Unavailable(sentences.join(". Or else "))
}

/// Explains why requests that each find enough devices cannot be met.
pub fn conflict(planner: &mut Planner, conflict: &Conflict) -> Refusal {
    let requests: Vec<_> = conflict.requests.iter().map(|request| &planner.requests[*request]).collect();
    let involved: Vec<_> = requests.iter().flat_map(|request| request.open()).collect();
    let count = requests.iter().map(|request| request.fewest_devices()).sum();
    let tally = Tally::of(&mut planner.finder, &involved);

    let who_needs = if requests.len() == 1 { "it needs" } else { "together they need" };
    let need = format!("{who_needs} {}", counted(count));
    let constraints =
        planner.constraints.iter().filter(|it| requests.iter().any(|request| request.is_under(**it)));
    let constraints = listed(constraints.map(|(_, constraint)| named(constraint)));
    let (cause, remedy) = match conflict.cause {
        // The tally cannot tell which devices a constraint has ruled out.
        Cause::Devices if tally.free >= count && !constraints.is_empty() => {
            (format!("{need}, and too few meet {constraints}"), "loosen a constraint, or select more widely")
        }
        Cause::Devices => (need, tally.advice(count)),
        Cause::Constraint { index, most } => {
            let constraint = planner.constraints[index].1;
            let values =
                if constraint.relation == Relation::Match { "the same value" } else { "different values" };
            let cause = format!("{need} with {values} for {}, at most {most} can be had", named(constraint));
            (cause, "loosen the constraint, or ask for fewer")
        }
        Cause::Room { most } => {
            (format!("{need}, the shared counters and capacity allow at most {most}"), "ask for less")
        }
        Cause::Total { name, needed, left } => {
            let name = clipped(planner.offers.name(name));
            (format!("{who_needs} at least {needed} of {name}, only {left} is left"), "ask for less")
        }
        Cause::Combination { placed } => {
            let under = if constraints.is_empty() { constraints } else { format!(" under {constraints}") };
            let cause = format!("{need}, no choice{under} got further than {placed}");
            (cause, "ask for less, or select more widely")
        }
        Cause::Size => {
            let cause =
                format!("{need} with the subrequests that can be met, a claim can have {MAX_DEVICES}");
            (cause, "split it into several")
        }
    };
    let advice = match conflict.cause {
        Cause::Devices if remedy == tally.advice(count) => remedy.to_owned(),
        _ if !tally.kept.is_empty() => format!("{WAIT_FOR_TURN}, or {remedy}"),
        _ if !tally.holders.is_empty() || tally.crowded > 0 => format!("release a claim, or {remedy}"),
        _ => remedy.to_owned(),
    };
    let titles = listed(requests.iter().map(|request| request.title()));
    Refusal::Unavailable(format!("{titles}: {cause}, and this node has {}; {advice}", tally.summary()))
}

/// Explains that an earlier waiter asks for the same as the `claims`.
pub fn behind(claims: &[Claim], waiter: &str) -> Refusal {
    let titles = listed(claims.iter().map(|claim| &claim.title));
    Refusal::Unavailable(format!(
        "{titles}: the devices are kept for {waiter} waiting ahead, which asks for the same; {WAIT_FOR_TURN}"
    ))
}

/// Waiting would repeat the same long search after every change, so this refusal is final.
pub fn out_of_steps(planner: &Planner) -> Refusal {
    let claims: BTreeSet<_> =
        planner.requests.iter().flat_map(|it| it.open()).map(|it| &it.claim.title).collect();
    Refusal::Invalid(format!(
        "{}: the search for devices gave up after {MAX_STEPS} steps, with neither a choice nor proof that there is \
         none; use narrower selectors, or fewer constraints and subrequests",
        listed(claims)
    ))
}

pub fn selectors_out_of_steps(claims: &[Claim]) -> Refusal {
    let titles = listed(claims.iter().map(|claim| &claim.title));
    Refusal::Invalid(format!(
        "{titles}: the selectors took too many steps on this node's devices; simplify them"
    ))
}

fn shortage_of(finder: &mut Finder, candidates: &Candidates) -> String {
    let tally = Tally::of(finder, &[candidates]);
    let need = format!("it needs {}", counted(candidates.count));
    let (mut cause, mut advice) = match tally.matching {
        _ if candidates.count > MAX_DEVICES => {
            (format!("{need}, and a claim can have {MAX_DEVICES}"), "ask for fewer")
        }
        0 => no_match(finder, candidates),
        _ => (format!("{need}, and this node has {}", tally.summary()), tally.advice(candidates.count)),
    };
    let pool_problems = finder.pool_problems(candidates);
    if !pool_problems.is_empty() {
        cause += &format!(", and {}", listed(pool_problems));
        advice = WAIT_FOR_DRIVER;
    }
    if !finder.inventory.malformed.is_empty() {
        cause += &format!(" (skipped as malformed: resourceslice {})", listed(&finder.inventory.malformed));
    }
    format!("{}: {cause}; {advice}", candidates.title())
}

/// Returns why no device matches, and the advice.
fn no_match(finder: &mut Finder, candidates: &Candidates) -> (String, &'static str) {
    let inventory = finder.inventory;
    let mut count_selected = |expressions: &[&String]| {
        let mut selects =
            |number| expressions.iter().all(|it| finder.verdicts.selects(it, number, inventory) == Ok(true));
        inventory.offered.iter().filter(|number| selects(*number)).count()
    };
    let in_class = count_selected(&Vec::from_iter(&candidates.class.selectors));
    let selected = count_selected(&Vec::from_iter(candidates.expressions()));
    let class = format!("deviceclass {}", candidates.alternative.class);
    match (inventory.offered.len() as usize, in_class, selected) {
        (0, ..) => (
            "no resourceslice offers a device on this node".to_owned(),
            "start the driver with the daemon's --node-name, or restart it if the Node was made anew",
        ),
        (all, 0, _) => {
            let drivers: BTreeSet<_> =
                inventory.offered.iter().map(|it| &inventory.entry(it).device.id.driver).collect();
            (
                format!("the {class} selects none of the {} from {}", counted(all), listed(drivers)),
                "check that its driver runs and offers such devices, or name another class",
            )
        }
        (_, _, 0) => (
            format!("its selectors match none of the {} of the {class}", counted(in_class)),
            "compare them with the attributes that `nodeplug get devices CLASS` shows",
        ),
        _ => {
            let amounts = candidates.alternative.terms.capacity.iter();
            let amounts = listed(amounts.map(|(name, amount)| format!("{}={amount}", clipped(name))));
            (
                format!("none of the {} that it selects can give the capacity {amounts}", counted(selected)),
                "compare that with the capacity and its requestPolicy in the resourceslices",
            )
        }
    }
}

impl<'a> Tally<'a> {
    fn of(finder: &mut Finder<'a, '_>, involved: &[&Candidates]) -> Self {
        // A device that one request can use counts as free, even if another cannot.
        let mut states = BTreeMap::new();
        for candidates in involved {
            let terms = &candidates.alternative.terms;
            for number in finder.not_rejected(candidates) {
                if !matches!(states.get(&number), Some(None))
                    && finder.selects(candidates, number) == Ok(true)
                    && let Some(shares) = finder.shares(terms, number)
                {
                    states.insert(number, finder.obstacle(terms, number, &shares));
                }
            }
        }
        let mut tally = Self { matching: states.len(), ..Self::default() };
        for (number, obstacle) in states {
            tally.add(finder, number, obstacle);
        }
        tally.waiters = finder.kept.names(&tally.kept);
        tally
    }

    fn add(&mut self, finder: &Finder<'a, '_>, number: u32, obstacle: Option<Obstacle>) {
        self.crowded += usize::from(matches!(obstacle, Some(Obstacle::Capacity(_) | Obstacle::Counter(_))));
        let state = match obstacle {
            None => return self.free += 1,
            Some(Obstacle::Held) => {
                let holders = finder.holdings.holders(&finder.inventory.entry(number).device.id);
                self.holders.extend(holders.iter().map(|title| &**title));
                return self.held += 1;
            }
            Some(Obstacle::Kept) => return self.kept.extend([number]),
            Some(Obstacle::Unhealthy) => "unhealthy".to_owned(),
            Some(Obstacle::Withheld(why)) => why.to_owned(),
            Some(Obstacle::Tainted(key)) => format!("tainted with {}", clipped(key)),
            Some(Obstacle::Unsupported(field)) => format!("with the unsupported {field}"),
            Some(Obstacle::Capacity(name)) => format!("with too little {} left", clipped(&name)),
            Some(Obstacle::Counter(name)) => format!("short of the shared counter {}", clipped(name)),
        };
        *self.others.entry(state).or_default() += 1;
    }

    fn summary(&self) -> String {
        let mut states = vec![format!("{} free", self.free)];
        if !self.others.is_empty() {
            states.push(listed(self.others.iter().map(|(state, count)| format!("{count} {state}"))));
        }
        if !self.kept.is_empty() {
            states.push(format!("{} kept for {} waiting ahead", self.kept.len(), listed(&self.waiters)));
        }
        if self.held > 0 {
            states.push(format!("{} held by {}", self.held, listed(&self.holders)));
        }
        format!("{} matching ({})", self.matching, states.join(", "))
    }

    fn advice(&self, count: usize) -> &'static str {
        let unheld = self.free + self.kept.len() as usize;
        if self.free < count && unheld >= count {
            WAIT_FOR_TURN
        } else if self.free < count && unheld + self.held + self.crowded >= count {
            RELEASE
        } else if self.free < count && self.matching >= count {
            "look into the devices that cannot be used, or ask for others"
        } else {
            ASK_FOR_FEWER
        }
    }
}

fn named(constraint: &Constraint) -> String {
    format!("the constraint {} {}", constraint.relation, clipped(&constraint.attribute))
}

fn counted(devices: usize) -> String {
    format!("{devices} device{}", if devices == 1 { "" } else { "s" })
}
