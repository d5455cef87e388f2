//! The clients of the soak test. Any request may fail, but none may give a device that another has, or has left dirty.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;
use std::{fmt, fs};

use fastrand::Rng;

use crate::support::*;

const WAIT: Duration = Duration::from_millis(300);

#[derive(Default)]
pub struct Tally {
    pub disturbances: AtomicU64,
    pub kills: AtomicU64,
    grants: AtomicU64,
    commands: AtomicU64,
    claims: AtomicU64,
}

impl Tally {
    fn counts(&self) -> [u64; 5] {
        [&self.disturbances, &self.kills, &self.grants, &self.commands, &self.claims]
            .map(|it| it.load(SeqCst))
    }

    pub fn has_all(&self) -> bool {
        !self.counts().contains(&0)
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [disturbances, kills, grants, commands, claims] = self.counts();
        write!(
            f,
            "{disturbances} disturbances, {kills} kills, {grants} grants, {commands} commands and {claims} claims"
        )
    }
}

pub struct EndOnDrop<'a>(pub &'a AtomicBool);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// Returns whether it got what it asked for.
type Round = fn(&Host, &str, &mut Rng) -> bool;

pub fn start<'scope>(
    scope: &'scope Scope<'scope, '_>,
    host: &'scope Host,
    random: &mut Rng,
    is_over: &'scope AtomicBool,
    tally: &'scope Tally,
) -> Vec<ScopedJoinHandle<'scope, ()>> {
    let holders = [(hold_devices as Round, &tally.grants); 4];
    let others = [(run_command as Round, &tally.commands), (make_claim, &tally.claims)];
    let spawn = |(number, (round, successes)): (usize, (Round, &'scope AtomicU64))| {
        let mut random = random.fork();
        scope.spawn(move || {
            while !is_over.load(SeqCst) {
                // A new name each time, so that anything that is kept for a name shows as a leak.
                let name = format!("client{number}-{}", random.u32(..));
                successes.fetch_add(round(host, &name, &mut random).into(), SeqCst);
                thread::sleep(Duration::from_millis(random.u64(..100)));
            }
        })
    };
    holders.into_iter().chain(others).enumerate().map(spawn).collect()
}

fn hold_devices(host: &Host, name: &str, random: &mut Rng) -> bool {
    let count = random.u32(1..=2);
    let acquire = |wait| host.try_control()?.acquire(name, count, wait).ok();
    let held = acquire(WAIT);
    if let Some(held) = &held {
        for id in held {
            let mark = fs::File::create_new(host.scratch("dirty").join(id));
            assert!(mark.is_ok(), "{name} got {id}, which has another holder or was not wiped");
        }
        thread::sleep(Duration::from_millis(random.u64(..100)));
        let kept =
            eventually(|| host.cli(&["get", "grants", name, "-o", "json"]), |run| !run.stdout.is_empty());
        let kept: serde_json::Value = serde_json::from_str(&kept.stdout).unwrap();
        assert_eq!(ids(&kept["items"][0]), *held, "{name} has lost its devices");
    }
    // A request that failed may have been granted, just before the daemon died.
    eventually(
        || host.try_control().map(|control| control.release(name)),
        |done| matches!(done, Some(Ok(()))),
    );
    held.is_some()
}

/// Its grant ends with it, and not by a request.
fn run_command(host: &Host, name: &str, _: &mut Rng) -> bool {
    let script = format!("cd {:?} && set -C && : >dirty/$IDS || exit 99", host.scratch(""));
    let run = host.cli(&[
        "run",
        name,
        &gpus(1),
        "--device=example.com/null=1",
        "--wait=300ms",
        "--",
        "sh",
        "-c",
        &script,
    ]);
    assert!(matches!(run.code, Some(0 | 1)), "{run:?}");
    run.code == Some(0)
}

fn make_claim(host: &Host, name: &str, random: &mut Rng) -> bool {
    let is_applied = host.apply(&claim(name, "1Gi", "storageClassName: fast")).code == Some(0);
    thread::sleep(Duration::from_millis(random.u64(..200)));
    eventually(
        || host.cli(&["delete", "pvc", name]),
        |run| run.code == Some(0) || run.stderr.contains("there is no pvc"),
    );
    is_applied
}
