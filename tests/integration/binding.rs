//! When claims are bound, and to what. The matching rules themselves are tested beside the binder.

use std::fs;

use nodeplug::rpc::Code;

use crate::support::*;

const WAITS: &str = "volumeBindingMode: WaitForFirstConsumer";
const LATE: &str = "storageClassName: late";

fn in_zone(key: &str, zone: &str) -> String {
    format!(
        "nodeAffinity: {{required: {{nodeSelectorTerms: [{{matchExpressions: [{{key: {key}, operator: In, values: [{zone}]}}]}}]}}}}"
    )
}

#[test]
fn a_pending_claim_says_why_and_is_bound_when_its_volume_comes() {
    let host = Host::running(&[NO_PASSES, "--node-name=N1", "--node-labels=rack=7, example.com/row=b"]);
    host.apply(&claim("data", "2Gi", "")).succeeds();
    assert_mentions(
        host.text(&["get", "pvc"]),
        &["Pending", "no free pv suits it (2Gi, RWO", "none is the default"],
    );
    assert_mentions(host.text(&["status"]), &["pvc data: no free pv"]);
    host.cli(&["acquire", "db", "--volume=data:/data"]).fails(1, &["the pvc data is Pending: no free pv"]);

    host.apply(&host.volume("decimal", "2G", "")).succeeds();
    host.claim_says("data", "as decimal has only 2G");
    host.text(&["delete", "pv", "decimal"]);
    host.apply(&host.volume("far", "2Gi", &in_zone("example.com/row", "a"))).succeeds();
    host.claim_says("data", "the pv far would suit it, but it has a node affinity that this machine, n1,");
    let volumes = host.volume("row", "9Gi", &in_zone("example.com/row", "b"))
        + &host.volume("own", "3Gi", &in_zone("kubernetes.io/hostname", "n1"));
    host.apply(&(volumes + &claim("more", "1Gi", ""))).succeeds();
    assert_eq!(host.phases("pv"), "far=Available own=Bound row=Bound");
    assert_eq!(host.events("VolumeBound").len(), 2);
    assert_mentions(host.text(&["status"]), &["2, with 2 bound", "Nothing needs attention"]);
}

#[test]
fn a_drivers_topology_counts_while_it_runs() {
    let host = Host::running(&[]);
    let volume = |name| host.volume(name, "1Gi", &in_zone("zone", "a"));
    host.apply(&(volume("a") + &volume("b") + &claim("first", "1Gi", ""))).succeeds();
    assert_eq!(host.phases("pvc"), "first=Pending");
    let driver = host.plug_driver(Traits::default());
    host.bound("first");
    drop(driver);
    host.has_no_plugins();
    host.apply(&claim("second", "1Gi", "")).succeeds();
    assert_eq!(host.phases("pvc"), "first=Bound second=Pending");
}

#[test]
fn a_claim_without_a_class_takes_the_default_unless_a_volume_has_none() {
    let host = Host::running(&[]);
    let default = |name| {
        class(name, "").replace(
            "metadata: {",
            "metadata: {annotations: {storageclass.kubernetes.io/is-default-class: 'true'}, ",
        )
    };
    host.apply(&(claim("early", "5Gi", "") + &claim("never", "5Gi", "storageClassName: ''"))).succeeds();
    host.apply(&(default("a") + &host.volume("plain", "1Gi", "") + &claim("small", "1Gi", ""))).succeeds();
    let classes: Vec<_> =
        host.get("pvc").iter().map(|claim| claim["spec"]["storageClassName"].to_string()).collect();
    assert_eq!(classes, ["\"a\"", "\"\"", "null"]);
    assert_eq!(host.apply(&claim("early", "5Gi", "")).succeeds(), "pvc early unchanged\n");
}

#[test]
fn the_claims_of_one_command_are_matched_together() {
    let host = Host::running(&[]);
    let labelled =
        |manifest: String, metadata| manifest.replace("metadata: {", &format!("metadata: {{{metadata}, "));
    let files = [
        claim("any", "1Gi", LATE),
        claim("fussy", "2Gi", "selector: {matchLabels: {tier: fast}}"),
        claim("named", "1Gi", "volumeName: c"),
        labelled(class("late", ""), "annotations: {storageclass.kubernetes.io/is-default-class: 'true'}"),
        labelled(host.volume("a", "2Gi", LATE), "labels: {tier: fast}")
            + &host.volume("b", "5Gi", LATE)
            + &host.volume("c", "1Gi", LATE),
    ];
    fs::create_dir(host.scratch("files")).unwrap();
    files
        .iter()
        .enumerate()
        .for_each(|(n, text)| fs::write(host.scratch(&format!("files/{n}.yaml")), text).unwrap());
    host.text(&["apply", "-f", host.scratch("files").to_str().unwrap()]);
    assert_eq!(
        ["any", "fussy", "named"].map(|claim| host.bound(claim)["metadata"]["name"].clone()),
        ["b", "a", "c"]
    );
}

#[test]
fn the_claims_of_a_grant_are_bound_together_or_not_at_all() {
    let host = Host::running(&[]);
    let driver = host.plug_driver(Traits::default());
    let claims =
        claim("a", "1Gi", LATE) + &claim("b", "2Gi", LATE) + &claim("c", "3Gi", "storageClassName: locked");
    let secret_names =
        "parameters: {csi.storage.k8s.io/secret-name: key, csi.storage.k8s.io/secret-namespace: default}";
    let classes = class("late", WAITS) + &class("locked", &format!("{WAITS}, {secret_names}"));
    host.apply(&(classes + &claims + &host.volume("disk", "1Gi", LATE))).succeeds();
    host.claim_says("a", "it is bound when a grant needs it");
    assert_mentions(host.text(&["status"]), &["Nothing needs attention"]);

    let acquire = || host.cli(&["acquire", "db", "--volume=a:/a", "--volume=b:/b", "--volume=c:/c"]);
    acquire().fails(1, &["the pvc c is Pending: there is no secret key"]);
    assert_eq!(host.phases("pvc"), "a=Pending b=Pending c=Pending");
    assert_mentions(host.phases("pv"), &["disk=Available", "=Pending"]);

    // A claim that is bound elsewhere after all takes both of its volumes along.
    host.apply(&(host.volume("other", "2Gi", LATE) + &claim("b", "2Gi", "volumeName: other"))).succeeds();
    host.text(&["delete", "pvc", "b"]);
    eventually(|| host.phases("pv"), |phases| phases == "disk=Available other=Released");
    host.apply(&claim("b", "2Gi", LATE)).succeeds();

    // The mounts fail, and the bindings stay.
    host.apply(&secret("key", "hunter2")).succeeds();
    driver.upset("ControllerPublishVolume", Moment::Before, Fault::Fail(Code::INTERNAL));
    acquire().fails(1, &["cannot mount the pvc b"]);
    assert_eq!(host.phases("pvc"), "a=Bound b=Bound c=Bound");
    assert_eq!(driver.calls(), "Create Delete Create Create ControllerPublish ControllerUnpublish");
    host.holds_nothing();
}

#[test]
fn a_volume_is_kept_for_a_grant_until_it_gives_up() {
    let host = Host::running(&[]);
    let driver = host.plug_driver(Traits::default());
    let by_hand = format!("{LATE}, selector: {{}}");
    let claims = claim("a", "1Gi", LATE) + &claim("b", "2Gi", LATE) + &claim("rival", "1Gi", &by_hand);
    host.apply(&(class("late", WAITS) + &claims + &host.volume("disk", "1Gi", LATE))).succeeds();
    driver.upset("CreateVolume", Moment::Before, Fault::Hang);
    let first = host.spawn(&["acquire", "first", "--volume=a:/a", "--volume=b:/b"]);
    driver.await_faults(1);
    host.cli(&["acquire", "second", "--volume=rival:/data"]).fails(1, &["no free pv"]);
    host.cli(&["delete", "pvc", "a"]).fails(1, &["in use by the grant first"]);

    let mut second = host.spawn(&["acquire", "second", "--volume=rival:/data", "--wait"]);
    host.grant_is("second", "Waiting");
    drop(first);
    assert_eq!(second.exit_code(), Some(0));
    assert_eq!(host.phases("pvc"), "a=Pending b=Pending rival=Bound");
}

#[test]
fn a_released_volume_keeps_its_data_until_it_is_offered_again() {
    let host = Host::running(&[]);
    for (policy, phase) in [("Retain", "Released"), ("Delete", "Failed"), ("Recycle", "Failed")] {
        let volume =
            |more| host.volume("disk", "1Gi", &format!("persistentVolumeReclaimPolicy: {policy}, {more}"));
        host.apply(&(volume("claimRef: null") + &claim("data", "1Gi", ""))).succeeds();
        host.text(&[
            "run",
            "--volume=data:/data",
            "--",
            "sh",
            "-c",
            "echo $0 >> $NODEPLUG_VOLUME_DATA/file",
            policy,
        ]);
        assert_mentions(host.cli(&["delete", "pvc", "data"]).stderr, &["the pv disk keeps its data"]);
        host.apply(&(volume("") + &claim("data", "1Gi", ""))).succeeds();
        assert_eq!([host.phases("pv"), host.phases("pvc")], [&format!("disk={phase}"), "data=Pending"]);
    }
    let promised = host.volume("disk", "1Gi", "claimRef: {name: data}");
    host.apply(&host.volume("disk", "1Gi", "claimRef: null")).succeeds();
    host.apply(&promised).succeeds();
    host.text(&["delete", "pvc", "data"]);
    assert_eq!(host.apply(&promised).succeeds(), "pv disk unchanged\n");
    assert_eq!(fs::read_to_string(host.scratch("disks/disk/file")).unwrap(), "Retain\nDelete\nRecycle\n");
}

#[test]
fn a_write_that_fails_binds_nothing_and_is_retried() {
    let host = Host::running(&[]);
    host.apply(&(host.volume("disk", "1Gi", &in_zone("zone", "a")) + &claim("data", "1Gi", ""))).succeeds();
    fs::rename(host.scratch("state"), host.scratch("moved")).unwrap();
    host.apply(&class("fast", "")).fails(1, &["was moved or deleted"]);
    let _driver = host.plug_driver(Traits::default());
    host.claim_says("data", "was moved or deleted");
    assert_eq!([host.phases("pv"), host.phases("sc")], ["disk=Available", ""]);
    fs::rename(host.scratch("moved"), host.scratch("state")).unwrap();
    host.bound("data");
}

#[test]
fn a_claim_takes_another_volume_once_the_unfit_one_that_was_reserved_for_it_is_deleted() {
    let host = Host::running(&[NO_PASSES]);
    let unfit = host.volume("unfit", "1Gi", "claimRef: {name: data}, accessModes: [ReadOnlyMany]");
    host.apply(&(unfit + &host.volume("free", "1Gi", "") + &claim("data", "1Gi", ""))).succeeds();
    host.claim_says("data", "the pv unfit");
    host.text(&["delete", "pv", "unfit"]);
    assert_eq!(host.bound("data")["metadata"]["name"], "free");
}
