//! Allocates and reserves claims in the cluster, and gives them up. These block, and must run one at a time:
//! nothing in the API keeps two claims from being given one device.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use k8s_openapi::api::core::v1::VolumeNodeAffinity;
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim, ResourceSlice};
use serde::Deserialize;
use serde_json::Value;

use super::allocation::{Refusal, Stock, allocate, classes_of};
use super::claim::devices_in;
use super::marks::Marks;
use super::{ClaimKey, Consumer, DeviceId, Reserved, no_driver, writes};
use crate::kube::{ApiError, ApiPath, CONFLICT, Cluster, MAX_ATTEMPTS, NOT_FOUND, Node, version_of};
use crate::rpc::Failure;

/// With how this machine stood when it was asked for.
pub struct Reservation {
    pub cluster: Cluster,
    pub node: Node,
    pub consumer: Consumer,
    pub claims: Vec<ClaimKey>,
    pub running_drivers: HashSet<String>,
    pub unhealthy: HashSet<DeviceId>,
    /// The claims that are prepared here, which someone may have deleted by force.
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

pub fn slices_of(cluster: &Cluster) -> ApiPath {
    ApiPath::of::<ResourceSlice>().with_field("spec.nodeName", &cluster.node_name)
}

impl Reservation {
    /// It writes nothing unless all the claims can be had.
    pub fn make(&self) -> Result<Vec<Reserved>, Failure> {
        let mut attempts = 1..MAX_ATTEMPTS;
        loop {
            let claims: Vec<_> = self.claims.iter().map(|key| self.fetch(key)).collect::<Result<_, _>>()?;
            let allocations = self.allocate(&claims)?;
            for (key, claim) in self.claims.iter().zip(&claims) {
                self.check_reach(key, allocations.get(key).unwrap_or(&claim["status"]["allocation"]))?;
            }
            let written = self
                .claims
                .iter()
                .zip(claims)
                .map(|(key, claim)| self.write(key, claim, allocations.get(key)));
            match written.collect::<Result<_, _>>() {
                Err(error) if (error.is(CONFLICT) || error.is(NOT_FOUND)) && attempts.next().is_some() => {}
                written => return Ok(written?),
            }
        }
    }

    fn fetch(&self, key: &ClaimKey) -> Result<Value, Failure> {
        let claim: Value = self.cluster.api.get(&key.place())?.ok_or_else(|| {
            Failure::postponed(format!(
                "there is no resourceclaim {key}; `kubectl get resourceclaims -n {}` lists those there are",
                key.namespace
            ))
        })?;
        let is_ours = Marks(&self.node.name).traces(&claim).reservations.contains(&self.consumer.uid);
        if !claim["metadata"]["deletionTimestamp"].is_null() && !is_ours {
            return Err(Failure::postponed(format!(
                "the resourceclaim {key} is being deleted; create it anew"
            )));
        }
        Ok(claim)
    }

    /// For those that have no allocation.
    fn allocate(&self, claims: &[Value]) -> Result<HashMap<ClaimKey, Value>, Failure> {
        let open = claims.iter().filter(|claim| claim["status"]["allocation"].is_null());
        let open: Vec<_> =
            open.map(|claim| (ClaimKey::of(claim), ClaimKey::of(claim).to_string(), claim)).collect();
        if open.is_empty() {
            return Ok(HashMap::new());
        }
        let (api, mut class_names, mut classes) = (&self.cluster.api, BTreeSet::new(), BTreeMap::new());
        let specs: Vec<_> = open.iter().map(|(_, label, claim)| (label.as_str(), &claim["spec"])).collect();
        for (label, spec) in &specs {
            class_names.extend(classes_of(label, spec)?);
        }
        for name in class_names {
            classes.extend(api.get(&ApiPath::of::<DeviceClass>().named(&name))?.map(|class| (name, class)));
        }
        // A watch could be behind our own latest allocation.
        let slices = api.list::<Value>(&slices_of(&self.cluster), |it| serde_json::from_str(it))?.items;
        let others = api
            .list(&ApiPath::of::<ResourceClaim>(), |it| Ok(Reserved::of(&serde_json::from_str(it)?)))?
            .items;
        let held = others
            .iter()
            .chain(&self.prepared)
            .flat_map(|claim| claim.devices.iter().map(|device| (device.clone(), claim.key.to_string())));
        let stock = Stock {
            node: &self.node.name,
            slices: &slices,
            classes: &classes,
            held: &held.collect(),
            unhealthy: &self.unhealthy,
        };
        let allocations = allocate(&specs, &stock)?;
        Ok(open.iter().map(|(key, ..)| key.clone()).zip(allocations).collect())
    }

    fn check_reach(&self, key: &ClaimKey, allocation: &Value) -> Result<(), Failure> {
        let required = Option::deserialize(&allocation["nodeSelector"]).map_err(Failure::lasting)?;
        if !self.node.meets(&Some(VolumeNodeAffinity { required })) {
            return Err(Failure::postponed(format!(
                "the resourceclaim {key} is allocated devices of another node; release it there, or use another claim"
            )));
        }
        let absent =
            devices_in(allocation).into_iter().find(|device| !self.running_drivers.contains(&device.driver));
        absent.map_or(Ok(()), |device| Err(Failure::postponed(no_driver(&device.driver))))
    }

    fn write(
        &self,
        key: &ClaimKey,
        mut claim: Value,
        allocation: Option<&Value>,
    ) -> Result<Reserved, ApiError> {
        let (api, marks) = (&self.cluster.api, Marks(&self.node.name));
        if let Some(patch) = marks.add_finalizers(&claim, allocation.is_some()) {
            claim = writes::patch(api, &key.place(), version_of(&claim), patch)?;
        }
        if let Some(patch) = marks.reserve(&claim, &self.consumer, allocation) {
            claim = writes::patch(api, &key.place().status(), version_of(&claim), patch)?;
        }
        Ok(Reserved::of(&claim))
    }
}

/// Takes back what this node has written on the claim, except what the `holders` need.
pub fn tidy(cluster: &Cluster, key: &ClaimKey, holders: &BTreeSet<String>) -> Result<(), ApiError> {
    let marks = Marks(&cluster.node_name);
    let amend = |place: ApiPath, known, change: &dyn Fn(&Value) -> Option<Value>| {
        cluster.api.amend_with(writes::patch, &place, known, change)
    };
    let Some(claim) = amend(key.place().status(), None, &|claim| marks.unreserve(claim, holders))? else {
        return Ok(());
    };
    amend(key.place(), Some(claim), &|claim| marks.remove_finalizers(claim, holders)).map(drop)
}
