//! The requests that wait for a grant.
//!
//! Invariant: they are in the order in which they are to be served. That is the order of arrival, except that
//! standing grants come first, and that a request keeps its place when it needs other devices or waits for DRA devices.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::messages::{ClientId, Watched};
use super::promises::Shortage;
use crate::base::queues::Fault;
use crate::base::timestamp::Timestamp;
use crate::grants::record::{Asker, User};
use crate::grants::wants::Wants;
use crate::workloads::jobs::Process;

/// How often in a row a request gets other devices, after its own have turned out to be held under other names.
pub const MAX_EXCHANGES: u32 = 256;

/// The places of standing grants are below this, and those of clients above.
const FIRST_PLACE_OF_A_CLIENT: u64 = 1 << 62;

pub struct Client {
    pub id: ClientId,
    /// It is set for a job and for a container's runtime. While an attempt is under way, the grant has it instead.
    pub command: Option<Watched>,
    pub asker: Asker,
    pub wait: Duration,
    /// How long it waits at least, if a plugin that it needs is away.
    pub wait_for_plugins: Duration,
    pub arrived: Instant,
}

pub struct Request {
    pub name: String,
    pub wants: Wants,
    pub user: User,
    pub since: Timestamp,
    /// A standing grant has none, and never gives up.
    pub client: Option<Client>,
    /// A request with a lower place is served first. It is 0 until the request is in the queue.
    pub(super) place: u64,
    /// Whether the latest attempt had volumes or resource claims.
    pub(super) needs_drivers: bool,
    /// Why the latest attempt has failed.
    pub(super) fault: Option<Fault<String>>,
    pub(super) obstacle: Obstacle,
    pub(super) exchanges: u32,
    pub(super) leavers: Leavers,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    Shortage(Shortage),
    /// The very grant that it asks for is on its way.
    SameGrant,
    /// Another grant has the name.
    NameTaken,
    /// This grant is being released. It has one of the request's claims, or may have devices for one.
    Leaver(String),
    Fault,
    /// With the limit that it has met, in words.
    TooManyGrants(String),
}

/// The grants with resource claims that were being released when a request's first attempt began.
///
/// Nothing says beforehand whether the request needs their devices. So it waits for them only if that attempt
/// fails, and one slow driver holds up no request that can do without.
#[derive(Default)]
pub enum Leavers {
    #[default]
    NotSeenYet,
    Noted(Vec<String>),
    Awaited(Vec<String>),
    Done,
}

impl Request {
    pub fn new(name: String, wants: Wants, user: User, since: Timestamp, client: Option<Client>) -> Self {
        Self {
            name,
            wants,
            user,
            since,
            client,
            place: 0,
            needs_drivers: false,
            fault: None,
            obstacle: Obstacle::SameGrant,
            exchanges: 0,
            leavers: Leavers::default(),
        }
    }

    pub fn is_standing(&self) -> bool {
        self.client.is_none()
    }

    pub(super) fn asker(&self) -> Asker {
        self.client.as_ref().map_or(Asker::User, |client| client.asker)
    }

    /// Notes that a plugin that it needs is away.
    pub(super) fn wait_for_plugin(&mut self) {
        if let Some(client) = &mut self.client {
            client.wait = client.wait.max(client.wait_for_plugins);
        }
    }

    pub(super) fn command(&self) -> Option<Process> {
        Some(self.client.as_ref()?.command?.process)
    }

    pub(super) fn end_rest(&mut self, now: Instant) {
        if let Some(fault) = &mut self.fault {
            fault.retry_at = now;
        }
    }

    /// When its rest after a failure ends, if it is resting.
    pub(super) fn resting_until(&self, now: Instant) -> Option<Instant> {
        self.fault.as_ref().filter(|fault| fault.is_resting(now)).map(|fault| fault.retry_at)
    }
}

#[derive(Default)]
pub struct Queue {
    requests: VecDeque<Request>,
    places_given: u64,
    /// Whether a client has come since the queue was last served.
    has_arrivals: bool,
    /// When a request next runs out of time, or may be tried again.
    due: Option<Instant>,
}

impl Queue {
    pub fn add(&mut self, request: Request) {
        let request = self.with_place(request);
        self.requests.push_back(request);
        self.has_arrivals = true;
    }

    /// Puts a request back ahead of those that came after it.
    pub fn add_at_its_place(&mut self, request: Request) {
        let position = self.requests.iter().take_while(|other| other.place < request.place).count();
        self.requests.insert(position, request);
        self.has_arrivals = true;
    }

    fn with_place(&mut self, mut request: Request) -> Request {
        if request.place == 0 {
            self.places_given += 1;
            request.place =
                self.places_given + if request.is_standing() { 0 } else { FIRST_PLACE_OF_A_CLIENT };
        }
        request
    }

    pub fn add_first(&mut self, request: Request) {
        let request = self.with_place(request);
        self.requests.push_front(request);
    }

    /// They go behind the other standing grants at the front, and ahead of the clients.
    pub fn add_standing(&mut self, requests: Vec<Request>) {
        let standing = self.requests.iter().take_while(|request| request.is_standing()).count();
        let mut rest = self.requests.split_off(standing);
        for request in requests {
            let request = self.with_place(request);
            self.requests.push_back(request);
        }
        self.requests.append(&mut rest);
    }

    pub fn withdraw(&mut self, is_unwanted: impl Fn(&Request) -> bool) -> VecDeque<Request> {
        // Each process that ends comes here, and few of them concern a request.
        if !self.requests.iter().any(&is_unwanted) {
            return VecDeque::new();
        }
        let (unwanted, kept) = std::mem::take(&mut self.requests).into_iter().partition(is_unwanted);
        self.requests = kept;
        unwanted
    }

    /// Takes all requests out, to serve them. [`Self::put_back`] must follow.
    pub fn take_all(&mut self) -> VecDeque<Request> {
        self.has_arrivals = false;
        std::mem::take(&mut self.requests)
    }

    pub fn put_back(&mut self, waiting: Vec<Request>, due: Option<Instant>) {
        self.requests.extend(waiting);
        self.due = due;
    }

    pub fn retry_what_needs_drivers(&mut self, now: Instant) {
        for request in self.requests.iter_mut().filter(|request| request.needs_drivers) {
            request.end_rest(now);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Request> {
        self.requests.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn has_arrivals(&self) -> bool {
        self.has_arrivals
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }
}
