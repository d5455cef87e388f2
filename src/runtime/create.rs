//! Creates a container that asks for a grant.
//!
//! The grant is tied to this process, and then to the container's too. The daemon releases it once both are gone, so
//! no call to `delete` is needed, and none can be missed.

use std::collections::HashMap;
use std::path::Path;
use std::process::{self, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::call::Call;
use super::daemon::Daemon;
use super::podman_image::check_not_from_image;
use super::protocol::{Attach, Create, GrantId, REQUEST, Reply, Request};
use super::real_runtime::RealRuntime;

/// The machine's own user namespace maps every ID to itself.
const IDENTITY_MAP: [&str; 3] = ["0", "0", "4294967295"];
const OTHER_VERSION: &str = "the daemon has given another answer; use its version of nodeplug-runtime";

/// Returns the text of the configuration if it has the annotation. The real runtime reports one that cannot be read.
pub fn config_with_request(bundle: &Path) -> Option<String> {
    #[derive(Deserialize)]
    struct Config {
        annotations: HashMap<String, IgnoredAny>,
    }
    let text = fs::read_to_string(bundle.join("config.json")).ok()?;
    serde_json::from_str::<Config>(&text).ok()?.annotations.contains_key(REQUEST).then_some(text)
}

pub fn with_grant(call: &Call, bundle: &Path, config: String, runtime: &RealRuntime) -> Result<ExitCode> {
    ensure!(
        call.command != "restore",
        "a container with {REQUEST} cannot be restored, since its devices may be another's by now; start it anew"
    );
    let id =
        call.operands.last().and_then(|id| id.to_str()).context("the container has no ID; give it one")?;
    check_not_from_image(bundle, id).with_context(|| format!("cannot take the annotation {REQUEST}"))?;
    // The grant's OCI hook would cost the start of another process. It is needed where the container runs as soon as
    // it is made, and for socket activation, which is meant for this very PID.
    let pid_file = call.pid_file.filter(|_| call.command == "create" && env::var_os("LISTEN_PID").is_none());

    let daemon = Daemon::find()?;
    let is_rootless =
        fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.split_whitespace().ne(IDENTITY_MAP));
    let create = Create {
        container: id.to_owned(),
        nonce: fastrand::u32(..1 << 24),
        config,
        is_rootless,
        will_attach: pid_file.is_some(),
        waited_millis: 0,
    };
    let Reply::Created { grant, config } = daemon.ask(Request::Create(create))? else { bail!(OTHER_VERSION) };
    // The file is changed in place, so that it keeps its owner and its mode.
    let file = bundle.join("config.json");
    fs::write(&file, config).with_context(|| format!("cannot write {}", file.display()))?;

    let Some(pid_file) = pid_file else { return Err(runtime.become_it(call)) };
    let status = runtime.run(call)?;
    if !status.success() {
        return Ok(status
            .code()
            .and_then(|code| u8::try_from(code).ok())
            .map_or(ExitCode::FAILURE, ExitCode::from));
    }
    // The container's command has not begun yet, and must not without its grant.
    attach(&daemon, grant, id, pid_file).inspect_err(|_| runtime.delete(call, id))?;
    Ok(ExitCode::SUCCESS)
}

fn attach(daemon: &Daemon, grant: GrantId, id: &str, pid_file: &Path) -> Result<()> {
    let read_pid = || -> Result<i32> { Ok(fs::read_to_string(pid_file)?.trim().parse()?) };
    let container_pid = read_pid().with_context(|| format!("cannot read {}", pid_file.display()))?;
    let attach =
        Attach { grant, container: id.to_owned(), container_pid, caller_pid: process::id().cast_signed() };
    ensure!(matches!(daemon.ask(Request::Attach(attach))?, Reply::Attached), OTHER_VERSION);
    Ok(())
}
