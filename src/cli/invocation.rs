//! Turns the process's command line and its flag files into a checked command.

use std::ffi::OsStr;
use std::path::PathBuf;

use clap::{ArgMatches, CommandFactory, FromArgMatches};

use super::args::{Cli, Command, Serve};
use super::flagfile::{self, Expansion};
use crate::daemon::Written;

pub struct Invocation {
    pub command: Command,
    pub written: Written,
    pub files: Vec<PathBuf>,
}

pub enum Refusal {
    Flags(Vec<String>),
    /// A usage error, or a request for help.
    Usage(clap::Error),
}

impl Invocation {
    /// Reads the command line and its flag files. It also returns the warnings about them.
    pub fn read() -> (Result<Self, Refusal>, Vec<String>) {
        let mut program = Cli::command();
        let Expansion { arguments, files, warnings, errors } =
            flagfile::expand(&program, std::env::args_os().collect());
        if !errors.is_empty() {
            return (Err(Refusal::Flags(errors)), warnings);
        }
        let parsed = program.try_get_matches_from_mut(arguments).and_then(|matches| {
            let command = Cli::from_arg_matches(&matches)?.command;
            Ok(Self { command, written: written(&program, &matches).unwrap_or_default(), files })
        });
        (parsed.map_err(Refusal::Usage).and_then(Self::checked), warnings)
    }

    fn checked(self) -> Result<Self, Refusal> {
        let errors = match &self.command {
            Command::Serve(flags) | Command::Validate(flags) => misplaced_directories(flags),
            _ => Vec::new(),
        };
        if errors.is_empty() { Ok(self) } else { Err(Refusal::Flags(errors)) }
    }
}

fn written(program: &clap::Command, matches: &ArgMatches) -> Option<Written> {
    let (name, matches) = matches.subcommand()?;
    let flags = program.find_subcommand(name)?.get_arguments().filter_map(|flag| {
        let values = matches.try_get_raw(flag.get_id().as_str()).ok()?.into_iter().flatten();
        Some((format!("--{}", flag.get_long()?), values.map(OsStr::to_owned).collect()))
    });
    Some(flags.collect())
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
