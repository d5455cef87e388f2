//! The volume driver's socket. It is put back if someone deletes it, and never taken from another process.

use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::{Result, bail};

use super::{VolumeDriver, protocol};
use crate::base::layout::create_private_dir;
use crate::base::threads::{Pool, spawn_named};
use crate::rpc::{SocketFile, listen};

/// Requests beyond this many wait for their turn.
const MAX_REQUESTS: u32 = 256;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

pub struct Socket {
    path: PathBuf,
    driver: VolumeDriver,
    pool: Pool,
    listening: Option<Listening>,
    problem: Option<String>,
}

struct Listening {
    listener: Arc<UnixListener>,
    file: SocketFile,
}

impl Socket {
    /// A failure does not stop the daemon, since all else works without the socket.
    pub fn open(path: PathBuf, driver: VolumeDriver) -> Self {
        let pool = Pool::new("engine-requests", MAX_REQUESTS);
        let mut socket = Self { path, driver, pool, listening: None, problem: None };
        socket.repair();
        socket
    }

    pub fn problem(&self) -> Option<String> {
        self.problem.clone()
    }

    pub fn repair(&mut self) {
        if self.listening.as_ref().is_some_and(|listening| listening.file.is_in_place()) {
            return;
        }
        self.listening = None;
        let problem = self.listen().err().map(|cause| {
            format!(
                "the volume driver cannot listen on {}: {cause}; check --volume-driver-socket",
                self.path.display()
            )
        });
        if let Some(problem) = problem.as_ref().filter(|_| problem != self.problem) {
            log::warn!("{problem}");
        }
        self.problem = problem;
    }

    fn listen(&mut self) -> Result<()> {
        match SocketFile::listener_at(&self.path) {
            Ok(_) => bail!("another process does"),
            Err(error) if error.cause.kind() == io::ErrorKind::ConnectionRefused => {
                fs::remove_file(&self.path)?
            }
            Err(_) => {}
        }
        self.path.parent().map_or(Ok(()), create_private_dir)?;
        let listener = Arc::new(listen(&self.path, 0o600)?);
        let listening = Listening { listener: listener.clone(), file: SocketFile::pin(&self.path)? };
        let driver = self.driver.clone();
        let pool = self.pool.clone();
        spawn_named("engines", move || accept_all(&listener, &driver, &pool))?;
        self.listening = Some(listening);
        Ok(())
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        // On Linux this fails the `accept` under way with EINVAL.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        // Docker asks each socket that it finds about every unknown volume, and waits 15 s for a dead one.
        if self.file.is_in_place() {
            let _ = fs::remove_file(self.file.path());
        }
    }
}

fn accept_all(listener: &UnixListener, driver: &VolumeDriver, pool: &Pool) {
    loop {
        match listener.accept() {
            Ok((stream, _)) => {
                let driver = driver.clone();
                let serve = move || {
                    if let Err(cause) = protocol::serve(&driver, &stream) {
                        log::debug!("an engine's request has no answer: {cause}");
                    }
                    // A grant's owner may still hold a copy of the descriptor.
                    let _ = stream.shutdown(std::net::Shutdown::Both);
                };
                pool.run(serve, drop);
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            // The error may pass, as when the process has no descriptor left.
            Err(_) => thread::sleep(PAUSE_AFTER_ERROR),
        }
    }
}
