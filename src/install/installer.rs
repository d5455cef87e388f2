//! Installs a plan, or upgrades to it. If its plugins do not register, the previous revision runs again.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use serde::Serialize;

use super::plan::{Plan, Pod};
use super::record::Revision;
use super::registration::{Provided, Registration, Required};
use super::session::{News, Session, remove_dead_sockets};
use super::views::Installed;
use super::{images, systemd};
use crate::base::installs;
use crate::base::text::listed;
use crate::base::threads::Cancel;
use crate::views::ResourceView;

pub struct Installer<'a> {
    pub session: &'a Session<'a>,
    pub node_name: &'a str,
    pub vendor_cdi_dirs: &'a [PathBuf],
    /// How long the plugins may take to register.
    pub timeout: Duration,
    pub cancel: &'a Cancel,
}

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    Installed,
    Upgraded,
    Unchanged,
}

impl Installer<'_> {
    pub fn install(&self, plan: Plan) -> Result<Installed> {
        let Self { session, .. } = self;
        plan.require_complete()?;
        session.recover()?;
        let previous = session.install.current()?;
        self.check_rivals(&plan, previous.is_some())?;

        let number = previous.as_ref().map_or(1, |previous| previous.number + 1);
        let mut revision = Revision::new(number, plan, self.node_name, self.vendor_cdi_dirs);
        revision.images = images::gather(&revision.plan, self.vendor_cdi_dirs, session.report, self.cancel)?;
        session.with_objects(|objects| objects.prepare(&mut revision, previous.as_ref()))?;
        let (outcome, revision) = match previous {
            Some(previous) if is_same(&previous, &revision) => {
                (Outcome::Unchanged, self.confirm(previous, revision)?)
            }
            Some(previous) => (Outcome::Upgraded, self.change_to(revision, Some(&previous))?),
            None => (Outcome::Installed, self.change_to(revision, None)?),
        };
        // The install stands, even if the daemon does not answer this.
        let resources: Vec<ResourceView> = session.list("devices").unwrap_or_default();
        Ok(Installed::new(&session.install.name, outcome, &revision, &resources))
    }

    /// Two copies of a plugin would take each other's sockets.
    fn check_rivals(&self, plan: &Plan, is_upgrade: bool) -> Result<()> {
        let install = &self.session.install;
        for (name, other) in self.others() {
            let is_ours = |pod: &&Pod| plan.pods.iter().any(|ours| ours.workload == pod.workload);
            if let Some(pod) = other.plan.pods.iter().find(is_ours) {
                bail!(
                    "the install {name} has the {} already; to upgrade it, install under that name",
                    pod.workload
                );
            }
        }
        // An install whose record was deleted still has its directory.
        if let Some(unit) =
            systemd::written(&install.name).first().filter(|_| !is_upgrade && !install.exists())
        {
            bail!("the unit {unit} belongs to another daemon's install; choose another name");
        }
        Ok(())
    }

    /// An install whose record cannot be read does not keep this one from being made.
    fn others(&self) -> impl Iterator<Item = (String, Revision)> {
        let install = &self.session.install;
        let names = installs::names(&install.state_dir).unwrap_or_default().into_iter();
        names.filter(|name| *name != install.name).filter_map(|name| {
            let revision = install.beside(&name).current().ok()??;
            Some((name, revision))
        })
    }

    /// Restores whatever the current revision lacks, and restarts nothing that runs.
    fn confirm(&self, mut current: Revision, again: Revision) -> Result<Revision> {
        let Self { session, .. } = self;
        current.owned = again.owned.clone();
        session.install.save(&current)?;
        session.with_objects(|objects| objects.apply(&again))?;
        session.keep_only(Some(&current))?;
        let provided =
            Registration::new(session, &current)?.wait(&Required::default(), self.timeout, self.cancel)?;
        current.plugins = provided.plugins;
        current.controllers = provided.controllers;
        session.install.save(&current)?;
        Ok(current)
    }

    fn change_to(&self, mut revision: Revision, previous: Option<&Revision>) -> Result<Revision> {
        let Self { session, .. } = self;
        let mut sockets: Vec<_> =
            previous.iter().flat_map(|it| &it.plugins).map(|plugin| plugin.socket.clone()).collect();
        let attempt = self.try_out(&revision, previous, &mut sockets).and_then(|provided| {
            revision.plugins = provided.plugins;
            revision.controllers = provided.controllers;
            session.install.save(&revision)?;
            session.install.make_current(&revision)
        });
        if let Err(cause) = attempt {
            return Err(self.go_back(&cause, &revision, previous, sockets));
        }
        if let Err(cause) = session.finish(&revision, previous).and_then(|()| remove_dead_sockets(sockets)) {
            (session.report)(News::Warning(format!("{cause:#}. Install again to finish")));
        }
        Ok(revision)
    }

    /// Adds the sockets that the revision makes to `sockets`.
    fn try_out(
        &self,
        revision: &Revision,
        previous: Option<&Revision>,
        sockets: &mut Vec<PathBuf>,
    ) -> Result<Provided> {
        let Self { session, .. } = self;
        let install = &session.install;
        let required =
            previous.map(|previous| self.required_after(previous)).transpose()?.unwrap_or_default();
        install.save(revision)?;
        session.with_objects(|objects| objects.apply(revision))?;
        systemd::write(install, &revision.plan)?;
        if previous.is_some() {
            session.step("Stopping the previous version".to_owned());
        }
        systemd::stop(&install.name)?;
        install.begin_trial(revision)?;

        let mut registration = Registration::new(session, revision)?;
        let provided = registration.wait(&required, self.timeout, self.cancel);
        sockets.extend(registration.new_sockets());
        let provided = provided?;
        for (name, other) in self.others() {
            let shared = listed(
                provided
                    .plugins
                    .iter()
                    .map(|it| &it.name)
                    .filter(|ours| other.plugins.iter().any(|it| it.name == **ours)),
            );
            ensure!(
                shared.is_empty(),
                "the install {name} provides {shared} already; upgrade or uninstall that one"
            );
        }
        Ok(provided)
    }

    fn required_after(&self, previous: &Revision) -> Result<Required> {
        let dependents = self.session.dependents()?;
        Ok(Required {
            pods: previous.plugins.iter().map(|plugin| plugin.pod.clone()).collect(),
            names: previous.provided().filter(|name| dependents.contains_key(*name)).cloned().collect(),
        })
    }

    /// Returns the error for the user, which says what runs now.
    fn go_back(
        &self,
        cause: &anyhow::Error,
        failed: &Revision,
        previous: Option<&Revision>,
        sockets: Vec<PathBuf>,
    ) -> anyhow::Error {
        let Self { session, .. } = self;
        let name = &session.install.name;
        let was_stopped = session.install.is_on_trial();
        session.step(
            if previous.is_some() { "Going back to the previous version" } else { "Undoing the install" }
                .to_owned(),
        );
        if let Err(second) = session.go_back(failed, previous).and_then(|()| remove_dead_sockets(sockets)) {
            return anyhow!(
                "{cause:#}. Undoing it has failed too: {second:#}. To try again, install or uninstall {name}"
            );
        }
        let Some(previous) = previous else {
            let hint = if was_stopped {
                format!("; `nodeplug logs {name}` has the whole log")
            } else {
                String::new()
            };
            return anyhow!("{cause:#}. Nothing is installed{hint}");
        };
        // The user who has interrupted the upgrade is not kept waiting.
        if !was_stopped || self.cancel.is_cancelled() {
            return anyhow!("{cause:#}. The previous version stays");
        }
        let waited = Registration::new(session, previous)
            .and_then(|mut it| it.wait(&Required::default(), self.timeout, self.cancel));
        match waited {
            Ok(_) => anyhow!(
                "{cause:#}. The previous version runs again; `nodeplug logs {name}` has the whole log"
            ),
            Err(second) => {
                anyhow!("{cause:#}. The previous version is back in place, but it fails too: {second:#}")
            }
        }
    }
}

fn is_same(one: &Revision, other: &Revision) -> bool {
    one.plan.pods == other.plan.pods && one.plan.objects == other.plan.objects && one.images == other.images
}
