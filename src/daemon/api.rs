//! Starts the built-in API server, and connects it with the binder.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};

use super::Config;
use crate::base::linux::mount_table::MountTable;
use crate::dra::check_selector;
use crate::kube::server::{self, CopyListener, Port, Refusal, Server, Storage};
use crate::kube::{Annotated, Node, valid_node_name};
use crate::rpc::{Code, Status};
use crate::storage::binder::Binder;
use crate::storage::objects::annotation::LAST_APPLIED;
use crate::storage::objects::{Actor, Key, Kind, decode};
use crate::store::Store;

pub fn start(
    config: &Config,
    port: &Port,
    stored: server::Stored,
    store: &Store,
    binder: &Binder,
) -> Result<Server> {
    let node = Node { name: valid_node_name(&config.node.name), labels: config.node.labels.clone() };
    let peers =
        server::Peers { node, store: store.clone(), storage: Arc::new(binder.clone()), check_selector };
    Ok(Server::start(port, stored, peers)?)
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
        let pass_on = move |changes: Vec<crate::storage::binder::Change>| {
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
        let outcome = Binder::apply(self, token_holder(), vec![Ok(vec![manifest])]).map_err(refusal)?.pop();
        let applied = outcome.transpose().map_err(Refusal::unprocessable)?;
        Ok(applied.map(|applied| applied.warnings).unwrap_or_default())
    }

    fn delete(&self, key: &server::Key) -> Result<(), Refusal> {
        let key = Key::new(storage_kind(key.kind)?, key.namespace(), key.name());
        Binder::delete(self, token_holder(), key, false).map(drop).map_err(refusal)
    }
}
