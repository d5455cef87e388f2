//! The volume driver's socket. It is put back if someone deletes it, and never taken from another process.

use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Result, bail};

use super::{VolumeDriver, protocol};
use crate::base::layout::create_private_dir;
use crate::base::threads::Pool;
use crate::rpc::{Admission, Server, SocketFile};

/// Requests beyond this many wait for their turn.
const MAX_REQUESTS: u32 = 256;

/// Dropping it removes the file, so that a Docker that starts later does not wait for it.
pub struct Socket {
    path: PathBuf,
    driver: VolumeDriver,
    pool: Pool,
    server: Option<Server>,
    problem: Option<String>,
}

impl Socket {
    /// A failure does not stop the daemon, since all else works without the socket.
    pub fn open(path: PathBuf, driver: VolumeDriver) -> Self {
        let pool = Pool::new("engine-requests", MAX_REQUESTS);
        let mut socket = Self { path, driver, pool, server: None, problem: None };
        socket.repair();
        socket
    }

    pub fn problem(&self) -> Option<String> {
        self.problem.clone()
    }

    pub fn repair(&mut self) {
        if self.server.as_ref().is_some_and(|server| server.file().is_in_place()) {
            return;
        }
        self.server = None;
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
        let driver = self.driver.clone();
        let serve = move |stream: &_| protocol::serve(&driver, stream);
        self.server =
            Some(Server::of_connections(&self.path, 0o600, self.pool.clone(), Admission::together(), serve)?);
        Ok(())
    }
}
