//! The rules for the snapshot kinds, and for the source of a claim's data.

use super::{Checked, VOLUME_MODES, at, check_reference, one_of, require};
use crate::base::error::Invalid;
use crate::base::text::{check_name, clipped};
use crate::kube::text;
use crate::storage::objects::{Claim, Kind, Snapshot, SnapshotClass, SnapshotContent};

const DELETION_POLICIES: [&str; 2] = ["Delete", "Retain"];
const SNAPSHOT_GROUP: &str = "snapshot.storage.k8s.io";

pub fn check_class(class: &SnapshotClass) -> Result<Vec<String>, Invalid> {
    check_driver_and_policy("", &class.driver, &class.deletion_policy)?;
    // As for a StorageClass, bad parameters are only a warning.
    let fault = class.check_parameters().err();
    Ok(Vec::from_iter(fault.map(|error| format!("it can take no snapshot: parameters: {error}"))))
}

pub fn check_content(content: &SnapshotContent) -> Checked {
    let spec = &content.spec;
    check_driver_and_policy("spec.", &spec.driver, &spec.deletion_policy)?;
    check_one_source([
        ("snapshotHandle", &spec.source.snapshot_handle),
        ("volumeHandle", &spec.source.volume_handle),
    ])?;
    if let Some(mode) = &spec.source_volume_mode {
        one_of("spec.sourceVolumeMode", mode, &VOLUME_MODES)?;
    }
    require("spec.volumeSnapshotRef.name", !content.snapshot().name.is_empty())?;
    at("spec.volumeSnapshotRef", content.snapshot().check())?;
    at(
        "metadata.annotations: in the reference to a secret",
        content.secret().map_or(Ok(()), |secret| secret.check()),
    )
}

pub fn check_snapshot(snapshot: &Snapshot) -> Checked {
    let source = &snapshot.spec.source;
    check_one_source([
        ("persistentVolumeClaimName", &source.persistent_volume_claim_name),
        ("volumeSnapshotContentName", &source.volume_snapshot_content_name),
    ])?;
    for source in snapshot.claim().into_iter().chain(snapshot.content()) {
        at("spec.source", source.check())?;
    }
    let class = &snapshot.spec.volume_snapshot_class_name;
    if class.as_deref() == Some("") {
        return Err(Invalid(
            "spec.volumeSnapshotClassName: it is empty; name a class, or leave it out".into(),
        ));
    }
    check_reference("spec.volumeSnapshotClassName", Kind::SnapshotClass, text(class))
}

/// Kubernetes gives an empty volume for a `dataSource` of a kind that it does not know. That would hide a typo.
pub fn check_data_source(claim: &Claim) -> Checked {
    let spec = claim.spec();
    let Some(source) = &spec.data_source_ref else { return Ok(()) };
    let field = if spec.data_source.is_some() { "spec.dataSource" } else { "spec.dataSourceRef" };
    if let Some(other) = &spec.data_source
        && (text(&other.api_group), &other.kind, &other.name, "")
            != (text(&source.api_group), &source.kind, &source.name, text(&source.namespace))
    {
        return Err(Invalid(format!("{field}: it differs from spec.dataSourceRef; keep one of them")));
    }
    let group = match source.kind.parse() {
        Ok(Kind::Claim) => "",
        Ok(Kind::Snapshot) => SNAPSHOT_GROUP,
        _ => {
            return Err(Invalid(format!(
                "{field}.kind: nodeplug cannot fill a volume from a {:?}; use VolumeSnapshot or PersistentVolumeClaim",
                clipped(&source.kind)
            )));
        }
    };
    if text(&source.api_group) != group {
        return Err(Invalid(format!("{field}.apiGroup: a {} needs {group:?}; write that", source.kind)));
    }
    if claim.source() == Some(claim.key()) {
        return Err(Invalid(format!("{field}.name: it is the claim's own name; name another")));
    }
    at(field, claim.source().map_or(Ok(()), |source| source.check()))
}

/// `parent` is the start of the fields' paths.
fn check_driver_and_policy(parent: &str, driver: &str, policy: &str) -> Checked {
    require(&format!("{parent}driver"), !driver.is_empty())?;
    at(&format!("{parent}driver"), check_name("driver", &clipped(driver)))?;
    require(&format!("{parent}deletionPolicy"), !policy.is_empty())?;
    one_of(&format!("{parent}deletionPolicy"), policy, &DELETION_POLICIES)
}

fn check_one_source([first, second]: [(&str, &Option<String>); 2]) -> Checked {
    match (first.1, second.1) {
        (Some(source), None) => require(&format!("spec.source.{}", first.0), !source.is_empty()),
        (None, Some(source)) => require(&format!("spec.source.{}", second.0), !source.is_empty()),
        _ => Err(Invalid(format!(
            "spec.source: it needs either {} or {}; give one of them",
            first.0, second.0
        ))),
    }
}
