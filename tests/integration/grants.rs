//! `acquire`, `release` and what is shown of grants.

use nodeplug::rpc::Code;
use nodeplug::rpc::Method;
use nodeplug::rpc::protos::pod_resources::{
    GET, GetPodResourcesRequest, LIST, ListPodResourcesRequest, ListPodResourcesResponse,
};
use serde_json::json;

use crate::support::*;

const NIC: &str = "example.com/nic";

#[test]
fn a_grant_holds_healthy_free_devices_until_it_is_released() {
    let (host, plugin) = Host::with_gpus(&[NO_PASSES], &["d", "a!", "c", "b"]);
    let acquired = host.cli(&["acquire", "job", &gpus(2)]);
    assert_eq!((&*acquired.stdout, &*acquired.stderr), ("nodeplug.local/grant=job\n", ""));
    assert_eq!(plugin.answered(), ["Allocate b,c"]);
    assert_eq!(host.acquire("other", 1), ["d"]);

    let table = host.text(&["get", "grants"]);
    let rows = words(&table);
    assert_eq!(rows[0], ["NAME", "STATE", "USER", "AGE", "REQUEST", "DEVICES", "USED", "BY", "LEFT"]);
    assert_eq!(
        [&rows[1][..2], &rows[1][4..]].concat(),
        ["job", "Ready", "example.com/gpu=2", "b,", "c", "-", "-"]
    );
    assert_mentions(host.text(&["get", "grant", "job"]), &["nodeplug.local/grant=job", "Healthy"]);
    assert_eq!(words(&host.text(&["get", "devices", GPU]))[2], [GPU, "b", "Healthy", "-", "job"]);
    assert_eq!(host.get("grants")[0]["uid"], rustix::process::geteuid().as_raw());
    assert_eq!(host.json(&["status"])["grants"], 2);

    for name in [acquired.stdout.trim(), "other"] {
        assert_eq!(host.cli(&["release", name]), Run { code: Some(0), stdout: "".into(), stderr: "".into() });
    }
    host.holds_nothing();
    for kind in ["GrantAcquired", "GrantReleased"] {
        assert_eq!(host.events(kind).iter().map(ids).collect::<Vec<_>>(), [vec!["b", "c"], vec!["d"]]);
    }
    let again = host.cli(&["release", "job"]);
    assert_mentions(&again.stderr, &["notice: there is no grant job"]);
    again.succeeds();
}

#[test]
fn a_repeated_request_gets_the_same_grant_and_another_is_refused() {
    let (host, plugin) = Host::with_gpus(&[], &["a", "b", "c"]);
    let c = format!("--device-id={GPU}=c");
    let first = host.json(&["acquire", "job", &gpus(1), &c]);
    assert_eq!(host.json(&["acquire", "job", &c, "--device", GPU]), first);
    assert_eq!(plugin.answered(), ["Allocate a,c"]);

    host.cli(&["acquire", "job", &gpus(2)]).fails(1, &["the name job is taken", "release it first"]);
    host.cli(&["run", "job", &gpus(1), &c, "--", "true"]).fails(1, &["the name job is taken"]);
    assert_eq!(host.get("grants"), [first]);
}

#[test]
fn a_request_that_cannot_be_met_says_why_and_reserves_nothing() {
    let (host, plugin) = Host::with_gpus(&[], &["a", "b", "c!"]);
    host.acquire("first", 1);
    let long = "x".repeat(64);
    let cases: [(&[&str], i32, &[&str]); 13] = [
        (
            &["job", "--device=example.com/gpu=2"],
            1,
            &["1 of 3 devices free", "1 unhealthy", "1 held by first", "--wait"],
        ),
        (&["job", "--device=example.com/gpus=1"], 1, &["did you mean example.com/gpu?"]),
        (
            &["job", "--device=example.com/gpu=1", "--device=other.org/tape=1"],
            1,
            &["no resource other.org/tape"],
        ),
        (&["job", "--device-id=example.com/gpu=a"], 1, &["held by first"]),
        (&["job", "--device-id=example.com/gpu=c"], 1, &["unhealthy"]),
        (&["job", "--device-id=example.com/gpu=z"], 1, &["no device \"z\""]),
        (&["job", "--device=example.com/gpu=0"], 2, &["whole number"]),
        (&["job", "--device=example.com/gpu=two"], 2, &["whole number"]),
        (&["job", "--device=example.com/gpu=3"], 1, &["ask for fewer\n"]),
        (&["--wait", "job", "--device=example.com/gpu=1"], 2, &["put it before --wait"]),
        (&["job"], 2, &["--device"]),
        (&["../job", "--device=example.com/gpu=1"], 2, &["grant name", "not valid"]),
        (&[&long, "--device=example.com/gpu=1"], 2, &["up to 63"]),
    ];
    for (arguments, code, parts) in cases {
        host.cli(&[&["acquire"], arguments].concat()).fails(code, parts);
    }
    // The daemon does not rely on its own client.
    for (name, count) in [("../job", 1), ("job", 0), ("job", u32::MAX)] {
        let refusal = host.control().acquire(name, count, Default::default()).unwrap_err();
        assert!(refusal.has_code(Code::INVALID_ARGUMENT), "{refusal}");
    }
    assert_eq!(plugin.answered(), ["Allocate a"]);
    host.text(&["release", "first"]);
    host.holds_nothing();
}

#[test]
fn devices_come_from_as_few_numa_nodes_as_possible() {
    let (host, _plugin) = Host::with_gpus(&[], &["a@0", "b@1", "c@2", "d@1", "e@2", "f@2"]);
    assert_eq!(host.acquire("three", 3), ["c", "e", "f"]);
    assert_eq!(ids(&host.json(&["acquire", "two", &gpus(1), "--device-id=example.com/gpu=d"])), ["b", "d"]);
}

#[test]
fn a_preference_is_followed_as_far_as_it_is_possible() {
    let host = Host::running(&[]);
    let plugin =
        host.plug("gpu", Fake::device(GPU, &["a", "b", "c", "d", "e!"]).preferring(&["e", "z", "d", "d"]));
    assert_eq!(host.acquire("first", 1), ["d"]);
    assert_eq!(plugin.answered(), ["Prefer 1 of a,b,c,d with []", "Allocate d"]);
    host.text(&["acquire", "second", &gpus(1), "--device-id=example.com/gpu=c"]);
    assert_eq!(plugin.answered(), ["Prefer 2 of c,a,b with [c]", "Allocate a,c"]);
}

#[test]
fn a_plugin_that_hangs_over_its_preference_holds_up_no_other_request() {
    let host = Host::running(&[NO_PASSES, "--allocate-timeout=1h"]);
    let gpu =
        host.plug("gpu", Fake::device(GPU, &["a", "b"]).preferring(&[]).hanging("GetPreferredAllocation"));
    let _nic = host.plug("nic", Fake::device(NIC, &["m", "n"]).preferring(&["n"]));
    let mut slow = host.spawn(&["acquire", "slow", &gpus(1), "--device", NIC]);
    gpu.await_calls("GetPreferredAllocation", 1);
    host.text(&["acquire", "named", "--device-id=example.com/gpu=b"]);
    assert_eq!(ids(&host.json(&["acquire", "quick", "--device", NIC])), ["n"]);
    gpu.mend();
    assert_eq!(slow.exit_code(), Some(0));
    assert_eq!(ids(&host.grant_is("slow", "Ready")), ["a", "m"]);
}

#[test]
fn a_device_that_was_away_is_prepared_again() {
    let (host, plugin) = Host::with_gpus(&[], &["a", "b"]);
    host.acquire("job", 1);
    plugin.offer(&["b"]);
    assert_mentions(
        &host.grant_is("job", "Preparing")["reason"],
        &["device a of example.com/gpu is missing"],
    );
    plugin.offer(&["a", "b"]);
    host.grant_is("job", "Ready");
    assert_eq!(plugin.answered(), ["Allocate a", "Allocate a"]);
}

#[test]
fn a_plugin_that_fails_undoes_the_whole_grant() {
    let (host, _gpu) = Host::with_gpus(&[], &["a"]);
    let nic = || Fake::device(NIC, &["n"]).preferring(&[]);
    let cases = [
        (nic().failing("Allocate", Code::INTERNAL), "Allocate failed"),
        (nic().failing("GetPreferredAllocation", Code::INTERNAL), "GetPreferredAllocation failed"),
        (nic().answering("Allocate", &[b""]), "no container response"),
    ];
    for (number, (plugin, cause)) in cases.into_iter().enumerate() {
        let _plugin = host.plug(&format!("nic{number}"), plugin);
        host.cli(&["acquire", "job", &gpus(1), "--device", NIC]).fails(1, &[NIC, cause, "check its log"]);
        host.holds_nothing();
    }
    assert_eq!((host.events("GrantFailed").len(), host.events("GrantReleased").len()), (3, 0));
}

#[test]
fn a_plugin_that_hangs_runs_out_of_time() {
    let host = Host::running(&["--allocate-timeout=100ms"]);
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a"]).hanging("Allocate"));
    host.cli(&["acquire", "job", &gpus(1)]).fails(1, &[GPU, "no answer within 100ms", "--allocate-timeout"]);
    host.holds_nothing();
}

#[test]
fn a_hung_request_delays_no_other_and_ends_with_its_client_or_a_release() {
    let (host, _gpu) = Host::with_gpus(&["--allocate-timeout=1h"], &["a"]);
    let nic = host.plug("nic", Fake::device(NIC, &["m", "n"]).hanging("Allocate"));
    let [abandoned, mut released] =
        ["abandoned", "released"].map(|name| host.spawn(&["acquire", name, "--device", NIC]));
    nic.await_calls("Allocate", 2);
    host.grant_is("abandoned", "Preparing");
    assert_eq!(host.acquire("other", 1), ["a"]);

    drop(abandoned);
    ["other", "released"].iter().for_each(|name| drop(host.text(&["release", name])));
    assert_eq!(released.exit_code(), Some(1));
    released.says("released before it was ready");
    host.holds_nothing();
}

#[test]
fn trouble_with_a_held_device_shows_on_its_grant_in_the_status_and_as_an_event() {
    let (host, plugin) = Host::with_gpus(&["--device-grace-period=10ms"], &["a", "b"]);
    host.acquire("job", 1);
    let shows = |health: &str, cause: &str| {
        let grant = host.grant("job", |grant| grant["devices"][0]["health"] == health);
        assert_mentions(&grant["error"], &[cause]);
        assert_mentions(host.text(&["status"]), &["grant job", cause]);
        assert_mentions(&host.events("GrantDegraded").last().unwrap()["error"], &[cause]);
    };
    plugin.offer(&["a!", "b"]);
    shows("Unhealthy", "device a of example.com/gpu is unhealthy");
    plugin.offer(&["b"]);
    shows("Missing", "device a of example.com/gpu is missing");
    drop(plugin);
    shows("Unknown", "no plugin");

    let _plugin = host.plug("again", Fake::device(GPU, &["a", "b"]));
    host.grant("job", |grant| grant["error"].is_null());
    assert_eq!((host.events("GrantDegraded").len(), host.events("GrantRecovered").len()), (3, 1));
    assert_eq!(host.acquire("other", 1), ["b"]);
}

#[test]
fn pod_resources_reports_each_grant_as_a_pod() {
    let (host, _plugin) = Host::with_gpus(&[], &["a@1"]);
    host.acquire("job", 1);
    let _waiting = host.spawn(&["acquire", "next", &gpus(1), "--wait"]);
    host.grant_is("next", "Waiting");

    let [pod] = host.pod_resources(&LIST, &Default::default()).unwrap().pod_resources.try_into().unwrap();
    let old = Method::at("/v1alpha1.PodResourcesLister/List");
    let listed: ListPodResourcesResponse = host.pod_resources(&old, &ListPodResourcesRequest::new()).unwrap();
    assert_eq!(listed.pod_resources, std::slice::from_ref(&pod));
    let held = &pod.containers[0].devices[0];
    assert_eq!(
        json!([
            pod.name,
            pod.namespace,
            pod.containers[0].name,
            held.resource_name,
            held.device_ids,
            held.topology.nodes[0].id
        ]),
        json!(["job", "nodeplug", "job", GPU, ["a"], 1])
    );
    let get = |name: &str, namespace: &str| {
        let request = GetPodResourcesRequest {
            pod_name: name.into(),
            pod_namespace: namespace.into(),
            ..Default::default()
        };
        host.pod_resources(&GET, &request).ok().map(|reply| reply.pod_resources.unwrap())
    };
    assert_eq!(
        [get("job", "nodeplug"), get("job", "default"), get("next", "nodeplug")],
        [Some(pod), None, None]
    );
}

/// Each message from one thread to another counts, from the client's connection to the reply.
#[test]
fn a_plain_acquire_takes_under_twenty_hand_offs() {
    const ROUNDS: usize = 20;
    let mut host = Host::stopped(&[NO_PASSES]);
    host.daemon =
        Some(Process::spawn(host.command(&["serve"]).env("RUST_LOG", "hand-offs=trace"), &host.scratch("")));
    eventually(|| host.cli(&["status"]), |run| run.code == Some(0));
    let devices = Vec::from_iter((0..ROUNDS).map(|number| number.to_string()));
    let _plugin = host.plug("gpu", Fake::device(GPU, &Vec::from_iter(devices.iter().map(String::as_str))));

    let hand_offs = || host.daemon().output().matches(" hands off ").count();
    let before = hand_offs();
    for round in 0..ROUNDS {
        host.text(&["acquire", &format!("job{round}"), &gpus(1)]);
    }
    let each = (hand_offs() - before) as f64 / ROUNDS as f64;
    println!("{each} hand-offs");
    assert!((10.0..20.0).contains(&each), "{each} hand-offs: {}", host.daemon().output());
}

#[test]
fn a_reply_may_have_thousands_of_files_and_a_directory_with_too_many_is_told() {
    let host = Host::running(&[]);
    let dir = host.scratch("links");
    std::fs::create_dir(&dir).unwrap();
    let names = Vec::from_iter((0..4097).map(|number| number.to_string()));
    let ids = Vec::from_iter(names.iter().map(String::as_str));
    let files = Vec::from_iter(ids.iter().map(|id| (*id, dir.join(format!("card{id}")))));
    files.iter().for_each(|(_, file)| std::os::unix::fs::symlink("/dev/full", file).unwrap());
    let _plugin = host.plug("gpu", Fake::device(GPU, &ids).with_files(&files));
    assert_eq!(host.acquire("all", 4097).len(), 4097);

    let _other = host.plug("other", Fake::device("example.com/other", &["a"]).with_files(&[("a", &dir)]));
    host.cli(&["acquire", "other", "--device=example.com/other=1"]).fails(0, &["more than 4096 entries"]);
}
