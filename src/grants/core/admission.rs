//! Serves the queue: puts it in order, and has each request judged in turn.

use std::collections::HashMap;

use super::Core;
use super::allowances::Allowances;
use super::judge::{Judge, Verdict};
use super::messages::Effect;
use super::order::{Rank, put_in_order};
use super::promises::{First, Promises};
use super::queue::{Obstacle, Request};
use super::quotas::Tally;
use super::shares::ANY_DRA;
use crate::base::threads::earliest;
use crate::grants::error::Refusal;
use crate::telemetry::events::Event;

/// The requests that go on waiting, as far as the queue has been served.
#[derive(Default)]
pub struct Ahead {
    requests: Vec<Request>,
    /// The position of the first request for each name.
    first_of_name: HashMap<String, usize>,
    pub promises: Promises,
    pub allowances: Allowances,
    /// The request that is to choose among the DRA devices before any with a later rank does.
    pub first_to_reserve: Option<(Rank, String)>,
    /// All the clients that wait, also those further back. A newcomer must not push one of them out.
    pub clients: Tally,
}

impl Ahead {
    pub fn with_name(&self, name: &str) -> Option<&Request> {
        self.first_of_name.get(name).map(|&position| &self.requests[position])
    }

    fn push(&mut self, mut request: Request) {
        if !request.is_standing() && !request.has_waited {
            self.clients.add(request.user.uid);
        }
        request.has_waited = true;
        request.exchanges = 0;
        self.first_of_name.entry(request.name.clone()).or_insert(self.requests.len());
        self.requests.push(request);
    }

    fn let_reserve_first(&mut self, request: &Request) {
        let is_first = self.first_to_reserve.as_ref().is_none_or(|(rank, _)| request.rank < *rank);
        if is_first && request.amounts.contains_key(ANY_DRA) {
            self.first_to_reserve = Some((request.rank, request.name.clone()));
        }
    }
}

impl Core {
    pub(super) fn serve_queue(&mut self) {
        let now = self.now.steady;
        let mut requests = self.queue.take_all();
        put_in_order(&mut requests, &self.shares, &self.supply, now);
        self.order_line(&requests);
        let mut ahead = Ahead { first_to_reserve: self.first_to_reserve(), ..Ahead::default() };
        for request in requests.iter().filter(|request| request.has_waited && !request.is_standing()) {
            ahead.clients.add(request.user.uid);
        }

        let mut due = None;
        for mut request in requests {
            if self.line.take_call(request.place) {
                request.end_rest(now);
            }
            let choice_ends = self.supply.end_slow_choices(&request.wants, now);
            let is_repeat = ahead.with_name(&request.name).is_some_and(Request::is_standing);
            if request.is_standing() && (is_repeat || !self.standing.is_unmet(&request, &self.grants)) {
                continue;
            }
            match self.judge(&ahead).decide(&mut request) {
                Verdict::Admit => self.let_in(request, &mut ahead),
                Verdict::Answer(answer) => {
                    if let Err(Refusal::PastLimit(error)) = &answer {
                        self.announce_refusal(&request, error);
                    }
                    self.answer(request, answer);
                }
                Verdict::Wait(deadline) => {
                    if request.obstacle.is_limit_that_bars() {
                        // It leaves the line for DRA devices, so no call will end its rest.
                        request.end_rest(now);
                    }
                    due = [deadline, choice_ends, request.resting_until(now)].into_iter().fold(due, earliest);
                    self.keep_place(&request, &mut ahead);
                    self.store_ticket(&mut request);
                    ahead.push(request);
                }
            }
        }
        self.queue.put_back(ahead.requests, due);
    }

    /// Whether a waiting request lacks only devices, which releases will free.
    pub(super) fn is_in_line(&self, request: &Request) -> bool {
        match request.obstacle {
            Obstacle::Shortage(_) | Obstacle::OverLimit(_) => self.supply.could_meet(&request.wants),
            Obstacle::Absent | Obstacle::Behind(_) | Obstacle::Leaver(_) => true,
            Obstacle::Fault => self.line.has(request.place),
            _ => false,
        }
    }

    fn judge<'a>(&'a self, ahead: &'a Ahead) -> Judge<'a> {
        Judge {
            grants: &self.grants,
            supply: &self.supply,
            outlook: self.outlook(),
            limits: &self.limits,
            ahead,
            timeout: self.settings.timeout,
            now: self.now.steady,
            clock: self.now,
        }
    }

    fn let_in(&mut self, request: Request, ahead: &mut Ahead) {
        if request.has_waited {
            ahead.let_reserve_first(&request);
        }
        let end = request.time_limit(&self.limits).map(|time| self.now.steady + time);
        ahead.promises.note_start(&request.wants, end);
        self.admit(request, end, &ahead.promises);
    }

    /// Keeps what a waiting request needs from those behind it.
    fn keep_place(&self, request: &Request, ahead: &mut Ahead) {
        let outlook = self.outlook();
        let start = || {
            let mut of_plugins = outlook.start_of(&request.wants).filter(|_| !self.deadlines.is_empty())?;
            if let Obstacle::OverLimit(excess) = &request.obstacle {
                of_plugins = of_plugins.max(excess.room_returns()?);
            }
            match request.amounts.contains_key(ANY_DRA) {
                true => Some(of_plugins.max(self.line.expected_start(request.place).unwrap_or(outlook.now))),
                false => Some(of_plugins),
            }
        };
        if self.judge(ahead).keeps_devices_for(request) {
            ahead.promises.add(
                &request.wants,
                request.time_limit(&self.limits),
                &self.supply,
                |resource, want| {
                    let start = start();
                    let free_by_then = start.map_or(0, |start| outlook.of_resource(resource).free_at(start));
                    let title = format!("{} ({})", request.name, request.user.name).into();
                    First { title, start, spare: free_by_then.saturating_sub(want.total()) }
                },
            );
        }
        if self.is_in_line(request) {
            // Without a promise its devices may be free later and later, so only the limit sets a time.
            let start = || if request.obstacle.is_limit_that_bars() { Some(outlook.now) } else { start() };
            ahead.allowances.add(request, start, &self.limits, outlook);
        }
        if request.is_absent() {
            ahead.let_reserve_first(request);
        }
    }

    fn announce_refusal(&mut self, Request { name, user, .. }: &Request, error: &str) {
        let event =
            Event::GrantRefused { name: name.clone(), user: user.name.clone(), error: error.to_owned() };
        self.effects.push(Effect::Emit(event));
    }
}
