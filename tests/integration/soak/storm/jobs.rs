//! A job keeps its device until its last process is gone, and no longer.

use std::time::{Duration, Instant};

use tempfile::TempDir;

use super::clients::{Round, Turn};
use super::devices::take_in_shell;
use super::machine::Machine;
use crate::support::*;

pub const ROUNDS: &[Round<Machine>] = &[
    Round("jobs that end by themselves", run_command),
    Round("jobs whose child ends last", |turn| leave_child(turn).is_some()),
    Round("jobs whose child is ended by `release --force`", force_release),
    Round("jobs that outstay their time", outstay_time),
];

/// A job whose command has ended.
struct Job {
    command: Process,
    /// It is `None` after a signal.
    code: Option<i32>,
    _output_dir: TempDir,
}

impl Job {
    /// The job has one GPU. It prints that one's ID on its first line, and goes on with `script`.
    fn run(turn: &Turn<Machine>, flags: &[&str], script: &str) -> Self {
        let script = format!("{}\necho device $IDS\n{script}", take_in_shell(turn.host()));
        let mut command = turn.command(&["run", &turn.name, &gpus(1), "--wait=1s"]);
        let output_dir = tempfile::tempdir().unwrap();
        let mut command =
            Process::spawn(command.args(flags).args(["--", "sh", "-c", &script]), output_dir.path());
        let code = command.exit_code();
        assert!(matches!(code, None | Some(0 | 1)), "{code:?}: {}", command.output());
        Self { command, code, _output_dir: output_dir }
    }

    /// The rest of the line that it has begun with `word`.
    fn printed(&self, word: &str) -> Option<String> {
        self.command.output().lines().find_map(|line| Some(line.strip_prefix(word)?.trim().to_owned()))
    }
}

fn run_command(turn: &Turn<Machine>) -> bool {
    Job::run(turn, &["--device=example.com/null=1"], "true").code == Some(0)
}

/// Returns the child, which is killed when it is dropped.
fn leave_child(turn: &Turn<Machine>) -> Option<Orphan> {
    let job = Job::run(turn, &[], LEAVE_A_CHILD);
    assert!(job.code.is_some(), "a job with no time limit was killed");
    let device = format!("--device-id={GPU}={}", job.printed("device")?);
    let child = Orphan::of(&job.command);
    let rival = turn.cli(&["run", &format!("{}-rival", turn.name), &device, "--wait=200ms", "--", "true"]);
    assert_eq!(rival.code, Some(1), "the device of {} was given away while its child lives", turn.name);
    assert_eq!(turn.grant()["state"], "Ready", "{} has ended before its child", turn.name);
    assert!(!child.has_ended(), "the child of {} was killed", turn.name);
    Some(child)
}

fn force_release(turn: &Turn<Machine>) -> bool {
    let Some(child) = leave_child(turn) else { return false };
    turn.insist(&["release", &turn.name, "--force"]);
    assert!(child.has_ended(), "the child of {} has outlived `release --force`", turn.name);
    true
}

fn outstay_time(turn: &Turn<Machine>) -> bool {
    let began = Instant::now();
    let job = Job::run(turn, &["--time=500ms"], &format!("trap '' TERM; {LEAVE_A_CHILD}; exec sleep 600"));
    let Some(child) = job.printed("child").map(|pid| Orphan(pid.parse().unwrap())) else { return false };
    assert!(began.elapsed() >= Duration::from_millis(500), "{} was ended before its time", turn.name);
    turn.await_end_of_grant();
    assert!(child.has_ended(), "the child of {} has outlived its grant", turn.name);
    true
}
