//! No device has two holders, no acknowledged grant is lost and nothing leaks, under races and crashes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use nodeplug::rpc::{CallError, Code};
use rustix::process::Signal;

use crate::support::*;

const DEVICES: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g", "h"];
const CLIENTS: u64 = 64;

/// Runs `client` on as many threads as there are clients, each with its own connection, all at once.
fn race<T: Send>(host: &Host, client: impl Fn(u64, Control) -> T + Sync) -> Vec<T> {
    let start = Barrier::new(CLIENTS as usize);
    thread::scope(|scope| {
        let spawn = |number| {
            let (control, start, client) = (host.control(), &start, &client);
            scope.spawn(move || (start.wait(), client(number, control)).1)
        };
        let threads: Vec<_> = (0..CLIENTS).map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn sixty_four_clients_race_for_eight_devices() {
    let plain = || Fake::device(GPU, &DEVICES);
    for plugin in [plain(), plain().preferring(&["h", "c", "e"])] {
        let host = Host::running(&[]);
        let _plugin = host.plug("gpu", plugin);

        let outcomes =
            race(&host, |number, control| control.acquire(&format!("job{number}"), 1, Duration::ZERO));
        let mut won: Vec<_> = outcomes.iter().flatten().flatten().collect();
        won.sort();
        assert_eq!(won, DEVICES);
        assert!(
            outcomes
                .iter()
                .filter_map(|it| it.as_ref().err())
                .all(|it| it.has_code(Code::RESOURCE_EXHAUSTED))
        );
        assert_eq!(host.cdi_files(), 8);
        race(&host, |number, control| control.release(&format!("job{number}")).unwrap());
        host.holds_nothing();

        let in_use = Mutex::new(BTreeSet::new());
        race(&host, |number, control| {
            let (name, mut random) = (format!("job{number}"), Rng::with_seed(number));
            for count in [(); 5].map(|()| random.u32(1..=3)) {
                let held = control.acquire(&name, count, PATIENCE).unwrap();
                assert_eq!(held.len(), count as usize);
                assert!(
                    held.iter().all(|id| in_use.lock().unwrap().insert(id.clone())),
                    "{held:?} has two holders"
                );
                assert_eq!(host.edits(&name)["env"][0], format!("IDS={}", held.join(",")));
                in_use.lock().unwrap().retain(|id| !held.contains(id));
                control.release(&name).unwrap();
            }
        });
        host.holds_nothing();
    }
}

#[test]
fn sixty_four_commands_share_eight_devices() {
    let (host, plugin) = Host::with_gpus(&[], &DEVICES);
    // A second holder finds the directory there.
    let script = format!("cd {:?} && mkdir $IDS && sleep 0.02 && rmdir $IDS", host.scratch(""));
    let run = |_| host.spawn(&["run", &gpus(1), "--wait", "--", "sh", "-c", &script]);
    for mut command in (0..CLIENTS).map(run).collect::<Vec<_>>() {
        assert_eq!(command.exit_code(), Some(0));
    }
    assert_eq!(plugin.calls("Allocate"), 64);
    host.holds_nothing();
}

type Held = BTreeMap<String, Vec<String>>;

/// One of the clients that acquire and release until the daemon dies.
struct Churner {
    names: [String; 2],
    /// What the daemon has acknowledged.
    held: Held,
    random: Rng,
}

impl Churner {
    /// Returns the name whose request was cut off, which may or may not have taken effect.
    fn churn(&mut self, control: &Control) -> String {
        loop {
            let name = self.random.choice(&self.names).unwrap().clone();
            let outcome: Result<(), CallError> = if self.held.contains_key(&name) {
                control.release(&name).map(|()| drop(self.held.remove(&name)))
            } else {
                let acquired = control.acquire(&name, self.random.u32(1..=2), Duration::ZERO);
                acquired.map(|ids| drop(self.held.insert(name.clone(), ids)))
            };
            match outcome {
                Err(error) if error.is_unanswered() => return name,
                Err(error) => assert!(error.has_code(Code::RESOURCE_EXHAUSTED), "{error}"),
                Ok(()) => {}
            }
        }
    }
}

/// The grants after a restart, once they agree with the devices and the CDI files.
fn recovered(host: &Host) -> Held {
    host.serves(&host.registry("gpu"));
    let grants =
        eventually(|| host.get("grants"), |grants| grants.iter().all(|grant| grant["state"] == "Ready"));
    let held: Held =
        grants.iter().map(|grant| (grant["name"].as_str().unwrap().into(), ids(grant))).collect();
    let taken: BTreeSet<_> = held.values().flatten().collect();
    assert_eq!(taken.len(), held.values().flatten().count(), "a device has two holders: {held:?}");
    assert_eq!(host.get("devices")[0]["free"], DEVICES.len() - taken.len(), "a device leaked: {held:?}");
    assert_eq!(host.cdi_files(), held.len(), "a CDI file leaked: {held:?}");
    for (name, ids) in &held {
        assert_eq!(host.edits(name)["env"][0], format!("IDS={}", ids.join(",")));
    }
    held
}

/// A point is the Nth touch of a file of the store or a CDI spec, and some microseconds after it. So the kills
/// fall inside the steps, however fast the machine is.
#[test]
fn the_daemon_is_killed_at_a_hundred_seeded_points() {
    let (mut host, _plugin) = Host::with_gpus(&[NO_PASSES], &DEVICES);
    std::fs::create_dir_all(host.scratch("cdi")).unwrap();
    let mut random = Rng::with_seed(1);
    let churner = |number| Churner {
        names: ["x", "y"].map(|it| format!("{it}{number}")),
        held: Held::new(),
        random: random.fork(),
    };
    let mut clients: Vec<_> = (0..3).map(churner).collect();
    // Whether the name was held before a request that was cut off, and whether it was after.
    let mut outcomes = BTreeSet::new();

    for point in 0..100 {
        let touches = Touches::watch(&host, &["state", "cdi"]);
        let cut_off: Vec<_> = thread::scope(|scope| {
            let connected = clients.iter_mut().map(|client| (client, host.control()));
            let threads: Vec<_> =
                connected.map(|(client, control)| scope.spawn(move || client.churn(&control))).collect();
            let is_reached = touches.reach(random.u32(1..=120));
            spin_for(random.u64(0..300));
            host.daemon().signal(Signal::KILL);
            assert!(is_reached, "the clients are stuck");
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        host.start();

        let mut found = recovered(&host);
        for (client, cut_off) in clients.iter_mut().zip(cut_off) {
            for name in &client.names {
                let (before, after) = (client.held.remove(name), found.remove(name));
                if *name == cut_off && (before.is_none() || after.is_none()) {
                    outcomes.insert((before.is_some(), after.is_some()));
                } else {
                    assert_eq!(after, before, "{name} is not as acknowledged, after point {point}");
                }
                client.held.extend(after.map(|ids| (name.clone(), ids)));
            }
        }
    }
    assert_eq!(outcomes.len(), 3, "the points miss a side of an acquire or a release: {outcomes:?}");
    clients.iter().flat_map(|client| &client.names).for_each(|name| host.control().release(name).unwrap());
    host.holds_nothing();
}
