//! What clients are told about the objects. It is based only on the state that is durable.

use std::path::Path;
use std::sync::Arc;

use super::Standalone;
use crate::base::linux::mount_table::MountTable;
use crate::kube::Annotated;
use crate::storage::binder::core::plan::{Plan, plan, waits_for_grant};
use crate::storage::binder::core::snapshots::content_for;
use crate::storage::binder::error::Unmet;
use crate::storage::objects::annotation::LAST_APPLIED;
use crate::storage::objects::{
    Claim, Growth, Key, Kind, Object, Snapshot, SnapshotError, Volume, VolumePhase,
};

/// Why a claim is not as it asks to be.
struct Condition {
    kind: &'static str,
    reason: &'static str,
    message: String,
    is_problem: bool,
}

impl Condition {
    fn problem(kind: &'static str, reason: &'static str, message: String) -> Self {
        Self { kind, reason, message, is_problem: true }
    }

    fn progress(kind: &'static str, reason: &'static str, message: String) -> Self {
        Self { kind, reason, message, is_problem: false }
    }

    /// The condition of a bound claim that has yet to grow. `error` is from the latest attempt.
    fn of_growth(growth: Growth, error: Option<String>) -> Self {
        match (growth, error) {
            (Growth::OfVolume(size), Some(error)) => {
                let message = format!("cannot grow it to {size} yet: {error}");
                Self::problem("ControllerResizeError", "ExpansionFailed", message)
            }
            (Growth::OfFileSystem(size), Some(error)) => {
                let message = format!("cannot grow it to {size} yet: {error}");
                Self::problem("NodeResizeError", "ExpansionFailed", message)
            }
            (Growth::OfVolume(size), None) => {
                let message = format!(
                    "it is growing to {size}, which some drivers do only once it is mounted for writing"
                );
                Self::progress("Resizing", "Expanding", message)
            }
            (Growth::OfFileSystem(size), None) => {
                let message = format!("it grows to {size} once it is mounted for writing");
                Self::progress("FileSystemResizePending", "WaitForMount", message)
            }
        }
    }
}

impl Standalone {
    pub fn list(&mut self, kind: Kind, only: Option<&Key>) -> Vec<Object> {
        self.shared.catalog.chosen(kind, only).into_iter().map(|object| self.view(object)).collect()
    }

    fn view(&mut self, mut object: Object) -> Object {
        match &mut object {
            Object::Claim(claim) => {
                if let Some(Condition { kind, reason, message, .. }) = self.condition(claim) {
                    Arc::make_mut(claim).add_condition(kind, reason, message);
                }
                self.shared.holds.annotate(claim);
            }
            Object::Volume(volume) => {
                if let Some(error) = self.deletion_error(volume) {
                    Arc::make_mut(volume).0.status.get_or_insert_default().message = Some(error);
                }
            }
            Object::Snapshot(snapshot) => {
                if let Some(message) = self.snapshot_error(snapshot) {
                    Arc::make_mut(snapshot).status.error = Some(SnapshotError { message });
                }
            }
            Object::SnapshotContent(content) => {
                if let Some(message) = self.error(&content.key()) {
                    Arc::make_mut(content).status.error = Some(SnapshotError { message });
                }
            }
            _ => {}
        }
        if object.metadata().annotation(LAST_APPLIED).is_some() {
            object.metadata_mut().annotations.get_or_insert_default().remove(LAST_APPLIED);
        }
        object.without_secrets()
    }

    /// Lists what an operator should look at. Without `mounts`, no disk counts as missing.
    pub fn problems(&mut self, mounts: Option<&MountTable>) -> Vec<(Key, String)> {
        let kinds = [Kind::Claim, Kind::Volume, Kind::Snapshot, Kind::SnapshotContent];
        let objects = kinds.map(|kind| self.shared.catalog.all_stored(kind)).concat();
        let is_missing = |point: &&Path| mounts.is_some_and(|mounts| !mounts.has(point));
        let problems = objects.iter().filter_map(|object| {
            let problem = match object {
                Object::Claim(claim) => self
                    .condition(claim)
                    .filter(|condition| condition.is_problem)
                    .map(|condition| condition.message),
                Object::Volume(volume) => {
                    let failure = volume.message().filter(|_| volume.phase() == VolumePhase::Failed);
                    let missing_disk = volume.disk().filter(is_missing).map(Volume::describe_missing_disk);
                    self.deletion_error(volume).or(failure.map(str::to_owned)).or(missing_disk)
                }
                Object::Snapshot(snapshot) => self.snapshot_error(snapshot),
                Object::SnapshotContent(content) if self.shared.catalog.snapshot_of(content).is_none() => {
                    self.error(&content.key())
                }
                _ => None,
            };
            Some((object.key(), problem?))
        });
        problems.collect()
    }

    fn error(&self, key: &Key) -> Option<String> {
        Some(self.shared.work.fault(key)?.error.clone())
    }

    fn snapshot_error(&self, snapshot: &Snapshot) -> Option<String> {
        let catalog = &self.shared.catalog;
        match catalog.content_of(snapshot) {
            Some(content) => self.error(&content.key()),
            None => content_for(catalog, snapshot)
                .err()
                .map(|Unmet(reason)| reason)
                .or(self.error(&snapshot.key())),
        }
    }

    fn deletion_error(&self, volume: &Volume) -> Option<String> {
        if !volume.is_being_deleted() {
            return None;
        }
        let error = self.error(&volume.key())?;
        Some(format!("cannot delete its storage yet: {error}"))
    }

    fn condition(&mut self, claim: &Arc<Claim>) -> Option<Condition> {
        let error = self.error(&claim.key());
        if claim.is_bound() {
            let volume = self.shared.catalog.volume_of(claim)?;
            return Some(Condition::of_growth(claim.growth(&volume)?, error));
        }
        let waits = waits_for_grant(&self.shared.catalog, claim);
        let plan = plan(&mut self.shared.catalog, std::slice::from_ref(claim)).pop()?;
        Some(match (plan, error) {
            (Plan::Blocked(reason) | Plan::Unmatched(reason), _) => {
                Condition::problem("Unbound", "NoVolume", reason)
            }
            (_, Some(error)) => Condition::problem("Unbound", "ProvisioningFailed", error),
            _ if waits => Condition::progress(
                "Unbound",
                "WaitForFirstConsumer",
                "it is bound when a grant needs it".to_owned(),
            ),
            _ => Condition::progress("Unbound", "Provisioning", "its driver is making a volume".to_owned()),
        })
    }
}
