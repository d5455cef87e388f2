//! What clients are told about the objects. It rests on what is durable.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Owner;
use crate::binder::plan::{Plan, plan, waits_for_grant};
use crate::csi::SecretValues;
use crate::objects::annotation::USED_BY;
use crate::objects::{Annotated, Claim, Growth, Key, Kind, Object, Volume, VolumePhase};

#[derive(Default)]
pub struct Summary {
    /// How many there are of each kind and phase.
    pub phases: BTreeMap<(Kind, &'static str), usize>,
    /// What an operator should look at.
    pub problems: Vec<(Key, String)>,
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
        let objects = match only {
            Some(key) => self.catalog.stored(key).cloned().into_iter().collect(),
            None => self.catalog.all_stored(kind),
        };
        objects.into_iter().map(|object| self.view(object)).collect()
    }

    fn view(&mut self, mut object: Object) -> Object {
        match &mut object {
            Object::Claim(claim) => {
                if let Some(Condition { kind, reason, message, .. }) = self.condition(claim) {
                    Arc::make_mut(claim).add_condition(kind, reason, message);
                }
                let grants: Vec<_> = self.holds.of(&claim.key()).map(String::as_str).collect();
                if !grants.is_empty() {
                    Arc::make_mut(claim).0.metadata.annotate(USED_BY, grants.join(","));
                }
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
        let mut summary = Summary::default();
        summary.phases.extend(["Pending", "Bound"].map(|phase| ((Kind::Claim, phase), 0)));
        summary.phases.extend(VolumePhase::ALL.map(|(_, phase)| ((Kind::Volume, phase), 0)));
        for object in [Kind::Claim, Kind::Volume].map(|kind| self.catalog.all_stored(kind)).concat() {
            let (phase, problem) = match &object {
                Object::Claim(claim) => (
                    if claim.is_bound() { "Bound" } else { "Pending" },
                    self.condition(claim).filter(|it| it.is_problem).map(|it| it.message),
                ),
                Object::Volume(volume) => {
                    let failure = volume.message().filter(|_| volume.phase() == VolumePhase::Failed);
                    (volume.phase().name(), self.deletion_error(volume).or(failure.map(str::to_owned)))
                }
                _ => continue,
            };
            *summary.phases.entry((object.kind(), phase)).or_default() += 1;
            summary.problems.extend(problem.map(|problem| (object.key(), problem)));
        }
        summary
    }

    pub(super) fn secret(&self, key: &Key) -> Result<SecretValues, String> {
        let Some(Object::Secret(secret)) = self.catalog.stored(key) else { return Err(key.missing()) };
        let text = |(name, value): (&String, &k8s_openapi::ByteString)| match str::from_utf8(&value.0) {
            Ok(value) => Ok((name.clone(), value.to_owned())),
            Err(_) => Err(format!("{name:?} in the {key} is not UTF-8, as CSI needs; check its base64")),
        };
        secret.data.iter().flatten().map(text).collect()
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
