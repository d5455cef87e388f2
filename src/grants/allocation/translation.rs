//! Puts Allocate replies in CDI's terms.

use std::collections::HashMap;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::{Allocation, CDI_ANNOTATION, Mapping, is_variable};
use crate::base::files::unless_short;
use crate::base::text::{clipped, listed};
use crate::workloads::cdi::{Catalog, DeviceNode, Edits, Mount};
use crate::workloads::device_files::nvidia::VISIBLE_DEVICES;

const MAX_DIRECTORY_ENTRIES: usize = 4096;

/// A path in a reply that is a link or is missing, and so may come to mean another file.
#[derive(Clone)]
pub struct LoosePath {
    given: PathBuf,
    real: Option<PathBuf>,
}

impl LoosePath {
    pub fn has_changed(&self) -> bool {
        fs::canonicalize(&self.given).ok() != self.real
    }
}

/// The edits of several replies. Where two conflict, the first wins, as under kubelet.
#[derive(Default)]
pub struct Translation {
    pub edits: Edits,
    pub warnings: Vec<String>,
    pub loose_paths: Vec<LoosePath>,
    /// Describes the first file that a reply names and that is missing.
    pub lack: Option<String>,
    /// For each variable or path in the container, what it was set to.
    taken: HashMap<String, String>,
    resource: String,
}

impl Translation {
    /// Adds a reply's edits. It looks at the host's files, and fails only if the machine is short of resources.
    pub fn add(&mut self, resource: &str, reply: &Allocation, catalog: &Catalog) -> io::Result<()> {
        resource.clone_into(&mut self.resource);
        for (name, value) in &reply.env {
            if !is_variable(name, value) {
                self.warn(format!("the variable {name:?} is not valid, so it is left out"));
            } else if self.is_first(format!("the variable {name}"), value) {
                self.edits.env.push(format!("{name}={value}"));
            }
        }
        for device in &reply.devices {
            self.add_device(device)?;
        }
        for mount in &reply.mounts {
            self.add_mount(mount);
        }

        let foreign = listed(reply.annotations.keys().filter(|key| !key.starts_with(CDI_ANNOTATION)));
        if !foreign.is_empty() {
            self.warn(format!(
                "CDI cannot carry annotations ({foreign}); if the runtime needs them, give them with its --annotation"
            ));
        }
        if reply.has_only_variables() && !self.add_implied_devices(reply, catalog) {
            self.warn(match reply.env.len() {
                0 => "the reply has nothing for a container; check the plugin's settings",
                _ if reply.env.contains_key(VISIBLE_DEVICES) => {
                    "the reply has only environment variables, which give a container no GPU without NVIDIA's \
                     runtime; run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`, or start the plugin with \
                     --device-list-strategy=cdi-cri"
                }
                _ => "the reply has only environment variables, so a container gets no device file; \
                      if it needs one, see whether the plugin has a CDI mode",
            });
        }
        Ok(())
    }

    /// Returns whether the reply implies CDI devices, and a spec defines them all.
    fn add_implied_devices(&mut self, reply: &Allocation, catalog: &Catalog) -> bool {
        let names = reply.implied_cdi_names();
        let (mut edits, undefined) = catalog.resolve(&names);
        if names.is_empty() || !undefined.is_empty() {
            return false;
        }
        // NVIDIA's spec empties the variable. It stays as the plugin has set it, for the programs that read it.
        edits.env.retain(|variable| variable.split('=').next() != Some(VISIBLE_DEVICES));
        self.edits.append(edits);
        true
    }

    /// Adds a device. CDI accepts only device nodes, so links are followed and directories expanded here, as CRI
    /// runtimes do.
    fn add_device(&mut self, device: &Mapping<String>) -> io::Result<()> {
        let host = &device.host;
        let permissions = &device.access;
        let Some((path, inside)) = device.device_paths() else {
            self.warn(format!(
                "the device {host:?} with permissions {permissions:?} is not valid, so it is left out"
            ));
            return Ok(());
        };
        let real = self.resolve("the device", path);
        let (nodes, is_whole) =
            if real.is_dir() { nodes_below(&real, &inside)? } else { (vec![(real, inside)], true) };
        if !is_whole {
            self.warn(format!(
                "the directory {host} has more than {MAX_DIRECTORY_ENTRIES} entries, so the rest are left out"
            ));
        } else if nodes.is_empty() {
            self.warn(format!("the directory {host} holds no device file"));
        }
        for (real, inside) in nodes {
            let host_path = real.display().to_string();
            let path = inside.display().to_string();
            if self.is_first(format!("the device {path}"), &format!("{permissions} {host_path}")) {
                let permissions = permissions.clone();
                self.edits.device_nodes.push(DeviceNode {
                    path,
                    host_path,
                    permissions,
                    ..Default::default()
                });
            }
        }
        Ok(())
    }

    fn add_mount(&mut self, mount: &Mapping<bool>) {
        let host = &mount.host;
        let Some((path, inside)) = mount.paths() else {
            return self.warn(format!("the mount of {host:?} is not valid, so it is left out"));
        };
        self.resolve("the mount source", path);
        let container_path = inside.display().to_string();
        let mode = if mount.access { "ro" } else { "rw" };
        if self.is_first(format!("the mount at {container_path}"), &format!("{mode} {host}")) {
            self.edits.mounts.push(Mount::bind(host.clone(), container_path, mount.access));
        }
    }

    fn resolve(&mut self, what: &str, given: &Path) -> PathBuf {
        let real = match fs::canonicalize(given) {
            Ok(real) => Some(real),
            Err(cause) => {
                let resource = &self.resource;
                let given = given.display();
                let lack = format!(
                    "{resource}: {what} {given}: {cause}; install it, or check the plugin's settings"
                );
                self.lack.get_or_insert(clipped(&lack));
                None
            }
        };
        if real.as_deref() != Some(given) {
            self.loose_paths.push(LoosePath { given: given.to_owned(), real: real.clone() });
        }
        real.unwrap_or_else(|| given.to_owned())
    }

    /// Returns whether `what` is set for the first time, and warns if it conflicts with an earlier value. The
    /// warning leaves the values out, since a variable may hold a secret.
    fn is_first(&mut self, what: String, value: &str) -> bool {
        match self.taken.get(&what) {
            None => {
                self.taken.insert(what, value.to_owned());
                return true;
            }
            Some(first) if first == value => {}
            Some(_) => self.warn(format!("{what} conflicts with an earlier one, so it is left out")),
        }
        false
    }

    fn warn(&mut self, warning: impl AsRef<str>) {
        self.warnings.push(clipped(&format!("{}: {}", self.resource, warning.as_ref())));
    }
}

/// The device files below `dir`, each with its path below `inside`, and whether every entry was looked at. Links
/// are not followed.
pub(super) fn nodes_below(dir: &Path, inside: &Path) -> io::Result<(Vec<(PathBuf, PathBuf)>, bool)> {
    let mut nodes = Vec::new();
    let mut unread = vec![(dir.to_owned(), inside.to_owned())];
    let mut entries = 0;
    'search: while let Some((dir, inside)) = unread.pop() {
        for entry in unless_short(fs::read_dir(dir))?.into_iter().flatten().flatten() {
            entries += 1;
            if entries > MAX_DIRECTORY_ENTRIES {
                break 'search;
            }
            let paths = (entry.path(), inside.join(entry.file_name()));
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => unread.push(paths),
                Ok(kind) if kind.is_char_device() || kind.is_block_device() => nodes.push(paths),
                _ => {}
            }
        }
    }
    nodes.sort();
    Ok((nodes, entries <= MAX_DIRECTORY_ENTRIES))
}
