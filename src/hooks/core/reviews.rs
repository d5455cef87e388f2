//! Gives turns, beside the queues, to the requests that wait for a hook's answer: those of the API server, and those
//! for grants. It also says which webhooks are to be registered.
//!
//! Invariant: each request gets a turn or a refusal by its deadline.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Core;
use super::catalog::Hook;
use super::messages::{Call, Effect, Effects};
use super::mirror::{Mirror, Stage};
use super::queue::{Batch, Task};
use super::runs::Running;
use crate::base::threads::earliest;
use crate::hooks::config::Trigger;
use crate::hooks::error::RunFailed;
use crate::hooks::tasks::Ran;
use crate::hooks::webhooks::{Plan, Registrations, Routes, WebhookRequest};

/// For one hook. Each keeps a connection, and those must last for the other hooks too.
const MAX_WAITING: usize = 128;
/// How many requests one hook judges at a time in a daemon that serves no webhooks.
const USUAL_MAX_RUNS: usize = 16;

#[derive(Default, PartialEq)]
enum Ending {
    #[default]
    NotYet,
    Withdrawing,
    Withdrawn,
}

struct Waiting {
    asker: u64,
    request: WebhookRequest,
    since: Instant,
}

#[derive(Default)]
pub struct Reviews {
    /// It is unset until the first scan has ended.
    plan: Option<Arc<Plan>>,
    routes: Arc<Routes>,
    registrations: Registrations,
    /// By hook.
    waiting: BTreeMap<String, VecDeque<Waiting>>,
    /// By asker.
    running: BTreeMap<u64, Running>,
    ending: Ending,
}

/// How a hook's webhooks stand in the cluster.
#[derive(PartialEq)]
pub enum Registration {
    /// They are registered, or it has none.
    Settled,
    UnderWay,
    Failed(String),
}

/// Why a request cannot have its turn now.
struct Obstacle {
    reason: String,
    /// It is unset if the obstacle may go at any moment.
    until: Option<Instant>,
}

impl Reviews {
    pub fn routes(&self) -> &Arc<Routes> {
        &self.routes
    }

    pub fn in_flight(&self) -> impl Iterator<Item = &Running> {
        self.running.values()
    }

    pub fn problems(&self) -> &[String] {
        &self.registrations.problems
    }

    pub fn registration(&self, hook: &str) -> Registration {
        let wanted =
            self.plan.as_ref().and_then(|plan| plan.hooks.get(hook)).filter(|bindings| bindings.is_some());
        let Registrations { plan, errors, .. } = &self.registrations;
        match errors.get(hook) {
            _ if wanted.is_none() => Registration::Settled,
            _ if plan.hooks.get(hook) != wanted => Registration::UnderWay,
            Some(error) => Registration::Failed(format!("its webhooks are not registered: {error}")),
            None => Registration::Settled,
        }
    }

    pub fn note_registrations(&mut self, registrations: Registrations, effects: &mut Effects) {
        for problem in registrations.problems.iter().filter(|it| !self.registrations.problems.contains(it)) {
            effects.warn(problem.clone());
        }
        self.registrations = registrations;
    }

    /// Begins the withdrawal, and returns whether that and the last reviews have ended.
    pub fn wind_down(&mut self, effects: &mut Effects) -> bool {
        if self.ending == Ending::NotYet {
            self.ending = Ending::Withdrawing;
            effects.push(Effect::Withdraw);
        }
        self.ending == Ending::Withdrawn && self.running.is_empty()
    }

    pub fn note_withdrawal(&mut self) {
        self.ending = Ending::Withdrawn;
    }

    pub fn stop_all(&self, effects: &mut Effects) {
        self.running.keys().for_each(|asker| effects.push(Effect::Stop(Call::Review(*asker))));
    }
}

impl Core {
    /// A broken hook keeps its webhooks, whose requests then follow their `failurePolicy`.
    pub(super) fn review_webhooks(&mut self) {
        if self.settings.max_reviews.is_none() || !self.has_scanned() {
            return;
        }
        let mut plan = Plan { hooks: BTreeMap::new(), is_conclusive: self.scans.is_conclusive() };
        for hook in self.catalog.hooks() {
            let bindings = hook.config.as_ref().map(|config| &config.bindings);
            let webhooks =
                bindings.map(|all| Vec::from_iter(all.iter().filter(|it| it.is_webhook()).cloned()));
            if webhooks.as_ref().is_none_or(|webhooks| !webhooks.is_empty()) {
                plan.hooks.insert(hook.file.name.clone(), webhooks);
            }
        }
        self.reviews.routes = Arc::new(Routes::new(&plan, !self.catalog.hooks().any(Hook::is_loading)));
        if self.reviews.plan.as_deref() != Some(&plan) {
            let plan = self.reviews.plan.insert(Arc::new(plan));
            self.effects.push(Effect::Register(plan.clone()));
        }
    }

    pub(super) fn take_review_request(&mut self, asker: u64, request: WebhookRequest) {
        let waiting = Waiting { asker, request, since: self.now.steady };
        let line = self.reviews.waiting.entry(waiting.request.route.hook.clone()).or_default();
        if line.len() < MAX_WAITING {
            return line.push_back(waiting);
        }
        let reason =
            format!("{MAX_WAITING} requests wait for it; make it quicker, or raise --webhook-max-runs");
        self.refuse(&waiting, reason);
    }

    /// Returns when to look again.
    pub(super) fn start_reviews(&mut self) -> Option<Instant> {
        let now = self.now.steady;
        let mut wake_at = None;
        for waiting in std::mem::take(&mut self.reviews.waiting).into_values().flatten() {
            let deadline = waiting.request.deadline;
            match self.obstacle(&waiting.request) {
                None if now < deadline => self.give_turn(waiting),
                None => {
                    let reason = "the request's time was up before its turn; raise timeoutSeconds";
                    self.refuse(&waiting, reason.to_owned());
                }
                Some(Obstacle { reason, until }) if until.unwrap_or(now) >= deadline => {
                    self.refuse(&waiting, reason)
                }
                Some(Obstacle { until, .. }) => {
                    wake_at = earliest(wake_at, Some(until.unwrap_or(deadline)));
                    self.reviews
                        .waiting
                        .entry(waiting.request.route.hook.clone())
                        .or_default()
                        .push_back(waiting);
                }
            }
        }
        wake_at
    }

    fn obstacle(&self, WebhookRequest { route, deadline, .. }: &WebhookRequest) -> Option<Obstacle> {
        let obstacle = |reason: &str, until| Some(Obstacle { reason: reason.to_owned(), until });
        let Some(hook) = self.catalog.named(&route.hook) else {
            return obstacle("it has been removed", Some(*deadline));
        };
        if self.reviews.ending == Ending::Withdrawn {
            return obstacle("the daemon is stopping; try again", Some(*deadline));
        }
        if hook.is_stale {
            return obstacle("its file has changed, and it has not answered --config since; try again", None);
        }
        let Some(config) = hook.active_config() else {
            // Its error may quote its output, which is not for every user of the cluster.
            return obstacle("it is broken; see `nodeplug get hooks`", Some(*deadline));
        };
        // A conversion cannot wait for the list of its own kind, since that may be what it is asked to convert.
        let is_own_kind = |mirror: &Mirror| matches!(&route.binding.trigger, Trigger::Conversion(it) if it.crd == mirror.state.resource);
        let is_needed = |it: &&Mirror| route.binding.snapshots.contains(&it.binding.name) && !is_own_kind(it);
        if let Some(mirror) = hook.mirrors.iter().filter(is_needed).find(|it| it.stage == Stage::Listing) {
            let name = &mirror.binding.name;
            return obstacle(
                &format!("the snapshot {name:?} is not listed yet; see `nodeplug get hooks`"),
                None,
            );
        }
        let runs = self.reviews.in_flight().filter(|run| run.batch.hook == route.hook).count();
        if runs >= self.settings.max_reviews.unwrap_or(USUAL_MAX_RUNS) {
            return obstacle(
                "it was busy with other requests; make it quicker, or raise --webhook-max-runs",
                None,
            );
        }
        let token_at = hook.bucket.next_token(&config.settings, self.now.steady);
        if self.now.steady < token_at {
            return obstacle(
                "its rate limit allows no run in time; lower executionMinInterval",
                Some(token_at),
            );
        }
        None
    }

    fn give_turn(&mut self, Waiting { asker, request, since }: Waiting) {
        let WebhookRequest { route, context, deadline } = request;
        self.catalog.take_token(&route.hook, self.now.steady);
        let head = Task::new(route.binding, context, None, since);
        let mut batch = Batch { hook: route.hook, head, rest: Vec::new() };
        let mut run = self.specify(&batch);
        if let Ok(run) = &mut run {
            // An error may show this time, so it is rounded.
            let left = Duration::from_millis((deadline - self.now.steady).as_millis() as u64);
            run.timeout = run.timeout.min(left);
            // A review is never repeated, so its context need not be kept.
            batch.head.context = String::new();
            self.reviews.running.insert(asker, Running { batch, started: self.now, is_stopped: false });
        }
        self.effects.push(Effect::Review(asker, run));
    }

    fn refuse(&mut self, waiting: &Waiting, reason: String) {
        self.note_dropped_tasks(
            &waiting.request.route.hook,
            1,
            &format!("a request was refused, as {reason}"),
        );
        self.effects.push(Effect::Review(waiting.asker, Err(RunFailed(reason))));
    }

    pub(super) fn finish_review(&mut self, asker: u64, ran: Option<Ran>) {
        let Some(Running { batch, started, .. }) = self.reviews.running.remove(&asker) else { return };
        let ended = match ran {
            Some(Ran::Ended(ended)) => ended,
            Some(Ran::Stale) => return self.note_stale(&batch.hook),
            None => return,
        };
        let Err(RunFailed(error)) = self.record(&batch, started, ended) else {
            return self.note_success(&batch);
        };
        if let Some(hook) = self.catalog.named_mut(&batch.hook) {
            hook.faults.note_failure(&batch.head, &error);
        }
        if !self.announce(&batch.hook) {
            self.effects.warn(format!("hook {}: {error}", batch.hook));
        }
    }
}
