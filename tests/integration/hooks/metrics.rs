//! The metrics that hooks write, and those about their runs.

use std::fs;

use super::*;
use crate::support::*;

fn samples(host: &Host) -> Vec<String> {
    let (_, page) = fetch(host.metrics_address(), "/metrics/hooks");
    page.lines().filter(|line| !line.starts_with('#')).map(String::from).collect()
}

/// Has the hook write `operations`, and returns the result of that run.
fn write(host: &Host, operations: &str) -> Value {
    let before = host.lines("hook.runs").len();
    fs::write(host.scratch("operations"), operations).unwrap();
    host.signal_hooks(&before.to_string());
    host.runs("hook", before + 1);
    host.hook_is("hook", "Ready", "")["lastRun"].clone()
}

#[test]
fn every_operation_reaches_the_page_and_a_broken_file_changes_nothing() {
    let host = Host::running(&[ANY_PORT]);
    let hook = host.add_hook("hook", &on_signals("allowFailure: true"), "cat operations >$METRICS_PATH");
    let operations = r#"
        {"name": "jobs", "action": "add", "value": 1.5, "labels": {"hook": "forged", "user": "a\"\n"}}
        {"name": "old", "add": 1} {"name": "level", "set": 7, "group": "g", "labels": {"gpu": "0"}}
        {"name": "took", "action": "observe", "value": 2, "buckets": [1, 5]} {"name": "jobs", "action": "double"}"#;
    write(&host, operations);
    write(&host, &operations.replace("\"0\"", "\"1\""));
    let expected = [
        r#"jobs{hook="hook",user="a\"\n"} 3"#,
        r#"level{gpu="1",hook="hook"} 7"#,
        r#"old{hook="hook"} 2"#,
        r#"took_bucket{hook="hook",le="1"} 0"#,
        r#"took_bucket{hook="hook",le="5"} 2"#,
        r#"took_bucket{hook="hook",le="+Inf"} 2"#,
        r#"took_sum{hook="hook"} 4"#,
        r#"took_count{hook="hook"} 2"#,
    ];
    assert_eq!(samples(&host), expected);
    host.daemon().says("hook hook: these metric operations were skipped: 1 with no known action");

    let run = write(&host, r#"{"name": "old", "add": 1} {"name": "old", "action": "add"}"#);
    assert_mentions(&run["error"], &["it wrote broken metrics: operation 2: it has no value"]);
    assert_eq!(samples(&host), expected);
    write(&host, r#"{"group": "g", "action": "expire"}"#);
    assert_eq!(samples(&host), [&expected[..1], &expected[2..]].concat());

    fs::remove_file(hook).unwrap();
    eventually(|| samples(&host), Vec::is_empty);
    assert!(!host.measures(&[]).contains("hook=\"hook\""));
}

#[test]
fn runs_are_counted_and_measured_under_shell_operators_names() {
    let host = Host::running(&[ANY_PORT, "--hook-retry-delay=1h"]);
    host.add_hook("heavy", ON_STARTUP, "dd if=/dev/zero of=/dev/null bs=100M count=1");
    host.add_hook("strict", &on_signals("name: b, queue: q"), "exit 1");
    host.add_hook("lenient", &on_signals("allowFailure: true"), "exit 1");
    host.signal_hooks("x");
    let (startup, strict) =
        (r#"{binding="",hook="heavy",queue=""}"#, r#"{binding="b",hook="strict",queue="q"}"#);
    let page = host.measures(&[
        &format!("shell_operator_hook_run_success_total{startup} 1"),
        &format!("shell_operator_hook_run_success_total{strict} 0"),
        &format!("shell_operator_hook_run_errors_total{strict} 1"),
        &format!("shell_operator_hook_run_seconds_count{strict} 1"),
        &format!("shell_operator_hook_run_user_cpu_seconds_count{strict} 1"),
        &format!("shell_operator_hook_run_sys_cpu_seconds_count{strict} 1"),
        r#"shell_operator_hook_run_allowed_errors_total{binding="nodeplug",hook="lenient",queue="main"} 1"#,
        r#"shell_operator_tasks_queue_length{queue="q"} 1"#,
        r#"nodeplug_hooks{hook="strict",state="Failing"} 1"#,
    ]);
    let run = &host.hook_is("heavy", "Ready", "")["lastRun"];
    assert!((100 << 20..200 << 20).contains(&run["maxRssBytes"].as_u64().unwrap()), "{run}");
    assert!(
        run["userCpuSeconds"].as_f64().unwrap() + run["systemCpuSeconds"].as_f64().unwrap() > 0.0,
        "{run}"
    );
    let memory = format!("shell_operator_hook_run_max_rss_bytes{startup} {}", run["maxRssBytes"]);
    assert_mentions(
        page,
        &[&memory, "shell_operator_task_wait_in_queue_seconds_total{", "shell_operator_live_ticks "],
    );
}
