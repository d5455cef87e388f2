//! The rules for ResourceSlices and DeviceTaintRules.

use super::devices::{
    check_attribute_name, check_binding_conditions, check_driver, check_node_selector, check_pool,
    check_taint,
};
use super::part::Part;
use crate::kube::items;

const MAX_DEVICES: usize = 128;
/// The limit for a slice in which a device has taints or consumes counters.
const MAX_ADVANCED_DEVICES: usize = 64;
const MAX_ATTRIBUTES_AND_CAPACITIES: usize = 32;
const MAX_ATTRIBUTE_VALUES: usize = 48;
const MAX_ATTRIBUTE_BYTES: usize = 64;
const MAX_TAINTS: usize = 16;
const MAX_COUNTER_SETS: usize = 8;
const MAX_CONSUMED_SETS: usize = 2;
const MAX_COUNTERS: usize = 32;
const MAX_VALID_VALUES: usize = 10;
/// The ways in which a device can say which nodes reach it.
const NODE_FIELDS: [&str; 3] = ["nodeName", "nodeSelector", "allNodes"];

pub fn check_slice(spec: &Part) {
    let pool = spec.field("pool");
    check_driver(&spec.field("driver"));
    check_pool(&pool.field("name"));
    for fixed in [spec.field("driver"), pool.field("name"), spec.field("nodeName")] {
        fixed.check_unchanged();
    }
    if pool.field("resourceSliceCount").number() <= 0 {
        pool.field("resourceSliceCount").invalid("it must be above 0");
    }
    if pool.field("generation").number() < 0 {
        pool.field("generation").invalid("it must not be negative");
    }
    check_nodes(spec, &[&NODE_FIELDS[..], &["perDeviceNodeSelection"]].concat());

    let devices = spec.field("devices");
    let is_advanced =
        items(devices.value).iter().any(|it| it["taints"].is_array() || it["consumesCounters"].is_array());
    for device in devices.distinct_items(if is_advanced { MAX_ADVANCED_DEVICES } else { MAX_DEVICES }, "name")
    {
        check_device(&device);
        if spec.value["perDeviceNodeSelection"] == true {
            check_nodes(&device, &NODE_FIELDS);
        } else if NODE_FIELDS.iter().any(|name| device.field(name).is_set()) {
            device.invalid("it selects nodes; set perDeviceNodeSelection on the slice");
        }
    }
    for set in spec.field("sharedCounters").distinct_items(MAX_COUNTER_SETS, "name") {
        check_counters(&set, "name");
    }
}

pub fn check_taint_rule(spec: &Part) {
    check_taint(&spec.field("taint"));
    let selector = spec.field("deviceSelector");
    let [driver, pool, device] = ["driver", "pool", "device"].map(|name| selector.field(name));
    if driver.is_set() {
        check_driver(&driver);
    }
    if pool.is_set() {
        check_pool(&pool);
    }
    if device.is_set() {
        device.check_dns_label(device.text());
    }
    for obsolete in ["deviceClassName", "selectors"].map(|name| selector.field(name)) {
        if obsolete.is_set() {
            obsolete.forbidden("Kubernetes 1.35 has removed it; select by driver, pool and device");
        }
    }
}

/// Checks that a slice or a device has exactly one of these `fields`, which say which nodes reach it.
fn check_nodes(holder: &Part, fields: &[&str]) {
    let mut count = 0;
    for name in fields {
        let part = holder.field(name);
        if *part.value == false || *part.value == "" {
            part.invalid("it must be set to something, or left out");
        } else if part.is_set() {
            count += 1;
        }
    }
    match count {
        0 => holder.required(&format!("set one of {}", fields.join(", "))),
        1 => {}
        _ => holder.invalid(&format!("only one of {} may be set", fields.join(", "))),
    }
    let name = holder.field("nodeName");
    if !name.text().is_empty() {
        name.check_dns_name(name.text());
    }
    let selector = holder.field("nodeSelector");
    if selector.is_set() {
        check_node_selector(&selector);
        let terms = selector.field("nodeSelectorTerms");
        if terms.len() != 1 {
            terms.invalid("it must have exactly one term");
        }
    }
}

fn check_device(device: &Part) {
    let name = device.field("name");
    name.check_dns_label(name.text());
    let attributes = device.field("attributes");
    let capacities = device.field("capacity");
    if attributes.len() + capacities.len() > MAX_ATTRIBUTES_AND_CAPACITIES {
        return device.invalid(&format!(
            "it may have {MAX_ATTRIBUTES_AND_CAPACITIES} attributes and capacities together"
        ));
    }
    for (name, attribute) in attributes.entries() {
        check_attribute_name(&attribute, name);
        check_attribute(&attribute);
    }
    for (name, capacity) in capacities.entries() {
        check_attribute_name(&capacity, name);
        let policy = capacity.field("requestPolicy");
        if policy.is_set() && device.value["allowMultipleAllocations"] != true {
            policy.forbidden("it needs allowMultipleAllocations; set that");
        } else if policy.is_set() {
            check_policy(&policy, &capacity.field("value"));
        }
    }
    for taint in device.field("taints").items(MAX_TAINTS) {
        check_taint(&taint);
    }
    for consumption in device.field("consumesCounters").distinct_items(MAX_CONSUMED_SETS, "counterSet") {
        check_counters(&consumption, "counterSet");
    }
    check_binding_conditions(device);
}

fn check_attribute(attribute: &Part) {
    match attribute.len() {
        0 => attribute.required("give an int, a bool, a string or a version"),
        1 => {}
        _ => attribute.invalid("it has values of several types; keep one"),
    }
    let values = |one, many| {
        let mut values = attribute.field(many).items(MAX_ATTRIBUTE_VALUES);
        values.extend(Some(attribute.field(one)).filter(Part::is_set));
        values
    };
    let versions = values("version", "versions");
    for value in values("string", "strings").iter().chain(&versions) {
        if value.text().len() > MAX_ATTRIBUTE_BYTES {
            value.too_long(MAX_ATTRIBUTE_BYTES);
        }
    }
    for version in versions.iter().filter(|version| semver::Version::parse(version.text()).is_err()) {
        version.invalid("it is not a semantic version; write it like 1.2.3");
    }
    for list in ["ints", "bools"] {
        attribute.field(list).has_at_most(MAX_ATTRIBUTE_VALUES);
    }
}

/// Checks which amounts of the capacity `total` a request may have.
fn check_policy(policy: &Part, total: &Part) {
    let [default, values, range] = ["default", "validValues", "validRange"].map(|name| policy.field(name));
    if values.is_set() && range.is_set() {
        return policy.forbidden("it has both validValues and validRange; remove one");
    }
    let check_amount = |amount: &Part| {
        if amount.is_set() && amount.size().is_none_or(|size| Some(size) > total.size()) {
            amount.invalid("it must be from 0 to the capacity");
        }
    };
    let listed = values.items(MAX_VALID_VALUES);
    listed.iter().for_each(check_amount);
    for pair in listed.windows(2).filter(|pair| pair[0].size() >= pair[1].size()) {
        pair[1].invalid("it is not above the one before; sort them");
    }
    if values.is_set() && listed.iter().all(|value| value.size() != default.size()) {
        values.invalid("the default is not among them; add it");
    }
    if range.is_set() {
        let [min, max, step] = ["min", "max", "step"].map(|name| range.field(name));
        min.is_given();
        [&min, &max, &step].into_iter().for_each(check_amount);
        if *step.value == "0" {
            step.invalid("it must be above 0");
        }
        if default.size() < min.size() || (max.is_set() && default.size() > max.size()) {
            default.invalid("it is outside validRange; move it there");
        }
    }
}

/// Checks a set of counters, or what a device consumes of one. The field `name` says which set it is.
fn check_counters(set: &Part, name: &str) {
    let name = set.field(name);
    if name.is_given() {
        name.check_dns_label(name.text());
    }
    let counters = set.field("counters");
    if !counters.is_set() {
        counters.required("give at least one");
    } else if counters.has_at_most(MAX_COUNTERS) {
        for (name, counter) in counters.entries() {
            counter.check_dns_label(name);
        }
    }
}
