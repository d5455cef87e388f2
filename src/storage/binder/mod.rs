//! The volume binder: keeps the storage objects, binds claims to volumes, and has volumes made and deleted.

mod access;
mod bindings;
mod catalog;
mod catch_up;
mod cluster;
mod holds;
mod matcher;
mod owner;
mod plan;
mod provision;
mod queue;
mod shelves;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Sender, bounded, unbounded};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;

use super::objects::{Actor, Claim, Key, Kind, Manifest, Object, Volume};
use super::volumes::{Consumer, Secrets, Sizes, Source, Volumes};
use crate::base::threads::{Backoff, Cancel, NoAnswer, Probe, ask, spawn_owner, tell};
use crate::kube::{Cluster, Labels, Node};
use crate::plugins::csi::SecretValues;
use crate::rpc::{Code, Failure, Status, await_answer};
use crate::store::{Store, Table};
use crate::telemetry::events::Events;
use owner::{Chore, Message, Owner};

pub use catch_up::{keep_bindings, keep_used_volumes};
pub use owner::{Applied, Summary};

/// How long the deletion of a claim waits for that of its storage.
const RECLAIM_PATIENCE: Duration = Duration::from_secs(10);

/// An object's new state. `None` deletes it.
pub type Change = (Key, Option<Object>);

/// For each file of a request, how far it has come, or why it is refused.
pub type Files<T> = Vec<Result<T, String>>;

/// Where the objects are kept.
pub trait Backing: Send + 'static {
    /// Makes all of the changes durable, or none. It may block.
    fn commit(&self, changes: &[Change]) -> Result<()>;
}

impl Backing for Store {
    fn commit(&self, changes: &[Change]) -> Result<()> {
        self.write(Table::Objects, rows(changes)?)
    }
}

fn rows(changes: &[Change]) -> Result<Vec<(String, Option<String>)>> {
    let row = |(key, object): &Change| {
        Ok((key.to_string(), object.as_ref().map(serde_json::to_string).transpose()?))
    };
    changes.iter().map(row).collect()
}

/// What the binder's owner takes from the rest of the daemon.
pub struct Surroundings {
    /// With the labels that do not come from drivers.
    pub node: Node,
    /// By driver, the file system of a new volume whose class names none.
    pub default_fs_types: HashMap<String, String>,
    pub volumes: Volumes,
    pub events: Events,
    pub retries: Backoff,
    /// Gets a message, if it has room, when a grant that was refused its volumes might now have them.
    pub openings: Sender<()>,
}

/// A claim that a grant may now mount.
pub struct Bound {
    pub claim: Key,
    pub source: Source,
    pub sizes: Sizes,
    pub objects: (Arc<Claim>, Arc<Volume>),
}

/// The way to the binder's owner thread.
#[derive(Clone)]
pub struct Binder {
    owner: Sender<Message>,
    cluster: Option<Cluster>,
}

impl Binder {
    pub fn start(backing: impl Backing, objects: Vec<Object>, around: Surroundings) -> io::Result<Self> {
        let (inbox, messages) = unbounded();
        let binder = Self { owner: inbox, cluster: None };
        let owner = Owner::new(backing, objects, around, binder.clone())?;
        spawn_owner("binder", move || owner.run(&messages))?;
        Ok(binder)
    }

    pub fn start_in(cluster: &Cluster, around: Surroundings) -> io::Result<Self> {
        let ((inbox, messages), owner) = (unbounded(), cluster::Owner::new(cluster.clone(), around)?);
        spawn_owner("binder", move || owner.run(&messages))?;
        Ok(Self { owner: inbox, cluster: Some(cluster.clone()) })
    }

    pub fn is_in_cluster(&self) -> bool {
        self.cluster.is_some()
    }

    pub fn probe(&self) -> Probe {
        Probe::new("binder", &self.owner, Message::Ping)
    }

    /// Returns once the write that is under way has ended. No other begins.
    pub fn close(&self) {
        let _ = ask("binder", &self.owner, Message::Close);
    }

    /// With its topology, or `None` once no plugin serves it.
    pub fn note_driver(&self, name: &str, topology: Option<Labels>) {
        self.order(Chore::Driver(name.to_owned(), topology));
    }

    /// Applies each file whole or not at all. One that could not be read keeps its error.
    pub fn apply(&self, actor: Actor, files: Files<Vec<Manifest>>) -> Result<Files<Applied>, Status> {
        self.request(|reply| Chore::Apply(actor, files, reply))
    }

    /// Returns a notice, unless the object has gone and nothing of it is left.
    pub fn delete(&self, actor: Actor, key: Key, force: bool) -> Result<Option<String>, Status> {
        let deletion = self.request(|reply| Chore::Delete { actor, key, force, reply })?;
        let Some((volume, reclaimed)) = deletion.reclaim else { return Ok(deletion.notice) };
        Ok(match reclaimed.recv_timeout(RECLAIM_PATIENCE) {
            Ok(Ok(())) => None,
            Ok(Err(error)) => Some(format!(
                "the {volume} is not deleted yet, and that is retried until `nodeplug delete pv --force`: {error}"
            )),
            Err(_) => {
                Some(format!("the {volume} is still being deleted; `nodeplug get pv` shows it until then"))
            }
        })
    }

    /// As clients may see them, sorted by namespace and name.
    pub fn list(&self, kind: Kind, only: Option<Key>) -> Result<Vec<Object>, Status> {
        ask("binder", &self.owner, |reply| Message::List(kind, only, reply))?
    }

    pub fn summary(&self) -> Result<Summary, NoAnswer> {
        ask("binder", &self.owner, Message::Summary)
    }

    pub fn secrets(&self) -> Secrets {
        if let Some(cluster) = &self.cluster {
            return cluster::secrets(cluster.clone());
        }
        let inbox = self.owner.clone();
        Arc::new(move |key| {
            ask("binder", &inbox, |reply| Message::Secret(key.clone(), reply)).map_err(|it| it.to_string())?
        })
    }

    /// Binds all of the claims or none. Whatever comes of it, they may be held until [`Self::release`].
    pub fn bind(
        &self,
        consumer: &Consumer,
        claims: Vec<Key>,
        cancel: &Cancel,
    ) -> Result<Vec<Bound>, Failure> {
        let (reply, answer) = bounded(1);
        self.order(Chore::Bind(consumer.clone(), claims, reply));
        await_answer(&answer, cancel, None)
    }

    /// Keeps the claims of a stored grant from being deleted.
    pub fn hold(&self, consumer: &Consumer, claims: Vec<Key>) {
        self.order(Chore::Hold(consumer.clone(), claims));
    }

    /// `disk` is the mount point under a `local` or `hostPath` volume.
    pub fn note_mounted(&self, claim: Key, disk: Option<PathBuf>) {
        self.order(Chore::Mounted(claim, disk));
    }

    /// Lets go of a grant's claims, and deletes the bindings that it has not made yet.
    pub fn release(&self, consumer: &Consumer, was_granted: bool) {
        self.order(Chore::Release { grant: consumer.uid.clone(), was_granted });
    }

    fn order(&self, chore: Chore) {
        tell(&self.owner, Message::Chore(chore));
    }

    fn request<T>(&self, chore: impl FnOnce(Sender<Result<T, Status>>) -> Chore) -> Result<T, Status> {
        let (reply, answer) = bounded(1);
        self.order(chore(reply));
        answer.recv().unwrap_or_else(|_| Err(Status::new(Code::UNAVAILABLE, "the daemon is stopping")))
    }
}

fn secret_values(key: &Key, secret: &Secret) -> Result<SecretValues, String> {
    let text = |(name, value): (&String, &ByteString)| match str::from_utf8(&value.0) {
        Ok(value) => Ok((name.clone(), value.to_owned())),
        Err(_) => Err(format!("{name:?} in the {key} is not UTF-8, as CSI needs; check its base64")),
    };
    secret.data.iter().flatten().map(text).collect()
}
