//! Keeps track of each driver, and deletes the slices of one that stays away.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::resource::v1::ResourceSlice;

use super::{Message, Owner, Reminder};
use crate::base::threads::{Cancel, CancelOnDrop, earliest, tell};
use crate::base::timestamp::Timestamp;
use crate::dra::driver::{Driver, Slice};
use crate::dra::{DeviceId, Report, Update};
use crate::kube::{ApiError, ApiPath, Change};
use crate::plugins::dra::Dra;
use crate::plugins::instances::Protocol;
use crate::telemetry::events::Event;
use crate::views::{DeviceView, ResourceView};

#[derive(Default)]
pub struct Entry {
    pub driver: Driver,
    /// Set while it has slices and no connected plugin.
    wipe: Option<Wipe>,
    /// The earliest reminder that is still to come.
    review_at: Option<Instant>,
}

struct Wipe {
    due: Instant,
    /// Dropping it stops the deletions that have not been sent.
    running: Option<CancelOnDrop>,
    attempts: u32,
}

impl Owner {
    pub(super) fn note_slices(&mut self, change: Change<Slice>) {
        let slices = match change {
            Change::Listed(slices) => {
                self.knows_slices = true;
                self.drivers.values_mut().for_each(|entry| entry.driver.slices.clear());
                slices
            }
            Change::Put(slice) => vec![slice],
            Change::Deleted(slice) => {
                self.drivers.get_mut(&slice.driver).map(|entry| entry.driver.slices.remove(&slice.name));
                return self.review(&slice.driver);
            }
            Change::Interrupted(_) => return,
            Change::Resumed => return self.hint_at_retry(),
        };
        for slice in slices {
            self.drivers
                .entry(slice.driver.clone())
                .or_default()
                .driver
                .slices
                .insert(slice.name.clone(), slice);
        }
        self.review_all();
        self.hint_at_retry();
    }

    pub(super) fn review_all(&mut self) {
        self.drivers.keys().cloned().collect::<Vec<_>>().iter().for_each(|name| self.review(name));
    }

    pub(super) fn review(&mut self, name: &str) {
        let (now, is_connected) = (Instant::now(), self.monitor.is_connected(name));
        let Entry { driver, wipe, review_at } = self.drivers.entry(name.to_owned()).or_default();
        let was_running = std::mem::replace(&mut driver.is_running, self.monitor.active(name).is_some());
        driver.has_cluster = self.peers.cluster.is_some();
        if !is_connected {
            driver.reports.clear();
        }
        let stale_at = driver.forget_stale_reports(now);
        let (events, has_other_health) = driver.announce(name);
        events.into_iter().for_each(|event| self.peers.events.emit(event));
        if has_other_health || was_running != driver.is_running {
            let health = driver.is_running.then(|| Arc::new(driver.health_by_device()));
            tell(&self.peers.updates, Update::Driver(name.to_owned(), health));
        }

        if is_connected || driver.slices.is_empty() {
            if wipe.take().is_some_and(|wipe| wipe.attempts > 0) {
                self.peers.cluster.iter().for_each(|cluster| cluster.report(wipe_topic(name), None));
                (!is_connected)
                    .then(|| self.peers.events.emit(Event::ResourceRemoved { resource: name.to_owned() }));
            }
        } else if self.membership.labels().is_err() {
            // They may be those of a kubelet's driver.
            *wipe = None;
        } else {
            wipe.get_or_insert(Wipe {
                due: now + self.peers.config.grace_period,
                running: None,
                attempts: 0,
            });
        }
        if let Some((wipe, cluster)) = wipe.as_mut().zip(self.peers.cluster.clone())
            && wipe.running.is_none()
            && wipe.due <= now
        {
            let (wanted, cancel) = Cancel::pair();
            (wipe.running, wipe.attempts) = (Some(wanted), wipe.attempts.saturating_add(1));
            let slices: Vec<_> =
                driver.slices.values().map(|slice| (slice.name.clone(), slice.uid.clone())).collect();
            let (api, place) = (cluster.api.until(cancel), ApiPath::of::<ResourceSlice>());
            let delete =
                move || slices.iter().try_for_each(|(name, uid)| api.delete(&place.clone().named(name), uid));
            let (inbox, name) = (self.inbox.clone(), name.to_owned());
            self.peers
                .pool
                .run(delete, move |result| tell(&inbox, Message::Wiped(name, ApiError::flatten(result))));
        }

        let wipe_at = wipe.as_ref().filter(|wipe| wipe.running.is_none()).map(|wipe| wipe.due);
        review_at.take_if(|at| *at <= now);
        if let Some(due) = earliest(stale_at, wipe_at).filter(|due| review_at.is_none_or(|at| *due < at)) {
            *review_at = Some(due);
            self.timers.set(due, Reminder::Review(name.to_owned()));
        }
        if !is_connected && driver.slices.is_empty() {
            self.drivers.remove(name);
        }
    }

    /// After a success too there is another attempt, unless the watch shows that the slices are gone.
    pub(super) fn note_wipe(&mut self, name: &str, result: Result<(), ApiError>) {
        let wipe = self.drivers.get_mut(name).and_then(|entry| entry.wipe.as_mut());
        let Some((wipe, cluster)) = wipe.filter(|it| it.running.is_some()).zip(self.peers.cluster.as_ref())
        else {
            return;
        };
        (wipe.running, wipe.due) = (None, Instant::now() + cluster.config.retries.after(wipe.attempts));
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
        let is_unpublished = |driver: &Driver| driver.slices.is_empty() && !driver.reports.is_empty();
        let unpublished =
            self.drivers.iter().filter(|(_, entry)| self.knows_slices && is_unpublished(&entry.driver));
        report.problems.extend(unpublished.map(|(name, _)| {
            format!(
                "the DRA driver {name} has devices, and no resourceslice on this node; give it the daemon's \
                 --node-name, or restart it if the Node was made anew"
            )
        }));
        let claims = self.holds.allocations().chain(self.records.values().map(|record| &record.claim));
        let holders: HashMap<_, _> =
            claims.flat_map(|claim| claim.devices.iter().map(|device| (device, &claim.key))).collect();
        let view = |(name, Entry { driver, wipe, .. }): (&String, &Entry)| {
            let view = |id: DeviceId| DeviceView {
                id: id.label(),
                healthy: driver.is_usable(&id),
                health: Some(driver.health(&id)),
                message: driver.reports.get(&id).map(|it| it.message.clone()).filter(|it| !it.is_empty()),
                numa_nodes: Vec::new(),
                grant: holders
                    .get(&id)
                    .and_then(|claim| self.holds.of(claim).map(|it| it.name.clone()).min()),
                claim: holders.get(&id).map(ToString::to_string),
            };
            let devices: Vec<_> =
                Some(driver.devices()).filter(|it| !it.is_empty())?.into_iter().map(view).collect();
            Some(ResourceView {
                name: name.clone(),
                plugin_type: Dra::TYPE.to_owned(),
                capacity: devices.len(),
                allocatable: devices.iter().filter(|device| device.healthy).count(),
                free: devices.iter().filter(|device| device.healthy && device.claim.is_none()).count(),
                active: driver.is_running,
                expires: wipe.as_ref().map(|wipe| Timestamp::of_deadline(wipe.due)),
                devices,
            })
        };
        Report { drivers: self.drivers.iter().filter_map(view).collect(), ..report }
    }

    pub(super) fn devices(&self) -> BTreeSet<DeviceId> {
        self.drivers.values().flat_map(|entry| entry.driver.devices()).collect()
    }
}

fn wipe_topic(driver: &str) -> String {
    format!("cannot delete the resourceslices of {driver}")
}
