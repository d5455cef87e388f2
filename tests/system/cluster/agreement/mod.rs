//! Sends the same seeded requests to the built-in API and to a real kube-apiserver, and compares the answers.
//!
//! The requests keep clear of the known differences, which docs/reference/api.md lists.
//! `NODEPLUG_AGREEMENT_SEED` and `NODEPLUG_AGREEMENT_STEPS` choose other and longer histories.

mod objects;
mod requests;
mod side;

use std::collections::BTreeMap;

use serde_json::json;

use super::plane::Plane;
use crate::support::*;
use objects::{KINDS, NAMESPACES};
use requests::Request;
use side::Side;

const SERVER_FLAGS: &str = "--runtime-config=resource.k8s.io/v1alpha3=true --feature-gates=DRADeviceTaints=true,\
    DRAPartitionableDevices=true,DRAConsumableCapacity=true,DRAExtendedResource=true,DRADeviceBindingConditions=true";
/// Each of these must occur, so that the test fails if its requests stop reaching the interesting cases.
const EXPECTED: [&str; 12] = [
    "GET 200",
    "GET 400",
    "GET 404",
    "POST 201",
    "POST 400",
    "POST 409",
    "POST 422",
    "PUT 200",
    "PUT 409",
    "PATCH 200",
    "DELETE 200",
    "DELETE 409",
];

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[test]
fn the_built_in_api_answers_as_a_real_server_does() {
    let plane = Plane::without_controllers(SERVER_FLAGS);
    let host = Host::running(&[]);
    let mut sides = [Side::new(plane.api()), Side::new(host.api())];
    let mut random = fastrand::Rng::with_seed(setting("NODEPLUG_AGREEMENT_SEED", 1));
    for (name, is_for_admins) in NAMESPACES.into_iter().zip(["false", "true"]) {
        let labels = json!({ "resource.kubernetes.io/admin-access": is_for_admins });
        let [real, ours] = sides.each_mut().map(|side| {
            side.send(&Request::with_json(
                "POST",
                "/api/v1/namespaces",
                json!({ "metadata": { "name": name, "labels": labels } }),
            ))
        });
        assert_eq!(ours, real);
    }
    let watches = sides.each_ref().map(|side| Vec::from_iter(KINDS.iter().flat_map(|kind| side.watch(kind))));

    let mut counts = BTreeMap::<_, usize>::new();
    let mut differences = Vec::new();
    for _ in 0..setting("NODEPLUG_AGREEMENT_STEPS", 5000) {
        let request = Request::random(&mut random, &sides[0]);
        let [real, ours] = sides.each_mut().map(|side| side.send(&request));
        *counts.entry(format!("{} {}", request.method, real["code"])).or_default() += 1;
        if ours != real {
            differences.push(format!("{request}\n  real: {real}\n  ours: {ours}"));
            // After different writes, the two would differ in all that follows.
            if request.method != "GET" && [&real, &ours].iter().any(|answer| answer["body"].is_object()) {
                break;
            }
        }
    }
    assert!(differences.is_empty(), "{counts:?}\n{}", differences.join("\n"));
    assert!(EXPECTED.iter().all(|it| counts.contains_key(*it)), "{counts:?}");

    let [real_watches, our_watches] = watches;
    sides.iter_mut().for_each(Side::end_watches);
    let mut events = 0;
    for (real, ours) in real_watches.into_iter().zip(our_watches) {
        let path = real.path.clone();
        let real = sides[0].events_of(real);
        let ours = sides[1].events_of(ours);
        for (position, (real, ours)) in real.iter().zip(&ours).enumerate() {
            assert_eq!(ours, real, "event {position} of {path}");
        }
        assert_eq!(ours.len(), real.len(), "the number of events of {path}");
        assert!(!real.is_empty(), "no request has caused an event of {path}");
        events += real.len();
    }
    println!("{counts:?}, and {events} events");
}
