//! Whether a request can have its devices now, given those that wait ahead of it. No I/O or clock is used here.
//!
//! A waiting request is promised the free devices that it will need, so later requests cannot starve it. A request
//! that no release could satisfy is promised nothing, so a missing plugin or an absurd count holds nobody up.
//!
//! A later request may still take promised devices if that cannot delay the first in line: it ends before the first
//! can start, or leaves enough for it. This is known as EASY backfill. A waiting request that could pass the first in
//! that way is protected too. Otherwise small jobs could starve it for as long as the first in line waits.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::stock::Stock;
use super::supply::Supply;
use crate::base::text::{listed, nearest};
use crate::dra::is_class_name;
use crate::grants::wants::{Want, Wants};
use crate::plugins::devices::no_plugin;
use crate::views::Health;

/// Only so many requests for a resource are tried as firsts, since each costs a look at all time limits.
const MAX_TRIED_AS_FIRST: usize = 8;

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
        first: Option<First>,
    },
    /// There are enough devices, but the plugin is choosing among them for another grant.
    Choosing,
}

/// The first in line for a resource.
#[derive(Clone, Debug, PartialEq)]
pub struct First {
    pub title: Arc<str>,
    /// When the time limits will have freed enough for it, if that is known.
    pub start: Option<Instant>,
    /// How many more devices than it needs will be free by then.
    pub spare: usize,
}

/// What the requests ahead will take of one resource.
#[derive(Default)]
struct Promise {
    requests: usize,
    /// Each ID is of a free device.
    want: Want,
    /// The first in line, and then those that could start ahead of it. It is never empty.
    firsts: Vec<First>,
}

impl First {
    /// Whether a request that ends then would still hold its devices when this one can start.
    fn binds(&self, end: Option<Instant>) -> bool {
        end.zip(self.start).is_none_or(|(end, start)| start < end)
    }
}

impl Promise {
    /// Of those that a request which ends then could delay, the one that leaves least.
    fn strictest(&self, end: Option<Instant>) -> Option<&First> {
        self.firsts.iter().filter(|first| first.binds(end)).min_by_key(|first| first.spare)
    }

    fn binds(&self, end: Option<Instant>) -> bool {
        self.strictest(end).is_some()
    }

    /// Whether `count` devices can be held until `end` without delaying any of the firsts.
    fn lets_pass(&self, count: usize, end: Option<Instant>) -> bool {
        self.strictest(end).is_none_or(|first| count <= first.spare)
    }

    fn take_spare(&mut self, count: usize, end: Option<Instant>) {
        for first in self.firsts.iter_mut().filter(|first| first.binds(end)) {
            first.spare = first.spare.saturating_sub(count);
        }
    }
}

/// By resource.
#[derive(Default)]
pub struct Promises(HashMap<String, Promise>);

impl Promises {
    /// The devices that a request must leave alone. `end` is when its time would be up, if it started now.
    pub fn ids(&self, resource: &str, end: Option<Instant>) -> &BTreeSet<String> {
        static NONE: BTreeSet<String> = BTreeSet::new();
        self.0.get(resource).filter(|promise| promise.binds(end)).map_or(&NONE, |promise| &promise.want.ids)
    }

    /// The most lasting reason, if any, why `wants` cannot be met now.
    pub fn shortage(&self, wants: &Wants, end: Option<Instant>, supply: &Supply) -> Option<Shortage> {
        let shortages = supply.for_plugins(wants).filter_map(|(resource, want)| {
            Some(Shortage {
                cause: self.cause(resource, want, end, supply.stocks().get(resource))?,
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

    fn cause(
        &self,
        resource: &str,
        want: &Want,
        end: Option<Instant>,
        stock: Option<&Stock>,
    ) -> Option<Cause> {
        if stock.is_some() && !want.narrowed.is_empty() {
            return Some(Cause::NotAClass);
        }
        let Some(stock) = stock.filter(|stock| stock.resource().is_some_and(|resource| resource.is_active()))
        else {
            return Some(Cause::NoPlugin);
        };
        let promise = self.0.get(resource).filter(|promise| promise.binds(end));
        let promised = promise.map_or(0, |promise| promise.want.total()).min(stock.free());
        let promised_ids = self.ids(resource, end);
        let first = promise.and_then(|promise| promise.strictest(end));
        let spare = first.map_or(0, |first| first.spare).min(stock.free().saturating_sub(promised_ids.len()));
        if let Some(id) = want.ids.iter().find(|id| !stock.is_free(id) || promised_ids.contains(*id)) {
            Some(Cause::Device(id.clone()))
        } else if (stock.free() - promised).max(spare) < want.total() {
            Some(Cause::TooFew { needed: want.total(), promised, first: first.cloned() })
        } else {
            stock.chooser.as_ref().filter(|_| want.count > 0).map(|_| Cause::Choosing)
        }
    }

    /// Promises devices to a request that goes on waiting, and will hold them for `time`. `as_first` says what it
    /// would need of a resource as the first in line.
    pub fn add(
        &mut self,
        wants: &Wants,
        time: Option<Duration>,
        supply: &Supply,
        as_first: impl Fn(&str, &Want) -> First,
    ) {
        if !supply.could_meet(wants) {
            return;
        }
        for (resource, want) in supply.for_plugins(wants) {
            let Some(stock) = supply.stocks().get(resource) else { continue };
            let promise = self.0.entry(resource.clone()).or_default();
            promise.requests += 1;
            promise.want.count += want.count;
            promise.want.ids.extend(want.ids.iter().filter(|id| stock.is_free(id)).cloned());
            if promise.requests <= MAX_TRIED_AS_FIRST {
                let first = as_first(resource, want);
                let end = first.start.zip(time).map(|(start, time)| start + time);
                if promise.lets_pass(want.total(), end) {
                    promise.take_spare(want.total(), end);
                    promise.firsts.push(first);
                }
            }
        }
    }

    /// For a request that is met ahead of those that wait.
    pub fn note_start(&mut self, wants: &Wants, end: Option<Instant>) {
        for (resource, want) in &wants.devices {
            if let Some(promise) = self.0.get_mut(resource) {
                promise.take_spare(want.total(), end);
            }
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
                    let why = supply.withheld.reason(resource, id);
                    let why = why.as_deref().unwrap_or("promised to a request that waits");
                    format!("device {id} of {resource} is {why}")
                }
                (None, Health::Unhealthy) => {
                    format!("device {id} of {resource} is unhealthy; check its plugin's log")
                }
                (None, _) => {
                    format!("{resource} has no device {id:?}; `nodeplug get devices {resource}` lists them")
                }
            },
            Cause::TooFew { needed, promised, first } => {
                let free = stock.free();
                let capacity = stock.resource().map_or(0, |resource| resource.capacity());
                let mut facts = vec![format!(
                    "{resource} has {free} of {capacity} devices free, with {needed} asked for"
                )];
                if let Some(First { title, .. }) = first.as_ref().filter(|_| *promised > 0) {
                    facts.push(format!("{promised} promised to requests that wait, with {title} first"));
                }
                let withheld = stock.withheld().iter();
                let withheld = listed(
                    withheld
                        .filter_map(|id| Some(format!("{id} is {}", supply.withheld.reason(resource, id)?))),
                );
                if !withheld.is_empty() {
                    facts.push(withheld);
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
                promises.add(&wants(waiting), None, &supply, |_, _| First {
                    title: "it".into(),
                    start: None,
                    spare: 0,
                });
            }
            let got = promises
                .shortage(&wants(request), None, &supply)
                .map(|shortage| shortage.explain(&supply, str::to_owned));
            assert!(
                got.as_ref().map_or(want.is_empty(), |got| !want.is_empty() && got.contains(want)),
                "{request} behind {ahead:?}: {got:?}"
            );
        }
    }
}
