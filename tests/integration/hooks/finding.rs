//! Which files are hooks, which are refused, and changes while the daemon runs.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::{Duration, Instant};

use super::*;
use crate::support::*;

fn listed(host: &Host) -> Vec<String> {
    host.get("hooks").iter().map(|hook| hook["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn executables_are_hooks_in_bytewise_order_and_the_rest_is_passed_over() {
    let mut host = Host::stopped(&[]);
    let passed_over = [
        ".hidden",
        ".git/x",
        "lib/x",
        "a/lib/deep/x",
        "x.yaml",
        "x.json",
        "x.md",
        "x.txt",
        "a.sh~",
        "a.sh.dpkg-old",
    ];
    for name in ["a/x", "a.sh", "a-b/x", "b/lib"].iter().chain(&passed_over) {
        host.write_hook(name, ON_STARTUP, "");
    }
    host.put("common/functions.sh", 0o644, "helper() { :; }");
    symlink("lib/x", host.scratch("hooks/link")).unwrap();
    host.start();

    assert_eq!(host.await_lines("order", 5), ["a-b/x", "a.sh", "a/x", "b/lib", "lib/x"]);
    assert_eq!(listed(&host), ["a-b/x", "a.sh", "a/x", "b/lib", "link"]);
    assert_mentions(host.text(&["status"]), &["lib/x is in lib/, so it is not run"]);
}

#[test]
fn each_broken_hook_is_named_with_its_cause_and_the_sound_one_runs() {
    let mut host = Host::stopped(&["--hook-timeout=3s", "--api-address=off"]);
    host.write_hook("sound", ON_STARTUP, "");
    host.write_hook("cluster", "onStartup: 1\nkubernetes: [{kind: Pod}]", "");
    host.write_hook("bad-key", "onStartUp: 1", "");
    host.write_hook("bad-filter", &on_signals("name: mine, jqFilter: '.a | nosuch'"), "");
    host.script("fails", "echo no such module >&2; exit 3");
    host.script("silent", "");
    host.script("floods", "yes");
    host.script("hangs", "await never");
    host.put("forgotten", 0o644, "#!/bin/sh\n");
    host.put("dos", 0o755, "#!/bin/sh\r\necho onStartup: 1\r\n");
    host.put("no-line", 0o755, "echo onStartup: 1\n");
    host.put("no-interpreter", 0o755, "#!/opt/none/python\n");
    for (link, target) in [("dangling", "nothing"), ("to-directory", "."), ("loop", "loop")] {
        symlink(target, host.scratch("hooks").join(link)).unwrap();
    }
    host.start();

    let causes = [
        ("bad-key", "unknown field `onStartUp`"),
        ("bad-filter", "the jqFilter of \"mine\" does not compile: nosuch/0 is not defined"),
        ("fails", "--config failed (exit status: 3), after it printed: no such module"),
        ("silent", "it is empty"),
        ("floods", "more than 1 MiB"),
        ("hangs", "--config timed out after 3s"),
        ("forgotten", "run chmod +x"),
        ("dos", "CRLF"),
        ("no-line", "such as #!/bin/sh"),
        ("no-interpreter", "install its interpreter, /opt/none/python"),
        ("dangling", "hooks/nothing: No such file"),
        ("to-directory", "link to something other than a file"),
        ("loop", "break the loop"),
    ];
    for (name, cause) in causes {
        host.hook_is(name, "Broken", cause);
        assert_mentions(&host.json(&["status"])["attention"], &[&format!("hook {name}: ")]);
        host.daemon().says(&format!("hook {name}: "));
    }
    host.hook_is("cluster", "Inactive", "needs an API server");
    assert_eq!(host.await_lines("order", 1), ["sound"]);
    assert_eq!(host.events("HookFailed").len(), causes.len());
}

#[test]
fn a_hook_that_others_can_change_is_not_even_asked() {
    let host = Host::running(&[QUICK_RETRIES]);
    let chmod =
        |path: &str, mode| fs::set_permissions(host.scratch(path), Permissions::from_mode(mode)).unwrap();
    let script = format!("#!/bin/sh\ntouch {}\n", host.scratch("asked").display());
    host.put("world", 0o757, &script);
    host.put("group", 0o775, &script);
    host.put("open/.placeholder", 0o644, "");
    chmod("hooks/open", 0o1777);
    host.put("open/hook", 0o755, &script);
    host.put(".store/target", 0o777, &script);
    symlink(".store/target", host.scratch("hooks/link")).unwrap();
    host.put("lib/common.sh", 0o666, "");
    for (name, path) in
        [("world", "world"), ("group", "group"), ("open/hook", "open"), ("link", ".store/target")]
    {
        host.hook_is(name, "Broken", &format!("hooks/{path}; run chmod go-w"));
    }
    eventually(
        || host.text(&["status"]),
        |status| status.contains("hooks may read lib/common.sh, and others can write"),
    );
    assert!(!host.scratch("asked").exists());

    host.add_hook("sound", &on_signals(""), "");
    chmod("", 0o777);
    host.signal_hooks("a");
    host.hook("sound", |hook| hook["error"].as_str().is_some_and(|error| error.contains("others can write")));
    assert!(host.lines("order").is_empty());
}

#[test]
fn hooks_come_change_and_go_while_the_daemon_runs() {
    // No pass and no directory yet: only inotify can find it.
    let host = Host::running(&[NO_PASSES]);
    let path = host.add_hook("deep/er/hook", &format!("{ON_STARTUP}\n{}", on_signals("name: old")), "");
    host.signal_hooks("a");
    host.runs("deep_er_hook", 2);

    host.write_hook("deep/er/hook", "onStartup: broken", "");
    host.hook_is("deep/er/hook", "Broken", "onStartup");
    host.signal_hooks("kept");
    host.add_hook("deep/er/hook", &format!("{ON_STARTUP}\n{}", on_signals("name: new")), "");
    let runs = host.runs("deep_er_hook", 3);
    assert_eq!((names(&runs), &runs[2][0]["binding"]), ("- a kept".into(), &"new".into()));
    assert_eq!(host.events("HookRecovered").len(), 1);

    fs::rename(&path, host.scratch("hooks/moved")).unwrap();
    eventually(|| listed(&host), |names| *names == ["moved"]);
    fs::remove_dir_all(host.scratch("hooks")).unwrap();
    eventually(|| listed(&host), Vec::is_empty);
    host.add_hook("again", ON_STARTUP, "");
    host.runs("again", 1);
}

#[test]
fn a_configuration_from_another_file_follows_it_or_a_reload() {
    let host = Host::running(&[]);
    let order_is = |order: i32| host.hook("hook", |hook| hook["bindings"][0]["order"] == order);
    host.put("lib/config.yaml", 0o644, "onStartup: 1");
    host.script("hook", "cat elsewhere || cat hooks/lib/config.yaml");
    order_is(1);
    host.put("lib/config.yaml", 0o644, "onStartup: 2");
    order_is(2);
    fs::write(host.scratch("elsewhere"), "onStartup: 3").unwrap();
    host.text(&["reload"]);
    order_is(3);
}

#[test]
fn an_edit_ends_a_config_call_that_hangs() {
    let host = Host::running(&[]);
    host.script("hook", "echo $$ >pid; await never");
    let pid = host.await_lines("pid", 1).remove(0);
    host.hook_is("hook", "Loading", "");
    host.add_hook("hook", ON_STARTUP, "");
    until(|| has_ended(&pid));
}

#[test]
fn a_hook_that_was_broken_for_long_does_not_act_on_old_events() {
    let host = Host::running(&[QUICK_RETRIES]);
    host.script("hook", "exit 1");
    host.hook_is("hook", "Broken", "");
    host.signal_hooks("old");
    host.hook_is("hook", "Broken", "");
    let (seen, catch_up) = (Instant::now(), 120 * Duration::from_millis(10));
    until(|| seen.elapsed() > catch_up);
    host.add_hook("hook", &on_signals(""), "");
    host.signal_hooks("new");
    assert_eq!(names(&host.runs("hook", 1)), "new");
    assert_mentions(host.text(&["status"]), &["1 so far: it was broken for too long"]);
}

#[test]
fn a_run_that_outlasts_its_hook_is_shown() {
    let host = Host::running(&[]);
    let path = host.add_hook("hook", &on_signals(""), "await never");
    host.signal_hooks("a");
    assert!(host.hook_is("hook", "Running", "")["runningSince"].is_string());
    host.signal_hooks("b");
    fs::remove_file(path).unwrap();
    host.daemon().says("the hook hook has been removed, with 1 waiting tasks");
    assert_mentions(host.text(&["status"]), &["removed, and holds the queue main"]);
}
