//! An install's units. They hold its names and the daemon's directories, and no other text from a manifest.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::plan::{Container, Plan, Pod, Role};
use super::program::{command, output_of};
use super::record::{Install, remove_file, replace_link};
use crate::base::files::write_durably;
use crate::base::layout::create_open_dir;

const UNIT_DIR: &str = "/etc/systemd/system";
/// Each install's [starter] is linked here, so the pods start with the daemon.
const WANTS_DIR: &str = "/etc/systemd/system/nodeplug.service.wants";
const HEADING: &str = "# `nodeplug install` replaces this file. Put your own settings in a drop-in.";
/// What a stop may take beyond the pod's grace period, for a preStop hook and for Podman itself.
const STOP_MARGIN_SECONDS: u64 = 60;

/// Which part of an install a unit runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Unit {
    pub name: String,
    pub pod: String,
    /// Unset for the pod's own unit, which runs the init containers and the probes.
    pub container: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct UnitState {
    /// systemd's `ActiveState` and `SubState`.
    pub state: String,
    pub sub_state: String,
    pub restarts: u32,
    pub pid: i32,
    /// The exit status of its last main process.
    pub exit_status: i32,
}

impl UnitState {
    pub fn is_active(&self) -> bool {
        self.state == "active"
    }

    /// Whether it waits to be started again.
    pub fn has_ended(&self) -> bool {
        self.sub_state.starts_with("auto-restart")
    }
}

impl Unit {
    pub fn new(install: &str, pod: &str, container: Option<&str>) -> Self {
        let name = match container {
            Some(container) => format!("{}{pod}.{container}.service", prefix(install)),
            None => format!("{}{pod}.service", prefix(install)),
        };
        Self { name, pod: pod.to_owned(), container: container.map(str::to_owned) }
    }

    pub fn all_of(install: &str, plan: &Plan) -> Vec<Self> {
        let mut units = Vec::new();
        for pod in &plan.pods {
            units.push(Self::new(install, &pod.name, None));
            units.extend(pod.lasting_containers().map(|it| Self::new(install, &pod.name, Some(&it.name))));
        }
        units
    }

    /// Its name without `.service`. That is also its name in Podman, and the tag of its lines in the journal.
    pub fn stem(&self) -> &str {
        self.name.strip_suffix(".service").unwrap_or_default()
    }

    pub fn describe(&self) -> String {
        match &self.container {
            Some(container) => format!("the container {container} of {}", self.pod),
            None => format!("the pod {}", self.pod),
        }
    }
}

/// An install's name has no dot, so no unit of another install begins with this.
pub fn prefix(install: &str) -> String {
    format!("nodeplug-install-{install}.")
}

/// Names the unit, without `.service`, that starts the install's pods and then stays active. No install's name has a `_`.
///
/// It is all that ties the daemon to the pods. With a direct tie, systemd would hold up the daemon's restart for a
/// container that is slow to start, and give that restart up for good while [`stop`] stops a pod.
pub fn starter(install: &str) -> String {
    format!("nodeplug-install-{install}_start")
}

pub fn require_systemd() -> Result<()> {
    ensure!(
        Path::new("/run/systemd/system").is_dir(),
        "this machine has not been booted with systemd, which an install needs; run the plugin yourself, \
         as `nodeplug install --dry-run` shows"
    );
    Ok(())
}

/// The names of the unit files that the install has now.
pub fn written(install: &str) -> Vec<String> {
    let names = fs::read_dir(UNIT_DIR)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|it| it.file_name().into_string().ok());
    names.filter(|name| name.starts_with(&prefix(install)) && name.ends_with(".service")).collect()
}

/// Writes the plan's units. None of them starts at boot until [`keep_only`] says so.
pub fn write(install: &Install, plan: &Plan) -> Result<()> {
    let program = std::env::current_exe().context("cannot find this program's path")?;
    let mut has_changed = false;
    for (name, text) in unit_files(install, plan, &program) {
        has_changed |= write_unit(&name, &text)?;
    }
    if has_changed { systemctl(&["daemon-reload"], &[]) } else { Ok(()) }
}

/// Returns whether the file has changed.
fn write_unit(name: &str, text: &str) -> Result<bool> {
    let file = Path::new(UNIT_DIR).join(name);
    if fs::read_to_string(&file).is_ok_and(|present| present == text) {
        return Ok(false);
    }
    let written =
        write_durably(&file, text).and_then(|()| fs::set_permissions(&file, Permissions::from_mode(0o644)));
    written.with_context(|| format!("cannot write {}", file.display()))?;
    Ok(true)
}

/// Has the plan's pods start with the daemon, and removes the install's other units, which must have stopped.
pub fn keep_only(install: &Install, plan: &Plan) -> Result<()> {
    write(install, plan)?;
    let kept = Unit::all_of(&install.name, plan);
    for name in written(&install.name).into_iter().filter(|name| kept.iter().all(|unit| unit.name != *name)) {
        remove_file(&Path::new(UNIT_DIR).join(&name))?;
    }
    let pods: Vec<_> =
        kept.into_iter().filter(|unit| unit.container.is_none()).map(|unit| unit.name).collect();
    if pods.is_empty() { remove_starter(&install.name) } else { enable_starter(&install.name, &pods) }
}

fn enable_starter(install: &str, pods: &[String]) -> Result<()> {
    let name = format!("{}.service", starter(install));
    let text = format!(
        "{HEADING}
[Unit]
Description=nodeplug install {install}: start the pods
Documentation=man:nodeplug-install(1)
Before=nodeplug.service

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=-systemctl start --no-block {}
",
        pods.join(" ")
    );
    write_unit(&name, &text)?;
    create_open_dir(WANTS_DIR.as_ref()).with_context(|| format!("cannot create {WANTS_DIR}"))?;
    replace_link(&Path::new(UNIT_DIR).join(&name), &Path::new(WANTS_DIR).join(&name))?;
    systemctl(&["daemon-reload"], &[])?;
    // It puts the daemon and the containers in order at shutdown only if it is active by then.
    start(&[name])
}

fn remove_starter(install: &str) -> Result<()> {
    let stem = starter(install);
    for dir in [WANTS_DIR, UNIT_DIR] {
        remove_file(&Path::new(dir).join(format!("{stem}.service")))?;
    }
    systemctl(&["daemon-reload"], &[])?;
    // Unlike a name, a pattern need not match a unit.
    systemctl(&["stop"], &[format!("{stem}.*")])
}

/// Returns without waiting for the units.
pub fn start(units: &[String]) -> Result<()> {
    systemctl(&["start", "--no-block"], units)
}

/// For a pod that starts its containers. It fails if the pod is being stopped, and does not cancel that.
pub fn start_unless_stopping(units: &[String]) -> Result<()> {
    systemctl(&["start", "--no-block", "--job-mode=fail"], units)
}

/// Stops these pods with their containers, and has systemd forget their failures.
pub fn stop<'a>(install: &str, pods: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let patterns: Vec<_> = pods.into_iter().map(|pod| format!("{}{pod}.*service", prefix(install))).collect();
    if patterns.is_empty() {
        return Ok(());
    }
    // A container that starts at this moment would otherwise cancel the stop of its pod.
    systemctl(&["stop", "--job-mode=replace-irreversibly"], &patterns)?;
    systemctl(&["reset-failed"], &patterns)
}

pub fn stop_all(install: &str) -> Result<()> {
    stop(install, ["*"])
}

/// The states are in the order of the units.
pub fn states(units: &[Unit]) -> Result<Vec<UnitState>> {
    let mut show =
        command("systemctl", &["show", "--property=ActiveState,SubState,NRestarts,MainPID,ExecMainStatus"]);
    parse_states(&output_of(show.args(units.iter().map(|unit| &unit.name)))?, units.len())
}

fn parse_states(shown: &str, units: usize) -> Result<Vec<UnitState>> {
    let state = |block: &str| {
        let properties: HashMap<_, _> = block.lines().filter_map(|line| line.split_once('=')).collect();
        let text = |name| properties.get(name).copied().unwrap_or_default();
        UnitState {
            state: text("ActiveState").to_owned(),
            sub_state: text("SubState").to_owned(),
            restarts: text("NRestarts").parse().unwrap_or_default(),
            pid: text("MainPID").parse().unwrap_or_default(),
            exit_status: text("ExecMainStatus").parse().unwrap_or_default(),
        }
    };
    // Given no unit, systemctl shows the manager, which has none of these properties.
    let states: Vec<_> = shown.split("\n\n").map(state).filter(|it| !it.state.is_empty()).collect();
    // Only its position ties a state to its unit.
    ensure!(states.len() == units, "systemctl shows {} units in place of {units}; try again", states.len());
    Ok(states)
}

fn systemctl(arguments: &[&str], units: &[String]) -> Result<()> {
    output_of(command("systemctl", arguments).args(units)).map(drop)
}

fn unit_files(install: &Install, plan: &Plan, program: &Path) -> BTreeMap<String, String> {
    let mut files = BTreeMap::new();
    for pod in &plan.pods {
        let writer = UnitWriter { install, pod, program: program.to_owned() };
        files.extend([writer.pod_unit()]);
        files.extend(pod.lasting_containers().map(|container| writer.container_unit(container)));
    }
    files
}

struct UnitWriter<'a> {
    install: &'a Install,
    pod: &'a Pod,
    program: PathBuf,
}

impl UnitWriter<'_> {
    fn pod_unit(&self) -> (String, String) {
        let unit = Unit::new(&self.install.name, &self.pod.name, None);
        // A pod keeps the name servers that the machine had at its start, so it waits for the network.
        let dependencies = "Wants=network-online.target\nAfter=network-online.target";
        let commands = format!(
            "ExecStart={}\nExecStopPost={}\nTimeoutStartSec=infinity",
            self.command_line("run", &unit),
            self.command_line("clean", &unit)
        );
        self.unit_file(unit, dependencies, &commands)
    }

    fn container_unit(&self, container: &Container) -> (String, String) {
        let unit = Unit::new(&self.install.name, &self.pod.name, Some(&container.name));
        let pod = Unit::new(&self.install.name, &self.pod.name, None).name;
        // A sidecar starts among the init containers, before the pod's unit counts as started.
        let order = if container.role == Role::Main { format!("\nAfter={pod}") } else { String::new() };
        let commands = format!(
            "ExecStart={}\nExecStop={}\nExecStopPost={}\nTimeoutStartSec=10min",
            self.command_line("run", &unit),
            self.command_line("stop", &unit),
            self.command_line("clean", &unit)
        );
        // At shutdown, workloads stop before the daemon, that stops before the starter, and that before the plugins.
        // At boot the starter does not wait, since it is the pod that starts this unit, later.
        let starter = starter(&self.install.name);
        self.unit_file(unit, &format!("BindsTo={pod}{order}\nBefore={starter}.service"), &commands)
    }

    fn unit_file(&self, unit: Unit, dependencies: &str, commands: &str) -> (String, String) {
        let text = format!(
            "{HEADING}
[Unit]
Description=nodeplug install {install}: {description}
Documentation=man:nodeplug-install(1)
{dependencies}
StartLimitIntervalSec=0

[Service]
Type=notify
{commands}
TimeoutStopSec={stop_seconds}
KillMode=mixed
Restart=always
RestartSec=3s
SyslogIdentifier={tag}
",
            install = self.install.name,
            description = unit.describe(),
            stop_seconds = 2 * u64::from(self.pod.grace_seconds) + STOP_MARGIN_SECONDS,
            tag = unit.stem(),
        );
        (unit.name, text)
    }

    /// With the colon before it, systemd replaces no `$VARIABLE` in the line.
    fn command_line(&self, action: &str, unit: &Unit) -> String {
        let Install { name, state_dir, run_dir } = self.install;
        let container = unit.container.as_ref().map(|container| format!(" {container}")).unwrap_or_default();
        format!(
            ":{} pod {action} --state-dir={} --run-dir={} {name} {}{container}",
            quoted(&self.program),
            quoted(state_dir),
            quoted(run_dir),
            unit.pod
        )
    }
}

/// Writes a path so that systemd reads it as one word, whatever bytes it has.
fn quoted(path: &Path) -> String {
    let escaped = path.as_os_str().as_encoded_bytes().iter().map(|&byte| match byte {
        b'%' => "%%".to_owned(),
        _ if byte.is_ascii_alphanumeric() || b"/._-".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    });
    escaped.collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::{mangled, seeded};

    #[test]
    fn a_path_stays_one_word() {
        assert_eq!(quoted("/var/lib/node-plug_1.d".as_ref()), "/var/lib/node-plug_1.d");
        assert_eq!(quoted("/a b\n\"%i;\\".as_ref()), r"/a\x20b\x0a\x22%%i\x3b\x5c");
    }

    const SHOWN: &str = "MainPID=7\nNRestarts=2\nExecMainStatus=3\nActiveState=active\nSubState=running\n\n\
        ActiveState=inactive\nSubState=dead";

    #[test]
    fn each_unit_has_its_state_and_an_absent_number_is_zero() {
        let state = |state: &str, sub_state: &str| UnitState {
            state: state.to_owned(),
            sub_state: sub_state.to_owned(),
            ..UnitState::default()
        };
        let running = UnitState { pid: 7, restarts: 2, exit_status: 3, ..state("active", "running") };
        assert_eq!(parse_states(SHOWN, 2).unwrap(), [running, state("inactive", "dead")]);
        assert_eq!(parse_states("", 0).unwrap(), []);
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn a_mangled_answer_gives_a_state_for_each_unit_or_an_error(bytes in mangled(SHOWN)) {
            if let Ok(states) = parse_states(&String::from_utf8_lossy(&bytes), 2) {
                prop_assert_eq!(states.iter().filter(|it| !it.state.is_empty()).count(), 2);
            }
        }
    }
}
