//! A daemon in a scratch directory, with plugins, drivers and hooks.

use std::fs;
use std::path::PathBuf;

use super::clients::name_prefix;
use super::drivers::Drivers;
use super::footprint::Footprint;
use super::limits::{self, Ledger};
use super::plugins::Plugins;
use super::{Weather, devices, engine};
use crate::support::*;

const FLAGS: [&str; 10] = [
    "--reconcile-period=100ms",
    "--probe-period=200ms",
    "--call-timeout=1s",
    "--get-info-timeout=1s",
    "--allocate-timeout=1s",
    "--device-grace-period=1s",
    "--time-grace-period=200ms",
    "--log-level=error",
    "--node-name=n1",
    QUICK_RETRIES,
];

/// What the clients share.
pub struct Machine {
    pub host: Host,
    pub ledger: Ledger,
}

/// The programs that run on a [`Machine`].
pub struct Programs {
    daemon: Option<Process>,
    plugins: Plugins,
    drivers: Drivers,
}

impl Machine {
    /// `flags` come on top of the usual ones.
    pub fn start(mut host: Host, flags: &[&str], traits: Traits) -> (Self, Programs) {
        let more = [engine::flags(&host), limits::flags()].concat();
        host.set_flags(&[&FLAGS, flags, &Vec::from_iter(more.iter().map(String::as_str))].concat());
        host.start();
        devices::make_directories(&host);
        add_hooks(&host);
        let drivers = Drivers::start(&host, traits);
        let programs = Programs { daemon: host.daemon.take(), plugins: Plugins::default(), drivers };
        (Self { host, ledger: Ledger::default() }, programs)
    }
}

impl Weather<Machine> for Programs {
    fn disturb(&mut self, Machine { host, .. }: &Machine) {
        assert!(self.daemon.as_mut().unwrap().is_running(), "the daemon has ended by itself");
        if !host.scratch("hooks/clock").exists() {
            write_hook(host, "clock", "schedule: [{crontab: '@every 1s', queue: clock}]", "true");
        }
        self.plugins.disturb(host);
        self.drivers.disturb();
    }

    fn mend(&mut self, Machine { host, .. }: &Machine) {
        self.plugins.mend(host);
        self.drivers.mend();
    }

    fn kill_daemon(&mut self, Machine { host, .. }: &Machine) -> bool {
        self.daemon = None;
        self.daemon = Some(host.spawn(&["serve"]));
        true
    }

    fn await_daemon(&self, Machine { host, .. }: &Machine) {
        eventually(|| host.cli(&["status"]), |run| run.code == Some(0));
    }

    fn settle(&mut self, Machine { host, .. }: &Machine) {
        // Its runs would keep a pool's thread from retiring.
        let _ = fs::remove_file(host.scratch("hooks/clock"));
        self.plugins.mend(host);
        self.drivers.mend();
        self.plugins.await_registration(host, &Drivers::NAMES);
        host.holds_nothing();
        self.drivers.have_nothing_left(host);
        assert_eq!(host.docker().names(), [""; 0]);
        assert_eq!(mounts_under(&host.scratch("")), [""; 0]);
        assert_eq!(entries(host.root.join("pods")), [""; 0]);
        assert_eq!(entries(host.scratch("dirty")), [""; 0], "a device was not wiped");
        eventually(cgroups_of_jobs, Vec::is_empty);
        let hooks = || {
            host.get("hooks").iter().map(|it| format!("{} {}", it["name"], it["state"])).collect::<Vec<_>>()
        };
        eventually(hooks, |hooks| hooks == &[r#""observer" "Ready""#, r#""wipe" "Ready""#]);
        eventually(|| host.text(&["status"]), |status| status.contains("Nothing needs attention"));
    }

    fn footprint(&self, _: &Machine) -> Footprint {
        let shell = |script: &str| Run::of(&mut command("sh", &["-c", script])).succeeds();
        Footprint::at_rest(&self.daemon.as_ref().unwrap().pid().to_string(), shell)
    }

    fn report(&self, Machine { host, .. }: &Machine) -> String {
        let commands: [&[&str]; 4] = [&["status"], &["get", "grants"], &["get", "pvc"], &["events"]];
        commands.map(|arguments| host.cli(arguments).stdout).concat()
    }
}

fn add_hooks(host: &Host) {
    write_hook(host, "wipe", &on_events("GrantReleased", "blocking: true, queue: wipes"), devices::WIPE);
    let flaky = "[ $(($$ % 5)) != 0 ]";
    write_hook(host, "observer", &on_events("PluginRegistered, PluginUnavailable", "jqFilter: .name"), flaky);
    host.hook("observer", |hook| hook["configVersion"] == "v1");
    // A daemon that is killed must find the blocking hook in its store.
    let store = rusqlite::Connection::open(host.scratch("state/nodeplug.db")).unwrap();
    until(|| store.query_row("SELECT count(*) FROM hooks", [], |row| row.get(0)) == Ok(1));
}

/// Unlike [`Host::write_hook`], it keeps no record of the hook's runs, which would grow without end.
fn write_hook(host: &Host, name: &str, config: &str, action: &str) {
    let answer =
        format!("if [ \"$1\" = --config ]; then cat <<'END'\nconfigVersion: v1\n{config}\nEND\nexit; fi");
    host.script(name, &format!("{answer}\n{action}"));
}

/// A directory that is missing has none.
pub fn entries(dir: PathBuf) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}

/// A job's cgroup is below that of its client, and so below ours. Its name has that of the grant.
fn cgroups_of_jobs() -> Vec<String> {
    let ours = fs::read_to_string("/proc/self/cgroup").unwrap();
    let ours = ours.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or_default();
    // The second is for a machine that has cgroup v1 too.
    let hierarchies = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];
    let names = hierarchies.iter().flat_map(|hierarchy| entries(format!("{hierarchy}{ours}").into()));
    names.filter(|name| name.contains(&name_prefix())).collect()
}
