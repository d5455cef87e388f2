//! What clients are told about the objects. It rests on what is durable.

use std::path::Path;
use std::sync::Arc;

use super::Standalone;
use crate::base::linux::mount_table::MountTable;
use crate::storage::binder::core::plan::{Plan, plan, waits_for_grant};
use crate::storage::objects::{Claim, Growth, Key, Kind, Object, Volume, VolumePhase};

/// Why a claim is not as it asks to be.
struct Condition {
    kind: &'static str,
    reason: &'static str,
    message: String,
    is_problem: bool,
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
            _ => {}
        }
        object.without_secrets()
    }

    /// Without `mounts`, no disk counts as missing.
    pub fn problems(&mut self, mounts: Option<&MountTable>) -> Vec<(Key, String)> {
        let objects = [Kind::Claim, Kind::Volume].map(|kind| self.shared.catalog.all_stored(kind)).concat();
        let is_missing = |point: &&Path| mounts.is_some_and(|mounts| !mounts.has(point));
        let problems = objects.iter().filter_map(|object| {
            let problem = match object {
                Object::Claim(claim) => self.condition(claim).filter(|it| it.is_problem).map(|it| it.message),
                Object::Volume(volume) => {
                    let failure = volume.message().filter(|_| volume.phase() == VolumePhase::Failed);
                    let missing_disk = volume.disk().filter(is_missing).map(Volume::describe_missing_disk);
                    self.deletion_error(volume).or(failure.map(str::to_owned)).or(missing_disk)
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

    fn deletion_error(&self, volume: &Volume) -> Option<String> {
        let error = volume.is_being_deleted().then(|| self.error(&volume.key()))??;
        Some(format!("cannot delete its storage yet: {error}"))
    }

    fn condition(&mut self, claim: &Arc<Claim>) -> Option<Condition> {
        let error = self.error(&claim.key());
        let (kind, reason, message, is_problem) = if claim.is_bound() {
            match (claim.growth(&*self.shared.catalog.volume_of(claim)?)?, error) {
                (Growth::OfVolume(size), Some(error)) => (
                    "ControllerResizeError",
                    "ExpansionFailed",
                    format!("cannot grow it to {size} yet: {error}"),
                    true,
                ),
                (Growth::OfFileSystem(size), Some(error)) => (
                    "NodeResizeError",
                    "ExpansionFailed",
                    format!("cannot grow it to {size} yet: {error}"),
                    true,
                ),
                (Growth::OfVolume(size), None) => (
                    "Resizing",
                    "Expanding",
                    format!(
                        "it is growing to {size}, which some drivers do only once it is mounted for writing"
                    ),
                    false,
                ),
                (Growth::OfFileSystem(size), None) => {
                    let message = format!("it grows to {size} once it is mounted for writing");
                    ("FileSystemResizePending", "WaitForMount", message, false)
                }
            }
        } else {
            let waits = waits_for_grant(&self.shared.catalog, claim);
            match (plan(&mut self.shared.catalog, std::slice::from_ref(claim)).pop()?, error) {
                (Plan::Blocked(reason) | Plan::Unmatched(reason), _) => ("Unbound", "NoVolume", reason, true),
                (_, Some(error)) => ("Unbound", "ProvisioningFailed", error, true),
                _ if waits => {
                    ("Unbound", "WaitForFirstConsumer", "it is bound when a grant needs it".to_owned(), false)
                }
                _ => ("Unbound", "Provisioning", "its driver is making a volume".to_owned(), false),
            }
        };
        Some(Condition { kind, reason, message, is_problem })
    }
}
