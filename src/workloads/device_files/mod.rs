//! Which device files lie behind the plugins' IDs, and which grant has each.
//!
//! The device plugin API lists no files, so they are learned from the plugins' replies. This has three purposes.
//! A file that is meant for one holder does not get a second holder under another name, a job cannot open the files
//! that are not in its grant, and a process that has such a file open without a grant can be found.

mod holdings;
mod learned;
mod managed;
mod numbers;
pub mod nvidia;
mod openers;
mod owner;
mod saved;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crossbeam_channel::{Sender, unbounded};
use serde::{Deserialize, Serialize};

use super::jobs::{Cgroup, DeviceNumber};
use crate::base::threads::{NoAnswer, Probe, ask, spawn_named, tell};
use crate::plugins::devices::Resource;
use owner::{Message, Owner};

pub use holdings::Conflict;
pub use openers::{Opener, find_openers};

/// Who has given a grant some files.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Giver {
    Resource(String),
    DraDriver(String),
    /// A block volume, by the name of its PersistentVolume.
    Volume(String),
}

impl Giver {
    pub fn name(&self) -> &str {
        let (Self::Resource(name) | Self::DraDriver(name) | Self::Volume(name)) = self;
        name
    }
}

/// A file that belongs to one device, so that whoever has it open uses that device. Control files and the files of
/// replicas are not such files.
#[derive(Clone, Debug)]
pub struct SoleFile {
    pub giver: Giver,
    /// It belongs to one of these. There are several if they have only ever been given out together.
    pub ids: Arc<BTreeSet<String>>,
    pub path: PathBuf,
    pub number: DeviceNumber,
    /// The IDs of the grants that have it.
    pub holders: BTreeSet<u64>,
}

#[derive(Clone, Debug)]
pub struct DeviceFile {
    /// The path as the giver named it, which may be a link.
    pub path: PathBuf,
    pub number: DeviceNumber,
    pub may_write: bool,
}

impl DeviceFile {
    pub fn at(path: impl Into<PathBuf>, may_write: bool) -> Option<Self> {
        let path = path.into();
        Some(Self { number: DeviceNumber::at(&path)?, path, may_write })
    }
}

/// The files that a grant has from one giver.
#[derive(Clone, Debug)]
pub struct Holding {
    pub giver: Giver,
    pub ids: Arc<BTreeSet<String>>,
    pub files: Vec<DeviceFile>,
    /// The kinds of the CDI devices that gave the files, such as `nvidia.com/gpu`.
    pub cdi_kinds: BTreeSet<String>,
}

/// All the device files of one grant.
pub struct GrantFiles {
    pub id: u64,
    pub name: String,
    pub holdings: Vec<Holding>,
}

/// A handle to the owner thread.
#[derive(Clone)]
pub struct DeviceFiles(Sender<Message>);

impl DeviceFiles {
    /// `resources` names the resources that the daemon knew before this start.
    pub fn start(vendor_dirs: Vec<PathBuf>, run_dir: &Path, resources: &[String]) -> io::Result<Self> {
        let owner = Owner::new(vendor_dirs, saved::SavedFile::in_dir(run_dir), resources);
        let (inbox, messages) = unbounded();
        spawn_named("device-files", move || owner.run(&messages))?;
        Ok(Self(inbox))
    }

    pub fn probe(&self) -> Probe {
        Probe::new("device-files", &self.0, Message::Ping)
    }

    /// The list is `None` once the resource is forgotten.
    pub fn note_resource(&self, name: &str, list: Option<Resource>) {
        tell(&self.0, Message::Resource(name.to_owned(), list));
    }

    /// Replaces the UUIDs of a DRA driver's devices, which are given by their IDs.
    pub fn note_uuids(&self, driver: String, uuids: BTreeMap<String, String>) {
        tell(&self.0, Message::Uuids(driver, uuids));
    }

    /// Forgets the UUIDs of all other DRA drivers, whose slices may have gone while the daemon was down.
    pub fn keep_uuids_of(&self, drivers: BTreeSet<String>) {
        tell(&self.0, Message::KeepUuidsOf(drivers));
    }

    /// Replaces the grant's files, unless another grant has one of them and that file is meant for one holder.
    /// When this returns, no other job can open the files. It returns the sole files that no other grant has.
    pub fn hold(&self, files: GrantFiles) -> Result<Result<Vec<SoleFile>, Conflict>, NoAnswer> {
        ask("device-files", &self.0, |reply| Message::Hold(files, reply))
    }

    /// All that are known, whether a grant has them or not. With a `resource`, those of the other device plugins are
    /// left out. Those of DRA drivers never are, since the name may be that of a class.
    pub fn sole_files(&self, resource: Option<&str>) -> Result<Vec<SoleFile>, NoAnswer> {
        ask("device-files", &self.0, |reply| Message::SoleFiles(resource.map(str::to_owned), reply))
    }

    /// Returns the conflict that [`Self::hold`] would report if the grant with this ID asked for `holding`.
    pub fn conflict(&self, grant: u64, holding: Holding) -> Result<Option<Conflict>, NoAnswer> {
        ask("device-files", &self.0, |reply| Message::Check(grant, holding, reply))
    }

    /// Adopts a stored grant and the cgroup of its job as they are, without checking for conflicts.
    pub fn take_up(&self, files: GrantFiles, job: Option<Cgroup>) {
        tell(&self.0, Message::TakeUp(files, job));
    }

    /// From this call on, denies the cgroup every managed device that the grant does not hold.
    pub fn confine(&self, grant: u64, cgroup: &Cgroup) -> io::Result<()> {
        ask("device-files", &self.0, |reply| Message::Confine(grant, cgroup.clone(), reply))
            .map_err(io::Error::other)?
    }

    /// Releases the files that the grant has from device plugins. It keeps those of its volumes and resource
    /// claims.
    pub fn let_go_of_resources(&self, grant: u64) {
        tell(&self.0, Message::LetGoOfResources(grant));
    }

    pub fn let_go(&self, grant: u64) {
        tell(&self.0, Message::LetGo(grant));
    }
}
