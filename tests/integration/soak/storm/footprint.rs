//! What a daemon takes of the machine.

use std::fmt;

use crate::support::{eventually, is_grpcs_spare, words};

const SPARE_MEBIBYTES: f64 = 2.0;
/// The names of the other pools' threads end in `-pool`.
const POOLS: [&str; 5] = ["handshake", "control", "pod-resources", "engine-requests", "runtimes"];

#[derive(Debug)]
pub struct Footprint {
    descriptors: usize,
    threads: Vec<String>,
    elastic_threads: usize,
    /// Without the program's own pages.
    mebibytes: f64,
}

impl Footprint {
    /// Waits until the pools' threads have retired. `shell` runs a script on the daemon's machine.
    pub fn at_rest(pid: &str, shell: impl Fn(&str) -> String) -> Self {
        let look = |script: &str| shell(&format!("cd /proc/{pid}; {script}"));
        // A thread may end between being listed and being read.
        let names = || Vec::from_iter(look("cat task/*/comm | sort").lines().map(String::from));
        let is_pooled = |name: &String| name.ends_with("-pool") || POOLS.contains(&&**name);
        let threads = eventually(names, |names| !names.iter().any(is_pooled));
        let (elastic, threads): (Vec<_>, _) = threads.into_iter().partition(|name| is_grpcs_spare(name));
        // The watcher has a directory open now and then.
        let counts = look("for _ in $(seq 20); do set -- fd/*; echo $#; done");
        let descriptors = counts.lines().map(|count| count.parse().unwrap()).min().unwrap();
        let kibibytes: f64 = words(&look("grep RssAnon status"))[0][1].parse().unwrap();
        Self { descriptors, threads, elastic_threads: elastic.len(), mebibytes: kibibytes / 1024.0 }
    }

    pub fn has_handles_of(&self, baseline: &Self) -> bool {
        self.descriptors <= baseline.descriptors
            && self.threads == baseline.threads
            && self.elastic_threads <= 16 + 3 * std::thread::available_parallelism().unwrap().get()
    }

    pub fn has_memory_of(&self, baseline: &Self) -> bool {
        self.mebibytes <= baseline.mebibytes + SPARE_MEBIBYTES
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { descriptors, threads, elastic_threads, mebibytes } = self;
        let threads = threads.len();
        write!(
            f,
            "{descriptors} descriptors, {threads} threads and {elastic_threads} of gRPC's elastic ones, and {mebibytes:.1} MiB"
        )
    }
}
