//! CSI volumes that are really mounted.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use nodeplug::rpc::Code;
use nodeplug::rpc::protos::csi::{CONTROLLER_UNPUBLISH_VOLUME, Mode, NODE_PUBLISH_VOLUME, NODE_STAGE_VOLUME};
use rustix::process::Signal;
use serde_json::json;

use crate::machine::{DATA, FAST, host_path, is_clean, mounting_host};
use crate::support::*;

fn csi_driver(spec: &str) -> String {
    format!(
        "{{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {{name: {DRIVER}}}, spec: {{{spec}}}}}\n---\n"
    )
}

fn acquire(host: &Host, name: &str, flags: &[&str]) -> PathBuf {
    host_path(&host.json(&[&["acquire", name], flags].concat()))
}

#[test]
fn grants_share_the_staging_at_kubelets_paths() {
    let (mut host, driver) = mounting_host(&[], Traits::default());
    let secrets = "parameters: {csi.storage.k8s.io/secret-name: key, csi.storage.k8s.io/secret-namespace: default, fsType: xfs}";
    let objects = class("keyed", &format!("mountOptions: [noatime], {secrets}")) + &secret("key", "hunter2");
    host.apply(
        &(objects + &csi_driver("podInfoOnMount: true") + &claim("shared", "1Gi", "storageClassName: keyed")),
    )
    .succeeds();
    let volume = host.bound("shared")["metadata"]["name"].as_str().unwrap().to_owned();
    driver.calls();
    let writer = acquire(&host, "writer", &["--volume=shared:/data"]);
    fs::write(writer.join("file"), "text").unwrap();
    host.start();
    let reader = acquire(&host, "reader", &["--volume=shared:/data:ro", "--wait"]);
    assert_eq!(fs::read_to_string(reader.join("file")).unwrap(), "text");

    let (stage, publish) =
        (driver.requests(&NODE_STAGE_VOLUME).remove(0), driver.requests(&NODE_PUBLISH_VOLUME));
    let pod = |key| publish[1].volume_context[&format!("csi.storage.k8s.io/{key}")].as_str();
    assert_eq!(
        reader,
        host.root
            .join("pods")
            .join(pod("pod.uid"))
            .join("volumes/kubernetes.io~csi")
            .join(&volume)
            .join("mount")
    );
    let digest =
        Run::of(command("sh", &["-c", "printf $0 | sha256sum", &volume]).env("PATH", "/usr/bin")).succeeds();
    let staging =
        host.root.join("plugins/kubernetes.io/csi").join(DRIVER).join(&digest[..64]).join("globalmount");
    assert_eq!(Path::new(&stage.staging_target_path), staging);
    assert_mentions(fs::read_to_string(reader.with_file_name("vol_data.json")).unwrap(), &[&volume, DRIVER]);
    let mount = &stage.volume_capability.mount;
    assert_eq!(
        json!([
            mount.fs_type,
            mount.mount_flags,
            stage.secrets,
            stage.volume_context,
            publish[1].secrets["password"]
        ]),
        json!(["xfs", ["noatime"], {"password": "hunter2"}, {"share": "one"}, "hunter2"])
    );
    assert_eq!(
        (publish[0].readonly, publish[1].readonly, pod("pod.name"), pod("ephemeral")),
        (false, true, "reader", "false")
    );

    host.text(&["release", "writer"]);
    assert_eq!(driver.calls(), "ControllerPublish NodeStage NodePublish NodePublish NodeUnpublish");
    host.text(&["release", "reader"]);
    assert_eq!(driver.requests(&CONTROLLER_UNPUBLISH_VOLUME)[0].secrets["password"], "hunter2");
    assert_eq!(driver.calls(), "NodeUnpublish NodeUnstage ControllerUnpublish");
    is_clean(&host, &driver);
}

#[test]
fn a_driver_gets_only_the_calls_that_it_announces() {
    let (host, driver) =
        mounting_host(&[], Traits { node: vec![], controller: vec![1], ..Traits::default() });
    host.apply(&claim("raw", "1Gi", &format!("{FAST}, volumeMode: Block"))).succeeds();
    host.bound("raw");
    driver.calls();
    let device = acquire(&host, "db", &["--volume=raw:/a:ro", DATA]);
    assert!(device.starts_with(host.root.join("plugins/kubernetes.io/csi/volumeDevices/publish")));
    assert_eq!(
        host.edits("db")["deviceNodes"],
        json!([{"path": "/a", "hostPath": device, "permissions": "r"}])
    );
    let request = driver.requests(&NODE_PUBLISH_VOLUME).remove(0);
    assert_eq!(
        (request.volume_capability.access_mode.mode.unwrap(), request.volume_context.len()),
        (Mode::SINGLE_NODE_WRITER, 1)
    );
    assert_eq!(words(&host.text(&["get", "pvc", "data"]))[1][4], "-");
    host.text(&["release", "db"]);
    assert_eq!(driver.calls(), "NodePublish NodePublish NodeUnpublish NodeUnpublish");
    is_clean(&host, &driver);
}

#[test]
fn many_grants_never_have_two_calls_in_flight_for_one_volume() {
    let (host, driver) = mounting_host(&[], Traits::default());
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (0..10).for_each(|_| drop(host.text(&["run", DATA, "--", "true"]))));
        }
        for size in 2..20 {
            host.apply(&claim("data", &format!("{size}Gi"), FAST)).succeeds();
            host.get("pvc");
        }
    });
    host.text(&["run", DATA, "--", "true"]);
    is_clean(&host, &driver);
    assert_eq!((driver.overlaps(), driver.volumes()[0].bytes), (0, 19 << 30));
}

#[test]
fn a_volume_is_mounted_again_after_a_reboot_or_a_lost_mount() {
    let (mut host, driver) = mounting_host(&[], Traits::default());
    let file = acquire(&host, "db", &[DATA]).join("file");
    fs::write(&file, "text").unwrap();
    driver.calls();
    driver.lose_mounts();
    until(|| file.exists());
    host.text(&["wait", "db"]);
    assert_eq!(driver.calls(), "NodeUnpublish NodeStage NodePublish");
    assert_mentions(&host.events("GrantDegraded")[0]["error"], &["no longer mounted"]);

    host.daemon = None;
    driver.lose_mounts();
    driver.upset("NodePublishVolume", Moment::Before, Fault::Hang);
    let store = rusqlite::Connection::open(host.scratch("state/nodeplug.db")).unwrap();
    for table in ["grants", "mounts"] {
        store
            .execute(&format!("UPDATE {table} SET record = json_set(record, '$.boot', 'earlier')"), [])
            .unwrap();
    }
    host.start();
    driver.await_faults(1);
    assert_eq!((&host.grant_is("db", "Preparing")["name"], host.cdi_files()), (&json!("db"), 0));
    driver.mend();
    host.text(&["wait", "db"]);
    assert_eq!(
        (driver.calls(), fs::read_to_string(file).unwrap()),
        ("NodeUnpublish ControllerPublish NodeStage NodePublish".into(), "text".into())
    );
}

#[test]
fn a_container_that_may_have_missed_a_mount_does_not_start() {
    let (mut host, driver) = mounting_host(&[NO_PASSES], Traits::default());
    acquire(&host, "db", &[DATA]);
    let container = Process::spawn(&mut command("sleep", &["600"]), &host.scratch(""));
    fs::write(host.scratch("oci"), json!({"id": "c", "pid": container.pid()}).to_string()).unwrap();
    let start = |host: &Host, edits: &serde_json::Value| {
        let arguments: Vec<_> =
            edits["hooks"][0]["args"].as_array().unwrap().iter().map(|it| it.as_str().unwrap()).collect();
        Run::of(command(PROGRAM, &arguments[1..]).stdin(fs::File::open(host.scratch("oci")).unwrap()))
    };
    let earlier = host.edits("db");
    driver.lose_mounts();
    start(&host, &earlier).fails(1, &["no longer mounted"]);
    host.start();
    host.text(&["wait", "db"]);
    start(&host, &earlier).fails(1, &["has changed since the runtime read it"]);
    start(&host, &host.edits("db")).succeeds();
}

#[test]
fn a_volume_is_unmounted_where_it_was_mounted_and_never_deleted_under_a_mount() {
    let (mut host, driver) = mounting_host(&[], Traits::default());
    let path = acquire(&host, "db", &[DATA]);
    host.daemon = None;
    let moved = host.scratch("moved");
    fs::create_dir(&moved).unwrap();
    symlink(host.root.join("plugins_registry"), moved.join("plugins_registry")).unwrap();
    host.start_with(&[&format!("--root-dir={}", moved.display())]);
    eventually(|| host.cli(&["release", "db"]), |run| run.code == Some(0));
    is_clean(&host, &driver);

    // As a call that had timed out might.
    fs::create_dir_all(&path).unwrap();
    rustix::mount::mount_bind(driver.storage(&host.bound("data")), &path).unwrap();
    let notice = host.cli(&["delete", "pvc", "data"]).stderr;
    let left = driver.volumes().len();
    rustix::mount::unmount(&path, rustix::mount::UnmountFlags::DETACH).unwrap();
    assert!(notice.contains("it is still mounted at") && left == 1, "{notice}");
    eventually(|| driver.volumes(), Vec::is_empty);
}

#[test]
fn a_group_is_not_given_what_is_mounted_inside_a_volume() {
    let (host, _driver) = mounting_host(&[], Traits::default());
    let [disk, inner, outside] = ["disk", "disk/inner", "outside"].map(|name| host.scratch(name));
    [&inner, &outside].into_iter().for_each(|dir| fs::create_dir_all(dir).unwrap());
    host.apply(
        &(host.volume("disk", "1Gi", &format!("local: {{path: {}}}", disk.display()))
            + &claim("own", "1Gi", "")),
    )
    .succeeds();
    rustix::mount::mount_bind(&outside, &inner).unwrap();
    let acquired = host.cli(&["acquire", "db", "--volume=own:/data", "--fs-group=4242"]);
    rustix::mount::unmount(&inner, rustix::mount::UnmountFlags::DETACH).unwrap();
    acquired.succeeds();
    assert_eq!([disk, outside].map(|dir| fs::metadata(dir).unwrap().gid()), [4242, 0]);
}

#[test]
fn a_release_that_fails_frees_the_devices_stays_visible_and_is_retried() {
    let (host, mut driver) = mounting_host(&[], Traits::default());
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
    let path = acquire(&host, "db", &[DATA, &gpus(1)]);
    fs::write(path.join("file"), "text").unwrap();
    driver.upset("NodeUnpublishVolume", Moment::Before, Fault::Fail(Code::NOT_FOUND));
    host.cli(&["release", "db"]).fails(1, &["will be retried", "NodeUnpublishVolume failed"]);
    eventually(|| host.text(&["status"]), |status| status.contains("grant db: cannot unmount the pv"));
    host.acquire("other", 1);
    host.cli(&["delete", "pvc", "data"]).fails(1, &["in use by the grant db"]);

    driver.kill();
    host.cli(&["release", "db", "--abandon"]).fails(1, &["first unmount", path.to_str().unwrap()]);
    assert!(path.join("file").exists());
    driver.lose_mounts();
    fs::write(path.join("stray"), "").unwrap();
    host.text(&["release", "db", "--abandon"]);
    assert!(path.join("stray").exists() && driver.storage(&host.bound("data")).join("file").exists());
    host.daemon().says("in place: Directory not empty");
}

#[test]
fn a_driver_that_hangs_delays_no_query_no_device_and_no_stop() {
    let (mut host, driver) = mounting_host(&[ANY_PORT, "--max-pool-threads=2"], Traits::default());
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
    acquire(&host, "db", &[DATA]);
    eventually(|| host.text(&["get", "pvc"]), |table| words(table)[1][4] == "3.0Mi");
    host.measures(&[
        r#"kubelet_volume_stats_used_bytes{namespace="default",persistentvolumeclaim="data"} 3145728"#,
    ]);

    for method in ["NodeGetVolumeStats", "NodePublishVolume", "NodeUnpublishVolume"] {
        driver.upset(method, Moment::Before, Fault::Hang);
    }
    host.get("pvc");
    driver.await_faults(1);
    let _clients = ["a", "b", "c"].map(|name| host.spawn(&["acquire", name, DATA]));
    eventually(|| host.get("grants"), |grants| grants.len() == 4);
    host.acquire("job", 1);
    [&["get", "pvc"][..], &["get", "pv"], &["status"]].into_iter().for_each(|query| drop(host.text(query)));
    host.daemon().signal(Signal::TERM);
    assert_eq!(host.daemon.take().unwrap().exit_code(), Some(0));
}

#[test]
fn a_volume_grows_on_the_node_once_it_is_mounted_and_offline_once_it_is_not() {
    let (host, driver) = mounting_host(
        &["--initial-backoff=1h", "--max-backoff=1h"],
        Traits { expansion: 2, ..Traits::default() },
    );
    acquire(&host, "db", &[DATA]);
    host.apply(&claim("data", "2Gi", FAST)).succeeds();
    host.claim_says("data", "expands no volume that is in use");
    host.text(&["release", "db"]);
    host.claim_says("data", "it grows to 2Gi once it is mounted for writing");
    driver.calls();
    acquire(&host, "db", &[DATA]);
    assert_eq!(driver.volumes()[0].node_bytes, 2 << 30);
    eventually(|| host.object("pvc", "data"), |claim| claim["status"]["capacity"]["storage"] == "2Gi");
    assert_eq!(driver.calls(), "ControllerPublish NodeStage NodePublish NodeExpand");
}

#[test]
fn a_driver_has_no_more_volumes_than_it_allows() {
    let (host, _driver) = mounting_host(&[], Traits { max_volumes: 1, ..Traits::default() });
    host.apply(&claim("more", "1Gi", FAST)).succeeds();
    for name in ["a", "b"] {
        acquire(&host, name, &[DATA]);
    }
    host.cli(&["acquire", "c", "--volume=more:/data"])
        .fails(1, &["as many volumes on this machine as it allows"]);
}

#[test]
fn the_files_go_to_the_group_by_the_driver_or_by_its_policy() {
    let (host, driver) = mounting_host(&[], Traits::default());
    let (storage, outside) = (driver.storage(&host.bound("data")), host.scratch("outside"));
    fs::create_dir(storage.join("dir")).unwrap();
    [&outside, &storage.join("dir/program")].into_iter().for_each(|file| fs::write(file, "").unwrap());
    fs::set_permissions(storage.join("dir/program"), Permissions::from_mode(0o6705)).unwrap();
    symlink(&outside, storage.join("link")).unwrap();
    let run = |host: &Host| host.cli(&["run", DATA, "--fs-group=4242", "--", "true"]).stderr;
    assert_mentions(run(&host), &["it keeps its group", "fsGroupPolicy: File"]);
    host.apply(&csi_driver("fsGroupPolicy: File")).succeeds();
    assert_eq!(run(&host), "");
    let state = |path: PathBuf| fs::metadata(path).map(|it| (it.gid(), it.mode() & 0o7070)).unwrap();
    assert_eq!(
        ["", "dir", "dir/program"].map(|name| state(storage.join(name))),
        [(4242, 0o2070), (4242, 0o2070), (4242, 0o060)]
    );
    assert_eq!(state(outside).0, 0);

    let (host, driver) = mounting_host(&[], Traits { node: vec![1, 6], ..Traits::default() });
    assert_eq!(run(&host), "");
    assert_eq!(driver.requests(&NODE_STAGE_VOLUME)[0].volume_capability.mount.volume_mount_group, "4242");
    assert_eq!(state(driver.storage(&host.bound("data"))).0, 0);
}
