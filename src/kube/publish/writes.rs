//! The writes that keep this machine's objects current. Each runs on a pool thread, and writes only what differs.

use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::CSINode;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::{Value, json};

use super::node::{Offer, kubelet_version, new_node, owner_references, version_patch};
use crate::kube::{ApiError, ApiPath, Cluster};

/// Tells an operator where the holder of a Lease runs.
pub const HOST: &str = "nodeplug.local/host";
/// A Lease lasts for this many heartbeats, as kubelet's does.
const PERIODS_PER_LEASE: u64 = 4;

/// Who held the Node's Lease at the latest heartbeat.
#[derive(Clone)]
pub enum LeaseState {
    Ours(Value),
    /// Clocks differ, so a lease has run out only once we have seen it unchanged for its duration.
    Theirs {
        lease: Value,
        unchanged_since: Instant,
    },
}

/// Returns the Node as it then is. `None` means that it was deleted meanwhile.
pub fn publish_node(
    cluster: &Cluster,
    offer: &Offer,
    known: Option<Value>,
) -> Result<Option<Value>, ApiError> {
    let api = &cluster.api;
    let path = ApiPath::of::<Node>().named(&cluster.node_name);
    let node = known.map_or_else(|| find_or_create(cluster, &path, &new_node(&cluster.node_name)), Ok)?;
    let is_ours = |node: &Value| kubelet_version(node).is_none();
    let node = api.amend(&path, Some(node), |node| offer.node_patch(node).filter(|_| is_ours(node)))?;
    let node = api.amend(&path.status(), node, |node| offer.status_patch(node).filter(|_| is_ours(node)))?;
    let Some(version) = api.server_version()? else { return Ok(node) };
    api.amend(&path.status(), node, |node| version_patch(node, &version).filter(|_| is_ours(node)))
}

pub fn publish_csi_node(
    cluster: &Cluster,
    offer: &Offer,
    node: &Value,
    known: Option<Value>,
) -> Result<Option<Value>, ApiError> {
    let path = ApiPath::of::<CSINode>().named(&cluster.node_name);
    let metadata = json!({ "name": cluster.node_name, "ownerReferences": owner_references(node) });
    let empty = json!({ "metadata": metadata, "spec": { "drivers": [] } });
    let csi_node = known.map_or_else(|| find_or_create(cluster, &path, &empty), Ok)?;
    cluster.api.amend(&path, Some(csi_node), |csi_node| offer.csi_node_patch(csi_node, node))
}

/// Reads the object first, since it may exist although no watch has shown it yet.
fn find_or_create(cluster: &Cluster, path: &ApiPath, new: &Value) -> Result<Value, ApiError> {
    cluster.api.get(path)?.map_or_else(|| cluster.api.create(path, new), Ok)
}

pub fn renew_lease(
    cluster: &Cluster,
    holder: &str,
    node: Option<&Value>,
    before: Option<LeaseState>,
) -> Result<LeaseState, ApiError> {
    let path = ApiPath::of::<Lease>().within("kube-node-lease").named(&cluster.node_name);
    let seconds = PERIODS_PER_LEASE * cluster.config.heartbeat_period.as_secs().max(1);
    let renewal = json!({
        "metadata": {
            "name": cluster.node_name,
            "annotations": { HOST: rustix::system::uname().nodename().to_string_lossy() },
            "ownerReferences": node.map(owner_references),
        },
        "spec": {
            "holderIdentity": holder,
            "leaseDurationSeconds": seconds,
            "renewTime": MicroTime(k8s_openapi::jiff::Timestamp::now()),
        },
    });
    // Our own Lease saves a read. Another holder's Lease is only compared, to see whether it is still renewed.
    let (known, rival) = match before {
        Some(LeaseState::Ours(lease)) => (Some(lease), None),
        Some(LeaseState::Theirs { lease, unchanged_since }) => (None, Some((lease, unchanged_since))),
        None => (None, None),
    };
    let unchanged_since = |lease: &Value| {
        rival
            .as_ref()
            .filter(|(seen, _)| seen["spec"] == lease["spec"])
            .map_or_else(Instant::now, |(_, since)| *since)
    };
    let is_free = |lease: &Value| {
        let duration =
            Duration::from_secs(lease["spec"]["leaseDurationSeconds"].as_u64().unwrap_or_default());
        lease["spec"]["holderIdentity"].as_str().is_none_or(|other| ["", holder].contains(&other))
            || unchanged_since(lease).elapsed() >= duration
    };
    let lease =
        cluster.api.amend(&path, known, |lease| is_free(lease).then(|| later_than(lease, &renewal)))?;
    let lease = lease.map_or_else(|| cluster.api.create(&path, &renewal), Ok)?;
    Ok(match lease["spec"]["holderIdentity"] == holder {
        true => LeaseState::Ours(lease),
        false => LeaseState::Theirs { unchanged_since: unchanged_since(&lease), lease },
    })
}

/// Returns the renewal with a time that is later than the Lease's. The node controller counts no other renewal, and
/// our clock may have been set back.
fn later_than(lease: &Value, renewal: &Value) -> Value {
    let time = |lease: &Value| lease["spec"]["renewTime"].as_str()?.parse::<jiff::Timestamp>().ok();
    let mut renewal = renewal.clone();
    if let Some(next) = time(lease).and_then(|last| last.checked_add(Duration::from_millis(1)).ok())
        && time(&renewal) < Some(next)
    {
        renewal["spec"]["renewTime"] = json!(MicroTime(next));
    }
    renewal
}
