//! What a pod's containers share: the namespaces, the volumes, and the way to the API.
//!
//! One idle container holds the namespaces. A pod of Podman's own would do that too, but Podman 5 puts its holder where a
//! shutdown stops it before the workloads.

use std::fs;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::epoll::EventFlags;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::network::{self, Network};
use super::{PodRunner, controller_link};
use crate::base::files::write_privately;
use crate::base::installs::installs_dir;
use crate::base::layout::{create_open_dir, create_private_dir};
use crate::base::threads::{Cancel, when_ready};
use crate::daemon::control::client::Client;
use crate::install::podman::{holder_options, podman, remove};
use crate::install::program::output_of;
use crate::install::record::{remove_tree, replace_link};
use crate::install::text::{Fact, Facts};
use crate::kube::server::{Accounts, Contact};
use crate::views::StatusView;

const STARTED_FILE: &str = "pod.json";
/// `--init` mounts Podman's own static program, which with this option only waits. So the holder needs no image.
const PAUSE: [&str; 2] = ["/run/podman-init", "-P"];
const HOLDER_OPTIONS: [&str; 5] =
    ["--init", "--cgroups=no-conmon", "--log-driver=none", "--cap-drop=ALL", "--security-opt=label=disable"];

/// Dropping it removes the pod, with any container that still runs in it.
pub struct Sandbox<'a> {
    pub runner: PodRunner<'a>,
    /// Fires if the container ends that holds the pod's namespaces.
    pub ended: Cancel,
}

/// What the pod's unit tells its containers' units.
#[derive(Serialize, Deserialize)]
pub struct Started {
    pub facts: Facts,
    pub network: Network,
    pub cgroup_option: Option<String>,
}

impl<'a> Sandbox<'a> {
    /// It waits up to `patience` for a daemon that does not answer, and then goes on without.
    pub fn start(runner: PodRunner<'a>, patience: Duration) -> Result<Self> {
        let PodRunner { install, pod, .. } = runner;
        let node_name = node_name(runner, patience);
        runner.clean()?;
        let (alive, ended) = Cancel::pair();
        let sandbox = Self { runner, ended };
        let dir = runner.volatile_dir();
        for dir in [installs_dir(&install.run_dir), install.volatile_dir(), dir.clone()] {
            create_private_dir(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        }
        let cgroup_option = cgroup_option()?;
        let (pid, address) = create_pod(runner, cgroup_option.as_deref())?;
        let process = pidfd_open(pid, PidfdFlags::empty()).context("the pod has ended at once")?;
        when_ready(Arc::new(process), EventFlags::IN, move || drop(alive))?;

        let host_address = network::host_address();
        let network = match pod.host_network {
            true => Network { holder: None, address: host_address },
            false => {
                Network { holder: Some(pid.as_raw_pid()), address: address.unwrap_or(network::LOOPBACK) }
            }
        };
        let mut facts = Facts::from([
            (Fact::NodeName, node_name),
            (Fact::HostIp, host_address.to_string()),
            (Fact::PodIp, network.address.to_string()),
            (Fact::PodUid, runner.revision.instance(pod)?.uid.clone()),
        ]);
        if let Some(account) = &pod.account {
            let contact =
                Contact::read(&install.state_dir).context("the daemon has never served its API; start it")?;
            network.relay(contact.address).context("cannot lead the API into the pod's network")?;
            let token = Accounts::in_run_dir(&install.run_dir).issue(&runner.name(), account);
            facts.insert(Fact::ApiToken, token.context("cannot write the service account's file")?);
            facts.insert(Fact::ApiHost, contact.address.ip().to_string());
            facts.insert(Fact::ApiPort, contact.address.port().to_string());
            facts.insert(Fact::ApiCertificate, contact.certificate);
        }

        runner.make_volumes(&facts)?;
        if let Some(socket) = &pod.controller {
            replace_link(
                &runner.volume_dir(&socket.volume)?.join(&socket.path),
                &controller_link(install, &pod.name),
            )?;
        }
        let file = dir.join(STARTED_FILE);
        let started = json!(Started { facts, network, cgroup_option }).to_string();
        write_privately(&file, &started).with_context(|| format!("cannot write {}", file.display()))?;
        Ok(sandbox)
    }
}

impl Drop for Sandbox<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.runner.clean() {
            log::error!("{error:#}");
        }
    }
}

impl PodRunner<'_> {
    pub(super) fn started(&self) -> Result<Started> {
        let read = || serde_json::from_slice(&fs::read(self.volatile_dir().join(STARTED_FILE)).ok()?).ok();
        read().with_context(|| format!("its pod does not run; start {}", self.unit(None).name))
    }

    /// Removes the pod, its token and its files in memory. It is safe to repeat.
    pub(super) fn clean(&self) -> Result<()> {
        let accounts = Accounts::in_run_dir(&self.install.run_dir);
        accounts.revoke(&self.name()).context("cannot remove the service account's file")?;
        remove(&self.name(), self.pod.grace_seconds)?;
        // A directory that is kept for its mounts must not keep the pod from starting again.
        if let Err(error) = remove_tree(&self.volatile_dir()) {
            log::warn!("{error:#}");
        }
        Ok(())
    }
}

/// A shutdown stops Podman's usual slice at once, with all that is in it. In the system's slice, a
/// container runs until its unit stops.
fn cgroup_option() -> Result<Option<String>> {
    let manager = output_of(&mut podman(&["info", "--format={{.Host.CgroupManager}}"]))?;
    Ok((manager == "systemd").then(|| "--cgroup-parent=system.slice".to_owned()))
}

/// Returns the process that holds the pod's namespaces, and the pod's own address if it has one.
fn create_pod(runner: PodRunner, cgroup_option: Option<&str>) -> Result<(Pid, Option<IpAddr>)> {
    let holder = runner.name();
    let empty_root = runner.volatile_dir().join("root");
    create_open_dir(&empty_root).with_context(|| format!("cannot create {}", empty_root.display()))?;
    let mut run = podman(&["run", "--detach", "--name", &holder]);
    run.args(HOLDER_OPTIONS).args(cgroup_option).args(holder_options(runner.pod));
    output_of(run.arg("--rootfs").arg(empty_root).args(PAUSE))?;
    let listed: Value = serde_json::from_str(&output_of(&mut podman(&["container", "inspect", &holder]))?)?;
    let pid = listed[0]["State"]["Pid"].as_i64().and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
    let address = listed[0]["NetworkSettings"]["IPAddress"].as_str().and_then(|address| address.parse().ok());
    Ok((pid.context("the pod has ended at once")?, address))
}

/// The Node may have been renamed since the install, so the daemon is asked if it runs.
fn node_name(runner: PodRunner, patience: Duration) -> String {
    let ask = || {
        let status =
            Client::persist(&runner.install.run_dir, Instant::now() + patience, |_| {}, Client::status)
                .ok()?;
        serde_json::from_str::<StatusView>(&status).ok()?.node_name().map(str::to_owned)
    };
    ask().unwrap_or_else(|| runner.revision.node_name.clone())
}
