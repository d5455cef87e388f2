//! The steps by which an install goes from one revision to another. Each is safe to repeat.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;

use super::plan::{Plan, Pod};
use super::record::{Revision, remove_file};
use super::session::{News, Session};
use super::systemd::{self, Unit};
use super::{controllers, pod};
use crate::rpc::SocketFile;

impl Session<'_> {
    /// Undoes or finishes what an interrupted command has left.
    pub(super) fn recover(&self) -> Result<()> {
        let install = &self.install;
        for number in install.leftovers() {
            let current = install.current()?;
            match (install.read(number).ok().flatten(), &current) {
                (Some(old), Some(current)) if old.number < current.number => {
                    self.finish(current, Some(&old))?
                }
                (Some(unfinished), _) => {
                    self.step(format!("Undoing an install of {} that was interrupted", install.name));
                    // After a power cut, Podman still has what the unfinished revision had started.
                    self.stop_pods(&unfinished, current.as_ref())?;
                    self.go_back(&unfinished, current.as_ref())?;
                }
                (None, _) => install.remove_revision(number)?,
            }
        }
        Ok(())
    }

    /// Completes the change to a revision that has become the current one.
    pub(super) fn finish(&self, current: &Revision, previous: Option<&Revision>) -> Result<()> {
        self.install.end_trial()?;
        self.keep_only(Some(current))?;
        let Some(previous) = previous else { return Ok(()) };
        self.with_objects(|objects| objects.delete_obsolete(previous, Some(current)))?;
        self.remove(previous, current)
    }

    /// Takes back a revision that has not become the current one, and starts those of the previous one's pods that
    /// were stopped.
    pub(super) fn go_back(&self, failed: &Revision, previous: Option<&Revision>) -> Result<()> {
        let install = &self.install;
        if install.is_on_trial() {
            self.stop_pods(failed, previous)?;
            install.end_trial()?;
        }
        self.keep_only(previous)?;
        // The previous revision starts even if the daemon does not answer now.
        let undone = self.with_objects(|objects| objects.undo(failed));
        previous.map(|previous| self.start_pods(previous)).transpose()?;
        undone?;
        previous.map_or_else(|| install.remove(), |previous| self.remove(failed, previous))
    }

    fn remove(&self, revision: &Revision, current: &Revision) -> Result<()> {
        // A directory that is kept for its mounts must not stand in the way of later upgrades.
        if let Err(error) = self.install.remove_other_pod_dirs(current) {
            (self.report)(News::Warning(format!("{error:#}")));
        }
        self.install.remove_revision(revision.number)
    }

    pub(super) fn start_pods(&self, revision: &Revision) -> Result<()> {
        let unit = |pod: &Pod| Unit::new(&self.install.name, &pod.name, None).name;
        systemd::start(&revision.plan.pods.iter().map(unit).collect::<Vec<_>>())
    }

    /// Stops the pods of `revision`, except those that `other` has too.
    pub(super) fn stop_pods(&self, revision: &Revision, other: Option<&Revision>) -> Result<()> {
        let pods: Vec<_> = revision.pods_not_in(other).collect();
        systemd::stop(&self.install.name, pods.iter().map(|pod| pod.name.as_str()))?;
        for pod in pods {
            if let Err(error) = pod::clean(&self.install, revision, pod) {
                (self.report)(News::Warning(format!("cannot remove the pod {}: {error:#}", pod.name)));
            }
        }
        Ok(())
    }

    /// Leaves the install with the units and the controllers of just this revision.
    pub(super) fn keep_only(&self, revision: Option<&Revision>) -> Result<()> {
        systemd::keep_only(&self.install, revision.map_or(&Plan::default(), |it| &it.plan))?;
        controllers::keep_only(&self.install, revision.map_or(&BTreeMap::new(), |it| &it.controllers))
    }
}

/// The daemon would go on reporting the socket of a plugin that has not removed it.
pub fn remove_dead_sockets(sockets: impl IntoIterator<Item = PathBuf>) -> Result<()> {
    let is_dead = |path: &PathBuf| {
        SocketFile::pin(path).is_ok()
            && SocketFile::listener_at(path).is_err_and(|error| error.nobody_listens())
    };
    sockets.into_iter().filter(is_dead).try_for_each(|socket| remove_file(&socket))
}
