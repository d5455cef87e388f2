//! Updates the volumes of a restored store, for the volume claims that have used them since the backup.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;

use crate::storage::objects::{Claim, Object, Volume, VolumePhase};
use crate::store::{Change, Contents, Table};

/// Marks as released each volume that another claim has used since the backup. Such a volume holds that claim's
/// data, so it must not be offered again, nor go back to an earlier claim.
pub fn keep_used_volumes(store: &Contents, mirror: &Contents) -> Result<Change> {
    let restored = store.records(Table::Objects, Object::from_record)?;
    let current = mirror.records(Table::Objects, Object::from_record)?;
    let current: HashMap<_, _> = current.iter().map(|object| (object.key(), object)).collect();

    let mut changes = BTreeMap::new();
    for object in &restored {
        let (Object::Volume(old), Some(Object::Volume(now))) = (object, current.get(&object.key())) else {
            continue;
        };
        let has_same_storage = old.shares_storage_with(now)
            || old.local_path().is_some_and(|path| Some(path) == now.local_path());
        if !has_same_storage || ["", old.claim_uid()].contains(&now.claim_uid()) {
            continue;
        }
        if let Some(claim) = old.claim().filter(|_| old.phase() == VolumePhase::Bound) {
            changes.insert(claim, None);
        }
        let mut used = Volume::clone(old);
        used.spec_mut().claim_ref.clone_from(&now.spec().claim_ref);
        let message = "a claim has had it since the backup, and its data is kept; apply it with `claimRef: null` to offer it again";
        used.set_phase(VolumePhase::Released, Some(Volume::CLAIM_MISSING), Some(message.to_owned()));
        changes.insert(used.key(), Some(Object::from(used)));
    }
    Ok(Change::Write(Table::Objects, super::rows(&Vec::from_iter(changes))?))
}

/// Puts back the claim and the volume of each mount that is in use. Otherwise the volume could be `Available`
/// again, or belong to a claim that was deleted since the backup.
pub fn keep_bindings(store: &Contents, mounted: Vec<(Arc<Claim>, Arc<Volume>)>) -> Result<Change> {
    let restored = store.records(Table::Objects, Object::from_record)?;
    let mut missing: HashMap<_, _> =
        mounted.into_iter().map(|(claim, volume)| (claim.key(), (claim, volume))).collect();
    for object in &restored {
        let Object::Claim(old) = object else { continue };
        let is_same = |(claim, _): &(Arc<Claim>, _)| old.is_bound() && old.uid() == claim.uid();
        if missing.get(&old.key()).is_some_and(is_same) {
            missing.remove(&old.key());
        }
    }
    let volumes: HashMap<_, _> = missing.values().map(|(claim, volume)| (volume.name(), claim)).collect();

    let mut changes = BTreeMap::new();
    for object in restored {
        match object {
            Object::Claim(old)
                if old.is_bound() && old.volume_name().is_some_and(|name| volumes.contains_key(name)) =>
            {
                changes.insert(old.key(), None);
            }
            // The volume belonged to an earlier claim with the same name as a claim that is in use.
            Object::Volume(old)
                if old.is_held() && old.claim().is_some_and(|claim| missing.contains_key(&claim)) =>
            {
                let mut released = Arc::unwrap_or_clone(old);
                released.set_phase(VolumePhase::Released, None, None);
                changes.insert(released.key(), Some(Object::from(released)));
            }
            _ => {}
        }
    }
    for (claim, volume) in missing.values().cloned() {
        changes.insert(claim.key(), Some(Object::Claim(claim)));
        changes.insert(volume.key(), Some(Object::Volume(volume)));
    }
    Ok(Change::Write(Table::Objects, super::rows(&Vec::from_iter(changes))?))
}
