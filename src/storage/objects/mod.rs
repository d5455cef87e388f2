//! Kubernetes' storage objects: how they are named, read from manifests and checked. Nothing here has state.

mod access;
mod blanks;
mod claim;
mod class;
mod decode;
mod fixed;
mod key;
pub mod manifest;
mod owner;
mod snapshot;
mod snapshot_class;
mod snapshot_content;
mod templates;
mod update;
mod validate;
mod volume;

use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::api::storage::v1::CSIDriver;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

use crate::base::secrets::without_credentials;
use crate::kube::Annotated;

pub use access::{AccessMode, Modes};
pub use claim::{Claim, Growth};
pub use class::{Class, SecretUse};
pub use decode::{Manifest, decode};
pub use key::{Key, Kind};
pub use owner::{Actor, Owned};
pub use snapshot::{Snapshot, SnapshotError};
pub use snapshot_class::{DEFAULT_SNAPSHOT_CLASS, SnapshotClass};
pub use snapshot_content::{ContentSource, ContentSpec, ContentState, SnapshotContent};
pub use templates::Naming;
pub use update::merge;
pub use volume::{Volume, VolumePhase};

/// The annotations that nodeplug reads or writes.
pub mod annotation {
    pub const BIND_COMPLETED: &str = "pv.kubernetes.io/bind-completed";
    pub const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";
    pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
    pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
    pub const DELETION_SECRET_NAME: &str = "volume.kubernetes.io/provisioner-deletion-secret-name";
    pub const DELETION_SECRET_NAMESPACE: &str = "volume.kubernetes.io/provisioner-deletion-secret-namespace";
    pub const OLD_CLASS: &str = "volume.beta.kubernetes.io/storage-class";
    pub const SNAPSHOT_SECRET_NAME: &str = "snapshot.storage.kubernetes.io/deletion-secret-name";
    pub const SNAPSHOT_SECRET_NAMESPACE: &str = "snapshot.storage.kubernetes.io/deletion-secret-namespace";
    pub const ALLOW_MODE_CHANGE: &str = "snapshot.storage.kubernetes.io/allow-volume-mode-change";
    /// A snapshot's content has this from before a CreateSnapshot call until the outcome is known and stored.
    pub const BEING_TAKEN: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-created";
    /// The parameters of that call, in JSON.
    pub const SNAPSHOT_PARAMETERS: &str = "nodeplug.local/parameters";
    /// The user ID of the owner of a claim, a snapshot or a secret.
    pub const OWNER: &str = "nodeplug.local/owner";
    /// Marks a claim or a snapshot that root or the daemon's user has applied for a member.
    pub const GIVEN: &str = "nodeplug.local/given-by-admin";
    /// The name that a claim has as a volume of Docker or Podman.
    pub const ENGINE_VOLUME: &str = "nodeplug.local/engine-volume";
    /// The engine that has created a claim, and that may therefore delete it.
    pub const CREATED_BY_ENGINE: &str = "nodeplug.local/created-by-engine";
    /// Says where the disk that holds a `local` or `hostPath` volume must be mounted.
    pub const DISK: &str = "nodeplug.local/disk-mount-point";
    /// "yes" on a provisioned volume or a snapshot's content whose manifest came from a cluster, which may still use its storage.
    pub const IMPORTED: &str = "nodeplug.local/imported";
    /// kubectl's copy of the manifest, with any secret in it. Only the built-in API stores it and shows it.
    pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
    // The rest are only added to what clients are shown.
    pub const SECRET_KEYS: &str = "nodeplug.local/hidden-keys";
    pub const USED_BY: &str = "nodeplug.local/used-by";
    pub const USED_BYTES: &str = "nodeplug.local/used-bytes";
    pub const TOTAL_BYTES: &str = "nodeplug.local/total-bytes";
}

/// A storage object of any kind. It is cheap to clone. Its JSON is Kubernetes', which is also what the store holds.
#[derive(Clone, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Object {
    Class(Arc<Class>),
    Driver(Arc<CSIDriver>),
    Secret(Arc<Secret>),
    Volume(Arc<Volume>),
    Claim(Arc<Claim>),
    SnapshotClass(Arc<SnapshotClass>),
    SnapshotContent(Arc<SnapshotContent>),
    Snapshot(Arc<Snapshot>),
}

impl Object {
    pub fn read<'de, D: serde::Deserializer<'de>>(kind: Kind, input: D) -> Result<Self, D::Error> {
        Ok(match kind {
            Kind::Class => Self::Class(Deserialize::deserialize(input)?),
            Kind::Driver => Self::Driver(Deserialize::deserialize(input)?),
            Kind::Secret => Self::Secret(Deserialize::deserialize(input)?),
            Kind::Volume => Self::Volume(Deserialize::deserialize(input)?),
            Kind::Claim => Self::Claim(Deserialize::deserialize(input)?),
            Kind::SnapshotClass => Self::SnapshotClass(Deserialize::deserialize(input)?),
            Kind::SnapshotContent => Self::SnapshotContent(Deserialize::deserialize(input)?),
            Kind::Snapshot => Self::Snapshot(Deserialize::deserialize(input)?),
        })
    }

    pub fn from_record(record: &str) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            kind: Kind,
        }
        let Head { kind } = serde_json::from_str(record)?;
        Self::read(kind, &mut serde_json::Deserializer::from_str(record))
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::Class(_) => Kind::Class,
            Self::Driver(_) => Kind::Driver,
            Self::Secret(_) => Kind::Secret,
            Self::Volume(_) => Kind::Volume,
            Self::Claim(_) => Kind::Claim,
            Self::SnapshotClass(_) => Kind::SnapshotClass,
            Self::SnapshotContent(_) => Kind::SnapshotContent,
            Self::Snapshot(_) => Kind::Snapshot,
        }
    }

    pub fn key(&self) -> Key {
        Key::of(self.kind(), self.metadata())
    }

    pub fn metadata(&self) -> &ObjectMeta {
        match self {
            Self::Class(class) => &class.0.metadata,
            Self::Driver(driver) => &driver.metadata,
            Self::Secret(secret) => &secret.metadata,
            Self::Volume(volume) => &volume.0.metadata,
            Self::Claim(claim) => &claim.0.metadata,
            Self::SnapshotClass(class) => &class.metadata,
            Self::SnapshotContent(content) => &content.metadata,
            Self::Snapshot(snapshot) => &snapshot.metadata,
        }
    }

    pub fn metadata_mut(&mut self) -> &mut ObjectMeta {
        match self {
            Self::Class(class) => &mut Arc::make_mut(class).0.metadata,
            Self::Driver(driver) => &mut Arc::make_mut(driver).metadata,
            Self::Secret(secret) => &mut Arc::make_mut(secret).metadata,
            Self::Volume(volume) => &mut Arc::make_mut(volume).0.metadata,
            Self::Claim(claim) => &mut Arc::make_mut(claim).0.metadata,
            Self::SnapshotClass(class) => &mut Arc::make_mut(class).metadata,
            Self::SnapshotContent(content) => &mut Arc::make_mut(content).metadata,
            Self::Snapshot(snapshot) => &mut Arc::make_mut(snapshot).metadata,
        }
    }

    /// The object that this one still waits for, to be filled from it or bound to it.
    pub fn awaited_source(&self) -> Option<Key> {
        match self {
            Self::Claim(claim) if !claim.is_bound() => claim.source(),
            Self::Snapshot(snapshot) if !snapshot.status.ready_to_use => {
                snapshot.content().or(snapshot.claim())
            }
            _ => None,
        }
    }

    /// Takes the passwords out of mount options, for a member who lists the object.
    pub fn hide_credentials(&mut self) {
        let options = match self {
            Self::Class(class) => &mut Arc::make_mut(class).0.mount_options,
            Self::Volume(volume) => &mut Arc::make_mut(volume).spec_mut().mount_options,
            _ => return,
        };
        for option in options.iter_mut().flatten() {
            *option = without_credentials(option);
        }
    }

    /// Removes a secret's values, and keeps only the names of its keys.
    pub fn without_secrets(mut self) -> Self {
        if let Self::Secret(secret) = &mut self {
            let secret = Arc::make_mut(secret);
            let keys: Vec<_> = secret.data.take().unwrap_or_default().into_keys().collect();
            secret.metadata.annotate(annotation::SECRET_KEYS, keys.join(","));
        }
        self
    }
}

impl From<Claim> for Object {
    fn from(claim: Claim) -> Self {
        Self::Claim(Arc::new(claim))
    }
}

impl From<Volume> for Object {
    fn from(volume: Volume) -> Self {
        Self::Volume(Arc::new(volume))
    }
}

impl From<Snapshot> for Object {
    fn from(snapshot: Snapshot) -> Self {
        Self::Snapshot(Arc::new(snapshot))
    }
}

impl From<SnapshotContent> for Object {
    fn from(content: SnapshotContent) -> Self {
        Self::SnapshotContent(Arc::new(content))
    }
}
