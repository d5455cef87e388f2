//! What `get devices` and `status` show of DRA devices.

use super::*;

fn squeezed(text: String) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn devices_show_their_attributes_and_all_their_holders() {
    let mut shared = device(1);
    shared["allowMultipleAllocations"] = true.into();
    let machine = Machine::with_devices(&[], vec![device(0), shared]);
    let host = &machine.host;
    for name in ["x", "y"] {
        let selectors = json!([{ "cel": { "expression": &where_index("== 1")["--where=".len()..] } }]);
        let request = json!({ "selectors": selectors, "capacity": { "requests": { "memory": "8Gi" } } });
        machine.api.create(CLAIMS, &resource_claim(name, request));
    }
    machine.acquire("a", &["--claim=x"]);
    machine.acquire("b", &["--claim=x", "--claim=y"]);

    assert_mentions(
        squeezed(host.text(&["get", "devices", DRA])),
        &[
            "rack/g1 Unknown - a, b (claim default/x), b (claim default/y)",
            "DEVICE index memory (capacity) rack/g0 0 8Gi rack/g1 1 16Gi",
            "Every device has: model A1",
        ],
    );
    let mut large = class("large", None);
    large["spec"]["selectors"][0]["cel"]["expression"] = where_index("> 0")["--where=".len()..].into();
    machine.api.create(CLASSES, &large);
    let class = &host.json(&["get", "devices", "large"])["items"][0];
    assert_eq!(json!([class["type"], class["capacity"], class["free"]]), json!(["DeviceClass", 1, 0]));
    let device = &class["devices"][0];
    assert_eq!(
        json!([device["attributes"], device["capacity"], device["grant"], device["holders"][1]]),
        json!([
            { "index": 1, "model": "A1" }, { "memory": "16Gi" }, "a",
            { "claim": "default/y", "grants": ["b"], "adminAccess": false },
        ])
    );
    assert_eq!(host.get("devices").len(), 1);
}

#[test]
fn a_holder_that_does_not_tolerate_a_no_execute_taint_needs_attention() {
    let machine = Machine::start(&[]);
    let host = &machine.host;
    let tolerations = json!([{ "key": "repair", "operator": "Exists" }]);
    machine.api.create(CLAIMS, &resource_claim("tolerant", json!({ "tolerations": tolerations })));
    machine.acquire("plain", &["--device=gpu"]);
    machine.acquire("tolerant", &["--claim=tolerant"]);

    let spec =
        json!({ "deviceSelector": { "driver": DRA }, "taint": { "key": "repair", "effect": "NoExecute" } });
    let rules = "/apis/resource.k8s.io/v1/devicetaintrules";
    machine.api.create(rules, &json!({ "metadata": { "name": "repair" }, "spec": spec }));
    let attention = || items(&host.json(&["status"])["attention"]).to_vec();
    let about_taints =
        || Vec::from_iter(attention().into_iter().filter(|it| it.to_string().contains("NoExecute")));
    let lines = eventually(about_taints, |lines| !lines.is_empty());
    assert_eq!(lines.len(), 1);
    assert_mentions(&lines[0], &["grant plain: device rack/g0", "NoExecute taint repair"]);
    host.text(&["release", "plain"]);
    assert!(about_taints().is_empty());
    assert_eq!(host.get("devices")[0]["free"], 0);
}

#[test]
fn a_driver_whose_devices_no_class_selects_needs_attention() {
    let machine = Machine::start(&[]);
    let attention = || machine.host.json(&["status"])["attention"].to_string();
    machine.api.delete(&format!("{CLASSES}/gpu"));
    eventually(attention, |lines| {
        lines.contains(&format!("no deviceclass selects a device of the DRA driver {DRA}"))
    });
    machine.api.create(CLASSES, &class("gpu", None));
    eventually(attention, |lines| !lines.contains("deviceclass"));
}
