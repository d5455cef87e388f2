//! A PersistentVolume, and the changes that the binder makes to one.

use std::path::Path;
use std::sync::LazyLock;

use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, ObjectReference, PersistentVolume, PersistentVolumeSpec,
    PersistentVolumeStatus,
};
use serde::{Deserialize, Serialize};

use super::annotation::{
    BOUND_BY_CONTROLLER, DELETION_SECRET_NAME, DELETION_SECRET_NAMESPACE, DISK, IMPORTED, OLD_CLASS,
    PROVISIONED_BY,
};
use super::{Claim, Key, Kind, Modes, SecretUse};
use crate::kube::{Annotated, Size, now, text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Volume(pub PersistentVolume);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum VolumePhase {
    /// Provisioned for a volume claim that is to be bound along with the other claims of a grant.
    Pending,
    Available,
    Bound,
    Released,
    /// Released, under a reclaim policy that cannot be carried out.
    Failed,
}

impl VolumePhase {
    pub const ALL: [(Self, &str); 5] = [
        (Self::Pending, "Pending"),
        (Self::Available, "Available"),
        (Self::Bound, "Bound"),
        (Self::Released, "Released"),
        (Self::Failed, "Failed"),
    ];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }
}

impl Volume {
    /// The `status.reason` of a volume whose claim a user has deleted here. Only such a volume's storage is ever
    /// deleted.
    pub const CLAIM_DELETED: &str = "ClaimDeleted";
    /// The `status.reason` of a volume whose `claimRef` has the UID of a claim that is not here.
    pub const CLAIM_MISSING: &str = "ClaimMissing";

    pub fn key(&self) -> Key {
        Key::of(Kind::Volume, &self.0.metadata)
    }

    pub fn name(&self) -> &str {
        text(&self.0.metadata.name)
    }

    pub fn spec(&self) -> &PersistentVolumeSpec {
        static EMPTY: LazyLock<PersistentVolumeSpec> = LazyLock::new(Default::default);
        self.0.spec.as_ref().unwrap_or(&EMPTY)
    }

    pub fn spec_mut(&mut self) -> &mut PersistentVolumeSpec {
        self.0.spec.get_or_insert_default()
    }

    pub fn csi(&self) -> Option<&CSIPersistentVolumeSource> {
        self.spec().csi.as_ref()
    }

    /// A cluster may hold volumes of the kinds that are built into kubelet.
    pub fn is_mountable(&self) -> bool {
        self.csi().is_some() || self.spec().local.is_some() || self.spec().host_path.is_some()
    }

    /// The path of a `local` or `hostPath` volume.
    pub fn local_path(&self) -> Option<&Path> {
        let spec = self.spec();
        let host_path = spec.host_path.as_ref().map(|source| &source.path);
        let local_path = spec.local.as_ref().map(|source| &source.path);
        host_path.or(local_path).map(Path::new)
    }

    /// Where the disk that holds the volume must be mounted, unless that disk is the root file system.
    pub fn disk(&self) -> Option<&Path> {
        self.0.metadata.annotation(DISK).map(Path::new).filter(|point| point.parent().is_some())
    }

    pub fn set_disk(&mut self, point: &Path) {
        if let Some(point) = point.to_str().filter(|_| point.parent().is_some()) {
            self.0.metadata.annotate(DISK, point);
        }
    }

    pub fn describe_missing_disk(point: &Path) -> String {
        format!(
            "its disk is not mounted at {}; mount it. If the data has moved for good, release its grants, and apply \
             the pv with the annotation `{DISK}: /`",
            point.display()
        )
    }

    pub fn class(&self) -> &str {
        self.0.metadata.annotation(OLD_CLASS).unwrap_or(text(&self.spec().storage_class_name))
    }

    pub fn capacity(&self) -> Size {
        Size::of(&self.spec().capacity)
    }

    pub fn modes(&self) -> Modes {
        Modes::of(&self.spec().access_modes)
    }

    /// Lists the mount options singly. One entry of `mountOptions` may hold several, with commas between them.
    pub fn mount_flags(&self) -> impl Iterator<Item = &str> {
        let options = self.spec().mount_options.iter().flatten();
        options.flat_map(|option| option.split(',')).map(str::trim).filter(|flag| !flag.is_empty())
    }

    pub fn is_block(&self) -> bool {
        text(&self.spec().volume_mode) == "Block"
    }

    pub fn reclaim_policy(&self) -> &str {
        text(&self.spec().persistent_volume_reclaim_policy)
    }

    pub fn shares_storage_with(&self, other: &Self) -> bool {
        let both = self.csi().zip(other.csi());
        both.is_some_and(|(ours, theirs)| {
            ours.driver == theirs.driver && ours.volume_handle == theirs.volume_handle
        })
    }

    /// Whether the volume is held by the claim that its `claimRef` names.
    pub fn is_held(&self) -> bool {
        matches!(self.phase(), VolumePhase::Bound | VolumePhase::Pending)
    }

    pub fn is_provisioned(&self) -> bool {
        self.csi().is_some_and(|csi| self.0.metadata.annotation(PROVISIONED_BY) == Some(&csi.driver))
    }

    pub fn is_imported(&self) -> bool {
        self.0.metadata.annotation(IMPORTED).is_some_and(|answer| answer != "no")
    }

    /// Whether the volume's storage is to be deleted. It may be gone already.
    pub fn is_being_deleted(&self) -> bool {
        self.0.metadata.deletion_timestamp.is_some()
    }

    pub fn phase(&self) -> VolumePhase {
        let written = self.0.status.as_ref().map_or("", |status| text(&status.phase));
        let known = VolumePhase::ALL.into_iter().find(|(_, name)| *name == written);
        known.map_or(VolumePhase::Pending, |(phase, _)| phase)
    }

    pub fn reason(&self) -> &str {
        self.0.status.as_ref().map_or("", |status| text(&status.reason))
    }

    pub fn message(&self) -> Option<&str> {
        self.0.status.as_ref()?.message.as_deref()
    }

    pub fn set_phase(&mut self, phase: VolumePhase, reason: Option<&str>, message: Option<String>) {
        self.0.status = Some(PersistentVolumeStatus {
            phase: Some(phase.name().to_owned()),
            last_phase_transition_time: Some(now()),
            reason: reason.map(str::to_owned),
            message,
        });
    }

    /// The claim that its `claimRef` names.
    pub fn claim(&self) -> Option<Key> {
        let claim = self.spec().claim_ref.as_ref()?;
        Some(Key::new(Kind::Claim, text(&claim.namespace), text(&claim.name)))
    }

    /// Empty if the `claimRef` is for whichever claim has the name.
    pub fn claim_uid(&self) -> &str {
        self.spec().claim_ref.as_ref().map_or("", |claim| text(&claim.uid))
    }

    pub fn is_promised_to(&self, claim: &Claim) -> bool {
        self.claim().is_some_and(|key| key == claim.key()) && ["", claim.uid()].contains(&self.claim_uid())
    }

    pub fn promised_to(&self, claim: &Claim, phase: VolumePhase) -> Self {
        let mut volume = self.clone();
        if self.spec().claim_ref.is_none() {
            volume.0.metadata.annotate(BOUND_BY_CONTROLLER, "yes");
        }
        volume.spec_mut().claim_ref = Some(ObjectReference {
            api_version: Some(Kind::Claim.api_version().to_owned()),
            kind: Some(Kind::Claim.name().to_owned()),
            namespace: claim.0.metadata.namespace.clone(),
            name: claim.0.metadata.name.clone(),
            uid: claim.0.metadata.uid.clone(),
            ..Default::default()
        });
        volume.set_phase(phase, None, None);
        volume
    }

    pub fn secret(&self, purpose: SecretUse) -> Option<Key> {
        let csi = self.csi()?;
        let metadata = &self.0.metadata;
        let reference = match purpose {
            SecretUse::Provisioner => {
                let name = metadata.annotation(DELETION_SECRET_NAME).filter(|name| !name.is_empty())?;
                return Some(Key::new(Kind::Secret, metadata.annotation(DELETION_SECRET_NAMESPACE)?, name));
            }
            SecretUse::ControllerPublish => &csi.controller_publish_secret_ref,
            SecretUse::NodeStage => &csi.node_stage_secret_ref,
            SecretUse::NodePublish => &csi.node_publish_secret_ref,
            SecretUse::ControllerExpand => &csi.controller_expand_secret_ref,
            SecretUse::NodeExpand => &csi.node_expand_secret_ref,
        };
        reference.as_ref().map(|secret| Key::new(Kind::Secret, text(&secret.namespace), text(&secret.name)))
    }

    pub fn set_secret(&mut self, purpose: SecretUse, Key { namespace, name, .. }: Key) {
        let csi = self.0.spec.get_or_insert_default().csi.get_or_insert_default();
        let reference = match purpose {
            SecretUse::Provisioner => {
                self.0.metadata.annotate(DELETION_SECRET_NAME, name);
                return self.0.metadata.annotate(DELETION_SECRET_NAMESPACE, namespace);
            }
            SecretUse::ControllerPublish => &mut csi.controller_publish_secret_ref,
            SecretUse::NodeStage => &mut csi.node_stage_secret_ref,
            SecretUse::NodePublish => &mut csi.node_publish_secret_ref,
            SecretUse::ControllerExpand => &mut csi.controller_expand_secret_ref,
            SecretUse::NodeExpand => &mut csi.node_expand_secret_ref,
        };
        let reference = reference.insert(Default::default());
        reference.namespace = Some(namespace);
        reference.name = Some(name);
    }
}
