//! Limits, the queue, cordons and the history, for DRA devices.

use super::*;

#[test]
fn a_limit_counts_devices_however_they_are_asked_for() {
    let machine = Machine::start(&["--limit=everyone,device=gpu=2"]);
    let host = &machine.host;
    machine.api.create(CLAIMS, &resource_claim("three", json!({ "count": 3 })));
    machine.api.create(CLAIMS, &resource_claim("two", json!({ "count": 2 })));
    for flag in ["--device=gpu=3", &format!("--device={EXTENDED}=3"), "--claim=three"] {
        host.cli(&["acquire", "job", flag, "--wait"]).fails(1, &["is 2 of gpu", "ask for fewer"]);
    }
    assert!(machine.plugin.calls().is_empty());

    machine.acquire("first", &["--device=gpu"]);
    let mut second = machine.wait_for("second", &["--claim=two"]);
    host.grant("second", |request| request["reason"].to_string().contains("and 1 held"));
    host.text(&["release", "first"]);
    assert_eq!(second.exit_code(), Some(0));
    let history = host.json(&["history", "first"]);
    assert_eq!(history["items"][0]["counts"], json!({ DRA: 1 }));
}

#[test]
fn a_short_request_passes_the_first_in_line_and_root_can_move_one() {
    let machine = Machine::start(&[]);
    let host = &machine.host;
    machine.acquire("holder", &["--device=gpu=3", "--time=2h"]);
    let mut large = machine.wait_for("large", &["--device=gpu=4"]);
    host.grant("large", |request| request["expectedStart"].is_string() && request["position"] == 1);
    host.cli(&["acquire", "long", "--device=gpu", "--time=3h"]).fails(1, &["kept for large"]);
    assert_eq!(machine.acquire("short", &["--device=gpu", "--time=1h"]), ["g3"]);
    host.text(&["release", "short"]);

    let mut urgent = machine.wait_for("urgent", &["--device=gpu"]);
    host.text(&["move", "urgent", "first"]);
    assert_eq!(urgent.exit_code(), Some(0));
    assert!(large.is_running());
}

#[test]
fn a_first_that_has_long_to_wait_starves_nobody_behind_it() {
    let machine = Machine::start(&[]);
    let host = &machine.host;
    machine.acquire("months", &["--device=gpu", "--time=90d"]);
    machine.acquire("hours", &["--device=gpu", "--time=2h"]);
    let _all = machine.wait_for("all", &["--device=gpu=4"]);
    // This one would delay the first, so nothing is kept for it.
    let _endless = machine.wait_for("endless", &["--device=gpu=3"]);
    machine.acquire("small", &["--device=gpu", "--time=3h"]);
    host.text(&["release", "small"]);

    let mut three = machine.wait_for("three", &["--device=gpu=3", "--time=1d"]);
    host.cli(&["acquire", "small", "--device=gpu", "--time=3h"]).fails(1, &["kept for"]);
    machine.acquire("short", &["--device=gpu", "--time=1h"]);
    host.text(&["release", "short"]);
    host.text(&["release", "hours"]);
    assert_eq!(three.exit_code(), Some(0));
}

#[test]
fn a_device_that_is_used_without_a_grant_is_not_allocated() {
    let machine = Machine::with_devices(&[], vec![device(0), device(1)]);
    let host = &machine.host;
    let file = Terminal::new();
    machine.plugin.give_file("g0", &file.path);
    let outsider = file.sleeper(host);
    assert_eq!(machine.acquire("first", &["--device=gpu"]), ["g1"]);
    let named = &host.json(&["status"])["outsiders"][0];
    assert_eq!(json!([named["pid"], named["id"]]), json!([outsider.pid(), "rack/g0"]));

    let mut second = machine.wait_for("second", &["--device=gpu"]);
    drop(outsider);
    assert_eq!(second.exit_code(), Some(0));
}

#[test]
fn a_selector_chooses_devices_by_their_attributes() {
    let machine = Machine::start(&[]);
    machine.acquire("job", &["--device=gpu", &where_index("== 3")]);
    let chosen = machine.host.json(&["get", "devices", DRA, "-l", "model=A1,index>1,!grant"]);
    let ids = items(&chosen["items"][0]["devices"]).iter().map(|device| &device["id"]);
    assert_eq!(Vec::from_iter(ids), ["rack/g2"]);
}

#[test]
fn the_order_outlasts_a_restart() {
    let mut machine = Machine::with_devices(&[], vec![device(0)]);
    machine.acquire("holder", &["--device=gpu"]);
    let mut clients = ["one", "two", "three"].map(|name| machine.wait_for(name, &["--device=gpu"]));
    clients[0].freeze();
    machine.host.json(&["status"]);
    machine.host.start();
    machine.host.text(&["release", "holder"]);
    clients[0].signal(rustix::process::Signal::CONT);
    for (client, name) in clients.iter_mut().zip(["one", "two", "three"]) {
        assert_eq!(client.exit_code(), Some(0), "{name}");
        machine.host.text(&["release", name]);
    }
}

#[test]
fn a_cordoned_device_is_not_allocated() {
    let mut machine = Machine::with_devices(&[], vec![device(0), device(1)]);
    eventually(|| machine.host.cli(&["cordon", "gpu", "g0", "--reason=fan"]), |run| run.code == Some(0));
    machine.host.start();
    machine.host.serves(&machine.host.registry("dra"));
    let host = &machine.host;
    assert_eq!(machine.acquire("first", &["--device=gpu", "--wait"]), ["g1"]);
    host.cli(&["acquire", "second", "--device=gpu"]).fails(1, &["cordoned"]);
    assert_mentions(host.text(&["get", "devices", DRA]), &["rack/g0", "fan"]);
    let mut second = machine.wait_for("second", &["--device=gpu"]);
    host.text(&["uncordon", DRA, "rack/g0"]);
    assert_eq!(second.exit_code(), Some(0));
}
