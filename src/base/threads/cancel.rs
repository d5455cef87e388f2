//! Lets an owner tell a task that it is no longer wanted.

use std::convert::Infallible;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, TryRecvError, bounded, never};

/// A task's view of whether it is still wanted.
#[derive(Clone, Debug)]
pub struct Cancel(Receiver<Infallible>);

/// The owner's side of a [`Cancel`].
#[derive(Debug)]
pub struct CancelOnDrop {
    _open: Sender<Infallible>,
}

impl Cancel {
    pub fn pair() -> (CancelOnDrop, Self) {
        let (open, closed) = bounded(0);
        (CancelOnDrop { _open: open }, Self(closed))
    }

    pub fn never() -> Self {
        Self(never())
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.try_recv() == Err(TryRecvError::Disconnected)
    }

    /// Sleeps for `duration` or until cancelled.
    pub fn sleep(&self, duration: Duration) {
        let _ = self.0.recv_timeout(duration);
    }

    /// Becomes ready in a `select!` once cancelled.
    pub fn signal(&self) -> &Receiver<Infallible> {
        &self.0
    }
}
