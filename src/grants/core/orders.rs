//! What clients ask of a grant that exists: to release it, or to start a container with it.

use super::Core;
use super::entry::{Entry, Purpose};
use super::messages::{ClientId, Effect, Order, Release, Step};
use super::queue::Request;
use super::upkeep::TaskEnd;
use crate::base::linux::users::is_admin;
use crate::grants::error::Refusal;
use crate::grants::record::{Asker, Container, Phase, User};
use crate::views::GrantState;

const MAX_CONTAINERS: usize = 1024;

impl Core {
    pub(super) fn take_order(&mut self, name: &str, client: ClientId, order: Order) {
        // A request that came before the order must be in its place by now.
        if self.queue.has_arrivals() {
            self.serve_queue();
        }
        let mut notice = Some(format!("there is no grant {name}, so nothing was released"));
        if let Order::Release(how) = order {
            if let Err(refusal) = self.check_release(name, how) {
                return self.refuse(client, order, refusal);
            }
            if self.withdraw_requests(name, how) {
                notice = None;
            }
            self.clear_the_way_for_release(name);
        }
        match self.grants.get_mut(name) {
            Some(entry) => entry.orders.push_back((client, order)),
            None => self.answer_without_grant(name, client, order, notice),
        }
        self.advance(name);
    }

    /// Returns whether a client was waiting for a grant of this name.
    fn withdraw_requests(&mut self, name: &str, how: Release) -> bool {
        let is_ended = |it: &Request| it.name == name && !it.is_standing() && may_release(how, &it.user);
        let requests = self.queue.withdraw(is_ended);
        let had_any = !requests.is_empty();
        for request in requests {
            self.answer(request, Err(Refusal::released_early(name)));
        }
        had_any
    }

    /// A release waits for nothing but another release.
    pub(super) fn clear_the_way_for_release(&mut self, name: &str) {
        if !matches!(self.grants.get(name).and_then(Entry::purpose), Some(Purpose::Release(..))) {
            self.cancel(name);
        }
        self.refuse_orders(
            name,
            |order| matches!(order, Order::StartContainer { .. }),
            || Refusal::released(name),
        );
    }

    /// Refuses those of the grant's waiting orders that are `unwanted`.
    pub(super) fn refuse_orders(
        &mut self,
        name: &str,
        unwanted: impl Fn(&Order) -> bool,
        refusal: impl Fn() -> Refusal,
    ) {
        let Some(entry) = self.grants.get_mut(name) else { return };
        let (refused, kept) = entry.orders.drain(..).partition(|(_, order)| unwanted(order));
        entry.orders = kept;
        for (client, order) in refused {
            self.refuse(client, order, refusal());
        }
    }

    fn refuse(&mut self, client: ClientId, order: Order, refusal: Refusal) {
        if let Order::StartContainer { process, .. } = order {
            self.effects.push(Effect::Unwatch(process.watch));
        }
        self.effects.push(Effect::Answer(client, Err(refusal)));
    }

    /// A release succeeds, with the `notice`.
    pub(super) fn answer_without_grant(
        &mut self,
        name: &str,
        client: ClientId,
        order: Order,
        notice: Option<String>,
    ) {
        match order {
            Order::Release(_) => self.effects.push(Effect::Answer(client, Ok(notice))),
            Order::StartContainer { .. } => {
                let error = format!("there is no grant {name:?}; acquire it first");
                self.refuse(client, order, Refusal::NotFound(error));
            }
        }
    }

    /// The grant must have no task in flight. A release is checked again, since a container may have started.
    pub(super) fn carry_out(&mut self, name: &str, client: ClientId, order: Order) {
        let Some(entry) = self.grants.get(name) else { return };
        let checked = match order {
            Order::Release(how) => self.check_release(name, how),
            Order::StartContainer { uid, token, .. } => self.check_container_start(entry, uid, token),
        };
        match (checked, order) {
            (Err(refusal), order) => self.refuse(client, order, refusal),
            (Ok(()), Order::Release(how)) => self.start_release(name, client, how),
            (Ok(()), Order::StartContainer { uid, id, process, .. }) => {
                let earlier_watch = self.grants.get_mut(name).and_then(|entry| entry.follow(process));
                self.effects.extend(earlier_watch.map(Effect::Unwatch));
                let container = Container { id, process: process.process, user: Some(uid) };
                self.start(name, Purpose::StartContainer(client), Step::StartContainer(container));
            }
        }
    }

    fn start_release(&mut self, name: &str, client: ClientId, how: Release) {
        let is_in_use = self.grants.get(name).is_some_and(Entry::is_in_use);
        self.start(name, Purpose::Release(client, how), Step::Release { is_in_use, how });
    }

    pub(super) fn finish_release(&mut self, name: &str, client: ClientId, how: Release, end: TaskEnd) {
        // It was cancelled so that it could begin anew, and free the devices first.
        if end.is_cancelled && end.result.is_err() && self.grants.get(name).is_some() {
            return self.start_release(name, client, how);
        }
        let answer = self.report().explain_release(name, end.result);
        self.effects.push(Effect::Answer(client, answer));
    }

    pub(super) fn finish_container_start(&mut self, name: &str, client: ClientId, end: TaskEnd) {
        self.expect_start(name);
        let answer = match end.result {
            _ if end.is_cancelled => Err(Refusal::released(name)),
            Ok(()) => Ok(None),
            Err(error) => Err(Refusal::Failed(error.to_string())),
        };
        self.effects.push(Effect::Answer(client, answer));
    }

    fn check_release(&self, name: &str, how: Release) -> Result<(), Refusal> {
        if (how.abandon || how.skip_hooks) && !how.is_by_admin() {
            let deed = if how.abandon { "abandon volumes or claims" } else { "skip hooks" };
            return Err(Refusal::Denied(format!(
                "only root and the daemon's user may {deed}; run this with sudo"
            )));
        }
        let entry = self.grants.get(name);
        let (user, is_standing) = match (entry, self.queue.iter().find(|request| request.name == name)) {
            (Some(Entry { grant, .. }), _) => {
                let is_standing = grant.standing && grant.phase == Phase::Held && self.standing.has(name);
                (&grant.user, is_standing && !how.force)
            }
            (None, Some(request)) => (&request.user, request.is_standing()),
            (None, None) => return Ok(()),
        };
        if !may_release(how, user) {
            return Err(Refusal::Denied(format!(
                "the grant {name} belongs to {}; only they, root and the daemon's user may release it",
                user.name
            )));
        }
        if how.force
            && !how.is_by_admin()
            && let Some(container) =
                entry.into_iter().flat_map(Entry::running_containers).find(|it| it.user != how.uid)
        {
            return Err(Refusal::Denied(format!(
                "the container {:.12} is not known to be yours, so only root may end it; leave out --force",
                container.id
            )));
        }
        let is_engines =
            |entry: &Entry| entry.grant.asker == Asker::VolumeDriver && entry.grant.phase == Phase::Held;
        if entry.is_some_and(is_engines) && !how.force {
            return Err(Refusal::Failed(format!(
                "{name} is a volume that Docker or Podman has mounted; stop its containers, or add --force"
            )));
        }
        if is_standing {
            return Err(Refusal::Failed(format!(
                "{name} is a standing grant; to end it, remove its --grant line and run `nodeplug reload`. \
                 Once it is held, --force releases it and acquires it anew"
            )));
        }
        Ok(())
    }

    fn check_container_start(&self, entry: &Entry, uid: u32, token: u64) -> Result<(), Refusal> {
        let grant = &entry.grant;
        let name = &grant.name;
        if !grant.is_for_all_members() && !is_admin(uid) && uid != grant.user.uid {
            let error = format!("the grant {name} belongs to {}; acquire one of your own", grant.user.name);
            return Err(Refusal::Denied(error));
        }
        if entry.state() == GrantState::Releasing {
            return Err(Refusal::released(name));
        }
        if let Some(reason) = self.report().reason_not_ready(entry) {
            let error = format!("the grant {name} is not ready: {reason}");
            // Plugins take some seconds to return after a restart.
            let may_pass = entry.state() == GrantState::Ready && self.supply.absent_starter(grant).is_some();
            return Err(if may_pass { Refusal::TryAgain(error) } else { Refusal::Failed(error) });
        }
        if grant.token() != token {
            let error =
                format!("the grant {name} has changed since the runtime read it; start the container again");
            return Err(Refusal::Failed(error));
        }
        if entry.running.len() >= MAX_CONTAINERS {
            return Err(Refusal::NoRoom(format!(
                "{MAX_CONTAINERS} containers run with the grant {name}; stop some"
            )));
        }
        match self.grants.limit_on_containers(uid) {
            Some(limit) => Err(Refusal::NoRoom(format!("{limit}; stop some"))),
            None => Ok(()),
        }
    }
}

impl Release {
    pub fn is_by_admin(self) -> bool {
        self.uid.is_some_and(is_admin)
    }
}

fn may_release(how: Release, owner: &User) -> bool {
    how.is_by_admin() || how.uid == Some(owner.uid)
}
