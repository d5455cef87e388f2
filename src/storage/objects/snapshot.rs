//! A VolumeSnapshot: a user's request for a snapshot, and the name by which claims are restored from it.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff;
use serde::{Deserialize, Serialize};

use super::{Key, Kind, SnapshotContent};
use crate::kube::{Size, text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    api_version: String,
    kind: String,
    #[serde(default)]
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: SnapshotSpec,
    #[serde(default)]
    pub status: SnapshotStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SnapshotSpec {
    pub source: SnapshotSource,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_snapshot_class_name: Option<String>,
}

/// Exactly one field is set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotSource {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub persistent_volume_claim_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_snapshot_content_name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SnapshotStatus {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bound_volume_snapshot_content_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub creation_time: Option<Time>,
    pub ready_to_use: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restore_size: Option<Quantity>,
    /// The store holds no error, since each is worked out when it is asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<SnapshotError>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SnapshotError {
    pub message: String,
}

impl Snapshot {
    pub const CONTENT_PREFIX: &str = "snapcontent-";

    pub fn key(&self) -> Key {
        Key::of(Kind::Snapshot, &self.metadata)
    }

    pub fn uid(&self) -> &str {
        text(&self.metadata.uid)
    }

    /// The claim that it is a snapshot of.
    pub fn claim(&self) -> Option<Key> {
        let name = self.spec.source.persistent_volume_claim_name.as_ref()?;
        Some(Key::new(Kind::Claim, text(&self.metadata.namespace), name))
    }

    /// The content that it has or asks for. It is unset while a new snapshot has yet to be taken.
    pub fn content(&self) -> Option<Key> {
        let bound = self.status.bound_volume_snapshot_content_name.as_ref();
        let name = bound.or(self.spec.source.volume_snapshot_content_name.as_ref())?;
        Some(Key::new(Kind::SnapshotContent, "", name))
    }

    /// The name of the content that is made for it.
    pub fn new_content_name(&self) -> String {
        format!("{}{}", Self::CONTENT_PREFIX, self.uid())
    }

    /// Returns the snapshot with the status that follows from its content.
    pub fn bound_to(&self, content: &SnapshotContent) -> Self {
        let taken = content
            .status
            .creation_time
            .map(|nanoseconds| nanoseconds / 1_000_000_000)
            .map(jiff::Timestamp::from_second);
        let status = SnapshotStatus {
            bound_volume_snapshot_content_name: Some(content.name().to_owned()),
            creation_time: taken.and_then(Result::ok).map(Time),
            ready_to_use: content.status.ready_to_use,
            restore_size: content
                .status
                .restore_size
                .map(|bytes| Quantity(Size::from_bytes(bytes).to_string())),
            error: None,
        };
        Self { status, ..self.clone() }
    }
}
