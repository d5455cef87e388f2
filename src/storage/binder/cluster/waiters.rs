//! The grants that wait for the cluster to bind their claims, and the next step for each.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;

use super::Owner;
use crate::base::threads::tell;
use crate::kube::{IN_USE, Membership, Size, node_behind};
use crate::rpc::Failure;
use crate::storage::binder::Bound;
use crate::storage::binder::plan::is_delayed;
use crate::storage::objects::{AccessMode, Key};
use crate::storage::volumes::{Consumer, Source};

/// A refusal stands once it has lasted this long. The watches may be behind the user's `kubectl`, or each other.
const DOUBT: Duration = Duration::from_secs(1);
const MAX_REFUSED: usize = 1024;

pub struct Waiter {
    pub consumer: Consumer,
    claims: Vec<Key>,
    reply: Sender<Result<Vec<Bound>, Failure>>,
    gives_up_at: Instant,
    refused_since: Option<Instant>,
    /// The claims that have been seen with this node selected.
    selected: HashSet<Key>,
}

enum Step {
    Done(Vec<Bound>),
    Wait(String),
    /// The objects are not as they need to be.
    Refuse(String),
    Fail(Failure),
}

impl Waiter {
    pub fn new(
        consumer: Consumer,
        claims: Vec<Key>,
        reply: Sender<Result<Vec<Bound>, Failure>>,
        patience: Duration,
    ) -> Self {
        let gives_up_at = Instant::now() + patience;
        Self { consumer, claims, reply, gives_up_at, refused_since: None, selected: HashSet::new() }
    }

    pub fn deadline(&self) -> Instant {
        self.refused_since.map_or(self.gives_up_at, |since| self.gives_up_at.min(since + DOUBT))
    }
}

impl Owner {
    pub(super) fn release(&mut self, grant: &str, was_granted: bool) {
        self.waiters.retain(|waiter| waiter.consumer.uid != grant);
        self.cache.delete(&mut self.catalog, grant);
        let (claims, is_opening) = self.holds.remove(grant, was_granted);
        is_opening.then(|| self.announce_opening());
        self.dirty.extend(claims);
    }

    pub(super) fn is_awaited(&self, claim: &Key) -> bool {
        self.waiters.iter().any(|waiter| waiter.claims.contains(claim))
    }

    pub(super) fn serve_waiters(&mut self) {
        let mut undecided = HashSet::new();
        for mut waiter in std::mem::take(&mut self.waiters) {
            // An earlier grant may have chosen a volume for one of them.
            let step = match waiter.claims.iter().find(|claim| undecided.contains(*claim)) {
                Some(claim) => Step::Wait(format!("another grant is waiting for the {claim} too")),
                None => self.step(&mut waiter),
            };
            let is_refusal = matches!(step, Step::Refuse(_));
            waiter.refused_since = is_refusal.then(|| waiter.refused_since.unwrap_or_else(Instant::now));
            let answer = match step {
                Step::Done(bound) => Ok(bound),
                Step::Fail(failure) => Err(failure),
                Step::Wait(_) | Step::Refuse(_) if Instant::now() < waiter.deadline() => {
                    let unbound = waiter
                        .claims
                        .iter()
                        .filter(|key| self.catalog.claim(key).is_some_and(|it| !it.is_bound()));
                    undecided.extend(unbound.filter(|_| !is_refusal).cloned());
                    self.waiters.push(waiter);
                    continue;
                }
                Step::Wait(reason) => Err(Failure::postponed(format!("{reason}, or raise --bind-timeout"))),
                Step::Refuse(reason) => {
                    self.refused.extend((self.refused.len() < MAX_REFUSED).then_some(waiter.claims));
                    Err(Failure::postponed(reason))
                }
            };
            self.cache.delete(&mut self.catalog, &waiter.consumer.uid);
            tell(&waiter.reply, answer);
        }
    }

    pub(super) fn review_refusals(&mut self) {
        const NO_GRANT: &str = "";
        let mut refused = std::mem::take(&mut self.refused);
        let fits = |claims: &Vec<Key>| {
            self.cache.find(&mut self.catalog, NO_GRANT, claims).is_ok()
                && claims.iter().all(|claim| self.check_other_nodes(claim).is_ok())
        };
        if refused.extract_if(fits).count() > 0 {
            self.announce_opening();
        }
        self.cache.delete(&mut self.catalog, NO_GRANT);
        self.refused = refused;
    }

    fn step(&mut self, Waiter { consumer, claims, selected, .. }: &mut Waiter) -> Step {
        if let Err(reason) = self.check_ready() {
            let has_failed = matches!(self.membership, Membership::Barred(_))
                || self.unlisted.values().any(Option::is_some);
            return if has_failed { Step::Refuse(reason) } else { Step::Wait(reason) };
        }
        let (pairs, to_provision) = match self.cache.find(&mut self.catalog, &consumer.uid, claims) {
            Ok(bindings) => (bindings.pairs.clone(), bindings.to_provision.clone()),
            Err(reason) => return Step::Refuse(reason),
        };
        for claim in claims.iter().filter_map(|key| self.catalog.claim(key)) {
            if let Err(failure) = self.holds.check_sharing(consumer, &claim) {
                return Step::Fail(failure);
            }
            if let Err(reason) = self.check_other_nodes(&claim.key()) {
                return Step::Refuse(reason);
            }
        }
        self.holds.add(consumer, claims);
        self.cache.assume(&mut self.catalog, &consumer.uid);

        // One at a time and in order, so that two nodes cannot each take a part.
        if let Some(claim) = claims.iter().find(|claim| !self.is_marked(claim)) {
            return self.await_write(claim, |owner| owner.mark(claim));
        }
        // Volumes that exist are chosen last, so that a provisioner's failure uses none up.
        for claim in to_provision.iter().filter(|claim| is_delayed(&self.catalog, claim)) {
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
                return self.await_write(&key, |owner| owner.select_node(claim));
            }
        }
        let open =
            pairs.iter().find(|(claim, volume)| is_delayed(&self.catalog, claim) && volume.claim().is_none());
        if let Some((claim, volume)) = open.filter(|_| to_provision.is_empty()) {
            return self.await_write(&claim.key(), |owner| owner.promise(volume, claim));
        }
        match to_provision.iter().chain(pairs.iter().map(|(claim, _)| claim)).next().map(|claim| claim.key())
        {
            Some(key) => Step::Wait(format!("the cluster has not bound the {key} yet; {}", advice(&key))),
            None => Step::Done(claims.iter().filter_map(|key| self.bound(key)).collect()),
        }
    }

    fn await_write(&mut self, claim: &Key, write: impl FnOnce(&mut Self)) -> Step {
        match self.faults.get(claim).filter(|fault| fault.is_resting()) {
            Some(fault) => return Step::Fail(Failure::postponed(format!("the {claim}: {}", fault.error))),
            None if self.busy.contains(claim) => {}
            None => write(self),
        }
        Step::Wait(format!("a write for the {claim} is under way; check the API server"))
    }

    fn bound(&self, key: &Key) -> Option<Bound> {
        let mut bound = self.catalog.bound(key)?;
        if let Source::Csi(source) = &mut bound.source {
            // As Kubernetes has it for a driver without a CSIDriver object.
            source.attach_required.get_or_insert(true);
        }
        // The file system grows only as far as the resizer has left it to a node.
        let (claim, volume) = &bound.objects;
        bound.sizes.volume = claim.pending_node_size(volume).map_or(bound.sizes.file_system, Size::bytes);
        Some(bound)
    }

    pub(super) fn check_other_nodes(&self, key: &Key) -> Result<(), String> {
        let Some(claim) = self.catalog.claim(key) else { return Ok(()) };
        let is_shared =
            matches!(claim.modes().widest(), AccessMode::ReadWriteMany | AccessMode::ReadOnlyMany);
        let mut nodes = claim.finalizers().iter().filter_map(|finalizer| node_behind(finalizer, IN_USE));
        nodes.find(|node| !is_shared && **node != *self.cluster.node_name).map_or(Ok(()), |node| {
            Err(format!(
                "the {key} is in use on the node {node}, and only one may write to it; release it there. If that \
                 machine is gone for good, remove its finalizer from the claim"
            ))
        })
    }
}

fn advice(Key { namespace, name, .. }: &Key) -> String {
    format!("see `kubectl describe pvc -n {namespace} {name}`")
}
