//! Who owns a claim or a snapshot, and what each user may do with an object.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::Object;
use super::annotation::{GIVEN, OWNER};
use crate::base::error::Denied;
use crate::base::linux::users::is_admin;
use crate::kube::Annotated;

pub trait Owned {
    fn owner(&self) -> Option<u32>;

    /// Whether root or the daemon's user has applied it for its owner.
    fn is_given(&self) -> bool;

    /// The owner, if that is neither root nor the daemon's user.
    fn member(&self) -> Option<u32> {
        self.owner().filter(|owner| !is_admin(*owner))
    }

    /// Whether a member chose its name and its source. That matters because a volume may be reserved for the name.
    fn is_named_by_member(&self) -> bool {
        self.member().is_some() && !self.is_given()
    }

    /// Whether it may be filled with the data of `source`. A member's data reaches only their own objects, since they
    /// could otherwise fill one of root's by taking the name of its source.
    fn may_read(&self, source: &ObjectMeta) -> bool {
        self.owner() == source.owner() || (!self.is_named_by_member() && source.member().is_none())
    }
}

impl Owned for ObjectMeta {
    fn owner(&self) -> Option<u32> {
        self.annotation(OWNER)?.parse().ok()
    }

    fn is_given(&self) -> bool {
        self.annotation(GIVEN).is_some()
    }
}

/// The user who applies, deletes or mounts.
#[derive(Clone, Copy, Debug)]
pub struct Actor {
    pub uid: u32,
    pub is_admin: bool,
}

impl Actor {
    pub fn new(uid: u32) -> Self {
        Self { uid, is_admin: is_admin(uid) }
    }

    pub fn check(self, object: &Object) -> Result<(), Denied> {
        if self.is_admin {
            return Ok(());
        }
        if !object.kind().has_owner() {
            return Err(Denied(format!(
                "only root and the daemon's user may define or delete a {}; run this with sudo",
                object.kind().name()
            )));
        }
        match object.metadata().owner() {
            Some(owner) if owner != self.uid => Err(Denied(format!(
                "the {} belongs to user {owner}; only they, root and the daemon's user may use, change or delete it",
                object.key()
            ))),
            _ => Ok(()),
        }
    }
}
