//! What the allocator can say about devices without allocating any.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::resource::v1::{Device, DeviceRequestAllocationResult, DeviceTaint};

use super::Allocator;
use crate::dra::allocation::DeviceId;
use crate::dra::allocation::devices::holdings::Holdings;
use crate::dra::allocation::devices::taints::repels;
use crate::dra::allocation::spec::Claim;
use crate::dra::objects::ResourceClaim;

impl Allocator {
    /// The devices that this node can reach.
    pub fn offered(&mut self) -> impl Iterator<Item = &DeviceId> {
        self.update_inventory();
        self.inventory.offered.iter().map(|number| &*self.inventory.entry(number).device.id)
    }

    /// Those of them that the class selects.
    pub fn offered_in(&mut self, class: &str) -> Vec<DeviceId> {
        self.update_inventory();
        let Self { inventory, classes, verdicts, .. } = self;
        verdicts.restart_count();
        let Some(Ok(rules)) = classes.get(class).map(|class| &class.spec) else { return Vec::new() };
        let is_selected = |number: &u32| {
            rules.selectors.iter().all(|selector| verdicts.selects(selector, *number, inventory) == Ok(true))
        };
        let selected = inventory.offered.iter().filter(is_selected);
        selected.map(|number| DeviceId::clone(&inventory.entry(number).device.id)).collect()
    }

    /// Whether any class selects a device of the driver.
    pub fn has_class_for(&mut self, driver: &str) -> bool {
        self.update_inventory();
        let Self { inventory, classes, verdicts, .. } = self;
        let is_of_driver = |number: &u32| inventory.entry(*number).device.id.driver == driver;
        classes.values().filter_map(|class| class.spec.as_ref().ok()).any(|rules| {
            verdicts.restart_count();
            inventory.offered.iter().filter(is_of_driver).any(|number| {
                rules
                    .selectors
                    .iter()
                    .all(|selector| verdicts.selects(selector, number, inventory) == Ok(true))
            })
        })
    }

    /// Whether a taint keeps the device from a request without tolerations.
    pub fn is_tainted(&mut self, id: &DeviceId) -> bool {
        self.taints(id).iter().any(|taint| repels(taint, &[]))
    }

    /// Returns `None` unless a complete pool has the device.
    pub fn published(&mut self, id: &DeviceId) -> Option<Device> {
        self.update_inventory();
        Some(self.inventory.entry(self.inventory.number_of(id)?).device.published())
    }

    /// The device's own taints, and those that DeviceTaintRules give it.
    pub fn taints(&mut self, id: &DeviceId) -> Vec<DeviceTaint> {
        self.update_inventory();
        let Self { inventory, classes, rules, verdicts, .. } = self;
        verdicts.restart_count();
        let Some(number) = inventory.number_of(id) else { return Vec::new() };
        let rules = rules.values().filter(|rule| rule.applies_to(number, inventory, classes, verdicts));
        inventory.entry(number).device.taints.iter().chain(rules.map(|rule| rule.taint())).cloned().collect()
    }

    /// Whether the resource claims could be met if nothing but the `held` devices were taken.
    pub fn could_meet_beside(
        &mut self,
        claims: &[ResourceClaim],
        held: &[DeviceRequestAllocationResult],
    ) -> bool {
        let Ok::<Vec<_>, _>(claims) = claims.iter().map(Claim::read).collect() else { return false };
        let (mut study, _) = self.study();
        let mut holdings = Holdings::default();
        holdings.set("", "", held, study.inventory);
        study.could_meet(&claims, &holdings)
    }

    /// Why the device is kept from requests, if it is.
    pub fn withholding(&self, id: &DeviceId) -> Option<&'static str> {
        self.unusable.withheld.get(id).copied()
    }

    /// How many of the devices each class selects. A class that selects none is left out.
    pub fn count_by_class(&mut self, devices: &BTreeSet<DeviceId>) -> BTreeMap<String, usize> {
        self.update_inventory();
        let Self { inventory, classes, verdicts, .. } = self;
        let numbers: Vec<_> = devices.iter().filter_map(|id| inventory.number_of(id)).collect();
        let mut counts = BTreeMap::new();
        for (name, class) in classes.iter() {
            let Ok(rules) = &class.spec else { continue };
            verdicts.restart_count();
            let is_selected = |number: &&u32| {
                rules
                    .selectors
                    .iter()
                    .all(|selector| verdicts.selects(selector, **number, inventory) == Ok(true))
            };
            let count = numbers.iter().filter(is_selected).count();
            counts.extend((count > 0).then(|| (name.clone(), count)));
        }
        counts
    }
}
