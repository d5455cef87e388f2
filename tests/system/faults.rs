//! A whole life cycle, with one mishap at one call: every call, and every mishap.

use std::collections::BTreeSet;
use std::fs;

use nodeplug::rpc::Code;

use crate::machine::{DATA, FAST, host_path, is_clean, mounting_host};
use crate::support::*;

const CALLS: [&str; 10] = [
    "CreateVolume",
    "ControllerPublishVolume",
    "NodeStageVolume",
    "NodePublishVolume",
    "ControllerExpandVolume",
    "NodeExpandVolume",
    "NodeUnpublishVolume",
    "NodeUnstageVolume",
    "ControllerUnpublishVolume",
    "DeleteVolume",
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mishap {
    Failure(Code),
    Timeout,
    DaemonKilled,
    DriverKilled,
}

struct Trial {
    driver: Driver,
    host: Host,
    call: &'static str,
    moment: Moment,
    mishap: Mishap,
    has_struck: bool,
}

impl Trial {
    /// Runs the command, which leads to `calls`. What comes of it is for the caller to check.
    fn step(&mut self, calls: &[&str], command: &[&str]) {
        if !calls.contains(&self.call) {
            self.host.cli(command);
            return;
        }
        let fault = if let Mishap::Failure(code) = self.mishap { Fault::Fail(code) } else { Fault::Hang };
        self.driver.upset(self.call, self.moment, fault);
        let (overlaps, mut client) = (self.driver.overlaps(), self.host.spawn(command));
        self.driver.await_faults(1);
        match self.mishap {
            Mishap::DaemonKilled => self.host.start(),
            Mishap::DriverKilled => {
                self.driver.kill();
                self.driver.start();
            }
            Mishap::Failure(_) | Mishap::Timeout => {}
        }
        // The daemon comes back to the volume while the driver is still at the first call.
        if matches!(self.mishap, Mishap::Timeout | Mishap::DaemonKilled) {
            until(|| self.driver.overlaps() > overlaps);
        }
        self.driver.mend();
        client.exit_code();
        self.has_struck = true;
    }

    fn apply(&mut self, calls: &[&str], size: &str) {
        let file = self.host.scratch("claim.yaml");
        fs::write(&file, claim("data", size, FAST)).unwrap();
        self.step(calls, &["apply", "-f", file.to_str().unwrap()]);
    }

    fn mount(&self) -> std::path::PathBuf {
        host_path(&self.host.json(&["acquire", "db", DATA, "--wait=30s"])).join("file")
    }

    fn go_through_the_life_cycle(&mut self) {
        self.host.text(&["delete", "pvc", "data"]);
        self.apply(&CALLS[..1], "1Gi");
        let stored = self.driver.storage(&self.host.bound("data")).join("file");
        assert_eq!((self.driver.volumes().len(), self.host.get("pv").len()), (1, 1));
        fs::write(self.mount(), "text").unwrap();
        self.step(&[], &["release", "db"]);
        is_clean(&self.host, &self.driver);

        self.step(&CALLS[1..4], &["acquire", "db", DATA]);
        let grants =
            eventually(|| self.host.get("grants"), |all| all.iter().all(|it| it["state"] == "Ready"));
        match grants.first() {
            Some(grant) => assert!(host_path(grant).join("file").exists()),
            None => is_clean(&self.host, &self.driver),
        }
        assert_eq!(fs::read_to_string(self.mount()).unwrap(), "text");

        self.apply(&CALLS[4..6], "2Gi");
        eventually(
            || self.host.object("pvc", "data"),
            |claim| claim["status"]["capacity"]["storage"] == "2Gi",
        );
        assert_eq!(self.driver.volumes()[0].node_bytes, 2 << 30);

        self.step(&CALLS[6..9], &["release", "db"]);
        is_clean(&self.host, &self.driver);
        assert_eq!(fs::read_to_string(stored).unwrap(), "text");

        self.step(&CALLS[9..], &["delete", "pvc", "data"]);
        eventually(|| self.host.get("pv"), Vec::is_empty);
        assert!(self.driver.volumes().is_empty() && self.has_struck);
    }
}

fn strike_every_call(mishap: Mishap) {
    for (call, moment) in CALLS.into_iter().flat_map(|call| [(call, Moment::Before), (call, Moment::After)]) {
        println!("{mishap:?} {moment:?} {call}");
        let timeout = if mishap == Mishap::Timeout { "--csi-timeout=500ms" } else { "" };
        let (host, driver) = mounting_host(&[timeout], Traits::default());
        Trial { driver, host, call, moment, mishap, has_struck: false }.go_through_the_life_cycle();
    }
}

#[test]
fn each_call_fails_for_good() {
    strike_every_call(Mishap::Failure(Code::INTERNAL));
}

#[test]
fn each_call_fails_in_a_way_that_leaves_its_outcome_open() {
    strike_every_call(Mishap::Failure(Code::UNAVAILABLE));
}

#[test]
fn each_call_hangs_past_its_deadline() {
    strike_every_call(Mishap::Timeout);
}

#[test]
fn the_daemon_is_killed_in_each_call() {
    strike_every_call(Mishap::DaemonKilled);
}

#[test]
fn the_driver_is_killed_in_each_call() {
    strike_every_call(Mishap::DriverKilled);
}

/// A kill point is the first write to the store, or the arrival of one of the three calls, and a moment after that.
#[test]
fn the_daemon_is_killed_between_calls() {
    let (mut host, driver) = mounting_host(&[], Traits::default());
    let stored = driver.storage(&host.bound("data")).join("file");
    fs::write(&stored, "text").unwrap();
    let mut random = fastrand::Rng::with_seed(5);
    let mut points_reached = BTreeSet::new();
    for round in 0..60 {
        let is_held = !host.get("grants").is_empty();
        let point = random.usize(..=3);
        let touches = Touches::watch(&host, &["state"]);
        driver.calls();
        let client = host.spawn(if is_held { &["release", "db"] } else { &["acquire", "db", DATA] });
        let mut calls = 0;
        let has_enough_calls = || {
            calls += driver.calls().split_whitespace().count();
            calls >= point
        };
        let is_reached = if point == 0 { touches.reach(1) } else { spin_until(has_enough_calls) };
        spin_for(random.u64(..1500));
        drop((host.daemon.take(), client));
        assert!(is_reached, "round {round} has not come to its kill point");
        points_reached.insert((is_held, point));

        host.start();
        host.serves(&host.registry("csi"));
        let grants = eventually(|| host.get("grants"), |all| all.iter().all(|it| it["state"] == "Ready"));
        match grants.first() {
            Some(grant) => assert!(host_path(grant).join("file").exists(), "round {round}"),
            None => is_clean(&host, &driver),
        }
        // Most kills undo an acquire, and half of the rounds are to kill a release.
        if !is_held {
            host.text(&["acquire", "db", DATA, "--wait=30s"]);
        }
    }
    assert_eq!(
        points_reached.len(),
        8,
        "the kills miss a point of an acquire or a release: {points_reached:?}"
    );
    assert_eq!(fs::read_to_string(stored).unwrap(), "text");
}
