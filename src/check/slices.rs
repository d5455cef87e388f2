//! The rule for the ResourceSlices of a DRA driver.

use std::collections::{BTreeMap, HashSet};
use std::time::Instant;

use k8s_openapi::api::resource::v1::ResourceSlice;
use serde_json::Value;

use super::LOOK_PERIOD;
use super::admission::Admission;
use super::api::ScratchApi;
use super::rules::Violation;
use crate::base::text::listed;
use crate::kube::json::text;
use crate::kube::{ApiPath, items};

pub struct Device {
    pub pool: String,
    pub published: Value,
}

/// Waits until the driver's pools are complete, and returns their devices.
pub fn await_devices(
    driver: &str,
    api: &ScratchApi,
    admission: &Admission,
) -> Result<Vec<Device>, Violation> {
    let began = Instant::now();
    loop {
        let devices = devices_in(&api.list(&ApiPath::of::<ResourceSlice>())?, driver, &api.node);
        if devices.is_ok() || began.elapsed() > admission.timeout || admission.cancel.is_cancelled() {
            return devices.map_err(|violation| api.explain(violation));
        }
        admission.cancel.sleep(LOOK_PERIOD);
    }
}

fn devices_in(slices: &[Value], driver: &str, node: &str) -> Result<Vec<Device>, Violation> {
    let specs = || slices.iter().map(|slice| &slice["spec"]);
    let mut pools = BTreeMap::<_, Vec<_>>::new();
    for spec in specs().filter(|spec| spec["driver"] == driver) {
        pools.entry(text(&spec["pool"]["name"])).or_default().push(spec);
    }
    if pools.is_empty() {
        let others = listed(specs().map(|spec| text(&spec["driver"])));
        let hint = if others.is_empty() { others } else { format!("; there are some of {others}") };
        return Err(Violation(format!("there is no resourceslice of {driver}{hint}")));
    }
    let mut devices = Vec::new();
    for (pool, specs) in pools {
        let published =
            devices_of_pool(specs, node).map_err(|why| Violation(format!("the pool {pool} {why}")))?;
        devices
            .extend(published.into_iter().map(|it| Device { pool: pool.to_owned(), published: it.clone() }));
    }
    if devices.is_empty() {
        Err(Violation("its resourceslices have no device".to_owned()))
    } else {
        Ok(devices)
    }
}

/// These are the faults for which the scheduler passes a pool over. An error completes a sentence about the pool.
fn devices_of_pool<'a>(mut specs: Vec<&'a Value>, node: &str) -> Result<Vec<&'a Value>, Violation> {
    let generation = |spec: &Value| spec["pool"]["generation"].as_i64();
    let newest = specs.iter().map(|spec| generation(spec)).max();
    specs.retain(|spec| Some(generation(spec)) == newest);
    for spec in &specs {
        let expected = &spec["pool"]["resourceSliceCount"];
        if *expected != specs.len() {
            return Err(Violation(format!("has {} of {expected} slices", specs.len())));
        }
        if let Some(other) = spec["nodeName"].as_str().filter(|name| *name != node) {
            return Err(Violation(format!("is for the node {other}, and this is {node}")));
        }
    }

    let devices: Vec<_> = specs.iter().flat_map(|spec| items(&spec["devices"])).collect();
    let counter_sets = specs.iter().flat_map(|spec| items(&spec["sharedCounters"]));
    let counter_sets: BTreeMap<_, _> =
        counter_sets.map(|set| (text(&set["name"]), &set["counters"])).collect();
    let mut names = HashSet::new();
    for device in &devices {
        let name = text(&device["name"]);
        if !names.insert(name) {
            return Err(Violation(format!("has the device {name} twice")));
        }
        for consumption in items(&device["consumesCounters"]) {
            let set = text(&consumption["counterSet"]);
            let mut counters = consumption["counters"].as_object().into_iter().flat_map(|it| it.keys());
            if let Some(counter) =
                counters.find(|it| counter_sets.get(set).is_none_or(|known| known[it].is_null()))
            {
                return Err(Violation(format!(
                    "lacks the counter {set}/{counter}, which the device {name} consumes"
                )));
            }
        }
    }
    Ok(devices)
}
