//! A volume is mounted for as long as it is held, and what is written to the mount reaches the driver's storage.

use std::fs;

use serde_json::json;

use super::storm::clients::{Round, Turn};
use super::storm::machine::Machine;
use super::storm::{engine, pause_up_to};
use crate::machine::host_path;
use crate::support::*;

pub const ROUNDS: &[Round<Machine>] =
    &[Round("mounts that two grants share", share_mount), Round("jobs that write to a mount", write_in_job)];
pub const ENGINES_ROUNDS: &[Round<Machine>] = &[Round("engine's mounts of a CSI volume", mount_for_engine)];

fn share_mount(turn: &Turn<Machine>) -> bool {
    let (name, other) = (&turn.name, format!("{}-other", turn.name));
    turn.apply_claim(name, "");
    fs::write(turn.file_of(name), name).unwrap();
    let volume = format!("--volume={name}:/data");
    let [grant, others] = [name, &other].map(|name| turn.acquire(name, &[&volume]));
    turn.release(&other);
    if let Some(path) = grant.as_ref().map(host_path) {
        pause_up_to(200);
        assert_eq!(turn.cli(&["delete", "pvc", name]).code, Some(1), "{name} was deleted while it is held");
        assert_eq!(mounts_under(&path).len(), 1, "{name} is held, and not mounted once");
        assert_eq!(fs::read_to_string(path.join("file")).unwrap(), *name);
    }
    turn.release(name);
    turn.delete("pvc", name);
    grant.is_some() && others.is_some()
}

fn write_in_job(turn: &Turn<Machine>) -> bool {
    let name = &turn.name;
    turn.apply_claim(name, "");
    let file = turn.file_of(name);
    Run::of(command("install", &["--mode=666", "/dev/null"]).arg(&file)).succeeds();
    let variable = format!("NODEPLUG_VOLUME_{}", name.to_uppercase().replace('-', "_"));
    let script = format!("printf {name} >\"${variable}/file\" || exit 99");
    let job =
        turn.cli(&["run", name, &format!("--volume={name}:/data"), "--wait=2s", "--", "sh", "-c", &script]);
    let has_run = job.code == Some(0);
    if has_run {
        assert_eq!(fs::read_to_string(file).unwrap(), *name, "{name} has written somewhere else");
    }
    turn.delete("pvc", name);
    has_run
}

fn mount_for_engine(turn: &Turn<Machine>) -> bool {
    let file = engine::create(turn, &turn.name, json!({ "class": "fast" }));
    fs::write(file, &turn.name).unwrap();
    let was_mounted = engine::mount_for_two_containers(turn);
    engine::remove(turn, &turn.name);
    was_mounted
}
