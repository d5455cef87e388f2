//! The fields of a pod that a plan uses. Any other field is reported, by its absence from these types.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::NodeSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::install::plan::{Propagation, PullPolicy};
use crate::kube::Labels;

/// These fields take one of a few values, and an empty string stands for the default.
const CHOICES: [&str; 4] = ["imagePullPolicy", "mountPropagation", "protocol", "hostIP"];

/// Returns the value, and the paths of the fields that `T` lacks.
pub fn read<T: DeserializeOwned>(value: &Value) -> Result<(T, Vec<String>), Invalid> {
    let mut unused = Vec::new();
    let mut note = |path: serde_ignored::Path| {
        // The path has a question mark for each optional value, and an index for each item.
        let path = path.to_string();
        let names = path.split('.').filter(|name| *name != "?" && name.parse::<usize>().is_err());
        unused.push(clipped(&names.collect::<Vec<_>>().join(".")));
    };
    let parsed = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(value, &mut note))
        .map_err(|error| Invalid(format!("{}; correct that", clipped(&error.to_string()))))?;
    unused.sort();
    unused.dedup();
    Ok((parsed, unused))
}

/// Removes the fields that are null or empty, which Kubernetes treats as absent. Templates leave many of them.
pub fn prune(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(prune),
        Value::Object(fields) => fields.retain(|name, field| {
            prune(field);
            let is_empty_list = field.as_array().is_some_and(Vec::is_empty);
            let is_empty_map = field.as_object().is_some_and(|map| map.is_empty());
            let is_empty_choice = field == "" && CHOICES.contains(&name.as_str());
            !(field.is_null() || is_empty_list || is_empty_map || is_empty_choice)
        }),
        _ => {}
    }
}

pub fn reason_against_field(path: &str) -> &'static str {
    match path.split('.').next().unwrap_or_default() {
        "resources" if path.starts_with("resources.limits") => "only the limits on memory and CPU are kept",
        "tolerations"
        | "affinity"
        | "priorityClassName"
        | "priority"
        | "preemptionPolicy"
        | "schedulerName"
        | "topologySpreadConstraints"
        | "resources" => "it only guides Kubernetes' scheduler",
        "readinessProbe" | "readinessGates" | "enableServiceLinks" | "subdomain" | "serviceName" => {
            "there are no Services"
        }
        "updateStrategy"
        | "strategy"
        | "minReadySeconds"
        | "revisionHistoryLimit"
        | "podManagementPolicy"
        | "progressDeadlineSeconds" => "an upgrade stops the old pod, and then starts the new one",
        "annotations" => "pods are on Podman's default network, and get no other",
        "dnsPolicy" | "dnsConfig" => "containers use this machine's name servers",
        "terminationMessagePath" | "terminationMessagePolicy" => {
            "`nodeplug logs` shows why a container has ended"
        }
        "runtimeClassName" => "Podman's runtime is used, with NVIDIA's driver for an image that asks for it",
        "securityContext" if path.contains("seLinux") => "plugins run without an SELinux label",
        _ => "nodeplug does not know this field, or cannot carry it over",
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Pod {
    pub init_containers: Vec<Value>,
    pub containers: Vec<Value>,
    pub volumes: Vec<Value>,
    pub node_selector: Labels,
    pub affinity: Affinity,
    pub host_network: bool,
    #[serde(rename = "hostPID")]
    pub host_pid: bool,
    #[serde(rename = "hostIPC")]
    pub host_ipc: bool,
    pub share_process_namespace: bool,
    pub hostname: Option<String>,
    pub host_aliases: Vec<HostAlias>,
    pub service_account_name: Option<String>,
    pub service_account: Option<String>,
    pub automount_service_account_token: Option<bool>,
    pub image_pull_secrets: Vec<Reference>,
    pub termination_grace_period_seconds: Option<u32>,
    pub security_context: PodSecurity,
    /// Kubernetes allows only `Always` in these kinds.
    #[serde(rename = "restartPolicy")]
    _restart_policy: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Affinity {
    pub node_affinity: NodeAffinity,
}

#[derive(Default, Deserialize)]
pub struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    pub required: Option<NodeSelector>,
}

#[derive(Deserialize)]
pub struct HostAlias {
    pub ip: std::net::IpAddr,
    #[serde(default)]
    pub hostnames: Vec<String>,
}

/// Names a ConfigMap or a Secret, and perhaps one of its keys.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Reference {
    pub name: String,
    pub key: String,
    pub optional: bool,
}

#[derive(Deserialize)]
pub struct NameAndValue {
    pub name: String,
    #[serde(default)]
    pub value: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSecurity {
    pub run_as_user: Option<u32>,
    pub run_as_group: Option<u32>,
    pub run_as_non_root: Option<bool>,
    pub fs_group: Option<u32>,
    pub supplemental_groups: Vec<u32>,
    pub seccomp_profile: Option<Profile>,
    pub app_armor_profile: Option<Profile>,
    pub sysctls: Vec<NameAndValue>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Profile {
    #[serde(rename = "type")]
    pub kind: ProfileKind,
    #[serde(default)]
    pub localhost_profile: String,
}

#[derive(Deserialize)]
pub enum ProfileKind {
    RuntimeDefault,
    Unconfined,
    Localhost,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub image: String,
    pub image_pull_policy: Option<PullPolicy>,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub working_dir: Option<String>,
    pub env_from: Vec<EnvFrom>,
    pub env: Vec<Variable>,
    pub ports: Vec<Port>,
    pub volume_mounts: Vec<VolumeMount>,
    pub resources: Resources,
    pub security_context: ContainerSecurity,
    pub startup_probe: Option<Probe>,
    pub liveness_probe: Option<Probe>,
    pub lifecycle: Lifecycle,
    pub restart_policy: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EnvFrom {
    pub prefix: String,
    pub config_map_ref: Option<Reference>,
    pub secret_ref: Option<Reference>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Variable {
    pub name: String,
    pub value: String,
    pub value_from: ValueFrom,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ValueFrom {
    pub field_ref: Option<FieldRef>,
    pub resource_field_ref: Option<ResourceFieldRef>,
    pub config_map_key_ref: Option<Reference>,
    pub secret_key_ref: Option<Reference>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FieldRef {
    pub field_path: String,
    #[serde(rename = "apiVersion")]
    _api_version: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ResourceFieldRef {
    pub container_name: Option<String>,
    pub resource: String,
    pub divisor: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub name: String,
    pub container_port: u16,
    pub host_port: u16,
    #[serde(rename = "hostIP")]
    pub host_ip: Option<std::net::IpAddr>,
    pub protocol: Option<Protocol>,
}

#[derive(Clone, Copy, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeMount {
    pub name: String,
    pub mount_path: String,
    pub sub_path: String,
    pub sub_path_expr: String,
    pub read_only: bool,
    pub mount_propagation: Propagation,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub limits: Limits,
}

/// Each is a quantity, as text or as a number.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Limits {
    pub memory: Value,
    pub cpu: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerSecurity {
    pub privileged: bool,
    pub capabilities: Capabilities,
    pub allow_privilege_escalation: Option<bool>,
    pub read_only_root_filesystem: bool,
    pub run_as_user: Option<u32>,
    pub run_as_group: Option<u32>,
    pub run_as_non_root: Option<bool>,
    pub seccomp_profile: Option<Profile>,
    pub app_armor_profile: Option<Profile>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Capabilities {
    pub add: Vec<String>,
    pub drop: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Lifecycle {
    pub post_start: Option<Probe>,
    pub pre_stop: Option<Probe>,
}

/// A probe or a lifecycle hook. A number that is 0 stands for its default.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Probe {
    pub exec: Option<Exec>,
    pub http_get: Option<HttpGet>,
    pub tcp_socket: Option<TcpSocket>,
    pub grpc: Option<Grpc>,
    pub sleep: Option<Sleep>,
    pub initial_delay_seconds: u32,
    pub period_seconds: u32,
    pub timeout_seconds: u32,
    pub failure_threshold: u32,
    /// Kubernetes allows only 1 in these probes.
    #[serde(rename = "successThreshold")]
    _success_threshold: u32,
}

#[derive(Deserialize)]
pub struct Exec {
    pub command: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HttpGet {
    pub scheme: String,
    pub host: Option<String>,
    pub port: IntOrString,
    pub path: String,
    pub http_headers: Vec<NameAndValue>,
}

#[derive(Deserialize)]
pub struct TcpSocket {
    pub host: Option<String>,
    pub port: IntOrString,
}

#[derive(Deserialize)]
pub struct Grpc {
    pub port: u16,
    #[serde(default)]
    pub service: String,
}

#[derive(Deserialize)]
pub struct Sleep {
    pub seconds: u32,
}

/// A volume with no source is an `emptyDir`, as in Kubernetes.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    #[serde(rename = "name")]
    _name: String,
    pub host_path: Option<HostPath>,
    pub empty_dir: EmptyDir,
    pub config_map: Option<Projection>,
    pub secret: Option<Projection>,
    #[serde(rename = "downwardAPI")]
    pub downward_api: Option<Projection>,
    pub projected: Option<Projected>,
}

#[derive(Deserialize)]
pub struct HostPath {
    pub path: String,
    #[serde(default, rename = "type")]
    pub kind: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct EmptyDir {
    pub medium: String,
}

/// The files that a ConfigMap, a Secret or the downward API gives.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Projection {
    #[serde(alias = "secretName")]
    pub name: String,
    pub optional: bool,
    pub items: Vec<Item>,
    pub default_mode: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Item {
    pub key: String,
    pub path: String,
    pub mode: Option<u32>,
    pub field_ref: Option<FieldRef>,
    pub resource_field_ref: Option<ResourceFieldRef>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Projected {
    pub sources: Vec<ProjectedSource>,
    pub default_mode: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ProjectedSource {
    pub config_map: Option<Projection>,
    pub secret: Option<Projection>,
    #[serde(rename = "downwardAPI")]
    pub downward_api: Option<Projection>,
    pub service_account_token: Option<Token>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Token {
    pub path: String,
    pub audience: String,
    /// A token lasts as long as its pod.
    #[serde(rename = "expirationSeconds")]
    _expiration_seconds: u64,
}

/// The labels and annotations of a pod.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}
