//! Plugins are installed, upgraded and uninstalled, while the daemon and the plugins' containers are killed.

use super::storm::clients::{Client, Round, Turn};
use super::storm::footprint::Footprint;
use super::storm::patience::retry;
use super::storm::{self, Weather, pause_up_to};
use crate::guest::Guest;
use crate::install::{device_plugin, has_no_trace, machine};
use crate::support::*;

const DRIVER_MANIFEST: &str = include_str!("../install/storage.yaml");
const CLIENTS: [Client<Guest>; 2] = [
    Client {
        user: None,
        rounds: &[Round("device plugins that are installed, upgraded and uninstalled", devices)],
    },
    Client {
        user: None,
        rounds: &[Round("CSI drivers that are installed, upgraded and uninstalled", volumes)],
    },
];
const NO_DELAY: &str = "[Service]\nRestartSec=100ms\n";

#[test]
fn installs_come_through_a_storm_and_leave_no_trace() {
    let guest = machine();
    guest.write("/etc/systemd/system/nodeplug.service.d/test.conf", NO_DELAY);
    guest.write("/usr/lib/systemd/system/nodeplug-install-.service.d/test.conf", NO_DELAY);
    guest.run("systemctl daemon-reload");
    storm::soak("installs", "10s", &guest, &mut Crashes, &CLIENTS);
}

struct Crashes;

impl Weather<Guest> for Crashes {
    fn disturb(&mut self, guest: &Guest) {
        if fastrand::u8(..40) == 0 {
            guest.attempt(
                "podman ps --quiet --filter name=nodeplug-install | shuf -n 1 | xargs -r podman kill",
            );
        }
    }

    /// systemd does all that there is to do.
    fn mend(&mut self, _: &Guest) {}

    fn kill_daemon(&mut self, guest: &Guest) -> bool {
        guest.attempt("systemctl kill --kill-who=main --signal=KILL nodeplug").code == Some(0)
    }

    fn await_daemon(&self, guest: &Guest) {
        guest.awaits("nodeplug status");
    }

    fn settle(&mut self, guest: &Guest) {
        has_no_trace(guest);
        let left = "for kind in grants installs pvc pv sc; do nodeplug get $kind -o name; done
            findmnt --list --noheadings --output TARGET | grep /var/lib/kubelet/ || true
            find /sys/fs/cgroup -name '*nodeplug-*' ! -name nodeplug-wait.service -o -name 'libpod-*'
            find /srv/storage /run/cdi -mindepth 1 ! -name '*.lock' 2>/dev/null || true";
        eventually(|| guest.attempt(left), |run| run.code == Some(0) && run.stdout.is_empty());
    }

    fn footprint(&self, guest: &Guest) -> Footprint {
        Footprint::at_rest(&guest.property("nodeplug", "MainPID"), |script| guest.run(script))
    }

    fn report(&self, guest: &Guest) -> String {
        guest.attempt("nodeplug status; nodeplug get installs; nodeplug get grants; nodeplug events").stdout
    }
}

#[track_caller]
fn insist(guest: &Guest, script: &str) -> String {
    retry(|| guest.attempt(script), |run| run.code == Some(0)).stdout
}

/// An install that fails is undone, so the next try starts from the same state.
#[track_caller]
fn install(turn: &Turn<Guest>, manifest: &str) {
    let file = format!("/root/{}.yaml", turn.name);
    turn.machine.write(&file, manifest);
    let attempt = || turn.machine.attempt(&format!("nodeplug install {} -f {file}", turn.name));
    retry(attempt, |run| run.code == Some(0));
}

/// Upgrades from `version-1` to `version-2`, with a grant of the turn's name held. `is_whole` is a script that checks
/// that grant.
fn upgrade(turn: &Turn<Guest>, manifest: &str, is_whole: &str) {
    let (guest, name) = (turn.machine, &turn.name);
    let manifest = manifest.replace("version-1", "version-2");
    if fastrand::u8(..3) == 0 {
        guest.write(&format!("/root/{name}.yaml"), &manifest);
        let (signal, delay) = (fastrand::choice(["INT", "KILL"]).unwrap(), fastrand::u32(100..2500));
        guest.attempt(&format!(
            "timeout --foreground -s {signal} {delay}e-3 nodeplug install {name} -f /root/{name}.yaml"
        ));
        guest.run(is_whole);
    }
    install(turn, &manifest);
    guest.run(is_whole);
    let arguments = format!("podman ps --no-trunc --filter name={name} --format '{{{{.Command}}}}'");
    let running = retry(|| guest.attempt(&arguments).stdout, |running| running.contains("version-"));
    assert!(!running.contains("version-1"), "the old version of {name} still runs: {running}");

    let refusal = guest.attempt(&format!("nodeplug uninstall {name}"));
    assert_eq!(refusal.code, Some(1), "{name} was uninstalled under its grant: {refusal:?}");
    guest.run(is_whole);
}

fn uninstall(turn: &Turn<Guest>) {
    let (guest, name) = (turn.machine, &turn.name);
    let is_gone = |run: &Run| run.code == Some(0) || run.stderr.contains("there is no install");
    retry(|| guest.attempt(&format!("nodeplug uninstall {name}")), is_gone);
    let left = format!(
        "systemctl list-units --all --no-legend '*{name}*'; podman ps --all --quiet --filter name={name}"
    );
    assert_eq!(guest.run(&left), "", "{name} has left something behind");
}

fn devices(turn: &Turn<Guest>) -> bool {
    let (guest, name) = (turn.machine, &turn.name);
    let manifest = device_plugin("version-1");
    install(turn, &manifest);
    insist(guest, &format!("nodeplug acquire {name} --device {GPU}=4 --wait=5s"));
    let spec = format!("/run/cdi/nodeplug.local-grant_{name}.json");
    guest.run(&format!("cp {spec} /root/spec"));
    // The grant has every device, so no other request may get one.
    let is_whole = format!("cmp {spec} /root/spec; ! nodeplug run --device {GPU}=1 -- true");
    upgrade(turn, &manifest, &is_whole);
    pause_up_to(200);
    insist(guest, &format!("nodeplug release {name}"));
    insist(guest, &format!("nodeplug run --device {GPU}=4 --wait=5s -- true"));
    uninstall(turn);
    true
}

fn volumes(turn: &Turn<Guest>) -> bool {
    let (guest, name) = (turn.machine, &turn.name);
    install(turn, DRIVER_MANIFEST);
    guest.write("/root/claim.yaml", &claim(name, "1Mi", "storageClassName: fast"));
    let grant = insist(
        guest,
        &format!(
            "nodeplug apply -f /root/claim.yaml >&2; nodeplug acquire {name} --volume {name}:/data --wait=5s -o json"
        ),
    );
    let path = crate::machine::host_path(&serde_json::from_str(&grant).unwrap());
    guest.run(&format!("echo {name} >{path:?}/file"));
    upgrade(
        turn,
        DRIVER_MANIFEST,
        &format!("mountpoint {path:?}; grep {name} {path:?}/file; grep {name} /srv/storage/*/file"),
    );
    insist(guest, &format!("nodeplug release {name}"));
    // The driver must stay until it has deleted the volume.
    insist(
        guest,
        &format!("nodeplug delete pvc {name} || true; left=$(nodeplug get pv -o name); [[ -z $left ]]"),
    );
    uninstall(turn);
    true
}
