//! Installing, upgrading, crashing, rebooting and uninstalling.

use super::*;
use crate::guest::FLAGS;

const UNIT: &str = "nodeplug-install-gpu.gpu-plugin.plugin";
const REGISTERED: &str = "nodeplug get plugins example.com/gpu -o json | grep '\"Registered\"'";
const WORKLOAD: &str = "[Unit]\nWants=nodeplug.service\nAfter=nodeplug.service\n[Service]\nExecStartPre=nodeplug wait web\n\
    ExecStart=podman run --rm --replace --name=web --stop-timeout=0 --entrypoint=sleep --device=nodeplug.local/grant=web example.com/specimen:1 inf\n\
    ExecStop=podman stop web\n\
    ExecStopPost=sh -c 'systemctl is-active nodeplug-install-gpu.gpu-plugin.plugin >/srv/plugin-at-stop'\n[Install]\nWantedBy=multi-user.target\n";

fn arguments_in_use(guest: &Guest) -> String {
    guest.run(&format!("podman inspect --format '{{{{.Args}}}}' {UNIT}"))
}

fn class(name: &str, label: &str) -> String {
    format!(
        "---\n{{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {{name: {name}, labels: {{v: {label}}}}}, provisioner: p}}\n"
    )
}

fn classes(guest: &Guest) -> String {
    guest.run(
        "nodeplug get sc -o json | jq -r '[.items[].metadata | .name + \"=\" + .labels.v] | join(\" \")'",
    )
}

#[test]
fn a_workload_outlasts_upgrades_crashes_and_a_reboot() {
    let mut guest = machine();
    let first = install(&guest, "gpu", &device_plugin("first"));
    assert_mentions(
        &first.stderr,
        &["Starting the DaemonSet kube-system/gpu-plugin", "Registered example.com/gpu"],
    );
    assert_mentions(
        first.succeeds(),
        &["gpu is installed", "example.com/gpu  DevicePlugin  4", "nodeplug run --device example.com/gpu=1"],
    );
    guest.write("/etc/systemd/system/web.service", WORKLOAD);
    guest.run(&format!(
        "echo --grant=web,device={GPU}=1 >>{FLAGS}; systemctl reload nodeplug; systemctl enable --now web"
    ));
    guest.awaits("podman exec web grep IDS= /proc/1/environ");
    let workload = guest.property("web", "MainPID");

    let plugin = guest.property(UNIT, "MainPID");
    assert_mentions(install(&guest, "gpu", &device_plugin("first")).succeeds(), &["gpu is unchanged"]);
    assert_eq!(guest.property(UNIT, "MainPID"), plugin);
    assert_mentions(install(&guest, "gpu", &device_plugin("second")).succeeds(), &["gpu is upgraded"]);
    assert_mentions(arguments_in_use(&guest), &["second"]);

    // The daemon is not needed for a plugin to start again.
    guest.run(&format!("systemctl stop nodeplug; podman kill {UNIT}"));
    guest.awaits(&format!(
        "[[ $(systemctl show --value -p NRestarts {UNIT}) == 1 ]]; systemctl is-active {UNIT}"
    ));
    guest.run("systemctl start nodeplug");
    guest.awaits(REGISTERED);
    assert_eq!(view(&guest, "gpu")["containers"][0]["restarts"], 1);
    for crash in [
        "systemctl kill -s KILL --kill-who=main nodeplug-install-gpu.gpu-plugin",
        "podman kill nodeplug-install-gpu.gpu-plugin",
    ] {
        let before = guest.property(UNIT, "InvocationID");
        guest.run(crash);
        eventually(|| guest.property(UNIT, "InvocationID"), |now| !now.is_empty() && *now != before);
        guest.awaits(&format!("systemctl is-active {UNIT}; {REGISTERED}"));
    }
    assert_eq!(guest.property("web", "MainPID"), workload);

    guest.reboot();
    guest.awaits("podman exec web grep IDS= /proc/1/environ");
    assert_eq!(eventually(|| view(&guest, "gpu"), |view| view["state"] == "Running")["revision"], 2);
    assert_eq!(guest.run("cat /srv/plugin-at-stop"), "active");

    guest.attempt("nodeplug uninstall gpu").fails(1, &["these grants depend on it: web"]);
    guest.run(&format!("systemctl stop web; sed -i /^--grant/d {FLAGS}; systemctl reload nodeplug"));
    guest.awaits("nodeplug uninstall gpu");
    has_no_trace(&guest);
    guest.attempt("nodeplug uninstall gpu").fails(1, &["there is no install gpu"]);
}

#[test]
fn the_daemon_returns_while_a_plugin_is_slow_to_start_or_to_stop() {
    let guest = machine();
    let wait = "sh -c 'while test -e /srv/slow; do touch /srv/waiting; sleep 0.1; done'";
    guest.write(
        &format!("/usr/lib/systemd/system/{UNIT}.service.d/test.conf"),
        &format!("[Service]\nExecStartPost={wait}\nExecStop={wait}\n"),
    );
    guest.write("/etc/systemd/system/nodeplug.service.d/test.conf", "[Service]\nRestartSec=0\n");
    install(&guest, "gpu", &device_plugin("first")).succeeds();
    let kill_daemon_during = |action: &str| {
        guest.run(&format!("touch /srv/slow; rm -f /srv/waiting; {action}"));
        guest.awaits("test -e /srv/waiting; systemctl list-jobs | grep nodeplug-install");
        let daemon = guest.property("nodeplug", "MainPID");
        guest.run(&format!("kill -KILL {daemon}"));
        guest.awaits(&format!("test ! -e /proc/{daemon}; nodeplug status"));
        guest.run("rm /srv/slow");
    };
    guest.run(&format!("systemctl stop {UNIT}"));
    kill_daemon_during(&format!("systemctl start --no-block {UNIT}"));
    guest.awaits(&format!("systemctl is-active {UNIT}; {REGISTERED}"));
    kill_daemon_during("systemd-run --unit=uninstall nodeplug uninstall gpu");
    guest.awaits("! systemctl is-active uninstall");
    has_no_trace(&guest);
}

#[test]
fn a_failure_leaves_things_as_they_were() {
    let guest = machine();
    let crashing = device_plugin("")
        .replace("specimen, /var/lib/kubelet,", r#"sh, -c, 'printf "no \033[2Jcard\n"; sleep 2; exit 7',"#);
    let failed = install(&guest, "gpu", &(crashing.clone() + &class("a", "one")));
    failed.fails(
        1,
        &[
            "The last lines from the container plugin",
            "card",
            "keeps ending, with the status 7",
            "Nothing is installed",
        ],
    );
    let log = guest.run("nodeplug logs gpu");
    assert_mentions(&log, &["gpu-plugin.plugin[", "card", "status=7"]);
    assert!(!log.contains('\x1b') && !failed.stderr.contains('\x1b'));
    has_no_trace(&guest);
    assert_eq!(classes(&guest), "");

    guest.write("/root/own.yaml", &class("own", "mine"));
    guest.run("nodeplug apply -f /root/own.yaml");
    let good = device_plugin("good") + &class("a", "one") + &class("own", "theirs");
    assert_mentions(install(&guest, "gpu", &good).stderr, &["the StorageClass own exists already"]);
    guest.run(&format!("nodeplug acquire job --device {GPU}=1"));
    install(&guest, "twin", &good)
        .fails(1, &["the install gpu has the DaemonSet kube-system/gpu-plugin already"]);

    // The tag moves, so only the image's ID leads back to what worked.
    guest.run(&format!("rm /image/bin/specimen; tar -C /image -c . | podman import --quiet - {IMAGE}"));
    install(&guest, "gpu", &good).fails(1, &["specimen", "not found", "The previous version runs again"]);
    guest.run(&format!("podman tag $(podman inspect --format '{{{{.Image}}}}' {UNIT}) {IMAGE}"));
    let cases: [(String, &[&str]); 5] = [
        (
            device_plugin("never-calls"),
            &["after 8s, no plugin has registered from gpu-plugin", "has not called Register"],
        ),
        (device_plugin("old-version, leaves-socket"), &["The daemon says", "v0.3"]),
        (device_plugin("").replace(GPU, "example.com/renamed"), &["example.com/gpu, which grants depend on"]),
        (device_plugin("").replace(IMAGE, "localhost:9/absent:1"), &["cannot pull localhost:9/absent:1"]),
        (
            device_plugin("") + &class("Bad_Name", "x"),
            &["cannot apply the StorageClass Bad_Name", "previous version stays"],
        ),
    ];
    for (manifest, mentions) in cases {
        install(&guest, "gpu --timeout=8s", &(manifest + &class("a", "two") + &class("b", "two")))
            .fails(1, mentions);
        assert_mentions(arguments_in_use(&guest), &["good"]);
        assert_eq!(classes(&guest), "a=one own=mine");
        assert_eq!(view(&guest, "gpu")["state"], "Running");
        guest.run(REGISTERED);
    }

    // A pod that has not changed keeps running.
    let plugin = guest.property(UNIT, "MainPID");
    install(&guest, "gpu", &(device_plugin("good") + &class("b", "two"))).succeeds();
    assert_eq!(guest.property(UNIT, "MainPID"), plugin);
    assert_eq!(classes(&guest), "b=two own=mine");
    guest.run("nodeplug release job; nodeplug uninstall gpu");
    assert_eq!(classes(&guest), "own=mine");
    has_no_trace(&guest);
}

#[test]
fn an_interrupted_upgrade_goes_back() {
    let mut guest = machine();
    install(&guest, "gpu", &device_plugin("good")).succeeds();
    guest.write("/root/bad.yaml", &(device_plugin("never-calls") + &class("a", "one")));
    let interrupt = |guest: &Guest, signal: &str| {
        guest.run("systemd-run --collect --unit=upgrade nodeplug install gpu -f /root/bad.yaml");
        guest.awaits(&format!("podman inspect {UNIT} | grep never-calls"));
        assert_eq!(view(guest, "gpu")["state"], "Installing");
        guest.attempt("nodeplug uninstall gpu").fails(1, &["another command is installing"]);
        guest.run(&format!("systemctl kill --kill-who=main -s {signal} upgrade"));
        guest.awaits("! systemctl is-active upgrade");
    };
    interrupt(&guest, "INT");
    guest.awaits(REGISTERED);
    assert_eq!(classes(&guest), "");

    interrupt(&guest, "KILL");
    assert_eq!(view(&guest, "gpu")["state"], "Interrupted");
    assert_mentions(guest.run("nodeplug status"), &["install gpu: example.com/gpu is not registered"]);
    guest.reboot();
    guest.awaits(REGISTERED);
    assert_mentions(arguments_in_use(&guest), &["good"]);
    assert_mentions(
        install(&guest, "gpu", &device_plugin("good")).stderr,
        &["Undoing an install of gpu that was interrupted"],
    );
    assert_eq!(classes(&guest), "");
    assert_eq!(view(&guest, "gpu")["state"], "Running");

    guest.run("useradd -G nodeplug member; cp /root/bad.yaml /srv");
    for command in [
        "install other -f /srv/bad.yaml",
        "uninstall gpu",
        "logs gpu",
        "get installs",
        "check -f /srv/bad.yaml",
    ] {
        guest.attempt(&format!("runuser -u member -- nodeplug {command}")).fails(1, &["only root"]);
    }
    guest.run("dpkg --purge nodeplug");
    has_no_trace(&guest);
}

#[test]
fn installs_keep_out_of_each_others_way() {
    let guest = machine();
    let named = |name: &str, resource: &str| {
        device_plugin("same-socket").replace("gpu-plugin", name).replace(GPU, resource)
            + &class("shared", name)
    };
    install(&guest, "gpu", &named("gpu-plugin", GPU).replace("same-socket", "same-socket, registers-once"))
        .succeeds();
    // The copy takes the socket of the first, which does not register again by itself.
    install(&guest, "copy --timeout=5s", &named("copy", GPU)).fails(1, &["Nothing is installed"]);
    guest.awaits(&format!("nodeplug run --device {GPU}=1 -- true"));

    let other = install(&guest, "other", &named("other", "example.com/other").replace("same-socket", ""));
    assert_mentions(&other.stderr, &["the StorageClass shared belongs to the install gpu"]);
    other.succeeds();
    guest.awaits("nodeplug uninstall gpu");
    assert_eq!(classes(&guest), "shared=gpu-plugin");
    guest.run("nodeplug uninstall other");
    assert_eq!(classes(&guest), "");
    has_no_trace(&guest);
}

#[test]
fn a_power_cut_leaves_nothing_after_an_uninstall() {
    let mut guest = machine();
    let manifest = device_plugin("never-calls")
        .replace("        command:", "        env: [{name: A, value: \"a\\nb\"}]\n        command:");
    guest.write("/root/bad.yaml", &manifest);
    guest.run("systemd-run nodeplug install gpu -f /root/bad.yaml");
    guest.awaits(&format!("systemctl is-active {UNIT}"));
    guest.cut_power_and_boot();
    guest.awaits("nodeplug status");
    assert_eq!(view(&guest, "gpu")["state"], "Interrupted");
    guest.run("nodeplug uninstall gpu");
    has_no_trace(&guest);
}
