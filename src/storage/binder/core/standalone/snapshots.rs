//! Has snapshots taken and deleted. A snapshot's content is the stored intent of each call.

use std::sync::Arc;
use std::time::Duration;

use super::Standalone;
use super::delete::Deletion;
use crate::base::error::Invalid;
use crate::kube::time_of;
use crate::rpc::Failure;
use crate::storage::binder::core::DriverCall;
use crate::storage::binder::core::snapshots::content_for;
use crate::storage::objects::annotation::IMPORTED;
use crate::storage::objects::{ContentState, Key, Snapshot, SnapshotContent};
use crate::storage::volumes::VolumeId;
use crate::telemetry::events::Event;

/// A driver that is still preparing a snapshot is asked again after a tenth of the time that it has had, within
/// these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

impl Standalone {
    /// Gives the snapshot a content if it can have one. If it cannot, the reason is worked out for whoever asks.
    pub(super) fn settle_snapshot(&mut self, snapshot: &Snapshot) {
        self.shared.work.succeed(snapshot.key());
        let catalog = &self.shared.catalog;
        let content = match catalog.content_of(snapshot) {
            Some(content) => content,
            None => {
                let Ok(content) = content_for(catalog, snapshot) else { return };
                self.shared.look_at(content.key());
                self.shared.catalog.put(content.clone());
                Arc::new(content)
            }
        };
        self.follow_content(snapshot, &content);
    }

    /// Brings the snapshot's status in line with its content.
    fn follow_content(&mut self, snapshot: &Snapshot, content: &SnapshotContent) {
        let mut bound = snapshot.bound_to(content);
        if snapshot.content().is_none() {
            bound.spec.volume_snapshot_class_name.clone_from(&content.spec.volume_snapshot_class_name);
        }
        if bound.status.ready_to_use && !snapshot.status.ready_to_use {
            let claim = snapshot.claim().map(|claim| claim.label());
            self.emit(Event::SnapshotReady { snapshot: snapshot.key().label(), claim });
            self.wake_readers(&snapshot.key());
        }
        if bound != *snapshot {
            self.shared.catalog.put(bound);
        }
    }

    /// Has the claims and snapshots that wait for this source looked at.
    pub(super) fn wake_readers(&mut self, source: &Key) {
        for reader in Vec::from_iter(self.shared.catalog.readers_of(source).cloned()) {
            self.shared.hasten(reader);
            self.hint_at_retry();
        }
    }

    pub(super) fn settle_content(&mut self, content: Arc<SnapshotContent>) {
        let key = content.key();
        let driver = content.spec.driver.clone();
        if content.is_being_deleted() && content.handle().is_some() {
            let id = VolumeId { driver, handle: content.name().to_owned() };
            self.call(key, id, DriverCall::DeleteSnapshot(content));
        } else if content.is_being_deleted() && !content.is_being_taken() {
            self.forget(&key);
            self.end_call(&key);
        } else if content.status.ready_to_use {
            self.shared.work.succeed(key);
        } else {
            if content.handle().is_none() && !content.is_being_taken() {
                let mut intent = SnapshotContent::clone(&content);
                intent.set_being_taken(true);
                self.shared.catalog.put(intent);
            }
            let id =
                VolumeId { driver, handle: content.spec.source.volume_handle.clone().unwrap_or_default() };
            self.call(key, id, DriverCall::TakeSnapshot(content));
        }
    }

    /// Records the result of a CreateSnapshot call. Returns whether the content needs another look at once.
    pub(super) fn note_snapshot(
        &mut self,
        before: &SnapshotContent,
        taken: Result<ContentState, Failure>,
    ) -> Result<bool, Failure> {
        let current = self.shared.catalog.content(&before.key());
        let Some(current) = current.filter(|current| current.metadata.uid == before.metadata.uid) else {
            return Ok(false);
        };
        let mut content = SnapshotContent::clone(&current);
        let failure = taken.map(|status| content.status = status).err();
        let is_settled =
            failure.as_ref().is_none_or(|failure| failure.shows_nothing_was_made(before.is_being_taken()));
        if is_settled {
            content.set_being_taken(false);
        }
        if content != *current {
            self.shared.catalog.put(content.clone());
        }
        if let Some(snapshot) = self.shared.catalog.snapshot_of(&content) {
            self.follow_content(&snapshot, &content);
        }
        match failure {
            _ if is_settled && content.is_being_deleted() => return Ok(true),
            Some(failure) => return Err(failure),
            None if content.status.ready_to_use => {}
            None => self.shared.work.add(content.key(), self.shared.now.steady + self.pause_for(&content)),
        }
        Ok(false)
    }

    fn pause_for(&self, content: &SnapshotContent) -> Duration {
        let now = time_of(self.shared.now).0;
        let age = content.metadata.creation_timestamp.as_ref().map(|created| now.duration_since(created.0));
        let age: Duration = age.and_then(|age| age.try_into().ok()).unwrap_or_default();
        (age / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }

    pub(super) fn note_snapshot_deletion(&mut self, content: &SnapshotContent) -> bool {
        self.emit(Event::SnapshotDeleted { snapshot: content.snapshot().label() });
        let current = self.shared.catalog.content(&content.key());
        if current.is_some_and(|current| current.metadata.uid == content.metadata.uid) {
            self.shared.catalog.remove(&content.key());
        }
        false
    }

    /// Deletes a snapshot for a user, and carries out the deletion policy of its content.
    pub(super) fn delete_snapshot(&mut self, snapshot: &Snapshot) -> Deletion {
        self.forget(&snapshot.key());
        let Some(content) = self.shared.catalog.content_of(snapshot) else { return Deletion::Done(None) };
        let has_no_data = content.handle().is_none() && !content.is_being_taken();
        match self.obstacle_to_deleting(&content).filter(|_| !has_no_data) {
            Some(obstacle) => {
                Deletion::Done(Some(format!("the {} keeps its data, because {obstacle}", content.key())))
            }
            None => self.reclaim(content.as_ref().clone().into()),
        }
    }

    /// Says why the driver's snapshot is not to be deleted.
    pub(super) fn obstacle_to_deleting(&self, content: &SnapshotContent) -> Option<String> {
        if content.spec.deletion_policy != "Delete" {
            return Some("its deletion policy is Retain".to_owned());
        }
        if content.is_imported() {
            return Some(format!(
                "it came from a cluster, which may still use it, and lacks the annotation `{IMPORTED}: \"no\"`"
            ));
        }
        let twin = self.shared.catalog.twins_of_content(content).next()?;
        Some(format!("the {} has the same snapshotHandle", twin.key()))
    }

    /// Checks a content that is applied. One that is in use keeps its snapshot.
    pub(super) fn check_content(&self, new: &mut SnapshotContent) -> Result<(), Invalid> {
        let catalog = &self.shared.catalog;
        let Some(old) = catalog.content(&new.key()) else {
            return match catalog.twins_of_content(new).find(|other| other.is_being_deleted()) {
                Some(doomed) => Err(Invalid(format!(
                    "spec.source.snapshotHandle: that snapshot is being deleted with the {0}; \
                     `nodeplug delete {0} --force` stops that",
                    doomed.key()
                ))),
                None => Ok(()),
            };
        };
        // The name under which the driver takes a snapshot comes from the reference.
        if catalog.snapshot_of(&old).is_none() && old.status.ready_to_use {
            return Ok(());
        }
        if new.snapshot() != old.snapshot() || !["", old.snapshot_uid()].contains(&new.snapshot_uid()) {
            return Err(Invalid(format!(
                "spec.volumeSnapshotRef: the content is in use by the {}; leave it as it was",
                old.snapshot()
            )));
        }
        new.spec.volume_snapshot_ref = old.spec.volume_snapshot_ref.clone();
        Ok(())
    }
}
