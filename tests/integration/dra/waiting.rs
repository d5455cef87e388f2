//! Requests that wait for DRA devices, and for their binding conditions.

use super::*;

#[test]
fn requests_are_met_in_the_order_in_which_they_came() {
    let machine = Machine::start(&[]);
    let host = &machine.host;
    machine.api.create(CLAIMS, &resource_claim("one", json!({})));
    machine.acquire("a", &["--device=gpu=2"]);
    machine.acquire("b", &["--device=gpu=1"]);
    let mut absurd = machine.wait_for("absurd", &["--device=gpu=5"]);
    let mut large = machine.wait_for("large", &["--device=gpu=4"]);
    let mut small = machine.wait_for("small", &["--claim=one"]);
    host.cli(&["acquire", "late", "--device=gpu"]).fails(1, &["1 kept for large"]);

    host.text(&["release", "a"]);
    host.cli(&["acquire", "late", "--device=gpu"]).fails(1, &["3 kept for large"]);
    host.text(&["release", "b"]);
    assert_eq!(large.exit_code(), Some(0));
    assert!(small.is_running());
    host.text(&["release", "large"]);
    assert_eq!(small.exit_code(), Some(0));

    // A request that is withdrawn keeps nothing.
    let withdrawn = machine.wait_for("withdrawn", &["--device=gpu=4"]);
    let mut last = machine.wait_for("last", &["--device=gpu=3"]);
    drop(withdrawn);
    assert_eq!(last.exit_code(), Some(0));
    assert!(absurd.is_running());
    assert_eq!(machine.claims().len(), 2);
}

#[test]
fn a_request_for_a_standing_grants_devices_holds_up_nobody() {
    let machine = Machine::start(&["--grant=web,device=gpu"]);
    machine.host.text(&["wait", "web"]);
    let _all = machine.wait_for("all", &["--device=gpu=4"]);
    assert_eq!(machine.acquire("rest", &["--device=gpu=3"]), ["g1", "g2", "g3"]);
}

#[test]
fn a_request_is_met_by_a_new_slice_or_a_lifted_taint() {
    let machine = Machine::with_devices(&[], vec![device(0)]);
    let rules = "/apis/resource.k8s.io/v1/devicetaintrules";
    let spec =
        json!({ "deviceSelector": { "device": "g0" }, "taint": { "key": "repair", "effect": "NoSchedule" } });
    machine.api.create(rules, &json!({ "metadata": { "name": "repair" }, "spec": spec }));
    eventually(
        || machine.host.text(&["get", "devices", "gpu"]),
        |it| it.contains("tainted with repair:NoSchedule"),
    );
    let mut first = machine.wait_for("first", &["--device=gpu"]);
    let mut second = machine.wait_for("second", &["--device=gpu"]);

    let pool = json!({ "name": "fabric", "generation": 1, "resourceSliceCount": 1 });
    let spec = json!({ "driver": DRA, "allNodes": true, "pool": pool, "devices": [device(7)] });
    machine.api.create(SLICES, &json!({ "metadata": { "name": "fabric" }, "spec": spec }));
    assert_eq!(first.exit_code(), Some(0));
    assert_mentions(machine.host.text(&["get", "devices", DRA]), &["fabric/g7"]);
    machine.api.delete(&format!("{rules}/repair"));
    assert_eq!(second.exit_code(), Some(0));
    assert_eq!(machine.claims().iter().flat_map(allocated).collect::<Vec<_>>(), ["g7", "g0"]);

    // An allocation that names no node is taken back too.
    machine.host.text(&["release", "first"]);
    machine.api.create(CLAIMS, &resource_claim("named", json!({})));
    assert_eq!(machine.acquire("third", &["--claim=named"]), ["g7"]);
    machine.host.text(&["release", "third"]);
    assert!(allocated(&machine.api.get(&format!("{CLAIMS}/named"))).is_empty());
}

#[test]
fn a_device_is_prepared_only_once_its_binding_conditions_are_true() {
    let mut remote = device(0);
    remote["bindingConditions"] = json!(["Attached"]);
    remote["bindingFailureConditions"] = json!(["Broken"]);
    let machine = Machine::with_devices(&[], vec![remote]);
    for (condition, code) in [("Broken", 1), ("Attached", 0)] {
        let mut client = machine.host.spawn(&["acquire", "job", "--device=gpu"]);
        let is_waiting = |grant: &Value| {
            grant["reason"].to_string().contains("of gpu=1 still lacks the binding condition Attached")
        };
        machine.host.grant("job", is_waiting);
        assert!(machine.plugin.calls().is_empty());

        let condition = json!({ "type": condition, "status": "True", "reason": "Done", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z" });
        let devices = json!([{ "driver": DRA, "pool": POOL, "device": "g0", "conditions": [condition] }]);
        let name = machine.claims()[0]["metadata"]["name"].as_str().unwrap().to_owned();
        machine.api.patch(&format!("{CLAIMS}/{name}/status"), json!({ "status": { "devices": devices } }));
        assert_eq!(client.exit_code(), Some(code), "{}", client.output());
        assert_eq!(client.output().contains("has the failure condition Broken"), code == 1);
        assert_eq!(machine.claims().len(), usize::from(code == 0));
    }
}
