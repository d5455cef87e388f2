//! How soon a change in a device's health is on the Node, and what a cluster's volumes cost in memory.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../system/cluster/plane.rs"]
mod plane;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../integration/support/mod.rs"]
mod support;

use std::io::{BufRead, BufReader};
use std::process::{ExitCode, Stdio};
use std::time::{Duration, Instant};

use plane::Plane;
use serde_json::Value;
use support::*;

const CHANGES: usize = 101;
const VOLUMES: usize = 1000;
const LONGEST_MILLIS: f64 = 200.0;
/// Half of what kubelet takes with no volumes at all.
const MOST_MEBIBYTES: f64 = 77.5 / 2.0;
/// Pools have retired their threads by then.
const REST: Duration = Duration::from_secs(10);

/// From the plugin's send to the arrival of the change at a client that watches the Node.
fn health_millis(plane: &Plane, host: &Host) -> Vec<f64> {
    let plugin = host.plug("gpu", Fake::device(GPU, &["a", "b"]));
    let mut watch = plane
        .kubectl("get --raw /api/v1/nodes?watch=true&resourceVersion=0")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut events = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut change = |devices, healthy: &str| {
        let start = Instant::now();
        plugin.offer(devices);
        events
            .find(|it| {
                serde_json::from_str::<Value>(it).unwrap()["object"]["status"]["allocatable"][GPU] == healthy
            })
            .unwrap();
        start.elapsed().as_secs_f64() * 1e3
    };
    change(&["a", "b"], "2");
    let times = (0..CHANGES)
        .map(|turn| if turn % 2 == 0 { change(&["a", "b!"], "1") } else { change(&["a", "b"], "2") });
    let mut times: Vec<_> = times.collect();
    watch.kill().and_then(|()| watch.wait()).unwrap();
    times.sort_by(f64::total_cmp);
    times
}

fn idle_mebibytes(host: &Host) -> f64 {
    std::thread::sleep(REST);
    host.daemon().mebibytes("VmRSS:")
}

fn main() -> ExitCode {
    let plane = Plane::start();
    let mut host = plane.host("n1", &["--reconcile-period=1s"]);
    let (empty, times) = (idle_mebibytes(&host), health_millis(&plane, &host));

    let pair = |number| {
        let source = format!(
            "csi: {{driver: {DRIVER}, volumeHandle: h{number}, volumeAttributes: {{server: a, share: b}}}}"
        );
        host.volume(&format!("v{number}"), "1Gi", &source)
            + &claim(&format!("c{number}"), "1Gi", &format!("volumeName: v{number}"))
    };
    plane.apply(&String::from_iter((0..VOLUMES).map(pair)));
    let is_bound = || {
        plane.admin().get(&format!("/api/v1/persistentvolumes/v{}", VOLUMES - 1))["status"]["phase"]
            == "Bound"
    };
    until(is_bound);
    let watched = idle_mebibytes(&host);
    eventually(|| host.json(&["status"])["boundClaims"].take(), |bound| *bound == VOLUMES);
    host.start();
    let listed = idle_mebibytes(&host);
    assert_eq!(host.json(&["status"])["boundClaims"], VOLUMES);

    let median = times[CHANGES / 2];
    println!("{:<56}{median:>8.1}  (at most {LONGEST_MILLIS})", "health change to Node, median, ms");
    println!("{:<56}{:>8.1}", "health change to Node, slowest, ms", times[CHANGES - 1]);
    println!("{:<56}{empty:>8.1}", "idle in an empty cluster, MiB");
    println!(
        "{:<56}{watched:>8.1}  (at most {MOST_MEBIBYTES})",
        "idle after watching 1,000 volumes being bound, MiB"
    );
    println!("{:<56}{listed:>8.1}  (at most {MOST_MEBIBYTES})", "idle after a start among them, MiB");
    ExitCode::from(u8::from(median > LONGEST_MILLIS || watched.max(listed) > MOST_MEBIBYTES))
}
