//! Keeps each user's account in line with their grants, and says what the history is to have of a grant.

use std::time::Duration;

use super::Core;
use super::entry::{Entry, Purpose};
use super::messages::Effect;
use super::shares::{Amounts, Charge};
use crate::grants::record::{Asker, Phase};
use crate::storage::objects::Key;
use crate::store::history::HistoryRow;
use crate::views::{DeviceName, Ending, HoldView};

/// After a power cut, a job is charged for all but at most this much of its time.
const CHECKPOINT_PERIOD: Duration = Duration::from_secs(60);
const MAX_DEVICES_IN_THE_HISTORY: usize = 256;

impl Core {
    /// Call it whenever the grant's record has changed.
    pub(super) fn charge_as_recorded(&mut self, name: &str) {
        let Some(Entry { grant, .. }) = self.grants.get(name) else { return };
        let is_use = grant.phase != Phase::Acquiring && grant.hold.is_none();
        self.charge(name, grant.amounts(), is_use);
    }

    /// A standing grant belongs to the machine, and counts for nobody.
    pub(super) fn charge(&mut self, name: &str, amounts: Amounts, is_use: bool) {
        let Some(entry) = self.grants.get_mut(name) else { return };
        let new = if entry.grant.standing { Charge::default() } else { Charge { amounts, is_use } };
        if new == entry.charge {
            return;
        }
        self.shares.replace(entry.grant.user.uid, &entry.charge, &new, self.now.steady);
        if std::mem::replace(&mut entry.charge, new).is_use {
            self.checkpoint_due = self.now.steady;
        }
    }

    /// Has the recent use stored after each release, and now and then while anyone holds something. The latter also
    /// shows the next daemon how long this one has run.
    pub(super) fn checkpoint_if_due(&mut self) {
        if self.checkpoint_due <= self.now.steady {
            self.checkpoint_due = self.now.steady + CHECKPOINT_PERIOD;
            self.effects.push(Effect::StoreRecentUse(self.shares.recent_use(self.now)));
        }
    }

    /// The grants that are not in the history yet.
    pub fn current_holds(&self) -> Vec<HistoryRow> {
        let handed_out = self.grants.iter().filter(|entry| entry.grant.phase != Phase::Acquiring);
        let hold = |entry: &Entry| entry.grant.hold.clone().unwrap_or_else(|| entry.hold());
        handed_out.map(|entry| HistoryRow { id: entry.grant.id, hold: hold(entry) }).collect()
    }
}

impl Entry {
    /// What the history would have of it, but for its end.
    pub fn hold(&self) -> HoldView {
        let grant = &self.grant;
        let of_plugins = grant.devices().map(|(resource, id)| (resource, id.clone()));
        let of_drivers = grant.claim_devices().map(|device| (&device.driver, device.label()));
        let freed = self.freed.iter().map(|device| (&device.resource, device.id.clone()));
        let mut hold = HoldView {
            number: None,
            name: grant.name.clone(),
            user: grant.user.name.clone(),
            uid: grant.user.uid,
            devices: Vec::new(),
            counts: Amounts::new(),
            volume_claims: grant.wants.volumes.claims().into_iter().map(Key::label).collect(),
            waited_seconds: grant.timing.waited.as_millis() as f64 / 1000.0,
            since: grant.acquired,
            until: None,
            ending: None,
        };
        for (resource, id) in of_plugins.chain(of_drivers).chain(freed) {
            *hold.counts.entry(resource.clone()).or_default() += 1;
            if hold.devices.len() < MAX_DEVICES_IN_THE_HISTORY {
                hold.devices.push(DeviceName { resource: resource.clone(), id });
            }
        }
        hold
    }

    /// How it ends, given that its task in flight releases it.
    pub fn ending(&self, boot: &str) -> Ending {
        let grant = &self.grant;
        let is_killed =
            matches!(self.purpose(), Some(Purpose::Release(_, how)) if how.force) && self.is_in_use();
        let ends_by_itself = grant.command.is_some() || grant.asker == Asker::Runtime;
        match grant.ending {
            _ if self.time_is_up() => Ending::TimeLimit,
            None | Some(Ending::Released) if is_killed => Ending::Killed,
            Some(earlier) => earlier,
            None if grant.boot != boot && (ends_by_itself || grant.asker == Asker::VolumeDriver) => {
                Ending::Reboot
            }
            None if ends_by_itself && !self.is_in_use() => Ending::Finished,
            None => Ending::Released,
        }
    }
}
