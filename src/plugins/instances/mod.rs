//! What the three handlers have in common: the running plugins of one type, kept connected and watched.
//!
//! A handler supplies a [`Protocol`]. Its owner thread holds a [`Monitor`], and an [`Admitter`] brings it
//! plugins from pool threads.

mod admitter;
mod dial;
mod instance;
mod monitor;

use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;

use crate::base::error::Invalid;
use crate::base::text::check_name;
use crate::base::threads::Cancel;
use crate::rpc::Connection;

pub use admitter::Admitter;
pub use dial::DialError;
pub use instance::{Readiness, Ticket};
pub use monitor::{Monitor, Turn};

/// What sets one plugin type apart.
pub trait Protocol: 'static {
    const TYPE: &'static str;
    /// Whether registration waits for the endpoint to answer.
    const NEEDS_ENDPOINT: bool = true;
    /// The readiness of a plugin that has just answered the greeting.
    const WHEN_CONNECTED: Readiness = Readiness::Ready;

    /// What a plugin says about itself in the greeting.
    type Details: Serialize + Send;

    fn check_name(name: &str) -> Result<(), Invalid> {
        check_name("driver", name)
    }

    fn choose_version(versions: &[String]) -> Result<String, Invalid>;

    /// Returns the version to speak. It fails if no version is supported, or the name is not valid.
    fn negotiate(name: &str, versions: &[String]) -> Result<String, Invalid> {
        let version = Self::choose_version(versions)?;
        Self::check_name(name).map(|()| version)
    }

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
