//! Whether a request can have its devices now, given those that wait ahead of it. No I/O or clock is used here.
//!
//! A waiting request is promised the free devices that it will need, so later requests cannot starve it. A request
//! that no release could satisfy is promised nothing, so a missing plugin or an absurd count holds nobody up.

use std::collections::{BTreeSet, HashMap};

use super::stock::Stock;
use super::supply::Supply;
use crate::base::text::{listed, nearest};
use crate::dra::is_class_name;
use crate::grants::wants::{Want, Wants};
use crate::plugins::devices::no_plugin;
use crate::views::Health;

#[derive(Clone, Debug, PartialEq)]
pub struct Shortage {
    pub resource: String,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    NoPlugin,
    /// `--where` was given for a plugin's resource.
    NotAClass,
    /// A device that was asked for by its ID.
    Device(String),
    TooFew {
        needed: usize,
        promised: usize,
    },
    /// There are enough devices, but the plugin is choosing among them for another grant.
    Choosing,
}

/// What the requests ahead will take, by resource. Each ID is of a free device.
#[derive(Default)]
pub struct Promises(HashMap<String, Want>);

impl Promises {
    pub fn ids(&self, resource: &str) -> &BTreeSet<String> {
        static NONE: BTreeSet<String> = BTreeSet::new();
        self.0.get(resource).map_or(&NONE, |promise| &promise.ids)
    }

    /// The most lasting reason, if any, why `wants` cannot be met now.
    pub fn shortage(&self, wants: &Wants, supply: &Supply) -> Option<Shortage> {
        let shortages = supply.for_plugins(wants).filter_map(|(resource, want)| {
            Some(Shortage {
                cause: self.cause(resource, want, supply.stocks().get(resource))?,
                resource: resource.clone(),
            })
        });
        shortages.min_by_key(|shortage| match shortage.cause {
            Cause::NotAClass => 0,
            Cause::NoPlugin => 1,
            Cause::Device(_) | Cause::TooFew { .. } => 2,
            Cause::Choosing => 3,
        })
    }

    fn cause(&self, resource: &str, want: &Want, stock: Option<&Stock>) -> Option<Cause> {
        if stock.is_some() && !want.narrowed.is_empty() {
            return Some(Cause::NotAClass);
        }
        let Some(stock) = stock.filter(|stock| stock.resource().is_some_and(|resource| resource.is_active()))
        else {
            return Some(Cause::NoPlugin);
        };
        let promised = self.0.get(resource).map_or(0, Want::total).min(stock.free());
        if let Some(id) = want.ids.iter().find(|id| !stock.is_free(id) || self.ids(resource).contains(*id)) {
            Some(Cause::Device(id.clone()))
        } else if stock.free() - promised < want.total() {
            Some(Cause::TooFew { needed: want.total(), promised })
        } else {
            stock.chooser.as_ref().filter(|_| want.count > 0).map(|_| Cause::Choosing)
        }
    }

    /// Promises devices to a request that goes on waiting.
    pub fn add(&mut self, wants: &Wants, supply: &Supply) {
        if !supply.could_meet(wants) {
            return;
        }
        for (resource, want) in supply.for_plugins(wants) {
            let Some(stock) = supply.stocks().get(resource) else { continue };
            let promise = self.0.entry(resource.clone()).or_default();
            promise.count += want.count;
            promise.ids.extend(want.ids.iter().filter(|id| stock.is_free(id)).cloned());
        }
    }
}

impl Shortage {
    /// `holder` describes a grant, given its name.
    pub fn explain(&self, supply: &Supply, holder: impl Fn(&str) -> String) -> String {
        let resource = &self.resource;
        let Some(stock) = supply.stocks().get(resource) else { return explain_unknown(resource, supply) };
        match &self.cause {
            Cause::NoPlugin => match supply.classes().resolve(resource) {
                Some(class) => {
                    format!("{}; or ask for the device class {class} by that name", no_plugin(resource))
                }
                None => no_plugin(resource),
            },
            Cause::NotAClass => format!(
                "{resource} is a device plugin's resource, whose devices have no attributes for --where; name a \
                 device class, or choose with --device-id"
            ),
            Cause::Choosing => {
                format!("the plugin of {resource} has yet to answer GetPreferredAllocation; check its log")
            }
            Cause::Device(id) => match (stock.holders().get(id), stock.health(id)) {
                (Some(grant), _) => format!("device {id} of {resource} is held by {}", holder(grant)),
                (None, Health::Healthy) => {
                    format!("device {id} of {resource} is promised to a request that waits")
                }
                (None, Health::Unhealthy) => {
                    format!("device {id} of {resource} is unhealthy; check its plugin's log")
                }
                (None, _) => {
                    format!("{resource} has no device {id:?}; `nodeplug get devices {resource}` lists them")
                }
            },
            Cause::TooFew { needed, promised } => {
                let free = stock.free();
                let capacity = stock.resource().map_or(0, |resource| resource.capacity());
                let mut facts = vec![format!(
                    "{resource} has {free} of {capacity} devices free, with {needed} asked for"
                )];
                if *promised > 0 {
                    facts.push(format!("{promised} promised to requests that wait"));
                }
                if capacity > stock.healthy() {
                    facts.push(format!("{} unhealthy", capacity - stock.healthy()));
                }
                let shares = listed(
                    stock.shares().iter().map(|(grant, share)| format!("{share} held by {}", holder(grant))),
                );
                if !shares.is_empty() {
                    facts.push(shares);
                }
                facts.join("; ")
            }
        }
    }
}

fn explain_unknown(name: &str, supply: &Supply) -> String {
    if supply.classes().resolve(name).is_some() {
        return format!("{name} is a device class, which takes no --device-id; use --device with --where");
    }
    let (kind, advice) = match is_class_name(name) {
        true => ("device class", "make it with `nodeplug apply -f`, or see `nodeplug get deviceclasses`"),
        false => ("resource", "start its plugin, or see `nodeplug get devices`"),
    };
    match nearest(name, supply.stocks().keys().chain(supply.classes().names())) {
        Some(other) => format!("there is no {kind} {name}; did you mean {other}?"),
        None => format!("there is no {kind} {name}; {advice}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dra::ClassNames;
    use crate::grants::parse_standing;
    use crate::plugins::devices::Resource;

    #[test]
    fn a_request_gets_what_those_ahead_do_not_need() {
        // Of x/gpu, a is held, b, c and d are free, and e is unhealthy.
        let mut supply = Supply::default();
        supply.update_resource("x/gpu", Some(Resource::of_letters("abcdE")), None);
        supply.update_classes(ClassNames::of([("fpga", "x/fpga"), ("shadowed", "x/gpu")]));
        supply.stock_mut("x/gpu").take("a", "job", false);
        let wants = |text: &str| parse_standing(&format!("g,{text}")).unwrap().1;
        let cases: [(&[&str], &str, &str); 19] = [
            (&[], "device=x/gpu=3", ""),
            (
                &[],
                "device=x/gpu=4",
                "x/gpu has 3 of 5 devices free, with 4 asked for; 1 unhealthy; 1 held by job",
            ),
            (&[], "device=x/gpus", "did you mean x/gpu?"),
            (&[], "device=fgpa", "did you mean fpga?"),
            (&[], "device=fpga=9,device=x/fpga=9,where=a,device=x/gpu", ""),
            (&[], "device-id=x/fpga=a", "--where"),
            (&[], "device=x/gpu,where=a,device=x/nic", "a device plugin's resource"),
            (&["device=x/gpu=4,device=fpga"], "device=x/gpu=1", "3 promised"),
            (&["device=x/gpu=4,where=a"], "device=x/gpu=3", ""),
            (&[], "device-id=x/gpu=a", "held by job"),
            (&[], "device-id=x/gpu=e", "unhealthy"),
            (&[], "device-id=x/gpu=z", "no device \"z\""),
            (&["device=x/gpu=4"], "device=x/gpu=1", "3 promised"),
            (&["device=x/gpu=4"], "device-id=x/gpu=b", "3 promised"),
            (
                &["device=x/gpu=5", "device=x/gpu=4,device=x/nic", "device-id=x/gpu=e,device=x/gpu"],
                "device=x/gpu=3",
                "",
            ),
            (&["device-id=x/gpu=a"], "device=x/gpu=3", ""),
            (&["device-id=x/gpu=a,device=x/gpu=1"], "device=x/gpu=3", "1 promised"),
            (&["device-id=x/gpu=a,device-id=x/gpu=b"], "device=x/gpu=2", ""),
            (&["device-id=x/gpu=a,device-id=x/gpu=b"], "device-id=x/gpu=b", "is promised"),
        ];
        for (ahead, request, want) in cases {
            let mut promises = Promises::default();
            for waiting in ahead {
                promises.add(&wants(waiting), &supply);
            }
            let got = promises
                .shortage(&wants(request), &supply)
                .map(|shortage| shortage.explain(&supply, str::to_owned));
            assert!(
                got.as_ref().map_or(want.is_empty(), |got| !want.is_empty() && got.contains(want)),
                "{request} behind {ahead:?}: {got:?}"
            );
        }
    }
}
