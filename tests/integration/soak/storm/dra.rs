//! A DRA device has one holder, and is prepared and allocated in the built-in API for as long as it is held.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};

use super::clients::{Round, Turn};
use super::machine::Machine;
use super::patience::retry;
use super::pause_up_to;
use crate::support::api::{DRA_API, JSON};
use crate::support::dra::POOL;
use crate::support::*;

pub const ROUNDS: &[Round<Machine>] = &[
    Round("grants of DRA devices, by class", hold_by_class),
    Round("grants of DRA devices, by template", |turn| hold(turn, &["--claim-template=default/pair"])),
    Round("grants of DRA devices, by resource claim", hold_own_claim),
];

pub const CLASS: &str = "card";
/// The limit for each user, of the four that there are.
pub const MAX_DEVICES: usize = 3;

/// The class, and the template `pair`.
pub fn manifests() -> String {
    let selectors = json!([{ "cel": { "expression": format!("device.driver == '{DRA}'") } }]);
    manifest("DeviceClass", CLASS, json!({ "selectors": selectors }))
        + &manifest("ResourceClaimTemplate", "pair", json!({ "spec": claim_spec(2) }))
}

fn manifest(kind: &str, name: &str, spec: Value) -> String {
    let object = json!({ "apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": { "name": name }, "spec": spec });
    format!("---\n{object}\n")
}

fn claim_spec(count: u32) -> Value {
    json!({ "devices": { "requests": [{ "name": "r", "exactly": { "deviceClassName": CLASS, "count": count } }] } })
}

pub fn publish_devices(host: &Host) {
    let device = |index| json!({ "name": format!("g{index}"), "attributes": { "index": { "int": index } } });
    let pool = json!({ "name": POOL, "generation": 1, "resourceSliceCount": 1 });
    let spec =
        json!({ "driver": DRA, "nodeName": "n1", "pool": pool, "devices": ([0, 1, 2, 3].map(device)) });
    let slice = json!({ "metadata": { "name": "cards" }, "spec": spec });
    host.api().create(&format!("{DRA_API}/resourceslices"), &slice);
}

/// Reads the resource claims' path with `rest` appended. It is null if the daemon does not answer.
fn read_claims(kubeconfig: &Path, rest: &str) -> Value {
    // A new daemon takes another port if its old one is in use.
    let api = ApiClient::from_kubeconfig(kubeconfig);
    let response =
        api.try_raw("GET", &format!("{DRA_API}/namespaces/default/resourceclaims{rest}"), JSON, &[]);
    let body = response.and_then(|response| response.into_body().read_to_vec());
    serde_json::from_slice(&body.unwrap_or_default()).unwrap_or_default()
}

pub fn devices_of_claim(kubeconfig: &Path, name: &str) -> Vec<String> {
    allocated(&read_claims(kubeconfig, &format!("/{name}")))
}

fn allocated(claim: &Value) -> Vec<String> {
    names(&claim["status"]["allocation"]["devices"]["results"])
}

fn names(devices: &Value) -> Vec<String> {
    items(devices).iter().map(|device| device["device"].as_str().unwrap().to_owned()).collect()
}

fn hold_by_class(turn: &Turn<Machine>) -> bool {
    let condition = format!("--where=device.attributes['{DRA}'].index != {}", fastrand::u8(..4));
    hold(turn, &[&format!("--device={CLASS}={}", fastrand::u8(1..=2)), &condition])
}

/// Only the daemon's user may apply a resource claim.
fn hold_own_claim(turn: &Turn<Machine>) -> bool {
    let admin = Turn { user: None, name: turn.name.clone(), ..*turn };
    admin.apply(&manifest("ResourceClaim", &turn.name, claim_spec(1)));
    let was_held = hold(turn, &[&format!("--claim=default/{}", turn.name)]);
    admin.delete("resourceclaim", &turn.name);
    was_held
}

fn hold(turn: &Turn<Machine>, flags: &[&str]) -> bool {
    let grant = turn.acquire(&turn.name, flags);
    if let Some(grant) = &grant {
        let ledger = &turn.machine.ledger;
        let held = &grant["resourceClaims"][0];
        let devices = names(&held["devices"]);
        assert!(!devices.is_empty(), "{grant}");
        let _each = Vec::from_iter(devices.iter().map(|it| ledger.enter(format!("holders of {it}"), 1, 1)));
        let _all = ledger.enter(format!("DRA devices of {:?}", turn.user), devices.len(), MAX_DEVICES);
        pause_up_to(200);
        check_api(turn.host(), held);
    }
    turn.release(&turn.name);
    grant.is_some()
}

/// `held` is a resource claim as its grant shows it.
fn check_api(host: &Host, held: &Value) {
    let list = retry(|| read_claims(&host.kubeconfig(), ""), |list| list["items"].is_array());
    let claims = items(&list["items"]);
    let devices = Vec::from_iter(claims.iter().flat_map(allocated));
    assert_eq!(BTreeSet::from_iter(&devices).len(), devices.len(), "a device is allocated twice: {list}");

    let ours = claims.iter().find(|claim| claim["metadata"]["name"] == held["name"]);
    assert_eq!(ours.map(allocated), Some(names(&held["devices"])), "{held} is not as in {list}");
    let uid = ours.unwrap()["metadata"]["uid"].as_str().unwrap();
    assert!(host.scratch(&format!("vendor/{uid}.json")).exists(), "{held} is held, and not prepared");
}
