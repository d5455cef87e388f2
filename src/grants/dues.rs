//! What a released grant owes to blocking hooks, as its task deals with it.
//!
//! Invariant: a device that was handed out goes back only once the record shows that nothing is owed, and no
//! hook runs for it.

use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::record::Phase;
use super::task::Task;
use crate::base::timestamp::Timestamp;
use crate::hooks::blocking::{Demand, Notify};
use crate::telemetry::events::{Event, GrantSummary, Record};
use crate::views::Blocker;

/// Part of a grant's record, from its release on.
#[derive(Clone, Serialize, Deserialize)]
pub struct Dues {
    #[serde(serialize_with = "Timestamp::in_microseconds")]
    pub released: Timestamp,
    /// The bindings that have yet to succeed.
    pub owed: Vec<Blocker>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<Blocker>,
}

/// What a task needs from the owner to deal with hooks.
pub struct Collection {
    /// With every device.
    pub summary: GrantSummary,
    pub notify: Notify,
}

impl Task {
    /// The first call decides what is owed.
    pub(super) fn dues(&self) -> Result<Dues> {
        let assess = || {
            let was_handed_out = self.grant.phase != Phase::Acquiring && self.grant.has_devices();
            let owed = if was_handed_out { self.workshop.blockers.list()? } else { Vec::new() };
            Ok(Dues { released: Timestamp::now(), owed, skipped: Vec::new() })
        };
        self.grant.dues.clone().map_or_else(assess, Ok)
    }

    /// Sets the hooks going, records those that have succeeded, and returns whether all have.
    pub(super) fn collect_dues(&mut self) -> Result<bool> {
        let dues = self.dues()?;
        let Some(Collection { summary, notify }) = self.collection.as_ref().filter(|_| !dues.owed.is_empty())
        else {
            return Ok(dues.owed.is_empty());
        };
        let event = Arc::new(Record::at(dues.released, Event::GrantReleased(summary.clone())));
        let demand =
            Demand { grant_id: self.grant.id, event, owed: dues.owed.clone(), notify: notify.clone() };
        if self.grant.dues.is_none() {
            self.commit(|grant| grant.dues = Some(dues.clone()))?;
        }
        let owed = self.workshop.blockers.demand(demand)?;
        let is_paid = owed.is_empty();
        if owed != dues.owed {
            self.commit(|grant| grant.dues = Some(Dues { owed, ..dues }))?;
        }
        if is_paid {
            self.workshop.blockers.close(self.grant.id)?;
        }
        Ok(is_paid)
    }
}
