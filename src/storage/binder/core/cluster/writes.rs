//! What the binder writes in a cluster: its marks, its choices of a node or a volume, and the growth of file systems.

use serde_json::{Value, json};

use super::InCluster;
use crate::kube::{IN_USE, Size, mark, new_uid};
use crate::storage::binder::core::{Effect, Patch, Purpose, Written};
use crate::storage::binder::error::Unmet;
use crate::storage::objects::annotation::{BOUND_BY_CONTROLLER, SELECTED_NODE};
use crate::storage::objects::{Claim, Key, Object, Volume, VolumePhase};
use crate::storage::volumes::Source;
use crate::telemetry::events::Event;

impl InCluster {
    fn own_mark(&self) -> String {
        mark(&self.node_name, IN_USE)
    }

    fn bears_mark(&self, claim: &Claim) -> bool {
        claim.finalizers().contains(&self.own_mark())
    }

    pub(super) fn is_marked(&self, key: &Key) -> bool {
        self.marked.contains(key)
            && self.shared.catalog.claim(key).is_some_and(|claim| self.bears_mark(&claim))
    }

    /// Brings the marks in line with the holds, and grows what is mounted.
    pub(super) fn keep_up(&mut self) {
        for key in self.shared.work.take_due(self.shared.now.steady) {
            let is_held = self.shared.holds.is_held(&key);
            if !is_held {
                self.marked.remove(&key);
            }
            match self.shared.catalog.claim(&key).map(|claim| (self.bears_mark(&claim), claim)) {
                Some((true, claim)) if is_held => self.grow(&claim),
                Some((true, claim)) => self.unmark(&claim),
                // Someone has taken the mark off a claim that is mounted here.
                Some((false, claim)) if is_held && !claim.is_being_deleted() && !self.is_awaited(&key) => {
                    match self.check_other_nodes(&key) {
                        Ok(()) => self.mark(&key),
                        Err(_) => self
                            .shared
                            .fail(&key, "another node has taken it over; release its grants here".to_owned()),
                    }
                }
                _ => {
                    self.shared.work.succeed(key);
                }
            }
        }
    }

    /// Grows the claim's file system if that is due. The cluster's resizer grows a volume, and leaves its file
    /// system to the node.
    fn grow(&mut self, claim: &Claim) {
        match self.growth(claim) {
            Some(effect) => {
                self.shared.work.start(claim.key());
                self.shared.effects.push(effect);
            }
            None => {
                self.shared.work.succeed(claim.key());
            }
        }
    }

    fn growth(&self, claim: &Claim) -> Option<Effect> {
        let volume = self.shared.catalog.volume_of(claim)?;
        let Source::Csi(source) = self.shared.catalog.source(claim, &volume) else { return None };
        let pending = claim.pending_node_size(&volume);
        let reached = claim.grows_on_every_node().then(|| Size::of(claim.capacity()));
        let size = pending.or(reached)?;
        let then = pending.map(|size| {
            let event = Event::ClaimResized { claim: claim.key().label(), capacity: size.to_string() };
            let purpose = Purpose::Announce(event.into());
            Box::new(Patch {
                object: claim.clone().into(),
                is_of_status: true,
                change: grown_status(claim, size),
                purpose,
            })
        });
        Some(Effect::GrowOnNode { claim: claim.key(), source, bytes: size.bytes(), then })
    }

    /// Marks the claim as in use on this node. The annotation gets a new value each time, so that an earlier
    /// removal of the mark that is still on its way is sure to conflict.
    pub(super) fn mark(&mut self, key: &Key) {
        let Some(claim) = self.shared.catalog.claim(key) else { return };
        let added = (!self.bears_mark(&claim)).then(|| self.own_mark());
        let finalizers: Vec<_> = claim.finalizers().iter().cloned().chain(added).collect();
        let patch = json!({ "metadata": { "finalizers": finalizers, "annotations": { self.own_mark(): new_uid() } } });
        self.write(key.clone(), Object::Claim(claim), patch, Purpose::Mark);
    }

    fn unmark(&mut self, claim: &Claim) {
        let own = self.own_mark();
        let finalizers: Vec<_> = claim.finalizers().iter().filter(|finalizer| **finalizer != own).collect();
        let mut patch = json!({ "metadata": { "finalizers": finalizers, "annotations": { &own: null } } });
        // An unbound claim's choice of this node is withdrawn, since another node may be able to provision it.
        if claim.volume_name().is_none() && claim.selected_node() == Some(&self.node_name) {
            patch["metadata"]["annotations"][SELECTED_NODE] = Value::Null;
        }
        self.write(claim.key(), claim.clone().into(), patch, Purpose::Other);
    }

    pub(super) fn select_node(&mut self, claim: &Claim) {
        let patch = json!({ "metadata": { "annotations": { SELECTED_NODE: self.node_name } } });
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
        self.shared.work.start(claim.clone());
        self.shared
            .effects
            .push(Effect::Patch(claim, Box::new(Patch { object, is_of_status: false, change, purpose })));
    }

    pub(super) fn note_written(&mut self, claim: Key, written: Result<Written, Unmet>) {
        self.shared.work.finish(claim.clone());
        let object = match written {
            Err(Unmet(error)) => return self.shared.fail(&claim, error),
            Ok(Written::Nothing) => {
                self.shared.work.succeed(claim);
                return;
            }
            Ok(Written::Gone(object)) => {
                self.forget(&object);
                None
            }
            Ok(Written::Overtaken(object)) => Some(object),
            Ok(Written::Done(object, purpose)) => {
                match purpose {
                    Purpose::Mark => {
                        self.marked.insert(claim.clone());
                    }
                    Purpose::Announce(event) => self.shared.effects.push(Effect::Emit(*event)),
                    Purpose::Other => {}
                }
                Some(object)
            }
        };
        // An object that the watch has since shown to be deleted must not come back.
        if let Some(object) = object.filter(|object| self.shared.catalog.get(&object.key()).is_some()) {
            self.observe(object);
        }
        self.shared.work.succeed(claim.clone());
        self.shared.look_at(claim);
    }
}

fn grown_status(claim: &Claim, size: Size) -> Value {
    let conditions = claim.0.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let others: Vec<_> = conditions.filter(|condition| !condition.type_.contains("Resiz")).collect();
    let capacity = size.max(Size::of(claim.capacity())).as_resources();
    json!({ "status": { "capacity": capacity, "conditions": others, "allocatedResourceStatuses": null } })
}
