//! The objects that clients see. Their JSON is a promise: add fields, and never change or drop one.
//! A new field has a default, since a client may meet the daemon of an earlier release.

mod cluster;
mod hooks;
mod sharing;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::timestamp::Timestamp;

pub use cluster::{
    ApiView, ClaimDeviceView, ClusterView, HolderView, ResourceClaimView, TaintView, UnservedView,
};
pub use hooks::{BindingView, Dropped, HookState, HookView, RunResult, RunView};
pub use sharing::{AwaitedView, CordonView, DeviceName, Ending, HoldView, OutsiderView, UsageView};

/// The namespace of the pod that stands for a grant, in calls to drivers and in the PodResources API.
pub const POD_NAMESPACE: &str = "nodeplug";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PluginState {
    Registering,
    Registered,
    /// Registered, but not able to serve.
    Unavailable,
    /// The handshake failed, and the plugin has not been told.
    Failed,
    Refused,
    /// A socket in `device-plugins/` that no registered plugin accounts for.
    Unregistered,
    Ignored,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Route {
    /// A socket under `plugins_registry/`.
    Watcher,
    /// A call to `device-plugins/kubelet.sock`.
    RegisterCall,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PluginView {
    pub name: String,
    #[serde(rename = "type")]
    pub plugin_type: String,
    pub state: PluginState,
    /// Whether this is the instance of its name that is in use.
    pub active: bool,
    /// Whether it could serve, but a newer instance does.
    pub standby: bool,
    pub route: Route,
    pub socket: String,
    pub endpoint: String,
    pub versions: Vec<String>,
    /// The one of `versions` that is in use.
    pub version: Option<String>,
    pub pid: Option<i32>,
    pub since: Timestamp,
    pub error: Option<String>,
    pub failures: u32,
    pub next_retry: Option<Timestamp>,
    /// What the plugin said about itself, which depends on its type.
    pub details: serde_json::Value,
}

impl PluginView {
    /// A socket about which nothing else is known.
    pub fn new(socket: &std::path::Path, route: Route, state: PluginState, since: Timestamp) -> Self {
        let socket = socket.display().to_string();
        Self {
            name: String::new(),
            plugin_type: String::new(),
            state,
            active: false,
            standby: false,
            route,
            endpoint: socket.clone(),
            socket,
            versions: Vec::new(),
            version: None,
            pid: None,
            since,
            error: None,
            failures: 0,
            next_retry: None,
            details: serde_json::Value::Null,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ResourceView {
    /// The resource's name or, for DRA, that of the driver or the class.
    pub name: String,
    #[serde(rename = "type")]
    pub plugin_type: String,
    pub capacity: usize,
    /// Healthy, and without a taint that keeps requests away.
    pub allocatable: usize,
    /// Allocatable, in no grant, and not withheld.
    pub free: usize,
    /// Allocatable and in no grant, but cordoned or used by an outsider.
    #[serde(default)]
    pub withheld: usize,
    /// Whether a plugin serves the resource.
    pub active: bool,
    /// When an inactive resource is forgotten.
    pub expires: Option<Timestamp>,
    pub devices: Vec<DeviceView>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceView {
    pub id: String,
    pub healthy: bool,
    pub numa_nodes: Vec<i64>,
    pub grant: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cordon: Option<CordonView>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub outsiders: Vec<OutsiderView>,
    /// This field and those after it are set only for DRA devices.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
    /// What the driver says about the device's health.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub attributes: BTreeMap<String, serde_json::Value>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub capacity: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<TaintView>,
    /// Every resource claim that has the device, or a share of it. `claim` and `grant` name only the first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub holders: Vec<HolderView>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GrantState {
    /// A request, which holds nothing yet.
    Waiting,
    Preparing,
    Ready,
    Releasing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Health {
    Healthy,
    Unhealthy,
    /// Its plugin no longer lists it.
    Missing,
    /// No plugin serves its resource, or its DRA driver has not said.
    Unknown,
}

impl Health {
    pub fn of_report(is_healthy: Option<bool>) -> Self {
        is_healthy
            .map_or(Self::Unknown, |is_healthy| if is_healthy { Self::Healthy } else { Self::Unhealthy })
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GrantView {
    pub name: String,
    pub cdi_name: String,
    pub state: GrantState,
    pub user: String,
    pub uid: u32,
    pub standing: bool,
    pub since: Timestamp,
    /// How long it may be held, by `--time` or by its user's limit.
    #[serde(default)]
    pub time_seconds: Option<f64>,
    /// When that time is up.
    #[serde(default)]
    pub until: Option<Timestamp>,
    /// Among the requests that wait for the same devices, from 1. This field and the next two are only for a request.
    #[serde(default)]
    pub position: Option<usize>,
    #[serde(default)]
    pub waits_for: Vec<AwaitedView>,
    /// It is unset if that depends on a grant which has no time limit.
    #[serde(default)]
    pub expected_start: Option<Timestamp>,
    pub request: Vec<WantView>,
    pub devices: Vec<HeldDevice>,
    pub volumes: Vec<VolumeView>,
    pub resource_claims: Vec<ResourceClaimView>,
    /// The ResourceClaimTemplates that were asked for, each as `NAMESPACE/NAME`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub claim_templates: Vec<String>,
    pub fs_group: Option<u32>,
    /// The process of the command that `nodeplug run` has started.
    pub pid: Option<i32>,
    pub containers: Vec<ContainerView>,
    /// The oldest of the job's processes that have outlived its command.
    pub lingering: Vec<ProcessView>,
    /// The bindings that have to succeed before the grant's devices are free.
    pub blocked_by: Vec<Blocker>,
    /// Why no container can start with the grant.
    pub reason: Option<String>,
    /// What an operator should look at.
    pub error: Option<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WantView {
    pub resource: String,
    /// How many devices are left to the daemon's choice, beside `ids`.
    pub count: usize,
    pub ids: Vec<String>,
    /// The expressions of `--where`.
    #[serde(rename = "where", default, skip_serializing_if = "Vec::is_empty")]
    pub selectors: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldDevice {
    pub resource: String,
    pub id: String,
    pub health: Health,
    pub numa_nodes: Vec<i64>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeView {
    pub claim: String,
    pub namespace: String,
    pub container_path: String,
    pub read_only: bool,
    /// This field and `host_path` are unset until the volume is mounted.
    pub volume: Option<String>,
    pub host_path: Option<String>,
}

/// A binding with `blocking: true`. It is also stored in grants' records.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Blocker {
    pub hook: String,
    /// It is empty if the hook was still loading when the grant was released. It then stands for all the
    /// blocking bindings that the hook turns out to have.
    pub binding: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessView {
    pub pid: i32,
    pub name: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ContainerView {
    pub id: String,
    pub pid: i32,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusView {
    pub version: String,
    pub pid: u32,
    pub started: Timestamp,
    pub root_dir: String,
    pub state_dir: String,
    pub registered_plugins: usize,
    pub resources: usize,
    pub capacity: usize,
    pub allocatable: usize,
    pub grants: usize,
    /// How many requests wait.
    #[serde(default)]
    pub waiting: usize,
    /// Those of the user who has asked.
    #[serde(default)]
    pub limits: Vec<String>,
    #[serde(default)]
    pub cordons: Vec<CordonView>,
    #[serde(default)]
    pub outsiders: Vec<OutsiderView>,
    pub claims: usize,
    pub bound_claims: usize,
    pub hooks: usize,
    /// What the daemon cannot do for the jobs of `nodeplug run`, if anything.
    pub jobs_limitation: Option<String>,
    /// Unset without `--kubeconfig`.
    pub cluster: Option<ClusterView>,
    /// Unset with `--kubeconfig`, or with `--api-address=off`.
    pub api: Option<ApiView>,
    /// The container engines that are installed.
    #[serde(default)]
    pub engines: Vec<EngineView>,
    /// One line for each thing that an operator should look at.
    pub attention: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct EngineView {
    pub name: String,
    /// What its configuration lacks for the runtime and the volume driver.
    pub missing: Vec<MissingLine>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MissingLine {
    pub file: String,
    /// The part of the file that the line belongs in.
    pub section: Option<String>,
    pub line: String,
}

impl StatusView {
    /// Returns `None` if the daemon has no Kubernetes API.
    pub fn node_name(&self) -> Option<&str> {
        let built_in = self.api.as_ref().map(|api| api.node.as_str());
        built_in.or(self.cluster.as_ref().map(|cluster| cluster.node.as_str()))
    }
}
