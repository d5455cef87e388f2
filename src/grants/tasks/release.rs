//! The steps by which a task releases a grant, or undoes an attempt to acquire one.

use std::time::Instant;

use anyhow::{Result, anyhow, ensure};

use super::Task;
use crate::base::timestamp::Timestamp;
use crate::grants::core::Release;
use crate::grants::parts::UndoOptions;
use crate::grants::record::{Grant, Phase};
use crate::store::history::HistoryRow;
use crate::store::{Table, WaitUntil};
use crate::views::HoldView;

impl Task {
    /// Nothing is freed while a process runs with the grant. With `force`, such processes are killed first. With
    /// `abandon` too, the release goes on even if they do not end.
    pub(super) fn release(&mut self, is_in_use: bool, how: Release) -> Result<()> {
        let mut pending = self.pending_hooks()?;
        if how.skip_hooks && !pending.remaining.is_empty() {
            self.context.blockers.close(self.grant.id)?;
            log::warn!("the grant {} is released without its blocking hooks", self.grant.name);
            pending.skipped = std::mem::take(&mut pending.remaining);
        }
        // After a crash, the next daemon finds by itself that a command has ended. If nothing else is left to do, one
        // commit less lets the next job start sooner.
        let has_only_ended = self.grant.command.is_some() && !is_in_use;
        let needs_commit = !has_only_ended || self.grant.needs_drivers() || !pending.remaining.is_empty();
        let hold = self.final_hold().filter(|_| !is_in_use);
        let mark = |grant: &mut Grant| {
            grant.phase = Phase::Released;
            grant.pending_hooks = Some(pending);
            grant.hold = hold;
        };
        if needs_commit {
            self.commit(mark)?;
        } else {
            mark(&mut self.grant);
        }
        self.remove_spec()?;
        let has_restored = self.record_restored_containers()?;
        if has_restored || is_in_use {
            if how.terminate
                && let Err(cause) = self.terminate_users()
            {
                log::warn!(
                    "cannot send SIGTERM to all that runs with the grant {}: {cause}",
                    self.grant.name
                );
            }
            if !how.force {
                return Ok(());
            }
            ensure!(
                !has_restored || how.is_by_admin(),
                "root has restored a container with it, and only root may end that; ask them"
            );
            match self.kill_users() {
                Err(cause) if how.abandon => {
                    log::warn!("the grant {} is released while in use: {cause:#}", self.grant.name)
                }
                killed => killed
                    .map_err(|cause| anyhow!("{cause:#}. To free it all the same, root can add --abandon"))?,
            }
            self.commit(|grant| {
                grant.command = None;
                grant.containers.clear();
            })?;
        }
        self.tear_down(how.abandon, None)
    }

    /// Finishes a release, once all that was known to run with the grant has ended.
    pub(super) fn finish_release(&mut self) -> Result<()> {
        if self.grant.phase == Phase::Released && self.record_restored_containers()? {
            return Ok(());
        }
        self.tear_down(false, None)
    }

    /// What the history is to have of the grant, given that nothing runs with it any more.
    fn final_hold(&self) -> Option<HoldView> {
        let ended_now = |hold: HoldView| HoldView { until: hold.until.or(Some(Timestamp::now())), ..hold };
        self.grant.hold.clone().or_else(|| self.hold.clone().map(ended_now))
    }

    /// Frees the devices ahead of the other parts, unless a hook still blocks them.
    fn give_devices_back(&mut self) -> Result<()> {
        self.awaits_hooks = !self.run_blocking_hooks()?;
        if self.grant.has_devices() && !self.awaits_hooks {
            match self.grant.phase {
                Phase::Acquiring => self.grant.drop_devices(),
                _ => self.commit(Grant::drop_devices)?,
            }
            self.owner.note_freed_devices();
        }
        Ok(())
    }

    /// Undoes the grant's parts and deletes its record. It waits for drivers until the `deadline`, and does not
    /// wait for hooks.
    pub(super) fn tear_down(&mut self, abandon: bool, deadline: Option<Instant>) -> Result<()> {
        self.grant.hold = self.final_hold();
        self.remove_spec()?;
        self.remove_cgroup();
        // A driver may take long over a volume, or never finish, and others may be waiting for the devices.
        if self.grant.needs_drivers() {
            self.give_devices_back()?;
        } else {
            self.awaits_hooks = !self.run_blocking_hooks()?;
        }
        let options = UndoOptions { is_rollback: self.grant.phase == Phase::Acquiring, abandon, deadline };
        // Every part is undone even if another's driver fails. The first failure is returned.
        let mut undone = Ok(());
        for part in self.grant.parts.iter_mut().rev() {
            let result = part.undo(&self.plugins, options);
            undone = undone.and(result);
        }
        undone?;
        if self.awaits_hooks {
            // Its volume claims and resource claims may go to other grants from here on, so a restart must not hold
            // them again.
            let drop_claims = |grant: &mut Grant| grant.parts.retain(|part| part.devices().is_some());
            return if self.grant.needs_drivers() { self.commit(drop_claims) } else { Ok(()) };
        }
        let row = self.grant.hold.clone().map(|hold| HistoryRow { id: self.grant.id, hold });
        // This commit need not be durable. If a power cut brings a job's record back, the next daemon finds that the
        // job has ended, and releases the grant again.
        let is_plain_job = self.grant.job_command().is_some() && !self.grant.needs_drivers();
        let wait = if is_plain_job { WaitUntil::Written } else { WaitUntil::Synced };
        if let Err(error) = self.context.store.delete_grant(&self.grant.name, row.as_ref(), wait) {
            if self.grant.phase != Phase::Acquiring {
                return Err(error);
            }
            // An intent holds no device in the store, and is safe to undo twice. So a full disk leaves nothing
            // reserved, and the record goes once there is space.
            self.context.store.write_later(Table::Grants, vec![(self.grant.name.clone(), None)]);
        }
        if let Some(row) = row {
            self.context.history.add_grant(row);
        }
        self.is_gone = true;
        Ok(())
    }
}
