//! A plugin of a DRA driver, which records its calls. It speaks only the versions that it advertises.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use nodeplug::rpc::protos::dra::*;
use nodeplug::rpc::protos::dra_health::*;
use nodeplug::rpc::protos::plugin_registration::{GET_INFO, NOTIFY_REGISTRATION_STATUS, PluginInfo};
use nodeplug::rpc::{Feed, Method, Server, Service};
use nodeplug::threads::Pool;
use serde_json::json;

use super::{Host, eventually, until};

pub const DRA: &str = "gpu.example.com";
pub const POOL: &str = "rack";
pub const NEWEST: &[&str] =
    &["v1beta1.DRAPlugin", "v1.DRAPlugin", "v1alpha1.DRAResourceHealth", "v1.DRAResourceHealth"];
pub const OLDEST: &[&str] = &["v1beta1.DRAPlugin", "v1alpha1.DRAResourceHealth"];

#[derive(Default)]
struct State {
    calls: Vec<String>,
    /// Pairs of a verb and a claim's name, or `*` for every claim.
    failing: BTreeSet<(&'static str, String)>,
    hangs: bool,
    /// By device.
    files: BTreeMap<String, PathBuf>,
    feeds: Vec<Feed>,
}

pub struct DraPlugin {
    state: Arc<Mutex<State>>,
    server: Option<Server>,
}

/// Takes a claim's namespace and name, and returns the names of its devices.
pub type Lookup = Arc<dyn Fn(&str, &str) -> Vec<String> + Send + Sync>;

impl Host {
    /// Returns once the plugin serves. Each device's CDI edits set the variable `GPU_<device>`.
    /// A resource claim has the spec `vendor/UID.json` for as long as it is prepared.
    pub fn plug_dra(&self, socket: &str, versions: &[&str], lookup: Lookup) -> DraPlugin {
        let supported_versions = versions.iter().map(ToString::to_string).collect();
        let info = PluginInfo {
            type_: "DRAPlugin".into(),
            name: DRA.into(),
            supported_versions,
            ..Default::default()
        };
        let (prepare, unprepare, health) = match versions == OLDEST {
            true => (
                Method::at("/k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin/NodePrepareResources"),
                Method::at("/k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin/NodeUnprepareResources"),
                Method::at("/v1alpha1.DRAResourceHealth/NodeWatchResources"),
            ),
            false => (NODE_PREPARE_RESOURCES, NODE_UNPREPARE_RESOURCES, NODE_WATCH_RESOURCES),
        };
        let (state, specs) = (Arc::<Mutex<State>>::default(), self.scratch("vendor"));
        let [for_files, for_prepare, for_unprepare, for_health] = [(); 4].map(|()| state.clone());
        fs::create_dir_all(&specs).unwrap();
        let specs_to_remove = specs.clone();
        let prepared = move |claim: &Claim| {
            let names = lookup(&claim.namespace, &claim.name);
            let files = for_files.lock().unwrap().files.clone();
            let edits = names.iter().map(|name| {
                let nodes = Vec::from_iter(files.get(name).map(|path| json!({ "path": path })));
                let edits = json!({ "env": [format!("GPU_{name}=1")], "deviceNodes": nodes });
                json!({ "name": name, "containerEdits": edits })
            });
            let kind = format!("{DRA}/c{}", claim.uid);
            let spec = json!({ "cdiVersion": "0.5.0", "kind": kind, "devices": Vec::from_iter(edits) });
            fs::write(specs.join(format!("{}.json", claim.uid)), spec.to_string()).unwrap();
            Vec::from_iter(names.into_iter().map(|device_name| Device {
                cdi_device_ids: vec![format!("{kind}={device_name}")],
                pool_name: POOL.into(),
                device_name,
                ..Default::default()
            }))
        };
        let service = Service::new(&Pool::new("dra", 16))
            .unary(&GET_INFO, move |_| Ok(info.clone()))
            .unary(&NOTIFY_REGISTRATION_STATUS, |_| Ok(Default::default()))
            .unary(&prepare, move |request| {
                let results = answer(&for_prepare, "prepare", &request).map(|(claim, error)| {
                    (
                        claim.uid.clone(),
                        PrepareResult { devices: prepared(claim), error, ..Default::default() },
                    )
                });
                Ok(PrepareResponse { claims: results.collect(), ..Default::default() })
            })
            .unary(&unprepare, move |request| {
                let results = answer(&for_unprepare, "unprepare", &request).map(|(claim, error)| {
                    if error.is_empty() {
                        let _ = fs::remove_file(specs_to_remove.join(format!("{}.json", claim.uid)));
                    }
                    (claim.uid.clone(), UnprepareResult { error, ..Default::default() })
                });
                Ok(UnprepareResponse { claims: results.collect(), ..Default::default() })
            })
            .stream(&health, move |feed| for_health.lock().unwrap().feeds.push(feed));
        let socket = self.registry(socket);
        let server = Some(service.serve(&socket, 0o700).unwrap());
        self.serves(&socket);
        DraPlugin { state, server }
    }
}

/// Returns each claim with its error.
fn answer<'a>(
    state: &Mutex<State>,
    verb: &'static str,
    request: &'a ClaimsRequest,
) -> impl Iterator<Item = (&'a Claim, String)> + use<'a> {
    let names: Vec<_> = request.claims.iter().map(|claim| claim.name.as_str()).collect();
    state.lock().unwrap().calls.push(format!("{verb} {}", names.join(",")));
    until(|| !state.lock().unwrap().hangs);
    let failing = state.lock().unwrap().failing.clone();
    let error = move |claim: &Claim| {
        let fails = [&claim.name, "*"].iter().any(|name| failing.contains(&(verb, name.to_string())));
        fails.then(|| "out of order".to_owned())
    };
    request.claims.iter().map(move |claim| (claim, error(claim).unwrap_or_default()))
}

impl DraPlugin {
    /// Takes the calls so far, such as `prepare a,b`.
    pub fn calls(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().calls)
    }

    #[track_caller]
    pub fn await_call(&self, call: &str) {
        eventually(|| self.calls(), |calls| calls.iter().any(|made| made == call));
    }

    pub fn fail(&self, verb: &'static str, claim: &str) {
        self.state.lock().unwrap().failing.insert((verb, claim.into()));
    }

    pub fn give_file(&self, device: &str, path: &Path) {
        self.state.lock().unwrap().files.insert(device.to_owned(), path.to_owned());
    }

    pub fn hang(&self) {
        self.state.lock().unwrap().hangs = true;
    }

    pub fn mend(&self) {
        let mut state = self.state.lock().unwrap();
        (state.failing, state.hangs) = Default::default();
    }

    /// A name that ends in `!` is unhealthy. It waits for a stream to send on.
    pub fn report(&self, devices: &[&str], seconds: i64) {
        let health = |name: &&str| DeviceHealth {
            device: Some(DeviceIdentifier {
                pool_name: POOL.into(),
                device_name: name.trim_end_matches('!').into(),
                ..Default::default()
            })
            .into(),
            health: if name.ends_with('!') { HealthStatus::UNHEALTHY } else { HealthStatus::HEALTHY }.into(),
            health_check_timeout_seconds: seconds,
            message: if name.ends_with('!') { "too hot" } else { "" }.into(),
            ..Default::default()
        };
        let list = HealthList { devices: devices.iter().map(health).collect(), ..Default::default() };
        until(|| self.state.lock().unwrap().feeds.iter_mut().rev().any(|feed| feed.send(&list)));
    }

    pub fn end_streams(&self) {
        self.state.lock().unwrap().feeds.clear();
    }
}

impl Drop for DraPlugin {
    fn drop(&mut self) {
        self.server = None;
        self.mend();
        self.end_streams();
    }
}
