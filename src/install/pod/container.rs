//! Starts, stops and removes one container.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use sd_notify::NotifyState;
use sha2::{Digest, Sha256};

use super::PodRunner;
use crate::base::threads::Cancel;
use crate::install::images::{self, Image};
use crate::install::plan::Container;
use crate::install::podman::{container_options, entrypoint_option, mount_option, podman, user_option};
use crate::install::program::{output_of, spawn, wait_for};
use crate::install::record::remove_file;
use crate::install::text::{Fact, Facts};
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
            Supervisor::Systemd => self.hand_to_systemd(stop)?,
            Supervisor::Caller => {
                drop(output_of(&mut self.run_command(&["--detach", "--log-driver=k8s-file"], stop)?)?)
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
    fn hand_to_systemd(&self, stop: &Cancel) -> Result<()> {
        let pid_file = self.pod.volatile_dir().join(format!("{}.pid", self.container.name));
        let pid_option = format!("--conmon-pidfile={}", pid_file.display());
        let options = ["--detach", "--rm", "--cgroups=no-conmon", "--log-driver=journald", &pid_option];
        output_of(&mut self.run_command(&options, stop)?)?;
        let monitor = fs::read_to_string(&pid_file).ok().and_then(|pid| pid.trim().parse().ok());
        let monitor = monitor.context("the container has ended at once")?;
        sd_notify::notify(&[NotifyState::MainPid(monitor), NotifyState::Ready])
            .context("cannot tell systemd of the start")
    }

    pub fn run_to_end(&self, stop: &Cancel) -> Result<()> {
        let mut command = self.run_command(&["--rm", "--cgroups=no-conmon", "--log-driver=none"], stop)?;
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
        output_of(&mut podman(&["rm", "--force", "--ignore", "--volumes", "--time=0", &self.name()]))?;
        let secrets = self.container.env.iter().filter(|(_, value)| value.has_secret());
        let secrets: Vec<_> = secrets.map(|(variable, _)| self.secret_name(variable)).collect();
        if !secrets.is_empty() {
            // This fails for each secret that is gone already, and removes the others. Podman 4.3 has no `--ignore`.
            let _ = output_of(podman(&["secret", "rm"]).args(secrets));
        }
        remove_file(&cdi::plugin_spec_file(&self.name()))
    }

    fn run_command(&self, options: &[&str], stop: &Cancel) -> Result<Command> {
        let Self { pod: runner, container } = self;
        let facts = runner.started()?.facts;
        self.clean()?;
        let image = self.image(stop)?;
        let mut command = podman(&["run", "--pull=never", "--name", &self.name(), "--pod", &runner.name()]);
        command.args(options).args(container_options(runner.pod, container));
        command.args(user_option(&container.security, &image.user));
        command.args(self.limit_options());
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

    /// An image that has been pruned is pulled again.
    fn image(&self, stop: &Cancel) -> Result<Image> {
        let name = &self.container.image;
        let pinned =
            self.pod.revision.images.get(name).context("its image is not on record; install it again")?;
        if images::inspect(&pinned.id).is_some() {
            return Ok(pinned.clone());
        }
        let find = || images::inspect(&images::qualified(name));
        if find().is_none() {
            images::pull(self.pod.pod, name, stop)?;
        }
        let Image { id, .. } =
            find().with_context(|| format!("the image {name} has been removed; pull or load it"))?;
        log::warn!(
            "the image that was installed has been removed, so whatever {name} is now runs in its place"
        );
        Ok(Image { id, ..pinned.clone() })
    }

    /// A runtime refuses a limit that the machine's cgroups cannot hold. With cgroup v1, Podman leaves it out itself.
    fn limit_options(&self) -> Vec<String> {
        let controllers = fs::read_to_string("/sys/fs/cgroup/cgroup.controllers").ok();
        let memory = self.container.memory_bytes.map(|bytes| ("memory", format!("--memory={bytes}")));
        // Linux takes no smaller share of a CPU than a hundredth.
        let cpu = self
            .container
            .millicores
            .map(|count| ("cpu", format!("--cpus={}", count.max(10) as f64 / 1000.0)));
        let mut options = Vec::new();
        for (controller, option) in memory.into_iter().chain(cpu) {
            if controllers.as_ref().is_none_or(|list| list.split_whitespace().any(|name| name == controller))
            {
                options.push(option);
            } else {
                log::warn!(
                    "its limit on {controller} is left out, since the machine's cgroups lack that controller"
                );
            }
        }
        options
    }

    /// A secret value goes to Podman through a pipe, since every user can read a process's arguments.
    fn variable_options(&self, facts: &Facts) -> Result<Vec<String>> {
        let of_api = [("KUBERNETES_SERVICE_HOST", Fact::ApiHost), ("KUBERNETES_SERVICE_PORT", Fact::ApiPort)];
        let of_api = of_api.into_iter().filter(|(name, _)| !self.container.env.contains_key(*name));
        let mut options: Vec<_> =
            of_api.filter_map(|(name, fact)| Some(format!("--env={name}={}", facts.get(&fact)?))).collect();
        for (name, text) in &self.container.env {
            let value = text.filled(facts);
            if text.has_secret() && !value.is_empty() {
                let secret = self.secret_name(name);
                create_secret(&secret, &value)
                    .with_context(|| format!("cannot pass on the variable {name}"))?;
                options.push(format!("--secret={secret},type=env,target={name}"));
            } else {
                options.push(format!("--env={name}={value}"));
            }
        }
        Ok(options)
    }

    /// Podman 4.3 takes up to 64 characters.
    fn secret_name(&self, variable: &str) -> String {
        format!("nodeplug-{}", hex::encode(&Sha256::digest(format!("{} {variable}", self.name()))[..16]))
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

fn create_secret(name: &str, value: &str) -> Result<()> {
    let mut child =
        spawn(podman(&["secret", "create", name, "-"]).stdin(Stdio::piped()).stdout(Stdio::null()))?;
    let written = child.stdin.take().map(|mut pipe| pipe.write_all(value.as_bytes()));
    ensure!(child.wait()?.success(), "`podman secret create` has failed");
    Ok(written.transpose().map(drop)?)
}
