//! Grants that the flags declare.

use nodeplug::rpc::Code;

use crate::support::*;

const WEB: &str = "--grant=web,device=example.com/gpu=1";

#[test]
fn they_are_acquired_when_they_can_be_and_follow_the_flags() {
    let mut host = Host::stopped(&[]);
    host.start_with(&[WEB, "--grant=db,device-id=example.com/gpu=c"]);
    assert_mentions(host.text(&["status"]), &["grant web: there is no resource example.com/gpu"]);
    let plugin = host.plug("gpu", Fake::device(GPU, &["a", "b", "c"]).failing("Allocate", Code::UNAVAILABLE));
    plugin.await_calls("Allocate", 4);
    plugin.mend();
    host.text(&["wait"]);
    assert_eq!(host.events("GrantFailed").len(), 2);
    assert_eq!(host.get("grants").iter().map(ids).collect::<Vec<_>>(), [["c"], ["a"]]);
    let web = host.spec("web");

    host.start_with(&[WEB, "--grant=db,device=example.com/gpu=2"]);
    host.text(&["wait"]);
    assert_eq!((host.spec("web"), &host.edits("db")["env"][0]), (web, &"IDS=b,c".into()));
    host.start();
    host.holds_nothing();
}

#[test]
fn one_that_names_its_device_gets_it_whatever_the_order() {
    let (host, _plugin) = Host::with_gpus(&[WEB, "--grant=db,device-id=example.com/gpu=a"], &["a", "b"]);
    host.text(&["wait", "--timeout=20s"]);
    assert_eq!(host.get("grants").iter().map(ids).collect::<Vec<_>>(), [["a"], ["b"]]);
}

#[test]
fn only_force_releases_one_and_it_then_returns() {
    let (host, plugin) = Host::with_gpus(&[WEB], &["a", "b"]);
    host.text(&["wait"]);
    host.cli(&["release", "web"]).fails(1, &["standing grant", "remove its --grant line"]);
    plugin.offer(&["a!", "b"]);
    host.offers(GPU, &["b"]);
    host.text(&["release", "web", "--force"]);
    assert_eq!(ids(&host.grant_is("web", "Ready")), ["b"]);
}

#[test]
fn a_request_that_needs_their_devices_holds_up_nobody_and_takes_none() {
    let (host, _plugin) = Host::with_gpus(&[WEB, "--grant=whole,device=example.com/gpu=2"], &["a", "b"]);
    host.text(&["wait", "web"]);
    let _waiting = host.spawn(&["acquire", "both", "--device-id=example.com/gpu=a", &gpus(1), "--wait"]);
    host.grant_is("both", "Waiting");
    assert_eq!(host.acquire("small", 1), ["b"]);

    let _next = host.spawn(&["acquire", "next", &gpus(1), "--wait"]);
    host.grant_is("next", "Waiting");
    host.text(&["release", "web", "--force"]);
    assert_eq!(ids(&host.grant_is("web", "Ready")), ["a"]);
}

#[test]
fn validate_lists_them_and_names_a_bad_line() {
    let host = Host::stopped(&[
        " --grant = web , device = example.com/gpu = 2 \r",
        "# --grant=old,device=a/b\r",
        "--grant=db,device=a/b",
    ]);
    let listed = host.text(&["validate"]);
    assert_mentions(&listed, &["standing grant web, of example.com/gpu=2", "standing grant db, of a/b=1"]);
    assert!(!listed.contains("grant old"));
    Host::stopped(&["--grant=web,example.com/gpu=1"])
        .cli(&["validate"])
        .fails(2, &["nodeplug.flags:", "device=example.com/gpu=2"]);
}
