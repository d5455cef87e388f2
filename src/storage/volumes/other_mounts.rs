//! Finds where a CSI volume is mounted apart from our own paths. Detaching or deleting a volume that has such a
//! mount would lose data.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{major, minor};

use super::containers::for_each_namespace;
use super::paths::{is_our_path, marks};
use super::record::Record;
use crate::base::linux::mount_table::{MountEntry, MountTable, real_path};
use crate::rpc::Failure;

/// What tells the mounts of one volume from all others.
pub struct VolumeMounts<'a> {
    ours: Vec<&'a MountEntry>,
    /// The device number of a block volume, as `MAJOR:MINOR`. A file system on the volume has the same number.
    block_device: Option<String>,
    table: &'a MountTable,
    /// Each of the volume's own paths contains one of these.
    marks: [String; 4],
}

pub struct OtherMount {
    pub point: PathBuf,
    /// A process in the mount namespace that has this mount. It is unset for the host's namespace.
    pub process: Option<i32>,
}

impl OtherMount {
    /// Whether this mount is at the host's mount point `point`, perhaps as seen from a container that has the
    /// host's tree.
    pub fn is_at(&self, point: &Path) -> bool {
        self.point == point
            || (self.process.is_some() && self.point.ends_with(point.strip_prefix("/").unwrap_or(point)))
    }
}

impl<'a> VolumeMounts<'a> {
    pub fn of(record: &Record, consumer: &str, table: &'a MountTable) -> Self {
        let paths = record.paths();
        let target = paths.target(consumer);
        let own_paths = [real_path(&paths.staging), real_path(&target)];
        let ours = own_paths.iter().flat_map(|path| table.tree(path)).collect();
        // Only a block volume's path is looked at, since a file system's server may be dead.
        let block_device = record.source.access.is_block.then(|| device_number(&target)).flatten();
        Self { ours, block_device, table, marks: marks(&record.source.volume, &record.source.id()) }
    }

    /// Lists the volume's mounts, except for those of grants. The host's mounts come first.
    pub fn others(&self) -> Result<Vec<OtherMount>, Failure> {
        let mut found = self.others_in(self.table, None);
        // If a second volume has the same data, its containers could not be told from unrelated ones.
        if !self.has_twin() {
            let in_containers = self.others_in_containers();
            found.extend(
                in_containers.map_err(|cause| {
                    Failure::of_io("cannot look for its containers", &cause, "mount /proc")
                })?,
            );
        }
        Ok(found)
    }

    fn others_in(&self, table: &MountTable, process: Option<i32>) -> Vec<OtherMount> {
        let others = table.entries().filter(|mount| self.shows_volume(mount) && !is_our_path(&mount.point));
        others.map(|mount| OtherMount { point: mount.point.clone(), process }).collect()
    }

    fn others_in_containers(&self) -> io::Result<Vec<OtherMount>> {
        let mut found = Vec::new();
        for_each_namespace(|pid, table| found.extend(self.others_in(&table, Some(pid))))?;
        Ok(found)
    }

    /// Whether a grant has some of this volume's data through another volume, as with two volumes for one NFS
    /// share.
    fn has_twin(&self) -> bool {
        let is_its_own =
            |point: &Path| point.ancestors().any(|dir| self.marks.iter().any(|mark| dir.ends_with(mark)));
        let mut showing = self.table.entries().filter(|mount| self.shows_volume(mount));
        showing.any(|mount| is_our_path(&mount.point) && !is_its_own(&mount.point))
    }

    fn shows_volume(&self, mount: &MountEntry) -> bool {
        // The shares of one file server can have the same device number and root, so the source counts too.
        let is_part_of = |ours: &&MountEntry| {
            mount.device == ours.device
                && mount.root.starts_with(&ours.root)
                && mount.source.starts_with(&ours.source)
        };
        self.ours.iter().any(is_part_of) || self.block_device.as_ref() == Some(&mount.device)
    }
}

fn device_number(path: &Path) -> Option<String> {
    let device = fs::metadata(path).ok().filter(|file| file.file_type().is_block_device())?.rdev();
    Some(format!("{}:{}", major(device), minor(device)))
}
