//! The objects of `resource.k8s.io/v1`, with the fields that this node reads or writes.
//!
//! The parts come from `k8s_openapi` where they can. The objects are declared here, because the types of that crate
//! drop every field that they do not know, and fail as a whole if one part is malformed. This node has to refuse
//! some unknown fields and write others back.

pub mod spec;

use std::sync::Arc;

use k8s_openapi::api::core::v1::NodeSelector;
use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::DeviceId;
use spec::ClaimSpec;

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    #[serde(deserialize_with = "or_default")]
    pub namespace: String,
    #[serde(deserialize_with = "or_default")]
    pub name: String,
    #[serde(deserialize_with = "or_default")]
    pub uid: String,
    #[serde(deserialize_with = "or_default")]
    pub resource_version: String,
    #[serde(deserialize_with = "or_default")]
    pub finalizers: Vec<String>,
    pub deletion_timestamp: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ResourceClaim {
    pub metadata: Metadata,
    pub spec: Decoded<ClaimSpec>,
    #[serde(deserialize_with = "or_default")]
    pub status: ClaimStatus,
}

impl ResourceClaim {
    /// Reads a resource claim of a list or a watch. The spec is skipped, because its parameters may nest deeper than
    /// the parser allows. The claim would then be left out, and its devices would look free.
    pub fn read_without_spec(json: &str) -> serde_json::Result<Self> {
        #[derive(Clone, Default, Deserialize)]
        #[serde(default)]
        struct WithoutSpec {
            metadata: Metadata,
            #[serde(deserialize_with = "or_default")]
            status: ClaimStatus,
        }

        let WithoutSpec { metadata, status } = serde_json::from_str(json)?;
        Ok(Self { metadata, status, spec: Decoded::default() })
    }

    pub fn has_binding_conditions(&self) -> bool {
        let mut results = self.status.allocation.iter().flat_map(|allocation| &allocation.devices.results);
        results
            .any(|result| result.binding_conditions.is_some() || result.binding_failure_conditions.is_some())
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimStatus {
    pub allocation: Option<AllocationResult>,
    #[serde(deserialize_with = "or_default")]
    pub reserved_for: Vec<ConsumerReference>,
}

/// An entry of `status.reservedFor`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ConsumerReference {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_group: Option<String>,
    pub resource: String,
    pub name: String,
    pub uid: String,
    /// A merge patch replaces the whole list, so the entries of others have to be written back with every field.
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

/// The `status.allocation` of a resource claim. Only an allocation that this node has just made is ever written.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AllocationResult {
    #[serde(deserialize_with = "or_default")]
    pub devices: AllocatedDevices,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<NodeSelector>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AllocatedDevices {
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub results: Vec<DeviceRequestAllocationResult>,
    /// Only drivers use this, so it is not read from the API server.
    #[serde(skip_deserializing, skip_serializing_if = "Vec::is_empty")]
    pub config: Vec<AllocatedConfig>,
}

#[derive(Clone, Serialize)]
pub struct AllocatedConfig {
    pub source: ConfigSource,
    /// Copied unchanged from the class or the resource claim.
    pub opaque: Value,
    /// An empty list stands for all requests.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub requests: Vec<String>,
}

#[derive(Clone, Serialize)]
pub enum ConfigSource {
    FromClass,
    FromClaim,
}

impl AllocationResult {
    pub fn device_ids(&self) -> impl Iterator<Item = DeviceId> {
        self.devices.results.iter().map(DeviceId::of)
    }
}

/// A part of an object, or the reason why it does not fit its type. The rest of the object is read in either case.
///
/// A part that is missing or null has its default value.
#[derive(Clone)]
pub struct Decoded<T>(pub Result<T, TypeMismatch>);

pub type TypeMismatch = Arc<serde_path_to_error::Error<serde_json::Error>>;

impl<T: Default> Default for Decoded<T> {
    fn default() -> Self {
        Self(Ok(T::default()))
    }
}

impl<'de, T: Default + DeserializeOwned> Deserialize<'de> for Decoded<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Option::<Value>::deserialize(deserializer)?;
        Ok(json
            .map(|json| Self(serde_path_to_error::deserialize(json).map_err(Arc::new)))
            .unwrap_or_default())
    }
}

/// Reads null as the default value. Kubernetes makes no difference between null, unset and empty.
fn or_default<'de, T: Default + Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
