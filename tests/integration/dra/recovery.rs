//! Resource claims that are put back, replaced or renamed under their grants.

use super::*;

fn back_up(host: &Host) -> String {
    let file = host.scratch("backup").display().to_string();
    host.text(&["backup", &file]);
    file
}

fn allocate_by_hand(machine: &Machine, claim: &str, device: &str) {
    machine.api.create(CLAIMS, &resource_claim(claim, json!({})));
    let results = json!([{ "request": "r", "driver": DRA, "pool": POOL, "device": device }]);
    let status = json!({ "status": { "allocation": { "devices": { "results": results } } } });
    machine.api.patch(&format!("{CLAIMS}/{claim}/status"), status);
}

#[test]
fn a_restore_keeps_the_claims_that_are_prepared_and_frees_those_that_were() {
    let mut machine = Machine::start(&[]);
    machine.api.create(CLAIMS, &resource_claim("old", json!({})));
    assert_eq!(machine.acquire("before", &["--claim=old"]), ["g0"]);
    let backup = back_up(&machine.host);
    machine.host.text(&["release", "before"]);
    let _job = machine.host.spawn(&["run", "live", "--device=gpu", "--", "sleep", "600"]);
    assert_eq!(granted(&machine.host.grant_is("live", "Ready")), ["g0"]);

    machine.host.daemon = None;
    machine.host.text(&["restore", &backup]);
    machine.host.start();

    assert_eq!(machine.acquire("after", &["--claim=old", "--wait=30s"]), ["g1"]);
    assert_eq!(Vec::from_iter(machine.claims().iter().map(allocated)), [["g0"], ["g1"]]);
}

#[test]
fn an_allocation_is_not_used_while_another_claim_has_its_device_prepared() {
    let machine = Machine::start(&[]);
    assert_eq!(machine.acquire("first", &["--device=gpu"]), ["g0"]);
    allocate_by_hand(&machine, "stale", "g0");

    machine
        .host
        .cli(&["acquire", "second", "--claim=stale"])
        .fails(1, &["g0", "default/first-", "still uses"]);
    let _client = machine.wait_for("second", &["--claim=stale"]);
    machine.host.text(&["release", "first"]);
    assert_eq!(granted(&machine.host.grant_is("second", "Ready")), ["g0"]);
}

#[test]
fn a_claim_that_has_lost_its_finalizers_still_gives_up_its_devices() {
    let machine = Machine::start(&[]);
    machine.api.create(CLAIMS, &resource_claim("shared", json!({})));
    for later_grants in [&[][..], &["second"]] {
        machine.acquire("first", &["--claim=shared"]);
        // `kubectl replace` has this effect.
        machine.api.patch(&format!("{CLAIMS}/shared"), json!({ "metadata": { "finalizers": null } }));
        for name in later_grants {
            machine.acquire(name, &["--claim=shared"]);
        }
        for name in ["first"].iter().chain(later_grants) {
            machine.host.text(&["release", name]);
        }
        let claim = &machine.claims()[0];
        assert_eq!((allocated(claim).len(), &claim["metadata"]["finalizers"]), (0, &Value::Null));
    }
}

#[test]
fn the_node_keeps_its_name_while_grants_hold_claims() {
    let mut machine = Machine::start(&[]);
    machine.acquire("held", &["--device=gpu"]);
    machine.host.start_with(&["--node-name=n2"]);
    let status = machine.host.json(&["status"]);
    assert_eq!(status["api"]["node"], "n1");
    assert_mentions(status["attention"].to_string(), &["the node cannot be named n2 yet"]);

    machine.host.text(&["release", "held"]);
    machine.holds_nothing();
    machine.host.start_with(&["--node-name=n2"]);
    assert_eq!(machine.host.json(&["status"])["api"]["node"], "n2");
}

#[test]
fn an_allocation_is_not_used_while_another_claim_with_its_device_is_being_prepared() {
    let machine = Machine::start(&[]);
    for name in ["a", "b"] {
        allocate_by_hand(&machine, name, "g0");
    }
    machine.plugin.hang();
    let _first = machine.host.spawn(&["acquire", "first", "--claim=a"]);
    machine.plugin.await_call("prepare a");
    machine.host.cli(&["acquire", "second", "--claim=b"]).fails(1, &["default/a still uses"]);
    machine.plugin.mend();
    assert_eq!(granted(&machine.host.grant_is("first", "Ready")), ["g0"]);
}
