//! The volume driver: shows volume claims to Docker and Podman as their volumes.
//!
//! A volume that an engine has mounted is one grant, however many containers have it.
//!
//! Invariants:
//! - A volume's record is stored before its grant is acquired, and deleted only after the grant is released.
//! - A volume has at most one task running.
//! - No volume is unmounted while a container has it, whatever its engine says.

mod claims;
mod core;
mod error;
mod options;
mod owner;
mod podman;
mod protocol;
mod socket;
mod tasks;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use self::core::{Engine, Record, own_claim};
use crate::base::threads::{Pool, Probe, ask, spawn_named, tell};
use crate::grants::Grants;
use crate::rpc::Caller;
use crate::storage::binder::Binder;
use crate::storage::objects::Claim;
use crate::store::{Change, Contents, Store, Table};
use claims::Claims;
use error::Refusal;
use owner::{Message, Owner};
use tasks::{Task, TaskContext};

pub use socket::Socket;

/// How long an engine waits to hear that a volume is unmounted. Podman gives up after 5 s, and would then count the
/// volume as mounted until the next boot.
const UNMOUNT_PATIENCE: Duration = Duration::from_secs(3);

/// What the store holds about the engines' volumes.
pub struct Stored(Vec<Record>);

impl Stored {
    pub fn read(contents: &Contents) -> Result<Self> {
        Ok(Self(contents.records(Table::EngineVolumes, |record| serde_json::from_str(record))?))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Brings a restored store up to this machine. Its aliases stay, and its mounts give way to those of the mirror.
pub fn catch_up(store: &Contents, mirror: &Contents) -> Result<Change> {
    let restored = Stored::read(store)?.0.into_iter().map(|record| Record { mounted: None, ..record });
    let mut rows = BTreeMap::new();
    for record in restored.chain(Stored::read(mirror)?.0) {
        rows.insert(record.name.clone(), record.to_stored()?);
    }
    Ok(Change::Write(Table::EngineVolumes, rows.into_iter().collect()))
}

/// What the volume driver takes from the rest of the daemon.
pub struct Peers {
    pub binder: Binder,
    pub grants: Grants,
    pub store: Store,
    pub pool: Pool,
    pub boot: String,
    pub node_name: String,
    /// How long a mount counts without any sign of its engine or of a container.
    pub grace_period: Duration,
}

/// A volume as an engine sees it.
struct Volume {
    name: String,
    /// It is unset if the claim that the option `claim` has named is gone.
    claim: Option<Arc<Claim>>,
    path: Option<String>,
}

/// The handle of the volume driver's owner thread. Requests block until they are done.
#[derive(Clone)]
pub struct VolumeDriver {
    owner: Sender<Message>,
    claims: Claims,
}

impl VolumeDriver {
    pub fn start(stored: Stored, peers: Peers) -> io::Result<Self> {
        let Peers { binder, grants, store, pool, boot, node_name, grace_period } = peers;
        let claims = Claims { binder, grants: grants.clone(), node_name };
        let context = TaskContext { claims: claims.clone(), grants, store, boot, grace_period };
        let (inbox, messages) = unbounded();
        let owner = Owner::new(stored.0, context, pool, inbox.clone());
        spawn_named("volume-driver", move || owner.run(&messages))?;
        Ok(Self { owner: inbox, claims })
    }

    pub fn probe(&self) -> Probe {
        Probe::new("volume-driver", &self.owner, Message::Problems)
    }

    /// Describes each mount that nothing uses, and that cannot be taken back.
    pub fn problems(&self) -> Vec<String> {
        ask("volume-driver", &self.owner, Message::Problems)
            .unwrap_or_else(|silence| vec![silence.to_string()])
    }

    fn get(&self, name: &str) -> Result<Volume, Refusal> {
        let record = ask("volume-driver", &self.owner, |reply| Message::Record(name.to_owned(), reply))?;
        let claim = self.claims.find(&record.claim())?;
        if claim.is_none() && record.alias.is_none() {
            return Err(Refusal::NoSuchVolume(name.to_owned()));
        }
        Ok(Volume { path: record.path(), name: record.name, claim })
    }

    fn list(&self) -> Result<Vec<Volume>, Refusal> {
        let records = ask("volume-driver", &self.owner, Message::Records)?;
        let mut volumes = BTreeMap::new();
        for (name, claim) in self.claims.by_volume_name()? {
            volumes.insert(name.clone(), Volume { name, claim: Some(claim), path: None });
        }
        for record in records {
            if let Some(claim) = &record.alias {
                let volume =
                    Volume { name: record.name.clone(), claim: self.claims.find(claim)?, path: None };
                volumes.insert(record.name.clone(), volume);
            }
            if let Some(volume) = volumes.get_mut(&record.name) {
                volume.path = record.path();
            }
        }
        Ok(volumes.into_values().collect())
    }

    fn create(
        &self,
        name: &str,
        options: BTreeMap<String, String>,
        engine: Engine,
        caller: Caller,
    ) -> Result<(), Refusal> {
        let records = ask("volume-driver", &self.owner, Message::Records)?;
        let claim_of = |volume: &str| {
            records
                .iter()
                .find(|record| record.name == volume)
                .map_or_else(|| own_claim(volume), Record::claim)
        };
        let order = options::read(name, options, claim_of)?;
        self.run(name, move |task| task.create(order, engine, &caller))
    }

    fn remove(&self, name: &str, engine: Engine) -> Result<(), Refusal> {
        self.run(name, move |task| task.remove(engine))
    }

    fn mount(&self, name: &str, id: String, engine: Engine, caller: Caller) -> Result<String, Refusal> {
        self.run(name, move |task| task.mount(id, engine, caller))
    }

    /// It cannot fail, since no engine would ask again. Whatever is left undone is taken back later.
    fn unmount(&self, name: &str, id: String) {
        let (done, has_ended) = bounded::<()>(0);
        self.begin(name, move |task| task.unmount(&id, move || drop(done)));
        let _ = has_ended.recv_timeout(UNMOUNT_PATIENCE);
    }

    fn run<T: Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(&mut Task) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let lost =
            |_| Refusal::Failed("internal error: the request was lost; see the daemon's log".to_owned());
        self.begin(name, work).recv().map_err(lost)?
    }

    fn begin<T: Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(&mut Task) -> T + Send + 'static,
    ) -> Receiver<T> {
        let (reply, answer) = bounded(1);
        tell(&self.owner, Message::Run(name.to_owned(), Box::new(move |task| tell(&reply, work(task)))));
        answer
    }
}
