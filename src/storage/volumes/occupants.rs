//! Keeps a second grant from reaching a `ReadWriteOncePod` directory through another volume.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::base::linux::mount_table::MountTable;

/// Where a `local` or `hostPath` volume lies. It is stored with its grant.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Location {
    /// The volume's path, with its links resolved.
    pub real: PathBuf,
    /// The device and inode of the volume, and then of each directory above it. A bind mount does not change them.
    inodes: Vec<(u64, u64)>,
    /// The device number of the volume's file system, followed by the volume's path within that file system. This
    /// shows where a bind mount has come from.
    origin: Option<PathBuf>,
    is_for_one_grant: bool,
}

impl Location {
    pub fn of(path: &Path, is_for_one_grant: bool) -> io::Result<Self> {
        let real = path.canonicalize()?;
        let inode = |path| fs::metadata(path).map(|file| (file.dev(), file.ino()));
        let origin = MountTable::read()?.holding(&real).and_then(|mount| {
            let below_mount = real.strip_prefix(&mount.point).ok()?;
            Some(Path::new(&mount.device).join(mount.root.strip_prefix("/").ok()?).join(below_mount))
        });
        Ok(Self {
            inodes: real.ancestors().map(inode).collect::<io::Result<_>>()?,
            origin,
            real,
            is_for_one_grant,
        })
    }

    fn is_at_or_below(&self, other: &Self) -> bool {
        let origins = self.origin.as_ref().zip(other.origin.as_ref());
        other.inodes.first().is_some_and(|top| self.inodes.contains(top))
            || origins.is_some_and(|(own, top)| own.starts_with(top))
    }
}

pub struct Occupant {
    pub grant: String,
    pub volume: String,
    pub location: Location,
}

/// The local volumes that are in use, by the UID of their grant.
#[derive(Default)]
pub struct Occupants(HashMap<String, Vec<Occupant>>);

impl Occupants {
    /// Says why the grant with this UID cannot have the `wanted` location, if it cannot.
    pub fn conflict(&self, uid: &str, wanted: &Location) -> Option<String> {
        let others = self.0.iter().filter(|(other, _)| *other != uid).flat_map(|(_, occupants)| occupants);
        let mut exclusive = others.filter(|held| held.location.is_for_one_grant || wanted.is_for_one_grant);
        let held = exclusive
            .find(|held| held.location.is_at_or_below(wanted) || wanted.is_at_or_below(&held.location))?;
        Some(format!(
            "the grant {} has {} through the pv {}, and one of the two is ReadWriteOncePod; give each pv a directory of its own",
            held.grant,
            held.location.real.display(),
            held.volume
        ))
    }

    pub fn add(&mut self, uid: String, occupant: Occupant) {
        let own = self.0.entry(uid).or_default();
        own.retain(|earlier| earlier.volume != occupant.volume);
        own.push(occupant);
    }

    pub fn remove(&mut self, uid: &str) {
        self.0.remove(uid);
    }
}
