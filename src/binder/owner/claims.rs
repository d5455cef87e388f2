//! Brings claims and volumes in line with what they ask for, as Kubernetes' PV controller does.

use std::sync::Arc;

use super::Owner;
use crate::binder::plan::{Plan, plan, waits_for_grant};
use crate::events::Event;
use crate::objects::{Claim, Object, Volume};

impl Owner {
    pub(super) fn settle_dirty(&mut self) {
        while !self.dirty.is_empty() {
            let mut unbound = Vec::new();
            for key in std::mem::take(&mut self.dirty) {
                match self.catalog.get(&key).cloned() {
                    _ if self.is_resting(&key) => {}
                    Some(Object::Claim(claim)) if !claim.is_bound() => unbound.push(claim),
                    Some(Object::Claim(claim)) => self.grow(&claim),
                    Some(Object::Volume(volume)) if volume.is_being_deleted() => self.delete_storage(&volume),
                    _ => drop(self.work.remove(&key)),
                }
            }
            for claim in unbound.extract_if(.., |claim| waits_for_grant(&self.catalog, claim)) {
                // Its latest error is shown until something changes.
                if self.work.get(&claim.key()).is_some_and(|work| work.is_hastened) {
                    self.work.remove(&claim.key());
                }
            }
            self.serve_claims(unbound);
        }
    }

    fn serve_claims(&mut self, claims: Vec<Arc<Claim>>) {
        let default_class = self.catalog.default_class().map(|class| class.name().to_owned());
        for (plan, claim) in plan(&mut self.catalog, &claims).into_iter().zip(claims) {
            match (plan, &default_class) {
                (Plan::Bind(volume), _) => {
                    self.catalog.bind(&claim, &volume);
                    self.note_bound(&claim, &volume);
                    self.announce_opening();
                }
                (Plan::Provision, _) => self.provision(&[claim]),
                (Plan::Unmatched(_), Some(class)) if claim.class().is_none() => {
                    let mut claim = Claim::clone(&claim);
                    claim.spec_mut().storage_class_name = Some(class.clone());
                    self.hasten(claim.key());
                    self.catalog.put(claim);
                }
                // The reason is worked out anew for whoever asks.
                (Plan::Unmatched(_) | Plan::Blocked(_), _) => drop(self.work.remove(&claim.key())),
            }
        }
    }

    pub(super) fn note_bound(&mut self, claim: &Claim, volume: &Volume) {
        // It may have been growing where it came from.
        self.hasten(claim.key());
        self.emit(Event::ClaimBound { claim: claim.key().label(), volume: volume.name().to_owned() });
    }
}
