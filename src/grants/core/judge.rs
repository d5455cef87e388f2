//! Decides whether one request is met, waits or is refused, given the requests that wait ahead of it.

use std::time::{Duration, Instant};

use super::admission::Ahead;
use super::entry::{Entry, Purpose};
use super::outlook::Outlook;
use super::promises::{Cause, Shortage};
use super::queue::{Client, Leavers, Obstacle, Request};
use super::quotas::WAITING;
use super::report::Report;
use super::shares::ANY_DRA;
use super::supply::Supply;
use super::table::Table;
use crate::base::timestamp::{Now, in_two_units};
use crate::grants::Acquired;
use crate::grants::error::Refusal;
use crate::grants::limits::Limits;
use crate::grants::record::{Asker, Phase, User};
use crate::grants::wants::Wants;
use crate::views::GrantState;
use crate::workloads::jobs::Process;

pub enum Verdict {
    Admit,
    Answer(Result<Box<Acquired>, Refusal>),
    /// Until this time at the latest, if it has a client.
    Wait(Option<Instant>),
}

/// It changes nothing but the request that it judges.
pub struct Judge<'a> {
    pub grants: &'a Table,
    pub supply: &'a Supply,
    pub outlook: Outlook<'a>,
    pub limits: &'a Limits,
    pub ahead: &'a Ahead,
    pub timeout: Duration,
    pub now: Instant,
    pub clock: Now,
}

/// A grant or an earlier request that has the name which a request asks for.
struct Rival<'a> {
    user: &'a User,
    wants: &'a Wants,
    time: Option<Duration>,
    command: Option<Process>,
    verb: &'static str,
}

impl Judge<'_> {
    pub fn decide(&self, request: &mut Request) -> Verdict {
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
        request.has_had_room |= matches!(request.obstacle, Obstacle::Shortage(_) | Obstacle::Fault);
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
        if let Some(Entry { grant, .. }) = self.grants.get(name).filter(|entry| entry.will_stay()) {
            return Some(Rival {
                user: &grant.user,
                wants: &grant.wants,
                time: grant.timing.asked,
                command: grant.command,
                verb: "holds",
            });
        }
        let earlier = self.ahead.with_name(name)?;
        Some(Rival {
            user: &earlier.user,
            wants: &earlier.wants,
            time: earlier.time,
            command: earlier.command(),
            verb: "waits for",
        })
    }

    /// For a request whose name is free.
    fn obstacle(&self, request: &Request) -> Option<Obstacle> {
        if let Some(longest) =
            request.longest_time(self.limits).filter(|longest| request.time > Some(*longest))
        {
            return Some(Obstacle::TooLong(longest));
        }
        let end = request.time_limit(self.limits).map(|time| self.now + time);
        if let Some(excess) = self.ahead.allowances.excess(request, end, self.limits, self.outlook) {
            return Some(Obstacle::OverLimit(excess));
        }
        if request.resting_until(self.now).is_some() {
            return Some(Obstacle::Fault);
        }
        // A standing grant always has room.
        if let Some(limit) = self.grants.limit_on_grants(request.user.uid).filter(|_| !request.is_standing())
        {
            return Some(Obstacle::TooManyGrants(limit));
        }
        if let Some(shortage) = self.ahead.promises.shortage(&request.wants, end, self.supply) {
            return Some(Obstacle::Shortage(shortage));
        }
        if request.is_absent() {
            return Some(Obstacle::Absent);
        }
        if let Some((rank, earlier)) = &self.ahead.first_to_reserve
            && *rank < request.rank
            && request.amounts.contains_key(ANY_DRA)
        {
            return Some(Obstacle::Behind(earlier.clone()));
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

    /// Refuses a request whose time is up, that no wait would help, or whose user has too many that wait.
    fn let_wait(&self, request: &Request, client: &Client) -> Verdict {
        let advice = match &request.obstacle {
            Obstacle::TooLong(_) => Some("ask for less"),
            Obstacle::OverLimit(excess) if excess.is_lasting() => Some("ask for fewer"),
            _ => None,
        };
        if let Some(advice) = advice {
            let error = format!("{}; {advice}, or have root raise the --limit", self.reason(request));
            return Verdict::Answer(Err(Refusal::PastLimit(error)));
        }
        let deadline = self.deadline(request, client);
        let is_mistaken =
            matches!(request.obstacle, Obstacle::Shortage(Shortage { cause: Cause::NotAClass, .. }));
        if is_mistaken || (deadline <= self.now && matches!(request.leavers, Leavers::Awaited(_))) {
            return Verdict::Answer(Err(Refusal::Failed(self.reason(request))));
        }
        let error = if deadline <= self.now {
            self.explain_timeout(request, client)
        } else if let Some(limit) =
            self.ahead.clients.refusal(request.user.uid, &WAITING).filter(|_| !request.has_waited)
        {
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
            Obstacle::Leaver(_) | Obstacle::Behind(_) => true,
            Obstacle::OverLimit(_) => {
                let mut own = self.grants.iter().filter(|entry| entry.grant.user.uid == request.user.uid);
                own.any(|entry| entry.is_leaving(self.now) || self.is_only_trying(&entry.grant.name))
            }
            Obstacle::Fault | Obstacle::TooManyGrants(_) | Obstacle::TooLong(_) | Obstacle::Absent => false,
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
    pub fn keeps_devices_for(&self, request: &Request) -> bool {
        // A standing grant gets back the devices that the earlier one of its name has freed ahead of its volumes.
        let has_freed_devices =
            |entry: &Entry| !entry.freed.is_empty() && entry.grant.phase == Phase::Released;
        let is_successor =
            request.is_standing() && self.grants.get(&request.name).is_some_and(has_freed_devices);
        match &request.obstacle {
            Obstacle::Shortage(_) | Obstacle::Absent | Obstacle::Behind(_) | Obstacle::Leaver(_) => true,
            Obstacle::OverLimit(excess) => excess.room_returns().is_some(),
            _ => is_successor,
        }
    }

    fn explain_timeout(&self, request: &Request, client: &Client) -> String {
        let reason = self.reason(request);
        let wait =
            if client.asker == Asker::Runtime { "add wait=TIME to the annotation" } else { "add --wait" };
        let release = if client.asker == Asker::Runtime { "stop what holds one" } else { "release a grant" };
        let advice = match &request.obstacle {
            _ if !client.wait.is_zero() => return format!("gave up waiting: {reason}"),
            Obstacle::OverLimit(_) => format!("{release}, or {wait}"),
            Obstacle::Shortage(Shortage { cause: Cause::TooFew { needed, first, .. }, resource }) => {
                let stock = &self.supply.stocks()[resource];
                let gap = first.as_ref().and_then(|first| first.start).map(|start| start - self.now);
                match gap.filter(|gap| gap.as_secs() > 0 && client.asker == Asker::User) {
                    _ if stock.resource().is_some_and(|resource| resource.capacity() == 0) => {
                        "its plugin has found none, so check the plugin's log".to_owned()
                    }
                    _ if *needed > stock.usable() => "ask for fewer".to_owned(),
                    _ if *needed > stock.free() => format!("ask for fewer, {release}, or {wait}"),
                    Some(gap) => format!("{wait}, or give a --time under {} to go first", in_two_units(gap)),
                    None => format!("{wait} to join the queue"),
                }
            }
            _ => return reason,
        };
        format!("{reason}; {advice}")
    }

    fn reason(&self, request: &Request) -> String {
        match &request.fault {
            // Something else has come in its way since its latest attempt.
            Some(_)
                if !matches!(
                    request.obstacle,
                    Obstacle::Fault | Obstacle::Leaver(_) | Obstacle::NameTaken | Obstacle::SameGrant
                ) =>
            {
                self.report().reason_to_wait(request)
            }
            // Its time may run out while a failed attempt is being undone.
            Some(fault) => fault.error.clone(),
            None => self.report().reason_to_wait(self.ahead.with_name(&request.name).unwrap_or(request)),
        }
    }

    fn report(&self) -> Report<'_> {
        Report { grants: self.grants, supply: self.supply, now: self.clock }
    }
}

impl Rival<'_> {
    fn asks_the_same_as(&self, request: &Request) -> bool {
        let is_same_wish = *self.wants == request.wants && self.time == request.time;
        self.user.uid == request.user.uid && is_same_wish && self.command == request.command()
    }

    fn refusal(&self, name: &str) -> Refusal {
        let Self { user, wants, time, command, verb } = self;
        let time = time.map(|time| format!(" for {}", in_two_units(time))).unwrap_or_default();
        let purpose = command.map(|command| format!(" for process {}", command.pid)).unwrap_or_default();
        Refusal::NameTaken(format!(
            "the name {name} is taken: {} {verb} {wants}{time} under it{purpose}; choose another, or release it first",
            user.name
        ))
    }
}
