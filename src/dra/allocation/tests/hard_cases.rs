//! Cases that plain backtracking would never finish. Each is answered within the budget of steps.

use super::*;

fn grouped(devices: usize, group_of: impl Fn(usize) -> usize) -> Node {
    let mut node = Node::with_gpus(devices);
    (0..devices).for_each(|index| node.gpu(index)["attributes"]["group"] = json!({"int": group_of(index)}));
    node
}

/// Cards that each have 8 memory slots, and can be cut into parts of 1, 2 or 4 slots.
fn partitioned(cards: usize) -> Node {
    let card = |card: usize| {
        let counters = |slots: std::ops::Range<usize>| {
            let mut counters =
                Value::from_iter(slots.clone().map(|it| (format!("slot{it}"), json!({"value": "1"}))));
            counters["memory"] = json!({"value": format!("{}Gi", 5 * slots.len())});
            counters
        };
        let parts = [1, 2, 4].into_iter().flat_map(|size| (0..8).step_by(size).map(move |at| (size, at)));
        let devices = parts.map(|(size, at)| {
            json!({
                "name": format!("c{card}-{size}-{at}"),
                "attributes": {"size": {"int": size}},
                "consumesCounters": [{"counterSet": "card", "counters": counters(at..at + size)}],
            })
        });
        let mut slice = slice("gpu", 1, cards, devices.collect());
        slice["spec"]["sharedCounters"] = json!([{"name": "card", "counters": counters(0..8)}]);
        slice
    };
    Node { slices: (0..cards).map(card).collect(), ..Node::with_gpus(0) }
}

fn parts(size: usize, count: usize) -> Value {
    with(one_with(&format!("device.attributes['gpu'].size == {size}")), "count", json!(count))
}

#[track_caller]
fn is_met(outcome: String) {
    assert!(!outcome.contains(':'), "{outcome}");
}

#[test]
fn many_requests_compete_for_one_device_too_few() {
    let node = Node::with_gpus(30);
    let picks = |request: Value, times| node.picks_for(&[spec(&vec![request; times], json!([]))]);
    mentions(picks(count(1), 31), "together they need 31 devices, and this node has 30 matching");
    mentions(picks(json!([count(2), one_with("true"), count(1)]), 31), "together they need 31 devices");
    is_met(picks(json!([count(2), count(1)]), 20));
}

#[test]
fn constraints_are_settled_among_many_devices() {
    let node = grouped(600, |index| if index < 584 { index / 15 } else { 99 });
    let picks = |relation: &str, devices| {
        node.picks_for(&[spec(&[count(devices)], json!([{relation: "gpu/group"}]))])
    };
    assert!(picks("matchAttribute", 16).starts_with("g584 g585"));
    mentions(picks("matchAttribute", 17), "at most 16 can be had");
    is_met(picks("distinctAttribute", 32));
    let few_groups = grouped(200, |index| index % 20);
    let distinct = spec(&vec![count(1); 21], json!([{"distinctAttribute": "gpu/group"}]));
    mentions(few_groups.picks_for(&[distinct]), "at most 20 can be had");
}

#[test]
fn pairs_do_not_fit_into_one_group_of_three_too_few() {
    let pair = spec(&[count(2)], json!([{"matchAttribute": "gpu/group"}]));
    let node = grouped(30, |index| index / 3);
    is_met(node.picks_for(&vec![pair.clone(); 10]));
    mentions(
        node.picks_for(&vec![pair; 11]),
        "together they need 22 devices, no choice under the constraint",
    );
}

#[test]
fn cards_are_filled_to_the_last_slot() {
    let node = partitioned(8);
    is_met(node.picks(&[parts(1, 16), parts(4, 12)]));
    is_met(node.picks(&[parts(1, 10), parts(2, 9), parts(4, 9)]));
    let too_many = [parts(1, 17), parts(4, 12)];
    node.refuses(&too_many, "unavailable", "together they need at least 325Gi of memory, only 320Gi is left");
}

#[test]
fn equal_shares_do_not_fit_into_equal_devices() {
    let mut node = Node::with_gpus(10);
    for index in 0..10 {
        node.gpu(index)["allowMultipleAllocations"] = json!(true);
        node.gpu(index)["capacity"] = json!({"bandwidth": {"value": "10"}});
    }
    let share = with(count(1), "capacity", json!({"requests": {"bandwidth": "3"}}));
    is_met(node.picks_for(&[spec(&vec![share.clone(); 30], json!([]))]));
    mentions(node.picks_for(&[spec(&vec![share; 31], json!([]))]), "allow at most 30");
}

#[test]
fn a_search_that_would_run_away_gives_up() {
    // Each device is an edge in one of several triangles, and no two picks may have a corner in common. So only one
    // edge of each triangle can be picked, which none of the bounds can see.
    let mut node = Node::with_gpus(60);
    for index in 0..60 {
        let corners = [index, index / 3 * 3 + (index + 1) % 3];
        node.gpu(index)["attributes"]["corners"] = json!({"ints": corners});
    }
    let outcome = node.picks_for(&[spec(&[count(21)], json!([{"distinctAttribute": "gpu/corners"}]))]);
    mentions(outcome, "invalid: resourceclaim ns/a: the search for devices gave up after 10000000 steps");
}

#[test]
fn costly_selectors_are_stopped_although_each_run_is_within_its_limit() {
    // A loop counts all its rounds even if it ends early, so this takes many steps and little time.
    let costly = one_with("!lists.range(5000).exists(it, it >= 0)");
    let mut allocator = Node::with_gpus(1500).allocator();
    mentions(
        take(&mut allocator, "job", &costly, 0),
        "invalid: resourceclaim ns/a: the selectors took too many steps",
    );
    assert_eq!(take(&mut allocator, "job", &count(1), 0), "g0");
}
