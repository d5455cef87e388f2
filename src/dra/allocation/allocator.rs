//! What the allocator knows about the cluster. One thread owns it, and feeds it from watches.

use std::collections::{BTreeMap, HashMap, HashSet};

use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;
use serde::Deserialize;

use super::{DeviceId, NodeState, Refusal};
use crate::dra::objects::{AllocationResult, DeviceClass, Metadata, ResourceClaim, ResourceSlice};
use crate::kube::Node;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Named {
    metadata: Metadata,
}

/// A ResourceSlice.
pub struct Slice(ResourceSlice);

impl Slice {
    pub fn read(json: &str) -> serde_json::Result<Self> {
        ResourceSlice::read(json).map(Self)
    }

    pub fn name(&self) -> &str {
        &self.0.metadata.name
    }
}

/// A DeviceClass.
pub struct Class(String, DeviceClass);

impl Class {
    pub fn read(json: &str) -> serde_json::Result<Self> {
        Ok(Self(serde_json::from_str::<Named>(json)?.metadata.name, serde_json::from_str(json)?))
    }

    pub fn name(&self) -> &str {
        &self.0
    }
}

/// A DeviceTaintRule.
pub struct TaintRule(String);

impl TaintRule {
    pub fn read(json: &str) -> serde_json::Result<Self> {
        Ok(Self(serde_json::from_str::<Named>(json)?.metadata.name))
    }

    pub fn name(&self) -> &str {
        &self.0
    }
}

#[derive(Default)]
pub struct Allocator {
    node: Node,
    slices: Vec<ResourceSlice>,
    classes: BTreeMap<String, DeviceClass>,
    taint_rules: HashMap<String, TaintRule>,
    holdings: HashMap<String, (String, Vec<DeviceId>)>,
    unhealthy: HashSet<DeviceId>,
    waiters: BTreeMap<u64, (String, Vec<ResourceClaim>)>,
}

impl Allocator {
    pub fn new(node: Node) -> Self {
        Self { node, ..Self::default() }
    }

    pub fn set_node(&mut self, node: Node) {
        self.node = node;
    }

    pub fn put_slice(&mut self, slice: Slice) {
        self.remove_slice(slice.name());
        self.slices.push(slice.0);
    }

    pub fn remove_slice(&mut self, name: &str) {
        self.slices.retain(|slice| slice.metadata.name != name);
    }

    pub fn replace_slices(&mut self, slices: Vec<Slice>) {
        self.slices = slices.into_iter().map(|slice| slice.0).collect();
    }

    pub fn put_class(&mut self, class: Class) {
        self.classes.insert(class.0, class.1);
    }

    pub fn remove_class(&mut self, name: &str) {
        self.classes.remove(name);
    }

    pub fn replace_classes(&mut self, classes: Vec<Class>) {
        self.classes = classes.into_iter().map(|class| (class.0, class.1)).collect();
    }

    pub fn put_taint_rule(&mut self, rule: TaintRule) {
        self.taint_rules.insert(rule.0.clone(), rule);
    }

    pub fn remove_taint_rule(&mut self, name: &str) {
        self.taint_rules.remove(name);
    }

    pub fn replace_taint_rules(&mut self, rules: Vec<TaintRule>) {
        self.taint_rules = rules.into_iter().map(|rule| (rule.0.clone(), rule)).collect();
    }

    /// `holder` is the UID of a resource claim, and `title` is its `namespace/name`.
    pub fn set_holding(&mut self, holder: &str, title: &str, results: &[DeviceRequestAllocationResult]) {
        let taken = results.iter().filter(|result| result.admin_access != Some(true));
        let devices = taken.map(|result| DeviceId {
            driver: result.driver.clone(),
            pool: result.pool.clone(),
            device: result.device.clone(),
        });
        self.holdings.insert(holder.to_owned(), (title.to_owned(), devices.collect()));
    }

    pub fn remove_holding(&mut self, holder: &str) {
        self.holdings.remove(holder);
    }

    pub fn set_unhealthy(&mut self, devices: HashSet<DeviceId>) {
        self.unhealthy = devices;
    }

    pub fn add_waiter(&mut self, place: u64, name: &str, claims: Vec<ResourceClaim>) {
        self.waiters.insert(place, (name.to_owned(), claims));
    }

    pub fn remove_waiter(&mut self, place: u64) {
        self.waiters.remove(&place);
    }

    /// Returns the `status.allocation` for each resource claim. It books nothing.
    pub fn allocate(
        &mut self,
        claims: &[&ResourceClaim],
        _place: u64,
    ) -> Result<Vec<AllocationResult>, Refusal> {
        let mut held = HashMap::new();
        for (title, devices) in self.holdings.values() {
            held.extend(devices.iter().map(|device| (device.clone(), title.clone())));
        }
        let node = NodeState {
            name: &self.node.name,
            slices: &self.slices,
            classes: &self.classes,
            held: &held,
            unhealthy: &self.unhealthy,
        };
        super::allocate(claims, &node)
    }
}
