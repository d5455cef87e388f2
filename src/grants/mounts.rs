//! The part of a grant that holds its volumes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::part::Parting;
use super::wants::VolumeWants;
use crate::binder::{Binder, Bound};
use crate::cdi::{DeviceNode, Edits, Mount};
use crate::objects::{Key, new_uid};
use crate::rpc::Failure;
use crate::threads::Cancel;
use crate::views::VolumeView;
use crate::volumes::{Consumer, MountRequest, MountTable, Mounted, Volumes};

pub const LOST_MOUNT: &str = "one of its volumes is no longer mounted, and is being mounted again";

#[derive(Clone)]
pub struct Storage {
    pub binder: Binder,
    pub volumes: Volumes,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct VolumePart {
    pub consumer: Consumer,
    wants: VolumeWants,
    /// By the claim's label.
    mounted: BTreeMap<String, Mounted>,
    /// How often its volumes have been mounted, or found to be so.
    pub preparations: u64,
    /// Its claims are a cluster's. One of the same name in the store is another, and the reverse.
    #[serde(default)]
    pub in_cluster: bool,
}

impl VolumePart {
    pub fn new(grant: &str, user: u32, is_standing: bool, wants: &VolumeWants, storage: &Storage) -> Self {
        let consumer =
            Consumer { uid: new_uid(), name: grant.to_owned(), user, is_standing, group: wants.group };
        let in_cluster = storage.binder.is_in_cluster();
        Self { consumer, wants: wants.clone(), mounted: BTreeMap::new(), preparations: 0, in_cluster }
    }

    fn claims(&self) -> Vec<Key> {
        self.wants.claims().into_iter().cloned().collect()
    }

    /// Keeps the claims of a stored grant from being deleted.
    pub fn hold(&self, storage: &Storage) {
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
        for Bound { claim, source, grow_to } in self.bind(storage, cancel)? {
            let read_only = self.wants.mounts.values().all(|want| want.claim != claim || want.read_only);
            let request = MountRequest { source, read_only, grow_to };
            let mounted = storage.volumes.mount(&self.consumer, request, &storage.binder.secrets(), cancel);
            let in_context =
                |it: Failure| Failure { message: format!("cannot mount the {claim}: {it}"), ..it };
            self.mounted.insert(claim.label(), mounted.map_err(in_context)?);
            storage.binder.note_mounted(claim);
        }
        self.preparations += 1;
        Ok(())
    }

    pub fn unmount(&mut self, storage: &Storage, parting: Parting, cancel: &Cancel) -> Result<(), Failure> {
        let secrets = storage.binder.secrets();
        storage.volumes.unmount(&self.consumer, parting.abandon, &secrets, cancel, parting.deadline)?;
        storage.binder.release(&self.consumer, !parting.is_rollback);
        self.mounted.clear();
        Ok(())
    }

    /// Whether a container would find an empty directory of this machine in place of a volume.
    pub fn has_lost_a_mount(&self, table: &MountTable) -> bool {
        self.mounted
            .values()
            .filter_map(|mounted| mounted.mount_point.as_ref())
            .any(|point| !table.has(point))
    }

    /// It looks at no file, since a volume's server may be dead.
    pub fn add_to(&self, edits: &mut Edits, warnings: &mut Vec<String>) {
        for (path, want) in &self.wants.mounts {
            let Some(mounted) = self.mounted.get(&want.claim.label()) else { continue };
            let (host_path, read_only) = (mounted.host_path.clone(), want.read_only || mounted.read_only);
            if mounted.is_device {
                let permissions = if read_only { "r" } else { "rw" }.to_owned();
                edits.device_nodes.push(DeviceNode {
                    path: path.clone(),
                    host_path,
                    permissions,
                    ..Default::default()
                });
            } else {
                let own = mounted.options.iter().filter(|option| !["ro", "rw"].contains(&option.as_str()));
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

    /// The variables that give a command the volumes' paths.
    pub fn env(&self) -> impl Iterator<Item = (String, String)> {
        self.mounted.iter().map(|(claim, mounted)| (variable(claim), mounted.host_path.clone()))
    }
}

fn variable(claim: &str) -> String {
    format!("NODEPLUG_VOLUME_{}", claim.to_ascii_uppercase().replace(['-', '.', '/'], "_"))
}

/// A command must not take one claim's path for another's.
pub fn check_variables(wants: &VolumeWants) -> Result<(), String> {
    let mut seen = BTreeMap::new();
    wants.claims().into_iter().map(Key::label).try_for_each(|claim| {
        match seen.insert(variable(&claim), claim.clone()) {
            Some(other) => {
                Err(format!("{other} and {claim} would share {}; use acquire for them", variable(&claim)))
            }
            None => Ok(()),
        }
    })
}

pub fn views(wants: &VolumeWants, part: Option<&VolumePart>) -> Vec<VolumeView> {
    let views = wants.mounts.iter().map(|(path, want)| {
        let mounted = part.and_then(|part| part.mounted.get(&want.claim.label()));
        VolumeView {
            claim: want.claim.name.clone(),
            namespace: want.claim.namespace.clone(),
            container_path: path.clone(),
            read_only: want.read_only || mounted.is_some_and(|it| it.read_only),
            volume: mounted.map(|it| it.volume.clone()),
            host_path: mounted.map(|it| it.host_path.clone()),
        }
    });
    views.collect()
}
