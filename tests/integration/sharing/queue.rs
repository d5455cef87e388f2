//! The queue: what a request is told, backfill, moves and restarts.

use rustix::process::Signal;
use serde_json::json;

use super::*;

#[test]
fn a_request_is_told_its_place_and_a_short_one_passes_it() {
    let (host, _plugin) = Host::with_gpus(&[], &["a", "b"]);
    let holder = host.json(&["acquire", "holder", &gpus(1), "--time=2h"]);
    let _large = enqueue(&host, "large", &[&gpus(2), "--time=1h"]);
    let _long = enqueue(&host, "long", &[&gpus(1), "--time=3h"]);
    let queue = host.get("queue");
    assert_eq!(
        json!([queue[0]["position"], queue[1]["position"], names(items(&queue[1]["waitsFor"]))]),
        json!([1, 2, "holder large"])
    );
    let time = |value: &Value| value.as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let after_holder = |request: &Value| {
        time(&request["expectedStart"]).duration_since(time(&holder["until"])).as_secs_f64()
    };
    assert_eq!([after_holder(&queue[0]).round(), after_holder(&queue[1]).round()], [0.0, 3600.0]);
    assert_mentions(host.text(&["get", "grants"]), &["position 2 in the queue", "expected to start by"]);
    assert_eq!(words(&host.text(&["get", "queue"]))[2][..2], ["2", "long"]);

    host.cli(&["acquire", "hasty", &gpus(1)])
        .fails(1, &["with large", "give a --time under 1h59m to go first"]);
    host.text(&["run", &gpus(1), "--time=1h", "--", "true"]);
}

#[test]
fn the_order_outlasts_a_restart_even_if_the_first_client_is_the_last_to_return() {
    let (mut host, _plugin) = Host::with_gpus(&[], &["a"]);
    host.acquire("holder", 1);
    let [mut one, _two, gone, mut three] =
        ["one", "two", "gone", "three"].map(|name| enqueue(&host, name, &[&gpus(1)]));
    assert_eq!(host.text(&["move", "three", "first"]), "three moved to the front of the queue\n");
    host.cli(&["move", "holder", "last"]).fails(1, &["no request holder waits"]);
    let since = host.get("queue")[0]["since"].clone();

    three.freeze();
    host.daemon().signal(Signal::TERM);
    host.daemon.as_mut().unwrap().exit_code();
    drop(gone);
    host.start();
    host.serves(&host.registry("gpu"));
    host.text(&["release", "holder"]);
    let queue = host.get("queue");
    assert_eq!((names(&queue), &queue[0]["since"]), ("three one two".to_owned(), &since));
    three.signal(Signal::CONT);
    assert_eq!(three.exit_code(), Some(0));

    host.grant("one", |request| !request["reason"].to_string().contains("yet to ask"));
    host.cli(&["cancel", "three"]).fails(1, &["has its devices already; add --force"]);
    host.cli(&["cancel", "typo"]).fails(1, &["typo"]);
    assert_eq!(host.text(&["cancel", "two"]), "two cancelled\n");
    host.text(&["release", "three"]);
    assert_eq!(one.exit_code(), Some(0));
}

#[test]
fn a_request_that_no_release_can_satisfy_says_why_and_is_awaited_by_nobody() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    host.acquire("holder", 1);
    let _waiting = [enqueue(&host, "nine", &[&gpus(9)]), enqueue(&host, "one", &[&gpus(1)])];
    assert_eq!(
        Vec::from_iter(host.get("queue").iter().map(|it| names(items(&it["waitsFor"])))),
        ["", "holder"]
    );
    assert_mentions(host.text(&["get", "queue"]), &["0 of 1 devices free, with 9 asked for"]);
}

#[test]
fn a_request_may_wait_for_days() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    host.text(&["acquire", "job", &gpus(1), "--wait=30d"]);
    host.cli(&["acquire", "job", &gpus(1), "--wait=400d"]).fails(2, &["the longest allowed is 365d"]);
}
