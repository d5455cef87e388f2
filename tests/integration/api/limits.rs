//! Requests that are too large, too many or too slow.

use serde_json::{Value, json};

use super::{MAPS, config_map, summary, version_of};
use crate::support::api::{DRA_API, JSON};
use crate::support::*;

#[test]
fn a_watcher_that_does_not_read_holds_up_nobody_and_misses_nothing_unawares() {
    const CHANGES: usize = 80;
    let host = Host::running(&[]);
    let api = host.api();
    let from = format!("{MAPS}?resourceVersion={}", version_of(&api.create(MAPS, &config_map("a", ""))));
    let (slow, mut quick) = (api.watch(&from), api.watch(&from));
    let mut versions = Vec::new();
    for number in 0..CHANGES {
        let changed =
            api.patch(&format!("{MAPS}/a"), config_map("a", &format!("{number:1000}").repeat(1000)));
        assert_eq!(quick.next().unwrap()["object"], changed);
        versions.push(version_of(&changed).to_owned());
    }
    let read = Vec::from_iter(slow.map(|event| version_of(&event["object"]).to_owned()));
    assert!(read.len() < CHANGES && versions.starts_with(&read), "{}", read.len());
}

#[test]
fn watches_are_limited_and_one_ends_with_its_client() {
    let host = Host::running(&[]);
    let api = host.api();
    let path = format!("{MAPS}?resourceVersion=0");
    let mut watches = Vec::from_iter((0..256).map(|_| api.watch(&path)));
    let try_another = || api.try_raw("GET", &format!("{path}&watch=true"), JSON, &[]).unwrap().status();
    assert_eq!(try_another(), 429);
    api.create(MAPS, &config_map("a", ""));
    assert!(watches.iter_mut().all(|events| summary(events.next().unwrap()) == "ADDED a"));
    watches.pop();
    until(|| try_another() == 200);
}

#[test]
fn what_is_too_large_or_too_deep_is_refused_and_changes_nothing() {
    let host = Host::running(&[]);
    let api = host.api();
    let before = api.create(MAPS, &config_map("a", "text"));
    let nested = |depth| format!("{}1{}", r#"{"a":"#.repeat(depth), "}".repeat(depth));
    let class = |depth| {
        let config = format!(r#"[{{"opaque": {{"driver": "d", "parameters": {}}}}}]"#, nested(depth));
        format!(r#"{{"metadata": {{"name": "deep"}}, "spec": {{"config": {config}}}}}"#)
    };
    let doubling = (0..60).map(|n| json!({ "op": "copy", "from": "/data", "path": format!("/data/{n}") }));
    let deepening = (0..9000).map(|_| json!({ "op": "copy", "from": "/data", "path": "/data/text" }));
    let (classes, map, operations) =
        (format!("{DRA_API}/deviceclasses"), format!("{MAPS}/a"), "application/json-patch+json");
    let cases = [
        ("POST", MAPS, JSON, config_map("b", &"x".repeat(3 << 20)).to_string(), 413, "larger than 3072 KiB"),
        ("POST", MAPS, JSON, config_map("b", &"x".repeat(2 << 20)).to_string(), 422, "shorten it to 1048576"),
        (
            "POST",
            MAPS,
            JSON,
            config_map("b", &"\u{1}".repeat(400_000)).to_string(),
            413,
            "larger than 1536 KiB",
        ),
        ("POST", &classes, JSON, class(110), 400, "more than 100 levels"),
        ("POST", &classes, JSON, class(20_000), 400, "recursion limit"),
        ("POST", &classes, JSON, class(100_000), 413, "30000 maps and lists"),
        ("PATCH", &map, operations, Value::from_iter(doubling).to_string(), 422, "too large or too deep"),
        ("PATCH", &map, operations, Value::from_iter(deepening).to_string(), 422, "too large or too deep"),
    ];
    for (method, path, content_type, body, wanted, cause) in cases {
        let (code, answer) = api.raw(method, path, content_type, body.as_bytes());
        assert_eq!(code, wanted, "{answer}");
        assert_mentions(&answer["message"], &[cause]);
    }
    assert_eq!(api.raw("POST", &classes, JSON, class(90).as_bytes()).0, 201);
    assert_eq!(host.get("deviceclasses").len(), 1);
    assert_eq!((api.get(&map), items(&api.get(MAPS)["items"]).len()), (before, 1));
}

#[test]
fn only_the_latest_events_are_kept() {
    let host = Host::running(&[]);
    let (api, events) = (host.api(), "/api/v1/namespaces/default/events");
    for number in 0..1003 {
        api.create(events, &json!({ "metadata": { "name": format!("e{number:04}") } }));
    }
    let list = api.get(&format!("{events}?limit=1"));
    assert_eq!(
        json!([list["items"][0]["metadata"]["name"], list["metadata"]["remainingItemCount"]]),
        json!(["e0003", 999])
    );
}
