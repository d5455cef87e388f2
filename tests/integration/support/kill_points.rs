//! Finds the moments at which tests kill the daemon, so that the kills fall inside its steps on any machine.

use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use notify::{Event, RecommendedWatcher, RecursiveMode, Watcher};

use super::{Host, PATIENCE};

/// The daemon's accesses to the files in some of its directories.
pub struct Touches {
    seen: Receiver<notify::Result<Event>>,
    _watcher: RecommendedWatcher,
}

impl Touches {
    pub fn watch(host: &Host, dirs: &[&str]) -> Self {
        let (touched, seen) = channel();
        let mut watcher = notify::recommended_watcher(touched).unwrap();
        for dir in dirs {
            watcher.watch(&host.scratch(dir), RecursiveMode::NonRecursive).unwrap();
        }
        Self { seen, _watcher: watcher }
    }

    /// Waits for this many more, and returns whether they have come.
    #[must_use]
    pub fn reach(&self, count: u32) -> bool {
        (0..count).all(|_| self.seen.recv_timeout(PATIENCE).is_ok())
    }
}

/// Returns whether the condition has come to hold. It does not sleep, which could take it past the next step.
#[must_use]
pub fn spin_until(mut holds: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        if holds() {
            return true;
        }
        std::thread::yield_now();
    }
    false
}

pub fn spin_for(microseconds: u64) {
    let moment = Instant::now() + Duration::from_micros(microseconds);
    while Instant::now() < moment {}
}
