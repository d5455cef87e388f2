//! A VolumeSnapshotClass, and the parameters in it that are meant for the host.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::Key;
use super::class::{PREFIX, check_own_parameters};
use super::templates::{Naming, secret_key};
use crate::base::error::Invalid;
use crate::kube::{Annotated, text};

pub const DEFAULT_SNAPSHOT_CLASS: &str = "snapshot.storage.kubernetes.io/is-default-class";
const SECRET_NAME: &str = "csi.storage.k8s.io/snapshotter-secret-name";
const SECRET_NAMESPACE: &str = "csi.storage.k8s.io/snapshotter-secret-namespace";
/// The starts of the secrets' parameters. Only the first is for calls that nodeplug makes.
const SECRETS: [&str; 4] =
    ["snapshotter-", "snapshotter-list-", "group-snapshotter-", "group-snapshotter-get-"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotClass {
    api_version: String,
    kind: String,
    #[serde(default)]
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub deletion_policy: String,
    #[serde(default)]
    pub driver: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    parameters: BTreeMap<String, String>,
}

impl SnapshotClass {
    pub fn name(&self) -> &str {
        text(&self.metadata.name)
    }

    pub fn is_default(&self) -> bool {
        self.metadata.annotation(DEFAULT_SNAPSHOT_CLASS) == Some("true")
    }

    /// The parameters that are meant for the driver.
    pub fn driver_parameters(&self) -> BTreeMap<String, String> {
        let mut parameters = self.parameters.clone();
        parameters.retain(|key, _| !key.starts_with(PREFIX));
        parameters
    }

    pub fn check_parameters(&self) -> Result<(), Invalid> {
        check_own_parameters(self.parameters.keys(), SECRETS, &[])?;
        self.secret(Naming::AnySnapshot).map(drop)
    }

    pub fn secret(&self, naming: Naming) -> Result<Option<Key>, Invalid> {
        match (self.parameters.get(SECRET_NAME), self.parameters.get(SECRET_NAMESPACE)) {
            (None, None) => Ok(None),
            (Some(name), Some(namespace)) => secret_key(name, namespace, naming)
                .map(Some)
                .map_err(|error| Invalid(format!("{SECRET_NAME}: {error}"))),
            _ => Err(Invalid(format!("{SECRET_NAME}: it and {SECRET_NAMESPACE} go together; give both"))),
        }
    }

    /// Whether the name or the namespace of a snapshot has a say in which secret is used.
    pub fn lets_snapshot_choose_secret(&self) -> bool {
        let templates = [SECRET_NAME, SECRET_NAMESPACE].map(|key| self.parameters.get(key));
        templates.into_iter().flatten().any(|template| template.contains("${volumesnapshot."))
    }
}
