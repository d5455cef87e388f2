//! Owner threads, and the pools, timers and back-off that they share.

mod backoff;
mod cancel;
mod pool;
mod probe;
mod quota;
mod readiness;
mod timers;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use std::{io, process, thread};

use crossbeam_channel::{Sender, bounded};

pub use backoff::{Backoff, Fault, Streak};
pub use cancel::{Cancel, CancelOnDrop};
pub use pool::{JobFailed, Pool, PoolLoad};
pub use probe::{Probe, RollCall};
pub use quota::{Quota, Share};
pub use readiness::{is_ready, when_ready};
pub use timers::{Timers, earliest};

/// Starts a thread that owns some state. The state dies with it, so a panic ends the process.
pub fn spawn_owner(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let guarded = || {
        if catch_unwind(AssertUnwindSafe(body)).is_err() {
            process::exit(1);
        }
    };
    thread::Builder::new().name(name.to_owned()).spawn(guarded).map(drop)
}

/// Sends a message that matters only while its receiver is there.
pub fn tell<T>(receiver: &Sender<T>, message: T) {
    let _ = receiver.send(message);
}

#[derive(Debug, thiserror::Error)]
#[error("the daemon's {0} thread does not answer; if this lasts, restart the daemon")]
pub struct NoAnswer(&'static str);

/// Sends an owner a question that carries its reply channel, and waits for the answer.
pub fn ask<M, T>(
    owner: &'static str,
    inbox: &Sender<M>,
    question: impl FnOnce(Sender<T>) -> M,
) -> Result<T, NoAnswer> {
    let (reply, answer) = bounded(1);
    tell(inbox, question(reply));
    answer.recv_timeout(Duration::from_secs(8)).map_err(|_| NoAnswer(owner))
}
