//! What the soak tests share: their course, the faults, and the rounds that any user can play.

pub mod clients;
pub mod devices;
pub mod dra;
mod drivers;
pub mod engine;
pub mod footprint;
pub mod jobs;
pub mod limits;
pub mod machine;
pub mod patience;
mod plugins;
mod requests;
mod tally;
pub mod volumes;

use std::time::{Duration, Instant};
use std::{env, thread};

use clients::Client;
use footprint::Footprint;
use patience::is_a_client_stalled;
use tally::Tally;

use crate::support::*;

/// How long the clients may go on without faults, for a round that has not succeeded yet.
const OVERTIME: Duration = Duration::from_secs(180);
const KILLS: &str = "kills of the daemon";

/// The faults that befall a machine of the type `M`.
pub trait Weather<M> {
    /// Starts or ends one fault.
    fn disturb(&mut self, machine: &M);

    /// Ends the faults that could keep a round from succeeding.
    fn mend(&mut self, machine: &M);

    /// Kills the daemon, and has another start. Returns whether there was one to kill.
    fn kill_daemon(&mut self, machine: &M) -> bool;

    fn await_daemon(&self, machine: &M);

    /// Ends every fault, waits until actual state equals desired, and checks that nothing is left over.
    fn settle(&mut self, machine: &M);

    fn footprint(&self, machine: &M) -> Footprint;

    /// What the daemon says about itself, for a test that has failed.
    fn report(&self, machine: &M) -> String;
}

pub fn pause_up_to(milliseconds: u64) {
    thread::sleep(Duration::from_millis(fastrand::u64(..milliseconds)));
}

/// Runs three storms, which together last for `NODEPLUG_SOAK_TIME`, or else for `usual_length`.
pub fn soak<M: Sync>(
    title: &str,
    usual_length: &str,
    machine: &M,
    weather: &mut impl Weather<M>,
    clients: &[Client<M>],
) {
    let length = env::var("NODEPLUG_SOAK_TIME").unwrap_or(usual_length.into());
    let length = humantime::parse_duration(&length).unwrap();
    let seed = env::var("NODEPLUG_SOAK_SEED").map_or(1, |seed| seed.parse().unwrap());
    fastrand::seed(seed);
    let title = format!("{title}, seed {seed}");
    let tally = Tally::of(clients);
    let mut storms = Storms { machine, weather, clients, tally: &tally, overrun: Duration::ZERO };
    let fresh = storms.settle();
    println!("{title}: a fresh daemon has {fresh}");

    storms.with_kills(length.mul_f32(0.4));
    // From here on one daemon lives, so that a leak adds up. First its bounded histories and caches fill.
    storms.without_kills(length.mul_f32(0.2), OVERTIME);
    assert!(tally.is_complete(), "{title}: a round has never succeeded:{tally}");
    let warm = storms.settle();
    println!("{title}: a warm daemon has {warm}");

    storms.without_kills(length.mul_f32(0.4), Duration::ZERO);
    storms.weather.settle(machine);
    let is_back = |now: &Footprint| now.has_handles_of(&fresh) && now.has_memory_of(&warm);
    let last = eventually(|| storms.weather.footprint(machine), is_back);
    println!("{title}: in the end it has {last}, after{tally}");
}

struct Storms<'a, M: 'static, W: Weather<M>> {
    machine: &'a M,
    weather: &'a mut W,
    clients: &'a [Client<M>],
    tally: &'a Tally,
    /// How long the clients' last rounds have gone on past the storms' ends. The next storms are that much shorter.
    overrun: Duration,
}

impl<M: Sync, W: Weather<M>> Storms<'_, M, W> {
    fn with_kills(&mut self, length: Duration) {
        let (machine, clients, tally) = (self.machine, self.clients, self.tally);
        let end = Instant::now() + length;
        let mut next_kill = Instant::now() + Duration::from_millis(fastrand::u64(500..1500));
        let goes_on = || Instant::now() < end || !tally.has(KILLS);
        let disturb = || {
            if !goes_on() {
                return self.weather.mend(machine);
            }
            self.disturb();
            if Instant::now() > next_kill && !is_a_client_stalled() {
                tally.count(KILLS, self.weather.kill_daemon(machine));
                next_kill = Instant::now() + Duration::from_millis(fastrand::u64(20..4000));
            }
        };
        clients::play(machine, clients, tally, true, goes_on, disturb);
        self.overrun += end.elapsed();
        self.weather.await_daemon(machine);
    }

    /// A short storm on a busy machine may let some round never succeed. That round gets `overtime`, with no faults.
    fn without_kills(&mut self, length: Duration, overtime: Duration) {
        let (machine, clients, tally) = (self.machine, self.clients, self.tally);
        let end = Instant::now() + length.saturating_sub(self.overrun);
        self.overrun = self.overrun.saturating_sub(length);
        let goes_on = || Instant::now() < if tally.is_complete() { end } else { end + overtime };
        let disturb = || if Instant::now() < end { self.disturb() } else { self.weather.mend(machine) };
        if goes_on() {
            clients::play(machine, clients, tally, false, goes_on, disturb);
            self.overrun += end.elapsed();
        }
    }

    fn disturb(&mut self) {
        if is_a_client_stalled() {
            self.weather.mend(self.machine);
        } else {
            self.weather.disturb(self.machine);
            self.tally.count("disturbances", true);
        }
    }

    fn settle(&mut self) -> Footprint {
        self.weather.settle(self.machine);
        self.weather.footprint(self.machine)
    }
}

impl<M, W: Weather<M>> Drop for Storms<'_, M, W> {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("--- the daemon's report:\n{}", self.weather.report(self.machine));
        }
    }
}
