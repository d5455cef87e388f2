//! The thread that keeps the cluster's webhook configurations and CRDs pointing here.
//!
//! Each hook has configurations of its own, so a configuration that the API server refuses does not affect the other
//! hooks.

mod objects;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, at, never, select};

use super::Config;
use super::listener::Serving;
use super::mailbox::{Call, Mailbox};
use super::routes::Plan;
use crate::base::text::listed;
use crate::base::threads::{Streak, earliest, spawn_named};
use crate::hooks::config::{Binding, Trigger};
use crate::hooks::watches::{Hub, Listener, News, Subscription};
use objects::{ConfigurationKind, Configured, Registry, definition};

/// How long the API servers get to learn that a configuration is gone.
const PROPAGATION: Duration = Duration::from_millis(250);

pub enum Order {
    Plan(Arc<Plan>),
    Service(Serving),
    /// Whether this daemon has joined the cluster. Until it has, another daemon may hold our node's name, and with it
    /// the names of our configurations.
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
    /// Their news only says when to check the objects again.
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
        let news = self.listener.news.clone();
        let retries = self.hub.retries;
        // A failed pass is retried after a back-off.
        let mut retry_at = None;
        let mut failures = 0u32;
        // An order or a change in the cluster asks for a check, which does not wait for that retry.
        let mut check_at = None;
        let mut checks = Streak::default();
        let mut latest_check = None;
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
                    check_at = Some(Instant::now());
                    checks = Streak::default();
                    failures = 0;
                }
                recv(news) -> it => {
                    if let Ok((id, News::Missed)) = it {
                        self.subscriptions.retain(|subscription| subscription.id != id);
                    }
                    // The checks are paced, since another controller may undo each write.
                    check_at.get_or_insert_with(|| Instant::now() + checks.next_wait(retries, latest_check));
                }
                recv(alarm) -> _ => {
                    if check_at.take().is_some() {
                        latest_check = Some(Instant::now());
                    }
                    failures = if self.pass() { 0 } else { failures.saturating_add(1) };
                    retry_at = (failures > 0).then(|| Instant::now() + retries.after(failures));
                }
            }
        }
    }

    /// Makes one pass and reports its result. Returns false if the pass has to be repeated.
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
        let ca_bundle = self.serving.ca_bundle.as_deref();
        let mut crds = BTreeMap::<_, BTreeSet<_>>::new();
        let mut errors = BTreeMap::new();
        let mut failure = None;
        let mut orphans = Vec::new();
        for kind in ConfigurationKind::BOTH {
            match self.registry.configure(kind, plan, ca_bundle) {
                Ok(Configured { refused, kept }) => {
                    errors.extend(refused);
                    orphans.extend(kept);
                }
                Err(error) => {
                    let bound = bindings(plan).filter(|(_, binding)| kind.has(binding).is_some());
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
        result.problems.extend(failure);
        if !orphans.is_empty() {
            result.problems.push(format!(
                "{} stay registered, since --hooks-dir is missing, empty or unreadable; restore it, or make it with \
                 any file in it, such as .keep",
                listed(orphans)
            ));
        }
        is_done
    }

    fn follow<'a>(&mut self, crds: impl Iterator<Item = &'a String>) {
        let watched = ConfigurationKind::BOTH.map(|kind| self.registry.ours(kind)).into_iter();
        let mut watched =
            Vec::from_iter(watched.chain(crds.map(|crd| definition().with_field("metadata.name", crd))));
        self.subscriptions.retain(|subscription| watched.contains(&subscription.path));
        watched.retain(|path| !self.subscriptions.iter().any(|subscription| subscription.path == *path));
        self.subscriptions.extend(watched.into_iter().map(|path| self.listener.subscribe(path)));
    }

    /// Removes our webhook configurations. A CRD is left as it is: without its webhook, the server would relabel
    /// objects and not convert them.
    fn withdraw(self) {
        if self.is_member && !self.stay_registered {
            let no_hooks = Plan { is_conclusive: true, ..Plan::default() };
            let remove = |kind| self.registry.configure(kind, &no_hooks, None).map(drop);
            match ConfigurationKind::BOTH.into_iter().try_for_each(remove) {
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
