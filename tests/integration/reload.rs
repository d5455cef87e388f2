//! Changes to the flag file of a running daemon.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

const WEB: &str = "--grant=web,device=example.com/gpu=1";

fn held(host: &Host) -> Vec<(String, Vec<String>)> {
    host.get("grants").iter().map(|grant| (grant["name"].as_str().unwrap().to_owned(), ids(grant))).collect()
}

#[test]
fn standing_grants_come_change_and_go_and_the_others_stay() {
    let (host, plugin) = Host::with_gpus(&[WEB], &["a", "b", "c", "d"]);
    host.text(&["wait"]);
    host.acquire("job", 1);
    let (web, job) = (host.spec("web"), host.spec("job"));
    assert_eq!(host.text(&["reload"]), "Nothing has changed.\n");

    for (line, devices) in [
        ("--grant=db,device-id=example.com/gpu=d", &["d"][..]),
        ("--grant=db,device=example.com/gpu=2", &["c", "d"]),
    ] {
        host.set_flags(&[WEB, line]);
        assert_eq!(host.text(&["reload"]), "Applied --grant.\n");
        host.text(&["wait", "db"]);
        assert_eq!(ids(&host.grant_is("db", "Ready")), devices);
    }
    assert_eq!((host.spec("web"), plugin.calls("Allocate")), (web, 4));

    host.set_flags(&["--grant=never,device=example.com/none=1"]);
    host.text(&["reload"]);
    host.grant_is("never", "Waiting");
    host.set_flags(&[]);
    host.text(&["reload"]);
    eventually(|| held(&host), |held| *held == [("job".into(), vec!["b".into()])]);
    assert_eq!(host.spec("job"), job);
}

#[test]
fn a_changed_standing_grant_comes_before_a_client_that_waits() {
    let (host, _plugin) = Host::with_gpus(&["--grant=web,device=example.com/gpu=2"], &["a", "b"]);
    host.text(&["wait"]);
    let _client = host.spawn(&["acquire", "job", &gpus(2), "--wait"]);
    host.grant_is("job", "Waiting");
    host.set_flags(&[WEB]);
    host.text(&["reload"]);
    host.text(&["wait", "web", "--timeout=20s"]);
    assert_eq!(held(&host), [("job".into(), vec![]), ("web".into(), vec!["a".into()])]);
}

#[test]
fn a_grant_that_is_just_what_a_new_line_asks_for_becomes_standing_for_good() {
    for by_restart in [false, true] {
        let (mut host, plugin) = Host::with_gpus(&[], &["a", "b"]);
        host.acquire("web", 1);
        host.set_flags(&[WEB]);
        if by_restart {
            host.start();
        }
        host.text(&["reload"]);
        host.cli(&["release", "web"]).fails(1, &["standing grant", "nodeplug reload"]);
        let store = rusqlite::Connection::open(host.scratch("state/nodeplug.db")).unwrap();
        let is_stored = || store.query_row("SELECT record ->> 'standing' FROM grants", [], |row| row.get(0));
        until(|| is_stored() == Ok(true));
        assert_eq!(plugin.calls("Allocate"), 1);
        host.set_flags(&[]);
        host.start();
        host.holds_nothing();
    }
}

#[test]
fn a_bad_file_changes_nothing_and_shows_until_it_is_put_right() {
    let (host, _plugin) = Host::with_gpus(&[ANY_PORT, WEB], &["a"]);
    host.text(&["wait"]);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let in_use = format!("--metrics-address={}", taken.local_addr().unwrap());
    for (line, cause) in [
        ("--log-level=loud", "nodeplug.flags:12"),
        (&in_use, "in use"),
        ("--metrics-address=203.0.113.77:0", "no address 203.0.113.77"),
    ] {
        host.set_flags(&[line]);
        host.cli(&["reload"]).fails(1, &["the old flags stay in use", cause]);
        assert_mentions(host.text(&["status"]), &[cause]);
        host.measures(&["nodeplug_last_reload_successful 0", r#"nodeplug_grants{state="Ready"} 1"#]);
    }
    assert_eq!(host.events("ReloadFailed").len(), 3);

    host.set_flags(&[ANY_PORT, WEB]);
    assert_eq!(host.text(&["reload"]), "Nothing has changed.\n");
    assert_eq!(host.json(&["status"])["attention"], json!([]));
    assert_eq!(host.events("GrantReleased").len(), 0);
}

#[test]
fn what_needs_a_restart_is_named_until_it_is_undone() {
    let host = Host::running(&[ANY_PORT]);
    host.set_flags(&[ANY_PORT, "--probe-period=1m", "--log-level=warn", "--get-info-timeout=5s"]);
    let reload = host.cli(&["reload"]);
    assert_eq!(reload.stderr, "warning: restart the daemon to apply --probe-period\n");
    assert_eq!(reload.succeeds(), "Applied --log-level.\n");
    let event = &host.events("FlagsReloaded")[0];
    assert_eq!(
        (&event["applied"], &event["needsRestart"]),
        (&json!(["--log-level"]), &json!(["--probe-period"]))
    );
    assert_mentions(
        host.cli(&["reload"]).stderr + &host.text(&["status"]),
        &["warning: restart", "--probe-period"],
    );
    host.measures(&["nodeplug_restart_needed 1"]);

    host.set_flags(&[ANY_PORT]);
    host.text(&["reload"]);
    host.measures(&["nodeplug_restart_needed 0"]);
}

#[test]
fn sighup_starts_and_stops_the_metrics_and_the_command_line_still_wins() {
    let mut host = Host::stopped(&[]);
    host.start_with(&["--log-format=text"]);
    host.set_flags(&[ANY_PORT, "--log-format=json"]);
    host.daemon().signal(Signal::HUP);
    host.daemon().says("INFO  reloaded the flags; applied --metrics-address\n");
    let address = host.metrics_address();
    assert_eq!(fetch(address, "/readyz").0, 200);

    host.set_flags(&[]);
    host.daemon().signal(Signal::HUP);
    until(|| TcpStream::connect(address).is_err());
}

#[test]
fn flags_that_cannot_be_read_again_are_not_taken_for_none() {
    let host = Host::stopped(&[WEB]);
    let (file, run_dir) =
        (host.scratch("nodeplug.flags"), format!("--run-dir={}", host.scratch("run").display()));
    let flags = fs::read_to_string(&file).unwrap();
    let words = flags.lines().filter(|line| !line.starts_with("--rescan")).collect::<Vec<_>>();
    let cases = [
        (r#"exec "$0" serve --flagfile=<(printf '%s\n' "$@")"#, "not a regular file"),
        (r#"exec "$0" serve "$@""#, "without a flag file"),
        (&format!(r#"exec "$0" serve {}"#, host.flagfile), "cannot read the flag file"),
    ];
    for (script, cause) in cases {
        let _daemon =
            Process::spawn(command("bash", &["-c", script, PROGRAM]).args(&words), &host.scratch(""));
        eventually(|| nodeplug(&["status", &run_dir]), |run| run.code == Some(0));
        if script.contains(&host.flagfile) {
            fs::remove_file(&file).unwrap();
        }
        nodeplug(&["reload", &run_dir]).fails(1, &[cause]);
        assert_mentions(nodeplug(&["get", "grants", &run_dir]).succeeds(), &["web"]);
    }
}

#[test]
fn the_control_group_comes_and_goes() {
    let host = Host::running(&[]);
    let group = format!("--control-group={}", rustix::process::getegid().as_raw());
    for (flags, mode) in [(&[&*group][..], 0o660), (&[], 0o600)] {
        host.set_flags(flags);
        assert_eq!(host.text(&["reload"]), "Applied --control-group.\n");
        assert_eq!(fs::metadata(host.scratch("run/control.sock")).unwrap().mode() & 0o777, mode);
    }
}
