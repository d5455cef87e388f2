//! Waits that grow while something keeps failing.

use std::time::{Duration, Instant};

use super::Cancel;

/// Waits that double from `first` up to `longest`.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub first: Duration,
    pub longest: Duration,
}

impl Backoff {
    /// The wait after this many failures in a row. No failure means no wait.
    pub fn after(self, failures: u32) -> Duration {
        match failures.checked_sub(1) {
            Some(doublings) => self.first.saturating_mul(2u32.saturating_pow(doublings)).min(self.longest),
            None => Duration::ZERO,
        }
    }

    pub const fn fixed(pause: Duration) -> Self {
        Self { first: pause, longest: pause }
    }

    /// Repeats `attempt` on this thread until it succeeds, `cancel` fires, or `again` returns false for its error.
    pub fn retry<T, E>(
        self,
        cancel: &Cancel,
        mut attempt: impl FnMut() -> Result<T, E>,
        mut again: impl FnMut(&E) -> bool,
    ) -> Result<T, E> {
        let mut failures = 0u32;
        loop {
            match attempt() {
                Err(error) if !cancel.is_cancelled() && again(&error) => {
                    failures = failures.saturating_add(1)
                }
                outcome => return outcome,
            }
            cancel.sleep(self.after(failures));
        }
    }
}

/// Paces the reopening of something that should stay open, such as a stream. The first reopening is immediate,
/// and the waits grow while it keeps ending soon after it was opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Streak(u32);

impl Streak {
    /// Something that stayed open for this long resets the waits.
    const HAS_LASTED: Duration = Duration::from_secs(10);
    /// The largest part of a wait that is taken off at random.
    const MAX_JITTER: f32 = 0.25;

    /// Counts an end or a failed attempt, and returns the wait before the next attempt.
    pub fn next_wait(&mut self, backoff: Backoff, opened_at: Option<Instant>) -> Duration {
        let earlier = if opened_at.is_some_and(|at| at.elapsed() >= Self::HAS_LASTED) { 0 } else { self.0 };
        self.0 = earlier.saturating_add(1);
        backoff.after(earlier)
    }

    /// Like [`Self::next_wait`], but up to a quarter shorter, so that a cluster's machines do not all return at
    /// once.
    pub fn next_scattered_wait(&mut self, backoff: Backoff, opened_at: Instant) -> Duration {
        self.next_wait(backoff, Some(opened_at)).mul_f32(1.0 - fastrand::f32() * Self::MAX_JITTER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_the_cap() {
        let backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(122) };
        let waits = [0, 1, 2, 3, 8, 9, u32::MAX].map(|failures| backoff.after(failures).as_millis());
        assert_eq!(waits, [0, 500, 1000, 2000, 64_000, 122_000, 122_000]);
    }

    #[test]
    fn a_streak_ends_with_something_that_lasted() {
        let backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(60) };
        let just_now = Some(Instant::now());
        let long_ago = Some(Instant::now() - Streak::HAS_LASTED);
        let mut streak = Streak::default();
        let waits =
            [just_now, None, just_now, long_ago, None].map(|at| streak.next_wait(backoff, at).as_secs());
        assert_eq!(waits, [0, 1, 2, 0, 1]);
    }
}
