//! The calls to a driver that attach, stage and publish a volume, as far as that has not been done.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::Mounting;
use crate::base::linux::mount_table::{MountTable, real_path};
use crate::base::threads::Backoff;
use crate::plugins::csi::Can;
use crate::rpc::protos::csi::{
    CONTROLLER_PUBLISH_VOLUME, ControllerPublishVolumeRequest, NODE_PUBLISH_VOLUME, NODE_STAGE_VOLUME,
    NODE_UNPUBLISH_VOLUME, NodePublishVolumeRequest, NodeStageVolumeRequest,
};
use crate::rpc::{Code, Failure, Outcome};
use crate::storage::volumes::local::real_device;
use crate::storage::volumes::other_mounts::VolumeMounts;
use crate::storage::volumes::record::{Record, Step};
use crate::storage::volumes::session::look_up;
use crate::storage::volumes::{Consumer, mount_table};
use crate::views::POD_NAMESPACE;

/// How long a disk may take to appear on the machine after it is attached, even for a request that does not wait.
const DISK_PATIENCE: Duration = Duration::from_secs(5);
const DISK_PAUSES: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(1) };

impl Mounting<'_> {
    /// Attaches, stages and publishes the volume, and returns the mount table as it is afterwards.
    pub(super) fn take_steps(&mut self, is_first: bool) -> Result<MountTable, Failure> {
        self.forget_lost_mounts(is_first)?;
        let was_attached = self.record.attached == Step::Done;
        self.attach()?;
        let is_newly_attached = !was_attached && self.record.attached == Step::Done;
        let began = Instant::now();
        let cancel = &self.session.cancel;
        let may_lack_its_disk = |failure: &Failure| {
            let is_answer = matches!(failure.outcome, Outcome::Failed(_));
            is_newly_attached && is_answer && failure.is_worth_repeating() && began.elapsed() < DISK_PATIENCE
        };
        DISK_PAUSES.retry(cancel, || self.stage().and_then(|()| self.publish()), may_lack_its_disk)?;

        let table = mount_table()?;
        if self.record.earlier_mounts.is_none() {
            let others = VolumeMounts::of(&self.record, &self.consumer.uid, &table).others()?;
            let points: BTreeSet<_> = others.into_iter().map(|mount| mount.point).collect();
            self.record.earlier_mounts = Some(points.into_iter().collect());
        }
        Ok(table)
    }

    fn forget_lost_mounts(&mut self, is_first: bool) -> Result<(), Failure> {
        // For a new grant, a failed call is repeated and not undone. Undoing it could end what a slow driver has
        // begun.
        let published = *self.record.published(&self.consumer.uid);
        let was_published = if is_first { published == Step::Done } else { published != Step::NotDone };
        if self.record.staged != Step::Done && !was_published {
            return Ok(());
        }
        let table = mount_table()?;
        let target = self.paths.target(&self.consumer.uid);
        // Publishing from a staging path that has lost its mount would put the data on the machine's own disk.
        if self.record.staging_is_mount && !table.has_at_or_below(&real_path(&self.paths.staging)) {
            self.record.staged.doubt();
        }
        // A driver may make a device file in place of a mount.
        let is_device =
            *self.record.published(&self.consumer.uid) == Step::Done && self.source.access.is_block;
        let is_there = table.has(&real_path(&target)) || (is_device && real_device(&target).is_ok());
        // A lost target is unpublished first. Otherwise a driver may count the path twice, or take a device file of
        // an earlier boot to be valid.
        if was_published && !is_there {
            *self.record.published(&self.consumer.uid) = Step::Unknown;
            self.session.save(&self.record)?;
            match self.session.call_on_path(&NODE_UNPUBLISH_VOLUME, &target) {
                Err(failure) if failure.may_pass() => return Err(failure),
                _ => {}
            }
        }
        Ok(())
    }

    fn attach(&mut self) -> Result<(), Failure> {
        let driver = self.session.driver()?;
        let source = self.source;
        let controller = match source.attach_required {
            _ if self.record.attached == Step::Done => None,
            Some(false) => None,
            Some(true) => Some(driver.controller().map_err(|failure| match failure.may_pass() {
                true => failure,
                false => Failure::lasting(format!(
                    "{failure}. If it attaches nothing, say attachRequired: false in its CSIDriver"
                )),
            })?),
            None => driver.controller_if_any()?,
        };
        let Some(controller) = controller.filter(|controller| controller.can(Can::Attach)) else {
            return Ok(());
        };
        if self.record.attached != Step::NotDone && self.record.node_id != driver.info.node_id {
            return Err(Failure::lasting(format!(
                "it is attached to the node {:?}, and its driver now says {:?}; release its grants, and acquire them again",
                self.record.node_id, driver.info.node_id
            )));
        }
        self.record.node_id.clone_from(&driver.info.node_id);
        let request = ControllerPublishVolumeRequest {
            volume_id: source.handle.clone(),
            node_id: driver.info.node_id.clone(),
            volume_capability: Some(source.access.capability(controller, None)).into(),
            readonly: source.read_only && controller.can(Can::AttachReadOnly),
            secrets: look_up(self.secrets, &source.attach_secret)?,
            volume_context: source.attributes.clone(),
            ..Default::default()
        };
        let controller = controller.with_mount_options(&source.access.mount_options);
        let call = || controller.call(&CONTROLLER_PUBLISH_VOLUME, &request, &request.secrets);
        let reply = self.take_step(|record| &mut record.attached, call);
        // The driver may have attached the volume before it failed, and no mount table would show that.
        if let Err(Failure { outcome: Outcome::Failed(Code::INTERNAL | Code::UNKNOWN), .. }) = reply {
            self.record.attached = Step::Unknown;
        }
        self.record.publish_context = reply?.publish_context;
        Ok(())
    }

    fn stage(&mut self) -> Result<(), Failure> {
        let node = self.node;
        let source = self.source;
        if self.record.staged == Step::Done || !node.can(Can::Stage) {
            return Ok(());
        }
        let request = NodeStageVolumeRequest {
            volume_id: source.handle.clone(),
            publish_context: self.record.publish_context.clone(),
            staging_target_path: self.paths.staging.display().to_string(),
            volume_capability: Some(source.access.capability(node, self.consumer.group)).into(),
            secrets: look_up(self.secrets, &source.stage_secret)?,
            volume_context: source.attributes.clone(),
            ..Default::default()
        };
        let session = self.session;
        let paths = self.record.paths();
        self.take_step(
            |record| &mut record.staged,
            || {
                paths.prepare_staging(&session.context.settings.node_name)?;
                node.call(&NODE_STAGE_VOLUME, &request, &request.secrets)
            },
        )?;
        // If the mount table cannot be read, assume a mount. A wrong `true` costs one more call, but after a wrong
        // `false` a lost mount would send data to the machine's own disk.
        let staging = real_path(&self.paths.staging);
        self.record.staging_is_mount = mount_table().map_or(true, |table| table.has_at_or_below(&staging));
        Ok(())
    }

    fn publish(&mut self) -> Result<(), Failure> {
        let node = self.node;
        let source = self.source;
        let consumer = self.consumer;
        if *self.record.published(&consumer.uid) == Step::Done {
            return Ok(());
        }
        let mut volume_context = source.attributes.clone();
        if source.wants_pod_info {
            volume_context.extend(pod_info(consumer));
        }
        let request = NodePublishVolumeRequest {
            volume_id: source.handle.clone(),
            publish_context: self.record.publish_context.clone(),
            staging_target_path: self.record.staging_path(),
            target_path: self.paths.target(&consumer.uid).display().to_string(),
            volume_capability: Some(source.access.capability(node, consumer.group)).into(),
            readonly: self.record.targets[&consumer.uid].read_only,
            secrets: look_up(self.secrets, &source.publish_secret)?,
            volume_context,
            ..Default::default()
        };
        let session = self.session;
        let paths = self.record.paths();
        let call = || {
            paths.prepare_target(consumer, &session.context.settings.node_name)?;
            node.call(&NODE_PUBLISH_VOLUME, &request, &request.secrets)
        };
        self.take_step(|record| record.published(&consumer.uid), call).map(drop)
    }

    /// Makes the call for one step, and notes its outcome in the record. Before the call it stores the intent,
    /// along with the result of the previous step.
    fn take_step<T>(
        &mut self,
        step: impl Fn(&mut Record) -> &mut Step,
        call: impl FnOnce() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        if self.session.cancel.is_cancelled() {
            return Err(Failure::postponed("it is no longer wanted"));
        }
        let before = std::mem::replace(step(&mut self.record), Step::Unknown);
        let mut result = self.session.save(&self.record).and_then(|()| call());
        // kubelet takes this code to mean that the driver is busy, and may have begun.
        if let Err(failure @ Failure { outcome: Outcome::Failed(Code::RESOURCE_EXHAUSTED), .. }) = &mut result
        {
            failure.outcome = Outcome::Unknown;
        }
        *step(&mut self.record) = match (result.as_ref().map_err(|failure| failure.outcome), before) {
            (Ok(_), _) => Step::Done,
            (Err(Outcome::Postponed), _) => before,
            (Err(Outcome::Failed(_) | Outcome::Lasting), Step::NotDone | Step::Refused) => Step::Refused,
            (Err(_), _) => Step::Unknown,
        };
        result
    }
}

/// The keys with which kubelet tells a driver about the pod that a volume is published for.
fn pod_info(consumer: &Consumer) -> [(String, String); 5] {
    let pod = [
        ("pod.name", &*consumer.name),
        ("pod.namespace", POD_NAMESPACE),
        ("pod.uid", &consumer.uid),
        ("serviceAccount.name", "default"),
        ("ephemeral", "false"),
    ];
    pod.map(|(key, value)| (format!("csi.storage.k8s.io/{key}"), value.to_owned()))
}
