//! Which grant has each device file, and whether another may have it too. No I/O, clock or channel is used here.
//!
//! A giver that lists one path under several IDs means the file to be shared, as it does for replicas. A held
//! file is *contested* if a second grant reaches it in any other way: through another giver, another path, or
//! an ID that has replaced the holder's ID.
//!
//! A contested file is a conflict if it leaves either grant with fewer files of its own than it has devices. So
//! a control file is no conflict, because each holder also gets a file of its own.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;

use super::learned::Learned;
use super::{Giver, GrantFiles, Holding, SoleFile};
use crate::plugins::devices::Resource;
use crate::workloads::jobs::DeviceNumber;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{} is held by the grant {holder}, which has it {through}", path.display())]
pub struct Conflict {
    /// The giver of the holding that is refused.
    pub giver: Giver,
    /// The file, as that giver names it.
    path: PathBuf,
    pub holder: String,
    pub holder_id: u64,
    through: String,
}

/// The grants that have a device, by the giver and the path through which they have it.
type Holders = HashMap<(Giver, PathBuf), BTreeSet<u64>>;

#[derive(Default)]
pub struct Holdings {
    grants: HashMap<u64, GrantFiles>,
    holders: HashMap<DeviceNumber, Holders>,
    /// For each resource, the grants with an ID that it no longer lists.
    unlisted: HashMap<Giver, BTreeSet<u64>>,
    learned: HashMap<Giver, Learned>,
}

impl Holdings {
    pub fn knowing(learned: impl Iterator<Item = (Giver, Learned)>) -> Self {
        Self { learned: learned.collect(), ..Self::default() }
    }

    pub fn learned(&self) -> impl Iterator<Item = (&Giver, &Learned)> {
        self.learned.iter()
    }

    pub fn of(&self, grant: u64) -> &[Holding] {
        self.grants.get(&grant).map_or(&[], |files| &files.holdings)
    }

    pub fn held_numbers(&self) -> impl Iterator<Item = DeviceNumber> {
        self.holders.keys().copied()
    }

    /// Those that no other grant has.
    pub fn sole_files_of(&self, grant: u64) -> Vec<SoleFile> {
        let files = self.of(grant).iter().flat_map(|Holding { giver, files, .. }| {
            let paths = files.iter().map(|file| file.path.as_path());
            self.learned.get(giver).map(|learned| learned.sole_files(giver, paths)).unwrap_or_default()
        });
        files.map(|file| self.with_holders(file)).filter(|file| file.holders.len() == 1).collect()
    }

    pub fn with_holders(&self, file: SoleFile) -> SoleFile {
        let ways = self.holders.get(&file.number).into_iter().flat_map(HashMap::values);
        SoleFile { holders: ways.flatten().copied().collect(), ..file }
    }

    pub fn note_resource(&mut self, name: String, list: Option<Resource>) {
        let giver = Giver::Resource(name);
        let Some(list) = list else {
            self.learned.remove(&giver);
            self.unlisted.remove(&giver);
            return;
        };
        let learned = self.learned.entry(giver.clone()).or_default();
        if list.is_active() {
            learned.note_list(list);
            let is_unlisted = |holding: &Holding| holding.giver == giver && !learned.lists_all(&holding.ids);
            let unlisted = self.grants.values().filter(|grant| grant.holdings.iter().any(is_unlisted));
            let unlisted = unlisted.map(|grant| grant.id).collect();
            self.unlisted.insert(giver, unlisted);
        }
    }

    pub fn note_uuids(&mut self, driver: Giver, uuids: BTreeMap<String, String>) {
        self.learned.entry(driver).or_default().note_uuids(uuids);
    }

    /// Learns from a holding, and returns whether it has shown anything new.
    pub fn learn(&mut self, holding: &Holding) -> bool {
        // A volume's device is managed only while it is held.
        let is_volume = matches!(holding.giver, Giver::Volume(_));
        is_volume || self.learned.entry(holding.giver.clone()).or_default().note_holding(holding)
    }

    /// Replaces the grant's files, whatever others hold.
    pub fn insert(&mut self, grant: GrantFiles) {
        self.remove(grant.id);
        for holding in &grant.holdings {
            for file in &holding.files {
                let way = (holding.giver.clone(), file.path.clone());
                self.holders.entry(file.number).or_default().entry(way).or_default().insert(grant.id);
            }
            if self.learned.get(&holding.giver).is_some_and(|learned| !learned.lists_all(&holding.ids)) {
                self.unlisted.entry(holding.giver.clone()).or_default().insert(grant.id);
            }
        }
        self.grants.insert(grant.id, grant);
    }

    pub fn remove(&mut self, id: u64) -> Option<GrantFiles> {
        let grant = self.grants.remove(&id)?;
        for holding in &grant.holdings {
            if let Some(grants) = self.unlisted.get_mut(&holding.giver) {
                grants.remove(&id);
            }
            for file in &holding.files {
                let Some(holders) = self.holders.get_mut(&file.number) else { continue };
                holders.retain(|_, grants| {
                    grants.remove(&id);
                    !grants.is_empty()
                });
                if holders.is_empty() {
                    self.holders.remove(&file.number);
                }
            }
        }
        Some(grant)
    }

    /// Why the grant with this ID cannot have the `wanted` files.
    pub fn conflict(&self, id: u64, wanted: &Holding) -> Option<Conflict> {
        let mut rivals: BTreeSet<u64> = self.unlisted.get(&wanted.giver).cloned().unwrap_or_default();
        for file in &wanted.files {
            let ways = self.holders.get(&file.number).into_iter().flatten();
            let other_ways = ways.filter(|((giver, path), _)| (giver, path) != (&wanted.giver, &file.path));
            rivals.extend(other_ways.flat_map(|(_, grants)| grants));
        }
        rivals.remove(&id);
        rivals.into_iter().filter_map(|rival| self.grants.get(&rival)).find_map(|rival| {
            rival.holdings.iter().find_map(|held| {
                Some(Conflict {
                    path: self.contested_path(wanted, held, rival.id)?,
                    giver: wanted.giver.clone(),
                    holder: rival.name.clone(),
                    holder_id: rival.id,
                    through: match &held.giver {
                        Giver::Resource(name) => format!("as a device of {name}"),
                        Giver::DraDriver(name) => format!("from the DRA driver {name}"),
                        Giver::Volume(name) => format!("as the pv {name}"),
                    },
                })
            })
        })
    }

    /// Returns a file of `wanted` that the two holdings cannot both have.
    fn contested_path(&self, wanted: &Holding, held: &Holding, holder: u64) -> Option<PathBuf> {
        let is_same_giver = wanted.giver == held.giver;
        let is_listed = self.unlisted.get(&held.giver).is_none_or(|grants| !grants.contains(&holder));
        // Only a device plugin's IDs can be two names of one device. Other givers decide for themselves what is shared.
        if is_same_giver && !matches!(held.giver, Giver::Resource(_)) {
            return None;
        }
        let held_numbers: HashSet<_> = held.files.iter().map(|file| file.number).collect();
        let held_paths: HashSet<_> = held.files.iter().map(|file| &file.path).collect();
        let is_meant_to_be_shared = |path| is_same_giver && is_listed && held_paths.contains(path);
        let contested: HashMap<_, _> = (wanted.files.iter())
            .filter(|file| held_numbers.contains(&file.number) && !is_meant_to_be_shared(&file.path))
            .map(|file| (file.number, &file.path))
            .collect();
        [wanted, held].into_iter().find_map(|side| {
            let exclusive: BTreeSet<_> = match self.learned.get(&side.giver) {
                Some(learned) => learned.exclusive_files(side).iter().map(|file| file.number).collect(),
                None => side.files.iter().map(|file| file.number).collect(),
            };
            let lost: Vec<_> = exclusive.iter().filter_map(|number| contested.get(number)).collect();
            let is_left_short = exclusive.len() - lost.len() < side.ids.len().min(exclusive.len());
            lost.first().filter(|_| is_left_short).map(|path| path.to_path_buf())
        })
    }
}
