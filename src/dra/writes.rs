//! Writes this node's marks on a ResourceClaim.
//!
//! The server compares a claim's opaque parameters byte for byte, and a JSON patch has it write them anew. So if they
//! were stored with spaces, as Python's client sends them, it refuses every patch as a change of a fixed field. Only
//! its binary form keeps the bytes.

use protobuf::Message;
use serde_json::Value;

use crate::kube::{Api, ApiError, ApiPath, INVALID, items};
use crate::rpc::decode;
use crate::rpc::protos::resource_claim::{Consumer, Envelope};

const PREFIX: &[u8] = b"k8s\0";

/// Applies one of the merge patches of `Marks`, if the claim is still at `version`.
pub fn patch(api: &Api, place: &ApiPath, version: &str, patch: Value) -> Result<Value, ApiError> {
    // A patch that sets or removes the allocation leaves no old bytes to compare, so its refusal has another cause.
    let keeps_allocation = patch["status"].get("allocation").is_none();
    match api.patch(place, version, patch.clone()) {
        Err(error) if error.is(INVALID) && keeps_allocation => {
            let stored = api.get_binary(&place.object())?;
            api.replace_binary(place, &patched(&stored, version, &patch).ok_or(error)?)
        }
        result => result,
    }
}

/// `None` if `stored` is not in the binary form.
fn patched(stored: &[u8], version: &str, patch: &Value) -> Option<Vec<u8>> {
    let mut envelope: Envelope = decode(stored.strip_prefix(PREFIX)?).ok()?;
    let claim = envelope.claim.as_mut()?;
    let metadata = claim.metadata.as_mut()?;
    metadata.resource_version = version.to_owned();
    if let Some(finalizers) = patch["metadata"].get("finalizers") {
        metadata.finalizers = items(finalizers).iter().map(text).collect();
    }
    if let Some(consumers) = patch["status"].get("reservedFor") {
        claim.status.mut_or_insert_default().reserved_for = items(consumers).iter().map(consumer).collect();
    }
    Some([PREFIX, &envelope.write_to_bytes().ok()?].concat())
}

fn consumer(entry: &Value) -> Consumer {
    Consumer {
        api_group: text(&entry["apiGroup"]),
        resource: text(&entry["resource"]),
        name: text(&entry["name"]),
        uid: text(&entry["uid"]),
        ..Default::default()
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}
