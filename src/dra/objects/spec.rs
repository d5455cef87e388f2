//! The `spec` of a ResourceClaim and of a DeviceClass.
//!
//! Each struct declares the fields that the allocator supports. Every other field ends up in `unsupported`, whether
//! Kubernetes has it today or adds it later.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::or_default;

pub type UnsupportedFields = Map<String, Value>;

#[derive(Clone, Default, Deserialize)]
pub struct ClaimSpec {
    #[serde(default, deserialize_with = "or_default")]
    pub devices: DeviceClaim,
    #[serde(flatten)]
    pub unsupported: UnsupportedFields,
}

#[derive(Clone, Default, Deserialize)]
pub struct DeviceClaim {
    pub requests: Option<Vec<DeviceRequest>>,
    pub constraints: Option<Vec<DeviceConstraint>>,
    pub config: Option<Vec<ClaimConfig>>,
    #[serde(flatten)]
    pub unsupported: UnsupportedFields,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceRequest {
    pub name: Option<String>,
    pub exactly: Option<ExactRequest>,
    pub first_available: Option<Vec<ExactRequest>>,
    #[serde(flatten)]
    pub unsupported: UnsupportedFields,
}

/// The `exactly` of a request, or one of its subrequests.
#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExactRequest {
    /// Only a subrequest has this.
    pub name: Option<String>,
    /// A subrequest cannot have this.
    pub admin_access: Option<bool>,
    pub device_class_name: Option<String>,
    pub selectors: Option<Vec<DeviceSelector>>,
    pub allocation_mode: Option<String>,
    pub count: Option<i64>,
    pub tolerations: Option<Vec<DeviceToleration>>,
    #[serde(default, deserialize_with = "or_default")]
    pub capacity: CapacityRequirements,
    #[serde(flatten)]
    pub unsupported: UnsupportedFields,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceToleration {
    pub key: Option<String>,
    pub operator: Option<String>,
    pub value: Option<String>,
    pub effect: Option<String>,
    pub toleration_seconds: Option<i64>,
    #[serde(flatten)]
    pub unsupported: UnsupportedFields,
}

#[derive(Clone, Default, Deserialize)]
pub struct CapacityRequirements {
    /// A quantity may be written as a string or as a number.
    pub requests: Option<Map<String, Value>>,
    #[serde(flatten)]
    pub unsupported: UnsupportedFields,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceConstraint {
    pub requests: Option<Vec<String>>,
    pub match_attribute: Option<String>,
    pub distinct_attribute: Option<String>,
    #[serde(flatten)]
    pub unsupported: UnsupportedFields,
}

#[derive(Clone, Deserialize)]
pub struct DeviceSelector {
    #[serde(default, deserialize_with = "or_default")]
    pub cel: CelSelector,
    #[serde(flatten)]
    pub unsupported: UnsupportedFields,
}

#[derive(Clone, Default, Deserialize)]
pub struct CelSelector {
    pub expression: Option<String>,
    #[serde(flatten)]
    pub unsupported: UnsupportedFields,
}

#[derive(Clone, Deserialize)]
pub struct ClaimConfig {
    pub requests: Option<Vec<String>>,
    /// Only the driver interprets this.
    #[serde(default)]
    pub opaque: Value,
    #[serde(flatten)]
    pub unsupported: UnsupportedFields,
}

#[derive(Clone, Default, Deserialize)]
pub struct ClassSpec {
    pub selectors: Option<Vec<DeviceSelector>>,
    pub config: Option<Vec<ClassConfig>>,
    /// This is accepted and ignored, since it matters only to pods that ask for an extended resource.
    #[serde(rename = "extendedResourceName")]
    _extended_resource_name: Option<String>,
    #[serde(flatten)]
    pub unsupported: UnsupportedFields,
}

#[derive(Clone, Deserialize)]
pub struct ClassConfig {
    /// Only the driver interprets this.
    #[serde(default)]
    pub opaque: Value,
    #[serde(flatten)]
    pub unsupported: UnsupportedFields,
}
