//! The built-in API beside etcd and kube-apiserver, with the same slices, resource claims and driver.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../system/cluster/plane.rs"]
mod plane;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../integration/support/mod.rs"]
mod support;
mod wake_ups;

use std::process::ExitCode;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nodeplug::rpc::protos::control::{AcquireRequest, DeviceRequest};
use plane::Plane;
use serde_json::{Value, json};
use support::api::{DRA_API, JSON};
use support::dra::DraPlugin;
use support::*;

const SLICES: usize = 100;
const DEVICES_PER_SLICE: usize = 16;
/// Each holds a device.
const CLAIMS: usize = 1000;
const ACQUIRES: usize = 201;
const STARTS: usize = 5;
const LOADERS: usize = 4;
/// Pools have retired their threads by then, and free memory has been returned.
const REST: Duration = Duration::from_secs(12);
/// The daemon's defaults, in place of the tests' short periods.
const FLAGS: [&str; 4] =
    ["--node-name=n1", "--reconcile-period=1s", "--initial-backoff=500ms", "--max-backoff=2m"];

/// A daemon, its API server and a driver.
struct Machine {
    host: Host,
    api: ApiClient,
    _driver: DraPlugin,
}

fn claims_path() -> String {
    format!("{DRA_API}/namespaces/default/resourceclaims")
}

fn slice(number: usize) -> Value {
    let device = |index: usize| {
        let attributes = json!({
            "index": { "int": index }, "model": { "string": "Example A100-SXM4-40GB" },
            "uuid": { "string": format!("GPU-{number:016x}{index:016x}") }, "driverVersion": { "version": "1.0.0" },
        });
        json!({ "name": format!("g{index}"), "attributes": attributes, "capacity": { "memory": { "value": "40Gi" } } })
    };
    let pool = json!({ "name": format!("p{number:04}"), "generation": 1, "resourceSliceCount": 1 });
    let devices = Vec::from_iter((0..DEVICES_PER_SLICE).map(device));
    json!({ "metadata": { "name": pool["name"] }, "spec": { "driver": DRA, "nodeName": "n1", "pool": pool, "devices": devices } })
}

fn new_claim(name: &str) -> Value {
    let request = json!({ "name": "r", "exactly": { "deviceClassName": "gpu" } });
    json!({ "metadata": { "name": name }, "spec": { "devices": { "requests": [request] } } })
}

impl Machine {
    /// `scale` multiplies the numbers of slices and resource claims.
    fn new(host: Host, api: ApiClient, scale: usize) -> Self {
        let reader = api.clone();
        // As a real driver does, it reads each resource claim that it prepares.
        let lookup = move |_: &str, name: &str| {
            let claim = reader.get(&format!("{}/{name}", claims_path()));
            vec![
                claim["status"]["allocation"]["devices"]["results"][0]["device"].as_str().unwrap().to_owned(),
            ]
        };
        let driver = host.plug_dra("dra", NEWEST, Arc::new(lookup));
        let selector = json!({ "cel": { "expression": format!("device.driver == '{DRA}'") } });
        api.create(
            &format!("{DRA_API}/deviceclasses"),
            &json!({ "metadata": { "name": "gpu" }, "spec": { "selectors": [selector] } }),
        );
        api.create(&claims_path(), &new_claim("timed"));
        let load = |first: usize| {
            for number in (first..scale * SLICES).step_by(LOADERS) {
                api.create(&format!("{DRA_API}/resourceslices"), &slice(number));
            }
            for number in (first..scale * CLAIMS).step_by(LOADERS) {
                let (pool, device) = (number / DEVICES_PER_SLICE, number % DEVICES_PER_SLICE);
                let result = json!({ "request": "r", "driver": DRA, "pool": format!("p{pool:04}"), "device": format!("g{device}") });
                let status = json!({ "status": { "allocation": { "devices": { "results": [result] } } } });
                api.create(&claims_path(), &new_claim(&format!("c{number}")));
                api.patch(&format!("{}/c{number}/status", claims_path()), status);
            }
        };
        thread::scope(|scope| (0..LOADERS).for_each(|first| drop(scope.spawn(move || load(first)))));
        Self { host, api, _driver: driver }
    }

    fn built_in(scale: usize) -> Self {
        let host = Host::running(&FLAGS);
        let api = host.api();
        Self::new(host, api, scale)
    }

    /// Returns the milliseconds of the acquire, and of that and the release together.
    fn time(&self, control: &Control, request: &AcquireRequest) -> [f64; 2] {
        let began = Instant::now();
        control.send(request).unwrap();
        let acquired = began.elapsed();
        control.release(&request.name).unwrap();
        let released = began.elapsed();
        [acquired, released].map(|time| time.as_secs_f64() * 1e3)
    }

    /// Waits until the API lists a slice.
    fn await_api(&self) {
        let path = format!("{DRA_API}/resourceslices?limit=1");
        while !self.api.try_raw("GET", &path, JSON, &[]).is_ok_and(|reply| reply.status() == 200) {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// The median times of [`Machine::time`] on each machine. The machines take turns.
fn acquire_times(machines: [&Machine; 2], request: &AcquireRequest) -> [[f64; 2]; 2] {
    let controls = machines.map(|machine| machine.host.control());
    let rounds =
        Vec::from_iter((0..ACQUIRES).map(|_| [0, 1].map(|it| machines[it].time(&controls[it], request))));
    [0, 1].map(|machine| [0, 1].map(|part| median(rounds.iter().map(|round| round[machine][part]).collect())))
}

fn median_start(mut restart: impl FnMut() -> Instant) -> f64 {
    median((0..STARTS).map(|_| restart().elapsed().as_secs_f64() * 1e3).collect())
}

#[derive(Default)]
struct Report {
    has_missed: bool,
}

impl Report {
    /// `ours` may be at most `limit` times `other`.
    fn compare(&mut self, what: &str, ours: f64, other: f64, limit: f64) {
        self.has_missed |= ours > limit * other;
        println!("{what:<58}{ours:>9.2}{other:>9.2}{:>8.3}  (at most {limit:.3})", ours / other);
    }

    fn add_cost_without_clients(&mut self) {
        let hosts = [&[][..], &["--api-address=off"]].map(|more| Host::running(&[&FLAGS, more].concat()));
        thread::sleep(REST);
        let [with, without] = hosts.each_ref().map(|host| host.daemon().mebibytes("RssAnon:"));
        let [resident, resident_without] = hosts.each_ref().map(|host| host.daemon().mebibytes("VmRSS:"));
        let by_thread = hosts.each_ref().map(|host| wake_ups::by_thread_name(host.daemon().pid(), REST));
        let of_new_threads = by_thread[0].iter().filter(|(name, _)| !by_thread[1].contains_key(*name));
        let added: f64 = of_new_threads.map(|(_, rate)| rate).sum();
        let [all, all_without] = by_thread.map(|rates| rates.values().sum::<f64>());
        self.has_missed |= with - without >= 1.0 || added > 0.0;
        println!("{:<58}{:>9}{:>9}", "With no client", "API on", "API off");
        println!("{:<58}{with:>9.2}{without:>9.2}          (under 1 more)", "anonymous memory, MiB");
        println!("{:<58}{resident:>9.2}{resident_without:>9.2}", "resident memory, MiB");
        println!("{:<58}{all:>9.2}{all_without:>9.2}", "wake-ups a second");
        println!("{:<58}{added:>9.2}                   (none)", "of which in the threads that the API adds");
    }
}

fn main() -> ExitCode {
    let mut report = Report::default();
    report.add_cost_without_clients();
    let by_claim =
        AcquireRequest { name: "job".into(), claims: vec!["default/timed".into()], ..Default::default() };
    let devices = vec![DeviceRequest { resource: "gpu".into(), count: 1, ..Default::default() }];
    let by_class = AcquireRequest { name: "job".into(), devices, ..Default::default() };
    let requests = [("a resource claim", by_claim), ("a class's device", by_class)];

    let mut plane = Plane::without_controllers("");
    plane.apply(include_str!("../../packaging/rbac.yaml"));
    let theirs = Machine::new(plane.host("n1", &FLAGS[1..]), plane.api(), 1);
    let mut ours = Machine::built_in(1);
    thread::sleep(REST);
    println!("\n{:<58}{:>9}{:>9}", "With 100 slices and 1,000 resource claims", "built in", "theirs");
    for (what, request) in &requests {
        let [[own, _], [other, _]] = acquire_times([&ours, &theirs], request);
        report.compare(&format!("acquiring {what}, ms"), own, other, 1.0 / 3.0);
    }
    thread::sleep(REST);
    let their_memory = plane.etcd().mebibytes("RssAnon:") + plane.server().mebibytes("RssAnon:");
    report.compare(
        "anonymous memory, MiB: the daemon; the two servers",
        ours.host.daemon().mebibytes("RssAnon:"),
        their_memory,
        1.0 / 20.0,
    );
    let their_start = median_start(|| {
        plane.kill_server();
        plane.start_etcd();
        let began = Instant::now();
        plane.spawn_server();
        theirs.await_api();
        began
    });
    drop((theirs, plane));
    let own_start = median_start(|| {
        ours.host.daemon = None;
        let began = Instant::now();
        ours.host.daemon = Some(ours.host.spawn(&["serve"]));
        ours.await_api();
        began
    });
    report.compare("from a start to the first list, ms", own_start, their_start, 1.0 / 50.0);

    let larger = Machine::built_in(10);
    thread::sleep(REST);
    println!("\n{:<58}{:>9}{:>9}", "With ten times as many", "more", "fewer");
    for (what, request) in &requests {
        let [[_, more], [_, fewer]] = acquire_times([&larger, &ours], request);
        report.compare(&format!("acquiring and releasing {what}, ms"), more, fewer, 1.5);
    }
    thread::sleep(REST);
    let [more, fewer] = [&larger, &ours].map(|machine| machine.host.daemon().mebibytes("RssAnon:"));
    report.compare("anonymous memory, MiB", more, fewer, 10.0);
    ExitCode::from(u8::from(report.has_missed))
}
