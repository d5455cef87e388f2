//! Keeps the queue's order across a restart, and lets root change it.
//!
//! A request lives on its client's connection, which a restart breaks. So each waiting request has a *ticket* in the
//! store. The next daemon puts an absent request in its place, and the client takes that over when it asks again.

use std::time::Duration;

use super::Core;
use super::entry::Purpose;
use super::messages::{ClientId, Effect, Side};
use super::order::{Moved, Seniority};
use super::queue::{Client, Obstacle, Request};
use crate::grants::error::Refusal;
use crate::grants::record::{Phase, Ticket};
use crate::grants::wants::Wants;

/// How long a place is kept for a client that still runs. A client tries to connect five times a second.
const ABSENCE_PATIENCE: Duration = Duration::from_secs(15);

impl Core {
    /// For a request that goes on waiting.
    pub(super) fn store_ticket(&mut self, request: &mut Request) {
        let Some(client) = request.client.as_ref().filter(|client| !client.wait.is_zero()) else { return };
        if request.obstacle == Obstacle::SameGrant || request.stored == Some(request.seniority) {
            return;
        }
        let Seniority { arrival, moved, first_since } = request.seniority;
        let booted = self.settings.booted;
        let ticket = Ticket {
            name: request.name.clone(),
            user: request.user.clone(),
            wants: request.wants.clone(),
            time: request.time,
            asker: client.asker,
            pid: client.pid,
            cgroup: client.cgroup.clone(),
            boot: self.settings.boot.clone(),
            since: request.since,
            arrival,
            moved,
            queued_millis: booted.millis_to(request.queued),
            first_since_millis: first_since.map(|since| booted.millis_to(since)),
        };
        // A request becomes its user's first just as a job starts, and that start should not wait for a commit.
        let can_wait =
            request.stored.is_some_and(|stored| (stored.arrival, stored.moved) == (arrival, moved));
        request.stored = Some(request.seniority);
        self.effects.push(Effect::StoreTicket { ticket: Box::new(ticket), can_wait });
    }

    /// The stored grants must have been taken up.
    pub fn take_up_ticket(&mut self, ticket: Ticket, has_client: bool) {
        let Ticket { name, user, wants, time, asker, pid, cgroup, arrival, moved, .. } = ticket;
        let was_met = self.grants.get(&name).is_some_and(|entry| entry.grant.phase == Phase::Held);
        if was_met || !has_client || ticket.boot != self.settings.boot {
            return self.effects.push(Effect::DropTicket(name));
        }
        let booted = self.settings.booted;
        let client = Client {
            id: None,
            pid,
            command: None,
            cgroup,
            asker,
            wait: ABSENCE_PATIENCE,
            wait_for_plugins: Duration::ZERO,
            arrived: self.now.steady,
        };
        let mut request = Request::new(name, wants, user, self.now, Some(client));
        request.time = time;
        request.since = ticket.since;
        request.queued = booted.after_millis(ticket.queued_millis);
        let first_since = ticket.first_since_millis.map(|millis| booted.after_millis(millis));
        request.seniority = Seniority { arrival, moved, first_since };
        request.stored = Some(request.seniority);
        request.has_waited = true;
        request.amounts = self.supply.amounts_of(&request.wants);
        self.queue.add(request);
    }

    /// Puts a client's request in the queue, at the place that was kept for it if there is one.
    pub(super) fn take_request(&mut self, mut request: Request) {
        request.amounts = self.supply.amounts_of(&request.wants);
        let is_its_place =
            |it: &Request| it.is_absent() && it.is_for(&request.name, request.user.uid, &request.wants);
        if let Some(kept) = self.queue.withdraw(is_its_place).pop_front() {
            request.since = kept.since;
            request.queued = kept.queued;
            request.seniority = kept.seniority;
            request.stored = kept.stored;
            request.has_waited = true;
        }
        self.queue.add(request);
    }

    /// Whether this very request holds or waits already, so that asking again changes nothing.
    pub fn knows(&self, name: &str, uid: u32, wants: &Wants, time: Option<Duration>) -> bool {
        let holds = self.grants.get(name).filter(|entry| entry.will_stay()).is_some_and(|entry| {
            let grant = &entry.grant;
            grant.user.uid == uid && grant.wants == *wants && grant.timing.asked == time
        });
        holds || self.queue.iter().any(|request| request.is_for(name, uid, wants) && request.time == time)
    }

    pub(super) fn move_request(&mut self, name: &str, client: ClientId, side: Side) {
        let number = self.queue.next_number();
        let started = if self.grants.get(name).is_some() { ", since it has been met" } else { "" };
        let under_way = self.grants.get_mut(name).and_then(|entry| match &mut entry.task.as_mut()?.purpose {
            Purpose::Acquire(request) if request.has_waited => Some(&mut **request),
            _ => None,
        });
        let namesakes = self.queue.iter_mut().filter(|request| request.name == name).chain(under_way);
        let mut answer = Err(Refusal::NotFound(format!(
            "no request {name} waits{started}; `nodeplug get queue` lists those that do"
        )));
        for request in namesakes.filter(|request| !request.is_standing()) {
            match side {
                Side::Front => request.seniority.moved = Moved::ToFront(number),
                Side::Back => request.go_to_back(number),
            }
            answer = Ok(None);
        }
        self.serve_queue();
        self.effects.push(Effect::Answer(client, answer));
    }
}
