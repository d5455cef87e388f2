//! The socket file that is currently at a path. A new socket gets a new `Desired`, so it inherits no back-off.

use std::path::Path;
use std::time::Instant;

use super::{Failure, FailureKind, Progress};
use crate::base::queues::Fault;
use crate::base::threads::Backoff;
use crate::plugins::registration::{Generation, Identity};
use crate::telemetry::events::Event;

/// The most failures of one kind that get an event. Leaving out exact repeats is not enough, because a broken
/// connection has several wordings and a plugin's error may differ on every try.
const MAX_ANNOUNCED: usize = 8;

pub struct Desired {
    pub generation: Generation,
    pub found_at: Instant,
    pub identity: Option<Identity>,
    pub first_temporary_fault: Option<Instant>,
    /// A handler for the plugin's type was added after the latest handler task was made. A failure of that task
    /// is therefore out of date.
    pub has_new_handler: bool,
    fault: Option<Fault<Failure>>,
    /// The latest refusal. It is kept through broken handshakes, because a plugin that exits when it is refused
    /// must still show why.
    refusal: Option<String>,
    announced: Vec<Failure>,
}

impl Desired {
    pub fn new(generation: Generation, now: Instant) -> Self {
        Self {
            generation,
            found_at: now,
            identity: None,
            first_temporary_fault: None,
            has_new_handler: false,
            fault: None,
            refusal: None,
            announced: Vec::new(),
        }
    }

    pub fn is_backing_off(&self, now: Instant) -> bool {
        self.fault.as_ref().is_some_and(|fault| fault.is_resting(now))
    }

    /// Allows the next attempt at once, and starts the back-off afresh. The latest error stays in the report.
    pub fn note_new_handler(&mut self, now: Instant) {
        self.has_new_handler = true;
        if let Some(fault) = &mut self.fault {
            fault.failures = 0;
            fault.retry_at = now;
        }
    }

    /// Counts a failure. Returns an event unless the failure repeats an earlier one.
    pub fn fail(&mut self, path: &Path, failure: Failure, backoff: Backoff, now: Instant) -> Option<Event> {
        Fault::record(&mut self.fault, failure.clone(), backoff, now);
        match failure.kind {
            FailureKind::Handshake => {}
            FailureKind::Refused => self.refusal = Some(failure.error.clone()),
            FailureKind::Temporary => {
                self.refusal = None;
                self.first_temporary_fault.get_or_insert(now);
            }
        }

        let of_its_kind = self.announced.iter().filter(|earlier| earlier.kind == failure.kind).count();
        if of_its_kind >= MAX_ANNOUNCED || self.announced.contains(&failure) {
            return None;
        }
        self.announced.push(failure.clone());
        let unknown = || Identity { endpoint: path.to_owned(), ..Identity::default() };
        let plugin = self.identity.clone().unwrap_or_else(unknown).subject();
        Some(Event::PluginFailed { plugin, error: failure.error })
    }

    /// The progress of a socket that is not registered yet.
    pub fn progress(&self) -> Progress {
        let Some(fault) = &self.fault else { return Progress::Registering };
        let Failure { kind, error } = &fault.error;
        let error = match &self.refusal {
            Some(refusal) if *kind == FailureKind::Handshake => format!("{refusal}. Since then: {error}"),
            _ => error.clone(),
        };
        Progress::Failing {
            refused: self.refusal.is_some(),
            error,
            failures: fault.failures,
            retry_at: fault.retry_at,
        }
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
