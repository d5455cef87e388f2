//! What is read from a ResourceClaim in a watch, a list or an answer.

use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;

use super::progress::{Versioned, version_from};
use crate::dra::binding::Unbound;
use crate::dra::marks::{Marks, PresentMarks, maker_of};
use crate::dra::objects::ResourceClaim;
use crate::dra::{ClaimKey, DeviceId, Reserved};

pub struct WatchedClaim {
    pub key: ClaimKey,
    pub kept: KnownClaim,
    /// These go to the allocator.
    pub results: Vec<DeviceRequestAllocationResult>,
    /// What the refusals of other requests call it.
    pub title: String,
}

/// What is kept of a resource claim. It is small, since every allocated one in the cluster is kept.
pub struct KnownClaim {
    pub uid: Box<str>,
    pub version: u64,
    pub devices: Box<[DeviceId]>,
    /// Those of the devices that it has with admin access.
    pub administered: Box<[DeviceId]>,
    /// The whole results of its allocation. They are only kept if it has this node's marks.
    pub own_results: Box<[DeviceRequestAllocationResult]>,
    /// It is unset if this node has written nothing on the resource claim.
    pub marks: Option<Box<PresentMarks>>,
    pub unbound: Option<Box<Unbound>>,
}

impl WatchedClaim {
    pub fn read(json: &str, node: &str) -> serde_json::Result<Self> {
        let claim = ResourceClaim::read_without_spec(json)?;
        let maker = maker_of(json, &ClaimKey::of(&claim))?;
        Self::of(claim, maker.as_deref(), json, node)
    }

    /// `claim` and `maker` have been read from `json`.
    pub fn of(claim: ResourceClaim, maker: Option<&str>, json: &str, node: &str) -> serde_json::Result<Self> {
        let Reserved { key, uid, devices } = Reserved::of(&claim);
        let marks = Marks { node };
        let is_generated = maker == Some(node);
        let title = match marks.first_grant(&claim).filter(|_| is_generated) {
            Some(grant) => format!("the grant {grant}"),
            None => key.to_string(),
        };
        let marks = marks.present_on(&claim, is_generated).map(Box::new);
        let unbound = if claim.has_binding_conditions() { Unbound::read(json, &key)? } else { None };
        let results =
            claim.status.allocation.map(|allocation| allocation.devices.results).unwrap_or_default();
        let administered = results.iter().filter(|result| result.admin_access == Some(true));
        let kept = KnownClaim {
            uid: uid.into(),
            version: version_from(&claim.metadata.resource_version),
            devices: devices.into(),
            administered: administered.map(DeviceId::of).collect(),
            own_results: if marks.is_some() { results.as_slice().into() } else { Box::default() },
            marks,
            unbound: unbound.map(Box::new),
        };
        Ok(Self { key, kept, results, title })
    }
}

impl Versioned for WatchedClaim {
    fn version(&self) -> u64 {
        self.kept.version
    }
}
