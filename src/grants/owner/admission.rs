//! The queue of requests: which is met, which waits and which is refused.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use super::Owner;
use super::entry::{Entry, Purpose};
use super::quotas::{GRANTS, Tally, WAITING};
use crate::base::threads::{Fault, earliest, tell};
use crate::base::timestamp::Timestamp;
use crate::grants::record::{Phase, User};
use crate::grants::turns::{Cause, Promises, Shortage};
use crate::grants::wants::Wants;
use crate::grants::{Acquired, Reply};
use crate::rpc::{Caller, Code, Status};
use crate::views::GrantState;
use crate::workloads::jobs::{Process, Running};

/// How often in a row a request gets other devices, after its own have turned out to be held under other names.
const MAX_RETRIES: u32 = 256;

pub struct Client {
    pub caller: Caller,
    pub reply: Reply<Acquired>,
    pub command: Option<Running>,
    pub wait: Duration,
    pub arrived: Instant,
}

pub struct Request {
    pub name: String,
    pub wants: Wants,
    pub user: User,
    pub since: Timestamp,
    /// A standing grant has none, and never gives up.
    pub client: Option<Client>,
    /// Why the latest attempt failed.
    pub fault: Option<Fault>,
    pub obstacle: Obstacle,
    pub retries_left: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    Shortage(Shortage),
    /// The very grant that it asks for is on its way.
    Twin,
    /// Another grant has the name.
    Namesake,
    /// This grant has one of its claims, or may have devices for one, and is being released.
    Leaver(String),
    Fault,
    /// With the limit that it has met, in words.
    TooManyGrants(String),
}

enum Verdict {
    Admit,
    AlreadyMet,
    Wait(Obstacle),
    Conflict(String),
}

impl Request {
    pub fn new(name: String, wants: Wants, user: User, client: Option<Client>) -> Self {
        Self {
            name,
            wants,
            user,
            since: Timestamp::now(),
            client,
            fault: None,
            obstacle: Obstacle::Twin,
            retries_left: MAX_RETRIES,
        }
    }

    pub fn is_abandoned(&self) -> bool {
        self.client.as_ref().is_some_and(|client| client.caller.has_gone())
    }

    pub fn command(&self) -> Option<Process> {
        Some(self.client.as_ref()?.command.as_ref()?.process)
    }

    pub fn answer(&self, answer: Result<Acquired, Status>) {
        if let Some(client) = &self.client {
            tell(&client.reply, answer);
        }
    }
}

impl Owner {
    pub(super) fn serve_queue(&mut self) {
        let (mut promises, mut waiting, mut first_of_name) =
            (Promises::default(), VecDeque::new(), HashMap::new());
        let (now, mut clients) = (Instant::now(), Tally::default());
        self.queue_due = None;
        self.has_new_requests = false;
        for mut request in
            std::mem::take(&mut self.queue).into_iter().filter(|request| !request.is_abandoned())
        {
            let choices_end = self.end_slow_choices(&request.wants, now);
            let ahead = first_of_name.get(&request.name).map(|&position| &waiting[position]);
            let is_repeat = ahead.is_some_and(|ahead: &Request| ahead.client.is_none());
            if request.client.is_none() && (is_repeat || !self.is_owed(&request)) {
                continue;
            }
            request.obstacle = match self.judge(&request, ahead, &promises, now) {
                Verdict::Wait(obstacle) => obstacle,
                Verdict::Admit => {
                    self.admit(request, &promises);
                    continue;
                }
                Verdict::AlreadyMet => {
                    request.answer(Ok(self.acquired(&self.grants[&request.name])));
                    continue;
                }
                Verdict::Conflict(error) => {
                    request.answer(Err(Status::new(Code::ALREADY_EXISTS, error)));
                    continue;
                }
            };
            request.retries_left = MAX_RETRIES;
            let mut due =
                request.fault.as_ref().map(|fault| fault.retry_at).filter(|retry_at| now < *retry_at);
            if let Some(client) = &request.client {
                let deadline = self.deadline(&request, client, ahead, now);
                let crowding = clients.refusal(request.user.uid, &WAITING).filter(|_| deadline > now);
                if deadline <= now || crowding.is_some() {
                    let error = self.refusal(&request, client, ahead, crowding);
                    request.answer(Err(Status::new(Code::RESOURCE_EXHAUSTED, error)));
                    continue;
                }
                due = earliest(due, Some(deadline));
                clients.add(request.user.uid);
            }
            let patience_ends = self.leaving_with_claims(&request, now).map(|(_, until)| until);
            self.queue_due = [self.queue_due, due, choices_end, patience_ends].into_iter().flatten().min();
            // A standing grant's devices are kept for it while its predecessor unmounts.
            let is_successor = request.client.is_none()
                && self
                    .grants
                    .get(&request.name)
                    .is_some_and(|entry| !entry.freed.is_empty() && entry.grant.phase == Phase::Released);
            if is_successor || matches!(request.obstacle, Obstacle::Shortage(_)) {
                promises.add(&request.wants, &self.stocks);
            }
            first_of_name.entry(request.name.clone()).or_insert(waiting.len());
            waiting.push_back(request);
        }
        self.queue = waiting;
    }

    /// Returns when the next of the choices that `wants` must still wait for ends.
    fn end_slow_choices(&mut self, wants: &Wants, now: Instant) -> Option<Instant> {
        let end = |resource| {
            let chooser = &mut self.stocks.get_mut(resource)?.chooser;
            chooser.take_if(|chooser| chooser.until <= now);
            Some(chooser.as_ref()?.until)
        };
        wants.devices.keys().filter_map(end).min()
    }

    /// `ahead` is an earlier request for the same name.
    fn judge(
        &self,
        request: &Request,
        ahead: Option<&Request>,
        promises: &Promises,
        now: Instant,
    ) -> Verdict {
        let entry = self.grants.get(&request.name);
        let rival = match (
            entry.filter(|entry| entry.state() != GrantState::Releasing && !entry.job_is_in_doubt()),
            ahead,
        ) {
            (Some(Entry { grant, .. }), _) => Some((&grant.user, &grant.wants, grant.command, "holds")),
            (None, Some(ahead)) => Some((&ahead.user, &ahead.wants, ahead.command(), "waits for")),
            (None, None) => None,
        };
        match rival {
            Some(_) if request.client.is_none() => Verdict::Wait(Obstacle::Namesake),
            Some((user, wants, command, _))
                if (user.uid, wants, command) == (request.user.uid, &request.wants, request.command()) =>
            {
                let is_ready = entry.is_some_and(|entry| entry.state() == GrantState::Ready);
                if is_ready { Verdict::AlreadyMet } else { Verdict::Wait(Obstacle::Twin) }
            }
            Some((user, wants, command, verb)) => {
                let purpose =
                    command.map(|command| format!(" for process {}", command.pid)).unwrap_or_default();
                Verdict::Conflict(format!(
                    "the name {} is taken: {} {verb} {wants} under it{purpose}; choose another, or release it first",
                    request.name, user.name
                ))
            }
            None if entry.is_some() => Verdict::Wait(Obstacle::Namesake),
            None if request.fault.as_ref().is_some_and(|fault| now < fault.retry_at) => {
                Verdict::Wait(Obstacle::Fault)
            }
            None => {
                // A standing grant always has room.
                let crowding =
                    request.client.as_ref().and_then(|_| self.tally.refusal(request.user.uid, &GRANTS));
                if let Some(limit) = crowding {
                    return Verdict::Wait(Obstacle::TooManyGrants(limit));
                }
                let shortage = promises.shortage(&request.wants, &self.stocks).map(Obstacle::Shortage);
                let leaver =
                    || request.wants.volumes.claims().into_iter().find_map(|claim| self.leaving_with(claim));
                let leaver = || {
                    leaver()
                        .map(|it| &it.grant.name)
                        .or_else(|| Some(self.leaving_with_claims(request, now)?.0))
                };
                let obstacle = shortage.or_else(|| leaver().cloned().map(Obstacle::Leaver));
                obstacle.map_or(Verdict::Admit, Verdict::Wait)
            }
        }
    }

    /// Even a request that would not wait sits out our own work, such as the release after a `run`.
    fn deadline(&self, request: &Request, client: &Client, ahead: Option<&Request>, now: Instant) -> Instant {
        let is_leaving = |grant: &String| self.grants.get(grant).is_some_and(Entry::is_leaving);
        // A request that waits for a claim books its devices for a moment in each attempt.
        let is_only_trying = |grant: &String| {
            let entry = self.grants.get(grant).filter(|entry| entry.step_failure.is_none());
            matches!(entry.and_then(|entry| entry.task.as_ref()), Some(Purpose::Acquire(it)) if it.fault.is_some())
        };
        let will_pass = |request: &Request| match &request.obstacle {
            Obstacle::Shortage(Shortage { cause: Cause::Choosing, .. }) => true,
            Obstacle::Shortage(Shortage { cause: Cause::NoPlugin, .. }) => false,
            Obstacle::Shortage(Shortage { resource, .. }) => {
                self.stocks[resource].shares().keys().any(|grant| is_leaving(grant) || is_only_trying(grant))
            }
            Obstacle::Twin => self
                .grants
                .get(&request.name)
                .is_some_and(|entry| entry.task.is_some() && entry.step_failure.is_none()),
            Obstacle::Namesake => is_leaving(&request.name),
            Obstacle::Leaver(_) => true,
            Obstacle::Fault | Obstacle::TooManyGrants(_) => false,
        };
        let deadline = client.arrived + client.wait;
        if deadline <= now && (will_pass(request) || ahead.is_some_and(will_pass)) {
            return client.arrived + self.workshop.timeout;
        }
        deadline
    }

    fn refusal(
        &self,
        request: &Request,
        client: &Client,
        ahead: Option<&Request>,
        crowding: Option<String>,
    ) -> String {
        // Its time may run out while a failed attempt is being undone.
        let failure = request.fault.as_ref().map(|fault| fault.error.clone());
        let reason = failure.unwrap_or_else(|| self.reason_to_wait(ahead.unwrap_or(request)));
        if let Some(limit) = crowding {
            return format!("{limit}; try again later. {reason}");
        }
        match &request.obstacle {
            _ if !client.wait.is_zero() => format!("gave up waiting: {reason}"),
            Obstacle::Shortage(Shortage { cause: Cause::TooFew { needed, .. }, resource }) => {
                let has_enough = *needed <= self.stocks[resource].healthy();
                format!(
                    "{reason}; ask for fewer{}",
                    if has_enough { ", release a grant, or add --wait" } else { "" }
                )
            }
            _ => reason,
        }
    }

    pub(super) fn reason_to_wait(&self, request: &Request) -> String {
        let entry = self.grants.get(&request.name);
        match (&request.obstacle, &request.fault) {
            (Obstacle::Shortage(shortage), _) => {
                shortage.explain(&self.stocks, |grant| self.describe_holder(grant))
            }
            (Obstacle::TooManyGrants(limit), _) => format!("{limit}; release some"),
            (Obstacle::Leaver(grant), _) => {
                format!("the grant {grant} is still letting go of one of its claims")
            }
            (Obstacle::Fault, Some(fault)) => fault.error.clone(),
            _ => match entry.and_then(|entry| self.reason_not_ready(entry)) {
                Some(reason)
                    if request.obstacle == Obstacle::Namesake
                        && entry.is_some_and(|it| it.fault.is_some()) =>
                {
                    format!("an earlier grant {} is still there: {reason}", request.name)
                }
                Some(reason) => format!("{} is not ready: {reason}", request.name),
                None => format!("the name is taken by {}; release that", self.describe_holder(&request.name)),
            },
        }
    }
}
