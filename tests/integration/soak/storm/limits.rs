//! No user ever has more than `--limit` allows. Give these rounds to two clients of one user, so that they race.

use std::collections::HashMap;
use std::sync::Mutex;

use super::clients::{Round, Turn};
use super::machine::Machine;
use super::{dra, pause_up_to};
use crate::support::*;

pub const ROUNDS: &[Round<Machine>] = &[
    Round("refusals at the limit on devices", pass_device_limit),
    Round("refusals at the limit on storage", pass_storage_limit),
];

pub const RESOURCE: &str = "example.com/limited";
const MAX_DEVICES: usize = 3;
/// The other rounds' small claims always fit beside one of these, and a second of these never does.
const LARGE: &str = "600Gi";

pub fn flags() -> Vec<String> {
    let devices = format!("device={RESOURCE}={MAX_DEVICES},device={}={}", dra::CLASS, dra::MAX_DEVICES);
    vec![format!("--limit=everyone,{devices},storage=1Ti")]
}

/// What the clients know that they hold. A client enters a thing after it has got it, and takes it out before it gives
/// it back. So the daemon has handed out at least this much.
#[derive(Default)]
pub struct Ledger(Mutex<HashMap<String, usize>>);

/// It is taken out when it is dropped.
pub struct Entry<'a> {
    ledger: &'a Ledger,
    what: String,
    amount: usize,
}

impl Ledger {
    #[track_caller]
    pub fn enter(&self, what: String, amount: usize, limit: usize) -> Entry<'_> {
        let total =
            *self.0.lock().unwrap().entry(what.clone()).and_modify(|it| *it += amount).or_insert(amount);
        assert!(total <= limit, "{what}: {total} are held, and the limit is {limit}");
        Entry { ledger: self, what, amount }
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        *self.ledger.0.lock().unwrap().get_mut(&self.what).unwrap() -= self.amount;
    }
}

fn pass_device_limit(turn: &Turn<Machine>) -> bool {
    let count = fastrand::usize(1..=MAX_DEVICES);
    let more = format!("{}-more", turn.name);
    let is_refused = turn.acquire(&turn.name, &[&format!("--device={RESOURCE}={count}")]).is_some_and(|_| {
        let _held = turn.machine.ledger.enter(format!("devices of {:?}", turn.user), count, MAX_DEVICES);
        let refusal =
            turn.cli(&["acquire", &more, &format!("--device={RESOURCE}={}", MAX_DEVICES + 1 - count)]);
        assert_eq!(refusal.code, Some(1), "{more} has passed the limit");
        pause_up_to(200);
        refusal.stderr.contains("limit")
    });
    turn.release(&turn.name);
    is_refused
}

fn pass_storage_limit(turn: &Turn<Machine>) -> bool {
    let apply = |name: &str| turn.try_apply(&claim(name, LARGE, "storageClassName: fast"));
    let is_refused = apply(&turn.name).code == Some(0) && {
        let _held = turn.machine.ledger.enter(format!("large claims of {:?}", turn.user), 1, 1);
        let refusal = apply(&format!("{}-more", turn.name));
        assert_eq!(refusal.code, Some(1), "{}-more has passed the limit", turn.name);
        pause_up_to(200);
        refusal.stderr.contains("limit of storage")
    };
    turn.delete("pvc", &turn.name);
    is_refused
}
