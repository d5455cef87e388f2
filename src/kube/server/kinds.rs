//! The kinds that the built-in API server serves.

use super::schema::{Message, messages};

pub const DRA_GROUP: &str = "resource.k8s.io";
const STORAGE_GROUP: &str = "storage.k8s.io";
const SNAPSHOT_GROUP: &str = "snapshot.storage.k8s.io";
/// The objects are the same in both versions.
const DRA_VERSIONS: &[&str] = &["v1", "v1beta2"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::VariantArray, strum::IntoStaticStr)]
pub enum Kind {
    ConfigMap,
    Event,
    Namespace,
    Node,
    PersistentVolumeClaim,
    PersistentVolume,
    Pod,
    Secret,
    Lease,
    DeviceClass,
    DeviceTaintRule,
    ResourceClaim,
    ResourceClaimTemplate,
    ResourceSlice,
    #[strum(serialize = "CSIDriver")]
    CsiDriver,
    #[strum(serialize = "CSINode")]
    CsiNode,
    StorageClass,
    VolumeSnapshotClass,
    VolumeSnapshotContent,
    VolumeSnapshot,
}

impl Kind {
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    /// The name in a manifest.
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn singular(self) -> String {
        self.name().to_lowercase()
    }

    /// The name in a path.
    pub fn plural(self) -> String {
        let singular = self.singular();
        if singular.ends_with('s') { singular + "es" } else { singular + "s" }
    }

    /// The plural with its group, as messages have it.
    pub fn resource(self) -> String {
        self.with_group(self.plural())
    }

    pub fn with_group(self, name: String) -> String {
        if self.group().is_empty() { name } else { format!("{name}.{}", self.group()) }
    }

    pub fn short_names(self) -> &'static [&'static str] {
        match self {
            Self::ConfigMap => &["cm"],
            Self::Event => &["ev"],
            Self::Namespace => &["ns"],
            Self::Node => &["no"],
            Self::PersistentVolumeClaim => &["pvc"],
            Self::PersistentVolume => &["pv"],
            Self::Pod => &["po"],
            Self::StorageClass => &["sc"],
            Self::VolumeSnapshotClass => &["vsclass"],
            Self::VolumeSnapshotContent => &["vsc"],
            Self::VolumeSnapshot => &["vs"],
            _ => &[],
        }
    }

    pub fn group(self) -> &'static str {
        match self {
            Self::Lease => "coordination.k8s.io",
            Self::DeviceClass
            | Self::DeviceTaintRule
            | Self::ResourceClaim
            | Self::ResourceClaimTemplate
            | Self::ResourceSlice => DRA_GROUP,
            Self::CsiDriver | Self::CsiNode | Self::StorageClass => STORAGE_GROUP,
            Self::VolumeSnapshotClass | Self::VolumeSnapshotContent | Self::VolumeSnapshot => SNAPSHOT_GROUP,
            _ => "",
        }
    }

    /// The preferred version comes first.
    pub fn versions(self) -> &'static [&'static str] {
        match self {
            Self::DeviceTaintRule => &["v1", "v1beta2", "v1alpha3"],
            _ if self.group() == DRA_GROUP => DRA_VERSIONS,
            _ => &["v1"],
        }
    }

    pub fn api_version(self, version: &str) -> String {
        if self.group().is_empty() { version.to_owned() } else { format!("{}/{version}", self.group()) }
    }

    pub fn is_namespaced(self) -> bool {
        matches!(
            self,
            Self::ConfigMap
                | Self::Event
                | Self::PersistentVolumeClaim
                | Self::Pod
                | Self::Secret
                | Self::Lease
                | Self::ResourceClaim
                | Self::ResourceClaimTemplate
                | Self::VolumeSnapshot
        )
    }

    /// Whether the binder keeps the objects. The server then has only copies.
    pub fn is_storage(self) -> bool {
        matches!(
            self,
            Self::PersistentVolumeClaim
                | Self::PersistentVolume
                | Self::Secret
                | Self::CsiDriver
                | Self::StorageClass
        ) || self.group() == SNAPSHOT_GROUP
    }

    /// Whether the objects show what the daemon's plugins offer.
    pub fn describes_this_node(self) -> bool {
        matches!(self, Self::Node | Self::CsiNode)
    }

    pub fn verbs(self) -> &'static [&'static str] {
        match self {
            Self::Pod | Self::CsiNode => &["get", "list", "watch"],
            Self::Node => &["get", "list", "patch", "update", "watch"],
            Self::Namespace => &["create", "delete", "get", "list", "patch", "update", "watch"],
            _ => &["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"],
        }
    }

    /// Whether the status is written through a subresource of its own.
    pub fn has_status(self) -> bool {
        matches!(self, Self::Node | Self::ResourceClaim | Self::DeviceTaintRule)
    }

    /// Whether each change of the spec raises `metadata.generation`.
    pub fn has_generation(self) -> bool {
        matches!(self, Self::DeviceClass | Self::DeviceTaintRule | Self::ResourceSlice)
    }

    /// Whether a PUT creates an object that does not exist.
    pub fn is_created_by_update(self) -> bool {
        matches!(self, Self::Event | Self::Lease)
    }

    /// Whether the answer to a deletion is the object, and not a Status.
    pub fn returns_deleted_object(self) -> bool {
        !matches!(self, Self::ConfigMap | Self::Event | Self::Lease | Self::Secret)
    }

    /// What field selectors can name besides the name and the namespace, each with the JSON pointer of its value.
    pub fn selectable_fields(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Event => &[
                ("involvedObject.kind", "/involvedObject/kind"),
                ("involvedObject.namespace", "/involvedObject/namespace"),
                ("involvedObject.name", "/involvedObject/name"),
                ("involvedObject.uid", "/involvedObject/uid"),
                ("involvedObject.apiVersion", "/involvedObject/apiVersion"),
                ("involvedObject.resourceVersion", "/involvedObject/resourceVersion"),
                ("involvedObject.fieldPath", "/involvedObject/fieldPath"),
                ("reason", "/reason"),
                ("reportingComponent", "/reportingComponent"),
                ("source", "/source/component"),
                ("type", "/type"),
            ],
            Self::Namespace => &[("status.phase", "/status/phase")],
            Self::Pod => &[
                ("spec.nodeName", "/spec/nodeName"),
                ("spec.serviceAccountName", "/spec/serviceAccountName"),
                ("status.phase", "/status/phase"),
                ("status.podIP", "/status/podIP"),
            ],
            Self::Secret => &[("type", "/type")],
            Self::ResourceSlice => &[
                ("spec.nodeName", "/spec/nodeName"),
                ("spec.driver", "/spec/driver"),
                ("spec.pool.name", "/spec/pool/name"),
            ],
            _ => &[],
        }
    }

    pub(super) fn schema(self) -> &'static Message {
        match self {
            Self::ConfigMap => &messages::CONFIG_MAP,
            Self::Event => &messages::EVENT,
            Self::Namespace => &messages::NAMESPACE,
            Self::Node => &messages::NODE,
            Self::PersistentVolumeClaim => &messages::PERSISTENT_VOLUME_CLAIM,
            Self::PersistentVolume => &messages::PERSISTENT_VOLUME,
            Self::Pod | Self::CsiNode => &messages::READ_ONLY,
            Self::Secret => &messages::SECRET,
            Self::Lease => &messages::LEASE,
            Self::DeviceClass => &messages::DEVICE_CLASS,
            Self::DeviceTaintRule => &messages::DEVICE_TAINT_RULE,
            Self::ResourceClaim => &messages::RESOURCE_CLAIM,
            Self::ResourceClaimTemplate => &messages::RESOURCE_CLAIM_TEMPLATE,
            Self::ResourceSlice => &messages::RESOURCE_SLICE,
            Self::CsiDriver => &messages::CSI_DRIVER,
            Self::StorageClass => &messages::STORAGE_CLASS,
            // A cluster has these as custom resources, so clients send them only as JSON, which the binder checks.
            Self::VolumeSnapshotClass | Self::VolumeSnapshotContent | Self::VolumeSnapshot => {
                &messages::READ_ONLY
            }
        }
    }
}
