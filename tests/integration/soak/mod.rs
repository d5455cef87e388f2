//! The soak test that needs no root. `packaging/dev soak` runs it for longer, or with another seed.

mod storm;

use storm::clients::Client;
use storm::machine::Machine;
use storm::{devices, dra, engine, jobs, limits, volumes};

use crate::support::*;

#[test]
fn the_daemon_comes_through_a_storm_whole_and_no_larger() {
    let (machine, mut programs) = Machine::start(Host::stopped(&[]), &[], Traits::default());
    let racing = [devices::ROUNDS, jobs::ROUNDS, limits::ROUNDS, dra::ROUNDS];
    let rounds = [&racing[..], &racing, &[volumes::ROUNDS, engine::ROUNDS]].concat();
    let clients = Vec::from_iter(rounds.into_iter().map(|rounds| Client { user: None, rounds }));
    storm::soak("one user", "18s", &machine, &mut programs, &clients);
}
