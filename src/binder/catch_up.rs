//! Gives a store that was restored the bindings of the volumes that are mounted.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;

use crate::objects::{Claim, Object, Volume, VolumePhase};
use crate::store::{Change, Contents, Table};

/// Otherwise a volume in use could be `Available` again, or belong to a claim that was deleted since the backup.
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
            // It belonged to an earlier claim of a name that is now in use.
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
