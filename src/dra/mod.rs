//! Dynamic resource allocation: the devices of DRA drivers, and the resource claims that grants hold.

mod allocation;
mod calls;
mod claim;
mod driver;
mod marks;
mod owner;
mod record;
mod reservation;
mod writes;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, bounded, unbounded};
use serde::{Deserialize, Serialize};

use crate::base::threads::{Cancel, NoAnswer, Pool, Probe, ask, spawn_named, tell};
use crate::kube::Cluster;
use crate::plugins::dra::Dra;
use crate::plugins::instances::{Admitter, Monitor, Settings};
use crate::rpc::{Failure, await_answer};
use crate::store::Store;
use crate::telemetry::events::Events;
use crate::views::ResourceView;
use owner::{Message, Owner, Work};

pub use allocation::DeviceId;
pub use claim::{ClaimKey, Reserved};
pub use record::{PreparedDevice, Record};

/// How long a release waits to see its claims given up in the cluster. That goes on without it.
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);

pub fn no_driver(name: &str) -> String {
    format!("the DRA driver {name} is not running; start it, and see `nodeplug get plugins`")
}

pub const NO_CLUSTER: &str =
    "resource claims are kept in a Kubernetes API server, and the daemon has none; give it --kubeconfig";

#[derive(Clone, Copy)]
pub struct Config {
    pub timeout: Duration,
    /// How long a driver may have no connected plugin before its ResourceSlices are deleted.
    pub grace_period: Duration,
}

/// What the handler's owner takes from the rest of the daemon.
pub struct Peers {
    pub config: Config,
    pub cluster: Option<Cluster>,
    pub store: Store,
    pub boot: String,
    pub pool: Pool,
    pub events: Events,
    pub updates: Sender<Update>,
}

/// News for the grants.
pub enum Update {
    /// `None` once no plugin serves it. Otherwise, whether each device that it has reported on is healthy.
    Driver(String, Option<Arc<HashMap<DeviceId, bool>>>),
    /// A grant that was refused its claims might now have them.
    RetryHint,
}

/// A grant, as a claim's `reservedFor` names it. It is stored with the grant.
#[derive(Clone, Serialize, Deserialize)]
pub struct Consumer {
    pub uid: String,
    pub name: String,
}

#[derive(Default)]
pub struct Report {
    pub drivers: Vec<ResourceView>,
    /// How many prepared claims each driver has, and `<any>` in all.
    pub claims_in_use: HashMap<String, usize>,
    pub problems: Vec<String>,
}

/// The way to the handler's owner thread. Requests block until they are done.
#[derive(Clone)]
pub struct Claims {
    pub admitter: Admitter<Dra>,
    owner: Sender<Message>,
}

impl Claims {
    pub fn start(settings: Settings, records: Vec<Record>, peers: Peers) -> io::Result<Self> {
        let ((monitor, admitter), (inbox, messages)) =
            (Monitor::new(&peers.pool, settings, &peers.events), unbounded());
        let owner = Owner::new(monitor, records, peers, inbox.clone())?;
        spawn_named("dra", move || owner.run(&messages))?;
        Ok(Self { admitter, owner: inbox })
    }

    pub fn probe(&self) -> Probe {
        Probe::new("dra", &self.owner, Message::Ping)
    }

    pub fn report(&self) -> Result<Report, NoAnswer> {
        ask("dra", &self.owner, Message::Report)
    }

    /// Keeps the reservations of a stored grant.
    pub fn hold(&self, consumer: &Consumer, claims: Vec<ClaimKey>) {
        tell(&self.owner, Message::Hold(consumer.clone(), claims));
    }

    /// Allocates those that need it. Whatever comes of it, they may be held until [`Self::release`].
    pub fn reserve(
        &self,
        consumer: &Consumer,
        claims: Vec<ClaimKey>,
        cancel: &Cancel,
    ) -> Result<Vec<Reserved>, Failure> {
        let ((reply, answer), (_wanted, waiting)) = (bounded(1), Cancel::pair());
        tell(&self.owner, Message::Reserve(consumer.clone(), claims, waiting, reply));
        await_answer(&answer, cancel, None)
    }

    /// Returns each claim's devices. After a failure, as after a success, [`Self::unprepare`] undoes what was done.
    pub fn prepare(
        &self,
        consumer: &Consumer,
        claims: Vec<Reserved>,
        cancel: &Cancel,
    ) -> Result<Vec<Vec<PreparedDevice>>, Failure> {
        let (keys, user) = (claims.iter().map(|claim| claim.key.clone()).collect(), consumer.uid.clone());
        self.take_turn(keys, cancel, None, move |session| session.prepare(&user, claims))
    }

    /// With `abandon`, it forgets the claims that a driver cannot unprepare.
    pub fn unprepare(
        &self,
        consumer: &Consumer,
        claims: Vec<ClaimKey>,
        abandon: bool,
        (cancel, deadline): (&Cancel, Option<Instant>),
    ) -> Result<(), Failure> {
        let user = consumer.uid.clone();
        self.take_turn(claims, cancel, deadline, move |session| session.unprepare(&user, abandon))
    }

    /// Ends the grant's reservations, and deallocates the claims that are left without any.
    pub fn release(&self, consumer: &Consumer, was_granted: bool) {
        let (done, released) = bounded(0);
        tell(&self.owner, Message::Release { grant: consumer.uid.clone(), was_granted, done });
        let _ = released.recv_timeout(RELEASE_PATIENCE);
    }

    fn take_turn<T: Send + 'static>(
        &self,
        claims: Vec<ClaimKey>,
        cancel: &Cancel,
        deadline: Option<Instant>,
        work: impl FnOnce(&mut calls::Session) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let ((reply, answer), (_wanted, waiting)) = (bounded(1), Cancel::pair());
        let work = Box::new(move |session: &mut _| tell(&reply, work(session)));
        tell(&self.owner, Message::Run(claims, Work { cancel: waiting, work }));
        await_answer(&answer, cancel, deadline)
    }
}
