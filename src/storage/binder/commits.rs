//! The bind queue: a worker thread that makes the binder's changes durable, in order.

use std::io;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use super::{Backing, Change};
use crate::base::threads::{Backoff, Cancel, CancelOnDrop, spawn_named, tell};

/// These are enough attempts to outlast a brief lock. The caller reports a fault that lasts longer.
const ATTEMPTS: u32 = 3;
const RETRIES: Backoff = Backoff { first: Duration::from_millis(25), longest: Duration::from_millis(100) };

pub struct BindQueue {
    batches: Sender<Vec<Change>>,
    open: CancelOnDrop,
    worker_ended: Receiver<()>,
}

impl BindQueue {
    /// `report` gets the outcome of each batch.
    pub fn start(backing: impl Backing, report: impl Fn(Result<()>) + Send + 'static) -> io::Result<Self> {
        let (batches, queued) = unbounded::<Vec<Change>>();
        let (open, closed) = Cancel::pair();
        let (ended, worker_ended) = bounded(1);
        spawn_named("bind-queue", move || {
            for batch in queued {
                report(commit(&backing, &batch, &closed));
            }
            tell(&ended, ());
        })?;
        Ok(Self { batches, open, worker_ended })
    }

    pub fn push(&self, batch: Vec<Change>) {
        tell(&self.batches, batch);
    }

    /// Returns once every batch has had an attempt.
    pub fn shut_down(self) {
        drop(self.batches);
        drop(self.open);
        let _ = self.worker_ended.recv();
    }
}

fn commit(backing: &impl Backing, batch: &[Change], closed: &Cancel) -> Result<()> {
    let mut retries = 1..ATTEMPTS;
    RETRIES.retry(closed, || backing.commit(batch), |_| retries.next().is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each commit takes the next outcome.
    impl Backing for Receiver<bool> {
        fn commit(&self, _: &[Change]) -> anyhow::Result<()> {
            if self.recv()? { Ok(()) } else { anyhow::bail!("locked") }
        }
    }

    #[test]
    fn a_batch_is_retried_and_a_shutdown_drains_the_queue() {
        let (outcomes, backing) = unbounded();
        let (report, reports) = unbounded();
        let queue = BindQueue::start(backing, move |outcome| {
            tell(&report, outcome.map_err(|error| error.to_string()))
        })
        .unwrap();
        for outcome in [false, false, true, false, false, false] {
            tell(&outcomes, outcome);
        }
        for _ in 0..4 {
            queue.push(Vec::new());
        }
        assert_eq!([reports.recv(), reports.recv()], [Ok(Ok(())), Ok(Err("locked".to_owned()))]);

        for outcome in [true, true] {
            tell(&outcomes, outcome);
        }
        queue.shut_down();
        assert_eq!(reports.try_iter().collect::<Vec<_>>(), [Ok(()), Ok(())]);
    }
}
