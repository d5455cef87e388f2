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
    #![proptest_config(crate::base::testing::seeded(1000))]

    #[test]
    fn the_matcher_serves_as_many_claims_as_brute_force(
        claims in drawn(&[
            "selector: {}",
            "selector: {}",
            WANTS_FAST,
            "selector: {matchExpressions: [{key: tier, operator: In, values: [slow, fast]}]}",
            "selector: {matchExpressions: [{key: tier, operator: NotIn, values: [fast]}]}",
            "selector: {matchExpressions: [{key: rack, operator: DoesNotExist}]}",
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

/// Each tier's claims first take the volumes that the next tier needs. There are enough that the index goes
/// through the volumes in order.
#[test]
fn every_claim_of_many_tiers_that_compete_gets_a_volume() {
    let mut objects = Vec::new();
    for (tier, suiting) in ["[a, b, c]", "[a, b]", "[a]"].into_iter().enumerate() {
        let label = format!("labels: {{tier: {}}}", ["a", "b", "c"][tier]);
        let selector =
            format!("selector: {{matchExpressions: [{{key: tier, operator: In, values: {suiting}}}]}}");
        for n in 0..100 {
            objects.push(pv(&format!("v{tier}-{n}"), &format!("{}Gi", 10 + n % 3), &[&label]));
            objects.push(pvc(&format!("c{tier}-{n}"), &format!("{}Gi", 1 + tier), &[&selector]));
        }
    }
    let mut catalog = catalog(&objects);
    let claims: Vec<_> = catalog.claims().cloned().collect();
    let mut given = std::collections::HashSet::new();
    for (claim, plan) in claims.iter().zip(plan(&mut catalog, &claims)) {
        let Plan::Bind(volume) = plan else { panic!("{} has no volume", claim.key()) };
        assert!(claim.selects(&volume) && given.insert(volume.name().to_owned()));
    }
}
