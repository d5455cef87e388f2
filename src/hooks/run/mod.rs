//! One call of a hook, from start to end, on the calling thread.

mod files;
mod output;
mod process;
mod strays;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::io::Errno;

use super::config::{self, Config};
use super::context::Contexts;
use super::discovery::HookFile;
use super::filter::Filters;
use super::metrics::{Operations, parse_operations};
use super::trust;
use crate::base::files::unless_short;
use crate::base::secrets;
use crate::base::text::clipped;
use crate::hooks::error::RunFailed;
use files::RunFiles;
use process::{Fault, supervise};
use strays::Mark;

pub use files::Responses;
pub use output::LogProxy;
pub use process::{Stream, Usage};

const LONGEST_CONFIG_CALL: Duration = Duration::from_secs(30);
/// The limit on one run's output, on both streams together.
const MAX_OUTPUT_BYTES: usize = 64 << 20;

pub type Environment = BTreeMap<OsString, OsString>;

/// What all calls share.
#[derive(Clone)]
pub struct Runner {
    pub hooks_dir: PathBuf,
    /// Where each run gets a directory.
    pub tmp_dir: PathBuf,
    pub keep_files: bool,
    pub environment: Environment,
    /// The values that hooks are passed from our environment on request. Members must not see them.
    pub secrets: Vec<String>,
    pub timeout: Duration,
}

pub struct Outcome {
    pub result: Result<Operations, RunFailed>,
    /// The hook has ended by itself, with an exit code other than 0.
    pub has_error_code: bool,
    /// Unset if the hook was not started.
    pub usage: Option<Usage>,
    pub kept_files: Option<PathBuf>,
    /// The patch and the responses are read even after a failure.
    pub patch: Result<Vec<u8>, RunFailed>,
    pub responses: Responses,
}

impl Outcome {
    fn failed(error: RunFailed) -> Self {
        let responses = Responses { admission: Ok(Vec::new()), conversion: Ok(Vec::new()) };
        Self {
            result: Err(error),
            has_error_code: false,
            usage: None,
            kept_files: None,
            patch: Ok(Vec::new()),
            responses,
        }
    }
}

impl Runner {
    /// Ends the runs that a daemon left when it was killed, which would overlap with their repeats.
    pub fn clear_up(&self) {
        if self.tmp_dir.exists() {
            if let Err(cause) = Mark::of_all(&self.tmp_dir).kill() {
                log::warn!(
                    "cannot look for the hooks that an earlier daemon has left: {cause}; end them yourself"
                );
            }
            if !self.keep_files {
                // Files that cannot be removed do no harm.
                let _ = fs::remove_dir_all(&self.tmp_dir);
            }
        }
    }

    /// Makes the `--config` call. It ends early once `stop` is readable or closed.
    pub fn load(&self, hook: &HookFile, stop: &PipeReader) -> Result<Config, RunFailed> {
        if let Some(refusal) = &hook.refusal {
            return Err(refusal.clone().into());
        }
        files::create_parent(&self.tmp_dir)?;
        let (mut command, mark) = self.command(hook)?;
        command.arg("--config").current_dir(&self.hooks_dir);
        let mut printed = Vec::new();
        let mut complaints = Vec::new();
        let mut bytes = 0;
        let timeout = self.timeout.min(LONGEST_CONFIG_CALL);
        let (_, ended) = supervise(&mut command, &mark, timeout, stop, &mut |stream, chunk| {
            bytes += chunk.len();
            let has_room = bytes <= config::MAX_BYTES;
            let kept = if stream == Stream::Stdout { &mut printed } else { &mut complaints };
            if has_room {
                kept.extend(chunk);
            }
            has_room
        });
        ended.map_err(|fault| {
            let complaints = secrets::hide(&self.secrets, &String::from_utf8_lossy(&complaints));
            RunFailed(match (fault, complaints.trim().lines().last()) {
                (Fault::NotStarted(cause), _) => explain_failure_to_start(&hook.path, &cause),
                (Fault::Flooded, _) => {
                    "--config printed more than 1 MiB; print only the configuration".to_owned()
                }
                (fault, Some(line)) => {
                    format!("--config {fault}, after it printed: {}", clipped(line.trim()))
                }
                (fault, None) => format!("--config {fault}; make it print its configuration and exit 0"),
            })
        })?;
        let config = Config::parse(&printed).map_err(|error| {
            RunFailed(format!(
                "its configuration is wrong: {}",
                secrets::hide(&self.secrets, &error.to_string())
            ))
        })?;
        let mut filters = Filters::new(self.environment.clone());
        for (binding, filter) in config.filters() {
            filters
                .check(filter)
                .map_err(|error| RunFailed(format!("the jqFilter of {:?} {error}", binding.name)))?;
        }
        Ok(config)
    }

    /// Runs the hook. The run ends early once `stop` is readable or closed.
    pub fn run(
        &self,
        hook: &HookFile,
        timeout: Option<Duration>,
        contexts: Contexts,
        stop: &PipeReader,
        output: &mut dyn FnMut(Stream, &[u8]),
    ) -> Outcome {
        let prepared = self.command(hook).and_then(|command| {
            Ok((command, RunFiles::prepare(&self.tmp_dir, &hook.name, contexts, self.keep_files)?))
        });
        let ((mut command, mark), files) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return Outcome::failed(error),
        };
        command.envs(files.variables()).current_dir(hook.path.with_file_name(""));
        let timeout = timeout.unwrap_or(self.timeout);
        let mut bytes = 0;
        let (usage, ended) = supervise(&mut command, &mark, timeout, stop, &mut |stream, chunk| {
            bytes += chunk.len();
            output(stream, chunk);
            bytes <= MAX_OUTPUT_BYTES
        });
        let has_error_code = matches!(&ended, Err(Fault::Failed(status)) if status.code().is_some());
        let result =
            ended.map_err(|fault| RunFailed(explain(&hook.path, fault))).and_then(|()| read_metrics(&files));
        let kept_files = self.keep_files.then(|| files.dir().to_owned());
        Outcome {
            result,
            has_error_code,
            usage,
            kept_files,
            patch: files.patch(),
            responses: files.responses(),
        }
    }

    fn command(&self, hook: &HookFile) -> Result<(Command, Mark), RunFailed> {
        // The check is repeated, since a directory above the hook may have become writable since the scan, with no
        // inotify event.
        trust::check(&hook.path, &self.hooks_dir)?;
        let mut command = Command::new(&hook.path);
        let mark = Mark::of_one(&self.tmp_dir);
        command.env_clear().envs(&self.environment).envs([mark.variable()]);
        Ok((command, mark))
    }
}

fn read_metrics(files: &RunFiles) -> Result<Operations, RunFailed> {
    parse_operations(&files.metrics()?)
        .map_err(|error| RunFailed(format!("it wrote broken metrics: {error}")))
}

fn explain(hook: &Path, fault: Fault) -> String {
    let advice = match &fault {
        Fault::NotStarted(cause) => return explain_failure_to_start(hook, cause),
        Fault::Flooded => "make it print less than 64 MiB",
        Fault::TimedOut(_) => {
            "find out what it waits for, or raise settings.executionTimeout, --hook-timeout or a webhook's timeoutSeconds"
        }
        Fault::LeftBehind(_) => "have it wait for that, or start that with setsid or systemd-run",
        Fault::Failed(_) => "see its output",
        Fault::Stopped | Fault::Unaccounted(_) => return format!("it {fault}"),
    };
    format!("it {fault}; {advice}")
}

/// The kernel's errors are about the interpreter, and read as if they were about the hook.
fn explain_failure_to_start(hook: &Path, cause: &io::Error) -> String {
    let line = first_line(hook).unwrap_or_default();
    let advice = match (Errno::from_io_error(cause), line.strip_prefix(b"#!")) {
        (Some(Errno::NOEXEC), _) => {
            "begin it with a line such as #!/bin/sh, and no byte order mark".to_owned()
        }
        (Some(Errno::NOENT), Some(interpreter)) => {
            format!("install its interpreter, {}", String::from_utf8_lossy(interpreter.trim_ascii()))
        }
        (Some(Errno::ACCESS), _) => "check its mode, and that it is not on a noexec mount".to_owned(),
        _ => "check the file, and the daemon's limits on tasks and open files".to_owned(),
    };
    format!("cannot start it: {cause}; {advice}")
}

/// Returns the file's first line with its line ending. The line is empty if the file cannot be read. Only a shortage
/// of resources is an error.
pub fn first_line(file: &Path) -> io::Result<Vec<u8>> {
    const LONGEST_INTERPRETER_LINE: u64 = 256;
    let mut line = Vec::new();
    let read = |file: File| BufReader::new(file.take(LONGEST_INTERPRETER_LINE)).read_until(b'\n', &mut line);
    unless_short(File::open(file).and_then(read))?;
    Ok(line)
}
