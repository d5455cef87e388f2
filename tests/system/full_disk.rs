//! A full disk under the store, the CDI specs, the hooks' files or the volumes' paths.

use std::fs;

use crate::machine::SmallDisk;
use crate::support::*;

fn host_with_small(dir: &str) -> (Host, SmallDisk) {
    let mut host = Host::stopped(&[QUICK_RETRIES]);
    let disk = SmallDisk::at(host.scratch(dir));
    host.start();
    (host, disk)
}

#[test]
fn a_full_disk_refuses_a_grant_and_reserves_nothing() {
    for dir in ["state", "cdi"] {
        let (host, disk) = host_with_small(dir);
        let _plugin = host.plug("gpu", Fake::device(GPU, &["a", "b"]));
        host.acquire("first", 1);

        let filler = disk.fill();
        host.cli(&["acquire", "second", &gpus(1)])
            .fails(1, &[host.scratch(dir).to_str().unwrap(), "free some space"]);
        assert_eq!((host.get("grants").len(), &host.get("devices")[0]["free"]), (1, &1.into()));
        assert_eq!(host.acquire("first", 1), ["a"]);
        assert_mentions(
            host.text(&["status"]),
            &[&format!("the disk of {} is full", host.scratch(dir).display())],
        );

        fs::remove_file(filler).unwrap();
        assert_mentions(host.text(&["status"]), &["Nothing needs attention"]);
        assert_eq!(host.acquire("second", 1), ["b"]);
    }
}

#[test]
fn a_device_whose_wipe_has_no_room_to_start_stays_held() {
    let (host, disk) = host_with_small("run/hook-runs");
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
    host.add_hook("wipe", &on_events("GrantReleased", "blocking: true"), "");
    host.acquire("job", 1);

    let filler = disk.fill();
    host.cli(&["release", "job"]);
    host.hook("wipe", |hook| hook["error"].as_str().is_some_and(|error| error.contains("No space left")));
    host.cli(&["acquire", "next", &gpus(1)]).fails(1, &["waiting for the hook wipe"]);
    fs::remove_file(filler).unwrap();
    host.holds_nothing();
    assert_eq!(host.runs("wipe", 1).len(), 1);
}

#[test]
fn a_volume_whose_paths_have_no_room_is_waited_for() {
    let (host, disk) = host_with_small("root");
    let driver = host.plug_driver(Traits::default());
    host.apply(&(class("fast", "") + &claim("data", "1Gi", "storageClassName: fast"))).succeeds();
    host.bound("data");

    let filler = disk.fill();
    let _waiting = host.spawn(&["acquire", "db", "--volume=data:/data", "--wait"]);
    host.daemon().says("free some space");
    assert!(!driver.calls().contains("NodeStage"));
    fs::remove_file(filler).unwrap();
    until(|| driver.calls().contains("NodeStage"));
}
