//! The machine's devices: which there are, how they are, and which grant has booked each.
//!
//! Invariant: a device has at most one holder. A resource has a stock while it is known, or while a grant holds
//! one of its devices.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::messages::Question;
use super::shares::{ANY_DRA, Amounts};
use super::stock::{Chooser, Stock, Stocks};
use super::withheld::Withheld;
use crate::base::text::listed;
use crate::dra::{ClassNames, DeviceId, is_class_name, no_driver};
use crate::grants::parts::{DevicePart, HeldDevices};
use crate::grants::record::{Grant, Phase};
use crate::grants::wants::{Want, Wants};
use crate::plugins::devices::{PluginOptions, Resource, no_plugin};
use crate::views::Health;

/// A plugin that is slower to say what it prefers may find those devices taken.
const LONGEST_CHOICE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Supply {
    stocks: Stocks,
    /// By resource, for those that a plugin serves.
    plugins: HashMap<String, PluginOptions>,
    /// For each DRA driver that is running, whether the devices that it has reported on are healthy.
    dra_drivers: HashMap<String, Arc<HashMap<DeviceId, bool>>>,
    classes: ClassNames,
    /// After a change, [`Self::apply_withheld`] must follow.
    pub withheld: Withheld,
    /// By grant, the pairs of resource and ID that are booked for it because they lead to its device files.
    aliases: HashMap<String, Vec<(String, String)>>,
    /// The resources that have lost their plugin or a holder since [`Self::take_unused`].
    maybe_unused: BTreeSet<String>,
}

pub struct ResourceChange {
    pub has_come_or_gone: bool,
    /// The grants that hold its devices. It is `None` unless the devices or their health may have changed.
    pub affected_holders: Option<Vec<String>>,
}

impl Supply {
    pub fn stocks(&self) -> &Stocks {
        &self.stocks
    }

    #[cfg(test)]
    pub fn stock_mut(&mut self, resource: &str) -> &mut Stock {
        self.stocks.entry(resource.to_owned()).or_default()
    }

    pub fn classes(&self) -> &ClassNames {
        &self.classes
    }

    pub fn update_classes(&mut self, classes: ClassNames) {
        self.classes = classes;
    }

    /// The DeviceClass that is to meet `want`. A plugin's resource of that name wins, even while its plugin is away.
    pub fn class_for(&self, name: &str, want: &Want) -> Option<&String> {
        self.classes.resolve(name).filter(|_| want.ids.is_empty() && !self.stocks.contains_key(name))
    }

    /// Those of the wants that are left to device plugins, by resource.
    pub fn for_plugins<'a>(&self, wants: &'a Wants) -> impl Iterator<Item = (&'a String, &'a Want)> {
        wants.devices.iter().filter(|(name, want)| self.class_for(name, want).is_none())
    }

    /// The name under which the devices that a user or a limit has named are counted.
    pub fn counted_name<'a>(&'a self, name: &'a String) -> &'a String {
        self.classes.resolve(name).filter(|_| !self.stocks.contains_key(name)).unwrap_or(name)
    }

    /// What `wants` will count for. Each resource claim and template is taken for one device.
    pub fn amounts_of(&self, wants: &Wants) -> Amounts {
        let mut amounts = Amounts::new();
        let mut of_dra = wants.claims.len() + wants.templates.len();
        for (name, want) in &wants.devices {
            let counted = self.counted_name(name);
            *amounts.entry(counted.clone()).or_default() += want.total();
            of_dra += if is_class_name(counted) { want.total() } else { 0 };
        }
        amounts.extend((of_dra > 0).then(|| (ANY_DRA.to_owned(), of_dra)));
        amounts
    }

    pub fn apply_withheld(&mut self, resource: &str) {
        if let Some(stock) = self.stocks.get_mut(resource) {
            stock.withhold(self.withheld.ids_of(resource));
        }
    }

    /// Whether releases could ever satisfy what `wants` asks of device plugins.
    pub fn could_meet(&self, wants: &Wants) -> bool {
        self.for_plugins(wants).all(|(resource, want)| {
            want.narrowed.is_empty() && self.stocks.get(resource).is_some_and(|stock| stock.could_meet(want))
        })
    }

    /// Whether `wants` has a resource that is known, and whose plugin is away.
    pub fn lacks_a_plugin(&self, wants: &Wants) -> bool {
        let mut stocks = self.for_plugins(wants).filter_map(|(resource, _)| self.stocks.get(resource));
        stocks.any(|stock| !stock.resource().is_some_and(Resource::is_active))
    }

    /// For a resource from before the daemon's start, so that a request is told to start its plugin.
    pub fn expect_resource(&mut self, name: &str) {
        self.stocks.entry(name.to_owned()).or_default();
    }

    pub fn update_resource(
        &mut self,
        name: &str,
        resource: Option<Resource>,
        plugin: Option<PluginOptions>,
    ) -> ResourceChange {
        match plugin {
            Some(options) => self.plugins.insert(name.to_owned(), options),
            None => self.plugins.remove(name),
        };
        let stock = self.stocks.entry(name.to_owned()).or_default();
        // A resource that is inactive from the start has come from the store, and its devices are not known.
        let is_from_store = stock.resource().is_none() && resource.as_ref().is_some_and(|it| !it.is_active());
        let has_come_or_gone = stock.resource().is_some() != resource.is_some() && !is_from_store;
        let has_changed = stock.update(resource) && !is_from_store;
        stock.withhold(self.withheld.ids_of(name));
        let affected_holders = has_changed.then(|| stock.shares().keys().cloned().collect());
        if stock.resource().is_none() && stock.holders().is_empty() {
            self.stocks.remove(name);
        }
        self.maybe_unused.insert(name.to_owned());
        ResourceChange { has_come_or_gone, affected_holders }
    }

    pub fn update_dra_driver(&mut self, name: &str, health: Option<Arc<HashMap<DeviceId, bool>>>) {
        match health {
            Some(health) => self.dra_drivers.insert(name.to_owned(), health),
            None => self.dra_drivers.remove(name),
        };
    }

    /// The resources that have neither a plugin nor a holder, each with the end of its grace period.
    pub fn take_unused(&mut self) -> Vec<(String, Instant)> {
        let unused = |name: String| {
            let stock = self.stocks.get(&name).filter(|stock| stock.holders().is_empty())?;
            Some((name, stock.resource()?.expires_at()?))
        };
        std::mem::take(&mut self.maybe_unused).into_iter().filter_map(unused).collect()
    }

    /// Makes our own choice for `want`, which must be possible without the `promised` devices. It books nothing.
    /// The devices that standing grants `name` are taken last, so that the order of their flags does not matter.
    pub fn choose(
        &mut self,
        resource: &str,
        want: &Want,
        promised: &BTreeSet<String>,
        named: &BTreeSet<String>,
    ) -> (DevicePart, Option<Question>) {
        let stock = self.stocks.entry(resource.to_owned()).or_default();
        let has_preferences =
            self.plugins.get(resource).is_some_and(|it| it.get_preferred_allocation_available);
        let asks_plugin = want.count > 0 && has_preferences;
        let mut spared = promised.clone();
        if want.count > 0 {
            for id in named.iter().filter(|id| stock.is_free(id) && !want.ids.contains(*id)) {
                if spared.len() + want.total() < stock.free() {
                    spared.insert(id.clone());
                }
            }
        }
        let choice = stock.choose(want, &spared, asks_plugin);
        let held = choice.ids.into_iter().map(|id| (id.clone(), stock.numa_nodes(&id))).collect();
        let part = DevicePart { resource: resource.to_owned(), held, ..Default::default() };
        let question = Question { resource: resource.to_owned(), candidates: choice.candidates };
        (part, asks_plugin.then_some(question))
    }

    /// Keeps other choices waiting for a moment, while the plugin says what it prefers for this grant.
    pub fn begin_choice(&mut self, resource: &str, grant: &str, now: Instant) {
        if let Some(stock) = self.stocks.get_mut(resource) {
            stock.chooser = Some(Chooser { grant: grant.to_owned(), until: now + LONGEST_CHOICE });
        }
    }

    /// Returns when the first of the choices ends that `wants` must still wait for.
    pub fn end_slow_choices(&mut self, wants: &Wants, now: Instant) -> Option<Instant> {
        let end = |resource| {
            let chooser = &mut self.stocks.get_mut(resource)?.chooser;
            chooser.take_if(|chooser| chooser.until <= now);
            Some(chooser.as_ref()?.until)
        };
        wants.devices.keys().filter_map(end).min()
    }

    /// Swaps our choice for the `preferred` devices, as far as they are still free. Returns what the grant then holds.
    pub fn settle_choice(
        &mut self,
        grant: &mut Grant,
        resource: &str,
        preferred: Vec<String>,
    ) -> Option<HeldDevices> {
        let name = grant.name.clone();
        let is_standing = grant.standing;
        let stock = self.stocks.get_mut(resource)?;
        let mut chosen = grant.wants.devices.get(resource)?.ids.clone();
        let part = grant.devices_of(resource)?;
        let ours = std::mem::take(&mut part.held);
        for id in ours.keys() {
            stock.give_back(id, &name);
        }
        for id in preferred.into_iter().filter(|id| stock.is_free(id)).chain(ours.keys().cloned()) {
            if chosen.len() < ours.len() {
                chosen.insert(id);
            }
        }
        for id in chosen {
            stock.take(&id, &name, is_standing);
            part.held.insert(id.clone(), stock.numa_nodes(&id));
        }
        stock.chooser.take_if(|chooser| chooser.grant == name);
        Some(part.held.clone())
    }

    /// Returns false if another grant holds one of its devices.
    pub fn book(&mut self, grant: &Grant) -> bool {
        grant.devices().all(|(resource, id)| {
            self.stocks.entry(resource.clone()).or_default().take(id, &grant.name, grant.standing)
        })
    }

    /// Counts the devices of a grant that has become a standing one as out of every request's reach.
    pub fn book_for_good(&mut self, grant: &Grant) {
        for (resource, id) in grant.devices() {
            self.stocks.entry(resource.clone()).or_default().keep(id);
        }
    }

    /// Books IDs for the grant that has their files under other names, so that no request is given them.
    pub fn book_aliases(&mut self, holder: &Grant, resource: &str, ids: &[String]) {
        let Some(stock) = self.stocks.get_mut(resource) else { return };
        for id in ids {
            if stock.take(id, &holder.name, holder.standing) {
                self.aliases.entry(holder.name.clone()).or_default().push((resource.to_owned(), id.clone()));
            }
        }
    }

    /// Call it whenever the grant's files have changed.
    pub fn free_aliases(&mut self, grant: &str) {
        for (resource, id) in self.aliases.remove(grant).unwrap_or_default() {
            if let Some(stock) = self.stocks.get_mut(&resource) {
                stock.give_back(&id, grant);
                self.maybe_unused.insert(resource);
            }
        }
    }

    pub fn unbook(&mut self, grant: &Grant) {
        self.free_aliases(&grant.name);
        for part in grant.device_parts() {
            let Some(stock) = self.stocks.get_mut(&part.resource) else { continue };
            for id in part.held.keys() {
                stock.give_back(id, &grant.name);
            }
            stock.chooser.take_if(|chooser| chooser.grant == grant.name);
            self.maybe_unused.insert(part.resource.clone());
        }
    }

    /// Whether a standing grant has a broken or cordoned device of our choice, and enough others are free to replace all such.
    pub fn has_replacements_for(&self, grant: &Grant) -> bool {
        if !grant.standing || grant.phase != Phase::Held {
            return false;
        }
        let mut has_broken_device = false;
        for part in grant.device_parts() {
            let Some(stock) = self.stocks.get(&part.resource) else { return false };
            let Some(want) = grant.wants.devices.get(&part.resource) else { return false };
            let is_cordoned = |id: &str| self.withheld.cordon_of(&part.resource, id).is_some();
            let is_broken = |id: &&String| stock.health(id) != Health::Healthy || is_cordoned(id);
            let broken: Vec<_> = part.held.keys().filter(is_broken).collect();
            let free = stock.free() + self.healthy_aliases(&grant.name, &part.resource, stock);
            if broken.len() > free || broken.iter().any(|id| want.ids.contains(*id)) {
                return false;
            }
            has_broken_device |= !broken.is_empty();
        }
        has_broken_device
    }

    /// A release frees these too. One may be the new name of a device that was plugged in again.
    fn healthy_aliases(&self, grant: &str, resource: &str, stock: &Stock) -> usize {
        let aliases = self.aliases.get(grant).into_iter().flatten();
        aliases.filter(|(of, id)| of == resource && stock.is_usable(id)).count()
    }

    pub fn health(&self, resource: &str, id: &str) -> Health {
        self.stocks.get(resource).map_or(Health::Unknown, |stock| stock.health(id))
    }

    pub fn dra_health(&self, device: &DeviceId) -> Health {
        Health::of_report(self.dra_drivers.get(&device.driver).and_then(|health| health.get(device).copied()))
    }

    /// The resource, if any, whose plugin is away and has asked for PreStartContainer.
    pub fn absent_starter<'a>(&self, grant: &'a Grant) -> Option<&'a String> {
        let starters = grant.device_parts().filter(|part| part.pre_start);
        starters.map(|part| &part.resource).find(|resource| !self.plugins.contains_key(*resource))
    }

    /// What is wrong with the grant's devices.
    pub fn trouble(&self, grant: &Grant) -> Option<String> {
        self.trouble_with_resources(grant).or_else(|| self.trouble_with_claims(grant))
    }

    fn trouble_with_resources(&self, grant: &Grant) -> Option<String> {
        if let Some(part) = grant.device_parts().find(|part| !self.plugins.contains_key(&part.resource)) {
            return Some(no_plugin(&part.resource));
        }
        let faults = grant.devices().filter_map(|(resource, id)| match self.health(resource, id) {
            Health::Healthy => None,
            Health::Unhealthy => Some(format!("device {id} of {resource} is unhealthy")),
            Health::Missing | Health::Unknown => Some(format!("device {id} of {resource} is missing")),
        });
        Some(listed(faults)).filter(|faults| !faults.is_empty())
    }

    fn trouble_with_claims(&self, grant: &Grant) -> Option<String> {
        if let Some(device) = grant.claim_devices().find(|it| !self.dra_drivers.contains_key(&it.driver)) {
            return Some(no_driver(&device.driver));
        }
        let unhealthy = grant.claim_devices().filter(|device| self.dra_health(device) == Health::Unhealthy);
        let faults =
            unhealthy.map(|device| format!("device {} of {} is unhealthy", device.label(), device.driver));
        Some(listed(faults)).filter(|faults| !faults.is_empty())
    }
}
