//! What the three handlers have in common: the running plugins of one type, kept connected and watched.
//!
//! A handler supplies a [`Protocol`]. Its owner thread holds a [`Monitor`], and an [`Admitter`] brings it
//! plugins from pool threads.

mod admitter;
mod dial;
mod instance;
mod monitor;

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use crossbeam_channel::select;
use serde::Serialize;

use crate::events::Events;
use crate::rpc::Connection;
use crate::threads::{Cancel, Pool, spawn_owner};

pub use admitter::Admitter;
pub use dial::DialError;
pub use instance::{Readiness, Ticket};
pub use monitor::Monitor;

/// What sets one plugin type apart.
pub trait Protocol: 'static {
    const TYPE: &'static str;
    /// Whether registration waits for the endpoint to answer.
    const NEEDS_ENDPOINT: bool = true;
    /// How a plugin stands once it has answered the greeting.
    const WHEN_CONNECTED: Readiness = Readiness::Ready;

    /// What a plugin says about itself in the greeting.
    type Details: Serialize + Send;

    /// Checks a plugin's name and versions, and returns the version to speak.
    fn negotiate(name: &str, versions: &[String]) -> Result<String, String>;

    /// The first call on each connection.
    fn greet(connection: &Connection, timeout: Duration, cancel: &Cancel)
    -> Result<Self::Details, DialError>;
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub connect_timeout: Duration,
    pub greeting_timeout: Duration,
    pub probe_period: Duration,
    pub probe_timeout: Duration,
    /// How long a plugin that called Register is remembered while it cannot be reached.
    pub grace_period: Duration,
}

/// One plugin. Keys sort by name first, so a driver's plugins are one range.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub name: String,
    pub endpoint: PathBuf,
}

/// Starts the owner thread of a handler that has no state beyond its plugins.
pub fn start<P: Protocol>(
    thread: &str,
    pool: &Pool,
    settings: Settings,
    events: &Events,
) -> io::Result<Admitter<P>> {
    let (mut monitor, admitter) = Monitor::new(pool, settings, events);
    spawn_owner(thread, move || {
        loop {
            select! {
                recv(monitor.messages()) -> message => message.into_iter().for_each(|message| drop(monitor.handle(message))),
                recv(monitor.alarm()) -> _ => monitor.wake(),
            }
        }
    })?;
    Ok(admitter)
}
