//! The strict driver's snapshots and clones, which are copies of a volume's directory.

use std::fs;

use nodeplug::rpc::protos::csi::*;

use super::State;
use super::rules::require;
use crate::support::{Run, command};

pub struct Taken {
    volume: String,
    bytes: i64,
    unready_answers: usize,
    is_ready: bool,
}

impl State {
    /// The snapshot's ID is its name.
    pub(super) fn take_snapshot(
        &mut self,
        request: &CreateSnapshotRequest,
    ) -> Result<CreateSnapshotResponse, String> {
        let volume = request.source_volume_id.clone();
        let bytes = self.volume(&volume)?.bytes;
        if !self.snapshots.contains_key(&request.name) {
            self.copy(&volume, &request.name);
        }
        let new = Taken { volume, bytes, unready_answers: self.traits.unready_answers, is_ready: false };
        let taken = self.snapshots.entry(request.name.clone()).or_insert(new);
        require(taken.volume == request.source_volume_id, "that name is of another volume's snapshot")?;
        taken.is_ready = taken.unready_answers == 0;
        taken.unready_answers = taken.unready_answers.saturating_sub(1);
        let snapshot = Snapshot {
            snapshot_id: request.name.clone(),
            size_bytes: taken.bytes,
            ready_to_use: taken.is_ready,
            ..Default::default()
        };
        Ok(CreateSnapshotResponse { snapshot: Some(snapshot).into(), ..Default::default() })
    }

    pub(super) fn delete_snapshot(&mut self, request: &DeleteSnapshotRequest) -> Result<Nothing, String> {
        if self.snapshots.remove(&request.snapshot_id).is_some() {
            fs::remove_dir_all(self.storage.join(&request.snapshot_id)).unwrap();
        }
        Ok(Nothing::new())
    }

    pub(super) fn fill(&mut self, volume: &str, source: &VolumeContentSource) -> Result<(), String> {
        if let Some(snapshot) = source.snapshot.as_ref() {
            require(
                self.snapshots.get(&snapshot.id).is_some_and(|it| it.is_ready),
                "its snapshot is not ready",
            )?;
            self.copy(&snapshot.id, volume);
        } else {
            self.volume(&source.volume.id)?;
            self.copy(&source.volume.id, volume);
        }
        Ok(())
    }

    fn copy(&self, from: &str, to: &str) {
        Run::of(command("cp", &["-aT", from, to]).current_dir(&self.storage)).succeeds();
    }
}
