//! `--limit` and `--time`.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use super::*;

#[test]
fn a_limit_on_devices_holds_a_request_back_and_is_reloaded() {
    let (host, _plugin) =
        Host::with_gpus(&["--limit=everyone,device=example.com/gpu=2"], &["a", "b", "c", "d"]);
    host.cli(&["acquire", "all", &gpus(3), "--wait"]).fails(1, &["is 2 of example.com/gpu", "ask for fewer"]);
    assert_eq!(host.events("GrantRefused")[0]["name"], "all");
    host.acquire("first", 2);
    host.cli(&["acquire", "more", &gpus(1)]).fails(1, &["and 2 held", "--wait"]);
    let mut more = enqueue(&host, "more", &[&gpus(1)]);

    host.set_flags(&["--limit=everyone,device=example.com/gpu=3"]);
    assert_eq!(host.text(&["reload"]), "Applied --limit.\n");
    assert_eq!(more.exit_code(), Some(0));
}

#[test]
fn a_mistyped_limit_is_named() {
    let (host, _plugin) = Host::with_gpus(&["--limit=user=nobdoy,device=example.com/gpus=1"], &["a"]);
    let status = host.cli(&["status", "--check"]);
    status.fails(1, &["2 things need attention"]);
    assert_mentions(status.stdout, &["did you mean example.com/gpu?", "there is no such user"]);
    host.cli(&["validate"]).fails(1, &["--limit=user=nobdoy: there is no such user"]);
    host.set_flags(&["# For all.\r", " --limit = everyone , time = 8h \r"]);
    host.text(&["reload"]);
    assert_mentions(host.text(&["status", "--check"]), &["Your limits:", "time=8h"]);
    assert_eq!(host.json(&["acquire", "job", &gpus(1)])["timeSeconds"], 8.0 * 3600.0);
}

#[test]
fn claims_and_snapshots_count_against_the_limit_on_storage() {
    let host = Host::running(&["--limit=everyone,storage=5Gi"]);
    host.apply(&claim("data", "2Gi", "")).succeeds();
    host.apply(&(claim("a", "2Gi", "") + &claim("b", "2Gi", "")))
        .fails(1, &["limit of storage is 5Gi", "4.0Gi more"]);
    assert_eq!(host.phases("pvc"), "data=Pending");
    host.apply(&snapshot("first", "data")).succeeds();
    host.apply(&snapshot("second", "data")).fails(1, &["limit of storage"]);

    host.set_flags(&["--limit=everyone,storage=1Gi"]);
    host.text(&["reload"]);
    assert_eq!(host.apply(&claim("data", "2Gi", "")).succeeds(), "pvc data unchanged\n");
}

#[test]
fn a_job_is_warned_terminated_and_killed_and_keeps_its_device_until_it_is_gone() {
    let (host, _plugin) = Host::with_gpus(&["--time-grace-period=2s"], &["a"]);
    let script = "trap 'echo got TERM' TERM; echo ready; while :; do sleep 0.02; done";
    let mut job = host.spawn(&["run", "job", &gpus(1), "--time=4s", "--", "sh", "-c", script]);
    job.says("ready");
    let is_gone = format!("! grep -qs 'State:.[RS]' /proc/{}/status", job.pid());
    let mut next = host.spawn(&["run", "next", &gpus(1), "--wait", "--", "sh", "-c", &is_gone]);

    assert_eq!([job.exit_code(), next.exit_code()], [None, Some(0)]);
    assert_mentions(job.output(), &["warning: the time of job is up", "got TERM"]);
    assert_eq!(job.output().matches("got TERM").count(), 1);
    assert_eq!([host.events("GrantExpiring").len(), host.events("GrantExpired").len()], [1, 1]);
    assert_eq!(history(&host, &["job"])[0]["ending"], "TimeLimit");
}

#[test]
fn a_job_is_told_that_its_time_was_up_even_if_the_notice_is_held_up() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    let mut job = host.spawn(&["run", "job", &gpus(1), "--time=5s", "--", "sleep", "600"]);
    job.says("the time of job is up");
    let arguments = format!("time-notices\0job\0{}\0", job.pid());
    let gives_notices = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.contains(&arguments))
    };
    let mut pids =
        fs::read_dir("/proc").unwrap().flatten().filter_map(|it| it.file_name().to_str()?.parse().ok());
    // On a slow machine, it has already given the last notice and ended.
    let notifier = pids.find(gives_notices).and_then(Pid::from_raw);
    let signal_notifier = |signal| notifier.map(|pid| kill_process(pid, signal));
    signal_notifier(Signal::STOP);
    assert_eq!(job.exit_code(), None);
    signal_notifier(Signal::CONT);
    job.says("the time of job is up after 5s");
    host.holds_nothing();
}

#[test]
fn a_time_limit_goes_on_while_the_daemon_is_down() {
    let (mut host, _plugin) = Host::with_gpus(&[], &["a", "b"]);
    let mut job = host.spawn(&["run", "job", &gpus(1), "--time=2s", "--", "sleep", "600"]);
    host.grant_is("job", "Ready");
    host.text(&["acquire", "idle", &gpus(1), "--time=2s"]);
    host.start();
    assert_eq!(job.exit_code(), None);
    host.holds_nothing();
}

#[test]
fn a_restart_in_the_grace_period_sends_no_second_sigterm() {
    let (mut host, _plugin) = Host::with_gpus(&["--time-grace-period=3s"], &["a"]);
    let script = "trap 'echo got TERM' TERM; while :; do sleep 0.02; done";
    let mut job = host.spawn(&["run", "job", &gpus(1), "--time=1s", "--", "sh", "-c", script]);
    job.says("got TERM");
    host.start();
    assert_eq!(job.exit_code(), None);
    assert_eq!(job.output().matches("got TERM").count(), 1);
    host.holds_nothing();
}

#[test]
fn a_timed_job_that_ends_early_leaves_no_process_and_had_no_child() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    let script = "read -r children </proc/$$/task/$$/children; echo \"[$children]\"";
    let run = host.cli(&["run", &gpus(1), "--time=1h", "--", "sh", "-c", script]);
    assert_eq!([&*run.stdout, &*run.stderr], ["[]\n", ""]);
    host.holds_nothing();
}
