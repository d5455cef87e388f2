//! The command line: parses it, runs the subcommand and turns its outcome into an exit code.

mod args;
mod backup;
mod check;
mod completion;
mod delete;
mod detach;
mod flagfile;
mod get;
mod grants;
mod history;
mod hooks;
mod install;
mod invocation;
mod job_log;
mod manifest_files;
mod oci_hook;
mod output;
mod queries;
mod serve;
mod sharing;
mod signals;
mod snapshot;
mod storage;
mod tables;
mod time_notices;
mod top;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::CommandFactory;
use log::Level;

use crate::base::text::printable;
use crate::base::threads::exit_on_panic;
use crate::daemon::heap;
use crate::telemetry::logging::priority_prefix;
use args::Command;
use invocation::{Invocation, Refusal};

pub use crate::daemon::LIVE_FLAGS;
pub use args::Cli;
pub use completion::VARIABLE as COMPLETION_VARIABLE;

const WRONG_USAGE: u8 = 2;

pub fn main() -> ExitCode {
    exit_on_panic();
    completion::answer_if_asked();
    // This comes before the flags are read, since a flag file may be a pipe, which can be read only once.
    if flagfile::first_word(std::env::args_os().collect()).is_some_and(|word| word == "serve") {
        // SAFETY: the program has not started a thread yet.
        unsafe { heap::turn_off_thread_caches() };
    }
    let (invocation, warnings) = Invocation::read();
    // `reload` prints no warnings here. The daemon reads the same file, and its answer has them.
    if !matches!(invocation, Ok(Invocation { command: Command::Reload(_), .. })) {
        for warning in &warnings {
            complain(Severity::Warning, warning);
        }
    }
    match invocation.map(run) {
        Ok(Ok(())) => ExitCode::SUCCESS,
        Ok(Err(error)) => {
            complain(Severity::Error, &format!("{error:#}"));
            error.downcast_ref().map_or(ExitCode::FAILURE, grants::CannotRun::exit_code)
        }
        Err(Refusal::Flags(errors)) => {
            for error in &errors {
                complain(Severity::Error, error);
            }
            ExitCode::from(WRONG_USAGE)
        }
        Err(Refusal::Usage(error)) => error.exit(),
    }
}

/// The program without its hidden subcommands, for the man pages and for completion.
pub fn public_commands() -> clap::Command {
    let program = Cli::command();
    let shown = program.get_subcommands().filter(|command| !command.is_hide_set());
    clap::Command::new("nodeplug")
        .version(env!("CARGO_PKG_VERSION"))
        .about(program.get_about().cloned().unwrap_or_default())
        .args(program.get_arguments())
        .subcommands(shown)
        .subcommand_required(true)
}

fn run(Invocation { command, written, files }: Invocation) -> Result<()> {
    match command {
        Command::Serve(flags) => serve::serve(&flags, written, &files),
        Command::Share(flags) => serve::share(flags),
        Command::Check(flags) => check::run(&flags),
        Command::Validate(flags) => serve::validate(&flags, &files),
        Command::Reload(daemon) => serve::reload(&daemon),
        Command::Backup(flags) => backup::back_up(&flags),
        Command::Restore(flags) => backup::restore(&flags),
        Command::Status { check, query } => queries::status(check, &query),
        Command::Top(daemon) => top::show(&daemon.run_dir),
        Command::Get(flags) => get::get(&flags),
        Command::Describe(flags) => get::describe(&flags),
        Command::Install(flags) => install::install(&flags),
        Command::Uninstall(flags) => install::uninstall(&flags),
        Command::Logs(flags) if install::has_log(&flags.name) => install::logs(&flags),
        Command::Logs(flags) => job_log::show(&flags),
        Command::Pod(flags) => install::pod(&flags),
        Command::Events { follow, query } => queries::events(follow, &query),
        Command::Apply(flags) => storage::apply(&flags),
        Command::Delete(flags) => delete::delete(&flags),
        Command::Snapshot(flags) => snapshot::take(&flags),
        Command::Acquire(flags) => grants::acquire(&flags),
        Command::Release(flags) => grants::release(&flags),
        Command::Wait(flags) => grants::wait(&flags),
        Command::Run(flags) => grants::run(&flags),
        Command::Supervise => detach::supervise(),
        Command::TimeNotices(flags) => time_notices::give(&flags),
        Command::Cancel(flags) => sharing::cancel(&flags),
        Command::Move(flags) => sharing::move_request(&flags),
        Command::History(flags) => history::history(&flags),
        Command::Usage(flags) => history::usage(&flags),
        Command::Cordon(flags) => sharing::cordon(&flags),
        Command::Uncordon(device) => sharing::uncordon(&device),
        Command::Hook(flags) => hooks::run(&flags),
        Command::OciHook(flags) => oci_hook::report(&flags),
        Command::RunDir(daemon) => {
            Ok(output::Stdout.write_all(daemon.run_dir.as_os_str().as_encoded_bytes())?)
        }
    }
}

#[derive(Clone, Copy)]
enum Severity {
    Error,
    Warning,
    Notice,
    Waiting,
}

fn complain(severity: Severity, message: &str) {
    let (level, word) = match severity {
        Severity::Error => (Level::Error, "error"),
        Severity::Warning => (Level::Warn, "warning"),
        Severity::Notice => (Level::Info, "notice"),
        Severity::Waiting => (Level::Info, "waiting"),
    };
    // With standard error closed there is nobody left to tell.
    let _ = writeln!(io::stderr(), "{}{word}: {}", priority_prefix(level), printable(message));
}
