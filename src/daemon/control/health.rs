//! Whether the daemon itself works, whatever its plugins do.

use std::time::Duration;

use super::Control;
use crate::base::threads::PendingProbes;
use crate::rpc::SocketFile;

/// This is well within the 10 s after which Prometheus gives up on a scrape.
const PATIENCE: Duration = Duration::from_secs(2);

pub fn describe_silence(threads: &[&str]) -> String {
    format!("the daemon gets no answer from its {} thread", threads.join(" thread or its "))
}

impl Control {
    /// `None` if every owner thread answers.
    pub fn health_problem(&self) -> Option<String> {
        let silent = self.silent_owners();
        (!silent.is_empty()).then(|| describe_silence(&silent))
    }

    /// `None` if the daemon is healthy, every socket accepts, and the daemon's files are in place.
    pub fn readiness_problem(&self) -> Option<String> {
        self.health_problem().or_else(|| self.own_problems().next())
    }

    pub(super) fn silent_owners(&self) -> Vec<&'static str> {
        PendingProbes::begin(&self.probes).silent_after(PATIENCE)
    }

    pub(super) fn own_problems(&self) -> impl Iterator<Item = String> {
        let own_pid = rustix::process::getpid().as_raw_nonzero().get();
        let sockets =
            [self.layout.register_socket(), self.layout.pod_resources_socket(), self.socket.clone()];
        let lost = sockets.into_iter().filter_map(move |path| match SocketFile::listener_at(&path) {
            Ok(peer) if peer.pid == Some(own_pid) => None,
            Ok(_) => Some(format!(
                "another process has taken over {}; stop it, then restart nodeplug",
                path.display()
            )),
            Err(error) => Some(format!("{error}; if this lasts, restart nodeplug")),
        });
        lost.chain(self.store.problem()).chain(self.grants.problem())
    }
}
