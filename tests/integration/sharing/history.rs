//! `history`, `usage`, and the events across a restart.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use super::*;

fn hold_briefly(host: &Host, name: &str) {
    host.acquire(name, 1);
    host.text(&["release", name]);
}

#[test]
fn it_says_who_held_what_and_how_it_ended_also_after_a_crash() {
    let (mut host, _plugin) = Host::with_gpus(&[], &["a", "b"]);
    host.text(&["run", "finished", &gpus(2), "--", "true"]);
    let _job = host.spawn(&["run", "killed", &gpus(2), "--wait", "--", "sleep", "600"]);
    host.grant_is("killed", "Ready");
    let mut held = enqueue(&host, "held", &[&format!("--device-id={GPU}=b")]);
    host.text(&["release", "killed", "--force"]);
    assert_eq!(held.exit_code(), Some(0));
    hold_briefly(&host, "released");
    host.start();

    let all = history(&host, &[]);
    let endings = Vec::from_iter(all.iter().map(|hold| json!([hold["name"], hold["ending"]])));
    assert_eq!(
        json!(endings),
        json!([["held", null], ["released", "Released"], ["killed", "Killed"], ["finished", "Finished"]])
    );
    assert_eq!(all[0]["devices"], json!([{ "resource": GPU, "id": "b" }]));
    assert!(all[0]["until"].is_null() && all[0]["waitedSeconds"].as_f64() > Some(0.0));
    assert!(
        all[2]["since"].as_str() < all[2]["until"].as_str()
            && all[2]["until"].as_str() <= all[0]["since"].as_str()
    );

    let user = format!("--user={}", all[0]["user"].as_str().unwrap());
    let until = format!("--until={}", all[2]["since"].as_str().unwrap());
    let cases = [
        (&*user, "held released killed finished"),
        ("--user=4000001", ""),
        ("--id=a", "released killed finished"),
        ("--resource=example.com/nic", ""),
        ("killed", "killed"),
        (&until, "finished"),
        ("--since=0s", "held"),
    ];
    for (flag, expected) in cases {
        assert_eq!(names(&history(&host, &[flag])), expected, "{flag}");
    }
    assert_mentions(host.text(&["history"]), &["still held", "example.com/gpu: a, b"]);
    assert_eq!(host.text(&["history", "-o", "csv"]).lines().count(), 5);
    host.cli(&["history", "--since=1h", "--until=2h"]).fails(1, &["give an earlier --since"]);
}

#[test]
fn it_is_paged_and_bounded() {
    let (host, _plugin) = Host::with_gpus(&["--history-limit=1500"], &["a"]);
    let control = host.control();
    for number in 0..1600 {
        control.acquire(&number.to_string(), 1, PATIENCE).unwrap();
        control.release(&number.to_string()).unwrap();
    }
    let first = host.json(&["history", "--last=1200"]);
    let second = host.json(&["history", "--last=1200", &format!("--before={}", first["next"])]);
    let all = [items(&first["items"]), items(&second["items"])].concat();
    assert_eq!(names(&all), Vec::from_iter((100..1600).rev().map(|number| number.to_string())).join(" "));
    assert!(items(&first["items"]).len() == 1200 && second["next"].is_null());
    host.cli(&["history"]).fails(0, &["there are more; add --before="]);
}

#[test]
fn usage_sums_what_has_ended_and_what_is_held() {
    let (host, _plugin) = Host::with_gpus(&[], &["a", "b", "c"]);
    host.text(&["run", &gpus(2), "--", "sleep", "0.3"]);
    host.holds_nothing();
    host.acquire("held", 1);
    let end = jiff::Timestamp::now().round(jiff::Unit::Millisecond).unwrap();
    let time = |value: &Value| value.as_str().map_or(end, |text| text.parse().unwrap());
    let hours = |hold: &Value| {
        time(&hold["until"]).duration_since(time(&hold["since"])).as_secs_f64() / 3600.0
            * items(&hold["devices"]).len() as f64
    };
    let expected: f64 = history(&host, &[]).iter().map(hours).sum();
    let until = format!("--until={end}");
    let sum = &host.json(&["usage", &until])["items"][0];
    assert_eq!(json!([sum["resource"], sum["grants"]]), json!([GPU, 2]));
    assert!(
        expected > 0.6 / 3600.0 && (sum["deviceHours"].as_f64().unwrap() - expected).abs() < 1e-9,
        "{sum}"
    );

    let csv = host.text(&["usage", &until, "-o", "csv"]);
    assert!(
        csv.starts_with("user,uid,resource,device_hours,grants\n")
            && csv.ends_with(&format!("{GPU},{expected:.6},2\n")),
        "{csv}"
    );
    assert_eq!(words(&host.text(&["usage"]))[1][1..], [GPU, "0.00", "100%", "2"]);
}

#[test]
fn events_outlast_a_restart() {
    let (mut host, _plugin) = Host::with_gpus(&[], &["a"]);
    hold_briefly(&host, "job");
    host.daemon().signal(Signal::TERM);
    host.daemon.as_mut().unwrap().exit_code();
    host.start();
    assert_eq!(
        ["GrantAcquired", "GrantReleased", "DaemonStarted"].map(|kind| host.events(kind).len()),
        [1, 1, 2]
    );
}

#[test]
fn a_damaged_history_stops_no_grant_and_loses_none() {
    let (mut host, _plugin) = Host::with_gpus(&[], &["a"]);
    host.daemon().signal(Signal::TERM);
    host.daemon.as_mut().unwrap().exit_code();
    let file = host.scratch("state/history.db");
    fs::write(&file, "not a database").unwrap();
    host.start();
    host.serves(&host.registry("gpu"));
    hold_briefly(&host, "job");
    host.cli(&["history"]).fails(1, &["history.db", "to begin a new history"]);
    assert_mentions(&host.json(&["status"])["attention"], &["history.db"]);
    assert_eq!(fs::read_to_string(&file).unwrap(), "not a database");

    fs::remove_file(file).unwrap();
    host.start();
    assert_eq!(names(&history(&host, &[])), "job");
}
