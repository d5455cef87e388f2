#[allow(dead_code, reason = "each kind of test uses a part")]
pub mod api;
mod cluster;
#[allow(dead_code, reason = "the system tests use the rest")]
pub mod dra;
mod driver;
#[allow(dead_code, reason = "only the integration tests use it")]
mod engine;
mod grants;
mod hooks;
mod host;
mod http;
mod jobs;
mod kill_points;
mod plugin;
mod process;
mod storage;
mod terminal;
mod webhooks;

use std::fmt::Debug;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};

pub use api::ApiClient;
pub use cluster::{absent_cluster, items, write_kubeconfig};
pub use dra::{DRA, NEWEST, OLDEST};
pub use driver::{Driver, Fault, Moment, Traits, mounts_under};
pub use grants::{Control, gpus, ids};
pub use hooks::{ON_STARTUP, QUICK_RETRIES, has_ended, on_events};
pub use host::Host;
pub use http::{ANY_PORT, fetch, response, send};
pub use jobs::{LEAVE_A_CHILD, Orphan};
pub use kill_points::{Touches, spin_for, spin_until};
pub use plugin::{Fake, device_spec};
pub use process::{PROGRAM, Process, Run, command, is_grpcs_spare, nodeplug, specimen};
pub use storage::{DRIVER, claim, class, secret, snapshot};
pub use terminal::Terminal;
pub use webhooks::{make_certificate, slug, webhook_flags};

pub const GPU: &str = "example.com/gpu";
pub const PATIENCE: Duration = Duration::from_secs(30);
/// Leaves everything to events: no pass, retry or rescan happens within a test.
pub const NO_PASSES: &str = "--reconcile-period=1h";

/// Looks until what it sees satisfies `holds`, and returns that.
#[track_caller]
pub fn eventually<T: Debug>(mut look: impl FnMut() -> T, holds: impl Fn(&T) -> bool) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let seen = look();
        if holds(&seen) {
            return seen;
        }
        assert!(Instant::now() < deadline, "gave up waiting; last seen: {seen:#?}");
        thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn until(look: impl FnMut() -> bool) {
    eventually(look, |holds| *holds);
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}

pub fn set_modified(file: &Path, seconds: i64) {
    let time = Timespec { tv_sec: seconds, tv_nsec: 0 };
    utimensat(CWD, file, &Timestamps { last_access: time, last_modification: time }, AtFlags::empty())
        .unwrap();
}

#[allow(dead_code, reason = "only the integration tests use it")]
pub fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[allow(dead_code, reason = "only the benchmarks use it")]
pub fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

pub fn words(text: &str) -> Vec<Vec<&str>> {
    text.lines().map(|line| line.split_whitespace().collect()).collect()
}
