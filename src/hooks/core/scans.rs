//! Decides when to look at the hooks' files.
//!
//! Invariant: one scan is under way at a time, and a change during it leads to another.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::messages::{Effects, Scan};
use crate::base::threads::{Backoff, TaskFailed, earliest};
use crate::hooks::discovery::{Coverage, Found, HookFile};

/// The wait after a change, so that an editor or a package manager can finish. It grows while changes keep coming.
const SETTLING: Backoff = Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(1) };
/// For the faults whose end no event would report.
const RETRIES: Backoff = Backoff { first: Duration::from_secs(5), longest: Duration::from_secs(300) };

pub struct Scans {
    is_under_way: bool,
    due: Option<Instant>,
    /// When the latest scan ended.
    latest: Instant,
    changes_in_a_row: u32,
    retries: u32,
    asks_all: bool,
    /// The files have changed since the latest scan began, or there has been none.
    has_change: bool,
    /// The scan that is under way began after such a change.
    follows_change: bool,
    /// The latest result, without its hooks.
    found: Found,
    is_conclusive: bool,
}

/// What a scan means for the hooks.
pub struct Findings {
    pub files: Vec<HookFile>,
    /// Hooks may have been missed.
    pub is_partial: bool,
    /// Even the hooks whose files are unchanged must be asked for their configuration.
    pub asks_all: bool,
}

impl Scans {
    pub fn new(now: Instant) -> Self {
        Self {
            is_under_way: false,
            due: Some(now),
            latest: now,
            changes_in_a_row: 0,
            retries: 0,
            asks_all: false,
            has_change: true,
            follows_change: false,
            found: Found::default(),
            is_conclusive: false,
        }
    }

    /// Whether there may be hooks that no scan has found yet.
    pub fn is_outdated(&self) -> bool {
        self.has_change || self.follows_change
    }

    /// Whether a hook that the latest scan did not find has been removed, and is not just out of reach.
    pub fn is_conclusive(&self) -> bool {
        self.is_conclusive
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.found.problems()
    }

    pub fn note_change(&mut self, now: Instant) {
        let is_in_a_row = now < self.latest + SETTLING.after(self.changes_in_a_row);
        self.changes_in_a_row = if is_in_a_row { self.changes_in_a_row.saturating_add(1) } else { 1 };
        self.has_change = true;
        self.retries = 0;
        self.look_within(SETTLING.after(self.changes_in_a_row), now);
    }

    pub fn ask_all(&mut self, now: Instant) {
        self.asks_all = true;
        self.has_change = true;
        self.look_within(Duration::ZERO, now);
    }

    pub fn look_soon(&mut self, now: Instant) {
        self.look_within(SETTLING.first, now);
    }

    pub fn look_later(&mut self, now: Instant) {
        if self.due.is_none() {
            self.retries = self.retries.saturating_add(1);
            self.look_within(RETRIES.after(self.retries), now);
        }
    }

    /// A new fault does not wait as long as the old ones have come to.
    pub fn retry(&mut self, is_new_fault: bool, now: Instant) {
        if is_new_fault {
            self.retries = 1;
            self.look_within(RETRIES.first, now);
        }
        self.look_later(now);
    }

    pub fn look_within(&mut self, wait: Duration, now: Instant) {
        self.due = earliest(self.due, Some(now + wait));
    }

    /// It is `None` while a scan is under way.
    pub fn due(&self) -> Option<Instant> {
        self.due.filter(|_| !self.is_under_way)
    }

    pub fn begin(&mut self) {
        self.due = None;
        self.is_under_way = true;
        self.follows_change = std::mem::take(&mut self.has_change);
    }

    pub fn end(
        &mut self,
        scanned: Result<Scan, TaskFailed>,
        now: Instant,
        effects: &mut Effects,
    ) -> Option<Findings> {
        self.is_under_way = false;
        self.follows_change = false;
        self.latest = now;
        let Scan { mut found, is_watched } = match scanned {
            Ok(scan) => scan,
            Err(cause) => {
                self.found.coverage = Coverage::Partial(cause.to_string());
                self.look_later(now);
                return None;
            }
        };
        if !is_watched {
            // inotify cannot watch all of the hooks, so they are polled.
            self.look_within(RETRIES.first, now);
        }
        let is_partial = matches!(found.coverage, Coverage::Partial(_));
        if is_partial {
            self.look_later(now);
        }
        let earlier: HashSet<_> = self.found.problems().collect();
        found
            .problems()
            .filter(|problem| !earlier.contains(problem))
            .for_each(|problem| effects.warn(problem));

        // A directory that is missing or empty may be one that is not mounted, unless we saw it being emptied.
        let was_emptied = self.is_conclusive && found.identity == self.found.identity;
        self.is_conclusive = found.coverage == Coverage::Whole && (!found.is_empty || was_emptied);
        let asks_all = std::mem::take(&mut self.asks_all) || found.sources != self.found.sources;
        let files = std::mem::take(&mut found.hooks);
        self.found = found;
        Some(Findings { files, is_partial, asks_all })
    }
}
