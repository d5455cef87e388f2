//! What the strict driver does with each call. An `Err` is a call that its host should not have made.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use nodeplug::rpc::Service;
use nodeplug::rpc::protos::csi::{self, volume_usage::Unit, *};
use nodeplug::rpc::protos::plugin_registration::{GET_INFO, NOTIFY_REGISTRATION_STATUS, PluginInfo};
use protobuf::MessageField;
use rustix::mount::{UnmountFlags, mount_bind};

use super::{Shared, State, Volume, mounts_under};
use crate::support::DRIVER;

const NODE_ID: &str = "node-7";
const ATTACH: i32 = 2;
const EXPAND: i32 = 9;
const STAGE: i32 = 1;

pub fn unmount(path: &Path) {
    // It may not be mounted.
    let _ = rustix::mount::unmount(path, UnmountFlags::DETACH);
}

pub fn require(holds: bool, violation: &str) -> Result<Nothing, String> {
    if holds { Ok(Nothing::new()) } else { Err(violation.to_owned()) }
}

fn number(number: i32) -> MessageField<CapabilityNumber> {
    Some(CapabilityNumber { number, ..Default::default() }).into()
}

fn capabilities(numbers: &[i32]) -> Result<CapabilitiesResponse, String> {
    let capabilities =
        numbers.iter().map(|it| ServiceCapability { rpc: number(*it), ..Default::default() }).collect();
    Ok(CapabilitiesResponse { capabilities, ..Default::default() })
}

fn zone() -> Topology {
    Topology { segments: [("zone".into(), "a".into())].into(), ..Default::default() }
}

impl State {
    pub(super) fn volume(&mut self, id: &str) -> Result<&mut Volume, String> {
        self.volumes.get_mut(id).ok_or_else(|| "there is no such volume".to_owned())
    }

    fn check_attached(
        &mut self,
        id: &str,
        context: &std::collections::HashMap<String, String>,
    ) -> Result<Nothing, String> {
        let attaches = self.traits.controller.contains(&ATTACH);
        require(
            !attaches || (self.volume(id)?.is_attached && context.contains_key("device")),
            "it is not attached",
        )
    }

    fn mount(&self, from: &Path, to: &Path) {
        if self.traits.mounts && mounts_under(to).is_empty() {
            mount_bind(from, to).unwrap();
        }
    }
}

impl Shared {
    pub(super) fn identity(&self, service: Service) -> Service {
        let service = self.add(
            service,
            &GET_INFO,
            |_| "",
            |_, _| {
                let supported_versions = vec!["1.0.0".into()];
                Ok(PluginInfo {
                    type_: "CSIPlugin".into(),
                    name: DRIVER.into(),
                    supported_versions,
                    ..Default::default()
                })
            },
        );
        let service = self.add(service, &NOTIFY_REGISTRATION_STATUS, |_| "", |_, _| Ok(Default::default()));
        let service = self.add(
            service,
            &GET_PLUGIN_INFO,
            |_| "",
            |_, _| Ok(GetPluginInfoResponse { name: DRIVER.into(), ..Default::default() }),
        );
        self.add(
            service,
            &GET_PLUGIN_CAPABILITIES,
            |_| "",
            |state, _| {
                let services = if state.traits.has_topology { vec![1, 2] } else { vec![1] };
                let services = Vec::from_iter(
                    services
                        .into_iter()
                        .map(|it| PluginCapability { service: number(it), ..Default::default() }),
                );
                let expansion = PluginCapability {
                    volume_expansion: number(state.traits.expansion),
                    ..Default::default()
                };
                Ok(GetPluginCapabilitiesResponse {
                    capabilities: [&services[..], &[expansion]].concat(),
                    ..Default::default()
                })
            },
        )
    }

    pub(super) fn controller(&self, service: Service) -> Service {
        let service = self.add(
            service,
            &CONTROLLER_GET_CAPABILITIES,
            |_| "",
            |state, _| capabilities(&state.traits.controller),
        );
        let service = self.add(
            service,
            &GET_CAPACITY,
            |_| "",
            |state, _| {
                let available_capacity =
                    state.traits.room - state.volumes.values().map(|it| it.bytes).sum::<i64>();
                let largest =
                    state.traits.largest_volume.map(|value| OptionalBytes { value, ..Default::default() });
                Ok(GetCapacityResponse {
                    available_capacity,
                    maximum_volume_size: largest.into(),
                    ..Default::default()
                })
            },
        );
        let service = self.add(service, &CREATE_VOLUME, |it| &it.name, State::create);
        let service = self.add(service, &CREATE_SNAPSHOT, |it| &it.name, State::take_snapshot);
        let service = self.add(service, &DELETE_SNAPSHOT, |it| &it.snapshot_id, State::delete_snapshot);
        let service = self.add(
            service,
            &DELETE_VOLUME,
            |it| &it.volume_id,
            |state, request| {
                let Some(volume) = state.volumes.get(&request.volume_id) else { return Ok(Nothing::new()) };
                require(
                    !volume.is_attached && volume.staged.is_none() && volume.published.is_empty(),
                    "it is in use",
                )?;
                state.volumes.remove(&request.volume_id);
                fs::remove_dir_all(state.storage.join(&request.volume_id)).unwrap();
                Ok(Nothing::new())
            },
        );
        let service = self.add(
            service,
            &CONTROLLER_PUBLISH_VOLUME,
            |it| &it.volume_id,
            |state, request| {
                require(
                    state.traits.controller.contains(&ATTACH) && request.node_id == NODE_ID,
                    "it cannot be attached there",
                )?;
                require(!request.readonly, "it cannot be attached read-only")?;
                let volume = state.volume(&request.volume_id)?;
                volume.is_attached = true;
                volume.attached_at.get_or_insert_with(Instant::now);
                Ok(ControllerPublishVolumeResponse {
                    publish_context: [("device".into(), "sdz".into())].into(),
                    ..Default::default()
                })
            },
        );
        let service = self.add(
            service,
            &CONTROLLER_UNPUBLISH_VOLUME,
            |it| &it.volume_id,
            |state, request| {
                let volume = state.volume(&request.volume_id)?;
                require(
                    volume.staged.is_none() && volume.published.is_empty() && request.node_id == NODE_ID,
                    "it is mounted",
                )?;
                volume.is_attached = false;
                volume.attached_at = None;
                Ok(Nothing::new())
            },
        );
        self.add(
            service,
            &CONTROLLER_EXPAND_VOLUME,
            |it| &it.volume_id,
            |state, request| {
                let (is_online, volume) = (state.traits.expansion == 1, state.volume(&request.volume_id)?);
                require(is_online || !volume.is_attached, "it is in use")?;
                volume.bytes = volume.bytes.max(request.capacity_range.required_bytes);
                Ok(ControllerExpandVolumeResponse {
                    capacity_bytes: volume.bytes,
                    node_expansion_required: true,
                    ..Default::default()
                })
            },
        )
    }

    pub(super) fn node(&self, service: Service) -> Service {
        let service = self.add(
            service,
            &NODE_GET_INFO,
            |_| "",
            |state, _| {
                let (max_volumes_per_node, accessible_topology) =
                    (state.traits.max_volumes, state.traits.has_topology.then(zone).into());
                Ok(NodeGetInfoResponse {
                    node_id: NODE_ID.into(),
                    max_volumes_per_node,
                    accessible_topology,
                    ..Default::default()
                })
            },
        );
        let service =
            self.add(service, &NODE_GET_CAPABILITIES, |_| "", |state, _| capabilities(&state.traits.node));
        let service = self.add(service, &NODE_STAGE_VOLUME, |it| &it.volume_id, State::stage);
        let service = self.add(service, &NODE_PUBLISH_VOLUME, |it| &it.volume_id, State::publish);
        let service = self.add(
            service,
            &NODE_UNPUBLISH_VOLUME,
            |it| &it.volume_id,
            |state, request| {
                if state.volume(&request.volume_id)?.published.remove(Path::new(&request.path)) {
                    unmount(request.path.as_ref());
                }
                Ok(Nothing::new())
            },
        );
        let service = self.add(
            service,
            &NODE_UNSTAGE_VOLUME,
            |it| &it.volume_id,
            |state, request| {
                let volume = state.volume(&request.volume_id)?;
                require(volume.published.is_empty(), "it is published")?;
                volume.staged.take_if(|staged| *staged == request.path).inspect(|staged| unmount(staged));
                Ok(Nothing::new())
            },
        );
        let service = self.add(
            service,
            &NODE_EXPAND_VOLUME,
            |it| &it.volume_id,
            |state, request| {
                let is_second = state.traits.controller.contains(&EXPAND);
                let volume = state.volume(&request.volume_id)?;
                require(
                    volume.published.contains(Path::new(&request.volume_path)),
                    "it is not published there",
                )?;
                require(
                    !is_second || request.capacity_range.required_bytes <= volume.bytes,
                    "the controller has not expanded it",
                )?;
                volume.node_bytes = request.capacity_range.required_bytes;
                Ok(Nothing::new())
            },
        );
        self.add(
            service,
            &NODE_GET_VOLUME_STATS,
            |it| &it.volume_id,
            |state, request| {
                let volume = state.volume(&request.volume_id)?;
                require(
                    volume.published.contains(Path::new(&request.volume_path)),
                    "it is not published there",
                )?;
                let inodes = VolumeUsage { unit: Unit::INODES.into(), used: 1, ..Default::default() };
                let bytes = VolumeUsage {
                    unit: Unit::BYTES.into(),
                    used: 3 << 20,
                    total: volume.bytes,
                    ..Default::default()
                };
                Ok(NodeGetVolumeStatsResponse { usage: vec![inodes, bytes], ..Default::default() })
            },
        )
    }
}

impl State {
    /// The volume's ID is its name. The parameter `size` overrides the size that is asked for.
    fn create(&mut self, request: &CreateVolumeRequest) -> Result<CreateVolumeResponse, String> {
        let size = request.parameters.get("size").map(|size| size.parse().unwrap());
        let bytes = size.unwrap_or(request.capacity_range.required_bytes);
        fs::create_dir_all(self.storage.join(&request.name)).unwrap();
        let source = request.volume_content_source.as_ref().filter(|_| !self.traits.ignores_sources);
        if let Some(source) = source.filter(|_| !self.volumes.contains_key(&request.name)) {
            self.fill(&request.name, source)?;
        }
        let volume =
            self.volumes.entry(request.name.clone()).or_insert(Volume { bytes, ..Volume::default() });
        let volume = csi::Volume {
            volume_id: request.name.clone(),
            capacity_bytes: volume.bytes,
            volume_context: [("share".into(), "one".into())].into(),
            content_source: source.cloned().into(),
            accessible_topology: vec![zone()],
            ..Default::default()
        };
        Ok(CreateVolumeResponse { volume: Some(volume).into(), ..Default::default() })
    }

    fn stage(&mut self, request: &NodeStageVolumeRequest) -> Result<Nothing, String> {
        let (id, path) = (&request.volume_id, PathBuf::from(&request.staging_target_path));
        self.check_attached(id, &request.publish_context)?;
        require(self.traits.node.contains(&STAGE) && path.is_dir(), "it cannot be staged there")?;
        require(
            self.volume(id)?.staged.as_ref().is_none_or(|staged| *staged == path),
            "it is staged elsewhere",
        )?;
        self.mount(&self.storage.join(id), &path);
        self.volume(id)?.staged = Some(path);
        Ok(Nothing::new())
    }

    fn publish(&mut self, request: &NodePublishVolumeRequest) -> Result<Nothing, String> {
        let (id, target) = (&request.volume_id, PathBuf::from(&request.target_path));
        self.check_attached(id, &request.publish_context)?;
        let staged = self.volume(id)?.staged.clone();
        require(staged.is_some() == self.traits.node.contains(&STAGE), "it is not staged")?;
        require(staged.clone().unwrap_or_default() == request.staging_target_path, "it is staged elsewhere")?;
        require(target.parent().unwrap().is_dir(), "the target has no parent")?;
        if request.volume_capability.block.is_some() {
            // Nothing opens it, so any number will do.
            let _ = rustix::fs::mknodat(
                rustix::fs::CWD,
                &target,
                rustix::fs::FileType::BlockDevice,
                0o600.into(),
                0xf000,
            );
        } else {
            fs::create_dir_all(&target).unwrap();
            self.mount(&staged.unwrap_or_else(|| self.storage.join(id)), &target);
        }
        self.volume(id)?.published.insert(target);
        Ok(Nothing::new())
    }
}
