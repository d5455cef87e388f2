//! What an acquire costs, beside the least that it could, and how that grows with the devices and grants.
//!
//! All measurements take turns within each round, so that a change in the machine's load touches each alike.

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../integration/support/mod.rs"]
mod support;

use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fs, thread};

use nodeplug::rpc::Connection;
use nodeplug::rpc::protos::device_plugin::{ALLOCATE, AllocateRequest, ContainerAllocateRequest};
use nodeplug::threads::Cancel;
use support::*;

const ROUNDS: usize = 1000;
const HIGHEST_RATIO_TO_FLOOR: f64 = 1.25;
const HIGHEST_GROWTH: f64 = 1.5;
const MANY_CLIENTS: usize = 32;
const LOWEST_GAIN_OF_MANY: f64 = 2.0;
const RATE_ROUNDS: usize = 5;
const RATE_TIME: Duration = Duration::from_secs(1);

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

    /// The acquires and releases a second, of so many clients together. Each has a connection of its own.
    fn rate(&self, clients: usize) -> f64 {
        let controls: Vec<_> = (0..clients).map(|_| self.host.control()).collect();
        let began = Instant::now();
        let work = |number: usize, control: &Control| {
            let name = format!("client{number}");
            let mut requests = 0.0;
            while began.elapsed() < RATE_TIME {
                control.acquire(&name, 1, Duration::ZERO).unwrap();
                control.release(&name).unwrap();
                requests += 2.0;
            }
            requests
        };
        let requests: f64 = thread::scope(|scope| {
            let start = |(number, control)| scope.spawn(move || work(number, control));
            let threads: Vec<_> = controls.iter().enumerate().map(start).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        requests / began.elapsed().as_secs_f64()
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

    fn time_commits(&self, count: usize) -> Duration {
        let mut insert = self.store.prepare_cached("INSERT INTO t VALUES (?)").unwrap();
        timed(|| (0..count).for_each(|_| assert_eq!(insert.execute([&self.record]), Ok(1))))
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
    let measures: [(&str, &dyn Fn() -> Duration); 7] = [
        ("a control round trip", &|| floor.time_round_trip()),
        ("a bare Allocate call", &|| floor.time_allocate()),
        ("two durable commits", &|| floor.time_commits(2)),
        ("writing a CDI spec", &|| floor.time_spec()),
        ("one durable commit", &|| floor.time_commits(1)),
        ("acquire, with 1,000 devices and 100 grants", &|| small.time_acquire()),
        ("acquire, with 10,000 devices and 1,000 grants", &|| large.time_acquire()),
    ];
    let rounds: Vec<_> = (0..ROUNDS).map(|_| measures.map(|(_, measure)| measure())).collect();

    println!("{:<48}{:>10}{:>10}", format!("Microseconds, over {ROUNDS} rounds"), "median", "99th");
    let [round_trip, allocate, two_commits, spec, one_commit, with_few, with_many] =
        std::array::from_fn(|column| {
            let mut times: Vec<_> = rounds.iter().map(|round| round[column].as_secs_f64() * 1e6).collect();
            times.sort_by(f64::total_cmp);
            println!(
                "{:<48}{:>10.0}{:>10.0}",
                measures[column].0,
                times[ROUNDS / 2],
                times[ROUNDS * 99 / 100]
            );
            times[ROUNDS / 2]
        });
    let to_floor = with_few / (round_trip + allocate + two_commits + spec);
    // Most kinds of grant store an intent and then the result. This kind needs only the second commit.
    let to_lowest_floor = with_few / (round_trip + allocate + one_commit + spec);
    let growth = with_many / with_few;
    println!("{:<48}{to_floor:>10.2}  (at most {HIGHEST_RATIO_TO_FLOOR})", "acquire / the sum of its floors");
    println!("{:<48}{to_lowest_floor:>10.2}", "the same, with one commit among them");
    println!("{:<48}{growth:>10.2}  (at most {HIGHEST_GROWTH})", "10,000 / 1,000 devices");

    let rates: Vec<_> =
        (0..RATE_ROUNDS).map(|_| [1, MANY_CLIENTS].map(|clients| small.rate(clients))).collect();
    let [of_one, of_many] = [0, 1].map(|column| median(rates.iter().map(|round| round[column]).collect()));
    let gain = of_many / of_one;
    println!("{:<48}{of_one:>10.0}", "acquires and releases a second, of 1 client");
    println!("{:<48}{of_many:>10.0}", format!("the same, of {MANY_CLIENTS} clients"));
    println!("{:<48}{gain:>10.2}  (at least {LOWEST_GAIN_OF_MANY})", format!("{MANY_CLIENTS} / 1 clients"));
    ExitCode::from(u8::from(
        to_floor > HIGHEST_RATIO_TO_FLOOR || growth > HIGHEST_GROWTH || gain < LOWEST_GAIN_OF_MANY,
    ))
}
