//! A plugin's Allocate reply, as the store keeps it.

mod translation;

use std::collections::BTreeMap;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::base::layout::create_open_dir;
use crate::rpc::protos::device_plugin::ContainerAllocateResponse;
use crate::workloads::cdi::{allow_writing, is_device_name};
use crate::workloads::device_files::{DeviceFile, nvidia};

pub use translation::{LoosePath, Translation};

const CDI_ANNOTATION: &str = "cdi.k8s.io/";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Allocation {
    env: BTreeMap<String, String>,
    devices: Vec<Mapping<String>>,
    /// A mount's `access` says whether it is read-only.
    mounts: Vec<Mapping<bool>>,
    annotations: BTreeMap<String, String>,
    cdi_names: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Mapping<Access> {
    host: String,
    container: String,
    access: Access,
}

impl From<ContainerAllocateResponse> for Allocation {
    fn from(reply: ContainerAllocateResponse) -> Self {
        let devices = reply
            .devices
            .into_iter()
            .map(|device| Mapping::new(device.host_path, device.container_path, device.permissions));
        let mounts = reply
            .mounts
            .into_iter()
            .map(|mount| Mapping::new(mount.host_path, mount.container_path, mount.read_only));
        Self {
            env: reply.envs.into_iter().collect(),
            devices: devices.collect(),
            mounts: mounts.collect(),
            annotations: reply.annotations.into_iter().collect(),
            cdi_names: reply.cdi_devices.into_iter().map(|device| device.name).collect(),
        }
    }
}

impl<Access> Mapping<Access> {
    /// If one of the two paths is empty, the other is used for it.
    fn new(host: String, container: String, access: Access) -> Self {
        let container = if container.is_empty() { host.clone() } else { container };
        Self { host: if host.is_empty() { container.clone() } else { host }, container, access }
    }

    /// Returns the paths on the host and in the container, if they are valid. As in CRI runtimes, a relative path
    /// in the container starts at its root.
    fn paths(&self) -> Option<(&Path, PathBuf)> {
        let usable =
            self.host.starts_with('/') && !self.host.contains('\0') && !self.container.contains('\0');
        usable.then(|| (Path::new(&self.host), Path::new("/").join(&self.container)))
    }
}

impl Mapping<String> {
    fn device_paths(&self) -> Option<(&Path, PathBuf)> {
        self.paths().filter(|_| self.access.chars().all(|c| "rwm".contains(c)))
    }
}

impl Allocation {
    /// Finds what would keep a container from starting with this reply, under any host. It looks at the host's
    /// files.
    pub fn first_fault(&self) -> Option<String> {
        let variables = self.env.iter().filter(|(name, value)| !is_variable(name, value));
        let devices = self.devices.iter().filter_map(|device| match device.device_paths() {
            Some((path, _)) => match fs::metadata(path).map(|file| file.file_type()) {
                Ok(kind) if kind.is_char_device() || kind.is_block_device() || kind.is_dir() => None,
                Ok(_) => Some(format!("{path:?} is not a device file")),
                Err(cause) => Some(format!("the device {path:?}: {cause}")),
            },
            None => Some(format!(
                "the device {:?} with permissions {:?} is not valid",
                device.host, device.access
            )),
        });
        let mounts = self.mounts.iter().filter_map(|mount| match mount.paths() {
            Some((source, _)) => {
                fs::metadata(source).err().map(|cause| format!("the mount source {source:?}: {cause}"))
            }
            None => Some(format!("the mount of {:?} is not valid", mount.host)),
        });
        let names = self.cdi_names().filter(|name| !is_device_name(name));
        (variables.map(|(name, _)| format!("the variable {name:?} is not valid")))
            .chain(devices)
            .chain(mounts)
            .chain(names.map(|name| format!("the CDI name {name:?} is not like vendor.com/class=name")))
            .next()
    }

    /// The devices of other CDI specs that the reply names, in its field or in annotations.
    pub fn cdi_names(&self) -> impl Iterator<Item = &str> {
        let lists = self.annotations.iter().filter(|(key, _)| key.starts_with(CDI_ANNOTATION));
        let names =
            self.cdi_names.iter().map(String::as_str).chain(lists.flat_map(|(_, list)| list.split(',')));
        names.map(str::trim).filter(|name| !name.is_empty())
    }

    fn has_only_variables(&self) -> bool {
        self.devices.is_empty() && self.mounts.is_empty() && self.cdi_names().next().is_none()
    }

    /// The CDI devices that stand for NVIDIA's default reply, which is only a variable for NVIDIA's own runtime.
    pub fn implied_cdi_names(&self) -> Vec<String> {
        let gpus = self.env.get(nvidia::VISIBLE_DEVICES).filter(|_| self.has_only_variables());
        gpus.map(|gpus| nvidia::cdi_names(gpus)).unwrap_or_default()
    }

    /// The device files that the reply names, directly or by their directory.
    pub fn device_files(&self) -> io::Result<Vec<DeviceFile>> {
        let mut files = Vec::new();
        for device in &self.devices {
            let Some((path, inside)) = device.device_paths() else { continue };
            let nodes = if path.is_dir() {
                let (nodes, _) = translation::nodes_below(path, &inside)?;
                nodes
            } else {
                vec![(path.to_owned(), inside)]
            };
            files.extend(
                nodes.into_iter().filter_map(|(path, _)| DeviceFile::at(path, allow_writing(&device.access))),
            );
        }
        Ok(files)
    }

    /// Creates the missing directories that containers are to write to, since some plugins count on a CRI runtime
    /// for that. Any other missing source is likely a file that is yet to be installed, and a directory would be in
    /// its way.
    pub fn create_mount_sources(&self) {
        let writable = self.mounts.iter().filter(|mount| !mount.access).filter_map(Mapping::paths);
        for (source, _) in writable.filter(|(source, _)| may_be_scratch_directory(source) && !source.exists())
        {
            let _ = create_open_dir(source);
        }
    }
}

fn may_be_scratch_directory(path: &Path) -> bool {
    let is_installed =
        ["/bin", "/dev", "/etc", "/lib", "/lib64", "/sbin", "/usr"].iter().any(|dir| path.starts_with(dir));
    path.extension().is_none() && (!is_installed || path.starts_with("/dev/shm"))
}

fn is_variable(name: &str, value: &str) -> bool {
    !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0')
}
