//! Brings claims and volumes in line with what they ask for, as Kubernetes' PV controller does.

use std::sync::Arc;

use super::Owner;
use crate::storage::binder::plan::{Plan, plan, waits_for_grant};
use crate::storage::objects::{Claim, Object, Volume};
use crate::telemetry::events::Event;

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
        let mut plans = plan(&mut self.catalog, &claims);
        if let Some(class) = self.catalog.default_class().map(|class| class.name().to_owned()) {
            let lacks_class = |(plan, claim): &(&Plan, &Arc<Claim>)| {
                matches!(plan, Plan::Unmatched(_)) && claim.class().is_none()
            };
            let classless: Vec<_> =
                plans.iter().zip(&claims).filter(lacks_class).map(|(_, it)| Claim::clone(it)).collect();
            if !classless.is_empty() {
                // They now compete with the rest, so all are planned again.
                plans.clear();
                self.dirty.extend(claims.iter().map(|claim| claim.key()));
            }
            for mut claim in classless {
                claim.spec_mut().storage_class_name = Some(class.clone());
                self.catalog.put(claim);
            }
        }
        for (plan, claim) in plans.into_iter().zip(claims) {
            match plan {
                Plan::Bind(volume) => {
                    self.catalog.bind(&claim, &volume);
                    self.note_bound(&claim, &volume);
                    self.announce_opening();
                }
                Plan::Provision => self.provision(claim),
                // The reason is worked out anew for whoever asks.
                Plan::Unmatched(_) | Plan::Blocked(_) => drop(self.work.remove(&claim.key())),
            }
        }
    }

    pub(super) fn note_bound(&mut self, claim: &Claim, volume: &Volume) {
        // It may have been growing where it came from.
        self.hasten(claim.key());
        self.emit(Event::VolumeBound { claim: claim.key().label(), volume: volume.name().to_owned() });
    }
}
