//! Keeps track of each driver, and deletes the slices of a driver that has had no plugin for the grace period.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::resource::v1::ResourceSlice;

use super::{Message, Owner, Reminder};
use crate::base::threads::{Cancel, CancelOnDrop, earliest, tell};
use crate::base::timestamp::Timestamp;
use crate::dra::driver::{Driver, Slice};
use crate::dra::{ClaimKey, DeviceId, Report, Update};
use crate::kube::{ApiError, ApiPath, Change};
use crate::plugins::dra::Dra;
use crate::plugins::instances::Protocol;
use crate::telemetry::events::Event;
use crate::views::{DeviceView, ResourceView};

#[derive(Default)]
pub struct DriverEntry {
    pub driver: Driver,
    /// Set while the driver has slices and no connected plugin.
    wipe: Option<Wipe>,
    /// The earliest reminder that is still to come.
    review_at: Option<Instant>,
}

/// The deletion of a driver's slices. It is attempted until the watch shows that they are gone.
struct Wipe {
    /// When the next attempt is due, or when the running attempt was.
    due: Instant,
    /// Set during an attempt. Dropping the guard stops the deletions that have not been sent.
    running: Option<CancelOnDrop>,
    attempts: u32,
}

impl Owner {
    pub(super) fn note_slices(&mut self, change: Change<Slice>) {
        let slices = match change {
            Change::Listed(slices) => {
                self.knows_slices = true;
                for entry in self.drivers.values_mut() {
                    entry.driver.slices.clear();
                }
                slices
            }
            Change::Put(slice) => vec![slice],
            Change::Deleted(slice) => {
                if let Some(entry) = self.drivers.get_mut(&slice.driver) {
                    entry.driver.slices.remove(&slice.name);
                }
                return self.review(&slice.driver);
            }
            Change::Interrupted(_) => return,
            Change::Resumed => return self.hint_at_retry(),
        };
        for slice in slices {
            let entry = self.drivers.entry(slice.driver.clone()).or_default();
            entry.driver.slices.insert(slice.name.clone(), slice);
        }
        self.review_all();
        self.hint_at_retry();
    }

    pub(super) fn review_all(&mut self) {
        let names: Vec<_> = self.drivers.keys().cloned().collect();
        for name in names {
            self.review(&name);
        }
    }

    /// Brings a driver's state up to date, acts on what has changed, and sets a reminder for the next review.
    pub(super) fn review(&mut self, name: &str) {
        let now = Instant::now();
        let is_connected = self.monitor.is_connected(name);
        let mut entry = self.drivers.remove(name).unwrap_or_default();

        if !is_connected {
            entry.driver.reports.clear();
        }
        let stale_at = entry.driver.forget_stale_reports(now);
        self.announce_changes(name, &mut entry.driver);
        self.plan_wipe(name, &mut entry, is_connected, now);
        self.start_wipe_if_due(name, &mut entry, now);

        let wipe_at = entry.wipe.as_ref().filter(|wipe| wipe.running.is_none()).map(|wipe| wipe.due);
        entry.review_at.take_if(|at| *at <= now);
        if let Some(due) = earliest(stale_at, wipe_at)
            && entry.review_at.is_none_or(|at| due < at)
        {
            entry.review_at = Some(due);
            self.timers.set(due, Reminder::Review(name.to_owned()));
        }
        if is_connected || !entry.driver.slices.is_empty() {
            self.drivers.insert(name.to_owned(), entry);
        }
    }

    /// Notes whether the driver is running, emits the events for its changes, and tells the grants about them.
    fn announce_changes(&self, name: &str, driver: &mut Driver) {
        let was_running = driver.is_running;
        driver.is_running = self.monitor.active(name).is_some();
        driver.has_cluster = self.peers.cluster.is_some();
        let (events, has_health_changed) = driver.announce(name);
        for event in events {
            self.peers.events.emit(event);
        }
        if has_health_changed || was_running != driver.is_running {
            let health = driver.is_running.then(|| Arc::new(driver.health_by_device()));
            tell(&self.peers.updates, Update::Driver(name.to_owned(), health));
        }
    }

    /// Schedules a wipe if the driver has slices and no connected plugin, and otherwise ends the wipe.
    fn plan_wipe(&self, name: &str, entry: &mut DriverEntry, is_connected: bool, now: Instant) {
        if is_connected || entry.driver.slices.is_empty() {
            let was_attempted = entry.wipe.take().is_some_and(|wipe| wipe.attempts > 0);
            if was_attempted {
                if let Some(cluster) = &self.peers.cluster {
                    cluster.report(wipe_topic(name), None);
                }
                if !is_connected {
                    self.peers.events.emit(Event::ResourceRemoved { resource: name.to_owned() });
                }
            }
        } else if self.membership.labels().is_err() {
            // This daemon has not joined as the Node, so the slices may belong to a driver that a kubelet runs.
            entry.wipe = None;
        } else if entry.wipe.is_none() {
            entry.wipe = Some(Wipe { due: now + self.peers.config.grace_period, running: None, attempts: 0 });
        }
    }

    fn start_wipe_if_due(&self, name: &str, entry: &mut DriverEntry, now: Instant) {
        let Some(cluster) = &self.peers.cluster else { return };
        let Some(wipe) = &mut entry.wipe else { return };
        if wipe.running.is_some() || now < wipe.due {
            return;
        }
        let (wanted, cancel) = Cancel::pair();
        wipe.running = Some(wanted);
        wipe.attempts = wipe.attempts.saturating_add(1);

        let api = cluster.api.clone().until(cancel);
        let slices: Vec<_> =
            entry.driver.slices.values().map(|slice| (slice.name.clone(), slice.uid.clone())).collect();
        let delete = move || {
            for (name, uid) in &slices {
                api.delete(&ApiPath::of::<ResourceSlice>().named(name), uid)?;
            }
            Ok(())
        };
        let inbox = self.inbox.clone();
        let name = name.to_owned();
        self.peers
            .pool
            .run(delete, move |result| tell(&inbox, Message::Wiped(name, ApiError::flatten(result))));
    }

    /// Schedules another attempt, even after a success. The wipe ends when the watch shows that the slices are gone.
    pub(super) fn note_wipe(&mut self, name: &str, result: Result<(), ApiError>) {
        let Some(cluster) = &self.peers.cluster else { return };
        let Some(wipe) = self.drivers.get_mut(name).and_then(|entry| entry.wipe.as_mut()) else { return };
        if wipe.running.is_none() {
            return;
        }
        wipe.running = None;
        wipe.due = Instant::now() + cluster.config.retries.after(wipe.attempts);
        cluster.report(wipe_topic(name), result.err());
        self.review(name);
    }

    pub(super) fn report(&self) -> Report {
        let mut report = Report::default();
        for record in self.records.values().filter(|record| !record.prepared.is_empty()) {
            for driver in record.prepared.keys().map(String::as_str).chain(["<any>"]) {
                *report.claims_in_use.entry(driver.to_owned()).or_default() += 1;
            }
        }
        let claims = self.holds.allocations().chain(self.records.values().map(|record| &record.claim));
        let holders: HashMap<_, _> =
            claims.flat_map(|claim| claim.devices.iter().map(|device| (device, &claim.key))).collect();
        for (name, entry) in &self.drivers {
            if self.knows_slices && entry.driver.slices.is_empty() && !entry.driver.reports.is_empty() {
                report.problems.push(format!(
                    "the DRA driver {name} has devices, and no resourceslice on this node; give it the daemon's \
                     --node-name, or restart it if the Node was made anew"
                ));
            }
            report.drivers.extend(self.driver_view(name, entry, &holders));
        }
        report
    }

    /// Returns `None` if the driver has no devices. `holders` has the resource claim of each allocated device.
    fn driver_view(
        &self,
        name: &str,
        entry: &DriverEntry,
        holders: &HashMap<&DeviceId, &ClaimKey>,
    ) -> Option<ResourceView> {
        let driver = &entry.driver;
        let device_view = |id: &DeviceId| {
            let claim = holders.get(id);
            let message = driver.reports.get(id).map(|report| report.message.clone());
            DeviceView {
                id: id.label(),
                healthy: driver.is_usable(id),
                health: Some(driver.health(id)),
                message: message.filter(|message| !message.is_empty()),
                numa_nodes: Vec::new(),
                grant: claim.and_then(|claim| self.holds.of(claim).map(|grant| grant.name.clone()).min()),
                claim: claim.map(ToString::to_string),
            }
        };
        let devices: Vec<_> = driver.devices().iter().map(device_view).collect();
        if devices.is_empty() {
            return None;
        }
        Some(ResourceView {
            name: name.to_owned(),
            plugin_type: Dra::TYPE.to_owned(),
            capacity: devices.len(),
            allocatable: devices.iter().filter(|device| device.healthy).count(),
            free: devices.iter().filter(|device| device.healthy && device.claim.is_none()).count(),
            active: driver.is_running,
            expires: entry.wipe.as_ref().map(|wipe| Timestamp::of_deadline(wipe.due)),
            devices,
        })
    }

    pub(super) fn devices(&self) -> BTreeSet<DeviceId> {
        self.drivers.values().flat_map(|entry| entry.driver.devices()).collect()
    }
}

fn wipe_topic(driver: &str) -> String {
    format!("cannot delete the resourceslices of {driver}")
}
