//! The socket file that is at a path now. Its history ends with it, so a new socket owes no back-off.

use std::path::Path;
use std::time::Instant;

use super::{Failure, FailureKind, Progress};
use crate::base::threads::Backoff;
use crate::plugins::registration::{Generation, Identity};
use crate::telemetry::events::Event;

/// A broken connection has several wordings, and a plugin's error may differ on every try.
const MAX_ANNOUNCED: usize = 8;

pub struct Desired {
    pub generation: Generation,
    pub found_at: Instant,
    pub identity: Option<Identity>,
    pub failures: u32,
    pub retry_at: Instant,
    pub first_temporary_fault: Option<Instant>,
    /// A handler for its type came after its latest handler task was made, so that task's failure is stale.
    pub has_new_handler: bool,
    last_failure: Option<Failure>,
    /// Outlasts broken handshakes, because a plugin that exits when refused must still show why.
    refusal: Option<String>,
    announced: Vec<Failure>,
}

impl Desired {
    pub fn new(generation: Generation, now: Instant) -> Self {
        Self {
            generation,
            found_at: now,
            identity: None,
            failures: 0,
            retry_at: now,
            first_temporary_fault: None,
            has_new_handler: false,
            last_failure: None,
            refusal: None,
            announced: Vec::new(),
        }
    }

    /// Returns an event unless the failure repeats an earlier one.
    pub fn fail(&mut self, path: &Path, failure: Failure, backoff: Backoff, now: Instant) -> Option<Event> {
        self.failures = self.failures.saturating_add(1);
        self.retry_at = now + backoff.after(self.failures);
        match failure.kind {
            FailureKind::Handshake => {}
            FailureKind::Refused => self.refusal = Some(failure.error.clone()),
            FailureKind::Temporary => {
                self.refusal = None;
                self.first_temporary_fault.get_or_insert(now);
            }
        }
        self.last_failure = Some(failure.clone());

        let of_its_kind = self.announced.iter().filter(|earlier| earlier.kind == failure.kind).count();
        if of_its_kind >= MAX_ANNOUNCED || self.announced.contains(&failure) {
            return None;
        }
        self.announced.push(failure.clone());
        let unknown = || Identity { endpoint: path.to_owned(), ..Identity::default() };
        let plugin = self.identity.clone().unwrap_or_else(unknown).subject();
        Some(Event::PluginFailed { plugin, error: failure.error })
    }

    /// How far it has come, short of being registered.
    pub fn progress(&self) -> Progress {
        let Some(Failure { kind, error }) = &self.last_failure else { return Progress::Registering };
        let error = match &self.refusal {
            Some(refusal) if *kind == FailureKind::Handshake => format!("{refusal}. Since then: {error}"),
            _ => error.clone(),
        };
        let (failures, retry_at) = (self.failures, self.retry_at);
        Progress::Failing { refused: self.refusal.is_some(), error, failures, retry_at }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn each_wording_is_announced_once_and_endless_ones_do_not_hide_a_refusal() {
        let now = Instant::now();
        let mut desired = Desired::new(Generation::next(), now);
        let mut announces = |kind, wording: usize| {
            let backoff = Backoff { first: Duration::ZERO, longest: Duration::ZERO };
            desired.fail(Path::new("a"), Failure { kind, error: wording.to_string() }, backoff, now).is_some()
        };
        assert_eq!(
            [0, 1, 0, 1].map(|wording| announces(FailureKind::Handshake, wording)),
            [true, true, false, false]
        );
        assert_eq!(
            (2..100).filter(|&wording| announces(FailureKind::Handshake, wording)).count(),
            MAX_ANNOUNCED - 2
        );
        assert!(announces(FailureKind::Refused, 0));
    }
}
