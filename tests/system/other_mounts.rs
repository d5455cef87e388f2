//! Volumes that someone has also mounted elsewhere.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::machine::{DATA, acquire, is_clean, mounting_host};
use crate::support::*;

/// It lasts until it is dropped.
struct BindMount(PathBuf);

impl BindMount {
    fn new(source: &Path, target: PathBuf) -> Self {
        fs::create_dir_all(&target).unwrap();
        mount_bind(source, &target).unwrap();
        Self(target)
    }
}

impl Drop for BindMount {
    fn drop(&mut self) {
        unmount(&self.0, UnmountFlags::DETACH).unwrap();
    }
}

/// A process that has `source` mounted in a namespace of its own, with no hook run for it.
fn container_with(host: &Host, source: &Path) -> Process {
    let inside = host.scratch("inside");
    fs::create_dir_all(&inside).unwrap();
    let script = r#"mount --bind "$0" "$1" && echo mounted && exec sleep 600"#;
    let mut command = command("unshare", &["--mount", "--propagation=slave", "sh", "-c", script]);
    let container =
        Process::spawn(command.args([source, &inside]).env("PATH", "/usr/bin:/bin"), &host.scratch(""));
    container.says("mounted");
    container
}

#[test]
fn a_volume_stays_while_any_part_of_it_is_mounted_elsewhere() {
    let without_staging = Traits { node: vec![], ..Traits::default() };
    for (traits, part) in [(Traits::default(), ""), (Traits::default(), "dir"), (without_staging, "")] {
        let (mut host, driver) = mounting_host(&[], traits);
        let source = acquire(&host, "first", &[DATA]).join(part);
        fs::create_dir_all(&source).unwrap();
        let elsewhere = BindMount::new(&source, host.scratch("backup"));
        acquire(&host, "second", &[DATA]);
        host.text(&["release", "first"]);
        host.start();
        driver.calls();
        host.cli(&["release", "second"]).fails(1, &["also mounted at", "backup"]);
        host.cli(&["release", "second", "--abandon"]).fails(1, &["also mounted at"]);
        host.cli(&["delete", "pvc", "data"]).fails(1, &["in use by the grant second"]);
        assert_eq!(driver.calls(), "");
        drop(elsewhere);
        is_clean(&host, &driver);
    }
}

#[test]
fn a_mount_that_came_before_the_volume_does_not_hold_it() {
    let (host, driver) = mounting_host(&[], Traits::default());
    let storage = driver.storage(&host.bound("data"));
    let _drivers_own = (BindMount::new(&storage, host.scratch("share")), container_with(&host, &storage));
    acquire(&host, "db", &[DATA]);
    host.text(&["release", "db"]);
    is_clean(&host, &driver);
}

#[test]
fn a_volume_stays_while_a_container_has_it_that_ran_no_hook() {
    let (host, driver) = mounting_host(&[], Traits::default());
    let container = container_with(&host, &acquire(&host, "db", &[DATA]));
    host.cli(&["release", "db"]).fails(1, &[&format!("the container of process {}", container.pid())]);
    assert!(driver.volumes()[0].staged.is_some());
    drop(container);
    is_clean(&host, &driver);
}

#[test]
fn the_container_of_another_volume_with_the_same_data_does_not_hold_it() {
    let (host, driver) = mounting_host(&[], Traits::default());
    let storage = driver.storage(&host.bound("data"));
    driver.set_volume("twin", 1 << 30);
    let twins_storage = storage.with_file_name("twin");
    fs::remove_dir(&twins_storage).and_then(|()| symlink(&storage, &twins_storage)).unwrap();
    let twin = host.volume("twin", "1Gi", &format!("csi: {{driver: {DRIVER}, volumeHandle: twin}}"));
    host.apply(&(twin + &claim("twin", "1Gi", "volumeName: twin, storageClassName: ''"))).succeeds();

    acquire(&host, "db", &[DATA]);
    let _container = container_with(&host, &acquire(&host, "other", &["--volume=twin:/data"]));
    host.text(&["release", "db"]);
    host.cli(&["release", "other"]).fails(1, &["the container of process"]);
}
