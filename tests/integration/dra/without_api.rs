//! What DRA drivers get from a daemon that has no API server.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn health_is_followed_in_either_version_until_it_is_stale() {
    for versions in [NEWEST, OLDEST] {
        let host = Host::running(&["--api-address=off"]);
        let plugin = host.plug_dra("dra", versions, Arc::new(|_, _| Vec::new()));
        let shows = |wanted: Value| {
            let devices = || {
                host.get("devices").iter().flat_map(|it| items(&it["devices"]).to_vec()).collect::<Vec<_>>()
            };
            let health = || Value::from_iter(devices().iter().map(|it| json!([it["id"], it["health"]])));
            eventually(health, |health| *health == wanted);
        };
        plugin.report(&["a", "b!"], 600);
        shows(json!([["rack/a", "Healthy"], ["rack/b", "Unhealthy"]]));
        assert_mentions(host.text(&["status"]), &["gpu.example.com has 1 of 2 devices unhealthy"]);

        // Neither a new stream nor a list that leaves a device out changes it.
        plugin.end_streams();
        plugin.report(&["b"], 1);
        shows(json!([["rack/a", "Healthy"]]));
        let changes =
            host.events("DeviceHealthChanged").into_iter().map(|it| json!([it["device"], it["healthy"]]));
        assert_eq!(Value::from_iter(changes), json!([["rack/b", false], ["rack/b", true]]));
        assert_eq!(host.events("DeviceHealthUnknown")[0]["device"], "rack/b");
        drop(plugin);
        shows(json!([]));
    }
}

#[test]
fn a_claim_needs_a_cluster() {
    let host = Host::running(&["--api-address=off"]);
    host.cli(&["acquire", "job", "--claim=ml/gpu", "--wait"]).fails(1, &["--kubeconfig"]);
    host.cli(&["acquire", "job", "--claim=ml/GPU"]).fails(2, &["lower-case"]);
    host.holds_nothing();
}
