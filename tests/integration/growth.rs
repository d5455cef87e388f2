//! Inputs that are small and would grow large. `tests/bench` has the times.

use std::{fs, thread};

use serde_json::json;

use crate::support::*;

#[test]
fn a_manifest_that_would_swell_is_refused_in_little_memory() {
    let host = Host::running(&[]);
    let long = "v".repeat(50_000);
    let list = |kind: &str, version: &str, items: usize| {
        format!(r#"{{"apiVersion": "{version}", "kind": "{kind}", "items": [{}{{}}]}}"#, "{},".repeat(items))
    };
    let cases = [
        (list("SecretList", &long, 5000), "longer than 317 bytes"),
        (list(&format!("{long}List"), "v1", 5000), "longer than 317 bytes"),
        (list("List", "v1", 60_000), "more than 50000 objects"),
        (list("List", "v1", 3_900_000), "more than 2000000"),
        (format!("kind: List\nitems: [&a {long}{}]", ", *a".repeat(20_000)), "not valid YAML"),
    ];
    for (text, cause) in cases {
        fs::write(host.scratch("manifest"), text).unwrap();
        let (program, file) = (host.program.to_str().unwrap(), host.scratch("manifest"));
        let arguments = ["--data=500000000", program, &host.flagfile, "apply", "-f", file.to_str().unwrap()];
        Run::of(&mut command("prlimit", &arguments)).fails(1, &[cause]);
    }
}

#[test]
fn a_selector_has_a_limit() {
    let host = Host::running(&[]);
    let selector =
        |values| json!({"matchExpressions": [{"key": "a", "operator": "In", "values": vec!["b"; values]}]});
    host.apply(&claim("data", "1Gi", &format!("selector: {}", selector(512)))).fails(1, &["more than 512"]);
    host.apply(&claim("data", "1Gi", &format!("selector: {}", selector(511)))).succeeds();
}

#[test]
fn an_id_that_no_device_can_have_is_refused_and_does_not_wait() {
    let (host, _plugin) = Host::with_gpus(&[], &["a"]);
    let id = format!("--device-id={GPU}={}", "x".repeat(4097));
    host.cli(&["acquire", "job", &id, "--wait"]).fails(1, &["up to 4096 bytes"]);
}

#[test]
fn the_memory_of_large_requests_is_given_back() {
    let host = Host::running(&[]);
    let anonymous = || host.daemon().mebibytes("RssAnon:");
    let before = anonymous();
    let name = "x".repeat(3 << 20);
    // The requests overlap, so that they reach threads of each of glibc's arenas.
    let send_requests = || {
        for _ in 0..3 {
            host.control().release(&name).unwrap_err();
        }
    };
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(send_requests);
        }
    });
    eventually(anonymous, |after| *after < before + 1.5);
}
