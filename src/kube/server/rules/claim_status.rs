//! The rules for the status of a resource claim.

use std::collections::HashSet;

use serde_json::Value;

use super::Context;
use super::claims::{MAX_ITEMS, check_admin_access, check_reference, check_references, request_names};
use super::devices::{
    check_binding_conditions, check_config, check_driver, check_json, check_node_selector, check_pool,
};
use super::part::Part;
use crate::kube::items;
use crate::kube::json::text;
use crate::kube::server::object::remove_fields;

const MAX_CONSUMERS: usize = 256;
const MAX_CONDITIONS: usize = 8;

pub fn check(claim: &Part, context: &Context) {
    let status = claim.field("status");
    if status.is_unchanged() {
        return;
    }
    let allocation = status.field("allocation");
    if allocation.is_set() {
        match allocation.old {
            Some(Value::Object(_)) => allocation.check_unchanged(),
            _ => check_allocation(&allocation, &request_names(&claim.value["spec"]), context),
        }
    }

    let consumers = status.field("reservedFor");
    for consumer in consumers.distinct_items(MAX_CONSUMERS, "uid") {
        for field in ["resource", "name", "uid"] {
            consumer.field(field).is_given();
        }
    }
    let earlier: HashSet<_> = consumers.old.into_iter().flat_map(items).collect();
    let is_being_deleted = claim.field("metadata").field("deletionTimestamp").is_set();
    if consumers.is_set() && !allocation.is_set() {
        consumers.forbidden("a resource claim without an allocation cannot be reserved");
    } else if is_being_deleted && items(consumers.value).iter().any(|consumer| !earlier.contains(consumer)) {
        consumers.forbidden("a resource claim that is being deleted cannot be reserved");
    }
    check_device_statuses(&status.field("devices"), allocation.value);
}

fn check_allocation(allocation: &Part, requests: &HashSet<String>, context: &Context) {
    let devices = allocation.field("devices");
    for result in devices.field("results").items(MAX_ITEMS) {
        check_reference(&result.field("request"), requests);
        check_device_id(&result);
        check_admin_access(&result.field("adminAccess"), context);
        check_binding_conditions(&result);
        let share = result.field("shareID");
        if share.is_set()
            && !uuid::Uuid::try_parse(share.text()).is_ok_and(|it| it.to_string() == share.text())
        {
            share.invalid("it is not a UUID in lower case; make it one");
        }
    }
    // There is room for the configurations of the classes, and for those of the resource claim.
    for config in devices.field("config").items(2 * MAX_ITEMS) {
        let source = config.field("source");
        if source.is_given() {
            source.check_one_of(&["FromClaim", "FromClass"]);
        }
        check_references(&config.field("requests"), requests);
        check_config(&config);
    }
    let selector = allocation.field("nodeSelector");
    if selector.is_set() {
        check_node_selector(&selector);
    }
}

fn check_device_id(holder: &Part) {
    check_driver(&holder.field("driver"));
    check_pool(&holder.field("pool"));
    let device = holder.field("device");
    device.check_dns_label(device.text());
}

fn identity(device: &Value) -> String {
    ["driver", "pool", "device", "shareID"].map(|field| text(&device[field])).join("/")
}

fn allocated_devices(allocation: &Value) -> HashSet<String> {
    items(&allocation["devices"]["results"]).iter().map(identity).collect()
}

/// What drivers have reported about a device goes with its allocation.
pub fn drop_deallocated(status: &mut Value, old_status: &Value) {
    let before = allocated_devices(&old_status["allocation"]);
    let after = allocated_devices(&status["allocation"]);
    if let Some(reports) = status.get_mut("devices").and_then(Value::as_array_mut) {
        reports.retain(|report| after.contains(&identity(report)) || !before.contains(&identity(report)));
        if reports.is_empty() {
            remove_fields(status, &["devices"]);
        }
    }
}

/// Checks what drivers report about their devices.
fn check_device_statuses(statuses: &Part, allocation: &Value) {
    let allocated = allocated_devices(allocation);
    let mut seen = HashSet::new();
    for status in statuses.items(usize::MAX) {
        check_device_id(&status);
        let device = identity(status.value);
        if !allocated.contains(&device) {
            status.invalid("it is not a device of the allocation; remove it");
        }
        if !seen.insert(device.clone()) {
            status.field("deviceID").duplicate(device.trim_end_matches('/'));
        }
        for condition in status.field("conditions").distinct_items(MAX_CONDITIONS, "type") {
            let name = condition.field("type");
            name.check_label_key(name.text());
            condition.field("status").check_one_of(&["True", "False", "Unknown"]);
            check_reason(&condition.field("reason"));
            condition.field("lastTransitionTime").is_given();
        }
        let data = status.field("data");
        if data.is_set() {
            check_json(&data);
        }
    }
}

fn check_reason(reason: &Part) {
    let text = reason.text();
    let is_word = text.starts_with(|first: char| first.is_ascii_alphabetic())
        && text.chars().all(|it| it.is_ascii_alphanumeric() || "_,:".contains(it))
        && !text.ends_with([',', ':']);
    if reason.is_given() && !is_word {
        reason.invalid("it is not one word, such as DeviceReady; make it one");
    }
}
