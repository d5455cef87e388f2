//! Says which keys need work, and when. A key whose work has failed waits for a back-off, which grows with each
//! failure.
//!
//! Invariants: a key is never due while its work is running, and a change during that work is not lost.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use crate::base::threads::{Backoff, earliest};

/// Why the latest attempt failed, and when to make the next.
#[derive(Clone, Debug)]
pub struct Fault<Error> {
    pub error: Error,
    /// How many attempts in a row have failed.
    pub failures: u32,
    pub retry_at: Instant,
}

impl<Error: PartialEq> Fault<Error> {
    /// Counts a failure in `slot`. Returns true unless the error only repeats the one before.
    pub fn record(slot: &mut Option<Self>, error: Error, backoff: Backoff, now: Instant) -> bool {
        let earlier = slot.take();
        let is_new = earlier.as_ref().is_none_or(|earlier| earlier.error != error);
        let failures = earlier.map_or(1, |earlier| earlier.failures.saturating_add(1));
        *slot = Some(Self { error, failures, retry_at: now + backoff.after(failures) });
        is_new
    }

    pub fn is_resting(&self, now: Instant) -> bool {
        now < self.retry_at
    }
}

struct Item<Error> {
    /// When a change has asked for work.
    wanted_at: Option<Instant>,
    /// The latest work has failed, and no retry has been taken from the queue since.
    needs_retry: bool,
    is_running: bool,
    /// The key was hastened after its latest work began, so a failure of that work is retried without a back-off.
    is_outdated: bool,
    fault: Option<Fault<Error>>,
}

impl<Error> Item<Error> {
    const IDLE: Self =
        Self { wanted_at: None, needs_retry: false, is_running: false, is_outdated: false, fault: None };

    fn next_turn(&self) -> Option<Instant> {
        match &self.fault {
            _ if self.is_running => None,
            Some(fault) if self.needs_retry => Some(fault.retry_at),
            Some(fault) => self.wanted_at.map(|wanted_at| wanted_at.max(fault.retry_at)),
            None => self.wanted_at,
        }
    }

    fn unschedule(&mut self) {
        self.wanted_at = None;
        self.needs_retry = false;
        self.is_outdated = false;
    }
}

pub struct WorkQueue<Key, Error> {
    backoff: Backoff,
    /// Holds only the keys that are due, running or failing.
    items: BTreeMap<Key, Item<Error>>,
    /// The next turn of each item that has one.
    turns: BTreeSet<(Instant, Key)>,
}

impl<Key: Clone + Ord, Error: PartialEq> WorkQueue<Key, Error> {
    pub fn new(backoff: Backoff) -> Self {
        Self { backoff, items: BTreeMap::new(), turns: BTreeSet::new() }
    }

    /// Makes the key due at `when` at the latest. A key that is in its back-off waits for the end of that first.
    pub fn add(&mut self, key: Key, when: Instant) {
        self.change(key, |item| item.wanted_at = earliest(item.wanted_at, Some(when)));
    }

    /// Makes the key due at once, since the cause of its failure may have gone.
    pub fn hasten(&mut self, key: Key, now: Instant) {
        self.change(key, |item| {
            item.wanted_at = earliest(item.wanted_at, Some(now));
            item.is_outdated = item.is_running;
            if let Some(fault) = &mut item.fault {
                fault.retry_at = now;
            }
        });
    }

    /// Takes the key out of the queue. Its fault stays.
    pub fn unschedule(&mut self, key: Key) {
        self.change(key, Item::unschedule);
    }

    /// Takes the keys that are due out of the queue, and returns them sorted.
    pub fn take_due(&mut self, now: Instant) -> Vec<Key> {
        let due = self.turns.iter().take_while(|(when, _)| *when <= now);
        let mut keys: Vec<_> = due.map(|(_, key)| key.clone()).collect();
        keys.sort();
        for key in &keys {
            self.unschedule(key.clone());
        }
        keys
    }

    pub fn start(&mut self, key: Key) {
        self.change(key, |item| {
            item.unschedule();
            item.is_running = true;
        });
    }

    /// The work has ended. Follow this with [`Self::succeed`] or [`Self::fail`].
    pub fn finish(&mut self, key: Key) {
        self.change(key, |item| item.is_running = false);
    }

    /// Forgets the key's failures, and returns the latest.
    pub fn succeed(&mut self, key: Key) -> Option<Fault<Error>> {
        self.change(key, |item| {
            item.needs_retry = false;
            item.fault.take()
        })
    }

    /// Schedules a retry. Returns true unless the error only repeats the one before.
    pub fn fail(&mut self, key: Key, error: Error, now: Instant) -> bool {
        let backoff = self.backoff;
        self.change(key, |item| {
            let is_new = Fault::record(&mut item.fault, error, backoff, now);
            if let Some(fault) = item.fault.as_mut().filter(|_| item.is_outdated) {
                fault.retry_at = now;
            }
            item.needs_retry = true;
            is_new
        })
    }

    /// Puts back the fault that [`Self::succeed`] returned, if the work's result could not be kept. It
    /// schedules nothing.
    pub fn restore_fault(&mut self, key: Key, fault: Option<Fault<Error>>) {
        self.change(key, |item| item.fault = item.fault.take().or(fault));
    }

    pub fn has_due(&self, now: Instant) -> bool {
        self.next_due().is_some_and(|due| due <= now)
    }

    /// When the first key is due.
    pub fn next_due(&self) -> Option<Instant> {
        self.turns.first().map(|(when, _)| *when)
    }

    /// When the key is due. It is `None` while the key's work is running, or if the key needs no work.
    pub fn due_at(&self, key: &Key) -> Option<Instant> {
        self.items.get(key)?.next_turn()
    }

    pub fn is_running(&self, key: &Key) -> bool {
        self.items.get(key).is_some_and(|item| item.is_running)
    }

    pub fn fault(&self, key: &Key) -> Option<&Fault<Error>> {
        self.items.get(key)?.fault.as_ref()
    }

    pub fn errors(&self) -> impl Iterator<Item = (&Key, &Error)> {
        self.items.iter().filter_map(|(key, item)| Some((key, &item.fault.as_ref()?.error)))
    }

    /// The keys that are due, running or failing.
    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.items.keys()
    }

    /// Edits one item. Every change goes through this method, which keeps `turns` consistent with `items`.
    fn change<T>(&mut self, key: Key, edit: impl FnOnce(&mut Item<Error>) -> T) -> T {
        let mut item = self.items.remove(&key).unwrap_or(Item::IDLE);
        if let Some(when) = item.next_turn() {
            self.turns.remove(&(when, key.clone()));
        }
        let result = edit(&mut item);
        if let Some(when) = item.next_turn() {
            self.turns.insert((when, key.clone()));
        }
        if item.wanted_at.is_some() || item.is_running || item.fault.is_some() {
            self.items.insert(key, item);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Each step takes a second. Returns the seconds until the key is due, counted from the last step.
    fn wait_after(steps: &str) -> Option<u64> {
        let backoff = Backoff { first: Duration::from_secs(100), longest: Duration::from_secs(400) };
        let mut queue = WorkQueue::new(backoff);
        let mut now = Instant::now();
        for step in steps.split(' ') {
            now += Duration::from_secs(1);
            match step {
                "add" => queue.add((), now),
                "hasten" => queue.hasten((), now),
                "take" => assert_eq!(queue.take_due(now).len(), 1, "{steps}"),
                "start" => queue.start(()),
                "succeed" => {
                    queue.finish(());
                    queue.succeed(());
                }
                "fail" => {
                    queue.finish(());
                    queue.fail((), "error", now);
                }
                "rest" => now += backoff.longest,
                _ => panic!("no step {step}"),
            }
        }
        assert_eq!(queue.next_due(), queue.due_at(&()));
        queue.next_due().map(|due| due.saturating_duration_since(now).as_secs())
    }

    #[test]
    fn histories_of_one_key() {
        for (steps, wait) in [
            ("add add", Some(0)),
            ("add take", None),
            ("start add", None),
            ("start add succeed", Some(0)),
            ("start succeed", None),
            ("start fail", Some(100)),
            ("start fail add", Some(99)),
            ("start fail hasten", Some(0)),
            ("start add fail", Some(100)),
            ("start hasten fail", Some(0)),
            ("start hasten fail take fail", Some(200)),
            ("fail fail fail fail", Some(400)),
            ("fail fail succeed fail", Some(100)),
            ("fail succeed", None),
            ("fail rest take start add succeed", Some(0)),
            ("fail start add succeed", Some(0)),
            ("fail hasten succeed", Some(0)),
            ("fail start hasten succeed", Some(0)),
        ] {
            assert_eq!(wait_after(steps), wait, "{steps}");
        }
    }

    #[test]
    fn only_a_new_error_is_news_and_a_success_leaves_nothing() {
        let mut queue = WorkQueue::new(Backoff::fixed(Duration::from_secs(1)));
        let now = Instant::now();
        let news = ["a", "a", "b"].map(|error| queue.fail(1, error, now));
        assert_eq!(news, [true, false, true]);
        queue.succeed(1);
        assert_eq!(queue.keys().count(), 0);
    }
}
