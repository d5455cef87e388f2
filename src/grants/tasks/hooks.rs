//! The steps by which a release waits for blocking hooks.
//!
//! Invariant: a device that was handed out goes back only once the record shows that every hook has succeeded,
//! and none runs for it any more.

use std::sync::Arc;

use anyhow::Result;

use super::Task;
use crate::base::timestamp::Timestamp;
use crate::grants::record::{PendingHooks, Phase};
use crate::hooks::blocking::ReleasedGrant;
use crate::telemetry::events::{Event, Record};

impl Task {
    /// The first call for a grant decides which hooks it waits for.
    pub(super) fn pending_hooks(&self) -> Result<PendingHooks> {
        if let Some(pending) = &self.grant.pending_hooks {
            return Ok(pending.clone());
        }
        let was_handed_out = self.grant.phase != Phase::Acquiring && self.grant.has_devices();
        let remaining = if was_handed_out { self.context.blockers.list()? } else { Vec::new() };
        Ok(PendingHooks { released: Timestamp::now(), remaining, skipped: Vec::new() })
    }

    /// Starts the blocking hooks, records those that have succeeded, and returns whether all have.
    pub(super) fn run_blocking_hooks(&mut self) -> Result<bool> {
        let pending = self.pending_hooks()?;
        let Some(summary) = self.summary.clone().filter(|_| !pending.remaining.is_empty()) else {
            return Ok(pending.remaining.is_empty());
        };
        if self.grant.pending_hooks.is_none() {
            self.commit(|grant| grant.pending_hooks = Some(pending.clone()))?;
        }
        let released = ReleasedGrant {
            id: self.grant.id,
            event: Arc::new(Record::at(pending.released, Event::GrantReleased(summary))),
            blockers: pending.remaining.clone(),
        };
        let remaining = self.context.blockers.run(released, self.owner.for_hooks())?;
        let have_succeeded = remaining.is_empty();
        if remaining != pending.remaining {
            self.commit(|grant| grant.pending_hooks = Some(PendingHooks { remaining, ..pending }))?;
        }
        if have_succeeded {
            self.context.blockers.close(self.grant.id)?;
        }
        Ok(have_succeeded)
    }
}
