//! The `nodeplug-runtime` binary: an OCI runtime that hands each call on to runc or crun. Before it has a container
//! created that asks for a grant, it gets that from the daemon.
//!
//! It does without the library, because engines run it several times for each container, and gRPC is slow to load.

mod call;
mod create;
mod daemon;
mod podman_image;
#[path = "../base/linux/programs.rs"]
mod programs;
#[path = "../workloads/oci/protocol.rs"]
mod protocol;
mod real_runtime;
mod refusal;

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;

use call::Call;
use real_runtime::RealRuntime;

// This links the unwinder into the program. Loading it as a shared library would add a tenth to each call.
#[cfg(target_env = "gnu")]
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
// SAFETY: The block declares nothing that could be called.
unsafe extern "C" {}

fn main() -> ExitCode {
    let arguments: Vec<OsString> = env::args_os().skip(1).collect();
    let call = Call::read(&arguments);
    carry_out(&call).unwrap_or_else(|error| {
        refusal::report(call.log, &format!("{error:#}"));
        ExitCode::FAILURE
    })
}

fn carry_out(call: &Call) -> Result<ExitCode> {
    let runtime = RealRuntime::find(call)?;
    match call.bundle.and_then(|bundle| Some((bundle, create::config_with_request(bundle)?))) {
        Some((bundle, config)) => create::with_grant(call, bundle, config, &runtime),
        None => Err(runtime.become_it(call)),
    }
}
