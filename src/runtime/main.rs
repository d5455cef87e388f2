//! The `nodeplug-runtime` binary: an OCI runtime that hands each call on to runc or crun.
//!
//! Only to create a container that asks for something does it go through `nodeplug oci-runtime`. It is a program of
//! its own, without the library, because engines run it several times for each container and gRPC is slow to load.

mod call;
mod real_runtime;
#[path = "../workloads/oci/shared.rs"]
mod shared;

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;
use serde::de::IgnoredAny;

use call::Call;
use shared::{REQUEST, report_refusal};

fn main() -> ExitCode {
    let arguments: Vec<OsString> = env::args_os().skip(1).collect();
    let call = Call::read(&arguments);
    let error = match next_program(&call) {
        Ok(mut program) => {
            let cause = program.args(&arguments).exec();
            anyhow!("cannot run {}: {cause}; install it again", program.get_program().display())
        }
        Err(error) => error,
    };
    report_refusal(call.log, &format!("{error:#}"));
    ExitCode::FAILURE
}

/// Returns the program that is to take the call's arguments.
fn next_program(call: &Call) -> Result<Command> {
    let real = real_runtime::find(call)?;
    let Some(bundle) = call.bundle.filter(|bundle| has_request(bundle)) else {
        return Ok(Command::new(real));
    };
    if call.command == "restore" {
        bail!(
            "a container with {REQUEST} cannot be restored, since its devices may be another's by now; start it anew"
        );
    }
    let ours = env::current_exe().context("cannot find our own program; mount /proc")?;
    let mut nodeplug = Command::new(ours.with_file_name("nodeplug"));
    nodeplug.arg("oci-runtime").arg("--bundle").arg(bundle);
    if let Some(log) = call.log {
        nodeplug.arg("--log").arg(log);
    }
    nodeplug.arg("--").arg(call.operands.last().copied().unwrap_or_default()).arg(real);
    Ok(nodeplug)
}

/// A configuration that cannot be read has none. The real runtime then says what is wrong with it.
fn has_request(bundle: &Path) -> bool {
    #[derive(Deserialize)]
    struct Config {
        annotations: HashMap<String, IgnoredAny>,
    }
    let text = fs::read(bundle.join("config.json")).unwrap_or_default();
    serde_json::from_slice::<Config>(&text).is_ok_and(|config| config.annotations.contains_key(REQUEST))
}
