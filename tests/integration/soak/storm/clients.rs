//! The clients of a soak test. Each is a thread that plays its rounds, one after another, for as long as a storm lasts.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{process, thread};

use super::pause_up_to;
use super::tally::Tally;

/// What the tally calls it, and the function that plays it. That returns whether it got what it asked for, since any
/// request may fail in a storm. It panics if the daemon has broken a promise.
pub struct Round<M>(pub &'static str, pub fn(&Turn<M>) -> bool);

#[derive(Clone, Copy, Debug)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

pub struct Client<M: 'static> {
    /// Without one, it is the daemon's user.
    pub user: Option<User>,
    pub rounds: &'static [Round<M>],
}

/// What a round is played with.
pub struct Turn<'a, M> {
    pub machine: &'a M,
    pub user: Option<User>,
    /// For its grants and objects. It is new each time, so that anything that is kept for a name shows as a leak.
    pub name: String,
    pub daemon_may_die: bool,
}

/// Every turn's name begins with this, and none of another test program does.
pub fn name_prefix() -> String {
    format!("soak{}-", process::id())
}

struct EndOnDrop<'a>(&'a AtomicBool);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// Has the clients play while it repeats `disturb`. Once `goes_on` says no, each finishes its round. `disturb` is
/// repeated until all have, since a round may be waiting for it to end a fault.
pub fn play<M: Sync>(
    machine: &M,
    clients: &[Client<M>],
    tally: &Tally,
    daemon_may_die: bool,
    goes_on: impl Fn() -> bool,
    mut disturb: impl FnMut(),
) {
    let is_over = AtomicBool::new(false);
    let play_rounds = |client: &Client<M>, seed| {
        // A panic in one client ends the others.
        let _end = EndOnDrop(&is_over);
        fastrand::seed(seed);
        while !is_over.load(SeqCst) {
            let Round(what, round) = tally.next_round(client.rounds);
            let name = format!("{}{}", name_prefix(), fastrand::u32(..));
            let has_succeeded = round(&Turn { machine, user: client.user, name, daemon_may_die });
            tally.count(what, has_succeeded);
            pause_up_to(300);
        }
    };
    thread::scope(|scope| {
        let _end = EndOnDrop(&is_over);
        let start = |client| {
            let seed = fastrand::u64(..);
            scope.spawn(move || play_rounds(client, seed))
        };
        let threads = Vec::from_iter(clients.iter().map(start));
        while !threads.iter().all(|thread| thread.is_finished()) {
            if !goes_on() {
                is_over.store(true, SeqCst);
            }
            disturb();
            pause_up_to(200);
        }
    });
}
