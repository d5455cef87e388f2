//! No GPU goes to a holder while another has it, or before it has been wiped.
//!
//! Each holder locks `locks/ID` and makes `dirty/ID`. The lock lasts until the holder's last process is gone. Only the
//! blocking hook takes the mark away.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use super::clients::{Round, Turn};
use super::machine::Machine;
use super::patience::retry;
use super::pause_up_to;
use crate::support::*;

pub const ROUNDS: &[Round<Machine>] = &[Round("grants of devices", hold_devices)];

/// No other held device has such an ID. Starting jq for each release would keep the GPUs idle for most of the time.
pub const WIPE: &str = r#"read -r context <"$BINDING_CONTEXT_PATH"
for id in a b c d; do case $context in *'"id":"'$id'"'*) rm -f dirty/$id ;; esac; done"#;

pub fn make_directories(host: &Host) {
    // Every user marks and locks.
    let open_to_all = |path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    for dir in ["dirty", "locks"].map(|name| host.scratch(name)) {
        fs::create_dir(&dir).unwrap();
        open_to_all(dir, 0o777);
    }
    for lock in ["a", "b", "c", "d"].map(|id| host.scratch("locks").join(id)) {
        fs::write(&lock, "").unwrap();
        open_to_all(lock, 0o444);
    }
}

/// The start of a script for a job with one GPU. It ends the job with the status 99 if a promise is broken.
pub fn take_in_shell(host: &Host) -> String {
    let dir = host.scratch("");
    format!(
        "cd {dir:?}; exec 9<locks/$IDS
        flock --nonblock 9 || {{ echo $IDS has another holder; exit 99; }}
        (set -C; : >dirty/$IDS) || {{ echo $IDS was not wiped; exit 99; }}"
    )
}

/// Returns the lock.
fn take(host: &Host, id: &str) -> File {
    let lock = File::open(host.scratch("locks").join(id)).unwrap();
    assert!(lock.try_lock().is_ok(), "{id} has another holder");
    assert!(File::create_new(host.scratch("dirty").join(id)).is_ok(), "{id} was not wiped");
    lock
}

/// It is always the daemon's user, with no process for a request, and so it is the first to get a device that is free.
fn hold_devices(turn: &Turn<Machine>) -> bool {
    let (host, name) = (turn.host(), &turn.name);
    let wait = Duration::from_millis(300);
    let held = host.try_control().and_then(|control| control.acquire(name, fastrand::u32(1..=2), wait).ok());
    if let Some(held) = &held {
        let locks = Vec::from_iter(held.iter().map(|id| take(host, id)));
        pause_up_to(100);
        assert_eq!(ids(&turn.grant()), *held, "{name} has lost its devices");
        // Closing would not do: a child that another thread has just forked has the file open too.
        locks.iter().for_each(|lock| lock.unlock().unwrap());
    }
    // A request that failed may have been granted, just before the daemon died.
    retry(|| host.try_control().map(|control| control.release(name)), |done| matches!(done, Some(Ok(()))));
    held.is_some()
}
