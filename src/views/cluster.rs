//! What clients see of the cluster and of resource claims.

use serde::{Deserialize, Serialize};

use super::Health;

#[derive(Debug, Serialize, Deserialize)]
pub struct ClusterView {
    pub server: String,
    pub node: String,
    /// This daemon has its Node, and the latest heartbeat has arrived.
    pub connected: bool,
    /// Why the daemon is not connected. It is unset while the daemon is joining.
    pub error: Option<String>,
    /// What else cannot be read or written.
    pub problems: Vec<String>,
}

/// The built-in API server.
#[derive(Debug, Serialize, Deserialize)]
pub struct ApiView {
    pub server: String,
    pub node: String,
    /// What the daemon cannot read or write there.
    pub problems: Vec<String>,
    /// What clients have asked for in vain within the last hour.
    pub unserved: Vec<UnservedView>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnservedView {
    pub client: String,
    pub request: String,
    pub count: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResourceClaimView {
    pub namespace: String,
    pub name: String,
    /// The name that `--device` has asked for, if the resource claim was made for that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resource: Option<String>,
    /// The ResourceClaimTemplate, as `NAMESPACE/NAME`, if the resource claim was made from one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template: Option<String>,
    /// Empty until the resource claim is allocated.
    pub devices: Vec<ClaimDeviceView>,
}

impl ResourceClaimView {
    pub fn label(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClaimDeviceView {
    pub driver: String,
    pub pool: String,
    pub device: String,
    pub health: Health,
    pub cdi_devices: Vec<String>,
    pub share_id: Option<String>,
}

impl ClaimDeviceView {
    /// Returns `POOL/DEVICE`, which identifies the device within its driver.
    pub fn label(&self) -> String {
        format!("{}/{}", self.pool, self.device)
    }
}

/// A resource claim that has a DRA device.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HolderView {
    /// As `NAMESPACE/NAME`.
    pub claim: String,
    /// The grants of this machine that have the resource claim.
    pub grants: Vec<String>,
    /// Admin access takes the device from nobody.
    pub admin_access: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TaintView {
    pub key: String,
    pub value: Option<String>,
    pub effect: String,
}
