//! How a client waits. The daemon owes it progress only while there are no faults, and on a busy machine a storm may
//! leave no gap that is long enough. So the storm pauses for a client that has waited long.

use std::fmt::Debug;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::pause_up_to;
use crate::support::eventually;

const LONG: Duration = Duration::from_secs(5);

static STALLED_CLIENTS: AtomicUsize = AtomicUsize::new(0);

/// It counts among the stalled clients until it is dropped.
struct Stall;

impl Stall {
    fn begin() -> Self {
        STALLED_CLIENTS.fetch_add(1, SeqCst);
        Self
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        STALLED_CLIENTS.fetch_sub(1, SeqCst);
    }
}

pub fn is_a_client_stalled() -> bool {
    STALLED_CLIENTS.load(SeqCst) > 0
}

/// Like [`eventually`], with longer pauses, so that the clients that wait leave the processors to the others.
#[track_caller]
pub fn retry<T: Debug>(mut look: impl FnMut() -> T, holds: impl Fn(&T) -> bool) -> T {
    let began = Instant::now();
    while began.elapsed() < LONG {
        let seen = look();
        if holds(&seen) {
            return seen;
        }
        pause_up_to(200);
    }
    let _stall = Stall::begin();
    let pause_and_look = || {
        pause_up_to(200);
        look()
    };
    eventually(pause_and_look, holds)
}
