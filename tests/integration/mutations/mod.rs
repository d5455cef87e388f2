//! Sends valid requests with a few random changes to each socket whose protocol we parse ourselves.
//!
//! With `NODEPLUG_FUZZ=N`, each test sends N times as many, from a random seed. It prints the seed, which
//! `NODEPLUG_FUZZ_SEED` repeats.

mod api;
mod engines;
mod mutator;

pub use mutator::Mutator;

use crate::support::*;

/// A panic in a task does not end the daemon, so only its log shows one.
#[track_caller]
pub fn assert_unharmed(host: &Host) {
    assert!(!host.daemon().output().contains("panicked"), "the daemon has panicked");
    host.text(&["status"]);
}

/// Fails if the changes are so rough that all requests are refused, or so slight that none is.
#[track_caller]
pub fn assert_mixed(were_accepted: &[bool]) {
    let accepted = were_accepted.iter().filter(|it| **it).count();
    let all = were_accepted.len();
    assert!((all / 20..all - all / 20).contains(&accepted), "{accepted} of {all} were accepted");
}
