//! What clients are told about the drivers, the classes and their devices.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use k8s_openapi::api::resource::v1::{DeviceAttribute, DeviceTaint};
use serde_json::Value;

use super::Owner;
use crate::base::text::clipped;
use crate::base::timestamp::Timestamp;
use crate::dra::eviction::evicts;
use crate::dra::{DeviceId, Report};
use crate::kube::now;
use crate::plugins::dra::Dra;
use crate::plugins::instances::Protocol;
use crate::views::{DeviceView, Health, HolderView, ResourceView, TaintView};

/// The `type` of a class among the resources.
const CLASS: &str = "DeviceClass";

type Holders = HashMap<DeviceId, Vec<HolderView>>;

impl Owner {
    /// Its drivers have only their totals.
    pub(super) fn report(&mut self) -> Report {
        let mut report = Report::default();
        for record in self.records.values().filter(|record| !record.prepared.is_empty()) {
            for driver in record.prepared.keys().map(String::as_str).chain(["<any>"]) {
                *report.claims_in_use.entry(driver.to_owned()).or_default() += 1;
            }
        }
        let holders = self.holders();
        for (name, devices) in self.devices_by_driver() {
            let has_reports = self.drivers.get(&name).is_some_and(|entry| !entry.driver.reports.is_empty());
            if !devices.is_empty() {
                report.drivers.push(self.driver_totals(&name, &devices, &holders));
                report.problems.extend(self.lack_of_class(&name));
            } else if has_reports && self.feeds.slices.progress.is_synced() {
                report.problems.push(format!(
                    "the DRA driver {name} has devices, and no resourceslice on this node; give it the daemon's \
                     --node-name, or restart it if the Node was made anew"
                ));
            }
        }
        report.problems.extend(self.evictions());
        report
    }

    fn lack_of_class(&mut self, driver: &str) -> Option<String> {
        let is_offered = self.allocator.offered().any(|id| id.driver == driver);
        let is_lacking =
            is_offered && self.feeds.classes.progress.is_synced() && !self.allocator.has_class_for(driver);
        is_lacking.then(|| {
            format!(
                "no deviceclass selects a device of the DRA driver {driver}, so none can be asked for; apply the \
                 classes from the driver's chart"
            )
        })
    }

    /// Returns the driver of this name or else the class, with its devices. Without a name it returns all drivers.
    pub(super) fn describe(&mut self, name: Option<&str>) -> Vec<ResourceView> {
        let holders = self.holders();
        let mut views = Vec::new();
        for (driver, devices) in self.devices_by_driver() {
            if !devices.is_empty() && name.is_none_or(|name| name == driver) {
                let totals = self.driver_totals(&driver, &devices, &holders);
                views.push(ResourceView { devices: self.device_views(&devices, &holders), ..totals });
            }
        }
        if views.is_empty() {
            views.extend(name.and_then(|name| self.class_view(name, &holders)));
        }
        views
    }

    fn class_view(&mut self, name: &str, holders: &Holders) -> Option<ResourceView> {
        let class = self.feeds.class_names.resolve(name)?;
        let devices = BTreeSet::from_iter(self.allocator.offered_in(class));
        let is_served = |id: &DeviceId| self.drivers.get(&id.driver).is_some_and(|it| it.driver.is_running);
        Some(ResourceView {
            plugin_type: CLASS.to_owned(),
            active: devices.iter().any(is_served),
            devices: self.device_views(&devices, holders),
            ..self.totals(name, &devices, holders)
        })
    }

    /// Each driver has the devices of its slices on this node, and those that this node can reach over a network.
    fn devices_by_driver(&mut self) -> BTreeMap<String, BTreeSet<DeviceId>> {
        let local = self.drivers.iter().map(|(name, entry)| (name.clone(), entry.driver.devices(name)));
        let mut all: BTreeMap<_, _> = local.collect();
        for id in self.allocator.offered() {
            if let Some(devices) = all.get_mut(&id.driver).filter(|devices| !devices.contains(id)) {
                devices.insert(id.clone());
            }
        }
        all
    }

    fn holders(&self) -> Holders {
        let allocated = self.claims.iter().map(|(key, claim)| (key, &*claim.devices, &*claim.administered));
        let prepared = self.claims.only_prepared().map(|claim| (&claim.key, &*claim.devices, &[][..]));
        let mut holders = Holders::new();
        for (key, devices, administered) in allocated.chain(prepared) {
            let grants = BTreeSet::from_iter(self.holds.of(key).map(|grant| &grant.name));
            for device in BTreeSet::from_iter(devices) {
                holders.entry(device.clone()).or_default().push(HolderView {
                    claim: key.to_string(),
                    grants: grants.iter().copied().cloned().collect(),
                    admin_access: administered.contains(device),
                });
            }
        }
        holders
    }

    fn is_usable(&self, id: &DeviceId) -> bool {
        self.drivers.get(&id.driver).is_some_and(|entry| entry.driver.is_usable(id))
    }

    fn totals(&mut self, name: &str, devices: &BTreeSet<DeviceId>, holders: &Holders) -> ResourceView {
        let mut usable = Vec::from_iter(devices.iter().filter(|id| self.is_usable(id)));
        usable.retain(|id| !self.allocator.is_tainted(id));
        let is_free =
            |id: &&DeviceId| holders.get(id).into_iter().flatten().all(|holder| holder.admin_access);
        let is_withheld = |id: &&DeviceId| self.allocator.withholding(id).is_some();
        let (withheld, free): (Vec<_>, Vec<_>) =
            usable.iter().copied().filter(is_free).partition(is_withheld);
        ResourceView {
            name: name.to_owned(),
            plugin_type: Dra::TYPE.to_owned(),
            capacity: devices.len(),
            allocatable: usable.len(),
            free: free.len(),
            withheld: withheld.len(),
            active: false,
            expires: None,
            devices: Vec::new(),
        }
    }

    fn driver_totals(&mut self, name: &str, devices: &BTreeSet<DeviceId>, holders: &Holders) -> ResourceView {
        let totals = self.totals(name, devices, holders);
        let entry = self.drivers.get(name);
        ResourceView {
            active: entry.is_some_and(|entry| entry.driver.is_running),
            expires: entry.and_then(|entry| entry.wipe_due()).map(Timestamp::of_deadline),
            ..totals
        }
    }

    fn device_views(&mut self, devices: &BTreeSet<DeviceId>, holders: &Holders) -> Vec<DeviceView> {
        devices.iter().map(|id| self.device_view(id, holders.get(id).cloned().unwrap_or_default())).collect()
    }

    fn device_view(&mut self, id: &DeviceId, mut holders: Vec<HolderView>) -> DeviceView {
        holders.sort_by(|a, b| a.claim.cmp(&b.claim));
        let first = holders.iter().find(|holder| !holder.admin_access);
        let driver = self.drivers.get(&id.driver).map(|entry| &entry.driver);
        let message = driver.and_then(|driver| driver.reports.get(id)).map(|report| report.message.clone());
        let published = self.allocator.published(id).unwrap_or_default();
        let attributes = published.attributes.into_iter().flatten();
        let capacity = published.capacity.into_iter().flatten();
        let taint_view = |DeviceTaint { key, value, effect, .. }| TaintView { key, value, effect };
        DeviceView {
            id: id.label(),
            healthy: self.is_usable(id),
            numa_nodes: Vec::new(),
            grant: first.and_then(|holder| holder.grants.first().cloned()),
            health: Some(driver.map_or(Health::Unknown, |driver| driver.health(id))),
            message: message.filter(|message| !message.is_empty()),
            claim: first.map(|holder| holder.claim.clone()),
            driver: Some(id.driver.clone()),
            attributes: attributes.map(|(name, attribute)| (name, plain_value(&attribute))).collect(),
            capacity: capacity.map(|(name, capacity)| (name, capacity.value.0)).collect(),
            taints: self.allocator.taints(id).into_iter().map(taint_view).collect(),
            holders,
            ..DeviceView::default()
        }
    }

    /// A line for each grant that has a device with a NoExecute taint which it does not tolerate.
    fn evictions(&mut self) -> BTreeSet<String> {
        let now = now();
        let mut lines = BTreeSet::new();
        for (key, claim) in self.claims.iter() {
            for result in &claim.own_results {
                let id = DeviceId::of(result);
                let tolerations = result.tolerations.as_deref().unwrap_or_default();
                let mut taints = self.allocator.taints(&id).into_iter();
                let Some(taint) = taints.find(|taint| evicts(taint, tolerations, &now)) else { continue };
                lines.extend(self.holds.of(key).map(|grant| {
                    format!(
                        "grant {}: device {} of {} has the NoExecute taint {}; release the grant, or remove the taint",
                        grant.name,
                        id.label(),
                        id.driver,
                        clipped(&taint.key)
                    )
                }));
            }
        }
        lines
    }
}

/// An attribute is an object with one field, which is named after the value's type.
fn plain_value(attribute: &DeviceAttribute) -> Value {
    let fields = serde_json::to_value(attribute).unwrap_or_default();
    fields.as_object().and_then(|fields| fields.values().next()).cloned().unwrap_or_default()
}
