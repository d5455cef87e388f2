//! Hosts that other users can reach, and hosts with a driver that mounts.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use serde_json::Value;

use crate::support::*;

/// The user and group that Linux calls nobody.
pub const NOBODY: u32 = 65_534;
pub const FAST: &str = "storageClassName: fast";
pub const DATA: &str = "--volume=data:/data";

/// Its control group is `NOBODY`, and its program is a copy, since only root may be able to reach the build's.
pub fn open_host() -> Host {
    open_host_with(&[])
}

pub fn open_host_with(flags: &[&str]) -> Host {
    require_root();
    let mut host = Host::stopped(&[&[&*format!("--control-group={NOBODY}")], flags].concat());
    fs::set_permissions(host.scratch(""), Permissions::from_mode(0o755)).unwrap();
    fs::set_permissions(host.scratch("nodeplug.flags"), Permissions::from_mode(0o644)).unwrap();
    // A file that this process had written could still be open in a child of another test, and so not run.
    Run::of(Command::new("install").arg(&host.program).arg(host.scratch("nodeplug"))).succeeds();
    host.program = host.scratch("nodeplug");
    host.start();
    host
}

/// It has the class `fast`, and the bound claim `data`. The kernel escapes the space in its root's name.
pub fn mounting_host(flags: &[&str], traits: Traits) -> (Host, Driver) {
    require_root();
    let mut host = Host::with_root("the root", flags);
    host.start();
    let driver = host.plug_driver(Traits { mounts: true, ..traits });
    host.apply(&(class("fast", "allowVolumeExpansion: true") + &claim("data", "1Gi", FAST))).succeeds();
    host.bound("data");
    (host, driver)
}

/// Of the grant's first volume.
pub fn host_path(grant: &Value) -> PathBuf {
    grant["volumes"][0]["hostPath"].as_str().unwrap().into()
}

/// Waits until there is no grant, and checks that no volume has left anything behind.
#[track_caller]
pub fn is_clean(host: &Host, driver: &Driver) {
    host.holds_nothing();
    driver.await_idle();
    assert_eq!(mounts_under(&host.root), [""; 0]);
    let places = [
        "pods",
        &format!("plugins/kubernetes.io/csi/{DRIVER}"),
        "plugins/kubernetes.io/csi/volumeDevices/publish",
    ];
    let left: Vec<_> = places.iter().flat_map(|dir| fs::read_dir(host.root.join(dir))).flatten().collect();
    assert!(left.is_empty(), "{left:?}");
}

fn require_root() {
    assert!(rustix::process::geteuid().is_root(), "this test needs root; run `packaging/dev test-system`");
}

/// Returns the path of its first volume.
pub fn acquire(host: &Host, name: &str, flags: &[&str]) -> PathBuf {
    host_path(&host.json(&[&["acquire", name], flags].concat()))
}

/// A command of a user in the control group of an open host.
pub fn as_member(host: &Host, uid: u32, arguments: &[&str]) -> Command {
    let mut command = host.command(arguments);
    command.uid(uid).gid(NOBODY).current_dir("/");
    command
}

/// A file system of 1 MiB, until it is dropped.
pub struct SmallDisk(pub PathBuf);

impl SmallDisk {
    pub fn at(dir: PathBuf) -> Self {
        fs::create_dir_all(&dir).unwrap();
        mount("tmpfs", &dir, "tmpfs", MountFlags::empty(), c"size=1m,mode=755").unwrap();
        Self(dir)
    }

    /// Returns the file that fills it.
    pub fn fill(&self) -> PathBuf {
        let filler = self.0.join("filler");
        assert_eq!(fs::write(&filler, vec![0; 2 << 20]).unwrap_err().kind(), std::io::ErrorKind::StorageFull);
        filler
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = unmount(&self.0, UnmountFlags::DETACH);
    }
}

/// A block device with a file in the scratch directory that every user may open.
pub struct LoopDevice {
    pub file: String,
    device: String,
}

impl LoopDevice {
    pub fn new(host: &Host, name: &str) -> Self {
        let (image, file) = (host.scratch(&format!("{name}.img")), host.scratch(name));
        fs::write(&image, vec![0; 1 << 20]).unwrap();
        let device = Run::of(Command::new("losetup").args(["--find", "--show"]).arg(image))
            .succeeds()
            .trim()
            .to_owned();
        mknodat(CWD, &file, FileType::BlockDevice, Mode::empty(), fs::metadata(&device).unwrap().rdev())
            .unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o666)).unwrap();
        Self { file: file.display().to_string(), device }
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        Run::of(Command::new("losetup").args(["--detach", &self.device]));
    }
}
