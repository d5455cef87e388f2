//! The binder's work for drivers: to create, expand and delete volumes. An object has one call in flight at most.

use std::sync::Arc;

use super::{AfterCommit, Standalone};
use crate::kube::Size;
use crate::rpc::Failure;
use crate::storage::binder::core::access::check_secrets;
use crate::storage::binder::core::plan::waits_for_grant;
use crate::storage::binder::core::sources::origin_of;
use crate::storage::binder::core::{Answer, DriverCall, provision};
use crate::storage::binder::error::Unmet;
use crate::storage::objects::{Claim, Growth, Key, Kind, Volume};
use crate::storage::volumes::{Expanded, Order, Source, VolumeId};
use crate::telemetry::events::Event;

impl Standalone {
    /// Returns the order for the claim's volume, and that volume as far as it is known beforehand.
    pub(super) fn prepare(&self, claim: &Claim) -> Result<(Order, Volume), Unmet> {
        let missing = || Unmet(Key::new(Kind::Class, "", claim.class().unwrap_or_default()).missing());
        let class = self.shared.catalog.class_of(claim).ok_or_else(missing)?;
        provision::prepare(class, claim, self.default_fs_types.get(&class.0.provisioner).map(String::as_str))
    }

    fn check_order(&self, claim: &Claim, order: &Order, volume: &Volume) -> Result<(), Unmet> {
        let catalog = &self.shared.catalog;
        if catalog.volume(volume.name()).is_some() {
            return Err(Unmet(format!(
                "the {} has the name that its volume needs; delete that",
                volume.key()
            )));
        }
        check_secrets(catalog, claim, volume)?;
        match &order.secret {
            Some(secret) if catalog.get(secret).is_none() => Err(Unmet(secret.missing())),
            _ => Ok(()),
        }
    }

    pub(super) fn provision(&mut self, claim: Arc<Claim>) {
        let driver = self
            .shared
            .catalog
            .class_of(&claim)
            .and_then(|class| class.driver())
            .unwrap_or_default()
            .to_owned();
        let checked = self.prepare(&claim).and_then(|(mut order, volume)| {
            self.check_order(&claim, &order, &volume)?;
            order.origin = origin_of(&self.shared.catalog, &claim, &driver)?;
            Ok((order, volume))
        });
        let (mut order, volume) = match checked {
            Ok(prepared) => prepared,
            Err(error) => return self.fail(&claim.key(), &error.into()),
        };
        let catalog = &mut self.shared.catalog;
        // Room is checked only before the first call, since an earlier call may have taken the room already.
        if !claim.is_provisioning() {
            order.checks_room =
                catalog.driver(&driver).is_some_and(|object| object.spec.storage_capacity == Some(true));
            catalog.put(claim.with_provisioning(true));
        }
        let id = VolumeId { driver, handle: order.name.clone() };
        self.call(claim.key(), id, DriverCall::Create { claim, order, volume: Box::new(volume) });
    }

    pub(super) fn delete_storage(&mut self, volume: &Arc<Volume>) {
        let Some(csi) = volume.csi() else { return };
        let id = VolumeId { driver: csi.driver.clone(), handle: csi.volume_handle.clone() };
        self.call(volume.key(), id, DriverCall::Delete(volume.clone()));
    }

    pub(super) fn grow(&mut self, claim: &Claim) {
        let catalog = &self.shared.catalog;
        let needs = catalog
            .volume_of(claim)
            .and_then(|volume| Some((claim.growth(&volume)?, catalog.source(claim, &volume))));
        match needs {
            Some((Growth::OfVolume(size), Source::Csi(source))) => {
                self.call(claim.key(), source.id(), DriverCall::Expand(*source, size.bytes()));
            }
            Some((Growth::OfFileSystem(size), Source::Csi(source))) => {
                self.call(claim.key(), source.id(), DriverCall::ExpandOnNode(*source, size.bytes()));
            }
            _ => {
                self.shared.work.succeed(claim.key());
            }
        }
    }

    /// Makes the call once this turn's changes, which hold the intent, are durable.
    pub(super) fn call(&mut self, key: Key, volume: VolumeId, call: DriverCall) {
        self.shared.work.start(key.clone());
        self.after_commit.push(AfterCommit::Call(key, volume, Box::new(call)));
    }

    pub(super) fn take_answer(&mut self, key: Key, answer: Answer) {
        self.shared.work.finish(key.clone());
        let has_more_to_do = match answer {
            Answer::Created(claim, created) => self.note_creation(&claim, created),
            Answer::Deleted(volume) => Ok(self.note_deletion(&volume)),
            Answer::Expanded(volume, expanded) => {
                Ok(expanded.is_some_and(|expanded| self.note_expansion(&key, &volume, &expanded)))
            }
            Answer::ExpandedOnNode(is_done) => Ok(is_done && self.note_resized(&key)),
            Answer::SnapshotTaken(content, taken) => self.note_snapshot(&content, taken),
            Answer::SnapshotDeleted(content) => Ok(self.note_snapshot_deletion(&content)),
            Answer::Failed(failure) => Err(failure),
        };
        match has_more_to_do {
            Ok(has_more_to_do) => {
                self.end_call(&key);
                if has_more_to_do {
                    self.shared.look_at(key);
                }
            }
            Err(failure) => self.fail(&key, &failure),
        }
    }

    pub(super) fn end_call(&mut self, key: &Key) {
        let fault = self.shared.work.succeed(key.clone());
        self.after_commit.push(AfterCommit::EndCall(key.clone(), fault));
    }

    /// Records the result of a CreateVolume call. Like the other `note_` functions below, it returns whether the
    /// object needs another look.
    fn note_creation(
        &mut self,
        before: &Claim,
        created: Result<Box<Volume>, Failure>,
    ) -> Result<bool, Failure> {
        // The claim keeps its finalizer while the driver may have a volume that we do not know of.
        let is_settled = created
            .as_ref()
            .err()
            .is_none_or(|failure| failure.shows_nothing_was_made(before.is_provisioning()));
        let claim = self.shared.catalog.claim(&before.key()).filter(|claim| claim.uid() == before.uid());
        if let Ok(volume) = &created {
            self.emit(Event::VolumeProvisioned {
                claim: before.key().label(),
                volume: volume.name().to_owned(),
            });
            match claim {
                Some(_) => self.shared.catalog.put(Volume::clone(volume)),
                None => {
                    self.release_volume(Volume::clone(volume));
                }
            }
        }
        match claim.filter(|_| is_settled) {
            Some(claim) if claim.is_being_deleted() => {
                self.delete_claim(&claim);
                return Ok(true);
            }
            Some(claim) => self.shared.catalog.put(claim.with_provisioning(false)),
            None => {}
        }
        created.map(|_| true)
    }

    fn note_deletion(&mut self, volume: &Volume) -> bool {
        self.emit(Event::VolumeDeleted { volume: volume.name().to_owned() });
        let current = self.shared.catalog.volume(volume.name());
        if current.is_some_and(|current| current.0.metadata.uid == volume.0.metadata.uid) {
            self.shared.catalog.remove(&volume.key());
        }
        false
    }

    fn note_expansion(&mut self, claim: &Key, volume: &str, expanded: &Expanded) -> bool {
        let Some(mut volume) = self.shared.catalog.volume(volume).map(Arc::unwrap_or_clone) else {
            return false;
        };
        volume.spec_mut().capacity = Size::from_bytes(expanded.bytes).max(volume.capacity()).as_resources();
        self.shared.catalog.put(volume);
        expanded.needs_node || self.note_resized(claim)
    }

    fn note_resized(&mut self, key: &Key) -> bool {
        let Some(claim) = self.shared.catalog.claim(key) else { return false };
        let Some(volume) = self.shared.catalog.volume_of(&claim) else { return false };
        self.shared.catalog.put(claim.with_capacity_of(&volume));
        self.emit(Event::ClaimResized { claim: key.label(), capacity: volume.capacity().to_string() });
        true
    }

    /// Reports the failure to whoever waits for the object, and schedules the next attempt.
    pub(super) fn fail(&mut self, key: &Key, failure: &Failure) {
        let unbound = self.shared.catalog.claim(key).filter(|claim| !claim.is_bound());
        if unbound.is_some() {
            let message = format!("the {key} is Pending: {failure}");
            self.shared.fail_waiters(|waiter| waiter.claims.contains(key), &Failure { message, ..*failure });
        }
        self.reclaims.end(key, Some(&failure.message), &mut self.shared.effects);
        self.shared.fail(key, failure.message.clone());
        // A claim that waits for a grant is retried only by a grant. Its error is shown until then, or until
        // something changes.
        let has_changed = self.shared.work.due_at(key).is_some_and(|due| due <= self.shared.now.steady);
        if !has_changed && unbound.is_some_and(|claim| waits_for_grant(&self.shared.catalog, &claim)) {
            self.shared.work.unschedule(key.clone());
        }
    }
}
