//! Decides when to look at the hooks' files, and takes in what a look has found.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Message, Owner, Phase};
use crate::base::threads::{Backoff, JobFailed, earliest, tell};
use crate::hooks::discovery::{Coverage, Discovery, Found};
use crate::hooks::inotify::Watch;

/// After a change, so that an editor or a package manager can finish. It grows while changes keep coming.
const SETTLING: Backoff = Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(1) };
/// For the faults whose end no event would report.
const RETRIES: Backoff = Backoff { first: Duration::from_secs(5), longest: Duration::from_secs(300) };
/// A file may be moved aside while its successor is written.
const ABSENCE_PATIENCE: Duration = Duration::from_secs(2);

pub struct Scans {
    discovery: Arc<dyn Discovery>,
    watch: Option<Watch>,
    awaits_change: bool,
    is_under_way: bool,
    due: Option<Instant>,
    latest: Instant,
    changes_in_a_row: u32,
    retries: u32,
    asks_all: bool,
    /// The files have changed since the latest scan began, or there has been none.
    has_change: bool,
    /// The scan that is under way began after such a change.
    follows_change: bool,
    /// The latest result, without its hooks.
    pub found: Found,
    /// A hook that the latest did not find has been removed.
    pub is_conclusive: bool,
    pub serial: u64,
    /// `--config` calls in flight.
    pub calls: usize,
}

impl Scans {
    pub fn new(discovery: Arc<dyn Discovery>) -> Self {
        Self {
            discovery,
            watch: None,
            awaits_change: false,
            is_under_way: false,
            due: Some(Instant::now()),
            latest: Instant::now(),
            changes_in_a_row: 0,
            retries: 0,
            asks_all: false,
            has_change: true,
            follows_change: false,
            found: Found::default(),
            is_conclusive: false,
            serial: 0,
            calls: 0,
        }
    }

    /// Whether there may be hooks that no scan has found yet.
    pub fn is_outdated(&self) -> bool {
        self.has_change || self.follows_change
    }

    pub fn note_change(&mut self) {
        self.has_change = true;
        let is_in_a_row = self.latest.elapsed() < SETTLING.after(self.changes_in_a_row);
        self.changes_in_a_row = if is_in_a_row { self.changes_in_a_row.saturating_add(1) } else { 1 };
        (self.awaits_change, self.retries) = (false, 0);
        self.look_within(SETTLING.after(self.changes_in_a_row));
    }

    pub fn ask_all(&mut self) {
        self.asks_all = true;
        self.has_change = true;
        self.look_within(Duration::ZERO);
    }

    pub fn look_soon(&mut self) {
        self.look_within(SETTLING.first);
    }

    pub fn look_later(&mut self) {
        if self.due.is_none() {
            self.retries = self.retries.saturating_add(1);
            self.look_within(RETRIES.after(self.retries));
        }
    }

    /// A new fault does not wait as long as the old ones have come to.
    pub fn retry(&mut self, is_new_fault: bool) {
        if is_new_fault {
            self.retries = 1;
            self.look_within(RETRIES.first);
        }
        self.look_later();
    }

    pub fn look_within(&mut self, wait: Duration) {
        self.due = earliest(self.due, Some(Instant::now() + wait));
    }
}

impl Owner {
    /// Returns when the next is due.
    pub(super) fn scan_if_due(&mut self) -> Option<Instant> {
        let scans = &mut self.scans;
        if scans.is_under_way || matches!(self.phase, Phase::Closing(..)) {
            return None;
        }
        if scans.due.take_if(|due| *due <= Instant::now()).is_none() {
            return scans.due;
        }
        (scans.is_under_way, scans.watch) = (true, scans.watch.take().or_else(|| Watch::new().ok()));
        scans.follows_change = std::mem::take(&mut scans.has_change);
        let (discovery, watch, inbox) = (scans.discovery.clone(), scans.watch.clone(), self.inbox.clone());
        let at_start = self.backlog.as_ref().map(|_| self.settings.clone());
        let scan = move || {
            at_start.inspect(|settings| settings.runner.clear_up());
            watch.iter().for_each(Watch::forget_changes);
            let mut is_watched = true;
            let found =
                discovery.find(&mut |path| is_watched &= watch.as_ref().is_some_and(|it| it.add(path)));
            (found, is_watched)
        };
        self.around.pool.run(scan, move |scanned| tell(&inbox, Message::Scanned(scanned)));
        None
    }

    pub(super) fn finish_scan(&mut self, scanned: Result<(Found, bool), JobFailed>) {
        (self.scans.is_under_way, self.scans.latest) = (false, Instant::now());
        self.scans.follows_change = false;
        let (mut found, is_watched) = match scanned {
            Ok(scanned) => scanned,
            Err(cause) => {
                self.scans.found.coverage = Coverage::Partial(cause.to_string());
                return self.scans.look_later();
            }
        };
        self.await_change(is_watched);
        let earlier: HashSet<_> = self.scans.found.problems().collect();
        found.problems().filter(|it| !earlier.contains(it)).for_each(|problem| log::warn!("{problem}"));

        let files = std::mem::take(&mut found.hooks);
        let present: HashSet<_> = files.iter().map(|file| file.name.clone()).collect();
        if let Coverage::Partial(_) = found.coverage {
            self.scans.look_later();
        } else {
            let absent: Vec<_> =
                self.catalog.0.keys().filter(|name| !present.contains(*name)).cloned().collect();
            // One that has been renamed will not be back, and a release must not come to owe its old name.
            let has_newcomer = present.iter().any(|name| self.catalog.named(name).is_none());
            let patience = if has_newcomer { Duration::ZERO } else { ABSENCE_PATIENCE };
            absent.iter().for_each(|name| self.note_absence(name, patience));
        }
        // A directory that is missing or empty may be one that is not mounted, unless we saw it being emptied.
        let was_emptied = self.scans.is_conclusive && found.identity == self.scans.found.identity;
        self.scans.is_conclusive = found.coverage == Coverage::Whole && (!found.is_empty || was_emptied);
        let asks_all = std::mem::take(&mut self.scans.asks_all) || found.sources != self.scans.found.sources;
        self.scans.found = found;
        files.into_iter().for_each(|file| self.note_file(file, asks_all));
        self.backlog = None;
        self.ledger.retry_filters();
        self.review_roster();
        self.review_plan();
        self.review_debts();
    }

    fn await_change(&mut self, is_watched: bool) {
        let (scans, inbox) = (&mut self.scans, self.inbox.clone());
        if let Some(watch) = scans.watch.as_ref().filter(|_| !scans.awaits_change) {
            scans.awaits_change = watch.on_change(move || tell(&inbox, Message::FilesChanged)).is_ok();
        }
        if !(is_watched && scans.awaits_change) {
            log::debug!("inotify cannot watch all of the hooks, so they are polled");
            scans.look_within(RETRIES.first);
        }
    }
}
