//! Applies manifests, each file whole or not at all.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::Standalone;
use crate::base::error::{Denied, Invalid};
use crate::storage::binder::error::Files;
use crate::storage::binder::{Applied, Terms};
use crate::storage::objects::manifest::MAX_OBJECTS;
use crate::storage::objects::{Actor, Claim, Kind, Manifest, Object, Owned, Volume, merge};

/// The limit for each member, so that no member can crowd out the rest.
const MAX_OBJECTS_PER_USER: usize = 1000;

impl Standalone {
    pub(super) fn apply(&mut self, terms: Terms, files: Files<Vec<Manifest>>) -> Files<Applied> {
        // An object that has an owner is looked at as it is stored. Any other may concern further objects.
        let mut new_volumes = Vec::new();
        let mut concerns_everything = false;
        for Manifest { object, .. } in files.iter().flatten().flatten() {
            match object {
                Object::Volume(volume) if self.shared.catalog.get(&object.key()).is_none() => {
                    new_volumes.push(volume.clone())
                }
                _ => concerns_everything |= !object.kind().has_owner(),
            }
        }
        let applied = files.into_iter().map(|file| self.apply_file(terms, &file?)).collect();
        if terms.is_dry_run {
            return applied;
        }
        if concerns_everything {
            self.look_at_everything();
        } else {
            self.look_at_claims_for(&new_volumes);
        }
        self.hint_at_retry();
        applied
    }

    /// Has the claims looked at that these new volumes might serve.
    fn look_at_claims_for(&mut self, volumes: &[Arc<Volume>]) {
        let Some(largest) = volumes.iter().map(|volume| volume.capacity()).max() else { return };
        let unbound = self.shared.catalog.claims().filter(|claim| !claim.is_bound());
        let fitting = unbound.filter(|claim| claim.volume_name().is_some() || claim.request() <= largest);
        let named = volumes.iter().filter_map(|volume| volume.claim());
        for key in Vec::from_iter(fitting.map(|claim| claim.key()).chain(named)) {
            self.shared.hasten(key);
        }
    }

    fn apply_file(&mut self, terms: Terms, file: &[Manifest]) -> Result<Applied, Invalid> {
        let Terms { actor, storage_limit, is_dry_run } = terms;
        let last: HashMap<_, _> = file.iter().map(|manifest| (manifest.object.key(), manifest)).collect();
        let mut warnings = Vec::new();
        let mut merged = Vec::new();
        for manifest in file {
            let title = &manifest.title;
            let winner = last[&manifest.object.key()];
            // kubectl applies the objects one after the other, so the last of a name counts.
            if !std::ptr::eq(manifest, winner) {
                warnings.push(format!("{title}: it is left out, since {} has that name too", winner.title));
                continue;
            }
            merged.push(
                self.check(actor, manifest, file).map_err(|error| Invalid(format!("{title}: {error}")))?,
            );
            warnings.extend(manifest.warnings.iter().cloned());
        }
        self.check_count(actor, last.keys().filter(|key| self.shared.catalog.get(key).is_none()).count())?;
        if let Some(limit) = storage_limit {
            self.check_storage_limit(actor.uid, limit, &merged)?;
        }

        let mut results = Vec::new();
        for new in merged {
            let key = new.key();
            let is_changed = self.shared.catalog.get(&key).map(|old| *old != new);
            let outcome = match is_changed {
                None => "created",
                Some(true) => "configured",
                Some(false) => "unchanged",
            };
            results.push(format!("{key} {outcome}"));
            if is_dry_run {
                continue;
            }
            if is_changed != Some(false) {
                self.shared.catalog.put(new);
            }
            if key.kind.has_owner() {
                // Its owner or its size may have changed.
                self.wake_readers(&key);
                self.shared.hasten(key);
            }
        }
        Ok(Applied { results, warnings })
    }

    /// Returns the object to store.
    fn check(&self, actor: Actor, manifest: &Manifest, file: &[Manifest]) -> Result<Object, Invalid> {
        let old = self.shared.catalog.get(&manifest.object.key());
        old.into_iter()
            .chain([&manifest.object])
            .try_for_each(|object| actor.check(object))
            .map_err(|Denied(error)| Invalid(error))?;
        let mut new = merge(manifest, old, actor)?;
        if let (Object::Class(_), None) = (&new, old) {
            self.date_after_default_class(&mut new);
        }
        if let Object::SnapshotContent(content) = &mut new {
            self.check_content(Arc::make_mut(content))?;
        }
        match (&new, old) {
            (Object::Claim(new), Some(Object::Claim(old))) => {
                if let Some(grant) =
                    self.shared.holds.of(&old.key()).next().filter(|_| new.owner() != old.owner())
                {
                    return Err(Invalid(format!(
                        "metadata.annotations: the grant {grant} has it; release that before its owner changes"
                    )));
                }
                self.check_growth(old, new, file)
                    .map_err(|error| Invalid(format!("spec.resources.requests.storage: {error}")))?;
            }
            (Object::Volume(new), None) => self.check_storage_lasts(new)?,
            _ => {}
        }
        Ok(new)
    }

    /// Dates a new class after the default class if the clock has been set back, since the newest of several
    /// default classes wins.
    fn date_after_default_class(&self, new: &mut Object) {
        let created = &mut new.metadata_mut().creation_timestamp;
        let incumbent =
            self.shared.catalog.default_class().and_then(|class| class.0.metadata.creation_timestamp.clone());
        if let Some(later) = incumbent.filter(|incumbent| Some(incumbent) > created.as_ref()) {
            *created = later.0.checked_add(Duration::from_secs(1)).ok().map(Time);
        }
    }

    fn check_storage_lasts(&self, new: &Volume) -> Result<(), Invalid> {
        match self.shared.catalog.twins_of_volume(new).find(|volume| volume.is_being_deleted()) {
            Some(doomed) => Err(Invalid(format!(
                "spec.csi.volumeHandle: that storage is being deleted with the {0}; `nodeplug delete {0} --force` stops that",
                doomed.key()
            ))),
            None => Ok(()),
        }
    }

    /// Checks that the claim may grow. A class in the same file counts, since one file may allow expansion and ask
    /// for it.
    fn check_growth(&self, old: &Claim, new: &Claim, file: &[Manifest]) -> Result<(), Invalid> {
        let volume = self
            .shared
            .catalog
            .volume_of(old)
            .filter(|volume| new.request() > volume.capacity().max(old.request()));
        let Some(volume) = volume else { return Ok(()) };
        let in_file = file.iter().rev().find_map(|manifest| match &manifest.object {
            Object::Class(class) if Some(class.name()) == new.class() => Some(class),
            _ => None,
        });
        if volume.csi().is_none() {
            Err(Invalid(format!(
                "only a CSI volume can grow, and the {} is none; ask for {} at most",
                volume.key(),
                volume.capacity()
            )))
        } else if in_file
            .or(self.shared.catalog.class_of(new))
            .is_none_or(|class| class.0.allow_volume_expansion != Some(true))
        {
            Err(Invalid(format!(
                "its class {:?} does not let it grow; set allowVolumeExpansion there",
                new.class().unwrap_or_default()
            )))
        } else {
            Ok(())
        }
    }

    fn check_count(&self, actor: Actor, added: usize) -> Result<(), Invalid> {
        if added == 0 {
            return Ok(());
        }
        let owned = || {
            let objects =
                [Kind::Claim, Kind::Snapshot].into_iter().flat_map(|kind| self.shared.catalog.all(kind));
            objects.filter(|(_, object)| object.metadata().owner() == Some(actor.uid)).count()
        };
        let limit = if self.shared.catalog.len() + added > MAX_OBJECTS {
            format!("the daemon keeps up to {MAX_OBJECTS} objects")
        } else if !actor.is_admin && owned() + added > MAX_OBJECTS_PER_USER {
            format!("a user may have up to {MAX_OBJECTS_PER_USER} claims and snapshots")
        } else {
            return Ok(());
        };
        Err(Invalid(format!("{limit}; delete some")))
    }
}
