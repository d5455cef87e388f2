//! What `status` must name, and exit codes and output that must not mislead.

use std::fs;

use serde_json::Value;

use crate::support::*;

#[track_caller]
fn status_says(host: &Host, text: &str, is_said: bool) {
    eventually(|| host.json(&["status"])["attention"].to_string(), |lines| lines.contains(text) == is_said);
}

#[test]
fn status_names_a_call_for_as_long_as_it_hangs() {
    let host = Host::running(&["--allocate-timeout=1h"]);
    let plugin = host.plug("gpu", Fake::device(GPU, &["a"]).hanging("Allocate"));
    let mut client = host.spawn(&["acquire", "job", &gpus(1)]);
    status_says(&host, "example.com/gpu has not answered Allocate for", true);
    plugin.mend();
    assert_eq!(client.exit_code(), Some(0));
    status_says(&host, "has not answered", false);
}

#[test]
fn a_drivers_error_shows_no_secret_or_password_in_any_output() {
    let host = Host::running(&[]);
    let driver = host.plug_driver(Traits::default());
    driver.upset(
        "CreateVolume",
        Moment::Before,
        Fault::Say(r#"no login with "x\"y\\horse" or battery%21staple"#),
    );
    let parameters =
        "parameters: {csi.storage.k8s.io/secret-name: key, csi.storage.k8s.io/secret-namespace: default}";
    let vault = class("vault", &format!("{parameters}, mountOptions: ['password=battery!staple']"));
    host.apply(
        &(vault + &secret("key", r#"'x"y\horse'"#) + &claim("data", "1Gi", "storageClassName: vault")),
    )
    .succeeds();
    host.claim_says("data", r#"no login with "***" or ***"#);
    let shown = [host.text(&["status"]), host.text(&["events"]), host.daemon().output()].concat();
    assert!(!shown.contains("horse") && !shown.contains("staple"), "{shown}");
}

#[test]
fn json_has_no_character_that_a_terminal_obeys() {
    let id = "a\u{9b}2J\u{202e}";
    let (host, _plugin) = Host::with_gpus(&["--log-format=json"], &[id]);
    let acquired = host.text(&["acquire", "job", &gpus(1), "-o", "json"]);
    assert_eq!(ids(&serde_json::from_str::<Value>(&acquired).unwrap()), [id]);
    let others = ["get devices", "get grants", "events"]
        .map(|words| host.text(&[&Vec::from_iter(words.split(' '))[..], &["-o", "json"]].concat()));
    for text in others.into_iter().chain([acquired]) {
        assert!(text.contains(r"a\u009b2J\u202e") && text.is_ascii(), "{text}");
    }
}

#[test]
fn the_exit_code_is_the_same_whether_or_not_anybody_reads() {
    let host = Host::running(&[]);
    host.script("broken", "echo 'not: [valid'");
    for (arguments, code) in
        [(&["validate"][..], 1), (&["get", "grants"], 0), (&["status"], 0), (&["events", "--follow"], 0)]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = host.command(arguments);
        command.stdout(writer.try_clone().unwrap()).stderr(writer);
        assert_eq!(command.status().unwrap().code(), Some(code), "{arguments:?}");
    }
}

#[test]
fn a_named_file_with_nothing_to_apply_fails_beside_one_that_has_something() {
    let host = Host::running(&[]);
    fs::create_dir(host.scratch("all")).unwrap();
    let [pod, data, all] =
        ["all/pod.yaml", "all/data.yaml", "all"].map(|name| host.scratch(name).display().to_string());
    fs::write(&pod, "{apiVersion: apps/v1, kind: DaemonSet}").unwrap();
    fs::write(&data, claim("data", "1Gi", "")).unwrap();
    host.cli(&["apply", "-f", &pod, "-f", &data]).fails(1, &[&format!("nothing to apply in {pod}")]);
    assert_eq!(host.phases("pvc"), "data=Pending");
    host.text(&["apply", "-f", &all]);
}
