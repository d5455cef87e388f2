//! How soon a hook starts after its event, what idle hooks cost, and what a flood of events leaves in memory.

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../integration/support/mod.rs"]
mod support;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Command, ExitCode};
use std::thread::sleep;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nodeplug::rpc::Connection;
use nodeplug::rpc::protos::device_plugin::{REGISTER, RegisterRequest};
use nodeplug::threads::Cancel;
use serde_json::Value;
use support::*;

const ROUNDS: usize = 1000;
const HIGHEST_RATIO: f64 = 2.0;
/// Between starts, so that each finds the machine at rest.
const PAUSE: Duration = Duration::from_millis(5);
const EVENTS: usize = 100_000;
const EVENTS_IN_A_BURST: usize = 500;
const MOST_GROWTH_KIB: u64 = 2048;

/// A daemon with default periods. Each Register call that it refuses is an event.
struct Node {
    register: Connection,
    host: Host,
}

impl Node {
    fn new() -> Self {
        let host = Host::running(&["--reconcile-period=1s"]);
        let register = Connection::to_path(&host.device_plugins("kubelet.sock"), PATIENCE, &Cancel::never());
        Self { register: register.unwrap(), host }
    }

    fn make_event(&self, number: usize) {
        let request =
            RegisterRequest { resource_name: format!("example.com/{number}"), ..Default::default() };
        self.register.call(&REGISTER, &request, PATIENCE, &Cancel::never()).unwrap_err();
    }

    /// The sum of a figure in the status files of the threads whose names begin with `prefix`.
    fn sum(&self, prefix: &str, figure: &str) -> u64 {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.host.daemon().pid())).unwrap().flatten();
        let statuses = tasks.filter_map(|task| fs::read_to_string(task.path().join("status")).ok());
        let values =
            statuses.filter(|status| status.starts_with(&format!("Name:\t{prefix}"))).map(|status| {
                let line = status.lines().find_map(|line| line.strip_prefix(figure)).unwrap();
                line.split_whitespace().next().unwrap().parse::<u64>().unwrap()
            });
        values.reduce(|a, b| a + b).unwrap()
    }
}

/// A daemon with one hook, whose first act is to read the clock.
struct Timed {
    node: Node,
    starts: BufReader<File>,
}

impl Timed {
    fn new(binding: &str) -> Self {
        let node = Node::new();
        let (config, pipe) = (on_events("PluginFailed", binding), node.host.scratch("starts"));
        let script = format!(
            "#!/bin/bash\nnow=$EPOCHREALTIME\n[[ $1 ]] && echo '{{configVersion: v1, {config}}}' && exit\n\
             read -r context <$BINDING_CONTEXT_PATH\necho \"$now $context\" >{}\n",
            pipe.display()
        );
        rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, 0o600.into()).unwrap();
        node.host.put("hook", 0o755, &script);
        node.host.hook_is("hook", "Ready", "");
        Self { starts: BufReader::new(File::options().read(true).write(true).open(pipe).unwrap()), node }
    }

    fn next_start(&mut self) -> (SystemTime, String) {
        let mut line = String::new();
        self.starts.read_line(&mut line).unwrap();
        let (time, context) = line.split_once(' ').unwrap();
        (
            UNIX_EPOCH + Duration::from_micros(time.replace(['.', ','], "").parse().unwrap()),
            context.to_owned(),
        )
    }

    fn time_event(&mut self, number: usize) -> Duration {
        sleep(PAUSE);
        self.node.make_event(number);
        let (started, context) = self.next_start();
        let context: Value = serde_json::from_str(&context).unwrap();
        started
            .duration_since(humantime::parse_rfc3339(context[0]["event"]["time"].as_str().unwrap()).unwrap())
            .unwrap()
    }

    fn time_bare_spawn(&mut self) -> Duration {
        let mut command = Command::new(self.node.host.scratch("hooks/hook"));
        command
            .env_clear()
            .envs(std::env::vars().filter(|(name, _)| name == "LANG" || name.starts_with("LC_")));
        command.env("BINDING_CONTEXT_PATH", "/dev/null");
        sleep(PAUSE);
        let before = SystemTime::now();
        command.status().unwrap();
        self.next_start().0.duration_since(before).unwrap()
    }
}

/// All take turns within each round, so that a change in the machine's load touches each alike.
fn measure_starts() -> bool {
    let [mut plain, mut filtered] = ["", "jqFilter: .name"].map(Timed::new);
    let round = |number| [plain.time_bare_spawn(), plain.time_event(number), filtered.time_event(number)];
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    println!("{:<48}{:>10}{:>10}", format!("Microseconds, over {ROUNDS} rounds"), "median", "99th");
    let names = ["a bare spawn", "from event to start", "the same, with a filter"];
    let [bare, others @ ..] = [0, 1, 2].map(|column| {
        let mut times: Vec<_> = rounds.iter().map(|round| round[column].as_micros() as f64).collect();
        times.sort_by(f64::total_cmp);
        println!("{:<48}{:>10}{:>10}", names[column], times[ROUNDS / 2], times[ROUNDS * 99 / 100]);
        times[ROUNDS / 2]
    });
    let ratios = others.map(|time| time / bare);
    println!("{:<48}{ratios:.2?}  (at most {HIGHEST_RATIO})", "as multiples of a bare spawn");
    ratios.iter().all(|ratio| *ratio <= HIGHEST_RATIO)
}

fn measure_idleness() -> bool {
    let node = Node::new();
    for queue in 0..20 {
        let filter = if queue == 0 { "jqFilter: .name" } else { "" };
        node.host.add_hook(
            &format!("hook{queue}"),
            &on_events("PluginFailed", &format!("queue: q{queue}, {filter}")),
            "",
        );
    }
    node.make_event(0);
    node.host.await_lines("order", 20);
    // For the pool's threads to retire.
    sleep(Duration::from_secs(5));
    let before = node.sum("hook", "voluntary_ctxt_switches:");
    sleep(Duration::from_secs(10));
    let wake_ups = node.sum("hook", "voluntary_ctxt_switches:") - before;
    println!("{:<48}{wake_ups:>10}  (at most 0)", "wake-ups of 20 idle queues in 10 s");
    wake_ups == 0
}

/// One hook keeps up, one has a filter, and one hangs, so that its queue is full by the first reading.
fn measure_memory() -> bool {
    let node = Node::new();
    node.host.add_hook("quick", &on_events("PluginFailed", ""), "rm quick.runs");
    node.host.add_hook(
        "filtered",
        &on_events("PluginFailed", "queue: a, jqFilter: .name"),
        "rm filtered.runs",
    );
    node.host.add_hook("stuck", &on_events("PluginFailed", "queue: b"), "exec tail --pid=$PPID -f /dev/null");
    let [first, last] = [0..EVENTS / 5, EVENTS / 5..EVENTS].map(|numbers| {
        for number in numbers {
            node.make_event(number);
            // A stall of the machine would fill their queues too, and the allocator keeps that high-water mark.
            if number % EVENTS_IN_A_BURST == 0 {
                for name in ["quick", "filtered"] {
                    node.host.hook(name, |hook| hook["queued"] == 0);
                }
            }
        }
        node.sum("signals", "VmRSS:")
    });
    let dropped =
        node.host.get("hooks").iter().map(|hook| hook["dropped"]["tasks"].to_string()).collect::<Vec<_>>();
    println!(
        "{:<48}{first:>10}{last:>10}  (at most {MOST_GROWTH_KIB} more)",
        "KiB after 20,000 and 100,000 events"
    );
    println!("{:<48}{}", "dropped for the filtered, quick and stuck hook", dropped.join(", "));
    last <= first + MOST_GROWTH_KIB
}

fn main() -> ExitCode {
    ExitCode::from(u8::from([measure_starts(), measure_idleness(), measure_memory()].contains(&false)))
}
