//! Counts the threads and tasks of all pools by the pools' names, so that each pool has metrics wherever it is made.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The daemon has about 20 names. A program that uses the library adds one for each type of plugin.
const MAX_NAMES: usize = 64;

static ALL: [OnceLock<Totals>; MAX_NAMES] = [const { OnceLock::new() }; MAX_NAMES];

#[derive(Default)]
pub struct Totals {
    pub name: String,
    pub threads: Count,
    pub running: Count,
    pub queued: Count,
}

impl Totals {
    /// Once all slots have a name, further names share the last slot.
    pub(super) fn of(name: &str) -> &'static Self {
        let fill = |slot: &'static OnceLock<Self>| {
            slot.get_or_init(|| Self { name: name.to_owned(), ..Self::default() })
        };
        ALL.iter().map(fill).find(|totals| totals.name == name).unwrap_or_else(|| fill(&ALL[MAX_NAMES - 1]))
    }

    pub fn all() -> impl Iterator<Item = &'static Self> {
        ALL.iter().map_while(OnceLock::get)
    }
}

#[derive(Default)]
pub struct Count(AtomicUsize);

/// It counts until it is dropped.
pub(super) struct One(&'static Count);

impl Count {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub(super) fn count_one(&'static self) -> One {
        self.0.fetch_add(1, Relaxed);
        One(self)
    }
}

impl Drop for One {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}
