//! Installs a plan, or upgrades to it. If its plugins do not register, the previous revision runs again.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde::Serialize;

use super::changeover::remove_dead_sockets;
use super::journal::Log;
use super::plan::Plan;
use super::record::Revision;
use super::registration::{Provided, Registration, Required};
use super::session::{News, Session};
use super::views::Installed;
use super::{images, systemd};
use crate::base::threads::Cancel;
use crate::views::ResourceView;

/// A short `--timeout` is meant for the new version, and must not make the previous one seem to fail.
const LEAST_TIME_TO_GO_BACK: Duration = Duration::from_secs(30);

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
        session.check_rivals(&plan)?;

        let number = previous.as_ref().map_or(1, |previous| previous.number + 1);
        let mut revision = Revision::new(number, plan, self.node_name, self.vendor_cdi_dirs);
        images::gather(&mut revision, session.report, self.cancel)?;
        let required =
            previous.as_ref().map(|previous| self.required_after(previous)).transpose()?.unwrap_or_default();
        if let Some(previous) = &previous {
            self.keep_pods(&mut revision, previous, !required.names.is_empty())?;
        }
        session.with_objects(|objects| objects.prepare(&mut revision, previous.as_ref()))?;
        let (outcome, revision) = match previous {
            Some(previous) if is_same(&previous, &revision) => {
                (Outcome::Unchanged, self.confirm(previous, &revision)?)
            }
            Some(previous) => (Outcome::Upgraded, self.change_to(revision, Some(&previous), &required)?),
            None => (Outcome::Installed, self.change_to(revision, None, &required)?),
        };
        let registered = session.registered_names().unwrap_or_default();
        for driver in revision.controllers.keys().filter(|driver| !registered.contains(*driver)) {
            (session.report)(News::Warning(format!(
                "{driver} has only its controller; install its node plugin too"
            )));
        }
        // The install stands, even if the daemon does not answer this.
        let resources: Vec<ResourceView> = session.list("devices").unwrap_or_default();
        Ok(Installed::new(&session.install.name, outcome, &revision, &resources))
    }

    fn keep_pods(&self, revision: &mut Revision, previous: &Revision, is_in_use: bool) -> Result<()> {
        let Self { session, .. } = self;
        for pod in revision.keep_pods_of(previous, is_in_use) {
            (session.report)(News::Warning(format!(
                "the pod {pod} stays at its previous version, since its updateStrategy is OnDelete; \
                 install again once no grant uses the plugin"
            )));
        }
        let replaced: Vec<_> = previous.pods_not_in(Some(revision)).map(|pod| &pod.name).collect();
        let kept = previous.plugins.iter().filter(|plugin| !replaced.contains(&&plugin.pod));
        session.restart_if_lost(&session.install.name, kept.collect())
    }

    /// Restores the objects and the units that the current revision lacks.
    fn confirm(&self, mut current: Revision, again: &Revision) -> Result<Revision> {
        let Self { session, .. } = self;
        session.with_objects(|objects| objects.apply(again))?;
        session.keep_only(Some(&current))?;
        let provided =
            Registration::new(session, &current)?.wait(&Required::default(), self.timeout, self.cancel)?;
        current.plugins = provided.plugins;
        current.controllers = provided.controllers;
        session.install.save(&current)?;
        Ok(current)
    }

    fn change_to(
        &self,
        mut revision: Revision,
        previous: Option<&Revision>,
        required: &Required,
    ) -> Result<Revision> {
        let Self { session, .. } = self;
        let registered = session.registered_names()?;
        let mut sockets: Vec<_> =
            previous.iter().flat_map(|it| &it.plugins).map(|plugin| plugin.socket.clone()).collect();
        let attempt = self.try_out(&revision, previous, required, &mut sockets).and_then(|provided| {
            revision.plugins = provided.plugins;
            revision.controllers = provided.controllers;
            session.install.save(&revision)?;
            session.install.make_current(&revision)
        });
        if let Err(cause) = attempt {
            let error = self.go_back(&cause, &revision, previous, sockets);
            if let Err(cause) = session.repair_others(&registered) {
                (session.report)(News::Warning(format!("{cause:#}")));
            }
            return Err(error);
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
        required: &Required,
        sockets: &mut Vec<PathBuf>,
    ) -> Result<Provided> {
        let Self { session, .. } = self;
        let install = &session.install;
        install.save(revision)?;
        session.with_objects(|objects| objects.apply(revision))?;
        systemd::write(install, &revision.plan)?;
        match previous {
            Some(previous) => {
                for pod in previous.pods_not_in(Some(revision)) {
                    session.step(format!("Stopping the previous {}", pod.workload));
                }
                session.stop_pods(previous, Some(revision))?;
            }
            // Units still run if their record was damaged, and has been deleted.
            None => systemd::stop_all(&install.name)?,
        }
        install.begin_trial(revision)?;

        let mut registration = Registration::new(session, revision)?;
        let provided = registration.wait(required, self.timeout, self.cancel);
        sockets.extend(registration.new_sockets());
        provided.and_then(|provided| session.check_names(&provided.plugins).map(|()| provided))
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
            // A plugin that has printed nothing has no log.
            let hint = if was_stopped && Log::of(name).is_ok_and(|log| !log.is_unknown()) {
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
        let waited = Registration::new(session, previous).and_then(|mut it| {
            it.wait(&Required::default(), self.timeout.max(LEAST_TIME_TO_GO_BACK), self.cancel)
        });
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
    one.instances == other.instances && one.plan.objects == other.plan.objects
}
