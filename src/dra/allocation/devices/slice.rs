//! Reads a ResourceSlice into a compact form. Most of each device stays JSON until someone asks for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{NodeSelector, VolumeNodeAffinity};
use k8s_openapi::api::resource::v1::{self as kinds, Counter, DeviceTaint, ResourcePool};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::base::text::clipped;
use crate::dra::allocation::DeviceId;
use crate::dra::allocation::quantity::Quantity;
use crate::dra::allocation::spec::is_set;
use crate::dra::objects::Metadata;
use crate::kube::Node;

/// Fields of a device that cannot make it the wrong one. An attribute of an unknown type counts as missing, and
/// what a device takes of the node's CPUs and memory matters only to pods.
const HARMLESS: [&str; 2] = ["attributes.", "nodeAllocatableResource"];

/// A ResourceSlice.
pub struct Slice {
    name: String,
    pub(super) driver: String,
    /// `None` if the driver or the pool is malformed.
    pub(super) pool: Option<ResourcePool>,
    /// `None` if each device has its own.
    reach: Option<Reach>,
    /// `None` if a device or a counter is malformed.
    pub(super) content: Option<Content>,
}

pub struct Content {
    pub devices: Vec<Arc<Device>>,
    pub counter_sets: Vec<Counters>,
}

/// What a counter set has, or what a device takes of one.
pub struct Counters {
    pub set: String,
    pub amounts: Vec<(String, Quantity)>,
}

pub struct Device {
    pub id: Arc<DeviceId>,
    pub reach: Reach,
    pub is_shared: bool,
    pub has_binding_conditions: bool,
    pub taints: Box<[DeviceTaint]>,
    pub consumes: Box<[Counters]>,
    /// A field that the device or its slice sets, and that the allocator does not support.
    pub unsupported: Option<Box<str>>,
    json: Box<str>,
}

/// The nodes that can use a device.
#[derive(Clone)]
pub enum Reach {
    Node(Arc<str>),
    Selected(Arc<NodeSelector>),
    All,
    /// None of the known fields is set.
    Unknown,
}

/// The fields of a slice's spec that have not been read yet.
#[derive(Default, Deserialize)]
struct Fields<'a>(#[serde(borrow)] BTreeMap<String, &'a RawValue>);

impl<'a> Fields<'a> {
    /// Returns the default for a field that is unset, and `None` for one that is malformed.
    fn take<T: Default + Deserialize<'a>>(&mut self, name: &str) -> Option<T> {
        let json = self.0.remove(name).map_or("null", RawValue::get);
        serde_json::from_str::<Option<T>>(json).ok().map(Option::unwrap_or_default)
    }

    fn first_set(&self) -> Option<&str> {
        let has_value = |json: &RawValue| serde_json::from_str(json.get()).map_or(true, |it| is_set(&it));
        self.0.iter().find(|(_, json)| has_value(json)).map(|(name, _)| name.as_str())
    }
}

impl Slice {
    /// JSON that is not a slice at all is read as a malformed slice, so that refusals can mention it.
    pub fn read(json: &str) -> serde_json::Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct ResourceSlice<'a> {
            metadata: Metadata,
            #[serde(borrow)]
            spec: Fields<'a>,
        }

        let ResourceSlice { metadata, mut spec } = match serde_json::from_str(json) {
            Err(error) if error.is_data() => ResourceSlice::default(),
            slice => slice?,
        };
        let driver: String = spec.take("driver").unwrap_or_default();
        // `k8s_openapi` reads a missing name or count as empty or 0, so those values count as malformed too.
        let is_valid = |pool: &ResourcePool| !pool.name.is_empty() && pool.resource_slice_count > 0;
        let pool = spec.take("pool").filter(|pool| is_valid(pool) && !driver.is_empty());
        let reach = Reach::of(
            spec.take("nodeName").flatten(),
            spec.take("nodeSelector").flatten(),
            spec.take("allNodes"),
        );
        let is_per_device = spec.take("perDeviceNodeSelection") == Some(true);
        let mut slice = Self {
            name: metadata.name,
            driver,
            pool,
            reach: (!is_per_device).then_some(reach),
            content: None,
        };
        slice.content = slice.read_content(spec);
        Ok(slice)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the slice is meant for the node, or might be.
    pub(super) fn reaches(&self, node: &Node) -> bool {
        match (&self.reach, &self.content) {
            (Some(reach), _) => reach.includes(node),
            (None, Some(content)) => content.devices.iter().any(|device| device.reach.includes(node)),
            (None, None) => true,
        }
    }

    /// The devices of another node matter only if they use up counters, so the rest are dropped to save memory.
    pub(super) fn drop_foreign_devices(&mut self, node: &Node) {
        if let (Some(Reach::Node(name)), Some(content)) = (&self.reach, &mut self.content)
            && **name != node.name
        {
            content.devices.retain(|device| !device.consumes.is_empty());
            content.devices.shrink_to_fit();
        }
    }

    fn read_content(&self, mut spec: Fields) -> Option<Content> {
        let devices: Vec<&RawValue> = spec.take("devices")?;
        let sets: Vec<&RawValue> = spec.take("sharedCounters")?;
        // This only names the attribute by which reports group the devices.
        spec.0.remove("partitionTypeAttribute");
        let mut unsupported = spec.first_set().map(str::to_owned);

        let mut counter_sets = Vec::new();
        for json in sets {
            let (set, unknown) = read_noting_unknown::<kinds::CounterSet>(json)?;
            unsupported = unsupported.or(unknown.map(|field| format!("sharedCounters.{field}")));
            counter_sets.push(Counters::read(set.name, set.counters)?);
        }
        // The devices that use these counters are in other slices, and must not be chosen either.
        if unsupported.is_some() && devices.is_empty() && !counter_sets.is_empty() {
            return None;
        }
        let devices = devices.into_iter().map(|json| self.read_device(json, &unsupported).map(Arc::new));
        Some(Content { devices: devices.collect::<Option<_>>()?, counter_sets })
    }

    fn read_device(&self, json: &RawValue, unsupported_in_slice: &Option<String>) -> Option<Device> {
        let (device, unknown) = read_noting_unknown::<kinds::Device>(json)?;
        if device.name.is_empty() {
            return None;
        }
        let mut unsupported = unsupported_in_slice.clone().or(unknown);
        let mut consumes = Vec::new();
        for consumption in device.consumes_counters.into_iter().flatten() {
            if consumption.compatibility_groups.is_some_and(|groups| !groups.is_empty()) {
                unsupported = Some("consumesCounters.compatibilityGroups".to_owned());
            }
            consumes.push(Counters::read(consumption.counter_set, consumption.counters)?);
        }
        let id = DeviceId {
            driver: self.driver.clone(),
            pool: self.pool.as_ref()?.name.clone(),
            device: device.name,
        };
        let own_reach = || Reach::of(device.node_name, device.node_selector, device.all_nodes);
        Some(Device {
            id: Arc::new(id),
            reach: self.reach.clone().unwrap_or_else(own_reach),
            is_shared: device.allow_multiple_allocations == Some(true),
            has_binding_conditions: device.binding_conditions.is_some_and(|it| !it.is_empty()),
            taints: device.taints.unwrap_or_default().into(),
            consumes: consumes.into(),
            unsupported: unsupported.map(|field| clipped(&field).into()),
            json: json.get().into(),
        })
    }
}

impl Device {
    /// Returns all of the device, as its driver has published it.
    pub fn published(&self) -> kinds::Device {
        serde_json::from_str(&self.json).expect("the same text was read as a device before")
    }
}

impl Counters {
    fn read(set: String, counters: BTreeMap<String, Counter>) -> Option<Self> {
        let amounts = counters.into_iter().map(|(name, it)| Some((name, Quantity::parse(&it.value.0)?)));
        Some(Self { set, amounts: amounts.collect::<Option<_>>()? })
    }
}

impl Reach {
    fn of(node_name: Option<String>, selector: Option<NodeSelector>, all_nodes: Option<bool>) -> Self {
        match (node_name, selector, all_nodes) {
            (Some(name), _, _) if !name.is_empty() => Self::Node(name.into()),
            (_, _, Some(true)) => Self::All,
            (_, Some(selector), _) => Self::Selected(Arc::new(selector)),
            _ => Self::Unknown,
        }
    }

    pub fn includes(&self, node: &Node) -> bool {
        match self {
            Self::Node(name) => **name == node.name,
            Self::Selected(selector) => {
                node.meets(&Some(VolumeNodeAffinity { required: Some(NodeSelector::clone(selector)) }))
            }
            Self::All => true,
            Self::Unknown => false,
        }
    }
}

/// Also returns the path of the first field that is set, and that the type does not have.
fn read_noting_unknown<'a, T: Deserialize<'a>>(json: &'a RawValue) -> Option<(T, Option<String>)> {
    let mut unknown = Vec::new();
    let mut parser = serde_json::Deserializer::from_str(json.get());
    let value = serde_ignored::deserialize(&mut parser, |path| unknown.push(path.to_string())).ok()?;
    // `serde_ignored` puts a question mark in a path for each `Option`.
    let mut paths = unknown.into_iter().map(|path| path.replace(".?", ""));
    let matters = |path: &String| {
        let whole: Value = serde_json::from_str(json.get()).unwrap_or_default();
        let field = whole.pointer(&format!("/{}", path.replace('.', "/")));
        field.is_none_or(is_set)
    };
    let is_harmless = |path: &String| HARMLESS.iter().any(|start| path.starts_with(start));
    Some((value, paths.find(|path| !is_harmless(path) && matters(path))))
}
