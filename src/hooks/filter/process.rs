//! One `jq` process, which applies one filter to each input that it is sent.
//!
//! It reads an array of inputs, and then a null. It writes a line for each output, one more if the filter fails,
//! and for the null a line that ends the answer. So an empty array shows that the filter has compiled.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};
use serde::Deserialize;
use serde_json::Value;

use super::FilterError;
use crate::base::text::clipped;
use crate::hooks::run::Environment;

pub const MAX_TIME: Duration = Duration::from_secs(5);
/// The API server stores no larger object.
pub const MAX_OUTPUT_BYTES: usize = 4 << 20;
const PRELUDE: &str = include_str!("prelude.jq");
const MAX_MEMORY_BYTES: u64 = 256 << 20;
/// The wrapping of an output counts towards no limit.
const WRAPPING_BYTES: usize = r#"{"output":}"#.len() + 1;
/// jq's exit code for a program that does not compile.
const DOES_NOT_COMPILE: i32 = 3;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Line {
    Output(Value),
    Error(Value),
    End,
}

pub struct Jq {
    child: Child,
    /// Its standard input and output. Unlike a pipe, a socket has timeouts.
    stream: BufReader<UnixStream>,
    /// The time that it has spent on inputs, which is at least its CPU time.
    busy: Duration,
    cpu_limit: u64,
    inputs: u64,
}

impl Jq {
    /// Returns once the filter has compiled.
    pub fn start(filter: &str, environment: &Environment) -> Result<Self, FilterError> {
        // jq 1.6 takes no carriage return.
        let filter = filter.replace("\r\n", "\n");
        if let Some(jq) = Self::launch(&filter, environment)? {
            return Ok(jq);
        }
        if let Some(error) = compile_error(&filter, environment)? {
            return Err(FilterError::Invalid(error));
        }
        // To jq, a program that has only comments or definitions is the identity.
        let no_expression = "it is no plain expression, and a filter cannot import modules";
        Self::launch(&format!("{filter}\n."), environment)?
            .ok_or(FilterError::Invalid(no_expression.to_owned()))
    }

    /// `None` if the filter does not compile within our program.
    fn launch(filter: &str, environment: &Environment) -> Result<Option<Self>, FilterError> {
        let (ours, theirs) = UnixStream::pair()?;
        let input = OwnedFd::from(theirs.try_clone()?);
        let child = command(&program(filter), environment)?
            .stdin(input)
            .stdout(OwnedFd::from(theirs))
            .stderr(Stdio::null())
            .spawn()?;
        let mut jq =
            Self { child, stream: BufReader::new(ours), busy: Duration::ZERO, cpu_limit: 0, inputs: 0 };
        match jq.ask("") {
            Ok(_) => Ok(Some(jq)),
            Err(FilterError::Exited) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn evaluate(&mut self, input: &str) -> Result<Vec<Value>, FilterError> {
        self.inputs += 1;
        self.ask(input)
    }

    /// How many inputs the process has been given.
    pub fn inputs(&self) -> u64 {
        self.inputs
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    fn ask(&mut self, inputs: &str) -> Result<Vec<Value>, FilterError> {
        self.limit_cpu_time();
        let began = Instant::now();
        let answer = self.exchange(&format!("[{inputs}]\nnull\n"), began + MAX_TIME);
        self.busy += began.elapsed();
        // The process is ended, since the rest of this answer would be mistaken for the next answer.
        if !matches!(answer, Ok(_) | Err(FilterError::Failed(_))) {
            self.end();
        }
        answer
    }

    fn exchange(&mut self, question: &str, deadline: Instant) -> Result<Vec<Value>, FilterError> {
        self.stream.get_ref().set_write_timeout(Some(MAX_TIME))?;
        // If the process has gone, reading shows why.
        let _ = self.stream.get_mut().write_all(question.as_bytes());
        let mut outputs = Vec::new();
        let mut error = None;
        let mut room = MAX_OUTPUT_BYTES;
        while let Some(line) = self.read_line(room + WRAPPING_BYTES, deadline)? {
            room = room.saturating_sub(line.len().saturating_sub(WRAPPING_BYTES));
            match serde_json::from_slice(&line).map_err(FilterError::Unreadable)? {
                Line::Output(output) => outputs.push(output),
                Line::Error(Value::String(message)) => error = Some(message),
                Line::Error(value) => error = Some(value.to_string()),
                Line::End => return error.map_or(Ok(outputs), |message| Err(FilterError::Failed(message))),
            }
        }
        let status = self.child.wait()?;
        match status.code() {
            // The filter has called `halt`.
            Some(0) => Ok(outputs),
            Some(_) => Err(FilterError::Exited),
            // The limit on CPU time comes before the deadline if the daemon was stopped for a while.
            None if status.signal() == Some(libc::SIGXCPU) => Err(FilterError::TooSlow),
            None => Err(FilterError::Killed),
        }
    }

    /// Returns `None` once the process has closed its output.
    fn read_line(&mut self, max_bytes: usize, deadline: Instant) -> Result<Option<Vec<u8>>, FilterError> {
        let left = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        self.stream.get_ref().set_read_timeout(Some(left.ok_or(FilterError::TooSlow)?))?;
        let mut line = Vec::new();
        match self.stream.by_ref().take(max_bytes as u64).read_until(b'\n', &mut line) {
            Ok(_) if line.ends_with(b"\n") => Ok(Some(line)),
            Ok(read) if read == max_bytes => Err(FilterError::TooLarge),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => Err(FilterError::TooSlow),
            Ok(_) | Err(_) => Ok(None),
        }
    }

    /// Limits the process's CPU time. Normally the deadline ends a filter that loops, but this limit also works after
    /// the daemon has been killed.
    fn limit_cpu_time(&mut self) {
        let seconds = (self.busy + 2 * MAX_TIME).as_secs();
        if std::mem::replace(&mut self.cpu_limit, seconds) != seconds {
            let limit = Rlimit { current: Some(seconds), maximum: getrlimit(Resource::Cpu).maximum };
            // It fails only where the limit is lower already.
            let _ = prlimit(Some(Pid::from_child(&self.child)), Resource::Cpu, limit);
        }
    }

    fn end(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Jq {
    fn drop(&mut self) {
        self.end();
    }
}

/// Wraps the filter in our program. The filter appears twice, so that a filter with unmatched brackets cannot compile
/// by pairing them with ours.
fn program(filter: &str) -> String {
    let answer = format!("try (({filter}\n) | {{output: .}}) catch {{error: .}}");
    let end = format!("def unused: {filter}\n; \"end\"");
    format!("{PRELUDE} if . == null then ({end}) else .[] | {answer} end")
}

/// jq's own words about the filter alone, without our program around it.
fn compile_error(filter: &str, environment: &Environment) -> io::Result<Option<String>> {
    let output = command(filter, environment)?.stdin(Stdio::null()).output()?;
    if output.status.code() != Some(DOES_NOT_COMPILE) {
        return Ok(None);
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    // The lines after the first repeat the filter, which may hold a secret.
    let first = complaint.lines().next().unwrap_or_default();
    let first = first.trim_start_matches("jq: error: ").trim_end_matches(':');
    Ok(Some(clipped(&first.replace(" (Unix shell quoting issues?)", ""))))
}

/// The program goes in a file, since a patch's filter may hold a secret and every user can read arguments.
fn command(program: &str, environment: &Environment) -> io::Result<Command> {
    let mut file = File::from(memfd_create("filter", MemfdFlags::CLOEXEC)?);
    file.write_all(program.as_bytes())?;
    let mut command = Command::new("jq");
    command
        .args(["--compact-output", "--unbuffered", "--from-file"])
        .arg(format!("/proc/self/fd/{}", file.as_raw_fd()))
        .env_clear()
        .envs(environment)
        .current_dir("/")
        .process_group(0);
    let prepare = move || {
        for (resource, limit) in [(Resource::Data, MAX_MEMORY_BYTES), (Resource::Core, 0)] {
            // It fails only where the limit is lower already.
            let _ = setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) });
        }
        Ok(fcntl_setfd(&file, FdFlags::empty())?)
    };
    // SAFETY: Between fork and exec, `prepare` makes only system calls. It takes no lock and allocates nothing.
    unsafe { command.pre_exec(prepare) };
    Ok(command)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_that_the_limit_on_cpu_time_ends_counts_as_too_slow() {
        let mut jq = Jq::start("last(repeat(1))", &std::env::vars_os().collect()).unwrap();
        let limit = Rlimit { current: Some(1), maximum: getrlimit(Resource::Cpu).maximum };
        prlimit(Some(Pid::from_child(&jq.child)), Resource::Cpu, limit).unwrap();
        let answer = jq.exchange("[1]\nnull\n", Instant::now() + Duration::from_secs(60));
        assert!(matches!(answer, Err(FilterError::TooSlow)), "{answer:?}");
        assert!(jq.has_ended());
    }
}
