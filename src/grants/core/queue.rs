//! The requests that wait for a grant.
//!
//! Invariant: once the queue has been served, they are in the order of their ranks, which `order.rs` gives them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::allowances::Excess;
use super::messages::{ClientId, Watched};
use super::order::{Moved, Rank, Seniority};
use super::promises::Shortage;
use super::shares::Amounts;
use crate::base::queues::Fault;
use crate::base::timestamp::{Now, Timestamp};
use crate::grants::limits::Limits;
use crate::grants::record::{Asker, User};
use crate::grants::wants::Wants;
use crate::workloads::jobs::{Cgroup, Process};

/// How often in a row a request gets other devices, after its own have turned out to be held under other names.
pub const MAX_EXCHANGES: u32 = 256;

/// The places of standing grants are below this, and those of clients above.
const FIRST_PLACE_OF_A_CLIENT: u64 = 1 << 62;

pub struct Client {
    /// It is unset for a client of the previous daemon that has yet to ask again.
    pub id: Option<ClientId>,
    pub pid: Option<i32>,
    /// It is set for a job and for a container's runtime. While an attempt is under way, the grant has it instead.
    pub command: Option<Watched>,
    /// Where a job's command waits.
    pub cgroup: Option<Cgroup>,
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
    /// What `--time` has asked for.
    pub time: Option<Duration>,
    pub since: Timestamp,
    pub(super) queued: Instant,
    /// A standing grant has none, and never gives up.
    pub client: Option<Client>,
    /// It stands for the request in the line for DRA devices. It is 0 until the request is in the queue.
    pub(super) place: u64,
    pub(super) seniority: Seniority,
    /// As of the latest serving of the queue.
    pub(super) rank: Rank,
    /// What its ticket in the store says, if it has one.
    pub(super) stored: Option<Seniority>,
    pub(super) has_waited: bool,
    /// Whether it has fitted within its user's limits at some time while it waited.
    pub(super) has_had_room: bool,
    /// What it will count for. For resource claims it is a guess until they have been reserved once.
    pub(super) amounts: Amounts,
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
    OverLimit(Excess),
    /// It asks for more time than this, which is its user's limit.
    TooLong(Duration),
    /// It could be met, but its client has not asked again since the daemon's start.
    Absent,
    /// This request, which is ahead, is about to have its choice of DRA devices.
    Behind(String),
}

impl Obstacle {
    /// Whether it is a limit that leaves the request no claim on devices.
    pub fn is_limit_that_bars(&self) -> bool {
        matches!(self, Self::OverLimit(excess) if excess.room_returns().is_none())
    }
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
    pub fn new(name: String, wants: Wants, user: User, now: Now, client: Option<Client>) -> Self {
        Self {
            name,
            wants,
            user,
            time: None,
            since: now.timestamp(),
            queued: now.steady,
            client,
            place: 0,
            seniority: Seniority::default(),
            rank: Rank::default(),
            stored: None,
            has_waited: false,
            has_had_room: false,
            amounts: Amounts::new(),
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

    pub(super) fn is_absent(&self) -> bool {
        self.client.as_ref().is_some_and(|client| client.id.is_none())
    }

    pub(super) fn is_for(&self, name: &str, uid: u32, wants: &Wants) -> bool {
        self.name == name && self.user.uid == uid && self.wants == *wants
    }

    /// The longest hold that its user's limit allows it. That limit is only for devices.
    pub(super) fn longest_time(&self, limits: &Limits) -> Option<Duration> {
        limits.time_of(&self.user).filter(|_| !self.is_standing() && !self.amounts.is_empty())
    }

    /// How long it will be held at most.
    pub(super) fn time_limit(&self, limits: &Limits) -> Option<Duration> {
        self.time.or_else(|| self.longest_time(limits))
    }

    /// `arrival` must be higher than that of every other request.
    pub(super) fn go_to_back(&mut self, arrival: u64) {
        self.seniority = Seniority { arrival, moved: Moved::ToBack, first_since: None };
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
    /// The highest number that a place, an arrival or a move has had.
    numbers_given: u64,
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

    pub fn next_number(&mut self) -> u64 {
        self.numbers_given += 1;
        self.numbers_given
    }

    fn with_place(&mut self, mut request: Request) -> Request {
        if request.place != 0 {
            return request;
        }
        // A request from the store brings its own numbers.
        let Seniority { arrival, moved, .. } = request.seniority;
        let of_move = if let Moved::ToFront(number) = moved { number } else { 0 };
        self.numbers_given = self.numbers_given.max(arrival).max(of_move);
        let number = self.next_number();
        request.place = number + if request.is_standing() { 0 } else { FIRST_PLACE_OF_A_CLIENT };
        if arrival == 0 {
            request.seniority.arrival = number;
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

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Request> {
        self.requests.iter_mut()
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
