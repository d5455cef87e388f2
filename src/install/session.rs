//! What `install` and `uninstall` share: the lock on one install, and the questions to the daemon.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::objects::Objects;
use super::record::Install;
use super::systemd;
use crate::base::threads::{Backoff, Cancel};
use crate::daemon::control::client::Client;
use crate::kube::server::kubeconfig_path;
use crate::kube::{self, Api};
use crate::views::{GrantState, GrantView, StatusView};

/// How long to wait for a daemon that restarts meanwhile.
const DAEMON_PATIENCE: Duration = Duration::from_secs(15);
/// `get installs` takes the lock for a moment, to see whether a command is at work.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
const LOCK_RETRIES: Backoff =
    Backoff { first: Duration::from_millis(20), longest: Duration::from_millis(100) };

/// What a command tells its user on the way.
pub enum News {
    Step(String),
    Notice(String),
    Warning(String),
    /// What has logged, and its last lines.
    Log(String, Vec<String>),
}

pub struct Session<'a> {
    pub install: Install,
    /// As it was when the session began.
    pub status: StatusView,
    pub(super) report: &'a dyn Fn(News),
    /// Unset unless the daemon serves the built-in API.
    api: Option<Api>,
    _lock: File,
}

pub fn require_root(what: &str) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "only root may {what}; run this with sudo");
    Ok(())
}

impl<'a> Session<'a> {
    pub fn open(name: &str, run_dir: &Path, report: &'a dyn Fn(News)) -> Result<Self> {
        systemd::require_systemd()?;
        let status: StatusView = parse(&Client::connect(run_dir)?.status()?)?;
        let install = Install {
            name: name.to_owned(),
            state_dir: status.state_dir.clone().into(),
            run_dir: run_dir.into(),
        };
        // Whoever can write to these directories decides what the units run as root.
        for dir in [&install.state_dir, &install.run_dir] {
            ensure!(
                fs::metadata(dir).is_ok_and(|dir| dir.uid() == 0),
                "{} does not belong to root; installs need a daemon that runs as root",
                dir.display()
            );
        }
        let began = Instant::now();
        let busy = || format!("another command is installing or uninstalling {name}; wait for it to end");
        let lock = || install.try_lock()?.with_context(busy);
        let _lock = LOCK_RETRIES.retry(&Cancel::never(), lock, |_| began.elapsed() < LOCK_PATIENCE)?;
        let api =
            status.api.as_ref().map(|_| kube::connect_to_built_in(&kubeconfig_path(run_dir))).transpose()?;
        Ok(Self { install, status, report, api, _lock })
    }

    pub(super) fn step(&self, line: String) {
        (self.report)(News::Step(line));
    }

    pub(super) fn with_objects(&self, work: impl FnOnce(&Objects) -> Result<()>) -> Result<()> {
        self.api
            .as_ref()
            .map_or(Ok(()), |api| work(&Objects { api, install: &self.install, report: self.report }))
    }

    pub(super) fn list<T: DeserializeOwned>(&self, kind: &str) -> Result<Vec<T>> {
        let deadline = Instant::now() + DAEMON_PATIENCE;
        let items = Client::persist(&self.install.run_dir, deadline, |_| {}, |client| client.get(kind, ""))?;
        items.iter().map(|item| parse(item)).collect()
    }

    pub(super) fn status_now(&self) -> Result<StatusView> {
        parse(&Client::connect(&self.install.run_dir)?.status()?)
    }

    /// Returns the names of the grants that hold something of each resource and each driver.
    pub(super) fn dependents(&self) -> Result<BTreeMap<String, BTreeSet<String>>> {
        let grants: Vec<GrantView> = self.list("grants")?;
        let volumes: Vec<Value> = self.list("pv")?;
        let drivers: BTreeMap<_, _> = volumes.iter().filter_map(claim_and_driver).collect();
        let mut dependents = BTreeMap::<String, BTreeSet<String>>::new();
        for grant in grants.iter().filter(|grant| grant.state != GrantState::Waiting) {
            let of_devices = grant.devices.iter().map(|device| device.resource.as_str());
            let of_claims =
                grant.resource_claims.iter().flat_map(|claim| &claim.devices).map(|it| it.driver.as_str());
            let of_volumes =
                grant.volumes.iter().filter_map(|it| drivers.get(&(&*it.namespace, &*it.claim)).copied());
            for name in of_devices.chain(of_claims).chain(of_volumes) {
                dependents.entry(name.to_owned()).or_default().insert(grant.name.clone());
            }
        }
        Ok(dependents)
    }
}

/// Returns the namespace and the name of a CSI volume's claim, and the volume's driver.
fn claim_and_driver(volume: &Value) -> Option<((&str, &str), &str)> {
    let claim = &volume["spec"]["claimRef"];
    Some(((claim["namespace"].as_str()?, claim["name"].as_str()?), volume["spec"]["csi"]["driver"].as_str()?))
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json)
        .context("cannot read the daemon's answer; use the daemon's version of nodeplug")
}
