//! Checks allocations against the rules of the API. It shares no code with the allocator, and searches for nothing.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::cases::Case;
use crate::support::items;

/// A device, with the spec of the slice that lists it.
#[derive(Clone, Copy)]
struct Device<'a> {
    slice: &'a Value,
    json: &'a Value,
}

#[derive(Debug, thiserror::Error)]
#[error("two devices under a distinctAttribute have the same value")]
pub struct RepeatedValue;

/// `allocations` has one entry for each resource claim of the case.
pub fn check(case: &Case, allocations: &[Value]) -> Result<()> {
    ensure!(allocations.len() == case.claims.len(), "a resource claim has no allocation");
    for (claim, allocation) in case.claims.iter().zip(allocations) {
        let chosen = check_requests(case, claim, allocation)?;
        check_constraints(case, claim, allocation)?;
        check_config(case, claim, allocation, &chosen)?;
        check_node_selector(case, allocation)?;
    }
    let earlier = of_kind(case, "ResourceClaim").map(|claim| &claim["status"]["allocation"]);
    check_nothing_is_given_twice(case, &Vec::from_iter(earlier.chain(allocations).flat_map(results)))
}

/// This is apart from [`check`], because the scheduler of Kubernetes 1.34 does not copy them.
pub fn check_tolerations_are_copied(case: &Case, allocations: &[Value]) -> Result<()> {
    for (claim, allocation) in case.claims.iter().zip(allocations) {
        for (name, request) in check_requests(case, claim, allocation)? {
            let mut own = results(allocation).iter().filter(|result| result["request"] == name);
            ensure!(
                own.all(|result| result["tolerations"] == request["tolerations"]),
                "{name} lacks its tolerations"
            );
        }
    }
    Ok(())
}

pub fn only_node(name: &str) -> Value {
    json!({ "nodeSelectorTerms": [{ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": [name] }] }] })
}

/// Returns the name and the body of each request, or of its chosen subrequest.
fn check_requests<'a>(case: &Case, claim: &'a Value, allocation: &Value) -> Result<Vec<(String, &'a Value)>> {
    let mut chosen = Vec::new();
    let mut explained = 0;
    for request in items(&claim["spec"]["devices"]["requests"]) {
        let name = text(&request["name"]);
        let subrequests = items(&request["firstAvailable"]).iter();
        let mut ways: Vec<_> = subrequests.map(|it| (format!("{name}/{}", text(&it["name"])), it)).collect();
        ways.extend(request.get("exactly").map(|exactly| (name.to_owned(), exactly)));
        ways.retain(|(name, _)| results(allocation).iter().any(|result| result["request"] == *name));
        ensure!(ways.len() == 1, "{name} is met in {} ways", ways.len());

        let (name, body) = ways.remove(0);
        let own: Vec<_> = results(allocation).iter().filter(|result| result["request"] == name).collect();
        let suiting = devices(case).filter(|device| suits(case, body, *device)).count();
        let count = body["count"].as_u64().map_or(suiting, |count| count as usize);
        let different = BTreeSet::from_iter(own.iter().map(|result| text(&result["device"])));
        ensure!(own.len() == count && different.len() == count, "{name} does not have {count} devices");
        for result in own {
            check_result(case, body, result).with_context(|| result.to_string())?;
        }
        explained += count;
        chosen.push((name, body));
    }
    ensure!(explained == results(allocation).len(), "a result belongs to no request");

    let exclusive = results(allocation).iter().filter(|result| result["shareID"].is_null());
    let different = BTreeSet::from_iter(exclusive.clone().map(|result| text(&result["device"])));
    ensure!(different.len() == exclusive.count(), "the resource claim has a device twice");
    Ok(chosen)
}

fn check_result(case: &Case, request: &Value, result: &Value) -> Result<()> {
    let device = device_of(case, result).context("there is no such device")?;
    ensure!(suits(case, request, device), "the device does not suit the request");
    let rules = of_kind(case, "DeviceTaintRule").map(|rule| &rule["spec"]);
    let from_rules =
        rules.filter(|rule| is_hit(case, &rule["deviceSelector"], device)).map(|rule| &rule["taint"]);
    for taint in items(&device.json["taints"]).iter().chain(from_rules) {
        let tolerates = |it: &Value| {
            ["key", "value", "effect"].iter().all(|key| it[key].is_null() || it[key] == taint[key])
        };
        ensure!(items(&request["tolerations"]).iter().any(tolerates), "{taint} is not tolerated");
    }
    for (field, source) in [
        ("adminAccess", request),
        ("bindingConditions", device.json),
        ("bindingFailureConditions", device.json),
    ] {
        ensure!(result[field] == source[field], "{field} is not copied");
    }
    let is_shared = device.json["allowMultipleAllocations"] == true;
    ensure!(result["shareID"].is_string() == is_shared, "only a share has a shareID");
    let consumed = result["consumedCapacity"].get("bandwidth").map(number);
    ensure!(
        consumed == bandwidth_for(request, device).filter(|_| is_shared),
        "the consumed capacity is wrong"
    );
    Ok(())
}

fn check_constraints(case: &Case, claim: &Value, allocation: &Value) -> Result<()> {
    for constraint in items(&claim["spec"]["devices"]["constraints"]) {
        let name = text(constraint.get("matchAttribute").unwrap_or(&constraint["distinctAttribute"]));
        let mut values = Vec::new();
        for result in results(allocation).iter().filter(|it| covers(constraint, text(&it["request"]))) {
            let attributes = &device_of(case, result).unwrap().json["attributes"];
            let value = attributes.get(name).or(attributes.get(name.split_once('/').unwrap().1));
            values.push(value.with_context(|| format!("{result} lacks {name}"))?.to_string());
        }
        let different = BTreeSet::from_iter(&values).len();
        if constraint["matchAttribute"].is_string() {
            ensure!(different <= 1, "{constraint} does not hold");
        } else {
            ensure!(different == values.len(), RepeatedValue);
        }
    }
    Ok(())
}

/// Each request must get the config of its class, and then that of the resource claim.
fn check_config(case: &Case, claim: &Value, allocation: &Value, chosen: &[(String, &Value)]) -> Result<()> {
    let given = items(&allocation["devices"]["config"]);
    for (name, request) in chosen {
        let of_class = items(&class(case, &request["deviceClassName"])["config"]);
        let written = of_class.iter().chain(items(&claim["spec"]["devices"]["config"]));
        let expected = written.filter(|config| covers(config, name)).map(|config| &config["opaque"]);
        let got = given.iter().filter(|config| covers(config, name)).map(|config| &config["opaque"]);
        // The scheduler repeats an entry for each request that it names.
        let mut got = Vec::from_iter(got);
        got.dedup();
        ensure!(got.into_iter().eq(expected), "{name} has the wrong config");
    }
    let is_used =
        |config: &Value| config["requests"].is_null() || chosen.iter().any(|(name, _)| covers(config, name));
    ensure!(given.iter().all(is_used), "some config is for no request");
    Ok(())
}

/// All selectors that match the node of a case are equal, so any of them stands for their intersection.
fn check_node_selector(case: &Case, allocation: &Value) -> Result<()> {
    let devices: Vec<_> = results(allocation).iter().filter_map(|result| device_of(case, result)).collect();
    let is_bound =
        |device: &Device| device.reach()["nodeName"].is_string() || device.json["bindsToNode"] == true;
    let expected = match devices.iter().any(is_bound) {
        true => only_node(&case.name),
        false => json!(devices.iter().find_map(|device| device.reach().get("nodeSelector"))),
    };
    ensure!(allocation["nodeSelector"] == expected, "the node selector is not {expected}");
    Ok(())
}

fn check_nothing_is_given_twice(case: &Case, results: &[&Value]) -> Result<()> {
    let mut counters_used = BTreeMap::new();
    for device in devices(case) {
        let is_user =
            |result: &&&Value| result["device"] == device.json["name"] && result["adminAccess"] != true;
        let users: Vec<_> = results.iter().filter(is_user).collect();
        if device.json["allowMultipleAllocations"] == true {
            let used: u64 = users.iter().map(|result| number(&result["consumedCapacity"]["bandwidth"])).sum();
            ensure!(
                used <= number(&device.json["capacity"]["bandwidth"]["value"]),
                "{} is overbooked",
                device.json
            );
        } else {
            ensure!(users.len() <= 1, "{} has several users", device.json);
        }
        for consumption in items(&device.json["consumesCounters"]).iter().filter(|_| !users.is_empty()) {
            for (name, amount) in consumption["counters"].as_object().unwrap() {
                let used = counters_used.entry((device.slice.to_string(), name)).or_insert(0);
                *used += number(&amount["value"]);
                let total = number(&device.slice["sharedCounters"][0]["counters"][name]["value"]);
                ensure!(*used <= total, "the counter {name} is overbooked");
            }
        }
    }
    Ok(())
}

fn suits(case: &Case, request: &Value, device: Device) -> bool {
    let reach = device.reach();
    let selected_case = &reach["nodeSelector"]["nodeSelectorTerms"][0]["matchExpressions"][0]["values"][0];
    (reach["allNodes"] == true || reach["nodeName"] == case.name || *selected_case == case.name)
        && is_selected(class(case, &request["deviceClassName"]), device)
        && is_selected(request, device)
        && bandwidth_for(request, device).is_some()
}

/// Returns the least bandwidth that the device can give and that is enough for the request.
fn bandwidth_for(request: &Value, device: Device) -> Option<u64> {
    let capacity = &device.json["capacity"]["bandwidth"];
    let (total, policy) = (number(&capacity["value"]), &capacity["requestPolicy"]);
    let Some(wanted) = request["capacity"]["requests"].get("bandwidth") else {
        return Some(policy.get("default").map_or(total, number));
    };
    let is_allowed = |amount: &u64| match (policy.get("validRange"), policy.get("validValues")) {
        (Some(range), _) => {
            let mut steps =
                (number(&range["min"])..=number(&range["max"])).step_by(number(&range["step"]) as usize);
            steps.any(|step| step == *amount)
        }
        (_, Some(values)) => items(values).iter().any(|value| number(value) == *amount),
        _ => true,
    };
    (number(wanted)..=total).find(is_allowed)
}

fn is_hit(case: &Case, criteria: &Value, device: Device) -> bool {
    criteria.get("pool").is_none_or(|pool| *pool == device.slice["pool"]["name"])
        && criteria.get("device").is_none_or(|name| *name == device.json["name"])
        && criteria.get("deviceClassName").is_none_or(|name| is_selected(class(case, name), device))
        && is_selected(criteria, device)
}

/// Each expression of a case ends in a comparison like `.size >= 2`.
fn is_selected(owner: &Value, device: Device) -> bool {
    items(&owner["selectors"]).iter().all(|selector| {
        let comparison = text(&selector["cel"]["expression"]).rsplit('.').next().unwrap();
        let [name, operator, bound] = Vec::from_iter(comparison.split(' '))[..] else {
            panic!("{comparison}")
        };
        let (value, bound) =
            (device.json["attributes"][name]["int"].as_i64().unwrap(), bound.parse().unwrap());
        match operator {
            "<" => value < bound,
            ">=" => value >= bound,
            _ => value == bound,
        }
    })
}

/// Whether a constraint or a config is for this request or subrequest.
fn covers(owner: &Value, request: &str) -> bool {
    let names = items(&owner["requests"]);
    names.is_empty() || names.iter().any(|name| name == request || name == request.split('/').next().unwrap())
}

impl<'a> Device<'a> {
    /// Returns the object that says which nodes reach the device.
    fn reach(&self) -> &'a Value {
        if self.slice["perDeviceNodeSelection"] == true { self.json } else { self.slice }
    }
}

/// Returns the devices in the newest generation of each pool.
fn devices(case: &Case) -> impl Iterator<Item = Device<'_>> {
    let slices = || of_kind(case, "ResourceSlice").map(|slice| &slice["spec"]);
    let is_newer = |one: &Value, other: &Value| {
        one["name"] == other["name"] && one["generation"].as_u64() > other["generation"].as_u64()
    };
    let current =
        slices().filter(move |slice| !slices().any(|other| is_newer(&other["pool"], &slice["pool"])));
    current.flat_map(|slice| items(&slice["devices"]).iter().map(move |json| Device { slice, json }))
}

fn device_of<'a>(case: &'a Case, result: &Value) -> Option<Device<'a>> {
    devices(case).find(|it| {
        [&it.slice["driver"], &it.slice["pool"]["name"], &it.json["name"]]
            == ["driver", "pool", "device"].map(|key| &result[key])
    })
}

fn class<'a>(case: &'a Case, name: &Value) -> &'a Value {
    &of_kind(case, "DeviceClass").find(|class| class["metadata"]["name"] == *name).unwrap()["spec"]
}

fn of_kind<'a>(case: &'a Case, kind: &'static str) -> impl Iterator<Item = &'a Value> {
    case.objects.iter().filter(move |object| object["kind"] == kind)
}

fn results(allocation: &Value) -> &[Value] {
    items(&allocation["devices"]["results"])
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn number(quantity: &Value) -> u64 {
    let units = [("Gi", 1 << 30), ("Mi", 1 << 20), ("", 1)];
    let (digits, unit) =
        units.iter().find_map(|(suffix, unit)| Some((text(quantity).strip_suffix(suffix)?, unit))).unwrap();
    digits.parse::<u64>().unwrap() * unit
}
