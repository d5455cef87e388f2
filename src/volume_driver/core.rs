//! Counts a volume's mounts, and decides which of them still count. No I/O, clock or channel is used here.
//!
//! An engine sends no Unmount after it has crashed, and does not repeat one that the daemon has missed. So a mount is
//! taken at its word only while the process that made it runs, and has had the same daemon to talk to. After that,
//! only a container that has the volume keeps it mounted.
//!
//! The records are stored, so every later release must read them.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::base::text::is_dns_name;
use crate::storage::objects::{Key, Kind};
use crate::workloads::jobs::Process;

/// A grant's name has 63 characters at most.
const MAX_SLUG_LENGTH: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
pub enum Engine {
    /// It gives each mount of each container an ID, and repeats that for `docker cp`.
    Docker,
    /// It counts its containers itself, mounts once for all, and keeps the path until it has unmounted.
    Podman,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The volume's name in the engines.
    pub name: String,
    /// The claim that the option `claim` has named.
    pub alias: Option<Key>,
    pub mounted: Option<Mounted>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mounted {
    pub grant: String,
    pub boot: String,
    /// It is unset until the grant is ready.
    pub path: Option<String>,
    /// By the engine's ID.
    pub mounts: BTreeMap<String, Mount>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub engine: Engine,
    pub count: u32,
    /// Only an Unmount or a reboot ends it, since we would not see who uses it.
    pub is_pinned: bool,
    /// The engine's process. It is unset for a mount from before the daemon's start.
    #[serde(skip)]
    pub maker: Option<Process>,
    /// Until then it counts in any case, since its container may have yet to start.
    #[serde(skip)]
    pub grace_ends: Option<Instant>,
}

impl Record {
    pub fn new(name: String) -> Self {
        Self { name, alias: None, mounted: None }
    }

    /// An empty record is not stored.
    pub fn is_empty(&self) -> bool {
        self.alias.is_none() && self.mounted.is_none()
    }

    pub fn to_stored(&self) -> serde_json::Result<Option<String>> {
        (!self.is_empty()).then(|| serde_json::to_string(self)).transpose()
    }

    pub fn claim(&self) -> Key {
        self.alias.clone().unwrap_or_else(|| own_claim(&self.name))
    }

    pub fn path(&self) -> Option<String> {
        self.mounted.as_ref()?.path.clone()
    }
}

impl Mounted {
    pub fn add(&mut self, id: String, mut mount: Mount) {
        let is_repeat =
            |old: &&Mount| old.engine == Engine::Docker && old.maker.is_some() && old.maker == mount.maker;
        if let Some(old) = self.mounts.get(&id).filter(is_repeat) {
            mount.count = old.count.saturating_add(1);
        }
        self.mounts.insert(id, mount);
    }

    pub fn subtract(&mut self, id: &str) {
        match self.mounts.get_mut(id) {
            Some(mount) if mount.count > 1 => mount.count -= 1,
            _ => drop(self.mounts.remove(id)),
        }
    }

    /// Forgets Docker's mounts that no longer count. Podman's stay, since it must first forget the path.
    pub fn drop_lapsed(&mut self, now: Instant, is_running: impl Fn(Process) -> bool) {
        self.mounts.retain(|_, mount| mount.engine == Engine::Podman || mount.counts(now, &is_running));
    }

    pub fn drop_podmans(&mut self) {
        self.mounts.retain(|_, mount| mount.engine != Engine::Podman);
    }

    pub fn is_podmans(&self) -> bool {
        self.mounts.values().any(|mount| mount.engine == Engine::Podman)
    }

    pub fn has_mount_that_counts(&self, now: Instant, is_running: impl Fn(Process) -> bool) -> bool {
        self.mounts.values().any(|mount| mount.counts(now, &is_running))
    }
}

impl Mount {
    fn counts(&self, now: Instant, is_running: impl Fn(Process) -> bool) -> bool {
        self.is_pinned || self.grace_ends.is_some_and(|end| now < end) || self.maker.is_some_and(is_running)
    }
}

/// The claim of a volume that has no alias. A name that no claim can have, such as Compose's `app_data`, gets a
/// digest added, so that no two volumes share a claim.
pub fn own_claim(volume: &str) -> Key {
    if is_dns_name(volume) {
        return Key::new(Kind::Claim, "", volume);
    }
    let digest = hex::encode(&Sha256::digest(volume)[..5]);
    Key::new(Kind::Claim, "", &format!("{}-{digest}", slug(volume)))
}

/// Returns lower-case letters and digits with `-` between them.
pub fn slug(name: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
    let slug: String = name.chars().map(plain).take(MAX_SLUG_LENGTH).collect();
    Some(slug.trim_matches('-')).filter(|slug| !slug.is_empty()).unwrap_or("volume").to_owned()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

    /// `+a` mounts the ID a, and `-a` unmounts it. The ID p is Podman's. `crash` replaces the engine's process, and
    /// `wait` lets the grace period pass. Returns the IDs that are left, and whether any counts.
    fn after(steps: &str) -> (String, bool) {
        let grace = Duration::from_secs(30);
        let mut now = Instant::now();
        let mut process = Process::new(1, 1);
        let mut mounted =
            Mounted { grant: "g".into(), boot: "b".into(), path: None, mounts: BTreeMap::new() };
        for step in steps.split(' ') {
            match step.split_at(1) {
                ("+", id) => {
                    let engine = if id == "p" { Engine::Podman } else { Engine::Docker };
                    let mount = Mount {
                        engine,
                        count: 1,
                        is_pinned: id == "x",
                        maker: Some(process),
                        grace_ends: Some(now + grace),
                    };
                    mounted.add(id.to_owned(), mount);
                }
                ("-", id) => mounted.subtract(id),
                _ if step == "crash" => process.pid += 1,
                _ => now += grace,
            }
        }
        mounted.drop_lapsed(now, |maker| maker == process);
        (
            mounted.mounts.keys().cloned().collect(),
            mounted.has_mount_that_counts(now, |maker| maker == process),
        )
    }

    #[test]
    fn histories_of_one_volume() {
        let cases = [
            ("+a +b -a wait", "b", true),
            ("+a -a -a -b", "", false),
            ("+a +a -a wait", "a", true),
            ("+a crash +a -a", "", false),
            ("+a crash", "a", true),
            ("+a crash wait", "", false),
            ("+a +b crash +a wait", "a", true),
            ("+p +p -p", "", false),
            ("+p crash wait", "p", false),
            ("+x crash wait", "x", true),
        ];
        for (steps, ids, counts) in cases {
            assert_eq!(after(steps), (ids.to_owned(), counts), "{steps}");
        }
    }

    #[test]
    fn the_names_of_claims_never_change() {
        assert_eq!(["data", "app_data"].map(|name| own_claim(name).name), ["data", "app-data-140887afae"]);
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(1000))]

        #[test]
        fn each_volume_has_a_valid_claim_of_its_own(one in "[aA_./é-]{0,3}", other in "[aA_./é-]{0,60}") {
            prop_assert!(own_claim(&other).check().is_ok());
            prop_assert_eq!(own_claim(&one) == own_claim(&other), one == other);
        }
    }
}
