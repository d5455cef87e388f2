//! Starts, stops and removes one container.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use sd_notify::NotifyState;

use super::PodRunner;
use super::sandbox::Started;
use crate::base::linux::programs::find_program;
use crate::base::threads::Cancel;
use crate::install::images::{self, Image};
use crate::install::plan::Container;
use crate::install::podman::{
    app_armor_option, container_options, entrypoint_option, limit_options, mount_option, podman, remove,
    scratch_dir_option, user_option,
};
use crate::install::program::{output_of, spawn, wait_for};
use crate::install::record::remove_file;
use crate::workloads::cdi::{self, Catalog};

/// The limit on a container's start, with its postStart hook. Its unit has the same.
pub const LONGEST_START: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub struct ContainerRunner<'a> {
    pub(super) pod: PodRunner<'a>,
    pub container: &'a Container,
}

/// Who follows a container once it has started.
#[derive(Clone, Copy)]
pub enum Supervisor {
    Systemd,
    Caller,
}

impl ContainerRunner<'_> {
    /// Its name in Podman.
    pub fn name(&self) -> String {
        self.pod.unit(Some(self.container)).stem().to_owned()
    }

    /// This file exists while the container runs.
    fn start_mark(&self) -> PathBuf {
        self.pod.volatile_dir().join(format!("{}.started", self.container.name))
    }

    /// Returns `None` unless it runs. The time only tells one start from the next.
    pub fn start_time(&self) -> Option<SystemTime> {
        fs::metadata(self.start_mark()).ok()?.modified().ok()
    }

    /// Returns once the container runs.
    pub fn start(&self, supervisor: Supervisor, stop: &Cancel) -> Result<()> {
        match supervisor {
            Supervisor::Systemd => self.hand_to_systemd()?,
            Supervisor::Caller => {
                drop(output_of(&mut self.run_command(&["--detach", "--log-driver=k8s-file"])?)?)
            }
        }
        if let Some(hook) = &self.container.post_start
            && let Err(error) = self.perform(hook, LONGEST_START, stop)
        {
            log::error!("its postStart hook has failed, so the container is stopped: {error:#}");
            return self.stop(self.pod.pod.grace_seconds);
        }
        File::create(self.start_mark()).map(drop).context("cannot note the container's start")
    }

    /// Podman's monitor stays in the unit, becomes its main process, and ends when the container does. Podman could tell
    /// systemd so itself, but systemd drops the message if Podman has ended by the time that it is read.
    fn hand_to_systemd(&self) -> Result<()> {
        let pid_file = self.pod.volatile_dir().join(format!("{}.pid", self.container.name));
        let pid_option = format!("--conmon-pidfile={}", pid_file.display());
        let options = ["--detach", "--rm", "--cgroups=no-conmon", "--log-driver=journald", &pid_option];
        output_of(&mut self.run_command(&options)?)?;
        let monitor = fs::read_to_string(&pid_file).ok().and_then(|pid| pid.trim().parse().ok());
        let monitor = monitor.context("the container has ended at once")?;
        sd_notify::notify(&[NotifyState::MainPid(monitor), NotifyState::Ready])
            .context("cannot tell systemd of the start")
    }

    pub fn run_to_end(&self, stop: &Cancel) -> Result<()> {
        let mut command = self.run_command(&["--rm", "--cgroups=no-conmon", "--log-driver=none"])?;
        let status = wait_for(spawn(command.stdout(io::stderr()))?, None, stop)?;
        self.clean()?;
        let name = &self.container.name;
        match status {
            Some(status) if status.success() => Ok(()),
            Some(status) => bail!("the init container {name} has failed ({status})"),
            None => bail!("the pod was stopped while its init container {name} ran"),
        }
    }

    /// Runs the preStop hook, sends SIGTERM, and kills the container after `grace_seconds`.
    pub fn stop(&self, grace_seconds: u32) -> Result<()> {
        let patience = Duration::from_secs(self.pod.pod.grace_seconds.into());
        if let Some(hook) = &self.container.pre_stop
            && let Err(error) = self.perform(hook, patience, &Cancel::never())
        {
            log::warn!("the preStop hook of {} has failed: {error:#}", self.container.name);
        }
        output_of(&mut podman(&["stop", "--ignore", &format!("--time={grace_seconds}"), &self.name()]))
            .map(drop)
    }

    /// Removes the container, and what was made for it. It is safe to repeat.
    pub fn clean(&self) -> Result<()> {
        remove_file(&self.start_mark())?;
        remove(&self.name(), 0)?;
        self.forget_variables()?;
        remove_file(&cdi::plugin_spec_file(&self.name()))
    }

    fn run_command(&self, options: &[&str]) -> Result<Command> {
        let Self { pod: runner, container } = self;
        let Started { facts, cgroup_option, .. } = runner.started()?;
        self.clean()?;
        let image = self.image()?;
        let mut command = podman(&["run", "--pull=never", "--name", &self.name()]);
        command.args(options).args(cgroup_option).args(container_options(
            runner.pod,
            container,
            &runner.name(),
        ));
        command.args(user_option(&container.security, &image.user));
        let controllers = fs::read_to_string("/sys/fs/cgroup/cgroup.controllers").ok();
        command.args(limit_options(container.memory_bytes, container.millicores, controllers.as_deref()));
        let profiles = fs::read_to_string("/sys/kernel/security/apparmor/profiles").unwrap_or_default();
        command.args(app_armor_option(&container.security, &profiles, find_program("runc").is_some()));
        command.args(self.working_dir_option(&image));
        for mount in &container.mounts {
            command.arg(mount_option(&runner.mount_source(mount)?, mount));
        }
        command.args(self.variable_options(&facts)?);
        command.args(self.nvidia_options(&image)?);

        let mut arguments = container.arguments.iter().map(|argument| argument.filled(&facts));
        if container.names_program {
            command.args(arguments.next().map(|program| entrypoint_option(&program)));
        }
        // Podman reads no option after the image.
        command.arg(&image.id).args(arguments);
        Ok(command)
    }

    fn image(&self) -> Result<Image> {
        let PodRunner { revision, pod, .. } = self.pod;
        let name = &self.container.image;
        let pinned = revision
            .instance(pod)?
            .images
            .get(name)
            .context("its image is not on record; install it again")?;
        let id = images::present_id(name, pinned);
        let id = id.with_context(|| format!("the image {name} has been removed; pull or load it"))?;
        if id != pinned.id {
            log::warn!(
                "the image that was installed has been removed, so whatever {name} is now runs in its place"
            );
        }
        Ok(Image { id, ..pinned.clone() })
    }

    /// A cluster's runtime creates a working directory that is missing. Podman does so only within a mount.
    fn working_dir_option(&self, image: &Image) -> Option<String> {
        let dir = self.container.working_dir.as_ref().filter(|dir| image.lacking_dirs.contains(*dir))?;
        self.container
            .mounts
            .iter()
            .all(|mount| !dir.starts_with(&mount.target))
            .then(|| scratch_dir_option(dir))
    }

    /// At boot, NVIDIA's spec may be written after the container's first start. The container then fails, and starts again.
    fn nvidia_options(&self, image: &Image) -> Result<Vec<String>> {
        let names = image.nvidia_cdi_names(self.container);
        if names.is_empty() || !image.gets_nvidia_driver {
            return Ok(Vec::new());
        }
        let catalog =
            Catalog::read(&self.pod.revision.vendor_cdi_dirs).context("cannot read the CDI specs")?;
        let (mut edits, failures) = catalog.resolve(&names);
        if let Some(failure) = failures.first() {
            bail!("it needs NVIDIA's driver: {failure}");
        }
        // Podman 4 cannot read a spec that has groups, so it gets a copy without them.
        cdi::fit_devices(&mut edits);
        let mut options: Vec<_> =
            edits.additional_gids.drain(..).map(|group| format!("--group-add={group}")).collect();
        options.push(format!("--device={}", cdi::write_plugin_spec(&self.name(), &edits)?));
        Ok(options)
    }
}
