//! Mounted volumes, when the mount, the driver or the file server goes away.

use std::ffi::CString;
use std::fs::{self};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use nodeplug::rpc::Code;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};
use rustix::process::Signal;
use serde_json::json;

use crate::machine::{DATA, acquire, is_clean, mounting_host};
use crate::support::*;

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
    assert_eq!(host.events("GrantRecovered").len(), 1);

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
    mount_bind(driver.storage(&host.bound("data")), &path).unwrap();
    let notice = host.cli(&["delete", "pvc", "data"]).stderr;
    let left = driver.volumes().len();
    unmount(&path, UnmountFlags::DETACH).unwrap();
    assert!(notice.contains("it is still mounted at") && left == 1, "{notice}");
    eventually(|| driver.volumes(), Vec::is_empty);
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

/// A file system whose server never answers.
struct DeadServer(PathBuf, Option<fs::File>);

impl DeadServer {
    fn at(dir: &Path) -> Self {
        let device = fs::File::options().read(true).write(true).open("/dev/fuse").unwrap();
        let options =
            CString::new(format!("fd={},rootmode=40000,user_id=0,group_id=0", device.as_raw_fd())).unwrap();
        mount("dead", dir, "fuse", MountFlags::empty(), &*options).unwrap();
        Self(dir.to_owned(), Some(device))
    }
}

impl Drop for DeadServer {
    fn drop(&mut self) {
        self.1 = None;
        unmount(&self.0, UnmountFlags::DETACH).unwrap();
    }
}

#[test]
fn a_dead_file_server_hangs_no_query_no_release_no_stop_and_no_start() {
    let (mut host, _driver) = mounting_host(&[], Traits::default());
    host.apply(&(host.volume("disk", "1Gi", "") + &claim("own", "1Gi", ""))).succeeds();
    let paths = [acquire(&host, "db", &[DATA]), acquire(&host, "local", &["--volume=own:/data"])];
    let _dead = paths.map(|path| DeadServer::at(&path));
    for _ in 0..2 {
        let mut client = host.spawn(&["acquire", "late", "--volume=own:/data"]);
        host.grant_is("late", "Preparing");
        host.text(&["wait", "db", "local"]);
        [&["get", "pvc"][..], &["status"], &["release", "late"]]
            .into_iter()
            .for_each(|it| drop(host.text(it)));
        assert_eq!(client.exit_code(), Some(1));
        host.daemon().signal(Signal::TERM);
        assert_eq!(host.daemon.take().unwrap().exit_code(), Some(0));
        host.start();
    }
}
