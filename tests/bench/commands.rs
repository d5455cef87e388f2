//! What each command costs on a machine of the usual size, and on one that has ten times as much of everything.
//!
//! Each command is a whole process, and the two machines take turns.

#[allow(dead_code, reason = "the other benchmarks use the rest")]
mod factory;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../integration/support/mod.rs"]
mod support;

use std::fs;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use factory::Factory;
use nodeplug::rpc::Server;
use serde_json::json;
use support::api::DRA_API;
use support::dra::DraPlugin;
use support::*;

const ROUNDS: usize = 7;
const HIGHEST_RATIO: f64 = 1.5;
const SCALE: usize = 10;

const PLUGINS: usize = 20;
const DEVICES: usize = 1000;
const GRANTS: usize = 100;
const ENDED_GRANTS: usize = 200;
const WAITING_REQUESTS: usize = 20;
const HOOKS: usize = 10;
/// Each has a claim that is bound to it.
const VOLUMES: usize = 500;
/// Each has a snapshot.
const PROVISIONED_CLAIMS: usize = 50;
const PENDING_CLAIMS: usize = 50;
const SLICES: usize = 20;
const RESOURCE_CLAIMS: usize = 100;

/// The periods are the daemon's defaults, in place of the tests' short ones.
const FLAGS: [&str; 6] = [
    "--log-level=error",
    "--node-name=n1",
    "--reconcile-period=1s",
    "--rescan-period=1s",
    "--initial-backoff=500ms",
    "--max-backoff=2m",
];

/// Whether a command's work is the same on both machines, or is ten times as much on the larger.
#[derive(Clone, Copy)]
enum Items {
    One,
    All,
}

/// They run in this order, and leave the machine as it was.
const COMMANDS: &[(Items, &str)] = &[
    (Items::All, "status"),
    (Items::All, "get plugins"),
    (Items::All, "get devices"),
    (Items::All, "get devices -o json"),
    (Items::All, "get grants"),
    (Items::All, "get queue"),
    (Items::All, "get hooks"),
    (Items::All, "get pv"),
    (Items::All, "get pvc"),
    (Items::All, "get pvc -o yaml"),
    (Items::All, "get volumesnapshots"),
    (Items::All, "get resourceslices"),
    (Items::All, "get resourceclaims"),
    (Items::All, "describe grants"),
    (Items::All, "describe pvc"),
    (Items::All, "events"),
    (Items::All, "history"),
    (Items::All, "usage"),
    (Items::All, "reload"),
    (Items::All, "validate"),
    (Items::All, "backup backup.db"),
    (Items::All, "apply -f bound.yaml"),
    (Items::All, "apply -f more.yaml"),
    (Items::All, "delete -f more.yaml"),
    (Items::One, "get plugins example.com/p0"),
    (Items::One, "get devices example.com/p0"),
    (Items::One, "get grants held0"),
    (Items::One, "get pvc c0"),
    (Items::One, "get resourceclaims r0"),
    (Items::One, "describe pvc c0"),
    (Items::One, "acquire job --device example.com/gpu=1"),
    (Items::One, "wait job"),
    (Items::One, "release job"),
    (Items::One, "acquire job --device gpu=1"),
    (Items::One, "release job"),
    (Items::One, "run --device example.com/gpu=1 -- true"),
    (Items::One, "run --volume c0:/data -- true"),
    (Items::One, "cordon example.com/p0 gpu0"),
    (Items::One, "uncordon example.com/p0 gpu0"),
    (Items::One, "move waiting0 back"),
    (Items::One, "apply -f one.yaml"),
    (Items::One, "snapshot one one"),
    (Items::One, "delete volumesnapshot one"),
    (Items::One, "delete pvc one"),
    (Items::One, "apply -f volume.yaml"),
    (Items::One, "delete pv single"),
];

struct Machine {
    _processes: Vec<Process>,
    _plugins: Vec<Server>,
    _drivers: (Driver, DraPlugin),
    host: Host,
}

impl Machine {
    fn new(scale: usize, factory: &Factory) -> Self {
        let host = Host::running(&FLAGS);
        let sockets = (0..scale * PLUGINS).map(|number| host.registry(format!("p{number}")));
        let plugins = sockets.map(|socket| factory.plugin(&socket)).collect();
        for number in 0..scale * HOOKS {
            host.write_hook(&format!("hook{number}"), &on_events("PluginUnavailable", ""), "true");
        }
        let drivers = (add_storage(&host, scale), add_dra(&host, scale));
        let processes = add_grants(&host, scale);
        Self { _processes: processes, _plugins: plugins, _drivers: drivers, host }
    }

    fn milliseconds(&self, command: &str) -> f64 {
        let _ = fs::remove_file(self.host.scratch("backup.db"));
        let is_reload = command == "reload";
        let mut command = self.host.command(&words(command)[0]);
        let began = Instant::now();
        let run = Run::of(command.current_dir(self.host.scratch("")));
        let took = began.elapsed();
        run.succeeds();
        if is_reload {
            self.await_hooks();
        }
        took.as_secs_f64() * 1e3
    }

    /// After its reply to a reload, the daemon asks every hook for its configuration. That would slow the next command.
    fn await_hooks(&self) {
        self.host.daemon().await_thread("hooks-pool");
        until(|| !self.host.daemon().threads().iter().any(|name| name == "hooks-pool"));
    }
}

fn repeated(count: usize, manifest: impl Fn(usize) -> String) -> String {
    (0..count).map(manifest).collect()
}

fn add_storage(host: &Host, scale: usize) -> Driver {
    const FAST: &str = "storageClassName: fast";
    let driver = host.plug_driver(Traits::default());
    let pair = |volume: String, name: String| host.volume(&volume, "1Gi", "") + &claim(&name, "1Gi", "");
    let bound = repeated(scale * VOLUMES, |number| pair(format!("v{number}"), format!("c{number}")));
    let more = repeated(scale * VOLUMES / 5, |number| pair(format!("w{number}"), format!("d{number}")));
    let (one, volume) = (claim("one", "1Gi", FAST), host.volume("single", "1Gi", ""));
    for (file, text) in
        [("bound.yaml", &bound), ("more.yaml", &more), ("one.yaml", &one), ("volume.yaml", &volume)]
    {
        fs::write(host.scratch(file), text).unwrap();
    }
    host.apply(&(class("fast", "") + &bound)).succeeds();
    fs::create_dir_all(host.bound("c0")["spec"]["hostPath"]["path"].as_str().unwrap()).unwrap();
    host.apply(&repeated(scale * PENDING_CLAIMS, |number| claim(&format!("large{number}"), "1Ti", "")))
        .succeeds();

    let count = scale * PROVISIONED_CLAIMS;
    host.apply(&repeated(count, |number| claim(&format!("f{number}"), "1Gi", FAST))).succeeds();
    host.apply(&repeated(count, |number| snapshot(&format!("s{number}"), &format!("f{number}")))).succeeds();
    until(|| driver.snapshots() == count);
    driver
}

fn add_dra(host: &Host, scale: usize) -> DraPlugin {
    let api = host.api();
    let claims = format!("{DRA_API}/namespaces/default/resourceclaims");
    let selector = json!({ "cel": { "expression": format!("device.driver == '{DRA}'") } });
    let class = json!({ "metadata": { "name": "gpu" }, "spec": { "selectors": [selector] } });
    api.create(&format!("{DRA_API}/deviceclasses"), &class);
    for number in 0..scale * SLICES {
        let pool = json!({ "name": format!("p{number}"), "generation": 1, "resourceSliceCount": 1 });
        let devices = Vec::from_iter((0..16).map(|index| json!({ "name": format!("g{index}") })));
        let spec = json!({ "driver": DRA, "nodeName": "n1", "pool": pool, "devices": devices });
        api.create(
            &format!("{DRA_API}/resourceslices"),
            &json!({ "metadata": { "name": pool["name"] }, "spec": spec }),
        );
    }
    for number in 0..scale * RESOURCE_CLAIMS {
        let devices = json!({ "requests": [{ "name": "r", "exactly": { "deviceClassName": "gpu" } }] });
        api.create(
            &claims,
            &json!({ "metadata": { "name": format!("r{number}") }, "spec": { "devices": devices } }),
        );
    }
    let lookup = move |_: &str, name: &str| {
        let claim = api.get(&format!("{claims}/{name}"));
        vec![claim["status"]["allocation"]["devices"]["results"][0]["device"].as_str().unwrap().to_owned()]
    };
    host.plug_dra("dra", NEWEST, Arc::new(lookup))
}

/// Returns the plugins, and the clients that wait.
fn add_grants(host: &Host, scale: usize) -> Vec<Process> {
    let mut processes = vec![
        host.spawn(&["share", GPU, "/dev/null", &format!("--count={}", scale * DEVICES)]),
        host.spawn(&["share", "example.com/scarce", "/dev/zero"]),
    ];
    let control = host.control();
    for number in 0..scale * GRANTS {
        control.acquire(&format!("held{number}"), 1, PATIENCE).unwrap();
    }
    for _ in 0..scale * ENDED_GRANTS {
        control.acquire("ended", 1, Duration::ZERO).unwrap();
        control.release("ended").unwrap();
    }
    let scarce = "--device=example.com/scarce=1";
    host.text(&["acquire", "first", scarce, "--wait"]);
    for number in 0..scale * WAITING_REQUESTS {
        processes.push(host.spawn(&["acquire", &format!("waiting{number}"), scarce, "--wait"]));
    }
    until(|| host.get("queue").len() == scale * WAITING_REQUESTS);
    processes
}

fn main() -> ExitCode {
    let factory = Factory::new();
    let machines = [1, SCALE].map(|scale| Machine::new(scale, &factory));
    let time =
        |(_, command): &(Items, &str)| machines.each_ref().map(|machine| machine.milliseconds(command));
    let rounds: Vec<Vec<_>> = (0..ROUNDS).map(|_| COMMANDS.iter().map(time).collect()).collect();

    println!(
        "{:<44}{:>10}{:>10}{:>12}",
        format!("Milliseconds, median of {ROUNDS}"),
        "usual",
        "tenfold",
        "each item"
    );
    let mut highest: f64 = 0.0;
    for (row, (items, command)) in COMMANDS.iter().enumerate() {
        let [usual, tenfold] =
            [0, 1].map(|size| median(rounds.iter().map(|round| round[row][size]).collect()));
        let ratio = match items {
            Items::One => tenfold / usual,
            Items::All => tenfold / usual / SCALE as f64,
        };
        println!("{command:<44}{usual:>10.1}{tenfold:>10.1}{ratio:>12.2}");
        highest = highest.max(ratio);
    }
    println!("The highest ratio is {highest:.2}, and may be {HIGHEST_RATIO}");
    ExitCode::from(u8::from(highest > HIGHEST_RATIO))
}
