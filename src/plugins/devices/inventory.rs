//! The resources of this machine, and the events that a change to one calls for. No I/O or clock is used here.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::DevicePlugin;
use super::list::{Device, DeviceList};
use crate::base::timestamp::Timestamp;
use crate::plugins::instances::Protocol;
use crate::telemetry::events::{Event, MAX_DEVICE_EVENTS};
use crate::views::{DeviceView, ResourceView};

#[derive(Clone)]
pub struct Resource {
    pub name: String,
    list: Arc<DeviceList>,
    /// Set while no plugin serves the resource. All its devices then count as unhealthy.
    expires_at: Option<Instant>,
}

impl Resource {
    pub fn is_active(&self) -> bool {
        self.expires_at.is_none()
    }

    /// The end of its grace period, if no plugin serves it.
    pub fn expires_at(&self) -> Option<Instant> {
        self.expires_at
    }

    pub fn capacity(&self) -> usize {
        self.list.devices().len()
    }

    pub fn allocatable(&self) -> usize {
        if self.is_active() { self.list.healthy() } else { 0 }
    }

    /// Each device, and whether it counts as healthy.
    pub fn devices(&self) -> impl Iterator<Item = (&Device, bool)> {
        self.list.devices().iter().map(|device| (device, device.healthy && self.is_active()))
    }

    /// The devices as their plugin last listed them, sorted by ID.
    pub fn list(&self) -> &[Device] {
        self.list.devices()
    }

    /// A device, and its position in the list.
    pub fn find(&self, id: &str) -> Option<(usize, &Device)> {
        let position = self.list().binary_search_by(|device| device.id.as_str().cmp(id)).ok()?;
        Some((position, &self.list()[position]))
    }

    /// Whether both share one list and are both active or both inactive. Two lists that are only equal count as
    /// different.
    pub fn has_same_devices(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.list, &other.list) && self.is_active() == other.is_active()
    }

    /// `holders` maps the ID of each held device to the name of its grant.
    pub fn view(
        &self,
        holders: &BTreeMap<String, String>,
        is_withheld: impl Fn(&str) -> bool,
    ) -> ResourceView {
        let view = |(device, healthy): (&Device, bool)| DeviceView {
            id: device.id.clone(),
            healthy,
            numa_nodes: device.numa_nodes.clone(),
            grant: holders.get(&device.id).cloned(),
            ..DeviceView::default()
        };
        ResourceView { devices: self.devices().map(view).collect(), ..self.totals(holders, is_withheld) }
    }

    /// A view without the devices.
    pub fn totals(
        &self,
        holders: &BTreeMap<String, String>,
        is_withheld: impl Fn(&str) -> bool,
    ) -> ResourceView {
        let idle =
            || self.devices().filter(|(device, healthy)| *healthy && !holders.contains_key(&device.id));
        let withheld = idle().filter(|(device, _)| is_withheld(&device.id)).count();
        ResourceView {
            name: self.name.clone(),
            plugin_type: DevicePlugin::TYPE.to_owned(),
            capacity: self.capacity(),
            allocatable: self.allocatable(),
            free: idle().count() - withheld,
            withheld,
            active: self.is_active(),
            expires: self.expires_at.filter(|_| holders.is_empty()).map(Timestamp::of_deadline),
            devices: Vec::new(),
        }
    }

    /// Returns the events for what differs from `before`. A new device counts as a change only if it is unhealthy.
    fn changes_since(&self, before: Option<&Self>) -> Vec<Event> {
        let mut earlier = before.into_iter().flat_map(Self::devices).peekable();
        let changed = self.devices().filter(|(device, healthy)| {
            // Both lists are sorted by ID, so one pass over the earlier list is enough.
            while earlier.next_if(|(old, _)| old.id < device.id).is_some() {}
            let same_device = earlier.peek().filter(|(old, _)| old.id == device.id);
            let was_healthy = same_device.is_none_or(|(_, was_healthy)| *was_healthy);
            *healthy != was_healthy
        });
        let announce = |(device, healthy): (&Device, bool)| Event::DeviceHealthChanged {
            resource: self.name.clone(),
            device: device.id.clone(),
            healthy,
        };
        let mut events: Vec<_> = changed.take(MAX_DEVICE_EVENTS).map(announce).collect();
        let capacity = self.capacity();
        let allocatable = self.allocatable();
        if before.is_none_or(|before| (before.capacity(), before.allocatable()) != (capacity, allocatable)) {
            events.push(Event::ResourceChanged { resource: self.name.clone(), capacity, allocatable });
        }
        events
    }
}

#[derive(Default)]
pub struct Inventory(BTreeMap<String, Resource>);

impl Inventory {
    pub fn resources(&self) -> Vec<Resource> {
        self.0.values().cloned().collect()
    }

    pub fn get(&self, name: &str) -> Option<&Resource> {
        self.0.get(name)
    }

    /// Adds an inactive resource whose devices are not known.
    pub fn remember(&mut self, name: &str, expires_at: Instant) {
        let resource = Resource { name: name.to_owned(), list: Arc::default(), expires_at: Some(expires_at) };
        self.0.entry(name.to_owned()).or_insert(resource);
    }

    /// Makes `list` the resource's devices.
    pub fn offer(&mut self, name: &str, list: &Arc<DeviceList>) -> Vec<Event> {
        if self.0.get(name).is_some_and(|known| known.is_active() && Arc::ptr_eq(&known.list, list)) {
            return Vec::new();
        }
        self.replace(Resource { name: name.to_owned(), list: list.clone(), expires_at: None })
    }

    /// Starts the grace period. Returns `None` if the resource is unknown or already in it.
    pub fn withdraw(&mut self, name: &str, expires_at: Instant) -> Option<Vec<Event>> {
        let active = self.0.get(name).filter(|known| known.is_active())?.clone();
        Some(self.replace(Resource { expires_at: Some(expires_at), ..active }))
    }

    /// Forgets the resource if its grace period is over.
    pub fn expire(&mut self, name: &str, now: Instant) -> Option<Event> {
        if now < self.0.get(name)?.expires_at? {
            return None;
        }
        self.0.remove(name).map(|resource| Event::ResourceRemoved { resource: resource.name })
    }

    fn replace(&mut self, resource: Resource) -> Vec<Event> {
        let events = resource.changes_since(self.0.get(&resource.name));
        self.0.insert(resource.name.clone(), resource);
        events
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// One device for each letter. Capitals are unhealthy.
    fn list(letters: &str) -> Arc<DeviceList> {
        let device = |c: char| Device {
            id: c.to_lowercase().to_string(),
            healthy: c.is_lowercase(),
            numa_nodes: Vec::new(),
        };
        Arc::new(DeviceList::new(letters.chars().map(device).collect()))
    }

    impl Resource {
        pub fn without_plugin(expires_at: Instant) -> Self {
            Self { expires_at: Some(expires_at), ..Self::of_letters("") }
        }

        pub fn of_ids(ids: impl Iterator<Item = String>) -> Self {
            let devices = ids.map(|id| Device { id, healthy: true, numa_nodes: Vec::new() });
            Self { list: Arc::new(DeviceList::new(devices.collect())), ..Self::of_letters("") }
        }

        pub fn of_letters(letters: &str) -> Self {
            Self { name: "r".to_owned(), list: list(letters), expires_at: None }
        }
    }

    fn summary(events: Vec<Event>) -> String {
        let word = |event| match event {
            Event::DeviceHealthChanged { device, healthy: true, .. } => device,
            Event::DeviceHealthChanged { device, healthy: false, .. } => device.to_uppercase(),
            Event::ResourceChanged { capacity, allocatable, .. } => format!("{allocatable}/{capacity}"),
            other => panic!("unexpected {other:?}"),
        };
        events.into_iter().map(word).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_new_list_announces_what_changed() {
        let cases = [
            ("ab", "ab", ""),
            ("ab", "aB", "B 1/2"),
            ("Ab", "aB", "a B"),
            ("Ac", "bcD", "D 2/3"),
            ("aB", "B", "0/1"),
        ];
        for (before, after, want) in cases {
            let mut inventory = Inventory::default();
            inventory.offer("r", &list(before));
            assert_eq!(summary(inventory.offer("r", &list(after))), want, "{before} to {after}");
        }
    }

    #[test]
    fn a_returning_plugin_ends_the_grace_period() {
        let [first, second] = [1, 2].map(|minutes| Instant::now() + Duration::from_secs(60 * minutes));
        let mut inventory = Inventory::default();
        assert_eq!(summary(inventory.offer("r", &list("aB"))), "B 1/2");
        assert_eq!(inventory.withdraw("r", first).map(summary).as_deref(), Some("A 0/2"));
        assert_eq!(inventory.withdraw("r", second), None);
        assert_eq!(summary(inventory.offer("r", &list("aB"))), "a 1/2");
        assert_eq!(inventory.expire("r", first), None);
        inventory.withdraw("r", second);
        assert_eq!(inventory.expire("r", first), None);
        assert_eq!(inventory.expire("r", second), Some(Event::ResourceRemoved { resource: "r".to_owned() }));
        assert!(inventory.resources().is_empty());
    }
}
