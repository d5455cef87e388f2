//! The sockets that the daemon serves, put back if someone deletes them.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::{Gid, getegid};

use super::Config;
use super::control::Control;
use crate::base::layout::{self, CreateDir};
use crate::base::threads::Pool;
use crate::rpc::{Admission, Server, Service, sockets_in};
use crate::telemetry::events::{Event, Events};
use crate::workloads::oci;

/// The permission bits that let a group connect to a socket.
const GROUP_READ_WRITE: u32 = 0o060;

/// Takes the path and the mode of a socket.
type Serve = Box<dyn Fn(&Path, u32) -> io::Result<Server>>;

struct Listener {
    path: PathBuf,
    mode: u32,
    /// The members of this group may connect too.
    group: Option<Gid>,
    create_dir: CreateDir,
    serve: Serve,
}

pub struct Served {
    listener: Listener,
    server: Server,
    last_problem: Option<String>,
}

impl Listener {
    fn open(self) -> Result<Served> {
        Ok(Served { server: self.bind()?, listener: self, last_problem: None })
    }

    fn bind(&self) -> Result<Server> {
        let dir_created = self.path.parent().map_or(Ok(()), self.create_dir);
        let bound = dir_created.and_then(|()| (self.serve)(&self.path, self.mode));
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
        let (owner, mode) =
            group.map_or((getegid(), self.mode), |group| (group, self.mode | GROUP_READ_WRITE));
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
    /// Gives the socket to another group, and returns the previous group. Connections that are open stay open.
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
            // A kubelet that starts later does this. If we took the socket back, the two would keep replacing it.
            Some(format!("another process has replaced {}; stop it, then restart nodeplug", path.display()))
        } else {
            log::debug!("{} is gone, so it is created again", path.display());
            match self.listener.bind() {
                Ok(server) => {
                    self.server = server;
                    None
                }
                Err(error) => Some(error.to_string()),
            }
        };
        if let Some(error) = problem.clone().filter(|_| problem != self.last_problem) {
            events.emit(Event::DaemonDegraded { error });
        }
        self.last_problem = problem;
    }
}

/// Opens the daemon's sockets. The control socket comes last, so a daemon that answers clients also answers
/// plugins.
pub(super) fn open_all(config: &Config, control: &Arc<Control>, pools: [Pool; 2]) -> Result<[Served; 4]> {
    // As for kubelet's sockets, the umask and the directory decide who may connect.
    const UNRESTRICTED: u32 = 0o777;
    let layout = &control.layout;
    let [pod_resources_pool, control_pool] = pools;
    let for_register = control.clone();
    let for_pod_resources = control.clone();
    let for_clients = control.clone();
    let register = Listener {
        path: layout.register_socket(),
        mode: UNRESTRICTED,
        group: None,
        create_dir: layout::create_plugin_dir,
        serve: Box::new(move |path, mode| {
            for_register.devices.register_service(&for_register.layout.device_plugins).serve(path, mode)
        }),
    };
    let pod_resources = Listener {
        path: layout.pod_resources_socket(),
        mode: UNRESTRICTED,
        group: None,
        create_dir: layout::create_dir,
        serve: Box::new(move |path, mode| {
            for_pod_resources.pod_resources_service(&pod_resources_pool).serve(path, mode)
        }),
    };
    let admission = Admission::by_user();
    let runtimes = for_runtimes(config, control.clone(), admission.clone());
    let clients = Listener {
        path: control.socket.clone(),
        mode: 0o600,
        group: config.control_group,
        create_dir: layout::create_open_dir,
        serve: Box::new(move |path, mode| {
            for_clients.service(&control_pool, admission.clone()).serve(path, mode)
        }),
    };

    remove_socket(&pod_resources.path)?;
    remove_socket(&runtimes.path)?;
    remove_socket(&clients.path)?;
    let pod_resources = pod_resources.open()?;
    // The socket must be bound at once after this. A plugin that notices the removal calls Register, and some
    // plugins exit if that fails.
    clear_sockets(&layout.device_plugins)?;
    remove_socket(&register.path)?;
    Ok([register.open()?, pod_resources, runtimes.open()?, clients.open()?])
}

fn for_runtimes(config: &Config, control: Arc<Control>, admission: Admission) -> Listener {
    let pool = Pool::new("runtimes", Service::MAX_REQUESTS + Admission::MAX_CONNECTIONS_OF_MEMBERS);
    let for_requests = admission.clone();
    let for_moves = pool.clone();
    let answer = move |stream: &_| control.serve_runtime(stream, &for_requests, &for_moves);
    Listener {
        path: config.run_dir.join(oci::protocol::SOCKET),
        mode: 0o600,
        group: config.control_group,
        create_dir: layout::create_open_dir,
        serve: Box::new(move |path, mode| {
            Server::of_connections(path, mode, pool.clone(), admission.clone(), answer.clone())
        }),
    }
}

/// Unlinks the sockets in `dir`. Some device plugins take the loss of their own socket as the sign of a
/// restart, and others the host's socket being removed and then created.
pub fn clear_sockets(dir: &Path) -> Result<()> {
    let sockets = sockets_in(dir).with_context(|| format!("cannot list {}", dir.display()))?;
    sockets.iter().try_for_each(|(socket, _)| remove_socket(socket))
}

pub fn remove_socket(socket: &Path) -> Result<()> {
    match fs::remove_file(socket) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            bail!("cannot remove the old socket {}: {cause}; remove it yourself", socket.display())
        }
        _ => Ok(()),
    }
}
