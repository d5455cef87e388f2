//! Creates, deletes, expands and measures the storage behind a CSI volume.

use std::collections::HashMap;
use std::time::Duration;

use protobuf::MessageField;

use super::session::look_up;
use super::{Access, CsiSource, Origin, Secrets, Session, mount_table, paths};
use crate::kube::Size;
use crate::plugins::csi::{Can, SecretValues, ServiceClient};
use crate::rpc::protos::csi::volume_usage::Unit;
use crate::rpc::protos::csi::{
    CONTROLLER_EXPAND_VOLUME, CREATE_VOLUME, CapacityRange, ControllerExpandVolumeRequest,
    CreateVolumeRequest, DELETE_VOLUME, DeleteVolumeRequest, GET_CAPACITY, GetCapacityRequest,
    NODE_EXPAND_VOLUME, NODE_GET_VOLUME_STATS, NodeExpandVolumeRequest, NodeGetVolumeStatsRequest, Topology,
    TopologyRequirement, Volume,
};
use crate::rpc::{Code, Failure, Outcome};
use crate::storage::objects::Key;

/// This is short because the volume's other tasks wait while it is measured.
const MEASURE_TIMEOUT: Duration = Duration::from_secs(5);

/// A volume to create.
pub struct Order {
    pub name: String,
    pub bytes: i64,
    /// One for each access mode.
    pub accesses: Vec<Access>,
    pub parameters: HashMap<String, String>,
    /// The names of the volume claim and the volume, as further parameters.
    pub names: [(String, String); 3],
    pub secret: Option<Key>,
    /// It is unset for an empty volume.
    pub origin: Option<Origin>,
    /// Whether the driver must first confirm that it has room for the volume.
    pub checks_room: bool,
}

pub struct Expanded {
    pub bytes: i64,
    pub needs_node: bool,
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub used: i64,
    pub available: i64,
    pub total: i64,
}

impl Session {
    /// Creates a volume that has at least the size that was ordered.
    pub fn create(&self, order: Order, secrets: &Secrets) -> Result<Volume, Failure> {
        let driver = self.driver()?;
        let controller = self.provisioner()?;
        let here =
            Topology { segments: driver.info.topology.clone().into_iter().collect(), ..Default::default() };
        let here = Some(here).filter(|here| controller.can(Can::Topology) && !here.segments.is_empty());
        let options = order.accesses.first().map_or(&[][..], |access| &access.mount_options);
        let controller = &controller.with_mount_options(options);
        let mut request = CreateVolumeRequest {
            name: order.name,
            capacity_range: at_least(order.bytes),
            volume_capabilities: order
                .accesses
                .iter()
                .map(|access| access.capability(controller, None))
                .collect(),
            parameters: order.parameters,
            secrets: look_up(secrets, &order.secret)?,
            volume_content_source: order.origin.map(|origin| self.content_source(origin)).transpose()?.into(),
            accessibility_requirements: here
                .map(|here| TopologyRequirement {
                    requisite: vec![here.clone()],
                    preferred: vec![here],
                    ..Default::default()
                })
                .into(),
            ..Default::default()
        };
        if order.checks_room && controller.can(Can::TellCapacity) {
            self.check_room(controller, &request)?;
        }
        request.parameters.extend(order.names);

        let mut volume =
            controller.call(&CREATE_VOLUME, &request, &request.secrets)?.volume.unwrap_or_default();
        let name = &self.volume.driver;
        if volume.volume_id.is_empty() {
            return Err(Failure::unknown(format!(
                "the driver {name} gave the new volume no ID; check its log"
            )));
        }
        if !controller.can(Can::Topology) {
            // Kubernetes' provisioner ignores the topology too. Such a driver gives nodes no labels that could
            // match it.
            volume.accessible_topology.clear();
        }
        if volume.capacity_bytes == 0 {
            volume.capacity_bytes = order.bytes;
        }
        if request.volume_content_source.is_some() && volume.content_source.is_none() {
            // Kubernetes' provisioner takes such a volume for empty too, and deletes it.
            delete(controller, volume.volume_id, request.secrets).map_err(Failure::unknown)?;
            let message = format!("the driver {name} made a volume without its source's data; check its log");
            return Err(Failure { message, outcome: Outcome::Failed(Code::UNIMPLEMENTED) });
        }
        if volume.capacity_bytes < order.bytes {
            // Nobody has been given the volume, so it holds no data.
            delete(controller, volume.volume_id, request.secrets).map_err(Failure::unknown)?;
            let made = Size::from_bytes(volume.capacity_bytes);
            let asked = Size::from_bytes(order.bytes);
            let message =
                format!("the driver {name} made a volume of {made} when asked for {asked}; ask for less");
            return Err(Failure { message, outcome: Outcome::Failed(Code::OUT_OF_RANGE) });
        }
        Ok(volume)
    }

    fn check_room(&self, controller: &ServiceClient, create: &CreateVolumeRequest) -> Result<(), Failure> {
        let request = GetCapacityRequest {
            volume_capabilities: create.volume_capabilities.clone(),
            parameters: create.parameters.clone(),
            accessible_topology: create.accessibility_requirements.requisite.first().cloned().into(),
            ..Default::default()
        };
        let space =
            controller.call(&GET_CAPACITY, &request, &SecretValues::new()).map_err(Failure::postponed)?;
        // A thin pool has little free space, and makes large volumes all the same.
        let room =
            space.maximum_volume_size.as_ref().map_or(space.available_capacity, |largest| largest.value);
        let needed = create.capacity_range.required_bytes;
        if room >= needed {
            return Ok(());
        }
        Err(Failure::postponed(format!(
            "the driver {} has room for {}, and {} is needed; free some, or ask for less",
            self.volume.driver,
            Size::from_bytes(room).rounded(),
            Size::from_bytes(needed).rounded()
        )))
    }

    pub fn delete(&self, volume: &str, secret: &Option<Key>, secrets: &Secrets) -> Result<(), Failure> {
        if let Some(record) = &self.record {
            let volume = &record.source.volume;
            return Err(Failure::postponed(format!(
                "its storage is mounted through the pv {volume}; release that grant"
            )));
        }
        // A call that timed out may still have mounted the volume, even after the call that was to undo it.
        if let Some(point) = mount_table()?.find(&paths::marks(volume, &self.volume)) {
            return Err(Failure::postponed(format!("it is still mounted at {point}; unmount that")));
        }
        delete(self.provisioner()?, self.volume.handle.clone(), look_up(secrets, secret)?)
    }

    /// Expands the volume. Returns `None` if that has to wait until the volume is mounted for writing.
    pub fn expand(
        &self,
        source: &CsiSource,
        bytes: i64,
        secrets: &Secrets,
    ) -> Result<Option<Expanded>, Failure> {
        let driver = self.driver()?;
        let name = &source.driver;
        let controller = match driver.controller_if_any()? {
            Some(controller) if controller.can(Can::Expand) => controller,
            Some(_) if driver.node()?.can(Can::Expand) => {
                return Ok(self
                    .expand_on_node(source, bytes, secrets)?
                    .then_some(Expanded { bytes, needs_node: false }));
            }
            // The driver's controller may be another process. Without the controller, the volume would only seem
            // larger.
            _ => {
                driver.controller()?;
                return Err(Failure::lasting(format!(
                    "the driver {name} cannot expand volumes; ask for the old size"
                )));
            }
        };
        if self.record.is_some() && controller.can(Can::ExpandOffline) && !controller.can(Can::ExpandOnline) {
            return Err(Failure::postponed(format!(
                "the driver {name} expands no volume that is in use; release its grants"
            )));
        }
        let request = ControllerExpandVolumeRequest {
            volume_id: source.handle.clone(),
            capacity_range: at_least(bytes),
            secrets: look_up(secrets, &source.controller_expand_secret)?,
            volume_capability: Some(source.access.capability(controller, None)).into(),
            ..Default::default()
        };
        let reply = controller.with_mount_options(&source.access.mount_options).call(
            &CONTROLLER_EXPAND_VOLUME,
            &request,
            &request.secrets,
        )?;
        if (1..bytes).contains(&reply.capacity_bytes) {
            let made = Size::from_bytes(reply.capacity_bytes);
            return Err(Failure::lasting(format!(
                "the driver {name} expanded it only to {made}; ask for that"
            )));
        }
        Ok(Some(Expanded {
            bytes: bytes.max(reply.capacity_bytes),
            needs_node: reply.node_expansion_required,
        }))
    }

    pub fn is_mounted(&self) -> bool {
        self.record.is_some()
    }

    /// Grows the volume's file system. Returns false if that has to wait until the volume is mounted for writing.
    pub fn expand_on_node(&self, source: &CsiSource, bytes: i64, secrets: &Secrets) -> Result<bool, Failure> {
        if self.record.as_ref().is_some_and(|record| record.expanded_bytes >= bytes) {
            return Ok(true);
        }
        let node = self.driver()?.node()?;
        if !node.can(Can::Expand) {
            return Ok(true);
        }
        let Some(mut record) = self.record.clone() else { return Ok(false) };
        let writer = record.live_target(&self.context.settings.boot).filter(|(_, target)| !target.read_only);
        let Some((consumer, _)) = writer else { return Ok(false) };
        let request = NodeExpandVolumeRequest {
            volume_id: source.handle.clone(),
            volume_path: record.paths().target(consumer).display().to_string(),
            capacity_range: at_least(bytes),
            staging_target_path: record.staging_path(),
            volume_capability: Some(source.access.capability(node, None)).into(),
            secrets: look_up(secrets, &source.node_expand_secret)?,
            ..Default::default()
        };
        node.with_mount_options(&source.access.mount_options).call(
            &NODE_EXPAND_VOLUME,
            &request,
            &request.secrets,
        )?;
        record.expanded_bytes = bytes;
        self.save(&record).map(|()| true)
    }

    pub(super) fn usage(&self) -> Result<Option<Usage>, Failure> {
        let node = self.driver()?.node()?;
        let Some(record) = self.record.as_ref().filter(|_| node.can(Can::TellUsage)) else { return Ok(None) };
        let Some((consumer, _)) = record.live_target(&self.context.settings.boot) else { return Ok(None) };
        let request = NodeGetVolumeStatsRequest {
            volume_id: record.source.handle.clone(),
            volume_path: record.paths().target(consumer).display().to_string(),
            staging_target_path: record.staging_path(),
            ..Default::default()
        };
        let reply =
            node.within(MEASURE_TIMEOUT).call(&NODE_GET_VOLUME_STATS, &request, &SecretValues::new())?;
        let bytes = reply.usage.iter().find(|usage| usage.unit == Unit::BYTES.into());
        Ok(bytes.map(|usage| Usage {
            used: usage.used.max(0),
            available: usage.available.max(0),
            total: usage.total.max(0),
        }))
    }

    fn provisioner(&self) -> Result<&ServiceClient, Failure> {
        let controller = self.driver()?.controller()?;
        if !controller.can(Can::CreateAndDelete) {
            let name = &self.volume.driver;
            return Err(Failure::lasting(format!(
                "the driver {name} neither creates nor deletes volumes; apply a PersistentVolume for it"
            )));
        }
        Ok(controller)
    }
}

fn delete(controller: &ServiceClient, volume_id: String, secrets: SecretValues) -> Result<(), Failure> {
    let request = DeleteVolumeRequest { volume_id, secrets, ..Default::default() };
    controller.call(&DELETE_VOLUME, &request, &request.secrets).map(drop).map_err(advise_on_missing)
}

/// Explains the failure of a call to delete. A driver must answer OK for storage that is gone, so a driver that
/// answers NOT_FOUND may be looking in the wrong place.
pub(super) fn advise_on_missing(mut failure: Failure) -> Failure {
    if failure.outcome == Outcome::Failed(Code::NOT_FOUND) {
        failure.message += ". If the storage is really gone, forget it with `nodeplug delete --force`";
    }
    failure
}

fn at_least(required_bytes: i64) -> MessageField<CapacityRange> {
    Some(CapacityRange { required_bytes, ..Default::default() }).into()
}
