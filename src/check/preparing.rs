//! The rules for preparing and unpreparing a DRA driver's devices. The calls block.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use k8s_openapi::api::resource::v1::ResourceClaim;
use serde_json::{Map, Value, json};

use super::admission::Admission;
use super::allocations::files_of;
use super::api::ScratchApi;
use super::rules::{Rule, Verdicts, Violation};
use super::slices::{Device, await_devices};
use crate::kube::json::text;
use crate::kube::{ApiPath, DEFAULT_NAMESPACE, new_uid};
use crate::plugins::dra::Service;
use crate::rpc::Connection;
use crate::rpc::protos::dra::{Claim, ClaimsRequest, PrepareResult};
use crate::workloads::cdi::Catalog;

pub const RULES: [Rule; 5] =
    [Rule::Slices, Rule::Prepare, Rule::PrepareAgain, Rule::Unprepare, Rule::UnprepareAgain];
/// Preparing real hardware can be slow, and a driver may have thousands of devices.
const MAX_DEVICES: usize = 8;
const REQUEST: &str = "device";

pub struct Driver<'a> {
    pub name: &'a str,
    pub connection: Connection,
    pub service: &'static Service,
    pub api: &'a ScratchApi,
    pub admission: &'a Admission,
    pub vendor_dirs: &'a [PathBuf],
}

impl Driver<'_> {
    pub fn check(&self, verdicts: &mut Verdicts) {
        let devices = await_devices(self.name, self.api, self.admission);
        if !self.api.has_had_a_client() {
            return verdicts
                .skip_rest(RULES, "the driver has not used the API in KUBECONFIG; give it {kubeconfig}");
        }
        let counted =
            |devices: &Vec<Device>| format!("its pools are complete, with {} devices", devices.len());
        let devices = verdicts.step(Rule::Slices, devices, counted).unwrap_or_default();
        // kubelet hears of such a device only once the vendor's controller has acted.
        let ready = devices.iter().filter(|device| device.published["bindingConditions"].is_null());
        for device in ready.take(MAX_DEVICES) {
            if self.try_device(device, verdicts).is_none() {
                break;
            }
        }
        verdicts.skip_rest(RULES, "each device has bindingConditions");
    }

    /// Takes one resource claim through its life. Returns `None` once a rule has failed.
    fn try_device(&self, device: &Device, verdicts: &mut Verdicts) -> Option<()> {
        let name = text(&device.published["name"]);
        let mut judge = |rule, result: Result<_, Violation>, reason: &str| {
            let result = result.map_err(|why| self.api.explain(Violation(format!("for {name}, {why}"))));
            verdicts.step(rule, result, |()| reason.to_owned())
        };
        let claim = match self.create_claim(device) {
            Ok(claim) => claim,
            Err(violation) => return judge(Rule::Prepare, Err(violation), ""),
        };
        let first = self.prepare(&claim);
        let usable = first.clone().and_then(|result| self.check_result(device, &result));
        let prepared = judge(Rule::Prepare, usable, "each device that was tried is prepared, and is usable")
            .and_then(|()| {
                let again = self.prepare(&claim).and_then(|second| check_same(&first?, &second));
                judge(Rule::PrepareAgain, again, "a second call gives the same devices")
            });
        // This is done after a failure too, as kubelet would, so that the device is left as it was.
        let unprepared = judge(Rule::Unprepare, self.unprepare(&claim), "NodeUnprepareResources succeeds");

        // kubelet may repeat the call when the resource claim is long gone.
        let deleted = self.api.client.delete(&claim_path(&claim.name), &claim.uid);
        unprepared?;
        let again = deleted.map_err(Violation::from).and_then(|()| self.unprepare(&claim));
        judge(Rule::UnprepareAgain, again, "it succeeds again once the resource claim is gone").and(prepared)
    }

    /// Creates a resource claim, and allocates the device to it as the scheduler would.
    fn create_claim(&self, device: &Device) -> Result<Claim, Violation> {
        let request = json!({ "name": REQUEST, "exactly": { "deviceClassName": self.name.to_lowercase() } });
        let claim = json!({ "metadata": { "generateName": "check-" }, "spec": { "devices": { "requests": [request] } } });
        let claim: Value = self.api.client.create(&claim_path(""), &claim)?;
        let name = text(&claim["metadata"]["name"]);

        let mut result = json!({ "request": REQUEST, "driver": self.name, "pool": device.pool, "device": device.published["name"] });
        if device.published["allowMultipleAllocations"] == true {
            result["shareID"] = new_uid().into();
            result["consumedCapacity"] = default_consumption(&device.published).into();
        }
        let consumer = json!({ "resource": "pods", "name": name, "uid": new_uid() });
        let status =
            json!({ "allocation": { "devices": { "results": [result] } }, "reservedFor": [consumer] });
        self.api.client.patch_blindly(&claim_path(name).status(), &json!({ "status": status }))?;
        Ok(Claim {
            namespace: DEFAULT_NAMESPACE.to_owned(),
            name: name.to_owned(),
            uid: text(&claim["metadata"]["uid"]).to_owned(),
            ..Default::default()
        })
    }

    fn prepare(&self, claim: &Claim) -> Result<PrepareResult, Violation> {
        let Admission { timeout, cancel, .. } = self.admission;
        let reply = self.connection.call(&self.service.prepare, &request_for(claim), *timeout, cancel);
        let result = only_result(reply.map_err(|error| Violation(error.to_string()))?.claims, claim)?;
        check_no_error(&result.error).map(|()| result)
    }

    fn unprepare(&self, claim: &Claim) -> Result<(), Violation> {
        let Admission { timeout, cancel, .. } = self.admission;
        let reply = self.connection.call(&self.service.unprepare, &request_for(claim), *timeout, cancel);
        check_no_error(
            &only_result(reply.map_err(|error| Violation(error.to_string()))?.claims, claim)?.error,
        )
    }

    /// A reply without devices is sound, since some drivers give a container nothing.
    fn check_result(&self, allocated: &Device, result: &PrepareResult) -> Result<(), Violation> {
        for device in &result.devices {
            if device.pool_name != allocated.pool || allocated.published["name"] != device.device_name {
                let named = format!("{}/{}", device.pool_name, device.device_name);
                return Err(Violation(format!("the reply has the device {named}, which was not allocated")));
            }
            if !device.request_names.is_empty() && !device.request_names.iter().any(|name| name == REQUEST) {
                return Err(Violation(format!(
                    "the reply is for the requests {:?}, and not for {REQUEST:?}",
                    device.request_names
                )));
            }
        }
        let names: Vec<_> = cdi_names(result).into_iter().collect();
        files_of(&names, &mut Arc::<Catalog>::default(), self.vendor_dirs).map(drop)
    }
}

fn claim_path(name: &str) -> ApiPath {
    ApiPath::of::<ResourceClaim>().within(DEFAULT_NAMESPACE).named(name)
}

/// What a request gets of each capacity if it names no amount.
fn default_consumption(device: &Value) -> Map<String, Value> {
    let amount =
        |capacity: &Value| capacity["requestPolicy"].get("default").unwrap_or(&capacity["value"]).clone();
    device["capacity"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, it)| (name.clone(), amount(it)))
        .collect()
}

fn request_for(claim: &Claim) -> ClaimsRequest {
    ClaimsRequest { claims: vec![claim.clone()], ..Default::default() }
}

/// kubelet fails a reply that lacks a resource claim, or has one that it did not ask about.
fn only_result<T>(mut results: std::collections::HashMap<String, T>, claim: &Claim) -> Result<T, Violation> {
    match results.remove(&claim.uid) {
        None => Err(Violation("the reply lacks the resource claim's UID".to_owned())),
        Some(_) if !results.is_empty() => {
            Err(Violation("the reply has a UID that was not asked about".to_owned()))
        }
        Some(result) => Ok(result),
    }
}

fn check_no_error(error: &str) -> Result<(), Violation> {
    if error.is_empty() { Ok(()) } else { Err(Violation(format!("the driver answers: {error}"))) }
}

fn cdi_names(result: &PrepareResult) -> BTreeSet<&str> {
    result.devices.iter().flat_map(|device| &device.cdi_device_ids).map(String::as_str).collect()
}

fn check_same(first: &PrepareResult, second: &PrepareResult) -> Result<(), Violation> {
    match (cdi_names(first), cdi_names(second)) {
        (first, second) if first == second => Ok(()),
        (first, second) => {
            Err(Violation(format!("the first call gave {first:?}, and the second {second:?}")))
        }
    }
}
