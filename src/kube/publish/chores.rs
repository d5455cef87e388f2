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
/// As kubelet's lease does.
const PERIODS_PER_LEASE: u64 = 4;

/// How the Node's Lease stood at the latest heartbeat.
#[derive(Clone)]
pub enum Tenure {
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
    let (api, place) = (&cluster.api, ApiPath::of::<Node>().named(&cluster.node_name));
    let node = known.map_or_else(|| find_or_create(cluster, &place, &new_node(&cluster.node_name)), Ok)?;
    let is_ours = |node: &Value| kubelet_version(node).is_none();
    let node = api.amend(&place, Some(node), |node| offer.node_patch(node).filter(|_| is_ours(node)))?;
    let node = api.amend(&place.status(), node, |node| offer.status_patch(node).filter(|_| is_ours(node)))?;
    let Some(version) = api.server_version()? else { return Ok(node) };
    api.amend(&place.status(), node, |node| version_patch(node, &version).filter(|_| is_ours(node)))
}

pub fn publish_csi_node(
    cluster: &Cluster,
    offer: &Offer,
    node: &Value,
    known: Option<Value>,
) -> Result<Option<Value>, ApiError> {
    let place = ApiPath::of::<CSINode>().named(&cluster.node_name);
    let metadata = json!({ "name": cluster.node_name, "ownerReferences": owner_references(node) });
    let empty = json!({ "metadata": metadata, "spec": { "drivers": [] } });
    let csi_node = known.map_or_else(|| find_or_create(cluster, &place, &empty), Ok)?;
    cluster.api.amend(&place, Some(csi_node), |csi_node| offer.csi_node_patch(csi_node, node))
}

/// A watch may not have shown it yet.
fn find_or_create(cluster: &Cluster, place: &ApiPath, new: &Value) -> Result<Value, ApiError> {
    cluster.api.get(place)?.map_or_else(|| cluster.api.create(place, new), Ok)
}

pub fn beat(
    cluster: &Cluster,
    holder: &str,
    node: Option<&Value>,
    before: Option<Tenure>,
) -> Result<Tenure, ApiError> {
    let place = ApiPath::of::<Lease>().within("kube-node-lease").named(&cluster.node_name);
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
    let (known, rival) = match before {
        Some(Tenure::Ours(lease)) => (Some(lease), None),
        Some(Tenure::Theirs { lease, unchanged_since }) => (None, Some((lease, unchanged_since))),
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
        cluster.api.amend(&place, known, |lease| is_free(lease).then(|| later_than(lease, &renewal)))?;
    let lease = lease.map_or_else(|| cluster.api.create(&place, &renewal), Ok)?;
    Ok(match lease["spec"]["holderIdentity"] == holder {
        true => Tenure::Ours(lease),
        false => Tenure::Theirs { unchanged_since: unchanged_since(&lease), lease },
    })
}

/// The node controller counts a renewal only if its time is later than the last, though our clock be set back.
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
