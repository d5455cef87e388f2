//! Counts what a soak test has done, so that it cannot pass by doing nothing.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;

use super::clients::{Client, Round};

#[derive(Clone, Copy, Default)]
struct Count {
    tries: u64,
    successes: u64,
}

pub struct Tally(Mutex<BTreeMap<&'static str, Count>>);

impl Tally {
    /// It is complete once each of the clients' rounds has succeeded.
    pub fn of<M>(clients: &[Client<M>]) -> Self {
        let rounds = clients.iter().flat_map(|client| client.rounds);
        Self(Mutex::new(rounds.map(|round| (round.0, Count::default())).collect()))
    }

    pub fn count(&self, what: &'static str, has_succeeded: bool) {
        let mut counts = self.0.lock().unwrap();
        let count = counts.entry(what).or_default();
        count.tries += 1;
        count.successes += u64::from(has_succeeded);
    }

    /// Chooses the round that has been tried least, among those that have never succeeded if there are any.
    pub fn next_round<'a, M>(&self, rounds: &'a [Round<M>]) -> &'a Round<M> {
        let counts = self.0.lock().unwrap();
        let rank = |count: Count| (count.successes > 0, count.tries, fastrand::u8(..));
        rounds.iter().min_by_key(|round| rank(counts[round.0])).unwrap()
    }

    pub fn has(&self, what: &str) -> bool {
        self.0.lock().unwrap().get(what).is_some_and(|count| count.successes > 0)
    }

    pub fn is_complete(&self) -> bool {
        self.0.lock().unwrap().values().all(|count| count.successes > 0)
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (what, Count { tries, successes }) in self.0.lock().unwrap().iter() {
            write!(f, "\n{successes:8} of {tries:<6} {what}")?;
        }
        Ok(())
    }
}
