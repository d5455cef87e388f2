//! The devices that no request is given for now: those that root has cordoned, and those that an outsider uses.
//!
//! An *outsider* is a process that has a managed device open, and no grant for it. A grant that holds a withheld
//! device keeps it.

use std::collections::{BTreeMap, BTreeSet};

use super::Core;
use super::messages::Effect;
use crate::dra::{self, DeviceId};
use crate::plugins::devices::physical_id;
use crate::telemetry::events::Event;
use crate::views::{CordonView, DeviceName, OutsiderView};
use crate::workloads::jobs::DeviceNumber;

#[derive(Clone, Debug, PartialEq)]
pub struct Outsider {
    pub view: OutsiderView,
    pub number: DeviceNumber,
}

impl Outsider {
    pub fn is_same_use(&self, other: &Self) -> bool {
        self.view.pid == other.view.pid && self.number == other.number
    }
}

#[derive(Clone, Default)]
pub struct Withheld {
    cordons: BTreeMap<DeviceName, CordonView>,
    outsiders: Vec<Outsider>,
}

impl Withheld {
    pub fn cordons(&self) -> impl Iterator<Item = &CordonView> {
        self.cordons.values()
    }

    pub fn outsiders(&self) -> &[Outsider] {
        &self.outsiders
    }

    /// A cordon on a physical device covers its replicas.
    pub fn cordon_of(&self, resource: &str, id: &str) -> Option<&CordonView> {
        let find =
            |id: &str| self.cordons.get(&DeviceName { resource: resource.to_owned(), id: id.to_owned() });
        if self.cordons.is_empty() { None } else { find(id).or_else(|| find(physical_id(id))) }
    }

    pub fn outsiders_of(&self, resource: &str, id: &str) -> impl Iterator<Item = &OutsiderView> {
        let views = self.outsiders.iter().map(|outsider| &outsider.view);
        views.filter(move |view| view.resource == resource && view.id.as_deref() == Some(id))
    }

    pub fn has(&self, resource: &str, id: &str) -> bool {
        self.cordon_of(resource, id).is_some() || self.outsiders_of(resource, id).next().is_some()
    }

    /// Why the device is withheld, as the end of a sentence that begins with "it is".
    pub fn reason(&self, resource: &str, id: &str) -> Option<String> {
        match self.cordon_of(resource, id) {
            Some(CordonView { reason, .. }) if reason.is_empty() => Some("cordoned".to_owned()),
            Some(CordonView { reason, .. }) => Some(format!("cordoned ({reason})")),
            None => {
                Some(format!("used without a grant by {}", self.outsiders_of(resource, id).next()?.process()))
            }
        }
    }

    /// For each withheld device its resource or driver, its ID, and the kind of reason.
    fn all(&self) -> impl Iterator<Item = (&String, &String, &'static str)> {
        let views = self.outsiders.iter().map(|outsider| &outsider.view);
        let used = views.filter_map(|view| Some((&view.resource, view.id.as_ref()?, "used without a grant")));
        used.chain(self.cordons.keys().map(|device| (&device.resource, &device.id, "cordoned")))
    }

    pub fn ids_of(&self, resource: &str) -> BTreeSet<String> {
        self.all().filter(|(of, ..)| *of == resource).map(|(_, id, _)| id.clone()).collect()
    }

    fn of_dra_drivers(&self) -> dra::Withheld {
        let devices =
            self.all().filter(|(driver, ..)| is_driver(driver)).filter_map(|(driver, label, why)| {
                // A pool's name may have slashes, and a device's name has none.
                let (pool, device) = label.rsplit_once('/')?;
                Some((
                    DeviceId { driver: driver.clone(), pool: pool.to_owned(), device: device.to_owned() },
                    why,
                ))
            });
        devices.collect()
    }
}

/// A plugin's resource has a slash in its name, and a DRA driver has none.
fn is_driver(name: &str) -> bool {
    !name.contains('/')
}

impl Core {
    pub fn withheld(&self) -> &Withheld {
        &self.supply.withheld
    }

    pub fn take_up_cordon(&mut self, cordon: CordonView) {
        let resource = cordon.device.resource.clone();
        self.supply.withheld.cordons.insert(cordon.device.clone(), cordon);
        self.review_withheld(&resource);
    }

    pub(super) fn cordon(&mut self, cordon: CordonView) {
        let CordonView { device: DeviceName { resource, id }, reason, .. } = cordon.clone();
        self.effects.push(Effect::Emit(Event::DeviceCordoned {
            resource: resource.clone(),
            device: id,
            reason,
        }));
        self.take_up_cordon(cordon);
        // An idle standing grant gets another device for it.
        for name in self.grants.names_where(|entry| entry.grant.standing && entry.has_devices_of(&resource)) {
            self.advance(&name);
        }
    }

    pub(super) fn uncordon(&mut self, device: DeviceName) {
        if self.supply.withheld.cordons.remove(&device).is_some() {
            self.review_withheld(&device.resource);
            self.effects
                .push(Effect::Emit(Event::DeviceUncordoned { resource: device.resource, device: device.id }));
        }
    }

    pub(super) fn add_outsiders(&mut self, found: Vec<Outsider>) {
        for outsider in found {
            if !self.supply.withheld.outsiders.contains(&outsider) {
                // An earlier look may not have known which device the file belongs to.
                self.supply
                    .withheld
                    .outsiders
                    .retain(|known| known.view.id.is_some() || !known.is_same_use(&outsider));
                self.supply.withheld.outsiders.push(outsider.clone());
                self.review_withheld(&outsider.view.resource);
                self.effects.push(Effect::Emit(Event::DeviceUsedWithoutGrant(outsider.view)));
            }
        }
    }

    pub(super) fn remove_outsiders(&mut self, gone: &[Outsider]) {
        self.supply.withheld.outsiders.retain(|outsider| !gone.contains(outsider));
        for resource in BTreeSet::from_iter(gone.iter().map(|outsider| &outsider.view.resource)) {
            self.review_withheld(resource);
        }
    }

    fn review_withheld(&mut self, resource: &str) {
        if is_driver(resource) {
            self.effects.push(Effect::WithholdFromClaims(self.supply.withheld.of_dra_drivers()));
            self.queue.retry_what_needs_drivers(self.now.steady);
        } else {
            self.supply.apply_withheld(resource);
        }
    }
}
