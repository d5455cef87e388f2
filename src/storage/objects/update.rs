//! Merges a manifest into the existing object of its name, or makes a new object of it.

use std::sync::Arc;

use k8s_openapi::api::core::v1::PersistentVolumeClaimStatus;

use super::annotation::{
    BEING_TAKEN, BIND_COMPLETED, BOUND_BY_CONTROLLER, CREATED_BY_ENGINE, DELETION_SECRET_NAME,
    DELETION_SECRET_NAMESPACE, DISK, ENGINE_VOLUME, GIVEN, IMPORTED, OLD_CLASS, OWNER, PROVISIONED_BY,
    SELECTED_NODE, SNAPSHOT_PARAMETERS, SNAPSHOT_SECRET_NAME, SNAPSHOT_SECRET_NAMESPACE,
};
use super::fixed::{cannot_change, check_fixed_fields};
use super::{Actor, Claim, Kind, Manifest, Object, Owned, Volume, VolumePhase};
use crate::base::error::Invalid;
use crate::base::linux::users::is_admin;
use crate::kube::{Annotated, Size, new_uid, now};

/// An object keeps these when its manifest leaves them out.
const KEPT_ANNOTATIONS: [&str; 17] = [
    BIND_COMPLETED,
    BOUND_BY_CONTROLLER,
    PROVISIONED_BY,
    SELECTED_NODE,
    DELETION_SECRET_NAME,
    DELETION_SECRET_NAMESPACE,
    OLD_CLASS,
    OWNER,
    GIVEN,
    DISK,
    IMPORTED,
    ENGINE_VOLUME,
    CREATED_BY_ENGINE,
    BEING_TAKEN,
    SNAPSHOT_PARAMETERS,
    SNAPSHOT_SECRET_NAME,
    SNAPSHOT_SECRET_NAMESPACE,
];

/// Returns the object to store. Each error begins with its field, if it has one.
pub fn merge(manifest: &Manifest, old: Option<&Object>, actor: Actor) -> Result<Object, Invalid> {
    let mut new = manifest.object.clone();
    note_if_given(&mut new, old, actor);
    let Some(old) = old else { return create(new, manifest, actor) };

    let was = old.metadata();
    let is = new.metadata_mut();
    if was.deletion_timestamp.is_some() {
        let key = old.key();
        return Err(Invalid(format!(
            "it is being deleted; apply it again once it is gone, or after `nodeplug delete {key} --force`"
        )));
    }
    // A user may have taken the name of a claim or a snapshot that an administrator is about to set up.
    let owner = was.annotation(OWNER).filter(|_| old.kind().has_owner() && is.annotation(OWNER).is_none());
    if let Some(owner) =
        owner.filter(|owner| owner.parse().is_ok_and(|uid| uid != actor.uid && !is_admin(uid)))
    {
        return Err(Invalid(format!(
            "it belongs to user {owner}; choose another name, or say whose it is to be with the annotation {OWNER}"
        )));
    }
    is.uid = was.uid.clone();
    is.creation_timestamp = was.creation_timestamp.clone();
    is.finalizers.clone_from(&was.finalizers);
    for name in KEPT_ANNOTATIONS {
        // If the manifest names a class in the field, the old annotation is dropped, since it would override the
        // field.
        if name == OLD_CLASS && has_class_field(&manifest.object) {
            continue;
        }
        if let (Some(value), None) = (was.annotation(name), is.annotation(name)) {
            is.annotate(name, value);
        }
    }
    match (old, &mut new) {
        (Object::Claim(old), Object::Claim(new)) => update_claim(old, Arc::make_mut(new))?,
        (Object::Volume(old), Object::Volume(new)) => {
            update_volume(old, Arc::make_mut(new), manifest.clears_claim)?;
        }
        (Object::Snapshot(old), Object::Snapshot(new)) => {
            let new = Arc::make_mut(new);
            new.status = old.status.clone();
            let class = &mut new.spec.volume_snapshot_class_name;
            *class = class.take().or_else(|| old.spec.volume_snapshot_class_name.clone());
        }
        (Object::SnapshotContent(old), Object::SnapshotContent(new)) => {
            Arc::make_mut(new).status = old.status.clone();
        }
        _ => {}
    }
    check_fixed_fields(old, &new)?;
    Ok(new)
}

fn has_class_field(object: &Object) -> bool {
    match object {
        Object::Claim(claim) => claim.spec().storage_class_name.is_some(),
        Object::Volume(volume) => volume.spec().storage_class_name.is_some(),
        _ => false,
    }
}

/// Marks an object that an administrator applies for a member. Applying what `get` has printed of a member's own
/// object does not count, since root does not vouch for the object by that.
fn note_if_given(new: &mut Object, old: Option<&Object>, actor: Actor) {
    let is_for_member = new.kind().has_owner() && new.metadata().member().is_some();
    let metadata = new.metadata_mut();
    let is_export = metadata.uid.is_some();
    let has_new_owner = old.is_some_and(|old| old.metadata().annotation(OWNER) != metadata.annotation(OWNER));
    if !actor.is_admin {
        if let Some(annotations) = &mut metadata.annotations {
            annotations.remove(GIVEN);
        }
    } else if is_for_member && (!is_export || has_new_owner) {
        metadata.annotate(GIVEN, "yes");
    }
}

fn create(mut object: Object, manifest: &Manifest, actor: Actor) -> Result<Object, Invalid> {
    // A bound claim from a cluster or a backup keeps its UID, because its volume refers to that. Any other claim
    // gets a new UID. Otherwise it would be provisioned under the old one, and so be given the original's storage.
    // The same holds for a snapshot and its content.
    let is_bound = match &object {
        Object::Claim(claim) => claim.volume_name().is_some(),
        Object::Snapshot(snapshot) => snapshot.status.bound_volume_snapshot_content_name.is_some(),
        _ => false,
    };
    let keeps_uid = actor.is_admin && is_bound;
    let has_owner = object.kind().has_owner();
    let metadata = object.metadata_mut();
    // An exported claim was not created by an engine of this machine.
    if let Some(annotations) = metadata.annotations.as_mut().filter(|_| metadata.uid.is_some()) {
        annotations.remove(CREATED_BY_ENGINE);
    }
    if has_owner {
        metadata.annotate(OWNER, metadata.owner().unwrap_or(actor.uid));
    }
    metadata.uid = metadata.uid.take().filter(|uid| keeps_uid && !uid.is_empty()).or_else(|| Some(new_uid()));
    metadata.creation_timestamp = Some(now());
    match &mut object {
        Object::Claim(claim) => {
            let claim = Arc::make_mut(claim);
            claim.0.status =
                Some(PersistentVolumeClaimStatus { phase: Some("Pending".into()), ..Default::default() });
        }
        Object::Volume(volume) => {
            let volume = Arc::make_mut(volume);
            set_unbound_phase(volume);
            if let Some(disk) =
                manifest.disk.as_ref().filter(|_| volume.0.metadata.annotation(DISK).is_none())
            {
                volume.set_disk(disk);
            }
        }
        Object::SnapshotContent(content) if content.handle().is_none_or(str::is_empty) => {
            return Err(Invalid(
                "spec.source.snapshotHandle: it is missing; add it, or apply a VolumeSnapshot to take a new snapshot".into(),
            ));
        }
        // Kubernetes assumes the same for a driver that cannot list its snapshots.
        Object::SnapshotContent(content) => Arc::make_mut(content).status.ready_to_use = true,
        _ => {}
    }
    Ok(object)
}

fn set_unbound_phase(volume: &mut Volume) {
    match volume.claim().filter(|_| !volume.claim_uid().is_empty()) {
        Some(claim) => {
            let message = format!(
                "it belongs to a {claim} with the UID {}; apply that claim, or remove the UID from spec.claimRef",
                volume.claim_uid()
            );
            volume.set_phase(VolumePhase::Released, Some(Volume::CLAIM_MISSING), Some(message));
        }
        None => volume.set_phase(VolumePhase::Available, None, None),
    }
}

fn update_claim(old: &Claim, new: &mut Claim) -> Result<(), Invalid> {
    new.0.status.clone_from(&old.0.status);
    let spec = new.spec_mut();
    spec.storage_class_name =
        spec.storage_class_name.take().or_else(|| old.spec().storage_class_name.clone());
    spec.volume_name =
        spec.volume_name.take().filter(|name| !name.is_empty()).or_else(|| old.spec().volume_name.clone());

    let is_open = !old.is_bound() && !old.is_provisioning();
    if new.class() != old.class() && !(is_open && old.class().is_none()) {
        return Err(Invalid(cannot_change(Kind::Claim, "spec.storageClassName")));
    }
    if new.volume_name() != old.volume_name() && !(is_open && old.volume_name().is_none()) {
        return Err(Invalid(cannot_change(Kind::Claim, "spec.volumeName")));
    }
    let was = old.request();
    let is = new.request();
    let capacity = Size::of(old.capacity());
    if was != is && !old.is_bound() {
        return Err(Invalid(
            cannot_change(Kind::Claim, "spec.resources.requests.storage")
                .replace("cannot be changed", "is fixed until the claim is bound"),
        ));
    }
    // A request may be lowered as far as the capacity, so that a growth that the driver refuses can be taken back.
    if is < was && is < capacity {
        return Err(Invalid(format!(
            "spec.resources.requests.storage: a volume cannot shrink; ask for {} or more",
            was.min(capacity)
        )));
    }
    Ok(())
}

fn update_volume(old: &Volume, new: &mut Volume, may_clear_claim: bool) -> Result<(), Invalid> {
    new.0.status.clone_from(&old.0.status);
    // Applying the volume's original manifest again must not offer a deleted claim's data to the next claim of that
    // name.
    let is_as_first_applied =
        old.reason() == Volume::CLAIM_DELETED && new.claim() == old.claim() && new.claim_uid().is_empty();
    if (new.claim().is_none() || is_as_first_applied) && !may_clear_claim {
        new.spec_mut().claim_ref.clone_from(&old.spec().claim_ref);
    }

    match old.claim().filter(|_| old.is_held()) {
        Some(claim)
            if new.claim().as_ref() != Some(&claim) || !["", old.claim_uid()].contains(&new.claim_uid()) =>
        {
            return Err(Invalid(format!(
                "spec.claimRef: the volume is in use by the {claim}; leave it as it was"
            )));
        }
        Some(_) if new.capacity() != old.capacity() => {
            return Err(Invalid(format!(
                "spec.capacity.storage: the volume is in use and has {}; write that, and grow it through its claim",
                old.capacity()
            )));
        }
        Some(_) => new.spec_mut().claim_ref.clone_from(&old.spec().claim_ref),
        None if (new.claim(), new.claim_uid()) != (old.claim(), old.claim_uid()) => set_unbound_phase(new),
        None => {}
    }
    Ok(())
}
