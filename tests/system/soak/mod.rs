//! The soak tests that need root. `packaging/dev soak` runs them for longer, or with another seed.

mod installs;
mod members;
mod mounts;
#[allow(dead_code, reason = "the soak test without root plays the other rounds")]
#[path = "../../integration/soak/storm/mod.rs"]
mod storm;

use storm::clients::{Client, User};
use storm::machine::Machine;
use storm::{devices, dra, jobs, limits, volumes};

use crate::machine::{NOBODY, open_host};
use crate::support::*;

const ALICE: User = User { uid: 60_001, gid: NOBODY };
const BOB: User = User { uid: 60_002, gid: NOBODY };
/// This one misbehaves.
const MALLORY: User = User { uid: 60_003, gid: NOBODY };

#[test]
fn members_and_their_mounts_come_through_a_storm_that_one_of_them_adds_to() {
    let flags = [&*format!("--control-group={NOBODY}"), "--group-namespaces=default"];
    let traits = Traits { mounts: true, ..Traits::default() };
    let (machine, mut programs) = Machine::start(open_host(), &flags, traits);
    let clients = [
        (None, devices::ROUNDS),
        (None, mounts::ENGINES_ROUNDS),
        (Some(ALICE), jobs::ROUNDS),
        (Some(ALICE), mounts::ROUNDS),
        (Some(ALICE), members::VICTIMS_ROUNDS),
        (Some(BOB), volumes::ROUNDS),
        (Some(BOB), dra::ROUNDS),
        (Some(BOB), limits::ROUNDS),
        (Some(BOB), limits::ROUNDS),
        (Some(MALLORY), members::BAD_ROUNDS),
    ];
    let clients = clients.map(|(user, rounds)| Client { user, rounds });
    storm::soak("members", "18s", &machine, &mut programs, &clients);
}
