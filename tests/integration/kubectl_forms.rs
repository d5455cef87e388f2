//! Manifests in forms that kubectl and the API server take, and what those make of each.

use std::fs;

use serde_json::json;

use crate::support::*;

const HEAD: &str = "apiVersion: storage.k8s.io/v1\nkind: StorageClass\nprovisioner: a.example\n";

fn apply_bytes(host: &Host, bytes: &[u8]) -> Run {
    fs::write(host.scratch("m.yaml"), bytes).unwrap();
    host.cli(&["apply", "-f", host.scratch("m.yaml").to_str().unwrap()])
}

#[test]
fn a_file_gives_the_same_objects_however_it_was_saved() {
    let host = Host::running(&[]);
    let names = ["a", "b"];
    let yaml = names.map(|name| format!("{HEAD}metadata: {{name: {name}}}\n")).join("---\n");
    let objects = names.map(|name| {
        json!({ "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "provisioner": "a.example", "metadata": { "name": name } })
    });
    let stream = String::from_iter(objects.iter().map(|object| format!("{object:#}\n")));
    let empty_list = "---\n{apiVersion: v1, kind: List, items: null}";
    host.apply(&yaml).succeeds();
    for text in [yaml.clone() + empty_list, stream.replace('\n', ""), stream, yaml] {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        for bytes in [utf16(&windows), windows.into_bytes(), text.into_bytes()] {
            let run = apply_bytes(&host, &bytes);
            assert_eq!([run.stdout, run.stderr], ["sc a unchanged\nsc b unchanged\n", ""]);
        }
    }

    let class = format!("{HEAD}metadata: {{name: a}}\n");
    let joined = format!("\u{feff}{class}---\n\u{feff}{class}---# the last\n{class}");
    assert_eq!(host.apply(&joined).succeeds(), "sc a unchanged\n");
    apply_bytes(&host, &[b"# caf\xe9\n", class.as_bytes()].concat()).succeeds();
    apply_bytes(&host, &[b"---\n\xef\xbb\xbfparameters: {a: caf\xe9}\n", class.as_bytes()].concat())
        .fails(1, &["save it as UTF-8"]);
    host.apply(&class.replace("kind: ", "kind:\u{a0}")).fails(1, &["a no-break space"]);
}

#[test]
fn one_anchor_serves_many_aliases() {
    let host = Host::running(&[]);
    let item = |number, spec| {
        format!(
            "- {{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {{name: c{number}}}, spec: {spec}}}\n"
        )
    };
    let first = item(0, "&small {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}");
    let rest = String::from_iter((1..500).map(|number| item(number, "*small")));
    assert_eq!(host.apply(&format!("kind: List\nitems:\n{first}{rest}")).succeeds().lines().count(), 500);
}

#[test]
fn the_keys_of_a_map_mean_what_they_do_to_kubectl() {
    let host = Host::running(&[]);
    let cases = [
        ("{a: x, b: , c: ''}", json!({ "a": "x", "c": "" }), ""),
        ("{1: x, true: z}", json!({ "1": "x", "true": "z" }), ""),
        ("{<<: [{a: x}, {a: w, b: w, c: w}], b: own}", json!({ "a": "x", "b": "own", "c": "w" }), ""),
        ("{a: own, <<: {a: merged}}", json!({ "a": "merged" }), ""),
        ("{a: x, a: z}", json!({ "a": "z" }), "parameters.a: given more than once"),
    ];
    for (number, (written, meant, warning)) in cases.into_iter().enumerate() {
        let run = host.apply(&format!("{HEAD}metadata: {{name: c{number}}}\nparameters: {written}\n"));
        run.fails(0, &[warning]);
        assert_eq!(run.stderr.is_empty(), warning.is_empty(), "{run:?}");
        assert_eq!(host.object("sc", &format!("c{number}"))["parameters"], meant);
    }
}

#[test]
fn the_blanks_that_a_template_leaves_stand_for_the_defaults() {
    let host = Host::running(&[]);
    let class = format!(
        "{HEAD}metadata:\n  name: fast\n  creationTimestamp: null\n  labels:\n    team:\n  annotations:\n    ticket:\n\
         reclaimPolicy: ''\nvolumeBindingMode:\nmountOptions:\n-\n---\n"
    );
    let secret =
        "{apiVersion: v1, kind: Secret, metadata: {name: key}, type: '', data: {a: , b: YR==}}\n---\n";
    let source =
        format!("csi: {{driver: {DRIVER}, volumeHandle: a, nodeStageSecretRef: {{name: , namespace: }}}}");
    let claim = claim("data", "1Gi", "dataSource: {}, selector: , volumeName: ''");
    host.apply(&(class + secret + &host.volume("disk", "1Gi", &source) + &claim)).succeeds();
    let class = host.object("sc", "fast");
    assert_eq!(
        json!([
            class["metadata"]["labels"],
            class["metadata"]["annotations"],
            class["reclaimPolicy"],
            class["volumeBindingMode"],
            host.object("secret", "key")["type"],
            host.bound("data")["spec"]["csi"]
        ]),
        json!([null, { "ticket": "" }, "Delete", "Immediate", "Opaque", { "driver": DRIVER, "volumeHandle": "a" }])
    );
}

#[test]
fn a_doubtful_object_is_taken_with_a_warning() {
    let host = Host::running(&[]);
    host.apply(&claim("tiny", "500m", "")).fails(0, &["warning", "less than a byte"]);
    host.apply(&host.volume("kept", "1Gi", "claimRef: {}")).fails(0, &["it names no claim"]);
    assert_eq!(host.phases("pvc"), "tiny=Pending");
    let twice = host.apply(&(class("fast", "") + &class("fast", "reclaimPolicy: Retain")));
    twice.fails(0, &["document 1 (StorageClass fast): it is left out", "document 2"]);
    assert_eq!(host.object("sc", "fast")["reclaimPolicy"], "Retain");
}

#[test]
fn a_fixed_field_may_be_written_another_way() {
    let host = Host::running(&[]);
    let volume = |more: &str| {
        host.volume("disk", "8Ei", &format!("csi: {{driver: {DRIVER}, volumeHandle: a, {more}}}"))
    };
    let limited = |limit: &str| claim("data", &format!("1Gi}}, limits: {{storage: {limit}"), "");
    let secret = |name: &str| format!("controllerExpandSecretRef: {{name: {name}, namespace: b}}");
    host.apply(&(volume("") + &limited("2Gi"))).succeeds();
    host.apply(&(volume("readOnly: false, fsType: '', volumeAttributes: {}") + &limited("2048Mi")))
        .succeeds();
    host.apply(&volume(&secret("a"))).succeeds();
    for change in
        [volume(&secret("other")), volume(&(secret("a") + ", volumeAttributes: {a: ''}")), limited("3Gi")]
    {
        host.apply(&change).fails(1, &["it cannot be changed"]);
    }
}

#[test]
fn the_field_for_a_volumes_class_replaces_the_old_annotation() {
    let host = Host::running(&[]);
    let annotation = "metadata: {annotations: {volume.beta.kubernetes.io/storage-class: old}, ";
    host.apply(&host.volume("disk", "1Gi", "").replace("metadata: {", annotation)).succeeds();
    host.apply(
        &(host.volume("disk", "1Gi", "storageClassName: new")
            + &claim("data", "1Gi", "storageClassName: new")),
    )
    .succeeds();
    assert_eq!(host.bound("data")["metadata"]["name"], "disk");
}
