//! An elastic pool: a task waits for a thread only when the pool is at its cap.
//!
//! Invariant: every task reports exactly once, even if it panics or no thread can be started for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};

use super::pool_totals::Totals;
use super::{catch_panic, spawn_named, tell};

const RETIRE_AFTER: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum TaskFailed {
    #[error("internal error: a task panicked; the log has the details")]
    Panicked,
    #[error("cannot start a thread: {0}; raise the limit on tasks, or lower --max-pool-threads")]
    NoThread(std::io::Error),
}

/// Runs the work when given `Ok`, and only reports the failure otherwise.
type Task = Box<dyn FnOnce(Result<(), TaskFailed>) + Send>;

/// The numbers of threads and of unfinished tasks. They share one atomic word, so that no thread retires while
/// a task depends on it.
#[derive(Default)]
struct Load(AtomicU64);

impl Load {
    const THREAD: u64 = 1 << 32;
    const TASK: u64 = 1;

    /// Applies `change` if `allowed(threads, tasks)` holds.
    fn change_if(&self, allowed: impl Fn(u64, u64) -> bool, change: impl Fn(u64) -> u64) -> bool {
        let update = |load| allowed(load / Self::THREAD, load % Self::THREAD).then(|| change(load));
        self.0.fetch_update(SeqCst, SeqCst, update).is_ok()
    }
}

#[derive(Clone)]
pub struct Pool {
    name: Arc<str>,
    max_threads: u32,
    load: Arc<Load>,
    totals: &'static Totals,
    submit: Sender<Task>,
    queue: Receiver<Task>,
}

impl Pool {
    pub fn new(name: &str, max_threads: u32) -> Self {
        let (submit, queue) = unbounded();
        // A thread's name cannot hold NUL.
        let name: Arc<str> = name.replace('\0', "").into();
        let totals = Totals::of(&name);
        Self { name, max_threads: max_threads.max(1), load: Arc::default(), totals, submit, queue }
    }

    /// How many tasks run or are queued.
    pub fn unfinished_tasks(&self) -> u64 {
        self.load.0.load(SeqCst) % Load::THREAD
    }

    /// Queues `work` without blocking, and hands its result to `report`.
    pub fn run<T>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
        report: impl FnOnce(Result<T, TaskFailed>) + Send + 'static,
    ) {
        let totals = self.totals;
        let queued = totals.queued.count_one();
        let task: Task = Box::new(move |started| {
            drop(queued);
            let _running = totals.running.count_one();
            report(started.and_then(|()| catch_panic(work)));
        });
        self.load.0.fetch_add(Load::TASK, SeqCst);
        tell(&self.submit, task);
        let short_of_threads = |threads, tasks| threads < tasks && threads < self.max_threads.into();
        if self.load.change_if(short_of_threads, |load| load + Load::THREAD) {
            self.start_thread();
        }
    }

    fn start_thread(&self) {
        let queue = self.queue.clone();
        let load = self.load.clone();
        let thread = self.totals.threads.count_one();
        let body = move || {
            work(&queue, &load);
            drop(thread);
        };
        if let Err(cause) = spawn_named(&self.name, body) {
            self.load.0.fetch_sub(Load::THREAD, SeqCst);
            if let Ok(task) = self.queue.try_recv() {
                self.load.0.fetch_sub(Load::TASK, SeqCst);
                task(Err(TaskFailed::NoThread(cause)));
            }
        }
    }
}

fn work(queue: &Receiver<Task>, load: &Load) {
    loop {
        match queue.recv_timeout(RETIRE_AFTER) {
            Ok(task) => {
                task(Ok(()));
                load.0.fetch_sub(Load::TASK, SeqCst);
            }
            Err(RecvTimeoutError::Timeout) => {
                if load.change_if(|threads, tasks| threads > tasks, |load| load - Load::THREAD) {
                    return;
                }
            }
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(20);

    #[test]
    fn grows_to_its_cap_and_queues_the_rest() {
        let pool = Pool::new("test", 3);
        let (started, starts) = unbounded();
        let (unblock, blocked) = unbounded::<()>();
        for task in 0..5 {
            let started = started.clone();
            let blocked = blocked.clone();
            pool.run(move || (tell(&started, task), blocked.recv()), drop);
        }
        let next = |count| (0..count).map(|_| starts.recv_timeout(PATIENCE).unwrap()).sum::<u32>();
        assert_eq!(next(3), 1 + 2);
        assert_eq!(pool.load.0.load(SeqCst), 3 * Load::THREAD + 5 * Load::TASK);
        drop(unblock);
        assert_eq!(next(2), 3 + 4);
    }

    #[test]
    fn a_panic_fails_only_its_task() {
        let pool = Pool::new("test", 1);
        let (report, results) = unbounded();
        for divisor in [0, 2] {
            let report = report.clone();
            pool.run(move || 6 / divisor, move |result| tell(&report, result));
        }
        assert!(matches!(results.recv_timeout(PATIENCE), Ok(Err(TaskFailed::Panicked))));
        assert!(matches!(results.recv_timeout(PATIENCE), Ok(Ok(3))));
    }
}
