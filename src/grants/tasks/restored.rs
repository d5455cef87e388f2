//! Finds the containers that crun has restored from a checkpoint. crun runs no hook for those, so the daemon has
//! not heard of them. But crun keeps each container's configuration, in which our hook names the grant.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use anyhow::{Result, anyhow};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Task;
use crate::base::files::{advice, read_at_most, unless_short};
use crate::base::linux::users::is_admin;
use crate::base::text::clipped;
use crate::grants::record::Container;
use crate::workloads::jobs::{Process, Running};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// The parts that we need of an OCI configuration.
#[derive(Deserialize)]
struct Config {
    hooks: Hooks,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Hooks {
    create_runtime: Vec<Hook>,
}

#[derive(Deserialize)]
struct Hook {
    #[serde(default)]
    args: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Status {
    pid: i32,
    process_start_time: u64,
}

impl Task {
    /// Records the restored containers that run with the grant, and returns whether there are any. The owner
    /// follows them afterwards.
    pub(super) fn record_restored_containers(&mut self) -> Result<bool> {
        let found = self.find_restored().map_err(|cause| {
            anyhow!("cannot look for restored containers: {cause}; {}", advice(&cause, "check --crun-dir"))
        })?;
        if found.is_empty() {
            return Ok(false);
        }
        let (containers, processes): (Vec<_>, Vec<_>) = found.into_iter().unzip();
        self.commit(|grant| {
            grant.containers.extend(containers);
            grant.hold = None;
        })?;
        self.restored.extend(processes);
        Ok(true)
    }

    fn find_restored(&self) -> io::Result<Vec<(Container, Running)>> {
        let mut found = Vec::new();
        let mut ours = self.hook_arguments().to_vec();
        // A checkpoint can outlast its grant, and then has an earlier token, so the token is ignored for an
        // administrator's grant. A member's must match, or the member could get hold of another user's container by
        // taking that grant's name.
        if !is_admin(self.grant.user.uid) {
            ours.push(self.grant.token().to_string());
        }
        for dir in unless_short(fs::read_dir(&self.context.crun_dir))?.into_iter().flatten().flatten() {
            let Some(status) = read::<Status>(&dir.path().join("status"))? else { continue };
            let process = Process::new(status.pid, status.process_start_time);
            if self.grant.processes().any(|known| known == process) {
                continue;
            }
            let Some(config) = read::<Config>(&dir.path().join("config.json"))? else { continue };
            if config.hooks.create_runtime.iter().any(|hook| hook.args.starts_with(&ours))
                && let Some(running) = Running::find_again(process)?
            {
                let id = clipped(&dir.file_name().to_string_lossy());
                found.push((Container { id, process, user: None }, running));
            }
        }
        Ok(found)
    }
}

/// `None` if the file is missing or has another form, as for a container without hooks.
fn read<T: DeserializeOwned>(file: &Path) -> io::Result<Option<T>> {
    let bytes = unless_short(File::open(file).and_then(|file| read_at_most(file, MAX_FILE_BYTES)))?;
    Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}
