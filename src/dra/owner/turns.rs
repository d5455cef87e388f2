//! Lets tasks take turns on claims: in order for each claim, and side by side otherwise.

use std::collections::HashSet;

use crate::base::threads::Cancel;
use crate::dra::ClaimKey;
use crate::dra::calls::Session;

pub struct Work {
    pub claims: Vec<ClaimKey>,
    /// A task that is cancelled before its turn is dropped.
    pub cancel: Cancel,
    pub work: Box<dyn FnOnce(&mut Session) + Send>,
}

#[derive(Default)]
pub struct Turns {
    waiting: Vec<Work>,
    busy: HashSet<ClaimKey>,
}

impl Turns {
    pub fn push(&mut self, work: Work) {
        self.waiting.push(work);
    }

    pub fn take_ready(&mut self) -> Vec<Work> {
        self.waiting.retain(|work| !work.cancel.is_cancelled());
        let mut taken = self.busy.clone();
        let is_ready =
            |work: &mut Work| work.claims.iter().filter(|claim| !taken.insert((*claim).clone())).count() == 0;
        let ready: Vec<_> = self.waiting.extract_if(.., is_ready).collect();
        self.busy.extend(ready.iter().flat_map(|work| work.claims.clone()));
        ready
    }

    pub fn end(&mut self, claims: &[ClaimKey]) {
        self.busy.retain(|claim| !claims.contains(claim));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claims(letters: &str) -> Vec<ClaimKey> {
        letters.chars().map(|letter| ClaimKey::parse(&letter.to_string()).unwrap()).collect()
    }

    #[test]
    fn a_task_waits_only_for_earlier_ones_with_its_claims() {
        let mut turns = Turns::default();
        for letters in ["a", "ab", "b", "c"] {
            turns.push(Work { claims: claims(letters), cancel: Cancel::never(), work: Box::new(|_| {}) });
        }
        for (ended, ready) in [("", &["a", "c"][..]), ("c", &[]), ("a", &["ab"]), ("ab", &["b"])] {
            turns.end(&claims(ended));
            let started: Vec<_> = turns.take_ready().into_iter().map(|work| work.claims).collect();
            assert_eq!(started, Vec::from_iter(ready.iter().map(|it| claims(it))), "after {ended:?}");
        }
    }
}
