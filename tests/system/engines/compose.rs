//! One Compose file, from `up` to `down`, and what else users do with its containers and its volume.

use super::*;

fn one_more(more_flags: &str) -> String {
    format!("engine run --rm --network=none --runtime=nodeplug --annotation={REQUEST}{more_flags} {IMAGE}")
}

fn four_replicas_get_four_devices(machine: &Machine) {
    machine.run("compose up -d");
    assert_eq!(machine.check_workers(), 4);
    let refused = machine.attempt(&format!("{} true", one_more("")));
    assert_ne!(refused.code, Some(0));
    assert_mentions(
        refused.stderr,
        &["nodeplug: ", "example.com/gpu has 0 of 4 devices free", "add wait=TIME"],
    );

    machine.run("engine restart $(engine ps --quiet)");
    assert_eq!(machine.check_workers(), 4);
    // The waiting container gets the device of the one that is killed.
    let opened = machine.run(&format!(
        "{} sh -c 'cat $NODEPLUG_DEVICES_EXAMPLE_COM_GPU 2>&1; true' &
        until nodeplug get grants | grep -q Waiting; do kill -0 $!; done
        engine kill $(engine ps --quiet --filter name=worker | head -n 1) >/dev/null; wait $!",
        one_more(",wait=1m")
    ));
    assert_mentions(opened, &["/dev/gpu", "No such device or address"]);
    // This start fails after its devices were given.
    assert_ne!(machine.attempt(&format!("{} absent", one_more(""))).code, Some(0));
    machine.run("compose down");
    machine.holds_nothing();

    let plain = format!("engine run --rm --network=none --runtime=nodeplug {IMAGE} sh -c 'echo /dev/gpu*'");
    assert_eq!(
        machine.run(&format!("systemctl stop nodeplug; {plain}; systemctl start nodeplug")),
        "/dev/gpu*"
    );
}

fn the_volume_is_a_claim(machine: &Machine) {
    let claim = machine.run(
        "nodeplug get pvc -o json | jq -r '.items[] | \"\\(.metadata.name) \\(.status.capacity.storage)\"'",
    );
    assert!(claim.starts_with("app-data-") && claim.ends_with(" 10Gi"), "{claim}");
    assert_eq!(machine.run("engine volume inspect --format={{.Status.class}} app_data"), "fast");
    assert_mentions(
        machine.attempt("engine volume create -d nodeplug -o class=slow other").stderr,
        &["there is no sc slow"],
    );

    machine
        .guest
        .write("/srv/app/claim.yaml", &crate::support::claim("mine", "1Gi", "storageClassName: fast"));
    let copied = machine.run(&format!(
        "nodeplug apply -f claim.yaml >&2; nodeplug run --wait --volume=mine:/data -- sh -c 'echo kept >$NODEPLUG_VOLUME_MINE/note'
        engine volume create -d nodeplug mine >&2
        engine volume create -d nodeplug -o claim=mine other_name >&2
        engine run -d --name=reader --network=none -v mine:/one -v other_name:/other {IMAGE} >&2
        engine cp reader:/one/note copy; cat copy; engine exec reader cat /one/note /other/note
        engine cp copy reader:/one/copy; engine exec reader mv /other/copy /other/note; engine exec reader cat /one/note
        engine stop reader >&2; engine rm reader >&2; engine volume rm mine other_name >&2"
    ));
    assert_eq!(words(&copied).concat(), ["kept"; 4]);
    machine.run("compose down --volumes");
    machine.holds_nothing();
    assert_eq!(
        machine.run("nodeplug get pvc -o json | jq -r .items[].metadata.name; cat /storage/*/*"),
        "mine\nkept"
    );
}

#[test]
fn under_docker() {
    let mut machine = Machine::new(Engine::Docker);
    four_replicas_get_four_devices(&machine);

    let refused = machine.attempt("compose up -d --scale worker=5");
    refused.fails(1, &["nodeplug: ", "example.com/gpu has 0 of 4 devices free"]);
    assert_eq!(machine.check_workers(), 4);
    // Docker starts them once, before these plugins are there.
    for unit in ["nodeplug-share@", "disks"] {
        machine.guest.write(
            &format!("/etc/systemd/system/{unit}.service.d/test.conf"),
            "[Service]\nExecStartPre=sleep 4\n",
        );
    }
    machine.run("engine update --restart=always $(engine ps --quiet); sync");
    machine.guest.cut_power_and_boot();
    machine.awaits("[ $(engine ps --quiet --filter status=running | wc -l) = 4 ]");
    assert_eq!((machine.check_workers(), machine.grants().len()), (4, 5));
    machine.run("compose down");
    the_volume_is_a_claim(&machine);
}

#[test]
fn under_podman() {
    let machine = Machine::new(Engine::Podman);
    four_replicas_get_four_devices(&machine);

    // No container has this mount, and it stays all the same. The second volume shows when it would have gone.
    machine.run(&format!(
        "path=$(engine volume mount app_data); engine volume create -d nodeplug -o class=fast later
        engine run -d --name=lost --network=none -v later:/data {IMAGE}
        systemctl stop nodeplug; engine rm --force lost || true; systemctl start nodeplug"
    ));
    machine.awaits("[ $(nodeplug get grants -o json | jq '.items | length') = 1 ]");
    assert_mentions(&machine.grants()[0]["name"], &["volume-app-data"]);
    machine.run(&format!("engine volume unmount app_data; engine run --rm --network=none -v later:/data {IMAGE} true; engine volume rm later"));

    // The volume's first container ends while its second waits for a device. The count that is left is the second's.
    machine.run(&format!(
        "nodeplug acquire all --device example.com/gpu=4; engine volume create -d nodeplug -o class=fast queue
        engine run -d --rm --name=first --network=none -v queue:/data {IMAGE} sh -c 'until [ -e /data/end ]; do sleep 0.1; done'
        path=$(engine volume inspect --format={{{{.Mountpoint}}}} queue)
        engine run -d --name=second --network=none -v queue:/data --runtime=nodeplug --annotation={REQUEST},wait=1m {IMAGE} &
        until nodeplug get grants | grep -q Waiting; do kill -0 $!; done
        touch $path/end
        daemon_runs() {{ systemctl status --full --lines=0 nodeplug | grep \"$1\" >/dev/null; }}
        until daemon_runs 'podman ps'; do kill -0 $!; done
        nodeplug release all; wait $!
        while daemon_runs podman; do :; done"
    ));
    assert_eq!(machine.run("engine volume inspect --format={{.MountCount}} queue"), "1");
    machine.run(&format!(
        "engine rm --force second; engine volume rm queue
        engine run --rm --network=none --runtime=nodeplug --cgroups=disabled {IMAGE} true"
    ));
    the_volume_is_a_claim(&machine);
}

#[test]
fn under_rootless_podman() {
    let machine = Machine::new(Engine::RootlessPodman);
    four_replicas_get_four_devices(&machine);
    super::crashes::survive_kills(&machine, 2);

    machine.run("compose up -d");
    assert!(machine.grants().iter().all(|grant| grant["user"] == "member"));
    // The containers that crun has made can still be stopped, and runc makes the new ones.
    machine.run("ls /run/user/1000/crun/*/status; ln -s /usr/sbin/runc /etc/nodeplug/oci-runtime");
    machine.run("engine restart $(engine ps --quiet); ls /run/user/1000/runc/*/state.json");
    assert_eq!(machine.check_workers(), 4);
    machine.run("compose down");
    machine.holds_nothing();
}
