//! Combining, retries and limits.

use std::time::Duration;

use super::*;
use crate::support::*;

#[test]
fn tasks_that_wait_together_share_a_run_unless_another_hook_is_between() {
    let host = Host::running(&[]);
    host.add_hook("a", &on_signals("queue: shared"), "await go");
    host.add_hook("b", &on_events("FlagsReloaded", "queue: shared"), "");
    host.add_hook("single", &format!("{}\nsettings: {{combine: false}}", on_signals("")), "await go");
    host.signal_hooks("1");
    host.runs("a", 1);
    host.signal_hooks("2");
    host.signal_hooks("3");
    host.text(&["reload"]);
    host.signal_hooks("4");
    host.hook("a", |hook| hook["queued"] == 3);
    host.touch("go");
    assert_eq!(names(&host.runs("a", 3)), "1 2+3 4");
    assert_eq!(names(&host.runs("single", 4)), "1 2 3 4");
    assert_eq!(
        host.lines("order").into_iter().filter(|name| name != "single").collect::<Vec<_>>(),
        ["a", "a", "b", "a"]
    );
}

#[test]
fn a_failed_task_waits_for_its_retry_while_other_hooks_pass_and_an_edit_ends_the_wait() {
    let host = Host::running(&["--hook-retry-delay=1h"]);
    host.add_hook("a", &on_signals(""), "exit 1");
    host.add_hook("b", &on_signals(""), "");
    host.signal_hooks("1");
    assert!(host.hook_is("a", "Failing", "exit status: 1")["nextRun"].is_string());
    host.runs("b", 1);
    host.signal_hooks("2");
    host.runs("b", 2);
    host.write_hook("a", &on_signals(""), "");
    assert_eq!(names(&host.runs("a", 2)), "1 1+2");
    host.hook_is("a", "Ready", "");
    assert_eq!([host.events("HookFailed").len(), host.events("HookRecovered").len()], [1, 1]);
}

#[test]
fn a_task_is_given_up_in_the_end_and_one_that_may_fail_at_once() {
    let host = Host::running(&[QUICK_RETRIES, "--hook-max-attempts=3"]);
    let action = "! grep -q poison $BINDING_CONTEXT_PATH";
    host.add_hook("strict", &on_signals(""), action);
    host.add_hook("lenient", &on_signals("allowFailure: true"), action);
    host.signal_hooks("poison");
    let strict = host.hook("strict", |hook| hook["dropped"]["tasks"] == 1);
    assert_mentions(&strict["warning"], &["gave up after 3 attempts"]);
    assert_eq!(host.hook_is("lenient", "Ready", "")["lastRun"]["result"], "AllowedToFail");
    host.signal_hooks("next");
    assert_eq!(names(&host.runs("strict", 4)), "poison poison poison next");
    assert_eq!(names(&host.runs("lenient", 2)), "poison next");
}

#[test]
fn a_full_queue_drops_the_oldest_and_says_so() {
    let host = Host::running(&[ANY_PORT, "--hook-queue-limit=2"]);
    host.add_hook("hook", &on_signals(""), "await go");
    host.signal_hooks("1");
    host.runs("hook", 1);
    ["2", "3", "4", "5", "6"].into_iter().for_each(|name| host.signal_hooks(name));
    host.measures(&[
        "nodeplug_hook_dropped_total{hook=\"hook\",what=\"tasks\"} 3",
        "shell_operator_tasks_queue_length{queue=\"main\"} 2",
    ]);
    for command in [&["status"][..], &["get", "hooks"]] {
        assert_mentions(host.text(command), &["tasks were dropped, 3 so far", "--hook-queue-limit"]);
    }
    host.touch("go");
    assert_eq!(names(&host.runs("hook", 2)), "1 5+6");
}

#[test]
fn the_rate_limit_is_the_hooks_in_all_queues_and_holds_up_no_other() {
    let host = Host::running(&[]);
    let bindings = "nodeplug: [{events: [PluginFailed]}, {events: [PluginFailed], queue: other}]";
    host.add_hook(
        "a",
        &format!("{bindings}\nsettings: {{executionMinInterval: 1h, executionBurst: 3, combine: false}}"),
        "",
    );
    host.add_hook("b", &format!("{}\nsettings: {{combine: false}}", on_signals("")), "");
    ["1", "2", "3"].into_iter().for_each(|name| host.signal_hooks(name));
    host.runs("b", 3);
    host.hook("a", |hook| hook["queued"] == 3 && hook["state"] == "Ready");
    assert_eq!(host.runs("a", 3).len(), 3);
}

#[test]
fn a_limited_hook_runs_again_once_its_interval_has_passed() {
    let host = Host::running(&[]);
    host.add_hook("hook", &format!("{}\nsettings: {{executionMinInterval: 300ms}}", on_signals("")), "");
    let started = |name: &str, runs| {
        host.signal_hooks(name);
        host.runs("hook", runs);
        let hook = host.hook_is("hook", "Ready", "");
        humantime::parse_rfc3339(hook["lastRun"]["started"].as_str().unwrap()).unwrap()
    };
    // Less a margin, since a run's start is noted a moment after its token is taken.
    assert!(started("1", 1) + Duration::from_millis(200) <= started("2", 2));
}

#[test]
fn a_failure_lasts_until_the_same_binding_succeeds_or_is_gone() {
    let host = Host::running(&["--hook-retry-delay=1h"]);
    let run = "! grep -q PluginFailed \"$BINDING_CONTEXT_PATH\"";
    let configure = |first: &str| {
        let config = format!("{{configVersion: v1, nodeplug: [{first} {{events: [FlagsReloaded]}}]}}");
        host.put("lib/config.yaml", 0o644, &config);
    };
    configure("{events: [PluginFailed], queue: other},");
    host.script("hook", &format!("if [ \"$1\" ]; then cat hooks/lib/config.yaml; else {run}; fi"));
    host.hook_is("hook", "Ready", "");
    host.signal_hooks("x");
    host.hook_is("hook", "Failing", "exit status: 1");
    host.text(&["reload"]);
    assert_eq!(host.hook("hook", |hook| hook["lastRun"]["result"] == "Succeeded")["state"], "Failing");
    configure("");
    host.hook_is("hook", "Ready", "");
}
