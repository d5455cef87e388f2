//! The CEL variable `device`.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::OnceLock;

use cel::ExecutionError;
use cel::common::traits::{Container, Indexer, Iterable, Sizer};
use cel::common::types::{CelBool, CelInt, CelList, CelMap, CelMapKey, CelString, Type};
use cel::common::value::{CowVal, Val};
use k8s_openapi::api::resource::v1::{DeviceAttribute, DeviceCapacity};

use super::Subject;
use super::library::{Quantity, Semver};

pub const NAME: &str = "device";
pub const TYPE_NAME: &str = "kubernetes.DRADevice";
pub const FIELDS: [&str; 4] = ["driver", "attributes", "capacity", "allowMultipleAllocations"];

type Boxed = Box<dyn Val>;

/// Builds each field when it is first read, since most selectors read only one or two.
pub struct Variable<'a> {
    subject: Subject<'a>,
    fields: [OnceLock<Option<Boxed>>; FIELDS.len()],
}

impl<'a> Variable<'a> {
    pub fn new(subject: Subject<'a>) -> Self {
        Self { subject, fields: Default::default() }
    }

    fn build(&self, field: &str) -> Option<Boxed> {
        let (id, device) = match self.subject {
            Subject::Device(id, device) => (id, device),
            Subject::AnyOf(driver) => return (field == "driver").then(|| string(driver)),
        };
        Some(match field {
            "driver" => string(&id.driver),
            "attributes" => by_domain(&device.attributes, &id.driver, attribute),
            "capacity" => by_domain(&device.capacity, &id.driver, capacity),
            _ => Box::new(CelBool::from(device.allow_multiple_allocations == Some(true))),
        })
    }
}

impl fmt::Debug for Variable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAME)
    }
}

impl Indexer for Variable<'_> {
    fn get<'b, 'v>(&'b self, field: &dyn Val) -> Result<CowVal<'b, 'v>, ExecutionError>
    where
        Self: 'v,
    {
        let field = field.downcast_ref::<CelString>().map_or("", CelString::inner);
        let index =
            FIELDS.iter().position(|it| *it == field).ok_or_else(|| ExecutionError::no_such_key(field))?;
        match self.fields[index].get_or_init(|| self.build(field)) {
            Some(value) => Ok(CowVal::Borrowed(value.as_ref())),
            // With `NoSuchKey`, `has()` and `.?` would take a field that is not known for one that is absent.
            None => Err(ExecutionError::function_error(field, "only the driver of the device is known")),
        }
    }

    fn steal<'v>(self: Box<Self>, field: &dyn Val) -> Result<Box<dyn Val + 'v>, ExecutionError>
    where
        Self: 'v,
    {
        self.get(field).map(CowVal::into_owned)
    }
}

impl Val for Variable<'_> {
    fn get_type(&self) -> &Type {
        Self::cel_type()
    }

    fn cel_type() -> &'static Type {
        static TYPE: Type = Type::new_unspecified_type(TYPE_NAME);
        &TYPE
    }

    fn as_indexer<'b, 'v>(&'b self) -> Option<&'b (dyn Indexer + 'v)>
    where
        Self: 'v,
    {
        Some(self)
    }

    fn equals(&self, other: &dyn Val) -> bool {
        // An expression sees only one device.
        other.get_type() == self.get_type()
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v>
    where
        Self: 'v,
    {
        Box::new(Self::new(self.subject))
    }
}

/// Returns the names of the device's attributes and capacities, without their domains.
pub fn names(subject: Subject<'_>) -> Vec<&str> {
    let Subject::Device(id, device) = subject else { return Vec::new() };
    let attributes = device.attributes.iter().flat_map(BTreeMap::keys);
    let capacities = device.capacity.iter().flat_map(BTreeMap::keys);
    attributes.chain(capacities).map(|name| split(name, &id.driver).1).collect()
}

/// Splits `DOMAIN/NAME`. A name without a domain is in the domain of the driver.
fn split<'a>(name: &'a str, driver: &'a str) -> (&'a str, &'a str) {
    name.split_once('/').unwrap_or((driver, name))
}

/// Groups the entries by domain. An entry that cannot be read is left out, so that only the selectors that need that
/// entry fail.
fn by_domain<T>(entries: &Option<BTreeMap<String, T>>, driver: &str, read: fn(&T) -> Option<Boxed>) -> Boxed {
    let mut domains = HashMap::<_, Vec<_>>::new();
    for (name, entry) in entries.iter().flatten() {
        let (domain, name) = split(name, driver);
        domains.entry(domain).or_default().extend(read(entry).map(|value| (name, value)));
    }
    let domains = domains.into_iter().map(|(domain, entries)| (domain, Box::new(map(entries)) as Boxed));
    Box::new(Domains(map(domains)))
}

fn attribute(entry: &DeviceAttribute) -> Option<Boxed> {
    match entry {
        DeviceAttribute { int: Some(number), .. } => Some(Box::new(CelInt::from(*number))),
        DeviceAttribute { bool: Some(flag), .. } => Some(Box::new(CelBool::from(*flag))),
        DeviceAttribute { string: Some(text), .. } => Some(string(text)),
        DeviceAttribute { version: Some(text), .. } => version(text),
        DeviceAttribute { ints: Some(numbers), .. } => list(numbers, |it| Some(Box::new(CelInt::from(*it)))),
        DeviceAttribute { bools: Some(flags), .. } => list(flags, |it| Some(Box::new(CelBool::from(*it)))),
        DeviceAttribute { strings: Some(texts), .. } => list(texts, |it| Some(string(it))),
        DeviceAttribute { versions: Some(texts), .. } => list(texts, |it| version(it)),
        _ => None,
    }
}

fn list<T>(values: &[T], read: fn(&T) -> Option<Boxed>) -> Option<Boxed> {
    let values: Vec<_> = values.iter().map(read).collect::<Option<_>>()?;
    Some(Box::new(CelList::from(values)))
}

fn version(text: &str) -> Option<Boxed> {
    Some(Box::new(text.parse::<Semver>().ok()?))
}

fn capacity(entry: &DeviceCapacity) -> Option<Boxed> {
    Some(Box::new(entry.value.0.parse::<Quantity>().ok()?))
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
        // The sides are swapped because `other` may be a `Domains` too, which a plain map cannot compare itself with.
        other.equals(&self.0)
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
        Box::new(self.clone())
    }
}
