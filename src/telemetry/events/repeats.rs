//! Keeps an event that comes again and again from flooding the log.
//!
//! Invariant: the events that are held back are summarized at the end of their period, in order. So the last
//! line in the log about a plugin or a device describes its true state.

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};
use std::time::{Duration, Instant};

use super::Event;

const PERIOD: Duration = Duration::from_secs(60);
/// How many events of one kind are logged before the rest are held back.
const BURST: u32 = 5;
/// Once this many kinds are being counted, further events of one type share a kind, whatever they are about.
const MAX_KINDS: usize = 256;

type Kind = (Discriminant<Event>, String);

#[derive(Default)]
struct Tally {
    logged: u32,
    held_back: u32,
    /// The latest event that was held back, with its position in the order of arrival.
    latest: Option<(u64, Event)>,
}

#[derive(Default)]
pub struct Repeats {
    tallies: HashMap<Kind, Tally>,
    arrivals: u64,
    period_ends: Option<Instant>,
}

impl Repeats {
    /// Returns whether to log the event now.
    pub fn admit(&mut self, event: &Event, now: Instant) -> bool {
        let Some(topic) = topic(event) else { return true };
        let mut kind = (discriminant(event), topic);
        if self.tallies.len() >= MAX_KINDS && !self.tallies.contains_key(&kind) {
            kind = (discriminant(event), String::new());
        }
        self.period_ends.get_or_insert(now + PERIOD);
        self.arrivals += 1;
        let would_overtake =
            self.tallies.iter().any(|((_, topic), tally)| *topic == kind.1 && tally.latest.is_some());
        let tally = self.tallies.entry(kind).or_default();
        if tally.logged < BURST && !would_overtake {
            tally.logged += 1;
            return true;
        }
        tally.held_back = tally.held_back.saturating_add(1);
        tally.latest = Some((self.arrivals, event.clone()));
        false
    }

    /// Unset while nothing is being counted, so that an idle daemon sleeps.
    pub fn period_ends(&self) -> Option<Instant> {
        self.period_ends
    }

    /// Returns the latest event of each kind that was held back, and how many were. Such a kind gets no
    /// new burst until it has been quiet for a whole period.
    pub fn end_period(&mut self, now: Instant) -> Vec<(Event, u32)> {
        let mut summaries = Vec::new();
        self.tallies.retain(|_, tally| {
            let count = std::mem::take(&mut tally.held_back);
            if let Some((arrival, event)) = tally.latest.take() {
                summaries.push((arrival, event, count));
            }
            count > 0
        });
        self.period_ends = (!self.tallies.is_empty()).then(|| now + PERIOD);
        summaries.sort_by_key(|(arrival, ..)| *arrival);
        summaries.into_iter().map(|(_, event, count)| (event, count)).collect()
    }
}

/// Returns what two events of one type must share to count as repeats, or `None` if the event is always logged.
fn topic(event: &Event) -> Option<String> {
    match event {
        // Prefer the name to the endpoint, because a plugin that keeps crashing may take a new endpoint each time.
        Event::PluginRegistered(plugin)
        | Event::PluginDeregistered(plugin)
        | Event::PluginRecovered(plugin)
        | Event::PluginFailed { plugin, .. }
        | Event::PluginUnavailable { plugin, .. } => {
            Some(if plugin.name.is_empty() { &plugin.endpoint } else { &plugin.name }.clone())
        }
        Event::ResourceChanged { resource, .. } | Event::ResourceRemoved { resource } => {
            Some(resource.clone())
        }
        Event::DeviceHealthChanged { resource, device, .. }
        | Event::DeviceHealthUnknown { resource, device } => Some(format!("{resource} {device}")),
        Event::ClusterUnavailable { .. } | Event::ClusterRecovered => Some("the cluster".to_owned()),
        // Use the error and not the grant's name, because `nodeplug run` makes up a new name each time.
        Event::GrantFailed { error, .. } | Event::DaemonDegraded { error } => Some(error.clone()),
        // Use the error and not the container, because a container that keeps restarting may have a new ID each
        // time.
        Event::ContainerRefused { error, .. } => Some(error.clone()),
        Event::GrantDegraded { grant, .. } | Event::GrantRecovered(grant) => Some(grant.name.clone()),
        Event::HookFailed { name, .. } | Event::HookRecovered { name } => Some(name.clone()),
        // Use the error, because one driver's fault may fail a thousand volume claims.
        Event::ClaimFailed { error, .. }
        | Event::VolumeFailed { error, .. }
        | Event::SnapshotFailed { error, .. } => Some(error.clone()),
        // A script may ask again and again.
        Event::GrantRefused { user, error, .. } => Some(format!("{user} {error}")),
        Event::DeviceUsedWithoutGrant(outsider) => Some(outsider.path.clone()),
        Event::DaemonStarted { .. }
        | Event::DeviceCordoned { .. }
        | Event::DeviceUncordoned { .. }
        | Event::GrantRequested(_)
        | Event::GrantExpiring { .. }
        | Event::GrantExpired(_)
        | Event::VolumeBound { .. }
        | Event::ClaimResized { .. }
        | Event::ClaimDeleted { .. }
        | Event::VolumeProvisioned { .. }
        | Event::VolumeDeleted { .. }
        | Event::SnapshotReady { .. }
        | Event::SnapshotDeleted { .. }
        | Event::FlagsReloaded { .. }
        | Event::ReloadFailed { .. }
        | Event::GrantAcquired(_)
        | Event::GrantReleased(_)
        | Event::EventsMissed { .. } => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn health(device: usize, healthy: bool) -> Event {
        Event::DeviceHealthChanged { resource: "gpu".into(), device: device.to_string(), healthy }
    }

    fn logged(repeats: &mut Repeats, events: impl IntoIterator<Item = Event>) -> usize {
        events.into_iter().filter(|event| repeats.admit(event, Instant::now())).count()
    }

    #[test]
    fn a_flapping_device_gets_a_burst_and_then_a_line_in_each_period() {
        let mut repeats = Repeats::default();
        let now = Instant::now();
        let flaps = |device, count| (0..count).map(move |turn| health(device, turn % 2 == 1));
        assert_eq!(logged(&mut repeats, flaps(1, 100).chain(flaps(0, 7)).chain(flaps(2, 2))), 5 + 5 + 2);
        assert_eq!(repeats.end_period(now), [(health(1, true), 95), (health(0, false), 2)]);

        assert_eq!(logged(&mut repeats, flaps(1, 3).chain(flaps(2, 5))), 5);
        assert_eq!(repeats.end_period(now), [(health(1, false), 3)]);
        assert_eq!(repeats.period_ends(), Some(now + PERIOD));
        assert_eq!((repeats.end_period(now), repeats.period_ends()), (vec![], None));
        assert_eq!(logged(&mut repeats, flaps(1, 100)), 5);
    }

    #[test]
    fn nothing_overtakes_what_is_held_back_about_the_same_thing() {
        let mut repeats = Repeats::default();
        let changed = Event::ResourceChanged { resource: "gpu".into(), capacity: 1, allocatable: 0 };
        let removed = Event::ResourceRemoved { resource: "gpu".into() };
        assert_eq!(logged(&mut repeats, vec![changed.clone(); 6].into_iter().chain([removed.clone()])), 5);
        assert_eq!(repeats.end_period(Instant::now()), [(changed, 1), (removed, 1)]);
    }

    #[test]
    fn ever_new_names_do_not_get_round_it() {
        let mut repeats = Repeats::default();
        assert_eq!(logged(&mut repeats, (0..10_000).map(|device| health(device, false))), MAX_KINDS + 5);
        assert_eq!(repeats.tallies.len(), MAX_KINDS + 1);
    }
}
