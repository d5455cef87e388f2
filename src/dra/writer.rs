//! Reads and writes single resource claims, and shows the owner each answer. This blocks.

use std::collections::BTreeSet;

use serde_json::Value;
use serde_json::value::RawValue;

use super::cache::{WatchedClaim, version_from};
use super::marks::{Marks, maker_of};
use super::objects::ResourceClaim;
use super::owner::{Link, Message};
use super::{ClaimKey, writes};
use crate::kube::{ApiError, ApiPath, Cluster, NOT_FOUND, despite_conflicts};

#[derive(Clone)]
pub struct Writer {
    pub cluster: Cluster,
    pub owner: Link,
}

/// A resource claim as the server has it.
pub struct Stored {
    /// It has no spec.
    pub claim: ResourceClaim,
    /// The node that has generated it for a grant.
    pub maker: Option<String>,
    pub json: String,
}

impl Writer {
    pub fn marks(&self) -> Marks<'_> {
        Marks { node: &self.cluster.node_name }
    }

    pub fn get(&self, key: &ClaimKey) -> Result<Option<Stored>, ApiError> {
        let json: Option<Box<RawValue>> = self.cluster.api.get(&key.path())?;
        json.map(|json| self.take_answer(key, json.get().to_owned())).transpose()
    }

    pub fn create(&self, key: &ClaimKey, object: &Value) -> Result<ResourceClaim, ApiError> {
        let answer: Box<RawValue> = self.cluster.api.create(&key.path(), object)?;
        Ok(self.take_answer(key, answer.get().to_owned())?.claim)
    }

    /// Applies one of the patches of [`Marks`], if there is one, and makes `claim` the result.
    pub fn patch(
        &self,
        path: &ApiPath,
        claim: &mut ResourceClaim,
        patch: Option<Value>,
    ) -> Result<(), ApiError> {
        if let Some(patch) = patch {
            let answer = writes::patch(&self.cluster.api, path, &claim.metadata.resource_version, patch)?;
            *claim = self.take_answer(&ClaimKey::of(claim), answer.get().to_owned())?.claim;
        }
        Ok(())
    }

    /// Removes what this node has written on the resource claim, except what the `holders` need. One that this node
    /// has generated is deleted once nobody has it reserved.
    pub fn remove_unneeded_marks(&self, key: &ClaimKey, holders: &BTreeSet<String>) -> Result<(), ApiError> {
        let attempt = || self.get(key)?.map_or(Ok(()), |stored| self.remove_marks(key, stored, holders));
        match despite_conflicts(attempt) {
            Err(error) if error.is(NOT_FOUND) => Ok(()),
            result => result,
        }
    }

    fn remove_marks(
        &self,
        key: &ClaimKey,
        stored: Stored,
        holders: &BTreeSet<String>,
    ) -> Result<(), ApiError> {
        let Stored { mut claim, maker, .. } = stored;
        let marks = self.marks();
        let is_unwanted = maker.as_deref() == Some(marks.node) && holders.is_empty();
        let is_to_delete = is_unwanted && !marks.is_reserved_by_others(&claim);
        if is_to_delete && !marks.has_finalizers_of_others(&claim) {
            // Its reservation and its allocation go with it, which saves a write.
            let patch = marks.remove_all_finalizers(&claim);
            self.patch(&key.path(), &mut claim, patch)?;
            self.cluster.api.delete(&key.path(), &claim.metadata.uid)?;
            self.owner.tell(Message::Deleted(key.clone(), version_from(&claim.metadata.resource_version)));
            return Ok(());
        }
        let patch = marks.unreserve(&claim, holders);
        self.patch(&key.path().status(), &mut claim, patch)?;
        let patch = marks.remove_finalizers(&claim, holders);
        self.patch(&key.path(), &mut claim, patch)?;
        if is_to_delete { self.cluster.api.delete(&key.path(), &claim.metadata.uid) } else { Ok(()) }
    }

    fn take_answer(&self, key: &ClaimKey, json: String) -> Result<Stored, ApiError> {
        let read = || {
            let claim = ResourceClaim::read_without_spec(&json)?;
            let maker = maker_of(&json, key)?;
            let watched = WatchedClaim::of(claim.clone(), maker.as_deref(), &json, &self.cluster.node_name)?;
            serde_json::Result::Ok((watched, claim, maker))
        };
        // The cause is left out, since it could quote a secret.
        let (watched, claim, maker) = read().map_err(|_| {
            ApiError::unanswered(format!(
                "the answer about the resourceclaim {key} is not what Kubernetes sends"
            ))
        })?;
        self.owner.tell(Message::Answered(Box::new(watched)));
        Ok(Stored { claim, maker, json })
    }
}
