//! One registered plugin, and its state.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::Key;
use super::dial::Target;
use crate::base::threads::{Cancel, CancelOnDrop, Streak};
use crate::base::timestamp::Timestamp;
use crate::plugins::registration::Generation;
use crate::rpc::Connection;
use crate::views::{PluginState, PluginView, Route};

/// How long a plugin stays in use after its registration socket has gone, since a successor may be taking that
/// path.
const HANDOVER: Duration = Duration::from_secs(1);

/// Identifies one connection or one attempt to connect, so that late messages about an earlier one are ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket(u64);

impl Ticket {
    pub(super) fn issue(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

/// Whether a connected plugin's handler can use it.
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
        /// Until when to look for a successor. A repeated Register call may have come from a successor that
        /// does not listen yet.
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
    /// The plugin is kept while it has a registration socket, or `called_register` is set.
    pub registration_sockets: usize,
    pub called_register: bool,
    handover_ends: Option<Instant>,
    pub since: Timestamp,
    pub details: Option<D>,
    pub link: Link,
    pub ticket: Ticket,
    pub dial: Option<CancelOnDrop>,
    pub redials: Streak,
    /// Whether the latest event about the plugin said that it is unavailable.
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
        // While the plugin has a registration socket, a Register call does not change which socket counts as
        // its own.
        if arrival.route == Route::RegisterCall && self.registration_sockets > 0 {
            arrival.target = self.arrival.target.clone();
        }
        self.arrival = arrival;
        self.handover_ends = None;
    }

    /// Notes that one registration socket is deregistered. If that begins a handover, returns when the handover
    /// ends.
    pub fn withdraw(&mut self) -> Option<Instant> {
        self.registration_sockets = self.registration_sockets.saturating_sub(1);
        self.handover_ends = self.arrival.socket_gone.is_cancelled().then(|| Instant::now() + HANDOVER);
        self.handover_ends
    }

    pub fn is_wanted(&self) -> bool {
        let is_handing_over = self.can_serve() && self.handover_ends.is_some_and(|end| Instant::now() < end);
        self.registration_sockets > 0 || self.called_register || is_handing_over
    }

    /// Ties the plugin to the socket file that has answered, if its target was still awaited.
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

    /// Returns why the plugin cannot serve, and when the next attempt is due.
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
