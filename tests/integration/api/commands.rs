//! `apply`, `get` and `delete` with the DRA kinds.

use serde_json::json;

use crate::support::api::DRA_API;
use crate::support::*;

const DEMO: &str = "
apiVersion: v1
kind: Namespace
metadata: {name: watchers, labels: {resource.kubernetes.io/admin-access: 'true'}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: all, namespace: watchers}
spec: {spec: {devices: {requests: [{name: r, exactly: {deviceClassName: gpu, allocationMode: All, adminAccess: true}}]}}}
---
apiVersion: resource.k8s.io/v1beta2
kind: ResourceClaim
metadata: {name: two, namespace: team}
spec: {devices: {requests: [{name: r, exactly: {deviceClassName: gpu, count: 2}}]}}
---
{apiVersion: resource.k8s.io/v1, kind: DeviceClass, metadata: {name: gpu}, spec: {extendedResourceName: a.com/gpu}}
---
{apiVersion: v1, kind: Pod, metadata: {name: user}}
---
";

#[test]
fn a_vendors_demo_is_applied_shown_and_deleted() {
    let host = Host::running(&[]);
    let applied = host.apply(&(DEMO.to_owned() + &secret("key", "hunter22")));
    applied.fails(0, &["the Pod is left out"]);
    let created = [
        "secret key",
        "namespace team",
        "namespace watchers",
        "resourceclaimtemplate watchers/all",
        "resourceclaim team/two",
        "deviceclass gpu",
    ];
    assert_eq!(applied.stdout, String::from_iter(created.map(|object| format!("{object} created\n"))));
    assert_eq!(words(&host.text(&["get", "resourceclaims"]))[1][..3], ["team/two", "pending", "gpu=2"]);
    assert_eq!(words(&host.text(&["get", "deviceclass", "gpu"]))[1][..2], ["gpu", "a.com/gpu"]);
    host.cli(&["get", "resourceclaim", "two"]).fails(1, &["there is no resourceclaim two"]);

    // What a grant has put on a resource claim stays, and what `get` prints can be applied.
    let path = format!("{DRA_API}/namespaces/team/resourceclaims/two");
    host.api().patch(&path, json!({ "metadata": { "finalizers": ["a.com/hold"] } }));
    assert_eq!(host.apply(DEMO).succeeds().matches(" unchanged\n").count(), 4);
    assert_eq!(
        host.apply(&host.text(&["get", "resourceclaims", "-o", "json"])).succeeds(),
        "resourceclaim team/two unchanged\n"
    );
    assert_mentions(
        host.apply(&DEMO.replace("a.com/gpu", "b.com/gpu")).succeeds(),
        &["deviceclass gpu configured"],
    );

    host.cli(&["delete", "resourceclaim", "team/two"]).fails(0, &["still in use"]);
    host.text(&["delete", "namespace", "watchers"]);
    host.cli(&["get", "resourceclaimtemplates"]).fails(0, &["There is no resourceclaimtemplate"]);
    host.cli(&["delete", "deviceclass", "none"]).fails(1, &["`nodeplug get deviceclasses`"]);
}

#[test]
fn a_file_with_a_fault_changes_nothing() {
    let host = Host::running(&[]);
    let cases = [
        (
            "count: 2",
            "count: -2",
            "document 4 (ResourceClaim two): spec.devices.requests[0].exactly.count: Invalid value",
        ),
        ("count: 2", "count: two", "count is not a whole number"),
        ("count: 2", "cuont: 2", "unknown field \"spec.devices.requests[0].exactly.cuont\""),
        ("count: 2", "selectors: [{cel: {expression: 'device.drivr == 1'}}]", "drivr"),
        ("'true'", "'false'", "needs the label resource.kubernetes.io/admin-access=true"),
        ("v1beta2", "v1alpha2", "needs resource.k8s.io/v1"),
        ("kind: DeviceClass", "kind: Deviceclass", "did you mean DeviceClass?"),
        ("namespace: team", "namespace: Team", "lower-case"),
        ("{name: gpu}", "{generateName: gpu-}", "metadata.name: it is missing"),
        ("password", "pass word", "a key is not valid"),
    ];
    for (sound, faulty, cause) in cases {
        host.apply(&(secret("key", "hunter22") + DEMO).replace(sound, faulty)).fails(1, &[cause]);
        assert!(["secret", "deviceclasses"].iter().all(|kind| host.get(kind).is_empty()), "{faulty}");
        assert_eq!(host.get("namespaces").len(), 4, "{faulty}");
    }
    host.apply(DEMO).succeeds();
    host.apply(&DEMO.replace("count: 2", "count: 3")).fails(1, &["spec: Invalid value: field is immutable"]);
}
