//! Things that happened, for the log, for hooks and for `nodeplug events`. No work depends on one being delivered.

mod journal;
mod recent;
mod repeats;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use log::Level;
use serde::Serialize;
use strum::{IntoStaticStr, VariantNames};

use crate::base::text::listed;
use crate::base::timestamp::{Timestamp, in_two_units};
use crate::views::{Blocker, HeldDevice, OutsiderView, ResourceClaimView, WantView};

pub use journal::Journal;

/// The most device events for one change. `ResourceChanged` still gives the totals.
pub const MAX_DEVICE_EVENTS: usize = 256;

/// The plugin that an event is about. Its type and name are empty until the plugin has reported them.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Subject {
    pub plugin_type: String,
    pub name: String,
    pub endpoint: String,
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.plugin_type.is_empty() && self.name.is_empty() {
            write!(f, "the plugin at {}", self.endpoint)
        } else {
            write!(f, "{} {} at {}", self.plugin_type, self.name, self.endpoint)
        }
    }
}

/// The grant that an event is about.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GrantSummary {
    pub name: String,
    pub user: String,
    pub devices: Vec<HeldDevice>,
    pub claims: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub resource_claims: Vec<ResourceClaimView>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub skipped_hooks: Vec<Blocker>,
}

impl fmt::Display for GrantSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let devices = self.devices.iter().map(|device| format!("{} of {}", device.id, device.resource));
        let resource_claims = self.resource_claims.iter().flat_map(|claim| match &claim.resource {
            Some(class) => claim.devices.iter().map(|it| format!("{} of {class}", it.label())).collect(),
            None => vec![format!("resourceclaim {}", claim.label())],
        });
        let volume_claims = self.claims.iter().map(|claim| format!("pvc {claim}"));
        let held = listed(devices.chain(resource_claims).chain(volume_claims));
        write!(f, "{}'s grant {} ({held})", self.user, self.name)
    }
}

/// The request that an event is about.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RequestSummary {
    pub name: String,
    pub user: String,
    pub uid: u32,
    pub request: Vec<WantView>,
    pub claims: Vec<String>,
    pub resource_claims: Vec<String>,
    pub claim_templates: Vec<String>,
    /// What `--time` has asked for.
    pub time_seconds: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, IntoStaticStr, VariantNames)]
#[serde(tag = "type")]
pub enum Event {
    DaemonStarted {
        version: &'static str,
    },
    #[serde(rename_all = "camelCase")]
    FlagsReloaded {
        applied: Vec<String>,
        needs_restart: Vec<String>,
    },
    ReloadFailed {
        error: String,
    },
    PluginRegistered(Subject),
    PluginDeregistered(Subject),
    PluginFailed {
        #[serde(flatten)]
        plugin: Subject,
        error: String,
    },
    PluginUnavailable {
        #[serde(flatten)]
        plugin: Subject,
        error: String,
    },
    PluginRecovered(Subject),
    ResourceChanged {
        resource: String,
        capacity: usize,
        allocatable: usize,
    },
    ResourceRemoved {
        resource: String,
    },
    DeviceHealthChanged {
        resource: String,
        device: String,
        healthy: bool,
    },
    DeviceHealthUnknown {
        resource: String,
        device: String,
    },
    DeviceCordoned {
        resource: String,
        device: String,
        reason: String,
    },
    DeviceUncordoned {
        resource: String,
        device: String,
    },
    DeviceUsedWithoutGrant(OutsiderView),
    /// Only the hooks that name this type get it.
    GrantRequested(RequestSummary),
    GrantRefused {
        name: String,
        user: String,
        error: String,
    },
    GrantAcquired(GrantSummary),
    #[serde(rename_all = "camelCase")]
    GrantExpiring {
        #[serde(flatten)]
        grant: GrantSummary,
        seconds_left: u64,
    },
    GrantExpired(GrantSummary),
    GrantReleased(GrantSummary),
    GrantFailed {
        name: String,
        error: String,
    },
    GrantDegraded {
        #[serde(flatten)]
        grant: GrantSummary,
        error: String,
    },
    GrantRecovered(GrantSummary),
    ContainerRefused {
        /// The grant's name.
        name: String,
        container: String,
        error: String,
    },
    VolumeBound {
        claim: String,
        volume: String,
    },
    ClaimResized {
        claim: String,
        capacity: String,
    },
    ClaimDeleted {
        claim: String,
    },
    ClaimFailed {
        claim: String,
        error: String,
    },
    VolumeProvisioned {
        claim: String,
        volume: String,
    },
    VolumeDeleted {
        volume: String,
    },
    VolumeFailed {
        volume: String,
        error: String,
    },
    SnapshotReady {
        snapshot: String,
        /// It is unset for a snapshot that was not taken here.
        #[serde(skip_serializing_if = "Option::is_none")]
        claim: Option<String>,
    },
    SnapshotDeleted {
        snapshot: String,
    },
    SnapshotFailed {
        snapshot: String,
        error: String,
    },
    HookFailed {
        name: String,
        error: String,
    },
    HookRecovered {
        name: String,
    },
    ClusterUnavailable {
        error: String,
    },
    ClusterRecovered,
    DaemonDegraded {
        error: String,
    },
    EventsMissed {
        count: u64,
    },
}

impl Event {
    pub fn level(&self) -> Level {
        match self {
            Self::ReloadFailed { .. } => Level::Error,
            Self::FlagsReloaded { needs_restart, .. } if !needs_restart.is_empty() => Level::Warn,
            Self::PluginFailed { .. }
            | Self::PluginUnavailable { .. }
            | Self::DeviceHealthChanged { healthy: false, .. }
            | Self::DeviceUsedWithoutGrant(_)
            | Self::GrantExpired(_)
            | Self::GrantFailed { .. }
            | Self::GrantDegraded { .. }
            | Self::ContainerRefused { .. }
            | Self::ClaimFailed { .. }
            | Self::VolumeFailed { .. }
            | Self::SnapshotFailed { .. }
            | Self::HookFailed { .. }
            | Self::DeviceHealthUnknown { .. }
            | Self::ClusterUnavailable { .. }
            | Self::DaemonDegraded { .. }
            | Self::EventsMissed { .. } => Level::Warn,
            _ => Level::Info,
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DaemonStarted { version } => write!(f, "nodeplug {version} started"),
            Self::FlagsReloaded { applied, needs_restart } => match (&applied[..], &needs_restart[..]) {
                ([], []) => write!(f, "reloaded the flags; nothing has changed"),
                (_, []) => write!(f, "reloaded the flags; applied {}", applied.join(", ")),
                ([], _) => write!(f, "reloaded the flags; {}", restart_advice(needs_restart)),
                _ => {
                    let applied = applied.join(", ");
                    let advice = restart_advice(needs_restart);
                    write!(f, "reloaded the flags; applied {applied}; {advice}")
                }
            },
            Self::ReloadFailed { error } => write!(f, "cannot reload, so the old flags stay in use: {error}"),
            Self::PluginRegistered(plugin) => write!(f, "registered {plugin}"),
            Self::PluginDeregistered(plugin) => write!(f, "deregistered {plugin}"),
            Self::PluginFailed { plugin, error } => write!(f, "cannot register {plugin}: {error}"),
            Self::PluginUnavailable { plugin, error } => write!(f, "{plugin} is unavailable: {error}"),
            Self::PluginRecovered(plugin) => write!(f, "{plugin} is available again"),
            Self::ResourceChanged { resource, capacity, allocatable } => {
                write!(f, "{resource} has {allocatable} of {capacity} devices healthy")
            }
            Self::ResourceRemoved { resource } => write!(f, "removed {resource}: its plugin did not return"),
            Self::DeviceHealthChanged { resource, device, healthy } => {
                write!(
                    f,
                    "device {device} of {resource} is {}",
                    if *healthy { "healthy" } else { "unhealthy" }
                )
            }
            Self::DeviceHealthUnknown { resource, device } => {
                write!(f, "{resource} no longer says whether its device {device} is healthy")
            }
            Self::ClusterUnavailable { error } => write!(f, "the cluster is unavailable: {error}"),
            Self::ClusterRecovered => f.write_str("the cluster is available again"),
            Self::DeviceCordoned { resource, device, reason } if reason.is_empty() => {
                write!(f, "cordoned device {device} of {resource}")
            }
            Self::DeviceCordoned { resource, device, reason } => {
                write!(f, "cordoned device {device} of {resource}: {reason}")
            }
            Self::DeviceUncordoned { resource, device } => {
                write!(f, "uncordoned device {device} of {resource}")
            }
            Self::DeviceUsedWithoutGrant(outsider) => outsider.fmt(f),
            Self::GrantRequested(request) => {
                write!(f, "{} asks for the grant {}", request.user, request.name)
            }
            Self::GrantRefused { name, user, error } => {
                write!(f, "{user} does not get the grant {name}: {error}")
            }
            Self::GrantAcquired(grant) => write!(f, "acquired {grant}"),
            Self::GrantExpiring { grant, seconds_left } => {
                write!(f, "{grant} has {} left", in_two_units(Duration::from_secs(*seconds_left)))
            }
            Self::GrantExpired(grant) => write!(f, "the time of {grant} is up"),
            Self::GrantReleased(grant) => write!(f, "released {grant}"),
            Self::GrantFailed { name, error } => write!(f, "grant {name}: {error}"),
            Self::GrantDegraded { grant, error } => write!(f, "grant {}: {error}", grant.name),
            Self::GrantRecovered(grant) => {
                write!(f, "all that the grant {} holds is healthy again", grant.name)
            }
            Self::ContainerRefused { name, container, error } => {
                write!(f, "refused to start the container {container:.12} with the grant {name}: {error}")
            }
            Self::VolumeBound { claim, volume } => write!(f, "bound the pvc {claim} to the pv {volume}"),
            Self::ClaimResized { claim, capacity } => write!(f, "the pvc {claim} has grown to {capacity}"),
            Self::ClaimDeleted { claim } => write!(f, "deleted the pvc {claim}"),
            Self::ClaimFailed { claim, error } => write!(f, "pvc {claim}: {error}"),
            Self::VolumeProvisioned { claim, volume } => {
                write!(f, "provisioned the pv {volume} for the pvc {claim}")
            }
            Self::VolumeDeleted { volume } => write!(f, "deleted the pv {volume} and its storage"),
            Self::VolumeFailed { volume, error } => write!(f, "pv {volume}: {error}"),
            Self::SnapshotReady { snapshot, .. } => write!(f, "the volumesnapshot {snapshot} is ready"),
            Self::SnapshotDeleted { snapshot } => {
                write!(f, "deleted the data of the volumesnapshot {snapshot}")
            }
            Self::SnapshotFailed { snapshot, error } => write!(f, "volumesnapshot {snapshot}: {error}"),
            Self::HookFailed { name, error } => write!(f, "hook {name}: {error}"),
            Self::HookRecovered { name } => write!(f, "the hook {name} works again"),
            Self::DaemonDegraded { error } => f.write_str(error),
            Self::EventsMissed { count } => write!(f, "{count} events were missed"),
        }
    }
}

pub fn restart_advice(flags: &[String]) -> String {
    format!("restart the daemon to apply {}", flags.join(", "))
}

/// An event as clients see it.
#[derive(Serialize)]
pub struct Record {
    #[serde(flatten)]
    pub event: Event,
    #[serde(serialize_with = "Timestamp::in_microseconds")]
    pub time: Timestamp,
    pub message: String,
}

impl Record {
    pub fn at(time: Timestamp, event: Event) -> Self {
        Self { message: event.to_string(), time, event }
    }

    fn to_json(&self) -> Arc<str> {
        // Only a map whose keys are not text could fail, and no event has one.
        serde_json::to_string(self).expect("an event can be written as JSON").into()
    }
}

impl From<Event> for Record {
    fn from(event: Event) -> Self {
        Self::at(Timestamp::now(), event)
    }
}

fn log(event: &Event) {
    log::log!(event.level(), "{event}");
}

/// Where owners send their events. The default only logs them.
#[derive(Clone, Default)]
pub struct Events(Option<Journal>);

impl Events {
    pub fn emit(&self, event: Event) {
        match &self.0 {
            Some(journal) => journal.append(Arc::new(event.into())),
            None => log(&event),
        }
    }
}
