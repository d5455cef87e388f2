//! The commands of a round, as its user. They allow for a daemon that is killed at any moment.

use std::io::{Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::Value;

use super::clients::Turn;
use super::machine::Machine;
use super::patience::retry;
use crate::support::*;

impl Turn<'_, Machine> {
    pub fn host(&self) -> &Host {
        &self.machine.host
    }

    pub fn as_user(&self, mut command: Command) -> Command {
        if let Some(user) = self.user {
            command.uid(user.uid).gid(user.gid).current_dir("/");
        }
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        self.as_user(self.host().command(arguments))
    }

    /// It may fail, but not crash or find fault with its arguments.
    #[track_caller]
    pub fn cli(&self, arguments: &[&str]) -> Run {
        let run = Run::of(&mut self.command(arguments));
        assert!(matches!(run.code, Some(0 | 1)), "{arguments:?}: {run:?}");
        run
    }

    pub fn try_apply(&self, manifest: &str) -> Run {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(manifest.as_bytes()).unwrap();
        file.rewind().unwrap();
        Run::of(self.command(&["apply", "-f", "-"]).stdin(file))
    }

    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        retry(|| self.try_apply(manifest), |run| run.code == Some(0));
    }

    /// Repeats the command until it succeeds, and returns what it has printed.
    #[track_caller]
    pub fn insist(&self, arguments: &[&str]) -> String {
        retry(|| self.cli(arguments), |run| run.code == Some(0)).stdout
    }

    /// Returns the grant. Release it even without one: the daemon may have died just before its answer.
    #[track_caller]
    pub fn acquire(&self, name: &str, flags: &[&str]) -> Option<Value> {
        let run = self.cli(&[&["acquire", name, "--wait=1s", "-o", "json"], flags].concat());
        (run.code == Some(0)).then(|| serde_json::from_str(&run.stdout).unwrap())
    }

    #[track_caller]
    pub fn release(&self, name: &str) {
        self.insist(&["release", name]);
    }

    #[track_caller]
    pub fn delete(&self, kind: &str, name: &str) {
        let is_gone = |run: &Run| run.code == Some(0) || run.stderr.contains("there is no");
        retry(|| self.cli(&["delete", kind, name]), is_gone);
    }

    #[track_caller]
    pub fn list(&self, kind: &str) -> Vec<Value> {
        let list: Value = serde_json::from_str(&self.insist(&["get", kind, "-o", "json"])).unwrap();
        items(&list["items"]).to_vec()
    }

    /// The grant or request with the turn's name, or null.
    #[track_caller]
    pub fn grant(&self) -> Value {
        self.list("grants").into_iter().find(|grant| grant["name"] == *self.name).unwrap_or_default()
    }

    #[track_caller]
    pub fn await_end_of_grant(&self) {
        retry(|| self.grant(), Value::is_null);
    }
}
