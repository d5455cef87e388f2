//! Grants of a class's devices, where they depend on a cluster's roles or on other nodes.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;

use serde_json::{Value, json};

use super::claims::{CLAIMS, add, plane, plug, resource_claim, with_class};
use super::plane::{Plane, is_connected};
use super::slices::{SLICES, slice};
use crate::machine::{NOBODY, open_host_with};
use crate::support::*;

#[test]
fn the_shipped_roles_allow_classes_templates_and_taint_rules() {
    let plane = with_class(Plane::start_with(
        "--feature-gates=DRADeviceTaints=true --runtime-config=resource.k8s.io/v1alpha3=true",
    ));
    let [kubeconfig, name] = plane.flags("n1");
    let mut host = open_host_with(&[&kubeconfig, &name]);
    is_connected(&host, true);
    let admin = plane.admin();
    let spec =
        json!({ "deviceSelector": { "device": "g1" }, "taint": { "key": "repair", "effect": "NoSchedule" } });
    let rule = json!({ "metadata": { "name": "repair" }, "spec": spec });
    admin.create("/apis/resource.k8s.io/v1alpha3/devicetaintrules", &rule);
    let spec = json!({ "spec": resource_claim("", json!({}))["spec"] });
    let templates = CLAIMS.replace("resourceclaims", "resourceclaimtemplates");
    admin.create(&templates, &json!({ "metadata": { "name": "one" }, "spec": spec }));
    let _plugin = plug(&plane, &host, NEWEST);

    let as_member = |arguments: &[&str]| Run::of(host.command(arguments).uid(NOBODY).gid(NOBODY));
    as_member(&["acquire", "theirs", "--claim-template=one"]).fails(1, &["--group-namespaces"]);
    as_member(&["acquire", "theirs", "--device=gpu=2"]).succeeds();
    assert_mentions(as_member(&["get", "grants"]).succeeds(), &["gpu=2", "rack/g2, rack/g3"]);
    host.text(&["acquire", "job", "--claim-template=one"]);
    assert_eq!(host.edits("job")["env"], json!(["GPU_g4=1"]));
    as_member(&["release", "theirs"]).succeeds();
    host.text(&["release", "job"]);
    plane.shows(CLAIMS, |list| items(&list["items"]).is_empty());
    assert_eq!(host.json(&["status"])["cluster"]["problems"], json!([]));

    // The roles of earlier releases may only get classes, and know no taint rules.
    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/nodeplug";
    let mut rules = admin.get(role)["rules"].take();
    for rule in
        rules.as_array_mut().unwrap().iter_mut().filter(|rule| rule["resources"][0] == "deviceclasses")
    {
        rule["resources"] = json!(["deviceclasses"]);
        rule["verbs"] = json!(["get"]);
    }
    admin.patch(role, json!({ "rules": rules }));
    let may_list = "auth can-i list deviceclasses --as=someone --as-group=nodeplug:nodes";
    eventually(|| Run::of(&mut plane.kubectl(may_list)), |run| run.stdout.starts_with("no"));
    host.start();
    add(&plane, "named", json!({}));
    host.text(&["acquire", "job", "--claim=named", "--wait"]);
    host.cli(&["acquire", "other", "--device=unknown"]).fails(1, &["rbac.yaml"]);
    eventually(|| host.text(&["status"]), |it| it.contains("cannot follow the cluster's devicetaintrules"));
}

#[test]
fn two_nodes_never_get_the_same_device_of_a_network() {
    const DEVICES: usize = 16;
    let plane = plane();
    let mut fabric = slice("ours", "n1", DRA, DEVICES + 1);
    fabric["spec"]["nodeName"] = Value::Null;
    fabric["spec"]["allNodes"] = true.into();
    plane.admin().create(SLICES, &fabric);
    let hosts = ["n1", "n2"].map(|node| plane.host(node, &[]));
    let _plugins = hosts.each_ref().map(|host| plug(&plane, host, NEWEST));

    let acquire = |number: usize| {
        hosts[number % 2].spawn(&["acquire", &format!("job{number}"), "--device=gpu", "--wait"])
    };
    for mut client in Vec::from_iter((0..DEVICES).map(acquire)) {
        assert_eq!(client.exit_code(), Some(0));
    }
    let grants = hosts.iter().flat_map(|host| host.get("grants"));
    let given = BTreeSet::from_iter(
        grants.map(|grant| grant["resourceClaims"][0]["devices"][0]["device"].to_string()),
    );
    assert_eq!(given.len(), DEVICES);
    plane.shows(CLAIMS, |list| items(&list["items"]).len() == DEVICES);
}
