//! The built-in API server's port, and the kubeconfig that leads to it.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use once_cell::sync::OnceCell;

use super::Server;
use super::accounts::Accounts;
use super::connection::{MAX_CONNECTIONS, Tokens, converse};
use super::identity::Identity;
use super::node::Origin;
use crate::base::http;

const IDENTITY_FILE: &str = "api.json";

pub fn kubeconfig_path(run_dir: &Path) -> PathBuf {
    run_dir.join("kubeconfig")
}

/// What a client with a token of its own needs to reach the server.
pub struct Contact {
    pub address: SocketAddr,
    /// In PEM.
    pub certificate: String,
}

impl Contact {
    /// It holds whether or not the daemon runs now.
    pub fn read(state_dir: &Path) -> Option<Self> {
        let Identity { address, certificate, .. } = Identity::read(&state_dir.join(IDENTITY_FILE))?;
        Some(Self { address, certificate })
    }
}

/// The port, which is bound before the daemon disturbs any plugin.
pub struct Port {
    identity: Identity,
    /// Why there is no listener, if the machine lacks the address. That must not keep the daemon from serving devices.
    listener: Result<TcpListener, String>,
}

/// Dropping it closes the port, and removes the kubeconfig.
pub struct Listener {
    identity: Identity,
    kubeconfig: PathBuf,
    server: Result<http::Server, String>,
}

impl Port {
    /// For the port 0, it takes the port of the last start, or a free one if that is in use.
    pub fn bind(wanted: SocketAddr, state_dir: &Path) -> Result<Self> {
        let file = state_dir.join(IDENTITY_FILE);
        let earlier = Identity::read(&file);
        let last = earlier
            .as_ref()
            .map(|it| it.address)
            .filter(|last| last.ip() == wanted.ip() && wanted.port() == 0);
        let bound = TcpListener::bind(last.unwrap_or(wanted)).or_else(|cause| match last {
            Some(last) if cause.kind() == io::ErrorKind::AddrInUse => {
                log::warn!("the API moves, since {last} is in use; restart the drivers that use it");
                TcpListener::bind(wanted)
            }
            _ => Err(cause),
        });
        let describe = |cause| format!("cannot listen on {wanted}: {cause}; choose another --api-address");
        let listener = match bound {
            Err(cause) if wanted.port() != 0 => return Err(anyhow!(describe(cause))),
            bound => bound.map_err(describe),
        };

        let address = listener.as_ref().map_or(Ok(last.unwrap_or(wanted)), TcpListener::local_addr)?;
        let is_new = earlier.as_ref().is_none_or(|earlier| earlier.address != address);
        let identity = Identity::at(address, earlier)?;
        if is_new && let Err(cause) = identity.save(&file) {
            log::warn!(
                "cannot write {}: {cause}; restart the API's clients after each start",
                file.display()
            );
        }
        Ok(Self { identity, listener })
    }

    pub(super) fn origin(&self) -> &Origin {
        &self.identity.origin
    }

    pub(super) fn url(&self) -> String {
        self.identity.url()
    }

    /// Starts to accept clients, and writes the kubeconfig.
    pub fn serve(self, server: &Server, run_dir: &Path) -> Result<Listener> {
        let Self { identity, listener } = self;
        let server = server.clone();
        let for_clients = identity.clone();
        let tokens =
            Tokens { of_kubeconfig: identity.token.clone(), accounts: Accounts::in_run_dir(run_dir) };
        // TLS takes memory, so it is set up for the first client.
        let tls = OnceCell::new();
        let handler = move |connection: &http::Connection| {
            let tls = tls.get_or_try_init(|| for_clients.tls()).map_err(|error| {
                log::warn!("{error:#}; delete {IDENTITY_FILE} in --state-dir, and restart the daemon");
                io::Error::other(error)
            })?;
            converse(&server, connection, tls.clone(), &tokens)
        };
        let server = match listener {
            Ok(listener) => {
                Ok(http::Server::start(listener, MAX_CONNECTIONS, handler).context("cannot serve the API")?)
            }
            Err(problem) => Err(problem),
        };
        let listener = Listener { identity, kubeconfig: kubeconfig_path(run_dir), server };
        listener.write_kubeconfig();
        Ok(listener)
    }
}

impl Listener {
    /// Why clients cannot connect.
    pub fn problem(&self) -> Option<String> {
        let unwritten = || format!("cannot write {}; check its disk", self.kubeconfig.display());
        let problem =
            self.server.as_ref().err().cloned().or_else(|| (!self.kubeconfig.exists()).then(unwritten));
        problem.map(|problem| format!("API: {problem}"))
    }

    /// Writes the kubeconfig again if it has gone.
    pub fn repair(&self) {
        if !self.kubeconfig.exists() {
            self.write_kubeconfig();
        }
    }

    fn write_kubeconfig(&self) {
        if let Err(cause) = self.identity.write_kubeconfig(&self.kubeconfig) {
            log::debug!("cannot write {}: {cause}", self.kubeconfig.display());
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.kubeconfig);
    }
}
