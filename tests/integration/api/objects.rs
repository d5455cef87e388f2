//! What becomes of objects: through crashes, races, watches and the deletion of a namespace.

use std::thread;

use serde_json::{Value, json};

use super::{MAPS, config_map, summary, version_of};
use crate::support::api::JSON;
use crate::support::*;

#[test]
fn an_acknowledged_write_survives_a_kill_and_versions_keep_rising() {
    let mut host = Host::running(&[]);
    let mut random = fastrand::Rng::with_seed(1);
    let mut acknowledged = Vec::new();
    let mut last_version = 0u64;
    for round in 0..10 {
        let (done, created) = std::sync::mpsc::channel();
        for writer in 0..3 {
            let (api, done) = (host.api(), done.clone());
            thread::spawn(move || {
                for number in 0.. {
                    let name = format!("m{round}-{writer}-{number}");
                    let Ok(reply) =
                        api.try_raw("POST", MAPS, JSON, config_map(&name, "").to_string().as_bytes())
                    else {
                        return;
                    };
                    assert_eq!(reply.status(), 201);
                    done.send(name).unwrap();
                }
            });
        }
        drop(done);
        acknowledged.extend(created.iter().take(random.usize(1..20)));
        host.daemon = None;
        acknowledged.extend(created);
        host.start();

        let list = host.api().get(MAPS);
        let has = |name: &String| items(&list["items"]).iter().any(|it| it["metadata"]["name"] == *name);
        assert!(acknowledged.iter().all(has), "round {round}");
        let expired =
            host.api().watch(&format!("{MAPS}?resourceVersion={}", last_version.max(1))).next().unwrap();
        assert_eq!((&expired["type"], &expired["object"]["code"]), (&json!("ERROR"), &json!(410)));
        let version = version_of(&list).parse().unwrap();
        assert!(std::mem::replace(&mut last_version, version) < version);
    }
}

#[test]
fn of_writers_that_race_none_loses_an_update() {
    let host = Host::running(&[]);
    let api = host.api();
    for collection in [MAPS, "/api/v1/namespaces/default/secrets"] {
        api.create(collection, &json!({ "metadata": { "name": "it", "labels": { "count": "0" } } }));
        let path = format!("{collection}/it");
        let count_of =
            |object: &Value| object["metadata"]["labels"]["count"].as_str().unwrap().parse::<u32>().unwrap();
        let add_one = || {
            let mut object = api.get(&path);
            object["metadata"]["labels"]["count"] = (count_of(&object) + 1).to_string().into();
            let (code, _) = api.send("PUT", &path, &object);
            assert!([200, 409].contains(&code));
            code == 200
        };
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..10).for_each(|_| until(add_one)));
            }
        });
        assert_eq!(count_of(&api.get(&path)), 40);
    }
}

#[test]
fn a_streamed_list_ends_with_a_bookmark_and_goes_on_as_a_watch() {
    let host = Host::running(&[]);
    let api = host.api();
    api.create(MAPS, &config_map("a", ""));
    let last = api.create(MAPS, &config_map("b", ""));
    let query = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
    let mut events = api.watch(&format!("{MAPS}?{query}"));
    api.delete(&format!("{MAPS}/a"));

    assert_eq!(Vec::from_iter(events.by_ref().take(2).map(summary)), ["ADDED a", "ADDED b"]);
    let metadata = json!({ "resourceVersion": version_of(&last), "annotations": { "k8s.io/initial-events-end": "true" } });
    let bookmark = json!({ "kind": "ConfigMap", "apiVersion": "v1", "metadata": metadata });
    assert_eq!(events.next().unwrap(), json!({ "type": "BOOKMARK", "object": bookmark }));
    assert_eq!(summary(events.next().unwrap()), "DELETED a");
    assert_eq!(Vec::from_iter(api.watch(&format!("{MAPS}?timeoutSeconds=1")).map(summary)), ["ADDED b"]);
    assert_eq!(api.send("GET", &format!("{MAPS}?watch=true&sendInitialEvents=true"), &Value::Null).0, 422);
}

#[test]
fn an_informer_of_metadata_gets_only_that_in_its_watch() {
    const AS_CLIENT_GO_ASKS: &str = "application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,\
        application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
    let host = Host::running(&[]);
    let api = host.api();
    let created = api.create(MAPS, &config_map("a", "large"));
    let query = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
    let mut events = api.accepting(AS_CLIENT_GO_ASKS).watch(&format!("{MAPS}?{query}"));
    api.delete(&format!("{MAPS}/a"));

    let partial = json!({ "kind": "PartialObjectMetadata", "apiVersion": "meta.k8s.io/v1", "metadata": created["metadata"] });
    assert_eq!(events.next().unwrap(), json!({ "type": "ADDED", "object": partial }));
    for event_type in ["BOOKMARK", "DELETED"] {
        let event = events.next().unwrap();
        assert_eq!([&event["type"], &event["object"]["kind"]], [event_type, "PartialObjectMetadata"]);
    }
}

#[test]
fn a_namespace_takes_its_objects_along_except_volume_claims_and_secrets() {
    let mut host = Host::running(&[]);
    let api = host.api();
    let (team, maps) = ("/api/v1/namespaces/team", "/api/v1/namespaces/team/configmaps");
    api.create("/api/v1/namespaces", &json!({ "metadata": { "name": "team" } }));
    api.create(maps, &config_map("plain", ""));
    api.create(maps, &json!({ "metadata": { "name": "held", "finalizers": ["a.com/hold"] } }));
    host.apply(&(claim("team/data", "1Gi", "") + &secret("team/key", "hunter22"))).succeeds();

    assert_eq!(api.delete(team)["status"]["phase"], "Terminating");
    assert_eq!(api.send("POST", maps, &config_map("late", "")).0, 403);
    host.start();
    let api = host.api();
    until(|| api.get(&format!("{maps}/plain")).is_null());
    assert!(api.get(team).is_object());
    api.patch(&format!("{maps}/held"), json!({ "metadata": { "finalizers": null } }));
    until(|| api.get(team).is_null());
    assert_eq!((host.get("pvc").len(), host.get("secret").len()), (1, 1));
    assert_eq!(api.send("DELETE", "/api/v1/namespaces/default", &Value::Null).0, 403);
}

#[test]
fn the_node_shows_what_plugins_offer_and_keeps_what_clients_add() {
    let (mut host, plugin) = Host::with_gpus(&["--node-name=n1", "--node-labels=rack=7"], &["a", "b!"]);
    let (api, path) = (host.api(), "/api/v1/nodes/n1");
    let supply = |node: &Value| json!([node["status"]["capacity"][GPU], node["status"]["allocatable"][GPU]]);
    eventually(|| supply(&api.get(path)), |supply| *supply == json!(["2", "1"]));
    let mut events = api.watch("/api/v1/nodes?fieldSelector=metadata.name%3Dn1");
    plugin.offer(&["a", "b"]);
    assert!(events.any(|event| supply(&event["object"]) == json!(["2", "2"])));

    api.patch(path, json!({ "metadata": { "labels": { "team": "ml", "rack": null } } }));
    host.start();
    let labels = &host.api().get(path)["metadata"]["labels"];
    assert_eq!(
        json!([labels["team"], labels["rack"], labels["kubernetes.io/os"]]),
        json!(["ml", "7", "linux"])
    );
    host.start_with(&["--node-name=n2"]);
    assert_eq!(items(&host.api().get("/api/v1/nodes")["items"]).len(), 1);
}

#[test]
fn a_namespace_that_is_made_anew_loses_nothing_to_the_deletion_of_the_old_one() {
    let host = Host::running(&[]);
    let api = host.api();
    let create = |name: &str| {
        api.create("/api/v1/namespaces", &json!({ "metadata": { "name": name } }));
        api.create(&format!("/api/v1/namespaces/{name}/configmaps"), &config_map("a", ""));
    };
    let is_gone = |path: &str| api.get(&format!("/api/v1/namespaces/{path}")).is_null();
    create("team");
    api.delete("/api/v1/namespaces/team");
    api.send("DELETE", "/api/v1/namespaces/team/configmaps/a", &Value::Null);
    until(|| is_gone("team"));
    create("team");
    // Namespaces are emptied in order, so the first has had its turn once the second is gone.
    create("later");
    api.delete("/api/v1/namespaces/later");
    until(|| is_gone("later"));
    assert!(!is_gone("team/configmaps/a"));
}
