use super::*;

#[test]
fn an_allocation_has_results_config_and_the_node() {
    let opaque = |tag| json!({"driver": "gpu", "parameters": {"tag": tag, "off": false, "none": null}});
    let mut node = Node::with_gpus(2);
    node.slices.push(slice("nic", 1, 1, vec![json!({"name": "n0"})]));
    node.classes.get_mut("gpu").unwrap()["spec"]["config"] = json!([{"opaque": opaque(1)}]);
    let spec = json!({"devices": {
        "requests": [
            {"name": "x", "exactly": count(1)},
            {"name": "y", "exactly": one_of("nic")},
            {"name": "z", "exactly": count(1)},
        ],
        "config": [
            {"requests": ["z"], "opaque": opaque(2)},
            {"requests": ["z", "y", "x"], "opaque": opaque(3)},
            {"opaque": opaque(4)},
        ],
    }});
    let expected = json!({
        "devices": {
            "results": [
                {"request": "x", "driver": "gpu", "pool": "p", "device": "g0"},
                {"request": "y", "driver": "nic", "pool": "p", "device": "n0"},
                {"request": "z", "driver": "gpu", "pool": "p", "device": "g1"},
            ],
            "config": [
                {"source": "FromClass", "requests": ["x", "z"], "opaque": opaque(1)},
                {"source": "FromClaim", "requests": ["z"], "opaque": opaque(2)},
                {"source": "FromClaim", "opaque": opaque(3)},
                {"source": "FromClaim", "opaque": opaque(4)},
            ],
        },
        "nodeSelector": {"nodeSelectorTerms": [
            {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["here"]}]},
        ]},
    });
    assert_eq!(classes_of(&claim_with("ns/a", &spec)), Ok(["gpu".into(), "nic".into()].into()));
    assert_eq!(node.allocate(&[json!({}), spec]), Ok(vec![json!({"devices": {}}), expected]));
}

#[test]
fn opaque_config_keeps_unknown_fields_and_a_null_list_is_empty() {
    let opaque = json!({"driver": "gpu", "parameters": {"ratio": 0.1}, "novelty": [1]});
    let spec = json!({"devices": {"requests": null, "config": [{"opaque": opaque}]}});
    let expected = json!({"devices": {"config": [{"source": "FromClaim", "opaque": opaque}]}});
    assert_eq!(Node::default().allocate(&[spec]), Ok(vec![expected]));
}

#[test]
fn what_is_not_supported_is_named() {
    let with = |field: &str, value| {
        let mut exactly = count(1);
        exactly[field] = value;
        claim(&exactly)
    };
    let request = json!({"name": "r", "exactly": count(1)});
    for (spec, message) in [
        (with("derivedAttributes", json!([{}])), "requests[0].exactly.derivedAttributes is not supported"),
        (with("adminAccess", json!("yes")), "exactly.adminAccess is not true or false"),
        (with("tolerations", json!([{"operator": "Lt"}])), "tolerations[0].operator is not supported"),
        (
            with("capacity", json!({"requests": {"memory": "-1"}})),
            "capacity.requests.memory is not a quantity",
        ),
        (with("selectors", json!([{"rego": "x"}])), "selectors[0].rego is not supported"),
        (with("selectors", json!([{}])), "selectors[0].cel.expression is missing"),
        (with("selectors", json!("x")), "selectors is not a list"),
        (with("deviceClassName", json!(7)), "requests[0].exactly.deviceClassName is not a string"),
        (with("count", json!("1")), "exactly.count is not a whole number above 0"),
        (with("allocationMode", json!("Most")), "use ExactCount or All"),
        (with("allocationMode", json!("All")), "count cannot go with"),
        (with("count", json!(-1)), "count is not a whole number above 0"),
        (with("count", json!(33)), "it asks for 33 devices"),
        (with("deviceClassName", json!("")), "deviceClassName is missing"),
        (json!({"devices": {"requests": [{"name": "r"}]}}), "[0] needs either exactly or firstAvailable"),
        (
            spec(&[json!([{"adminAccess": true}])], json!([])),
            "firstAvailable[0].adminAccess is not supported",
        ),
        (spec(&[], json!([{}])), "constraints[0] needs either matchAttribute or distinctAttribute"),
        (spec(&[], json!([{"matchAttribute": "numa"}])), "constraints[0].matchAttribute has no domain"),
        (json!({"devices": {"requests": [request, request]}}), "two requests are named r"),
        (json!({"devices": {"config": [{"requests": ["r"]}]}}), "requests[0] names no request"),
        (json!({"novelty": 0}), "resourceclaim ns/a: spec.novelty is not supported; remove it"),
        (json!([1]), "spec is not a map"),
    ] {
        let outcome = classes_of(&claim_with("ns/a", &spec));
        assert!(matches!(&outcome, Err(Refusal::Invalid(why)) if why.contains(message)), "{outcome:?}");
    }
    for unset in [json!(null), json!(false), json!(""), json!([]), json!({"requests": {}})] {
        assert!(classes_of(&claim_with("ns/a", &with("novelty", unset))).is_ok());
    }
}

#[test]
fn a_broad_request_does_not_starve_a_narrow_one() {
    let node = Node::with_gpus(3);
    let first = || one_with("device.attributes['gpu'].index == 0");
    assert_eq!(node.picks(&[count(2), first()]), "g1 g2 | g0");
    assert_eq!(
        node.picks(&[all(), first()]),
        "unavailable: resourceclaim ns/a, request r, resourceclaim ns/b, request r: together they need 4 \
         devices, and this node has 3 matching (3 free); ask for fewer, or select more widely"
    );
}

#[test]
fn devices_that_cannot_be_used_are_passed_over_and_counted() {
    let mut node = Node::with_gpus(8);
    node.held.insert(id("g0"), "ns/old".into());
    node.unhealthy.insert(id("g1"));
    node.gpu(2)["taints"] = json!([{"key": "hot", "effect": "NoSchedule"}]);
    node.gpu(3)["novelty"] = json!(1);
    node.gpu(4)["capacity"] = json!({"memory": {"value": "1", "requestPolicy": {"novelty": 1}}});
    node.gpu(5)["consumesCounters"] = json!([{"counterSet": "s", "compatibilityGroups": ["mig"]}]);
    node.slices[0]["spec"]["sharedCounters"] = json!([{"name": "s"}]);
    node.gpu(7)["novelty"] = json!(null);
    node.gpu(6)["taints"] = json!([{"key": "note", "effect": "None"}]);
    assert_eq!(node.picks(&[count(2)]), "g6 g7");
    assert_eq!(
        node.picks(&[count(3)]),
        "unavailable: resourceclaim ns/a, request r: it needs 3 devices, and this node has 8 matching \
         (2 free, 1 tainted with hot, 1 unhealthy, 1 with the unsupported capacity.memory.requestPolicy.novelty, \
         1 with the unsupported consumesCounters.compatibilityGroups, 1 with the unsupported novelty, \
         1 held by ns/old); release a claim that holds one, or wait for that"
    );
    node.refuses(&[all()], "unavailable", "it needs 8 devices");
    node.refuses(&[count(2), count(1)], "unavailable", "1 held by ns/old); release");
}

#[test]
fn only_the_newest_generation_counts_and_only_when_complete() {
    let mut node = Node::with_gpus(1);
    node.slices.push(slice("gpu", 2, 2, vec![gpu(2)]));
    node.refuses(&[count(1)], "unavailable", "the pool gpu/p is incomplete, with 1 of 2 slices; wait");
    node.refuses(&[all()], "unavailable", "it asks for all devices, and the pool gpu/p is incomplete");
    node.slices.push(slice("gpu", 2, 2, vec![gpu(1)]));
    node.slices.push(slice("nic", 1, 2, vec![]));
    assert_eq!(node.picks(&[all()]), "g1 g2");
    node.slices.reverse();
    assert_eq!(node.picks(&[all()]), "g1 g2");
    node.slices.push(slice("gpu", 3, 1, vec![gpu(1), gpu(1)]));
    node.refuses(&[count(1)], "unavailable", "lists the device g1 twice");
}

#[test]
fn a_malformed_slice_costs_only_its_own_devices() {
    let mut node = Node::with_gpus(0);
    node.slices = vec![json!(7), slice("gpu", 1, 2, vec![gpu(0)]), slice("gpu", 1, 2, vec![json!(7)])];
    assert_eq!(node.picks(&[count(1)]), "g0");
    node.refuses(&[count(2)], "unavailable", "skipped as malformed: resourceslice (unnamed)");
    node.refuses(&[all()], "unavailable", "has the malformed resourceslice");
}

#[test]
fn refusals_tell_what_is_missing() {
    let node = Node::with_gpus(2);
    node.refuses(&[one_of("tpu")], "unavailable", "there is no deviceclass tpu; apply it");
    node.refuses(&[one_of("nic")], "unavailable", "deviceclass nic selects none of the 2 devices from gpu");
    node.refuses(&[one_with("false")], "unavailable", "match none of the 2 devices of the deviceclass gpu");
    Node::with_gpus(0).refuses(&[all()], "unavailable", "no resourceslice offers a device");
    Node::with_gpus(33).refuses(&[all()], "invalid", "it asks for 33 devices");
    node.refuses(
        &[one_of("tpu"), one_with("1 +")],
        "invalid",
        "ns/b, request r: the selector `1 +` does not",
    );
}

#[test]
fn a_selector_fails_only_on_a_device_that_would_be_picked() {
    let mut node = Node::with_gpus(2);
    node.slices.push(slice("nic", 1, 1, vec![json!({"name": "n0"})]));
    let request = [one_with("device.attributes['gpu'].index >= 0")];
    assert_eq!(node.picks(&request), "g0");
    node.gpu(1)["attributes"] = json!({});
    assert_eq!(node.picks(&request), "g0");
    node.refuses(&[with(request[0].clone(), "count", json!(2))], "invalid", "fails on the device gpu/p/g1");
    node.slices[0]["spec"]["devices"].as_array_mut().unwrap().reverse();
    node.refuses(&request, "invalid", ">= 0` fails on the device gpu/p/g1: there is no index");
    assert_eq!(node.picks(&[count(1), request[0].clone()]), "g1 | g0");
    node.held.insert(id("g1"), "ns/old".into());
    assert_eq!(node.picks(&request), "g0");
}
