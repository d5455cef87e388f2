//! The volume driver's protocol. `tests/system/engines` has the real engines, and volumes that are really mounted.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;

use nodeplug::rpc::Code;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType, connect, socket};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const SHORT_GRACE: &str = "--engine-grace-period=30ms";

fn host_with_driver() -> (Host, Driver) {
    let mut host = Host::for_engines(&[]);
    host.start();
    let driver = host.plug_driver(Traits::default());
    host.apply(&(class("fast", "") + &class("late", "volumeBindingMode: WaitForFirstConsumer"))).succeeds();
    (host, driver)
}

/// It has the claim `data`, whose volume is a directory.
fn host_with_claim(flags: &[&str]) -> Host {
    let mut host = Host::for_engines(flags);
    host.start();
    host.apply(&(host.volume("disk", "1Gi", "") + &claim("data", "1Gi", ""))).succeeds();
    host
}

#[track_caller]
fn refuses(result: Result<Value, String>, cause: &str) {
    assert_mentions(result.unwrap_err(), &[cause]);
}

#[test]
fn a_volume_is_a_claim_that_only_its_own_engine_deletes() {
    let (host, driver) = host_with_driver();
    let docker = host.docker();
    assert_eq!(docker.send("Plugin.Activate", "").unwrap(), json!({ "Implements": ["VolumeDriver"] }));
    refuses(docker.call("Get", "app_data", ""), "no such volume");
    for _ in 0..2 {
        docker.create("app_data", json!({ "class": "fast", "size": " 10Gi" })).unwrap();
    }
    refuses(docker.create("app_data", json!({ "size": "11Gi" })), "is not as the options say");
    docker.create("App_data", json!({ "class": "late" })).unwrap();
    assert_eq!(docker.names(), ["App_data", "app_data"]);
    let status = docker.call("Get", "app_data", "").unwrap()["Volume"]["Status"].clone();
    assert_eq!(json!([status["phase"], status["size"], status["class"]]), json!(["Bound", "10Gi", "fast"]));

    host.podman().call("Remove", "app_data", "").unwrap();
    docker.call("Remove", status["claim"].as_str().unwrap(), "").unwrap();
    assert_eq!(driver.volumes().len(), 1);
    for name in ["app_data", "App_data", "app_data"] {
        docker.call("Remove", name, "").unwrap();
    }
    assert_eq!((host.get("pvc").len(), driver.volumes().len()), (0, 0));
}

#[test]
fn no_data_is_deleted_that_the_engine_did_not_create() {
    let (host, driver) = host_with_driver();
    let docker = host.docker();
    host.apply(&(class("kept", "reclaimPolicy: Retain") + &claim("ml/set", "1Gi", "storageClassName: fast")))
        .succeeds();
    docker.create("alias", json!({ "claim": "ml/set" })).unwrap();
    refuses(docker.create("alias", json!({ "class": "fast" })), "stands for the pvc ml/set");
    docker.create("data", json!({ "class": "kept" })).unwrap();
    let (exported, mut volume) = (host.object("pvc", "data"), host.bound("data"));
    docker.call("Remove", "data", "").unwrap();

    // The old data is offered again, to a class that deletes.
    volume["spec"]["persistentVolumeReclaimPolicy"] = "Delete".into();
    volume["spec"]["claimRef"] = Value::Null;
    host.apply(&volume.to_string()).succeeds();
    docker.create("second", json!({ "class": "kept" })).unwrap();
    docker.call("Remove", "second", "").unwrap();
    host.apply(&format!("{volume}\n{exported}")).succeeds();
    host.bound("data");
    for name in ["data", "alias"] {
        docker.call("Remove", name, "").unwrap();
    }
    assert_eq!(
        (docker.names(), host.get("pvc").len(), driver.volumes().len()),
        (vec!["data".to_owned()], 2, 2)
    );
}

#[test]
fn a_volume_is_filled_from_a_snapshot_or_from_another_at_once() {
    let (host, driver) = host_with_driver();
    let docker = host.docker();
    let file = |name: &str| {
        let claim = docker.call("Get", name, "").unwrap()["Volume"]["Status"]["claim"].clone();
        driver.storage(&host.bound(claim.as_str().unwrap())).join("file")
    };
    docker.create("data", json!({ "class": "fast", "size": "2Gi" })).unwrap();
    fs::write(file("data"), "first").unwrap();
    host.text(&["snapshot", "data", "before"]);
    fs::write(file("data"), "second").unwrap();
    docker.create("app_old", json!({ "snapshot": "before" })).unwrap();
    docker.create("alias", json!({ "claim": "data" })).unwrap();
    // Some drivers say this for as long as they copy.
    driver.upset("CreateVolume", Moment::Before, Fault::FailTimes(3, Code::ABORTED));
    docker.create("copy", json!({ "clone": "alias", "class": "late" })).unwrap();
    docker.create("copy-of-old", json!({ "clone": "app_old" })).unwrap();
    fs::write(file("data"), "third").unwrap();
    let texts = ["app_old", "copy", "copy-of-old"].map(|name| fs::read_to_string(file(name)).unwrap());
    assert_eq!(texts, ["first", "second", "first"]);
}

#[test]
fn a_bad_request_is_refused_and_leaves_no_claim() {
    let (host, _driver) = host_with_driver();
    let theirs = "metadata: {annotations: {nodeplug.local/owner: '4000001'}, ";
    let block = claim("raw", "1Gi", "storageClassName: late, volumeMode: Block");
    host.apply(&(claim("theirs", "1Gi", "storageClassName: fast").replace("metadata: {", theirs) + &block))
        .succeeds();
    let cases = [
        ("../x", json!(null), "claim=NAMESPACE/NAME"),
        ("v", json!(null), "it names no class"),
        ("v", json!({ "clas": "fast" }), "did you mean class?"),
        ("v", json!({ "class": "slow" }), "there is no sc slow"),
        ("v", json!({ "size": "10GB" }), "write it like 500Mi"),
        ("v", json!({ "size": "500m" }), "is ambiguous"),
        ("v", json!({ "size": "0" }), "it is zero"),
        ("v", json!({ "snapshot": "" }), "the option snapshot is empty"),
        ("v", json!({ "snapshot": "absent" }), "there is no volumesnapshot absent"),
        ("v", json!({ "snapshot": "a", "clone": "b" }), "exclude each other"),
        ("v", json!({ "claim": "absent" }), "there is no pvc absent"),
        ("v", json!({ "claim": "raw", "size": "1Gi" }), "give no other option"),
        ("v", json!({ "claim": "raw" }), "is a block volume"),
        ("v", json!({ "claim": "theirs" }), "belongs to user 4000001"),
        ("v", json!({ "clone": "theirs" }), "belongs to user 4000001"),
        ("theirs", json!(null), "belongs to user 4000001"),
        ("v", json!({ "size": 1 }), "cannot read the request"),
        ("v", json!({ "size": "1".repeat(70_000) }), "larger than 64 KiB"),
    ];
    for (name, options, cause) in cases {
        refuses(host.docker().create(name, options), cause);
    }
    refuses(host.docker().call("Mount", "theirs", "a"), "belongs to user 4000001");
    refuses(host.docker().send("VolumeDriver.Get", ""), "no answer");
    assert_eq!((host.docker().names().len(), host.get("pvc").len()), (0, 2));
    assert_eq!(fs::metadata(host.scratch("plugins/nodeplug.sock")).unwrap().mode() & 0o777, 0o600);
}

#[test]
fn mounts_are_counted_through_a_crash() {
    let mut host = host_with_claim(&[]);
    let docker = host.docker();
    let paths = ["a", "b", "b"].map(|id| docker.mount("data", id));
    assert_eq!(paths, [(); 3].map(|()| host.scratch("disks/disk")));
    let grant = host.get("grants")[0]["name"].as_str().unwrap().to_owned();
    host.cli(&["release", &grant]).fails(1, &["stop its containers"]);
    host.start();
    for id in ["a", "b", "unknown"] {
        docker.call("Unmount", "data", id).unwrap();
        assert_eq!(docker.call("Path", "data", "").unwrap()["Mountpoint"], json!(paths[0]));
    }
    refuses(docker.call("Remove", "data", ""), "is in use");
    host.cli(&["delete", "pvc", "data"]).fails(1, &["in use by the grant volume-data-"]);
    docker.call("Unmount", "data", "b").unwrap();
    assert_eq!(host.get("grants").len(), 0);
}

#[test]
fn a_mount_is_taken_back_once_its_unmount_may_have_been_lost() {
    let mut host = host_with_claim(&[SHORT_GRACE]);
    host.apply(&(host.volume("other", "1Gi", "") + &claim("short", "1Gi", ""))).succeeds();
    host.docker().mount("data", "a");
    let socket = host.scratch("plugins/nodeplug.sock");
    let call = ["-f", "--unix-socket", socket.to_str().unwrap(), "-d", r#"{"Name": "short", "ID": "b"}"#];
    Run::of(command("curl", &call).arg("http://localhost/VolumeDriver.Mount")).succeeds();
    // The process that has made the second mount is gone, and this one is not.
    let grants = eventually(|| host.get("grants"), |grants| grants.len() == 1);
    assert_eq!(grants[0]["volumes"][0]["claim"], "data");
    host.start();
    host.holds_nothing();
}

#[test]
fn a_mount_is_taken_back_if_its_engine_has_died_before_the_answer() {
    let host = host_with_claim(&[SHORT_GRACE]);
    let address = SocketAddrUnix::new(host.scratch("plugins/nodeplug.sock")).unwrap();
    let mut stream = UnixStream::from(socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap());
    let for_engine = stream.try_clone().unwrap();
    // Another process makes the connection and ends. We keep it open, so the daemon goes on with the request.
    let mut engine = command("true", &[]);
    // SAFETY: The closure makes one system call, and allocates nothing.
    unsafe { engine.pre_exec(move || Ok(connect(&for_engine, &address)?)) };
    Run::of(&mut engine).succeeds();
    let body = json!({ "Name": "data", "ID": "a" }).to_string();
    write!(stream, "POST /VolumeDriver.Mount HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len())
        .unwrap();
    assert_mentions(io::read_to_string(stream).unwrap(), &["Mountpoint"]);
    host.holds_nothing();
}

#[test]
fn a_reboot_ends_every_mount_and_keeps_the_aliases() {
    let mut host = host_with_claim(&[]);
    host.docker().create("alias", json!({ "claim": "data" })).unwrap();
    host.podman().mount("alias", "the same for all");
    host.daemon = None;
    let reboot = "UPDATE grants SET record = json_set(record, '$.boot', 'earlier');
        UPDATE engine_volumes SET record = json_set(record, '$.mounted.boot', 'earlier')";
    rusqlite::Connection::open(host.scratch("state/nodeplug.db")).unwrap().execute_batch(reboot).unwrap();
    host.start();
    host.holds_nothing();
    assert_eq!(host.podman().mount("alias", "the same for all"), host.scratch("disks/disk"));
}

#[test]
fn a_restored_backup_has_its_aliases_and_the_mounts_of_now() {
    let host = host_with_claim(&[]);
    let backup = host.scratch("backup").display().to_string();
    host.docker().create("alias", json!({ "claim": "data" })).unwrap();
    host.docker().mount("alias", "a");
    host.text(&["backup", &backup]);
    host.docker().call("Unmount", "alias", "a").unwrap();
    host.docker().call("Remove", "alias", "").unwrap();
    host.docker().mount("data", "a");
    host.text(&["restore", &backup]);
    assert_eq!(host.docker().names(), ["alias", "data"]);
    assert_eq!(host.get("grants")[0]["state"], "Ready");
    host.docker().call("Unmount", "data", "a").unwrap();
    host.holds_nothing();
}

#[test]
fn a_slow_volume_delays_no_other() {
    let (host, driver) = host_with_driver();
    host.apply(&(host.volume("disk", "1Gi", "") + &claim("quick", "1Gi", ""))).succeeds();
    host.docker().create("slow", json!({ "class": "fast" })).unwrap();
    driver.upset("NodeStageVolume", Moment::Before, Fault::Hang);
    let docker = host.docker();
    let slow = std::thread::spawn(move || docker.call("Mount", "slow", "a"));
    driver.await_faults(1);
    assert_eq!(host.docker().names(), ["quick", "slow"]);
    host.docker().mount("quick", "b");
    host.docker().call("Unmount", "quick", "b").unwrap();

    // This driver only says that it mounts.
    driver.mend();
    refuses(slow.join().unwrap(), "cannot mount the pvc slow");
    host.holds_nothing();
    host.docker().call("Remove", "slow", "").unwrap();
}

#[test]
fn the_socket_is_put_back_and_never_taken_from_another_daemon() {
    let mut first = host_with_claim(&[]);
    let socket = first.scratch("plugins/nodeplug.sock");
    fs::remove_dir_all(first.scratch("plugins")).unwrap();
    until(|| socket.exists());
    let second = Host::running(&[&format!("--volume-driver-socket={}", socket.display())]);
    assert_mentions(
        second.text(&["status"]),
        &["the volume driver cannot listen on", "another process does"],
    );
    assert_eq!(first.docker().names(), ["data"]);

    drop(second);
    first.daemon().signal(Signal::TERM);
    first.daemon.as_mut().unwrap().exit_code();
    assert!(!socket.exists());
}
