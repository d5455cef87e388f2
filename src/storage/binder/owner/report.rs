//! What clients are told about the objects. It rests on what is durable.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::Owner;
use crate::base::linux::mount_table::MountTable;
use crate::plugins::csi::SecretValues;
use crate::storage::binder::catalog::Catalog;
use crate::storage::binder::plan::{Plan, plan, waits_for_grant};
use crate::storage::binder::secret_values;
use crate::storage::objects::{Claim, Growth, Key, Kind, Object, Volume, VolumePhase};

pub struct Summary {
    /// How many there are of each kind and phase.
    pub phases: BTreeMap<(Kind, &'static str), usize>,
    /// What an operator should look at.
    pub problems: Vec<(Key, String)>,
}

impl Summary {
    pub(in crate::storage::binder) fn new(catalog: &Catalog, problems: Vec<(Key, String)>) -> Self {
        let mut phases = BTreeMap::from(["Pending", "Bound"].map(|phase| ((Kind::Claim, phase), 0)));
        phases.extend(VolumePhase::ALL.map(|(_, phase)| ((Kind::Volume, phase), 0)));
        for object in [Kind::Claim, Kind::Volume].map(|kind| catalog.all_stored(kind)).concat() {
            let phase = match &object {
                Object::Volume(volume) => volume.phase().name(),
                Object::Claim(claim) if claim.is_bound() => "Bound",
                _ => "Pending",
            };
            *phases.entry((object.kind(), phase)).or_default() += 1;
        }
        Self { phases, problems }
    }
}

/// Why a claim is not as it asks to be.
struct Condition {
    kind: &'static str,
    reason: &'static str,
    message: String,
    is_problem: bool,
}

impl Owner {
    pub(super) fn list(&mut self, kind: Kind, only: Option<&Key>) -> Vec<Object> {
        self.catalog.chosen(kind, only).into_iter().map(|object| self.view(object)).collect()
    }

    fn view(&mut self, mut object: Object) -> Object {
        match &mut object {
            Object::Claim(claim) => {
                if let Some(Condition { kind, reason, message, .. }) = self.condition(claim) {
                    Arc::make_mut(claim).add_condition(kind, reason, message);
                }
                self.holds.annotate(claim);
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

    pub(super) fn summary(&mut self) -> Summary {
        let objects = [Kind::Claim, Kind::Volume].map(|kind| self.catalog.all_stored(kind)).concat();
        // It is read only if a volume has a disk of its own.
        let mounts = LazyCell::new(|| MountTable::read().ok());
        let is_missing = |point: &&Path| mounts.as_ref().is_some_and(|mounts| !mounts.has(point));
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
        let problems = problems.collect();
        Summary::new(&self.catalog, problems)
    }

    pub(super) fn secret(&self, key: &Key) -> Result<SecretValues, String> {
        let Some(Object::Secret(secret)) = self.catalog.stored(key) else { return Err(key.missing()) };
        secret_values(key, secret)
    }

    fn error(&self, key: &Key) -> Option<String> {
        Some(self.work.get(key)?.fault.as_ref()?.error.clone())
    }

    fn deletion_error(&self, volume: &Volume) -> Option<String> {
        let error = volume.is_being_deleted().then(|| self.error(&volume.key()))??;
        Some(format!("cannot delete its storage yet: {error}"))
    }

    fn condition(&mut self, claim: &Arc<Claim>) -> Option<Condition> {
        let error = self.error(&claim.key());
        let (kind, reason, message, is_problem) = if claim.is_bound() {
            match (claim.growth(&*self.catalog.volume_of(claim)?)?, error) {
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
            let waits = waits_for_grant(&self.catalog, claim);
            match (plan(&mut self.catalog, std::slice::from_ref(claim)).pop()?, error) {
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
