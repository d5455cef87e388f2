//! The core's part in the daemon's start. These calls come before its first step, in the order of this file.

use super::Core;
use super::entry::{Entry, LiveJob, Upkeep};
use super::messages::{Declared, Subject, Watched};
use crate::base::error::Invalid;
use crate::base::timestamp::Timestamp;
use crate::grants::record::{Asker, Grant, Phase};
use crate::grants::spec::Spec;
use crate::store::history::RecentUse;

/// A grant from the store, with what the machine shows of it.
pub struct StoredGrant {
    pub grant: Grant,
    pub running: Vec<Watched>,
    pub has_lost_a_mount: bool,
    /// When the previous daemon was last known to run.
    pub last_alive: Option<Timestamp>,
}

impl Core {
    pub fn declare(&mut self, declared: Declared, resources: &[String], recent_use: Vec<RecentUse>) {
        self.standing.declare(declared.standing, declared.control_group);
        self.limits = declared.limits;
        self.shares.restore(recent_use, self.now);
        for resource in resources {
            self.supply.expect_resource(resource);
        }
    }

    pub fn take_up(
        &mut self,
        StoredGrant { mut grant, running, has_lost_a_mount, last_alive }: StoredGrant,
    ) -> Result<(), Invalid> {
        let is_declared = self.standing.declares(&grant);
        if grant.standing && !is_declared && grant.phase == Phase::Held {
            // This needs no commit: while the flags stay as they are, each start comes to the same decision.
            grant.phase = Phase::Released;
        }
        if grant.asker == Asker::VolumeDriver
            && grant.boot != self.settings.boot
            && grant.phase == Phase::Held
        {
            grant.phase = Phase::Released;
        }
        if grant.boot != self.settings.boot {
            // Only the wall clock says how long it has been held.
            let held_millis = self.now.timestamp().unix_millis() - grant.acquired.unix_millis();
            grant.timing.began_millis = self.settings.booted.millis_to(self.now.steady) - held_millis.max(0);
        }
        let is_unsaved = is_declared && !grant.standing;
        grant.standing |= is_declared;

        // A grant that was never acknowledged holds nothing, and others may have its devices by now.
        if grant.phase != Phase::Acquiring && !self.supply.book(&grant) {
            return Err(Invalid(format!(
                "the store gives a device of the grant {} to another too; restore the store from a backup",
                grant.name
            )));
        }
        let has_job =
            grant.may_be_in_use(&self.settings.boot) && grant.command.is_some() && grant.job.is_some();
        let job = has_job.then(LiveJob::default);
        let mut entry = Entry { has_lost_a_part: has_lost_a_mount, is_unsaved, job, ..Entry::new(grant) };
        let ends_by_itself = entry.grant.command.is_some() || entry.grant.asker == Asker::Runtime;
        let has_ended_with_boot =
            entry.grant.asker == Asker::VolumeDriver && entry.grant.boot != self.settings.boot;
        if running.is_empty() && (ends_by_itself || has_ended_with_boot) {
            entry.last_seen_running = last_alive.map(|time| time.max(entry.grant.acquired));
        }
        for watched in running {
            entry.follow(watched);
        }
        self.grants.insert(entry);
        Ok(())
    }

    /// The grants that keep their device files. Those of an earlier boot may be another device's by now.
    pub fn holders_of_files(&self) -> Vec<String> {
        self.grants.names_where(|entry| entry.grant.may_be_in_use(&self.settings.boot))
    }

    pub fn stored_subject(&self, name: &str) -> Option<Subject> {
        Some(self.subject(self.grants.get(name)?))
    }

    /// Whether containers may start with the grant as soon as it has a spec.
    pub fn lacks_only_a_spec(&self, name: &str) -> bool {
        self.grants
            .get(name)
            .is_some_and(|entry| entry.upkeep(&self.settings.boot) == Some(Upkeep::WriteSpec))
    }

    pub fn restore_spec(&mut self, name: &str, spec: Option<Spec>) {
        if let Some(entry) = self.grants.get_mut(name) {
            entry.spec = spec;
        }
    }

    /// The effects come with the first step.
    pub fn resume(&mut self) {
        for name in self.grants.names_where(|_| true) {
            self.charge_as_recorded(&name);
            self.lengthen_time(&name);
            self.review_time_limit(&name);
            self.review_job(&name);
            self.expect_start(&name);
            self.advance(&name);
        }
        self.request_standing();
    }
}
