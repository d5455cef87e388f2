//! Starts the built-in API server, and connects it with the binder.

use std::io;
use std::sync::Arc;

use serde_json::{Value, json};

use super::Config;
use crate::base::linux::mount_table::MountTable;
use crate::dra::check_selector;
use crate::kube::server::{self, CopyListener, Port, Refusal, Server, Storage};
use crate::kube::{Annotated, ApiError, Cluster, Node, valid_node_name};
use crate::rpc::{Code, Status};
use crate::storage::binder::{Binder, Change, Terms};
use crate::storage::objects::annotation::LAST_APPLIED;
use crate::storage::objects::{Actor, Key, Kind, decode};
use crate::store::Store;

/// `has_holders` says that a stored grant holds claims.
pub fn start(
    config: &Config,
    port: &Port,
    stored: server::Stored,
    has_holders: bool,
    store: &Store,
    binder: &Binder,
) -> io::Result<(Server, Cluster)> {
    let wanted_name = valid_node_name(&config.node.name);
    // Under a new name, the marks on the claims would count as another node's, and drivers could publish the held
    // devices once more, in a pool of that name.
    let in_use = if has_holders { stored.nodes_with_claims() } else { Default::default() };
    let earlier_name = in_use.first().filter(|_| !in_use.contains(&wanted_name));

    let node =
        Node { name: earlier_name.unwrap_or(&wanted_name).clone(), labels: config.node.labels.clone() };
    let peers =
        server::Peers { node, store: store.clone(), storage: Some(Arc::new(binder.clone())), check_selector };
    let server = Server::start(port, stored, peers)?;
    let cluster = Cluster::of_built_in(server.clone(), &config.kube);
    if let Some(earlier_name) = earlier_name {
        let why = format!(
            "grants hold resource claims as the node {earlier_name}; release them, and restart the daemon"
        );
        cluster
            .report(format!("the node cannot be named {wanted_name} yet"), Some(ApiError::unanswered(why)));
    }
    Ok((server, cluster))
}

/// Whoever has the API's token may do what the daemon's user may.
fn token_holder() -> Actor {
    Actor::new(rustix::process::geteuid().as_raw())
}

fn storage_kind(kind: server::Kind) -> Result<Kind, Refusal> {
    kind.name().parse().map_err(|()| Refusal::not_served())
}

fn refusal(status: Status) -> Refusal {
    match status.code() {
        Code::NOT_FOUND => Refusal::new(404, "NotFound", status.message()),
        Code::FAILED_PRECONDITION => Refusal::new(403, "Forbidden", status.message()),
        _ => Refusal::internal(status.message()),
    }
}

impl Storage for Binder {
    fn follow(&self, kind: server::Kind, listener: CopyListener) -> Result<(), Refusal> {
        let pass_on = move |changes: Vec<Change>| {
            let copies = changes.into_iter().map(|(key, object)| {
                (server::Key::new(kind, &key.namespace, &key.name), object.map(|object| json!(object)))
            });
            listener(copies.collect());
        };
        Ok(Binder::follow(self, storage_kind(kind)?, Box::new(pass_on))?)
    }

    fn apply(&self, object: &Value, is_dry_run: bool) -> Result<Vec<String>, Refusal> {
        let mut manifest = decode("the object", &object.to_string()).map_err(Refusal::unprocessable)?;
        // By this annotation, `kubectl apply` knows which fields a newer manifest has dropped.
        if let Some(applied) = object["metadata"]["annotations"][LAST_APPLIED].as_str() {
            manifest.object.metadata_mut().annotate(LAST_APPLIED, applied);
        }
        if is_dry_run {
            return Ok(manifest.warnings);
        }
        if manifest.object.kind() == Kind::Volume
            && let Ok(mounts) = MountTable::read()
        {
            manifest.note_disk(&mounts);
        }
        let terms = Terms { actor: token_holder(), storage_limit: None, is_dry_run: false };
        let outcome = Binder::apply(self, terms, vec![Ok(vec![manifest])]).map_err(refusal)?.pop();
        let applied = outcome.transpose().map_err(Refusal::unprocessable)?;
        Ok(applied.map(|applied| applied.warnings).unwrap_or_default())
    }

    fn delete(&self, key: &server::Key) -> Result<(), Refusal> {
        let key = Key::new(storage_kind(key.kind)?, key.namespace(), key.name());
        Binder::delete(self, token_holder(), key, false).map(drop).map_err(refusal)
    }
}
