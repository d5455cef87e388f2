//! How a ResourceClaim is named, and what is read from one.

use std::collections::BTreeSet;
use std::fmt;

use k8s_openapi::api::resource::v1::ResourceClaim;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::DeviceId;
use crate::base::error::Invalid;
use crate::kube::{ApiPath, DEFAULT_NAMESPACE, check_namespace, check_object_name, items};

/// Shown as `NAMESPACE/NAME`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClaimKey {
    pub namespace: String,
    pub name: String,
}

impl ClaimKey {
    /// A name alone is in the default namespace.
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        if text.contains([',', ':']) {
            return Err(Invalid("write one claim as NAMESPACE/NAME, and repeat the flag for more".into()));
        }
        let text = text.trim();
        let (namespace, name) = text.split_once('/').unwrap_or(("", text));
        let namespace = if namespace.is_empty() { DEFAULT_NAMESPACE } else { namespace };
        check_object_name(name)?;
        check_namespace(namespace)?;
        Ok(Self { namespace: namespace.to_owned(), name: name.to_owned() })
    }

    pub(super) fn of(claim: &Value) -> Self {
        Self { namespace: field(claim, "namespace"), name: field(claim, "name") }
    }

    pub(super) fn place(&self) -> ApiPath {
        ApiPath::of::<ResourceClaim>().within(&self.namespace).named(&self.name)
    }
}

impl fmt::Display for ClaimKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// A claim and its allocation, as grants' and claims' records hold them.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Reserved {
    pub key: ClaimKey,
    pub uid: String,
    pub devices: Vec<DeviceId>,
}

impl Reserved {
    pub(super) fn of(claim: &Value) -> Self {
        Self {
            key: ClaimKey::of(claim),
            uid: field(claim, "uid"),
            devices: devices_in(&claim["status"]["allocation"]),
        }
    }

    pub fn drivers(&self) -> BTreeSet<&String> {
        self.devices.iter().map(|device| &device.driver).collect()
    }
}

pub fn devices_in(allocation: &Value) -> Vec<DeviceId> {
    items(&allocation["devices"]["results"])
        .iter()
        .filter_map(|result| DeviceId::deserialize(result).ok())
        .collect()
}

/// Of any object's metadata.
pub fn field(object: &Value, name: &str) -> String {
    object["metadata"][name].as_str().unwrap_or_default().to_owned()
}
