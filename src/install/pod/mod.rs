//! What an install's units run. A pod's unit makes the pod, runs its init containers, and then stays for its probes and
//! for its way to the API. A container's unit starts one container, and leaves it to Podman's monitor.
//!
//! Nothing here starts a container again. systemd does that.

mod actions;
mod container;
mod network;
mod probes;
mod sandbox;
mod variables;
mod volumes;

use std::path::PathBuf;
use std::process::Child;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, bail, ensure};
use crossbeam_channel::select;

use super::images;
use super::list::no_such_install;
use super::plan::{Container, Pod, Role};
use super::podman::podman;
use super::program::spawn;
use super::record::{Install, Revision};
use super::systemd::{self, Unit};
use crate::base::threads::Cancel;
use crate::daemon::report_ready;
use container::{ContainerRunner, Supervisor};
use sandbox::Sandbox;

const LOOK_PERIOD: Duration = Duration::from_millis(50);
/// At boot a pod starts beside the daemon, which may still move its API or rename its Node.
const DAEMON_PATIENCE: Duration = Duration::from_secs(10);
/// In the foreground, the caller decides how long a container may take to stop.
const UNLIMITED_GRACE_SECONDS: u32 = 24 * 3600;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Step {
    Run,
    Stop,
    Clean,
}

/// One pod of the revision that runs.
#[derive(Clone, Copy)]
struct PodRunner<'a> {
    install: &'a Install,
    revision: &'a Revision,
    pod: &'a Pod,
}

/// A link to the socket of the pod's CSI controller.
pub fn controller_link(install: &Install, pod: &str) -> PathBuf {
    install.volatile_dir().join(pod).join("controller.sock")
}

/// Takes one step for a container or a pod. Without a pod, it runs all of them in the foreground.
pub fn take(
    step: Step,
    install: &Install,
    pod: Option<&str>,
    container: Option<&str>,
    stop: &Cancel,
) -> Result<()> {
    let revision = &install.running()?.with_context(|| no_such_install(&install.name))?;
    let Some(pod) = pod else { return run_in_foreground(install, revision, stop) };
    let unknown = |name| format!("the install {} has no {name}; install it again", install.name);
    let pod = revision.plan.pods.iter().find(|it| it.name == pod).with_context(|| unknown(pod))?;
    let runner = PodRunner { install, revision, pod };
    let find = |name| pod.containers.iter().find(|it| it.name == name).with_context(|| unknown(name));
    match (step, container.map(find).transpose()?.map(|container| runner.container(container))) {
        (Step::Run, None) => runner.run_as_unit(stop),
        (Step::Run, Some(container)) => container.start(Supervisor::Systemd, stop),
        // systemd sets this variable only while the container's monitor runs.
        (Step::Stop, Some(_)) if std::env::var_os("MAINPID").is_none() => Ok(()),
        (Step::Stop, Some(container)) => container.stop(pod.grace_seconds),
        (Step::Clean, Some(container)) => container.clean(),
        (Step::Stop | Step::Clean, None) => runner.clean(),
    }
}

/// Removes whatever Podman has of a pod and its containers.
pub(super) fn clean(install: &Install, revision: &Revision, pod: &Pod) -> Result<()> {
    let runner = PodRunner { install, revision, pod };
    pod.containers.iter().try_for_each(|container| runner.container(container).clean())?;
    runner.clean()
}

impl<'a> PodRunner<'a> {
    fn container(self, container: &'a Container) -> ContainerRunner<'a> {
        ContainerRunner { pod: self, container }
    }

    fn unit(&self, container: Option<&Container>) -> Unit {
        Unit::new(&self.install.name, &self.pod.name, container.map(|it| it.name.as_str()))
    }

    /// The name in Podman of the container that holds its namespaces.
    fn name(&self) -> String {
        self.unit(None).stem().to_owned()
    }

    /// For the files that last no longer than the pod runs.
    fn volatile_dir(&self) -> PathBuf {
        self.install.volatile_dir().join(&self.pod.name)
    }

    fn run_as_unit(self, stop: &Cancel) -> Result<()> {
        self.pull_pruned_images(stop)?;
        let sandbox = Sandbox::start(self, DAEMON_PATIENCE)?;
        self.initialize(stop, |sidecar| systemd::start_unless_stopping(&[self.unit(Some(sidecar)).name]))?;
        report_ready();
        let units: Vec<_> = self.pod.lasting_containers().map(|it| self.unit(Some(it)).name).collect();
        systemd::start_unless_stopping(&units)?;
        with_probes(std::slice::from_ref(&sandbox), || {
            select! {
                recv(stop.signal()) -> _ => Ok(()),
                recv(sandbox.ended.signal()) -> _ => bail!("the pod has been stopped through Podman"),
            }
        })
    }

    /// This is not left to a container's unit, since the daemon's start waits for one that is starting.
    fn pull_pruned_images(&self, stop: &Cancel) -> Result<()> {
        for (name, image) in &self.revision.instance(self.pod)?.images {
            if images::present_id(name, image).is_none() {
                ensure!(
                    images::pull(self.pod, name, stop)?,
                    "the image {name} has been removed; pull or load it"
                );
            }
        }
        Ok(())
    }

    fn initialize(
        self,
        stop: &Cancel,
        mut start_sidecar: impl FnMut(&'a Container) -> Result<()>,
    ) -> Result<()> {
        for container in &self.pod.containers {
            match container.role {
                Role::Init => self.container(container).run_to_end(stop)?,
                Role::Sidecar => {
                    start_sidecar(container)?;
                    probes::await_start(self.container(container), stop)?;
                }
                Role::Main => {}
            }
        }
        Ok(())
    }
}

/// Probes the pods' containers while `work` runs.
fn with_probes(sandboxes: &[Sandbox], work: impl FnOnce() -> Result<()>) -> Result<()> {
    thread::scope(|scope| {
        let (_probing, done) = Cancel::pair();
        for sandbox in sandboxes {
            let containers = sandbox.runner.pod.lasting_containers();
            for container in containers.filter(|it| it.liveness_probe.is_some() || it.startup_probe.is_some())
            {
                let done = done.clone();
                let probe = move || probes::follow(sandbox.runner.container(container), &done);
                thread::Builder::new().spawn_scoped(scope, probe).context("cannot start a thread")?;
            }
        }
        work()
    })
}

fn run_in_foreground(install: &Install, revision: &Revision, stop: &Cancel) -> Result<()> {
    let mut sandboxes = Vec::new();
    // Each container's log is copied by a process, which ends when the container does.
    let mut running = Vec::new();
    for pod in &revision.plan.pods {
        let runner = PodRunner { install, revision, pod };
        sandboxes.push(Sandbox::start(runner, Duration::ZERO)?);
        let mut start = |container| {
            let container = runner.container(container);
            container.start(Supervisor::Caller, stop)?;
            let log = spawn(podman(&["logs", "--follow", &container.name()]).stdout(io::stderr()))?;
            running.push((container, log));
            Ok(())
        };
        runner.initialize(stop, &mut start)?;
        pod.containers.iter().filter(|container| container.role == Role::Main).try_for_each(start)?;
    }
    with_probes(&sandboxes, || {
        while !stop.is_cancelled() {
            for (container, log) in &mut running {
                if log.try_wait()?.is_some() {
                    bail!("the container {} has ended", container.container.name);
                }
            }
            stop.sleep(LOOK_PERIOD);
        }
        Ok(())
    })?;
    stop_together(running)
}

/// Signals all containers at once, as when a pod is deleted, and names those that outlast their grace period.
fn stop_together(mut running: Vec<(ContainerRunner, Child)>) -> Result<()> {
    let began = Instant::now();
    thread::scope(|scope| {
        let stops: Vec<_> =
            running.iter().map(|&(it, _)| scope.spawn(move || it.stop(UNLIMITED_GRACE_SECONDS))).collect();
        while !running.is_empty() {
            running.retain_mut(|(runner, log)| {
                let is_running = matches!(log.try_wait(), Ok(None));
                let is_late = began.elapsed().as_secs() >= runner.pod.pod.grace_seconds.into();
                if is_running && is_late {
                    log::warn!(
                        "the container {} still runs after SIGTERM, and a cluster would kill it",
                        runner.container.name
                    );
                }
                is_running && !is_late
            });
            thread::sleep(LOOK_PERIOD);
        }
        stops.into_iter().filter_map(|stop| stop.join().ok()).collect()
    })
}
