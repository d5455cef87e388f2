//! The patches that bring the Node and the CSINode in line with this machine. No I/O is done here.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::base::text::is_dns_name;
use crate::kube::{Labels, Size, is_valid_label, items, now};

/// The annotation that tells our labels and resources from those that others have put on the Node.
const OWNED: &str = "nodeplug.local/published";
/// The key of our taint, and of a label by which a DaemonSet that tolerates every taint can leave this Node out.
pub const NO_PODS: &str = "nodeplug.local/no-pods";
/// Ends the `kubeletVersion` that we publish, which tells it from that of a real kubelet.
const VERSION_SUFFIX: &str = "+nodeplug";
/// The node controller copies each of the first labels to the second, and never removes the copy.
const COPIED_LABELS: [(&str, &str); 2] =
    [("kubernetes.io/os", "beta.kubernetes.io/os"), ("kubernetes.io/arch", "beta.kubernetes.io/arch")];

#[derive(Clone, Copy, PartialEq)]
pub struct Supply {
    pub capacity: usize,
    pub allocatable: usize,
}

#[derive(Clone, PartialEq)]
pub struct CsiEntry {
    pub node_id: String,
    pub topology: Labels,
    pub max_volumes: Option<i32>,
}

/// What there is to publish.
#[derive(Clone, Default)]
pub struct Offer {
    pub labels: Labels,
    pub resources: BTreeMap<String, Supply>,
    pub drivers: BTreeMap<String, CsiEntry>,
    /// While this is false, nothing is taken back: what is missing may belong to a plugin that has yet to register
    /// with a restarted daemon.
    pub is_complete: bool,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Owned {
    labels: BTreeSet<String>,
    resources: BTreeSet<String>,
}

impl Owned {
    fn of(node: &Value) -> Self {
        serde_json::from_str(node["metadata"]["annotations"][OWNED].as_str().unwrap_or_default())
            .unwrap_or_default()
    }
}

pub fn new_node(name: &str) -> Value {
    json!({ "metadata": { "name": name }, "spec": { "taints": [taint()] } })
}

fn taint() -> Value {
    json!({ "key": NO_PODS, "effect": "NoSchedule" })
}

/// `None` unless a real kubelet has written the Node's version.
pub fn kubelet_version(node: &Value) -> Option<&str> {
    let version = node["status"]["nodeInfo"]["kubeletVersion"].as_str()?;
    (!version.is_empty() && !version.ends_with(VERSION_SUFFIX)).then_some(version)
}

/// Publishes the server's version as the Node's. kubeadm does not upgrade a cluster in which a node's version cannot
/// be parsed, or is far behind.
pub fn version_patch(node: &Value, server_version: &str) -> Option<Value> {
    let release = server_version.split(['-', '+']).next()?;
    let version = format!("{release}{VERSION_SUFFIX}");
    (node["status"]["nodeInfo"]["kubeletVersion"] != version)
        .then(|| json!({ "status": { "nodeInfo": { "kubeletVersion": version } } }))
}

pub fn labels_of(node: &Value) -> Labels {
    Labels::deserialize(&node["metadata"]["labels"]).unwrap_or_default()
}

/// The cluster deletes an object that has these references along with the Node.
pub fn owner_references(node: &Value) -> Value {
    json!([{ "apiVersion": "v1", "kind": "Node", "name": node["metadata"]["name"], "uid": node["metadata"]["uid"] }])
}

/// Sets or removes the entry. Returns whether the map has changed.
fn replace<T: Clone + PartialEq>(map: &mut BTreeMap<String, T>, name: String, value: Option<T>) -> bool {
    let before = map.remove(&name);
    if let Some(value) = &value {
        map.insert(name, value.clone());
    }
    before != value
}

impl Offer {
    /// Each of these two returns whether the offer has changed.
    pub fn set_resource(&mut self, name: String, supply: Option<Supply>) -> bool {
        replace(&mut self.resources, name, supply)
    }

    pub fn set_driver(&mut self, name: String, entry: Option<CsiEntry>) -> bool {
        replace(&mut self.drivers, name, entry)
    }

    /// Labels from the flags win over the drivers' topology. An invalid label is left out, since the server would
    /// refuse the valid ones along with it.
    fn wanted_labels(&self) -> BTreeMap<&String, &String> {
        let all = self.drivers.values().flat_map(|driver| &driver.topology).chain(&self.labels);
        all.filter(|(key, value)| is_valid_label(key, value)).collect()
    }

    /// What cannot be published, and why.
    pub fn conflicts(&self, node: &Value) -> Vec<String> {
        let owned = Owned::of(node);
        let present = labels_of(node);
        let taken = self.wanted_labels().into_iter().filter_map(|(key, value)| {
            let other = present.get(key).filter(|other| *other != value && !owned.labels.contains(key))?;
            Some(format!(
                "someone has labelled the Node {key}={other}, and here it is {value}; remove that label"
            ))
        });
        let all = self.drivers.values().flat_map(|driver| &driver.topology).chain(&self.labels);
        let invalid = all.filter(|(key, value)| !is_valid_label(key, value));
        let invalid =
            invalid.map(|(key, value)| format!("{key}={value} cannot label the Node; shorten or correct it"));
        taken.chain(invalid).collect()
    }

    pub fn node_patch(&self, node: &Value) -> Option<Value> {
        let before = Owned::of(node);
        let present = labels_of(node);
        let wanted = self.wanted_labels();
        let mut owned = Owned::default();
        let mut labels = Map::new();
        for (&key, &value) in &wanted {
            if before.labels.contains(key) || !present.contains_key(key) {
                owned.labels.insert(key.clone());
                if present.get(key) != Some(value) {
                    labels.insert(key.clone(), value.as_str().into());
                }
            }
        }
        for key in before.labels.iter().filter(|key| !wanted.contains_key(key)) {
            if self.is_complete {
                let copies = COPIED_LABELS.iter().filter(|(original, _)| original == key);
                labels.extend(copies.map(|(_, copy)| (copy.to_string(), Value::Null)));
                labels.insert(key.clone(), Value::Null);
            } else {
                owned.labels.insert(key.clone());
            }
        }
        // A resource stays ours until it has been set to zero.
        let not_zero =
            before.resources.iter().filter(|name| count(node, "capacity", name).is_some_and(|it| it > 0));
        owned.resources = self.resources.keys().chain(not_zero).cloned().collect();

        let taints = items(&node["spec"]["taints"]);
        let is_tainted = taints.iter().any(|taint| taint["key"] == NO_PODS);
        (owned != before || !labels.is_empty() || !is_tainted).then(|| {
            let taints: Vec<_> = taints.iter().cloned().chain((!is_tainted).then(taint)).collect();
            let annotations = json!({ OWNED: json!(owned).to_string() });
            json!({ "metadata": { "labels": labels, "annotations": annotations }, "spec": { "taints": taints } })
        })
    }

    pub fn status_patch(&self, node: &Value) -> Option<Value> {
        const NONE: Supply = Supply { capacity: 0, allocatable: 0 };
        let owned = Owned::of(node).resources;
        let gone = owned.iter().filter(|name| self.is_complete && !self.resources.contains_key(*name));
        let zeroed = gone.map(String::as_str).chain(["pods"]).map(|name| (name, &NONE));
        let mut status = json!({});
        for (name, supply) in self.resources.iter().map(|(name, supply)| (&**name, supply)).chain(zeroed) {
            for (field, wanted) in [("capacity", supply.capacity), ("allocatable", supply.allocatable)] {
                if count(node, field, name) != wanted.try_into().ok() {
                    status[field][name] = wanted.to_string().into();
                }
            }
        }
        let conditions = items(&node["status"]["conditions"]);
        if !conditions.iter().any(|it| it["type"] == "Ready" && it["status"] == "True") {
            let ready = json!({
                "type": "Ready", "status": "True", "reason": "NodeplugReady", "message": "nodeplug is running",
                "lastHeartbeatTime": now(), "lastTransitionTime": now(),
            });
            // The node controller adds kubelet's other conditions, as unknown, when it misses a heartbeat.
            let is_placeholder =
                |it: &Value| it["reason"].as_str().is_some_and(|it| it.starts_with("NodeStatus"));
            let others = conditions.iter().filter(|it| it["type"] != "Ready" && !is_placeholder(it));
            status["conditions"] = others.cloned().chain([ready]).collect();
        }
        (status != json!({})).then(|| json!({ "status": status }))
    }

    /// The server refuses any change to a driver's entry. So an entry that differs is first removed, and the next
    /// patch adds it again.
    pub fn csi_node_patch(&self, csi_node: &Value, node: &Value) -> Option<Value> {
        let present = items(&csi_node["spec"]["drivers"]);
        let wanted = self.drivers.iter().filter(|(name, _)| is_dns_name(&name.to_lowercase()));
        let wanted: Vec<_> = wanted.map(|(name, entry)| entry.json(name)).collect();
        let has_namesake =
            |list: &[Value], entry: &Value| list.iter().any(|other| other["name"] == entry["name"]);
        let stays =
            |entry: &&Value| wanted.contains(entry) || (!self.is_complete && !has_namesake(&wanted, entry));
        let new = wanted.iter().filter(|entry| !has_namesake(present, entry));
        let drivers: Vec<_> = present.iter().filter(stays).chain(new).cloned().collect();
        let owners = owner_references(node);
        (drivers != present || csi_node["metadata"]["ownerReferences"] != owners)
            .then(|| json!({ "metadata": { "ownerReferences": owners }, "spec": { "drivers": drivers } }))
    }
}

impl CsiEntry {
    /// The entry in the form in which the server returns it, so that the two can be compared.
    fn json(&self, name: &str) -> Value {
        let keys: Vec<_> =
            self.topology.iter().filter(|(key, value)| is_valid_label(key, value)).map(|it| it.0).collect();
        let mut entry = json!({ "name": name, "nodeID": self.node_id, "topologyKeys": (!keys.is_empty()).then_some(keys) });
        if let Some(count) = self.max_volumes {
            entry["allocatable"] = json!({ "count": count });
        }
        entry
    }
}

/// Reads the count as a quantity, since the server rewrites 1000 as 1k.
fn count(node: &Value, field: &str, resource: &str) -> Option<i64> {
    Some(node["status"][field][resource].as_str()?.parse::<Size>().ok()?.bytes())
}

#[cfg(test)]
mod tests {
    use json_patch::merge;

    use super::*;

    /// Returns how many patches it took.
    fn converge(offer: &Offer, node: &mut Value) -> usize {
        let step = || offer.node_patch(node).or_else(|| offer.status_patch(node)).map(|it| merge(node, &it));
        std::iter::from_fn(step).take(10).count()
    }

    #[test]
    fn only_what_is_ours_is_changed_or_taken_back() {
        let mut node = json!({
            "metadata": { "labels": { "rack": "7", "zone": "a" } },
            "spec": { "taints": [{ "key": "theirs" }] },
            "status": { "capacity": { "a/theirs": "1" } },
        });
        let labels = [("rack", "8"), ("zone", "a"), ("row", "1"), ("bad", "a b")];
        let offer = Offer {
            labels: labels.map(|(key, value)| (key.into(), value.into())).into(),
            resources: [("a/gpu".into(), Supply { capacity: 1000, allocatable: 3 })].into(),
            ..Offer::default()
        };
        assert_eq!(converge(&offer, &mut node), 2);
        assert_eq!(node["metadata"]["labels"], json!({ "rack": "7", "zone": "a", "row": "1" }));
        assert_eq!(node["spec"]["taints"], json!([{ "key": "theirs" }, taint()]));
        assert_eq!(offer.conflicts(&node).len(), 2);
        node["status"]["capacity"]["a/gpu"] = "1k".into();
        assert_eq!((converge(&offer, &mut node), converge(&Offer::default(), &mut node)), (0, 0));

        converge(&Offer { is_complete: true, ..Offer::default() }, &mut node);
        assert_eq!(node["metadata"]["labels"], json!({ "rack": "7", "zone": "a" }));
        assert_eq!(node["status"]["capacity"], json!({ "a/theirs": "1", "a/gpu": "0", "pods": "0" }));
    }
}
