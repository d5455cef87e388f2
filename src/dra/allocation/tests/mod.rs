mod basics;
mod features;
mod hard_cases;
mod waiting;

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::{Value, json};

use super::*;
use crate::dra::ClaimKey;
use crate::dra::objects::AllocationResult;

#[derive(Default)]
struct Node {
    slices: Vec<Value>,
    classes: BTreeMap<String, Value>,
    rules: Vec<Value>,
    held: HashMap<DeviceId, String>,
    unhealthy: HashSet<DeviceId>,
}

impl Node {
    /// A node with the devices `g0`, `g1` and so on from the driver `gpu`. The classes `gpu` and `nic` each select the
    /// driver of the same name.
    fn with_gpus(count: usize) -> Self {
        let class = |name: &str| {
            let selector = json!({"cel": {"expression": format!("device.driver == '{name}'")}});
            (name.to_owned(), json!({"spec": {"selectors": [selector]}}))
        };
        let slices = vec![slice("gpu", 1, 1, (0..count).map(gpu).collect())];
        Self { slices, classes: [class("gpu"), class("nic")].into(), ..Self::default() }
    }

    fn gpu(&mut self, index: usize) -> &mut Value {
        &mut self.slices[0]["spec"]["devices"][index]
    }

    fn allocator(&self) -> Allocator {
        let labels = [("rack".to_owned(), "a".to_owned())].into();
        let mut allocator = Allocator::new(crate::kube::Node { name: "here".into(), labels });
        allocator
            .replace_slices(self.slices.iter().map(|it| Slice::read(&it.to_string()).unwrap()).collect());
        for (name, class) in &self.classes {
            let class = json!({"metadata": {"name": name}, "spec": class["spec"]});
            allocator.put_class(Class::read(&class.to_string()).unwrap());
        }
        for (name, spec) in self.rules.iter().enumerate() {
            let rule = json!({"metadata": {"name": name.to_string()}, "spec": spec});
            allocator.put_taint_rule(TaintRule::read(&rule.to_string()).unwrap());
        }
        for (id, title) in &self.held {
            let result = json!({"driver": id.driver, "pool": id.pool, "device": id.device});
            allocator.set_holding(&id.to_string(), title, &[serde_json::from_value(result).unwrap()]);
        }
        allocator.set_unhealthy(self.unhealthy.clone());
        allocator
    }

    fn allocate(&self, specs: &[Value]) -> Result<Vec<Value>, Refusal> {
        let allocations = allocate(&mut self.allocator(), specs, 0)?;
        Ok(allocations.iter().map(|allocation| json!(allocation)).collect())
    }

    /// Makes a resource claim of each request, and returns the devices that they get, or the refusal.
    fn picks(&self, requests: &[Value]) -> String {
        self.picks_for(&Vec::from_iter(requests.iter().map(claim)))
    }

    fn picks_for(&self, specs: &[Value]) -> String {
        shown(&allocate(&mut self.allocator(), specs, 0))
    }

    #[track_caller]
    fn refuses(&self, requests: &[Value], kind: &str, message: &str) {
        let outcome = self.picks(requests);
        assert!(outcome.starts_with(kind) && outcome.contains(message), "{outcome}");
    }
}

fn allocate(
    allocator: &mut Allocator,
    specs: &[Value],
    place: u64,
) -> Result<Vec<AllocationResult>, Refusal> {
    let claims: Vec<_> =
        ('a'..).zip(specs).map(|(name, spec)| claim_with(&format!("ns/{name}"), spec)).collect();
    allocator.allocate(&Vec::from_iter(&claims), place)
}

/// Allocates a resource claim with one request, and lets the `holder` keep its devices.
fn take(allocator: &mut Allocator, holder: &str, request: &Value, place: u64) -> String {
    let outcome = allocate(allocator, &[claim(request)], place);
    if let Ok(allocations) = &outcome {
        allocator.set_holding(holder, holder, &allocations[0].devices.results);
    }
    shown(&outcome)
}

fn shown(outcome: &Result<Vec<AllocationResult>, Refusal>) -> String {
    let devices = |it: &AllocationResult| Vec::from_iter(it.device_ids().map(|id| id.device)).join(" ");
    match outcome {
        Ok(allocations) => allocations.iter().map(devices).collect::<Vec<_>>().join(" | "),
        Err(Refusal::Invalid(why)) => format!("invalid: {why}"),
        Err(Refusal::Unavailable(why)) => format!("unavailable: {why}"),
    }
}

#[track_caller]
fn mentions(text: String, part: &str) {
    assert!(text.contains(part), "{text}");
}

/// Returns the object with one more field.
fn with(mut object: Value, field: &str, value: Value) -> Value {
    object[field] = value;
    object
}

/// Returns the spec of a resource claim with the requests `r0`, `r1` and so on. A list stands for subrequests.
fn spec(requests: &[Value], constraints: Value) -> Value {
    let subrequest = |(index, it): (usize, &Value)| with(it.clone(), "name", json!(format!("s{index}")));
    let request = |(index, it): (usize, &Value)| match it.as_array() {
        Some(list) => {
            json!({"name": format!("r{index}"), "firstAvailable": Vec::from_iter(list.iter().enumerate().map(subrequest))})
        }
        None => json!({"name": format!("r{index}"), "exactly": it}),
    };
    json!({"devices": {"requests": Vec::from_iter(requests.iter().enumerate().map(request)), "constraints": constraints}})
}

pub fn claim_with(key: &str, spec: &Value) -> ResourceClaim {
    let key = ClaimKey::parse(key).unwrap();
    serde_json::from_value(json!({"metadata": {"namespace": key.namespace, "name": key.name}, "spec": spec}))
        .unwrap()
}

fn id(device: &str) -> DeviceId {
    DeviceId { driver: "gpu".into(), pool: "p".into(), device: device.into() }
}

fn gpu(index: usize) -> Value {
    json!({"name": format!("g{index}"), "attributes": {"index": {"int": index}}})
}

fn slice(driver: &str, generation: i64, count: usize, devices: Vec<Value>) -> Value {
    let name = devices.first().and_then(|device| device["name"].as_str()).unwrap_or_default();
    let name = format!("{driver}-{generation}-{name}");
    let pool = json!({"name": "p", "generation": generation, "resourceSliceCount": count});
    json!({"metadata": {"name": name}, "spec": {"driver": driver, "nodeName": "here", "pool": pool, "devices": devices}})
}

fn claim(exactly: &Value) -> Value {
    json!({"devices": {"requests": [{"name": "r", "exactly": exactly}]}})
}

fn count(count: usize) -> Value {
    json!({"deviceClassName": "gpu", "allocationMode": "ExactCount", "count": count})
}

fn all() -> Value {
    json!({"deviceClassName": "gpu", "allocationMode": "All"})
}

fn one_with(expression: &str) -> Value {
    json!({"deviceClassName": "gpu", "selectors": [{"cel": {"expression": expression}}]})
}

fn one_of(class: &str) -> Value {
    json!({"deviceClassName": class})
}
