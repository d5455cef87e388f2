//! How a ResourceClaim is named, and what is read from one.

use std::collections::BTreeSet;
use std::fmt;

use k8s_openapi::api::resource::v1 as kinds;
use serde::{Deserialize, Serialize};

use super::DeviceId;
use super::objects::{AllocationResult, ResourceClaim};
use crate::base::error::Invalid;
use crate::kube::{ApiPath, DEFAULT_NAMESPACE, check_namespace, check_object_name};

/// Shown as `NAMESPACE/NAME`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClaimKey {
    pub namespace: String,
    pub name: String,
}

impl ClaimKey {
    /// A name without a namespace refers to the default namespace.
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

    pub(super) fn of(claim: &ResourceClaim) -> Self {
        Self { namespace: claim.metadata.namespace.clone(), name: claim.metadata.name.clone() }
    }

    pub(super) fn path(&self) -> ApiPath {
        ApiPath::of::<kinds::ResourceClaim>().within(&self.namespace).named(&self.name)
    }
}

impl fmt::Display for ClaimKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// A resource claim and its allocated devices. The records of grants and of resource claims store this.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Reserved {
    pub key: ClaimKey,
    pub uid: String,
    pub devices: Vec<DeviceId>,
}

impl Reserved {
    pub(super) fn of(claim: &ResourceClaim) -> Self {
        Self {
            key: ClaimKey::of(claim),
            uid: claim.metadata.uid.clone(),
            devices: claim.status.allocation.iter().flat_map(AllocationResult::device_ids).collect(),
        }
    }

    pub fn drivers(&self) -> BTreeSet<&String> {
        self.devices.iter().map(|device| &device.driver).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_with_deeply_nested_parameters_still_holds_its_devices() {
        let parameters = format!("{}1{}", r#"{"a":"#.repeat(1000), "}".repeat(1000));
        let config = format!(r#"[{{"opaque": {{"driver": "d", "parameters": {parameters}}}}}]"#);
        let results = r#"[{"request": "r", "driver": "d", "pool": "p", "device": "g1"}]"#;
        let json = format!(
            r#"{{"metadata": {{"namespace": "team", "name": "deep"}},
                "spec": {{"devices": {{"config": {config}}}}},
                "status": {{"allocation": {{"devices": {{"results": {results}, "config": {config}}}}}}}}}"#
        );

        let held = Reserved::of(&ResourceClaim::read_without_spec(&json).unwrap());

        assert_eq!(held.key.to_string(), "team/deep");
        assert_eq!(held.devices.iter().map(|id| &id.device).collect::<Vec<_>>(), ["g1"]);
    }
}
