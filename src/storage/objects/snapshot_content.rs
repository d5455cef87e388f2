//! A VolumeSnapshotContent: the record of a snapshot that a driver has, or is being asked to take.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::annotation::{
    ALLOW_MODE_CHANGE, BEING_TAKEN, IMPORTED, SNAPSHOT_PARAMETERS, SNAPSHOT_SECRET_NAME,
    SNAPSHOT_SECRET_NAMESPACE,
};
use super::{Key, Kind, Snapshot, SnapshotError};
use crate::kube::{Annotated, new_uid, now, text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotContent {
    api_version: String,
    kind: String,
    #[serde(default)]
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: ContentSpec,
    #[serde(default)]
    pub status: ContentState,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContentSpec {
    pub deletion_policy: String,
    pub driver: String,
    pub source: ContentSource,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_volume_mode: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_snapshot_class_name: Option<String>,
    pub volume_snapshot_ref: ObjectReference,
}

/// Exactly one field is set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContentSource {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_handle: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_handle: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContentState {
    /// In nanoseconds since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub creation_time: Option<i64>,
    pub ready_to_use: bool,
    /// In bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restore_size: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_handle: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<SnapshotError>,
}

impl SnapshotContent {
    /// Makes the record of a snapshot that has yet to be taken. It holds all that the driver is to be told, so that
    /// the call can be repeated as it was made, whatever becomes of the class.
    pub fn to_take(
        snapshot: &Snapshot,
        spec: ContentSpec,
        parameters: &BTreeMap<String, String>,
        secret: Option<Key>,
    ) -> Self {
        let mut metadata = ObjectMeta {
            name: Some(snapshot.new_content_name()),
            uid: Some(new_uid()),
            creation_timestamp: Some(now()),
            ..Default::default()
        };
        if !parameters.is_empty() {
            metadata.annotate(SNAPSHOT_PARAMETERS, serde_json::json!(parameters));
        }
        if let Some(Key { namespace, name, .. }) = secret {
            metadata.annotate(SNAPSHOT_SECRET_NAME, name);
            metadata.annotate(SNAPSHOT_SECRET_NAMESPACE, namespace);
        }
        let content = Self {
            api_version: Kind::SnapshotContent.api_version().to_owned(),
            kind: Kind::SnapshotContent.name().to_owned(),
            metadata,
            spec,
            status: ContentState::default(),
        };
        content.bound_to(snapshot)
    }

    pub fn key(&self) -> Key {
        Key::of(Kind::SnapshotContent, &self.metadata)
    }

    pub fn name(&self) -> &str {
        text(&self.metadata.name)
    }

    /// The snapshot that its `volumeSnapshotRef` names.
    pub fn snapshot(&self) -> Key {
        let reference = &self.spec.volume_snapshot_ref;
        Key::new(Kind::Snapshot, text(&reference.namespace), text(&reference.name))
    }

    /// Empty if the content is for whichever snapshot has the name.
    pub fn snapshot_uid(&self) -> &str {
        text(&self.spec.volume_snapshot_ref.uid)
    }

    pub fn is_bound_to(&self, snapshot: &Snapshot) -> bool {
        self.snapshot() == snapshot.key()
            && self.snapshot_uid() == snapshot.uid()
            && snapshot.content() == Some(self.key())
    }

    pub fn bound_to(mut self, snapshot: &Snapshot) -> Self {
        self.spec.volume_snapshot_ref = ObjectReference {
            api_version: Some(Kind::Snapshot.api_version().to_owned()),
            kind: Some(Kind::Snapshot.name().to_owned()),
            namespace: snapshot.metadata.namespace.clone(),
            name: snapshot.metadata.name.clone(),
            uid: snapshot.metadata.uid.clone(),
            ..Default::default()
        };
        self
    }

    /// The driver's ID of the snapshot. It is unset until the driver has answered.
    pub fn handle(&self) -> Option<&str> {
        self.status.snapshot_handle.as_deref().or(self.spec.source.snapshot_handle.as_deref())
    }

    pub fn shares_storage_with(&self, other: &Self) -> bool {
        self.spec.driver == other.spec.driver && self.handle().is_some() && self.handle() == other.handle()
    }

    /// Whether its driver may have a snapshot whose ID is not known yet.
    pub fn is_being_taken(&self) -> bool {
        self.metadata.annotation(BEING_TAKEN).is_some()
    }

    pub fn set_being_taken(&mut self, is_being_taken: bool) {
        if is_being_taken {
            self.metadata.annotate(BEING_TAKEN, "yes");
        } else if let Some(annotations) = &mut self.metadata.annotations {
            annotations.remove(BEING_TAKEN);
        }
        self.metadata.annotations.take_if(|annotations| annotations.is_empty());
    }

    pub fn is_being_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn is_imported(&self) -> bool {
        self.metadata.annotation(IMPORTED).is_some_and(|answer| answer != "no")
    }

    pub fn allows_mode_change(&self) -> bool {
        self.metadata.annotation(ALLOW_MODE_CHANGE) == Some("true")
    }

    /// The parameters that its class had for the driver when the snapshot was asked for.
    pub fn parameters(&self) -> BTreeMap<String, String> {
        let written = self.metadata.annotation(SNAPSHOT_PARAMETERS);
        written.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    pub fn secret(&self) -> Option<Key> {
        let name = self.metadata.annotation(SNAPSHOT_SECRET_NAME).filter(|name| !name.is_empty())?;
        Some(Key::new(Kind::Secret, self.metadata.annotation(SNAPSHOT_SECRET_NAMESPACE)?, name))
    }
}
