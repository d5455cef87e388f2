//! Follows the resource claims, and tells those who wait for one of them.

use crossbeam_channel::Sender;

use super::Owner;
use crate::base::threads::{Cancel, tell};
use crate::dra::ClaimKey;
use crate::dra::binding::Unbound;
use crate::dra::cache::{FreshList, Verdict, WatchedClaim};
use crate::kube::Change;

/// A grant that waits for the binding conditions of its resource claims.
pub struct BindingWait {
    claims: Vec<ClaimKey>,
    cancel: Cancel,
    reasons: Sender<Unbound>,
    latest: Option<Unbound>,
}

impl Owner {
    pub(super) fn note_claims(&mut self, change: Change<WatchedClaim>) {
        let is_list = matches!(change, Change::Listed(_));
        let changed = match &change {
            Change::Put(claim) | Change::Deleted(claim) => Some((claim.key.clone(), claim.kept.version)),
            _ => None,
        };
        self.claims.take_change(change, &mut self.allocator);
        if let Some((key, version)) = changed {
            self.call_those_awaiting(&key, version);
            self.clean_up_unless_backing_off(key);
        }
        if is_list {
            self.clean_up_all();
            self.hint_at_retry();
        }
        self.answer_confirmation();
        self.review_bindings();
    }

    /// The watch still brings each change that the list has, and the clean-ups and calls follow from those.
    pub(super) fn note_claim_list(&mut self, list: FreshList<WatchedClaim>) -> Verdict {
        let verdict = self.claims.take_list(list, &mut self.allocator);
        self.review_bindings();
        verdict
    }

    pub(super) fn await_binding(&mut self, claims: Vec<ClaimKey>, cancel: Cancel, reasons: Sender<Unbound>) {
        self.binding_waits.push(BindingWait { claims, cancel, reasons, latest: None });
        self.review_bindings();
    }

    fn review_bindings(&mut self) {
        self.binding_waits.retain_mut(|wait| {
            let unbound = wait.claims.iter().filter_map(|key| self.claims.get(key)?.unbound.as_deref());
            let Some(worst) = unbound.max_by_key(|unbound| unbound.has_failed) else { return false };
            if wait.latest.as_ref() != Some(worst) {
                wait.latest = Some(worst.clone());
                tell(&wait.reasons, worst.clone());
            }
            !wait.cancel.is_cancelled()
        });
    }
}
