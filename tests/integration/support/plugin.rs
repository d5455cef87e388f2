use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use nodeplug::rpc::protos::csi::{NODE_GET_INFO, NodeGetInfoResponse, Topology};
use nodeplug::rpc::protos::device_plugin::{
    ALLOCATE, AllocateResponse, ContainerAllocateResponse, ContainerPreferredAllocationResponse, Device,
    DevicePluginOptions, DeviceSpec, GET_DEVICE_PLUGIN_OPTIONS, GET_PREFERRED_ALLOCATION, LIST_AND_WATCH,
    ListAndWatchResponse, NumaNode, PRE_START_CONTAINER, PreferredAllocationResponse, TopologyInfo,
};
use nodeplug::rpc::protos::plugin_registration::{GET_INFO, NOTIFY_REGISTRATION_STATUS, PluginInfo};
use nodeplug::rpc::{Code, Feed, Method, Server, Service, Status};
use nodeplug::threads::Pool;
use protobuf::Message;

use super::{eventually, until};

#[derive(Clone)]
enum Quirk {
    Hang,
    Fail(Code),
    /// Answers OK with exactly these messages.
    Raw(Vec<Vec<u8>>),
}

#[derive(Default)]
struct Shared {
    info: PluginInfo,
    node_id: String,
    list: Option<Vec<u8>>,
    quirks: HashMap<&'static str, Quirk>,
    calls: Vec<&'static str>,
    verdicts: Vec<Result<(), String>>,
    feeds: Vec<Feed>,
    skips_pre_start: bool,
    preferred: Option<Vec<String>>,
    allocation: Option<ContainerAllocateResponse>,
    /// The device file of each ID that has its own.
    files: HashMap<String, String>,
    /// Each call about devices that was answered, with its arguments.
    answered: Vec<String>,
}

/// A plugin of any type that records what its host does to it.
pub struct Fake {
    shared: Arc<Mutex<Shared>>,
    server: Option<Server>,
}

impl Fake {
    pub fn new(plugin_type: &str, name: &str, versions: &[&str]) -> Self {
        let supported_versions = versions.iter().map(ToString::to_string).collect();
        let info = PluginInfo {
            type_: plugin_type.into(),
            name: name.into(),
            supported_versions,
            ..Default::default()
        };
        Self { shared: Arc::new(Mutex::new(Shared { info, ..Shared::default() })), server: None }
    }

    pub fn device(resource: &str, devices: &[&str]) -> Self {
        let plugin = Self::new("DevicePlugin", resource, &["v1beta1"]);
        plugin.offer(devices);
        plugin
    }

    pub fn csi(node_id: &str) -> Self {
        let plugin = Self::new("CSIPlugin", "csi.example.com", &["1.0.0"]);
        plugin.shared().node_id = node_id.into();
        plugin
    }

    pub fn dra() -> Self {
        Self::new("DRAPlugin", "dra.example.com", &["v1beta1.DRAPlugin", "v1.DRAPlugin"])
    }

    pub fn endpoint(self, endpoint: impl AsRef<Path>) -> Self {
        self.shared().info.endpoint = endpoint.as_ref().to_str().unwrap().into();
        self
    }

    pub fn without_pre_start(self) -> Self {
        self.shared().skips_pre_start = true;
        self
    }

    pub fn preferring(self, ids: &[&str]) -> Self {
        self.shared().preferred = Some(ids.iter().map(ToString::to_string).collect());
        self
    }

    /// Otherwise Allocate gives `/dev/null`, and the IDs in the variable `IDS`.
    pub fn allocating(self, reply: ContainerAllocateResponse) -> Self {
        self.shared().allocation = Some(reply);
        self
    }

    /// Has Allocate give each of these IDs its own device file.
    pub fn with_files(self, files: &[(&str, impl AsRef<Path>)]) -> Self {
        let files = files.iter().map(|(id, file)| (id.to_string(), file.as_ref().display().to_string()));
        self.shared().files = files.collect();
        self
    }

    pub fn hanging(self, method: &'static str) -> Self {
        self.with(method, Quirk::Hang)
    }

    pub fn failing(self, method: &'static str, code: Code) -> Self {
        self.with(method, Quirk::Fail(code))
    }

    pub fn answering(self, method: &'static str, messages: &[&[u8]]) -> Self {
        self.with(method, Quirk::Raw(messages.iter().map(|message| message.to_vec()).collect()))
    }

    /// Stops hanging and failing.
    pub fn mend(&self) {
        self.shared().quirks.clear();
    }

    /// Listens at `socket`, which dropping the plugin removes.
    pub fn at(mut self, socket: &Path) -> Self {
        fs::create_dir_all(socket.parent().unwrap()).unwrap();
        self.server = Some(self.service().serve(socket, 0o700).unwrap());
        self
    }

    /// Moves its socket to `socket`, replacing any that is there. Dropping the plugin leaves it, as a crash does.
    pub fn moved_to(self, socket: &Path) -> Self {
        let staging = tempfile::tempdir().unwrap();
        let plugin = self.at(&staging.path().join("s"));
        fs::rename(staging.path().join("s"), socket).unwrap();
        plugin
    }

    /// An ID that ends in `!` is unhealthy, and `a@1` is `a` on NUMA node 1.
    pub fn offer(&self, ids: &[&str]) {
        let device = |id: &&str| {
            let mut fields = id.trim_end_matches('!').split('@');
            let node = |id: &str| NumaNode { id: id.parse().unwrap(), ..Default::default() };
            Device {
                id: fields.next().unwrap().into(),
                health: if id.ends_with('!') { "Unhealthy" } else { "Healthy" }.into(),
                topology: fields
                    .next()
                    .map(|id| TopologyInfo { nodes: vec![node(id)], ..Default::default() })
                    .into(),
                ..Default::default()
            }
        };
        let list = ListAndWatchResponse { devices: ids.iter().map(device).collect(), ..Default::default() };
        self.offer_encoded(list.write_to_bytes().unwrap());
    }

    pub fn offer_encoded(&self, list: Vec<u8>) {
        let mut shared = self.shared();
        shared.feeds.retain_mut(|feed| feed.send_encoded(list.clone()));
        shared.list = Some(list);
    }

    pub fn end_streams(&self) {
        self.shared().feeds.clear();
    }

    pub fn calls(&self, method: &str) -> usize {
        self.shared().calls.iter().filter(|call| **call == method).count()
    }

    #[track_caller]
    pub fn await_calls(&self, method: &str, count: usize) {
        eventually(|| self.calls(method), |calls| *calls >= count);
    }

    /// Takes the calls that it has answered about devices, such as `Allocate a,b`.
    pub fn answered(&self) -> Vec<String> {
        std::mem::take(&mut self.shared().answered)
    }

    pub fn verdicts(&self) -> Vec<Result<(), String>> {
        self.shared().verdicts.clone()
    }

    #[track_caller]
    pub fn first_verdict(&self) -> Result<(), String> {
        eventually(|| self.verdicts(), |verdicts| !verdicts.is_empty()).remove(0)
    }

    fn shared(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap()
    }

    fn with(self, method: &'static str, quirk: Quirk) -> Self {
        self.shared().quirks.insert(method, quirk);
        self
    }

    fn service(&self) -> Service {
        let service = Service::new(&Pool::new("fake", 64));
        let service = self.add(service, &GET_INFO, |shared, _| shared.info.clone());
        let service = self.add(service, &NOTIFY_REGISTRATION_STATUS, |shared, status| {
            shared.verdicts.push(if status.plugin_registered { Ok(()) } else { Err(status.error) });
            Default::default()
        });
        let service = self.add(service, &GET_DEVICE_PLUGIN_OPTIONS, |shared, _| DevicePluginOptions {
            pre_start_required: !shared.skips_pre_start,
            get_preferred_allocation_available: shared.preferred.is_some(),
            ..Default::default()
        });
        let service = self.add_allocation(service);
        let service = self.add(service, &NODE_GET_INFO, |shared, _| NodeGetInfoResponse {
            node_id: shared.node_id.clone(),
            max_volumes_per_node: 7,
            accessible_topology: Some(Topology {
                segments: [("zone".into(), "a".into())].into(),
                ..Default::default()
            })
            .into(),
            ..Default::default()
        });
        if self.shared().quirks.contains_key("ListAndWatch") {
            return self.add(service, &LIST_AND_WATCH, |_, _| Default::default());
        }
        let shared = self.shared.clone();
        service.stream(&LIST_AND_WATCH, move |mut feed| {
            let mut shared = shared.lock().unwrap();
            shared.calls.push("ListAndWatch");
            shared.list.clone().map(|list| feed.send_encoded(list));
            shared.feeds.push(feed);
        })
    }

    fn add_allocation(&self, service: Service) -> Service {
        let service = self.add(service, &GET_PREFERRED_ALLOCATION, |shared, request| {
            let asked = &request.container_requests[0];
            let [available, required] =
                [&asked.available_device_ids, &asked.must_include_device_ids].map(|ids| ids.join(","));
            shared
                .answered
                .push(format!("Prefer {} of {available} with [{required}]", asked.allocation_size));
            let device_ids = shared.preferred.clone().unwrap();
            let reply = ContainerPreferredAllocationResponse { device_ids, ..Default::default() };
            PreferredAllocationResponse { container_responses: vec![reply], ..Default::default() }
        });
        let service = self.add(service, &ALLOCATE, |shared, request| {
            let ids = request.container_requests[0].device_ids.join(",");
            shared.answered.push(format!("Allocate {ids}"));
            let file = |id| shared.files.get(id).map_or("/dev/null", String::as_str);
            let files: std::collections::BTreeSet<_> =
                request.container_requests[0].device_ids.iter().map(file).collect();
            let reply = shared.allocation.clone().unwrap_or_else(|| ContainerAllocateResponse {
                envs: [("IDS".into(), ids)].into(),
                devices: files.iter().map(|file| device_spec(file, file)).collect(),
                ..Default::default()
            });
            AllocateResponse { container_responses: vec![reply], ..Default::default() }
        });
        self.add(service, &PRE_START_CONTAINER, |shared, request| {
            shared.answered.push(format!("PreStart {}", request.device_ids.join(",")));
            Default::default()
        })
    }

    fn add<Q: Message, R: Message>(
        &self,
        service: Service,
        method: &Method<Q, R>,
        answer: fn(&mut Shared, Q) -> R,
    ) -> Service {
        let (shared, name) = (self.shared.clone(), method.name());
        if let Some(Quirk::Raw(messages)) = self.shared().quirks.get(name).cloned() {
            return service.stream(method, move |mut feed| {
                messages.iter().for_each(|message| assert!(feed.send_encoded(message.clone())));
            });
        }
        service.unary(method, move |request| {
            let quirk = || shared.lock().unwrap().quirks.get(name).cloned();
            shared.lock().unwrap().calls.push(name);
            until(|| !matches!(quirk(), Some(Quirk::Hang)));
            match quirk() {
                Some(Quirk::Fail(code)) => Err(Status::new(code, "out of order")),
                _ => Ok(answer(&mut shared.lock().unwrap(), request)),
            }
        })
    }
}

impl Drop for Fake {
    fn drop(&mut self) {
        self.server = None;
        self.mend();
        self.end_streams();
    }
}

pub fn device_spec(host: &str, container: &str) -> DeviceSpec {
    let (host_path, container_path) = (host.into(), container.into());
    DeviceSpec { host_path, container_path, permissions: "rw".into(), ..Default::default() }
}
