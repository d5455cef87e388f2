//! One driver's devices, as its slices and its health stream describe them. No I/O or clock is used here.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use k8s_openapi::api::resource::v1::ResourcePool;
use protobuf::CodedInputStream;
use protobuf::rt::skip_field_for_tag;
use serde::Deserialize;
use serde_json::Value;

use super::DeviceId;
use super::objects::{Decoded, Metadata};
use crate::base::text::clipped;
use crate::rpc::decode;
use crate::rpc::protos::dra_health::{HealthList, HealthStatus};
use crate::telemetry::events::{Event, MAX_DEVICE_EVENTS};
use crate::views::Health;

/// How long a health report holds if the driver gives no timeout. kubelet has the same default.
const REPORT_LIFETIME: Duration = Duration::from_secs(30);
const LONGEST_LIFETIME: Duration = Duration::from_secs(366 * 24 * 3600);
const MAX_REPORTS: usize = 65_536;
/// This is more than the API allows for the names of a pool and a device together.
const MAX_ID_BYTES: usize = 512;

/// Decodes no more reports than can be kept, since one may take forty times its size once it is decoded.
pub fn decode_health(message: &[u8]) -> Option<HealthList> {
    let mut input = CodedInputStream::from_bytes(message);
    for _ in 0..MAX_REPORTS {
        let Some(tag) = input.read_raw_tag_or_eof().ok()? else { break };
        skip_field_for_tag(tag, &mut input).ok()?;
    }
    decode(message.get(..usize::try_from(input.pos()).ok()?)?).ok()
}

/// The fields of a ResourceSlice that are kept between changes.
pub struct Slice {
    pub name: String,
    pub uid: String,
    pub driver: String,
    pool: String,
    generation: i64,
    devices: Box<[Box<str>]>,
    /// The name and the attribute `uuid` of each device that has one.
    uuids: Box<[(Box<str>, Box<str>)]>,
}

#[derive(Deserialize)]
struct Published {
    metadata: Metadata,
    #[serde(default)]
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    driver: String,
    node_name: Option<String>,
    pool: Decoded<ResourcePool>,
    devices: Decoded<Vec<PublishedDevice>>,
}

#[derive(Deserialize)]
struct PublishedDevice {
    name: Box<str>,
    #[serde(default)]
    attributes: Value,
}

impl PublishedDevice {
    /// An attribute's name may begin with its driver's.
    fn uuid(&self, driver: &str) -> Option<&str> {
        let attribute = self.attributes.get("uuid").or_else(|| self.attributes.get(format!("{driver}/uuid")));
        attribute?["string"].as_str()
    }
}

/// The slices of one pool.
#[derive(Default)]
struct Pool(Vec<Slice>);

impl Pool {
    fn latest_generation(&self) -> impl Iterator<Item = &Slice> {
        let latest = self.0.iter().map(|slice| slice.generation).max();
        self.0.iter().filter(move |slice| Some(slice.generation) == latest)
    }

    /// The names of the devices of its latest generation.
    fn devices(&self) -> impl Iterator<Item = &str> {
        self.latest_generation().flat_map(|slice| &slice.devices).map(|name| &**name)
    }

    fn has_uuids(&self) -> bool {
        self.0.iter().any(|slice| !slice.uuids.is_empty())
    }

    fn capacity(&self) -> usize {
        BTreeSet::from_iter(self.devices()).len()
    }
}

impl Slice {
    /// Returns `None` unless the slice names this node.
    pub fn read_if_on(json: &str, node: &str) -> serde_json::Result<Option<Self>> {
        let Published { metadata, spec } = serde_json::from_str(json)?;
        if spec.node_name.as_deref() != Some(node) {
            return Ok(None);
        }
        let pool = spec.pool.0.unwrap_or_default();
        let devices = spec.devices.0.unwrap_or_default();
        let named_uuid =
            |device: &PublishedDevice| Some((device.name.clone(), device.uuid(&spec.driver)?.into()));
        let uuids = devices.iter().filter_map(named_uuid).collect();
        Ok(Some(Self {
            name: metadata.name,
            uid: metadata.uid,
            driver: spec.driver,
            pool: pool.name,
            generation: pool.generation,
            devices: devices.into_iter().map(|device| device.name).collect(),
            uuids,
        }))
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
    pools: BTreeMap<String, Pool>,
    /// By the name of a slice, that of its pool.
    pool_of: HashMap<String, String>,
    /// How many devices the pools have together.
    published: usize,
    pub reports: HashMap<DeviceId, HealthReport>,
    /// Whether a plugin serves the driver.
    pub is_running: bool,
    pub has_cluster: bool,
    /// The capacity and the number of allocatable devices, as last announced.
    announced_totals: (usize, usize),
    announced_health: HashMap<DeviceId, bool>,
    may_have_other_uuids: bool,
}

impl Driver {
    pub fn has_slices(&self) -> bool {
        !self.pools.is_empty()
    }

    pub fn slices(&self) -> impl Iterator<Item = &Slice> {
        self.pools.values().flat_map(|pool| &pool.0)
    }

    /// The driver must have no slice of this name.
    pub fn put_slice(&mut self, slice: Slice) {
        self.pool_of.insert(slice.name.clone(), slice.pool.clone());
        self.change_pool(slice.pool.clone(), |slices| {
            // Most pools have one slice.
            slices.reserve_exact(1);
            slices.push(slice);
        });
    }

    /// Returns whether the driver had the slice.
    pub fn remove_slice(&mut self, name: &str) -> bool {
        let Some(pool) = self.pool_of.remove(name) else { return false };
        self.change_pool(pool, |slices| slices.retain(|slice| slice.name != name));
        true
    }

    pub fn has_uuids(&self) -> bool {
        self.pools.values().any(Pool::has_uuids)
    }

    pub fn clear_slices(&mut self) {
        self.may_have_other_uuids |= self.has_uuids();
        self.pools.clear();
        self.pool_of.clear();
        self.published = 0;
    }

    fn change_pool(&mut self, name: String, change: impl FnOnce(&mut Vec<Slice>)) {
        let mut pool = self.pools.remove(&name).unwrap_or_default();
        self.published -= pool.capacity();
        self.may_have_other_uuids |= pool.has_uuids();
        change(&mut pool.0);
        self.may_have_other_uuids |= pool.has_uuids();
        self.published += pool.capacity();
        if !pool.0.is_empty() {
            self.pools.insert(name, pool);
        }
    }

    /// The devices' UUIDs by their [labels](DeviceId::label), unless they are surely the same as at the last call.
    pub fn take_changed_uuids(&mut self, driver: &str) -> Option<BTreeMap<String, String>> {
        if !std::mem::take(&mut self.may_have_other_uuids) {
            return None;
        }
        let mut uuids = BTreeMap::new();
        for slice in self.pools.values().flat_map(Pool::latest_generation) {
            for (name, uuid) in &slice.uuids {
                let id =
                    DeviceId { driver: driver.into(), pool: slice.pool.clone(), device: name.to_string() };
                uuids.insert(id.label(), uuid.to_string());
            }
        }
        Some(uuids)
    }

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
    pub fn devices(&self, driver: &str) -> BTreeSet<DeviceId> {
        let published = self.pools.iter().flat_map(|(name, pool)| {
            let id =
                |device: &str| DeviceId { driver: driver.into(), pool: name.clone(), device: device.into() };
            pool.devices().map(id)
        });
        published.chain(self.reports.keys().filter(|_| !self.has_cluster).cloned()).collect()
    }

    /// How many devices there are, and how many of them are usable.
    fn totals(&self) -> (usize, usize) {
        let capacity = if self.has_cluster { self.published } else { self.reports.len() };
        let is_published = |id: &DeviceId| {
            self.pools.get(&id.pool).is_some_and(|pool| pool.devices().any(|name| name == id.device))
        };
        let unhealthy = self.reports.iter().filter(|(_, report)| !report.healthy);
        let unhealthy = unhealthy.filter(|(id, _)| !self.has_cluster || is_published(id)).count();
        (capacity, if self.is_running { capacity - unhealthy } else { 0 })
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

        let (capacity, allocatable) = self.totals();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_reports_that_can_be_kept_are_decoded() {
        let empty_report = b"\x0a\x00";
        let decoded = |count| decode_health(&empty_report.repeat(count)).map(|list| list.devices.len());
        assert_eq!([0, MAX_REPORTS, MAX_REPORTS + 1].map(decoded), [0, MAX_REPORTS, MAX_REPORTS].map(Some));
        assert_eq!(decode_health(b"\x0a\x05"), None);
    }
}
