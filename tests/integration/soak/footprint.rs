//! What a daemon takes of the machine.

use std::fmt;

use crate::support::{Process, eventually, is_grpcs_spare};

const SPARE_MEBIBYTES: f64 = 2.0;

#[derive(Debug)]
pub struct Footprint {
    descriptors: usize,
    threads: Vec<String>,
    elastic_threads: usize,
    /// Without the program's own pages.
    mebibytes: f64,
}

impl Footprint {
    /// Waits until the pools' threads have retired.
    pub fn at_rest(daemon: &Process) -> Self {
        let is_pooled = |name: &String| {
            name.ends_with("-pool") || ["handshake", "control", "pod-resources"].contains(&&**name)
        };
        let threads = eventually(|| daemon.threads(), |names| !names.iter().any(is_pooled));
        let (elastic, threads): (Vec<_>, _) = threads.into_iter().partition(|name| is_grpcs_spare(name));
        // The watcher has a directory open now and then.
        let descriptors = (0..20).map(|_| daemon.count("fd")).min().unwrap();
        Self { descriptors, threads, elastic_threads: elastic.len(), mebibytes: daemon.mebibytes("RssAnon:") }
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
