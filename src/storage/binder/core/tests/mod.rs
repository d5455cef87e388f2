//! Kubernetes' matching rules, case by case.

mod brute_force;
mod in_cluster;
mod standalone;

use std::sync::Arc;

use serde_json::{Value, json};

use super::bindings::BindingCache;
use super::catalog::Catalog;
use super::plan::{Plan, plan, waits_for_grant};
use crate::kube::{Node, now};
use crate::storage::objects::{Actor, Claim, Key, Kind, Object, Volume, VolumePhase, decode, merge};

const ZONE_B: &str = "nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: In, values: [b]}]}]}}";
const FAST: &str = "labels: {tier: fast}";
const WANTS_FAST: &str = "selector: {matchLabels: {tier: fast}}";
const OURS: &str = "claimRef: {name: x}";
const IMMEDIATE: &str = "storageClassName: i";

/// `more` holds fields of the spec or of the metadata, in YAML's flow style.
fn object(kind: Kind, name: &str, mut spec: Value, more: &[&str]) -> Object {
    let mut metadata = json!({ "name": name });
    let more: serde_json::Map<_, _> = serde_saphyr::from_str(&format!("{{{}}}", more.join(", "))).unwrap();
    for (field, value) in more {
        let is_metadata = ["labels", "annotations"].contains(&&*field);
        (if is_metadata { &mut metadata } else { &mut spec })[field] = value;
    }
    let mut content = if kind == Kind::Class { spec } else { json!({ "spec": spec }) };
    (content["apiVersion"], content["kind"], content["metadata"]) =
        (kind.api_version().into(), kind.name().into(), metadata);
    merge(&decode("test", &content.to_string()).unwrap(), None, Actor::new(0)).unwrap()
}

fn pvc(name: &str, size: &str, more: &[&str]) -> Object {
    let spec = json!({ "storageClassName": "w", "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": size } } });
    object(Kind::Claim, name, spec, more)
}

fn pv(name: &str, size: &str, more: &[&str]) -> Object {
    let spec = json!({ "storageClassName": "w", "accessModes": ["ReadWriteOnce"], "capacity": { "storage": size }, "local": { "path": "/disk" } });
    object(Kind::Volume, name, spec, more)
}

fn changed(mut volume: Object, change: fn(&mut Volume)) -> Object {
    let Object::Volume(inner) = &mut volume else { panic!("not a volume") };
    change(Arc::make_mut(inner));
    volume
}

/// The node `n1` in zone `a`. The classes `w` and `i` have no provisioner, and `far` allows only zone `b`.
fn catalog(objects: &[Object]) -> Catalog {
    let class = |name, provisioner, mode, more| {
        object(Kind::Class, name, json!({ "provisioner": provisioner, "volumeBindingMode": mode }), more)
    };
    let classes = [
        class("w", "kubernetes.io/no-provisioner", "WaitForFirstConsumer", &[]),
        class("i", "kubernetes.io/no-provisioner", "Immediate", &[]),
        class("d", "driver", "WaitForFirstConsumer", &[]),
        class(
            "far",
            "driver",
            "WaitForFirstConsumer",
            &["allowedTopologies: [{matchLabelExpressions: [{key: zone, values: [b]}]}]"],
        ),
    ];
    let mut catalog =
        Catalog::new(Node { name: "n1".into(), ..Node::default() }, [&classes, objects].concat());
    catalog.set_driver("driver".into(), Some([("zone".into(), "a".into())].into()));
    catalog
}

fn keys(names: &[&str]) -> Vec<Key> {
    names.iter().map(|name| Key::new(Kind::Claim, "", name)).collect()
}

/// What a grant of all the claims gets, such as `x-a y-new`.
fn find(catalog: &mut Catalog) -> String {
    let claims: Vec<_> = catalog.claims().map(|claim| claim.key()).collect();
    let mut cache = BindingCache::default();
    let Ok(bindings) = cache.find(catalog, "grant", &claims) else { return "no fit".into() };
    let pairs =
        bindings.pairs.iter().map(|(claim, volume)| format!("{}-{}", claim.key().name, volume.name()));
    let new = bindings.to_provision.iter().map(|claim| format!("{}-new", claim.key().name));
    pairs.chain(new).collect::<Vec<_>>().join(" ")
}

/// What happens to the claims with no grant.
fn settle(catalog: &mut Catalog) -> String {
    let claims: Vec<_> = catalog.claims().filter(|claim| !waits_for_grant(catalog, claim)).cloned().collect();
    let outcomes = plan(catalog, &claims).into_iter().zip(&claims).filter_map(|(plan, claim)| match plan {
        Plan::Bind(volume) => Some(format!("{}-{}", claim.key().name, volume.name())),
        Plan::Provision => Some(format!("{}-new", claim.key().name)),
        Plan::Unmatched(_) | Plan::Blocked(_) => None,
    });
    outcomes.collect::<Vec<_>>().join(" ")
}

#[test]
fn matching_cases() {
    let x = |more| pvc("x", "1Gi", more);
    let (both, zone_a) = ("accessModes: [ReadWriteOnce, ReadWriteMany]", &*ZONE_B.replace("[b]", "[a]"));
    let selected =
        |node| format!("storageClassName: d, annotations: {{volume.kubernetes.io/selected-node: {node}}}");
    let (here, there) = (selected("n1"), selected("n2"));
    let cases: &[(&str, &[Object], &str, &str)] = &[
        // The name, the objects, what a grant gets, and what happens without one.
        (
            "1 the smallest that fits",
            &[pvc("x", "5Gi", &[]), pv("a", "10Gi", &[]), pv("b", "6Gi", &[]), pv("c", "4Gi", &[])],
            "x-b",
            "",
        ),
        ("2 exact sizes", &[x(&[]), pv("a", "1G", &[]), pv("b", "2Gi", &[])], "x-b", ""),
        (
            "3 two claims",
            &[pvc("x", "8Gi", &[]), pvc("y", "2Gi", &[]), pv("a", "3Gi", &[]), pv("b", "10Gi", &[])],
            "x-b y-a",
            "",
        ),
        (
            "4 one volume for two",
            &[pvc("x", "2Gi", &[]), pvc("y", "2Gi", &[]), pv("a", "5Gi", &[])],
            "no fit",
            "",
        ),
        ("5 size before modes", &[x(&[]), pv("a", "50Gi", &[]), pv("b", "1Gi", &[both])], "x-b", ""),
        (
            "5 immediate",
            &[x(&[IMMEDIATE]), pv("a", "50Gi", &[IMMEDIATE]), pv("b", "1Gi", &[both, IMMEDIATE])],
            "x-b",
            "x-b",
        ),
        ("6 access mode", &[x(&["accessModes: [ReadWriteOncePod]"]), pv("a", "1Gi", &[])], "no fit", ""),
        ("6 volume mode", &[x(&["volumeMode: Block"]), pv("a", "1Gi", &[])], "no fit", ""),
        ("7 selector", &[x(&[WANTS_FAST]), pv("a", "1Gi", &[]), pv("b", "9Gi", &[FAST])], "x-b", ""),
        ("8 affinity", &[x(&[]), pv("a", "1Gi", &[ZONE_B]), pv("b", "9Gi", &[zone_a])], "x-b", ""),
        (
            "8 immediate",
            &[x(&[IMMEDIATE]), pv("a", "1Gi", &[ZONE_B, IMMEDIATE]), pv("b", "9Gi", &[zone_a, IMMEDIATE])],
            "x-b",
            "x-b",
        ),
        ("9 pre-bound", &[x(&[]), pv("a", "1Gi", &[]), pv("b", "9Gi", &[OURS])], "x-b", "x-b"),
        (
            "10 not available",
            &[
                x(&[]),
                pv("a", "1Gi", &["claimRef: {name: x, uid: old}"]),
                changed(pv("b", "1Gi", &[]), |it| it.set_phase(VolumePhase::Pending, None, None)),
                changed(pv("c", "1Gi", &[]), |it| it.0.metadata.deletion_timestamp = Some(now())),
            ],
            "no fit",
            "",
        ),
        (
            "11 pre-bound elsewhere",
            &[x(&[]), pv("a", "1Gi", &[OURS, ZONE_B]), pv("b", "1Gi", &[])],
            "no fit",
            "",
        ),
        ("12 no class", &[x(&["storageClassName: ''"]), pv("a", "1Gi", &[])], "no fit", ""),
        ("13 named", &[x(&["volumeName: a", WANTS_FAST]), pv("a", "1Gi", &[])], "x-a", "x-a"),
        ("14 provisioned", &[x(&["storageClassName: d"])], "x-new", ""),
        ("14 not in this zone", &[x(&["storageClassName: far"])], "no fit", ""),
        (
            "15 this node",
            &[pvc("x", "1Gi", &[&here]), pv("a", "1Gi", &["storageClassName: d"])],
            "x-new",
            "x-new",
        ),
        (
            "15 another node",
            &[pvc("x", "1Gi", &[&there]), pv("a", "1Gi", &["storageClassName: d"])],
            "no fit",
            "",
        ),
        (
            "17 not greedy",
            &[x(&[]), pvc("y", "2Gi", &[WANTS_FAST]), pv("a", "2Gi", &[FAST]), pv("b", "5Gi", &[])],
            "x-b y-a",
            "",
        ),
        ("ties go by name", &[x(&[]), pv("b", "1Gi", &[]), pv("a", "1024Mi", &[])], "x-a", ""),
        ("attributes class", &[x(&[]), pv("a", "1Gi", &["volumeAttributesClassName: gold"])], "no fit", ""),
        ("pre-bound but too small", &[x(&[]), pv("a", "1Mi", &[OURS]), pv("b", "1Gi", &[])], "x-b", ""),
        ("pre-bound in another class", &[x(&[]), pv("a", "1Gi", &[OURS, IMMEDIATE])], "no fit", ""),
        (
            "pre-bound with other modes",
            &[x(&[]), pv("a", "1Gi", &[OURS, "accessModes: [ReadOnlyMany]"])],
            "no fit",
            "",
        ),
        (
            "named by two",
            &[x(&["volumeName: a"]), pvc("y", "1Gi", &["volumeName: a"]), pv("a", "1Gi", &[])],
            "no fit",
            "x-a",
        ),
        (
            "named, so not found",
            &[x(&[]), pvc("y", "1Gi", &["volumeName: a"]), pv("a", "1Gi", &[]), pv("b", "2Gi", &[])],
            "x-b y-a",
            "y-a",
        ),
        ("a selector is not provisioned", &[x(&["storageClassName: d", WANTS_FAST])], "no fit", ""),
        (
            "what can be provisioned gives way",
            &[
                x(&["storageClassName: d"]),
                pvc("y", "2Gi", &["storageClassName: d", WANTS_FAST]),
                pv("a", "2Gi", &["storageClassName: d", FAST]),
            ],
            "y-a x-new",
            "",
        ),
    ];
    for (name, objects, for_grant, unasked) in cases {
        let mut catalog = catalog(objects);
        assert_eq!((&*find(&mut catalog), &*settle(&mut catalog)), (*for_grant, *unasked), "case {name}");
        assert!(catalog.assumed_changes().is_empty(), "case {name}");
    }
}

#[test]
fn case_16_an_assumed_volume_is_taken_until_its_bindings_are_deleted() {
    let mut catalog = catalog(&[pvc("x", "1Gi", &[]), pvc("y", "1Gi", &[]), pv("a", "1Gi", &[])]);
    let (mut cache, catalog) = (BindingCache::default(), &mut catalog);
    assert!(cache.find(catalog, "p", &keys(&["x", "y"])).is_err());
    assert!(cache.find(catalog, "p", &keys(&["x"])).is_ok());
    cache.assume(catalog, "p");
    assert!(cache.find(catalog, "q", &keys(&["y"])).is_err());
    assert!(cache.bind(catalog, "q").is_none());

    cache.delete(catalog, "absent");
    cache.delete(catalog, "p");
    assert!(cache.bind(catalog, "p").is_none());
    assert!(cache.find(catalog, "q", &keys(&["y"])).is_ok());
    assert_eq!(cache.bind(catalog, "q").unwrap()[0].1.name(), "a");
    assert!(cache.find(catalog, "p", &keys(&["x"])).is_err());

    assert_eq!(catalog.restore().len(), 2);
    assert!(cache.find(catalog, "p", &keys(&["x"])).is_ok());
}

#[test]
fn the_default_class_is_the_newest_and_then_the_first_by_name() {
    let default = |(name, year)| {
        let marked = "annotations: {storageclass.kubernetes.io/is-default-class: 'true'}";
        let mut class = object(Kind::Class, name, json!({ "provisioner": "driver" }), &[marked]);
        class.metadata_mut().creation_timestamp =
            serde_json::from_value(json!(format!("{year}-01-01T00:00:00Z"))).unwrap();
        class
    };
    assert_eq!(
        catalog(&[("a", 2020), ("c", 2021), ("b", 2021)].map(default)).default_class().unwrap().name(),
        "b"
    );
}
