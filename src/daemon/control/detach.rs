//! Has systemd start a detached job. A user cannot do that alone, since their own units end with their last session.
//!
//! Invariant: the job's process can do nothing that the caller could not. It runs as the caller's user, in their slice
//! and with their limits, and the daemon opens no file for it.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, bail, ensure};
use protobuf::Message;

use super::Control;
use crate::base::text::clipped;
use crate::grants::check_grant_name;
use crate::rpc::protos::control::{DetachRequest, DetachResponse};
use crate::rpc::{Caller, Code, Peer, Status};
use crate::views::GrantState;

/// What a process sees of the machine, as files in its directory in `/proc`.
const SURROUNDINGS: [&str; 5] = ["root", "ns/mnt", "ns/net", "ns/pid", "ns/user"];
/// systemd's names for the lines of `/proc/PID/limits`. The limit on file locks is left out, since it marks a job.
const LIMITS: [(&str, &str); 13] = [
    ("Max cpu time", "CPU"),
    ("Max file size", "FSIZE"),
    ("Max data size", "DATA"),
    ("Max stack size", "STACK"),
    ("Max core file size", "CORE"),
    ("Max resident set", "RSS"),
    ("Max processes", "NPROC"),
    ("Max open files", "NOFILE"),
    ("Max locked memory", "MEMLOCK"),
    ("Max address space", "AS"),
    ("Max pending signals", "SIGPENDING"),
    ("Max msgqueue size", "MSGQUEUE"),
    ("Max realtime priority", "RTPRIO"),
];

impl Control {
    pub(super) fn detach(&self, caller: &Caller, request: &DetachRequest) -> Result<DetachResponse, Status> {
        let name = &request.name;
        check_grant_name(name)?;
        if let Some(rival) = self.grants.list(Some(name))?.iter().find(|it| it.state != GrantState::Releasing)
        {
            let error =
                format!("the name {name} is taken by {}; choose another, or release it first", rival.user);
            return Err(Status::new(Code::ALREADY_EXISTS, error));
        }
        // The name of an earlier job's unit may linger for a moment, so each job has a name of its own.
        let unit = format!("nodeplug-job-{name}-{:06x}.service", fastrand::u32(..1 << 24));
        let run_dir = self.socket.parent().unwrap_or(&self.socket);
        start_unit(&unit, caller, request, self.grants.program(), run_dir)
            .map_err(|error| Status::new(Code::FAILED_PRECONDITION, format!("{error:#}")))?;
        Ok(DetachResponse { unit, ..Default::default() })
    }
}

fn start_unit(
    unit: &str,
    caller: &Caller,
    request: &DetachRequest,
    program: &str,
    run_dir: &Path,
) -> Result<()> {
    ensure!(
        Path::new("/run/systemd/system").is_dir(),
        "--detach needs systemd, which does not run this machine; use tmux or `setsid nodeplug run --wait`"
    );
    let Peer { uid, pid, .. } = caller.peer;
    let mut command = Command::new("systemd-run");
    command.args(["--quiet", "--no-ask-password", "--collect", "--service-type=exec", "--unit", unit]);
    command.arg(format!("--description=nodeplug job {}", request.name));
    match rustix::process::geteuid().as_raw() {
        0 => command.args(options_for_user(uid)),
        own if own == uid => command.arg("--user"),
        _ => bail!(
            "only a daemon that runs as root can detach another user's job; use tmux or `setsid nodeplug run --wait`"
        ),
    };
    let properties = properties_of(pid, uid)?;
    ensure!(!caller.has_gone(), "its client has gone");

    // The variables may hold secrets, so they go through a private file and not through the unit's properties.
    let write_order = || -> io::Result<_> {
        let mut file = tempfile::Builder::new().prefix(".detach-").tempfile_in(run_dir)?;
        file.write_all(&request.write_to_bytes()?)?;
        Ok(file)
    };
    let order = write_order().with_context(|| format!("cannot write in {}", run_dir.display()))?;
    command.arg(format!("--property=StandardInput=file:{}", order.path().display()));
    command.args(properties.iter().map(|property| format!("--property={property}")));
    command.args(["--property=OOMPolicy=continue", "--", program, "supervise"]);

    let output = command.stdin(Stdio::null()).env_remove("NOTIFY_SOCKET").output();
    let output =
        output.map_err(|cause| anyhow!("cannot run systemd-run: {cause}; check the daemon's PATH"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let complaint = clipped(complaint.lines().next().unwrap_or_default());
    ensure!(output.status.success(), "systemd has not started it: {complaint}; see `journalctl -u {unit}`");
    Ok(())
}

/// At a user's last logout, systemd deletes their shared memory and `/run/user/UID`, even if a job uses them. The
/// packages have a unit that keeps a session open for as long as a job wants it.
fn options_for_user(uid: u32) -> [String; 4] {
    let session = format!("nodeplug-session@{uid}.service");
    [
        format!("--uid={uid}"),
        format!("--slice=user-{uid}.slice"),
        format!("--property=Wants={session}"),
        format!("--property=After={session}"),
    ]
}

/// The unit's properties that give it the caller's limits. A caller in a sandbox is refused, since the unit would be
/// outside that.
fn properties_of(pid: Option<i32>, uid: u32) -> Result<Vec<String>> {
    let in_sandbox = || {
        anyhow!(
            "a job cannot be detached from a container or a sandbox; run it from the host, or leave out --detach"
        )
    };
    let dir = Path::new("/proc").join(pid.ok_or_else(in_sandbox)?.to_string());
    let read = |name| fs::read(dir.join(name)).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let status = read("status").context("cannot look at the caller")?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);

    let identity = |dir: &Path, name| fs::metadata(dir.join(name)).ok().map(|file| (file.dev(), file.ino()));
    let is_apart =
        SURROUNDINGS.iter().any(|name| identity(&dir, name) != identity("/proc/self".as_ref(), name));
    if is_apart || (uid != 0 && field("NoNewPrivs:") == Some("1")) {
        return Err(in_sandbox());
    }
    let mut properties = limits_in(&read("limits").context("cannot look at the caller")?);
    // The PID may have passed to another user's process, or to a set-user-ID program with higher limits.
    let is_theirs = |status: &str| {
        let ids = status.lines().find_map(|line| line.strip_prefix("Uid:"));
        ids.is_some_and(|ids| ids.split_whitespace().all(|id| id.parse() == Ok(uid)))
    };
    ensure!(
        is_theirs(&status) && read("status").is_ok_and(|later| is_theirs(&later)),
        "the caller does not run wholly as its user; start it without a set-user-ID program"
    );
    properties.extend(field("Umask:").map(|mask| format!("UMask={mask}")));
    Ok(properties)
}

fn limits_in(table: &str) -> Vec<String> {
    let property = |(title, name)| {
        let mut values = table.lines().find_map(|line| line.strip_prefix(title))?.split_whitespace();
        Some(format!("Limit{name}={}:{}", values.next()?, values.next()?).replace("unlimited", "infinity"))
    };
    LIMITS.into_iter().filter_map(property).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_limit_is_found_in_the_kernels_table() {
        assert_eq!(limits_in(&fs::read_to_string("/proc/self/limits").unwrap()).len(), LIMITS.len());
        assert_eq!(
            limits_in("Max stack size   8388608   unlimited   bytes"),
            ["LimitSTACK=8388608:infinity"]
        );
    }
}
