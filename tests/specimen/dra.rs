//! The specimen as a DRA driver. With KUBECONFIG, or in a pod, it publishes a slice, and prepares the devices of resource claims.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};

use nodeplug::rpc::protos::dra::*;
use nodeplug::rpc::{Method, Service};
use serde_json::{Value, json};

use super::client::{ApiClient, DRA_API};
use super::{ARGUMENTS, has};

static API: LazyLock<Option<ApiClient>> = LazyLock::new(|| {
    if has("in-pod") {
        return Some(super::in_pod::api());
    }
    let kubeconfig = std::env::var_os("KUBECONFIG").filter(|_| !has("ignores-api"));
    kubeconfig.map(|file| ApiClient::from_kubeconfig(Path::new(&file)))
});
static PREPARED: LazyLock<Mutex<HashSet<String>>> = LazyLock::new(Mutex::default);

pub fn serve(service: Service) -> Service {
    const PREPARE_BETA: Method<ClaimsRequest, PrepareResponse> =
        Method::at("/k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin/NodePrepareResources");
    const UNPREPARE_BETA: Method<ClaimsRequest, UnprepareResponse> =
        Method::at("/k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin/NodeUnprepareResources");
    if let Some(api) = &*API {
        api.send("POST", &format!("{DRA_API}/resourceslices"), &slice());
    }
    let service = service
        .unary(&NODE_PREPARE_RESOURCES, |request| {
            let claims =
                request.claims.iter().filter(|_| !has("drops-claim")).map(|it| (it.uid.clone(), prepare(it)));
            Ok(PrepareResponse { claims: claims.collect(), ..Default::default() })
        })
        .unary(&NODE_UNPREPARE_RESOURCES, |request| {
            let claims = request.claims.iter().map(|claim| (claim.uid.clone(), unprepare(claim)));
            Ok(UnprepareResponse { claims: claims.collect(), ..Default::default() })
        })
        .unary(&PREPARE_BETA, |_| Ok(Default::default()));
    if has("lacks-method") { service } else { service.unary(&UNPREPARE_BETA, |_| Ok(Default::default())) }
}

fn slice() -> Value {
    let node = if has("other-node") { "elsewhere".to_owned() } else { std::env::var("NODE_NAME").unwrap() };
    let mut device = json!({ "name": if has("odd-device-name") { "GPU 0" } else { "g0" } });
    if has("unknown-counter") {
        device["consumesCounters"] =
            json!([{ "counterSet": "card", "counters": { "memory": { "value": 1 } } }]);
    }
    let pool =
        json!({ "name": "p", "generation": 1, "resourceSliceCount": if has("half-pool") { 2 } else { 1 } });
    let spec = json!({ "driver": ARGUMENTS[2], "nodeName": node, "pool": pool, "devices": [device, { "name": "g1" }] });
    json!({ "metadata": { "name": "specimen" }, "spec": spec })
}

fn prepare(Claim { namespace, name, uid, .. }: &Claim) -> PrepareResult {
    let is_repeat = !PREPARED.lock().unwrap().insert(uid.clone());
    if has("fails-prepare") || (is_repeat && has("prepares-once")) {
        return PrepareResult { error: "it is busy".into(), ..Default::default() };
    }
    let claim = API.as_ref().unwrap().get(&format!("{DRA_API}/namespaces/{namespace}/resourceclaims/{name}"));
    let result = &claim["status"]["allocation"]["devices"]["results"][0];
    let cdi_name = if is_repeat && has("changes-devices") { "again" } else { uid };
    // As dra-example-driver does, it writes no spec for a resource claim that is in its checkpoint.
    let is_remembered = has("keeps-checkpoint") && fs::File::create_new(checkpoint_of(uid)).is_err();
    if !has("writes-no-spec") && !is_remembered {
        let devices =
            json!([{ "name": cdi_name, "containerEdits": { "deviceNodes": [{ "path": "/dev/null" }] } }]);
        let spec = json!({ "cdiVersion": "0.5.0", "kind": "a.com/gpu", "devices": devices });
        let dir = Path::new(&ARGUMENTS[0]).join("cdi");
        fs::create_dir_all(&dir).unwrap();
        fs::write(dir.join(format!("{uid}.json")), spec.to_string()).unwrap();
    }
    let device = Device {
        request_names: vec![result["request"].as_str().unwrap().into()],
        pool_name: "p".into(),
        device_name: if has("first-device-only") { "g0" } else { result["device"].as_str().unwrap() }.into(),
        cdi_device_ids: vec![format!("a.com/gpu={cdi_name}")],
        ..Default::default()
    };
    PrepareResult { devices: vec![device], ..Default::default() }
}

fn checkpoint_of(uid: &str) -> PathBuf {
    Path::new(&ARGUMENTS[0]).join("plugins").join(uid)
}

fn unprepare(claim: &Claim) -> UnprepareResult {
    let _ = fs::remove_file(checkpoint_of(&claim.uid));
    let was_prepared = PREPARED.lock().unwrap().remove(&claim.uid);
    let fails = has("fails-unprepare") || (!was_prepared && has("unprepares-once"));
    UnprepareResult { error: if fails { "it is not known" } else { "" }.into(), ..Default::default() }
}
