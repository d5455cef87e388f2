//! Writes this node's marks on a ResourceClaim.
//!
//! The API server compares the opaque parameters of a resource claim byte for byte, and encodes them again when it
//! applies a patch in JSON. If they were stored with spaces, as Python's client sends them, the server therefore
//! refuses every patch as a change to an immutable field. Only the server's binary form keeps the bytes, so a refused
//! patch is applied to that form instead.

use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimConsumerReference};
use protobuf::Message;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::kube::{Api, ApiError, ApiPath, INVALID};
use crate::rpc::decode;
use crate::rpc::protos::resource_claim::{Consumer, Envelope};

/// The binary form of every object begins with these bytes.
const PREFIX: &[u8] = b"k8s\0";

/// Applies one of the merge patches of `Marks`, if the resource claim is still at `version`.
pub fn patch(api: &Api, path: &ApiPath, version: &str, patch: Value) -> Result<Box<RawValue>, ApiError> {
    // A patch that sets or removes the allocation leaves no old bytes to compare, so its refusal has another cause.
    let keeps_allocation = patch.pointer("/status/allocation").is_none();
    match api.patch_as(path, version, patch.clone()) {
        Err(error) if error.is(INVALID) && keeps_allocation => {
            let stored = api.get_binary(&path.object())?;
            api.replace_binary(path, &patch_binary(&stored, version, &patch).ok_or(error)?)
        }
        result => result,
    }
}

/// Applies the finalizers and the reservations of `patch`. Returns `None` if `stored` is not in the binary form.
fn patch_binary(stored: &[u8], version: &str, patch: &Value) -> Option<Vec<u8>> {
    // A merge patch has the shape of the object, with only the fields that change.
    let patch = ResourceClaim::deserialize(patch).ok()?;
    let mut envelope: Envelope = decode(stored.strip_prefix(PREFIX)?).ok()?;
    let claim = envelope.claim.as_mut()?;
    let metadata = claim.metadata.as_mut()?;
    metadata.resource_version = version.to_owned();
    if let Some(finalizers) = patch.metadata.finalizers {
        metadata.finalizers = finalizers;
    }
    if let Some(entries) = patch.status.and_then(|status| status.reserved_for) {
        claim.status.mut_or_insert_default().reserved_for =
            entries.into_iter().map(binary_consumer).collect();
    }
    Some([PREFIX, &envelope.write_to_bytes().ok()?].concat())
}

fn binary_consumer(entry: ResourceClaimConsumerReference) -> Consumer {
    Consumer {
        api_group: entry.api_group.unwrap_or_default(),
        resource: entry.resource,
        name: entry.name,
        uid: entry.uid,
        ..Default::default()
    }
}
