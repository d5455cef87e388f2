//! Replaces each `--flagfile` on the command line with the flags in it that apply to the subcommand.

#[cfg(test)]
mod tests;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use clap::{Arg, Command};

use super::args::DIR;
use crate::base::error::Invalid;
use crate::base::text::{clipped, nearest};
use crate::rpc::FileId;

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_FILES: usize = 64;
const MAX_ERRORS: usize = 20;
const FLAGFILE: &str = "flagfile";
const INSTALLED: &str = "/etc/nodeplug/nodeplug.flags";
/// `check` must keep out of the installed daemon's root directory. The others are given all that they need.
const WITHOUT_IMPLIED_FILE: [&str; 5] = ["check", "oci-hook", "pod", "supervise", "time-notices"];
pub const VARIABLE: &str = "NODEPLUG_FLAGFILE";

#[derive(Default)]
pub struct Expansion {
    pub arguments: Vec<OsString>,
    pub files: Vec<PathBuf>,
    pub warnings: Vec<String>,
    pub errors: Vec<String>,
}

enum Argument {
    Plain(OsString),
    Flagfile(PathBuf),
}

/// The first argument that does not name a flag file. It reads no file.
pub fn first_word(command_line: Vec<OsString>) -> Option<OsString> {
    recognise(command_line).into_iter().skip(1).find_map(|argument| match argument {
        Argument::Plain(word) => Some(word),
        Argument::Flagfile(_) => None,
    })
}

pub fn expand(program: &Command, command_line: Vec<OsString>) -> Expansion {
    let mut arguments = recognise(command_line.clone());
    let subcommand = arguments.iter().enumerate().skip(1).find_map(|(position, argument)| match argument {
        Argument::Plain(word) => Some((position, program.find_subcommand(word)?)),
        Argument::Flagfile(_) => None,
    });
    let Some((position, subcommand)) = subcommand else {
        return Expansion { arguments: command_line, ..Expansion::default() };
    };
    // A file that is named before the subcommand still holds the subcommand's flags.
    if arguments[1..position].iter().all(|argument| matches!(argument, Argument::Flagfile(_))) {
        arguments[1..=position].rotate_right(1);
    }

    let implied = implied_file(subcommand.get_name(), &arguments);
    // A mistake in a line that is meant for the daemon must not keep a unit from releasing its grant.
    let forgives = implied.is_some() && !matches!(subcommand.get_name(), "serve" | "validate");
    if let Some(file) = implied {
        arguments.insert(position + 1, Argument::Flagfile(file));
    }

    let mut reader = Reader { program, subcommand, open_files: Vec::new(), expansion: Expansion::default() };
    for argument in arguments {
        match argument {
            Argument::Plain(word) => reader.expansion.arguments.push(word),
            Argument::Flagfile(path) => {
                if let Err(Invalid(error)) = reader.include(&path) {
                    reader.expansion.errors.push(error);
                }
            }
        }
    }
    let mut expansion = reader.expansion;
    // A file that the environment variable names must at least be readable. Otherwise the command could go to
    // another daemon.
    if forgives && !(expansion.files.is_empty() && std::env::var_os(VARIABLE).is_some()) {
        expansion.warnings.append(&mut expansion.errors);
    }
    expansion
}

/// The file that a subcommand reads when it is given none.
fn implied_file(subcommand: &str, arguments: &[Argument]) -> Option<PathBuf> {
    let opts_out = |argument: &Argument| match argument {
        Argument::Flagfile(_) => true,
        // A daemon with another store must not take the installed daemon's standing grants and port.
        Argument::Plain(word) => subcommand == "serve" && word.as_bytes().starts_with(b"--state-dir"),
    };
    match std::env::var_os(VARIABLE) {
        _ if WITHOUT_IMPLIED_FILE.contains(&subcommand) || arguments.iter().any(opts_out) => None,
        Some(named) => (!named.is_empty()).then(|| named.into()),
        None => Path::new(INSTALLED).exists().then(|| INSTALLED.into()),
    }
}

fn recognise(command_line: Vec<OsString>) -> Vec<Argument> {
    let mut words = command_line.into_iter().peekable();
    let mut arguments = Vec::new();
    while let Some(word) = words.next_if(|word| word != "--") {
        arguments.push(match word.as_bytes().strip_prefix(b"--flagfile") {
            Some([b'=', path @ ..]) => Argument::Flagfile(OsStr::from_bytes(path).into()),
            Some([]) => words.next().map_or(Argument::Plain(word), |path| Argument::Flagfile(path.into())),
            _ => Argument::Plain(word),
        });
    }
    arguments.extend(words.map(Argument::Plain));
    arguments
}

struct Reader<'a> {
    program: &'a Command,
    subcommand: &'a Command,
    open_files: Vec<FileId>,
    expansion: Expansion,
}

impl Reader<'_> {
    /// Reads a flag file, and fails if it cannot be read. Errors on its lines are collected and not returned.
    fn include(&mut self, path: &Path) -> Result<(), Invalid> {
        let shown = path.display();
        if self.expansion.files.len() == MAX_FILES {
            return Err(Invalid(format!(
                "cannot read {shown}: {MAX_FILES} flag files have been read; merge some of them"
            )));
        }
        let (id, bytes) = read(path).map_err(|cause| {
            let advice =
                if cause.kind() == ErrorKind::PermissionDenied { "its owner and mode" } else { "the path" };
            Invalid(format!("cannot read the flag file {shown}: {cause}; check {advice}"))
        })?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(Invalid(format!("{shown} is larger than 1 MiB; check that it is a flag file")));
        }
        // A comment in another encoding does no harm, so a malformed byte is an error only on a flag's line.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        if text.contains('\0') {
            return Err(Invalid(format!(
                "{shown} is not text, or is UTF-16 with no byte order mark; save it as UTF-8"
            )));
        }
        if self.open_files.contains(&id) {
            return Err(Invalid(format!("{shown} includes itself; remove this line to break the cycle")));
        }

        self.expansion.files.push(path.to_owned());
        self.open_files.push(id);
        let text = text.replace("\r\n", "\n");
        for (index, line) in text.split(['\n', '\r']).enumerate() {
            if self.expansion.errors.len() >= MAX_ERRORS {
                break;
            }
            // Files that were joined with `cat` can have a byte order mark on any line.
            let line = line.trim_start_matches('\u{feff}').trim();
            let location = || format!("{shown}:{}", index + 1);
            match self.take_line(path, line) {
                Ok(None) => {}
                Ok(Some(warning)) => self.expansion.warnings.push(format!("{}: {warning}", location())),
                Err(error) => self.expansion.errors.push(format!("{}: {}", location(), clipped(&error.0))),
            }
        }
        self.open_files.pop();
        Ok(())
    }

    /// Returns a warning if the line is valid but probably not what was meant.
    fn take_line(&mut self, file: &Path, line: &str) -> Result<Option<String>, Invalid> {
        if line.is_empty() || line.starts_with('#') {
            return Ok(None);
        }
        let (name, value) = split(line)?;
        if name == FLAGFILE {
            let nested = value
                .filter(|value| !value.is_empty())
                .ok_or_else(|| Invalid("--flagfile needs a value; write --flagfile=FILE".into()))?;
            return self.include(&file.with_file_name("").join(nested)).map(|()| None);
        }
        let applicable = find_flag(self.subcommand, name);
        let known =
            applicable.or_else(|| self.program.get_subcommands().find_map(|other| find_flag(other, name)));
        let flag = known.ok_or_else(|| Invalid(self.unknown(name)))?;
        // A bad value for the daemon must not keep `status` from showing what is wrong.
        if applicable.is_none() && self.subcommand.get_name() != "validate" {
            return Ok(None);
        }

        let argument = value.map_or_else(|| format!("--{name}"), |value| format!("--{name}={value}"));
        let oddity = value.and_then(oddity);
        check_value(flag, &argument, value).map_err(|error| match oddity {
            Some(oddity) => Invalid(format!("{error} ({oddity})")),
            None => error,
        })?;
        if applicable.is_some() {
            self.expansion.arguments.push(argument.into());
        }
        Ok(oddity.map(|oddity| format!("--{name} is {:?}, because {oddity}", value.unwrap_or_default())))
    }

    fn unknown(&self, name: &str) -> String {
        let flags = self.program.get_subcommands().flat_map(Command::get_arguments).filter_map(Arg::get_long);
        let name = clipped(name);
        match nearest(&name, flags.chain([FLAGFILE])) {
            Some(flag) => format!("unknown flag --{name}; did you mean --{flag}?"),
            None => format!("unknown flag --{name}; `nodeplug serve --help` lists the daemon's flags"),
        }
    }
}

fn read(path: &Path) -> std::io::Result<(FileId, Vec<u8>)> {
    let file = File::open(path)?;
    let id = FileId::from(&file.metadata()?);
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    Ok((id, bytes))
}

fn split(line: &str) -> Result<(&str, Option<&str>), Invalid> {
    if line.contains(char::REPLACEMENT_CHARACTER) {
        return Err(Invalid("this line is not valid UTF-8; save the file as UTF-8".into()));
    }
    let (flag, value) =
        line.split_once('=').map_or((line, None), |(flag, value)| (flag.trim(), Some(value.trim())));
    match flag.strip_prefix("--") {
        Some(name) if !name.contains(char::is_whitespace) => Ok((name, value)),
        Some(_) => Err(Invalid(format!(
            "{line:?} has a space where '=' belongs; write one --name=value on each line"
        ))),
        None => Err(Invalid(format!(
            "{line:?} is not a flag; write --name=value, or begin the line with # for a comment"
        ))),
    }
}

fn find_flag<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|flag| flag.get_long() == Some(name))
}

/// Parses the one flag alone, so that a bad value is reported with its line.
fn check_value(flag: &Arg, argument: &str, value: Option<&str>) -> Result<(), Invalid> {
    let alone = Command::new("").no_binary_name(true).disable_help_flag(true).arg(flag.clone());
    if let Err(error) = alone.try_get_matches_from([argument]) {
        let rendered = error.to_string();
        let reason = rendered.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        return Err(Invalid(reason.lines().map(str::trim).collect::<Vec<_>>().join(" ")));
    }
    // The daemon and its clients read the file from different working directories.
    let is_directory = flag.get_value_names().is_some_and(|names| names == [DIR]);
    if is_directory && !value.is_some_and(|value| value.starts_with('/')) {
        return Err(Invalid(format!("{argument} is not an absolute path; begin it with /")));
    }
    Ok(())
}

/// Describes anything in the value that a shell would have read differently.
fn oddity(value: &str) -> Option<&'static str> {
    let after_space = |prefix: &str| value.split_whitespace().skip(1).any(|word| word.starts_with(prefix));
    if after_space("#") {
        Some("a # after a value is part of the value; put comments on their own line")
    } else if after_space("--") || value.ends_with('\\') {
        Some("a value runs to the end of its line; put each flag on its own line, with no backslash")
    } else if value.starts_with(['"', '\'']) {
        Some("quotes are part of the value")
    } else if value.starts_with('~') || value.contains('$') {
        Some("~ and $VARIABLES are not expanded")
    } else {
        None
    }
}
