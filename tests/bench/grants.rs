//! What an acquire costs, beside the least that it could, and how that grows with the devices and grants.
//!
//! All measurements take turns within each round, so that a change in the machine's load touches each alike.

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../integration/support/mod.rs"]
mod support;

use std::fs;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use nodeplug::rpc::Connection;
use nodeplug::rpc::protos::device_plugin::{ALLOCATE, AllocateRequest, ContainerAllocateRequest};
use nodeplug::threads::Cancel;
use support::*;

const ROUNDS: usize = 1000;
const HIGHEST_RATIO: f64 = 2.0;

/// A daemon with default periods, `share` as its plugin, and a tenth of the devices each in a grant.
struct Node {
    control: Control,
    _plugin: Process,
    host: Host,
}

impl Node {
    fn with_devices(devices: usize) -> Self {
        let host = Host::running(&["--reconcile-period=1s", "--rescan-period=1s"]);
        let plugin = host.spawn(&["share", GPU, "/dev/null", &format!("--count={devices}")]);
        let control = host.control();
        for number in 0..devices / 10 {
            control.acquire(&format!("held{number}"), 1, PATIENCE).unwrap();
        }
        Self { control, _plugin: plugin, host }
    }

    fn time_acquire(&self) -> Duration {
        let time = timed(|| self.control.acquire("job", 1, Duration::ZERO).unwrap());
        self.control.release("job").unwrap();
        time
    }
}

/// The steps that an acquire cannot do without, each with nothing around it.
struct Floor<'a> {
    node: &'a Node,
    plugin: Connection,
    store: rusqlite::Connection,
    record: String,
    spec: String,
}

impl<'a> Floor<'a> {
    fn beside(node: &'a Node) -> Self {
        let host = &node.host;
        let endpoint = host.get("plugins")[0]["endpoint"].as_str().unwrap().to_owned();
        let daemons = rusqlite::Connection::open(host.scratch("state/nodeplug.db")).unwrap();
        let store = rusqlite::Connection::open(host.scratch("floor.db")).unwrap();
        store
            .execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE t (record)")
            .unwrap();
        fs::create_dir(host.scratch("floor")).unwrap();
        Self {
            node,
            plugin: Connection::to_path(endpoint.as_ref(), PATIENCE, &Cancel::never()).unwrap(),
            store,
            record: daemons.query_row("SELECT record FROM grants", [], |row| row.get(0)).unwrap(),
            spec: format!("{:#}", host.spec("held0")),
        }
    }

    fn time_round_trip(&self) -> Duration {
        timed(|| self.node.control.release("unknown").unwrap())
    }

    fn time_allocate(&self) -> Duration {
        let container = ContainerAllocateRequest { device_ids: vec!["null".into()], ..Default::default() };
        let request = AllocateRequest { container_requests: vec![container], ..Default::default() };
        timed(|| self.plugin.call(&ALLOCATE, &request, PATIENCE, &Cancel::never()).unwrap())
    }

    /// One for the intent, and one for the result.
    fn time_commits(&self) -> Duration {
        let mut insert = self.store.prepare_cached("INSERT INTO t VALUES (?)").unwrap();
        timed(|| [(); 2].map(|()| insert.execute([&self.record]).unwrap()))
    }

    fn time_spec(&self) -> Duration {
        let [draft, file] = ["floor/draft", "floor/spec.json"].map(|name| self.node.host.scratch(name));
        let time = timed(|| fs::write(&draft, &self.spec).and_then(|()| fs::rename(&draft, &file)).unwrap());
        fs::remove_file(file).unwrap();
        time
    }
}

fn timed<T>(work: impl FnOnce() -> T) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

fn main() -> ExitCode {
    let [small, large] = [1000, 10_000].map(Node::with_devices);
    let floor = Floor::beside(&small);
    let measures: [(&str, &dyn Fn() -> Duration); 6] = [
        ("a control round trip", &|| floor.time_round_trip()),
        ("a bare Allocate call", &|| floor.time_allocate()),
        ("two durable commits", &|| floor.time_commits()),
        ("writing a CDI spec", &|| floor.time_spec()),
        ("acquire, with 1,000 devices and 100 grants", &|| small.time_acquire()),
        ("acquire, with 10,000 devices and 1,000 grants", &|| large.time_acquire()),
    ];
    let rounds: Vec<_> = (0..ROUNDS).map(|_| measures.map(|(_, measure)| measure())).collect();

    println!("{:<48}{:>10}{:>10}", format!("Microseconds, over {ROUNDS} rounds"), "median", "99th");
    let [floors @ .., with_few, with_many]: [f64; 6] = std::array::from_fn(|column| {
        let mut times: Vec<_> = rounds.iter().map(|round| round[column].as_secs_f64() * 1e6).collect();
        times.sort_by(f64::total_cmp);
        println!("{:<48}{:>10.0}{:>10.0}", measures[column].0, times[ROUNDS / 2], times[ROUNDS * 99 / 100]);
        times[ROUNDS / 2]
    });
    let ratios = [
        ("acquire / the sum of its floors", with_few / floors.iter().sum::<f64>()),
        ("10,000 / 1,000 devices", with_many / with_few),
    ];
    for (name, ratio) in ratios {
        println!("{name:<48}{ratio:>10.2}  (at most {HIGHEST_RATIO})");
    }
    ExitCode::from(u8::from(ratios.iter().any(|(_, ratio)| *ratio > HIGHEST_RATIO)))
}
