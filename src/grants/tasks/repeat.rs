//! Repeats a driver's failed step while the request waits, and keeps the steps before it.
//!
//! Undoing the earlier steps first could repeat the cause of the failure. For example, a disk that appears a moment
//! after it is attached would be detached each time before it is there.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::base::threads::{Backoff, Cancel};
use crate::grants::owner::Reporter;
use crate::rpc::Failure;

/// kubelet waits as long for a pod's volumes. After this time the attempt is undone, so that others can have its
/// devices.
const LONGEST_ATTEMPT: Duration = Duration::from_secs(120);
const PAUSES: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(5) };

pub struct Repeater {
    until: Instant,
    owner: Reporter,
}

impl Repeater {
    /// `wait` is the time that the request has left. A standing grant has no such limit.
    pub fn new(wait: Option<Duration>, owner: Reporter) -> Self {
        let longest = wait.map_or(LONGEST_ATTEMPT, |wait| wait.min(LONGEST_ATTEMPT));
        Self { until: Instant::now() + longest, owner }
    }

    pub fn repeat(&self, cancel: &Cancel, mut step: impl FnMut() -> Result<()>) -> Result<()> {
        let mut failures = 0;
        loop {
            let Err(error) = step() else { return Ok(()) };
            if !error.downcast_ref().is_some_and(Failure::is_worth_repeating) {
                return Err(error);
            }
            let left = self.until.saturating_duration_since(Instant::now());
            if !left.is_zero() && !cancel.is_cancelled() {
                self.owner.note_repetition(error.to_string());
                failures += 1;
                cancel.sleep(PAUSES.after(failures).min(left));
            }
            if left.is_zero() || cancel.is_cancelled() {
                // A request with time left goes back to the queue.
                return Err(Failure::postponed(error).into());
            }
        }
    }
}
