//! The core's part in the daemon's start. These calls come before its first step, in the order of this file.

use super::Core;
use super::entry::{Entry, LiveJob, Upkeep};
use super::messages::{Subject, Watched};
use crate::base::error::Invalid;
use crate::grants::record::{Asker, Grant, Phase};
use crate::grants::spec::Spec;
use crate::grants::wants::Wants;

/// A grant from the store, with what the machine shows of it.
pub struct StoredGrant {
    pub grant: Grant,
    pub running: Vec<Watched>,
    pub has_lost_a_mount: bool,
}

impl Core {
    pub fn declare(
        &mut self,
        standing: Vec<(String, Wants)>,
        control_group: Option<u32>,
        resources: &[String],
    ) {
        self.standing.declare(standing, control_group);
        for resource in resources {
            self.supply.expect_resource(resource);
        }
    }

    pub fn take_up(
        &mut self,
        StoredGrant { mut grant, running, has_lost_a_mount }: StoredGrant,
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
        let is_adopted = is_declared && !grant.standing;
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
        let mut entry = Entry { has_lost_a_part: has_lost_a_mount, is_adopted, job, ..Entry::new(grant) };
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
            self.review_job(&name);
            self.expect_start(&name);
            self.advance(&name);
        }
        self.request_standing();
    }
}
