//! What this node writes on a ResourceClaim, and the patches that take it back. No I/O is done here.
//!
//! Invariant: a finalizer is added before what it stands for, and removed after it. So whatever a crash leaves
//! undone can be read from the claim alone.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Consumer;
use crate::kube::{IN_USE, items, mark};

const ALLOCATED: &str = "allocated";
const GROUP: &str = "nodeplug.local";

/// Holds the node's name.
#[derive(Clone, Copy)]
pub struct Marks<'a>(pub &'a str);

/// What a claim bears of this node.
#[derive(Default)]
pub struct Traces {
    /// The UIDs of the grants.
    pub reservations: BTreeSet<String>,
    pub has_finalizer: bool,
}

impl Marks<'_> {
    pub fn traces(self, claim: &Value) -> Traces {
        let ours = reservations(claim).iter().filter(|entry| self.is_ours(entry));
        Traces {
            reservations: ours.filter_map(|entry| Some(entry["uid"].as_str()?.to_owned())).collect(),
            has_finalizer: [IN_USE, ALLOCATED].iter().any(|what| self.has(claim, what)),
        }
    }

    pub fn add_finalizers(self, claim: &Value, is_allocating: bool) -> Option<Value> {
        let needed = [IN_USE].into_iter().chain(is_allocating.then_some(ALLOCATED));
        let missing: Vec<Value> =
            needed.filter(|what| !self.has(claim, what)).map(|what| mark(self.0, what).into()).collect();
        (!missing.is_empty())
            .then(|| json!({ "metadata": { "finalizers": ([finalizers(claim), &missing].concat()) } }))
    }

    pub fn reserve(self, claim: &Value, consumer: &Consumer, allocation: Option<&Value>) -> Option<Value> {
        if self.traces(claim).reservations.contains(&consumer.uid) {
            return None;
        }
        let name = format!("{}/{}", self.0, consumer.name);
        let entry = json!({ "apiGroup": GROUP, "resource": "grants", "name": name, "uid": consumer.uid });
        let mut patch = json!({ "status": { "reservedFor": ([reservations(claim), &[entry]].concat()) } });
        if let Some(allocation) = allocation {
            patch["status"]["allocation"] = allocation.clone();
        }
        Some(patch)
    }

    /// `holders` are the UIDs of the grants that still have it.
    pub fn unreserve(self, claim: &Value, holders: &BTreeSet<String>) -> Option<Value> {
        let is_held = |entry: &Value| entry["uid"].as_str().is_some_and(|uid| holders.contains(uid));
        let kept: Vec<_> =
            reservations(claim).iter().filter(|entry| !self.is_ours(entry) || is_held(entry)).collect();
        if kept.is_empty() && holders.is_empty() && self.has_allocated(claim) {
            return Some(json!({ "status": { "reservedFor": null, "allocation": null, "devices": null } }));
        }
        (kept.len() < reservations(claim).len()).then(|| json!({ "status": { "reservedFor": kept } }))
    }

    pub fn remove_finalizers(self, claim: &Value, holders: &BTreeSet<String>) -> Option<Value> {
        let is_in_use = !holders.is_empty() || !self.traces(claim).reservations.is_empty();
        let spent = [(IN_USE, is_in_use), (ALLOCATED, self.has_allocated(claim))]
            .map(|(what, is_needed)| (!is_needed).then(|| Value::from(mark(self.0, what))));
        let kept: Vec<_> =
            finalizers(claim).iter().filter(|it| !spent.iter().flatten().any(|spent| spent == *it)).collect();
        (kept.len() < finalizers(claim).len()).then(|| json!({ "metadata": { "finalizers": kept } }))
    }

    /// Our finalizer alone does not say so: another may have allocated it between our two writes.
    fn has_allocated(self, claim: &Value) -> bool {
        let allocation = &claim["status"]["allocation"];
        let selector = &allocation["nodeSelector"];
        let is_for_here = selector["nodeSelectorTerms"][0]["matchFields"][0]["values"][0] == self.0;
        let is_empty = allocation.is_object() && items(&allocation["devices"]["results"]).is_empty();
        self.has(claim, ALLOCATED) && (is_for_here || is_empty)
    }

    fn has(self, claim: &Value, what: &str) -> bool {
        finalizers(claim).contains(&mark(self.0, what).into())
    }

    fn is_ours(self, entry: &Value) -> bool {
        let node = entry["name"].as_str().and_then(|name| name.split_once('/')).map(|(node, _)| node);
        entry["apiGroup"] == GROUP && node == Some(self.0)
    }
}

fn reservations(claim: &Value) -> &[Value] {
    items(&claim["status"]["reservedFor"])
}

fn finalizers(claim: &Value) -> &[Value] {
    items(&claim["metadata"]["finalizers"])
}
