//! The thread that keeps the cluster's webhook configurations and CRDs pointing here.
//!
//! Each hook has configurations of its own, so one that the API server refuses costs no other its place.

mod objects;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, at, never, select};

use super::Config;
use super::keeper::Serving;
use super::mailbox::{Call, Mailbox};
use super::routes::Plan;
use crate::base::text::listed;
use crate::base::threads::{Streak, earliest, spawn_named};
use crate::hooks::config::{Binding, Trigger};
use crate::hooks::watches::{Hub, Listener, News, Subscription};
use objects::{Configured, Registry, Side, definition};

/// For the API servers to learn that a configuration is gone.
const PROPAGATION: Duration = Duration::from_millis(250);

pub enum Order {
    Plan(Arc<Plan>),
    Service(Serving),
    /// Another daemon may hold our node's name, and with it the names of our configurations.
    Member(bool),
    Withdraw,
}

#[derive(Default)]
pub struct Registrations {
    pub plan: Arc<Plan>,
    /// The hooks of that plan that are not registered, and why.
    pub errors: BTreeMap<String, String>,
    pub problems: Vec<String>,
}

struct Registrar {
    registry: Registry,
    stay_registered: bool,
    hub: Hub,
    listener: Listener,
    /// They only say when to look again.
    subscriptions: Vec<Subscription>,
    mailbox: Mailbox,
    /// Unset until the hooks have been found.
    plan: Option<Arc<Plan>>,
    serving: Serving,
    is_member: bool,
}

pub fn start(
    config: Config,
    node: Arc<str>,
    hub: Hub,
    mailbox: Mailbox,
    orders: Receiver<Order>,
) -> io::Result<()> {
    let registrar = Registrar {
        registry: Registry::new(hub.api.clone(), &node, config.url),
        stay_registered: config.stay_registered,
        listener: hub.listener(),
        subscriptions: Vec::new(),
        hub,
        mailbox,
        plan: None,
        serving: Serving::default(),
        is_member: false,
    };
    spawn_named("webhook-registrar", move || registrar.run(&orders))
}

impl Registrar {
    fn run(mut self, orders: &Receiver<Order>) {
        let (news, retries) = (self.listener.news.clone(), self.hub.retries);
        let (mut retry_at, mut failures) = (None, 0u32);
        let (mut check_at, mut checks, mut latest_check) = (None, Streak::default(), None);
        loop {
            let alarm = earliest(check_at, retry_at).map_or_else(never, at);
            select! {
                recv(orders) -> first => {
                    for order in first.into_iter().chain(orders.try_iter()) {
                        match order {
                            Order::Plan(plan) => self.plan = Some(plan),
                            Order::Service(serving) => self.serving = serving,
                            Order::Member(is_member) => self.is_member = is_member,
                            Order::Withdraw => return self.withdraw(),
                        }
                    }
                    (check_at, checks, failures) = (Some(Instant::now()), Streak::default(), 0);
                }
                recv(news) -> it => {
                    if let Ok((id, News::Missed)) = it {
                        self.subscriptions.retain(|subscription| subscription.id != id);
                    }
                    // Paced, since another controller may undo each write.
                    check_at.get_or_insert_with(|| Instant::now() + checks.next_wait(retries, latest_check));
                }
                recv(alarm) -> _ => {
                    latest_check = check_at.take().map(|_| Instant::now()).or(latest_check);
                    failures = if self.pass() { 0 } else { failures.saturating_add(1) };
                    retry_at = (failures > 0).then(|| Instant::now() + retries.after(failures));
                }
            }
        }
    }

    /// Returns false if it has to be repeated.
    fn pass(&mut self) -> bool {
        let plan = self.plan.clone().unwrap_or_default();
        let problems = self.serving.problem.iter().cloned().collect();
        let mut result = Registrations { plan: plan.clone(), errors: BTreeMap::new(), problems };
        let obstacle = match &self.serving {
            Serving { ca_bundle: None, problem } => {
                Some(problem.as_deref().unwrap_or("the server is starting"))
            }
            _ if !self.is_member => Some("this machine has not joined the cluster; see `nodeplug status`"),
            _ => None,
        };
        if let Some(obstacle) = obstacle {
            result.errors.extend(plan.hooks.keys().map(|hook| (hook.clone(), obstacle.to_owned())));
        }
        let is_done = !self.is_member || self.plan.is_none() || self.reconcile(&plan, &mut result);
        self.mailbox.tell(Call::Registered(result));
        is_done
    }

    fn reconcile(&mut self, plan: &Plan, result: &mut Registrations) -> bool {
        let (ca_bundle, mut crds) = (self.serving.ca_bundle.as_deref(), BTreeMap::<_, BTreeSet<_>>::new());
        let (mut errors, mut failure, mut orphans) = (BTreeMap::new(), None, Vec::new());
        for side in Side::BOTH {
            match self.registry.configure(side, plan, ca_bundle) {
                Ok(Configured { refused, kept }) => {
                    errors.extend(refused);
                    orphans.extend(kept);
                }
                Err(error) => {
                    let bound = bindings(plan).filter(|(_, binding)| side.has(binding).is_some());
                    errors.extend(bound.map(|(hook, _)| (hook.clone(), error.to_string())));
                    failure = Some(format!("cannot keep the webhook configurations in order: {error}"));
                }
            }
        }
        for (hook, binding) in bindings(plan) {
            if let Trigger::Conversion(conversion) = &binding.trigger {
                crds.entry(&conversion.crd).or_default().insert(hook);
            }
        }
        for (crd, hooks) in &crds {
            if let Some(Err(error)) = ca_bundle.map(|bundle| self.registry.direct_conversions(crd, bundle)) {
                errors.extend(hooks.iter().map(|hook| ((*hook).clone(), error.to_string())));
            }
        }

        self.follow(crds.into_keys());
        let is_done = failure.is_none() && errors.is_empty();
        result.errors.extend(errors);
        result.problems.extend(failure.into_iter().chain((!orphans.is_empty()).then(|| {
            format!(
                "{} stay registered, since --hooks-dir is missing, empty or unreadable; restore it, or make it with \
                 any file in it, such as .keep",
                listed(orphans)
            )
        })));
        is_done
    }

    fn follow<'a>(&mut self, crds: impl Iterator<Item = &'a String>) {
        let watched = Side::BOTH.map(|side| self.registry.ours(side)).into_iter();
        let mut watched =
            Vec::from_iter(watched.chain(crds.map(|crd| definition().with_field("metadata.name", crd))));
        self.subscriptions.retain(|subscription| watched.contains(&subscription.place));
        watched.retain(|place| !self.subscriptions.iter().any(|subscription| subscription.place == *place));
        self.subscriptions.extend(watched.into_iter().map(|place| self.listener.subscribe(place)));
    }

    /// A CRD is left as it is: without its webhook, the server would relabel objects and not convert them.
    fn withdraw(self) {
        if self.is_member && !self.stay_registered {
            match Side::BOTH.into_iter().try_for_each(|side| {
                self.registry
                    .configure(side, &Plan { is_conclusive: true, ..Plan::default() }, None)
                    .map(drop)
            }) {
                Ok(()) => std::thread::sleep(PROPAGATION),
                Err(error) => log::warn!("the webhooks stay registered until the next start: {error}"),
            }
        }
        self.mailbox.tell(Call::Withdrawn);
    }
}

fn bindings(plan: &Plan) -> impl Iterator<Item = (&String, &Arc<Binding>)> {
    plan.hooks
        .iter()
        .flat_map(|(hook, bindings)| bindings.iter().flatten().map(move |binding| (hook, binding)))
}
