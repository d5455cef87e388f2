//! Finds the free devices that suit each request, or says why there are too few.

use std::collections::{BTreeMap, BTreeSet};

use super::Refusal;
use super::inventory::{Inventory, Obstacle};
use super::selector::{Selectors, Subject};
use super::spec::{Amount, Class, Request, check_total};
use crate::base::text::{clipped, listed};

const WAIT_FOR_DRIVER: &str = "wait for the driver to publish the rest, or read its log";

/// How many devices a request needs, and which would suit it. Each device is an index into the inventory.
pub struct Demand {
    pub count: usize,
    /// The free devices that match, in order of preference.
    pub candidates: Vec<usize>,
    /// The devices that match, but cannot be picked.
    pub unusable: Vec<usize>,
}

pub struct CandidateFinder<'a> {
    inventory: &'a Inventory<'a>,
    selectors: Selectors<'a>,
}

struct Selector<'a> {
    expression: &'a str,
    /// The title of the class or the request that has the selector.
    owner: &'a str,
}

/// Why a request cannot be met, and what the user can do about it.
struct Shortage {
    cause: String,
    advice: &'static str,
}

impl<'a> CandidateFinder<'a> {
    pub fn new(inventory: &'a Inventory<'a>) -> Self {
        Self { inventory, selectors: Selectors::default() }
    }

    pub fn demand_of(&mut self, request: &'a Request, class: Option<&'a Class>) -> Result<Demand, Refusal> {
        let mut selectors = Vec::new();
        if let Some(class) = class {
            selectors.extend(
                class.selectors.iter().map(|expression| Selector { expression, owner: &class.title }),
            );
        }
        selectors.extend(
            request.selectors.iter().map(|expression| Selector { expression, owner: &request.title }),
        );
        for selector in &selectors {
            self.selectors.compile(selector.expression).map_err(|why| invalid(selector, &why.0))?;
        }
        let unavailable = |why: String| Refusal::Unavailable(format!("{}: {why}", request.title));
        let Some(class) = class else {
            let name = clipped(request.class);
            return Err(unavailable(format!("there is no deviceclass {name}; apply it, or name another")));
        };

        let (of_class, own) = selectors.split_at(class.selectors.len());
        let in_class = self.narrow((0..self.inventory.devices.len()).collect(), of_class, request.amount)?;
        let class_size = in_class.len();
        let matching = self.narrow(in_class, own, request.amount)?;
        let count = match request.amount {
            Amount::Exactly(count) => count,
            Amount::All => matching.len().max(1),
        };
        check_total(count).map_err(|why| Refusal::Invalid(format!("{}: {why}", request.title)))?;

        let pool_problems = self.pool_problems(&selectors);
        if request.amount == Amount::All && !pool_problems.is_empty() {
            let pool_problems = listed(&pool_problems);
            return Err(unavailable(format!(
                "it asks for all devices, and {pool_problems}; {WAIT_FOR_DRIVER}"
            )));
        }
        let is_free = |index: &usize| self.inventory.devices[*index].obstacle.is_none();
        let (candidates, unusable): (Vec<_>, _) = matching.iter().copied().partition(is_free);
        if candidates.len() >= count {
            return Ok(Demand { count, candidates, unusable });
        }
        let Shortage { mut cause, mut advice } = match matching.len() {
            0 => self.no_match(class, class_size),
            _ => self.too_few("it needs", count, &matching),
        };
        if !pool_problems.is_empty() {
            cause += &format!(", and {}", listed(&pool_problems));
            advice = WAIT_FOR_DRIVER;
        }
        if !self.inventory.malformed.is_empty() {
            cause += &format!(" (skipped as malformed: resourceslice {})", listed(&self.inventory.malformed));
        }
        Err(unavailable(format!("{cause}; {advice}")))
    }

    /// Returns the refusal for requests that could each be served alone, but not together.
    pub fn explain_contention(&self, competing: &[(&Request, &Demand)]) -> Refusal {
        let count = competing.iter().map(|(_, demand)| demand.count).sum();
        let matching = competing.iter().flat_map(|(_, it)| it.candidates.iter().chain(&it.unusable));
        let matching = Vec::from_iter(matching.copied().collect::<BTreeSet<_>>());
        let Shortage { cause, advice } = self.too_few("together they need", count, &matching);
        let titles = listed(competing.iter().map(|(request, _)| &request.title));
        Refusal::Unavailable(format!("{titles}: {cause}; {advice}"))
    }

    /// Returns the `devices` that pass all selectors. A selector never sees a device that was ruled out earlier.
    fn narrow(
        &mut self,
        mut devices: Vec<usize>,
        selectors: &[Selector<'a>],
        amount: Amount,
    ) -> Result<Vec<usize>, Refusal> {
        for selector in selectors {
            for index in std::mem::take(&mut devices) {
                let device = &self.inventory.devices[index];
                let subject = Subject::Device(&device.id, device.published);
                match self.selectors.evaluate(selector.expression, subject) {
                    Ok(true) => devices.push(index),
                    Ok(false) => {}
                    // This device cannot be picked, and is evaluated only so that messages can count it.
                    Err(_) if device.obstacle.is_some() && amount != Amount::All => {}
                    Err(why) => {
                        return Err(invalid(selector, &format!("fails on the device {}: {why}", device.id)));
                    }
                }
            }
        }
        Ok(devices)
    }

    /// Returns what is wrong with each incomplete pool, except the pools that a selector rules out by driver alone.
    fn pool_problems(&mut self, selectors: &[Selector<'a>]) -> Vec<&'a str> {
        let mut rules_out = |driver| {
            let subject = Subject::AnyOf(driver);
            selectors
                .iter()
                .any(|selector| self.selectors.evaluate(selector.expression, subject) == Ok(false))
        };
        let relevant = self.inventory.incomplete_pools.iter().filter(|pool| !rules_out(pool.driver));
        relevant.map(|pool| pool.reason.as_str()).collect()
    }

    /// Explains why no device matches. `class_size` is the number of devices that the class selects.
    fn no_match(&self, class: &Class, class_size: usize) -> Shortage {
        let devices = &self.inventory.devices;
        let drivers: BTreeSet<_> = devices.iter().map(|device| &device.id.driver).collect();
        let (cause, advice) = match (devices.len(), class_size) {
            (0, _) => (
                "no resourceslice offers a device on this node".to_owned(),
                "start the driver with the daemon's --node-name, or restart it if the Node was made anew",
            ),
            (all, 0) => (
                format!("the {} selects none of the {} from {}", class.title, counted(all), listed(drivers)),
                "start the driver that it is for, or name another class",
            ),
            _ => (
                format!("its selectors match none of the {} of the {}", counted(class_size), class.title),
                "compare them with the attributes in the resourceslices",
            ),
        };
        Shortage { cause, advice }
    }

    /// Explains why the `matching` devices do not include `count` free ones.
    fn too_few(&self, who_needs: &str, count: usize, matching: &[usize]) -> Shortage {
        let mut free = 0;
        let mut held = 0;
        let mut holders = BTreeSet::new();
        let mut others = BTreeMap::<_, usize>::new();
        for index in matching {
            let state = match self.inventory.devices[*index].obstacle {
                None => {
                    free += 1;
                    continue;
                }
                Some(Obstacle::HeldBy(claim)) => {
                    held += 1;
                    holders.insert(claim);
                    continue;
                }
                Some(Obstacle::Unhealthy) => "unhealthy".to_owned(),
                Some(Obstacle::Tainted(key)) => format!("tainted with {}", clipped(key)),
                Some(Obstacle::Unsupported(field)) => format!("with the unsupported {field}"),
            };
            *others.entry(state).or_default() += 1;
        }
        let mut states = vec![format!("{free} free")];
        states.extend(others.iter().map(|(state, count)| format!("{count} {state}")));
        if held > 0 {
            states.push(format!("{held} held by {}", listed(holders)));
        }
        let advice = if free + held >= count {
            "release a claim that holds one, or wait for that"
        } else if matching.len() >= count {
            "look into the devices that cannot be used, or ask for others"
        } else {
            "ask for fewer, or select more widely"
        };
        let found = format!("{} matching ({})", matching.len(), states.join(", "));
        Shortage { cause: format!("{who_needs} {}, and this node has {found}", counted(count)), advice }
    }
}

fn invalid(selector: &Selector, why: &str) -> Refusal {
    let one_line = selector.expression.split_whitespace().collect::<Vec<_>>().join(" ");
    Refusal::Invalid(format!("{}: the selector `{}` {why}", selector.owner, clipped(&one_line)))
}

fn counted(devices: usize) -> String {
    format!("{devices} device{}", if devices == 1 { "" } else { "s" })
}
