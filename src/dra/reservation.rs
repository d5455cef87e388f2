//! Allocates and reserves resource claims in the cluster, and gives them up.
//!
//! These functions block. They must run one at a time, because nothing in the API keeps two resource claims from
//! being given the same device.

use std::collections::{BTreeSet, HashMap, HashSet};

use k8s_openapi::api::core::v1::VolumeNodeAffinity;
use k8s_openapi::api::resource::v1 as kinds;
use serde::Deserialize;
use serde_json::Value;

use super::allocation::{Allocator, Class, Refusal, Slice, classes_of};
use super::marks::Marks;
use super::objects::{AllocationResult, ResourceClaim};
use super::{ClaimKey, Consumer, DeviceId, Reserved, no_driver, writes};
use crate::kube::{Api, ApiError, ApiPath, CONFLICT, Cluster, MAX_ATTEMPTS, NOT_FOUND, Node};
use crate::rpc::Failure;

/// A request to reserve resource claims for a grant, with the state of this machine at the time of the request.
pub struct Reservation {
    pub cluster: Cluster,
    pub node: Node,
    pub consumer: Consumer,
    pub claims: Vec<ClaimKey>,
    pub running_drivers: HashSet<String>,
    pub unhealthy: HashSet<DeviceId>,
    /// The resource claims that are prepared here. Their devices are taken even if someone has deleted them by force.
    pub prepared: Vec<Reserved>,
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid(reason) => Self::lasting(reason),
            Refusal::Unavailable(reason) => Self::postponed(reason),
        }
    }
}

/// The path of this node's ResourceSlices.
pub fn slices_path(cluster: &Cluster) -> ApiPath {
    ApiPath::of::<kinds::ResourceSlice>().with_field("spec.nodeName", &cluster.node_name)
}

/// The path of the ResourceClaims in all namespaces.
pub fn claims_path() -> ApiPath {
    ApiPath::of::<kinds::ResourceClaim>()
}

impl Reservation {
    /// Reserves the resource claims, and allocates those that need it. Nothing is written unless all can be had.
    pub fn make(&self) -> Result<Vec<Reserved>, Failure> {
        let mut attempts = 1..MAX_ATTEMPTS;
        loop {
            let claims: Vec<_> = self.claims.iter().map(|key| self.fetch(key)).collect::<Result<_, _>>()?;
            let new_allocations = self.allocate(&claims)?;
            for (key, claim) in self.claims.iter().zip(&claims) {
                if let Some(allocation) = new_allocations.get(key).or(claim.status.allocation.as_ref()) {
                    self.check_usable_here(key, allocation)?;
                }
            }
            let keyed = self.claims.iter().zip(claims);
            let written = keyed.map(|(key, claim)| self.write(key, claim, new_allocations.get(key)));
            match written.collect::<Result<_, _>>() {
                Err(error) if (error.is(CONFLICT) || error.is(NOT_FOUND)) && attempts.next().is_some() => {}
                written => return Ok(written?),
            }
        }
    }

    fn marks(&self) -> Marks<'_> {
        Marks { node: &self.node.name }
    }

    fn fetch(&self, key: &ClaimKey) -> Result<ResourceClaim, Failure> {
        // It is read as the answers to our writes are, so that one that cannot be read is refused before any write.
        let json: Value = self.cluster.api.get(&key.path())?.ok_or_else(|| {
            Failure::postponed(format!(
                "there is no resourceclaim {key}; `kubectl get resourceclaims -n {}` lists those there are",
                key.namespace
            ))
        })?;
        let claim = decode(key, &json)?;
        let is_reserved = self.marks().present_on(&claim).reservations.contains(&self.consumer.uid);
        if claim.metadata.deletion_timestamp.is_some() && !is_reserved {
            return Err(Failure::postponed(format!(
                "the resourceclaim {key} is being deleted; create it anew"
            )));
        }
        Ok(claim)
    }

    /// Returns an allocation for each of the `claims` that has none.
    fn allocate(&self, claims: &[ResourceClaim]) -> Result<HashMap<ClaimKey, AllocationResult>, Failure> {
        let unallocated: Vec<_> = claims.iter().filter(|claim| claim.status.allocation.is_none()).collect();
        if unallocated.is_empty() {
            return Ok(HashMap::new());
        }
        for claim in &unallocated {
            classes_of(claim)?;
        }
        // The slices and the claims are listed afresh, since a watch could be behind this node's latest allocation.
        let api = &self.cluster.api;
        let mut allocator = Allocator::new(self.node.clone());
        allocator.replace_classes(api.list(&ApiPath::of::<kinds::DeviceClass>(), Class::read)?.items);
        allocator.replace_slices(api.list(&slices_path(&self.cluster), Slice::read)?.items);
        allocator.set_unhealthy(self.unhealthy.clone());
        for claim in &self.prepared {
            let result = |id: &DeviceId| kinds::DeviceRequestAllocationResult {
                driver: id.driver.clone(),
                pool: id.pool.clone(),
                device: id.device.clone(),
                ..Default::default()
            };
            let results: Vec<_> = claim.devices.iter().map(result).collect();
            allocator.set_holding(&claim.uid, &claim.key.to_string(), &results);
        }
        for claim in api.list(&claims_path(), ResourceClaim::read_without_spec)?.items {
            if let Some(allocation) = &claim.status.allocation {
                let title = ClaimKey::of(&claim).to_string();
                allocator.set_holding(&claim.metadata.uid, &title, &allocation.devices.results);
            }
        }
        let allocations = allocator.allocate(&unallocated, u64::MAX)?;
        Ok(unallocated.into_iter().map(ClaimKey::of).zip(allocations).collect())
    }

    /// Checks that the allocation is for this node, and that the drivers of its devices are running.
    fn check_usable_here(&self, key: &ClaimKey, allocation: &AllocationResult) -> Result<(), Failure> {
        if !self.node.meets(&Some(VolumeNodeAffinity { required: allocation.node_selector.clone() })) {
            return Err(Failure::postponed(format!(
                "the resourceclaim {key} is allocated devices of another node; release it there, or use another claim"
            )));
        }
        match allocation.device_ids().find(|device| !self.running_drivers.contains(&device.driver)) {
            Some(device) => Err(Failure::postponed(no_driver(&device.driver))),
            None => Ok(()),
        }
    }

    fn write(
        &self,
        key: &ClaimKey,
        mut claim: ResourceClaim,
        new_allocation: Option<&AllocationResult>,
    ) -> Result<Reserved, ApiError> {
        let api = &self.cluster.api;
        if let Some(patch) = self.marks().add_finalizers(&claim, new_allocation.is_some()) {
            let patched = writes::patch(api, &key.path(), &claim.metadata.resource_version, patch)?;
            claim = decode(key, &patched)?;
        }
        if let Some(patch) = self.marks().reserve(&claim, &self.consumer, new_allocation) {
            let patched = writes::patch(api, &key.path().status(), &claim.metadata.resource_version, patch)?;
            claim = decode(key, &patched)?;
        }
        Ok(Reserved::of(&claim))
    }
}

/// Removes what this node has written on the resource claim, except what the `holders` need.
pub fn remove_unneeded_marks(
    cluster: &Cluster,
    key: &ClaimKey,
    holders: &BTreeSet<String>,
) -> Result<(), ApiError> {
    let api = &cluster.api;
    let marks = Marks { node: &cluster.node_name };
    let unreserved = amend(api, key, &key.path().status(), None, |claim| marks.unreserve(claim, holders))?;
    if unreserved.is_some() {
        amend(api, key, &key.path(), unreserved, |claim| marks.remove_finalizers(claim, holders))?;
    }
    Ok(())
}

/// Works like [`Api::amend`], except that `change` gets a typed resource claim.
fn amend(
    api: &Api,
    key: &ClaimKey,
    path: &ApiPath,
    known: Option<Value>,
    change: impl Fn(&ResourceClaim) -> Option<Value>,
) -> Result<Option<Value>, ApiError> {
    let mut decode_error = None;
    let amended = api.amend_with(writes::patch, path, known, |json| match decode(key, json) {
        Ok(claim) => change(&claim),
        Err(error) => {
            decode_error = Some(error);
            None
        }
    });
    decode_error.map_or(amended, Err)
}

fn decode(key: &ClaimKey, json: &Value) -> Result<ResourceClaim, ApiError> {
    // The cause is left out, since it could quote a secret.
    ResourceClaim::deserialize(json).map_err(|_| {
        ApiError::unanswered(format!("the answer about the resourceclaim {key} is not what Kubernetes sends"))
    })
}
