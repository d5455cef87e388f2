//! Brings claims and volumes in line with what they ask for, as Kubernetes' PV controller does.

use std::sync::Arc;

use super::Standalone;
use crate::storage::binder::core::plan::{Plan, plan, waits_for_grant};
use crate::storage::objects::{Claim, Object, Volume};
use crate::telemetry::events::Event;

impl Standalone {
    pub(super) fn settle_objects(&mut self) {
        let now = self.shared.now.steady;
        while self.shared.work.has_due(now) {
            let mut unbound = Vec::new();
            for key in self.shared.work.take_due(now) {
                match self.shared.catalog.get(&key).cloned() {
                    Some(Object::Claim(claim)) if claim.is_bound() => self.grow(&claim),
                    Some(Object::Claim(claim)) if !waits_for_grant(&self.shared.catalog, &claim) => {
                        unbound.push(claim)
                    }
                    Some(Object::Volume(volume)) if volume.is_being_deleted() => self.delete_storage(&volume),
                    Some(Object::Snapshot(snapshot)) => self.settle_snapshot(&snapshot),
                    Some(Object::SnapshotContent(content)) => self.settle_content(content),
                    _ => {
                        self.shared.work.succeed(key);
                    }
                }
            }
            self.serve_claims(unbound);
        }
    }

    fn serve_claims(&mut self, claims: Vec<Arc<Claim>>) {
        let mut plans = plan(&mut self.shared.catalog, &claims);
        if let Some(class) = self.shared.catalog.default_class().map(|class| class.name().to_owned()) {
            let lacks_class = |(plan, claim): &(&Plan, &Arc<Claim>)| {
                matches!(plan, Plan::Unmatched(_)) && claim.class().is_none()
            };
            let classless: Vec<_> =
                plans.iter().zip(&claims).filter(lacks_class).map(|(_, claim)| Claim::clone(claim)).collect();
            if !classless.is_empty() {
                // With the default class, these claims compete with the rest, so all are planned again.
                plans.clear();
                for claim in &claims {
                    self.shared.look_at(claim.key());
                }
            }
            for mut claim in classless {
                claim.spec_mut().storage_class_name = Some(class.clone());
                self.shared.catalog.put(claim);
            }
        }
        for (plan, claim) in plans.into_iter().zip(claims) {
            match plan {
                Plan::Bind(volume) => {
                    self.shared.catalog.bind(&claim, &volume);
                    self.note_bound(&claim, &volume);
                    self.hint_at_retry();
                }
                Plan::Provision => self.provision(claim),
                // The reason is not kept, since it is worked out anew for whoever asks.
                Plan::Unmatched(_) | Plan::Blocked(_) => {
                    self.shared.work.succeed(claim.key());
                }
            }
        }
    }

    pub(super) fn note_bound(&mut self, claim: &Claim, volume: &Volume) {
        // The claim may have been growing in the cluster or backup that it came from.
        self.shared.hasten(claim.key());
        self.wake_readers(&claim.key());
        self.emit(Event::VolumeBound { claim: claim.key().label(), volume: volume.name().to_owned() });
    }
}
