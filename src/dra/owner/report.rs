//! What clients are told about the drivers and their devices.

use std::collections::HashMap;

use super::Owner;
use super::drivers::DriverEntry;
use crate::base::timestamp::Timestamp;
use crate::dra::{ClaimKey, DeviceId, Report};
use crate::plugins::dra::Dra;
use crate::plugins::instances::Protocol;
use crate::views::{DeviceView, ResourceView};

impl Owner {
    pub(super) fn report(&self) -> Report {
        let mut report = Report::default();
        for record in self.records.values().filter(|record| !record.prepared.is_empty()) {
            for driver in record.prepared.keys().map(String::as_str).chain(["<any>"]) {
                *report.claims_in_use.entry(driver.to_owned()).or_default() += 1;
            }
        }
        let allocated = self.claims.iter().map(|(key, claim)| (key, &*claim.devices));
        let claims = allocated.chain(self.records.iter().map(|(key, record)| (key, &*record.claim.devices)));
        let holders: HashMap<_, _> =
            claims.flat_map(|(key, devices)| devices.iter().map(move |device| (device, key))).collect();
        for (name, entry) in &self.drivers {
            if self.feeds.slices.progress.is_synced()
                && !entry.driver.has_slices()
                && !entry.driver.reports.is_empty()
            {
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
        let devices: Vec<_> = driver.devices(name).iter().map(device_view).collect();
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
            expires: entry.wipe_due().map(Timestamp::of_deadline),
            devices,
        })
    }
}
