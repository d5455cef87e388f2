//! What the binder writes in a cluster. A write that meets a newer version fetches that, and is decided anew.

use serde_json::{Value, json};

use super::{News, Owner, place, read};
use crate::base::threads::{Fault, tell};
use crate::kube::{ApiPath, CONFLICT, Cluster, IN_USE, NOT_FOUND, mark, new_uid, text};
use crate::storage::objects::annotation::{BOUND_BY_CONTROLLER, SELECTED_NODE};
use crate::storage::objects::{Claim, Key, Object, Volume, VolumePhase};
use crate::telemetry::events::Event;

pub enum Purpose {
    Mark,
    Announce(Box<Event>),
    Other,
}

pub enum Written {
    Done(Object, Purpose),
    Overtaken(Object),
    Gone(Object),
    /// There was nothing to write yet.
    Nothing,
}

impl Owner {
    fn own_mark(&self) -> String {
        mark(&self.cluster.node_name, IN_USE)
    }

    fn bears_mark(&self, claim: &Claim) -> bool {
        claim.finalizers().contains(&self.own_mark())
    }

    pub(super) fn is_marked(&self, key: &Key) -> bool {
        self.marked.contains(key) && self.catalog.claim(key).is_some_and(|claim| self.bears_mark(&claim))
    }

    /// Brings the marks in line with the holds, and grows what is mounted.
    pub(super) fn keep_up(&mut self) {
        let due = self.faults.iter().filter(|(_, fault)| !fault.is_resting()).map(|(key, _)| key.clone());
        self.dirty.extend(due.collect::<Vec<_>>());
        for key in std::mem::take(&mut self.dirty) {
            let is_held = self.holds.of(&key).next().is_some();
            if !is_held {
                self.marked.remove(&key);
            }
            if self.busy.contains(&key) {
                self.dirty.insert(key);
                continue;
            }
            if self.faults.get(&key).is_some_and(Fault::is_resting) {
                continue;
            }
            match self.catalog.claim(&key).map(|claim| (self.bears_mark(&claim), claim)) {
                Some((true, claim)) if !is_held => self.unmark(&claim),
                Some((true, claim)) => {
                    if !self.grow(&claim) {
                        self.faults.remove(&key);
                    }
                }
                // Someone has taken it off a claim that is mounted here.
                Some((false, claim)) if is_held && !claim.is_being_deleted() && !self.is_awaited(&key) => {
                    match self.check_other_nodes(&key) {
                        Ok(()) => self.mark(&key),
                        Err(_) => self
                            .fail(key, "another node has taken it over; release its grants here".to_owned()),
                    }
                }
                _ => drop(self.faults.remove(&key)),
            }
        }
    }

    /// The annotation is new each time. So an earlier removal of the mark that is still on its way must conflict.
    pub(super) fn mark(&mut self, key: &Key) {
        let Some(claim) = self.catalog.claim(key) else { return };
        let added = (!self.bears_mark(&claim)).then(|| self.own_mark());
        let finalizers: Vec<_> = claim.finalizers().iter().cloned().chain(added).collect();
        let patch = json!({ "metadata": { "finalizers": finalizers, "annotations": { self.own_mark(): new_uid() } } });
        self.write(key.clone(), Object::Claim(claim), patch, Purpose::Mark);
    }

    fn unmark(&mut self, claim: &Claim) {
        let own = self.own_mark();
        let finalizers: Vec<_> = claim.finalizers().iter().filter(|finalizer| **finalizer != own).collect();
        let mut patch = json!({ "metadata": { "finalizers": finalizers, "annotations": { &own: null } } });
        // Another node may have better luck with it.
        if claim.volume_name().is_none() && claim.selected_node() == Some(&self.cluster.node_name) {
            patch["metadata"]["annotations"][SELECTED_NODE] = Value::Null;
        }
        self.write(claim.key(), claim.clone().into(), patch, Purpose::Other);
    }

    pub(super) fn select_node(&mut self, claim: &Claim) {
        let patch = json!({ "metadata": { "annotations": { SELECTED_NODE: self.cluster.node_name } } });
        self.write(claim.key(), claim.clone().into(), patch, Purpose::Other);
    }

    pub(super) fn promise(&mut self, volume: &Volume, claim: &Claim) {
        let patch = json!({
            "metadata": { "annotations": { BOUND_BY_CONTROLLER: "yes" } },
            "spec": { "claimRef": volume.promised_to(claim, VolumePhase::Bound).spec().claim_ref },
        });
        let event = Event::VolumeBound { claim: claim.key().label(), volume: volume.name().to_owned() };
        self.write(claim.key(), volume.clone().into(), patch, Purpose::Announce(event.into()));
    }

    fn write(&mut self, claim: Key, object: Object, change: Value, purpose: Purpose) {
        let (cluster, inbox) = (self.cluster.clone(), self.news.0.clone());
        self.busy.insert(claim.clone());
        self.pool.run(
            move || patch(&cluster, &place(&object.key()), object, change, purpose),
            move |result| {
                tell(&inbox, News::Written(claim, result.unwrap_or_else(|cause| Err(cause.to_string()))))
            },
        );
    }

    pub(super) fn note_written(&mut self, claim: Key, written: Result<Written, String>) {
        self.busy.remove(&claim);
        let object = match written {
            Err(error) => return self.fail(claim, error),
            Ok(Written::Nothing) => return drop(self.faults.remove(&claim)),
            Ok(Written::Gone(object)) => {
                self.forget(&object);
                None
            }
            Ok(Written::Overtaken(object)) => Some(object),
            Ok(Written::Done(object, purpose)) => {
                match purpose {
                    Purpose::Mark => drop(self.marked.insert(claim.clone())),
                    Purpose::Announce(event) => self.around.events.emit(*event),
                    Purpose::Other => {}
                }
                Some(object)
            }
        };
        // One that the watch has since shown deleted must stay so.
        if let Some(object) = object.filter(|object| self.catalog.get(&object.key()).is_some()) {
            self.observe(object);
        }
        self.faults.remove(&claim);
        self.dirty.insert(claim);
    }

    fn fail(&mut self, claim: Key, error: String) {
        let earlier = self.faults.get(&claim);
        if Fault::is_news(earlier, &error) {
            self.around.events.emit(Event::ClaimFailed { claim: claim.label(), error: error.clone() });
        }
        let fault = Fault::following(earlier, error, self.cluster.config.retries);
        self.faults.insert(claim, fault);
    }
}

pub(super) fn patch(
    cluster: &Cluster,
    place: &ApiPath,
    object: Object,
    change: Value,
    purpose: Purpose,
) -> Result<Written, String> {
    let (kind, version) = (object.kind(), text(&object.metadata().resource_version));
    let decode =
        |json: Value| read(kind, &json.to_string()).map_err(|cause| format!("cannot read {place}: {cause}"));
    let newer = match cluster.api.patch(place, version, change) {
        Ok(json) => return Ok(Written::Done(decode(json)?, purpose)),
        Err(error) if error.is(CONFLICT) || error.is(NOT_FOUND) => cluster.api.get(&place.object()),
        Err(error) => Err(error),
    };
    Ok(newer
        .map_err(|error| error.to_string())?
        .map(decode)
        .transpose()?
        .map_or(Written::Gone(object), Written::Overtaken))
}
