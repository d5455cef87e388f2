//! A device file that is meant for one holder gets no second, and replicas spread over their devices.

use std::fs;
use std::os::unix::fs::symlink;

use crate::support::*;

const MODEM: &str = "example.com/modem";

#[test]
fn a_file_that_two_resources_offer_has_one_holder() {
    let mut host = Host::running(&[]);
    let _gpus = host.plug("gpu", Fake::device(GPU, &["zero"]).with_files(&[("zero", "/dev/zero")]));
    symlink("/dev/zero", host.scratch("a")).unwrap();
    let files = [("a", host.scratch("a")), ("full", "/dev/full".into()), ("random", "/dev/random".into())];
    let _modems = host.plug("modem", Fake::device(MODEM, &["a", "full", "random"]).with_files(&files));
    host.acquire("first", 1);
    let modems = |host: &Host, name, count| {
        host.cli(&["acquire", name, &format!("--device={MODEM}={count}"), "-o", "json"])
    };

    for _ in ["before a restart", "after it"] {
        let second: serde_json::Value = serde_json::from_str(&modems(&host, "second", 2).succeeds()).unwrap();
        assert_eq!(ids(&second), ["full", "random"]);
        modems(&host, "third", 1).fails(1, &["0 of 3 devices free", "1 held by first"]);
        host.text(&["release", "second"]);
        host.start();
        host.offers(MODEM, &["a", "full", "random"]);
    }
    let mut waiting = host.spawn(&["acquire", "third", &format!("--device-id={MODEM}=a"), "--wait"]);
    host.grant("third", |request| request["reason"].as_str().is_some_and(|it| it.contains("held by first")));
    host.text(&["release", "first"]);
    assert_eq!(waiting.exit_code(), Some(0));
    host.offers(GPU, &["zero"]);
    host.cli(&["acquire", "first", &gpus(1)]).fails(1, &["held by third"]);
}

#[test]
fn a_held_file_does_not_become_free_under_a_new_id() {
    let host = Host::running(&[]);
    let files = [("old", "/dev/zero"), ("new", "/dev/zero")];
    let plugin = host.plug("gpu", Fake::device(GPU, &["old"]).with_files(&files));
    host.acquire("first", 1);
    plugin.offer(&["new"]);
    host.offers(GPU, &["new"]);
    host.cli(&["acquire", "second", &gpus(1)]).fails(1, &["held by first"]);
    host.text(&["release", "first"]);
    assert_eq!(host.acquire("second", 1), ["new"]);
}

#[test]
fn share_keeps_a_devices_id_when_a_link_to_it_appears() {
    let host = Host::running(&[]);
    fs::create_dir(host.scratch("dev")).unwrap();
    let [link, stick, other] =
        ["dev/a-link", "dev/stick", "dev/z"].map(|name| host.scratch(name).display().to_string());
    symlink("/dev/zero", &stick).unwrap();
    let _share = host.spawn(&["share", GPU, host.scratch("dev/*").to_str().unwrap()]);
    host.offers(GPU, &[&stick]);
    symlink(&stick, link).unwrap();
    symlink("/dev/full", &other).unwrap();
    host.offers(GPU, &[&stick, &other]);
}

#[test]
fn replicas_spread_over_their_devices_whatever_their_nodes() {
    let (host, _plugin) = Host::with_gpus(&[], &["a@0", "a::1@0", "a::2@0", "b::0@1", "b::1@1", "b::2@1"]);
    assert_eq!(host.acquire("pair", 2), ["a", "b::0"]);
    assert_eq!([host.acquire("third", 1), host.acquire("fourth", 1)], [["a::1"], ["b::1"]]);
    host.text(&["release", "fourth"]);
    assert_eq!(host.acquire("fifth", 1), ["b::1"]);

    let newer = host
        .plug("newer", Fake::device(GPU, &["c::0@0", "c::1@0", "d::0@1", "d::1@1"]).preferring(&["d::1"]));
    host.offers(GPU, &["c::0", "c::1", "d::0", "d::1"]);
    assert_eq!(host.acquire("preferred", 1), ["d::1"]);
    assert_eq!(newer.answered()[0], "Prefer 1 of c::0,d::0,c::1,d::1 with []");
}

#[test]
fn a_standing_grant_for_any_device_takes_another_once_it_is_idle() {
    let flags = [&*format!("--grant=any,device={GPU}=1"), &format!("--grant=named,device-id={GPU}=z")];
    let (host, plugin) = Host::with_gpus(&flags, &["a", "z"]);
    host.text(&["wait"]);
    let has = |id: &str| host.grant("any", |grant| grant["state"] == "Ready" && ids(grant) == [id]);
    plugin.offer(&["b", "y"]);
    has("b");
    assert_eq!(ids(&host.grant_is("named", "Preparing")), ["z"]);

    host.acquire("job", 1);
    plugin.offer(&["b!", "y"]);
    host.grant("any", |grant| grant["error"].is_string() && ids(grant) == ["b"]);
    host.text(&["release", "job"]);
    has("y");
}

#[test]
fn a_standing_grant_takes_its_own_file_under_a_new_id() {
    let host = Host::running(&[&format!("--grant=any,device={GPU}=1")]);
    symlink("/dev/zero", host.scratch("link")).unwrap();
    let files = [("old", "/dev/zero".into()), ("new", host.scratch("link"))];
    let plugin = host.plug("gpu", Fake::device(GPU, &["old"]).with_files(&files));
    host.text(&["wait"]);
    plugin.offer(&["old", "new"]);
    host.offers(GPU, &["new", "old"]);
    host.cli(&["acquire", "second", &gpus(1)]).fails(1, &["held by any"]);
    plugin.offer(&["new"]);
    host.grant("any", |grant| grant["state"] == "Ready" && ids(grant) == ["new"]);
}
