//! Starts a revision's pods, and waits until their plugins have registered and their containers stay up.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use humantime::format_duration;

use super::plan::Pod;
use super::record::{Plugin, Revision};
use super::session::{News, Session};
use super::systemd::{self, Unit, UnitState};
use super::{controllers, journal};
use crate::base::linux::processes::Stat;
use crate::base::text::listed;
use crate::base::threads::Cancel;
use crate::base::timestamp::Timestamp;
use crate::views::{PluginState, PluginView, StatusView};

pub const LOOK_PERIOD: Duration = Duration::from_millis(200);
/// Nothing may change for this long. A plugin may crash just after it registers, or register one more resource.
pub const SETTLING_TIME: Duration = Duration::from_secs(2);
/// A container may end once or twice while another of its pod is still starting.
const MAX_RESTARTS: u32 = 2;
const LOG_LINES: usize = 10;

/// What the revision must provide, besides at least one plugin.
#[derive(Default)]
pub struct Required {
    /// The pods that had a plugin in the previous revision.
    pub pods: Vec<String>,
    /// The resources and drivers that grants depend on.
    pub names: Vec<String>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Provided {
    pub plugins: Vec<Plugin>,
    /// The pod of each CSI driver's controller.
    pub controllers: BTreeMap<String, String>,
}

pub struct Registration<'a> {
    session: &'a Session<'a>,
    revision: &'a Revision,
    units: Vec<Unit>,
    /// The state of each unit, at the start and at the last look.
    first_states: Vec<UnitState>,
    states: Vec<UnitState>,
    provided: Provided,
    started: HashSet<&'a str>,
    began: Timestamp,
    /// The sockets that the daemon knew of at the start.
    earlier_sockets: HashSet<String>,
}

impl<'a> Registration<'a> {
    pub fn new(session: &'a Session<'a>, revision: &'a Revision) -> Result<Self> {
        let units = Unit::all_of(&session.install.name, &revision.plan);
        let states = systemd::states(&units)?;
        Ok(Self {
            session,
            revision,
            units,
            first_states: states.clone(),
            states,
            provided: Provided::default(),
            started: HashSet::new(),
            began: Timestamp::now(),
            earlier_sockets: session.list::<PluginView>("plugins")?.into_iter().map(|it| it.socket).collect(),
        })
    }

    pub fn wait(&mut self, required: &Required, timeout: Duration, cancel: &Cancel) -> Result<Provided> {
        let began = Instant::now();
        let mut changed = began;
        loop {
            ensure!(!cancel.is_cancelled(), "it was interrupted");
            self.start_due_pods()?;
            if self.look()? {
                changed = Instant::now();
            }
            self.check_restarts()?;
            let is_settled = changed.elapsed() >= SETTLING_TIME;
            let is_late = began.elapsed() > timeout;
            match self.obstacle(required) {
                None if is_settled && self.silent_pods().next().is_none() => {
                    return Ok(self.provided.clone());
                }
                // One of several plugins may find none of its hardware here.
                None if is_settled && is_late => {
                    let pods = listed(self.silent_pods().map(|pod| &pod.name));
                    (self.session.report)(News::Warning(format!("no plugin has registered from {pods}")));
                    return Ok(self.provided.clone());
                }
                Some(obstacle) if is_late => return Err(self.explain_delay(&obstacle, timeout)),
                None if began.elapsed() > timeout + 2 * SETTLING_TIME => {
                    return Err(self.explain_delay("its plugins keep changing", timeout));
                }
                _ => cancel.sleep(LOOK_PERIOD),
            }
        }
    }

    /// The sockets that have appeared since the start.
    pub fn new_sockets(&self) -> Vec<PathBuf> {
        self.new_plugins().into_iter().map(|plugin| plugin.socket.into()).collect()
    }

    fn new_plugins(&self) -> Vec<PluginView> {
        let plugins: Vec<PluginView> = self.session.list("plugins").unwrap_or_default();
        plugins.into_iter().filter(|plugin| !self.earlier_sockets.contains(&plugin.socket)).collect()
    }

    /// Controllers start first. The daemon would take a node plugin that came alone for a driver without one.
    fn start_due_pods(&mut self) -> Result<()> {
        let is_first = |pod: &Pod| pod.controller.is_some() && !pod.registers;
        let awaits_controller = self.silent_controllers().any(is_first);
        for pod in self.revision.plan.pods.iter().filter(|pod| is_first(pod) || !awaits_controller) {
            let unit = Unit::new(&self.session.install.name, &pod.name, None);
            let runs =
                self.units.iter().zip(&self.states).any(|(it, state)| *it == unit && state.is_active());
            if self.started.insert(&pod.name) && !runs {
                self.session.step(format!("Starting the {}", pod.workload));
                systemd::start(&[unit.name])?;
            }
        }
        Ok(())
    }

    /// Returns whether anything has changed.
    fn look(&mut self) -> Result<bool> {
        let Self { session, units, .. } = &*self;
        let states = systemd::states(units)?;
        let mut provided =
            Provided { plugins: plugins_of(session, units, &states)?, ..self.provided.clone() };
        for pod in self.silent_controllers().filter(|pod| self.started.contains(&*pod.name)) {
            if let Some(driver) = controllers::driver_name(&session.install, &pod.name) {
                controllers::link(&session.install, &driver, &pod.name)?;
                session.step(format!("Connected the controller of {driver}"));
                ensure!(
                    provided.controllers.insert(driver.clone(), pod.name.clone()).is_none(),
                    "two pods have a controller of {driver}; leave one out with --without"
                );
            }
        }
        for plugin in provided.plugins.iter().filter(|plugin| !self.provided.plugins.contains(plugin)) {
            session.step(format!("Registered {}", plugin.name));
        }
        let has_changed = states != self.states || provided != self.provided;
        self.states = states;
        self.provided = provided;
        Ok(has_changed)
    }

    fn check_restarts(&self) -> Result<()> {
        for ((unit, state), first) in self.units.iter().zip(&self.states).zip(&self.first_states) {
            let restarts = state.restarts.saturating_sub(first.restarts);
            if restarts > MAX_RESTARTS || restarts == MAX_RESTARTS && state.has_ended() {
                self.show_log(unit);
                return Err(self.explain(self.describe_crashes(unit, state)));
            }
        }
        Ok(())
    }

    fn describe_crashes(&self, unit: &Unit, state: &UnitState) -> String {
        let mut message = format!("{} keeps ending", unit.describe());
        // systemd gets no status of a container that has ended before its unit has started.
        if state.exit_status != 0 {
            message += &format!(", with the status {}", state.exit_status);
        }
        let has_others = self.units.iter().filter(|unit| unit.container.is_some()).count() > 1;
        if let Some(name) = unit.container.as_ref().filter(|_| has_others) {
            message += &format!("; if the plugin works without it, add --without={name}");
        }
        message
    }

    /// Returns what keeps the revision from counting as installed.
    fn obstacle(&self, required: &Required) -> Option<String> {
        let Provided { plugins, controllers } = &self.provided;
        let mut units =
            self.units.iter().zip(&self.states).filter(|(unit, _)| self.started.contains(&*unit.pod));
        if let Some((unit, _)) = units.find(|(_, state)| !state.is_active()) {
            return Some(format!("{} has not started", unit.describe()));
        }
        if let Some(pod) = self.silent_controllers().next() {
            return Some(format!("the controller in {} has not answered", pod.name));
        }
        if let Some(pod) =
            self.silent_pods().find(|pod| plugins.is_empty() || required.pods.contains(&pod.name))
        {
            return Some(format!("no plugin has registered from {}", pod.name));
        }
        let is_provided =
            |name: &String| controllers.contains_key(name) || plugins.iter().any(|it| it.name == *name);
        let lacking = required.names.iter().find(|name| !is_provided(name))?;
        Some(format!("{lacking}, which grants depend on, has not registered"))
    }

    fn silent_pods(&self) -> impl Iterator<Item = &'a Pod> {
        let is_silent =
            |pod: &&Pod| pod.registers && self.provided.plugins.iter().all(|it| it.pod != pod.name);
        self.revision.plan.pods.iter().filter(is_silent)
    }

    fn silent_controllers(&self) -> impl Iterator<Item = &'a Pod> {
        let is_silent = |pod: &&Pod| {
            pod.controller.is_some() && self.provided.controllers.values().all(|it| *it != pod.name)
        };
        self.revision.plan.pods.iter().filter(is_silent)
    }

    fn explain_delay(&self, obstacle: &str, timeout: Duration) -> anyhow::Error {
        let silent: Vec<_> =
            self.silent_pods().chain(self.silent_controllers()).map(|pod| &pod.name).collect();
        for (unit, state) in self.units.iter().zip(&self.states) {
            if !state.is_active() || unit.container.is_some() && silent.contains(&&unit.pod) {
                self.show_log(unit);
            }
        }
        self.explain(format!("after {}, {obstacle}", format_duration(timeout)))
    }

    fn show_log(&self, unit: &Unit) {
        let lines = journal::last_lines(unit, self.began, LOG_LINES);
        if !lines.is_empty() {
            (self.session.report)(News::Log(unit.describe(), lines));
        }
    }

    /// Adds what the daemon has refused meanwhile, since that may be the cause.
    fn explain(&self, mut message: String) -> anyhow::Error {
        if let Some(error) = self.new_plugins().into_iter().find_map(|plugin| plugin.error) {
            message += &format!(". The daemon says: {error}");
        }
        let unserved = |status: &StatusView| status.api.as_ref().map(|api| api.unserved.clone());
        let earlier = unserved(&self.session.status).unwrap_or_default();
        let now = self.session.status_now().ok().and_then(|status| unserved(&status)).unwrap_or_default();
        let refused = listed(now.iter().filter(|entry| !earlier.contains(entry)).map(|entry| &entry.request));
        if !refused.is_empty() {
            message += &format!(". The API has refused: {refused}");
        }
        anyhow!(message)
    }
}

/// The registered plugins whose processes run in these units. A container's processes descend from the main process
/// of its unit, which is Podman's monitor.
pub fn plugins_of(session: &Session, units: &[Unit], states: &[UnitState]) -> Result<Vec<Plugin>> {
    let unit_of = |pid: i32| {
        let mut ancestors =
            std::iter::successors(Some(pid), |pid| Some(Stat::read(*pid).ok()?.parent).filter(|it| *it > 1));
        ancestors.find_map(|pid| units.get(states.iter().position(|state| state.pid == pid)?))
    };
    let views = session
        .list::<PluginView>("plugins")?
        .into_iter()
        .filter(|view| view.state == PluginState::Registered);
    let plugins = views.filter_map(|view| {
        let pod = unit_of(view.pid.filter(|pid| *pid > 0)?)?.pod.clone();
        Some(Plugin { name: view.name, plugin_type: view.plugin_type, pod, socket: view.socket.into() })
    });
    Ok(plugins.collect())
}
