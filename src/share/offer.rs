//! The device files that the globs match now, as a device plugin describes them.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use glob::Pattern;

use crate::rpc::protos::device_plugin::{
    ContainerAllocateResponse, Device, DeviceSpec, ListAndWatchResponse,
};

#[derive(Clone, Debug, PartialEq)]
struct DeviceFile {
    /// As matched, which is where a container finds it.
    path: String,
    /// With links resolved, since container runtimes need the node itself.
    host_path: String,
}

/// Device files by their path below `/dev`, each on offer `count` times.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    files: BTreeMap<String, DeviceFile>,
    count: u32,
}

impl Offer {
    /// A device that several paths lead to is offered once, under the first.
    pub fn scan(globs: &[Pattern], count: u32) -> Self {
        let mut seen = HashSet::new();
        let matches =
            globs.iter().filter_map(|pattern| glob::glob(pattern.as_str()).ok()).flatten().flatten();
        let files = matches.filter_map(|path| {
            let host_path = fs::canonicalize(&path).ok()?;
            let metadata = fs::metadata(&host_path).ok()?;
            let kind = metadata.file_type();
            let is_device = kind.is_char_device() || kind.is_block_device();
            let file =
                DeviceFile { path: path.to_str()?.to_owned(), host_path: host_path.to_str()?.to_owned() };
            let name = file.path.strip_prefix("/dev/").unwrap_or(&file.path).to_owned();
            (is_device && seen.insert((kind, metadata.rdev()))).then_some((name, file))
        });
        Self { files: files.collect(), count }
    }

    pub fn paths(&self) -> Vec<&str> {
        self.files.values().map(|file| file.path.as_str()).collect()
    }

    pub fn list(&self) -> ListAndWatchResponse {
        let ids = self.files.keys().flat_map(|name| (0..self.count).map(move |copy| device_id(name, copy)));
        let devices =
            ids.map(|id| Device { id, health: "Healthy".to_owned(), ..Default::default() }).collect();
        ListAndWatchResponse { devices, ..Default::default() }
    }

    pub fn allocate(&self, resource: &str, ids: &[String]) -> Result<ContainerAllocateResponse, String> {
        let mut files = BTreeMap::new();
        for id in ids {
            let unknown = || format!("{resource} has no device {id:?}; it may have been unplugged");
            let file = self.file(id).ok_or_else(unknown)?;
            files.insert(file.path.as_str(), file);
        }
        let spec = |file: &&DeviceFile| DeviceSpec {
            container_path: file.path.clone(),
            host_path: file.host_path.clone(),
            permissions: "rw".to_owned(),
            ..Default::default()
        };
        let suffix = resource.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let paths = files.keys().copied().collect::<Vec<_>>().join(",");
        Ok(ContainerAllocateResponse {
            envs: [(format!("NODEPLUG_DEVICES_{suffix}"), paths)].into(),
            devices: files.values().map(spec).collect(),
            ..Default::default()
        })
    }

    fn file(&self, id: &str) -> Option<&DeviceFile> {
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
