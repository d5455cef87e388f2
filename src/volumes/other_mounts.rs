//! Finds where a CSI volume is mounted apart from our own paths. Detaching or deleting it there would lose data.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{major, minor};

use super::paths::is_our_path;
use super::record::Record;
use crate::files::unless_short;
use crate::mount_table::{MountEntry, MountTable, real_place};
use crate::processes;

/// What tells the mounts of one volume from all others.
pub struct VolumeMounts<'a> {
    ours: Vec<&'a MountEntry>,
    /// The number of a block volume, as `MAJOR:MINOR`. A file system on it has the same.
    block_device: Option<String>,
    table: &'a MountTable,
}

impl<'a> VolumeMounts<'a> {
    pub fn of(record: &Record, consumer: &str, table: &'a MountTable) -> Self {
        let paths = record.paths();
        let target = paths.target(consumer);
        let places = [real_place(&paths.staging), real_place(&target)];
        let ours = places.iter().flat_map(|place| table.tree(place)).collect();
        // Only a block volume's path is looked at, since a file system's server may be dead.
        let block_device = record.source.access.is_block.then(|| device_number(&target)).flatten();
        Self { ours, block_device, table }
    }

    /// The mount points on the host, without those of grants.
    pub fn on_host(&self) -> impl Iterator<Item = &Path> {
        let showing = self.table.entries().filter(|mount| self.shows_volume(mount));
        showing.map(|mount| &*mount.point).filter(|point| !is_our_path(point))
    }

    /// A process whose own mount namespace has the volume at one of these paths. It is a container that no runtime
    /// has told us of.
    pub fn in_container(&self, paths: &[PathBuf]) -> io::Result<Option<i32>> {
        let mut seen = HashSet::from([fs::read_link("/proc/self/ns/mnt")?]);
        for pid in processes::pids()? {
            // It may have ended, or be another user's.
            let Some(namespace) = unless_short(fs::read_link(format!("/proc/{pid}/ns/mnt")))? else {
                continue;
            };
            if seen.contains(&namespace) {
                continue;
            }
            let Some(table) = unless_short(MountTable::of_process(pid))? else { continue };
            seen.insert(namespace);
            // A namespace begins as a copy of the host's, so what the host has at such a path proves nothing.
            let own_paths = paths.iter().filter(|path| !self.is_shown_at(self.table, path));
            if own_paths.into_iter().any(|path| self.is_shown_at(&table, path)) {
                return Ok(Some(pid));
            }
        }
        Ok(None)
    }

    fn is_shown_at(&self, table: &MountTable, path: &Path) -> bool {
        table.has(path) && table.holding(path).is_some_and(|mount| self.shows_volume(mount))
    }

    fn shows_volume(&self, mount: &MountEntry) -> bool {
        // The shares of one file server can have the same number and root, so the source counts too.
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
