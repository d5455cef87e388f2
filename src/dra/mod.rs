//! Dynamic resource allocation: the devices of DRA drivers, and the resource claims that grants hold.

mod allocation;
mod binding;
mod cache;
mod calls;
mod claim;
mod classes;
mod driver;
mod error;
mod eviction;
mod lists;
mod marks;
mod objects;
mod owner;
mod recipe;
mod record;
mod reservation;
mod writer;
mod writes;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, bounded, select, unbounded};
use serde::{Deserialize, Serialize};

use crate::base::threads::{Cancel, NoAnswer, Pool, Probe, alarm, ask, spawn_named, tell};
use crate::kube::Cluster;
use crate::plugins::NOT_RUNNING;
use crate::plugins::dra::Dra;
use crate::plugins::instances::{Admitter, Monitor, Settings};
use crate::rpc::{Failure, await_answer};
use crate::store::Store;
use crate::telemetry::events::Events;
use crate::views::ResourceView;
use owner::{Message, Owner, Task};

pub use allocation::allocate_among;
pub use allocation::{DeviceId, Withheld, check_selector};
pub use claim::{ClaimKey, Reserved};
pub use classes::{ClassNames, is_class_name};
pub use error::{ReserveError, TooFewDevices};
pub use recipe::{ClassRequest, Generated, Recipe};
pub use record::{PreparedDevice, Record};

/// How long a release waits for its resource claims to be given up in the cluster. The work continues after the wait.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a request for an unknown name waits for a fresh list of the DeviceClasses.
const LIST_TIMEOUT: Duration = Duration::from_secs(5);
/// The scheduler waits as long for binding conditions. After this time the devices are given up, and chosen anew.
const LONGEST_BINDING: Duration = Duration::from_secs(600);

pub fn no_driver(name: &str) -> String {
    format!("the DRA driver {name} {NOT_RUNNING}, and see `nodeplug get plugins`")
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
    /// Where drivers write their CDI specs.
    pub cdi_dirs: Arc<[PathBuf]>,
    pub pool: Pool,
    pub events: Events,
    pub updates: Sender<Update>,
}

/// A change that the owner of the grants needs to know about.
pub enum Update {
    /// A driver's name, and whether each device that it has reported on is healthy. The map is `None` once no plugin
    /// serves the driver.
    Driver(String, Option<Arc<HashMap<DeviceId, bool>>>),
    /// A driver's name, and the UUID of each of its devices on this node that has one, by [`DeviceId::label`].
    Uuids(String, BTreeMap<String, String>),
    /// The names of all the drivers that publish UUIDs, as a full list of the slices has shown.
    DriversWithUuids(BTreeSet<String>),
    Classes(ClassNames),
    /// The request with this [`Turn::place`] might now get its resource claims.
    Called(u64),
    /// When the request with this place will have its devices at the latest, if that is known.
    Expected(u64, Option<Instant>),
    /// A grant that was refused its resource claims might get them if it tries again.
    RetryHint,
}

/// A grant, as a resource claim's `reservedFor` names it. It is stored with the grant.
#[derive(Clone, Serialize, Deserialize)]
pub struct Consumer {
    pub uid: String,
    pub name: String,
}

/// Where a request stands among those that ask for devices.
#[derive(Clone, Copy)]
pub struct Turn {
    /// It stands for the request. One with a lower place is met first, unless [`Claims::set_order`] says otherwise.
    pub place: u64,
    /// How long it will hold the devices at most.
    pub time: Option<Duration>,
    /// Whether the request will try again if it is refused. Free devices are then kept for it, until
    /// [`Claims::leave_line`].
    pub will_wait: bool,
}

/// The resource claims that a grant asks for.
pub struct Order {
    pub consumer: Consumer,
    pub claims: Vec<ClaimKey>,
    /// Those of the `claims` that have to be made.
    pub generated: Vec<Generated>,
    pub turn: Turn,
}

/// The resource claims of an [`Order`], once they are reserved.
#[derive(Default)]
pub struct Booking {
    pub claims: Vec<Reserved>,
    /// If so, [`Claims::await_binding`] must come before they are prepared.
    pub has_binding_conditions: bool,
    /// How many of their devices each DeviceClass selects.
    pub by_class: BTreeMap<String, usize>,
}

#[derive(Default)]
pub struct Report {
    /// They have only their totals.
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
    timeout: Duration,
}

impl Claims {
    pub fn start(settings: Settings, records: Vec<Record>, peers: Peers) -> io::Result<Self> {
        let (monitor, admitter) = Monitor::new(&peers.pool, settings, &peers.events);
        let (inbox, messages) = unbounded();
        let timeout = peers.config.timeout;
        let owner = Owner::new(monitor, records, peers, inbox.clone())?;
        spawn_named("dra", move || owner.run(&messages))?;
        Ok(Self { admitter, owner: inbox, timeout })
    }

    pub fn probe(&self) -> Probe {
        Probe::new("dra", &self.owner, Message::Ping)
    }

    pub fn report(&self) -> Result<Report, NoAnswer> {
        ask("dra", &self.owner, Message::Report)
    }

    /// Returns the driver of this name or else the DeviceClass, with its devices. Without a name it returns all drivers.
    pub fn describe(&self, name: Option<&str>) -> Result<Vec<ResourceView>, NoAnswer> {
        let describe = || ask("dra", &self.owner, |reply| Message::Describe(name.map(str::to_owned), reply));
        let views = describe()?;
        // The user may have made the class a moment ago.
        let is_new_class = |name| views.is_empty() && self.look_for_class(name).unwrap_or(false);
        if name.is_some_and(is_new_class) { describe() } else { Ok(views) }
    }

    /// Takes the names of the standing grants. No release frees their devices, so a request that needs one of those
    /// holds up nobody.
    pub fn note_standing(&self, grants: impl Iterator<Item = String>) {
        tell(&self.owner, Message::Standing(grants.collect()));
    }

    /// Keeps the reservations of a stored grant.
    pub fn hold(&self, consumer: &Consumer, claims: Vec<ClaimKey>) {
        tell(&self.owner, Message::Hold(consumer.clone(), claims));
    }

    /// Call it once every stored grant has had its [`Self::hold`]. Only then is anything taken back that no grant holds.
    pub fn begin_cleaning_up(&self) {
        tell(&self.owner, Message::AllHeld);
    }

    /// Whether a DeviceClass has this name or extended resource name, according to a fresh list. If so, the grants'
    /// owner has been told of it.
    pub fn look_for_class(&self, name: &str) -> Result<bool, Failure> {
        let (reply, answer) = bounded(1);
        tell(&self.owner, Message::LookForClass(name.to_owned(), reply));
        let late = |_| Failure::postponed("the API server is slow to list the device classes; try again");
        answer.recv_timeout(LIST_TIMEOUT).map_err(late)?
    }

    /// Makes the generated resource claims, allocates those that have no allocation, and reserves all. Even after a
    /// failure, they may be held until [`Self::release`].
    pub fn reserve(&self, order: Order, cancel: &Cancel) -> Result<Booking, ReserveError> {
        let (reply, answer) = bounded(1);
        let (_wanted, waiting) = Cancel::pair();
        tell(&self.owner, Message::Reserve(order, waiting, reply));
        await_answer(&answer, cancel, None)?
    }

    /// Keeps no more devices for the request with this place.
    pub fn leave_line(&self, place: u64) {
        tell(&self.owner, Message::LeaveLine(place));
    }

    /// The requests with these places are met first, in this order.
    pub fn set_order(&self, places: Vec<u64>) {
        tell(&self.owner, Message::Order(places));
    }

    /// Says when the grant's time is up. The next release of that name ends this.
    pub fn set_end(&self, grant: String, end: Option<Instant>) {
        tell(&self.owner, Message::End(grant, end));
    }

    /// Replaces the devices that no request may be given.
    pub fn withhold(&self, devices: Withheld) {
        tell(&self.owner, Message::Withhold(devices));
    }

    /// Returns once the binding conditions of all the devices are true, and tells `on_wait` what is lacking until then.
    /// `wait` is the time that the request has left. Even one that would not wait gets as long as a driver's call.
    pub fn await_binding(
        &self,
        claims: Vec<ClaimKey>,
        wait: Option<Duration>,
        cancel: &Cancel,
        on_wait: impl Fn(String),
    ) -> Result<(), Failure> {
        let patience = wait.unwrap_or(LONGEST_BINDING).min(LONGEST_BINDING).max(self.timeout);
        let deadline = alarm(Some(Instant::now() + patience));
        let (sender, reasons) = unbounded();
        let (_wanted, waiting) = Cancel::pair();
        tell(&self.owner, Message::AwaitBinding(claims, waiting, sender));
        let mut latest = "its devices are not bound yet".to_owned();
        loop {
            select! {
                recv(reasons) -> unbound => match unbound {
                    Err(_) => return Ok(()),
                    Ok(unbound) if unbound.has_failed => return Err(Failure::postponed(unbound.reason)),
                    Ok(unbound) => latest = unbound.reason,
                },
                recv(cancel.signal()) -> _ => return Err(Failure::postponed(latest)),
                recv(deadline) -> _ => return Err(Failure::postponed(latest)),
            }
            on_wait(latest.clone());
        }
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

    /// Ends the grant's reservations, and deallocates the resource claims that have no reservation left. The
    /// generated ones are deleted.
    pub fn release(&self, consumer: &Consumer) {
        let (done, released) = bounded(0);
        tell(&self.owner, Message::Release { grant: consumer.clone(), done });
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
