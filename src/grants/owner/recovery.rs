//! Takes up the stored grants at the daemon's start. It may block, since the owner's thread has not started.

use anyhow::{Context, Result};

use super::Owner;
use crate::base::linux::mount_table::MountTable;
use crate::base::threads::Cancel;
use crate::base::timestamp::Timestamp;
use crate::grants::core::{StoredGrant, Watched};
use crate::grants::record::Grant;
use crate::grants::{Config, Stored};
use crate::store::history::Past;
use crate::workloads::jobs::Running;

impl Owner {
    pub fn recover(&mut self, stored: Stored, past: Past, config: &Config) -> Result<()> {
        self.core.declare(config.declared(), &stored.resources, past.recent_use);
        // If the mounts cannot be listed, the first survey tries again.
        let mounts = MountTable::read().ok();
        for grant in stored.grants {
            self.take_up(grant, mounts.as_ref(), past.last_alive)?;
        }
        for cordon in stored.cordons {
            self.core.take_up_cordon(cordon);
        }
        for ticket in stored.tickets {
            // A client in another PID namespace cannot be looked for, so its place is kept for a while.
            let has_client = ticket.pid.is_none_or(|pid| !matches!(Running::find(pid), Ok(None)));
            if let Some(cgroup) = ticket.cgroup.as_ref().filter(|_| !has_client) {
                cgroup.remove_if_empty();
            }
            self.core.take_up_ticket(ticket, has_client);
        }
        self.peers.claims.begin_cleaning_up();
        for resource in stored.resources {
            self.peers.devices.remember(resource);
        }
        self.context.specs.clear(|name| self.core.lacks_only_a_spec(name))?;
        for name in self.core.holders_of_files() {
            self.restore_files_and_spec(&name)?;
        }
        self.core.resume();
        Ok(())
    }

    fn take_up(
        &mut self,
        grant: Grant,
        mounts: Option<&MountTable>,
        last_alive: Option<Timestamp>,
    ) -> Result<()> {
        let mut has_lost_a_mount = false;
        if let Some(part) = grant.volumes() {
            part.hold(&self.peers.storage);
            has_lost_a_mount = mounts.is_some_and(|mounts| part.lost_mount(mounts).is_some());
        }
        if let Some(part) = grant.claims() {
            self.peers.claims.hold(&part.consumer, part.wants.clone());
        }
        let running =
            if grant.may_be_in_use(&self.context.boot) { self.find_processes(&grant)? } else { Vec::new() };
        Ok(self.core.take_up(StoredGrant { grant, running, has_lost_a_mount, last_alive })?)
    }

    fn find_processes(&mut self, grant: &Grant) -> Result<Vec<Watched>> {
        let mut found = Vec::new();
        for process in grant.processes() {
            let unknown = || {
                format!(
                    "cannot tell whether process {} still runs with the grant {}",
                    process.pid, grant.name
                )
            };
            if let Some(running) = Running::find_again(process).with_context(unknown)? {
                found.push(self.watches.add_process(&grant.name, running).with_context(unknown)?);
            }
        }
        Ok(found)
    }

    fn restore_files_and_spec(&mut self, name: &str) -> Result<()> {
        let Some(subject) = self.core.stored_subject(name) else { return Ok(()) };
        let mut task = self.new_task(subject, Cancel::never());
        task.take_up_files()?;
        if self.core.lacks_only_a_spec(name) {
            // The first upkeep repeats a failure, and reports it.
            let _ = task.restore_spec();
        }
        self.vendor_specs = task.catalog;
        self.core.restore_spec(name, task.spec);
        Ok(())
    }
}
