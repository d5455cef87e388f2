//! Volumes that someone has also mounted elsewhere.

use std::fs;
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
        host.cli(&["delete", "pvc", "data"]).fails(1, &["in use by the grant second"]);
        assert_eq!(driver.calls(), "");
        drop(elsewhere);
        is_clean(&host, &driver);
    }
}

#[test]
fn a_mount_that_came_before_the_volume_does_not_hold_it() {
    let (host, driver) = mounting_host(&[], Traits::default());
    let _drivers_own = BindMount::new(&driver.storage(&host.bound("data")), host.scratch("share"));
    acquire(&host, "db", &[DATA]);
    host.text(&["release", "db"]);
    is_clean(&host, &driver);
}

#[test]
fn a_volume_stays_while_a_container_has_it_that_ran_no_hook() {
    let (host, driver) = mounting_host(&[], Traits::default());
    let inside = host.scratch("inside").display().to_string();
    fs::create_dir(&inside).unwrap();
    let path = acquire(&host, "db", &[&format!("--volume=data:{inside}")]);
    let script = r#"mount --bind "$0" "$1" && echo mounted && exec sleep 600"#;
    let mut command = command("unshare", &["--mount", "sh", "-c", script, path.to_str().unwrap(), &inside]);
    let container = Process::spawn(command.env("PATH", "/usr/bin:/bin"), &host.scratch(""));
    container.says("mounted");
    host.cli(&["release", "db"]).fails(1, &[&format!("the container of process {}", container.pid())]);
    assert!(driver.volumes()[0].staged.is_some());
    drop(container);
    is_clean(&host, &driver);
}
