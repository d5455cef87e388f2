//! Turns one document into a typed, checked object with Kubernetes' defaults.

use std::path::PathBuf;
use std::sync::Arc;

use base64::engine::general_purpose::{GeneralPurpose, PAD};
use base64::{Engine, alphabet};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{
    PersistentVolumeClaimSpec, TypedLocalObjectReference, TypedObjectReference,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;

use super::annotation::{
    BEING_TAKEN, BIND_COMPLETED, BOUND_BY_CONTROLLER, IMPORTED, LAST_APPLIED, TOTAL_BYTES, USED_BY,
    USED_BYTES,
};
use super::blanks::clear_blanks;
use super::manifest::applied_kinds;
use super::{Actor, Kind, Object, validate};
use crate::base::error::Invalid;
use crate::base::linux::mount_table::MountTable;
use crate::base::text::{clipped, nearest};
use crate::kube::Annotated;

/// Kubernetes' limit for a secret is 1 MiB, before base64.
const MAX_SECRET_BYTES: usize = 3 << 19;
const MAX_OTHER_BYTES: usize = 256 << 10;
/// This limit keeps the 1,000 claims of one member from filling the daemon's memory or its disk.
const MAX_BYTES_OF_A_MEMBER: usize = 16 << 10;
const MAX_SECRET_KEY_BYTES: usize = 253;
/// kubectl keeps a copy of the manifest, with a secret's values, in the first of these annotations. The binder sets
/// the rest.
const DROPPED_ANNOTATIONS: [&str; 7] =
    [LAST_APPLIED, BEING_TAKEN, BIND_COMPLETED, BOUND_BY_CONTROLLER, USED_BY, USED_BYTES, TOTAL_BYTES];

pub struct Manifest {
    /// How errors refer to it.
    pub title: String,
    /// It has no status, except what identifies a snapshot. Of the metadata that a server sets, it has only the UID.
    pub object: Object,
    /// Whether the manifest says `claimRef: null`.
    pub clears_claim: bool,
    pub warnings: Vec<String>,
    /// The mount point under the path of a `local` or `hostPath` volume, as the manifest is applied.
    pub disk: Option<PathBuf>,
}

impl Manifest {
    pub fn check_size_for(&self, actor: Actor, bytes: usize) -> Result<(), Invalid> {
        if actor.is_admin || bytes <= MAX_BYTES_OF_A_MEMBER {
            return Ok(());
        }
        Err(Invalid(format!(
            "{}: a member's object has up to {} KiB; make it smaller",
            self.title,
            MAX_BYTES_OF_A_MEMBER >> 10
        )))
    }

    /// Notes the mount point under a local volume's path. It follows no link, since a look at the path could hang.
    /// Links are resolved for the first grant of the volume.
    pub fn note_disk(&mut self, mounts: &MountTable) {
        if let Object::Volume(volume) = &self.object {
            let path = volume.local_path().filter(|_| !volume.is_block());
            self.disk = path.and_then(|path| mounts.holding(path)).map(|mount| mount.point.clone());
        }
    }
}

/// Decodes one document. `place` says where the document is in its file. An error begins with `place`, and then
/// names the field.
pub fn decode(place: &str, json: &str) -> Result<Manifest, Invalid> {
    let place = clipped(place);
    let check_size = |limit: usize| match json.len() > limit {
        true => Err(Invalid(format!("{place}: it is larger than {} KiB; make it smaller", limit >> 10))),
        false => Ok(()),
    };
    check_size(MAX_SECRET_BYTES)?;
    let content: Value = serde_json::from_str(json).map_err(|cause| Invalid(format!("{place}: {cause}")))?;
    let kind = kind_of(&content).map_err(|error| Invalid(format!("{place}: {error}")))?;
    if kind != Kind::Secret {
        check_size(MAX_OTHER_BYTES)?;
    }
    let name = clipped(content["metadata"]["name"].as_str().unwrap_or("without a name"));
    let title = format!("{place} ({} {name})", kind.name());
    let clears_claim = content["spec"].get("claimRef").is_some_and(Value::is_null);
    let checked = typed(kind, content).and_then(|mut object| {
        mark_if_imported(&mut object);
        complete(&mut object);
        Ok((validate::check(&object)?, object))
    });
    let (warnings, object) = checked.map_err(|error| Invalid(format!("{title}: {error}")))?;
    let warnings = warnings.into_iter().map(|warning| format!("{title}: {warning}")).collect();
    Ok(Manifest { title, object, clears_claim, warnings, disk: None })
}

fn kind_of(content: &Value) -> Result<Kind, Invalid> {
    let names = applied_kinds();
    let written = clipped(content["kind"].as_str().unwrap_or_default());
    let kind: Kind = written.parse().map_err(|()| {
        Invalid(match nearest(&written, &names) {
            _ if written.is_empty() => {
                "kind: it is missing; check that this is a Kubernetes manifest".to_owned()
            }
            Some(name) => format!("kind: {written:?} is not known; did you mean {name}?"),
            None => format!("kind: {written:?} is not known; use one of {}", names.join(", ")),
        })
    })?;
    if content["apiVersion"] != kind.api_version() {
        return Err(Invalid(format!("apiVersion: a {written} needs {}; write that", kind.api_version())));
    }
    Ok(kind)
}

fn typed(kind: Kind, mut content: Value) -> Result<Object, Invalid> {
    remove_cluster_fields(kind, &mut content);
    normalize_base64(&mut content);
    check_secret_keys(&content)?;
    clear_blanks(&mut content);
    read_strictly(kind, content)
}

/// Removes what a cluster has added, since that may be of a newer version than our types.
fn remove_cluster_fields(kind: Kind, content: &mut Value) {
    let Some(fields) = content.as_object_mut() else { return };
    // Without these fields, an exported snapshot would be taken anew, and so have today's data under its old name.
    let kept: &[&str] = match kind {
        Kind::Snapshot => &["boundVolumeSnapshotContentName"],
        Kind::SnapshotContent => &["snapshotHandle", "restoreSize", "creationTime"],
        _ => &[],
    };
    match fields.get_mut("status") {
        Some(Value::Object(status)) if !kept.is_empty() => {
            status.retain(|name, _| kept.contains(&name.as_str()))
        }
        _ => drop(fields.remove("status")),
    }
    if let Some(Value::Object(metadata)) = fields.get_mut("metadata") {
        metadata.remove("managedFields");
    }
}

/// Encodes a secret's values anew. The `base64` command wraps its lines, and Kubernetes accepts that. It also
/// accepts spare bits in the last character.
fn normalize_base64(content: &mut Value) {
    let Some(Value::Object(data)) = content.get_mut("data") else { return };
    let lenient = GeneralPurpose::new(&alphabet::STANDARD, PAD.with_decode_allow_trailing_bits(true));
    for value in data.values_mut() {
        if let Value::String(encoded) = value {
            encoded.retain(|c| !c.is_ascii_whitespace());
            if let Ok(bytes) = lenient.decode(&*encoded) {
                *encoded = lenient.encode(bytes);
            }
        }
    }
}

/// Checks the keys of a secret. An invalid key is not shown, since it may include a value that lacks the space
/// after its colon.
fn check_secret_keys(content: &Value) -> Result<(), Invalid> {
    for field in ["data", "stringData"] {
        let is_key = |key: &String| {
            key.len() <= MAX_SECRET_KEY_BYTES
                && key.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        if content[field].as_object().is_some_and(|entries| !entries.keys().all(is_key)) {
            return Err(Invalid(format!(
                "{field}: a key is not valid; write `key: value`, with letters, digits, '-', '_' and '.' in the key"
            )));
        }
    }
    Ok(())
}

/// Deserializes the object, and refuses any field that its type does not have.
fn read_strictly(kind: Kind, content: Value) -> Result<Object, Invalid> {
    let mut unknown = None;
    let mut track = serde_path_to_error::Track::new();
    let mut note = |path: serde_ignored::Path| {
        unknown.get_or_insert_with(|| path.to_string());
    };
    let strict = serde_ignored::Deserializer::new(content, &mut note);
    let object = Object::read(kind, serde_path_to_error::Deserializer::new(strict, &mut track));
    // serde_ignored marks each optional level with a "?".
    if let Some(field) = unknown.map(|path| clipped(&path.replace("?.", ""))) {
        return Err(Invalid(format!("{field}: there is no such field; check its spelling and indentation")));
    }
    object
        .map_err(|cause| {
            let field = clipped(&track.path().to_string());
            let cause = cause.to_string();
            // For a secret's values the cause is left out, since it would quote the value.
            match field.split('.').next() {
                Some("data") => {
                    format!("{field}: it is not a base64 string; encode it, or put it under stringData")
                }
                Some("stringData") => {
                    format!("{field}: it is not a string under a key; put the value in quotes")
                }
                _ if cause.ends_with("expected a string") => {
                    format!("{field}: {}; put it in quotes", clipped(&cause))
                }
                _ => format!("{field}: {}; correct it", clipped(&cause)),
            }
        })
        .map_err(Invalid)
}

fn mark_if_imported(object: &mut Object) {
    let could_be_deleted = match &object {
        Object::Volume(volume) => volume.is_provisioned(),
        other => other.kind() == Kind::SnapshotContent,
    };
    let metadata = object.metadata_mut();
    // Only a cluster gives an object a resourceVersion.
    let is_from_cluster = metadata.resource_version.as_ref().is_some_and(|version| !version.is_empty());
    if could_be_deleted && is_from_cluster && metadata.annotation(IMPORTED).is_none() {
        metadata.annotate(IMPORTED, "yes");
    }
}

fn complete(object: &mut Object) {
    let namespace = Some(object.key().namespace).filter(|namespace| !namespace.is_empty());
    let metadata = object.metadata_mut();
    let ObjectMeta { name, uid, labels, mut annotations, .. } = std::mem::take(metadata);
    if let Some(annotations) = &mut annotations {
        annotations.retain(|name, _| !DROPPED_ANNOTATIONS.contains(&name.as_str()));
    }
    let [labels, annotations] = [labels, annotations].map(|map| map.filter(|map| !map.is_empty()));
    *metadata = ObjectMeta { name, namespace, uid, labels, annotations, ..Default::default() };

    let default = |field: &mut Option<String>, value: &str| {
        field.take_if(|given| given.is_empty());
        field.get_or_insert_with(|| value.to_owned());
    };
    match object {
        Object::Class(class) => {
            let class = &mut Arc::make_mut(class).0;
            default(&mut class.reclaim_policy, "Delete");
            default(&mut class.volume_binding_mode, "Immediate");
            class.parameters.take_if(|parameters| parameters.is_empty());
        }
        Object::Driver(driver) => {
            let spec = &mut Arc::make_mut(driver).spec;
            spec.attach_required.get_or_insert(true);
            for flag in [
                &mut spec.pod_info_on_mount,
                &mut spec.requires_republish,
                &mut spec.se_linux_mount,
                &mut spec.storage_capacity,
            ] {
                flag.get_or_insert(false);
            }
            default(&mut spec.fs_group_policy, "ReadWriteOnceWithFSType");
            spec.volume_lifecycle_modes.take_if(|modes| modes.is_empty());
            spec.volume_lifecycle_modes.get_or_insert_with(|| vec!["Persistent".to_owned()]);
        }
        Object::Secret(secret) => {
            let secret = Arc::make_mut(secret);
            default(&mut secret.type_, "Opaque");
            let plain = secret.string_data.take().into_iter().flatten();
            secret
                .data
                .get_or_insert_default()
                .extend(plain.map(|(key, value)| (key, ByteString(value.into()))));
        }
        Object::Volume(volume) => {
            let spec = Arc::make_mut(volume).spec_mut();
            default(&mut spec.persistent_volume_reclaim_policy, "Retain");
            default(&mut spec.volume_mode, "Filesystem");
            if let Some(source) = &mut spec.host_path {
                default(&mut source.type_, "");
            }
        }
        Object::Claim(claim) => {
            let spec = Arc::make_mut(claim).spec_mut();
            default(&mut spec.volume_mode, "Filesystem");
            copy_data_source(spec);
        }
        Object::SnapshotClass(_) | Object::SnapshotContent(_) | Object::Snapshot(_) => {}
    }
}

/// Fills in `dataSource` from `dataSourceRef` or the other way round, as the API server does.
fn copy_data_source(spec: &mut PersistentVolumeClaimSpec) {
    match (&mut spec.data_source, &mut spec.data_source_ref) {
        (Some(source), missing @ None) => {
            let TypedLocalObjectReference { api_group, kind, name } = source.clone();
            *missing = Some(TypedObjectReference { api_group, kind, name, namespace: None });
        }
        (missing @ None, Some(source)) => {
            source.namespace.take_if(|namespace| namespace.is_empty());
            let TypedObjectReference { api_group, kind, name, namespace } = source.clone();
            *missing = namespace.is_none().then_some(TypedLocalObjectReference { api_group, kind, name });
        }
        _ => {}
    }
}
