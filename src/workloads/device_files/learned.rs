//! What one giver's replies have shown about its files. No I/O, clock or channel is used here.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::numbers::{
    FUSE, KMSG, KVM, NULL, PTMX, RANDOM, TTY, TUN, UINPUT, URANDOM, VFIO, VHOST_NET, VHOST_VSOCK, ZERO,
};
use super::{DeviceFile, Giver, Holding, SoleFile, nvidia};
use crate::plugins::devices::{Resource, physical_id};
use crate::workloads::jobs::DeviceNumber;

/// The most files that are learned for one giver. This bounds the size of a job's filter, and the time that
/// finding the files takes.
pub const MAX_FILES: usize = 4096;

/// Every user of an AMD GPU has the first of these, and every user of an RDMA device the second.
const SHARED_FILES: [&str; 2] = ["/dev/kfd", "/dev/infiniband/rdma_cm"];

struct Sighting {
    number: DeviceNumber,
    /// The IDs that the file was last given for.
    ids: Arc<BTreeSet<String>>,
    /// The file has been given for other IDs too, so it is a control file or is shared by replicas.
    is_common: bool,
}

/// Keeps one answer for the IDs of each reply. A reply may have thousands of IDs, and as many files that share them.
#[derive(Default)]
struct ByReply(HashMap<*const BTreeSet<String>, bool>);

impl ByReply {
    fn answer(&mut self, ids: &Arc<BTreeSet<String>>, work_out: impl FnOnce() -> bool) -> bool {
        *self.0.entry(Arc::as_ptr(ids)).or_insert_with(work_out)
    }
}

#[derive(Default)]
pub struct Learned {
    /// Unset for a giver that lists no IDs, and while no plugin serves the resource.
    list: Option<Resource>,
    /// What [`Self::unseen`] gave in the previous daemon. It stands in until the plugin has sent a list again.
    unseen_before_restart: Option<BTreeSet<String>>,
    files: BTreeMap<PathBuf, Sighting>,
    /// The physical devices whose files a reply has shown.
    seen: HashSet<String>,
    /// The directories in which a file has had the name of its ID.
    directories: BTreeSet<PathBuf>,
    pub cdi_kinds: BTreeSet<String>,
    /// For a DRA driver, the UUID of each of its NVIDIA GPUs, by the device's ID.
    pub gpu_uuids: BTreeMap<String, String>,
}

/// What has been learned, as it is saved. The files that were given together share one list of IDs.
#[derive(Serialize, Deserialize)]
pub struct Record {
    replies: Vec<SavedReply>,
    seen: HashSet<String>,
    directories: BTreeSet<PathBuf>,
    cdi_kinds: BTreeSet<String>,
    unseen: Option<BTreeSet<String>>,
    gpu_uuids: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
struct SavedReply {
    ids: Arc<BTreeSet<String>>,
    /// Each file's path and device number, and whether the file is common.
    files: Vec<(PathBuf, DeviceNumber, bool)>,
}

impl From<Record> for Learned {
    fn from(record: Record) -> Self {
        let Record { replies, seen, directories, cdi_kinds, unseen, gpu_uuids } = record;
        let mut files = BTreeMap::new();
        for reply in replies {
            for (path, number, is_common) in reply.files {
                files.insert(path, Sighting { number, ids: reply.ids.clone(), is_common });
            }
        }
        Self { list: None, unseen_before_restart: unseen, files, seen, directories, cdi_kinds, gpu_uuids }
    }
}

impl Learned {
    pub fn record(&self) -> Record {
        let mut replies = HashMap::new();
        for (path, Sighting { number, ids, is_common }) in &self.files {
            let reply = replies
                .entry(Arc::as_ptr(ids))
                .or_insert_with(|| SavedReply { ids: ids.clone(), files: Vec::new() });
            reply.files.push((path.clone(), *number, *is_common));
        }
        Record {
            replies: replies.into_values().collect(),
            seen: self.seen.clone(),
            directories: self.directories.clone(),
            cdi_kinds: self.cdi_kinds.clone(),
            unseen: self.last_unseen().map(|ids| ids.into_iter().map(str::to_owned).collect()),
            gpu_uuids: self.gpu_uuids.clone(),
        }
    }

    pub fn note_list(&mut self, list: Resource) {
        // Forget the files of devices that have gone. Such a file may later belong to a device that no plugin
        // manages.
        let mut is_listed = ByReply::default();
        self.files.retain(|_, Sighting { ids, is_common, .. }| {
            *is_common
                || is_listed.answer(ids, || ids.iter().any(|id| lists_physical(&list, physical_id(id))))
        });
        self.seen.retain(|id| lists_physical(&list, id));
        self.list = Some(list);
        self.unseen_before_restart = None;
    }

    pub fn note_uuids(&mut self, uuids: BTreeMap<String, String>) {
        let of_gpus = uuids.into_iter().filter(|(_, uuid)| nvidia::uuid_of(uuid).is_some());
        self.gpu_uuids = of_gpus.take(MAX_FILES).collect();
    }

    /// Learns from a holding, and returns whether it has shown anything new.
    pub fn note_holding(&mut self, holding: &Holding) -> bool {
        let before = (self.seen.len(), self.directories.len(), self.cdi_kinds.len());
        let mut has_new_file = false;
        let mut is_for_others = ByReply::default();
        for file in &holding.files {
            let earlier = self.files.get(&file.path).filter(|earlier| earlier.number == file.number);
            let is_common = earlier.is_some_and(|Sighting { ids, is_common, .. }| {
                *is_common
                    || is_for_others.answer(ids, || ids.is_disjoint(&holding.ids) && self.lists_all(ids))
            });
            if self.files.len() < MAX_FILES || self.files.contains_key(&file.path) {
                has_new_file |= earlier.is_none_or(|earlier| earlier.is_common != is_common);
                let sighting = Sighting { number: file.number, ids: holding.ids.clone(), is_common };
                self.files.insert(file.path.clone(), sighting);
            }
            self.directories.extend(directory_if_named(&file.path, &holding.ids));
        }
        if matches!(holding.giver, Giver::Resource(_)) {
            let room = MAX_FILES.saturating_sub(self.seen.len());
            self.seen.extend(holding.ids.iter().take(room).map(|id| physical_id(id).to_owned()));
        }
        self.cdi_kinds.extend(holding.cdi_kinds.iter().cloned());
        has_new_file || before != (self.seen.len(), self.directories.len(), self.cdi_kinds.len())
    }

    /// Whether the giver lists all of these IDs. Without a list, they all count as listed.
    pub fn lists_all(&self, ids: &BTreeSet<String>) -> bool {
        self.list.as_ref().is_none_or(|list| ids.iter().all(|id| list.find(id).is_some()))
    }

    /// The files of a holding that no other holder of this giver is meant to have.
    pub fn exclusive_files<'a>(&self, holding: &'a Holding) -> Vec<&'a DeviceFile> {
        if holding.ids.iter().any(|id| self.is_replica(id)) {
            return Vec::new();
        }
        holding.files.iter().filter(|file| !self.is_common(file, holding)).collect()
    }

    /// Returns those of the files that a reply has named, and that belong to one device.
    pub fn sole_files<'a>(&self, giver: &Giver, paths: impl Iterator<Item = &'a Path>) -> Vec<SoleFile> {
        let mut has_replica = ByReply::default();
        let sole_file = |path: &Path| {
            let Sighting { number, ids, .. } = self.files.get(path).filter(|file| !file.is_common)?;
            match path.file_name().and_then(|name| ids.get(name.to_str()?)) {
                Some(id) => self.sole_file_of(giver, id, path, *number),
                None if has_replica.answer(ids, || ids.iter().any(|id| self.is_replica(id))) => None,
                None => as_sole_file(giver, ids.clone(), path, *number),
            }
        };
        paths.filter_map(sole_file).collect()
    }

    /// Returns `None` if the device with this ID, or its file, is made for several users at once.
    pub fn sole_file_of(
        &self,
        giver: &Giver,
        id: &str,
        path: &Path,
        number: DeviceNumber,
    ) -> Option<SoleFile> {
        as_sole_file(giver, Arc::new([id.to_owned()].into()), path, number).filter(|_| !self.is_replica(id))
    }

    fn is_replica(&self, id: &str) -> bool {
        // The first replica of `nodeplug share` has no suffix.
        physical_id(id) != id
            || self.list.as_ref().is_some_and(|list| list.find(&format!("{id}::1")).is_some())
    }

    fn is_common(&self, file: &DeviceFile, holding: &Holding) -> bool {
        // A plugin offers replicas if it has several IDs, and gives a file like `/dev/fuse` for an ID that is
        // not the file's name. One reply is enough to show that.
        let has_several_ids = self.list.as_ref().is_some_and(|list| list.capacity() > 1);
        let is_offered_as_replicas = is_made_for_many(file.number)
            && has_several_ids
            && directory_if_named(&file.path, &holding.ids).is_none();
        is_offered_as_replicas || self.files.get(&file.path).is_some_and(|it| it.is_common)
    }

    /// The files that replies have named, each with whether the file is named after its ID.
    pub fn files(&self) -> impl Iterator<Item = (&Path, bool)> {
        self.files.iter().map(|(path, file)| (path.as_path(), directory_if_named(path, &file.ids).is_some()))
    }

    /// The physical devices that no reply has shown yet. It is `None` if they are too many, or cannot be listed.
    pub fn unseen(&self) -> Option<BTreeSet<&str>> {
        let mut unseen = BTreeSet::new();
        for id in self.list.as_ref()?.list().iter().map(|device| physical_id(&device.id)) {
            if !self.seen.contains(id) && unseen.insert(id) && unseen.len() > MAX_FILES {
                return None;
            }
        }
        Some(unseen)
    }

    /// Like [`Self::unseen`], but after a restart it goes by the previous daemon's list until there is a new one.
    pub fn last_unseen(&self) -> Option<BTreeSet<&str>> {
        match &self.unseen_before_restart {
            Some(ids) => Some(ids.iter().map(String::as_str).filter(|id| !self.seen.contains(*id)).collect()),
            None => self.unseen(),
        }
    }

    /// Returns the paths at which a device's file may be, if the file is named after the ID. An ID may also be
    /// an absolute path.
    pub fn guesses(&self, id: &str) -> impl Iterator<Item = PathBuf> {
        let directories = self.directories.iter().map(PathBuf::as_path).chain([Path::new("/dev")]);
        directories.map(move |directory| directory.join(id))
    }
}

/// Returns `None` if the file is made for several users at once.
fn as_sole_file(
    giver: &Giver,
    ids: Arc<BTreeSet<String>>,
    path: &Path,
    number: DeviceNumber,
) -> Option<SoleFile> {
    // Some process has one of these open on nearly every machine, and takes nothing from a holder by that.
    let is_always_open = !number.is_block && [TTY, PTMX, ZERO, KMSG].contains(&(number.major, number.minor));
    let is_control_file = nvidia::is_shared_file(path) || SHARED_FILES.iter().any(|it| path == Path::new(it));
    if is_made_for_many(number) || is_always_open || is_control_file {
        return None;
    }
    Some(SoleFile { giver: giver.clone(), ids, path: path.to_owned(), number, holders: BTreeSet::new() })
}

/// Whether every process that opens the device gets an instance of its own.
fn is_made_for_many(number: DeviceNumber) -> bool {
    !number.is_block
        && [NULL, RANDOM, URANDOM, VFIO, TUN, UINPUT, FUSE, KVM, VHOST_NET, VHOST_VSOCK]
            .contains(&(number.major, number.minor))
}

/// Whether the list has the device itself, or a replica of it.
fn lists_physical(list: &Resource, id: &str) -> bool {
    let prefix = format!("{id}::");
    let first_replica = list.list().partition_point(|device| device.id < prefix);
    list.find(id).is_some() || list.list().get(first_replica).is_some_and(|it| physical_id(&it.id) == id)
}

/// If `path` ends in one of the IDs, returns the directory before that ID.
fn directory_if_named(path: &Path, ids: &BTreeSet<String>) -> Option<PathBuf> {
    let is_id = |name: &Path| {
        let Some(name) = name.to_str() else { return false };
        let first_replica = ids.range(format!("{name}::")..).next();
        ids.contains(name) || first_replica.is_some_and(|id| physical_id(id) == name)
    };
    let mut directories = path.ancestors().skip(1);
    let named_below = directories.find(|directory| path.strip_prefix(directory).is_ok_and(is_id));
    named_below.or_else(|| is_id(path).then_some(Path::new("/dev"))).map(Path::to_owned)
}
