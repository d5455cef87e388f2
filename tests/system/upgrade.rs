//! An upgrade from the deb of the last release, on a machine that is in use.

use std::path::Path;

use crate::guest::{FLAGS, Guest, INPUTS, PODMAN_SETTINGS};
use crate::support::*;

/// It keeps the edited flag file, about which dpkg would otherwise ask.
const UPGRADE: &str = "apt-get install --yes --no-install-recommends -o Dpkg::Options::=--force-confold /srv/packages/*-1_*.deb";
const EDITS: &str = "--controller-endpoint=disks.example.com=/run/disks/csi.sock
--grant=web,device=example.com/gpu=1,volume=data:/data";
const PODMAN_RUN: &str = "podman run --rm --network=none --stop-timeout=0";

/// It notes the name of each grant that is released.
const WIPE: &str = r#"#!/bin/sh
if [ "$1" = --config ]; then
  echo '{"configVersion": "v1", "nodeplug": [{"events": ["GrantReleased"], "blocking": true}]}'
else
  jq -r '.[].event.name' "$BINDING_CONTEXT_PATH" >>/srv/wiped
fi
"#;

/// Prints each process of the plugins and the workloads, and each unit's invocation, which a restart changes.
const PROCESSES: &str = "
    cd /sys/fs/cgroup
    for pid in $(find machine.slice system.slice/{our-*,*share.slice} -name cgroup.procs | xargs cat | sort -n); do
        echo $pid $(cat /proc/$pid/comm)
    done
    systemctl show -p Id -p InvocationID 'our-*' 'nodeplug-share@*' nodeplug-wait.service | sort";
/// Prints what the daemon keeps, in the fields that both versions have. The release gave a device no mode or group.
const STATE: &str = "
    nodeplug get grants -o json | jq -c '.items[] | {name, state, user, since, standing, pid, containers, error,
        devices: [.devices[] | {resource, id}], volumes: [.volumes[] | {claim, volume, hostPath}]}'
    for kind in sc pvc pv; do nodeplug get $kind -o json | jq -cS '.items[] | [.metadata.uid, .spec, .status.phase]'; done
    nodeplug get hooks -o json | jq -c '.items[] | {name, state}'
    grep /var/lib/kubelet/ /proc/1/mountinfo
    grep . /storage/*/file /etc/nodeplug/nodeplug.flags /etc/nodeplug/share/*
    for spec in /run/cdi/*.json; do jq -cS 'del(.devices[].containerEdits.deviceNodes[] | .fileMode, .gid)' $spec; done";

#[test]
#[ignore = "it needs the released deb, which takes too long to build; run `packaging/dev test-upgrade`"]
fn the_released_deb_upgrades_with_nothing_lost_and_only_the_daemon_restarted() {
    let guest = machine_in_use();
    let [processes, state] = [PROCESSES, STATE].map(|script| guest.run(script));
    assert_mentions(&processes, &["nodeplug", "specimen", "conmon", "busybox", "sleep"]);
    assert_mentions(&state, &[r#""id":"null"#, "/file:before", "/mount", "nodeplug.local/grant"]);
    let daemon = guest.property("nodeplug", "MainPID");

    guest.run(UPGRADE);
    assert_ne!(guest.property("nodeplug", "MainPID"), daemon);
    let packaged = "dpkg --fsys-tarfile /srv/packages/*-1_*.deb | tar -xO ./usr/bin/nodeplug";
    guest.run(&format!("{packaged} | cmp - /proc/{}/exe", guest.property("nodeplug", "MainPID")));
    has_every_plugin(&guest);
    assert_eq!(guest.run(PROCESSES), processes);
    assert_eq!(guest.run(STATE), state);
    assert!(!guest.has("/srv/wiped"));

    what_was_held_is_still_guarded(&guest);
    what_was_held_is_released_and_acquired_again(&guest);
}

/// It runs the released version, as that version's manual shows.
fn machine_in_use() -> Guest {
    let guest = Guest::for_podman();
    let released = Path::new(INPUTS).join("released");
    let files = released.read_dir().expect("the released deb is missing; run `packaging/dev test-upgrade`");
    let deb = files.map(|file| file.unwrap().path()).find(|path| path.extension() == Some("deb".as_ref()));
    guest.copy(&deb.unwrap(), "/srv/released.deb");
    guest.copy(specimen().as_ref(), "/srv/specimen");
    guest.write("/etc/containers/containers.conf", PODMAN_SETTINGS);
    guest.run(include_str!("make-image.sh"));
    guest.run(
        "apt-get install --yes /srv/released.deb; podman import --quiet /srv/image.tar example.com/busybox",
    );

    guest.write("/srv/wipe", WIPE);
    guest.run("install -m 755 /srv/wipe /etc/nodeplug/hooks; mkdir /run/disks");
    guest.run(&format!("echo '{EDITS}' >>{FLAGS}; systemctl restart nodeplug"));
    guest.share_null();
    for (name, arguments) in [
        ("gpu", "/var/lib/kubelet caller example.com/gpu"),
        ("driver", "/var/lib/kubelet csi disks.example.com mounts"),
        ("controller", "/run/disks controller disks.example.com"),
    ] {
        start_unit(&guest, name, &format!("/srv/specimen {arguments}"));
    }

    let class = class("fast", "").replace(DRIVER, "disks.example.com");
    let claims = ["data", "logs"].map(|name| claim(name, "1Mi", "storageClassName: fast"));
    guest.write("/srv/objects.yaml", &(class + &claims.concat()));
    guest.run("nodeplug apply -f /srv/objects.yaml; nodeplug wait web; useradd -G nodeplug member");
    guest.run("nodeplug acquire named --device example.com/null=1 --volume logs:/logs --wait");
    guest.run("runuser -u member -- nodeplug acquire theirs --device example.com/null=1");
    start_unit(&guest, "job", "nodeplug run job --device example.com/gpu=1 -- sleep infinity");
    let container = "--name=web --device=nodeplug.local/grant=web example.com/busybox busybox sleep inf";
    start_unit(&guest, "web", &format!("{PODMAN_RUN} {container}"));
    guest.awaits("nodeplug wait job; podman exec web busybox sh -c 'echo before >/data/file'");
    has_every_plugin(&guest);
    guest
}

fn start_unit(guest: &Guest, name: &str, command: &str) {
    let unit = format!("[Unit]\nAfter=nodeplug.service\n[Service]\nExecStart={command}\n");
    guest.write(&format!("/etc/systemd/system/our-{name}.service"), &unit);
    guest.run(&format!("systemctl start our-{name}"));
}

#[track_caller]
fn has_every_plugin(guest: &Guest) {
    guest.awaits("nodeplug get plugins -o json | jq -e '[.items[] | select(.active)] | length == 3'");
    guest.awaits("nodeplug status | grep 'Nothing needs attention'");
}

fn what_was_held_is_still_guarded(guest: &Guest) {
    guest.attempt("nodeplug acquire more --device example.com/gpu=3").fails(1, &["2 of 4 devices free"]);
    guest.attempt("nodeplug delete pvc data").fails(1, &["web"]);
    guest.attempt("runuser -u member -- nodeplug release named").fails(1, &["belongs to root"]);
    guest.run("podman exec web busybox sh -c 'echo after >>/data/file'");
}

fn what_was_held_is_released_and_acquired_again(guest: &Guest) {
    // The hook in a spec from before the upgrade lets a new container start.
    guest.run(&format!(
        "{PODMAN_RUN} --device=nodeplug.local/grant=named example.com/busybox busybox touch /logs/new"
    ));
    guest.run("nodeplug release named; runuser -u member -- nodeplug release theirs");
    guest.run(&format!(
        "systemctl stop our-job; podman stop web; sed -i /^--grant/d {FLAGS}; nodeplug reload"
    ));
    guest.awaits("nodeplug get grants -o json | jq -e '.items == []'");
    assert_eq!(guest.run("sort /srv/wiped"), "job\nnamed\ntheirs\nweb");
    assert_eq!(guest.run("sed -n '\\,/var/lib/kubelet/,p' /proc/1/mountinfo; ls /run/cdi"), "");

    let everything =
        "--device example.com/gpu=4 --device example.com/null=4 --volume data:/data --volume logs:/logs";
    let grant = guest.run(&format!("nodeplug acquire again {everything}"));
    let container =
        format!("{PODMAN_RUN} --device={grant} example.com/busybox busybox cat /data/file /logs/new");
    assert_eq!(guest.run(&container), "before\nafter");
}
