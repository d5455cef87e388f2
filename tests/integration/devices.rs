//! Device lists, health, upgrades and the PodResources API.

use nodeplug::rpc::Code;
use nodeplug::rpc::protos::pod_resources::{GET, GET_ALLOCATABLE_RESOURCES, LIST};
use serde_json::json;

use crate::support::*;

#[test]
fn reports_health_topology_and_options() {
    let host = Host::running(&[]);
    let plugin = Fake::new("DevicePlugin", GPU, &["v1alpha", "v1beta1"]).at(&host.registry("gpu"));
    let list = [
        &b"\x0a\x16\x0a\x01a\x12\x07Healthy\x1a\x08\x0a\x02\x08\x00\x0a\x02\x08\x01"[..],
        b"\x0a\x0e\x0a\x01b\x12\x07Healthy\x1a\x00",
        b"\x0a\x03\x0a\x01c",
    ];
    plugin.offer_encoded(list.concat());
    let shown = host.serves(&host.registry("gpu"));
    assert_eq!(shown["version"], "v1beta1");
    assert_eq!(shown["details"], json!({"preStartRequired": true, "getPreferredAllocationAvailable": false}));

    let devices = json!([
        {"id": "a", "healthy": true, "numaNodes": [0, 1], "grant": null},
        {"id": "b", "healthy": true, "numaNodes": [], "grant": null},
        {"id": "c", "healthy": false, "numaNodes": [], "grant": null},
    ]);
    let resource = json!({"name": GPU, "type": "DevicePlugin", "capacity": 3, "allocatable": 2, "free": 2, "withheld": 0, "active": true, "expires": null, "devices": devices});
    assert_eq!(host.get("devices"), [resource]);

    let entries = host.pod_resources(&GET_ALLOCATABLE_RESOURCES, &Default::default()).unwrap().devices;
    let entries: Vec<_> = entries
        .iter()
        .map(|entry| (entry.device_ids.concat(), entry.topology.nodes.first().map(|node| node.id)))
        .collect();
    assert_eq!(entries, [("a".into(), Some(0)), ("a".into(), Some(1)), ("b".into(), None)]);
    assert!(host.pod_resources(&LIST, &Default::default()).unwrap().pod_resources.is_empty());
    assert!(host.pod_resources(&GET, &Default::default()).unwrap_err().has_code(Code::UNKNOWN));
}

#[test]
fn follows_each_list_in_order_and_announces_health() {
    let host = Host::running(&[]);
    let plugin = Fake::device(GPU, &["a", "b"]).at(&host.registry("gpu"));
    host.offers(GPU, &["a", "b"]);
    for list in [&["a", "b!"][..], &["a!", "b!"], &["a!", "b", "c"]] {
        plugin.offer(list);
    }
    host.offers(GPU, &["b", "c"]);
    let changes: Vec<_> =
        host.events("DeviceHealthChanged").iter().map(|e| json!([e["device"], e["healthy"]])).collect();
    assert_eq!(changes, [json!(["b", false]), json!(["a", false]), json!(["b", true])]);
}

#[test]
fn reopens_an_ended_stream_without_disturbing_the_devices() {
    let host = Host::running(&[NO_PASSES]);
    let plugin = Fake::device(GPU, &["a"]).at(&host.registry("gpu"));
    host.offers(GPU, &["a"]);
    plugin.end_streams();
    plugin.offer(&["a", "b"]);
    host.offers(GPU, &["a", "b"]);
    assert!(host.events("DeviceHealthChanged").is_empty());

    plugin.end_streams();
    plugin.offer(&["c"]);
    host.offers(GPU, &["c"]);
    assert_eq!(plugin.calls("ListAndWatch"), 3);
}

#[test]
fn a_crash_shows_at_once_and_the_plugin_recovers_when_it_returns() {
    let host = Host::running(&[NO_PASSES]);
    let socket = host.registry("gpu");
    for _ in 0..2 {
        let plugin = Fake::device(GPU, &["a"]).moved_to(&socket);
        host.serves(&socket);
        host.offers(GPU, &["a"]);
        drop(plugin);
        host.blames(&socket, "Unavailable", "nothing listens");
        let resource = &host.get("devices")[0];
        assert_eq!(
            json!([resource["capacity"], resource["allocatable"], resource["active"]]),
            json!([1, 0, false])
        );
    }
}

#[test]
fn a_resource_is_dropped_after_the_grace_period() {
    let host = Host::running(&["--device-grace-period=50ms"]);
    let plugin = Fake::device(GPU, &["a"]).at(&host.registry("gpu"));
    host.offers(GPU, &["a"]);
    drop(plugin);
    eventually(|| host.get("devices"), Vec::is_empty);
    assert_eq!(host.events("ResourceRemoved")[0]["resource"], GPU);
}

#[test]
fn whichever_instance_leaves_the_other_serves_without_a_gap() {
    for (leaver, survivor) in [("old", "new"), ("new", "old")] {
        let host = Host::running(&[]);
        let mut plugins = Vec::from(["old", "new"].map(|name| {
            let plugin = Fake::device(GPU, &["shared", name]).at(&host.registry(name));
            host.serves(&host.registry(name));
            (name, plugin)
        }));
        host.plugin(&host.registry("old"), |old| old["standby"] == true);
        host.offers(GPU, &["shared", "new"]);

        plugins.retain(|(name, _)| *name != leaver);
        host.serves(&host.registry(survivor));
        host.offers(GPU, &["shared", survivor]);
        assert!(host.events("DeviceHealthChanged").is_empty());
        assert_eq!(host.events("ResourceChanged").len(), 1);
    }
}

#[test]
fn a_successor_on_the_same_registration_socket_takes_over_without_a_gap() {
    let host = Host::running(&[]);
    let socket = host.registry("gpu");
    let _old = Fake::device(GPU, &["shared", "old"]).at(&socket);
    host.serves(&socket);
    std::fs::remove_file(&socket).unwrap();
    let _new = Fake::device(GPU, &["shared", "new"]).at(&socket);
    host.offers(GPU, &["shared", "new"]);
    assert!(host.events("DeviceHealthChanged").is_empty());
}

#[test]
fn a_broken_newcomer_does_not_displace_the_incumbent() {
    let host = Host::running(&[]);
    let _old = Fake::device(GPU, &["old"]).at(&host.registry("old"));
    host.serves(&host.registry("old"));
    let _new = Fake::device(GPU, &["new"]).failing("ListAndWatch", Code::INTERNAL).at(&host.registry("new"));
    host.blames(&host.registry("new"), "Unavailable", "out of order");
    host.offers(GPU, &["old"]);
}

#[test]
fn takes_a_list_far_over_kubelets_4_mib() {
    let host = Host::running(&[]);
    let ids: Vec<_> = (0..100_000).map(|index| format!("{index:060}")).collect();
    let _plugin =
        Fake::device(GPU, &ids.iter().map(String::as_str).collect::<Vec<_>>()).at(&host.registry("gpu"));
    host.serves(&host.registry("gpu"));
    assert_eq!(host.get("devices")[0]["allocatable"], 100_000);
}

#[test]
fn a_request_for_a_resource_with_no_devices_is_not_told_to_ask_for_fewer() {
    let (host, _plugin) = Host::with_gpus(&[], &[]);
    until(|| host.get("devices").len() == 1);
    host.cli(&["acquire", "job", &gpus(1)]).fails(1, &["0 of 0 devices free", "its plugin has found none"]);
}
