//! DRA devices in grants, on the built-in API. The system tests have what depends on a real cluster.

mod classes;
mod devices;
mod recovery;
mod sharing;
mod templates;
mod waiting;
mod without_api;

use std::sync::Arc;

use serde_json::{Value, json};

use crate::support::dra::{DraPlugin, POOL};
use crate::support::*;

const CLAIMS: &str = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims";
const ALL_CLAIMS: &str = "/apis/resource.k8s.io/v1/resourceclaims";
const CLASSES: &str = "/apis/resource.k8s.io/v1/deviceclasses";
const SLICES: &str = "/apis/resource.k8s.io/v1/resourceslices";
const EXTENDED: &str = "example.com/accelerator";

/// A daemon with a driver, and the class `gpu` for all of that driver's devices.
struct Machine {
    host: Host,
    api: ApiClient,
    plugin: DraPlugin,
}

impl Machine {
    /// It has the devices `g0` to `g3`.
    fn start(flags: &[&str]) -> Self {
        Self::with_devices(flags, (0..4).map(device).collect())
    }

    fn with_devices(flags: &[&str], devices: Vec<Value>) -> Self {
        let host = Host::running(&[&["--node-name=n1"], flags].concat());
        let api = host.api();
        let reader = api.clone();
        // A driver may still be at work when the daemon is killed.
        let lookup = move |namespace: &str, name: &str| {
            let path = format!("{}/{name}", CLAIMS.replace("default", namespace));
            let bytes = reader
                .try_raw("GET", &path, "application/json", &[])
                .and_then(|it| it.into_body().read_to_vec());
            allocated(&serde_json::from_slice(&bytes.unwrap_or_default()).unwrap_or_default())
        };
        let plugin = host.plug_dra("dra", NEWEST, Arc::new(lookup));
        let pool = json!({ "name": POOL, "generation": 1, "resourceSliceCount": 1 });
        let spec = json!({ "driver": DRA, "nodeName": "n1", "pool": pool, "devices": devices });
        api.create(SLICES, &json!({ "metadata": { "name": "ours" }, "spec": spec }));
        api.create(CLASSES, &class("gpu", Some(EXTENDED)));
        Self { host, api, plugin }
    }

    /// Returns the names of the devices.
    #[track_caller]
    fn acquire(&self, name: &str, flags: &[&str]) -> Vec<String> {
        granted(&self.host.json(&[&["acquire", name], flags].concat()))
    }

    fn claims(&self) -> Vec<Value> {
        items(&self.api.get(ALL_CLAIMS)["items"]).to_vec()
    }

    /// Returns once the request has had its first refusal.
    fn wait_for(&self, name: &str, flags: &[&str]) -> Process {
        let client = self.host.spawn(&[&["acquire", name, "--wait"], flags].concat());
        self.host.grant_is(name, "Waiting");
        client
    }

    #[track_caller]
    fn holds_nothing(&self) {
        eventually(|| self.claims(), Vec::is_empty);
        self.host.holds_nothing();
    }
}

/// Each has 8 GiB more than the one before.
fn device(index: usize) -> Value {
    json!({
        "name": format!("g{index}"),
        "attributes": { "index": { "int": index }, "model": { "string": "A1" } },
        "capacity": { "memory": { "value": format!("{}Gi", 8 * (index + 1)) } },
    })
}

fn class(name: &str, extended_name: Option<&str>) -> Value {
    let selectors = json!([{ "cel": { "expression": format!("device.driver == '{DRA}'") } }]);
    json!({ "metadata": { "name": name }, "spec": { "selectors": selectors, "extendedResourceName": extended_name } })
}

/// The spec of a resource claim with one request for the class `gpu`.
fn claim_spec(mut request: Value) -> Value {
    request["deviceClassName"] = "gpu".into();
    json!({ "devices": { "requests": [{ "name": "r", "exactly": request }] } })
}

fn resource_claim(name: &str, request: Value) -> Value {
    json!({ "metadata": { "name": name }, "spec": claim_spec(request) })
}

/// The flag for a condition on the attribute `index`.
fn where_index(condition: &str) -> String {
    format!("--where=device.attributes['{DRA}'].index {condition}")
}

fn allocated(claim: &Value) -> Vec<String> {
    names(items(&claim["status"]["allocation"]["devices"]["results"]))
}

fn granted(grant: &Value) -> Vec<String> {
    items(&grant["resourceClaims"]).iter().flat_map(|claim| names(items(&claim["devices"]))).collect()
}

fn names(devices: &[Value]) -> Vec<String> {
    devices.iter().map(|device| device["device"].as_str().unwrap().to_owned()).collect()
}
