//! Attaches, stages and publishes a CSI volume, as far as that has not been done.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use super::group::give_to_group;
use super::label::label_for_containers;
use super::local::real_device;
use super::other_mounts::VolumeMounts;
use super::paths::Paths;
use super::record::{Record, Step};
use super::session::look_up;
use super::{Consumer, CsiSource, MountRequest, Mounted, Secrets, Session, Sizes, joined, mount_table};
use crate::base::linux::mount_table::{MountTable, real_place};
use crate::base::threads::Backoff;
use crate::plugins::csi::{Can, ServiceClient};
use crate::rpc::protos::csi::{
    CONTROLLER_PUBLISH_VOLUME, ControllerPublishVolumeRequest, NODE_PUBLISH_VOLUME, NODE_STAGE_VOLUME,
    NODE_UNPUBLISH_VOLUME, NodePublishVolumeRequest, NodeStageVolumeRequest,
};
use crate::rpc::{Code, Failure, Outcome};
use crate::views::POD_NAMESPACE;

/// How long a disk may take to appear on the machine after it is attached, even for a request that does not wait.
const DISK_PATIENCE: Duration = Duration::from_secs(5);
const DISK_PAUSES: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(1) };

struct Mounting<'a> {
    session: &'a Session,
    node: &'a ServiceClient,
    source: &'a CsiSource,
    consumer: &'a Consumer,
    secrets: &'a Secrets,
    paths: Paths,
    record: Record,
}

impl Session {
    pub(super) fn mount(
        &mut self,
        source: &CsiSource,
        consumer: &Consumer,
        request: &MountRequest,
        secrets: &Secrets,
    ) -> Result<Mounted, Failure> {
        let node = &self.driver()?.node()?.with_mount_options(&source.access.mount_options);
        let record = self.record_for(source, request.sizes)?;
        let (paths, read_only) = (record.paths(), request.read_only || source.read_only);
        let mut mounting = Mounting { session: self, node, source, consumer, secrets, paths, record };
        if request.is_first {
            mounting.check_group(read_only)?;
        }
        mounting.record.targets.entry(consumer.uid.clone()).or_default().read_only = read_only;
        let table = mounting.take_steps(request.is_first);
        let saved = self.save(&mounting.record);
        let table = table?;
        saved?;

        let mounted = mounting.finish(read_only, &table)?;
        self.record = Some(mounting.record);
        if request.sizes.file_system < request.sizes.volume {
            // The volume is usable as it is. The binder tries again, and reports a failure.
            let _ = self.expand_on_node(source, request.sizes.volume, secrets);
        }
        Ok(mounted)
    }

    fn record_for(&self, source: &CsiSource, sizes: Sizes) -> Result<Record, Failure> {
        let settings = &self.context.settings;
        match &self.record {
            _ if settings.root.to_str().is_none() => {
                Err(Failure::lasting("--root-dir is not UTF-8, as CSI needs; choose another path"))
            }
            Some(record) if record.source.volume != source.volume => Err(Failure::postponed(format!(
                "its storage is in use through the pv {}, which has the same volumeHandle; give each its own",
                record.source.volume
            ))),
            Some(record) => {
                let mut record = Record { source: source.clone(), ..record.clone() };
                record.enter_boot(&settings.boot);
                Ok(record)
            }
            None if self.is_full => Err(Failure::postponed(format!(
                "the driver {} has as many volumes on this machine as it allows; release one",
                source.driver
            ))),
            None => Ok(Record::new(
                source.clone(),
                settings.root.clone(),
                settings.boot.clone(),
                sizes.file_system,
            )),
        }
    }
}

impl Mounting<'_> {
    /// The group that it falls to us to give the files to.
    fn group(&self, read_only: bool) -> Option<u32> {
        let is_ours = !read_only && !self.source.access.is_block && !self.node.can(Can::MountForGroup);
        self.consumer.group.filter(|_| is_ours)
    }

    fn check_group(&self, read_only: bool) -> Result<(), Failure> {
        if self.group(read_only).is_none() || !self.source.lacks_fs_type {
            return Ok(());
        }
        let driver = &self.source.driver;
        Err(Failure::lasting(format!(
            "--fs-group cannot be carried out, since the volume has no file system type; apply a CSIDriver {driver} \
             with fsGroupPolicy: File. New volumes get a type from their class, or from the daemon's \
             --default-fstype={driver}=ext4"
        )))
    }

    /// Returns the mounts as they are afterwards.
    fn take_steps(&mut self, is_first: bool) -> Result<MountTable, Failure> {
        self.forget_lost_mounts(is_first)?;
        let was_attached = self.record.attached == Step::Done;
        self.attach()?;
        let is_newly_attached = !was_attached && self.record.attached == Step::Done;
        let (began, cancel) = (Instant::now(), &self.session.cancel);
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
        // A new grant's failed call is only repeated. To undo it could end what a slow driver has begun.
        let published = *self.record.published(&self.consumer.uid);
        let was_published = if is_first { published == Step::Done } else { published != Step::NotDone };
        if self.record.staged != Step::Done && !was_published {
            return Ok(());
        }
        let (table, target) = (mount_table()?, self.paths.target(&self.consumer.uid));
        // Publishing from there would put the data on the machine's own disk.
        if self.record.staging_is_mount && !table.has_at_or_below(&real_place(&self.paths.staging)) {
            self.record.staged.doubt();
        }
        // A driver may make a device file in place of a mount.
        let is_device =
            *self.record.published(&self.consumer.uid) == Step::Done && self.source.access.is_block;
        let is_there = table.has(&real_place(&target)) || (is_device && real_device(&target).is_ok());
        // Otherwise a driver may count the path twice, or take a device file of an earlier boot for good.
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
        let (driver, source) = (self.session.driver()?, self.source);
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
        // The driver may have attached it before it failed, and no mount table would show that.
        if let Err(Failure { outcome: Outcome::Failed(Code::INTERNAL | Code::UNKNOWN), .. }) = reply {
            self.record.attached = Step::Unknown;
        }
        self.record.publish_context = reply?.publish_context;
        Ok(())
    }

    fn stage(&mut self) -> Result<(), Failure> {
        let (node, source) = (self.node, self.source);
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
        let (session, paths) = (self.session, self.record.paths());
        self.take_step(
            |record| &mut record.staged,
            || {
                paths.prepare_staging(&session.context.settings.node_name)?;
                node.call(&NODE_STAGE_VOLUME, &request, &request.secrets)
            },
        )?;
        // A wrong yes costs one more call. After a wrong no, a lost mount would send data to the machine's own disk.
        let staging = real_place(&self.paths.staging);
        self.record.staging_is_mount = mount_table().map_or(true, |table| table.has_at_or_below(&staging));
        Ok(())
    }

    fn publish(&mut self) -> Result<(), Failure> {
        let (node, source, consumer) = (self.node, self.source, self.consumer);
        if *self.record.published(&consumer.uid) == Step::Done {
            return Ok(());
        }
        let pod = [
            ("pod.name", &*consumer.name),
            ("pod.namespace", POD_NAMESPACE),
            ("pod.uid", &consumer.uid),
            ("serviceAccount.name", "default"),
            ("ephemeral", "false"),
        ];
        let pod = pod.map(|(key, value)| (format!("csi.storage.k8s.io/{key}"), value.to_owned()));
        let request = NodePublishVolumeRequest {
            volume_id: source.handle.clone(),
            publish_context: self.record.publish_context.clone(),
            staging_target_path: self.record.staging_path(),
            target_path: self.paths.target(&consumer.uid).display().to_string(),
            volume_capability: Some(source.access.capability(node, consumer.group)).into(),
            readonly: self.record.targets[&consumer.uid].read_only,
            secrets: look_up(self.secrets, &source.publish_secret)?,
            volume_context: source
                .attributes
                .clone()
                .into_iter()
                .chain(pod.into_iter().filter(|_| source.wants_pod_info))
                .collect(),
            ..Default::default()
        };
        let (session, paths) = (self.session, self.record.paths());
        let call = || {
            paths.prepare_target(consumer, &session.context.settings.node_name)?;
            node.call(&NODE_PUBLISH_VOLUME, &request, &request.secrets)
        };
        self.take_step(|record| record.published(&consumer.uid), call).map(drop)
    }

    /// Stores the intent, along with the result of the step before.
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

    fn finish(&self, read_only: bool, table: &MountTable) -> Result<Mounted, Failure> {
        let (target, is_device) = (self.paths.target(&self.consumer.uid), self.source.access.is_block);
        let mount_point = Some(real_place(&target)).filter(|point| table.has(point));
        let host_path = match mount_point {
            _ if is_device => real_device(&target).map_err(|_| self.invisible(&target))?,
            Some(_) => target.display().to_string(),
            None => return Err(self.invisible(&target)),
        };
        let (mut warnings, cancel) = (Vec::new(), &self.session.cancel);
        match self.group(read_only) {
            Some(group) if self.source.allows_group_change => {
                warnings.extend(give_to_group(&target, group, cancel)?)
            }
            Some(_) => {
                let driver = &self.source.driver;
                warnings.push(format!(
                    "it keeps its group; to change that, apply a CSIDriver {driver} with fsGroupPolicy: File"
                ));
            }
            None => {}
        }
        if let Some(point) = mount_point.as_ref().filter(|_| !is_device && !read_only) {
            warnings.extend(label_for_containers(point, table, cancel)?);
        }
        let volume = self.source.volume.clone();
        Ok(Mounted {
            volume,
            host_path,
            is_device,
            is_path_of_device: false,
            read_only,
            options: Vec::new(),
            mount_point,
            warning: joined(warnings),
            location: None,
        })
    }

    fn invisible(&self, target: &Path) -> Failure {
        Failure::lasting(format!(
            "the driver {} reported success, but the host sees no mount at {}; if it runs in a container, \
             give it {} at the same path, with rshared propagation",
            self.source.driver,
            target.display(),
            self.record.root.display()
        ))
    }
}
