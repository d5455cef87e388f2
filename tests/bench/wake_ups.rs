//! How often the threads of a process wake.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use crate::support::{eventually, words};

/// The wake-ups a second of the threads of each name. It counts over a time in which no thread ends, since the count of
/// that thread would be lost.
pub fn by_thread_name(pid: u32, time: Duration) -> HashMap<String, f64> {
    let watch = || (counts(pid), thread::sleep(time), counts(pid));
    let (before, (), after) =
        eventually(watch, |(before, (), after)| before.keys().all(|it| after.contains_key(it)));
    let mut rates = HashMap::new();
    for (thread, (name, count)) in after {
        let earlier = before.get(&thread).map_or(0.0, |(_, count)| *count);
        *rates.entry(name).or_default() += (count - earlier) / time.as_secs_f64();
    }
    rates
}

/// The name of each thread, and how often it has slept.
fn counts(pid: u32) -> HashMap<PathBuf, (String, f64)> {
    let count = |thread: PathBuf| {
        let status = fs::read_to_string(thread.join("status")).ok()?;
        let figure = |name| Some(words(&status).iter().find(|line| line[0] == name)?[1].to_owned());
        Some((thread, (figure("Name:")?, figure("voluntary_ctxt_switches:")?.parse().ok()?)))
    };
    fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().filter_map(|it| count(it.path())).collect()
}
