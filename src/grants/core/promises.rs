//! Whether a request can have its devices now, given those that wait ahead of it. No I/O or clock is used here.
//!
//! A waiting request is promised the free devices that it will need, so later requests cannot starve it. A request
//! that no release could satisfy is promised nothing, so a missing plugin or an absurd count holds nobody up.

use std::collections::{BTreeSet, HashMap};

use super::stock::{Stock, Stocks};
use crate::base::text::{listed, nearest};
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
    pub fn shortage(&self, wants: &Wants, stocks: &Stocks) -> Option<Shortage> {
        let shortages = wants.devices.iter().filter_map(|(resource, want)| {
            Some(Shortage {
                cause: self.cause(resource, want, stocks.get(resource))?,
                resource: resource.clone(),
            })
        });
        shortages
            .min_by_key(|shortage| (shortage.cause != Cause::NoPlugin, shortage.cause == Cause::Choosing))
    }

    fn cause(&self, resource: &str, want: &Want, stock: Option<&Stock>) -> Option<Cause> {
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
    pub fn add(&mut self, wants: &Wants, stocks: &Stocks) {
        let possible = wants.devices.iter().map(|(resource, want)| {
            Some((resource, want, stocks.get(resource).filter(|stock| stock.could_meet(want))?))
        });
        for (resource, want, stock) in possible.collect::<Option<Vec<_>>>().unwrap_or_default() {
            let promise = self.0.entry(resource.clone()).or_default();
            promise.count += want.count;
            promise.ids.extend(want.ids.iter().filter(|id| stock.is_free(id)).cloned());
        }
    }
}

impl Shortage {
    /// `holder` describes a grant, given its name.
    pub fn explain(&self, stocks: &Stocks, holder: impl Fn(&str) -> String) -> String {
        let resource = &self.resource;
        let Some(stock) = stocks.get(resource) else {
            return match nearest(resource, stocks.keys()) {
                Some(other) => format!("there is no resource {resource}; did you mean {other}?"),
                None => format!(
                    "there is no resource {resource}; start its plugin, or see `nodeplug get devices`"
                ),
            };
        };
        match &self.cause {
            Cause::NoPlugin => no_plugin(resource),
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::grants::parse_standing;
    use crate::plugins::devices::Resource;

    #[test]
    fn a_request_gets_what_those_ahead_do_not_need() {
        // Of x/gpu, a is held, b, c and d are free, and e is unhealthy.
        let mut stocks = Stocks::new();
        let stock = stocks.entry("x/gpu".to_owned()).or_default();
        stock.update(Some(Resource::of_letters("abcdE")));
        stock.take("a", "job", false);
        let wants = |text: &str| parse_standing(&format!("g,{text}")).unwrap().1;
        let cases: [(&[&str], &str, &str); 13] = [
            (&[], "device=x/gpu=3", ""),
            (
                &[],
                "device=x/gpu=4",
                "x/gpu has 3 of 5 devices free, with 4 asked for; 1 unhealthy; 1 held by job",
            ),
            (&[], "device=x/gpus", "did you mean x/gpu?"),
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
                promises.add(&wants(waiting), &stocks);
            }
            let got = promises
                .shortage(&wants(request), &stocks)
                .map(|shortage| shortage.explain(&stocks, str::to_owned));
            assert!(
                got.as_ref().map_or(want.is_empty(), |got| !want.is_empty() && got.contains(want)),
                "{request} behind {ahead:?}: {got:?}"
            );
        }
    }
}
