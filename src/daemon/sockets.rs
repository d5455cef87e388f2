//! The sockets that the daemon serves, put back if someone deletes them.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use rustix::process::{Gid, getegid};

use crate::events::{Event, Events};
use crate::layout::CreateDir;
use crate::rpc::{Server, Service};

pub struct Listener {
    pub path: PathBuf,
    pub mode: u32,
    /// Its members may connect too.
    pub group: Option<Gid>,
    pub create_dir: CreateDir,
    pub service: Box<dyn Fn() -> Service>,
}

pub struct Served {
    listener: Listener,
    server: Server,
    last_problem: Option<String>,
}

impl Listener {
    pub fn open(self) -> Result<Served> {
        Ok(Served { server: self.bind()?, listener: self, last_problem: None })
    }

    fn bind(&self) -> Result<Server> {
        let bound = self
            .path
            .parent()
            .map_or(Ok(()), self.create_dir)
            .and_then(|()| (self.service)().serve(&self.path, self.mode));
        let server = bound.map_err(|cause| {
            anyhow!(
                "cannot listen on {}: {cause}; check that the daemon may write there",
                self.path.display()
            )
        })?;
        if self.group.is_some() {
            self.open_to(self.group)?;
        }
        Ok(server)
    }

    fn open_to(&self, group: Option<Gid>) -> Result<()> {
        let (owner, mode) = group.map_or((getegid(), self.mode), |group| (group, self.mode | 0o060));
        let opened = chown(&self.path, None, Some(owner.as_raw()))
            .and_then(|()| fs::set_permissions(&self.path, Permissions::from_mode(mode)));
        opened.map_err(|cause| {
            anyhow!(
                "cannot give {} to group {}: {cause}; choose a --control-group that the daemon's user is in",
                self.path.display(),
                owner.as_raw()
            )
        })
    }
}

impl Served {
    /// Returns the group that it had. Connections that are open stay so.
    pub fn regroup(&mut self, group: Option<Gid>) -> Result<Option<Gid>> {
        if group != self.listener.group && self.server.file().is_in_place() {
            self.listener.open_to(group)?;
        }
        Ok(std::mem::replace(&mut self.listener.group, group))
    }

    pub fn repair(&mut self, events: &Events) {
        let path = &self.listener.path;
        let problem = if self.server.file().is_in_place() {
            None
        } else if fs::symlink_metadata(path).is_ok() {
            // A kubelet that starts later does this. Taking the socket back would start a tug of war.
            Some(format!("another process has replaced {}; stop it, then restart nodeplug", path.display()))
        } else {
            log::debug!("{} is gone, so it is created again", path.display());
            self.listener.bind().map(|server| self.server = server).err().map(|error| error.to_string())
        };
        if let Some(error) = problem.clone().filter(|_| problem != self.last_problem) {
            events.emit(Event::DaemonDegraded { error });
        }
        self.last_problem = problem;
    }
}
