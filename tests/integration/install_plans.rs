//! `nodeplug install --dry-run`, which needs no daemon, no Podman and no root.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

const STORAGE: &str = include_str!("../system/install/storage.yaml");
const POD: &str = include_str!("../system/install/pod.yaml");

/// With no `PATH`, it cannot run Podman or systemctl.
fn dry_run(manifest: &[u8], flags: &[&str]) -> Run {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("plugin.yaml"), manifest).unwrap();
    fs::write(dir.path().join("README.md"), "Not a manifest.").unwrap();
    let dir = dir.path().to_str().unwrap();
    let arguments =
        [&["install", "x", "--dry-run", "--node-name=n1", "--run-dir", dir, "-f", dir], flags].concat();
    Run::of(command(PROGRAM, &arguments).env("PATH", ""))
}

#[test]
fn a_plan_has_its_containers_and_what_is_left_out() {
    let plan: Value =
        serde_json::from_str(&dry_run(STORAGE.as_bytes(), &["-o", "json", "--root-dir=/srv"]).succeeds())
            .unwrap();
    let driver = &plan["containers"][0];
    assert_eq!(
        json!([driver["name"], driver["image"], driver["command"], driver["env"], driver["privileges"]]),
        json!([
            "driver",
            "example.com/specimen:1",
            ["/srv", "csi", "disks.example.com", "mounts", "version-1"],
            {},
            ["privileged"]
        ])
    );
    assert_eq!(plan["containers"][1]["name"], "controller");
    let left_out = plan["leftOut"].as_array().unwrap();
    assert_eq!(
        left_out.last().unwrap(),
        &json!({"name": "provisioner", "kind": "Container", "in": "disks-controller", "reason": "nodeplug provisions volumes itself"})
    );
    assert_eq!(left_out[0]["name"], "disks-windows");
}

#[test]
fn the_text_shows_privileges_and_no_secret_or_control_character() {
    let text = dry_run(POD.replace("a b", "a\\e[2J").as_bytes(), &[]).succeeds();
    let parts = [
        "Init container prepare",
        "CAP_NET_ADMIN",
        "/var/run/cdi at",
        "NODE_NAME=n1",
        "PASSWORD=<secret>",
        "get: configmaps in vendor",
    ];
    assert_mentions(&text, &parts);
    assert!(!text.contains("hunter2") && !text.contains('\x1b'));
}

#[test]
fn a_manifest_as_an_editor_saves_it_gives_the_same_plan() {
    let clean = dry_run(STORAGE.as_bytes(), &["-o", "json"]).succeeds();
    let variants = [
        STORAGE.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}# Source: chart\n---\n\n---\n{}---\n", STORAGE.replace('\n', "  \n\n")).into_bytes(),
        utf16(&format!("\u{feff}{STORAGE}")),
    ];
    for variant in variants {
        assert_eq!(dry_run(&variant, &["-o", "json"]).succeeds(), clean);
    }
}

#[test]
fn what_keeps_a_plugin_from_running_is_named_with_the_way_out() {
    let gated = STORAGE.replace("kubernetes.io/os: linux", "vendor.com/present: 'true'");
    dry_run(gated.as_bytes(), &[])
        .fails(1, &["no plugin would run", "--node-labels=vendor.com/present=true"]);
    dry_run(gated.as_bytes(), &["--node-labels=vendor.com/present=true"]).succeeds();
    dry_run(b"kind: DaemonSet\nmetadata: {name: a}\n spec: {}", &[]).fails(1, &["plugin.yaml: ", "line 3"]);
    dry_run(b"", &[]).fails(1, &["no plugin would run"]);
    dry_run(POD.as_bytes(), &["--without=login"])
        .fails(0, &["warning: the manifests need the Secret vendor/login"]);
    nodeplug(&["install", "a.b", "-f", "-"]).fails(2, &["lower-case letters and digits"]);
}

#[test]
fn apply_starts_nothing_and_points_to_install() {
    let host = Host::running(&[]);
    let applied = host.apply(STORAGE);
    assert_mentions(&applied.stderr, &["document 3: the DaemonSet is left out", "`nodeplug install`"]);
    assert_eq!(applied.succeeds(), "csidriver disks.example.com created\nsc fast created\n");
}
