//! Describes devices to the search, by giving numbers to their counters, capacities and attribute values.

use std::collections::HashMap;
use std::hash::Hash;

use k8s_openapi::api::resource::v1::Device;

use super::finder::Finder;
use super::quantity::Quantity;
use super::search::{Offer, Supply, Use};
use super::spec::Terms;

/// The numbers that one allocation has given out so far.
#[derive(Default)]
pub struct Offers {
    pub supplies: Vec<Supply>,
    /// Finds a supply by its group and name.
    supply_numbers: Numbers<(usize, usize)>,
    groups: Numbers<Group>,
    names: Numbers<String>,
    values: Numbers<AttributeValue>,
}

#[derive(PartialEq, Eq, Hash)]
enum Group {
    CounterSet(usize),
    SharedDevice(u32),
}

/// Values of different types never match.
#[derive(PartialEq, Eq, Hash)]
enum AttributeValue {
    Int(i64),
    Bool(bool),
    String(String),
    Version(String),
}

/// Numbers its keys from 0, in the order in which it first sees them.
struct Numbers<Key>(HashMap<Key, usize>);

impl<Key> Default for Numbers<Key> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<Key: Hash + Eq> Numbers<Key> {
    fn of(&mut self, key: Key) -> usize {
        let next = self.0.len();
        *self.0.entry(key).or_insert(next)
    }
}

impl Offers {
    /// `attributes` has the index and the attribute of each constraint that applies.
    pub fn make(
        &mut self,
        finder: &Finder,
        terms: &Terms,
        number: u32,
        attributes: &[(usize, &str)],
    ) -> Offer {
        let device = &finder.inventory.entry(number).device;
        let mut offer = Offer { device: number, is_shared: device.is_shared, ..Offer::default() };
        if !attributes.is_empty() {
            let published = device.published();
            for (constraint, attribute) in attributes {
                let values = attribute_values(&published, &device.id.driver, attribute);
                let mut values: Vec<_> = values.into_iter().map(|it| self.values.of(it) as u32).collect();
                values.sort_unstable();
                values.dedup();
                offer.values.push((*constraint, values));
            }
        }
        if terms.is_admin {
            return offer;
        }

        for (index, amount) in finder.counters_needed(number) {
            let counter = &finder.inventory.counters[*index];
            let left = finder.holdings.counter_left(*index, finder.inventory);
            let supply = self.supply(Group::CounterSet(counter.set), &counter.name, left);
            let uses = if device.is_shared { &mut offer.first_uses } else { &mut offer.uses };
            uses.push(Use { supply, amount: *amount });
        }
        for share in finder.shares(terms, number).unwrap_or_default() {
            let supply =
                self.supply(Group::SharedDevice(number), &share.name, finder.capacity_left(number, &share));
            offer.uses.push(Use { supply, amount: share.amount });
        }
        offer
    }

    /// Returns the text of a supply's `name`.
    pub fn name(&self, name: usize) -> &str {
        self.names.0.iter().find(|(_, number)| **number == name).map_or("", |(text, _)| text)
    }

    fn supply(&mut self, group: Group, name: &str, left: Quantity) -> usize {
        let group = self.groups.of(group);
        let name = self.names.of(name.to_owned());
        let number = self.supply_numbers.of((group, name));
        if number == self.supplies.len() {
            self.supplies.push(Supply { left, group, name });
        }
        number
    }
}

/// Returns no value if the device lacks the attribute. A driver may leave its own domain out of a name.
fn attribute_values(device: &Device, driver: &str, name: &str) -> Vec<AttributeValue> {
    let short_name = name.split_once('/').filter(|(domain, _)| *domain == driver).map(|(_, rest)| rest);
    let attribute = device.attributes.as_ref().and_then(|all| all.get(name).or_else(|| all.get(short_name?)));
    let it = attribute.cloned().unwrap_or_default();
    let mut values = Vec::new();
    values.extend(it.ints.into_iter().flatten().chain(it.int).map(AttributeValue::Int));
    values.extend(it.bools.into_iter().flatten().chain(it.bool).map(AttributeValue::Bool));
    values.extend(it.strings.into_iter().flatten().chain(it.string).map(AttributeValue::String));
    values.extend(it.versions.into_iter().flatten().chain(it.version).map(AttributeValue::Version));
    values
}
