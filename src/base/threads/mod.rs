//! Owner threads, and the pools, timers and back-off that they share.

mod backoff;
mod cancel;
mod panics;
mod pool;
mod pool_totals;
mod probe;
mod quota;
mod readiness;
mod timers;
mod turns;

use std::time::Duration;
use std::{io, thread};

use crossbeam_channel::{Sender, bounded};

pub use backoff::{Backoff, Streak};
pub use cancel::{Cancel, CancelOnDrop};
pub use panics::{catch_panic, exit_on_panic};
pub use pool::{Pool, TaskFailed};
pub use pool_totals::Totals as PoolTotals;
pub use probe::{PendingProbes, Probe};
pub use quota::{Quota, Share};
pub use readiness::{is_ready, when_ready};
pub use timers::{Timers, alarm, earliest};
pub use turns::Turns;

/// How long [`ask`] waits for an owner's answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(8);

/// Starts a thread that nobody joins.
pub fn spawn_named(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name(name.to_owned()).spawn(body).map(drop)
}

/// Sends a message, and drops it if the receiver has gone.
pub fn tell<T>(receiver: &Sender<T>, message: T) {
    note_hand_off(std::any::type_name::<T>());
    let _ = receiver.send(message);
}

/// With `RUST_LOG=hand-offs=trace`, the log has a line each time that one thread passes something to another.
pub fn note_hand_off(what: &str) {
    log::trace!(target: "hand-offs", "{} hands off {what}", thread::current().name().unwrap_or("a thread"));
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
    answer.recv_timeout(ANSWER_TIMEOUT).map_err(|_| NoAnswer(owner))
}
