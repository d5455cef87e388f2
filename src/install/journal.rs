//! Reads an install's log from the journal.
//!
//! Lines are found by their tag, and not by their unit. The unit also has Podman's events, and the last line of a
//! process that has ended may be filed under no unit.

use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::Result;

use super::program::{command, output_of, spawn};
use super::systemd::{Unit, prefix};
use crate::base::timestamp::Timestamp;

fn journalctl(arguments: &[&str]) -> Command {
    command("journalctl", &[&["--no-pager", "--quiet"], arguments].concat())
}

/// The last lines that a unit has logged since `began`.
pub fn last_lines(unit: &Unit, began: Timestamp, count: usize) -> Vec<String> {
    let since = format!("--since=@{}", began.unix_seconds());
    let mut command =
        journalctl(&["--output=cat", "--identifier", unit.stem(), &since, &format!("--lines={count}")]);
    output_of(&mut command)
        .unwrap_or_default()
        .lines()
        .filter(|line| !line.is_empty())
        .map(str::to_owned)
        .collect()
}

/// The log of all of an install's units, with what systemd says of them. It outlasts the install.
pub struct Log {
    prefix: String,
    tags: Vec<String>,
}

impl Log {
    pub fn of(install: &str) -> Result<Self> {
        let prefix = prefix(install);
        let logged = output_of(&mut journalctl(&["--field=SYSLOG_IDENTIFIER"]))?;
        let written = super::systemd::written(install);
        let tags = logged.lines().chain(written.iter().filter_map(|unit| unit.strip_suffix(".service")));
        Ok(Self { tags: tags.filter(|tag| tag.starts_with(&prefix)).map(str::to_owned).collect(), prefix })
    }

    pub fn is_unknown(&self) -> bool {
        self.tags.is_empty()
    }

    /// Passes each line to `take`, until that fails. The outer error is ours, and the inner one is from `take`.
    pub fn read(
        &self,
        tail: Option<u32>,
        follows: bool,
        mut take: impl FnMut(&str) -> io::Result<()>,
    ) -> Result<io::Result<()>> {
        let count = tail.map_or("all".to_owned(), |count| count.to_string());
        let mut command = journalctl(&["--no-hostname", "--all", &format!("--lines={count}")]);
        command.args(follows.then_some("--follow"));
        command.args(self.tags.iter().map(|tag| format!("SYSLOG_IDENTIFIER={tag}")));
        command.args(["+", "_PID=1"]).args(self.tags.iter().map(|tag| format!("UNIT={tag}.service")));
        let mut child = spawn(command.stdout(Stdio::piped()))?;
        let mut lines = child.stdout.take().into_iter().flat_map(|pipe| BufReader::new(pipe).split(b'\n'));
        let taken =
            lines.try_for_each(|line| take(&String::from_utf8_lossy(&line?).replacen(&self.prefix, "", 1)));
        child.kill()?;
        child.wait()?;
        Ok(taken)
    }
}
