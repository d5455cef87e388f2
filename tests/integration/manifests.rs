//! Applying, showing and deleting storage objects.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::support::*;

const EXPORTED: &str = include_str!("exported.yaml");

#[test]
fn objects_get_kubernetes_defaults_and_outlive_the_daemon() {
    let mut host = Host::running(&[]);
    let driver = "{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: Any_Name}, spec: {requiresRepublish: yes}}\n---\n";
    let file =
        class("fast", "") + &host.volume("disk", "1.5Gi", "") + &claim("team/data", "1e9", "") + driver;
    let applied = host.apply(&file);
    assert_eq!(
        applied.stdout,
        "sc fast created\npv disk created\npvc team/data created\ncsidriver Any_Name created\n"
    );
    assert_mentions(applied.stderr, &["warning: standard input, document 4", "requiresRepublish"]);
    assert_eq!(host.apply(&file).succeeds().matches("unchanged").count(), 4);

    let everything = |host: &Host| ["sc", "pv", "pvc", "csidriver"].map(|kind| host.get(kind).remove(0));
    let [class, volume, claim, driver] = everything(&host);
    assert_eq!(
        json!([
            class["reclaimPolicy"],
            class["volumeBindingMode"],
            volume["spec"]["persistentVolumeReclaimPolicy"]
        ]),
        json!(["Delete", "Immediate", "Retain"])
    );
    assert_eq!(
        json!([claim["spec"]["volumeMode"], claim["status"]["capacity"], driver["spec"]["attachRequired"]]),
        json!(["Filesystem", {"storage": "1.5Gi"}, true])
    );
    assert_eq!(volume["spec"]["claimRef"]["uid"], claim["metadata"]["uid"]);
    assert_eq!(
        words(&host.text(&["get", "PersistentVolumeClaims"]))[1][..6],
        ["team/data", "Bound", "disk", "1.5Gi", "-", "RWO"]
    );
    host.start();
    assert_eq!(everything(&host), [class, volume, claim, driver]);
}

#[test]
fn a_bad_document_is_named_with_its_field_and_nothing_of_its_file_is_applied() {
    let host = Host::running(&[]);
    let good = claim("data", "1Gi", "");
    let cases = [
        (claim("data", "1Gi", "storageClass: fast"), "spec.storageClass: there is no such field"),
        (claim("data", "1Gi", "selector: {matchExpressions: [{key: a, operator: In, value: b}]}"), "matchExpressions.0.value: there"),
        (claim("data", "1GB", ""), "spec.resources.requests.storage: \"1GB\" is not a size"),
        (claim("data", "0", ""), "it is zero"),
        (claim("data", "1Gi", "accessModes: [ReadWrite]"), "spec.accessModes: \"ReadWrite\""),
        (claim("data", "1Gi", "accessModes: ReadWriteOnce"), "spec.accessModes: invalid type"),
        (claim("data", "1Gi", "accessModes: [ReadWriteOncePod, ReadWriteOnce]"), "excludes the others"),
        (claim("data", "1Gi", "dataSource: {kind: VolumeSnapshot, name: old}"), "spec.dataSource.apiGroup"),
        (claim("data", "1Gi", "dataSourceRef: {kind: Backup, name: old}"), "kind: nodeplug cannot fill"),
        (claim("data", "1Gi", "storageClassName: Fast"), "spec.storageClassName: the name"),
        (good.replace("Persistent", "Ｐｅｒｓｉｓｔｅｎｔ"), "kind:"),
        (claim("Data", "1Gi", ""), "metadata: the name \"Data\""),
        (claim("data", "1Gi", &format!("volumeName: {}", "a".repeat(300_000))), "larger than 256 KiB"),
        (good.replace("Claim,", "Clam,"), "did you mean PersistentVolumeClaim?"),
        (good.replace("v1", "v2"), "apiVersion"),
        (class("fast", "parameters: {replicas: 3}"), "parameters.replicas: invalid type: integer `3`, expected a string; put it in quotes"),
        (host.volume("disk", "1Gi", "local: {path: /a/../b}"), "spec.local.path"),
        (host.volume("disk", "1Gi", "nfs: {server: a, path: /b}"), "the sources hostPath and nfs"),
        (host.volume("disk", "1Gi", "csi: {driver: ../a, volumeHandle: b}"), "spec.csi.driver"),
        (host.volume("disk", "1Gi", "nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: a, operator: in}]}]}}"), "operator"),
        ("- a list\n".to_owned(), "kind: it is missing"),
    ];
    for (bad, cause) in cases {
        host.apply(&(class("first", "") + &bad))
            .fails(1, &["cannot apply standard input: document 2", cause]);
    }
    host.apply(&(class("first", "") + "a: [")).fails(1, &["not valid YAML", "line 3"]);
    host.apply(&"kind: Secret\nmetadata: {name: a}\n".repeat(2)).fails(1, &["put a line with ---"]);
    host.apply(&"[".repeat(100)).fails(1, &["not valid YAML"]);
    host.apply(&" ".repeat(17 << 20)).fails(1, &["up to 16 MiB"]);
    host.apply("# nothing\n").fails(1, &["nothing to apply"]);
    assert!(host.get("sc").is_empty());
}

#[test]
fn fixed_fields_stay_as_they_are() {
    let host = Host::running(&[]);
    let (sized, immutable) = (
        |size| claim("data", size, ""),
        |value| secret("key", value).replace("kind:", "immutable: true, kind:"),
    );
    host.apply(&(class("fast", "") + &host.volume("disk", "2Gi", "") + &sized("1Gi") + &immutable("a")))
        .succeeds();
    host.apply(&claim("late", "1Gi", "")).succeeds();
    let cases = [
        (class("fast", "reclaimPolicy: Retain"), "reclaimPolicy: it cannot be changed"),
        (class("fast", "parameters: {a: b}"), "parameters: it cannot be changed"),
        (host.volume("disk", "2Gi", "hostPath: {path: /other}"), "spec.hostPath: it cannot be changed"),
        (host.volume("disk", "2Gi", "claimRef: null"), "spec.claimRef: the volume is in use by the pvc data"),
        (host.volume("disk", "3Gi", ""), "spec.capacity.storage"),
        (claim("data", "1Gi", "accessModes: [ReadWriteMany]"), "spec.accessModes: it cannot be changed"),
        (claim("data", "1Gi", "storageClassName: fast"), "spec.storageClassName: it cannot be changed"),
        (claim("data", "1Gi", "volumeName: other"), "spec.volumeName: it cannot be changed"),
        (sized("1Mi"), "cannot shrink"),
        (sized("3Gi"), "only a CSI volume can grow"),
        (claim("late", "2Gi", ""), "fixed until the claim is bound"),
        (immutable("b"), "data: it cannot be changed"),
    ];
    for (change, cause) in cases {
        host.apply(&change).fails(1, &["document 1", cause]);
    }
    let allowed = class("fast", "allowVolumeExpansion: true")
        + &sized("2Gi")
        + &claim("late", "1024Mi", "storageClassName: fast");
    assert_eq!(host.apply(&allowed).succeeds().matches("configured").count(), 3);
}

#[test]
fn a_directory_is_applied_file_by_file_in_every_format() {
    let host = Host::running(&[]);
    let dir = host.scratch("manifests");
    let item = |name| json!({"metadata": {"name": name}, "provisioner": "a"});
    let list = json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClassList", "items": [item("b1"), item("b2")]});
    let files = [
        (
            "a.yaml",
            format!("\u{feff}# notes\n---\n{}{{apiVersion: v1, kind: Pod}}\n", class("a", ""))
                .replace('\n', "\r\n"),
        ),
        ("b.json", format!("{list:#}").replace("  ", "\t")),
        ("c.yml", class("c", "") + &class("d", "provisionr: a")),
        ("e.YAML", class("e", "")),
        (".f.yaml", class("f", "")),
        ("._a.yaml", "\0\x05".to_owned()),
        ("README.md", class("g", "")),
    ];
    fs::create_dir(&dir).unwrap();
    files.iter().for_each(|(name, text)| fs::write(dir.join(name), text).unwrap());
    let applied = host.cli(&["apply", "-f", dir.to_str().unwrap(), "-f", "missing.yaml"]);
    applied.fails(
        1,
        &["the Pod is left out", "c.yml: document 2", "missing.yaml: No such file", "2 of 6 files"],
    );
    assert_eq!(applied.stdout, "sc f created\nsc a created\nsc b1 created\nsc b2 created\nsc e created\n");
}

#[test]
fn what_a_cluster_or_another_daemon_exports_is_bound_as_it_was() {
    let host = Host::running(&[]);
    host.apply(EXPORTED).succeeds();
    assert_eq!(host.bound("shop/orders")["metadata"]["name"], "orders-disk");
    assert_eq!(host.phases("pv"), "left-over=Released orders-disk=Bound");
    assert!(!host.text(&["get", "secret", "-o", "json"]).contains("hunter2"));

    let other = Host::running(&[]);
    for kind in ["pvc", "pv", "sc"] {
        let export = host.text(&["get", kind, "-o", "json"]);
        other.apply(&export).succeeds();
        assert!(host.apply(&export).succeeds().lines().all(|line| line.ends_with("unchanged")));
    }
    assert_eq!(other.phases("pv"), host.phases("pv"));
}

#[test]
fn a_secret_is_never_shown() {
    let host = Host::running(&["--log-level=trace"]);
    let encoded = "{apiVersion: v1, kind: Secret, metadata: {name: key}, data: {user: \"aHVudG\\nVyMg==\"}, stringData: {password: hunter2}}";
    let mut shown = format!("{:?}", host.apply(encoded));
    for bad in [
        secret("key", "20261226"),
        encoded.replace("aHVudG", "hunter2!"),
        secret("key", "'hunter2"),
        encoded.replace("password: ", "password:"),
    ] {
        let refused = host.apply(&bad);
        assert_eq!(refused.code, Some(1));
        shown += &refused.stderr;
    }
    assert_eq!(words(&host.text(&["get", "secrets"]))[1][..3], ["key", "Opaque", "password,user"]);
    let export = host.text(&["get", "secret", "key", "-o", "json"]);
    host.apply(&export).fails(1, &["has no values"]);
    shown += &[export, host.text(&["events", "-o", "json"]), host.daemon().output()].concat();
    assert!(["hunter2", "aHVudG", "20261226"].iter().all(|value| !shown.contains(value)), "{shown}");
    for file in fs::read_dir(host.scratch("state")).unwrap() {
        assert_eq!(file.unwrap().metadata().unwrap().permissions().mode() & 0o077, 0);
    }
}

#[test]
fn an_object_in_use_is_not_deleted() {
    let host = Host::running(&[]);
    let source = format!(
        "csi: {{driver: {DRIVER}, volumeHandle: a, nodeStageSecretRef: {{name: key, namespace: team}}}}"
    );
    let driver = format!(
        "{{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {{name: {DRIVER}}}, spec: {{}}}}\n---\n"
    );
    let volumes =
        host.volume("remote", "1Gi", &source) + &host.volume("disk", "1Gi", "storageClassName: fast");
    host.apply(
        &(class("fast", "")
            + &volumes
            + &driver
            + &secret("team/key", "a")
            + &claim("data", "1Gi", "storageClassName: fast")),
    )
    .succeeds();
    host.text(&["acquire", "db", "--volume=data:/data"]);
    let uses = [
        ("pvc", "data", "the grant db"),
        ("pv", "disk", "the pvc data"),
        ("sc", "fast", "the pvc data"),
        ("secret", "team/key", "the pv remote"),
        ("csidriver", DRIVER, "the pv remote"),
    ];
    for (kind, name, user) in uses {
        host.cli(&["delete", kind, name]).fails(1, &[&format!("is in use by {user}")]);
    }
    for (kind, name, _) in &uses[..2] {
        host.cli(&["delete", kind, name, "--force"]).fails(1, &["is in use"]);
    }
    host.text(&["delete", "sc", "fast", "--force"]);
    host.text(&["release", "db"]);
    host.text(&["delete", "pvc", "data"]);
    host.cli(&["delete", "pv", "disk", "unknown", "remote"]).fails(1, &["there is no pv unknown", "1 of 3"]);
    assert_eq!(host.text(&["delete", "secret", "team/key"]), "secret team/key deleted\n");
    assert_eq!(host.phases("pv"), "");
    assert!(host.scratch("disks/disk").is_dir());
}
