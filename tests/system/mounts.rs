//! CSI volumes that are really mounted.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use nodeplug::rpc::Code;
use nodeplug::rpc::protos::csi::{
    CONTROLLER_UNPUBLISH_VOLUME, Mode, NODE_EXPAND_VOLUME, NODE_PUBLISH_VOLUME, NODE_STAGE_VOLUME,
};
use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use serde_json::json;

use crate::machine::{DATA, FAST, acquire, is_clean, mounting_host};
use crate::support::*;

fn csi_driver(spec: &str) -> String {
    format!(
        "{{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {{name: {DRIVER}}}, spec: {{{spec}}}}}\n---\n"
    )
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
        json!([{"path": "/a", "hostPath": device, "permissions": "r", "fileMode": 0o600, "gid": 0}])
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
fn a_group_is_not_given_what_is_mounted_inside_a_volume() {
    let (host, _driver) = mounting_host(&[], Traits::default());
    let [disk, inner, outside] = ["disk", "disk/inner", "outside"].map(|name| host.scratch(name));
    [&inner, &outside].into_iter().for_each(|dir| fs::create_dir_all(dir).unwrap());
    host.apply(
        &(host.volume("disk", "1Gi", &format!("local: {{path: {}}}", disk.display()))
            + &claim("own", "1Gi", "")),
    )
    .succeeds();
    mount_bind(&outside, &inner).unwrap();
    let acquired = host.cli(&["acquire", "db", "--volume=own:/data", "--fs-group=4242"]);
    unmount(&inner, UnmountFlags::DETACH).unwrap();
    acquired.succeeds();
    assert_eq!([disk, outside].map(|dir| fs::metadata(dir).unwrap().gid()), [4242, 0]);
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
fn a_growth_that_only_the_node_makes_counts_once_it_is_made() {
    let (host, driver) = mounting_host(&[], Traits { controller: vec![1, 2], ..Traits::default() });
    acquire(&host, "db", &[DATA]);
    driver.upset("NodeExpandVolume", Moment::Before, Fault::Fail(Code::OUT_OF_RANGE));
    host.apply(&claim("data", "100Ti", FAST)).succeeds();
    host.claim_says("data", "cannot grow it to 100Ti yet");
    host.apply(&claim("data", "2Gi", FAST)).succeeds();
    eventually(
        || driver.requests(&NODE_EXPAND_VOLUME).pop().unwrap(),
        |it| it.capacity_range.required_bytes == 2 << 30,
    );
    driver.mend();
    eventually(|| host.object("pvc", "data"), |claim| claim["status"]["capacity"]["storage"] == "2Gi");
    assert_eq!(driver.volumes()[0].node_bytes, 2 << 30);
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
    driver.calls();
    host.cli(&["acquire", "db", DATA, "--fs-group=4242", "--wait"])
        .fails(1, &["no file system type", "fsGroupPolicy: File", "--default-fstype"]);
    assert_eq!(driver.calls(), "");
    host.apply(&csi_driver("fsGroupPolicy: None")).succeeds();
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

#[test]
fn a_file_that_cannot_go_to_the_group_keeps_no_other_from_it() {
    let (host, driver) = mounting_host(&[&format!("--default-fstype={DRIVER}=ext4")], Traits::default());
    let files = ["a", "b", "c"].map(|name| driver.storage(&host.bound("data")).join(name));
    files.iter().for_each(|file| fs::write(file, "").unwrap());
    let immutable = fs::File::open(&files[1]).unwrap();
    let flags = ioctl_getflags(&immutable).unwrap();
    ioctl_setflags(&immutable, flags | IFlags::IMMUTABLE).unwrap();
    let run = host.cli(&["run", DATA, "--fs-group=4242", "--", "true"]);
    ioctl_setflags(&immutable, flags).unwrap();
    assert_mentions(&run.stderr, &["cannot give ./b (Operation not permitted", "to group 4242"]);
    run.succeeds();
    assert_eq!(files.map(|file| fs::metadata(file).unwrap().gid()), [4242, 0, 4242]);
}
