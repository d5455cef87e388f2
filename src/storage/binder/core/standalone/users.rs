//! Who keeps an object from being deleted.

use super::Standalone;
use crate::base::text::listed;
use crate::storage::objects::{Claim, Key, Object, Owned, SecretUse, Volume};

impl Standalone {
    /// Says who keeps the object from being deleted, and what to do about them.
    pub(super) fn users(&self, object: &Object, force: bool) -> Option<String> {
        const FORCE: &str = "; delete those first, or use `nodeplug delete` with --force";
        let key = object.key();
        let catalog = &self.shared.catalog;
        let (users, advice) = match object {
            Object::Claim(_) => (
                listed(self.shared.holds.of(&key).map(|name| format!("the grant {name}"))),
                "; release that first, and see it go from `nodeplug get grants`",
            ),
            Object::Volume(volume) => {
                let claim = volume.claim().filter(|_| volume.is_held());
                (
                    listed(claim.map(|claim| format!("the {claim}"))),
                    "; once that is deleted, its reclaim policy decides what is left",
                )
            }
            // Even --force waits for a CreateVolume call, since the call must be repeated as it was made.
            Object::Class(class) if force => {
                let claims = catalog
                    .claims()
                    .filter(|claim| claim.is_provisioning() && claim.class() == Some(class.name()));
                let advice = ", whose driver has not answered yet; wait for that, or delete the claim first";
                (listed(claims.map(|claim| format!("the {}", claim.key()))), advice)
            }
            Object::SnapshotContent(content) => (
                listed(catalog.snapshot_of(content).map(|snapshot| format!("the {}", snapshot.key()))),
                "; once that is deleted, its deletion policy decides what is left",
            ),
            Object::Snapshot(_) | Object::SnapshotClass(_) => return None,
            _ if force => return None,
            Object::Class(class) => {
                let claims = catalog.claims().filter(|claim| claim.class() == Some(class.name()));
                (listed(claims.map(|claim| format!("the {}", claim.key()))), FORCE)
            }
            Object::Driver(_) => {
                let volumes =
                    catalog.volumes().filter(|volume| volume.csi().is_some_and(|csi| csi.driver == key.name));
                (listed(volumes.map(|volume| format!("the {}", volume.key()))), FORCE)
            }
            Object::Secret(_) => {
                let needs_it = |volume: &Volume| {
                    SecretUse::ALL.iter().any(|(purpose, _)| volume.secret(*purpose).as_ref() == Some(&key))
                };
                let volumes = catalog.volumes().filter(|volume| needs_it(volume)).map(|volume| volume.key());
                let pending = catalog.claims().filter(|claim| claim.is_provisioning());
                let pending =
                    pending.filter(|claim| self.prepare(claim).is_ok_and(|(_, volume)| needs_it(&volume)));
                let contents = catalog.contents().filter(|content| content.secret().as_ref() == Some(&key));
                let users =
                    volumes.chain(pending.map(|claim| claim.key())).chain(contents.map(|it| it.key()));
                (listed(users.map(|user| format!("the {user}"))), FORCE)
            }
        };
        (!users.is_empty()).then(|| users + advice)
    }

    /// Says who still needs the data of a claim or a snapshot. With `force`, only a call that may be under way counts.
    pub(super) fn readers(&self, source: &Object, force: bool) -> Option<String> {
        let catalog = &self.shared.catalog;
        let claims = catalog.readers_of(&source.key()).filter_map(|key| catalog.claim(key));
        // A claim that may not have the data does not count, or any member could keep it from being deleted.
        let claims =
            claims.filter(|claim| claim.is_provisioning() || (!force && claim.may_read(source.metadata())));
        let mut readers: Vec<_> = claims.map(|claim| claim.key()).collect();
        if let Object::Claim(claim) = source {
            let waiting = catalog.readers_of(&source.key()).filter_map(|key| catalog.snapshot(key));
            let waiting = waiting.filter(|snapshot| !force && snapshot.metadata.may_read(source.metadata()));
            readers.extend(waiting.map(|snapshot| snapshot.key()));
            readers.extend(self.unfinished_snapshots(claim));
        }
        let readers = listed(readers.iter().map(|reader| format!("the {reader}")));
        (!readers.is_empty())
            .then(|| format!("{readers}, which is being made from it; wait for that, or delete it first"))
    }

    fn unfinished_snapshots(&self, claim: &Claim) -> Vec<Key> {
        let catalog = &self.shared.catalog;
        let volume = catalog.volume_of(claim);
        let Some(csi) = volume.as_ref().and_then(|volume| volume.csi()) else { return Vec::new() };
        // Every content that is not ready is in the work queue, so only the queue is searched.
        let contents = self.shared.work.keys().filter_map(|key| catalog.content(key)).filter(|content| {
            !content.status.ready_to_use
                && content.spec.driver == csi.driver
                && content.spec.source.volume_handle.as_ref() == Some(&csi.volume_handle)
        });
        contents.map(|content| catalog.snapshot_of(&content).map_or(content.key(), |it| it.key())).collect()
    }
}
