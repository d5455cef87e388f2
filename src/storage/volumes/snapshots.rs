//! Takes and deletes snapshots, and says what a new volume is to be filled from.

use std::collections::HashMap;

use super::session::look_up;
use super::storage::advise_on_missing;
use super::{Secrets, Session};
use crate::plugins::csi::{Can, ServiceClient};
use crate::rpc::Failure;
use crate::rpc::protos::csi::{
    CREATE_SNAPSHOT, CreateSnapshotRequest, DELETE_SNAPSHOT, DeleteSnapshotRequest, Snapshot, SourceId,
    VolumeContentSource,
};
use crate::storage::objects::Key;

/// A snapshot to take.
pub struct SnapshotOrder {
    pub name: String,
    pub parameters: HashMap<String, String>,
    pub secret: Option<Key>,
}

/// What a new volume is filled from, by the driver's ID of it.
pub enum Origin {
    Snapshot(String),
    Volume(String),
}

impl Session {
    /// Takes a snapshot of the session's volume, or finds out how an earlier call for it has fared.
    pub fn take_snapshot(&self, order: SnapshotOrder, secrets: &Secrets) -> Result<Snapshot, Failure> {
        let request = CreateSnapshotRequest {
            source_volume_id: self.volume.handle.clone(),
            name: order.name,
            secrets: look_up(secrets, &order.secret)?,
            parameters: order.parameters,
            ..Default::default()
        };
        let reply = self.snapshotter()?.call(&CREATE_SNAPSHOT, &request, &request.secrets)?;
        let snapshot = reply.snapshot.unwrap_or_default();
        if snapshot.snapshot_id.is_empty() {
            let name = &self.volume.driver;
            return Err(Failure::unknown(format!(
                "the driver {name} gave the new snapshot no ID; check its log"
            )));
        }
        Ok(snapshot)
    }

    pub fn delete_snapshot(
        &self,
        handle: &str,
        secret: &Option<Key>,
        secrets: &Secrets,
    ) -> Result<(), Failure> {
        let request = DeleteSnapshotRequest {
            snapshot_id: handle.to_owned(),
            secrets: look_up(secrets, secret)?,
            ..Default::default()
        };
        let reply = self.snapshotter()?.call(&DELETE_SNAPSHOT, &request, &request.secrets);
        reply.map(drop).map_err(advise_on_missing)
    }

    /// Fails if the driver does not announce what it takes, since it would then make an empty volume.
    pub(super) fn content_source(&self, origin: Origin) -> Result<VolumeContentSource, Failure> {
        let with_id = |id| Some(SourceId { id, ..Default::default() }).into();
        match origin {
            Origin::Snapshot(id) => {
                self.snapshotter()?;
                Ok(VolumeContentSource { snapshot: with_id(id), ..Default::default() })
            }
            Origin::Volume(id) if self.driver()?.controller()?.can(Can::CloneVolumes) => {
                Ok(VolumeContentSource { volume: with_id(id), ..Default::default() })
            }
            Origin::Volume(_) => Err(Failure::lasting(format!(
                "the driver {} cannot clone volumes; restore a snapshot instead, or copy the files",
                self.volume.driver
            ))),
        }
    }

    fn snapshotter(&self) -> Result<&ServiceClient, Failure> {
        let controller = self.driver()?.controller()?;
        if !controller.can(Can::TakeSnapshots) {
            let name = &self.volume.driver;
            return Err(Failure::lasting(format!(
                "the driver {name} has no snapshots; copy the files instead"
            )));
        }
        Ok(controller)
    }
}
