//! One registered plugin, and how it stands.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::Key;
use super::dial::Target;
use crate::base::threads::{Cancel, CancelOnDrop, Streak};
use crate::base::timestamp::Timestamp;
use crate::plugins::registration::Generation;
use crate::rpc::Connection;
use crate::views::{PluginState, PluginView, Route};

/// How long a plugin whose registration socket went is still used. A successor may be taking that path.
const HANDOVER: Duration = Duration::from_secs(1);

/// Names one connection, or one attempt at one, so that late news of an earlier one is ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket(u64);

impl Ticket {
    pub(super) fn issue(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

/// How a connected plugin stands with its handler.
#[derive(Clone, Debug)]
pub enum Readiness {
    Starting,
    Ready,
    Failing { error: String, retry_at: Option<Instant> },
}

pub enum Link {
    Up {
        connection: Connection,
        opened_at: Instant,
        readiness: Readiness,
        probing: bool,
        /// Why the latest probe failed.
        silence: Option<String>,
        /// A repeated Register call may have come from a successor that does not listen yet.
        successor_due: Option<Instant>,
    },
    Down {
        since: Instant,
        error: String,
        retry_at: Instant,
    },
}

/// The facts of one registration.
pub struct Arrival {
    pub key: Key,
    pub route: Route,
    pub generation: Generation,
    pub versions: Vec<String>,
    pub version: String,
    pub target: Target,
    /// Fires once its registration socket is removed or replaced.
    pub socket_gone: Cancel,
}

pub struct Instance<D> {
    pub arrival: Arrival,
    /// The plugin stays while a registration socket or a Register call vouches for it.
    pub registration_sockets: usize,
    pub called_register: bool,
    handover_ends: Option<Instant>,
    pub since: Timestamp,
    pub details: Option<D>,
    pub link: Link,
    pub ticket: Ticket,
    pub dial: Option<CancelOnDrop>,
    pub redials: Streak,
    /// Whether the latest event about it said that it is unavailable.
    pub announced_fault: bool,
}

impl<D: Serialize> Instance<D> {
    pub fn new(arrival: Arrival) -> Self {
        let now = Instant::now();
        Self {
            arrival,
            registration_sockets: 0,
            called_register: false,
            handover_ends: None,
            since: Timestamp::now(),
            details: None,
            link: Link::Down { since: now, error: String::new(), retry_at: now },
            ticket: Ticket::default(),
            dial: None,
            redials: Streak::default(),
            announced_fault: false,
        }
    }

    /// Takes in a further registration of the same name and endpoint.
    pub fn renew(&mut self, mut arrival: Arrival) {
        // A registration socket goes on vouching for whatever listens at its endpoint.
        if arrival.route == Route::RegisterCall && self.registration_sockets > 0 {
            arrival.target = self.arrival.target.clone();
        }
        (self.arrival, self.handover_ends) = (arrival, None);
    }

    /// Counts one registration socket less, and returns the end of the handover if this begins one.
    pub fn withdraw(&mut self) -> Option<Instant> {
        self.registration_sockets = self.registration_sockets.saturating_sub(1);
        self.handover_ends = self.arrival.socket_gone.is_cancelled().then(|| Instant::now() + HANDOVER);
        self.handover_ends
    }

    pub fn is_wanted(&self) -> bool {
        let is_handing_over = self.can_serve() && self.handover_ends.is_some_and(|end| Instant::now() < end);
        self.registration_sockets > 0 || self.called_register || is_handing_over
    }

    /// Once an awaited socket has answered, it is the only one that counts.
    pub fn pin_target(&mut self) {
        if let (Target::Awaited { .. }, Some(connection)) = (&self.arrival.target, self.connection()) {
            self.arrival.target = Target::File(connection.file().clone());
        }
    }

    pub fn connection(&self) -> Option<&Connection> {
        match &self.link {
            Link::Up { connection, .. } => Some(connection),
            Link::Down { .. } => None,
        }
    }

    pub fn can_serve(&self) -> bool {
        matches!(self.link, Link::Up { readiness: Readiness::Ready, silence: None, .. })
    }

    /// Why it cannot serve, and when that is tried again.
    pub fn fault(&self) -> Option<(&str, Option<Instant>)> {
        match &self.link {
            Link::Down { error, retry_at, .. } => Some((error, Some(*retry_at))),
            Link::Up { silence: Some(error), .. } => Some((error, None)),
            Link::Up { readiness: Readiness::Failing { error, retry_at }, .. } => Some((error, *retry_at)),
            Link::Up { .. } => None,
        }
    }

    pub fn view(&self, plugin_type: &str, active: bool) -> PluginView {
        let Arrival { key, versions, version, .. } = &self.arrival;
        let fault = self.fault();
        let state = if fault.is_some() { PluginState::Unavailable } else { PluginState::Registered };
        let route = if self.called_register { Route::RegisterCall } else { Route::Watcher };
        PluginView {
            name: key.name.clone(),
            plugin_type: plugin_type.to_owned(),
            active,
            standby: self.can_serve() && !active,
            versions: versions.clone(),
            version: Some(version.clone()),
            pid: self.connection().and_then(|connection| connection.peer().pid),
            error: fault.map(|(error, _)| error.to_owned()),
            next_retry: fault.and_then(|(_, retry_at)| retry_at).map(Timestamp::of_deadline),
            details: serde_json::to_value(&self.details).unwrap_or_default(),
            ..PluginView::new(&key.endpoint, route, state, self.since)
        }
    }
}
