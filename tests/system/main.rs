//! The tests that need root or real services. `packaging/dev test-system` installs those, and runs them.

mod check;
mod clock;
mod cluster;
mod deb;
mod disks;
mod driver_errors;
mod engines;
mod faults;
mod full_disk;
mod guest;
mod guides;
mod hooks;
mod install;
mod jobs;
mod machine;
mod members;
mod mount_trouble;
mod mounts;
mod nvidia;
mod other_mounts;
mod podman;
mod rpm;
mod sharing;
mod soak;
#[allow(dead_code, unused_imports, reason = "other tests use the rest")]
#[path = "../integration/support/mod.rs"]
mod support;
mod upgrade;
mod users;
