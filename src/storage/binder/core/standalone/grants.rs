//! The grants that wait for their volume claims to be bound.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use super::{AfterCommit, Standalone};
use crate::base::linux::users::is_admin;
use crate::rpc::Failure;
use crate::storage::binder::Bound;
use crate::storage::binder::core::Effect;
use crate::storage::binder::core::access::check_secrets;
use crate::storage::binder::error::Unmet;
use crate::storage::objects::{Actor, Key, Object, Owned};
use crate::storage::volumes::Consumer;

impl Standalone {
    pub(super) fn admit(&mut self, client: u64, consumer: Consumer, claims: Vec<Key>) {
        if let Err(failure) = claims.iter().try_for_each(|claim| self.check_access(&consumer, claim)) {
            return self.shared.effects.push(Effect::Bound(client, Err(failure)));
        }
        self.shared.holds.add(&consumer, &claims);
        self.shared.add_waiter(client, consumer, claims);
    }

    fn check_access(&mut self, consumer: &Consumer, key: &Key) -> Result<(), Failure> {
        let claim = self.shared.catalog.claim(key).ok_or_else(|| Failure::postponed(key.missing()))?;
        Actor::new(consumer.user).check(&Object::Claim(claim.clone())).map_err(Failure::lasting)?;
        if let Some(owner) = claim.owner().filter(|owner| consumer.is_standing && !is_admin(*owner)) {
            return Err(Failure::postponed(format!(
                "the {key} belongs to user {owner}, and a standing grant takes only root's and the daemon's user's; \
                 name another, or change its owner"
            )));
        }
        self.shared.holds.check_sharing(consumer, &claim)
    }

    /// Records the volume's disk, so that no later grant gets the bare directory under the disk's mount point.
    pub(super) fn note_mounted(&mut self, claim: Key, disk: Option<PathBuf>) {
        let volume =
            self.shared.catalog.claim(&claim).and_then(|claim| self.shared.catalog.volume_of(&claim));
        if let Some((volume, disk)) = volume.zip(disk).filter(|(volume, disk)| volume.disk() != Some(disk)) {
            let mut volume = Arc::unwrap_or_clone(volume);
            volume.set_disk(&disk);
            self.shared.catalog.put(volume);
        }
        self.shared.hasten(claim);
    }

    pub(super) fn release(&mut self, grant: &str, was_granted: bool) {
        for claim in self.shared.release(grant, was_granted) {
            // Some drivers expand only what is not in use.
            if self.shared.catalog.claim(&claim).is_some_and(|claim| claim.is_bound()) {
                self.shared.hasten(claim);
            }
        }
    }

    /// Tries to bind the claims of each waiting grant. Volumes are found anew in every turn, so that no waiter
    /// counts on an object that has changed.
    pub(super) fn serve_waiters(&mut self) {
        let mut undecided = HashSet::new();
        for client in Vec::from_iter(self.shared.waiters.iter().map(|waiter| waiter.client)) {
            // This waiter may have failed along with an earlier one.
            let Some(waiter) = self.shared.waiters.iter().find(|waiter| waiter.client == client) else {
                continue;
            };
            // An earlier grant may have chosen a volume for one of its claims.
            if waiter.claims.iter().any(|claim| undecided.contains(claim)) {
                continue;
            }
            let grant = waiter.consumer.uid.clone();
            let claims = waiter.claims.clone();
            if let Some(answer) = self.try_to_bind(&grant, &claims).transpose() {
                self.shared.waiters.retain(|waiter| waiter.client != client);
                self.after_commit.push(AfterCommit::AnswerBind(client, answer.map_err(Failure::from)));
            } else if self.shared.waiters.iter().any(|waiter| waiter.client == client) {
                undecided.extend(self.shared.unbound_among(&claims));
            }
        }
    }

    /// Returns `None` while a volume has to be provisioned first.
    fn try_to_bind(&mut self, grant: &str, claims: &[Key]) -> Result<Option<Vec<Bound>>, Unmet> {
        let to_provision =
            self.shared.cache.find(&mut self.shared.catalog, grant, claims)?.to_provision.clone();
        let Some(pairs) = self.shared.cache.bind(&mut self.shared.catalog, grant) else {
            self.shared.cache.assume(&mut self.shared.catalog, grant);
            // Volumes are provisioned one at a time, so that a failure leaves as few of them unused as possible.
            if !to_provision.iter().any(|claim| self.shared.work.is_running(&claim.key()))
                && let Some(first) = to_provision.first()
            {
                self.provision(first.clone());
            }
            return Ok(None);
        };
        for (claim, volume) in &pairs {
            self.note_bound(claim, volume);
        }
        let bound: Vec<_> = claims.iter().filter_map(|claim| self.shared.catalog.bound(claim)).collect();
        for Bound { objects: (claim, volume), .. } in &bound {
            check_secrets(&self.shared.catalog, claim, volume)?;
        }
        Ok(Some(bound))
    }
}
