//! When hooks run: at start-up, on a schedule and on events.

use serde_json::json;

use super::*;
use crate::support::*;

#[test]
fn start_up_runs_by_order_and_before_any_event() {
    let mut host = Host::stopped(&[]);
    host.write_hook("early-event", &on_events("DaemonStarted", "queue: other"), "");
    for (name, order) in [("a", 10), ("b", -1), ("c", 10), ("d", 2)] {
        host.write_hook(name, &format!("onStartup: {order}"), "");
    }
    host.start();
    assert_eq!(host.await_lines("order", 5), ["b", "d", "a", "c", "early-event"]);
    assert_eq!(host.runs("a", 1), [[json!({"binding": "onStartup"})]]);
}

#[test]
fn a_failing_start_up_is_retried_without_limit_and_holds_up_only_its_own_hook() {
    let mut host = Host::stopped(&[QUICK_RETRIES, "--hook-max-attempts=2"]);
    host.write_hook("a", &format!("onStartup: 1\n{}", on_signals("queue: other")), "test -e mended");
    host.write_hook("b", &format!("onStartup: 2\n{}", on_signals("")), "");
    host.start();
    host.signal_hooks("x");
    assert_eq!(names(&host.runs("b", 2)), "- x");
    assert!(host.runs("a", 4).iter().all(|run| run[0]["binding"] == "onStartup"));
    host.touch("mended");
    eventually(|| names(&host.runs("a", 1)), |runs| runs.ends_with("- x"));
}

#[test]
fn no_event_is_missed_while_a_hook_starts_and_nothing_waits_for_it() {
    let mut host = Host::stopped(&[]);
    let config = format!(
        "{{configVersion: v1, onStartup: 1, {}}}",
        on_events("PluginRegistered, GrantAcquired, GrantReleased", "")
    );
    let run = "cat \"$BINDING_CONTEXT_PATH\" >>slow.runs; await started";
    host.script(
        "slow",
        &format!("if [ \"$1\" = --config ]; then await loaded; echo '{config}'; else {run}; fi"),
    );
    host.write_hook("quick", &on_events("GrantAcquired", "queue: quick"), "");
    host.start();
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
    host.acquire("job", 1);
    host.runs("quick", 1);
    host.hook_is("slow", "Loading", "");
    host.touch("loaded");
    host.runs("slow", 1);
    host.text(&["release", "job"]);
    host.holds_nothing();
    host.touch("started");

    let events: Vec<_> = host.runs("slow", 2)[1].iter().map(|context| context["event"].clone()).collect();
    assert_eq!(
        events,
        ["PluginRegistered", "GrantAcquired", "GrantReleased"].map(|it| host.events(it).remove(0))
    );
}

#[test]
fn a_hook_whose_config_call_fails_for_a_while_misses_no_event() {
    let mut host = Host::stopped(&[]);
    let config = format!("{{configVersion: v1, {}}}", on_signals(""));
    let run = "cat \"$BINDING_CONTEXT_PATH\" >>hook.runs";
    host.script("hook", &format!("if [ \"$1\" ]; then rm well && echo '{config}'; else {run}; fi"));
    host.start();
    for (count, name) in [(1, "at-start"), (2, "at-reload")] {
        host.hook_is("hook", "Broken", "--config failed");
        host.signal_hooks(name);
        host.touch("well");
        host.text(&["reload"]);
        host.runs("hook", count);
        host.text(&["reload"]);
    }
    assert_eq!(names(&host.runs("hook", 2)), "at-start at-reload");
}

#[test]
fn plugins_devices_and_volumes_have_their_events() {
    let host = Host::running(&[]);
    let types =
        ["PluginRegistered", "DeviceHealthChanged", "VolumeBound", "PluginFailed", "PluginDeregistered"];
    host.add_hook("hook", &on_events(&types.join(", "), "name: all"), "");
    host.add_hook("everything", &on_events("'*'", ""), "");
    let plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
    host.offers(GPU, &["a"]);
    plugin.offer(&["a!"]);
    host.offers(GPU, &[]);
    host.apply(&(host.volume("disk", "1Gi", "hostPath: {path: /}") + &claim("data", "1Gi", ""))).succeeds();
    host.signal_hooks("x");
    drop(plugin);

    let contexts = |hook| {
        eventually(|| host.runs(hook, 1).concat(), |it| it.iter().any(|it| it["event"]["type"] == types[4]))
    };
    let seen = contexts("hook");
    assert_eq!(
        seen,
        types.map(|it| json!({"binding": "all", "type": "NodeplugEvent", "event": host.events(it)[0]}))
    );
    assert!(contexts("everything").iter().any(|context| context["event"]["type"] == "ResourceChanged"));
}

#[test]
fn schedules_give_the_contexts_of_their_version() {
    let mut host = Host::stopped(&[]);
    host.write_hook(
        "v1",
        "schedule: [{name: often, crontab: '* * * * * *'}, {crontab: 'TZ=UTC 0 0 1 1 *'}]",
        "",
    );
    host.write_hook(
        "group",
        "schedule: [{name: a, crontab: '@every 1s', group: g}, {name: b, crontab: '@every 1s', group: g}]",
        "",
    );
    let v0 = r#"{"schedule": [{"name": "old", "crontab": "*/1 * * * * ?"}]}"#;
    host.script("v0", &format!("[ \"$1\" ] && echo '{v0}' || cat \"$BINDING_CONTEXT_PATH\" >>v0.runs"));
    host.start();

    assert_eq!(host.runs("v1", 2)[1][0], json!({"binding": "often", "type": "Schedule"}));
    assert_eq!(host.runs("v0", 1)[0][0], json!({"binding": "old"}));
    assert_eq!(host.runs("group", 1)[0], [json!({"binding": "b", "type": "Group", "groupName": "g"})]);
    let hook = host.hook("v1", |hook| hook["lastRun"]["result"] == "Succeeded");
    assert_mentions(&hook["bindings"][1]["nextRun"], &["-01-01T00:00:00.000Z"]);
    assert_eq!(hook["nextRun"], hook["bindings"][0]["nextRun"]);
}

#[test]
fn a_filter_picks_events_and_its_result_comes_along() {
    let host = Host::running(&["--hook-env=WANTED=b"]);
    let filters = [
        ("select", r#"select(.name | IN("b", "last")) | {name}"#, json!({"name": "b"})),
        ("condition", r#".name == $ENV.WANTED or .name == "last""#, json!(true)),
        (
            "several",
            r#"select(.name | test("^[bl]")) | .type, 1.5 # a comment"#,
            json!(["PluginFailed", 1.5]),
        ),
        ("null", r#"{b: 0, last: 1}[.name]"#, json!(0)),
    ];
    for (name, filter, _) in &filters {
        host.add_hook(
            name,
            &format!("{}\nsettings: {{combine: false}}", on_signals(&format!("jqFilter: '{filter}'"))),
            "",
        );
    }
    ["a", "b", "c", "last"].into_iter().for_each(|name| host.signal_hooks(name));
    for (name, _, result) in filters {
        let runs = host.runs(name, 2);
        assert_eq!((names(&runs), &runs[0][0]["filterResult"]), ("b last".into(), &result), "{name}");
    }
}

#[test]
fn a_filter_that_fails_loops_or_recurses_costs_only_its_own_event() {
    let host = Host::running(&[]);
    let filters = [
        ("fails", "error(.name)", "failed: bad"),
        ("halts", ".name | halt_error", "failed: bad"),
        ("loops", "last(repeat(1))", "took more than 5 s"),
        ("recurses", "def f: 1 + f; f", "ran out of memory"),
        ("grows", "reduce range(40) as $_ (\"x\"; . + .)", "ran out of memory"),
        ("floods", "repeat(.)", "more than 4 MiB"),
    ];
    for (name, filter, _) in filters {
        host.add_hook(
            name,
            &on_signals(&format!("jqFilter: 'if .name == \"bad\" then {filter} else true end'")),
            "",
        );
    }
    host.signal_hooks("bad");
    host.signal_hooks("good");
    for (name, _, cause) in filters {
        assert_eq!(names(&host.runs(name, 1)), "good");
        let hook = host.hook(name, |hook| hook["dropped"]["tasks"] == 1);
        assert!(hook["warning"].as_str().unwrap().contains(cause), "{hook}");
    }
}

#[test]
fn a_hook_hears_of_other_hooks_failures_and_not_of_its_own() {
    let host = Host::running(&["--hook-max-attempts=1"]);
    host.add_hook("pager", &on_events("HookFailed, PluginFailed", ""), "exit 1");
    host.script("broken", "exit 1");
    host.hook_is("pager", "Failing", "exit status: 1");
    host.signal_hooks("last");
    assert_eq!(names(&host.runs("pager", 2)), "broken last");
}
