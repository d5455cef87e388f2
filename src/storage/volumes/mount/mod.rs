//! Mounts a CSI volume for a consumer.
//!
//! `steps` makes the calls to the driver. This file chooses the record that they start from, checks their result,
//! and gives the files their group and label.

mod steps;

use std::path::Path;

use super::group::give_to_group;
use super::label::label_for_containers;
use super::local::real_device;
use super::paths::Paths;
use super::record::Record;
use super::{Consumer, CsiSource, MountRequest, Mounted, Secrets, Session, Sizes, joined};
use crate::base::linux::mount_table::{MountTable, real_path};
use crate::plugins::csi::{Can, ServiceClient};
use crate::rpc::Failure;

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
        let paths = record.paths();
        let read_only = request.read_only || source.read_only;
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
    /// The group that nodeplug itself must give the files to, if any.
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

    fn finish(&self, read_only: bool, table: &MountTable) -> Result<Mounted, Failure> {
        let target = self.paths.target(&self.consumer.uid);
        let is_device = self.source.access.is_block;
        let mount_point = Some(real_path(&target)).filter(|point| table.has(point));
        let host_path = match mount_point {
            _ if is_device => real_device(&target).map_err(|_| self.invisible(&target))?,
            Some(_) => target.display().to_string(),
            None => return Err(self.invisible(&target)),
        };
        let mut warnings = Vec::new();
        let cancel = &self.session.cancel;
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
