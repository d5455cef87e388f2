//! Start-up: takes up the stored grants, and brings them in line with the machine and with the flags.

use anyhow::{Context, Result, ensure};

use super::Owner;
use super::entry::{Entry, Upkeep};
use super::jobs::LiveJob;
use crate::base::linux::mount_table::MountTable;
use crate::base::threads::Cancel;
use crate::grants::mounts::VolumePart;
use crate::grants::record::{Grant, Phase};
use crate::grants::{Config, Stored};
use crate::workloads::jobs::Running;

impl Owner {
    /// It may block, since the owner's thread has not started.
    pub fn recover(&mut self, stored: Stored, config: &Config) -> Result<()> {
        self.control_group = config.control_group;
        self.declare(&config.standing);
        let mounts = MountTable::read().ok();
        stored.grants.into_iter().try_for_each(|grant| self.take_up(grant, mounts.as_ref()))?;
        for name in stored.resources {
            self.stocks.entry(name.clone()).or_default();
            self.around.devices.remember(name);
        }

        let names: Vec<_> = self.grants.keys().cloned().collect();
        let is_ready = |entry: &Entry| entry.upkeep(&self.workshop.boot) == Some(Upkeep::WriteSpec);
        self.workshop.specs.clear(|name| self.grants.get(name).is_some_and(is_ready))?;
        names.iter().try_for_each(|name| self.restore_files_and_spec(name))?;
        for name in &names {
            self.review_job(name);
            self.advance(name);
        }

        self.request_standing(&config.standing);
        Ok(())
    }

    fn restore_files_and_spec(&mut self, name: &str) -> Result<()> {
        let entry = &self.grants[name];
        // The replies of an earlier boot may name files that are now another device's.
        if entry.grant.boot != self.workshop.boot || entry.grant.phase == Phase::Acquiring {
            return Ok(());
        }
        let mut task = self.task(entry, Cancel::never());
        task.take_up_files()?;
        if entry.upkeep(&self.workshop.boot) == Some(Upkeep::WriteSpec) {
            // The first upkeep repeats a failure, and reports it.
            let _ = task.restore_spec();
        }
        self.catalog = task.catalog;
        self.grants.entry(name.to_owned()).and_modify(|entry| entry.spec = task.spec);
        Ok(())
    }

    fn take_up(&mut self, mut grant: Grant, mounts: Option<&MountTable>) -> Result<()> {
        let name = grant.name.clone();
        let is_declared = self.is_declared(&grant);
        if grant.standing && !is_declared && grant.phase == Phase::Held {
            // This needs no commit: while the flags stay as they are, each start comes to the same decision.
            grant.phase = Phase::Released;
        }
        let is_adopted = is_declared && !grant.standing;
        grant.standing |= is_declared;

        // Others may hold the devices of an intent by now.
        let is_intent = grant.phase == Phase::Acquiring;
        ensure!(
            is_intent || self.book(&grant),
            "the store gives a device of the grant {name} to another too; restore the store from a backup"
        );
        grant.volumes().inspect(|part| part.hold(&self.around.storage));
        grant.claims().inspect(|part| self.around.claims.hold(&part.consumer, part.wants.clone()));
        // If the mounts cannot be listed, the next survey tries again.
        let is_lost = |part: &VolumePart| mounts.is_some_and(|table| part.lost_mount(table).is_some());
        let has_lost_a_part = grant.volumes().is_some_and(is_lost);
        let mut entry = Entry { has_lost_a_part, is_adopted, ..Entry::new(grant) };
        if entry.grant.boot == self.workshop.boot && !is_intent {
            entry.job = entry.grant.command.and(entry.grant.job.as_ref()).map(|_| LiveJob::default());
            for process in entry.grant.processes().collect::<Vec<_>>() {
                let unknown = || {
                    format!("cannot tell whether process {} still runs with the grant {name}", process.pid)
                };
                if let Some(running) = Running::find_again(process).with_context(unknown)? {
                    entry.follow(running, &self.exits).with_context(unknown)?;
                }
            }
        }
        self.tally.add(entry.grant.user.uid);
        self.grants.insert(name, entry);
        Ok(())
    }
}
