//! Start-up: takes up the stored grants, and brings them in line with the machine and with the flags.

use anyhow::{Context, Result, ensure};

use super::entry::{Entry, Upkeep};
use super::{Owner, Request};
use crate::grants::process::Running;
use crate::grants::record::{Grant, Phase};
use crate::grants::wants::Wants;
use crate::store::Contents;
use crate::threads::Cancel;

impl Owner {
    /// It may block, since the owner's thread has not started. Of two `standing` with one name, the later wins.
    pub fn recover(&mut self, stored: Contents<Grant>, standing: &[(String, Wants)]) -> Result<()> {
        self.standing = standing.iter().cloned().collect();
        for (resource, want) in self.standing.values().flat_map(|wants| &wants.devices) {
            self.named.entry(resource.clone()).or_default().extend(want.ids.iter().cloned());
        }
        stored.grants.into_iter().try_for_each(|grant| self.take_up(grant))?;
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

        let mut seen = std::collections::HashSet::new();
        for (name, _) in standing.iter().filter(|(name, _)| seen.insert(name)) {
            if !self
                .grants
                .get(name)
                .is_some_and(|entry| entry.grant.standing && entry.grant.phase == Phase::Held)
            {
                self.queue.extend(self.standing_request(name));
            }
        }
        Ok(())
    }

    fn take_up(&mut self, mut grant: Grant) -> Result<()> {
        let name = grant.name.clone();
        let is_declared = self.standing.get(&name) == Some(&grant.wants)
            && (grant.standing || (grant.user.uid == self.daemon_user.uid && grant.command.is_none()));
        if grant.standing && !is_declared && grant.phase == Phase::Held {
            // This needs no commit: while the flags stay as they are, each start comes to the same decision.
            grant.phase = Phase::Released;
        }
        grant.standing |= is_declared;

        // Others may hold the devices of an intent by now.
        let is_intent = grant.phase == Phase::Acquiring;
        ensure!(
            is_intent || self.book(&grant),
            "the store gives a device of the grant {name} to another too; restore the store from a backup"
        );
        let mut entry = Entry::new(grant);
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

    /// `None` unless the flags declare a grant of this name.
    pub(super) fn standing_request(&self, name: &str) -> Option<Request> {
        Some(Request::new(name.to_owned(), self.standing.get(name)?.clone(), self.daemon_user.clone(), None))
    }
}
