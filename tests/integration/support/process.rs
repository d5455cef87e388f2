use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::{assert_mentions, eventually, words};

#[derive(Debug, PartialEq)]
pub struct Run {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// Returns what it printed.
    #[track_caller]
    pub fn succeeds(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn fails(&self, code: i32, mentioning: &[&str]) {
        assert_eq!(self.code, Some(code), "{self:?}");
        assert_mentions(&self.stderr, mentioning);
    }
}

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_nodeplug");

/// The path of the plugin in `tests/specimen/`.
pub fn specimen() -> String {
    let program = Path::new(PROGRAM).with_file_name("examples/specimen");
    assert!(program.exists(), "build it with `cargo build --release --example specimen`");
    program.to_str().unwrap().to_owned()
}

pub fn command(program: impl AsRef<OsStr>, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    // Whatever nodeplug, systemd or cluster this machine has must stay out of the tests.
    command.args(arguments).env("NODEPLUG_FLAGFILE", "").env_remove("RUST_LOG").env_remove("NOTIFY_SOCKET");
    command.env_remove("KUBECONFIG");
    command
}

/// gRPC adds threads of these names when it is busy, whatever the number of connections, and keeps a few.
pub fn is_grpcs_spare(thread: &str) -> bool {
    ["default-executo", "event_engine", "grpc_global_tim"].contains(&thread)
}

pub fn nodeplug(arguments: &[&str]) -> Run {
    Run::of(&mut command(PROGRAM, arguments))
}

/// A running program, killed when dropped.
pub struct Process {
    child: Child,
    output: PathBuf,
}

impl Process {
    pub fn spawn(command: &mut Command, dir: &Path) -> Self {
        let (file, output): (File, _) = tempfile::NamedTempFile::new_in(dir).unwrap().keep().unwrap();
        Self { child: command.stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap(), output }
    }

    pub fn logging_to(log: impl Into<Stdio>, command: &mut Command) -> Self {
        Self { child: command.stderr(log).spawn().unwrap(), output: PathBuf::new() }
    }

    #[track_caller]
    pub fn await_thread(&self, name: &str) {
        eventually(|| self.threads(), |names| names.iter().any(|found| found == name));
    }

    /// Their names, sorted.
    pub fn threads(&self) -> Vec<String> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
        let names = tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
        let mut names: Vec<_> = names.map(|name| name.trim_end().to_owned()).collect();
        names.sort();
        names
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn output(&self) -> String {
        fs::read_to_string(&self.output).unwrap_or_default()
    }

    #[track_caller]
    pub fn says(&self, text: &str) {
        eventually(|| self.output(), |output| output.contains(text));
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns once no thread of the process runs.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        let status = format!("/proc/{}/status", self.pid());
        eventually(|| fs::read_to_string(&status).unwrap(), |status| status.contains("T (stopped)"));
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        eventually(|| self.child.try_wait().unwrap(), Option::is_some).and_then(|status| status.code())
    }

    /// A figure of its memory, such as `VmRSS:`.
    #[allow(dead_code, reason = "only the benchmarks use it")]
    pub fn mebibytes(&self, figure: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        words(&status).iter().find(|line| line[0] == figure).unwrap()[1].parse::<f64>().unwrap() / 1024.0
    }

    /// How many entries `/proc/PID/<dir>` has.
    pub fn count(&self, dir: &str) -> usize {
        fs::read_dir(format!("/proc/{}/{dir}", self.pid())).unwrap().count()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- output of process {}:\n{}", self.pid(), self.output());
        }
    }
}
