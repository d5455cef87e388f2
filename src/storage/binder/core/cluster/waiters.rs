//! The grants that wait for the cluster to bind their volume claims, and the next step for each.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::InCluster;
use crate::kube::{IN_USE, Membership, Size, node_behind};
use crate::rpc::Failure;
use crate::storage::binder::Bound;
use crate::storage::binder::core::Effect;
use crate::storage::binder::core::plan::is_delayed;
use crate::storage::binder::core::shared::Waiter;
use crate::storage::binder::error::Unmet;
use crate::storage::objects::{AccessMode, Key};
use crate::storage::volumes::Source;

/// A refusal is final only once it has lasted this long. The watches may be behind the user's `kubectl`, or behind
/// each other.
const WATCH_LAG: Duration = Duration::from_secs(1);
const MAX_REFUSED: usize = 1024;

enum Step {
    Done(Vec<Bound>),
    Wait(String),
    /// The objects are not as they need to be.
    Refuse(String),
    Fail(Failure),
}

impl InCluster {
    pub(super) fn deadline(&self, waiter: &Waiter) -> Instant {
        let gives_up_at = waiter.arrived + self.bind_timeout;
        waiter.refused_since.map_or(gives_up_at, |since| gives_up_at.min(since + WATCH_LAG))
    }

    pub(super) fn is_awaited(&self, claim: &Key) -> bool {
        self.shared.waiters.iter().any(|waiter| waiter.claims.contains(claim))
    }

    pub(super) fn serve_waiters(&mut self) {
        let now = self.shared.now.steady;
        let mut undecided = HashSet::new();
        for mut waiter in std::mem::take(&mut self.shared.waiters) {
            // An earlier grant may have chosen a volume for one of this grant's claims.
            let step = match waiter.claims.iter().find(|claim| undecided.contains(*claim)) {
                Some(claim) => Step::Wait(format!("another grant is waiting for the {claim} too")),
                None => self.next_step(&mut waiter),
            };
            let is_refusal = matches!(step, Step::Refuse(_));
            waiter.refused_since = is_refusal.then(|| waiter.refused_since.unwrap_or(now));
            let answer = match step {
                Step::Done(bound) => Ok(bound),
                Step::Fail(failure) => Err(failure),
                Step::Wait(_) | Step::Refuse(_) if now < self.deadline(&waiter) => {
                    if !is_refusal {
                        undecided.extend(self.shared.unbound_among(&waiter.claims));
                    }
                    self.shared.waiters.push(waiter);
                    continue;
                }
                Step::Wait(reason) => Err(Failure::postponed(format!("{reason}, or raise --bind-timeout"))),
                Step::Refuse(reason) => {
                    if self.refused.len() < MAX_REFUSED {
                        self.refused.insert(waiter.claims);
                    }
                    Err(Failure::postponed(reason))
                }
            };
            self.shared.cache.delete(&mut self.shared.catalog, &waiter.consumer.uid);
            self.shared.effects.push(Effect::Bound(waiter.client, answer));
        }
    }

    pub(super) fn review_refusals(&mut self) {
        const NO_GRANT: &str = "";
        let mut refused = std::mem::take(&mut self.refused);
        let fits = |claims: &Vec<Key>| {
            self.shared.cache.find(&mut self.shared.catalog, NO_GRANT, claims).is_ok()
                && claims.iter().all(|claim| self.check_other_nodes(claim).is_ok())
        };
        if refused.extract_if(fits).count() > 0 {
            self.shared.effects.push(Effect::RetryHint);
        }
        self.shared.cache.delete(&mut self.shared.catalog, NO_GRANT);
        self.refused = refused;
    }

    fn next_step(&mut self, Waiter { consumer, claims, selected, .. }: &mut Waiter) -> Step {
        if let Err(Unmet(reason)) = self.check_ready() {
            let has_failed = matches!(self.membership, Membership::Barred(_))
                || self.unlisted.values().any(Option::is_some);
            return if has_failed { Step::Refuse(reason) } else { Step::Wait(reason) };
        }
        let (pairs, to_provision) =
            match self.shared.cache.find(&mut self.shared.catalog, &consumer.uid, claims) {
                Ok(bindings) => (bindings.pairs.clone(), bindings.to_provision.clone()),
                Err(Unmet(reason)) => return Step::Refuse(reason),
            };
        for claim in claims.iter().filter_map(|key| self.shared.catalog.claim(key)) {
            if let Err(failure) = self.shared.holds.check_sharing(consumer, &claim) {
                return Step::Fail(failure);
            }
            if let Err(Unmet(reason)) = self.check_other_nodes(&claim.key()) {
                return Step::Refuse(reason);
            }
        }
        self.shared.holds.add(consumer, claims);
        self.shared.cache.assume(&mut self.shared.catalog, &consumer.uid);

        // The claims are marked one at a time and in order, so that two nodes cannot each take some of them.
        if let Some(claim) = claims.iter().find(|claim| !self.is_marked(claim)) {
            return self.await_write(claim, |mode| mode.mark(claim));
        }
        // Volumes that exist are chosen last, so that a provisioner's failure uses none of them up.
        for claim in to_provision.iter().filter(|claim| is_delayed(&self.shared.catalog, claim)) {
            let key = claim.key();
            if claim.selected_node().is_some() {
                selected.insert(key);
            } else if selected.contains(&key) {
                let reason = format!(
                    "the provisioner of the {key} cannot make a volume on this node; {}",
                    advice(&key)
                );
                return Step::Fail(Failure::postponed(reason));
            } else {
                return self.await_write(&key, |mode| mode.select_node(claim));
            }
        }
        let open = pairs
            .iter()
            .find(|(claim, volume)| is_delayed(&self.shared.catalog, claim) && volume.claim().is_none());
        if let Some((claim, volume)) = open.filter(|_| to_provision.is_empty()) {
            return self.await_write(&claim.key(), |mode| mode.promise(volume, claim));
        }
        match to_provision.iter().chain(pairs.iter().map(|(claim, _)| claim)).next().map(|claim| claim.key())
        {
            Some(key) => Step::Wait(format!("the cluster has not bound the {key} yet; {}", advice(&key))),
            None => Step::Done(claims.iter().filter_map(|key| self.bound(key)).collect()),
        }
    }

    fn await_write(&mut self, claim: &Key, write: impl FnOnce(&mut Self)) -> Step {
        if let Some(fault) =
            self.shared.work.fault(claim).filter(|fault| fault.is_resting(self.shared.now.steady))
        {
            return Step::Fail(Failure::postponed(format!("the {claim}: {}", fault.error)));
        }
        if !self.shared.work.is_running(claim) {
            write(self);
        }
        Step::Wait(format!("a write for the {claim} is under way; check the API server"))
    }

    fn bound(&self, key: &Key) -> Option<Bound> {
        let mut bound = self.shared.catalog.bound(key)?;
        if let Source::Csi(source) = &mut bound.source {
            // Kubernetes attaches the volumes of a driver that has no CSIDriver object.
            source.attach_required.get_or_insert(true);
        }
        // The file system is grown only to the size that the resizer has asked the node for.
        let (claim, volume) = &bound.objects;
        bound.sizes.volume = claim.pending_node_size(volume).map_or(bound.sizes.file_system, Size::bytes);
        Some(bound)
    }

    pub(super) fn check_other_nodes(&self, key: &Key) -> Result<(), Unmet> {
        let Some(claim) = self.shared.catalog.claim(key) else { return Ok(()) };
        let is_shared =
            matches!(claim.modes().widest(), AccessMode::ReadWriteMany | AccessMode::ReadOnlyMany);
        let mut nodes = claim.finalizers().iter().filter_map(|finalizer| node_behind(finalizer, IN_USE));
        nodes.find(|node| !is_shared && *node != self.node_name).map_or(Ok(()), |node| {
            Err(Unmet(format!(
                "the {key} is in use on the node {node}, and only one may write to it; release it there. If that \
                 machine is gone for good, remove its finalizer from the claim"
            )))
        })
    }
}

fn advice(Key { namespace, name, .. }: &Key) -> String {
    format!("see `kubectl describe pvc -n {namespace} {name}`")
}
