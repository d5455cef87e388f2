//! The same figures of any plugin host: of a new daemon, or with the arguments `ROOT_DIR PID` of a running kubelet.

mod factory;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../integration/support/mod.rs"]
mod support;
mod wake_ups;

use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use factory::{Factory, now};
use support::*;

const SAMPLES: u32 = 20;
const BURST: usize = 200;
/// kubelet's, over which the samples are spread.
const PERIOD: Duration = Duration::from_secs(1);
const WATCH: Duration = Duration::from_secs(4);

/// `None` if the thread has ended.
fn status_figure(process: &Path, name: &str) -> Option<f64> {
    let status = fs::read_to_string(process.join("status")).ok()?;
    words(&status).iter().find(|line| line[0] == name)?[1].parse().ok()
}

fn measure(root: &Path, pid: &str) {
    let (factory, process) = (Factory::new(), Path::new("/proc").join(pid));
    // Plugins listen aside, and are moved into the registry.
    let aside = tempfile::tempdir_in(root).unwrap();
    let (aside, registry) = (aside.path(), root.join("plugins_registry/bench"));
    fs::create_dir(&registry).unwrap();
    let mut plugins = Vec::new();
    let mut register = |name: String, count: usize, pause: Duration| {
        let sockets = (0..count).map(|number| aside.join(&name).join(format!("{name}-{number}")));
        plugins.extend(sockets.map(|socket| factory.plugin(&socket)));
        thread::sleep(pause);
        let began = now();
        let moved = if count == 1 { aside.join(&name).join(format!("{name}-0")) } else { aside.join(&name) };
        fs::rename(moved, registry.join(&name)).unwrap();
        (0..count).map(|_| factory.next_notice() - began).fold(0.0, f64::max)
    };
    let show_memory = |when: &str| {
        let [resident, own] =
            ["VmRSS:", "RssAnon:"].map(|name| status_figure(&process, name).unwrap() / 1024.0);
        println!("Memory {when}: {resident:.1} MiB resident, of which {own:.1} MiB anonymous");
    };

    // Each registration marks the start of a period.
    register("first".into(), 1, Duration::ZERO);
    let times: Vec<_> =
        (0..SAMPLES).map(|n| register(format!("one{n}"), 1, PERIOD * (2 * n + 1) / (2 * SAMPLES))).collect();
    let slowest = times.iter().copied().fold(0.0, f64::max);
    println!("One plugin: {:.1} ms, and at the slowest {slowest:.1} ms", median(times));
    // Past the deadlines of those calls.
    thread::sleep(3 * WATCH);
    println!(
        "Wake-ups a second: {:.1}",
        wake_ups::by_thread_name(pid.parse().unwrap(), WATCH).values().sum::<f64>()
    );
    show_memory("when idle");

    register("last".into(), 1, Duration::ZERO);
    println!("{BURST} plugins at once: {:.0} ms", register("many".into(), BURST, PERIOD / 2));
    thread::sleep(3 * WATCH);
    show_memory("with those");
    fs::remove_dir_all(registry).unwrap();
}

fn main() {
    // Cargo adds --bench.
    match &Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"))[..] {
        [root, pid] => measure(root.as_ref(), pid),
        _ => {
            let host =
                Host::running(&["--reconcile-period=1s", "--initial-backoff=500ms", "--max-backoff=2m"]);
            measure(&host.root, &host.daemon().pid().to_string());
        }
    }
}
