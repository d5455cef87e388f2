//! What goes into the binder's core, and what comes out.

use std::path::PathBuf;
use std::sync::Arc;

use serde_json::Value;

use crate::kube::{self, Labels, Membership};
use crate::rpc::Failure;
use crate::storage::binder::error::{Files, Refusal, Unmet};
use crate::storage::binder::{Applied, Bound, Change, Terms};
use crate::storage::objects::{
    Actor, Claim, ContentState, Key, Kind, Manifest, Object, SnapshotContent, Volume,
};
use crate::storage::volumes::{Consumer, CsiSource, Expanded, Order, VolumeId};
use crate::telemetry::events::Event;

/// A `client` is a number that stands for someone who waits. Each gets exactly one answer.
pub enum Input {
    Apply {
        client: u64,
        terms: Terms,
        files: Files<Vec<Manifest>>,
    },
    Delete {
        client: u64,
        actor: Actor,
        key: Key,
        force: bool,
    },
    Bind {
        client: u64,
        consumer: Consumer,
        claims: Vec<Key>,
    },
    /// A stored grant has these claims.
    Hold(Consumer, Vec<Key>),
    /// With the mount point of the disk under a `local` or `hostPath` volume.
    Mounted(Key, Option<PathBuf>),
    /// `grant` is a consumer's UID.
    Release {
        grant: String,
        was_granted: bool,
    },
    /// With the driver's topology, or `None` once no plugin serves it.
    Driver(String, Option<Labels>),

    // These come only without a cluster.
    Committed(anyhow::Result<()>),
    /// With the object that the call was for.
    Answered(Key, Answer),

    // These come only with a cluster.
    Membership(Membership),
    Seen(Kind, kube::Change<Object>),
    /// With the claim that the write was for.
    Written(Key, Result<Written, Unmet>),
}

pub enum Effect {
    Applied(u64, Result<Files<Applied>, Refusal>),
    /// With a notice, unless the object has gone and nothing of it is left.
    Deleted(u64, Result<Option<String>, Refusal>),
    Bound(u64, Result<Vec<Bound>, Failure>),
    Emit(Event),
    /// A grant that was refused its volumes might now have them.
    RetryHint,

    /// It must end in one [`Input::Committed`].
    Commit(Vec<Change>),
    /// It must end in one [`Input::Answered`].
    Call(Key, VolumeId, Box<DriverCall>),

    /// It must end in one [`Input::Written`].
    Patch(Key, Box<Patch>),
    /// Grows the file system if it is mounted, and `then` says so on the claim. It must end in one [`Input::Written`].
    GrowOnNode {
        claim: Key,
        source: Box<CsiSource>,
        bytes: i64,
        then: Option<Box<Patch>>,
    },
}

pub enum DriverCall {
    /// `claim` is as it was before the call, and `volume` as far as it is known beforehand.
    Create {
        claim: Arc<Claim>,
        order: Order,
        volume: Box<Volume>,
    },
    Delete(Arc<Volume>),
    Expand(CsiSource, i64),
    ExpandOnNode(CsiSource, i64),
    /// With the content as it was before the call.
    TakeSnapshot(Arc<SnapshotContent>),
    DeleteSnapshot(Arc<SnapshotContent>),
}

pub enum Answer {
    /// With the claim as it was before the call.
    Created(Arc<Claim>, Result<Box<Volume>, Failure>),
    Deleted(Arc<Volume>),
    /// With the volume's name. It is `None` if the driver cannot expand it yet.
    Expanded(String, Option<Expanded>),
    ExpandedOnNode(bool),
    /// With the content as it was before the call.
    SnapshotTaken(Arc<SnapshotContent>, Result<ContentState, Failure>),
    SnapshotDeleted(Arc<SnapshotContent>),
    /// For any call but one to create a volume or a snapshot.
    Failed(Failure),
}

impl DriverCall {
    /// Returns the way from a failure of this call to its answer.
    pub fn on_failure(&self) -> Box<dyn FnOnce(Failure) -> Answer + Send> {
        match self {
            Self::Create { claim, .. } => {
                let claim = claim.clone();
                Box::new(|failure| Answer::Created(claim, Err(failure)))
            }
            Self::TakeSnapshot(content) => {
                let content = content.clone();
                Box::new(|failure| Answer::SnapshotTaken(content, Err(failure)))
            }
            _ => Box::new(Answer::Failed),
        }
    }
}

/// A merge patch, which holds only if the object in the cluster is still this version.
pub struct Patch {
    pub object: Object,
    pub is_of_status: bool,
    pub change: Value,
    pub purpose: Purpose,
}

pub enum Purpose {
    Mark,
    Announce(Box<Event>),
    Other,
}

pub enum Written {
    Done(Object, Purpose),
    /// With the newer version that the patch has met.
    Overtaken(Object),
    Gone(Object),
    /// There was nothing to write yet.
    Nothing,
}
