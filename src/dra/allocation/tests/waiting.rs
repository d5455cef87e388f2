use super::*;

fn wait(allocator: &mut Allocator, place: u64, request: &Value) {
    let name = format!("w{place}");
    allocator.add_waiter(place, &name, None, &[claim_with(&format!("ns/{name}"), &claim(request))]);
}

#[test]
fn a_later_request_leaves_what_an_earlier_waiter_could_use() {
    let mut allocator = Node::with_gpus(3).allocator();
    let first_two = with(one_with("device.attributes['gpu'].index < 2"), "count", json!(2));
    assert_eq!(take(&mut allocator, "old", &count(1), 0), "g0");
    (1..=1000).for_each(|place| wait(&mut allocator, place, &first_two));

    assert_eq!(take(&mut allocator, "late", &count(1), 2000), "g2");
    assert_eq!(
        take(&mut allocator, "later", &count(1), 2001),
        "unavailable: resourceclaim ns/a, request r: it needs 1 device, and this node has 3 matching (0 free, \
         1 kept for w1 waiting ahead, 2 held by late, old); wait for your turn"
    );
    assert_eq!(take(&mut allocator, "monitor", &with(all(), "adminAccess", json!(true)), 2002), "g0 g1 g2");

    allocator.remove_holding("old");
    mentions(take(&mut allocator, "w2", &first_two, 2), "kept for w1 waiting ahead, which asks for the same");
    allocator.remove_waiter(1);
    assert_eq!(take(&mut allocator, "w2", &first_two, 2), "g0 g1");
}

#[test]
fn a_waiter_that_could_never_be_met_holds_back_nobody() {
    let mut allocator = Node::with_gpus(2).allocator();
    for (place, request) in (1..).zip([count(3), one_of("tpu"), one_with("1 +"), count(33)]) {
        wait(&mut allocator, place, &request);
    }
    wait(&mut allocator, 5, &with(all(), "adminAccess", json!(true)));
    let same_index = spec(&[count(2)], json!([{"matchAttribute": "gpu/index"}]));
    allocator.add_waiter(6, "w6", None, &[claim_with("ns/w6", &same_index)]);
    let next = |allocator: &mut Allocator| shown(&allocate(allocator, &[claim(&count(1))], 9));
    assert_eq!(next(&mut allocator), "g0");

    let three = slice("gpu", 1, 1, (0..3).map(gpu).collect());
    allocator.put_slice(Slice::read(&three.to_string()).unwrap());
    mentions(next(&mut allocator), "3 kept for w1 waiting ahead");
    allocator.set_unhealthy([id("g2")].into());
    assert_eq!(next(&mut allocator), "g0");
}

#[test]
fn the_counters_that_a_waiter_needs_are_kept_too() {
    let mut node = Node::with_gpus(4);
    let units = |count: &str| json!({"units": {"value": count}});
    node.slices[0]["spec"]["sharedCounters"] = json!([{"name": "card", "counters": units("2")}]);
    for (index, count) in ["1", "1", "2"].into_iter().enumerate() {
        node.gpu(index)["consumesCounters"] = json!([{"counterSet": "card", "counters": units(count)}]);
    }
    let mut allocator = node.allocator();
    assert_eq!(take(&mut allocator, "half", &count(1), 0), "g0");
    wait(&mut allocator, 1, &one_with("device.attributes['gpu'].index == 2"));
    assert_eq!(take(&mut allocator, "late", &count(1), 2), "g3");
}
