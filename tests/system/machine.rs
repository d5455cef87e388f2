//! A host that other users can reach.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::*;

/// The user and group that Linux calls nobody.
pub const NOBODY: u32 = 65_534;

/// Its control group is `NOBODY`, and its program is a copy, since only root may be able to reach the build's.
pub fn open_host() -> Host {
    assert!(rustix::process::geteuid().is_root(), "this test needs root; run `packaging/dev test-system`");
    let mut host = Host::stopped(&[&format!("--control-group={NOBODY}")]);
    fs::set_permissions(host.scratch(""), Permissions::from_mode(0o755)).unwrap();
    fs::set_permissions(host.scratch("nodeplug.flags"), Permissions::from_mode(0o644)).unwrap();
    // A file that this process had written could still be open in a child of another test, and so not run.
    Run::of(Command::new("install").arg(&host.program).arg(host.scratch("nodeplug"))).succeeds();
    host.program = host.scratch("nodeplug");
    host.start();
    host
}
