//! Start-up: takes up the stored grants, and brings them in line with the machine and with the flags.

use anyhow::{Context, Result, ensure};

use super::Owner;
use super::entry::{Entry, Upkeep};
use crate::grants::Stored;
use crate::grants::mounts::VolumePart;
use crate::grants::process::Running;
use crate::grants::record::{Grant, Phase};
use crate::grants::wants::Wants;
use crate::threads::Cancel;
use crate::volumes::MountTable;

impl Owner {
    /// It may block, since the owner's thread has not started.
    pub fn recover(&mut self, stored: Stored, standing: &[(String, Wants)]) -> Result<()> {
        self.declare(standing);
        let mounts = MountTable::read().ok();
        stored.grants.into_iter().try_for_each(|grant| self.take_up(grant, mounts.as_ref()))?;
        for name in stored.resources {
            self.stocks.entry(name.clone()).or_default();
            self.around.devices.remember(name);
        }

        let names: Vec<_> = self.grants.keys().cloned().collect();
        let is_ready = |entry: &Entry| entry.upkeep(&self.workshop.boot) == Some(Upkeep::WriteSpec);
        self.workshop.specs.clear(|name| self.grants.get(name).is_some_and(is_ready))?;
        for name in &names {
            if self.grants[name].upkeep(&self.workshop.boot) == Some(Upkeep::WriteSpec) {
                let mut job = self.job(&self.grants[name], Cancel::never());
                // The first upkeep repeats a failure, and reports it.
                let _ = job.write_spec();
                self.catalog = job.catalog;
                self.grants.entry(name.clone()).and_modify(|entry| entry.spec = job.spec);
            }
            self.advance(name);
        }

        self.request_standing(standing);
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
        let is_lost = |part: &VolumePart| mounts.is_some_and(|table| part.has_lost_a_mount(table));
        let has_lost_a_part = grant.volumes().is_some_and(is_lost);
        let mut entry = Entry { has_lost_a_part, is_adopted, ..Entry::new(grant) };
        if entry.grant.boot == self.workshop.boot && !is_intent {
            for process in entry.grant.processes().collect::<Vec<_>>() {
                let unknown = || {
                    format!("cannot tell whether process {} still runs with the grant {name}", process.pid)
                };
                if let Some(running) = Running::find_again(process).with_context(unknown)? {
                    entry.follow(running, &self.exits).with_context(unknown)?;
                }
            }
        }
        self.grants.insert(name, entry);
        Ok(())
    }
}
