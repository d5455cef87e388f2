//! Grants with `local` and `hostPath` volumes, which need no driver and no root.

use std::fs;

use nodeplug::rpc::Code;
use serde_json::json;

use crate::support::*;

const DATA: &str = "--volume=data:/data";

fn with_claim(host: &Host, more: &str) {
    host.apply(&(host.volume("disk", "1Gi", more) + &claim("data", "1Gi", more))).succeeds();
}

#[test]
fn a_volume_joins_the_spec_beside_the_devices() {
    let (mut host, _plugin) = Host::with_gpus(&[], &["a"]);
    host.apply(&(host.volume("disk", "1Gi", "mountOptions: [noexec]") + &claim("team/my.data", "1Gi", "")))
        .succeeds();
    let request = ["--volume=team/my.data:/var//lib/db/", "--volume=team/my.data:/backup:ro", &gpus(1)];
    let (grant, path) = (host.json(&[&["acquire", "db"], &request[..]].concat()), host.scratch("disks/disk"));
    assert_eq!(
        grant["volumes"][1],
        json!({"claim": "my.data", "namespace": "team", "containerPath": "/var/lib/db", "readOnly": false, "volume": "disk", "hostPath": path})
    );
    let mount = |at, modes: &[&str]| {
        let options = [&["rbind", "rprivate"], modes, &["noexec"]].concat();
        json!({"hostPath": path, "containerPath": at, "options": options})
    };
    let edits = host.edits("db");
    assert_eq!(
        json!([edits["mounts"], edits["env"]]),
        json!([[mount("/backup", &["ro", "rro"]), mount("/var/lib/db", &["rw"])], ["IDS=a"]])
    );
    assert_mentions(host.text(&["get", "grants"]), &["team/my.data", path.to_str().unwrap()]);
    let printed = host.text(&["run", request[0], "--", "printenv", "NODEPLUG_VOLUME_TEAM_MY_DATA"]);
    assert_eq!(printed.trim_end(), path.to_str().unwrap());

    fs::remove_dir_all(host.scratch("cdi")).unwrap();
    host.start();
    assert_eq!(host.edits("db"), edits);
    host.cli(&["delete", "pvc", "team/my.data"]).fails(1, &["in use by the grant db"]);
    host.text(&["release", "db"]);
    let released = host.events("GrantReleased").pop().unwrap();
    assert_eq!(json!([released["claims"], released["devices"][0]["id"]]), json!([["team/my.data"], "a"]));
    host.holds_nothing();
}

#[test]
fn a_bind_mount_gets_only_the_options_that_it_can_have() {
    let host = Host::running(&[]);
    let options = "mountOptions: [discard, 'noatime,nosuid', password=hunter2, defaults]";
    host.apply(&(host.volume("disk", "1Gi", options) + &claim("data", "1Gi", ""))).succeeds();
    let run = host.cli(&["acquire", "db", DATA]);
    run.fails(0, &["the mountOptions discard, password have no effect"]);
    assert!(!run.stderr.contains("hunter2"));
    assert_eq!(
        host.edits("db")["mounts"][0]["options"],
        json!(["rbind", "rprivate", "rw", "noatime", "nosuid"])
    );
}

#[test]
fn devices_and_volumes_roll_back_together() {
    let host = Host::running(&[]);
    let plugin = host.plug("gpu", Fake::device(GPU, &["a"]).failing("Allocate", Code::INTERNAL));
    let source = format!("local: {{path: {}}}", host.scratch("late").display());
    host.apply(&(host.volume("disk", "1Gi", &source) + &claim("data", "1Gi", ""))).succeeds();
    let acquire = || host.cli(&["acquire", "db", DATA, &gpus(1)]);
    acquire().fails(1, &["Allocate failed"]);
    plugin.mend();
    acquire().fails(1, &["cannot mount the pvc data", "late: No such file"]);
    fs::write(host.scratch("late"), "").unwrap();
    acquire().fails(1, &["of the pv disk is not a directory"]);
    host.holds_nothing();
    host.text(&["delete", "pvc", "data"]);
}

#[test]
fn a_request_waits_for_its_claim_and_holds_no_device_meanwhile() {
    let (host, plugin) = Host::with_gpus(&[NO_PASSES], &["a"]);
    host.cli(&["acquire", "db", DATA, "--wait=50ms"]).fails(1, &["there is no pvc data"]);
    let mut waiting = host.spawn(&[
        "run",
        "db",
        DATA,
        &gpus(1),
        "--wait",
        "--",
        "sh",
        "-c",
        "test -d $NODEPLUG_VOLUME_DATA",
    ]);
    assert_mentions(&host.grant_is("db", "Waiting")["reason"], &["there is no pvc data"]);
    host.text(&["run", &gpus(1), "--", "true"]);
    assert_eq!(plugin.calls("Allocate"), 1);
    with_claim(&host, "");
    assert_eq!(waiting.exit_code(), Some(0));
    host.holds_nothing();
}

#[test]
fn access_modes_hold_between_grants() {
    let mut host = Host::running(&[]);
    with_claim(&host, "accessModes: [ReadWriteOncePod]");
    (0..10).for_each(|_| drop(host.text(&["run", DATA, "--", "true"])));
    host.text(&["acquire", "first", DATA]);
    host.start();
    host.cli(&["acquire", "second", "--volume=data:/data:ro"])
        .fails(1, &["is ReadWriteOncePod, and the grant first has it"]);
    let mut second = host.spawn(&["acquire", "second", DATA, "--wait"]);
    host.grant_is("second", "Waiting");
    host.text(&["release", "first"]);
    assert_eq!(second.exit_code(), Some(0));

    let host = Host::running(&[]);
    with_claim(&host, "accessModes: [ReadOnlyMany]");
    for name in ["first", "second"] {
        assert_mentions(
            host.cli(&["acquire", name, DATA]).stderr,
            &["the pvc data is read-only, so /data is too"],
        );
        assert_eq!(host.edits(name)["mounts"][0]["options"][2], "ro");
    }
    assert_mentions(
        &host.object("pvc", "data")["metadata"]["annotations"]["nodeplug.local/used-by"],
        &["first", "second"],
    );
}

#[test]
fn a_standing_grant_gets_its_volume_once_there_is_one() {
    let host = Host::running(&["--grant=db,volume=data:/data"]);
    eventually(|| host.text(&["status"]), |status| status.contains("grant db: there is no pvc data"));
    with_claim(&host, "");
    host.text(&["wait", "db"]);
    host.set_flags(&[]);
    host.text(&["reload"]);
    host.text(&["delete", "pvc", "data"]);
}

#[test]
fn a_forced_release_ends_the_command_and_then_frees_its_volumes() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    with_claim(&host, "");
    let mut command = host.spawn(&["run", "db", DATA, &gpus(1), "--", "sleep", "600"]);
    host.grant_is("db", "Ready");
    assert_mentions(
        host.cli(&["release", "db"]).stderr,
        &["keeps its devices and volumes while in use by process"],
    );
    host.cli(&["delete", "pvc", "data"]).fails(1, &["in use by the grant db"]);
    host.text(&["release", "db", "--force"]);
    assert!(!command.is_running());
    host.acquire("other", 1);
    host.text(&["delete", "pvc", "data"]);
}

#[test]
fn a_directory_for_one_grant_gets_no_second_through_another_volume() {
    let mut host = Host::running(&[]);
    fs::create_dir_all(host.scratch("srv/db/log")).unwrap();
    std::os::unix::fs::symlink("srv/db", host.scratch("link")).unwrap();
    let volumes = [
        ("db", "srv/db"),
        ("copy", "srv/db/"),
        ("link", "link"),
        ("above", "srv"),
        ("below", "srv/db/log"),
        ("beside", "srv/db2"),
    ];
    for (name, path) in volumes {
        let source = format!("hostPath: {{path: {}}}", host.scratch(path).display());
        let manifest =
            host.volume(name, "1Gi", &source) + &claim(name, "1Gi", &format!("volumeName: {name}"));
        let mode = if name == "db" { "ReadWriteOncePod" } else { "ReadWriteOnce" };
        host.apply(&manifest.replace("ReadWriteOnce", mode)).succeeds();
    }
    let acquire = |host: &Host, name: &str| host.cli(&["acquire", name, &format!("--volume={name}:/data")]);
    acquire(&host, "db").succeeds();
    host.start();
    for name in ["copy", "link", "above", "below"] {
        acquire(&host, name).fails(1, &["the grant db has", "ReadWriteOncePod"]);
    }
    acquire(&host, "beside").succeeds();

    host.text(&["release", "db"]);
    acquire(&host, "copy").succeeds();
    acquire(&host, "link").succeeds();
    acquire(&host, "db").fails(1, &["ReadWriteOncePod"]);
}

#[test]
fn requests_that_would_get_in_each_others_way_are_refused() {
    let host = Host::running(&[]);
    with_claim(&host, "");
    let with_group = |name, group| host.cli(&["acquire", name, DATA, "--fs-group", group]);
    assert_mentions(with_group("first", "2000").stderr, &["a hostPath volume keeps its group"]);
    with_group("second", "3000").fails(1, &["belongs to group 2000 for the grant first"]);
    host.cli(&["run", "--volume=a-b:/a", "--volume=a.b:/b", "--", "true"])
        .fails(1, &["would share NODEPLUG_VOLUME_A_B"]);
}

#[test]
fn a_standing_grant_that_is_acquired_anew_keeps_its_devices_from_a_waiting_client() {
    let (host, _plugin) = Host::with_gpus(&[&format!("--grant=db,device={GPU},volume=data:/data")], &["a"]);
    with_claim(&host, "");
    host.text(&["wait", "db"]);
    let _client = host.spawn(&["acquire", "other", &gpus(1), "--wait"]);
    host.grant_is("other", "Waiting");
    host.text(&["release", "db", "--force"]);
    assert_eq!(ids(&host.grant_is("db", "Ready")), ["a"]);

    host.set_flags(&[&format!("--grant=db,device={GPU},volume=data:/elsewhere")]);
    host.text(&["reload"]);
    host.grant("db", |grant| {
        grant["state"] == "Ready" && grant["volumes"][0]["containerPath"] == "/elsewhere"
    });
    host.grant_is("other", "Waiting");
}

#[test]
fn a_standing_grant_takes_no_users_claim_and_a_held_claim_keeps_its_owner() {
    let host = Host::running(&["--grant=db,volume=data:/data"]);
    let owned_by = |uid| {
        claim("data", "1Gi", "")
            .replace("metadata: {", &format!("metadata: {{annotations: {{nodeplug.local/owner: '{uid}'}}, "))
    };
    host.apply(&(host.volume("disk", "1Gi", "") + &owned_by(60_001))).succeeds();
    eventually(|| host.text(&["status"]), |status| status.contains("the pvc data belongs to user 60001"));
    host.apply(&owned_by(0)).succeeds();
    host.text(&["wait", "db"]);
    host.apply(&owned_by(60_001)).fails(1, &["the grant db has it"]);
}
