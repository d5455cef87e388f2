//! Keeps track of each driver, and deletes the slices of a driver that has had no plugin for the grace period.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::resource::v1::ResourceSlice;

use super::{Message, Owner, Reminder};
use crate::base::threads::{Cancel, CancelOnDrop, earliest, tell};
use crate::dra::Update;
use crate::dra::driver::{Driver, Slice};
use crate::kube::{ApiError, ApiPath};
use crate::telemetry::events::Event;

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

impl DriverEntry {
    pub fn wipe_due(&self) -> Option<Instant> {
        self.wipe.as_ref().map(|wipe| wipe.due)
    }
}

impl Owner {
    pub(super) fn replace_local_slices(&mut self, slices: impl Iterator<Item = Slice>) {
        for entry in self.drivers.values_mut() {
            entry.driver.clear_slices();
        }
        for slice in slices {
            self.drivers.entry(slice.driver.clone()).or_default().driver.put_slice(slice);
        }
        let with_uuids = self.drivers.iter().filter(|(_, entry)| entry.driver.has_uuids());
        let names = with_uuids.map(|(name, _)| name.clone()).collect();
        tell(&self.peers.updates, Update::DriversWithUuids(names));
        self.review_all();
    }

    /// `slice` is unset if the slice of this name is gone, or is not this node's.
    pub(super) fn set_local_slice(&mut self, name: &str, slice: Option<Slice>) {
        let mut drivers = self.drivers.iter_mut();
        let earlier =
            drivers.find_map(|(driver, entry)| entry.driver.remove_slice(name).then(|| driver.clone()));
        let current = slice.as_ref().map(|slice| slice.driver.clone());
        if let Some(slice) = slice {
            self.drivers.entry(slice.driver.clone()).or_default().driver.put_slice(slice);
        }
        for driver in BTreeSet::from_iter(earlier.into_iter().chain(current)) {
            self.review(&driver);
        }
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
        let has_other_health = self.announce_changes(name, &mut entry.driver);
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
        if is_connected || entry.driver.has_slices() {
            self.drivers.insert(name.to_owned(), entry);
        }
        if has_other_health {
            let reports = self.drivers.values().flat_map(|entry| &entry.driver.reports);
            let unhealthy = reports.filter(|(_, report)| !report.healthy).map(|(id, _)| id.clone());
            self.allocator.set_unhealthy(unhealthy.collect());
        }
    }

    /// Notes whether the driver is running, emits the events for its changes, and tells the grants about them.
    /// Returns whether the health of any device has changed.
    fn announce_changes(&self, name: &str, driver: &mut Driver) -> bool {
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
        if let Some(uuids) = driver.take_changed_uuids(name) {
            tell(&self.peers.updates, Update::Uuids(name.to_owned(), uuids));
        }
        has_health_changed
    }

    /// Schedules a wipe if the driver has slices and no connected plugin, and otherwise ends the wipe.
    fn plan_wipe(&self, name: &str, entry: &mut DriverEntry, is_connected: bool, now: Instant) {
        if is_connected || !entry.driver.has_slices() {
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
            entry.driver.slices().map(|slice| (slice.name.clone(), slice.uid.clone())).collect();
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
}

fn wipe_topic(driver: &str) -> String {
    format!("cannot delete the resourceslices of {driver}")
}
