//! Hooks that hang, flood or leave processes behind.

use super::*;
use crate::support::*;

/// Notes its process, and lasts as long as the test.
const CHILD: &str = "sh -c 'echo $$ >>$0; while [ -d \"$PWD\" ]; do sleep 0.05; done'";

#[test]
fn a_timeout_ends_every_process_of_the_run_and_the_queue_goes_on() {
    let host = Host::running(&["--hook-max-attempts=1"]);
    // `timeout` makes a process group of its own.
    let action =
        format!("{CHILD} pids & timeout 600 {CHILD} pids & trap '' TERM; echo $$ >>pids; await never");
    host.add_hook("a", &format!("{}\nsettings: {{executionTimeout: 2s}}", on_signals("")), &action);
    host.add_hook("b", &on_signals(""), "");
    host.signal_hooks("x");
    let pids = host.await_lines("pids", 3);
    host.hook_is("a", "Failing", "it timed out after 2s");
    assert!(pids.iter().all(|pid| has_ended(pid)), "{pids:?}");
    host.runs("b", 1);
    host.daemon().says("hook a: it timed out");
}

#[test]
fn a_hook_that_hangs_delays_no_other_queue_no_plugin_and_no_grant() {
    let mut host = Host::stopped(&[]);
    host.write_hook("hangs", &format!("{ON_STARTUP}\n{}", on_events("'*'", "")), "await never");
    host.write_hook("other", &on_events("GrantReleased", "queue: other"), "");
    host.start();
    host.runs("hangs", 1);
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
    host.acquire("job", 1);
    host.text(&["release", "job"]);
    host.holds_nothing();
    host.runs("other", 1);
    host.hook_is("hangs", "Running", "");
}

#[test]
fn a_child_left_behind_is_killed_and_fails_the_run_unless_it_has_detached() {
    let host = Host::running(&[]);
    let own_queue = |name: &str| on_signals(&format!("queue: {name}"));
    host.add_hook("leaves", &own_queue("a"), &format!("{CHILD} left &"));
    host.add_hook("regroups", &own_queue("d"), &format!("timeout 600 {CHILD} regrouped & await regrouped"));
    host.add_hook("detaches", &own_queue("b"), &format!("setsid {CHILD} detached &"));
    host.add_hook(
        "trails",
        &own_queue("c"),
        "(while kill -0 $$; do sleep 0.01; done; echo last words) 2>/dev/null &",
    );
    host.signal_hooks("x");
    for (name, pids) in [("leaves", "left"), ("regroups", "regrouped")] {
        host.hook_is(name, "Failing", "behind, which was killed");
        assert!(has_ended(&host.lines(pids)[0]));
    }
    for name in ["detaches", "trails"] {
        host.hook(name, |hook| hook["lastRun"]["result"] == "Succeeded");
    }
    host.daemon().says("last words hook=trails");
    assert!(!has_ended(&host.await_lines("detached", 1)[0]));
}

#[test]
fn what_a_killed_daemon_left_running_is_ended_before_it_is_run_again() {
    let mut host = Host::running(&[]);
    let action =
        format!("setsid {CHILD} detached >/dev/null 2>&1 & {CHILD} children & echo $$ >>pids; await never");
    host.add_hook("hook", ON_STARTUP, &action);
    let [detached, child, hook] =
        ["detached", "children", "pids"].map(|file| host.await_lines(file, 1).remove(0));
    host.start();
    host.await_lines("pids", 2);
    assert_eq!([detached, child, hook].map(|pid| has_ended(&pid)), [false, true, true]);
}

#[test]
fn much_output_is_cut_and_counted_and_a_flood_fails_the_run() {
    let host = Host::running(&[ANY_PORT, "--hook-max-attempts=1"]);
    host.add_hook("chatty", ON_STARTUP, "seq 5100; echo last words");
    let hook = host.hook("chatty", |hook| hook["lastRun"]["result"] == "Succeeded");
    assert_mentions(&hook["warning"], &["lines of its output were dropped, 100 so far"]);
    host.measures(&["nodeplug_hook_dropped_total{hook=\"chatty\",what=\"lines\"} 100"]);
    assert_eq!(host.daemon().output().matches("hook=chatty").count(), 5001);
    host.daemon().says("last words hook=chatty");

    host.add_hook("lines", &on_signals(""), "yes flood >&2");
    host.add_hook("one-line", &on_signals(""), "cat /dev/zero");
    host.signal_hooks("x");
    for name in ["lines", "one-line"] {
        host.hook_is(name, "Failing", "it flooded its output, and was killed");
    }
    assert!(host.daemon().output().len() < 4 << 20);
}

#[test]
fn each_way_to_fail_is_told() {
    let host = Host::running(&["--api-address=off"]);
    for (name, action, cause) in [
        ("exits", "echo broken >$METRICS_PATH; exit 7", "it failed (exit status: 7)"),
        ("dies", "kill -9 $$", "SIGKILL"),
        (
            "patches",
            "echo '{operation: Delete, kind: Node, name: a}' >$KUBERNETES_PATCH_PATH",
            "KUBERNETES_PATCH_PATH, and the daemon has no API server",
        ),
        ("bloats", "truncate -s 5M $METRICS_PATH", "more than 4 MiB to METRICS_PATH"),
    ] {
        host.add_hook(name, ON_STARTUP, action);
        assert!(host.hook_is(name, "Failing", cause)["lastRun"]["maxRssBytes"].is_u64());
    }
}
