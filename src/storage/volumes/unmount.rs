//! Unpublishes a CSI volume and, after its last consumer, unstages and detaches it.

use std::path::Path;

use super::other_mounts::VolumeMounts;
use super::record::{Record, Step};
use super::session::look_up;
use super::{Secrets, Session, mount_table};
use crate::base::linux::mount_table::real_path;
use crate::base::text::clipped;
use crate::plugins::csi::SecretValues;
use crate::rpc::protos::csi::{
    CONTROLLER_UNPUBLISH_VOLUME, ControllerUnpublishVolumeRequest, NODE_UNPUBLISH_VOLUME,
    NODE_UNSTAGE_VOLUME, Nothing, PathRequest,
};
use crate::rpc::{Code, Failure, Method, Outcome};

struct Unmounting<'a> {
    session: &'a Session,
    record: Record,
    abandon: bool,
}

impl Session {
    pub(super) fn unmount(&self, consumer: &str, abandon: bool, secrets: &Secrets) -> Result<(), Failure> {
        let Some(record) = self.record.clone().filter(|record| record.targets.contains_key(consumer)) else {
            return Ok(());
        };
        let mut unmounting = Unmounting { session: self, record, abandon };
        let checked = unmounting.check_other_mounts(consumer);
        checked.and_then(|()| unmounting.undo_all(consumer, secrets)).map_err(|failure| Failure {
            message: format!("cannot unmount the pv {}: {failure}", unmounting.record.source.volume),
            ..failure
        })
    }

    pub(super) fn call_on_path(
        &self,
        method: &Method<PathRequest, Nothing>,
        path: &Path,
    ) -> Result<Nothing, Failure> {
        let volume_id = self.volume.handle.clone();
        let path = path.display().to_string();
        let request = PathRequest { volume_id, path, ..Default::default() };
        self.driver()?.node()?.call(method, &request, &SecretValues::new())
    }
}

impl Unmounting<'_> {
    /// Fails if this is the last consumer and someone else has mounted the volume. The check must run before the
    /// volume is unpublished, since our own mounts show which device to look for.
    fn check_other_mounts(&self, consumer: &str) -> Result<(), Failure> {
        let is_last = self
            .record
            .targets
            .iter()
            .all(|(uid, target)| uid == consumer || target.published == Step::NotDone);
        let Some(earlier) = self.record.earlier_mounts.as_ref().filter(|_| is_last) else {
            return Ok(());
        };
        let table = mount_table()?;
        let others = VolumeMounts::of(&self.record, consumer, &table).others()?;
        let Some(later) = others.iter().find(|mount| !earlier.iter().any(|point| mount.is_at(point))) else {
            return Ok(());
        };
        let point = clipped(&later.point.to_string_lossy());
        Err(Failure::postponed(match later.process {
            None => format!("it is also mounted at {point}; unmount that"),
            Some(pid) => format!("the container of process {pid} still has it at {point}; stop that"),
        }))
    }

    fn undo_all(&mut self, consumer: &str, secrets: &Secrets) -> Result<(), Failure> {
        let session = self.session;
        let source = self.record.source.clone();
        let paths = self.record.paths();
        let target = paths.target(consumer);
        self.undo(
            |record| record.published(consumer),
            Some(&target),
            || session.call_on_path(&NODE_UNPUBLISH_VOLUME, &target),
        )?;
        paths.clear_target(consumer);

        if self.record.targets.values().all(|target| target.published == Step::NotDone) {
            let staging = &paths.staging;
            self.undo(
                |record| &mut record.staged,
                Some(staging),
                || session.call_on_path(&NODE_UNSTAGE_VOLUME, staging),
            )?;
            paths.clear_staging();

            let node_id = self.record.node_id.clone();
            self.undo(
                |record| &mut record.attached,
                None,
                || {
                    let secrets = look_up(secrets, &source.attach_secret)?;
                    let request = ControllerUnpublishVolumeRequest {
                        volume_id: source.handle.clone(),
                        node_id,
                        secrets,
                        ..Default::default()
                    };
                    session.driver()?.controller()?.call(
                        &CONTROLLER_UNPUBLISH_VOLUME,
                        &request,
                        &request.secrets,
                    )
                },
            )?;
        }
        self.record.targets.remove(consumer);
        session.save(&self.record)
    }

    /// Undoes one step, and succeeds only if nothing is mounted at `path` afterwards. Before the call it stores the
    /// intent, along with the result of the previous step.
    fn undo(
        &mut self,
        step: impl Fn(&mut Record) -> &mut Step,
        path: Option<&Path>,
        call: impl FnOnce() -> Result<Nothing, Failure>,
    ) -> Result<(), Failure> {
        let before = *step(&mut self.record);
        step(&mut self.record).doubt();
        let answer = match before {
            Step::NotDone => Ok(()),
            _ => self.session.save(&self.record).and_then(|()| call()).map(drop),
        };
        let still_mounted = match path.map(real_path) {
            Some(path) => mount_table()?.has_at_or_below(&path).then_some(path),
            None => None,
        };
        match (answer, still_mounted) {
            (Ok(()), None) => {}
            (Ok(()), Some(path)) => {
                return Err(Failure::unknown(format!(
                    "{} is still mounted, though its driver has let go of it; unmount it yourself",
                    path.display()
                )));
            }
            (Err(failure), Some(path)) if self.abandon => {
                return Err(Failure::unknown(format!(
                    "{failure}. To abandon it, first unmount {}",
                    path.display()
                )));
            }
            // NOT_FOUND is accepted for a step with a path, where the mount table confirms it. After a detach, it
            // means that the volume may still be attached.
            (Err(Failure { outcome: Outcome::Failed(Code::NOT_FOUND), .. }), None) if path.is_some() => {}
            (Err(failure), None) if self.abandon || (before == Step::Refused && !failure.may_pass()) => {
                let volume = &self.record.source.volume;
                log::warn!(
                    "gave up undoing a step of the pv {volume}, which its driver may still hold: {failure}"
                );
            }
            (Err(failure), _) => return Err(failure),
        }
        *step(&mut self.record) = Step::NotDone;
        Ok(())
    }
}
