//! The grants that wait for their claims to be bound.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use crossbeam_channel::Sender;

use super::Owner;
use crate::base::linux::users::is_admin;
use crate::base::threads::tell;
use crate::rpc::Failure;
use crate::storage::binder::Bound;
use crate::storage::binder::access::check_secrets;
use crate::storage::objects::{Actor, Key, Object};
use crate::storage::volumes::Consumer;

pub struct Waiter {
    grant: String,
    claims: Vec<Key>,
    reply: Sender<Result<Vec<Bound>, Failure>>,
}

impl Owner {
    pub(super) fn admit(
        &mut self,
        consumer: Consumer,
        claims: Vec<Key>,
        reply: Sender<Result<Vec<Bound>, Failure>>,
    ) {
        if let Err(failure) = claims.iter().try_for_each(|claim| self.check_access(&consumer, claim)) {
            return tell(&reply, Err(failure));
        }
        self.holds.add(&consumer, &claims);
        self.waiters.retain(|waiter| waiter.grant != consumer.uid);
        self.waiters.push(Waiter { grant: consumer.uid, claims, reply });
    }

    fn check_access(&mut self, consumer: &Consumer, key: &Key) -> Result<(), Failure> {
        let claim = self.catalog.claim(key).ok_or_else(|| Failure::postponed(key.missing()))?;
        Actor::new(consumer.user).check(&Object::Claim(claim.clone())).map_err(Failure::lasting)?;
        if let Some(owner) = claim.owner().filter(|owner| consumer.is_standing && !is_admin(*owner)) {
            return Err(Failure::postponed(format!(
                "the {key} belongs to user {owner}, and a standing grant takes only root's and the daemon's user's; \
                 name another, or change its owner"
            )));
        }
        self.holds.check_sharing(consumer, &claim)
    }

    /// A volume remembers its disk, so that no later grant gets the bare directory that is under it.
    pub(super) fn note_mounted(&mut self, claim: Key, disk: Option<PathBuf>) {
        let volume = self.catalog.claim(&claim).and_then(|claim| self.catalog.volume_of(&claim));
        if let Some((volume, disk)) = volume.zip(disk).filter(|(volume, disk)| volume.disk() != Some(disk)) {
            let mut volume = Arc::unwrap_or_clone(volume);
            volume.set_disk(&disk);
            self.catalog.put(volume);
        }
        self.hasten(claim);
    }

    pub(super) fn release(&mut self, grant: &str, was_granted: bool) {
        self.waiters.retain(|waiter| waiter.grant != grant);
        self.cache.delete(&mut self.catalog, grant);
        let (claims, is_opening) = self.holds.remove(grant, was_granted);
        is_opening.then(|| self.announce_opening());
        for claim in claims {
            // Some drivers expand only what is not in use.
            if self.catalog.claim(&claim).is_some_and(|claim| claim.is_bound()) {
                self.hasten(claim);
            }
        }
    }

    /// Each is found anew in every turn, so that none counts on an object that has changed.
    pub(super) fn serve_waiters(&mut self) {
        let mut undecided = HashSet::new();
        for grant in self.waiters.iter().map(|waiter| waiter.grant.clone()).collect::<Vec<_>>() {
            let Some(waiter) = self.waiters.iter().find(|waiter| waiter.grant == grant) else { continue };
            let claims = waiter.claims.clone();
            // An earlier grant may have chosen a volume for one of them.
            if claims.iter().any(|claim| undecided.contains(claim)) {
                continue;
            }
            let to_provision = match self.cache.find(&mut self.catalog, &grant, &claims) {
                Ok(bindings) => bindings.to_provision.clone(),
                Err(reason) => {
                    self.answer(&grant, Err(Failure::postponed(reason)));
                    continue;
                }
            };
            if let Some(pairs) = self.cache.bind(&mut self.catalog, &grant) {
                pairs.iter().for_each(|(claim, volume)| self.note_bound(claim, volume));
                let bound: Vec<_> = claims.iter().filter_map(|claim| self.catalog.bound(claim)).collect();
                let allowed = bound.iter().try_for_each(|Bound { objects: (claim, volume), .. }| {
                    check_secrets(&self.catalog, claim, volume)
                });
                self.answer(&grant, allowed.map(|()| bound).map_err(Failure::postponed));
                continue;
            }
            self.cache.assume(&mut self.catalog, &grant);
            // One at a time, so that a failure leaves as few volumes unused as can be.
            if !to_provision.iter().any(|claim| self.work.get(&claim.key()).is_some_and(|work| work.is_busy))
                && let Some(first) = to_provision.first()
            {
                self.provision(first.clone());
            }
            if self.waiters.iter().any(|waiter| waiter.grant == grant) {
                undecided.extend(
                    claims.into_iter().filter(|key| self.catalog.claim(key).is_some_and(|it| !it.is_bound())),
                );
            }
        }
    }

    fn answer(&mut self, grant: &str, answer: Result<Vec<Bound>, Failure>) {
        let Some(Waiter { reply, .. }) = self.waiters.extract_if(.., |waiter| waiter.grant == grant).next()
        else {
            return;
        };
        self.then(move |_, written| tell(&reply, written.map_err(Failure::postponed).and(answer)));
    }

    pub(super) fn fail_waiters(&mut self, by_claims: impl Fn(&[Key]) -> bool, failure: &Failure) {
        for waiter in self.waiters.extract_if(.., |waiter| by_claims(&waiter.claims)) {
            self.cache.delete(&mut self.catalog, &waiter.grant);
            tell(&waiter.reply, Err(failure.clone()));
        }
    }
}
