//! What a plugin costs the daemon among 100 and among 1,000, and a registration beside the least that it could take.
//!
//! The plugins live in this process. The bare calls come from a copy of it, so they too cross between processes.

mod factory;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../integration/support/mod.rs"]
mod support;

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;
use std::{fs, thread};

use factory::{Factory, milliseconds, now};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use nodeplug::rpc::Connection;
use nodeplug::rpc::protos::device_plugin::GET_DEVICE_PLUGIN_OPTIONS;
use nodeplug::rpc::protos::plugin_registration::{GET_INFO, NOTIFY_REGISTRATION_STATUS, RegistrationStatus};
use nodeplug::threads::Cancel;
use support::*;

const SIZES: [usize; 2] = [100, 1000];
const DAEMONS: usize = 3;
const ROUNDS: usize = 100;
/// Long enough for the pools' threads to retire, and for the daemon to give back what it has freed.
const REST: Duration = Duration::from_secs(12);
const AS_CALLER: &str = "--make-bare-calls";

/// For each socket on standard input, makes the calls of a registration and prints when it began.
fn make_bare_calls() {
    for socket in io::stdin().lines() {
        let (began, never) = (now(), Cancel::never());
        let plugin = Connection::to_path(socket.unwrap().as_ref(), PATIENCE, &never).unwrap();
        plugin.call(&GET_INFO, &Default::default(), PATIENCE, &never).unwrap();
        plugin.call(&GET_DEVICE_PLUGIN_OPTIONS, &Default::default(), PATIENCE, &never).unwrap();
        let status = RegistrationStatus { plugin_registered: true, ..Default::default() };
        plugin.call(&NOTIFY_REGISTRATION_STATUS, &status, PATIENCE, &never).unwrap();
        println!("{began}");
    }
}

/// The medians of a bare registration and of the daemon's. They take turns.
fn time_registrations(host: &Host, factory: &Factory) -> [f64; 2] {
    let mut caller = Command::new(std::env::current_exe().unwrap());
    let mut caller = caller.arg(AS_CALLER).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut sockets, answers) = (caller.stdin.take().unwrap(), caller.stdout.take().unwrap());
    let (mut answers, mut times) = (BufReader::new(answers).lines(), [Vec::new(), Vec::new()]);
    // So that each begins on an idle machine.
    let pause = || thread::sleep(Duration::from_millis(10));
    for round in 0..ROUNDS {
        let [first, second] =
            ["bare", "one"].map(|kind| host.scratch("aside").join(format!("{kind}{round}")));
        let _plugins = [&first, &second].map(|socket| factory.plugin(socket));
        pause();
        writeln!(sockets, "{}", first.display()).unwrap();
        times[0].push(factory.next_notice() - answers.next().unwrap().unwrap().parse::<f64>().unwrap());
        pause();
        let began = now();
        fs::rename(second, host.registry("one")).unwrap();
        times[1].push(factory.next_notice() - began);
        pause();
        fs::remove_file(host.registry("one")).unwrap();
    }
    drop(sockets);
    assert!(caller.wait().unwrap().success());
    times.map(median)
}

/// The daemon's processor time in milliseconds, with that of the threads that have ended.
fn processor_time(host: &Host) -> f64 {
    milliseconds(clock_getcpuclockid(Pid::from_raw(host.daemon().pid() as i32)).unwrap())
}

const FIGURES: [&str; 7] = [
    "Each plugin of a burst, ms",
    "Its processor time in the daemon, ms",
    "Memory at rest, KiB a plugin",
    "Threads that the plugins add",
    "A bare connect and its calls, ms",
    "One more registration, ms",
    "Spare threads that gRPC adds",
];

fn measure(count: usize) -> [f64; FIGURES.len()] {
    let factory = Factory::new();
    let host = Host::running(&["--reconcile-period=1s", "--initial-backoff=500ms", "--max-backoff=2m"]);
    let at_rest = || {
        thread::sleep(REST);
        let (spares, others): (Vec<_>, _) =
            host.daemon().threads().into_iter().partition(|it| is_grpcs_spare(it));
        (host.daemon().mebibytes("VmRSS:") * 1024.0, others.len() as f64, spares.len() as f64)
    };
    // One, so that what all plugins share is not counted.
    let _first = (factory.plugin(&host.registry("first")), factory.next_notice());
    let sockets = (0..count).map(|number| host.scratch("burst").join(format!("p{number}")));
    let _plugins: Vec<_> = sockets.map(|socket| factory.plugin(&socket)).collect();
    let (memory_before, threads_before, spares_before) = at_rest();

    let (began, spent) = (now(), processor_time(&host));
    fs::rename(host.scratch("burst"), host.registry("burst")).unwrap();
    let took = (0..count).map(|_| factory.next_notice() - began).fold(0.0, f64::max);
    until(|| factory.feeds.1.len() == count + 1);
    let spent = processor_time(&host) - spent;

    let (memory, threads, spares) = at_rest();
    let [bare, ours] = time_registrations(&host, &factory);
    let resources = host.get("devices");
    assert!(resources.iter().filter(|resource| resource["allocatable"] == 8).count() > count);
    let [took, spent, memory] = [took, spent, memory - memory_before].map(|sum| sum / count as f64);
    [took, spent, memory, threads - threads_before, bare, ours, spares - spares_before]
}

fn main() -> ExitCode {
    if std::env::args().any(|argument| argument == AS_CALLER) {
        make_bare_calls();
        return ExitCode::SUCCESS;
    }
    let runs: Vec<_> = (0..DAEMONS).map(|_| SIZES.map(measure)).collect();
    let figure = |size: usize, figure: usize| median(runs.iter().map(|run| run[size][figure]).collect());
    println!("{:40}{:>8}{:>8}", format!("Median of {DAEMONS} daemons, with"), SIZES[0], SIZES[1]);
    for (number, name) in FIGURES.iter().enumerate() {
        println!("{name:40}{:8.2}{:8.2}", figure(0, number), figure(1, number));
    }
    let worst = |of_size: &dyn Fn(usize) -> f64| of_size(0).max(of_size(1));
    // The difference leaves out what the threads of any burst leave behind, which is no plugin's.
    let memory = |size: usize| figure(size, 2) * SIZES[size] as f64;
    let limits = [
        ("Growth of the time for each plugin", figure(1, 0) / figure(0, 0), 1.5),
        ("Growth of the processor time", figure(1, 1) / figure(0, 1), 1.5),
        ("A registration, in bare ones", worst(&|size| figure(size, 5) / figure(size, 4)), 1.15),
        ("KiB for each further idle plugin", (memory(1) - memory(0)) / (SIZES[1] - SIZES[0]) as f64, 64.0),
        ("Threads for the plugins", worst(&|size| figure(size, 3)), 0.0),
    ];
    limits.iter().for_each(|(name, value, limit)| println!("{name:40}{value:8.2}, at most {limit}"));
    if limits.iter().all(|(_, value, limit)| value <= limit) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
