//! Finds the *outsiders*: the processes that have a managed device open, and no grant for it.
//!
//! Everything here reads `/proc` and asks other threads, so it is for pool threads.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::Sender;
use glob::Pattern;

use super::core::{Input, Outsider};
use super::owner::{Message, look};
use super::record::{Grant, Phase, User};
use crate::base::linux::processes::{self, belongs_to, cgroup_of};
use crate::base::threads::{NoAnswer, tell};
use crate::dra::Claims;
use crate::plugins::devices::Devices;
use crate::views::OutsiderView;
use crate::workloads::device_files::{DeviceFiles, Opener, SoleFile, find_openers};
use crate::workloads::jobs::Job;

/// These keep devices open to watch or to serve them, or to show a desktop. The kernel cuts a name after 15 bytes.
const USUAL_SERVICES: [&str; 21] = [
    "systemd",
    "systemd-logind",
    "systemd-udevd",
    "(udev-worker)",
    "Xorg",
    "Xwayland",
    "gnome-shell",
    "kwin_wayland",
    "kwin_x11",
    "nvidia-persiste",
    "nvidia-powerd",
    "nvidia-cuda-mps",
    "nv-fabricmanage",
    "nv-hostengine",
    "dcgm-exporter",
    "nvidia-smi",
    "nvtop",
    "amd-smi",
    "rocm-smi",
    "intel_gpu_top",
    "xpu-smi",
];
/// The kernel keeps this many bytes of a process's name.
const NAME_BYTES: usize = 15;
/// A process counts only if it still has the file after this time. Many programs open a device just to probe it.
const SECOND_LOOK_AFTER: Duration = Duration::from_millis(100);
/// One job may have hundreds of workers. If these have gone and others are left, the next look finds those.
const MAX_NAMED_PER_FILE: usize = 4;

pub struct Search {
    /// The values of `--ignore-process`.
    pub ignored: Vec<Pattern>,
    pub files: DeviceFiles,
    pub devices: Devices,
    pub claims: Claims,
    pub owner: Sender<Message>,
}

impl Search {
    /// Those that use `files`, which a grant is about to get. A process that asks for a grant is left out.
    pub fn before_grant(&self, files: &[SoleFile], is_client: impl Fn(i32) -> bool) -> Result<Vec<Opener>> {
        if files.is_empty() || self.is_off() {
            return Ok(Vec::new());
        }
        let first = self.openers(files, processes::of_programs()?.filter(|pid| !is_client(*pid)))?;
        if first.is_empty() {
            return Ok(first);
        }
        std::thread::sleep(SECOND_LOOK_AFTER);
        Ok(first_few(self.openers(files, pids_of(&first))?))
    }

    /// Looks at every process, and tells the owner who has come and who has gone. With a `resource`, it need not
    /// find those who have come to the devices of another.
    pub fn look_everywhere(&self, resource: Option<&str>) -> Result<()> {
        if self.is_off() {
            return Ok(());
        }
        let known = self.known()?;
        self.check(known.clone())?;
        let is_new = |opener: &Opener| !known.iter().any(|it| is_same_use(it, opener));
        let first = first_few(self.without_grant(resource, processes::of_programs()?)?);
        if first.iter().any(is_new) {
            std::thread::sleep(SECOND_LOOK_AFTER);
            let second = self.without_grant(resource, pids_of(&first))?.into_iter().filter(is_new);
            let found = second.map(|opener| {
                let ids = &opener.file.ids;
                describe(&opener, ids.first().filter(|_| ids.len() == 1))
            });
            tell(&self.owner, Message::Input(Input::OutsidersFound(found.collect())));
        }
        Ok(())
    }

    pub fn known(&self) -> Result<Vec<Outsider>, NoAnswer> {
        look(&self.owner, |core| core.withheld().outsiders().to_vec())
    }

    /// Tells the owner which of these are outsiders no more.
    pub fn check(&self, mut known: Vec<Outsider>) -> Result<(), NoAnswer> {
        if known.is_empty() {
            return Ok(());
        }
        let current = self.without_grant(None, BTreeSet::from_iter(known.iter().map(|it| it.view.pid)))?;
        known.retain(|outsider| !current.iter().any(|opener| is_same_use(outsider, opener)));
        if !known.is_empty() {
            tell(&self.owner, Message::Input(Input::OutsidersGone(known)));
        }
        Ok(())
    }

    fn is_off(&self) -> bool {
        self.ignored.iter().any(|pattern| pattern.as_str() == "*")
    }

    /// Those among `pids` that use a managed device without a grant.
    fn without_grant(
        &self,
        resource: Option<&str>,
        pids: impl IntoIterator<Item = i32>,
    ) -> Result<Vec<Opener>, NoAnswer> {
        let files = self.files.sole_files(resource)?;
        if files.is_empty() {
            return Ok(Vec::new());
        }
        let mut openers = self.openers(&files, pids)?;
        let holders =
            BTreeSet::from_iter(openers.iter().flat_map(|opener| opener.file.holders.iter().copied()));
        let grants = look(&self.owner, move |core| core.records(&holders))?;
        let grants: HashMap<_, _> = grants.iter().map(|grant| (grant.id, grant)).collect();
        // A grant that has gone since the files were listed gets the benefit of the doubt.
        let is_covered_by =
            |id: &u64, opener: &Opener| grants.get(id).is_none_or(|grant| covers(grant, opener));
        openers.retain(|opener| !opener.file.holders.iter().any(|id| is_covered_by(id, opener)));
        Ok(openers)
    }

    /// It leaves out the plugins, and the processes that are ignored by name.
    fn openers(
        &self,
        files: &[SoleFile],
        pids: impl IntoIterator<Item = i32>,
    ) -> Result<Vec<Opener>, NoAnswer> {
        let own_pid = rustix::process::getpid().as_raw_nonzero().get();
        let mut openers = find_openers(files, pids.into_iter().filter(|pid| *pid != own_pid));
        openers.retain(|opener| !is_ignored(&opener.process.name, &self.ignored));
        if !openers.is_empty() {
            let plugins = [self.devices.admitter.plugins()?, self.claims.admitter.plugins()?].concat();
            openers.retain(|opener| plugins.iter().all(|plugin| plugin.pid != Some(opener.process.pid)));
        }
        Ok(openers)
    }
}

/// It may block on a directory service.
pub fn describe(Opener { file, process, uid }: &Opener, id: Option<&String>) -> Outsider {
    let view = OutsiderView {
        resource: file.giver.name().to_owned(),
        id: id.cloned(),
        path: file.path.display().to_string(),
        pid: process.pid,
        name: process.name.clone(),
        user: User::look_up(*uid).name,
    };
    Outsider { view, number: file.number }
}

fn is_ignored(name: &str, patterns: &[Pattern]) -> bool {
    let is_cut_from = |pattern: &Pattern| name.len() == NAME_BYTES && pattern.as_str().starts_with(name);
    USUAL_SERVICES.contains(&name)
        || patterns.iter().any(|pattern| pattern.matches(name) || is_cut_from(pattern))
}

fn is_same_use(outsider: &Outsider, opener: &Opener) -> bool {
    outsider.view.pid == opener.process.pid && outsider.number == opener.file.number
}

/// Whether the process uses the device by right of this grant.
fn covers(grant: &Grant, Opener { process, uid, .. }: &Opener) -> bool {
    // Hooks work on the devices of a released grant. An attempt to acquire covers nobody.
    match grant.phase {
        Phase::Acquiring => return false,
        Phase::Released => return true,
        Phase::Held => {}
    }
    if *uid == grant.user.uid || belongs_to(process.pid, grant.user.uid).unwrap_or(true) {
        return true;
    }
    let Ok(Some(cgroup)) = cgroup_of(process.pid) else { return true };
    let of_job = grant.job.as_ref().and_then(Job::cgroup).and_then(|job| job.path().file_name());
    let mut of_containers = grant.containers.iter().filter_map(|it| cgroup_of(it.process.pid).ok().flatten());
    cgroup.iter().any(|name| Some(name) == of_job)
        || of_containers.any(|it| cgroup.starts_with(top_of_container(&it)))
}

/// systemd in a container moves itself one cgroup down.
fn top_of_container(cgroup: &Path) -> &Path {
    cgroup.parent().filter(|_| cgroup.ends_with("init.scope")).unwrap_or(cgroup)
}

fn pids_of(openers: &[Opener]) -> BTreeSet<i32> {
    openers.iter().map(|opener| opener.process.pid).collect()
}

fn first_few(mut openers: Vec<Opener>) -> Vec<Opener> {
    let mut counts = HashMap::<_, usize>::new();
    openers.retain(|opener| {
        let count = counts.entry(opener.file.number).or_default();
        *count += 1;
        *count <= MAX_NAMED_PER_FILE
    });
    openers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_ignored_even_if_the_kernel_has_cut_it() {
        let patterns = ["node_exp*", "our-own-gpu-monitor"].map(|pattern| Pattern::new(pattern).unwrap());
        let cases = [
            ("Xorg", true),
            ("node_exporter", true),
            ("our-own-gpu-mon", true),
            ("our", false),
            ("python", false),
        ];
        for (name, expected) in cases {
            assert_eq!(is_ignored(name, &patterns), expected, "{name}");
        }
    }
}
