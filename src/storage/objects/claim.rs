//! A PersistentVolumeClaim, and the changes that the binder makes to one.

use std::sync::LazyLock;

use k8s_openapi::api::core::v1::{
    PersistentVolumeClaim, PersistentVolumeClaimCondition, PersistentVolumeClaimSpec,
    PersistentVolumeClaimStatus,
};
use serde::{Deserialize, Serialize};

use super::annotation::{BIND_COMPLETED, BOUND_BY_CONTROLLER, OLD_CLASS, SELECTED_NODE};
use super::{AccessMode, Key, Kind, Modes, Owned, Volume};
use crate::kube::{Annotated, Resources, Size, text};

/// A claim has this finalizer from before a CreateVolume call until the outcome is known and stored.
const PROVISIONING: &str = "nodeplug.local/provisioning";
/// A cluster's resizer sets this annotation when the driver says that growing the volume was enough.
const NO_NODE_EXPANSION: &str = "volume.kubernetes.io/node-expansion-not-required";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim(pub PersistentVolumeClaim);

/// What a bound claim still needs to have the size that it asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Growth {
    OfVolume(Size),
    OfFileSystem(Size),
}

impl Owned for Claim {
    fn owner(&self) -> Option<u32> {
        self.0.metadata.owner()
    }

    fn is_given(&self) -> bool {
        self.0.metadata.is_given()
    }
}

impl Claim {
    pub const VOLUME_PREFIX: &str = "pvc-";

    pub fn key(&self) -> Key {
        Key::of(Kind::Claim, &self.0.metadata)
    }

    pub fn uid(&self) -> &str {
        text(&self.0.metadata.uid)
    }

    pub fn spec(&self) -> &PersistentVolumeClaimSpec {
        static EMPTY: LazyLock<PersistentVolumeClaimSpec> = LazyLock::new(Default::default);
        self.0.spec.as_ref().unwrap_or(&EMPTY)
    }

    pub fn spec_mut(&mut self) -> &mut PersistentVolumeClaimSpec {
        self.0.spec.get_or_insert_default()
    }

    /// The snapshot or the claim whose data its volume is to begin with.
    pub fn source(&self) -> Option<Key> {
        let source = self.spec().data_source_ref.as_ref()?;
        let namespace = source.namespace.as_ref().or(self.0.metadata.namespace.as_ref())?;
        Some(Key::new(source.kind.parse().ok()?, namespace, &source.name))
    }

    /// The name of the claim's class. `None` asks for the default class, and an empty name asks for no class.
    pub fn class(&self) -> Option<&str> {
        self.0.metadata.annotation(OLD_CLASS).or(self.spec().storage_class_name.as_deref())
    }

    pub fn requests(&self) -> &Resources {
        self.spec().resources.as_ref().map_or(&None, |resources| &resources.requests)
    }

    pub fn request(&self) -> Size {
        Size::of(self.requests())
    }

    pub fn capacity(&self) -> &Resources {
        self.0.status.as_ref().map_or(&None, |status| &status.capacity)
    }

    pub fn modes(&self) -> Modes {
        Modes::of(&self.spec().access_modes)
    }

    pub fn is_block(&self) -> bool {
        text(&self.spec().volume_mode) == "Block"
    }

    /// Whether the claim's selector matches the volume. The daemon uses the index of volumes instead, and tests
    /// compare the index with this plain rule.
    #[cfg(test)]
    pub fn selects(&self, volume: &Volume) -> bool {
        self.spec()
            .selector
            .as_ref()
            .is_none_or(|selector| crate::kube::selects(selector, &volume.0.metadata.labels))
    }

    pub fn selected_node(&self) -> Option<&str> {
        self.0.metadata.annotation(SELECTED_NODE)
    }

    pub fn volume_name(&self) -> Option<&str> {
        self.spec().volume_name.as_deref().filter(|name| !name.is_empty())
    }

    pub fn is_bound(&self) -> bool {
        self.volume_name().is_some() && self.0.metadata.annotation(BIND_COMPLETED).is_some()
    }

    pub fn is_being_deleted(&self) -> bool {
        self.0.metadata.deletion_timestamp.is_some()
    }

    /// Whether its driver may have made a volume that no object stands for yet.
    pub fn is_provisioning(&self) -> bool {
        self.finalizers().iter().any(|finalizer| finalizer == PROVISIONING)
    }

    pub fn finalizers(&self) -> &[String] {
        self.0.metadata.finalizers.as_deref().unwrap_or_default()
    }

    /// The size to which a node must now grow the file system. A cluster's resizer waits for that before it takes up
    /// a higher request.
    pub fn pending_node_size(&self, volume: &Volume) -> Option<Size> {
        let status = self.0.status.as_ref()?;
        let stage = status.allocated_resource_statuses.as_ref().and_then(|stages| stages.get("storage"));
        match stage.map(String::as_str) {
            Some("NodeResizePending" | "NodeResizeInProgress") => Some(Size::of(&status.allocated_resources)),
            Some(_) => None,
            // An older resizer sets only a condition.
            None => {
                let is_pending = status
                    .conditions
                    .iter()
                    .flatten()
                    .any(|condition| condition.type_ == "FileSystemResizePending");
                (is_pending && volume.capacity() > Size::of(&status.capacity)).then(|| volume.capacity())
            }
        }
    }

    /// Whether each node that has the volume mounted must grow it, even after the first node has ended the
    /// resizing.
    pub fn grows_on_every_node(&self) -> bool {
        let is_shared = self.modes().widest() == AccessMode::ReadWriteMany;
        is_shared && self.0.metadata.annotation(NO_NODE_EXPANSION).is_none()
    }

    pub fn with_provisioning(&self, is_provisioning: bool) -> Self {
        let mut claim = self.clone();
        claim.0.metadata.finalizers = is_provisioning.then(|| vec![PROVISIONING.to_owned()]);
        claim
    }

    /// The name of the volume that is provisioned for it.
    pub fn provisioned_name(&self) -> String {
        format!("{}{}", Self::VOLUME_PREFIX, self.uid())
    }

    pub fn bound_to(&self, volume: &Volume) -> Self {
        let mut claim = self.clone();
        if self.volume_name().is_none() {
            claim.0.metadata.annotate(BOUND_BY_CONTROLLER, "yes");
        }
        claim.0.metadata.annotate(BIND_COMPLETED, "yes");
        claim.spec_mut().volume_name = Some(volume.name().to_owned());
        if self.class().is_none() && !volume.class().is_empty() {
            claim.spec_mut().storage_class_name = Some(volume.class().to_owned());
        }
        claim.0.status = Some(PersistentVolumeClaimStatus {
            phase: Some("Bound".to_owned()),
            access_modes: volume.spec().access_modes.clone(),
            capacity: volume.spec().capacity.clone(),
            ..Default::default()
        });
        claim
    }

    pub fn growth(&self, volume: &Volume) -> Option<Growth> {
        let request = self.request();
        let capacity = Size::of(self.capacity());
        if request > volume.capacity() {
            Some(Growth::OfVolume(request))
        } else {
            (volume.capacity() > capacity).then(|| Growth::OfFileSystem(volume.capacity()))
        }
    }

    pub fn with_capacity_of(&self, volume: &Volume) -> Self {
        let mut claim = self.clone();
        claim.0.status.get_or_insert_default().capacity = volume.spec().capacity.clone();
        claim
    }

    /// Sets a condition for clients to see. The store holds no condition, since each is worked out when it is asked
    /// for.
    pub fn add_condition(&mut self, kind: &str, reason: &str, message: String) {
        self.0.status.get_or_insert_default().conditions = Some(vec![PersistentVolumeClaimCondition {
            type_: kind.to_owned(),
            status: "True".to_owned(),
            reason: Some(reason.to_owned()),
            message: Some(message),
            ..Default::default()
        }]);
    }

    pub fn condition(&self) -> Option<&PersistentVolumeClaimCondition> {
        self.0.status.as_ref()?.conditions.as_ref()?.first()
    }
}
