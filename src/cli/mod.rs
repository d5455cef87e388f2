//! The command line: parses it, runs the subcommand and turns its outcome into an exit code.

mod args;
mod backup;
mod check;
mod flagfile;
mod grants;
mod hooks;
mod install;
mod invocation;
mod manifest_files;
mod oci_hook;
mod output;
mod queries;
mod serve;
mod signals;
mod snapshot;
mod storage;
mod tables;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use log::Level;

use crate::base::text::printable;
use crate::base::threads::exit_on_panic;
use crate::telemetry::logging::priority_prefix;
use args::{Command, Listing};
use invocation::{Invocation, Refusal};

pub use crate::daemon::LIVE_FLAGS;
pub use args::Cli;

const WRONG_USAGE: u8 = 2;

pub fn main() -> ExitCode {
    exit_on_panic();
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

fn run(Invocation { command, written, files }: Invocation) -> Result<()> {
    match command {
        Command::Serve(flags) => serve::serve(&flags, written, &files),
        Command::Share(flags) => serve::share(flags),
        Command::Check(flags) => check::run(&flags),
        Command::Validate(flags) => serve::validate(&flags, &files),
        Command::Reload(daemon) => serve::reload(&daemon),
        Command::Backup(flags) => backup::back_up(&flags),
        Command::Restore(flags) => backup::restore(&flags),
        Command::Status(query) => queries::status(&query),
        Command::Get { kind: Listing::Installs, name, query, store } => {
            install::get(name.as_deref(), &query, &store.state_dir)
        }
        Command::Get { kind: Listing::OfDaemon(kind), name, query, .. } => {
            queries::get(kind, name.as_deref(), &query)
        }
        Command::Install(flags) => install::install(&flags),
        Command::Uninstall(flags) => install::uninstall(&flags),
        Command::Logs(flags) => install::logs(&flags),
        Command::Pod(flags) => install::pod(&flags),
        Command::Events { follow, query } => queries::events(follow, &query),
        Command::Apply(flags) => storage::apply(&flags),
        Command::Delete(flags) => storage::delete(&flags),
        Command::Snapshot(flags) => snapshot::take(&flags),
        Command::Acquire(flags) => grants::acquire(&flags),
        Command::Release(flags) => grants::release(&flags),
        Command::Wait(flags) => grants::wait(&flags),
        Command::Run(flags) => grants::run(&flags),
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
