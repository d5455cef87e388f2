//! How soon a freed device reaches the next job, beside task-spooler and Slurm, and what a long history costs.
//!
//! Run it as root, with Debian's `task-spooler` and `slurm-wlm` installed. With `handover` or `history` it runs that
//! part alone, and with `quick` it leaves Slurm out.

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../integration/support/mod.rs"]
mod support;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use support::*;
use tempfile::TempDir;

const DEFAULT_PERIODS: [&str; 2] = ["--reconcile-period=1s", "--rescan-period=1s"];
const ROUNDS: usize = 5;
const JOBS: usize = 21;
/// It is longer than the time for which the kernel moves a second process to a cgroup without a wait.
const JOB_SECONDS: &str = "0.2";
const SLURM_JOBS: usize = 16;
/// Slurm starts no job within 3 s of the previous start. The fraction spreads the ends over its tick of 1 s.
const SLURM_JOB_SECONDS: &str = "3 $((SLURM_JOB_ID * 618 % 1000))e-3";
const ROWS: u32 = 1_000_000;
const ACQUIRES: usize = 1000;

/// A script that notes when it begins and ends. No copy ends before the file `go` exists.
struct Job(TempDir);

impl Job {
    fn new(seconds: &str) -> Self {
        let job = Self(tempfile::tempdir().unwrap());
        let dir = job.0.path().display();
        let note = format!("echo $EPOCHREALTIME >>{dir}/times");
        let script = format!(
            "#!/bin/bash\n{note}\nuntil [ -e {dir}/go ]; do sleep 0.05; done\nsleep {seconds}\n{note}\n"
        );
        fs::write(job.file("job"), script).unwrap();
        fs::set_permissions(job.file("job"), Permissions::from_mode(0o755)).unwrap();
        job
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn go(&self) {
        fs::write(self.file("go"), "").unwrap();
    }

    /// The milliseconds from each copy's last command to the next one's first.
    fn gaps(&self, count: usize) -> Vec<f64> {
        let text = fs::read_to_string(self.file("times")).unwrap();
        let times: Vec<f64> = text.lines().map(|line| line.parse().unwrap()).collect();
        assert_eq!(times.len(), 2 * count);
        times[1..].chunks_exact(2).map(|pair| (pair[1] - pair[0]) * 1e3).collect()
    }
}

/// With no queue at all.
fn in_a_loop() -> Vec<f64> {
    let job = Job::new(JOB_SECONDS);
    job.go();
    (0..JOBS).for_each(|_| assert!(Command::new(job.file("job")).status().unwrap().success()));
    job.gaps(JOBS)
}

fn under_nodeplug(host: &Host) -> Vec<f64> {
    let job = Job::new(JOB_SECONDS);
    let run = |_| host.command(&["run", &gpus(1), "--wait", "--"]).arg(job.file("job")).spawn().unwrap();
    let clients = Vec::from_iter((0..JOBS).map(run));
    until(|| host.get("queue").len() == JOBS - 1);
    job.go();
    clients.into_iter().for_each(|mut client| assert!(client.wait().unwrap().success()));
    job.gaps(JOBS)
}

fn under_task_spooler() -> Vec<f64> {
    let job = Job::new(JOB_SECONDS);
    let tsp = |argument: PathBuf| {
        let mut command = Command::new("tsp");
        command.arg(argument).env("TS_SOCKET", job.file("socket")).env("TMPDIR", job.0.path());
        assert!(command.stdout(Stdio::null()).status().expect("install task-spooler").success());
    };
    (0..JOBS).for_each(|_| tsp(job.file("job")));
    job.go();
    // These wait for the last job, and end the server.
    tsp("-w".into());
    tsp("-K".into());
    job.gaps(JOBS)
}

fn under_slurm() -> Vec<f64> {
    let job = Job::new(SLURM_JOB_SECONDS);
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/bench/slurm.sh"));
    assert!(
        script.arg(job.0.path()).arg(SLURM_JOBS.to_string()).status().unwrap().success(),
        "install slurm-wlm"
    );
    job.gaps(SLURM_JOBS)
}

/// A daemon with one device that has a file, so that each acquire looks for outsiders.
fn host_with_a_device() -> (Host, Process) {
    let host = Host::running(&DEFAULT_PERIODS);
    let plugin = host.spawn(&["share", GPU, "/dev/full"]);
    host.offers(GPU, &["full"]);
    (host, plugin)
}

fn handover(with_slurm: bool) -> bool {
    let (host, _plugin) = host_with_a_device();
    assert!(
        host.json(&["status"])["jobsLimitation"].is_null(),
        "run it as root, on a machine with cgroup v2"
    );
    let rounds =
        Vec::from_iter((0..ROUNDS).map(|_| [in_a_loop(), under_nodeplug(&host), under_task_spooler()]));
    let [floor, ours, spooler] =
        [0, 1, 2].map(|column| median(rounds.iter().flat_map(|round| round[column].clone()).collect()));
    println!("Milliseconds from one job's end to the next one's start, median");
    println!("{:<16}{floor:>8.2}\n{:<16}{ours:>8.2}", "no queue", "nodeplug");
    println!(
        "{:<16}{spooler:>8.2}   nodeplug takes {:.2} times as long (at most 2)",
        "task-spooler",
        ours / spooler
    );
    let slurm = with_slurm.then(|| median(under_slurm()));
    if let Some(slurm) = slurm {
        println!("{:<16}{slurm:>8.2}   nodeplug is {:.0} times sooner (at least 20)", "Slurm", slurm / ours);
    }
    ours <= 2.0 * spooler && slurm.is_none_or(|slurm| slurm >= 20.0 * ours)
}

/// Copies the one grant in the history, for 20 users and one end every 30 s up to now. That is nearly a year.
fn fill_history(host: &Host) {
    let history = rusqlite::Connection::open(host.scratch("state/history.db")).unwrap();
    let sql = format!(
        "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {ROWS}),
             first AS MATERIALIZED (SELECT * FROM holds),
             times AS (SELECT n, until - ({ROWS} - n) * 30000 AS end, 1000 << (n % 15) AS length FROM numbers, first)
         INSERT INTO holds (grant_id, span, since, until, name, uid, user, counts, record)
         SELECT n, n % 15 / 3 + 1, end - length, end, name, n % 20, 'user' || (n % 20), counts, record FROM times, first"
    );
    history.execute_batch(&sql).unwrap();
}

fn milliseconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e3
}

fn history() -> bool {
    let [(empty, _plugin), (mut full, _other)] = [(); 2].map(|()| host_with_a_device());
    full.acquire("first", 1);
    full.text(&["release", "first"]);
    assert_eq!(items(&full.json(&["history"])["items"]).len(), 1);
    full.daemon = None;
    fill_history(&full);
    full.start();
    full.offers(GPU, &["full"]);

    let controls = [empty.control(), full.control()];
    let time = |control: &Control| {
        let time = milliseconds(|| drop(control.acquire("job", 1, Duration::ZERO).unwrap()));
        control.release("job").unwrap();
        time
    };
    let rounds = Vec::from_iter((0..ACQUIRES).map(|_| controls.each_ref().map(time)));
    let [without, with] = [0, 1].map(|column| median(rounds.iter().map(|round| round[column]).collect()));
    let of_command =
        |arguments: &[&str]| median((0..21).map(|_| milliseconds(|| drop(full.text(arguments)))).collect());
    assert_eq!(items(&full.json(&["usage", "--since=24h"])["items"]).len(), 20);
    let usage = of_command(&["usage", "--since=24h"]);
    let bytes = fs::metadata(full.scratch("state/history.db")).unwrap().len();
    println!("With {ROWS} grants in a history of {} MiB, in milliseconds, median", bytes >> 20);
    println!(
        "{:<28}{with:>8.2}   {:.2} times the {without:.2} without (at most 1.1)",
        "an acquire",
        with / without
    );
    println!("{:<28}{usage:>8.2}   (under 100)", "usage --since=24h");
    for arguments in [
        &["usage", "--since=101d", "--until=100d"][..],
        &["usage"],
        &["history"],
        &["history", "--user=nobody"],
    ] {
        println!(
            "{:<28}{:>8.2}",
            arguments.join(" ").replace("--since=101d --until=100d", "of a day long ago"),
            of_command(arguments)
        );
    }
    with <= 1.1 * without && usage < 100.0
}

fn main() -> ExitCode {
    let has = |word: &str| std::env::args().any(|argument| argument == word);
    let outcomes = [has("history") || handover(!has("quick")), has("handover") || history()];
    ExitCode::from(u8::from(outcomes.contains(&false)))
}
