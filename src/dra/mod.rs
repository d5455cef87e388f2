//! Dynamic resource allocation: the devices of DRA drivers, and the resource claims that grants hold.

mod allocation;
mod calls;
mod claim;
mod driver;
mod marks;
mod objects;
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
use owner::{Message, Owner, Task};

pub use allocation::{DeviceId, check_selector};
pub use claim::{ClaimKey, Reserved};
pub use record::{PreparedDevice, Record};

/// How long a release waits for its resource claims to be given up in the cluster. The work continues after the wait.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

pub fn no_driver(name: &str) -> String {
    format!("the DRA driver {name} is not running; start it, and see `nodeplug get plugins`")
}

pub const NO_CLUSTER: &str = "resource claims are kept in a Kubernetes API server, and the daemon has none; remove --api-address=off, or give it --kubeconfig";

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

/// A change that the owner of the grants needs to know about.
pub enum Update {
    /// A driver's name, and whether each device that it has reported on is healthy. The map is `None` once no plugin
    /// serves the driver.
    Driver(String, Option<Arc<HashMap<DeviceId, bool>>>),
    /// A grant that was refused its resource claims might get them if it tries again.
    RetryHint,
}

/// A grant, as a resource claim's `reservedFor` names it. It is stored with the grant.
#[derive(Clone, Serialize, Deserialize)]
pub struct Consumer {
    pub uid: String,
    pub name: String,
}

#[derive(Default)]
pub struct Report {
    pub drivers: Vec<ResourceView>,
    /// How many prepared resource claims each driver has. The key `<any>` has the total.
    pub claims_in_use: HashMap<String, usize>,
    pub problems: Vec<String>,
}

/// A handle to the handler's owner thread. Requests block until they are done.
#[derive(Clone)]
pub struct Claims {
    pub admitter: Admitter<Dra>,
    owner: Sender<Message>,
}

impl Claims {
    pub fn start(settings: Settings, records: Vec<Record>, peers: Peers) -> io::Result<Self> {
        let (monitor, admitter) = Monitor::new(&peers.pool, settings, &peers.events);
        let (inbox, messages) = unbounded();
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

    /// Reserves the resource claims, and allocates those that have no allocation. Even after a failure, they may be
    /// held until [`Self::release`].
    pub fn reserve(
        &self,
        consumer: &Consumer,
        claims: Vec<ClaimKey>,
        cancel: &Cancel,
    ) -> Result<Vec<Reserved>, Failure> {
        let (reply, answer) = bounded(1);
        let (_wanted, waiting) = Cancel::pair();
        tell(&self.owner, Message::Reserve(consumer.clone(), claims, waiting, reply));
        await_answer(&answer, cancel, None)
    }

    /// Returns each resource claim's devices. [`Self::unprepare`] undoes what was done, even after a failure.
    pub fn prepare(
        &self,
        consumer: &Consumer,
        claims: Vec<Reserved>,
        cancel: &Cancel,
    ) -> Result<Vec<Vec<PreparedDevice>>, Failure> {
        let keys = claims.iter().map(|claim| claim.key.clone()).collect();
        let user = consumer.uid.clone();
        self.run_task(keys, cancel, None, move |session| session.prepare(&user, claims))
    }

    /// With `abandon`, the resource claims that a driver cannot unprepare are forgotten.
    pub fn unprepare(
        &self,
        consumer: &Consumer,
        claims: Vec<ClaimKey>,
        abandon: bool,
        cancel: &Cancel,
        deadline: Option<Instant>,
    ) -> Result<(), Failure> {
        let user = consumer.uid.clone();
        self.run_task(claims, cancel, deadline, move |session| session.unprepare(&user, abandon))
    }

    /// Ends the grant's reservations, and deallocates the resource claims that have no reservation left.
    pub fn release(&self, consumer: &Consumer, was_granted: bool) {
        let (done, released) = bounded(0);
        tell(&self.owner, Message::Release { grant: consumer.uid.clone(), was_granted, done });
        let _ = released.recv_timeout(RELEASE_TIMEOUT);
    }

    /// Runs `work` once no earlier task has any of the `claims`, and waits for its result.
    fn run_task<T: Send + 'static>(
        &self,
        claims: Vec<ClaimKey>,
        cancel: &Cancel,
        deadline: Option<Instant>,
        work: impl FnOnce(&mut calls::Session) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let (reply, answer) = bounded(1);
        let (_wanted, waiting) = Cancel::pair();
        let work = Box::new(move |session: &mut _| tell(&reply, work(session)));
        tell(&self.owner, Message::Run(claims, Task { cancel: waiting, work }));
        await_answer(&answer, cancel, deadline)
    }
}
