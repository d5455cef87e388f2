//! Cordons, hooks that refuse requests, and processes that use a device without a grant.

use serde_json::json;

use super::*;

#[test]
fn a_cordon_lasts_and_the_holder_keeps_its_device() {
    let (mut host, plugin) = Host::with_gpus(&[], &["a", "b"]);
    host.acquire("holder", 1);
    host.cli(&["cordon", GPU, "a", "--reason=ECC errors"]).fails(0, &["it stays with holder"]);
    host.cli(&["cordon", GPU, "z"]).fails(1, &["has no device \"z\""]);
    host.cli(&["cordon", GPU, "b", "--reason", &"x".repeat(300)]).fails(1, &["up to 256 bytes"]);
    host.grant_is("holder", "Ready");
    host.text(&["release", "holder"]);

    host.start();
    host.serves(&host.registry("gpu"));
    host.cli(&["acquire", "job", &gpus(2)]).fails(1, &["a is cordoned (ECC errors)"]);
    let resource = &host.get("devices")[0];
    assert_eq!(
        json!([resource["free"], resource["withheld"], resource["devices"][0]["cordon"]["reason"]]),
        json!([1, 1, "ECC errors"])
    );
    assert_mentions(host.text(&["status", "--check"]), &["Cordoned:", "ECC errors"]);
    let mut job = enqueue(&host, "job", &[&gpus(2)]);
    host.text(&["uncordon", GPU, "a"]);
    assert_eq!(job.exit_code(), Some(0));

    host.text(&["cordon", GPU, "b"]);
    plugin.offer(&["a"]);
    host.offers(GPU, &["a"]);
    host.text(&["uncordon", GPU, "b"]);
    host.start();
    assert_eq!(host.json(&["status"])["cordons"], json!([]));
}

#[test]
fn a_cordon_covers_a_devices_replicas() {
    let (host, _plugin) = Host::with_gpus(&[], &["a::0", "a::1", "b::0"]);
    host.text(&["cordon", GPU, "a"]);
    assert_eq!(host.acquire("job", 1), ["b::0"]);
    host.cli(&["uncordon", GPU, "a::1"]).fails(1, &["uncordon a"]);
}

#[test]
fn a_hook_refuses_a_request_in_its_own_words() {
    let (host, plugin) = Host::with_gpus(&[], &["a", "b"]);
    let action =
        r#"grep -q '"timeSeconds":null' "$BINDING_CONTEXT_PATH" || exit 0; echo "give a --time" >&2; exit 1"#;
    host.add_hook("policy", &on_events("GrantRequested", "blocking: true"), action);
    host.add_hook("all", &on_events("'*'", ""), "");
    host.cli(&["run", "job", &gpus(1), "--wait", "--", "true"])
        .fails(1, &["the hook policy refuses it: give a --time"]);
    assert!(plugin.answered().is_empty());
    assert_eq!(host.events("GrantRefused")[0]["name"], "job");
    host.text(&["status", "--check"]);

    for _ in 0..2 {
        host.text(&["acquire", "job", &gpus(1), "--time=1h"]);
    }
    let runs = host.runs("policy", 2);
    assert_eq!(runs.len(), 2, "a repeated request is not judged again");
    assert_mentions(&runs[1][0], &["GrantRequested", "example.com/gpu", "3600"]);
    eventually(|| host.lines("all.runs").concat(), |seen| seen.contains("GrantAcquired"));
    assert!(!host.lines("all.runs").concat().contains("GrantRequested"));
}

#[test]
fn a_hook_that_cannot_answer_lets_no_request_through_also_after_a_restart() {
    let (mut host, _plugin) = Host::with_gpus(&["--hook-timeout=300ms"], &["a"]);
    host.add_hook("policy", &on_events("GrantRequested", "blocking: true"), "sleep 600");
    host.cli(&["acquire", "job", &gpus(1)]).fails(1, &["the hook policy has to allow each request"]);
    host.script("policy", "exit 1");
    host.hook_is("policy", "Broken", "");
    host.start();
    host.cli(&["acquire", "job", &gpus(1)]).fails(1, &["the hook policy"]);
}

fn with_devices(flags: &[&str]) -> (Host, Fake, [Terminal; 2]) {
    let host = Host::running(flags);
    let devices = [Terminal::new(), Terminal::new()];
    let files = [("a", &devices[0].path), ("b", &devices[1].path)];
    let plugin = host.plug("gpu", Fake::device(GPU, &["a", "b"]).with_files(&files));
    (host, plugin, devices)
}

#[test]
fn a_device_that_is_used_without_a_grant_is_named_and_not_handed_out() {
    let (host, _plugin, [a, _b]) = with_devices(&[]);
    let outsider = a.sleeper(&host);
    let process = format!("process {} (sleep)", outsider.pid());
    // No reply has shown yet which of the two devices the file belongs to.
    host.cli(&["acquire", "both", &gpus(2)]).fails(1, &[&format!("a is used without a grant by {process}")]);
    assert_eq!(host.acquire("one", 1), ["b"]);
    let status = host.cli(&["status", "--check"]);
    assert_eq!(status.code, Some(1));
    assert_mentions(status.stdout, &[&process, a.path.to_str().unwrap()]);
    assert_eq!(host.events("DeviceUsedWithoutGrant").len(), 1);

    let mut waiting = enqueue(&host, "other", &[&gpus(1)]);
    drop(outsider);
    assert_eq!(waiting.exit_code(), Some(0));
    host.text(&["status", "--check"]);
}

#[test]
fn a_holder_is_no_outsider_until_its_grant_is_gone() {
    let (host, _plugin, [a, _b]) = with_devices(&[NO_PASSES]);
    host.acquire("job", 1);
    let user = a.sleeper(&host);
    host.text(&["status", "--check"]);
    host.text(&["release", "job"]);
    assert_eq!(host.json(&["status"])["outsiders"][0]["pid"], user.pid());
    assert_eq!(host.get("devices")[0]["free"], 1);
    drop(user);
    assert_eq!(host.acquire("job", 2), ["a", "b"]);
}

#[test]
fn a_file_that_is_made_for_many_has_no_outsiders() {
    let host = Host::running(&[]);
    let _plugin = host.plug("gpu", Fake::device(GPU, &["zero"]).with_files(&[("zero", "/dev/zero")]));
    let reader = Process::spawn(
        &mut command("sh", &["-c", "exec 3</dev/zero; echo open; exec sleep 600"]),
        &host.scratch(""),
    );
    reader.says("open");
    assert_eq!(host.acquire("job", 1), ["zero"]);
}

#[test]
fn a_process_can_be_ignored_by_name() {
    let (host, _plugin, [a, _b]) = with_devices(&["--ignore-process=sl*"]);
    let _monitor = a.sleeper(&host);
    assert_eq!(host.acquire("job", 2), ["a", "b"]);
}
