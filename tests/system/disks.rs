//! Disks and drivers that go away from under their volumes.

use std::fs;
use std::os::unix::fs::symlink;

use crate::machine::{DATA, LoopDevice, SmallDisk, mounting_host, open_host};
use crate::support::*;

#[test]
fn no_grant_gets_the_bare_directory_under_an_unmounted_disk() {
    // The disk is seen as the volume is applied, or behind a link as it is first used.
    for path in ["disk/db", "link/db"] {
        let mut host = open_host();
        let disk = SmallDisk::at(host.scratch("disk"));
        symlink("disk", host.scratch("link")).unwrap();
        let volume =
            host.volume("big", "1Gi", &format!("hostPath: {{path: {}}}", host.scratch(path).display()));
        host.apply(&(volume.clone() + &claim("data", "1Gi", ""))).succeeds();
        (path == "link/db").then(|| host.text(&["acquire", "held", DATA]));

        drop(disk);
        host.apply(&volume).succeeds();
        host.start();
        let complaint = format!("its disk is not mounted at {}", host.scratch("disk").display());
        assert_mentions(host.text(&["status"]), &[&format!("pv big: {complaint}")]);
        host.cli(&["run", DATA, "--", "true"]).fails(1, &[&complaint]);
        assert!(host.get("grants").iter().all(|grant| grant["state"] != "Ready"));
        assert_eq!(fs::read_dir(host.scratch("disk")).unwrap().count(), 0);

        let disk = SmallDisk::at(host.scratch("disk"));
        host.text(&["acquire", "held", DATA, "--wait"]);
        drop(disk);
        host.grant_is("held", "Preparing");
        host.text(&["release", "held"]);
        host.apply(
            &volume.replace("metadata: {", "metadata: {annotations: {nodeplug.local/disk-mount-point: /}, "),
        )
        .succeeds();
        host.text(&["run", DATA, "--", "true"]);
    }
}

#[test]
fn status_names_a_stopped_driver_while_it_has_volumes_mounted() {
    let (host, mut driver) = mounting_host(&[], Traits::default());
    host.text(&["acquire", "db", DATA]);
    driver.kill();
    eventually(|| host.text(&["status"]), |status| status.contains("is mounted and cannot be released"));
    driver.start();
    eventually(|| host.text(&["status"]), |status| status.contains("Nothing needs attention"));
    host.text(&["release", "db"]);
}

#[test]
fn a_disk_is_not_both_a_device_and_a_block_volume() {
    let host = open_host();
    let disk = LoopDevice::new(&host, "raw");
    let _share = host.spawn(&["share", GPU, &disk.file]);
    let source = format!("hostPath: {{path: {}}}, volumeMode: Block", disk.file);
    host.apply(&(host.volume("raw", "1Gi", &source) + &claim("data", "1Gi", "volumeMode: Block"))).succeeds();
    host.text(&["acquire", "device", &gpus(1), "--wait"]);
    host.cli(&["acquire", "volume", DATA]).fails(1, &["is held by the grant device"]);
    host.text(&["release", "device"]);
    host.text(&["acquire", "volume", DATA, "--fs-group=999"]);
    let node = &host.edits("volume")["deviceNodes"][0];
    assert!(node["gid"] == 999 && node["fileMode"] == 0o660, "{node}");
    host.cli(&["acquire", "device", &gpus(1)]).fails(1, &["held by volume"]);
}

#[test]
fn status_names_a_full_disk_under_a_volume_that_is_held() {
    let host = open_host();
    let disk = SmallDisk::at(host.scratch("disks/disk"));
    host.apply(&(host.volume("disk", "1Gi", "") + &claim("data", "1Gi", ""))).succeeds();
    host.text(&["acquire", "db", DATA]);
    disk.fill();
    assert_mentions(host.text(&["status"]), &[&format!("the disk of {} is full", disk.0.display())]);
}

#[test]
fn a_bind_mount_leads_no_second_grant_into_a_directory_for_one() {
    let host = open_host();
    let _disk = SmallDisk::at(host.scratch("disks/whole"));
    let [inside, bound] = ["disks/whole/part", "disks/part"].map(|dir| host.scratch(dir));
    for dir in [&inside, &bound] {
        fs::create_dir(dir).unwrap();
    }
    rustix::mount::mount_bind(inside, &bound).unwrap();
    let _bound = SmallDisk(bound);
    for name in ["whole", "part"] {
        let modes = "accessModes: [ReadWriteOncePod]";
        host.apply(
            &(host.volume(name, "1Gi", modes) + &claim(name, "1Gi", &format!("{modes}, volumeName: {name}"))),
        )
        .succeeds();
    }
    host.text(&["acquire", "first", "--volume=whole:/data"]);
    host.cli(&["acquire", "second", "--volume=part:/data"]).fails(1, &["the grant first has"]);
}
