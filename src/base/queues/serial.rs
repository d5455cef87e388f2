//! Runs the tasks that share a key in order, and other tasks in parallel.
//!
//! Invariant: a key belongs to at most one task that has started and not finished.

use std::collections::HashSet;
use std::hash::Hash;

pub struct SerialQueue<Key, Task> {
    /// In order of arrival. A task may need several keys at once.
    waiting: Vec<(Vec<Key>, Task)>,
    busy: HashSet<Key>,
}

impl<Key, Task> Default for SerialQueue<Key, Task> {
    fn default() -> Self {
        Self { waiting: Vec::new(), busy: HashSet::new() }
    }
}

impl<Key: Clone + Eq + Hash, Task> SerialQueue<Key, Task> {
    pub fn push(&mut self, keys: Vec<Key>, task: Task) {
        self.waiting.push((keys, task));
    }

    /// Drops the waiting tasks that are no longer wanted.
    pub fn retain(&mut self, is_wanted: impl Fn(&Task) -> bool) {
        self.waiting.retain(|(_, task)| is_wanted(task));
    }

    /// Returns the tasks whose turn has come. Their keys are busy until [`Self::finish`].
    pub fn start_ready(&mut self) -> Vec<(Vec<Key>, Task)> {
        // A waiting task also holds back the later tasks that share any of its keys, so that they cannot starve it.
        let mut awaited = HashSet::new();
        let is_ready = |(keys, _): &mut (Vec<Key>, Task)| {
            let is_ready = keys.iter().all(|key| !self.busy.contains(key) && !awaited.contains(key));
            let taken = if is_ready { &mut self.busy } else { &mut awaited };
            taken.extend(keys.iter().cloned());
            is_ready
        };
        self.waiting.extract_if(.., is_ready).collect()
    }

    pub fn is_busy(&self, key: &Key) -> bool {
        self.busy.contains(key)
    }

    pub fn finish(&mut self, keys: &[Key]) {
        for key in keys {
            self.busy.remove(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn started(queue: &mut SerialQueue<char, &'static str>) -> Vec<&'static str> {
        queue.start_ready().into_iter().map(|(_, task)| task).collect()
    }

    fn queue_of(tasks: &[&'static str]) -> SerialQueue<char, &'static str> {
        let mut queue = SerialQueue::default();
        for task in tasks {
            queue.push(task.chars().collect(), *task);
        }
        queue
    }

    #[test]
    fn a_task_waits_only_for_earlier_ones_with_its_keys() {
        let mut queue = queue_of(&["a", "ab", "b", "c"]);
        for (finished, ready) in [("", &["a", "c"][..]), ("c", &[]), ("a", &["ab"]), ("ab", &["b"])] {
            queue.finish(&Vec::from_iter(finished.chars()));
            assert_eq!(started(&mut queue), ready, "after {finished:?}");
        }
    }

    #[test]
    fn a_task_that_is_dropped_gives_up_its_place() {
        let mut queue = queue_of(&["a", "ab", "b"]);
        assert_eq!(started(&mut queue), ["a"]);
        queue.retain(|task| *task != "ab");
        assert_eq!(started(&mut queue), ["b"]);
    }
}
