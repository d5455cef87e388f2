//! Reminders for an owner thread.

use std::collections::BTreeMap;
use std::time::Instant;

use crossbeam_channel::{Receiver, at, never};

/// An owner's reminders, so that it sleeps until one is due instead of ticking.
pub struct Timers<T>(BTreeMap<Instant, Vec<T>>);

impl<T> Default for Timers<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Timers<T> {
    pub fn set(&mut self, when: Instant, reminder: T) {
        self.0.entry(when).or_default().push(reminder);
    }

    /// Becomes ready in a `select!` when the earliest reminder is due.
    pub fn alarm(&self) -> Receiver<Instant> {
        alarm(self.next_due())
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.0.keys().next().copied()
    }

    pub fn take_due(&mut self) -> Vec<T> {
        let later = self.0.split_off(&Instant::now());
        std::mem::replace(&mut self.0, later).into_values().flatten().collect()
    }
}

/// Becomes ready in a `select!` at this time. `None` stands for never.
pub fn alarm(when: Option<Instant>) -> Receiver<Instant> {
    when.map_or_else(never, at)
}

/// Returns the earlier of two times. `None` stands for never.
pub fn earliest<T: Ord>(one: Option<T>, other: Option<T>) -> Option<T> {
    one.into_iter().chain(other).min()
}
