use super::*;

fn numa(node: &mut Node, values: &[Value]) {
    for (index, value) in values.iter().enumerate() {
        node.gpu(index)["attributes"]["numa"] = value.clone();
    }
}

fn taking(units: usize) -> Value {
    json!([{"counterSet": "card", "counters": {"units": {"value": units.to_string()}}}])
}

fn card(units: usize) -> Value {
    json!([{"name": "card", "counters": {"units": {"value": units.to_string()}}}])
}

fn bandwidth(amount: &str) -> Value {
    with(count(1), "capacity", json!({"requests": {"bandwidth": amount}}))
}

fn shared_gpu(policy: Value) -> Node {
    let mut node = Node::with_gpus(1);
    node.gpu(0)["allowMultipleAllocations"] = json!(true);
    node.gpu(0)["capacity"] = json!({"bandwidth": {"value": "10", "requestPolicy": policy}});
    node
}

#[test]
fn constraints_compare_typed_values_and_lists() {
    let mut node = Node::with_gpus(6);
    let values = [
        json!({"int": 0}),
        json!({"string": "0"}),
        json!({"int": 1}),
        json!({"ints": [1, 2]}),
        json!({"int": 2}),
    ];
    numa(&mut node, &values);
    let picks =
        |relation: &str, devices| node.picks_for(&[spec(&[count(devices)], json!([{relation: "gpu/numa"}]))]);
    assert_eq!(picks("matchAttribute", 2), "g2 g3");
    assert_eq!(
        picks("matchAttribute", 3),
        "unavailable: resourceclaim ns/a, request r0: it needs 3 devices with the same value for the constraint \
         matchAttribute gpu/numa, at most 2 can be had, and this node has 6 matching (6 free); loosen the \
         constraint, or ask for fewer"
    );
    assert_eq!(picks("distinctAttribute", 4), "g0 g1 g2 g4");
    mentions(
        picks("distinctAttribute", 5),
        "different values for the constraint distinctAttribute gpu/numa, at most 4",
    );
}

#[test]
fn the_first_subrequest_that_can_be_met_is_chosen_with_its_config() {
    let mut node = Node::with_gpus(3);
    let opaque = |tag| json!({"driver": "gpu", "parameters": tag});
    node.classes.get_mut("gpu").unwrap()["spec"]["config"] = json!([{"opaque": opaque(0)}]);
    node.slices.push(slice("nic", 1, 1, vec![json!({"name": "n0"})]));
    let mut wanted = spec(&[json!([count(3), count(2), count(1)]), count(1), one_of("nic")], json!([]));
    wanted["devices"]["config"] = json!([
        {"requests": ["r0/s0"], "opaque": opaque(1)},
        {"requests": ["r0/s1"], "opaque": opaque(2)},
        {"requests": ["r0"], "opaque": opaque(3)},
    ]);
    let devices = &node.allocate(&[wanted]).unwrap()[0]["devices"];
    let requests = devices["results"].as_array().unwrap().iter().map(|result| &result["request"]);
    assert_eq!(Vec::from_iter(requests), ["r0/s1", "r0/s1", "r1", "r2"]);
    let config = json!([
        {"source": "FromClass", "requests": ["r0/s1", "r1"], "opaque": opaque(0)},
        {"source": "FromClaim", "requests": ["r0/s1"], "opaque": opaque(2)},
        {"source": "FromClaim", "requests": ["r0"], "opaque": opaque(3)},
    ]);
    assert_eq!(devices["config"], config);

    let refusal = node.picks_for(&[spec(&[json!([count(5), count(4)])], json!([]))]);
    mentions(refusal.clone(), "request r0/s0: it needs 5 devices, and this node has 3 matching");
    mentions(refusal, "request r0/s1: it needs 4 devices");
}

#[test]
fn admin_access_ignores_holders_and_holds_nothing() {
    let mut node = Node::with_gpus(2);
    node.slices[0]["spec"]["sharedCounters"] = card(1);
    node.gpu(0)["consumesCounters"] = taking(1);
    node.gpu(1)["consumesCounters"] = taking(1);
    let mut allocator = node.allocator();
    let admin = with(all(), "adminAccess", json!(true));
    assert_eq!(take(&mut allocator, "monitor", &admin, 0), "g0 g1");
    assert_eq!(take(&mut allocator, "job", &count(1), 0), "g0");
    assert_eq!(take(&mut allocator, "second monitor", &admin, 0), "g0 g1");
    assert_eq!(node.picks(&[admin.clone(), count(1)]), "g0 g1 | g0");
    mentions(node.picks_for(&[spec(&[admin, count(1)], json!([]))]), "together they need 3 devices");
}

#[test]
fn taints_of_slices_and_rules_repel_unless_tolerated() {
    let mut node = Node::with_gpus(4);
    node.gpu(0)["taints"] = json!([{"key": "hot", "value": "very", "effect": "NoExecute"}]);
    let taint = json!({"key": "repair", "effect": "NoSchedule"});
    let third = json!([{"cel": {"expression": "device.attributes['gpu'].index == 2"}}]);
    node.rules = vec![
        json!({"deviceSelector": {"driver": "gpu", "pool": "p", "device": "g1"}, "taint": taint}),
        json!({"deviceSelector": {"deviceClassName": "gpu", "selectors": third}, "taint": taint}),
        json!({"deviceSelector": {"deviceClassName": "nic"}, "taint": taint}),
        json!({"taint": taint}),
    ];
    for (toleration, device) in [
        (json!({"key": "hot", "value": "very"}), "g0"),
        (json!({"key": "hot", "value": "not"}), "g3"),
        (json!({"operator": "Exists", "effect": "NoSchedule"}), "g1"),
        (json!({"key": "hot", "operator": "Exists", "tolerationSeconds": 5}), "g0"),
    ] {
        let allocations =
            node.allocate(&[claim(&with(count(1), "tolerations", json!([toleration])))]).unwrap();
        let result = &allocations[0]["devices"]["results"][0];
        assert_eq!((&result["device"], &result["tolerations"][0]), (&json!(device), &toleration));
    }
    let mut allocator = node.allocator();
    mentions(take(&mut allocator, "job", &count(2), 0), "1 tainted with hot, 2 tainted with repair");
    allocator.remove_taint_rule("1");
    assert_eq!(take(&mut allocator, "job", &count(2), 0), "g2 g3");
}

#[test]
fn counters_in_another_slice_are_shared_with_other_nodes() {
    let mut node = Node::with_gpus(0);
    let part = |index, units| with(gpu(index), "consumesCounters", taking(units));
    let far = slice("gpu", 1, 3, vec![part(9, 2)]);
    node.slices =
        vec![slice("gpu", 1, 3, vec![part(0, 4), part(1, 2), part(2, 2)]), slice("gpu", 1, 3, vec![]), far];
    node.slices[1]["spec"]["sharedCounters"] = card(4);
    node.slices[2]["spec"]["nodeName"] = json!("there");
    assert_eq!(node.picks(&[count(2)]), "g1 g2");
    node.refuses(&[count(3)], "unavailable", "the shared counters and capacity allow at most 2");

    node.held.insert(id("g9"), "ns/far".into());
    let mut allocator = node.allocator();
    assert_eq!(take(&mut allocator, "first", &count(1), 0), "g1");
    mentions(
        take(&mut allocator, "second", &count(1), 0),
        "2 short of the shared counter units, 1 held by first",
    );
    allocator.remove_holding("first");
    allocator.remove_holding("gpu/p/g9");
    assert_eq!(take(&mut allocator, "second", &count(1), 0), "g0");

    node.slices[1]["spec"]["sharedCounters"] = json!([]);
    node.refuses(&[count(1)], "unavailable", "the pool gpu/p lacks the counter set card");
}

#[test]
fn a_request_for_capacity_is_rounded_up_by_the_policy() {
    let range = json!({"default": "3", "validRange": {"min": "1", "max": "8", "step": "2"}});
    let values = json!({"default": "2", "validValues": ["2", "6"]});
    for (policy, request, consumed) in [
        (&json!(null), count(1), Some("10")),
        (&json!(null), bandwidth("1500m"), Some("1500m")),
        (&json!(null), bandwidth("11"), None),
        (&range, count(1), Some("3")),
        (&range, bandwidth("500m"), Some("1")),
        (&range, bandwidth("4"), Some("5")),
        (&range, bandwidth("8"), None),
        (&values, bandwidth("3"), Some("6")),
        (&values, bandwidth("7"), None),
    ] {
        match shared_gpu(policy.clone()).allocate(&[claim(&request)]) {
            Ok(it) => {
                assert_eq!(it[0]["devices"]["results"][0]["consumedCapacity"], json!({"bandwidth": consumed}))
            }
            Err(why) => {
                assert!(consumed.is_none() && why.to_string().contains("can give the capacity"), "{why}")
            }
        }
    }
}

#[test]
fn shares_add_up_and_take_the_counters_of_their_device_once() {
    let mut node = shared_gpu(json!(null));
    node.slices[0]["spec"]["sharedCounters"] = card(1);
    node.gpu(0)["consumesCounters"] = taking(1);
    let allocations = node.allocate(&[claim(&bandwidth("4")), claim(&bandwidth("6"))]).unwrap();
    let share_ids = allocations.iter().map(|it| it["devices"]["results"][0]["shareID"].as_str().unwrap());
    assert_eq!(HashSet::<_>::from_iter(share_ids).len(), 2);
    node.refuses(&[with(bandwidth("1"), "count", json!(2))], "unavailable", "1 matching");

    let mut allocator = node.allocator();
    assert_eq!(take(&mut allocator, "first", &bandwidth("6"), 0), "g0");
    mentions(
        take(&mut allocator, "second", &bandwidth("5"), 0),
        "1 with too little bandwidth left); release",
    );
    assert_eq!(take(&mut allocator, "first", &bandwidth("4"), 0), "g0");
    assert_eq!(take(&mut allocator, "second", &bandwidth("5"), 0), "g0");
}

#[test]
fn a_pool_is_judged_by_its_slices_for_all_nodes() {
    let mut node = Node::with_gpus(0);
    let far = |generation, count| {
        let mut slice = slice("gpu", generation, count, vec![gpu(9)]);
        slice["spec"]["nodeName"] = json!("there");
        slice
    };
    node.slices = vec![slice("gpu", 1, 2, vec![gpu(0)]), far(1, 2)];
    assert_eq!(node.picks(&[all()]), "g0");
    node.slices = vec![slice("gpu", 1, 1, vec![gpu(0)]), far(1, 1)];
    assert_eq!(node.picks(&[all()]), "g0");
    node.slices[1] = far(2, 1);
    node.refuses(&[count(1)], "unavailable", "no resourceslice offers a device");
}

#[test]
fn the_result_selects_the_nodes_that_reach_all_of_its_devices() {
    let term = |key, operator| json!({"key": key, "operator": operator});
    let selector = |terms: &[Value]| json!({"nodeSelectorTerms": [{"matchExpressions": terms}]});
    let (in_rack, no_row) = (term("rack", "Exists"), term("row", "DoesNotExist"));
    let here = json!({"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["here"]}]}]});
    let mut node = Node::with_gpus(5);
    node.slices[0]["spec"]["nodeName"] = json!(null);
    node.slices[0]["spec"]["perDeviceNodeSelection"] = json!(true);
    node.gpu(0)["nodeSelector"] = selector(&[term("row", "Exists")]);
    node.gpu(1)["allNodes"] = json!(true);
    node.gpu(2)["nodeSelector"] = selector(std::slice::from_ref(&in_rack));
    node.gpu(3)["nodeSelector"] = selector(&[no_row.clone(), in_rack.clone()]);
    node.gpu(4)["nodeName"] = json!("here");
    let selected =
        |node: &Node, devices| node.allocate(&[claim(&count(devices))]).unwrap()[0]["nodeSelector"].clone();
    assert_eq!(selected(&node, 1), json!(null));
    assert_eq!(selected(&node, 3), selector(&[in_rack, no_row]));
    assert_eq!(selected(&node, 4), here);
    node.gpu(1)["bindsToNode"] = json!(true);
    assert_eq!(selected(&node, 1), here);

    let mut allocator = node.allocator();
    assert_eq!(take(&mut allocator, "job", &count(2), 0), "g1 g2");
    allocator
        .set_node(crate::kube::Node { name: "here".into(), labels: [("row".into(), "1".into())].into() });
    assert_eq!(take(&mut allocator, "next", &count(2), 0), "g0 g4");
}

#[test]
fn a_device_with_binding_conditions_comes_last() {
    let mut node = Node::with_gpus(2);
    node.gpu(0)["bindingConditions"] = json!(["Attached"]);
    node.gpu(0)["bindingFailureConditions"] = json!(["Lost"]);
    let result = &node.allocate(&[claim(&count(2))]).unwrap()[0]["devices"]["results"][1];
    assert_eq!(
        json!([result["bindingConditions"], result["bindingFailureConditions"]]),
        json!([["Attached"], ["Lost"]])
    );
    assert_eq!(node.picks(&[count(1)]), "g1");
}

#[test]
fn an_unsupported_field_of_a_slice_keeps_its_devices_from_use() {
    let mut node = Node::with_gpus(1);
    node.slices[0]["spec"]["partitionTypeAttribute"] = json!("gpu/profile");
    assert_eq!(node.picks(&[count(1)]), "g0");
    node.slices[0]["spec"]["skipNodeOperations"] = json!(["*"]);
    node.refuses(&[count(1)], "unavailable", "1 with the unsupported skipNodeOperations");
}

/// What the allocator remembers between calls must never change an answer.
#[test]
fn after_any_history_it_answers_like_a_new_allocator() {
    let mut met = 0;
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut node = Node { slices: Vec::new(), ..Node::with_gpus(0) };
        let mut allocator = node.allocator();
        let mut holdings = BTreeMap::new();
        for _ in 0..40 {
            let holder = random.usize(..6).to_string();
            if random.u8(..4) == 0 {
                let pool = random.usize(..3);
                let device = |index| {
                    let mut device = with(gpu(index), "consumesCounters", taking(random.usize(..3)));
                    device["attributes"]["index"]["int"] = json!(random.usize(..3));
                    device["capacity"] = json!({"bandwidth": {"value": "4"}});
                    with(device, "allowMultipleAllocations", json!(random.bool()))
                };
                let mut slice = slice("gpu", 1, 1, (pool * 3..pool * 3 + 3).map(device).collect());
                slice["spec"]["pool"]["name"] = json!(pool.to_string());
                slice["spec"]["sharedCounters"] = card(3);
                allocator.put_slice(Slice::read(&slice.to_string()).unwrap());
                node.slices.retain(|other| other["metadata"] != slice["metadata"]);
                node.slices.push(slice);
            }
            if random.bool() {
                allocator.remove_holding(&holder);
                holdings.remove(&holder);
            }
            let mut request = one_with(&format!("device.attributes['gpu'].index >= {}", random.usize(..3)));
            request["capacity"] = json!({"requests": {"bandwidth": random.usize(1..4)}});
            let mut fresh = node.allocator();
            holdings
                .iter()
                .for_each(|(holder, results): (&String, &Vec<_>)| fresh.set_holding(holder, holder, results));

            let outcome = allocate(&mut allocator, &[claim(&request)], 0);
            assert_eq!(shown(&outcome), shown(&allocate(&mut fresh, &[claim(&request)], 0)), "seed {seed}");
            if let Ok(allocations) = outcome {
                met += 1;
                allocator.set_holding(&holder, &holder, &allocations[0].devices.results);
                holdings.insert(holder, allocations[0].devices.results.clone());
            }
        }
    }
    assert!((400..1400).contains(&met), "both outcomes must be common, and {met} were met");
}
