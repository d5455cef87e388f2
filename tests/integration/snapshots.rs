//! Snapshots, and the claims that are filled from a snapshot or from another claim.

use std::fs;

use nodeplug::rpc::Code;
use nodeplug::rpc::protos::csi::{CREATE_SNAPSHOT, CREATE_VOLUME, DELETE_SNAPSHOT};
use serde_json::{Value, json};

use crate::support::*;

const FAST: &str = "storageClassName: fast";

/// A host with the claim `data`, whose one file says `first`.
fn host_with(traits: Traits) -> (Host, Driver) {
    let host = Host::running(&[]);
    let driver = host.plug_driver(traits);
    host.apply(&(class("fast", "allowVolumeExpansion: true") + &claim("data", "1Gi", FAST))).succeeds();
    write(&host, &driver, "data", "first");
    (host, driver)
}

fn write(host: &Host, driver: &Driver, claim: &str, text: &str) {
    fs::write(driver.storage(&host.bound(claim)).join("file"), text).unwrap();
}

#[track_caller]
fn read(host: &Host, driver: &Driver, claim: &str) -> String {
    fs::read_to_string(driver.storage(&host.bound(claim)).join("file")).unwrap()
}

fn snapshot_class(name: &str, policy: &str, more: &str) -> String {
    format!(
        "{{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotClass, metadata: {{name: {name}}}, \
         driver: {DRIVER}, deletionPolicy: {policy}, {more}}}\n---\n"
    )
}

fn restored(name: &str, size: &str, snapshot: &str) -> String {
    let source =
        format!("dataSource: {{apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: {snapshot}}}");
    claim(name, size, &format!("{FAST}, {source}"))
}

fn cloned(name: &str, size: &str, original: &str) -> String {
    claim(name, size, &format!("{FAST}, dataSource: {{kind: PersistentVolumeClaim, name: {original}}}"))
}

#[track_caller]
fn await_ready(host: &Host, name: &str) -> Value {
    eventually(|| host.object("vs", name), |snapshot| snapshot["status"]["readyToUse"] == true)
}

#[track_caller]
fn await_error(host: &Host, name: &str, cause: &str) {
    let message = || host.object("vs", name)["status"]["error"]["message"].to_string();
    eventually(message, |message| message.contains(cause));
}

#[test]
fn a_restored_claim_has_the_old_data_and_a_clone_has_the_new() {
    let (host, driver) = host_with(Traits::default());
    assert_eq!(
        host.text(&["snapshot", "data", "before"]),
        "volumesnapshot before ready, for a claim of 1Gi or more\n"
    );
    write(&host, &driver, "data", "second");
    assert_mentions(host.cli(&["snapshot", "data", "before"]).stderr, &["choose another name"]);
    // Neither claim may take this volume, though it suits them.
    let empty = host.volume("empty", "2Gi", FAST);
    host.apply(&(empty + &restored("old", "1Gi", "before") + &cloned("copy", "2Gi", "data"))).succeeds();
    assert_eq!([read(&host, &driver, "old"), read(&host, &driver, "copy")], ["first", "second"]);
    assert_eq!(words(&host.text(&["get", "volumesnapshots"]))[1][..4], ["before", "Ready", "data", "1Gi"]);

    host.text(&["delete", "pvc", "data"]);
    host.apply(&restored("again", "1Gi", "before")).succeeds();
    assert_eq!(read(&host, &driver, "again"), "first");
    assert_eq!(host.cli(&["delete", "volumesnapshot", "before"]).stderr, "");
    assert_eq!(
        (driver.snapshots(), host.get("vsc").len(), driver.requests(&CREATE_SNAPSHOT).len()),
        (0, 0, 1)
    );
    assert_eq!([host.events("SnapshotReady").len(), host.events("SnapshotDeleted").len()], [1, 1]);
}

#[test]
fn one_file_may_hold_a_claim_its_snapshot_and_what_is_made_of_both() {
    let host = Host::running(&[]);
    let driver = host.plug_driver(Traits { unready_answers: 1, ..Traits::default() });
    let file = [
        cloned("c", "1Gi", "b"),
        restored("b", "1Gi", "s"),
        snapshot("s", "a"),
        claim("a", "1Gi", FAST),
        class("fast", ""),
    ];
    host.apply(&file.concat()).succeeds();
    host.bound("c");
    assert_eq!((driver.requests(&CREATE_SNAPSHOT).len(), host.events("SnapshotFailed").len()), (2, 0));
    assert_mentions(
        host.apply(&file.concat()).succeeds(),
        &["pvc b unchanged", "volumesnapshot s unchanged"],
    );
}

#[test]
fn the_driver_gets_the_parameters_and_the_secret_of_the_class() {
    let (host, driver) = host_with(Traits::default());
    let parameters = "parameters: {tier: cold, csi.storage.k8s.io/snapshotter-secret-name: '${volumesnapshot.name}-key', \
        csi.storage.k8s.io/snapshotter-secret-namespace: '${volumesnapshot.namespace}'}";
    let cold = snapshot_class("cold", "Delete", parameters);
    host.apply(&(cold.clone() + &snapshot_class("other", "Delete", ""))).succeeds();
    host.cli(&["snapshot", "data", "s"]).fails(1, &["several snapshot classes"]);
    host.cli(&["snapshot", "data", "s", "--class=cold"]).fails(1, &["there is no secret s-key"]);
    assert_eq!(host.get("vs").len(), 0);

    let as_default = "metadata: {annotations: {snapshot.storage.kubernetes.io/is-default-class: 'true'}, ";
    host.apply(&(cold.replace("metadata: {", as_default) + &secret("s-key", "hunter2"))).succeeds();
    host.text(&["snapshot", "data", "s"]);
    let uid = host.object("vs", "s")["metadata"]["uid"].as_str().unwrap().to_owned();
    let request = &driver.requests(&CREATE_SNAPSHOT)[0];
    assert_eq!(
        json!([request.name, request.secrets, request.parameters]),
        json!([format!("snapshot-{uid}"), {"password": "hunter2"}, {
            "tier": "cold",
            "csi.storage.k8s.io/volumesnapshot/name": "s",
            "csi.storage.k8s.io/volumesnapshot/namespace": "default",
            "csi.storage.k8s.io/volumesnapshotcontent/name": format!("snapcontent-{uid}"),
        }])
    );
    host.cli(&["delete", "secret", "s-key"]).fails(1, &["in use by the volumesnapshotcontent"]);
    host.text(&["delete", "vsclass", "cold"]);
    host.text(&["delete", "vs", "s"]);
    assert_eq!(driver.requests(&DELETE_SNAPSHOT)[0].secrets["password"], "hunter2");
}

#[test]
fn nothing_is_deleted_that_a_restore_a_clone_or_a_snapshot_still_reads() {
    let (mut host, driver) = host_with(Traits::default());
    host.text(&["snapshot", "data", "before"]);
    driver.upset("CreateVolume", Moment::Before, Fault::Hang);
    host.apply(&(restored("old", "1Gi", "before") + &cloned("copy", "1Gi", "data"))).succeeds();
    driver.await_faults(2);
    host.start();
    host.cli(&["delete", "vs", "before", "--force"]).fails(1, &["in use by the pvc old"]);
    host.cli(&["delete", "pvc", "data", "--force"]).fails(1, &["in use by the pvc copy"]);
    // The call is repeated as it was made, though the clone is now smaller than its source.
    host.apply(&claim("data", "2Gi", FAST)).succeeds();
    driver.mend();
    assert_eq!([read(&host, &driver, "old"), read(&host, &driver, "copy")], ["first", "first"]);

    driver.upset("CreateSnapshot", Moment::Before, Fault::Hang);
    host.apply(&snapshot("slow", "copy")).succeeds();
    driver.await_faults(1);
    host.cli(&["delete", "pvc", "copy"]).fails(1, &["in use by the volumesnapshot slow"]);
    driver.mend();
    await_ready(&host, "slow");

    host.apply(&snapshot("waiting", "data").replace("spec: {", "spec: {volumeSnapshotClassName: absent, "))
        .succeeds();
    host.cli(&["delete", "pvc", "data"]).fails(1, &["in use by the volumesnapshot waiting"]);
    host.apply(&snapshot_class("present", "Delete", "")).succeeds();
    host.text(&["snapshot", "data", "waiting", "--class=present"]);
    host.text(&["delete", "pvc", "copy", "data"]);
}

#[test]
fn a_crash_in_any_call_leaves_one_snapshot_or_none() {
    let (mut host, driver) = host_with(Traits::default());
    for moment in [Moment::Before, Moment::After] {
        for is_deleted_meanwhile in [false, true] {
            driver.upset("CreateSnapshot", moment, Fault::Hang);
            host.apply(&snapshot("s", "data")).succeeds();
            driver.await_faults(1);
            host.start();
            if is_deleted_meanwhile {
                assert_mentions(host.cli(&["delete", "vs", "s"]).stderr, &["is not deleted yet"]);
                driver.mend();
            } else {
                driver.mend();
                await_ready(&host, "s");
                assert_eq!(driver.snapshots(), 1);
                driver.upset("DeleteSnapshot", moment, Fault::Hang);
                let _deleting = host.spawn(&["delete", "vs", "s"]);
                driver.await_faults(1);
                host.start();
                driver.mend();
            }
            eventually(|| host.get("vsc"), Vec::is_empty);
            assert_eq!(driver.snapshots(), 0);
        }
    }
}

#[test]
fn a_failure_is_shown_and_retried() {
    let (host, driver) = host_with(Traits::default());
    driver.upset("CreateSnapshot", Moment::Before, Fault::Fail(Code::RESOURCE_EXHAUSTED));
    host.cli(&["snapshot", "data", "s"])
        .fails(1, &["RESOURCE_EXHAUSTED", "nodeplug delete volumesnapshot s"]);
    assert_mentions(host.text(&["status"]), &["volumesnapshot s: the driver"]);
    host.apply(&restored("old", "1Gi", "s")).succeeds();
    host.claim_says("old", "the volumesnapshot s, is not ready");
    driver.mend();
    assert_eq!(read(&host, &driver, "old"), "first");

    driver.upset("DeleteSnapshot", Moment::Before, Fault::Fail(Code::NOT_FOUND));
    assert_mentions(host.cli(&["delete", "vs", "s"]).stderr, &["delete volumesnapshotcontent --force"]);
    let content = host.get("vsc")[0]["metadata"]["name"].as_str().unwrap().to_owned();
    assert_mentions(host.cli(&["delete", "vsc", &content, "--force"]).stderr, &["may or may not be gone"]);
    assert_eq!(host.get("vsc").len(), 0);
}

#[test]
fn a_claim_stays_pending_rather_than_empty() {
    let (host, driver) = host_with(Traits::default());
    host.text(&["snapshot", "data", "s"]);
    let block = |manifest: String| manifest.replace(FAST, "storageClassName: fast, volumeMode: Block");
    host.apply(&(host.volume("disk", "1Gi", "") + &claim("local", "1Gi", "volumeName: disk"))).succeeds();
    let cases = [
        (restored("it", "1Gi", "absent"), "there is no volumesnapshot absent"),
        (cloned("it", "1Gi", "absent"), "there is no pvc absent"),
        (restored("it", "500Mi", "s"), "needs 1Gi"),
        (cloned("it", "500Mi", "data"), "needs 1Gi"),
        (block(restored("it", "1Gi", "s")), "another volumeMode"),
        (block(cloned("it", "1Gi", "data")), "another volumeMode"),
        (cloned("it", "1Gi", "local"), "has no CSI volume"),
    ];
    for (manifest, cause) in cases {
        host.apply(&manifest).succeeds();
        host.claim_says("it", cause);
        host.text(&["delete", "pvc", "it"]);
    }
    let reserved =
        host.volume("other", "1Gi", "storageClassName: fast, claimRef: {name: it, namespace: default}");
    host.apply(&(reserved + &restored("it", "1Gi", "s"))).succeeds();
    host.claim_says("it", "would not have its source's data");
    assert_eq!(driver.requests(&CREATE_VOLUME).len(), 1);

    let (host, _driver) = host_with(Traits { controller: vec![1], ..Traits::default() });
    host.apply(&(cloned("copy", "1Gi", "data") + &snapshot("s", "data"))).succeeds();
    host.claim_says("copy", "cannot clone volumes");
    await_error(&host, "s", "has no snapshots");
    host.text(&["delete", "vs", "s"]);
    eventually(|| host.get("vsc"), Vec::is_empty);

    let (host, driver) = host_with(Traits { ignores_sources: true, ..Traits::default() });
    host.apply(&cloned("copy", "1Gi", "data")).succeeds();
    host.claim_says("copy", "without its source's data");
    host.text(&["delete", "pvc", "copy"]);
    eventually(|| (host.get("pvc").len(), driver.volumes().len()), |counts| *counts == (1, 1));
}

#[test]
fn mistakes_in_a_manifest_are_named() {
    let (host, _driver) = host_with(Traits::default());
    host.text(&["snapshot", "data", "s"]);
    let cases = [
        (
            restored("it", "1Gi", "s").replace("apiGroup: snapshot.storage.k8s.io, ", ""),
            "spec.dataSource.apiGroup",
        ),
        (
            restored("it", "1Gi", "s").replace("VolumeSnapshot", "Backup"),
            "cannot fill a volume from a \"Backup\"",
        ),
        (cloned("it", "1Gi", "it"), "the claim's own name"),
        (cloned("it", "1Gi", "../data"), "is not valid"),
        (restored("data", "1Gi", "s"), "spec.dataSource: it cannot be changed"),
        (snapshot("s", "other"), "spec.source: it cannot be changed"),
        (
            snapshot("t", "data").replace("persistentVolumeClaimName", "claimName"),
            "spec.source.claimName: there is no such",
        ),
        (
            snapshot("t", "data").replace("persistentVolumeClaimName: data", ""),
            "spec.source: it needs either",
        ),
        (snapshot("t", "data").replace("/v1", "/v1alpha1"), "needs snapshot.storage.k8s.io/v1"),
        (snapshot_class("c", "Keep", ""), "deletionPolicy: \"Keep\" is not valid"),
    ];
    for (manifest, cause) in cases {
        host.apply(&manifest).fails(1, &[cause]);
    }
    host.cli(&["snapshot", "absent", "t"]).fails(1, &["there is no pvc absent"]);
    host.cli(&["snapshot", "other", "s"]).fails(1, &["a snapshot of something else"]);
    assert_eq!(host.get("vs").len(), 1);
}

#[test]
fn a_retained_snapshot_can_be_given_a_new_name() {
    let (host, driver) = host_with(Traits::default());
    host.apply(&snapshot_class("kept", "Retain", "")).succeeds();
    host.text(&["snapshot", "data", "s"]);
    let mut content = host.get("vsc").remove(0);
    let name = content["metadata"]["name"].as_str().unwrap().to_owned();
    content["spec"]["volumeSnapshotRef"] = json!({ "name": "again", "namespace": "default" });
    host.apply(&content.to_string()).fails(1, &["in use by the volumesnapshot s"]);
    host.cli(&["delete", "vsc", &name, "--force"]).fails(1, &["in use by the volumesnapshot s"]);
    assert_mentions(host.cli(&["delete", "vs", "s"]).stderr, &["keeps its data", "Retain"]);

    let again = snapshot("again", &name).replace("persistentVolumeClaimName", "volumeSnapshotContentName");
    host.apply(&again).succeeds();
    await_error(&host, "again", "is for the volumesnapshot s");
    host.apply(&(restored("old", "1Gi", "again") + &content.to_string())).succeeds();
    assert_eq!(read(&host, &driver, "old"), "first");
}

#[test]
fn an_exported_snapshot_is_not_taken_anew_and_a_clusters_data_is_not_deleted() {
    let (host, driver) = host_with(Traits::default());
    host.apply(&snapshot_class("kept", "Retain", "")).succeeds();
    host.text(&["snapshot", "data", "s"]);
    let exported = host.object("vs", "s");
    let mut content = host.get("vsc").remove(0);
    host.text(&["delete", "vs", "s"]);
    host.text(&["delete", "vsc", content["metadata"]["name"].as_str().unwrap()]);
    write(&host, &driver, "data", "second");

    host.apply(&exported.to_string()).succeeds();
    await_error(&host, "s", "there is no volumesnapshotcontent");
    content["metadata"]["resourceVersion"] = "7".into();
    content["spec"]["deletionPolicy"] = "Delete".into();
    host.apply(&(restored("old", "1Gi", "s") + &content.to_string())).succeeds();
    assert_eq!(read(&host, &driver, "old"), "first");
    assert_mentions(host.cli(&["delete", "vs", "s"]).stderr, &["it came from a cluster"]);
    assert_eq!(driver.snapshots(), 1);
}

#[test]
fn a_members_object_reads_only_their_own_data_unless_root_vouches_for_it() {
    let (host, driver) = host_with(Traits::default());
    host.text(&["snapshot", "data", "s"]);
    let given = "metadata: {annotations: {nodeplug.local/owner: '4000001'}, ";
    // With a UID, a manifest counts as exported, so the object is as if the member had applied it.
    let their_own = format!("{given}uid: exported, ");
    let file = [restored("old", "1Gi", "s"), cloned("copy", "1Gi", "data"), snapshot("theirs", "data")];
    host.apply(&file.concat().replace("metadata: {", &their_own)).succeeds();
    host.claim_says("old", "is not its owner's");
    host.claim_says("copy", "is not its owner's");
    await_error(&host, "theirs", "is not its owner's");

    host.apply(&restored("gift", "1Gi", "s").replace("metadata: {", given)).succeeds();
    assert_eq!(read(&host, &driver, "gift"), "first");

    // Nor does a member's data reach an object of root's, which might be waiting for a source of that name.
    host.apply(&(cloned("ours", "1Gi", "gift") + &snapshot("ours", "gift"))).succeeds();
    host.claim_says("ours", "is not its owner's");
    await_error(&host, "ours", "is not its owner's");
    let taken = host.cli(&["snapshot", "gift", "for-them"]);
    if rustix::process::geteuid().is_root() {
        assert_eq!(
            await_ready(&host, "for-them")["metadata"]["annotations"]["nodeplug.local/owner"],
            "4000001"
        );
    } else {
        taken.fails(1, &["is not its owner's"]);
    }
    host.text(&["delete", "vs", "s"]);
    host.text(&["delete", "pvc", "data"]);
}

#[test]
fn what_waits_for_a_name_goes_on_once_the_object_of_that_name_is_deleted() {
    let host = Host::running(&[NO_PASSES]);
    let _driver = host.plug_driver(Traits::default());
    // The snapshot and the claim wait for the class, so their IDs are known before they need their names.
    let snapshot = "{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: before}, \
                    spec: {source: {persistentVolumeClaimName: data}}}\n---\n";
    host.apply(&(claim("data", "1Gi", FAST) + snapshot)).succeeds();
    let uid = |kind, name| host.object(kind, name)["metadata"]["uid"].as_str().unwrap().to_owned();
    let volume = format!("pvc-{}", uid("pvc", "data"));
    let content = format!("snapcontent-{}", uid("vs", "before"));
    let rival_content = format!(
        "{{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotContent, metadata: {{name: {content}}}, \
         spec: {{driver: {DRIVER}, deletionPolicy: Retain, source: {{snapshotHandle: other}}, \
         volumeSnapshotRef: {{name: other, namespace: default}}}}}}\n---\n"
    );
    host.apply(&(host.volume(&volume, "1Gi", "") + &rival_content + &class("fast", ""))).succeeds();

    host.claim_says("data", "has the name that its volume needs");
    host.text(&["delete", "pv", &volume]);
    host.bound("data");
    await_error(&host, "before", "has the name that its content needs");
    host.text(&["delete", "volumesnapshotcontent", &content]);
    await_ready(&host, "before");
}
