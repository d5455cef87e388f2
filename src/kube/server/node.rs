//! The objects that exist from the start: the usual namespaces, and the Node and the CSINode of this machine.
//!
//! They are made anew at each start, and stored only once a client changes them. So a daemon without clients writes
//! nothing for them.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::object::{Key, Object};
use super::{Kind, VERSION};
use crate::kube::publish::{Offer, new_node, version_patch};

pub const FIXED_NAMESPACES: [&str; 4] = ["default", "kube-node-lease", "kube-public", "kube-system"];

/// What keeps the UIDs and the ages of these objects the same from one start to the next.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Origin {
    pub uid: String,
    pub time: String,
}

/// Adds what `stored` lacks, and leaves out a Node of an earlier name.
pub fn with_fixed_objects(mut stored: Vec<Object>, node: &str, origin: &Origin, version: u64) -> Vec<Object> {
    stored.retain(|object| object.key.kind != Kind::Node || object.key.name() == node);
    let namespace = |name| {
        let metadata = json!({ "name": name, "labels": { "kubernetes.io/metadata.name": name } });
        let content = json!({ "metadata": metadata, "spec": { "finalizers": ["kubernetes"] }, "status": { "phase": "Active" } });
        (Kind::Namespace, content)
    };
    let csi_node = json!({ "metadata": { "name": node }, "spec": { "drivers": [] } });
    let fixed = FIXED_NAMESPACES.map(namespace).into_iter();
    for (kind, mut content) in fixed.chain([(Kind::Node, new_node(node)), (Kind::CsiNode, csi_node)]) {
        let key = Key::of(kind, &content);
        if stored.iter().all(|object| object.key != key) {
            content["metadata"]["uid"] = derived_uid(origin, &key).into();
            content["metadata"]["creationTimestamp"] = origin.time.as_str().into();
            stored.push(Object::new(kind, content, version));
        }
    }
    stored
}

fn derived_uid(origin: &Origin, key: &Key) -> String {
    let digest = Sha256::digest(format!("{} {} {}", origin.uid, key.kind.name(), key.path));
    let bytes = std::array::from_fn(|index| digest[index]);
    uuid::Builder::from_random_bytes(bytes).into_uuid().to_string()
}

/// Returns the Node with what the daemon offers.
pub fn updated_node(mut node: Value, offer: &Offer) -> Value {
    let mut apply = |make_patch: &dyn Fn(&Value) -> Option<Value>| {
        if let Some(patch) = make_patch(&node) {
            json_patch::merge(&mut node, &patch);
        }
    };
    apply(&|node| offer.node_patch(node));
    apply(&|node| offer.status_patch(node));
    apply(&|node| version_patch(node, VERSION));
    node
}

pub fn updated_csi_node(mut csi_node: Value, node: &Value, offer: &Offer) -> Value {
    // An entry that has changed takes two patches.
    for _ in 0..2 {
        if let Some(patch) = offer.csi_node_patch(&csi_node, node) {
            json_patch::merge(&mut csi_node, &patch);
        }
    }
    csi_node
}
