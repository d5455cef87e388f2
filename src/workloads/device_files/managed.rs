//! Works out which devices are managed, including those that no grant has held yet. It looks at the host's files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::learned::Learned;
use super::numbers::{NULL, PTMX, RANDOM, TTY, URANDOM};
use super::{Giver, SoleFile, nvidia};
use crate::workloads::cdi::Catalog;
use crate::workloads::jobs::{DeviceNumber, Filter, Rights};

/// An ID of at least this length is matched with the CDI devices of any vendor. A shorter ID, such as `0`, may
/// by chance also be the name of another vendor's CDI device.
const SHORTEST_UNAMBIGUOUS_ID: usize = 8;

/// The files of one giver.
#[derive(Default)]
pub struct Managed {
    files: BTreeSet<PathBuf>,
    /// The files that may have siblings that we do not know. A sibling is a device with the same major number.
    with_siblings: BTreeSet<PathBuf>,
}

impl Managed {
    pub fn find(giver: &Giver, learned: &Learned, catalog: &Catalog) -> Self {
        let mut files: BTreeSet<_> = learned.files().map(|(path, _)| path.to_owned()).collect();
        files.extend(gpus_in_slices(learned).into_values());
        let unseen = learned.last_unseen();
        let mut ids: BTreeMap<&str, Knowledge> =
            unseen.iter().flatten().map(|id| (*id, Knowledge::None)).collect();

        for (kind, name, nodes) in catalog.device_nodes() {
            let is_ours = learned.cdi_kinds.contains(kind) || *giver == Giver::Resource(kind.to_owned());
            let id = ids.get_mut(name).filter(|_| is_ours || name.len() >= SHORTEST_UNAMBIGUOUS_ID);
            if is_ours || id.is_some() {
                files.extend(nodes.iter().map(|node| node.on_host().into()));
            }
            if let Some(knowledge) = id {
                *knowledge = Knowledge::AllFiles;
            }
        }
        let gpus = if ids.keys().any(|id| nvidia::uuid_of(id).is_some()) {
            nvidia::gpu_files()
        } else {
            BTreeMap::new()
        };
        for (id, knowledge) in ids.iter_mut().filter(|(_, knowledge)| **knowledge == Knowledge::None) {
            if let Some(file) = gpus.get(*id) {
                files.insert(file.clone());
                *knowledge = Knowledge::AllFiles;
            } else if let Some(file) = learned.guesses(id).find(|path| DeviceNumber::at(path).is_some()) {
                files.insert(file);
                *knowledge = Knowledge::NamedFile;
            }
        }

        let least = unseen
            .as_ref()
            .map_or(Knowledge::None, |_| ids.into_values().min().unwrap_or(Knowledge::AllFiles));
        let has_unknown_siblings = |is_named: bool| match least {
            Knowledge::None => true,
            Knowledge::NamedFile => !is_named,
            Knowledge::AllFiles => false,
        };
        // Leave out the control files, or `/dev/nvidia-uvm` would get `/dev/nvidia-uvm-tools` denied as its sibling.
        let with_siblings = learned
            .files()
            .filter(|(path, is_named)| has_unknown_siblings(*is_named) && !nvidia::is_shared_file(path));
        Self { files, with_siblings: with_siblings.map(|(path, _)| path.to_owned()).collect() }
    }

    /// Denies the devices that the files now lead to.
    pub fn deny_in(&self, filter: &mut Filter) {
        let numbers = |paths: &BTreeSet<PathBuf>| {
            paths.iter().filter_map(|path| DeviceNumber::at(path)).collect::<Vec<_>>()
        };
        filter.devices.extend(numbers(&self.files).into_iter().map(|number| (number, Rights::None)));
        let families =
            numbers(&self.with_siblings).into_iter().filter(|number| !has_unrelated_siblings(*number));
        filter.denied_families.extend(families.map(DeviceNumber::family));
    }
}

/// The giver's files that belong to one device. For a device that no grant has held yet, that is the file which is
/// named after its ID, or which NVIDIA's driver gives for it.
pub fn sole_files(giver: &Giver, learned: &Learned) -> Vec<SoleFile> {
    let mut files = learned.sole_files(giver, learned.files().map(|(path, _)| path));
    files.retain(|file| DeviceNumber::at(&file.path) == Some(file.number));

    let mut known: BTreeSet<_> = files.iter().map(|file| file.path.clone()).collect();
    for (id, path) in files_of_unseen(learned).into_iter().chain(gpus_in_slices(learned)) {
        if let Some(number) = DeviceNumber::at(&path)
            && known.insert(path.clone())
        {
            files.extend(learned.sole_file_of(giver, id, &path, number));
        }
    }
    files
}

/// The file of each device that a plugin lists and no reply has shown, by the device's ID.
fn files_of_unseen(learned: &Learned) -> BTreeMap<&str, PathBuf> {
    let unseen = learned.unseen().unwrap_or_default();
    let has_gpus = unseen.iter().any(|id| nvidia::uuid_of(id).is_some());
    let gpus = if has_gpus { nvidia::gpu_files() } else { BTreeMap::new() };
    let file_of = |id: &str| {
        let mut paths = gpus.get(id).cloned().into_iter().chain(learned.guesses(id));
        paths.find(|path| DeviceNumber::at(path).is_some())
    };
    // A device that is listed only through its replicas is not listed by its own ID.
    let listed = unseen.into_iter().filter(|id| learned.lists_all(&[(*id).to_owned()].into()));
    listed.filter_map(|id| Some((id, file_of(id)?))).collect()
}

/// The file of each NVIDIA GPU that a DRA driver publishes, by the device's ID.
fn gpus_in_slices(learned: &Learned) -> BTreeMap<&str, PathBuf> {
    let gpus = if learned.gpu_uuids.is_empty() { BTreeMap::new() } else { nvidia::gpu_files() };
    learned.gpu_uuids.iter().filter_map(|(id, uuid)| Some((id.as_str(), gpus.get(uuid)?.clone()))).collect()
}

/// How much is known about the files of a device that no grant has held yet.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Knowledge {
    None,
    /// A file is named after the device's ID. The device may have more files, as a graphics card has a render node.
    NamedFile,
    AllFiles,
}

/// Whether unrelated devices share this major number. That holds for memory devices, terminals, `misc`, input
/// devices and USB, by the kernel's `devices.txt`.
fn has_unrelated_siblings(number: DeviceNumber) -> bool {
    !number.is_block && matches!(number.major, 1..=5 | 10 | 13 | 128..=143 | 180 | 189)
}

/// Whether hardly any program runs without the device. No job is denied such a device.
pub fn is_needed_by_all(number: DeviceNumber) -> bool {
    !number.is_block && [NULL, RANDOM, URANDOM, TTY, PTMX].contains(&(number.major, number.minor))
}
