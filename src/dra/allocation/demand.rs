//! Finds the free devices that suit each request, or says why there are too few.

use std::collections::{BTreeMap, BTreeSet};

use super::Refusal;
use super::inventory::{Inventory, Obstacle};
use super::selector::{Selectors, Subject};
use super::spec::{Amount, Class, Request, check_total};
use crate::base::text::{clipped, listed};

const WAIT_FOR_DRIVER: &str = "wait for the driver to publish the rest, or read its log";

/// Devices are indices into the inventory.
pub struct Demand {
    pub count: usize,
    /// The best comes first.
    pub candidates: Vec<usize>,
    /// These match too, but cannot be picked.
    pub out_of_reach: Vec<usize>,
}

pub struct Survey<'a> {
    inventory: &'a Inventory<'a>,
    selectors: Selectors<'a>,
}

/// An expression, and the title of the class or request that has it.
type Selector<'a> = (&'a str, &'a str);

impl<'a> Survey<'a> {
    pub fn new(inventory: &'a Inventory<'a>) -> Self {
        Self { inventory, selectors: Selectors::default() }
    }

    pub fn demand_of(&mut self, request: &'a Request, class: Option<&'a Class>) -> Result<Demand, Refusal> {
        let of_class =
            class.into_iter().flat_map(|class| class.selectors.iter().map(|it| (*it, &*class.title)));
        let own = request.selectors.iter().map(|it| (*it, &*request.title));
        let selectors: Vec<_> = of_class.chain(own).collect();
        for selector in &selectors {
            self.selectors.compile(selector.0).map_err(|why| invalid(selector, &why.0))?;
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

        let gaps = self.gaps_for(&selectors);
        if request.amount == Amount::All && !gaps.is_empty() {
            let gaps = listed(&gaps);
            return Err(unavailable(format!("it asks for all devices, and {gaps}; {WAIT_FOR_DRIVER}")));
        }
        let is_free = |index: &usize| self.inventory.devices[*index].obstacle.is_none();
        let (candidates, out_of_reach): (Vec<_>, _) = matching.iter().copied().partition(is_free);
        if candidates.len() >= count {
            return Ok(Demand { count, candidates, out_of_reach });
        }
        let (mut causes, step) = match matching.len() {
            0 => self.no_match(class, class_size),
            _ => self.too_few("it needs", count, &matching),
        };
        let step = if gaps.is_empty() { step } else { WAIT_FOR_DRIVER };
        if !gaps.is_empty() {
            causes += &format!(", and {}", listed(&gaps));
        }
        if !self.inventory.malformed.is_empty() {
            causes +=
                &format!(" (skipped as malformed: resourceslice {})", listed(&self.inventory.malformed));
        }
        Err(unavailable(format!("{causes}; {step}")))
    }

    /// For requests that could each be served alone, but not together.
    pub fn contention(&self, rivals: &[(&Request, &Demand)]) -> Refusal {
        let count = rivals.iter().map(|(_, demand)| demand.count).sum();
        let matching = rivals.iter().flat_map(|(_, it)| it.candidates.iter().chain(&it.out_of_reach));
        let matching = Vec::from_iter(matching.copied().collect::<BTreeSet<_>>());
        let (cause, step) = self.too_few("together they need", count, &matching);
        let titles = listed(rivals.iter().map(|(request, _)| &request.title));
        Refusal::Unavailable(format!("{titles}: {cause}; {step}"))
    }

    /// Those of `devices` that pass all selectors. A selector never sees what an earlier one ruled out.
    fn narrow(
        &mut self,
        mut devices: Vec<usize>,
        selectors: &[Selector<'a>],
        amount: Amount,
    ) -> Result<Vec<usize>, Refusal> {
        for selector in selectors {
            for index in std::mem::take(&mut devices) {
                let device = &self.inventory.devices[index];
                match self.selectors.evaluate(selector.0, Subject::Device(&device.id, device.published)) {
                    Ok(true) => devices.push(index),
                    Ok(false) => {}
                    // It is looked at only for the sake of messages.
                    Err(_) if device.obstacle.is_some() && amount != Amount::All => {}
                    Err(why) => {
                        return Err(invalid(selector, &format!("fails on the device {}: {why}", device.id)));
                    }
                }
            }
        }
        Ok(devices)
    }

    /// Leaves out the pools that a selector rules out by their driver alone.
    fn gaps_for(&mut self, selectors: &[Selector<'a>]) -> Vec<&'a str> {
        let mut rules_out = |driver| {
            selectors.iter().any(|it| self.selectors.evaluate(it.0, Subject::AnyOf(driver)) == Ok(false))
        };
        self.inventory.gaps.iter().filter(|gap| !rules_out(gap.driver)).map(|gap| &*gap.reason).collect()
    }

    /// A cause and a next step.
    fn no_match(&self, class: &Class, class_size: usize) -> (String, &'static str) {
        let devices = &self.inventory.devices;
        let drivers: BTreeSet<_> = devices.iter().map(|device| &device.id.driver).collect();
        match (devices.len(), class_size) {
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
        }
    }

    /// A cause and a next step.
    fn too_few(&self, who_needs: &str, count: usize, matching: &[usize]) -> (String, &'static str) {
        let (mut free, mut held, mut holders) = (0, 0, BTreeSet::new());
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
                Some(Obstacle::Uses(field)) => format!("with the unsupported {field}"),
            };
            *others.entry(state).or_default() += 1;
        }
        let mut states = vec![format!("{free} free")];
        states.extend(others.iter().map(|(state, count)| format!("{count} {state}")));
        states.extend((held > 0).then(|| format!("{held} held by {}", listed(holders))));
        let step = match () {
            () if free + held >= count => "release a claim that holds one, or wait for that",
            () if matching.len() >= count => "look into the devices that cannot be used, or ask for others",
            () => "ask for fewer, or select more widely",
        };
        let found = format!("{} matching ({})", matching.len(), states.join(", "));
        (format!("{who_needs} {}, and this node has {found}", counted(count)), step)
    }
}

fn invalid((expression, owner): &Selector, why: &str) -> Refusal {
    let one_line = expression.split_whitespace().collect::<Vec<_>>().join(" ");
    Refusal::Invalid(format!("{owner}: the selector `{}` {why}", clipped(&one_line)))
}

fn counted(devices: usize) -> String {
    format!("{devices} device{}", if devices == 1 { "" } else { "s" })
}
