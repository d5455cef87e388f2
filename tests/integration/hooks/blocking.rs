//! Hooks that must succeed before a released device is handed out again.

use std::fs;

use serde_json::json;

use super::*;
use crate::support::*;

fn blocking(rest: &str) -> String {
    on_events("GrantReleased", &format!("name: wipe, blocking: true, {rest}"))
}

/// With the grant `job`, which holds the only device.
fn with_job(action: &str) -> (Host, Fake) {
    let (host, plugin) = Host::with_gpus(&[QUICK_RETRIES, "--hook-max-attempts=1"], &["a"]);
    host.add_hook("wipe", &blocking(""), action);
    host.acquire("job", 1);
    (host, plugin)
}

#[track_caller]
fn is_held_by(host: &Host, cause: &str) {
    host.grant("job", |grant| grant["error"].as_str().is_some_and(|error| error.contains(cause)));
    host.cli(&["acquire", "next", &gpus(1)]).fails(1, &["job", "waiting for the hook wipe"]);
}

fn await_stored_hook(host: &Host) {
    let store = rusqlite::Connection::open(host.scratch("state/nodeplug.db")).unwrap();
    until(|| store.query_row("SELECT count(*) FROM hooks", [], |row| row.get(0)) == Ok(1));
}

#[test]
fn the_devices_go_to_the_next_user_only_after_the_hook_has_succeeded() {
    let (host, plugin) = with_job("await go");
    host.add_hook("observer", &on_events("GrantReleased", "queue: other"), "");
    let release = host.cli(&["release", "job"]);
    release.fails(0, &["job keeps its devices until the hook wipe has succeeded"]);
    let context = host.runs("wipe", 1).concat().remove(0);
    let event = &context["event"];
    assert_eq!(
        json!([context["binding"], event["type"], event["name"], ids(event)]),
        json!(["wipe", "GrantReleased", "job", ["a"]])
    );
    assert_eq!(host.grant_is("job", "Releasing")["blockedBy"], json!([{"hook": "wipe", "binding": "wipe"}]));
    host.cli(&["acquire", "next", &gpus(1)]).fails(1, &["waiting for the hook wipe"]);
    host.cli(&["release", "job", "--force"]).fails(0, &["keeps its devices"]);

    let mut next = host.spawn(&["acquire", "next", &gpus(1), "--wait"]);
    host.grant_is("next", "Waiting");
    assert!(plugin.answered().len() == 1 && host.events("GrantReleased").is_empty() && host.cdi_files() == 0);
    host.touch("go");
    assert_eq!(next.exit_code(), Some(0));
    host.runs("observer", 1);
    host.hook_is("wipe", "Ready", "");
    assert_eq!(host.lines("order"), ["wipe", "observer"]);
}

#[test]
fn what_is_owed_outlasts_failures_restarts_and_the_loss_of_the_hook() {
    let (mut host, _plugin) = with_job("exit 1");
    host.add_hook("first", &blocking(""), "");
    host.text(&["release", "job"]);
    let released = host.runs("wipe", 3)[0][0]["event"]["time"].clone();
    host.grant("job", |grant| grant["blockedBy"] == json!([{"hook": "wipe", "binding": "wipe"}]));
    is_held_by(&host, "hook wipe: it failed (exit status: 1)");
    assert_mentions(host.text(&["status"]), &["grant job: ", "nodeplug release job --skip-hooks"]);

    host.script("wipe", "exit 0");
    is_held_by(&host, "its configuration is wrong");
    host.write_hook("wipe", ON_STARTUP, "");
    is_held_by(&host, "no longer has the blocking binding \"wipe\"");
    fs::remove_file(host.scratch("hooks/wipe")).unwrap();
    is_held_by(&host, "it is missing");
    host.start();
    host.offers(GPU, &["a"]);
    is_held_by(&host, "it is missing");

    host.write_hook("wipe", &blocking(""), "");
    host.holds_nothing();
    assert_eq!(host.runs("wipe", 1).pop().unwrap()[0]["event"]["time"], released);
    assert_eq!(host.runs("first", 1).len(), 1);
}

#[test]
fn a_run_whose_file_changes_meanwhile_does_not_count() {
    let (host, _plugin) = with_job("await go");
    host.text(&["release", "job"]);
    host.runs("wipe", 1);
    host.write_hook("wipe", &blocking(""), "exit 1");
    host.touch("go");
    is_held_by(&host, "it failed (exit status: 1)");
}

#[test]
fn a_hook_blocks_while_it_is_loading_or_broken_and_not_once_it_is_removed() {
    let (mut host, _plugin) = with_job("");
    await_stored_hook(&host);
    host.daemon = None;
    host.script("wipe", "await loaded; exit 1");
    host.start();
    host.offers(GPU, &["a"]);
    host.cli(&["release", "job"]).fails(0, &["until the hook wipe has succeeded"]);
    host.touch("loaded");
    is_held_by(&host, "--config failed");
    host.text(&["release", "job", "--skip-hooks"]);

    fs::remove_dir_all(host.scratch("hooks")).unwrap();
    eventually(|| host.text(&["status"]), |status| status.contains("releases are still blocked by wipe"));
    host.put(".keep", 0o644, "");
    eventually(|| host.text(&["status"]), |status| !status.contains("still blocked"));
    host.acquire("job", 1);
    assert_eq!(host.cli(&["release", "job"]).stderr, "");
    host.holds_nothing();
}

#[test]
fn a_directory_that_is_empty_at_the_start_may_be_unmounted_and_one_that_is_emptied_is_not() {
    let (mut host, _plugin) = with_job("");
    await_stored_hook(&host);
    host.daemon = None;
    fs::remove_file(host.scratch("hooks/wipe")).unwrap();
    host.start();
    host.offers(GPU, &["a"]);
    host.text(&["release", "job"]);
    is_held_by(&host, "it is missing");
    assert_mentions(host.text(&["status"]), &["releases are still blocked by wipe", "such as .keep"]);
    host.add_hook("wipe", &blocking(""), "");
    host.holds_nothing();

    fs::remove_file(host.scratch("hooks/wipe")).unwrap();
    eventually(|| host.get("hooks"), Vec::is_empty);
    host.acquire("job", 1);
    assert_eq!(host.cli(&["release", "job"]).stderr, "");
    host.daemon().says("grants no longer wait for the hook wipe");
}

#[test]
fn a_hook_that_is_moved_aside_for_a_moment_goes_on_blocking() {
    let (host, _plugin) = with_job("");
    let (path, aside) = (host.scratch("hooks/wipe"), host.scratch("hooks/wipe~"));
    fs::rename(&path, &aside).unwrap();
    // A script in lib/ draws a warning, which tells us that a scan has seen the gap.
    host.put("lib/script", 0o755, "");
    host.daemon().says("lib/script is in lib/");
    host.cli(&["release", "job"]).fails(0, &["until the hook wipe has succeeded"]);
    fs::rename(&aside, &path).unwrap();
    host.holds_nothing();
    assert_eq!(names(&host.runs("wipe", 1)), "job");
}

#[test]
fn a_hook_that_ran_before_a_restart_is_not_said_to_have_missed_the_release() {
    let (mut host, _plugin) = with_job("await go");
    let config = format!("{{configVersion: v1, {}}}", blocking("queue: other"));
    host.script("quick", &format!("[ ! -e restarted ] || await loaded; echo '{config}'"));
    host.hook_is("quick", "Ready", "");
    host.cli(&["release", "job"]);
    host.grant("job", |grant| grant["blockedBy"] == json!([{"hook": "wipe", "binding": "wipe"}]));

    host.daemon = None;
    ["restarted", "go"].into_iter().for_each(|file| host.touch(file));
    host.start();
    host.holds_nothing();
    host.touch("loaded");
    assert_eq!(host.hook_is("quick", "Ready", "")["warning"], json!(null));
}

#[test]
fn a_hook_that_is_renamed_blocks_under_its_old_name_until_it_has_loaded() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    let config = format!("{{configVersion: v1, {}}}", blocking(""));
    let path = host.script("wipe", &format!("[ \"${{0##*/}}\" = wipe ] || await loaded; echo '{config}'"));
    host.hook_is("wipe", "Ready", "");
    host.acquire("job", 1);
    fs::rename(&path, host.scratch("hooks/renamed")).unwrap();
    host.hook_is("renamed", "Loading", "");
    host.text(&["release", "job"]);
    is_held_by(&host, "it is missing");
    host.text(&["release", "job", "--skip-hooks"]);

    host.touch("loaded");
    assert_mentions(&host.hook_is("renamed", "Ready", "")["warning"], &["freed while it was not loaded"]);
    host.acquire("job", 1);
    host.text(&["release", "job"]);
    host.holds_nothing();
}

#[test]
fn the_filter_of_a_file_that_has_changed_spares_no_grant() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    host.add_hook("wipe", &blocking("jqFilter: 'false'"), "");
    host.acquire("job", 1);
    let config = format!("{{configVersion: v1, {}}}", blocking(""));
    host.script("wipe", &format!("echo \"$1\" >>calls; await loaded; echo '{config}'"));
    host.await_lines("calls", 1);
    host.text(&["release", "job"]);
    host.cli(&["acquire", "next", &gpus(1)]).fails(1, &["waiting for the hook wipe"]);
    host.touch("loaded");
    host.holds_nothing();
    assert_eq!(host.lines("calls"), ["--config", ""]);
}

#[test]
fn an_override_ends_the_run_before_it_frees_the_devices() {
    let (host, _plugin) = with_job("trap '' TERM; echo $$ >pid; await never");
    host.text(&["release", "job"]);
    let pid = host.await_lines("pid", 1).remove(0);
    assert_eq!(host.cli(&["release", "job", "--skip-hooks"]).stderr, "");
    assert!(has_ended(&pid) && host.get("grants").is_empty());
    host.daemon().says("the grant job is released without its blocking hooks");
    assert_eq!(host.events("GrantReleased")[0]["skippedHooks"], json!([{"hook": "wipe", "binding": "wipe"}]));
    assert_eq!(host.hook_is("wipe", "Ready", "")["queued"], 0);
}

#[test]
fn a_filter_chooses_the_grants_and_one_that_fails_holds_up_no_other() {
    let (host, _plugin) = Host::with_gpus(&[QUICK_RETRIES], &["a", "b", "c", "d"]);
    let filter = r#"jqFilter: 'if .name == "odd" then error("odd") else .name != "spared" end'"#;
    host.add_hook("wipe", &blocking(filter), "! grep -q stuck $BINDING_CONTEXT_PATH");
    for name in ["odd", "stuck", "spared", "wiped"] {
        host.acquire(name, 1);
        host.text(&["release", name]);
    }
    let grants =
        eventually(|| host.get("grants"), |it| it.len() == 2 && it.iter().all(|it| it["error"].is_string()));
    assert_mentions(&grants[0]["error"], &["the jqFilter", "odd"]);
    assert_mentions(&grants[1]["error"], &["exit status: 1", "stuck"]);
    let runs = names(&host.runs("wipe", 2));
    assert_eq!(runs.split(' ').filter(|run| *run != "stuck").collect::<Vec<_>>(), ["wiped"]);
    assert!(host.events("HookRecovered").is_empty());
}

#[test]
fn the_hook_waits_for_the_command_and_sees_every_device() {
    let devices: Vec<_> = (0..300).map(|id| id.to_string()).collect();
    let (host, _plugin) = Host::with_gpus(&[], &devices.iter().map(String::as_str).collect::<Vec<_>>());
    host.add_hook("wipe", &blocking(""), "");
    let command = host.spawn(&["run", "job", &gpus(300), "--", "sleep", "600"]);
    host.grant_is("job", "Ready");
    host.cli(&["release", "job"]).fails(0, &["while in use by process", "until the hook wipe"]);
    assert!(host.hook_is("wipe", "Ready", "")["lastRun"].is_null());
    drop(command);
    host.holds_nothing();
    assert_eq!(ids(&host.runs("wipe", 1)[0][0]["event"]).len(), 300);
}

#[test]
fn a_grant_that_failed_owes_nothing_and_a_standing_one_that_was_removed_does() {
    let standing = format!("--grant=job,device={GPU}=1");
    let (mut host, _plugin) = Host::with_gpus(&[&standing], &["a", "b"]);
    host.add_hook("wipe", &blocking(""), "await go");
    host.grant_is("job", "Ready");
    host.cli(&["acquire", "failed", &gpus(1), "--volume=none:/data"]).fails(1, &["none"]);
    eventually(|| host.get("grants"), |grants| grants.len() == 1);
    host.set_flags(&[]);
    host.start();
    host.runs("wipe", 1);
    host.grant_is("job", "Releasing");
    host.touch("go");
    host.holds_nothing();
    assert_eq!(names(&host.runs("wipe", 1)), "job");
}

#[test]
fn volumes_do_not_wait_for_the_hook_and_a_forced_release_does() {
    let (mut host, _plugin) = Host::with_gpus(&[], &["a"]);
    host.add_hook("wipe", &blocking("jqFilter: '.devices != []'"), "await go; rm go");
    let source = format!("hostPath: {{path: {}}}", host.scratch("").display());
    let modes = |manifest: String| manifest.replace("ReadWriteOnce", "ReadWriteOncePod");
    host.apply(&modes(host.volume("disk", "1Gi", &source) + &claim("data", "1Gi", ""))).succeeds();
    let volume = "--volume=data:/data";
    host.text(&["acquire", "job", &gpus(1), volume]);
    host.text(&["release", "job"]);
    host.start();
    host.text(&["acquire", "other", volume]);
    host.text(&["release", "other"]);
    host.grant_is("job", "Releasing");
    host.touch("go");
    host.offers(GPU, &["a"]);
    host.holds_nothing();

    let mut command = host.spawn(&["run", "job", &gpus(1), volume, "--", "sleep", "600"]);
    host.grant_is("job", "Ready");
    host.cli(&["release", "job", "--force"]).fails(0, &["until the hook wipe"]);
    assert!(!command.is_running());
    host.cli(&["acquire", "next", &gpus(1)]).fails(1, &["held by job"]);
    host.touch("go");
    host.text(&["acquire", "next", &gpus(1), "--wait=30s"]);
}

#[test]
fn a_release_waits_for_a_hook_that_has_yet_to_say_whether_it_blocks() {
    for (config, wipes) in [(blocking(""), 1), (on_events("GrantAcquired", ""), 0)] {
        for is_there_at_start in [true, false] {
            let mut host = Host::stopped(&[]);
            let add_hook = |host: &Host| {
                let answer = format!("await loaded; echo 'configVersion: v1'; echo '{config}'; exit");
                let note = "grep -q GrantReleased \"$BINDING_CONTEXT_PATH\" && echo >>wiped; true";
                host.script("wipe", &format!("if [ \"$1\" = --config ]; then {answer}; fi; {note}"));
            };
            host.put(".keep", 0o644, "");
            is_there_at_start.then(|| add_hook(&host));
            host.start();
            let _plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
            host.acquire("job", 1);
            (!is_there_at_start).then(|| add_hook(&host));
            host.cli(&["release", "job"]).fails(0, &["until the hook wipe"]);
            host.start();
            host.grant_is("job", "Releasing");

            host.touch("loaded");
            host.text(&["acquire", "next", &gpus(1), "--wait=30s"]);
            assert_eq!(host.lines("wiped").len(), wipes);
        }
    }
}

/// The hook makes a file at each of its steps, and stops there if the file `stop-` and that name exists.
#[test]
fn no_device_is_handed_out_unwiped_whenever_the_daemon_is_killed() {
    const STEPS: [&str; 3] = ["began", "wiped", "ended"];
    let (mut host, _plugin) = Host::with_gpus(&[], &["a"]);
    let action = "reach() { touch $1; while [ -e stop-$1 ]; do sleep 0.01; done; }; reach began; rm -f dirty; reach wiped; : >ended";
    host.add_hook("wipe", &blocking(""), action);
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..32 {
        host.control().acquire(&format!("job{round}"), 1, PATIENCE).unwrap();
        assert!(!host.scratch("dirty").exists(), "round {round}");
        host.touch("dirty");
        STEPS.iter().for_each(|step| drop(fs::remove_file(host.scratch(step))));

        // Each fourth kill comes as the release is first written to the store.
        let step = STEPS.get(round % 4);
        let stop = format!("stop-{}", step.unwrap_or(&STEPS[0]));
        host.touch(&stop);
        let control = host.control();
        let touches = Touches::watch(&host, &["state"]);
        let release = std::thread::spawn(move || control.release(&format!("job{round}")));
        let is_reached =
            step.map_or_else(|| touches.reach(1), |step| spin_until(|| host.scratch(step).exists()));
        spin_for(random.u64(..2000));
        host.daemon = None;
        assert!(is_reached, "round {round} has not come to its kill point");
        assert_eq!(host.scratch("dirty").exists(), matches!(step, None | Some(&"began")), "round {round}");

        fs::remove_file(host.scratch(&stop)).unwrap();
        host.start();
        let _ = release.join().unwrap();
        host.text(&["release", &format!("job{round}")]);
    }
}
