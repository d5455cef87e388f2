//! The command line: parses it, runs the subcommand and turns its outcome into an exit code.

mod args;
mod flagfile;
mod grants;
mod oci_hook;
mod queries;
mod tables;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use crossbeam_channel::{Receiver, bounded};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::text::printable;
use crate::threads::spawn_owner;
use crate::timestamp::Timestamp;
use crate::{daemon, share};
use args::{Cli, Command, Logging, Serve};

const WRONG_USAGE: u8 = 2;
/// Reached only by a process that is stuck, as on a log that nobody reads.
const LONGEST_STOP: Duration = Duration::from_secs(3);

pub fn main() -> ExitCode {
    let expansion = flagfile::expand(&Cli::command(), std::env::args_os().collect());
    expansion.warnings.iter().for_each(|warning| complain("warning", warning));
    if !expansion.errors.is_empty() {
        return refuse_flags(&expansion.errors);
    }
    let command = Cli::parse_from(expansion.arguments).command;
    if let Command::Serve(flags) | Command::Validate(flags) = &command {
        let errors = misplaced_directories(flags);
        if !errors.is_empty() {
            return refuse_flags(&errors);
        }
    }
    match run(command, &expansion.files) {
        Ok(()) => ExitCode::SUCCESS,
        // A reader such as `head` has all that it wanted.
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|io| io.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            complain("error", &format!("{error:#}"));
            error.downcast_ref().map_or(ExitCode::FAILURE, grants::CannotRun::exit_code)
        }
    }
}

fn run(command: Command, flag_files: &[PathBuf]) -> Result<()> {
    match command {
        Command::Serve(flags) => {
            let stop = become_service(&flags.logging)?;
            daemon::serve(&flags.config(), &stop)
        }
        Command::Share(flags) => {
            let stop = become_service(&flags.logging)?;
            share::run(&flags.config(), &stop);
            Ok(())
        }
        Command::Validate(flags) => report_valid(&flags, flag_files),
        Command::Status(query) => queries::status(&query),
        Command::Get { kind, name, query } => queries::get(kind, name.as_deref(), &query),
        Command::Events { follow, query } => queries::events(follow, &query),
        Command::Acquire(flags) => grants::acquire(&flags),
        Command::Release(flags) => grants::release(&flags),
        Command::Wait(flags) => grants::wait(&flags),
        Command::Run(flags) => grants::run(&flags),
        Command::OciHook(flags) => oci_hook::report(&flags),
    }
}

fn misplaced_directories(flags: &Serve) -> Vec<String> {
    let check = |(flag, dir): (&str, &PathBuf)| {
        let obstacle = dir.ancestors().find(|path| path.exists()).filter(|nearest| !nearest.is_dir())?;
        Some(format!(
            "{flag}={}: {} is not a directory; choose another path",
            dir.display(),
            obstacle.display()
        ))
    };
    flags.directories().into_iter().filter_map(check).collect()
}

fn report_valid(flags: &Serve, flag_files: &[PathBuf]) -> Result<()> {
    let mut out = io::stdout().lock();
    let verdict = if flag_files.is_empty() { "No --flagfile was given." } else { "The flags are valid." };
    writeln!(out, "{verdict} The daemon would use:")?;
    for (flag, dir) in flags.directories() {
        writeln!(out, "  {flag}={}", printable(&dir.to_string_lossy()))?;
    }
    for (name, wants) in flags.config().grants.standing.into_iter().collect::<BTreeMap<_, _>>() {
        writeln!(out, "  the standing grant {name}, of {}", printable(&wants.to_string()))?;
    }
    Ok(())
}

/// Sets up logging, and returns a channel that is ready after SIGTERM or SIGINT.
fn become_service(logging: &Logging) -> Result<Receiver<()>> {
    env_logger::Builder::new()
        .filter_module(env!("CARGO_CRATE_NAME"), logging.log_level)
        .parse_default_env()
        .format(|out, record| {
            writeln!(
                out,
                "{} {:<5} {}",
                Timestamp::now(),
                record.level(),
                printable(&record.args().to_string())
            )
        })
        .init();
    let mut signals = Signals::new([SIGTERM, SIGINT]).context("cannot listen for signals")?;
    let (running, stop) = bounded(0);
    let wait = move || {
        signals.forever().next();
        drop(running);
        std::thread::sleep(LONGEST_STOP);
        std::process::exit(1);
    };
    spawn_owner("signals", wait).context("cannot start a thread")?;
    Ok(stop)
}

fn refuse_flags(errors: &[String]) -> ExitCode {
    errors.iter().for_each(|error| complain("error", error));
    ExitCode::from(WRONG_USAGE)
}

fn complain(severity: &str, message: &str) {
    // With standard error closed there is nobody left to tell.
    let _ = writeln!(io::stderr(), "{severity}: {}", printable(message));
}
