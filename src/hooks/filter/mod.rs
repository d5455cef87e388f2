//! jq filters, run by jaq in a process of their own. Inside the daemon, one that loops, recurses or
//! allocates without end could not be stopped.

mod dialect;

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::Duration;

use nix::unistd::alarm;
use rustix::process::{Resource, Rlimit, setrlimit};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::run::Environment;
use crate::files::is_shortage;
use crate::text::clipped;
use crate::threads::{Backoff, Cancel};
use dialect::{compile, evaluate};

pub const SUBCOMMAND: &str = "jq-filter";
const MAX_SECONDS: u32 = 5;
const MAX_MEMORY_BYTES: u64 = 256 << 20;

/// The outputs, as JSON texts.
type Answer = Result<Vec<String>, String>;

#[derive(Serialize, Deserialize)]
struct Question {
    filter: String,
    /// JSON text. Without it, the filter is only compiled.
    input: Option<String>,
}

/// Starts its process when it is first needed, and again after that has died. An error reads on from "the filter".
pub struct Filters {
    environment: Environment,
    helper: Option<Helper>,
}

struct Helper {
    process: Child,
    questions: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Filters {
    pub fn new(environment: Environment) -> Self {
        Self { environment, helper: None }
    }

    pub fn check(&mut self, filter: &str) -> Result<(), String> {
        self.ask(&Question { filter: filter.to_owned(), input: None }).map(drop)
    }

    /// No output gives null, and several give an array.
    pub fn apply(&mut self, filter: &str, input: String) -> Result<Value, String> {
        let outputs = self.ask(&Question { filter: filter.to_owned(), input: Some(input) })?;
        let outputs =
            outputs.iter().map(|output| serde_json::from_str(output)).collect::<Result<Vec<Value>, _>>();
        let mut outputs =
            outputs.map_err(|cause| format!("gave a value that is not JSON ({cause}); correct it"))?;
        Ok(if outputs.len() > 1 { outputs.into() } else { outputs.pop().unwrap_or_default() })
    }

    /// Whether the latest filter went past a limit of time or memory, or its process failed in another way.
    pub fn is_down(&mut self) -> bool {
        self.helper.as_mut().is_none_or(|helper| !matches!(helper.process.try_wait(), Ok(None)))
    }

    /// Waits out a shortage that keeps the process from starting, for a caller who would otherwise lose its input.
    pub fn await_start(&mut self, cancel: &Cancel) {
        const PAUSES: Backoff = Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(1) };
        let may_pass = |cause: &io::Error| is_shortage(cause) || cause.kind() == io::ErrorKind::WouldBlock;
        // Any other failure comes again with the question.
        let _ = PAUSES.retry(cancel, || self.helper().map(drop), may_pass);
    }

    fn helper(&mut self) -> io::Result<&mut Helper> {
        self.helper.take_if(|helper| !matches!(helper.process.try_wait(), Ok(None)));
        match &mut self.helper {
            Some(helper) => Ok(helper),
            none => Ok(none.insert(Helper::start(&self.environment)?)),
        }
    }

    fn ask(&mut self, question: &Question) -> Answer {
        let helper = self.helper().map_err(|cause| {
            format!("cannot be started: {cause}; check the daemon's limits on tasks and open files")
        })?;
        helper.ask(question).unwrap_or_else(|_| match helper.end() {
            Some(libc::SIGALRM) => Err(format!("took more than {MAX_SECONDS} s; look for an endless loop")),
            _ => Err("ran out of memory or was killed; look for an endless loop or recursion".to_owned()),
        })
    }
}

impl Helper {
    fn start(environment: &Environment) -> io::Result<Self> {
        // That path is this very program, even after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("nodeplug")
            .arg(SUBCOMMAND)
            .env_clear()
            .envs(environment)
            .current_dir("/")
            .process_group(0);
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let (questions, answers) =
            process.stdin.take().zip(process.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self { process, questions, answers: BufReader::new(answers) })
    }

    fn ask(&mut self, question: &Question) -> io::Result<Answer> {
        self.questions.write_all((serde_json::to_string(question)? + "\n").as_bytes())?;
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }

    /// Returns the signal of which it died.
    fn end(&mut self) -> Option<i32> {
        let _ = self.process.kill();
        self.process.wait().ok()?.signal()
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.end();
    }
}

/// jq's errors quote the values that they are about.
pub fn discreet(error: String, kind: &str) -> String {
    match kind == "Secret" && error.starts_with("failed: ") {
        true => "failed, for a cause that may quote the Secret; try it on that with jq".to_owned(),
        false => error,
    }
}

/// The helper's side: answers each line of standard input with one line. It dies of what exceeds a limit.
pub fn serve() -> io::Result<()> {
    for (resource, limit) in [(Resource::Data, MAX_MEMORY_BYTES), (Resource::Core, 0)] {
        // It fails only where the limit is lower already.
        let _ = setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) });
    }
    let mut compiled = HashMap::new();
    for line in io::stdin().lines() {
        let Question { filter, input } = serde_json::from_str(&line?)?;
        alarm::set(MAX_SECONDS);
        let filter = compiled.entry(filter).or_insert_with_key(|filter| compile(filter));
        let answer: Answer = match (filter, input) {
            (Ok(filter), Some(input)) => evaluate(filter, &input),
            (Ok(_), None) => Ok(Vec::new()),
            (Err(error), _) => Err(format!("does not compile: {}; correct it", clipped(error))),
        };
        alarm::cancel();
        io::stdout().write_all((serde_json::to_string(&answer)? + "\n").as_bytes())?;
    }
    Ok(())
}
