//! The finalizers, reservations and allocations that this node writes on a ResourceClaim, and the merge patches that
//! add and remove them. No I/O is done here.
//!
//! Invariant: a finalizer is added before the reservation or allocation that it stands for, and is removed after it.
//! So the resource claim alone shows what a crash has left undone. A generated resource claim has an annotation from
//! its creation on, so one that no grant accounts for is found too.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Value, json};

use super::objects::{AllocationResult, ConsumerReference, ResourceClaim};
use super::{ClaimKey, Consumer};
use crate::kube::{IN_USE, mark, node_behind};

const ALLOCATED: &str = "allocated";
/// The value of this annotation is the resource claim's own `NAMESPACE/NAME`. So a user's copy of a generated resource
/// claim is not taken for a generated one.
const GENERATED: &str = "generated";
const GROUP: &str = "nodeplug.local";
const SCHEDULERS_FINALIZER: &str = "resource.kubernetes.io/delete-protection";

/// Reads and writes the marks of one node. A method that returns a patch returns `None` if nothing has to change.
#[derive(Clone, Copy)]
pub struct Marks<'a> {
    pub node: &'a str,
}

/// The marks of this node that a resource claim has.
pub struct PresentMarks {
    /// The UIDs of the grants that it is reserved for.
    reservations: BTreeSet<String>,
    /// There is a finalizer to remove, or the resource claim itself to delete, once no grant holds it.
    needs_a_holder: bool,
}

impl PresentMarks {
    pub fn are_for(&self, grant: &Consumer) -> bool {
        self.reservations.contains(&grant.uid)
    }

    /// `holders` are the UIDs of the grants that hold the resource claim.
    pub fn are_more_than_needed_by(&self, holders: &BTreeSet<String>) -> bool {
        !self.reservations.is_subset(holders) || (self.needs_a_holder && holders.is_empty())
    }
}

/// Returns the node that has generated the resource claim for a grant, if one has.
pub fn maker_of(json: &str, key: &ClaimKey) -> serde_json::Result<Option<String>> {
    #[derive(Deserialize)]
    struct Object {
        metadata: Metadata,
    }
    #[derive(Deserialize)]
    struct Metadata {
        annotations: Option<BTreeMap<String, String>>,
    }

    // Without that word it cannot have the annotation, so it need not be parsed again.
    if !json.contains(GENERATED) {
        return Ok(None);
    }
    let annotations = serde_json::from_str::<Object>(json)?.metadata.annotations.unwrap_or_default();
    let key = key.to_string();
    let mut naming_it = annotations.iter().filter(|(_, value)| **value == key);
    Ok(naming_it.find_map(|(name, _)| node_behind(name, GENERATED)).map(str::to_owned))
}

impl Marks<'_> {
    /// `is_generated` says whether this node has generated the resource claim.
    pub fn present_on(self, claim: &ResourceClaim, is_generated: bool) -> Option<PresentMarks> {
        let reservations = self.reservations(claim);
        let has_finalizer = self.has_finalizer(claim, IN_USE) || self.has_finalizer(claim, ALLOCATED);
        let needs_a_holder = has_finalizer || (is_generated && claim.metadata.deletion_timestamp.is_none());
        (needs_a_holder || !reservations.is_empty()).then_some(PresentMarks { reservations, needs_a_holder })
    }

    /// The UIDs of this node's grants that the resource claim is reserved for.
    pub fn reservations(self, claim: &ResourceClaim) -> BTreeSet<String> {
        let ours = claim.status.reserved_for.iter().filter(|entry| self.is_ours(entry));
        ours.map(|entry| entry.uid.clone()).collect()
    }

    /// The name of the first of those grants.
    pub fn first_grant(self, claim: &ResourceClaim) -> Option<&str> {
        let entry = claim.status.reserved_for.iter().find(|entry| self.is_ours(entry))?;
        entry.name.split_once('/').map(|(_node, grant)| grant)
    }

    pub fn is_reserved_by_others(self, claim: &ResourceClaim) -> bool {
        claim.status.reserved_for.iter().any(|entry| !self.is_ours(entry))
    }

    pub fn has_finalizers_of_others(self, claim: &ResourceClaim) -> bool {
        claim.metadata.finalizers.iter().any(|finalizer| !self.finalizers().contains(finalizer))
    }

    /// Marks a resource claim that is yet to be created. It gets its finalizers at once, which saves a write.
    pub fn mark_as_generated(self, object: &mut Value, key: &ClaimKey) {
        object["metadata"]["annotations"][mark(self.node, GENERATED)] = key.to_string().into();
        object["metadata"]["finalizers"] = self.finalizers().to_vec().into();
    }

    /// For a generated resource claim that is about to be deleted.
    pub fn remove_all_finalizers(self, claim: &ResourceClaim) -> Option<Value> {
        finalizers_patch(claim, &[])
    }

    pub fn add_finalizers(self, claim: &ResourceClaim, is_allocating: bool) -> Option<Value> {
        let mut finalizers = claim.metadata.finalizers.clone();
        if !self.has_finalizer(claim, IN_USE) {
            finalizers.push(mark(self.node, IN_USE));
        }
        if (is_allocating || self.has_allocated(claim)) && !self.has_finalizer(claim, ALLOCATED) {
            finalizers.push(mark(self.node, ALLOCATED));
        }
        finalizers_patch(claim, &finalizers)
    }

    pub fn reserve(
        self,
        claim: &ResourceClaim,
        consumer: &Consumer,
        allocation: Option<&AllocationResult>,
    ) -> Option<Value> {
        if self.reservations(claim).contains(&consumer.uid) {
            return None;
        }
        let entry = ConsumerReference {
            api_group: Some(GROUP.to_owned()),
            resource: "grants".to_owned(),
            name: format!("{}/{}", self.node, consumer.name),
            uid: consumer.uid.clone(),
            ..Default::default()
        };
        let entries: Vec<_> = claim.status.reserved_for.iter().chain([&entry]).collect();
        Some(match allocation {
            Some(allocation) => json!({ "status": { "reservedFor": entries, "allocation": allocation } }),
            None => json!({ "status": { "reservedFor": entries } }),
        })
    }

    /// Removes this node's reservations, except those of the `holders`, which are the UIDs of the grants that still
    /// hold the resource claim. An allocation that this node made is removed with the last reservation.
    pub fn unreserve(self, claim: &ResourceClaim, holders: &BTreeSet<String>) -> Option<Value> {
        let entries = &claim.status.reserved_for;
        let kept: Vec<_> =
            entries.iter().filter(|entry| !self.is_ours(entry) || holders.contains(&entry.uid)).collect();
        if kept.is_empty() && holders.is_empty() && self.has_allocated(claim) {
            return Some(json!({ "status": { "reservedFor": null, "allocation": null, "devices": null } }));
        }
        (kept.len() < entries.len()).then(|| json!({ "status": { "reservedFor": kept } }))
    }

    /// Removes those of this node's finalizers that stand for no holder, reservation or allocation.
    pub fn remove_finalizers(self, claim: &ResourceClaim, holders: &BTreeSet<String>) -> Option<Value> {
        let mut finalizers = claim.metadata.finalizers.clone();
        if holders.is_empty() && self.reservations(claim).is_empty() {
            finalizers.retain(|finalizer| *finalizer != mark(self.node, IN_USE));
        }
        if !self.has_allocated(claim) {
            finalizers.retain(|finalizer| *finalizer != mark(self.node, ALLOCATED));
        }
        finalizers_patch(claim, &finalizers)
    }

    /// Whether this node made the allocation. The finalizer alone does not prove that, since another allocator may
    /// have written its allocation between this node's two writes. An allocation that names no node is taken for
    /// ours, and is only ever removed while nobody has the resource claim reserved.
    fn has_allocated(self, claim: &ResourceClaim) -> bool {
        let Some(allocation) = &claim.status.allocation else { return false };
        let could_be_ours = selected_node(allocation).is_none_or(|node| node == self.node);
        could_be_ours && (self.has_finalizer(claim, ALLOCATED) || self.has_lost_finalizers(claim))
    }

    /// `kubectl replace` drops all finalizers and keeps the status. Nobody else would then remove the allocation.
    fn has_lost_finalizers(self, claim: &ResourceClaim) -> bool {
        let is_the_schedulers = claim.metadata.finalizers.iter().any(|it| it == SCHEDULERS_FINALIZER);
        !self.reservations(claim).is_empty() && !self.has_finalizer(claim, IN_USE) && !is_the_schedulers
    }

    fn finalizers(self) -> [String; 2] {
        [IN_USE, ALLOCATED].map(|purpose| mark(self.node, purpose))
    }

    fn has_finalizer(self, claim: &ResourceClaim, purpose: &str) -> bool {
        claim.metadata.finalizers.contains(&mark(self.node, purpose))
    }

    fn is_ours(self, entry: &ConsumerReference) -> bool {
        let node = entry.name.split_once('/').map(|(node, _grant)| node);
        entry.api_group.as_deref() == Some(GROUP) && node == Some(self.node)
    }
}

fn finalizers_patch(claim: &ResourceClaim, finalizers: &[String]) -> Option<Value> {
    (finalizers != claim.metadata.finalizers).then(|| json!({ "metadata": { "finalizers": finalizers } }))
}

/// The first value of the first field in the node selector. That is where the allocator puts the node's name.
fn selected_node(allocation: &AllocationResult) -> Option<&str> {
    let term = allocation.node_selector.as_ref()?.node_selector_terms.first()?;
    let field = term.match_fields.as_ref()?.first().filter(|field| field.operator == "In")?;
    field.values.as_ref()?.first().map(String::as_str)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patches_keep_the_reservations_and_finalizers_of_others() {
        let pod = json!({ "resource": "pods", "name": "web", "uid": "p", "novelty": [1] });
        let far = json!({ "apiGroup": GROUP, "resource": "grants", "name": "n2/job", "uid": "f" });
        let ours = json!({ "apiGroup": GROUP, "resource": "grants", "name": "n1/job", "uid": "g" });
        let claim = |finalizers: &[&str], entries: &[&Value]| -> ResourceClaim {
            let claim =
                json!({ "metadata": { "finalizers": finalizers }, "status": { "reservedFor": entries } });
            serde_json::from_value(claim).unwrap()
        };
        let finalizers = |list: &[&str]| Some(json!({ "metadata": { "finalizers": list } }));
        let entries = |list: &[&Value]| Some(json!({ "status": { "reservedFor": list } }));
        let theirs = ["n2.nodeplug.local/in-use"];
        let both = ["n2.nodeplug.local/in-use", "n1.nodeplug.local/in-use"];
        let marks = Marks { node: "n1" };
        let grant = Consumer { uid: "g".into(), name: "job".into() };
        let no_holders = BTreeSet::new();

        let unmarked = claim(&theirs, &[&pod, &far]);
        assert_eq!(marks.add_finalizers(&unmarked, false), finalizers(&both));
        assert_eq!(marks.reserve(&unmarked, &grant, None), entries(&[&pod, &far, &ours]));
        let reserved = claim(&both, &[&pod, &far, &ours]);
        assert_eq!(marks.remove_finalizers(&reserved, &no_holders), None);
        assert_eq!(marks.unreserve(&reserved, &no_holders), entries(&[&pod, &far]));
        assert_eq!(marks.remove_finalizers(&claim(&both, &[&pod, &far]), &no_holders), finalizers(&theirs));
    }
}
