//! A daemon that runs out of descriptors takes that for nothing else, and recovers by itself.

use std::fs;

use nodeplug::rpc::protos::device_plugin::{CdiDevice, ContainerAllocateResponse};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};

use crate::support::*;

/// Until the closure that it returns is called, the daemon can open only `spare` more.
fn starve(host: &Host, spare: usize) -> impl FnOnce() + use<> {
    let pid = host.daemon().pid();
    let is_free = |number: &u64| fs::symlink_metadata(format!("/proc/{pid}/fd/{number}")).is_err();
    // With none to spare, one that it closes must not help. The lowest are its standard streams and its locks.
    let current = if spare == 0 { Some(7) } else { (0..).filter(is_free).nth(spare) };
    let (pid, maximum) = (Pid::from_raw(pid as i32), rustix::process::getrlimit(Resource::Nofile).maximum);
    let usual = prlimit(pid, Resource::Nofile, Rlimit { current, maximum }).unwrap();
    move || _ = prlimit(pid, Resource::Nofile, usual).unwrap()
}

/// So that the next event needs a new one.
fn end_filter_process(host: &Host) {
    let tasks = fs::read_dir(format!("/proc/{}/task", host.daemon().pid())).unwrap().flatten();
    let is_filter =
        |task: &fs::DirEntry| fs::read(task.path().join("comm")).is_ok_and(|name| name == b"hook-filter\n");
    let children = tasks.filter(is_filter).map(|task| task.path().join("children")).next().unwrap();
    let pid = eventually(|| fs::read_to_string(&children).unwrap(), |pids| !pids.is_empty());
    kill_process(Pid::from_raw(pid.trim().parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    until(|| has_ended(&pid));
}

fn write_vendor_spec(host: &Host, value: usize) {
    let spec = format!("{{kind: v.com/gpu, devices: [{{name: a, containerEdits: {{env: [A={value}]}}}}]}}");
    fs::create_dir_all(host.scratch("vendor")).unwrap();
    fs::write(host.scratch("vendor/draft"), spec).unwrap();
    fs::rename(host.scratch("vendor/draft"), host.scratch("vendor/gpu.yaml")).unwrap();
}

#[test]
fn grants_plugins_and_events_outlast_it_with_any_number_to_spare() {
    let host = Host::running(&[QUICK_RETRIES, "--trace", "--probe-period=20ms"]);
    write_vendor_spec(&host, 99);
    let cdi_devices = vec![CdiDevice { name: "v.com/gpu=a".into(), ..Default::default() }];
    let reply = ContainerAllocateResponse { cdi_devices, ..Default::default() };
    let plugin = host.plug("gpu", Fake::device(GPU, &["a", "b"]).allocating(reply));
    host.acquire("job", 1);
    host.add_hook("watch", &on_events("DeviceHealthChanged", "jqFilter: .device"), "");

    // A probe needs no new descriptor, and comes as often as a pass.
    let probe = format!("status=UNIMPLEMENTED socket={}", host.registry("gpu").display());
    let passes = || host.daemon().output().matches(&probe).count();

    for spare in 0..6 {
        end_filter_process(&host);
        let relieve = starve(&host, spare);
        write_vendor_spec(&host, spare);
        let socket = host.registry(format!("new{spare}"));
        let newcomer = Fake::device("example.com/new", &["a"]).at(&socket);
        plugin.offer(&["a", if spare % 2 == 0 { "b!" } else { "b" }]);
        let before = passes();
        eventually(passes, |now| *now >= before + 10);
        relieve();

        assert!(spare > 0 || host.events("GrantFailed").is_empty());
        host.serves(&socket);
        assert_eq!(newcomer.verdicts().last(), Some(&Ok(())));
        eventually(|| host.edits("job")["env"].clone(), |env| env[0] == format!("A={spare}"));
        assert_eq!(ids(&host.grant_is("job", "Ready")), ["a"]);
        eventually(|| host.runs("watch", 1).concat().len(), |contexts| *contexts > spare);
    }
    assert!(host.events("PluginDeregistered").iter().all(|event| event["name"] != GPU));
    assert_mentions(host.daemon().output(), &["Too many open files"]);
    assert!(!host.daemon().output().contains("mend it"));
}

#[test]
fn a_wipe_that_leaves_a_process_behind_does_not_free_its_device() {
    let (host, _plugin) = Host::with_gpus(&["--hook-retry-delay=1h"], &["a"]);
    let action = "await starved; sleep 600 >/dev/null 2>&1 & echo $! >child";
    host.add_hook("wipe", &on_events("GrantReleased", "blocking: true"), action);
    host.acquire("job", 1);
    host.cli(&["release", "job"]);
    host.runs("wipe", 1);

    let relieve = starve(&host, 0);
    host.touch("starved");
    let child = host.await_lines("child", 1).remove(0);
    until(|| has_ended(&child));
    host.daemon().says("may have left a process behind");
    relieve();
    host.cli(&["acquire", "next", &gpus(1)]).fails(1, &["waiting for the hook wipe"]);
}

#[test]
fn an_acquire_says_what_is_short_and_reserves_nothing() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    let control = host.control();
    control.release("none").unwrap();
    let relieve = starve(&host, 0);
    assert_mentions(control.acquire("job", 1, PATIENCE).unwrap_err(), &["limit on open files"]);
    let mut waiting = host.spawn(&["acquire", "next", &gpus(1), "--wait"]);
    host.daemon().says("cannot accept a connection");
    relieve();
    assert_eq!((waiting.exit_code(), host.get("grants").len()), (Some(0), 1));
}
