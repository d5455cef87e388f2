//! Resource claims: allocated, reserved, prepared, shared and given back.

use std::os::unix::process::CommandExt;
use std::sync::Arc;

use nodeplug::rpc::protos::pod_resources::LIST;
use serde_json::{Value, json};

use super::plane::{Plane, is_connected};
use super::slices::{SLICES, slice};
use crate::machine::{NOBODY, open_host_with};
use crate::support::dra::{DraPlugin, POOL};
use crate::support::*;

pub const CLAIMS: &str = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims";

/// It has the class `gpu`, which leaves `g0` out, and the node `n1` has `g0` to `g4`.
pub fn plane() -> Plane {
    with_class(Plane::start())
}

pub fn with_class(plane: Plane) -> Plane {
    let selector = format!("device.driver == '{DRA}' && device.attributes['{DRA}'].index > 0");
    let spec = json!({ "selectors": [{ "cel": { "expression": selector } }], "config": [opaque("class")] });
    let class = json!({ "metadata": { "name": "gpu" }, "spec": spec });
    plane.admin().create("/apis/resource.k8s.io/v1/deviceclasses", &class);
    plane
}

fn opaque(from: &str) -> Value {
    json!({ "opaque": { "driver": DRA, "parameters": { "from": from } } })
}

/// It reads each claim's allocation, as a real driver does.
pub fn plug(plane: &Plane, host: &Host, versions: &[&str]) -> DraPlugin {
    let admin = plane.admin();
    let lookup = move |namespace: &str, name: &str| {
        devices(&admin.get(&format!("{}/{name}", CLAIMS.replace("default", namespace))))
    };
    let plugin = host.plug_dra("dra", versions, Arc::new(lookup));
    if plane.admin().get(&format!("{SLICES}/ours")).is_null() {
        plane.admin().create(SLICES, &slice("ours", "n1", DRA, 5));
    }
    plugin
}

fn devices(claim: &Value) -> Vec<String> {
    let results = items(&claim["status"]["allocation"]["devices"]["results"]);
    results.iter().map(|result| result["device"].as_str().unwrap().to_owned()).collect()
}

pub fn resource_claim(name: &str, mut request: Value) -> Value {
    request["deviceClassName"] = "gpu".into();
    let devices = json!({ "requests": [{ "name": "r", "exactly": request }], "config": [opaque("claim")] });
    json!({ "metadata": { "name": name }, "spec": { "devices": devices } })
}

pub fn add(plane: &Plane, name: &str, request: Value) {
    plane.admin().create(CLAIMS, &resource_claim(name, request));
}

fn fetched(plane: &Plane, name: &str) -> Value {
    plane.admin().get(&format!("{CLAIMS}/{name}"))
}

#[track_caller]
fn is_given_back(plane: &Plane, name: &str) {
    plane.shows(&format!("{CLAIMS}/{name}"), |it| {
        it["status"] == json!({}) && it["metadata"]["finalizers"].is_null()
    });
}

#[test]
fn a_claim_is_allocated_prepared_shared_and_given_back() {
    let plane = plane();
    let (host, admin) = (plane.host("n1", &[ANY_PORT]), plane.admin());
    let plugin = plug(&plane, &host, NEWEST);
    let large = format!("device.capacity['{DRA}'].memory.compareTo(quantity('32Gi')) >= 0");
    add(&plane, "any", json!({}));
    add(
        &plane,
        "large",
        json!({ "allocationMode": "All", "selectors": [{ "cel": { "expression": large } }] }),
    );
    plugin.report(&["g1!", "g2"], 600);
    eventually(
        || host.get("devices"),
        |it| it.first().is_some_and(|it| it["capacity"] == 5 && it["allocatable"] == 4),
    );

    let grant = host.json(&["acquire", "job", "--claim=default/any", "--claim=large"]);
    assert_eq!(plugin.calls(), ["prepare any,large"]);
    assert_eq!(host.edits("job")["env"], json!(["GPU_g2=1", "GPU_g3=1", "GPU_g4=1"]));
    let (claim, held) = (fetched(&plane, "any"), &grant["resourceClaims"][0]["devices"][0]);
    let (status, config) = (&claim["status"], &claim["status"]["allocation"]["devices"]["config"]);
    assert_eq!(
        json!([
            held["device"],
            held["health"],
            status["reservedFor"][0]["name"],
            config[0]["source"],
            config[1]["opaque"]
        ]),
        json!(["g2", "Healthy", "n1/job", "FromClass", opaque("claim")["opaque"]])
    );
    let listed = host.text(&["get", "devices", DRA]);
    assert_mentions(
        listed.split_whitespace().collect::<Vec<_>>().join(" "),
        &["rack/g2 Healthy - job (claim default/any)", "too hot"],
    );
    assert_mentions(&host.events("GrantAcquired")[0]["message"], &["resourceclaim default/large"]);
    host.measures(&[
        &format!(r#"nodeplug_devices{{resource_name="{DRA}",state="held"}} 3"#),
        r#"dra_resource_claims_in_use{driver_name="<any>"} 2"#,
        r#"dra_operations_duration_seconds_count{is_error="false",operation_name="PrepareResources"} 1"#,
    ]);
    let pod = host.pod_resources(&LIST, &Default::default()).unwrap().pod_resources.remove(0);
    let (resource, cdi_name) = (&pod.containers[0].dynamic_resources[0], &held["cdiDevices"][0]);
    let device = &resource.claim_resources[0];
    assert_eq!(
        json!([resource.claim_name, device.device_name, device.cdi_devices[0].name]),
        json!(["any", "g2", cdi_name])
    );
    plugin.report(&["g2!"], 600);
    host.grant("job", |it| it["error"] == format!("device rack/g2 of {DRA} is unhealthy"));
    plugin.report(&["g1", "g2"], 600);
    eventually(|| host.events("GrantRecovered"), |events| events.len() == 1);

    let shown = host.text(&["run", "--claim=any", "--", "printenv", "NODEPLUG_CLAIM_DEVICES"]);
    assert_eq!(shown, format!("{DRA}/rack/g2\n"));
    host.text(&["acquire", "second", "--claim=any"]);
    add(&plane, "three", json!({ "count": 3 }));
    host.cli(&["acquire", "late", "--claim=three"]).fails(1, &["default/three", "default/any"]);
    let mut late = host.spawn(&["acquire", "late", "--claim=three", "--wait"]);
    host.grant_is("late", "Waiting");
    admin.delete(&format!("{CLAIMS}/any"));
    host.text(&["release", "job"]);
    assert_eq!(late.exit_code(), Some(0));
    assert_eq!(plugin.calls(), ["unprepare large", "prepare three"]);
    assert_eq!(
        [devices(&fetched(&plane, "three")).join(","), devices(&fetched(&plane, "any")).join(",")],
        ["g1,g3,g4", "g2"]
    );
    is_given_back(&plane, "large");
    host.text(&["release", "second"]);
    assert_eq!(plugin.calls(), ["unprepare any"]);
    plane.shows(&format!("{CLAIMS}/any"), Value::is_null);
}

#[test]
fn a_claim_that_cannot_be_had_leaves_nothing_behind() {
    let plane = plane();
    let [kubeconfig, name] = plane.flags("n1");
    let (host, admin) =
        (open_host_with(&[&kubeconfig, &name, "--group-namespaces=kube-public"]), plane.admin());
    is_connected(&host, true);
    let plugin = plug(&plane, &host, OLDEST);
    let refuses = |claim: &str, cause: &str| {
        host.cli(&["acquire", "job", "--claim=good", "--claim", claim]).fails(1, &[cause])
    };
    ["good", "bad", "taken", "far"].into_iter().for_each(|name| add(&plane, name, json!({})));
    let mut constrained = resource_claim("constrained", json!({}));
    constrained["spec"]["devices"]["constraints"] = json!([{ "matchAttribute": "example.com/numa" }]);
    admin.create(CLAIMS, &constrained);
    refuses("constrained", "example.com/numa");
    refuses("missing", "there is no resourceclaim default/missing");
    assert_eq!(fetched(&plane, "good")["status"], json!({}));

    admin.create(CLAIMS, &json!({ "metadata": { "name": "empty" }, "spec": {} }));
    host.cli(&["run", "--claim=empty", "--", "true"]).fails(0, &["default/empty has no devices"]);
    is_given_back(&plane, "empty");

    plugin.fail("prepare", "bad");
    refuses("bad", "fails the resourceclaim default/bad: out of order");
    assert_eq!(plugin.calls(), ["prepare bad,good", "unprepare bad,good"]);
    ["good", "bad"].into_iter().for_each(|name| is_given_back(&plane, name));

    // What a scheduler has allocated is used as it is, and is left so.
    for (name, node, pool) in [("taken", "n1", POOL), ("far", "n2", "n2")] {
        let term = json!({ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": [node] }] });
        let results = json!([{ "request": "r", "driver": DRA, "pool": pool, "device": "g1" }]);
        let allocation =
            json!({ "devices": { "results": results }, "nodeSelector": { "nodeSelectorTerms": [term] } });
        admin.patch(&format!("{CLAIMS}/{name}/status"), json!({ "status": { "allocation": allocation } }));
    }
    refuses("far", "another node");
    host.text(&["acquire", "job", "--claim=good", "--claim=taken"]);
    assert_eq!(host.edits("job")["env"], json!(["GPU_g2=1", "GPU_g1=1"]));
    plugin.fail("unprepare", "good");
    host.cli(&["release", "job"]).fails(1, &["default/good: out of order", "--abandon"]);
    assert_eq!(devices(&fetched(&plane, "good")), ["g2"]);
    plugin.calls();
    plugin.await_call("unprepare good");
    host.text(&["release", "job", "--abandon"]);
    is_given_back(&plane, "good");
    let taken = plane.shows(&format!("{CLAIMS}/taken"), |it| it["metadata"]["finalizers"].is_null());
    assert!(devices(&taken) == ["g1"] && taken["status"]["reservedFor"].is_null());

    let as_member = |arguments: &[&str]| Run::of(host.command(arguments).uid(NOBODY).gid(NOBODY));
    for want in ["--claim=good", "--volume=data:/data"] {
        as_member(&["acquire", "theirs", want]).fails(1, &["namespace default", "--group-namespaces"]);
    }
    admin.create(&CLAIMS.replace("default", "kube-public"), &resource_claim("open", json!({})));
    as_member(&["acquire", "theirs", "--claim=kube-public/open"]).succeeds();
    plane.apply(&(claim("hidden", "1Gi", "") + &claim("kube-public/shown", "1Gi", "")));
    eventually(|| host.get("pvc").len(), |count| *count == 2);
    let seen = as_member(&["get", "pvc"]).succeeds();
    assert!(seen.contains("shown") && !seen.contains("hidden"), "{seen}");
}

#[test]
fn a_claim_that_its_driver_fails_at_first_keeps_its_devices_while_the_request_waits() {
    let plane = plane();
    let host = plane.host("n1", &[]);
    let plugin = plug(&plane, &host, NEWEST);
    add(&plane, "late", json!({}));
    plugin.fail("prepare", "late");
    let mut client = host.spawn(&["acquire", "job", "--claim=late", "--wait"]);
    let mut calls = Vec::new();
    until(|| {
        calls.extend(plugin.calls());
        calls.len() >= 3
    });
    assert_eq!(devices(&fetched(&plane, "late")), ["g1"]);
    plugin.mend();
    assert_eq!(client.exit_code(), Some(0));
    calls.extend(plugin.calls());
    assert!(calls.iter().all(|call| call == "prepare late"), "{calls:?}");
}

#[test]
fn a_claim_whose_parameters_were_stored_with_spaces_can_be_had() {
    let plane = plane();
    let (host, admin) = (plane.host("n1", &[]), plane.admin());
    let _plugin = plug(&plane, &host, NEWEST);
    for name in ["open", "scheduled"] {
        admin.send_spaced("POST", CLAIMS, &resource_claim(name, json!({})));
    }
    // A scheduler copies the parameters into its allocation as they are.
    let mut scheduled = fetched(&plane, "scheduled");
    let results = json!([{ "request": "r", "driver": DRA, "pool": POOL, "device": "g4" }]);
    let config = json!([{ "source": "FromClaim", "opaque": opaque("claim")["opaque"] }]);
    scheduled["status"] = json!({ "allocation": { "devices": { "results": results, "config": config } } });
    admin.send_spaced("PUT", &format!("{CLAIMS}/scheduled/status"), &scheduled);

    host.text(&["acquire", "job", "--claim=open", "--claim=scheduled"]);
    assert_eq!(host.edits("job")["env"], json!(["GPU_g1=1", "GPU_g4=1"]));
    assert_eq!(fetched(&plane, "scheduled")["status"]["reservedFor"][0]["name"], "n1/job");
    host.text(&["release", "job"]);
    is_given_back(&plane, "open");
    let after = plane.shows(&format!("{CLAIMS}/scheduled"), |it| it["metadata"]["finalizers"].is_null());
    assert_eq!([&after["spec"], &after["status"]], [&scheduled["spec"], &scheduled["status"]]);
}

#[test]
fn a_claim_that_nests_too_deeply_keeps_its_devices_and_is_not_written_to() {
    let plane = plane();
    let host = plane.host("n1", &[]);
    let _plugin = plug(&plane, &host, NEWEST);
    add(&plane, "next", json!({}));
    let parameters = (0..200).fold(json!(1), |inner, _| json!({ "a": inner }));
    let opaque = json!({ "driver": DRA, "parameters": parameters });
    add(&plane, "deep", json!({}));
    let results = json!([{ "request": "r", "driver": DRA, "pool": POOL, "device": "g1" }]);
    let devices = json!({ "results": results, "config": [{ "source": "FromClass", "opaque": opaque }] });
    let status = json!({ "status": { "allocation": { "devices": devices } } });
    plane.admin().patch(&format!("{CLAIMS}/deep/status"), status);

    host.cli(&["acquire", "refused", "--claim=deep"])
        .fails(1, &["default/deep nests deeper than 100 levels"]);
    let marks =
        "get resourceclaim deep -o jsonpath={.metadata.name}{.metadata.finalizers}{.status.reservedFor}";
    assert_eq!(Run::of(&mut plane.kubectl(marks)).stdout, "deep");

    host.text(&["acquire", "job", "--claim=next"]);
    assert_eq!(host.edits("job")["env"], json!(["GPU_g2=1"]));
}

#[test]
fn a_write_that_the_server_calls_invalid_ends_the_wait() {
    let plane = plane();
    let host = plane.host("n1", &[]);
    let _plugin = plug(&plane, &host, NEWEST);
    add(&plane, "locked", json!({}));
    let head = "apiVersion: admissionregistration.k8s.io/v1, metadata: {name: lock}";
    plane.apply(&format!(
        "{{{head}, kind: ValidatingAdmissionPolicy, spec: {{validations: [{{expression: 'false', message: ask Ops}}], \
         matchConstraints: {{resourceRules: [{{apiGroups: [resource.k8s.io], apiVersions: ['*'], operations: [UPDATE], \
         resources: [resourceclaims]}}]}}}}}}\n---\n\
         {{{head}, kind: ValidatingAdmissionPolicyBinding, spec: {{policyName: lock, validationActions: [Deny]}}}}"
    ));
    let label = "label resourceclaim locked a=b --dry-run=server";
    eventually(|| Run::of(&mut plane.kubectl(label)), |run| run.stderr.contains("ask Ops"));
    host.cli(&["acquire", "job", "--claim=locked", "--wait"]).fails(1, &["ask Ops"]);
    host.holds_nothing();
}

#[test]
fn claims_survive_crashes_reboots_and_outages() {
    let mut plane = plane();
    let mut host = plane.host("n1", &["--grant=web,claim=standing"]);
    let plugin = plug(&plane, &host, NEWEST);
    ["standing", "cut"].into_iter().for_each(|name| add(&plane, name, json!({})));
    host.text(&["wait", "web"]);

    // The daemon dies while the driver is at work.
    plugin.hang();
    let _client = host.spawn(&["acquire", "job", "--claim=cut"]);
    plugin.await_call("prepare cut");
    host.daemon = None;
    plugin.mend();
    host.start();
    is_given_back(&plane, "cut");
    assert_eq!(plugin.calls(), ["unprepare cut"]);
    host.text(&["acquire", "job", "--claim=cut", "--claim=standing", "--wait"]);
    assert_eq!(plugin.calls(), ["prepare cut"]);

    host.daemon = None;
    let store = rusqlite::Connection::open(host.scratch("state/nodeplug.db")).unwrap();
    for table in ["grants", "claims"] {
        store
            .execute_batch(&format!("UPDATE {table} SET record = json_set(record, '$.boot', 'earlier')"))
            .unwrap();
    }
    drop(store);
    std::fs::remove_dir_all(host.scratch("vendor"))
        .and_then(|()| std::fs::create_dir(host.scratch("vendor")))
        .unwrap();
    host.start();
    host.text(&["wait"]);
    assert_eq!(host.edits("job")["env"], json!(["GPU_g2=1", "GPU_g1=1"]));
    assert_eq!(plugin.calls().join(" ").matches("standing").count(), 1);

    // Only the claim itself says that it is yet to be given back.
    plane.kill_server();
    host.text(&["release", "job"]);
    assert_eq!(plugin.calls(), ["unprepare cut"]);
    host.start();
    plane.start_server();
    is_given_back(&plane, "cut");
    let standing =
        plane.shows(&format!("{CLAIMS}/standing"), |it| items(&it["status"]["reservedFor"]).len() == 1);
    assert_eq!(standing["status"]["reservedFor"][0]["name"], "n1/web");
}
