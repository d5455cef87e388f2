//! Serves the queue: which request is met, which waits and which is refused.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::Core;
use super::entry::{Entry, Purpose};
use super::promises::{Cause, Promises, Shortage};
use super::queue::{Client, Leavers, Obstacle, Request};
use super::quotas::{Tally, WAITING};
use super::report::Report;
use super::supply::Supply;
use super::table::Table;
use crate::base::threads::earliest;
use crate::grants::Acquired;
use crate::grants::error::Refusal;
use crate::grants::record::{Asker, Phase, User};
use crate::grants::wants::Wants;
use crate::views::GrantState;
use crate::workloads::jobs::Process;

enum Verdict {
    Admit,
    Answer(Result<Box<Acquired>, Refusal>),
    /// Until this time at the latest, if it has a client.
    Wait(Option<Instant>),
}

/// The requests that go on waiting, as far as the queue has been served.
#[derive(Default)]
struct Ahead {
    requests: Vec<Request>,
    /// The position of the first request for each name.
    first_of_name: HashMap<String, usize>,
    promises: Promises,
    clients: Tally,
}

impl Ahead {
    fn with_name(&self, name: &str) -> Option<&Request> {
        self.first_of_name.get(name).map(|&position| &self.requests[position])
    }

    fn push(&mut self, request: Request) {
        if !request.is_standing() {
            self.clients.add(request.user.uid);
        }
        self.first_of_name.entry(request.name.clone()).or_insert(self.requests.len());
        self.requests.push(request);
    }
}

impl Core {
    pub(super) fn serve_queue(&mut self) {
        let now = self.now.steady;
        let mut ahead = Ahead::default();
        let mut due = None;
        for mut request in self.queue.take_all() {
            if self.line.take_call(request.place) {
                request.end_rest(now);
            }
            let choice_ends = self.supply.end_slow_choices(&request.wants, now);
            let is_repeat = ahead.with_name(&request.name).is_some_and(Request::is_standing);
            if request.is_standing() && (is_repeat || !self.standing.is_unmet(&request, &self.grants)) {
                continue;
            }
            let judge = Judge {
                grants: &self.grants,
                supply: &self.supply,
                ahead: &ahead,
                timeout: self.settings.timeout,
                now,
            };
            match judge.decide(&mut request) {
                Verdict::Admit => self.admit(request, &ahead.promises),
                Verdict::Answer(answer) => self.answer(request, answer),
                Verdict::Wait(deadline) => {
                    due = [deadline, choice_ends, request.resting_until(now)].into_iter().fold(due, earliest);
                    if judge.keeps_devices_for(&request) {
                        ahead.promises.add(&request.wants, &self.supply);
                    }
                    request.exchanges = 0;
                    ahead.push(request);
                }
            }
        }
        self.queue.put_back(ahead.requests, due);
    }
}

/// Decides about one request, and changes nothing but that request.
struct Judge<'a> {
    grants: &'a Table,
    supply: &'a Supply,
    ahead: &'a Ahead,
    timeout: Duration,
    now: Instant,
}

/// A grant or an earlier request that has the name which a request asks for.
struct Rival<'a> {
    user: &'a User,
    wants: &'a Wants,
    command: Option<Process>,
    verb: &'static str,
}

impl Judge<'_> {
    fn decide(&self, request: &mut Request) -> Verdict {
        let entry = self.grants.get(&request.name);
        request.obstacle = match self.rival(&request.name) {
            Some(_) if request.is_standing() => Obstacle::NameTaken,
            Some(rival) if !rival.asks_the_same_as(request) => {
                return Verdict::Answer(Err(rival.refusal(&request.name)));
            }
            Some(_) => match entry.filter(|entry| entry.state() == GrantState::Ready) {
                Some(entry) => return Verdict::Answer(Ok(self.report().acquired(entry))),
                None => Obstacle::SameGrant,
            },
            None if entry.is_some() => Obstacle::NameTaken,
            None => match self.obstacle(request) {
                Some(obstacle) => obstacle,
                None => return Verdict::Admit,
            },
        };
        if let Obstacle::Shortage(Shortage { cause: Cause::NoPlugin, resource }) = &request.obstacle
            && self.supply.stocks().contains_key(resource)
        {
            request.wait_for_plugin();
        }
        match &request.client {
            Some(client) => self.let_wait(request, client),
            None => Verdict::Wait(None),
        }
    }

    fn rival(&self, name: &str) -> Option<Rival<'_>> {
        let will_stay = |entry: &&Entry| entry.state() != GrantState::Releasing && !entry.job_is_in_doubt();
        if let Some(Entry { grant, .. }) = self.grants.get(name).filter(will_stay) {
            return Some(Rival {
                user: &grant.user,
                wants: &grant.wants,
                command: grant.command,
                verb: "holds",
            });
        }
        let earlier = self.ahead.with_name(name)?;
        Some(Rival {
            user: &earlier.user,
            wants: &earlier.wants,
            command: earlier.command(),
            verb: "waits for",
        })
    }

    /// For a request whose name is free.
    fn obstacle(&self, request: &Request) -> Option<Obstacle> {
        if request.resting_until(self.now).is_some() {
            return Some(Obstacle::Fault);
        }
        // A standing grant always has room.
        if let Some(limit) = self.grants.limit_on_grants(request.user.uid).filter(|_| !request.is_standing())
        {
            return Some(Obstacle::TooManyGrants(limit));
        }
        if let Some(shortage) = self.ahead.promises.shortage(&request.wants, self.supply) {
            return Some(Obstacle::Shortage(shortage));
        }
        self.leaver(request).cloned().map(Obstacle::Leaver)
    }

    /// A grant whose release the request is to wait for.
    fn leaver(&self, request: &Request) -> Option<&String> {
        let mut volume_claims = request.wants.volumes.claims().into_iter();
        let with_volume =
            volume_claims.find_map(|claim| self.grants.leaving_with_volume_claim(claim, self.now));
        let has_resource_claims =
            !request.wants.claims.is_empty() || matches!(request.leavers, Leavers::Awaited(_));
        if with_volume.is_some() || !has_resource_claims || request.is_standing() {
            return with_volume;
        }
        let is_awaited = |name| matches!(&request.leavers, Leavers::Awaited(names) if names.contains(name));
        let mut leavers = self.grants.leaving_with_resource_claims(self.now).map(|entry| &entry.grant);
        let leaver =
            leavers.find(|it| is_awaited(&it.name) || !it.wants.claims.is_disjoint(&request.wants.claims));
        leaver.map(|grant| &grant.name)
    }

    /// Refuses a request whose time is up, or whose user has too many that wait.
    fn let_wait(&self, request: &Request, client: &Client) -> Verdict {
        let deadline = self.deadline(request, client);
        let is_mistaken =
            matches!(request.obstacle, Obstacle::Shortage(Shortage { cause: Cause::NotAClass, .. }));
        if is_mistaken || (deadline <= self.now && matches!(request.leavers, Leavers::Awaited(_))) {
            return Verdict::Answer(Err(Refusal::Failed(self.reason(request))));
        }
        let error = if deadline <= self.now {
            self.explain_timeout(request, client)
        } else if let Some(limit) = self.ahead.clients.refusal(request.user.uid, &WAITING) {
            format!("{limit}; try again later. {}", self.reason(request))
        } else {
            return Verdict::Wait(Some(deadline));
        };
        Verdict::Answer(Err(match &request.obstacle {
            Obstacle::Shortage(Shortage { resource, .. }) if !self.supply.stocks().contains_key(resource) => {
                Refusal::NoSuchResource { name: resource.clone(), message: error }
            }
            _ => Refusal::NoRoom(error),
        }))
    }

    /// Even a request that would not wait sits out the daemon's own work, such as the release after a `run`.
    fn deadline(&self, request: &Request, client: &Client) -> Instant {
        let deadline = client.arrived + client.wait;
        let mut concerned = [request].into_iter().chain(self.ahead.with_name(&request.name));
        if deadline <= self.now && concerned.any(|request| self.obstacle_will_pass(request)) {
            return client.arrived + self.timeout;
        }
        deadline
    }

    fn obstacle_will_pass(&self, request: &Request) -> bool {
        match &request.obstacle {
            Obstacle::Shortage(Shortage { cause: Cause::Choosing, .. }) => true,
            Obstacle::Shortage(Shortage { cause: Cause::NoPlugin | Cause::NotAClass, .. }) => false,
            Obstacle::Shortage(Shortage { resource, .. }) => {
                let mut holders = self.supply.stocks()[resource].shares().keys();
                holders.any(|name| self.grants.is_leaving(name, self.now) || self.is_only_trying(name))
            }
            Obstacle::SameGrant => self.task_without_failure(&request.name).is_some(),
            Obstacle::NameTaken => self.grants.is_leaving(&request.name, self.now),
            Obstacle::Leaver(_) => true,
            Obstacle::Fault | Obstacle::TooManyGrants(_) => false,
        }
    }

    /// A request that waits for a claim books its devices for a moment in each attempt.
    fn is_only_trying(&self, name: &str) -> bool {
        matches!(self.task_without_failure(name), Some(Purpose::Acquire(request)) if request.fault.is_some())
    }

    fn task_without_failure(&self, name: &str) -> Option<&Purpose> {
        let task = self.grants.get(name)?.task.as_ref()?;
        task.step_failure.is_none().then_some(&task.purpose)
    }

    /// Whether the free devices that a waiting request needs are kept from those behind it.
    fn keeps_devices_for(&self, request: &Request) -> bool {
        // A standing grant gets back the devices that the earlier one of its name has freed ahead of its volumes.
        let has_freed_devices =
            |entry: &Entry| !entry.freed.is_empty() && entry.grant.phase == Phase::Released;
        let is_successor =
            request.is_standing() && self.grants.get(&request.name).is_some_and(has_freed_devices);
        is_successor || matches!(request.obstacle, Obstacle::Shortage(_))
    }

    fn explain_timeout(&self, request: &Request, client: &Client) -> String {
        let reason = self.reason(request);
        match &request.obstacle {
            _ if !client.wait.is_zero() => format!("gave up waiting: {reason}"),
            Obstacle::Shortage(Shortage { cause: Cause::TooFew { needed, .. }, resource }) => {
                let could_be_met = *needed <= self.supply.stocks()[resource].healthy();
                let other_ways = match client.asker {
                    _ if !could_be_met => "",
                    Asker::Runtime => ", stop what holds one, or add wait=TIME to the annotation",
                    _ => ", release a grant, or add --wait",
                };
                format!("{reason}; ask for fewer{other_ways}")
            }
            _ => reason,
        }
    }

    fn reason(&self, request: &Request) -> String {
        match &request.fault {
            // What it has asked for has gone since its latest attempt.
            Some(_) if matches!(request.obstacle, Obstacle::Shortage(_)) => {
                self.report().reason_to_wait(request)
            }
            // Its time may run out while a failed attempt is being undone.
            Some(fault) => fault.error.clone(),
            None => self.report().reason_to_wait(self.ahead.with_name(&request.name).unwrap_or(request)),
        }
    }

    fn report(&self) -> Report<'_> {
        Report { grants: self.grants, supply: self.supply }
    }
}

impl Rival<'_> {
    fn asks_the_same_as(&self, request: &Request) -> bool {
        self.user.uid == request.user.uid && *self.wants == request.wants && self.command == request.command()
    }

    fn refusal(&self, name: &str) -> Refusal {
        let Self { user, wants, command, verb } = self;
        let purpose = command.map(|command| format!(" for process {}", command.pid)).unwrap_or_default();
        Refusal::NameTaken(format!(
            "the name {name} is taken: {} {verb} {wants} under it{purpose}; choose another, or release it first",
            user.name
        ))
    }
}
