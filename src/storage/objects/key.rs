//! The kinds of object, and how one object is named.

use std::fmt;
use std::str::FromStr;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Secret};
use k8s_openapi::api::storage::v1::{CSIDriver, StorageClass};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

use crate::base::error::Invalid;
use crate::base::text::check_name;
use crate::kube::ApiPath;
use crate::kube::{DEFAULT_NAMESPACE, check_namespace, check_object_name, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    #[serde(rename = "StorageClass")]
    Class,
    #[serde(rename = "CSIDriver")]
    Driver,
    Secret,
    #[serde(rename = "PersistentVolume")]
    Volume,
    #[serde(rename = "PersistentVolumeClaim")]
    Claim,
    #[serde(rename = "VolumeSnapshotClass")]
    SnapshotClass,
    #[serde(rename = "VolumeSnapshotContent")]
    SnapshotContent,
    #[serde(rename = "VolumeSnapshot")]
    Snapshot,
}

impl Kind {
    /// The API path of this kind's objects in a cluster.
    pub fn api_path(self) -> ApiPath {
        match self {
            Self::Class => ApiPath::of::<StorageClass>(),
            Self::Driver => ApiPath::of::<CSIDriver>(),
            Self::Secret => ApiPath::of::<Secret>(),
            Self::Volume => ApiPath::of::<PersistentVolume>(),
            Self::Claim => ApiPath::of::<PersistentVolumeClaim>(),
            Self::SnapshotClass => ApiPath::new(self.api_version(), "volumesnapshotclasses"),
            Self::SnapshotContent => ApiPath::new(self.api_version(), "volumesnapshotcontents"),
            Self::Snapshot => ApiPath::new(self.api_version(), "volumesnapshots"),
        }
    }

    pub const ALL: [Self; 8] = [
        Self::Class,
        Self::Driver,
        Self::Secret,
        Self::Volume,
        Self::Claim,
        Self::SnapshotClass,
        Self::SnapshotContent,
        Self::Snapshot,
    ];

    /// The kind's name in a manifest.
    pub fn name(self) -> &'static str {
        match self {
            Self::Class => "StorageClass",
            Self::Driver => "CSIDriver",
            Self::Secret => "Secret",
            Self::Volume => "PersistentVolume",
            Self::Claim => "PersistentVolumeClaim",
            Self::SnapshotClass => "VolumeSnapshotClass",
            Self::SnapshotContent => "VolumeSnapshotContent",
            Self::Snapshot => "VolumeSnapshot",
        }
    }

    /// The kind's name on the command line.
    pub fn short(self) -> &'static str {
        match self {
            Self::Class => "sc",
            Self::Driver => "csidriver",
            Self::Secret => "secret",
            Self::Volume => "pv",
            Self::Claim => "pvc",
            Self::SnapshotClass => "volumesnapshotclass",
            Self::SnapshotContent => "volumesnapshotcontent",
            Self::Snapshot => "volumesnapshot",
        }
    }

    pub fn from_short(short: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.short() == short)
    }

    pub fn api_version(self) -> &'static str {
        match self {
            Self::Class | Self::Driver => "storage.k8s.io/v1",
            Self::Secret | Self::Volume | Self::Claim => "v1",
            Self::SnapshotClass | Self::SnapshotContent | Self::Snapshot => "snapshot.storage.k8s.io/v1",
        }
    }

    pub fn is_namespaced(self) -> bool {
        matches!(self, Self::Secret | Self::Claim | Self::Snapshot)
    }

    /// Whether each object belongs to the user who applied it. Only administrators define the other kinds.
    pub fn has_owner(self) -> bool {
        matches!(self, Self::Claim | Self::Snapshot)
    }
}

/// Shown as `pvc NAME`, or `pvc NAMESPACE/NAME` outside the default namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub kind: Kind,
    /// Empty for the kinds that have none.
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        let namespace = match namespace {
            _ if !kind.is_namespaced() => "",
            "" => DEFAULT_NAMESPACE,
            _ => namespace,
        };
        Self { kind, namespace: namespace.to_owned(), name: name.to_owned() }
    }

    pub fn of(kind: Kind, metadata: &ObjectMeta) -> Self {
        Self::new(kind, text(&metadata.namespace), text(&metadata.name))
    }

    /// Reads a [`Self::label`].
    pub fn parse(kind: Kind, label: &str) -> Result<Self, Invalid> {
        let (namespace, name) = label.split_once('/').filter(|_| kind.is_namespaced()).unwrap_or(("", label));
        let key = Self::new(kind, namespace, name);
        key.check().map(|()| key)
    }

    pub fn label(&self) -> String {
        match self.namespace.as_str() {
            "" | DEFAULT_NAMESPACE => self.name.clone(),
            namespace => format!("{namespace}/{}", self.name),
        }
    }

    /// Checks the name and the namespace, since they become parts of paths, here and in drivers.
    pub fn check(&self) -> Result<(), Invalid> {
        let name = &self.name;
        let namespace = &self.namespace;
        if self.kind == Kind::Driver {
            return check_name("driver", name);
        }
        check_object_name(name)?;
        if self.kind.is_namespaced() {
            check_namespace(namespace)?;
        }
        Ok(())
    }

    /// The object's API path in a cluster.
    pub fn api_path(&self) -> ApiPath {
        self.kind.api_path().within(&self.namespace).named(&self.name)
    }

    pub fn missing(&self) -> String {
        format!("there is no {self}; `nodeplug get {}` lists those there are", self.kind.short())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.short(), self.label())
    }
}

impl FromStr for Kind {
    type Err = ();

    fn from_str(name: &str) -> Result<Self, ()> {
        Self::ALL.into_iter().find(|kind| kind.name() == name).ok_or(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(2000))]

        #[test]
        fn a_key_reads_back_and_is_safe_in_a_path(label in "(default/|[a0A.-]{0,3}/)?[a0A./-]{0,4}") {
            if let Ok(key) = Key::parse(Kind::Claim, &label) {
                prop_assert!([&key.namespace, &key.name].iter().all(|it| !it.contains('/') && !it.starts_with('.')));
                prop_assert_eq!(Key::parse(Kind::Claim, &key.label()), Ok(key));
            }
        }
    }
}
