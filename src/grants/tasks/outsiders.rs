//! The step that keeps a device from being handed out while a process uses it without a grant.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;

use super::{MAX_TRIED_ALONE, Task};
use crate::grants::error::UsedByOutsiders;
use crate::grants::outsiders::describe;
use crate::grants::spec::cdi_holding;
use crate::rpc::Caller;
use crate::workloads::device_files::{Giver, Holding, SoleFile};

impl Task {
    /// `files` are those that only this grant is to have.
    pub(super) fn check_for_outsiders(&self, files: &[SoleFile], caller: Option<&Caller>) -> Result<()> {
        let client = caller.and_then(|caller| caller.peer.pid);
        let is_client = |pid| Some(pid) == client || self.waiting_commands.contains(&pid);
        let openers = self.context.outsiders.before_grant(files, is_client)?;
        if openers.is_empty() {
            return Ok(());
        }
        let mut by_giver = HashMap::new();
        let mut found = Vec::new();
        for opener in &openers {
            let SoleFile { giver, ids, number, .. } = &opener.file;
            let mut blamed = BTreeSet::new();
            if ids.len() > 1 {
                let devices = by_giver.entry(giver).or_insert_with(|| self.each_device_of(giver, ids));
                let with_file =
                    devices.iter().filter(|it| it.files.iter().any(|file| file.number == *number));
                blamed.extend(with_file.flat_map(|it| it.ids.iter().cloned()));
            }
            let blamed = if blamed.is_empty() { &**ids } else { &blamed };
            found.extend(blamed.iter().map(|id| describe(opener, Some(id))));
        }
        Err(UsedByOutsiders(found).into())
    }

    /// The files of each of these devices apart, as far as they can be found.
    fn each_device_of(&self, giver: &Giver, ids: &BTreeSet<String>) -> Vec<Holding> {
        match giver {
            Giver::Resource(resource) if ids.len() <= MAX_TRIED_ALONE => {
                ids.iter().filter_map(|id| self.allocate_alone(resource, id).ok()).collect()
            }
            Giver::DraDriver(driver) => {
                let devices = self.grant.claims().into_iter().flat_map(|part| part.prepared_devices());
                let holdings = devices.filter(|device| device.id.driver == *driver).map(|device| {
                    let names = Vec::from_iter(device.cdi_names.iter().map(String::as_str));
                    cdi_holding(giver.clone(), [device.id.label()].into(), &names, &self.catalog)
                });
                holdings.collect()
            }
            _ => Vec::new(),
        }
    }
}
