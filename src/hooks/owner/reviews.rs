//! Gives the API server's calls their turns, beside the queues, and says what is to be registered.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Owner;
use super::runs::Running;
use crate::base::threads::{earliest, tell};
use crate::hooks::catalog::Hook;
use crate::hooks::config::Trigger;
use crate::hooks::job::Ran;
use crate::hooks::queue::{Batch, Task};
use crate::hooks::watches::{Mirror, Stage};
use crate::hooks::webhooks::{Call, Mailbox, Petition, Plan, Registrations, Routes, Webhooks};

/// For one hook. Each keeps a connection, and those must last for the other hooks too.
const MAX_WAITING: usize = 128;

#[derive(Default, PartialEq)]
enum Ending {
    #[default]
    NotYet,
    Withdrawing,
    Withdrawn,
}

#[derive(Default)]
pub struct Reviews {
    pub webhooks: Option<Webhooks>,
    /// Unset until the first scan has ended.
    plan: Option<Arc<Plan>>,
    routes: Arc<Routes>,
    pub registrations: Registrations,
    /// By hook, each with when it came.
    waiting: BTreeMap<String, VecDeque<(Petition, Instant)>>,
    pub running: HashMap<u64, Running>,
    ending: Ending,
}

impl Reviews {
    pub fn new(webhooks: Option<Webhooks>) -> Self {
        Self { webhooks, ..Self::default() }
    }

    /// `None` once its webhooks are registered, if it has any. Otherwise it holds the error, if there is one.
    pub fn unregistered(&self, hook: &str) -> Option<Option<String>> {
        let wanted = self.plan.as_ref()?.hooks.get(hook).filter(|bindings| bindings.is_some())?;
        let Registrations { plan, errors, .. } = &self.registrations;
        match errors.get(hook) {
            _ if plan.hooks.get(hook) != Some(wanted) => Some(None),
            error => error.map(|error| Some(format!("its webhooks are not registered: {error}"))),
        }
    }

    /// Begins the withdrawal, and returns whether that and the last reviews have ended.
    pub fn wind_down(&mut self) -> bool {
        let Some(webhooks) = &self.webhooks else { return true };
        if self.ending == Ending::NotYet {
            self.ending = Ending::Withdrawing;
            webhooks.withdraw();
        }
        self.ending == Ending::Withdrawn && self.running.is_empty()
    }
}

impl Owner {
    /// A broken hook keeps its webhooks, whose requests then follow their `failurePolicy`.
    pub(super) fn review_plan(&mut self) {
        let Some(webhooks) = self.reviews.webhooks.as_ref().filter(|_| self.backlog.is_none()) else {
            return;
        };
        let planned = self.catalog.0.iter().filter_map(|(name, hook)| {
            let bindings = hook
                .config
                .as_ref()
                .map(|it| Vec::from_iter(it.bindings.iter().filter(|it| it.is_webhook()).cloned()));
            bindings.as_ref().is_none_or(|bindings| !bindings.is_empty()).then(|| (name.clone(), bindings))
        });
        let plan = Arc::new(Plan { hooks: planned.collect(), is_conclusive: self.scans.is_conclusive });
        self.reviews.routes = Routes::new(&plan, !self.catalog.0.values().any(Hook::is_loading)).into();
        if self.reviews.plan.replace(plan.clone()).as_ref() != Some(&plan) {
            webhooks.register(plan);
        }
    }

    pub(super) fn note_call(&mut self, call: Call) {
        match call {
            Call::Routes(reply) => tell(&reply, self.reviews.routes.clone()),
            Call::Petition(petition) => {
                let waiting = self.reviews.waiting.entry(petition.route.hook.clone()).or_default();
                if waiting.len() < MAX_WAITING {
                    return waiting.push_back((petition, Instant::now()));
                }
                self.refuse(
                    petition,
                    format!(
                        "{MAX_WAITING} requests wait for it; make it quicker, or raise --webhook-max-runs"
                    ),
                );
            }
            Call::Ended(id, ran) => self.finish_review(id, ran),
            Call::Registered(registrations) => {
                let earlier = std::mem::replace(&mut self.reviews.registrations, registrations).problems;
                let problems = self.reviews.registrations.problems.iter();
                problems
                    .filter(|problem| !earlier.contains(problem))
                    .for_each(|problem| log::warn!("{problem}"));
            }
            Call::Withdrawn => self.reviews.ending = Ending::Withdrawn,
        }
    }

    /// Returns when to look again.
    pub(super) fn start_reviews(&mut self) -> Option<Instant> {
        let (now, mut wake_at) = (Instant::now(), None);
        for (petition, since) in std::mem::take(&mut self.reviews.waiting).into_values().flatten() {
            match self.obstacle(&petition, now) {
                None if now < petition.deadline => self.grant_turn(petition, since),
                None => self.refuse(
                    petition,
                    "the request's time was up before its turn; raise timeoutSeconds".to_owned(),
                ),
                Some((reason, until)) if until.unwrap_or(now) >= petition.deadline => {
                    self.refuse(petition, reason)
                }
                Some((_, until)) => {
                    wake_at = earliest(wake_at, Some(until.unwrap_or(petition.deadline)));
                    self.reviews
                        .waiting
                        .entry(petition.route.hook.clone())
                        .or_default()
                        .push_back((petition, since));
                }
            }
        }
        wake_at
    }

    /// Why it cannot start now, and until when if that is known.
    fn obstacle(
        &self,
        Petition { route, deadline, .. }: &Petition,
        now: Instant,
    ) -> Option<(String, Option<Instant>)> {
        let lasting = |reason: &str| Some((reason.to_owned(), Some(*deadline)));
        let passing = |reason: &str| Some((reason.to_owned(), None));
        let Some(hook) = self.catalog.named(&route.hook) else { return lasting("it has been removed") };
        let runs = self.reviews.running.values().filter(|run| run.batch.hook == route.hook).count();
        // The list of its own kind may be what it is asked to convert.
        let crd = if let Trigger::Conversion(it) = &route.binding.trigger { Some(&it.crd) } else { None };
        let is_own = |mirror: &Mirror| crd == Some(&mirror.standing.resource);
        let mut needed = hook
            .mirrors
            .iter()
            .filter(|it| route.binding.snapshots.contains(&it.binding.name) && !is_own(it));
        match (hook.active_config(), needed.find(|mirror| mirror.stage == Stage::Listing)) {
            _ if self.reviews.ending == Ending::Withdrawn => lasting("the daemon is stopping; try again"),
            _ if hook.is_stale => {
                passing("its file has changed, and it has not answered --config since; try again")
            }
            // Its error may quote its output, which is not for every user of the cluster.
            (None, _) => lasting("it is broken; see `nodeplug get hooks`"),
            (_, Some(mirror)) => passing(&format!(
                "the snapshot {:?} is not listed yet; see `nodeplug get hooks`",
                mirror.binding.name
            )),
            _ if self.settings.webhooks.as_ref().is_some_and(|it| runs >= it.max_runs) => {
                passing("it was busy with other requests; make it quicker, or raise --webhook-max-runs")
            }
            (Some(config), None) => Some(hook.bucket.next_token(&config.settings, now))
                .filter(|token| *token > now)
                .map(|token| {
                    (
                        "its rate limit allows no run in time; lower executionMinInterval".to_owned(),
                        Some(token),
                    )
                }),
        }
    }

    fn grant_turn(&mut self, Petition { route, context, deadline, reply }: Petition, since: Instant) {
        self.catalog.take_token(&route.hook);
        let head = Task::new(route.binding, context, None, since);
        let (mut running, job) = self.prepare(Batch { hook: route.hook, head, rest: Vec::new() });
        running.batch.head.context = String::new();
        let id = fastrand::u64(..);
        let turn = Mailbox(self.inbox.clone()).turn(id);
        self.reviews.running.insert(id, running);
        let left = deadline.saturating_duration_since(Instant::now());
        tell(
            &reply,
            job.map(|mut job| {
                job.timeout = job.timeout.min(Duration::from_millis(left.as_millis() as u64));
                (turn, job)
            }),
        );
    }

    fn refuse(&mut self, petition: Petition, reason: String) {
        self.note_dropped_tasks(&petition.route.hook, 1, &format!("a request was refused, as {reason}"));
        tell(&petition.reply, Err(reason));
    }

    fn finish_review(&mut self, id: u64, ran: Option<Ran>) {
        let Some(Running { batch, started, .. }) = self.reviews.running.remove(&id) else { return };
        match ran {
            Some(Ran::Ended(ended)) => match self.record(&batch, started, ended) {
                None => self.note_success(&batch),
                Some(error) => {
                    let hook = self.catalog.named_mut(&batch.hook);
                    hook.into_iter().for_each(|hook| hook.faults.note_failure(&batch.head, &error));
                    if !self.announce(&batch.hook) {
                        log::warn!("hook {}: {error}", batch.hook);
                    }
                }
            },
            Some(Ran::Stale) => self.note_stale(&batch.hook),
            None => {}
        }
    }
}
