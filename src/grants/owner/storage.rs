//! What grants with volumes need of the owner, beyond those with devices.

use std::time::Instant;

use super::entry::Entry;
use super::{Owner, Request};
use crate::base::threads::tell;
use crate::grants::record::Phase;
use crate::storage::objects::Key;
use crate::telemetry::events::Event;
use crate::workloads::jobs::Running;

impl Owner {
    /// Retries at once whatever failed for want of a claim, a volume or a driver.
    pub(super) fn note_opening(&mut self) {
        self.openings += 1;
        let waiting = self.queue.iter_mut().filter(|request| request.wants.needs_drivers());
        waiting
            .filter_map(|request| request.fault.as_mut())
            .for_each(|fault| fault.retry_at = Instant::now());
        let mut faulty = Vec::new();
        for (name, entry) in self.grants.iter_mut().filter(|(_, entry)| entry.grant.wants.needs_drivers()) {
            if let Some(fault) = &mut entry.fault {
                fault.retry_at = Instant::now();
                faulty.push(name.clone());
            }
        }
        faulty.iter().for_each(|name| self.advance(name));
    }

    /// Announces the error, unless it only repeats.
    pub(super) fn note_repetition(&mut self, name: &str, error: String) {
        let Some(entry) = self.grants.get_mut(name) else { return };
        if entry.step_failure.replace(error.clone()).is_none_or(|earlier| earlier != error) {
            self.around.events.emit(Event::GrantFailed { name: name.to_owned(), error });
        }
    }

    /// Puts a client's request back in the queue, unless its time is up.
    pub(super) fn wait_again(&mut self, mut request: Request, command: Option<Running>) -> Option<Request> {
        let client = request.client.as_mut().filter(|client| client.arrived.elapsed() < client.wait);
        let Some(client) = client else { return Some(request) };
        client.command = command;
        self.queue.push_back(request);
        None
    }

    /// A grant with this claim that will be gone in a moment.
    pub(super) fn leaving_with(&self, claim: &Key) -> Option<&Entry> {
        let has_claim =
            |entry: &&Entry| entry.grant.wants.volumes.mounts.values().any(|want| want.claim == *claim);
        // One that waits only for hooks has given its volumes up.
        let mut holders =
            self.grants.values().filter(has_claim).filter(|entry| entry.grant.volumes().is_some());
        holders.find(|entry| entry.is_leaving())
    }

    pub(super) fn tell_release_watchers(&mut self) {
        let mut watchers = std::mem::take(&mut self.release_watchers);
        watchers
            .extract_if(.., |(claim, _)| self.leaving_with(claim).is_none())
            .for_each(|(_, it)| tell(&it, ()));
        self.release_watchers = watchers;
    }

    /// For a grant that has only its volumes left to undo.
    pub(super) fn free_devices(&mut self, name: &str) {
        let Some(grant) = self.grants.get(name).map(|entry| entry.grant.clone()) else { return };
        self.workshop.device_files.let_go_of_resources(grant.id);
        self.free_aliases(name);
        self.unbook(&grant);
        let summary = self.summary(&grant);
        if let Some(entry) = self.grants.get_mut(name) {
            entry.grant.drop_devices();
            entry.freed = summary.devices;
            // Its task has committed that.
            if entry.grant.phase == Phase::Held {
                entry.grant.phase = Phase::Released;
            }
        }
        if grant.phase != Phase::Acquiring {
            self.request_standing_again(name);
        }
    }
}
