//! The resource claims that hold devices or have this node's marks. It tells the allocator what each holds.
//!
//! Invariants:
//! - An answer to one of our own requests counts at once, and no older event of the watch undoes it.
//! - A device stays held while it is prepared here, and while a write that allocates it may still take effect.

use std::collections::{HashMap, HashSet};

use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;

use super::progress::{FreshList, Progress, Verdict};
use super::watched::{KnownClaim, WatchedClaim};
use crate::dra::allocation::Allocator;
use crate::dra::marks::PresentMarks;
use crate::dra::{ClaimKey, DeviceId, Reserved};
use crate::kube::Change;

#[derive(Default)]
pub struct KnownClaims {
    pub progress: Progress,
    claims: HashMap<ClaimKey, KnownClaim>,
    /// The versions of our own answers that the watch has not reached.
    ahead: HashMap<ClaimKey, u64>,
    /// For each allocation whose outcome is unknown, the version that it was written against.
    doubts: HashMap<ClaimKey, u64>,
    /// Their devices are in use even if someone has deleted the resource claim by force.
    prepared: HashMap<ClaimKey, Reserved>,
    unconfirmed: Option<Unconfirmed>,
    has_freed_devices: bool,
}

/// An allocation of ours that another allocator may have overtaken.
struct Unconfirmed {
    claims: HashSet<ClaimKey>,
    /// Pairs of a driver and a pool. Devices compete only within a pool, whether for themselves or for counters.
    pools: HashSet<(String, String)>,
    is_contested: bool,
}

impl KnownClaims {
    pub fn get(&self, key: &ClaimKey) -> Option<&KnownClaim> {
        self.claims.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&ClaimKey, &KnownClaim)> {
        self.claims.iter()
    }

    /// The prepared resource claims whose allocation has gone from the server.
    pub fn only_prepared(&self) -> impl Iterator<Item = &Reserved> {
        self.prepared.values().filter(|claim| !self.is_allocated(claim))
    }

    /// Returns another resource claim that uses one of the `devices` here, with that device. It does so if it is
    /// prepared, or if `is_reserved` says that a grant is about to have it prepared.
    pub fn rival(
        &self,
        key: &ClaimKey,
        devices: &[DeviceId],
        is_reserved: impl Fn(&ClaimKey, &PresentMarks) -> bool,
    ) -> Option<(ClaimKey, DeviceId)> {
        // It keeps what it has, whatever has been written since.
        if self.prepared.contains_key(key) {
            return None;
        }
        let prepared = self.prepared.values().map(|claim| (&claim.key, &*claim.devices));
        let reserved = self.claims.iter().filter(|(other, known)| {
            *other != key && known.marks.as_ref().is_some_and(|marks| is_reserved(other, marks))
        });
        prepared.chain(reserved.map(|(other, known)| (other, &*known.devices))).find_map(|(rival, used)| {
            let administered = self.claims.get(rival).map_or(&[][..], |known| &known.administered);
            let device = used.iter().find(|id| devices.contains(id) && !administered.contains(id))?;
            Some((rival.clone(), device.clone()))
        })
    }

    /// Whether a holding has ended or changed since the last call.
    pub fn take_freed(&mut self) -> bool {
        std::mem::take(&mut self.has_freed_devices)
    }

    pub fn take_change(&mut self, change: Change<WatchedClaim>, allocator: &mut Allocator) {
        if !self.progress.take_change(&change) {
            return;
        }
        match change {
            Change::Listed(claims) => self.replace(claims, allocator),
            Change::Put(claim) if !self.is_overtaken(&claim) => self.put(claim, allocator),
            Change::Deleted(claim) if !self.is_overtaken(&claim) => self.remove(&claim.key, allocator),
            _ => {}
        }
        self.ahead.retain(|_, version| *version > self.progress.version());
    }

    pub fn take_list(&mut self, list: FreshList<WatchedClaim>, allocator: &mut Allocator) -> Verdict {
        let verdict = self.progress.take_list(&list);
        if verdict == Verdict::Apply {
            self.replace(list.items, allocator);
        }
        verdict
    }

    /// Takes the answer to one of our own requests.
    pub fn take_answer(&mut self, claim: WatchedClaim, allocator: &mut Allocator) {
        let is_shown = (1..=self.progress.version()).contains(&claim.kept.version);
        if !is_shown && !self.is_overtaken(&claim) {
            self.ahead.insert(claim.key.clone(), claim.kept.version);
            self.put(claim, allocator);
        }
    }

    /// We have deleted the resource claim, which we have last seen at `version`.
    pub fn take_deletion(&mut self, key: &ClaimKey, version: u64, allocator: &mut Allocator) {
        if self.claims.get(key).is_some_and(|known| known.version <= version) {
            self.remove(key, allocator);
        }
    }

    /// Holds the devices until a later version than `version` shows what has become of the write.
    pub fn take_doubt(
        &mut self,
        key: &ClaimKey,
        version: u64,
        results: &[DeviceRequestAllocationResult],
        allocator: &mut Allocator,
    ) {
        if self.claims.get(key).is_some_and(|known| known.version <= version) {
            self.doubts.insert(key.clone(), version);
            allocator.set_holding(&doubtful_holder(key), &key.to_string(), results);
        }
    }

    pub fn set_prepared(&mut self, key: &ClaimKey, claim: Option<&Reserved>, allocator: &mut Allocator) {
        if self.prepared.get(key) == claim {
            return;
        }
        if self.prepared.remove(key).is_some_and(|earlier| !self.is_allocated(&earlier)) {
            allocator.remove_holding(&prepared_holder(key));
            self.has_freed_devices = true;
        }
        self.prepared.extend(claim.map(|claim| (key.clone(), claim.clone())));
        self.hold_if_only_prepared(key, allocator);
    }

    /// From here on, notes whether anyone else is allocated devices from the pools of these.
    pub fn begin_allocation(&mut self, claims: HashSet<ClaimKey>, devices: impl Iterator<Item = DeviceId>) {
        let pools = devices.map(|device| (device.driver, device.pool)).collect();
        self.unconfirmed = Some(Unconfirmed { claims, pools, is_contested: false });
    }

    /// Returns whether anyone else was.
    pub fn end_allocation(&mut self) -> bool {
        self.unconfirmed.take().is_some_and(|allocation| allocation.is_contested)
    }

    fn is_overtaken(&self, claim: &WatchedClaim) -> bool {
        self.ahead.get(&claim.key).is_some_and(|ahead| (1..=*ahead).contains(&claim.kept.version))
    }

    fn replace(&mut self, claims: Vec<WatchedClaim>, allocator: &mut Allocator) {
        self.ahead.clear();
        let listed: HashSet<_> = claims.iter().map(|claim| &claim.key).collect();
        let gone: Vec<_> = self.claims.keys().filter(|key| !listed.contains(key)).cloned().collect();
        for key in gone {
            self.remove(&key, allocator);
        }
        for claim in claims {
            self.put(claim, allocator);
        }
    }

    fn put(&mut self, WatchedClaim { key, kept, results, title }: WatchedClaim, allocator: &mut Allocator) {
        if self.doubts.get(&key).is_some_and(|version| *version < kept.version) {
            self.end_doubt(&key, allocator);
        }
        let earlier = self.claims.remove(&key);
        if !earlier.as_ref().is_some_and(|it| it.uid == kept.uid && it.devices == kept.devices) {
            self.end_holding(earlier, allocator);
            self.note_rival(&key, &kept.devices);
        }
        if !results.is_empty() {
            allocator.set_holding(&kept.uid, &title, &results);
        }
        if !kept.devices.is_empty() || kept.marks.is_some() {
            self.claims.insert(key.clone(), kept);
        }
        self.hold_if_only_prepared(&key, allocator);
    }

    fn remove(&mut self, key: &ClaimKey, allocator: &mut Allocator) {
        self.end_doubt(key, allocator);
        let earlier = self.claims.remove(key);
        self.end_holding(earlier, allocator);
        self.hold_if_only_prepared(key, allocator);
    }

    fn end_holding(&mut self, claim: Option<KnownClaim>, allocator: &mut Allocator) {
        if let Some(claim) = claim.filter(|claim| !claim.devices.is_empty()) {
            allocator.remove_holding(&claim.uid);
            self.has_freed_devices = true;
        }
    }

    fn end_doubt(&mut self, key: &ClaimKey, allocator: &mut Allocator) {
        if self.doubts.remove(key).is_some() {
            allocator.remove_holding(&doubtful_holder(key));
            self.has_freed_devices = true;
        }
    }

    fn note_rival(&mut self, key: &ClaimKey, devices: &[DeviceId]) {
        if let Some(ours) = self.unconfirmed.as_mut().filter(|ours| !ours.claims.contains(key)) {
            let is_shared = |id: &DeviceId| ours.pools.contains(&(id.driver.clone(), id.pool.clone()));
            ours.is_contested |= devices.iter().any(is_shared);
        }
    }

    fn is_allocated(&self, claim: &Reserved) -> bool {
        self.claims.get(&claim.key).is_some_and(|it| *it.uid == claim.uid && *it.devices == claim.devices)
    }

    /// A record does not say how much of a shared device it has, so it then holds the whole device.
    fn hold_if_only_prepared(&self, key: &ClaimKey, allocator: &mut Allocator) {
        let Some(claim) = self.prepared.get(key) else { return };
        if self.is_allocated(claim) {
            return allocator.remove_holding(&prepared_holder(key));
        }
        let results = claim.devices.iter().cloned().map(|DeviceId { driver, pool, device }| {
            DeviceRequestAllocationResult { driver, pool, device, ..Default::default() }
        });
        allocator.set_holding(&prepared_holder(key), &key.to_string(), &Vec::from_iter(results));
    }
}

fn doubtful_holder(key: &ClaimKey) -> String {
    format!("doubtful {key}")
}

fn prepared_holder(key: &ClaimKey) -> String {
    format!("prepared {key}")
}
