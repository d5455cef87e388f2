//! jq filters, run by jaq in a process of their own. Inside the daemon, one that loops, recurses or
//! allocates without end could not be stopped.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use jaq_core::data::JustLut;
use jaq_core::load::{self, Arena, File, Loader};
use jaq_core::{Compiler, Ctx, Vars};
use jaq_json::Val;
use nix::unistd::alarm;
use rustix::process::{Resource, Rlimit, setrlimit};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::run::Environment;
use crate::text::clipped;

pub const SUBCOMMAND: &str = "jq-filter";
const MAX_SECONDS: u32 = 5;
const MAX_MEMORY_BYTES: u64 = 256 << 20;
const MAX_RESULT_BYTES: usize = 1 << 20;

/// jq has these, and jaq does not.
const DEFINITIONS: &str = "def IN(s): . as $x | any(s; . == $x); def IN(source; s): any(source; IN(s));";

type Compiled = jaq_core::Filter<JustLut<Val>>;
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

    fn ask(&mut self, question: &Question) -> Answer {
        self.helper.take_if(|helper| !matches!(helper.process.try_wait(), Ok(None)));
        let helper = match &mut self.helper {
            Some(helper) => helper,
            none => none.insert(Helper::start(&self.environment).map_err(|cause| {
                format!("cannot be started: {cause}; check the daemon's limits on tasks and open files")
            })?),
        };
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

fn compile(filter: &str) -> Result<Compiled, String> {
    let definitions = jaq_core::defs().chain(jaq_std::defs()).chain(jaq_json::defs());
    let functions = jaq_core::funs().chain(jaq_std::funs()).chain(jaq_json::funs());
    let (code, arena) = (format!("{DEFINITIONS} env as $ENV | {filter}"), Arena::default());
    let expected = |what: &str, rest: &str| match rest {
        "" => format!("expected {what} at its end"),
        rest => format!("expected {what} at {rest:.40?}"),
    };
    let modules = Loader::new(definitions).load(&arena, File { code: code.as_str(), path: () });
    let modules = modules.map_err(|errors| {
        let first = errors.into_iter().find_map(|(_, error)| match error {
            load::Error::Io(errors) => errors.into_iter().next().map(|(_, error)| error),
            load::Error::Lex(errors) => errors.first().map(|(what, rest)| expected(what.as_str(), rest)),
            load::Error::Parse(errors) => errors.first().map(|(what, rest)| expected(what.as_str(), rest)),
        });
        first.unwrap_or_default()
    })?;
    Compiler::default().with_funs(functions).compile(modules).map_err(|errors| {
        let first = errors.into_iter().flat_map(|(_, errors)| errors).next();
        first.map(|(name, what)| format!("there is no {} {name}", what.as_str())).unwrap_or_default()
    })
}

fn evaluate(filter: &Compiled, input: &str) -> Answer {
    let input =
        jaq_json::read::parse_single(input.as_bytes()).map_err(|cause| format!("got no JSON: {cause}"))?;
    let (mut outputs, mut bytes) = (Vec::new(), 0);
    for output in filter.id.run((Ctx::<JustLut<Val>>::new(&filter.lut, Vars::new([])), input)) {
        let output = match output.map_err(|exception| exception.get_err()) {
            Ok(output) => output.to_string(),
            Err(Ok(error)) => return Err(format!("failed: {}; correct it", clipped(&error.to_string()))),
            Err(Err(halt)) => match halt.get_halt() {
                Ok(0) => break,
                _ => return Err("halted with an error; correct it".to_owned()),
            },
        };
        bytes += output.len();
        if bytes > MAX_RESULT_BYTES {
            return Err("gave more than 1 MiB; make it select less".to_owned());
        }
        outputs.push(output);
    }
    Ok(outputs)
}
