//! The binder's work for drivers: to create, expand and delete volumes. An object has one call in flight at most.

use std::sync::Arc;

use crossbeam_channel::Sender;

use super::{Chore, Owner};
use crate::base::threads::{Fault, tell};
use crate::kube::Size;
use crate::rpc::{Code, Failure, Outcome};
use crate::storage::binder::access::check_secrets;
use crate::storage::binder::provision;
use crate::storage::objects::{Claim, Growth, Key, Kind, SecretUse, Volume};
use crate::storage::volumes::{Expanded, Order, Secrets, Session, Source, VolumeId};
use crate::telemetry::events::Event;

/// With these, a driver says that it has no such volume, whatever became of an earlier call.
const REFUSALS: [Code; 3] = [Code::INVALID_ARGUMENT, Code::OUT_OF_RANGE, Code::UNIMPLEMENTED];

/// For an object that has a call in flight, or whose latest attempt failed.
#[derive(Default)]
pub struct Work {
    pub is_busy: bool,
    /// Something has changed since the latest attempt began.
    pub is_hastened: bool,
    pub fault: Option<Fault>,
    pub watchers: Vec<Sender<Result<(), String>>>,
}

pub enum Answer {
    /// With the claim as it was before the call.
    Created(Arc<Claim>, Result<Box<Volume>, Failure>),
    Deleted(Arc<Volume>, Result<(), Failure>),
    /// With the volume's name.
    Expanded(String, Result<Option<Expanded>, Failure>),
    ExpandedOnNode(Result<bool, Failure>),
}

impl Owner {
    pub(super) fn prepare(&self, claim: &Claim) -> Result<(Order, Volume), String> {
        let class = self.catalog.class_of(claim);
        let missing = || Key::new(Kind::Class, "", claim.class().unwrap_or_default()).missing();
        let class = class.ok_or_else(missing)?;
        let default_fs_type = self.around.default_fs_types.get(&class.0.provisioner);
        provision::prepare(class, claim, default_fs_type.map(String::as_str))
    }

    pub(super) fn provision(&mut self, claim: Arc<Claim>) {
        let driver =
            self.catalog.class_of(&claim).and_then(|class| class.driver()).unwrap_or_default().to_owned();
        let tracks_capacity =
            self.catalog.driver(&driver).is_some_and(|it| it.spec.storage_capacity == Some(true));
        let prepared =
            self.prepare(&claim).and_then(|(order, volume)| match self.catalog.volume(volume.name()) {
                Some(_) => {
                    Err(format!("the {} has the name that its volume needs; delete that", volume.key()))
                }
                None => {
                    check_secrets(&self.catalog, &claim, &volume)?;
                    order.secret.iter().try_for_each(|key| self.check_secret(key)).map(|()| (order, volume))
                }
            });
        let (mut order, volume) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return self.fail(&claim.key(), Failure::postponed(error)),
        };
        // An earlier call may have taken the room already.
        order.checks_room = tracks_capacity && !claim.is_provisioning();
        if !claim.is_provisioning() {
            self.catalog.put(claim.with_provisioning(true));
        }
        let id = VolumeId { driver, handle: order.name.clone() };
        let create = move |session: &mut Session, secrets: &Secrets| {
            session.create(order, secrets).map(|created| Box::new(provision::complete(volume, created)))
        };
        self.call(claim.key(), id, create, move |created| Answer::Created(claim, created));
    }

    fn check_secret(&self, key: &Key) -> Result<(), String> {
        self.catalog.get(key).map(drop).ok_or_else(|| key.missing())
    }

    pub(super) fn delete_storage(&mut self, volume: &Arc<Volume>) {
        let Some(csi) = volume.csi() else { return };
        let id = VolumeId { driver: csi.driver.clone(), handle: csi.volume_handle.clone() };
        let (secret, volume) = (volume.secret(SecretUse::Provisioner), volume.clone());
        let name = volume.name().to_owned();
        let delete = move |session: &mut Session, secrets: &Secrets| session.delete(&name, &secret, secrets);
        self.call(volume.key(), id, delete, move |deleted| Answer::Deleted(volume, deleted));
    }

    pub(super) fn grow(&mut self, claim: &Claim) {
        let needs = self
            .catalog
            .volume_of(claim)
            .and_then(|it| Some((claim.growth(&it)?, self.catalog.source(claim, &it))));
        match needs {
            Some((Growth::OfVolume(size), Source::Csi(source))) => {
                let (id, volume) = (source.id(), source.volume.clone());
                let expand =
                    move |it: &mut Session, secrets: &Secrets| it.expand(&source, size.bytes(), secrets);
                self.call(claim.key(), id, expand, move |expanded| Answer::Expanded(volume, expanded));
            }
            Some((Growth::OfFileSystem(size), Source::Csi(source))) => {
                let id = source.id();
                let expand = move |it: &mut Session, secrets: &Secrets| {
                    it.expand_on_node(&source, size.bytes(), secrets)
                };
                self.call(claim.key(), id, expand, Answer::ExpandedOnNode);
            }
            _ => drop(self.work.remove(&claim.key())),
        }
    }

    /// Makes the call once this turn's changes, which hold the intent, are durable.
    fn call<T: 'static>(
        &mut self,
        key: Key,
        volume: VolumeId,
        call: impl FnOnce(&mut Session, &Secrets) -> Result<T, Failure> + Send + 'static,
        answer: impl FnOnce(Result<T, Failure>) -> Answer + Send + 'static,
    ) {
        let work = self.work.entry(key.clone()).or_default();
        (work.is_busy, work.is_hastened) = (true, false);
        let (binder, secrets) = (self.binder.clone(), self.binder.secrets());
        let report = move |result| binder.order(Chore::Answered(key, answer(result)));
        self.then(move |owner, written| match written {
            Ok(()) => owner.around.volumes.run(volume, move |session| call(session, &secrets), report),
            Err(error) => report(Err(Failure::postponed(error))),
        });
    }

    pub(super) fn take_answer(&mut self, key: Key, answer: Answer) {
        let work = self.work.entry(key.clone()).or_default();
        work.is_busy = false;
        let is_hastened = work.is_hastened;
        let has_more_to_do = match answer {
            Answer::Created(claim, created) => self.note_creation(&claim, created),
            Answer::Deleted(volume, deleted) => deleted.map(|()| self.note_deletion(&volume)),
            Answer::Expanded(volume, expanded) => {
                expanded.map(|it| it.is_some_and(|it| self.note_expansion(&key, &volume, &it)))
            }
            Answer::ExpandedOnNode(done) => done.map(|done| done && self.note_resized(&key)),
        };
        match has_more_to_do {
            Ok(has_more_to_do) => {
                let (Work { watchers, fault, .. }, object) =
                    (self.work.remove(&key).unwrap_or_default(), key.clone());
                self.then(move |owner, written| {
                    watchers.iter().for_each(|watcher| tell(watcher, written.clone()));
                    // The call will be repeated, so its failures still count.
                    if written.is_err() {
                        owner.work.entry(object).or_default().fault = fault;
                    }
                });
                self.dirty.extend((has_more_to_do || is_hastened).then_some(key));
            }
            Err(failure) => {
                self.fail(&key, failure);
                is_hastened.then(|| self.hasten(key));
            }
        }
    }

    fn note_creation(
        &mut self,
        before: &Claim,
        created: Result<Box<Volume>, Failure>,
    ) -> Result<bool, Failure> {
        let is_settled = created.as_ref().err().is_none_or(|failure| match failure.outcome {
            Outcome::Unknown => false,
            Outcome::Failed(code) if REFUSALS.contains(&code) => true,
            Outcome::Failed(_) | Outcome::Lasting | Outcome::Postponed => !before.is_provisioning(),
        });
        let claim = self.catalog.claim(&before.key()).filter(|claim| claim.uid() == before.uid());
        if let Ok(volume) = &created {
            self.emit(Event::VolumeProvisioned {
                claim: before.key().label(),
                volume: volume.name().to_owned(),
            });
            match claim {
                Some(_) => self.catalog.put(Volume::clone(volume)),
                None => drop(self.release_volume(Volume::clone(volume))),
            }
        }
        match claim.filter(|_| is_settled) {
            Some(claim) if claim.is_being_deleted() => {
                self.delete_claim(&claim);
                return Ok(true);
            }
            Some(claim) => self.catalog.put(claim.with_provisioning(false)),
            None => {}
        }
        created.map(|_| true)
    }

    fn note_deletion(&mut self, volume: &Volume) -> bool {
        self.emit(Event::VolumeDeleted { volume: volume.name().to_owned() });
        if self.catalog.volume(volume.name()).is_some_and(|now| now.0.metadata.uid == volume.0.metadata.uid) {
            self.catalog.remove(&volume.key());
        }
        false
    }

    fn note_expansion(&mut self, claim: &Key, volume: &str, expanded: &Expanded) -> bool {
        let Some(mut volume) = self.catalog.volume(volume).map(Arc::unwrap_or_clone) else { return false };
        volume.spec_mut().capacity = Size::from_bytes(expanded.bytes).max(volume.capacity()).as_resources();
        self.catalog.put(volume);
        expanded.needs_node || self.note_resized(claim)
    }

    fn note_resized(&mut self, key: &Key) -> bool {
        let Some((volume, claim)) =
            self.catalog.claim(key).and_then(|it| Some((self.catalog.volume_of(&it)?, it)))
        else {
            return false;
        };
        self.catalog.put(claim.with_capacity_of(&volume));
        self.emit(Event::ClaimResized { claim: key.label(), capacity: volume.capacity().to_string() });
        true
    }

    /// Announces the error, unless it only repeats, and sets the time of the next attempt.
    pub(super) fn fail(&mut self, key: &Key, failure: Failure) {
        let message = format!("the {key} is Pending: {failure}");
        if self.catalog.claim(key).is_some_and(|claim| !claim.is_bound()) {
            self.fail_waiters(|claims| claims.contains(key), &Failure { message, ..failure.clone() });
        }
        let (work, error) = (self.work.entry(key.clone()).or_default(), failure.message);
        work.watchers.drain(..).for_each(|watcher| tell(&watcher, Err(error.clone())));
        if Fault::is_news(work.fault.as_ref(), &error) {
            self.around.events.emit(match (key.kind, error.clone()) {
                (Kind::Claim, error) => Event::ClaimFailed { claim: key.label(), error },
                (_, error) => Event::VolumeFailed { volume: key.label(), error },
            });
        }
        let fault = Fault::following(work.fault.as_ref(), error, self.around.retries);
        self.retries.set(fault.retry_at, key.clone());
        (work.fault, work.is_hastened) = (Some(fault), false);
    }
}
