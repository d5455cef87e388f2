//! The part of a grant that holds its volumes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::UndoOptions;
use crate::base::linux::mount_table::MountTable;
use crate::base::threads::Cancel;
use crate::grants::wants::VolumeWants;
use crate::kube::new_uid;
use crate::rpc::Failure;
use crate::storage::binder::{Binder, Bound};
use crate::storage::objects::{Claim, Key, Volume};
use crate::storage::volumes::{Consumer, MountRequest, Mounted, ReadOnlyMounts, Volumes};
use crate::views::VolumeView;
use crate::workloads::cdi::{DeviceNode, Edits, Mount, is_bind_flag};
use crate::workloads::device_files::{DeviceFile, Giver, Holding};

const LOST_MOUNT: &str = "one of its volumes is no longer mounted, and is being mounted again";
/// The mode of a block volume's device file in a container, if the grant has a group.
const GROUP_DEVICE_MODE: u32 = 0o660;

#[derive(Clone)]
pub struct Storage {
    pub binder: Binder,
    pub volumes: Volumes,
    pub root_dir: PathBuf,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct VolumePart {
    pub consumer: Consumer,
    wants: VolumeWants,
    /// The mounted volumes, by the label of their volume claim.
    mounted: BTreeMap<String, Mounted>,
    /// How often its volumes have been mounted, or found to be so.
    pub preparations: u64,
    /// Whether its volume claims are a cluster's. A claim in a cluster and a claim in the store are different, even
    /// if they have the same name.
    #[serde(default)]
    pub in_cluster: bool,
    /// The volume claims and their volumes as they were bound. They are needed if the store is restored from an
    /// earlier backup.
    #[serde(default)]
    pub bindings: Vec<(Arc<Claim>, Arc<Volume>)>,
    /// Set for a job, and for the volume driver.
    #[serde(default)]
    read_only_mounts: Option<ReadOnlyMounts>,
    /// By the claim's label, the path of each volume that is read-only for the grant.
    #[serde(default)]
    read_only_paths: BTreeMap<String, String>,
}

impl VolumePart {
    pub fn new(grant: &str, user: u32, is_standing: bool, wants: &VolumeWants, in_cluster: bool) -> Self {
        let consumer =
            Consumer { uid: new_uid(), name: grant.to_owned(), user, is_standing, group: wants.group };
        Self {
            consumer,
            wants: wants.clone(),
            mounted: BTreeMap::new(),
            preparations: 0,
            in_cluster,
            bindings: Vec::new(),
            read_only_mounts: None,
            read_only_paths: BTreeMap::new(),
        }
    }

    fn claims(&self) -> Vec<Key> {
        self.wants.claims().into_iter().cloned().collect()
    }

    /// Keeps the volume claims of a stored grant from being deleted, and keeps other grants out of its directories.
    pub fn hold(&self, storage: &Storage) {
        for volume in self.mounted.values() {
            storage.volumes.hold(&self.consumer, volume);
        }
        if self.in_cluster == storage.binder.is_in_cluster() {
            storage.binder.hold(&self.consumer, self.claims());
        }
    }

    pub fn bind(&self, storage: &Storage, cancel: &Cancel) -> Result<Vec<Bound>, Failure> {
        if self.in_cluster != storage.binder.is_in_cluster() {
            let mode = if self.in_cluster { "with" } else { "without" };
            return Err(Failure::lasting(format!(
                "it was acquired {mode} --kubeconfig; run the daemon that way again, or release it"
            )));
        }
        storage.binder.bind(&self.consumer, self.claims(), cancel)
    }

    pub fn mount(&mut self, storage: &Storage, cancel: &Cancel) -> Result<(), Failure> {
        self.bindings.clear();
        for Bound { claim, source, sizes, objects } in self.bind(storage, cancel)? {
            let read_only = self.wants.mounts.values().all(|want| want.claim != claim || want.read_only);
            let disk = self.mounted.get(&claim.label()).and_then(Mounted::disk).cloned();
            let request = MountRequest { source, read_only, sizes, is_first: self.preparations == 0, disk };
            let mounted = storage.volumes.mount(&self.consumer, request, &storage.binder.secrets(), cancel);
            let mounted = mounted.map_err(|failure| Failure {
                message: format!("cannot mount the {claim}: {failure}"),
                ..failure
            })?;
            storage.binder.note_mounted(claim.clone(), mounted.disk().cloned());
            self.mounted.insert(claim.label(), mounted);
            if !self.in_cluster {
                self.bindings.push(objects);
            }
        }
        self.preparations += 1;
        Ok(())
    }

    /// Chooses the directory of its read-only mounts. Call it before the grant is first stored, so that a crash
    /// leaves no mount that the record does not know.
    pub fn plan_read_only_paths(&mut self, storage: &Storage) {
        self.read_only_mounts = Some(ReadOnlyMounts::new(&storage.root_dir, &self.consumer));
    }

    /// Makes a read-only path to each file system that may not be written to, if that was planned.
    pub fn make_read_only_paths(&mut self, storage: &Storage) -> Result<(), Failure> {
        let Some(mounts) = &self.read_only_mounts else { return Ok(()) };
        for (claim, volume) in
            self.mounted.iter().filter(|(_, volume)| volume.read_only && !volume.is_device_file())
        {
            self.read_only_paths
                .insert(claim.clone(), mounts.show(&storage.root_dir, &self.consumer, volume)?);
        }
        Ok(())
    }

    /// The name of a block volume that may only be read.
    pub fn read_only_device(&self) -> Option<&String> {
        self.mounted
            .values()
            .find(|volume| volume.read_only && volume.is_device_file())
            .map(|volume| &volume.volume)
    }

    /// The device files of its block volumes.
    pub fn holdings(&self) -> impl Iterator<Item = Holding> {
        self.mounted.values().filter(|volume| volume.is_device_file()).map(|volume| Holding {
            giver: Giver::Volume(volume.volume.clone()),
            ids: Arc::new([volume.volume.clone()].into()),
            files: DeviceFile::at(&volume.host_path, !volume.read_only).into_iter().collect(),
            cdi_kinds: BTreeSet::new(),
        })
    }

    pub fn unmount(
        &mut self,
        storage: &Storage,
        options: UndoOptions,
        cancel: &Cancel,
    ) -> Result<(), Failure> {
        if let Some(mounts) = &self.read_only_mounts {
            mounts.remove()?;
        }
        let secrets = storage.binder.secrets();
        storage.volumes.unmount(&self.consumer, options.abandon, &secrets, cancel, options.deadline)?;
        storage.binder.release(&self.consumer, !options.is_rollback);
        self.mounted.clear();
        Ok(())
    }

    /// Describes a volume that has lost its mount. A container would find an empty directory of this machine in its
    /// place.
    pub fn lost_mount(&self, table: &MountTable) -> Option<String> {
        let is_lost =
            |volume: &&Mounted| volume.mount_point.as_deref().is_some_and(|point: &Path| !table.has(point));
        let lost = self.mounted.values().find(is_lost)?;
        Some(match lost.disk() {
            Some(disk) => {
                format!("the disk of the pv {} is no longer mounted at {}", lost.volume, disk.display())
            }
            None => LOST_MOUNT.to_owned(),
        })
    }

    /// Adds the volumes to a spec's edits. It looks at no file, since a volume's server may be dead.
    pub fn add_to(&self, edits: &mut Edits, warnings: &mut Vec<String>) {
        for (path, want) in &self.wants.mounts {
            let Some(mounted) = self.mounted.get(&want.claim.label()) else { continue };
            let host_path = mounted.host_path.clone();
            let read_only = want.read_only || mounted.read_only;
            if mounted.is_device {
                let permissions = if read_only { "r" } else { "rw" }.to_owned();
                edits.device_nodes.push(DeviceNode {
                    path: path.clone(),
                    host_path,
                    permissions,
                    // Only the container's own file gets the group, so the host's stays as it is.
                    gid: self.wants.group,
                    file_mode: self.wants.group.map(|_| GROUP_DEVICE_MODE),
                    ..Default::default()
                });
            } else {
                let own = mounted.options.iter().filter(|option| is_bind_flag(option));
                let mut mount = Mount::bind(host_path, path.clone(), read_only);
                mount.options.extend(own.cloned());
                edits.mounts.push(mount);
            }
            warnings.extend(mounted.warning.iter().map(|warning| format!("the {}: {warning}", want.claim)));
            if read_only && !want.read_only {
                warnings.push(format!("the {} is read-only, so {path} is too; add :ro", want.claim));
            }
        }
    }

    /// By the claim's label, the path at which a job or an engine finds each volume.
    pub fn host_paths(&self) -> impl Iterator<Item = (&String, &String)> {
        self.mounted
            .iter()
            .map(|(claim, volume)| (claim, self.read_only_paths.get(claim).unwrap_or(&volume.host_path)))
    }
}

pub fn volume_views(wants: &VolumeWants, part: Option<&VolumePart>) -> Vec<VolumeView> {
    let views = wants.mounts.iter().map(|(path, want)| {
        let mounted = part.and_then(|part| part.mounted.get(&want.claim.label()));
        VolumeView {
            claim: want.claim.name.clone(),
            namespace: want.claim.namespace.clone(),
            container_path: path.clone(),
            read_only: want.read_only || mounted.is_some_and(|mounted| mounted.read_only),
            volume: mounted.map(|mounted| mounted.volume.clone()),
            host_path: mounted.map(|mounted| mounted.host_path.clone()),
        }
    });
    views.collect()
}
