//! The matcher against brute force.

use proptest::prelude::*;

use super::*;

/// The rules again, without the index.
fn suits(claim: &Claim, volume: &Volume) -> bool {
    let modes = |modes: &Option<Vec<String>>| modes.clone().unwrap();
    volume.capacity() >= claim.request()
        && Some(volume.class()) == claim.class()
        && volume.spec().node_affinity.is_none()
        && modes(&claim.spec().access_modes)
            .iter()
            .all(|mode| modes(&volume.spec().access_modes).contains(mode))
        && claim.selects(volume)
}

/// The most claims that can have a volume each.
fn brute_force(claims: &[Arc<Claim>], volumes: &[Arc<Volume>]) -> usize {
    let Some((claim, rest)) = claims.split_first() else { return 0 };
    let choices = (0..volumes.len()).filter(|index| suits(claim, &volumes[*index]));
    let with =
        choices.map(|index| 1 + brute_force(rest, &[&volumes[..index], &volumes[index + 1..]].concat()));
    with.chain([brute_force(rest, volumes)]).max().unwrap()
}

fn drawn(own: &'static [&'static str], most: usize) -> impl Strategy<Value = Vec<(u8, [&'static str; 3])>> {
    let modes = &[
        "accessModes: [ReadWriteOnce]",
        "accessModes: [ReadWriteOnce]",
        "accessModes: [ReadWriteMany, ReadWriteOnce]",
    ];
    let classes = &["storageClassName: w", "storageClassName: w", "storageClassName: w", IMMEDIATE];
    prop::collection::vec((1..4u8, [&modes[..], &classes[..], own].map(prop::sample::select)), 0..=most)
}

proptest! {
    #![proptest_config(crate::testing::seeded(1000))]

    #[test]
    fn the_matcher_serves_as_many_claims_as_brute_force(
        claims in drawn(&[
            "selector: {}",
            "selector: {}",
            WANTS_FAST,
            "selector: {matchExpressions: [{key: tier, operator: In, values: [slow, fast]}]}",
            "selector: {matchExpressions: [{key: tier, operator: NotIn, values: [fast]}]}",
            "selector: {matchLabels: {rack: r}, matchExpressions: [{key: tier, operator: Exists}]}",
        ], 5),
        volumes in drawn(&["labels: {}", FAST, "labels: {tier: slow, rack: r}", "labels: {tier: fast, rack: r}", ZONE_B], 7),
    ) {
        let make = |make: fn(&str, &str, &[&str]) -> Object, drawn: &[(u8, [&str; 3])]| -> Vec<_> {
            drawn.iter().enumerate().map(|(n, (size, more))| make(&format!("o{n}"), &format!("{size}Gi"), more)).collect()
        };
        let mut catalog = catalog(&[make(pvc, &claims), make(pv, &volumes)].concat());
        let (mut claims, volumes): (Vec<_>, Vec<_>) = (catalog.claims().cloned().collect(), catalog.volumes().cloned().collect());
        let mut pairs = |claims: &[Arc<Claim>]| -> Vec<_> {
            let plans = claims.iter().cloned().zip(plan(&mut catalog, claims));
            plans.filter_map(|(claim, plan)| if let Plan::Bind(volume) = plan { Some((claim, volume)) } else { None }).collect()
        };
        let given = pairs(&claims);
        let distinct: std::collections::HashSet<_> = given.iter().map(|(_, volume)| volume.name()).collect();
        prop_assert!(given.iter().all(|(claim, volume)| suits(claim, volume)));
        prop_assert_eq!([given.len(), distinct.len()], [brute_force(&claims, &volumes); 2]);

        claims.reverse();
        prop_assert_eq!(pairs(&claims).into_iter().rev().collect::<Vec<_>>(), given);
    }
}
