//! The device files that the globs match now, as a device plugin describes them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use glob::Pattern;
use rustix::io::Errno;

use crate::base::error::Invalid;
use crate::base::text::variable_suffix;
use crate::rpc::protos::device_plugin::{
    ContainerAllocateResponse, Device, DeviceSpec, ListAndWatchResponse,
};

/// Device files by their path below `/dev`, each on offer `count` times.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    /// A link stays a link, so that the host can follow it when a device is plugged in elsewhere.
    files: BTreeMap<String, String>,
    count: u32,
}

impl Offer {
    /// Finds the device files that the globs match. A device that several paths lead to is offered once. It keeps
    /// its path from the `earlier` offer, since a new ID would be taken for a free device. A new device gets the
    /// first of its paths.
    ///
    /// Returns `None` if a directory cannot be listed for the moment, so that its devices are not taken to be
    /// unplugged.
    pub fn scan(globs: &[Pattern], count: u32, earlier: &Self) -> Option<Self> {
        let mut seen = HashSet::new();
        let found: Vec<_> =
            globs.iter().filter_map(|pattern| glob::glob(pattern.as_str()).ok()).flatten().collect();
        let mut errors = found.iter().filter_map(|found| Errno::from_io_error(found.as_ref().err()?.error()));
        if errors.any(|errno| [Errno::MFILE, Errno::NFILE, Errno::NOMEM].contains(&errno)) {
            return None;
        }
        let offered: HashSet<_> = earlier.files.values().map(Path::new).collect();
        let mut paths: Vec<_> = found.into_iter().flatten().collect();
        paths.sort_by_key(|path| !offered.contains(path.as_path()));
        let files = paths.into_iter().filter_map(|path| {
            let metadata = fs::metadata(&path).ok()?;
            let kind = metadata.file_type();
            let is_device = kind.is_char_device() || kind.is_block_device();
            let file = path.to_str()?.to_owned();
            let name = file.strip_prefix("/dev/").unwrap_or(&file).to_owned();
            (is_device && seen.insert((kind, metadata.rdev()))).then_some((name, file))
        });
        Some(Self { files: files.collect(), count })
    }

    pub fn paths(&self) -> Vec<&str> {
        self.files.values().map(String::as_str).collect()
    }

    pub fn list(&self) -> ListAndWatchResponse {
        let ids = self.files.keys().flat_map(|name| (0..self.count).map(move |copy| device_id(name, copy)));
        let devices =
            ids.map(|id| Device { id, health: "Healthy".to_owned(), ..Default::default() }).collect();
        ListAndWatchResponse { devices, ..Default::default() }
    }

    pub fn allocate(&self, resource: &str, ids: &[String]) -> Result<ContainerAllocateResponse, Invalid> {
        let mut files = BTreeSet::new();
        for id in ids {
            let unknown = || Invalid(format!("{resource} has no device {id:?}; it may have been unplugged"));
            files.insert(self.file(id).ok_or_else(unknown)?.as_str());
        }
        let spec = |file: &&str| DeviceSpec {
            container_path: file.to_string(),
            host_path: file.to_string(),
            permissions: "rw".to_owned(),
            ..Default::default()
        };
        let suffix = variable_suffix(resource);
        let paths = files.iter().copied().collect::<Vec<_>>().join(",");
        Ok(ContainerAllocateResponse {
            envs: [(format!("NODEPLUG_DEVICES_{suffix}"), paths)].into(),
            devices: files.iter().map(spec).collect(),
            ..Default::default()
        })
    }

    fn file(&self, id: &str) -> Option<&String> {
        self.files.get(id).or_else(|| {
            let (name, copy) = id.rsplit_once("::")?;
            let copy = copy.parse().ok().filter(|&copy| copy < self.count)?;
            self.files.get(name).filter(|_| device_id(name, copy) == id)
        })
    }
}

/// The first copy has no suffix, so that changing `--count` renames no device.
fn device_id(name: &str, copy: u32) -> String {
    if copy == 0 { name.to_owned() } else { format!("{name}::{copy}") }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(1000))]

        #[test]
        fn only_the_listed_ids_lead_to_a_file(names in prop::collection::vec("[ab]{1,2}", 1..4), count in 1..12u32, id in r"[ab]{1,2}(::?\+?[01]{0,2})?") {
            let offer = Offer { files: names.iter().map(|name| (name.clone(), format!("/dev/{name}"))).collect(), count };
            let listed: Vec<_> = offer.list().devices.into_iter().map(|device| device.id).collect();
            for id in listed.iter().chain([&id]) {
                let file = listed.contains(id).then(|| format!("/dev/{}", id.split(':').next().unwrap()));
                prop_assert_eq!(offer.file(id), file.as_ref());
            }
        }
    }
}
