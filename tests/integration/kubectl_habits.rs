//! What a user of kubectl types without thinking, and shell completion.

use std::fs;

use serde_json::Value;

use crate::support::*;

const DEVICE_CLASS: &str = "{apiVersion: resource.k8s.io/v1, kind: DeviceClass, metadata: {name: gpu, labels: {tier: fast}}, spec: {}}\n---\n";

fn labelled(manifest: &str, tier: &str) -> String {
    manifest.replacen("metadata: {", &format!("metadata: {{labels: {{tier: {tier}}}, "), 1)
}

fn file(host: &Host, text: &str) -> String {
    fs::write(host.scratch("m.yaml"), text).unwrap();
    format!("--filename={}", host.scratch("m.yaml").display())
}

fn furnished() -> (Host, Fake) {
    let (host, plugin) = Host::with_gpus(&[], &["a", "b"]);
    let claims = [("a", "fast"), ("b", "slow"), ("team/c", "fast")]
        .map(|(name, tier)| labelled(&claim(name, "1Gi", ""), tier));
    host.apply(&(claims.concat() + &class("disks", "") + &secret("key", "hunter22") + DEVICE_CLASS))
        .succeeds();
    host.acquire("job", 1);
    host.add_hook("hook", ON_STARTUP, "");
    (host, plugin)
}

#[test]
fn every_kind_takes_every_format_and_each_name_leads_back() {
    let (host, _plugin) = furnished();
    let _waiting = host.spawn(&["acquire", "next", &gpus(2), "--wait"]);
    host.grant_is("next", "Waiting");
    host.hook("hook", |hook| hook["lastRun"].is_object());
    for kind in [
        "plugins",
        "devices",
        "grants",
        "queue",
        "hooks",
        "events",
        "pvc",
        "sc",
        "secret",
        "deviceclasses",
        "ns",
    ] {
        let get = |flags: &[&str]| host.text(&[&["get", kind], flags].concat());
        let count = items(&serde_json::from_str::<Value>(&get(&["-o", "json"])).unwrap()["items"]).len();
        let yaml: Value = serde_saphyr::from_str(&get(&["-o", "yaml", "-A"])).unwrap();
        let names = get(&["-o", "name"]);
        assert!(
            count > 0 && items(&yaml["items"]).len() == count && names.lines().count() == count,
            "{kind}: {names}"
        );
        assert!(get(&["-o", "wide"]).lines().count() >= count, "{kind}");
        assert_eq!(get(&["-l", "absent", "-o", "name"]), "", "{kind}");
        let described = host.text(&["describe", kind]);
        assert!(described.contains(':') && !described.contains("hunter22"), "{kind}: {described}");
        for name in names.lines().filter(|_| kind != "events") {
            assert_eq!(host.text(&["get", name, "-o", "name"]).trim(), name);
        }
    }
}

#[test]
fn labels_namespaces_and_fields_choose() {
    let (host, _plugin) = furnished();
    host.apply(&claim("other/old", "1Gi", "")).succeeds();
    host.text(&["delete", "pvc", "other/old"]);
    let cases = [
        ("pvc -l tier=fast", "pvc/a pvc/team/c"),
        ("pvc -l tier!=fast", "pvc/b"),
        ("pvc -n team", "pvc/team/c"),
        ("pvc -n default -l tier=fast", "pvc/a"),
        ("pvc c -n team", "pvc/team/c"),
        ("pvc b a", "pvc/b pvc/a"),
        ("deviceclass -l tier -n team", "deviceclass/gpu"),
        ("grants -l state=Ready,standing=false", "grant/job"),
        ("events job", "event/GrantAcquired"),
        ("events -n other", "event/ClaimDeleted"),
        ("events old -n other", "event/ClaimDeleted"),
        ("events job -n other", ""),
        ("devices -l healthy=false", ""),
    ];
    for (words, expected) in cases {
        let arguments = Vec::from_iter(["get", "-o", "name"].into_iter().chain(words.split(' ')));
        assert_eq!(host.text(&arguments).trim().replace('\n', " "), expected, "{words}");
    }
    for (selector, id) in [("grant=job", "a"), ("healthy=true,!grant", "b")] {
        let table = host.text(&["get", "devices", "-l", selector]);
        let rows = words(&table).into_iter().skip(1);
        assert_eq!(Vec::from_iter(rows.map(|row| row[1].to_string())), [id], "{selector}");
    }
    host.cli(&["get", "pvc", "-l", "a=b=c"]).fails(2, &["is not valid"]);
    assert_mentions(host.text(&["get", "pvc", "-o", "wide"]), &["LABELS", "tier=slow"]);
    assert_mentions(host.text(&["describe", "grant/job"]), &["Cdi Name:", "Events:", "GrantAcquired"]);
}

#[test]
fn yaml_keeps_odd_text_as_it_is_and_can_be_applied_again() {
    let host = Host::running(&[]);
    let values = [
        "yes",
        "on",
        "n",
        "0123",
        "1e3",
        "1_000",
        "0x1f",
        "1:20",
        "~",
        "null",
        "",
        " a",
        "a: b",
        "a\nb\n",
        "2026-01-01",
        "<<",
        "\u{1b}[2J\u{9b}",
    ];
    let mut notes: serde_json::Map<_, _> =
        values.iter().enumerate().map(|(index, it)| (format!("n{index}"), (*it).into())).collect();
    for last in ["plain", "a\u{202e}b"] {
        notes.insert("last".into(), last.into());
        let class = serde_json::json!({ "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "provisioner": "a.example", "metadata": { "name": "a", "annotations": notes } });
        host.apply(&class.to_string()).succeeds();
        let yaml = host.text(&["get", "sc", "-o", "yaml"]);
        assert!(!yaml.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{yaml:?}");
        assert_eq!(host.apply(&yaml).succeeds(), "sc a unchanged\n", "{yaml}");
    }
}

#[test]
fn a_watch_prints_each_change_also_across_a_restart() {
    let (mut host, _plugin) = Host::with_gpus(&[], &["a", "b"]);
    host.acquire("first", 1);
    let [table, one, events] = [&["grants"][..], &["grant/first", "-o", "json"], &["events", "second"]]
        .map(|words| host.spawn(&[&["get", "-w"], words].concat()));
    let devices = host.spawn(&["get", "-w", "devices", GPU]);
    devices.says("first");
    table.says("first");
    one.says("\"first\"");
    host.acquire("second", 1);
    events.says("GrantAcquired");
    table.says("second");
    host.start();
    host.text(&["release", "first"]);
    table.says("grant/first is gone");
    one.says("grant/first is gone");
    assert_eq!(table.output().matches("NAME").count(), 1, "{}", table.output());
    assert!(!events.output().contains("first"));
}

#[test]
fn a_dry_run_checks_all_and_changes_nothing() {
    let host = Host::running(&[]);
    host.apply(&claim("old", "1Gi", "")).succeeds();
    let manifests = file(&host, &(claim("old", "1Gi", "") + &claim("new", "1Gi", "") + DEVICE_CLASS));
    for flag in ["--dry-run", "--dry-run=client", "--dry-run=server"] {
        let expected =
            "pvc old unchanged (dry run)\npvc new created (dry run)\ndeviceclass gpu created (dry run)\n";
        assert_eq!(host.text(&["apply", &manifests, flag]), expected);
    }
    assert!(host.phases("pvc") == "old=Pending" && host.get("deviceclasses").is_empty());
    let changed = file(&host, &claim("old", "1Gi", "storageClassName: other, volumeMode: Block"));
    host.cli(&["apply", &changed, "--dry-run"]).fails(1, &["cannot be changed"]);
}

#[test]
fn delete_takes_the_files_that_apply_took() {
    let host = Host::running(&[]);
    let pod = "{apiVersion: v1, kind: Pod, metadata: {name: p}}\n";
    let data = claim("data", "1Gi", "storageClassName: fast").replace(", namespace: default", "");
    let text = class("fast", "") + &data + DEVICE_CLASS + pod;
    let manifests = file(&host, &format!("\u{feff}{}", text.replace('\n', "\r\n")));
    host.text(&["apply", &manifests, "-n", "team"]);
    assert_eq!(host.text(&["get", "pvc", "-o", "name"]), "pvc/team/data\n");
    assert_eq!(
        host.text(&["delete", &manifests, "-n", "team"]),
        "pvc team/data deleted\ndeviceclass gpu deleted\nsc fast deleted\n"
    );
    host.cli(&["delete", &manifests]).fails(1, &["3 of 3 objects"]);
    assert_eq!(host.text(&["delete", &manifests, "--ignore-not-found"]), "");
    host.cli(&["apply", &file(&host, &claim("other/data", "1Gi", "")), "-n", "team"])
        .fails(1, &["leave out -n"]);
}

#[test]
fn delete_by_label_keeps_to_one_namespace_and_never_takes_all() {
    let (host, _plugin) = furnished();
    host.cli(&["delete", "pvc"]).fails(1, &["no pvc is named"]);
    host.cli(&["delete", "pvc", "-l", ""]).fails(1, &["no pvc is named"]);
    assert_eq!(host.text(&["delete", "pvc", "-l", "tier=fast"]), "pvc a deleted\n");
    assert_eq!(host.text(&["delete", "pvc", "-l", "tier=fast", "-A"]), "pvc team/c deleted\n");
    assert_eq!(host.text(&["delete", "grant/job"]), "grant job deleted\n");
    host.cli(&["delete", "device", GPU]).fails(1, &["nodeplug cordon"]);
}

#[test]
fn completion_offers_live_names() {
    let (host, plugin) = furnished();
    plugin.offer(&["a", "b", "$(reboot)"]);
    host.offers(GPU, &["a", "b", "$(reboot)"]);
    host.text(&["cordon", GPU, "b"]);
    let cases = [
        ("release j", "job"),
        ("get pvc t", "team/c"),
        ("describe grants j", "job"),
        ("run --device ex", GPU),
        ("run --device-id ex", "example.com/gpu=a example.com/gpu=b"),
        ("cordon example.com/gpu ", "a"),
        ("uncordon example.com/gpu ", "b"),
        ("get pvc -n te", "team"),
        ("get que", "queue"),
        ("su", ""),
    ];
    for (line, expected) in cases {
        let words = Vec::from_iter(["--", "nodeplug", &host.flagfile].into_iter().chain(line.split(' ')));
        let offered = Run::of(command(PROGRAM, &words).env("NODEPLUG_COMPLETE", "fish")).succeeds();
        let names = offered
            .lines()
            .map(|line| line.split('\t').next().unwrap())
            .filter(|name| !name.starts_with('-'));
        assert_eq!(Vec::from_iter(names).join(" "), expected, "{line}");
    }
}
