//! Deletes objects for users. Nothing else marks a volume's storage for deletion.

use std::time::{Duration, Instant};

use super::Standalone;
use crate::base::text::listed;
use crate::kube::time_of;
use crate::storage::binder::core::Effect;
use crate::storage::binder::error::Refusal;
use crate::storage::objects::annotation::IMPORTED;
use crate::storage::objects::{Actor, Claim, Key, Object, SecretUse, Volume, VolumePhase};
use crate::telemetry::events::Event;

/// How long a client waits for a driver to delete the storage. After that, the deletion goes on without the client.
const RECLAIM_PATIENCE: Duration = Duration::from_secs(10);

pub enum Deletion {
    /// The deletion has ended. There is a notice, unless nothing of the object is left.
    Done(Option<String>),
    /// The storage of this volume is about to be deleted.
    Reclaiming(Key),
}

/// The clients that wait for the first attempt to delete a volume's storage, in order of arrival.
#[derive(Default)]
pub struct Reclaims(Vec<Reclaim>);

struct Reclaim {
    client: u64,
    volume: Key,
    deadline: Instant,
}

impl Reclaims {
    pub fn add(&mut self, client: u64, volume: Key, now: Instant) {
        self.0.push(Reclaim { client, volume, deadline: now + RECLAIM_PATIENCE });
    }

    /// Answers the clients that wait for this volume, since an attempt has ended. `error` is unset if it has
    /// succeeded.
    pub fn end(&mut self, volume: &Key, error: Option<&str>, effects: &mut Vec<Effect>) {
        for Reclaim { client, .. } in self.0.extract_if(.., |reclaim| reclaim.volume == *volume) {
            let notice = error.map(|error| {
                format!("the {volume} is not deleted yet, and that is retried until `nodeplug delete pv --force`: {error}")
            });
            effects.push(Effect::Deleted(client, Ok(notice)));
        }
    }

    pub fn end_overdue(&mut self, now: Instant, effects: &mut Vec<Effect>) {
        for Reclaim { client, volume, .. } in self.0.extract_if(.., |reclaim| reclaim.deadline <= now) {
            let notice =
                format!("the {volume} is still being deleted; `nodeplug get pv` shows it until then");
            effects.push(Effect::Deleted(client, Ok(Some(notice))));
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        Some(self.0.first()?.deadline)
    }
}

impl Standalone {
    pub(super) fn delete(&mut self, actor: Actor, key: &Key, force: bool) -> Result<Deletion, Refusal> {
        let object = self.shared.catalog.get(key).cloned().ok_or_else(|| Refusal::NotFound(key.missing()))?;
        actor.check(&object)?;
        if let Some(users) = self.users(&object, force) {
            return Err(Refusal::Failed(format!("the {key} is in use by {users}")));
        }
        Ok(match &object {
            Object::Claim(claim) if claim.is_provisioning() && !(force && actor.is_admin) => {
                let mut claim = Claim::clone(claim);
                claim.0.metadata.deletion_timestamp.get_or_insert(time_of(self.shared.now));
                self.shared.catalog.put(claim);
                self.shared.hasten(key.clone());
                Deletion::Done(Some(format!(
                    "the {key} goes once its driver has said whether it made a volume; root's --force does not wait for that"
                )))
            }
            Object::Claim(claim) => self.delete_claim(claim),
            Object::Volume(volume)
                if !force && (volume.is_being_deleted() || self.obstacle_to_reclaim(volume).is_none()) =>
            {
                self.reclaim(Volume::clone(volume))
            }
            _ => {
                self.forget(key);
                self.look_at_everything();
                let fate = if object.metadata().deletion_timestamp.is_some() {
                    "may or may not be gone"
                } else {
                    "stays"
                };
                let notice =
                    matches!(object, Object::Volume(_)).then(|| format!("the storage of the {key} {fate}"));
                Deletion::Done(notice)
            }
        })
    }

    /// Says who keeps the object from being deleted, and what to do about them.
    fn users(&self, object: &Object, force: bool) -> Option<String> {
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
                (
                    listed(volumes.chain(pending.map(|claim| claim.key())).map(|user| format!("the {user}"))),
                    FORCE,
                )
            }
        };
        (!users.is_empty()).then(|| users + advice)
    }

    pub(super) fn delete_claim(&mut self, claim: &Claim) -> Deletion {
        self.forget(&claim.key());
        self.emit(Event::ClaimDeleted { claim: claim.key().label() });
        // A claim can hold two volumes, since it may have been bound to another than the one that was provisioned
        // for it.
        let mut held: Vec<_> =
            self.shared.catalog.promised_to(claim).filter(|volume| volume.is_held()).collect();
        held.sort_by_key(|volume| volume.phase() == VolumePhase::Bound);
        let mut deletion = Deletion::Done(None);
        for volume in &held {
            deletion = self.release_volume(Volume::clone(volume));
        }
        deletion
    }

    /// Carries out the reclaim policy of a volume whose claim a user has deleted.
    pub(super) fn release_volume(&mut self, mut volume: Volume) -> Deletion {
        volume.set_phase(VolumePhase::Released, Some(Volume::CLAIM_DELETED), None);
        let Some(obstacle) = self.obstacle_to_reclaim(&volume) else { return self.reclaim(volume) };
        let phase =
            if volume.reclaim_policy() == "Retain" { VolumePhase::Released } else { VolumePhase::Failed };
        let message = format!(
            "its data is kept, because {obstacle}; apply it with `claimRef: null` to offer it again, or delete the pv"
        );
        volume.set_phase(phase, Some(Volume::CLAIM_DELETED), Some(message));
        let notice = format!("the {} keeps its data, because {obstacle}", volume.key());
        self.shared.catalog.put(volume);
        Deletion::Done(Some(notice))
    }

    fn obstacle_to_reclaim(&self, volume: &Volume) -> Option<String> {
        if volume.reason() != Volume::CLAIM_DELETED {
            return Some("no claim of it was deleted here".to_owned());
        }
        match volume.reclaim_policy() {
            "Retain" => Some("its reclaim policy is Retain".to_owned()),
            "Recycle" => Some("nodeplug does not recycle".to_owned()),
            _ if !volume.is_provisioned() => Some("no driver provisioned it".to_owned()),
            _ if volume.is_imported() => Some(format!(
                "it came from a cluster, which may still use it, and lacks the annotation `{IMPORTED}: \"no\"`"
            )),
            _ => {
                let twin = self
                    .shared
                    .catalog
                    .volumes()
                    .find(|other| other.name() != volume.name() && other.shares_storage_with(volume));
                twin.map(|twin| format!("the {} has the same volumeHandle", twin.key()))
            }
        }
    }

    fn reclaim(&mut self, mut volume: Volume) -> Deletion {
        let key = volume.key();
        volume.0.metadata.deletion_timestamp.get_or_insert(time_of(self.shared.now));
        self.shared.catalog.put(volume);
        self.shared.hasten(key.clone());
        Deletion::Reclaiming(key)
    }

    pub(super) fn forget(&mut self, key: &Key) {
        self.shared.catalog.remove(key);
        if !self.shared.work.is_running(key) {
            self.shared.work.succeed(key.clone());
        }
    }
}
