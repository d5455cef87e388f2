//! Jumps of the wall clock, made for the daemon alone by libfaketime, and the precision of its timers.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;

use crate::cluster::plane::Plane;
use crate::support::*;

fn start_with_own_clock(host: &mut Host) {
    set_clock(host, "+0");
    let mut serve = host.command(&["serve"]);
    serve.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1");
    serve.env("FAKETIME_TIMESTAMP_FILE", host.scratch("clock"));
    serve.envs(["FAKETIME_NO_CACHE", "FAKETIME_DONT_FAKE_MONOTONIC", "NO_FAKE_STAT"].map(|name| (name, "1")));
    host.daemon = Some(Process::spawn(&mut serve, &host.scratch("")));
    host.text(&["wait"]);
}

fn set_clock(host: &Host, offset: &str) {
    fs::write(host.scratch("clock.new"), offset).unwrap();
    fs::rename(host.scratch("clock.new"), host.scratch("clock")).unwrap();
}

fn time(text: &Value) -> jiff::Timestamp {
    text.as_str().unwrap().parse().unwrap()
}

#[test]
fn plugins_grants_deadlines_and_schedules_come_through_jumps() {
    let mut host = Host::stopped(&["--probe-period=50ms", "--allocate-timeout=3s"]);
    start_with_own_clock(&mut host);
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a", "b"]));
    let hung = host.plug("hung", Fake::device("example.com/hung", &["a"]).hanging("Allocate"));
    drop(host.plug("gone", Fake::device("example.com/gone", &["a"])));
    host.acquire("job", 1);
    host.add_hook("period", "schedule: [{crontab: '@every 1s'}]", "");
    host.add_hook("calendar", "schedule: [{crontab: '* * * * * *'}]", "");

    for (round, (offset, hours)) in
        [("+2h", 2), ("+0", 0), ("+3650d", 87_600), ("-365d", -8760)].into_iter().enumerate()
    {
        let mut caller = host.spawn(&["acquire", "stuck", "--device=example.com/hung=1"]);
        hung.await_calls("Allocate", round + 1);
        set_clock(&host, offset);
        assert_eq!(caller.exit_code(), Some(1));
        caller.says("no answer within 3s");
        for hook in ["period", "calendar"] {
            host.runs(hook, host.lines(&format!("{hook}.runs")).len() + 2);
        }
        assert_eq!(host.acquire("other", 1), ["b"]);
        host.text(&["release", "other"]);
        let lead =
            time(&host.events("GrantReleased").pop().unwrap()["time"]).duration_since(jiff::Timestamp::now());
        assert_eq!((lead.as_secs_f64() / 3600.0).round(), f64::from(hours), "is libfaketime installed?");
    }
    assert_eq!(ids(&host.grant_is("job", "Ready")), ["a"]);
    assert_eq!(
        (
            host.events("PluginUnavailable").iter().filter(|it| it["name"] == GPU).count(),
            host.get("devices").len()
        ),
        (0, 3)
    );
}

#[test]
fn the_latest_default_class_wins_after_the_clock_is_set_back() {
    let mut host = Host::stopped(&[]);
    start_with_own_clock(&mut host);
    let default = "metadata: {annotations: {storageclass.kubernetes.io/is-default-class: 'true'}, ";
    for (name, offset) in [("a", "+365d"), ("b", "+0")] {
        set_clock(&host, offset);
        host.apply(&class(name, "").replace("metadata: {", default)).succeeds();
    }
    host.apply(&claim("data", "1Gi", "")).succeeds();
    assert_eq!(host.object("pvc", "data")["spec"]["storageClassName"], "b");
}

#[test]
fn each_heartbeat_is_later_than_the_last_though_the_clock_is_set_back() {
    const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/n1";
    let plane = Plane::start();
    let [kubeconfig, name] = plane.flags("n1");
    let mut host = Host::stopped(&[&kubeconfig, &name, "--heartbeat-period=200ms"]);
    start_with_own_clock(&mut host);
    set_clock(&host, "+2h");
    let soon = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(1);
    let mut last = plane.shows(LEASE, |it| it["spec"].is_object() && time(&it["spec"]["renewTime"]) > soon);
    set_clock(&host, "+0");
    for _ in 0..3 {
        let next = plane.shows(LEASE, |it| it["spec"] != last["spec"]);
        assert!(time(&next["spec"]["renewTime"]) > time(&last["spec"]["renewTime"]));
        last = next;
    }
}

/// To gRPC's timer thread, a clock that libfaketime has set forward looks like one that was set back while it waited.
/// The plugin is frozen, since its own gRPC would otherwise end each call at the deadline.
#[test]
fn calls_and_probes_time_out_while_grpcs_timers_wait_for_the_clock() {
    let mut host = Host::stopped(&["--probe-period=50ms", "--call-timeout=2s", "--allocate-timeout=500ms"]);
    start_with_own_clock(&mut host);
    let share = host.spawn(&["share", GPU, "/dev/zero"]);
    host.offers(GPU, &["zero"]);
    set_clock(&host, "+2h");
    share.freeze();
    host.spawn(&["acquire", "job", &gpus(1)]).says("no answer within 500ms");
    host.offers(GPU, &[]);
}

/// gRPC's locks sleep for some microseconds when they are contended. A longer timer slack would lengthen each such
/// sleep, and so stall calls.
#[test]
fn no_thread_of_the_daemon_has_a_longer_timer_slack_than_it_was_started_with() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    let threads = fs::read_dir(format!("/proc/{}/task", host.daemon().pid())).unwrap();
    let paths =
        threads.map(|thread| format!("/proc/{}/timerslack_ns", thread.unwrap().file_name().display()));
    let slacks: BTreeSet<_> = paths.filter_map(|path| fs::read_to_string(path).ok()).collect();
    assert_eq!(slacks, [fs::read_to_string("/proc/self/timerslack_ns").unwrap()].into());
}
