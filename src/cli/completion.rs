//! Shell completion. The shell's script runs `nodeplug` at each Tab, so the names on offer are those of this moment.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{CommandFactory, Parser, ValueEnum};
use clap_complete::{ArgValueCandidates, CompleteEnv, CompletionCandidate};
use crossbeam_channel::bounded;
use serde_json::Value;

use super::args::{Cli, Command, Listing, ObjectKind};
use super::get::label_of;
use super::job_log::JobLog;
use super::queries::parse_all;
use super::{flagfile, public_commands};
use crate::base::threads::{spawn_named, tell};
use crate::daemon::control::client::Client;

/// The shell's script sets it to the shell's name.
pub const VARIABLE: &str = "NODEPLUG_COMPLETE";
/// A daemon that is stuck must not freeze the shell.
const PATIENCE: Duration = Duration::from_secs(2);

type Names = fn() -> Vec<String>;

/// The arguments that take live names: the subcommands, the argument's ID, and the names.
const LIVE: [(&[&str], &str, Names); 19] = [
    (&["get", "describe", "delete"], "names", of_typed_kind),
    (&["get", "describe", "delete", "apply"], "namespace", namespaces),
    (&["release", "history"], "name", || of(Listing::Grants)),
    (&["wait"], "names", || of(Listing::Grants)),
    (&["move"], "name", || of(Listing::Queue)),
    (&["cancel"], "names", || of(Listing::Queue)),
    (&["logs"], "name", || [job_logs(), installs()].concat()),
    (&["uninstall"], "name", installs),
    (&["snapshot"], "claim", || of(Listing::Objects(ObjectKind::Pvc))),
    (&["snapshot"], "class", || of(Listing::Objects(ObjectKind::Volumesnapshotclasses))),
    (&["cordon", "uncordon", "history", "usage"], "resource", || of(Listing::Devices)),
    (&["cordon"], "id", || ids_of_typed_resource(false)),
    (&["uncordon"], "id", || ids_of_typed_resource(true)),
    (&["acquire", "run"], "device", resources_and_classes),
    (&["acquire", "run"], "device_id", resources_with_ids),
    (&["acquire", "run"], "volume", || of(Listing::Objects(ObjectKind::Pvc))),
    (&["acquire", "run"], "claim", || of(Listing::Objects(ObjectKind::Resourceclaims))),
    (&["acquire", "run"], "claim_template", || of(Listing::Objects(ObjectKind::Resourceclaimtemplates))),
    (&["history", "usage"], "user", users),
];

/// If a shell has asked, it prints the candidates and ends the process.
pub fn answer_if_asked() {
    CompleteEnv::with_factory(with_live_names).var(VARIABLE).complete();
}

fn with_live_names() -> clap::Command {
    let mut program = public_commands();
    for (subcommands, id, names) in LIVE {
        for name in subcommands {
            let candidates = ArgValueCandidates::new(move || offer(names));
            let add = |arg: clap::Arg| if arg.get_id() == id { arg.add(candidates.clone()) } else { arg };
            program = program.mut_subcommand(name, |subcommand| subcommand.mut_args(add));
        }
    }
    program
}

fn offer(names: Names) -> Vec<CompletionCandidate> {
    let (found, answer) = bounded(1);
    let _ = spawn_named("names", move || tell(&found, names()));
    let mut names = answer.recv_timeout(PATIENCE).unwrap_or_default();
    // bash puts a candidate on the command line as it is, and a plugin chooses its devices' IDs.
    names.retain(|name| name.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=@".contains(c)));
    names.sort();
    names.dedup();
    names.into_iter().map(CompletionCandidate::new).collect()
}

/// The words of the line that is being completed, from `nodeplug` on.
fn typed() -> Vec<String> {
    let words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    words.skip_while(|word| word != "--").skip(1).collect()
}

/// The directories that the line, its flag file or the defaults give: `--run-dir` and `--state-dir`.
fn directories() -> Option<(PathBuf, PathBuf)> {
    let typed = typed();
    let mut line = Vec::from(["nodeplug", "get", "grants"].map(OsString::from));
    for flag in ["--flagfile", "--run-dir", "--state-dir"] {
        // bash splits a word at its `=`.
        let mut after = typed.iter().skip_while(|word| !word.starts_with(flag)).filter(|word| *word != "=");
        let value = after
            .next()
            .and_then(|word| word.split_once('=').map(|it| it.1).or(after.next().map(String::as_str)));
        line.extend(value.map(|value| format!("{flag}={value}").into()));
    }
    match Cli::try_parse_from(flagfile::expand(&Cli::command(), line).arguments).ok()?.command {
        Command::Get(flags) => Some((flags.daemon.run_dir, flags.store.state_dir)),
        _ => None,
    }
}

fn items(kind: Listing) -> Vec<Value> {
    let fetch = || parse_all(&Client::connect(&directories()?.0).ok()?.get(&kind.plural(), "").ok()?).ok();
    fetch().unwrap_or_default()
}

fn of(kind: Listing) -> Vec<String> {
    if kind == Listing::Installs {
        return installs();
    }
    items(kind).iter().map(|item| label_of(kind, item)).collect()
}

fn typed_kind() -> Option<Listing> {
    typed().iter().find_map(|word| Listing::from_str(word, true).ok())
}

fn of_typed_kind() -> Vec<String> {
    typed_kind().map(of).unwrap_or_default()
}

/// A volume claim or a secret can be in a namespace that nobody has made an object for.
fn namespaces() -> Vec<String> {
    let typed = typed_kind().filter(|kind| kind.is_namespaced()).map(items).unwrap_or_default();
    let in_use = typed.iter().filter_map(|item| Some(item["metadata"]["namespace"].as_str()?.to_owned()));
    in_use.chain(of(Listing::Objects(ObjectKind::Namespaces))).collect()
}

fn installs() -> Vec<String> {
    directories().and_then(|(_, state_dir)| crate::base::installs::names(&state_dir).ok()).unwrap_or_default()
}

fn job_logs() -> Vec<String> {
    let files = JobLog::directory().into_iter().flat_map(std::fs::read_dir).flatten().flatten();
    files.filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".log")?.to_owned())).collect()
}

fn users() -> Vec<String> {
    items(Listing::Grants).iter().filter_map(|grant| Some(grant["user"].as_str()?.to_owned())).collect()
}

fn resources_and_classes() -> Vec<String> {
    let of_plugins = of(Listing::Devices).into_iter().filter(|name| name.contains('/'));
    of_plugins.chain(of(Listing::Objects(ObjectKind::Deviceclasses))).collect()
}

/// Each device, with its resource's name.
fn devices() -> Vec<(String, Value)> {
    let devices_of = |resource: Value| {
        let name = label_of(Listing::Devices, &resource);
        let devices = resource["devices"].as_array().cloned().unwrap_or_default();
        devices.into_iter().map(move |device| (name.clone(), device))
    };
    items(Listing::Devices).into_iter().flat_map(devices_of).collect()
}

fn resources_with_ids() -> Vec<String> {
    let of_plugins = devices().into_iter().filter(|(_, device)| device["driver"].is_null());
    of_plugins
        .filter_map(|(resource, device)| Some(format!("{resource}={}", device["id"].as_str()?)))
        .collect()
}

fn ids_of_typed_resource(is_cordoned: bool) -> Vec<String> {
    let typed = typed();
    let is_wanted = |(resource, device): &(String, Value)| {
        typed.contains(resource) && device["cordon"].is_object() == is_cordoned
    };
    devices()
        .into_iter()
        .filter(is_wanted)
        .filter_map(|(_, it)| Some(it["id"].as_str()?.to_owned()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_argument_with_live_names_exists() {
        let program = Cli::command();
        for (subcommands, id, _) in LIVE {
            for name in subcommands {
                let mut arguments = program.find_subcommand(name).unwrap().get_arguments();
                assert!(arguments.any(|argument| argument.get_id() == id), "{name} {id}");
            }
        }
    }
}
