//! Deletes objects for users. Nothing else marks storage for deletion.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Standalone;
use crate::kube::{Annotated, time_of};
use crate::storage::binder::core::Effect;
use crate::storage::binder::error::Refusal;
use crate::storage::objects::annotation::{CREATED_BY_ENGINE, IMPORTED};
use crate::storage::objects::{Actor, Claim, Key, Object, Volume, VolumePhase};
use crate::telemetry::events::Event;

/// How long a client waits for a driver to delete the storage. After that, the deletion goes on without the client.
const RECLAIM_PATIENCE: Duration = Duration::from_secs(10);

pub enum Deletion {
    /// The deletion has ended. There is a notice, unless nothing of the object is left.
    Done(Option<String>),
    /// The storage of this volume or snapshot's content is about to be deleted.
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
                format!("the {volume} is not deleted yet, and that is retried until `nodeplug delete {} --force`: {error}", volume.kind.short())
            });
            effects.push(Effect::Deleted(client, Ok(notice)));
        }
    }

    pub fn end_overdue(&mut self, now: Instant, effects: &mut Vec<Effect>) {
        for Reclaim { client, volume, .. } in self.0.extract_if(.., |reclaim| reclaim.deadline <= now) {
            let notice = format!(
                "the {volume} is still being deleted; `nodeplug get {}` shows it until then",
                volume.kind.short()
            );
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
        if let Some(users) = self.users(&object, force).or_else(|| self.readers(&object, force)) {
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
                self.reclaim(object)
            }
            Object::Snapshot(snapshot) => self.delete_snapshot(snapshot),
            Object::SnapshotContent(content)
                if !force && (content.is_being_deleted() || self.obstacle_to_deleting(content).is_none()) =>
            {
                self.reclaim(object)
            }
            _ => {
                self.forget(key);
                self.look_at_those_affected(&object);
                let fate = if object.metadata().deletion_timestamp.is_some() {
                    "may or may not be gone"
                } else {
                    "stays"
                };
                let notice = matches!(object, Object::Volume(_) | Object::SnapshotContent(_))
                    .then(|| format!("the storage of the {key} {fate}"));
                Deletion::Done(notice)
            }
        })
    }

    /// Looking at every object after each deletion would make the deletion of many take quadratic time.
    fn look_at_those_affected(&mut self, deleted: &Object) {
        let catalog = &self.shared.catalog;
        let affected = match deleted {
            // The volume may have kept the claim for which it was reserved from taking another.
            Object::Volume(volume) => [volume.claim(), catalog.claim_that_needs_name_of(volume)],
            Object::SnapshotContent(content) => [catalog.snapshot_that_needs_name_of(content), None],
            Object::Secret(_) => return,
            _ => return self.look_at_everything(),
        };
        affected.into_iter().flatten().for_each(|key| self.shared.hasten(key));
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
        for volume in held {
            let mut volume = Arc::unwrap_or_clone(volume);
            // A volume that was there before an engine's claim may hold data that the engine has not created.
            if claim.0.metadata.annotation(CREATED_BY_ENGINE).is_some()
                && volume.name() != claim.provisioned_name()
            {
                volume.spec_mut().persistent_volume_reclaim_policy = Some("Retain".to_owned());
            }
            deletion = self.release_volume(volume);
        }
        deletion
    }

    /// Carries out the reclaim policy of a volume whose claim a user has deleted.
    pub(super) fn release_volume(&mut self, mut volume: Volume) -> Deletion {
        volume.set_phase(VolumePhase::Released, Some(Volume::CLAIM_DELETED), None);
        let Some(obstacle) = self.obstacle_to_reclaim(&volume) else { return self.reclaim(volume.into()) };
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
                let twin = self.shared.catalog.twins_of_volume(volume).next();
                twin.map(|twin| format!("the {} has the same volumeHandle", twin.key()))
            }
        }
    }

    /// Marks the storage of a volume or of a snapshot's content for deletion.
    pub(super) fn reclaim(&mut self, mut object: Object) -> Deletion {
        let key = object.key();
        object.metadata_mut().deletion_timestamp.get_or_insert(time_of(self.shared.now));
        self.shared.catalog.put(object);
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
