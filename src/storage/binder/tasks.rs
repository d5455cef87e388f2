//! The binder's calls to drivers and to the API server. They block, so they run on pools.

use std::sync::Arc;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use serde_json::Value;

use super::core::{Answer, DriverCall, Patch, Written, provision, snapshots};
use super::error::Unmet;
use crate::kube::{CONFLICT, Cluster, NOT_FOUND, text};
use crate::plugins::csi::SecretValues;
use crate::rpc::Failure;
use crate::storage::objects::{Key, Kind, Object, SecretUse};
use crate::storage::volumes::{Secrets, Session};

pub fn call_driver(call: DriverCall, session: &mut Session, secrets: &Secrets) -> Result<Answer, Failure> {
    Ok(match call {
        DriverCall::Create { claim, order, volume } => {
            let created = session.create(order, secrets)?;
            Answer::Created(claim, Ok(Box::new(provision::complete(*volume, created))))
        }
        DriverCall::Delete(volume) => {
            session.delete(volume.name(), &volume.secret(SecretUse::Provisioner), secrets)?;
            Answer::Deleted(volume)
        }
        DriverCall::Expand(source, bytes) => {
            let expanded = session.expand(&source, bytes, secrets)?;
            Answer::Expanded(source.volume, expanded)
        }
        DriverCall::ExpandOnNode(source, bytes) => {
            Answer::ExpandedOnNode(session.expand_on_node(&source, bytes, secrets)?)
        }
        DriverCall::TakeSnapshot(content) => {
            let taken = session.take_snapshot(snapshots::order_for(&content), secrets)?;
            Answer::SnapshotTaken(content, Ok(snapshots::status_of(taken)))
        }
        DriverCall::DeleteSnapshot(content) => {
            session.delete_snapshot(content.handle().unwrap_or_default(), &content.secret(), secrets)?;
            Answer::SnapshotDeleted(content)
        }
    })
}

/// Sends a patch. If the object has a newer version, that version is fetched, so that the core can decide anew.
pub fn write(
    cluster: &Cluster,
    Patch { object, is_of_status, change, purpose }: Patch,
) -> Result<Written, Unmet> {
    let kind = object.kind();
    let whole = object.key().api_path();
    let path = if is_of_status { whole.clone().status() } else { whole.clone() };
    let decode = |json: Value| {
        read(kind, &json.to_string()).map_err(|cause| Unmet(format!("cannot read {path}: {cause}")))
    };
    let newer = match cluster.api.patch(&path, text(&object.metadata().resource_version), change) {
        Ok(json) => return Ok(Written::Done(decode(json)?, purpose)),
        Err(error) if error.is(CONFLICT) || error.is(NOT_FOUND) => cluster.api.get(&whole),
        Err(error) => Err(error),
    };
    match newer.map_err(|error| Unmet(error.message))? {
        Some(json) => Ok(Written::Overtaken(decode(json)?)),
        None => Ok(Written::Gone(object)),
    }
}

/// Reads a cluster's object, without the two fields that take most of its memory.
pub fn read(kind: Kind, json: &str) -> serde_json::Result<Object> {
    let mut object = Object::read(kind, &mut serde_json::Deserializer::from_str(json))?;
    let metadata = object.metadata_mut();
    metadata.managed_fields = None;
    if let Some(annotations) = &mut metadata.annotations {
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    }
    Ok(object)
}

/// Looks secrets up in a cluster. Each secret is fetched when it is needed, so the daemon needs no right to list
/// them.
pub fn secrets_in(cluster: Cluster) -> Secrets {
    Arc::new(move |key| {
        let secret = cluster.api.get::<Secret>(&key.api_path()).map_err(Failure::postponed)?;
        let missing = || Failure::postponed(format!("there is no {key} in the cluster; create it"));
        secret_values(key, &secret.ok_or_else(missing)?)
    })
}

pub fn secret_values(key: &Key, secret: &Secret) -> Result<SecretValues, Failure> {
    let text = |(name, value): (&String, &ByteString)| match str::from_utf8(&value.0) {
        Ok(value) => Ok((name.clone(), value.to_owned())),
        Err(_) => Err(Failure::postponed(format!(
            "{name:?} in the {key} is not UTF-8, as CSI needs; check its base64"
        ))),
    };
    secret.data.iter().flatten().map(text).collect()
}
