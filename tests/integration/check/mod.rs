//! `nodeplug check`, on plugins that are processes of their own.

mod command;
mod rules;

use std::process::Command;

use serde_json::Value;

use crate::support::{PROGRAM, Run, command, specimen};

fn check(flags: &[&str], plugin: &[&str]) -> Command {
    command(PROGRAM, &[&["check", "--settle=0s"], flags, &["--"], plugin].concat())
}

/// `words` are the specimen's kind, name and faults.
fn check_specimen(flags: &[&str], words: &str) -> Run {
    let program = specimen();
    Run::of(&mut check(flags, &[&program, "{root}"].into_iter().chain(words.split(' ')).collect::<Vec<_>>()))
}

#[track_caller]
fn items(run: &Run) -> Vec<Value> {
    let report: Value = serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{run:?}"));
    assert_eq!(run.code, Some(if report["passed"] == true { 0 } else { 1 }), "{run:?}");
    report["items"].as_array().unwrap().clone()
}

/// The rules that have this verdict.
#[track_caller]
fn with_verdict(run: &Run, verdict: &str) -> Vec<String> {
    let items = items(run).into_iter().filter(|item| item["verdict"] == verdict);
    items.map(|item| item["name"].as_str().unwrap().to_owned()).collect()
}

#[track_caller]
fn passes_all(run: &Run) {
    assert_eq!(with_verdict(run, "pass").len(), items(run).len(), "{}", run.stdout);
}
