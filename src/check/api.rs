//! The built-in Kubernetes API, on a scratch store, for a DRA driver under the check.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;

use super::rules::Violation;
use crate::base::text::listed;
use crate::daemon::mirror;
use crate::dra::check_selector;
use crate::kube::server::{Listener, Peers, Port, Server, Stored, kubeconfig_path};
use crate::kube::{Api, ApiPath, Labels, Node};
use crate::store::Store;

pub struct ScratchApi {
    pub client: Api,
    pub node: String,
    pub kubeconfig: PathBuf,
    server: Server,
    _listener: Listener,
    /// Both its state directory and its run directory.
    pub dir: TempDir,
}

impl ScratchApi {
    pub fn start(node: &str, root: &Path) -> Result<Self> {
        let dir = TempDir::with_prefix_in(".api.", root)
            .context("cannot make a directory for the API; check --root-dir")?;
        // A new store has nothing to catch up with.
        let (store, stored) =
            Store::open(dir.path(), mirror(dir.path())?, |_, _| Ok(Vec::new()), |it| Stored::read(&it))?;
        let port = Port::bind(([127, 0, 0, 1], 0).into(), dir.path())?;
        let labels = Labels::from([("kubernetes.io/hostname".to_owned(), node.to_owned())]);
        let peers =
            Peers { node: Node { name: node.to_owned(), labels }, store, storage: None, check_selector };
        let server = Server::start(&port, stored, peers).context("cannot start the API")?;
        Ok(Self {
            client: Api::of_built_in(server.clone()),
            node: node.to_owned(),
            kubeconfig: kubeconfig_path(dir.path()),
            _listener: port.serve(&server, dir.path())?,
            server,
            dir,
        })
    }

    pub fn has_had_a_client(&self) -> bool {
        self.server.has_had_a_client()
    }

    pub fn list(&self, path: &ApiPath) -> Result<Vec<Value>, Violation> {
        Ok(self.client.list(path, |json| serde_json::from_str(json))?.items)
    }

    /// Adds what the API has refused, since that may be the cause of the violation.
    pub fn explain(&self, Violation(reason): Violation) -> Violation {
        let refused = self.server.view().map(|view| view.unserved).unwrap_or_default();
        match listed(refused.iter().map(|entry| &entry.request)) {
            none if none.is_empty() => Violation(reason),
            requests => Violation(format!("{reason}. The API has refused: {requests}")),
        }
    }
}
