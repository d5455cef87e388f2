//! Follows the commands and containers that run with grants, and what is left of a job after its command.

use super::Core;
use super::entry::{LiveJob, Purpose};
use super::messages::{Effect, Order, Survivors, WatchId};
use crate::grants::error::Refusal;
use crate::grants::record::{Asker, Container};

impl Core {
    pub(super) fn note_exit(&mut self, name: &str, watch: WatchId) {
        self.abandon_request(name, |client| client.command.is_some_and(|command| command.watch == watch));
        let is_its_start =
            |order: &Order| matches!(order, Order::StartContainer { process, .. } if process.watch == watch);
        self.refuse_orders(name, is_its_start, || Refusal::Withdrawn("the container has ended".to_owned()));

        let Some(entry) = self.grants.get_mut(name).filter(|entry| entry.watches().any(|it| it == watch))
        else {
            return;
        };
        entry.running.retain(|_, other| *other != watch);
        if let Some(job) = &mut entry.job {
            job.survivors.oldest.take_if(|oldest| *oldest == watch);
        }
        entry.stop_waiting();
        // During an attempt to acquire, the only process is the client itself.
        if matches!(entry.purpose(), Some(Purpose::Acquire(_))) {
            self.cancel(name);
        }
        self.review_job(name);
        self.advance(name);
    }

    /// Has a runtime's container checked later, since its engine may crash before it starts it.
    pub(super) fn expect_start(&mut self, name: &str) {
        if let Some(entry) = self.grants.get_mut(name).filter(|entry| entry.grant.asker == Asker::Runtime) {
            entry.start_due = Some(self.now.steady + self.settings.start_timeout);
        }
    }

    pub(super) fn check_starts(&mut self) {
        let now = self.now.steady;
        for name in self.grants.names_where(|entry| entry.start_due.is_some_and(|due| due <= now)) {
            let Some(entry) = self.grants.get_mut(&name) else { continue };
            entry.start_due = None;
            let check = |container: &Container| Effect::EndIfUnstarted(container.clone());
            self.effects.extend(entry.running_containers().map(check));
        }
    }

    /// Has the survivors counted if the command has ended, and no survivor is being watched.
    pub(super) fn review_job(&mut self, name: &str) {
        let entry = self.grants.get_mut(name).filter(|entry| entry.is_lingering());
        let job = entry.and_then(|entry| entry.job.as_mut());
        if let Some(job) = job.filter(|job| job.survivors.oldest.is_none()) {
            job.is_in_doubt = true;
            self.count_survivors(name);
        }
    }

    /// Each tick calls it too, since a process can leave the job without ending.
    pub(super) fn count_survivors(&mut self, name: &str) {
        let Some(entry) = self.grants.get_mut(name) else { return };
        let Some(live) = entry.job.as_mut().filter(|live| !live.is_being_counted) else { return };
        let Some(job) = entry.grant.job.clone() else { return };
        live.is_being_counted = true;
        self.effects.push(Effect::CountSurvivors { grant: name.to_owned(), id: entry.grant.id, job });
    }

    pub(super) fn note_count(&mut self, name: &str, id: u64, survivors: Option<Survivors>) {
        let Some(entry) = self.grants.with_id(name, id).filter(|entry| entry.job.is_some()) else {
            return self.effects.extend(survivors.and_then(|it| it.oldest).map(Effect::Unwatch));
        };
        let earlier_watch = entry.job.take().and_then(|job| job.survivors.oldest);
        self.effects.extend(earlier_watch.map(Effect::Unwatch));
        entry.job = survivors.map(|survivors| LiveJob { survivors, ..LiveJob::default() });
        entry.last_seen_running.take_if(|_| entry.job.is_some());
        if entry.job.is_none() {
            entry.stop_waiting();
            self.advance(name);
        }
    }
}
