//! Plays Docker towards the volume driver. A volume has its data, and stays mounted until its last container has ended.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::clients::{Round, Turn};
use super::machine::Machine;
use super::patience::retry;
use super::pause_up_to;
use crate::support::*;

pub const ROUNDS: &[Round<Machine>] = &[
    Round("engine's volumes that are made and cloned", clone_volume),
    Round("engine's mounts of a directory", mount_directory),
];

const GRACE_PERIOD: Duration = Duration::from_secs(3);

pub fn flags(host: &Host) -> Vec<String> {
    vec![
        format!("--volume-driver-socket={}", host.scratch("plugins/nodeplug.sock").display()),
        format!("--engine-grace-period={}s", GRACE_PERIOD.as_secs()),
    ]
}

/// Returns the path of a file in the driver's storage for it.
pub fn create(turn: &Turn<Machine>, name: &str, options: Value) -> PathBuf {
    retry(|| turn.host().docker().create(name, options.clone()), Result::is_ok).unwrap();
    turn.file_of(name)
}

pub fn remove(turn: &Turn<Machine>, name: &str) {
    retry(|| turn.host().docker().call("Remove", name, ""), Result::is_ok).unwrap();
}

fn clone_volume(turn: &Turn<Machine>) -> bool {
    let (name, copy) = (&turn.name, format!("{}-copy", turn.name));
    fs::write(create(turn, name, json!({ "class": "fast" })), name).unwrap();
    let file = create(turn, &copy, json!({ "clone": name }));
    remove(turn, name);
    assert_eq!(fs::read_to_string(file).ok().as_ref(), Some(name), "{copy} has other data");
    remove(turn, &copy);
    true
}

fn mount_directory(turn: &Turn<Machine>) -> bool {
    let (host, name) = (turn.host(), &turn.name);
    let dir = host.scratch("disks").join(name);
    fs::create_dir_all(&dir).unwrap();
    fs::write(dir.join("file"), name).unwrap();
    turn.apply(&(host.volume(name, "1Gi", "") + &claim(name, "1Gi", &format!("volumeName: {name}"))));
    let was_mounted = mount_for_two_containers(turn);
    turn.delete("pvc", name);
    turn.delete("pv", name);
    fs::remove_dir_all(dir).unwrap();
    was_mounted
}

/// The volume has the turn's name, and so has the data in its file.
pub fn mount_for_two_containers(turn: &Turn<Machine>) -> bool {
    let (docker, name) = (turn.host().docker(), &turn.name);
    let unmount = |id| retry(|| docker.call("Unmount", name, id), Result::is_ok).unwrap();
    let began = Instant::now();
    let [_, second] = ["first", "second"].map(|id| docker.call("Mount", name, id));
    unmount("first");
    if let Ok(reply) = &second {
        pause_up_to(200);
        let path = PathBuf::from(reply["Mountpoint"].as_str().unwrap());
        let data = fs::read_to_string(path.join("file")).ok();
        let is_held = turn.list("grants").iter().any(|grant| grant["volumes"][0]["claim"] == **name);
        // No real container has the mount, so a new daemon takes it back after the grace period.
        let may_be_gone = turn.daemon_may_die && began.elapsed() >= GRACE_PERIOD;
        assert!(
            may_be_gone || (is_held && data.as_ref() == Some(name)),
            "{name} has lost its mount: {data:?}"
        );
    }
    unmount("second");
    second.is_ok()
}
