//! The grants that hold claims, and those that wait for theirs to be bound.

use std::collections::{BTreeMap, HashMap, HashSet};

use crossbeam_channel::Sender;

use super::Owner;
use crate::binder::Bound;
use crate::csi::Failure;
use crate::objects::{AccessMode, Actor, Claim, Growth, Key, Object, Volume};
use crate::threads::tell;
use crate::volumes::{Consumer, Source};

#[derive(Default)]
pub struct Holds {
    /// For each claim, its grants by their UIDs.
    grants: HashMap<Key, BTreeMap<String, Consumer>>,
    claims: HashMap<String, Vec<Key>>,
    /// The claims that a grant was refused because another had them.
    contested: HashSet<Key>,
}

impl Holds {
    pub fn add(&mut self, consumer: &Consumer, claims: &[Key]) {
        for claim in claims {
            self.grants.entry(claim.clone()).or_default().insert(consumer.uid.clone(), consumer.clone());
        }
        self.claims.insert(consumer.uid.clone(), claims.to_vec());
    }

    /// The names of its grants.
    pub fn of(&self, claim: &Key) -> impl Iterator<Item = &String> + use<'_> {
        self.grants.get(claim).into_iter().flat_map(BTreeMap::values).map(|grant| &grant.name)
    }

    fn remove(&mut self, grant: &str) -> Vec<Key> {
        let claims = self.claims.remove(grant).unwrap_or_default();
        for claim in &claims {
            if self
                .grants
                .get_mut(claim)
                .is_some_and(|grants| grants.remove(grant).is_some() && grants.is_empty())
            {
                self.grants.remove(claim);
            }
        }
        claims
    }
}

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
        if let Some(owner) =
            claim.owner().filter(|owner| consumer.is_standing && !Actor::new(*owner).is_admin)
        {
            return Err(Failure::postponed(format!(
                "the {key} belongs to user {owner}, and a standing grant takes only root's and the daemon's user's; \
                 name another, or change its owner"
            )));
        }
        let is_exclusive = claim.modes().widest() == AccessMode::ReadWriteOncePod;
        let others = self.holds.grants.get(key).into_iter().flat_map(BTreeMap::values);
        let conflict =
            others.filter(|other| other.uid != consumer.uid).find_map(|Consumer { name, group, .. }| {
                match group.filter(|group| consumer.group.is_some_and(|wanted| wanted != *group)) {
                    _ if is_exclusive => {
                        Some(format!("is ReadWriteOncePod, and the grant {name} has it; release that first"))
                    }
                    // Its containers would lose their files.
                    Some(group) => Some(format!(
                        "belongs to group {group} for the grant {name}; use that --fs-group, or none"
                    )),
                    None => None,
                }
            });
        let Some(conflict) = conflict else { return Ok(()) };
        self.holds.contested.insert(key.clone());
        Err(Failure::postponed(format!("the {key} {conflict}")))
    }

    pub(super) fn release(&mut self, grant: &str, was_granted: bool) {
        self.waiters.retain(|waiter| waiter.grant != grant);
        self.cache.delete(&mut self.catalog, grant);
        for claim in self.holds.remove(grant) {
            // Otherwise two requests that keep failing would wake each other without end.
            if self.holds.contested.remove(&claim) && was_granted {
                self.announce_opening();
            }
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
                let bound = claims.into_iter().filter_map(|claim| self.bound(claim)).collect();
                self.answer(&grant, Ok(bound));
                continue;
            }
            self.cache.assume(&mut self.catalog, &grant);
            // One at a time, so that a failure leaves as few volumes unused as can be.
            if !to_provision.iter().any(|claim| self.work.get(&claim.key()).is_some_and(|work| work.is_busy))
            {
                self.provision(&to_provision);
            }
            if self.waiters.iter().any(|waiter| waiter.grant == grant) {
                undecided.extend(
                    claims.into_iter().filter(|key| self.catalog.claim(key).is_some_and(|it| !it.is_bound())),
                );
            }
        }
    }

    fn bound(&self, key: Key) -> Option<Bound> {
        let claim = self.catalog.claim(&key)?;
        let volume = self.catalog.volume_of(&claim)?;
        let grow_to = match claim.growth(&volume) {
            Some(Growth::OfFileSystem(size)) => Some(size.bytes()),
            _ => None,
        };
        Some(Bound { claim: key, source: self.source(&claim, &volume), grow_to })
    }

    pub(super) fn source(&self, claim: &Claim, volume: &Volume) -> Source {
        Source::new(volume, claim, volume.csi().and_then(|csi| self.catalog.driver(&csi.driver)))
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
