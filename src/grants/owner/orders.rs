//! What clients ask of a grant that exists: to release it, or to start a container with it.

use super::Owner;
use super::entry::{Entry, Purpose};
use super::quotas::{CONTAINERS, Tally};
use crate::base::linux::users::is_admin;
use crate::base::threads::tell;
use crate::grants::Reply;
use crate::grants::record::{Container, Phase, User};
use crate::grants::task::Release;
use crate::rpc::{Code, Status};
use crate::views::GrantState;
use crate::workloads::jobs::Running;

const MAX_CONTAINERS: usize = 1024;

pub enum Order {
    Release { uid: u32, how: Release, reply: Reply<Option<String>> },
    Start { uid: u32, grant_id: u64, id: String, process: Running, reply: Reply<()> },
}

impl Order {
    /// Answers for a grant that is not there. A release gets the `notice`.
    pub(super) fn find_nothing(self, name: &str, notice: Option<String>) {
        match self {
            Self::Release { reply, .. } => tell(&reply, Ok(notice)),
            Self::Start { reply, .. } => {
                tell(
                    &reply,
                    Err(Status::new(
                        Code::NOT_FOUND,
                        format!("there is no grant {name:?}; acquire it first"),
                    )),
                );
            }
        }
    }
}

impl Owner {
    pub(super) fn take_order(&mut self, name: &str, order: Order) {
        if let Order::Release { uid, how, reply } = &order {
            if let Err(refusal) = self.check_release(name, *uid, *how) {
                return tell(reply, Err(refusal));
            }
            let had_requests = self.withdraw_requests(name, *uid);
            match self.grants.get_mut(name) {
                // So that a release waits for nothing but another release.
                Some(entry) => {
                    entry.wanted.take_if(|_| !matches!(entry.task, Some(Purpose::Release(..))));
                    entry.orders.retain(|order| match order {
                        Order::Start { reply, .. } => {
                            tell(reply, Err(released(name)));
                            false
                        }
                        Order::Release { .. } => true,
                    });
                }
                None if had_requests => return tell(reply, Ok(None)),
                None => {}
            }
        }
        match self.grants.get_mut(name) {
            Some(entry) => entry.orders.push_back(order),
            None => {
                order.find_nothing(name, Some(format!("there is no grant {name}, so nothing was released")))
            }
        }
        self.advance(name);
    }

    fn check_release(&self, name: &str, uid: u32, how: Release) -> Result<(), Status> {
        if (how.abandon || how.skip_hooks) && !is_admin(uid) {
            let deed = if how.abandon { "abandon volumes or claims" } else { "skip hooks" };
            let error = format!("only root and the daemon's user may {deed}; run this with sudo");
            return Err(Status::new(Code::PERMISSION_DENIED, error));
        }
        let grant = self.grants.get(name).map(|entry| &entry.grant);
        let request = self.queue.iter().find(|request| request.name == name);
        let (user, is_standing) = match (grant, request) {
            (Some(grant), _) => (
                &grant.user,
                grant.standing
                    && grant.phase == Phase::Held
                    && self.standing.contains_key(name)
                    && !how.force,
            ),
            (None, Some(request)) => (&request.user, request.client.is_none()),
            (None, None) => return Ok(()),
        };
        if !may_release(uid, user) {
            let error = format!(
                "the grant {name} belongs to {}; only they, root and the daemon's user may release it",
                user.name
            );
            return Err(Status::new(Code::PERMISSION_DENIED, error));
        }
        let is_anothers = |container: &Container| container.user != Some(uid);
        let containers = self.grants.get(name).into_iter().flat_map(Entry::running_containers);
        if let Some(container) = containers.filter(|_| how.force && !is_admin(uid)).find(|it| is_anothers(it))
        {
            let error = format!(
                "the container {:.12} is not known to be yours, so only root may end it; leave out --force",
                container.id
            );
            return Err(Status::new(Code::PERMISSION_DENIED, error));
        }
        if is_standing {
            let error = format!(
                "{name} is a standing grant; to end it, remove its --grant line and run `nodeplug reload`. \
                 Once it is held, --force releases it and acquires it anew"
            );
            return Err(Status::new(Code::FAILED_PRECONDITION, error));
        }
        Ok(())
    }

    /// Returns whether a client waited for a grant of this name.
    fn withdraw_requests(&mut self, name: &str, uid: u32) -> bool {
        let before = self.queue.len();
        self.queue.retain(|request| {
            let ends = request.name == name && request.client.is_some() && may_release(uid, &request.user);
            if ends {
                request.answer(Err(released_early(name)));
            }
            !ends
        });
        self.queue.len() < before
    }

    /// The grant must have no task in flight.
    pub(super) fn start_release(&mut self, name: &str, how: Release, reply: Reply<Option<String>>) {
        let is_in_use = self.grants[name].is_in_use();
        self.launch(name, Purpose::Release(how, reply), move |task| task.release(is_in_use, how));
    }

    /// The grant must have no task in flight.
    pub(super) fn carry_out(&mut self, name: &str, order: Order) {
        let Some(entry) = self.grants.get(name) else { return };
        match order {
            // A container may have started while the order waited.
            Order::Release { uid, how, reply } => match self.check_release(name, uid, how) {
                Ok(()) => self.start_release(name, how, reply),
                Err(refusal) => tell(&reply, Err(refusal)),
            },
            Order::Start { process, reply, .. } if process.has_ended() => {
                tell(&reply, Err(Status::new(Code::CANCELLED, "the container has ended")));
            }
            Order::Start { uid, grant_id, id, process, reply } => {
                let container = Container { id, process: process.process, user: Some(uid) };
                let followed = self.check_start(entry, uid, grant_id).and_then(|()| {
                    self.grants
                        .get_mut(name)
                        .map_or(Ok(()), |entry| entry.follow(process, &self.exits))
                        .map_err(|cause| cannot_follow(&cause))
                });
                match followed {
                    Ok(()) => {
                        self.launch(name, Purpose::Start(reply), |task| task.start_container(container))
                    }
                    Err(refusal) => tell(&reply, Err(refusal)),
                }
            }
        }
    }

    fn check_start(&self, entry: &Entry, uid: u32, grant_id: u64) -> Result<(), Status> {
        let (grant, name) = (&entry.grant, &entry.grant.name);
        let (code, error) = if !grant.is_for_all_members() && !may_release(uid, &grant.user) {
            (
                Code::PERMISSION_DENIED,
                format!("the grant {name} belongs to {}; acquire one of your own", grant.user.name),
            )
        } else if entry.state() == GrantState::Releasing {
            return Err(released(name));
        } else if let Some(reason) = self.reason_not_ready(entry) {
            // The hook tries again after ABORTED, since plugins take some seconds to return after a restart.
            let may_pass = entry.state() == GrantState::Ready && self.absent_starter(grant).is_some();
            (
                if may_pass { Code::ABORTED } else { Code::FAILED_PRECONDITION },
                format!("the grant {name} is not ready: {reason}"),
            )
        } else if grant.token() != grant_id {
            (
                Code::FAILED_PRECONDITION,
                format!("the grant {name} has changed since the runtime read it; start the container again"),
            )
        } else if entry.running.len() >= MAX_CONTAINERS {
            (
                Code::RESOURCE_EXHAUSTED,
                format!("{MAX_CONTAINERS} containers run with the grant {name}; stop some"),
            )
        } else if let Some(limit) = self.too_many_containers(uid) {
            (Code::RESOURCE_EXHAUSTED, format!("{limit}; stop some"))
        } else {
            return Ok(());
        };
        Err(Status::new(code, error))
    }

    fn too_many_containers(&self, uid: u32) -> Option<String> {
        if is_admin(uid) {
            return None;
        }
        let mut tally = Tally::default();
        let containers = self.grants.values().flat_map(Entry::running_containers);
        containers.filter_map(|container| container.user).for_each(|user| tally.add(user));
        tally.refusal(uid, &CONTAINERS)
    }
}

fn may_release(uid: u32, owner: &User) -> bool {
    is_admin(uid) || uid == owner.uid
}

pub fn released(name: &str) -> Status {
    Status::new(Code::FAILED_PRECONDITION, format!("the grant {name} has been released; acquire it again"))
}

pub fn released_early(name: &str) -> Status {
    Status::new(Code::CANCELLED, format!("the grant {name} was released before it was ready"))
}

pub fn cannot_follow(cause: &std::io::Error) -> Status {
    Status::new(
        Code::INTERNAL,
        format!("cannot watch one more process: {cause}; raise fs.epoll.max_user_watches"),
    )
}
