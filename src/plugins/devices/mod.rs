//! The handler for device plugins.

mod allocator;
mod inventory;
mod list;
mod name;
mod owner;
mod refusals;
mod register_call;

use std::io;
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, unbounded};
use serde::Serialize;

use super::instances::{Admitter, DialError, Monitor, Protocol, Readiness, Settings};
use crate::base::error::Invalid;
use crate::base::threads::{Cancel, NoAnswer, Pool, Probe, ask, spawn_named, tell};
use crate::rpc::Connection;
use crate::rpc::protos::device_plugin::{Empty, GET_DEVICE_PLUGIN_OPTIONS};
use crate::telemetry::events::Events;
use owner::{Message, Owner};

pub use allocator::Allocator;
pub use inventory::Resource;
pub use list::{Device, physical_id};
pub use name::check_resource_name;
pub use refusals::Refusal;
pub use register_call::resolve_endpoint;

const VERSION: &str = "v1beta1";

pub struct DevicePlugin;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PluginOptions {
    pub pre_start_required: bool,
    pub get_preferred_allocation_available: bool,
}

impl Protocol for DevicePlugin {
    const TYPE: &'static str = "DevicePlugin";
    /// A device plugin is not ready until it has sent its first device list.
    const WHEN_CONNECTED: Readiness = Readiness::Starting;

    type Details = PluginOptions;

    fn check_name(name: &str) -> Result<(), Invalid> {
        check_resource_name(name)
    }

    fn choose_version(versions: &[String]) -> Result<String, Invalid> {
        if !versions.iter().any(|version| version == VERSION) {
            return Err(Invalid(format!(
                "none of the versions {versions:?} is supported; use a plugin that speaks {VERSION}"
            )));
        }
        Ok(VERSION.to_owned())
    }

    fn greet(
        connection: &Connection,
        timeout: Duration,
        cancel: &Cancel,
    ) -> Result<PluginOptions, DialError> {
        let options = connection.call(&GET_DEVICE_PLUGIN_OPTIONS, &Empty::new(), timeout, cancel)?;
        Ok(PluginOptions {
            pre_start_required: options.pre_start_required,
            get_preferred_allocation_available: options.get_preferred_allocation_available,
        })
    }
}

pub fn no_plugin(resource: &str) -> String {
    format!("no plugin serves {resource}; start its plugin")
}

/// The state of one resource, after something that may have changed it.
pub struct Update {
    pub name: String,
    /// `None` once the resource is forgotten.
    pub resource: Option<Resource>,
    pub allocator: Option<Allocator>,
}

/// A handle to the device handler's owner thread.
#[derive(Clone)]
pub struct Devices {
    pub admitter: Admitter<DevicePlugin>,
    owner: Sender<Message>,
    pool: Pool,
}

impl Devices {
    /// `announce` must not block.
    pub fn start(
        pool: &Pool,
        settings: Settings,
        events: &Events,
        announce: impl Fn(Update) + Send + 'static,
    ) -> io::Result<Self> {
        let (monitor, admitter) = Monitor::new(pool, settings, events);
        let (inbox, messages) = unbounded();
        let owner =
            Owner::new(monitor, inbox.clone(), pool.clone(), settings, events.clone(), Box::new(announce));
        spawn_named("devices", move || owner.run(&messages))?;
        Ok(Self { admitter, owner: inbox, pool: pool.clone() })
    }

    pub fn probe(&self) -> Probe {
        Probe::new("devices", &self.owner, Message::Ping)
    }

    pub fn resources(&self) -> Result<Vec<Resource>, NoAnswer> {
        ask("devices", &self.owner, Message::Resources)
    }

    /// Lists a resource from before a restart as inactive, and starts its grace period.
    pub fn remember(&self, resource: String) {
        tell(&self.owner, Message::Remember(resource));
    }

    /// Allows a resource to be forgotten when its grace period ends. Without this call it stays, because a
    /// grant may hold its devices. The call applies only to the grace period that ends at `expires_at`.
    pub fn let_expire(&self, resource: String, expires_at: Instant) {
        tell(&self.owner, Message::LetExpire(resource, expires_at));
    }

    pub fn refused_calls(&self) -> Result<Vec<Refusal>, NoAnswer> {
        ask("devices", &self.owner, Message::Refusals)
    }
}
