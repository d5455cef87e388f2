//! One driver's devices, as its slices and its health stream describe them. No I/O or clock is used here.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use super::DeviceId;
use super::objects::ResourceSlice;
use crate::base::text::clipped;
use crate::rpc::protos::dra_health::{HealthList, HealthStatus};
use crate::telemetry::events::{Event, MAX_DEVICE_EVENTS};
use crate::views::Health;

/// How long a health report holds if the driver gives no timeout. kubelet has the same default.
const REPORT_LIFETIME: Duration = Duration::from_secs(30);
const LONGEST_LIFETIME: Duration = Duration::from_secs(366 * 24 * 3600);
const MAX_REPORTS: usize = 65_536;
/// This is more than the API allows for the names of a pool and a device together.
const MAX_ID_BYTES: usize = 512;

/// The fields of a ResourceSlice that are kept between changes.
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
        let ResourceSlice { metadata, spec } = ResourceSlice::read(json)?;
        let pool = spec.pool.0.unwrap_or_default();
        let devices = spec.devices.0.unwrap_or_default();
        Ok(Self {
            name: metadata.name,
            uid: metadata.uid,
            driver: spec.driver,
            pool: pool.name,
            generation: pool.generation,
            devices: devices.into_iter().map(|device| device.name).collect(),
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
    /// Whether a plugin serves the driver.
    pub is_running: bool,
    pub has_cluster: bool,
    /// The capacity and the number of allocatable devices, as last announced.
    announced_totals: (usize, usize),
    announced_health: HashMap<DeviceId, bool>,
}

impl Driver {
    /// A device that the list leaves out keeps its earlier report until the report is stale.
    pub fn note_health(&mut self, name: &str, list: HealthList, now: Instant) {
        for report in list.devices {
            let id = DeviceId {
                driver: name.to_owned(),
                pool: report.device.pool_name.clone(),
                device: report.device.device_name.clone(),
            };
            let status = report.health.enum_value_or_default();
            self.reports.remove(&id);
            let fits = self.reports.len() < MAX_REPORTS && id.pool.len() + id.device.len() <= MAX_ID_BYTES;
            if fits && status != HealthStatus::UNKNOWN && !id.device.is_empty() {
                let seconds =
                    u64::try_from(report.health_check_timeout_seconds).ok().filter(|seconds| *seconds > 0);
                let lifetime = seconds.map_or(REPORT_LIFETIME, Duration::from_secs).min(LONGEST_LIFETIME);
                let stale_at = now + lifetime;
                let healthy = status == HealthStatus::HEALTHY;
                let message = clipped(&report.message);
                self.reports.insert(id, HealthReport { healthy, message, stale_at });
            }
        }
    }

    /// Returns when the next report goes stale.
    pub fn forget_stale_reports(&mut self, now: Instant) -> Option<Instant> {
        self.reports.retain(|_, report| now < report.stale_at);
        self.reports.values().map(|report| report.stale_at).min()
    }

    /// Returns the devices of each pool's latest generation. Without a cluster, it returns those with a health report.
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

    /// A device of unknown health is usable, since many drivers report no health at all.
    pub fn is_usable(&self, device: &DeviceId) -> bool {
        self.is_running && self.health(device) != Health::Unhealthy
    }

    pub fn health_by_device(&self) -> HashMap<DeviceId, bool> {
        self.reports.iter().map(|(id, report)| (id.clone(), report.healthy)).collect()
    }

    /// Returns the events for what has changed since the last call, and whether the health of any device has changed.
    pub fn announce(&mut self, name: &str) -> (Vec<Event>, bool) {
        let now = self.health_by_device();
        let before = std::mem::replace(&mut self.announced_health, now.clone());
        let reported: BTreeSet<_> = now.keys().chain(before.keys()).collect();
        let changes = reported.into_iter().filter_map(|id| {
            let resource = name.to_owned();
            let device = id.label();
            match (before.get(id), now.get(id)) {
                (None, Some(true)) => None,
                (Some(was), Some(is)) if was == is => None,
                (_, Some(&healthy)) => Some(Event::DeviceHealthChanged { resource, device, healthy }),
                (_, None) => self.is_running.then_some(Event::DeviceHealthUnknown { resource, device }),
            }
        });
        let mut events: Vec<_> = changes.take(MAX_DEVICE_EVENTS).collect();

        let devices = self.devices();
        let capacity = devices.len();
        let allocatable = devices.iter().filter(|device| self.is_usable(device)).count();
        if self.announced_totals != (capacity, allocatable) {
            self.announced_totals = (capacity, allocatable);
            events.push(Event::ResourceChanged { resource: name.to_owned(), capacity, allocatable });
        }
        (events, before != now)
    }
}

impl DeviceId {
    /// Returns `POOL/DEVICE`, which identifies the device within its driver.
    pub fn label(&self) -> String {
        format!("{}/{}", self.pool, self.device)
    }
}
