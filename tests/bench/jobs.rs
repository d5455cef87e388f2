//! What `nodeplug run` adds to a command, beyond the acquire. Run it as root, so that the job is confined.
//!
//! Each figure is a whole process, from its start to its end. The measurements take turns within each round.

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../integration/support/mod.rs"]
mod support;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use support::*;

const ROUNDS: usize = 200;
const MOST_ADDED_MILLIS: f64 = 10.0;
const NOBODY: u32 = 65_534;
/// The kernel moves a process to a cgroup more slowly when it has not just moved another.
const CASES: [(&str, Duration, u32); 3] = [
    ("back to back", Duration::ZERO, 0),
    ("after a pause", Duration::from_millis(100), 0),
    ("after a pause, as a member", Duration::from_millis(100), NOBODY),
];

fn milliseconds(command: &mut Command) -> f64 {
    let start = Instant::now();
    assert!(command.stdout(Stdio::null()).status().unwrap().success());
    start.elapsed().as_secs_f64() * 1e3
}

fn main() -> ExitCode {
    let mut host =
        Host::running(&["--reconcile-period=1s", "--rescan-period=1s", &format!("--control-group={NOBODY}")]);
    for (file, mode) in [("", 0o755), ("nodeplug.flags", 0o644)] {
        fs::set_permissions(host.scratch(file), Permissions::from_mode(mode)).unwrap();
    }
    fs::copy(&host.program, host.scratch("nodeplug")).unwrap();
    host.program = host.scratch("nodeplug");
    assert!(
        host.json(&["status"])["jobsLimitation"].is_null(),
        "run it as root, on a machine with cgroup v2"
    );
    let _plugin = host.spawn(&["share", GPU, "/dev/zero", "/dev/full"]);
    host.offers(GPU, &["full", "zero"]);
    let control = host.control();

    println!(
        "{:<40}{:>10}{:>10}{:>10}{:>10}",
        format!("Milliseconds, median of {ROUNDS} rounds"),
        "true",
        "acquire",
        "run",
        "added"
    );
    let mut is_within_limit = true;
    for (name, pause, uid) in CASES {
        let time = |mut command: Command| milliseconds(command.uid(uid).gid(NOBODY).current_dir("/"));
        let round = |_| {
            let bare = time(Command::new("/bin/true"));
            std::thread::sleep(pause);
            let acquire = time(host.command(&["acquire", "job", &gpus(1)]));
            control.release("job").unwrap();
            std::thread::sleep(pause);
            let run = time(host.command(&["run", "job", &gpus(1), "--", "/bin/true"]));
            // The release is under way by itself. It must not run beside the next measurement.
            control.release("job").unwrap();
            [bare, acquire, run]
        };
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
        let [bare, acquire, run] =
            std::array::from_fn(|column| median(rounds.iter().map(|round| round[column]).collect()));
        let added = run - acquire - bare;
        println!(
            "{name:<40}{bare:>10.1}{acquire:>10.1}{run:>10.1}{added:>10.1}  (at most {MOST_ADDED_MILLIS})"
        );
        is_within_limit &= added <= MOST_ADDED_MILLIS;
    }
    ExitCode::from(u8::from(!is_within_limit))
}
