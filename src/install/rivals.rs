//! Keeps two installs of one plugin apart. They would take each other's sockets.

use std::collections::BTreeSet;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::plan::{Plan, Source};
use super::record::Plugin;
use super::registration::{LOOK_PERIOD, SETTLING_TIME};
use super::session::Session;
use super::systemd::{self, Unit};
use crate::base::layout::Layout;
use crate::base::text::listed;
use crate::views::{PluginState, PluginView};

/// How long a plugin gets to register again by itself, as it does after a restart of the daemon.
const TIME_TO_RETURN: Duration = Duration::from_secs(10);

impl Session<'_> {
    /// Refuses a plan that is known to clash with another install.
    pub(super) fn check_rivals(&self, plan: &Plan) -> Result<()> {
        let layout = Layout::new(self.status.root_dir.as_ref());
        for (name, other) in self.install.others() {
            let workloads =
                |plan: &Plan| plan.pods.iter().map(|pod| format!("the {}", pod.workload)).collect();
            let workloads: [BTreeSet<_>; 2] = [workloads(plan), workloads(&other.plan)];
            let dirs = [own_dirs(plan, &layout), own_dirs(&other.plan, &layout)];
            if let Some(shared) =
                [&workloads, &dirs].into_iter().find_map(|[ours, theirs]| ours.intersection(theirs).next())
            {
                bail!("the install {name} has {shared} already; to upgrade it, install under that name");
            }
        }
        // An install whose record was deleted still has its directory.
        if let Some(unit) = systemd::written(&self.install.name).first().filter(|_| !self.install.exists()) {
            bail!("the unit {unit} belongs to another daemon's install; choose another name");
        }
        Ok(())
    }

    /// A device plugin's name is known only once it has registered.
    pub(super) fn check_names(&self, plugins: &[Plugin]) -> Result<()> {
        for (name, other) in self.install.others() {
            let is_theirs = |name: &&String| other.plugins.iter().any(|theirs| theirs.name == **name);
            let shared = listed(plugins.iter().map(|plugin| &plugin.name).filter(is_theirs));
            ensure!(
                shared.is_empty(),
                "the install {name} provides {shared} already; upgrade or uninstall that one"
            );
        }
        Ok(())
    }

    pub(super) fn registered_names(&self) -> Result<BTreeSet<String>> {
        let plugins = self.list::<PluginView>("plugins")?.into_iter();
        Ok(plugins
            .filter(|plugin| plugin.state == PluginState::Registered)
            .map(|plugin| plugin.name)
            .collect())
    }

    /// Restarts the other installs' pods that have lost a plugin which was among the `earlier` names.
    pub(super) fn repair_others(&self, earlier: &BTreeSet<String>) -> Result<()> {
        let others = self.install.others();
        if !others.is_empty() {
            // The daemon takes a moment to notice that a socket has gone.
            thread::sleep(SETTLING_TIME);
        }
        for (name, other) in others {
            self.restart_if_lost(
                &name,
                other.plugins.iter().filter(|it| earlier.contains(&it.name)).collect(),
            )?;
        }
        Ok(())
    }

    /// Restarts the pods of those plugins that are not registered. Most plugins make their sockets only when they start.
    pub(super) fn restart_if_lost(&self, install: &str, mut plugins: Vec<&Plugin>) -> Result<()> {
        let began = Instant::now();
        loop {
            let registered = self.registered_names()?;
            plugins.retain(|plugin| !registered.contains(&plugin.name));
            if plugins.is_empty() || began.elapsed() > TIME_TO_RETURN {
                break;
            }
            thread::sleep(LOOK_PERIOD);
        }
        for pod in plugins.iter().map(|plugin| plugin.pod.as_str()).collect::<BTreeSet<_>>() {
            self.step(format!("Restarting the pod {pod} of {install}, whose plugin is not registered"));
            systemd::stop(install, [pod])?;
            systemd::start(&[Unit::new(install, pod, None).name])?;
        }
        Ok(())
    }
}

/// Describes the directories in `plugins/` that the plan's node plugins write to. Each belongs to one driver.
fn own_dirs(plan: &Plan, layout: &Layout) -> BTreeSet<String> {
    let is_own = |path: &Path| path.parent() == Some(&layout.plugins) && !layout.csi.starts_with(path);
    let volumes = plan.pods.iter().filter(|pod| pod.registers).flat_map(|pod| pod.volumes.values());
    let dirs = volumes.filter_map(|source| match source {
        Source::HostPath { path, .. } if is_own(path) => Some(format!("a plugin in {}", path.display())),
        _ => None,
    });
    dirs.collect()
}
