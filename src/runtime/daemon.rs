//! Finds the daemon, and asks it.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};

use super::protocol::{self, Reply, Request};

const USUAL_RUN_DIR: &str = "/run/nodeplug";
const USUAL_FLAG_FILE: &str = "/etc/nodeplug/nodeplug.flags";
/// This is long enough for a restart of the daemon.
const PATIENCE: Duration = Duration::from_secs(15);
/// It leaves time for the longest `wait`, and for drivers that are slow to attach and mount.
const LONGEST_ANSWER: Duration = Duration::from_secs(600);
const PAUSE: Duration = Duration::from_millis(50);

pub struct Daemon {
    socket: PathBuf,
}

impl Daemon {
    pub fn find() -> Result<Self> {
        let run_dir = if may_have_moved() { ask_nodeplug()? } else { USUAL_RUN_DIR.into() };
        Ok(Self { socket: run_dir.join(protocol::SOCKET) })
    }

    /// Asks again while the daemon is away, which is safe for every request.
    pub fn ask(&self, mut request: Request) -> Result<Reply> {
        let began = Instant::now();
        let mut deadline = began + PATIENCE;
        loop {
            if let Request::Create(create) = &mut request {
                create.waited_millis = began.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
            }
            let asked = Instant::now();
            let reason = match self.exchange(&request) {
                Ok(Reply::Refused { reason, may_pass: true }) => reason,
                Ok(Reply::Refused { reason, .. }) => bail!(reason),
                Ok(reply) => return Ok(reply),
                Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                    bail!(
                        "you may not use {}; join the daemon's --control-group, and log in again",
                        self.socket.display()
                    )
                }
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                    bail!("the daemon has not answered within {LONGEST_ANSWER:?}; see `nodeplug status`")
                }
                Err(cause) => {
                    format!("no daemon answers at {}: {cause}; start the service", self.socket.display())
                }
            };
            // The time in which a daemon had the request, as with `wait`, does not count.
            deadline += asked.elapsed();
            ensure!(Instant::now() < deadline, reason);
            thread::sleep(PAUSE);
        }
    }

    fn exchange(&self, request: &Request) -> io::Result<Reply> {
        let stream = UnixStream::connect(&self.socket)?;
        stream.set_read_timeout(Some(LONGEST_ANSWER))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        // The daemon answers a request that is too large without reading it, so its reply counts even if this fails.
        let _ = protocol::send(&stream, request);
        protocol::read_message(&stream, protocol::read_length(&stream)?)
    }
}

/// Whether a variable or the flag file could name another run directory. A zero byte shows a file in UTF-16.
fn may_have_moved() -> bool {
    let flags = String::from_utf8_lossy(&fs::read(USUAL_FLAG_FILE).unwrap_or_default()).into_owned();
    ["NODEPLUG_RUN_DIR", "NODEPLUG_FLAGFILE"].iter().any(|name| env::var_os(name).is_some())
        || ["--run-dir", "--flagfile", "\0"].iter().any(|text| flags.contains(text))
}

/// Has `nodeplug` read the flags, which takes a few milliseconds.
fn ask_nodeplug() -> Result<PathBuf> {
    let nodeplug =
        env::current_exe().context("cannot find our own program; mount /proc")?.with_file_name("nodeplug");
    let output = Command::new(&nodeplug).arg("run-dir").output();
    let output = output.with_context(|| format!("cannot run {}", nodeplug.display()))?;
    ensure!(
        output.status.success(),
        "cannot find the daemon: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(OsString::from_vec(output.stdout).into())
}
