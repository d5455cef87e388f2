//! One registered plugin, and how it stands.

use std::time::Instant;

use serde::Serialize;

use super::Key;
use super::dial::Target;
use crate::registration::Generation;
use crate::rpc::Connection;
use crate::threads::{CancelOnDrop, Streak};
use crate::timestamp::Timestamp;
use crate::views::{PluginState, PluginView, Route};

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
    },
    Down {
        since: Instant,
        error: String,
        retry_at: Instant,
        dial: Option<CancelOnDrop>,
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
}

pub struct Instance<D> {
    pub arrival: Arrival,
    /// The plugin stays while a registration socket or a Register call vouches for it.
    pub registration_sockets: usize,
    pub called_register: bool,
    pub since: Timestamp,
    pub details: Option<D>,
    pub link: Link,
    pub ticket: Ticket,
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
            since: Timestamp::now(),
            details: None,
            link: Link::Down { since: now, error: String::new(), retry_at: now, dial: None },
            ticket: Ticket::default(),
            redials: Streak::default(),
            announced_fault: false,
        }
    }

    /// Once an awaited socket has answered, it is the only one that counts.
    pub fn pin_target(&mut self) {
        if let (Target::Awaited(_), Some(connection)) = (&self.arrival.target, self.connection()) {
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
