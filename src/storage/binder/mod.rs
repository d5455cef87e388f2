//! The volume binder: keeps the storage objects, binds volume claims to volumes, and has volumes made and deleted.

mod catch_up;
mod commits;
mod core;
mod error;
mod owner;
mod tasks;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use crossbeam_channel::{Sender, bounded, unbounded};

use self::core::Input;
use super::objects::{Actor, Claim, Key, Kind, Manifest, Object, Volume};
use super::volumes::{Consumer, Secrets, Sizes, Source, Volumes};
use crate::base::threads::{Backoff, Cancel, NoAnswer, Probe, ask, spawn_named, tell};
use crate::kube::{Cluster, Labels, Node, Size};
use crate::rpc::{Failure, Status, await_answer};
use crate::store::{Store, Table};
use crate::telemetry::events::Events;
use error::{Files, Refusal};
use owner::{Message, Owner, Reply};

pub use catch_up::{keep_bindings, keep_used_volumes};

/// An object's new state. `None` deletes it.
pub type Change = (Key, Option<Object>);

/// Gets the changes to the objects of one kind, with any secrets in them. It must not block.
pub type Follower = Box<dyn Fn(Vec<Change>) + Send>;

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
pub struct Peers {
    /// This node, with the labels that do not come from drivers.
    pub node: Node,
    /// By driver, the file system of a new volume whose class names none.
    pub default_fs_types: HashMap<String, String>,
    pub volumes: Volumes,
    pub events: Events,
    pub retries: Backoff,
    /// The binder sends on this channel, unless it is full, when a grant that was refused its volumes might get
    /// them.
    pub retry_hints: Sender<()>,
}

/// A volume claim that a grant may mount.
pub struct Bound {
    pub claim: Key,
    pub source: Source,
    pub sizes: Sizes,
    pub objects: (Arc<Claim>, Arc<Volume>),
}

/// How manifests are applied.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub actor: Actor,
    /// The most that the actor's claims and snapshots may come to.
    pub storage_limit: Option<Size>,
    /// The answer is given, and nothing is changed.
    pub is_dry_run: bool,
}

/// What has come of one file of manifests.
pub struct Applied {
    /// A line on each object.
    pub results: Vec<String>,
    pub warnings: Vec<String>,
}

pub struct Summary {
    /// How many objects there are of each kind and phase.
    pub phases: BTreeMap<(Kind, &'static str), usize>,
    /// What an operator should look at.
    pub problems: Vec<(Key, String)>,
}

/// The handle of the binder's owner thread.
#[derive(Clone)]
pub struct Binder {
    owner: Sender<Message>,
    cluster: Option<Cluster>,
}

impl Binder {
    pub fn start(backing: impl Backing, objects: Vec<Object>, peers: Peers) -> io::Result<Self> {
        let (inbox, messages) = unbounded();
        let binder = Self { owner: inbox, cluster: None };
        let owner = Owner::standalone(backing, objects, peers, binder.clone())?;
        spawn_named("binder", move || owner.run(&messages))?;
        Ok(binder)
    }

    pub fn start_in(cluster: &Cluster, peers: Peers) -> io::Result<Self> {
        let (inbox, messages) = unbounded();
        let binder = Self { owner: inbox, cluster: Some(cluster.clone()) };
        let owner = Owner::in_cluster(cluster, peers, binder.clone())?;
        spawn_named("binder", move || owner.run(&messages))?;
        Ok(binder)
    }

    pub fn is_in_cluster(&self) -> bool {
        self.cluster.is_some()
    }

    pub fn probe(&self) -> Probe {
        Probe::new("binder", &self.owner, Message::Ping)
    }

    /// Stops the binder. It returns once the write that is under way has ended, and no other write begins.
    pub fn close(&self) {
        let _ = ask("binder", &self.owner, Message::Close);
    }

    /// Tells the binder of a driver and its topology. `None` means that no plugin serves the driver any more.
    pub fn note_driver(&self, name: &str, topology: Option<Labels>) {
        self.send(Input::Driver(name.to_owned(), topology));
    }

    /// Applies each file whole or not at all. A file that could not be read keeps its error.
    pub fn apply(&self, terms: Terms, files: Files<Vec<Manifest>>) -> Result<Files<Applied>, Status> {
        self.request(|reply| Message::Apply(terms, files, reply))
    }

    /// Deletes an object. Returns a notice, unless the object has gone and nothing of it is left.
    pub fn delete(&self, actor: Actor, key: Key, force: bool) -> Result<Option<String>, Status> {
        self.request(|reply| Message::Delete { actor, key, force, reply })
    }

    /// Lists objects as clients may see them, sorted by namespace and name.
    pub fn list(&self, kind: Kind, only: Option<Key>) -> Result<Vec<Object>, Status> {
        Ok(ask("binder", &self.owner, |reply| Message::List(kind, only, reply))??)
    }

    /// Passes all objects of the kind to `follower` before it returns, and from then on each change as soon as it is
    /// durable. It does nothing if the kind has a follower.
    pub fn follow(&self, kind: Kind, follower: Follower) -> Result<(), NoAnswer> {
        ask("binder", &self.owner, |done| Message::Follow(kind, follower, done))
    }

    pub fn summary(&self) -> Result<Summary, NoAnswer> {
        ask("binder", &self.owner, Message::Summary)
    }

    pub fn secrets(&self) -> Secrets {
        if let Some(cluster) = &self.cluster {
            return tasks::secrets_in(cluster.clone());
        }
        let inbox = self.owner.clone();
        Arc::new(move |key| {
            match ask("binder", &inbox, |reply| Message::Stored(key.clone(), reply))
                .map_err(Failure::postponed)?
            {
                Some(Object::Secret(secret)) => tasks::secret_values(key, &secret),
                _ => Err(Failure::postponed(key.missing())),
            }
        })
    }

    /// Binds all of the volume claims or none. Even after a failure, they may be held until [`Self::release`].
    pub fn bind(
        &self,
        consumer: &Consumer,
        claims: Vec<Key>,
        cancel: &Cancel,
    ) -> Result<Vec<Bound>, Failure> {
        let (reply, answer) = bounded(1);
        tell(&self.owner, Message::Bind(consumer.clone(), claims, reply));
        await_answer(&answer, cancel, None)
    }

    /// Keeps the volume claims of a stored grant from being deleted.
    pub fn hold(&self, consumer: &Consumer, claims: Vec<Key>) {
        self.send(Input::Hold(consumer.clone(), claims));
    }

    /// Tells the binder that a claim's volume is mounted. `disk` is the mount point under a `local` or `hostPath`
    /// volume.
    pub fn note_mounted(&self, claim: Key, disk: Option<PathBuf>) {
        self.send(Input::Mounted(claim, disk));
    }

    /// Releases a grant's volume claims, and discards the bindings that were planned for it but not made yet.
    pub fn release(&self, consumer: &Consumer, was_granted: bool) {
        self.send(Input::Release { grant: consumer.uid.clone(), was_granted });
    }

    fn send(&self, input: Input) {
        tell(&self.owner, Message::Input(input));
    }

    fn request<T>(&self, message: impl FnOnce(Reply<T>) -> Message) -> Result<T, Status> {
        let (reply, answer) = bounded(1);
        tell(&self.owner, message(reply));
        Ok(answer.recv().unwrap_or(Err(Refusal::Stopping))?)
    }
}
