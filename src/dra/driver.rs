//! One driver's devices, as its slices and its health stream have them. No I/O or clock is used here.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::DeviceId;
use super::claim::field;
use crate::base::text::clipped;
use crate::kube::items;
use crate::rpc::protos::dra_health::{HealthList, HealthStatus};
use crate::telemetry::events::{Event, MAX_DEVICE_EVENTS};
use crate::views::Health;

/// kubelet's, for a driver that names no other.
const REPORT_LIFETIME: Duration = Duration::from_secs(30);
const LONGEST_LIFETIME: Duration = Duration::from_secs(366 * 24 * 3600);
const MAX_REPORTS: usize = 65_536;
/// Above what the API allows for a pool and a device together.
const MAX_ID_BYTES: usize = 512;

pub struct Slice {
    pub name: String,
    pub uid: String,
    pub driver: String,
    pool: String,
    generation: i64,
    devices: Vec<String>,
}

impl Slice {
    pub fn read(json: &str) -> serde_json::Result<Self> {
        let slice: Value = serde_json::from_str(json)?;
        let (spec, text) = (&slice["spec"], |value: &Value| value.as_str().unwrap_or_default().to_owned());
        Ok(Self {
            name: field(&slice, "name"),
            uid: field(&slice, "uid"),
            driver: text(&spec["driver"]),
            pool: text(&spec["pool"]["name"]),
            generation: spec["pool"]["generation"].as_i64().unwrap_or_default(),
            devices: items(&spec["devices"]).iter().map(|device| text(&device["name"])).collect(),
        })
    }
}

pub struct HealthReport {
    pub healthy: bool,
    pub message: String,
    stale_at: Instant,
}

#[derive(Default)]
pub struct Driver {
    /// By name.
    pub slices: BTreeMap<String, Slice>,
    pub reports: HashMap<DeviceId, HealthReport>,
    /// Whether a plugin serves it.
    pub is_running: bool,
    pub has_cluster: bool,
    announced_totals: (usize, usize),
    announced_health: HashMap<DeviceId, bool>,
}

impl Driver {
    /// A device that the list leaves out keeps its report until that is stale.
    pub fn note_health(&mut self, name: &str, list: HealthList, now: Instant) {
        for report in list.devices {
            let (pool, device) = (report.device.pool_name.clone(), report.device.device_name.clone());
            let (status, id) =
                (report.health.enum_value_or_default(), DeviceId { driver: name.to_owned(), pool, device });
            self.reports.remove(&id);
            let fits = self.reports.len() < MAX_REPORTS && id.pool.len() + id.device.len() <= MAX_ID_BYTES;
            if fits && status != HealthStatus::UNKNOWN && !id.device.is_empty() {
                let seconds =
                    u64::try_from(report.health_check_timeout_seconds).ok().filter(|seconds| *seconds > 0);
                let stale_at =
                    now + seconds.map_or(REPORT_LIFETIME, Duration::from_secs).min(LONGEST_LIFETIME);
                let (healthy, message) = (status == HealthStatus::HEALTHY, clipped(&report.message));
                self.reports.insert(id, HealthReport { healthy, message, stale_at });
            }
        }
    }

    /// Returns when the next report goes stale.
    pub fn forget_stale_reports(&mut self, now: Instant) -> Option<Instant> {
        self.reports.retain(|_, report| now < report.stale_at);
        self.reports.values().map(|report| report.stale_at).min()
    }

    /// Those of each pool's latest generation. Without a cluster, those that have a report.
    pub fn devices(&self) -> BTreeSet<DeviceId> {
        let mut latest = HashMap::new();
        for Slice { pool, generation, .. } in self.slices.values() {
            latest
                .entry(pool)
                .and_modify(|latest: &mut i64| *latest = *generation.max(latest))
                .or_insert(*generation);
        }
        let current = self.slices.values().filter(|slice| latest[&slice.pool] == slice.generation);
        let published = current.flat_map(|Slice { driver, pool, devices, .. }| {
            devices.iter().map(|device| DeviceId {
                driver: driver.clone(),
                pool: pool.clone(),
                device: device.clone(),
            })
        });
        published.chain(self.reports.keys().filter(|_| !self.has_cluster).cloned()).collect()
    }

    pub fn health(&self, device: &DeviceId) -> Health {
        Health::of_report(self.reports.get(device).filter(|_| self.is_running).map(|report| report.healthy))
    }

    /// Many drivers report no health at all.
    pub fn is_usable(&self, device: &DeviceId) -> bool {
        self.is_running && self.health(device) != Health::Unhealthy
    }

    pub fn health_by_device(&self) -> HashMap<DeviceId, bool> {
        self.reports.iter().map(|(id, report)| (id.clone(), report.healthy)).collect()
    }

    /// Returns the events for what has changed since the last call, and whether any report has.
    pub fn announce(&mut self, name: &str) -> (Vec<Event>, bool) {
        let (now, devices) = (self.health_by_device(), self.devices());
        let before = std::mem::replace(&mut self.announced_health, now.clone());
        let changes = now.keys().chain(before.keys()).collect::<BTreeSet<_>>().into_iter().filter_map(|id| {
            let (resource, device) = (name.to_owned(), id.label());
            match (before.get(id), now.get(id)) {
                (None, Some(true)) => None,
                (was, Some(&healthy)) => (was != Some(&healthy)).then_some(Event::DeviceHealthChanged {
                    resource,
                    device,
                    healthy,
                }),
                (_, None) => self.is_running.then_some(Event::DeviceHealthUnknown { resource, device }),
            }
        });
        let mut events: Vec<_> = changes.take(MAX_DEVICE_EVENTS).collect();
        let (capacity, allocatable) =
            (devices.len(), devices.iter().filter(|device| self.is_usable(device)).count());
        if std::mem::replace(&mut self.announced_totals, (capacity, allocatable)) != (capacity, allocatable) {
            events.push(Event::ResourceChanged { resource: name.to_owned(), capacity, allocatable });
        }
        (events, before != now)
    }
}

impl DeviceId {
    /// Within its driver.
    pub fn label(&self) -> String {
        format!("{}/{}", self.pool, self.device)
    }
}
