//! `get hooks`, `validate` and `hook run`.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use super::*;
use crate::support::*;

#[test]
fn get_hooks_shows_bindings_queue_last_result_and_next_run() {
    let host = Host::running(&[]);
    host.cli(&["get", "hooks"]).fails(0, &["There are no hooks"]);
    let events = on_events("GrantReleased", "name: wipe, blocking: true, queue: q, jqFilter: .name");
    host.add_hook("hook", &format!("onStartup: 7\nschedule: [{{crontab: '@every 150m'}}]\n{events}"), "");
    host.hook("hook", |hook| hook["lastRun"].is_object());

    let table = host.text(&["get", "hooks"]);
    let cells: Vec<_> =
        table.lines().nth(1).unwrap().split("  ").map(str::trim).filter(|it| !it.is_empty()).collect();
    assert_eq!(
        cells[..5],
        ["hook", "Ready", "onStartup, @every 150m, GrantReleased (blocking)", "main, q", "0"]
    );
    assert!(cells[5].starts_with("Succeeded ") && cells[6] == "in 2h", "{table}");
    let details = host.text(&["get", "hook", "hook"]);
    assert!(
        words(&details).contains(&vec!["wipe", "nodeplug", "GrantReleased", "q", "blocking", "-", ".name"]),
        "{details}"
    );
    assert_mentions(details, &["order 7", "of CPU and at most", "hooks/hook"]);
    host.cli(&["get", "hooks", "other"]).fails(1, &["not among the hooks"]);
    assert_eq!(host.json(&["status"])["hooks"], 1);
}

#[test]
fn validate_checks_every_hook_and_runs_none() {
    let host = Host::stopped(&["--api-address=off"]);
    host.write_hook("sound", ON_STARTUP, "");
    host.write_hook("cluster", "kubernetes: [{kind: Pod}]", "");
    let run = host.cli(&["validate"]);
    run.fails(0, &["warning: hook cluster: its kubernetes binding needs an API server"]);
    assert!(words(&run.stdout).contains(&vec!["sound", "Ready", "onStartup", "main"]), "{run:?}");

    host.write_hook("cron", "schedule: [{crontab: '* * *'}]", "");
    host.write_hook("filter", &on_signals("jqFilter: '.a |'"), "");
    let causes =
        ["hook cron: ", "it has 3 fields", "hook filter: ", "syntax error", "would skip cron, filter"];
    host.cli(&["validate"]).fails(1, &causes);
    assert!(host.lines("order").is_empty() && !host.scratch("run").exists());
    host.cli(&["validate", "--hook-env=A B"]).fails(2, &["NAME=VALUE"]);
    host.cli(&["validate", "--log-proxy-hook-json-key=level"]).fails(2, &["no key that the log has already"]);
}

#[test]
fn a_value_that_is_passed_on_is_hidden_in_the_error_of_a_broken_hook() {
    let host = Host::stopped(&["--hook-env=API_*"]);
    host.script("fails", "echo cannot log in with $API_TOKEN >&2; exit 1");
    let mut validate = command(&host.program, &[&host.flagfile, "validate"]);
    Run::of(validate.env("API_TOKEN", "hunter22")).fails(1, &["cannot log in with ***"]);
}

#[test]
fn hook_run_shows_the_output_the_metrics_and_the_result() {
    let host = Host::stopped(&[]);
    let action = r#"echo out; echo err >&2; echo '{"name": "m", "set": 4}' >$METRICS_PATH; test ! -e fail"#;
    let path = host.write_hook("dir/hook", "schedule: [{name: nightly, crontab: '@daily'}]", action);
    let run = host.cli(&["hook", "run", "dir/hook"]);
    run.fails(0, &["err\n", "of CPU", "m{hook=\"dir/hook\"} 4"]);
    assert_eq!(run.stdout, "out\n");
    assert_eq!(host.runs("dir_hook", 1), [[json!({"binding": "nightly", "type": "Schedule"})]]);

    host.touch("fail");
    host.cli(&["hook", "run", path.to_str().unwrap()])
        .fails(1, &["hook dir/hook: it failed (exit status: 1)"]);
    host.cli(&["hook", "run", "dir/hok"]).fails(1, &["did you mean dir/hook?"]);
    host.script("broken", "exit 1");
    host.cli(&["hook", "run", "broken"]).fails(1, &["hook broken: --config failed"]);
}

#[test]
fn hook_run_takes_contexts_or_events() {
    let host = Host::stopped(&[]);
    host.write_hook("hook", &on_signals("jqFilter: '.name != \"no\"'"), "");
    let file = host.scratch("context");
    let run = |text: &str| {
        fs::write(&file, text).unwrap();
        host.cli(&["hook", "run", "hook", "--context", file.to_str().unwrap()])
    };
    let event = |name| json!({"type": "PluginFailed", "name": name});
    let context = json!({"binding": "any", "event": event("a")});
    for text in [
        format!("\u{feff}{:#}\n", json!([context, context])).replace('\n', "\r\n"),
        context.to_string(),
        format!("{}\n{}\n{}\n{{\"type\": \"DaemonStarted\"}}\n", event("b"), event("no"), event("c")),
    ] {
        run(&text).succeeds();
    }
    let piped =
        host.command(&["hook", "run", "hook", "--context=-"]).stdin(fs::File::open(&file).unwrap()).output();
    assert!(piped.unwrap().status.success());
    assert_eq!(names(&host.runs("hook", 4)), "a+a a b+c b+c");
    run("[{]").fails(1, &["context: it is not JSON", "line 1"]);
    run(&format!("[{}0]", "0,".repeat(2_000_000))).fails(1, &["more than 2000000 keys and values"]);
    run("[1]").fails(1, &["no context and no event"]);
    run(&event("no").to_string()).fails(1, &["no event that the hook's bindings and filters take"]);
}

#[test]
fn hook_run_does_not_wipe_the_devices_of_a_past_release() {
    let host = Host::stopped(&[]);
    host.write_hook(
        "hook",
        &on_events("GrantReleased", "name: wipe, blocking: true, jqFilter: '.devices[].id'"),
        "",
    );
    let run = |given: &Value| {
        fs::write(host.scratch("given"), given.to_string()).unwrap();
        host.cli(&["hook", "run", "hook", "--context", host.scratch("given").to_str().unwrap()])
    };
    let event = json!({"type": "GrantReleased", "devices": [{"id": "a"}]});
    run(&event).fails(1, &["may be another user's", "{\"binding\": \"wipe\", "]);
    assert!(host.lines("order").is_empty());
    run(&json!({"binding": "wipe", "event": event})).succeeds();
    assert_eq!(host.runs("hook", 1)[0][0]["filterResult"], "a");
}

#[test]
fn an_interrupt_ends_the_hook_that_is_tried() {
    let host = Host::stopped(&[]);
    host.write_hook("hook", ON_STARTUP, "echo $$ >pid; await never");
    let mut trial = host.spawn(&["hook", "run", "hook"]);
    let pid = host.await_lines("pid", 1).remove(0);
    trial.signal(Signal::INT);
    assert!(trial.exit_code() == Some(1) && has_ended(&pid));
    trial.says("hook hook: it was stopped");
}
