//! What a run finds around it, and what becomes of its output.

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use super::*;
use crate::support::*;

const FILES: &str = "$BINDING_CONTEXT_PATH $METRICS_PATH $KUBERNETES_PATCH_PATH $CONVERSION_RESPONSE_PATH \
                     $ADMISSION_RESPONSE_PATH $VALIDATING_RESPONSE_PATH";

#[test]
fn a_run_has_its_directory_private_files_and_nothing_else_of_the_daemon() {
    let mut host = Host::stopped(&["--hook-env=SET = a b", "--hook-env=PASSED_*"]);
    let script = format!(
        "#!/bin/sh\n[ \"$1\" ] && echo onStartup: 1 && {{ pwd; cat; }} >{top}/config && exit\n\
         env >{top}/env; ls /proc/self/fd >{top}/descriptors; {PROGRAM} get hooks >{top}/client\n\
         echo {FILES} >{top}/files; {{ pwd; echo $#; cat; stat -c %a:%s $(dirname $METRICS_PATH)/ {FILES}; }} >{top}/found\n",
        top = host.scratch("").display()
    );
    host.put(".real", 0o755, &script);
    host.put("dir/.keep", 0o644, "");
    std::os::unix::fs::symlink("../.real", host.scratch("hooks/dir/link")).unwrap();
    let mut daemon = host.command(&["serve"]);
    daemon.envs([("SECRET", "1"), ("WATCHDOG_USEC", "60000000"), ("PASSED_ON", "2"), ("LC_TIME", "C")]);
    host.daemon = Some(Process::spawn(daemon.stdin(fs::File::open(PROGRAM).unwrap()), &host.scratch("")));
    host.await_lines("found", 9);
    host.hook("dir/link", |hook| hook["lastRun"]["result"] == "Succeeded");

    let (run, hooks) = (host.lines("found"), host.scratch("hooks").display().to_string());
    assert_eq!(host.lines("config"), [&*hooks]);
    assert_eq!(run[..2], [&format!("{hooks}/dir"), "0"]);
    assert!(
        run[2].starts_with("700:") && run[3..] == ["600:26", "600:0", "600:0", "600:0", "600:0", "600:0"],
        "{run:?}"
    );
    let inherited = Run::of(Command::new("ls").arg("/proc/self/fd")).succeeds();
    assert_eq!(host.lines("descriptors"), inherited.lines().collect::<Vec<_>>());
    assert_mentions(host.lines("client").join("\n"), &["dir/link  Running"]);
    let environment = host.lines("env").join("\n");
    assert_mentions(&environment, &["SET=a b", "PASSED_ON=2", "LC_TIME=C", "\nPATH="]);
    assert!(!environment.contains("SECRET") && !environment.contains("WATCHDOG"), "{environment}");
    let files = host.lines("files").remove(0);
    assert_eq!(files.split(' ').nth(4), files.split(' ').nth(5));
    assert_eq!(fs::read_dir(host.scratch("run/hook-runs")).unwrap().count(), 0);
}

#[test]
fn the_oom_killer_takes_a_hook_before_the_daemon() {
    let host = Host::running(&[]);
    host.add_hook("hook", ON_STARTUP, "echo $$ >pid; await never");
    let score = |pid: &str| -> i32 {
        fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).unwrap().trim().parse().unwrap()
    };
    let (hook, expected) = (host.await_lines("pid", 1).remove(0), (score("self") + 500).min(1000));
    eventually(|| score(&hook), |score| *score == expected);
}

#[test]
fn a_flag_keeps_the_files_until_a_start_without_it() {
    let mut host = Host::running(&["--debug-keep-tmp-files"]);
    host.add_hook("hook", ON_STARTUP, "echo $BINDING_CONTEXT_PATH >>path");
    host.daemon().says("hook hook: its files are kept in");
    let kept = host.lines("path").remove(0);
    assert_eq!(fs::read_to_string(&kept).unwrap(), "[{\"binding\":\"onStartup\"}]\n");
    host.set_flags(&[]);
    host.start();
    host.await_lines("path", 2);
    assert!(fs::metadata(kept).is_err());
}

#[test]
fn output_reaches_the_log_as_text_or_as_its_own_json() {
    let action = r#"printf 'plain \033[2J\n'; printf '{"level": "error",\n' >&2; printf '"msg": "hot", "gpu": {"id": 1}}' >&2"#;
    let host = Host::running(&["--log-format=json", "--log-proxy-hook-json-key=fromHook"]);
    host.add_hook("hook", &on_signals("name: my binding, queue: q"), action);
    host.signal_hooks("a");
    host.hook("hook", |hook| hook["lastRun"].is_object());
    let record = |output: &str| {
        let log = host.daemon().output();
        let mut records = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let mut record = records.find(|record| record["output"] == output).unwrap();
        record.as_object_mut().unwrap().retain(|key, _| key != "time" && key != "output");
        record
    };
    let with = |own: Value| {
        let mut record = json!({"hook": "hook", "binding": "my binding", "event": "nodeplug", "task": "HookRun", "queue": "q"});
        record.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
        record
    };
    assert_eq!(record("stdout"), with(json!({"level": "info", "message": "plain \\u{1b}[2J"})));
    assert_eq!(
        record("stderr"),
        with(json!({"level": "error", "message": "hot", "fromHook": true, "hook_gpu": {"id": 1}}))
    );

    host.set_flags(&["--log-proxy-hook-json-key=fromHook"]);
    host.text(&["reload"]);
    host.signal_hooks("b");
    host.daemon().says(
        "ERROR hot hook=hook binding=\"my binding\" event=nodeplug task=HookRun queue=q output=stderr fromHook=true hook_gpu={\"id\":1}\n",
    );
}

#[test]
fn a_stop_waits_for_a_run_and_serves_meanwhile() {
    let mut host = Host::running(&[]);
    host.add_hook("first", ON_STARTUP, "await go; touch finished");
    host.runs("first", 1);
    host.add_hook("second", ON_STARTUP, "");
    host.daemon().signal(Signal::TERM);
    host.daemon().says("waiting up to 30s for the hook first");
    host.text(&["status"]);
    host.touch("go");
    assert_eq!(host.daemon.as_mut().unwrap().exit_code(), Some(0));
    assert!(host.scratch("finished").exists() && host.lines("order") == ["first"]);
}

#[test]
fn a_stop_ends_a_run_that_outlasts_its_time_and_a_config_call() {
    // Longer than the time in which a daemon with no hooks has to stop.
    let mut host = Host::running(&["--hook-stop-timeout=4s"]);
    host.add_hook("runs", ON_STARTUP, "echo $$ >>pids; await never");
    host.script("loads", "echo $$ >>pids; await never");
    let pids = host.await_lines("pids", 2);
    host.daemon().signal(Signal::TERM);
    assert_eq!(host.daemon.as_mut().unwrap().exit_code(), Some(0));
    assert!(pids.iter().all(|pid| has_ended(pid)));
}
