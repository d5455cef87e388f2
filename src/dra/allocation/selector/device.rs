//! The variable `device`.

use std::collections::HashMap;

use cel::ExecutionError;
use cel::common::traits::{Container, Indexer, Iterable, Sizer};
use cel::common::types::{CelBool, CelInt, CelMap, CelMapKey, CelString, Type};
use cel::common::value::{CowVal, Val};
use serde_json::Value;

use super::Subject;
use super::library::{Quantity, Semver};

type Boxed = Box<dyn Val>;

pub fn variable(subject: Subject) -> Boxed {
    Box::new(match subject {
        Subject::AnyOf(driver) => map([("driver", string(driver))]),
        Subject::Device(id, device) => map([
            ("driver", string(&id.driver)),
            ("attributes", by_domain(&device["attributes"], &id.driver, attribute)),
            ("capacity", by_domain(&device["capacity"], &id.driver, capacity)),
            ("allowMultipleAllocations", Box::new(CelBool::from(device["allowMultipleAllocations"] == true))),
        ]),
    })
}

/// Of attributes and capacities, without their domains.
pub fn names(subject: Subject<'_>) -> Vec<&str> {
    let Subject::Device(id, device) = subject else { return Vec::new() };
    let maps = ["attributes", "capacity"].into_iter().filter_map(|field| device[field].as_object());
    maps.flatten().map(|(name, _)| split(name, &id.driver).1).collect()
}

fn split<'a>(name: &'a str, driver: &'a str) -> (&'a str, &'a str) {
    name.split_once('/').unwrap_or((driver, name))
}

/// Leaves out what it cannot read, so that only a selector that needs it fails.
fn by_domain(entries: &Value, driver: &str, read: fn(&Value) -> Option<Boxed>) -> Boxed {
    let mut domains = HashMap::<_, Vec<_>>::new();
    for (name, entry) in entries.as_object().into_iter().flatten() {
        let (domain, name) = split(name, driver);
        domains.entry(domain).or_default().extend(read(entry).map(|value| (name, value)));
    }
    let domains = domains.into_iter().map(|(domain, entries)| (domain, Box::new(map(entries)) as Boxed));
    Box::new(Domains(map(domains)))
}

fn attribute(entry: &Value) -> Option<Boxed> {
    entry.as_object()?.iter().find_map(|(kind, value)| -> Option<Boxed> {
        Some(match kind.as_str() {
            "int" => Box::new(CelInt::from(value.as_i64()?)),
            "bool" => Box::new(CelBool::from(value.as_bool()?)),
            "string" => string(value.as_str()?),
            "version" => Box::new(value.as_str()?.parse::<Semver>().ok()?),
            _ => return None,
        })
    })
}

fn capacity(entry: &Value) -> Option<Boxed> {
    Some(Box::new(entry["value"].as_str()?.parse::<Quantity>().ok()?))
}

fn string(text: &str) -> Boxed {
    Box::new(CelString::from(text.to_owned()))
}

fn map<'a>(entries: impl IntoIterator<Item = (&'a str, Boxed)>) -> CelMap<'static> {
    let keyed = entries.into_iter().map(|(key, value)| (CelMapKey::String(key.to_owned().into()), value));
    keyed.collect::<HashMap<_, _>>().into()
}

/// A map in which an unknown domain is an empty map, so that `has()` works on the devices of any driver.
#[derive(Clone, Debug)]
struct Domains(CelMap<'static>);

impl Indexer for Domains {
    fn get<'b, 'v>(&'b self, domain: &dyn Val) -> Result<CowVal<'b, 'v>, ExecutionError>
    where
        Self: 'v,
    {
        match Indexer::get(&self.0, domain) {
            Err(ExecutionError::NoSuchKey(_)) => Ok(CowVal::owned(CelMap::default())),
            found => found,
        }
    }

    fn steal<'v>(self: Box<Self>, domain: &dyn Val) -> Result<Box<dyn Val + 'v>, ExecutionError>
    where
        Self: 'v,
    {
        self.get(domain).map(CowVal::into_owned)
    }
}

impl Val for Domains {
    fn get_type(&self) -> &Type {
        Self::cel_type()
    }

    fn cel_type() -> &'static Type {
        CelMap::cel_type()
    }

    fn as_container(&self) -> Option<&dyn Container> {
        Some(&self.0)
    }

    fn as_indexer<'b, 'v>(&'b self) -> Option<&'b (dyn Indexer + 'v)>
    where
        Self: 'v,
    {
        Some(self)
    }

    fn as_iterable<'b, 'v>(&'b self) -> Option<&'b (dyn Iterable + 'v)>
    where
        Self: 'v,
    {
        Some(&self.0)
    }

    fn as_sizer(&self) -> Option<&dyn Sizer> {
        Some(&self.0)
    }

    fn equals(&self, other: &dyn Val) -> bool {
        // The other side may be of this type too, and only a plain map can be compared with.
        other.equals(&self.0)
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
        Box::new(self.clone())
    }
}
