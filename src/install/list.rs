//! The installs as `nodeplug get installs` shows them. Their JSON is a promise: add fields, and never change or drop one.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::record::{Install, Revision};
use super::systemd::{self, Unit, UnitState};
use crate::base::installs;
use crate::base::timestamp::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum State {
    Running,
    Starting,
    /// It has ended, and systemd is about to start it again.
    Restarting,
    Stopped,
    /// A command is installing it now.
    Installing,
    Interrupted,
    Damaged,
}

#[derive(Serialize, Deserialize)]
pub struct InstallView {
    pub name: String,
    pub state: State,
    pub revision: Option<u64>,
    pub since: Option<Timestamp>,
    /// The resources and drivers that it provided when it was installed.
    pub provides: Vec<String>,
    pub containers: Vec<ContainerView>,
    /// What an operator should do about it.
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct ContainerView {
    pub name: String,
    pub pod: String,
    pub image: String,
    pub unit: String,
    pub state: State,
    pub restarts: u32,
}

pub fn no_such_install(name: &str) -> String {
    format!("there is no install {name}; `nodeplug get installs` lists those there are")
}

pub fn list(state_dir: &Path, run_dir: &Path, only: Option<&str>) -> Result<Vec<InstallView>> {
    let mut names =
        installs::names(state_dir).with_context(|| format!("cannot read {}", state_dir.display()))?;
    if let Some(only) = only {
        names.retain(|name| name == only);
        ensure!(!names.is_empty(), no_such_install(only));
    }
    names
        .into_iter()
        .map(|name| view(&Install { name, state_dir: state_dir.into(), run_dir: run_dir.into() }))
        .collect()
}

fn view(install: &Install) -> Result<InstallView> {
    let name = &install.name;
    let mut view = InstallView {
        name: name.clone(),
        state: State::Interrupted,
        revision: None,
        since: None,
        provides: Vec::new(),
        containers: Vec::new(),
        error: None,
    };
    match install.running() {
        Ok(Some(revision)) => describe(&mut view, &revision)?,
        Ok(None) => {}
        Err(error) => {
            return Ok(InstallView { state: State::Damaged, error: Some(format!("{error:#}")), ..view });
        }
    }
    if view.revision.is_none() || !install.leftovers().is_empty() {
        view.state = if install.try_lock()?.is_some() { State::Interrupted } else { State::Installing };
    }
    view.error = match view.state {
        State::Interrupted => Some("a command was interrupted; install or uninstall it again".to_owned()),
        State::Restarting => Some(format!("a container keeps ending; see `nodeplug logs {name}`")),
        State::Stopped => Some(format!(
            "it has been stopped; to start it, run `systemctl restart {}`",
            systemd::starter(name)
        )),
        _ => None,
    };
    Ok(view)
}

fn describe(view: &mut InstallView, revision: &Revision) -> Result<()> {
    let units = Unit::all_of(&view.name, &revision.plan);
    let states = systemd::states(&units)?;
    view.state = states.iter().map(state_of).find(|state| *state != State::Running).unwrap_or(State::Running);
    view.revision = Some(revision.number);
    view.since = Some(revision.since);
    view.provides = revision.provided().cloned().collect();
    view.provides.sort();
    view.provides.dedup();
    let containers = revision.plan.pods.iter().flat_map(|pod| pod.lasting_containers());
    let of_containers = units.into_iter().zip(states).filter(|(unit, _)| unit.container.is_some());
    let views = containers.zip(of_containers).map(|(container, (unit, state))| ContainerView {
        name: container.name.clone(),
        pod: unit.pod,
        image: container.image.clone(),
        unit: unit.name,
        state: state_of(&state),
        restarts: state.restarts,
    });
    view.containers = views.collect();
    Ok(())
}

fn state_of(unit: &UnitState) -> State {
    match unit.state.as_str() {
        "active" => State::Running,
        "activating" if unit.has_ended() || unit.restarts > 0 => State::Restarting,
        "activating" => State::Starting,
        _ => State::Stopped,
    }
}
