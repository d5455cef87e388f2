//! Applies the manifests of one file, all or none.

use std::collections::HashMap;

use super::Owner;
use crate::objects::{Actor, Claim, Kind, Manifest, Object, merge};
use crate::rpc::{Code, Status};

const MAX_OBJECTS: usize = 50_000;
/// For each user other than root and the daemon's, so that one cannot crowd out the rest.
const MAX_CLAIMS_PER_USER: usize = 1000;

impl Owner {
    pub(super) fn apply(&mut self, actor: Actor, manifests: &[Manifest]) -> Result<Vec<String>, Status> {
        let (mut titles, mut merged) = (HashMap::new(), Vec::new());
        for manifest in manifests {
            let refuse = |code, error| Status::new(code, format!("{}: {error}", manifest.title));
            let (key, invalid) = (manifest.object.key(), |error| refuse(Code::INVALID_ARGUMENT, error));
            if let Some(first) = titles.insert(key.clone(), &manifest.title) {
                return Err(invalid(format!("metadata.name: {first} has that name too; keep one of them")));
            }
            let old = self.catalog.get(&key);
            let mut touched = old.into_iter().chain([&manifest.object]);
            touched
                .try_for_each(|it| actor.check(it))
                .map_err(|error| refuse(Code::PERMISSION_DENIED, error))?;
            merged.push((key, merge(manifest, old, actor).map_err(invalid)?, old.cloned()));
        }
        for (manifest, (_, new, old)) in manifests.iter().zip(&merged) {
            if let (Object::Claim(new), Some(Object::Claim(old))) = (new, old) {
                let refuse = |error| format!("{}: spec.resources.requests.storage: {error}", manifest.title);
                self.check_growth(old, new, manifests)
                    .map_err(|it| Status::new(Code::INVALID_ARGUMENT, refuse(it)))?;
            }
        }
        self.check_count(actor, merged.iter().filter(|(.., old)| old.is_none()).count())?;

        let (mut lines, mut concerns_others) = (Vec::new(), false);
        for (key, new, old) in merged {
            let is_unchanged = old.as_ref() == Some(&new);
            let verb = if is_unchanged { "unchanged" } else { old.map_or("created", |_| "configured") };
            lines.push(format!("{key} {verb}"));
            if !is_unchanged {
                self.catalog.put(new);
            }
            match key.kind {
                Kind::Claim => self.hasten(key),
                _ => concerns_others = true,
            }
        }
        if concerns_others {
            self.look_at_everything();
        }
        self.announce_opening();
        Ok(lines)
    }

    /// The file may allow expansion in the class, along with the growth.
    fn check_growth(&self, old: &Claim, new: &Claim, file: &[Manifest]) -> Result<(), String> {
        let volume =
            self.catalog.volume_of(old).filter(|it| new.request() > it.capacity().max(old.request()));
        let Some(volume) = volume else { return Ok(()) };
        let in_file = file.iter().find_map(|manifest| match &manifest.object {
            Object::Class(class) if Some(class.name()) == new.class() => Some(class),
            _ => None,
        });
        if volume.csi().is_none() {
            Err(format!(
                "only a CSI volume can grow, and the {} is none; ask for {} at most",
                volume.key(),
                volume.capacity()
            ))
        } else if in_file
            .or(self.catalog.class_of(new))
            .is_none_or(|it| it.0.allow_volume_expansion != Some(true))
        {
            Err(format!(
                "its class {:?} does not let it grow; set allowVolumeExpansion there",
                new.class().unwrap_or_default()
            ))
        } else {
            Ok(())
        }
    }

    fn check_count(&self, actor: Actor, added: usize) -> Result<(), Status> {
        let owned = || self.catalog.claims().filter(|claim| claim.owner() == Some(actor.uid)).count();
        let limit = if self.catalog.len() + added > MAX_OBJECTS {
            format!("the daemon keeps up to {MAX_OBJECTS} objects")
        } else if !actor.is_admin && owned() + added > MAX_CLAIMS_PER_USER {
            format!("a user may have up to {MAX_CLAIMS_PER_USER} claims")
        } else {
            return Ok(());
        };
        if added == 0 {
            Ok(())
        } else {
            Err(Status::new(Code::RESOURCE_EXHAUSTED, format!("{limit}; delete some")))
        }
    }
}
