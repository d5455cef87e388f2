//! The `createRuntime` hook in each grant's CDI spec. If it fails, the runtime does not start the container.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::args::OciHook;
use crate::daemon::control::client::Client;
use crate::rpc::protos::control::StartContainerRequest;

/// This is long enough for a restart of the daemon, and for the return of its plugins.
const PATIENCE: Duration = Duration::from_secs(15);
const MAX_STATE_BYTES: u64 = 16 << 20;

/// The part of the OCI state that we need.
#[derive(Deserialize)]
struct State {
    id: String,
    pid: i32,
}

pub fn report(hook: &OciHook) -> Result<()> {
    let State { id, pid } = serde_json::from_reader(io::stdin().lock().take(MAX_STATE_BYTES)).context(
        "a container runtime runs this, with up to 16 MiB of OCI state on standard input; cannot read that",
    )?;
    let request = StartContainerRequest {
        name: hook.name.clone(),
        id: hook.id,
        container_id: id,
        container_pid: pid,
        caller_pid: rustix::process::getpid().as_raw_nonzero().get(),
        ..Default::default()
    };
    let run_dir = &hook.daemon.run_dir;
    let deadline = Instant::now() + PATIENCE;
    let started = match Client::persist(run_dir, deadline, |_| {}, |client| client.start_container(&request))
    {
        // One last attempt says that we give up, since only then does the daemon announce such a refusal.
        Err(failure) if failure.may_pass() => {
            let last = StartContainerRequest { is_last: true, ..request };
            Client::connect(run_dir).and_then(|client| client.start_container(&last))
        }
        started => started,
    };
    started.context("nodeplug keeps the container from starting")
}
