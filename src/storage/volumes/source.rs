//! What there is to know about a volume in order to mount it, taken from its objects.

use std::collections::HashMap;

use k8s_openapi::api::storage::v1::CSIDriver;
use serde::{Deserialize, Serialize};

use super::local::LocalSource;
use crate::base::linux::selinux;
use crate::kube::text;
use crate::plugins::csi::{Can, ServiceClient};
use crate::rpc::protos::csi::{self, Mode, MountAccess, Nothing, VolumeCapability};
use crate::storage::objects::{AccessMode, Claim, Key, SecretUse, Volume};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct VolumeId {
    /// Empty for a local volume.
    pub driver: String,
    pub handle: String,
}

impl VolumeId {
    pub fn is_local(&self) -> bool {
        self.driver.is_empty()
    }
}

#[derive(Clone, Debug)]
pub enum Source {
    Csi(Box<CsiSource>),
    Local(LocalSource),
}

/// Part of a stored [`super::Record`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CsiSource {
    /// The PersistentVolume's name.
    pub volume: String,
    pub driver: String,
    pub handle: String,
    pub attributes: HashMap<String, String>,
    pub access: Access,
    pub read_only: bool,
    /// Unset without a CSIDriver object.
    pub attach_required: Option<bool>,
    pub wants_pod_info: bool,
    pub allows_group_change: bool,
    /// Whether the driver would allow a change of group if only the volume had a file system type.
    #[serde(skip)]
    pub lacks_fs_type: bool,
    pub attach_secret: Option<Key>,
    pub stage_secret: Option<Key>,
    pub publish_secret: Option<Key>,
    pub controller_expand_secret: Option<Key>,
    pub node_expand_secret: Option<Key>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Access {
    pub mode: AccessMode,
    pub is_block: bool,
    pub fs_type: String,
    pub mount_options: Vec<String>,
}

impl Source {
    pub fn new(volume: &Volume, claim: &Claim, driver: Option<&CSIDriver>) -> Self {
        let mode = claim.modes().widest();
        let mut mount_options = volume.spec().mount_options.clone().unwrap_or_default();
        let read_only = mode == AccessMode::ReadOnlyMany || volume.mount_flags().any(|flag| flag == "ro");
        let Some(csi) = volume.csi() else { return Self::Local(LocalSource::new(volume, mode, read_only)) };
        let spec = driver.map(|driver| &driver.spec);
        let fs_type = text(&csi.fs_type).to_owned();
        let group_policy = spec.map_or("", |spec| text(&spec.fs_group_policy));
        let goes_by_fs_type = !matches!(group_policy, "File" | "None") && mode != AccessMode::ReadWriteMany;
        let takes_label = spec.is_some_and(|spec| spec.se_linux_mount == Some(true)) && !volume.is_block();
        if takes_label && selinux::is_enabled() && !volume.mount_flags().any(|flag| flag.contains("context="))
        {
            mount_options.push(format!("context=\"{}\"", selinux::CONTAINER_LABEL));
        }
        Self::Csi(Box::new(CsiSource {
            volume: volume.name().to_owned(),
            driver: csi.driver.clone(),
            handle: csi.volume_handle.clone(),
            attributes: csi.volume_attributes.clone().into_iter().flatten().collect(),
            read_only: read_only || csi.read_only == Some(true),
            attach_required: spec.and_then(|spec| spec.attach_required),
            wants_pod_info: spec.is_some_and(|spec| spec.pod_info_on_mount == Some(true)),
            allows_group_change: group_policy == "File" || (goes_by_fs_type && !fs_type.is_empty()),
            lacks_fs_type: goes_by_fs_type && fs_type.is_empty(),
            access: Access { mode, is_block: volume.is_block(), fs_type, mount_options },
            attach_secret: volume.secret(SecretUse::ControllerPublish),
            stage_secret: volume.secret(SecretUse::NodeStage),
            publish_secret: volume.secret(SecretUse::NodePublish),
            controller_expand_secret: volume.secret(SecretUse::ControllerExpand),
            node_expand_secret: volume.secret(SecretUse::NodeExpand),
        }))
    }

    pub fn id(&self) -> VolumeId {
        match self {
            Self::Csi(source) => source.id(),
            Self::Local(source) => VolumeId { driver: String::new(), handle: source.volume.clone() },
        }
    }
}

impl CsiSource {
    pub fn id(&self) -> VolumeId {
        VolumeId { driver: self.driver.clone(), handle: self.handle.clone() }
    }
}

impl Access {
    /// Describes this access in the terms that `server` understands.
    pub(super) fn capability(&self, server: &ServiceClient, group: Option<u32>) -> VolumeCapability {
        let mode = match (self.mode, server.can(Can::CountWriters)) {
            (AccessMode::ReadOnlyMany, _) => Mode::MULTI_NODE_READER_ONLY,
            (AccessMode::ReadWriteMany, _) => Mode::MULTI_NODE_MULTI_WRITER,
            (AccessMode::ReadWriteOnce, true) => Mode::SINGLE_NODE_MULTI_WRITER,
            (AccessMode::ReadWriteOncePod, true) => Mode::SINGLE_NODE_SINGLE_WRITER,
            (_, false) => Mode::SINGLE_NODE_WRITER,
        };
        let group = group.filter(|_| server.can(Can::MountForGroup));
        let mount = (!self.is_block).then(|| MountAccess {
            fs_type: self.fs_type.clone(),
            mount_flags: self.mount_options.clone(),
            volume_mount_group: group.map(|group| group.to_string()).unwrap_or_default(),
            ..Default::default()
        });
        VolumeCapability {
            block: self.is_block.then(Nothing::new).into(),
            mount: mount.into(),
            access_mode: Some(csi::AccessMode { mode: mode.into(), ..Default::default() }).into(),
            ..Default::default()
        }
    }
}
