//! An install's files: its revisions, and which of them runs.
//!
//! Invariant: after a boot, only a revision that has registered runs. A new revision is tried through a link in the run
//! directory, which a boot removes, and becomes the current one only once it has registered.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};

use super::images::Image;
use super::objects::Change;
use super::plan::{Plan, Pod};
use crate::base::error::Invalid;
use crate::base::files::write_durably;
use crate::base::installs::{self, RECORD, current_revision, installs_dir};
use crate::base::layout::create_private_dir;
use crate::base::linux::mount_table::{MountTable, real_path};
use crate::base::text::check_dns_label;
use crate::base::timestamp::Timestamp;

const PODS_DIR: &str = "pods";

#[derive(Clone)]
pub struct Install {
    pub name: String,
    pub state_dir: PathBuf,
    pub run_dir: PathBuf,
}

/// One version of an install. It is stored as JSON, so a new field needs a default.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Revision {
    pub number: u64,
    pub since: Timestamp,
    pub plan: Plan,
    /// By the pod's name.
    pub instances: BTreeMap<String, Instance>,
    /// For a pod that starts while the daemon does not answer.
    pub node_name: String,
    pub vendor_cdi_dirs: Vec<PathBuf>,
    /// What to undo if the revision does not become the current one.
    pub changes: Vec<Change>,
    pub plugins: Vec<Plugin>,
    /// The pod of each CSI driver's controller, by the driver's name.
    pub controllers: BTreeMap<String, String>,
}

/// What a pod has besides its plan. A pod that an upgrade leaves running keeps it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub uid: String,
    /// By the name that the manifest gives them.
    pub images: BTreeMap<String, Image>,
}

/// A plugin that has registered from one of the install's pods.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plugin {
    pub name: String,
    #[serde(rename = "type")]
    pub plugin_type: String,
    pub pod: String,
    pub socket: PathBuf,
}

/// With a pod's and a container's name of the same length, it fits the 255 bytes of a unit's name.
pub fn check_install_name(name: &str) -> Result<String, Invalid> {
    check_dns_label("name", name).map(|()| name.to_owned())
}

impl Revision {
    pub fn new(number: u64, plan: Plan, node_name: &str, vendor_cdi_dirs: &[PathBuf]) -> Self {
        Self {
            number,
            since: Timestamp::now(),
            instances: BTreeMap::new(),
            plan,
            node_name: node_name.to_owned(),
            vendor_cdi_dirs: vendor_cdi_dirs.to_vec(),
            changes: Vec::new(),
            plugins: Vec::new(),
            controllers: BTreeMap::new(),
        }
    }

    pub fn instance(&self, pod: &Pod) -> Result<&Instance> {
        self.instances
            .get(&pod.name)
            .with_context(|| format!("the pod {} is not on record; install it again", pod.name))
    }

    /// The pods that do not run on unchanged under the `other` revision.
    pub fn pods_not_in<'a>(&'a self, other: Option<&'a Self>) -> impl Iterator<Item = &'a Pod> {
        let is_kept = move |pod: &Pod| {
            other.is_some_and(|it| it.instances.get(&pod.name) == self.instances.get(&pod.name))
        };
        self.plan.pods.iter().filter(move |pod| !is_kept(pod))
    }

    /// Takes over each of the previous revision's pods that has not changed. If the install `is_in_use`, that includes
    /// those that must then not restart, and their names are returned.
    pub fn keep_pods_of(&mut self, previous: &Self, is_in_use: bool) -> Vec<String> {
        let mut outdated = Vec::new();
        for pod in &mut self.plan.pods {
            let old = previous.plan.pods.iter().find(|old| old.name == pod.name);
            let Some((old, old_instance)) = old.zip(previous.instances.get(&pod.name)) else { continue };
            let is_same = old == pod
                && self.instances.get(&pod.name).is_some_and(|it| it.images == old_instance.images);
            if is_same || is_in_use && pod.restarts_only_when_idle {
                outdated.extend((!is_same).then(|| pod.name.clone()));
                pod.clone_from(old);
                self.instances.insert(pod.name.clone(), old_instance.clone());
            }
        }
        outdated
    }

    /// The names of its resources and drivers.
    pub fn provided(&self) -> impl Iterator<Item = &String> {
        self.plugins.iter().map(|plugin| &plugin.name).chain(self.controllers.keys())
    }
}

impl Install {
    /// The daemon's other installs, by name. One whose record cannot be read is left out, so that it hinders no other.
    pub(super) fn others(&self) -> Vec<(String, Revision)> {
        let names = installs::names(&self.state_dir)
            .unwrap_or_default()
            .into_iter()
            .filter(|name| *name != self.name);
        let others = names.map(|name| Self { name, ..self.clone() });
        others.filter_map(|other| Some((other.name.clone(), other.current().ok()??))).collect()
    }

    fn dir(&self) -> PathBuf {
        installs_dir(&self.state_dir).join(&self.name)
    }

    /// For the files that last no longer than this boot.
    pub(super) fn volatile_dir(&self) -> PathBuf {
        installs_dir(&self.run_dir).join(&self.name)
    }

    fn revision_dir(&self, number: u64) -> PathBuf {
        self.dir().join(number.to_string())
    }

    /// For a pod's volumes on disk.
    pub(super) fn pod_dir(&self, instance: &Instance) -> PathBuf {
        self.dir().join(PODS_DIR).join(&instance.uid)
    }

    pub(super) fn remove_other_pod_dirs(&self, current: &Revision) -> Result<()> {
        let dirs =
            fs::read_dir(self.dir().join(PODS_DIR)).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut others =
            dirs.filter(|dir| current.instances.values().all(|instance| self.pod_dir(instance) != *dir));
        others.try_for_each(|dir| remove_tree(&dir))
    }

    /// A pod's name has no dot, so this is not a pod's directory.
    fn trial_link(&self) -> PathBuf {
        self.volatile_dir().join(".trial")
    }

    pub(super) fn exists(&self) -> bool {
        self.dir().exists()
    }

    /// Returns `None` if another command has the lock.
    pub(super) fn try_lock(&self) -> Result<Option<File>> {
        let dir = installs_dir(&self.run_dir);
        let path = dir.join(format!(".{}.lock", self.name));
        let file = create_private_dir(&dir).and_then(|()| File::create(&path));
        let file = file.with_context(|| format!("cannot create {}", path.display()))?;
        Ok(flock(&file, FlockOperation::NonBlockingLockExclusive).ok().map(|()| file))
    }

    pub(super) fn current(&self) -> Result<Option<Revision>> {
        read_revision(&current_revision(&self.state_dir, &self.name))
    }

    /// The revision that a unit starts now.
    pub(super) fn running(&self) -> Result<Option<Revision>> {
        if self.is_on_trial() { read_revision(&self.trial_link()) } else { self.current() }
    }

    pub(super) fn is_on_trial(&self) -> bool {
        self.trial_link().is_symlink()
    }

    /// The numbers of the revisions that an interrupted command has left beside the current one.
    pub(super) fn leftovers(&self) -> Vec<u64> {
        let current = fs::read_link(current_revision(&self.state_dir, &self.name)).unwrap_or_default();
        let names = fs::read_dir(self.dir()).into_iter().flatten().flatten().map(|entry| entry.file_name());
        names.filter(|name| *name != current).filter_map(|name| name.to_str()?.parse().ok()).collect()
    }

    pub(super) fn read(&self, number: u64) -> Result<Option<Revision>> {
        read_revision(&self.revision_dir(number))
    }

    pub(super) fn save(&self, revision: &Revision) -> Result<()> {
        let dir = self.revision_dir(revision.number);
        let save = || -> io::Result<()> {
            let dirs = [installs_dir(&self.state_dir), self.dir(), dir.clone()];
            dirs.iter().try_for_each(|dir| create_private_dir(dir))?;
            write_durably(&dir.join(RECORD), &serde_json::to_string(revision)?)?;
            dirs.iter().filter_map(|dir| dir.parent()).try_for_each(|parent| File::open(parent)?.sync_all())
        };
        save().with_context(|| format!("cannot write to {}", dir.display()))
    }

    pub(super) fn begin_trial(&self, revision: &Revision) -> Result<()> {
        replace_link(&self.revision_dir(revision.number), &self.trial_link())
    }

    pub(super) fn end_trial(&self) -> Result<()> {
        remove_file(&self.trial_link())
    }

    pub(super) fn make_current(&self, revision: &Revision) -> Result<()> {
        replace_link(revision.number.to_string().as_ref(), &current_revision(&self.state_dir, &self.name))
    }

    pub(super) fn remove_revision(&self, number: u64) -> Result<()> {
        remove_tree(&self.revision_dir(number))
    }

    pub(super) fn remove(&self) -> Result<()> {
        remove_tree(&self.volatile_dir())?;
        remove_tree(&self.dir())
    }
}

fn read_revision(dir: &Path) -> Result<Option<Revision>> {
    let file = dir.join(RECORD);
    let bytes = match fs::read(&file) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => bytes.with_context(|| format!("cannot read {}", file.display()))?,
    };
    // serde's message is left out, since it could quote a secret.
    let revision = serde_json::from_slice(&bytes).ok().with_context(|| {
        format!("{} is damaged, or is from a later nodeplug; delete it, and install again", file.display())
    })?;
    Ok(Some(revision))
}

/// Makes `link` lead to `target` in one step, and returns once that is on disk.
pub fn replace_link(target: &Path, link: &Path) -> Result<()> {
    let dir = link.parent().unwrap_or(link);
    let replace = || -> io::Result<()> {
        create_private_dir(dir)?;
        tempfile::Builder::new().make_in(dir, |draft| symlink(target, draft))?.persist(link)?;
        File::open(dir)?.sync_all()
    };
    replace().with_context(|| format!("cannot create {}", link.display()))
}

pub fn remove_file(file: &Path) -> Result<()> {
    match fs::remove_file(file) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot remove {}", file.display())),
    }
}

/// A plugin may have mounted a volume in one of its directories, and that volume's files must not be deleted.
pub fn remove_tree(dir: &Path) -> Result<()> {
    if !dir.exists() {
        return Ok(());
    }
    let mounts = MountTable::read().context("cannot list the mounts")?;
    ensure!(
        !mounts.has_at_or_below(&real_path(dir)),
        "{} is kept, since something is mounted in it; unmount that, and try again",
        dir.display()
    );
    fs::remove_dir_all(dir).with_context(|| format!("cannot remove {}", dir.display()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::base::testing::pointers;

    /// The file is the record of an install of `pod.yaml` and `storage.yaml` from `tests/system/install/`. It must
    /// never change.
    #[test]
    fn a_stored_revision_opens_whole() {
        let stored: Value = serde_json::from_str(include_str!("record_v1.json")).unwrap();
        let opened = json!(Revision::deserialize(&stored).unwrap());
        for pointer in pointers(&stored) {
            let value = stored.pointer(&pointer).filter(|value| !value.is_object() && !value.is_array());
            assert!(value.is_none() || opened.pointer(&pointer) == value, "{pointer}");
        }
    }
}
