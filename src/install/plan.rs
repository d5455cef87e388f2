//! What an install runs and applies. A plan is stored as JSON, so a new field needs a default.
//!
//! Most of these types have no `Debug`, since they may hold secrets.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::text::Text;
use crate::base::error::Invalid;
use crate::base::text::listed;
use crate::kube::server::Account;

#[derive(Default, Serialize, Deserialize)]
pub struct Plan {
    pub pods: Vec<Pod>,
    pub objects: Vec<Object>,
    #[serde(skip)]
    pub left_out: Vec<LeftOut>,
    /// The ConfigMaps and Secrets, and their keys, that the pods need and that are not to be had.
    #[serde(skip)]
    pub missing: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ObjectId {
    pub kind: String,
    /// Empty for the kinds that have none.
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Object {
    pub id: ObjectId,
    pub content: Value,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LeftOut {
    pub name: String,
    /// `Container`, `Field`, or the kind of an object.
    pub kind: String,
    /// The pod or the container that it is a part of.
    #[serde(rename = "in", skip_serializing_if = "Option::is_none")]
    pub within: Option<String>,
    pub reason: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pod {
    /// A DNS label, which no other pod of the plan has.
    pub name: String,
    pub workload: ObjectId,
    /// Whether a plugin in it is expected to register.
    pub registers: bool,
    /// Whether an upgrade leaves it running while the install is in use, as a pod that holds FUSE mounts asks.
    pub restarts_only_when_idle: bool,
    /// The socket of its CSI controller, if that is not also a node plugin's.
    pub controller: Option<PathInVolume>,
    pub hostname: String,
    pub host_network: bool,
    pub host_pid: bool,
    pub host_ipc: bool,
    pub shares_processes: bool,
    /// In the syntax of Podman's `--publish`.
    pub published_ports: Vec<String>,
    /// Each as `NAME=VALUE`.
    pub sysctls: Vec<String>,
    /// Each as `NAME:ADDRESS`.
    pub host_aliases: Vec<String>,
    pub grace_seconds: u32,
    pub fs_group: Option<u32>,
    pub groups: Vec<u32>,
    /// Unset if no container gets a token.
    pub account: Option<Account>,
    /// The `auths` of a registry's credentials file.
    pub pull_credentials: Map<String, Value>,
    pub volumes: BTreeMap<String, Source>,
    /// In the order in which they start.
    pub containers: Vec<Container>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PathInVolume {
    pub volume: String,
    pub path: PathBuf,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Source {
    /// `kind` is the `type` of the manifest's `hostPath`.
    HostPath {
        path: PathBuf,
        kind: String,
    },
    EmptyDir {
        in_memory: bool,
    },
    Files(Vec<File>),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub path: PathBuf,
    pub mode: u32,
    pub content: Content,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Content {
    Text(Text),
    Bytes { base64: String, is_secret: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Role {
    /// It runs to its end before the next container starts.
    Init,
    /// An init container that keeps running.
    Sidecar,
    Main,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub role: Role,
    /// As the manifest writes it.
    pub image: String,
    pub pull_policy: PullPolicy,
    /// Whether the first of `arguments` replaces the image's entrypoint.
    pub names_program: bool,
    pub arguments: Vec<Text>,
    pub env: BTreeMap<String, Text>,
    pub working_dir: Option<PathBuf>,
    pub mounts: Vec<Mount>,
    pub security: Security,
    pub memory_bytes: Option<i64>,
    pub millicores: Option<u64>,
    pub startup_probe: Option<Probe>,
    pub liveness_probe: Option<Probe>,
    pub post_start: Option<Action>,
    pub pre_stop: Option<Action>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub volume: String,
    pub sub_path: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
    pub propagation: Propagation,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Propagation {
    #[default]
    None,
    HostToContainer,
    Bidirectional,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Security {
    pub privileged: bool,
    pub added_capabilities: Vec<String>,
    pub dropped_capabilities: Vec<String>,
    pub no_new_privileges: bool,
    pub read_only_root: bool,
    pub user: Option<u32>,
    pub group: Option<u32>,
    pub must_not_be_root: bool,
    /// The profile, for Podman's `seccomp=` and `apparmor=`. If it is unset, Podman's own holds.
    pub seccomp: Option<String>,
    pub app_armor: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Probe {
    pub action: Action,
    pub delay_seconds: u32,
    pub period_seconds: u32,
    pub timeout_seconds: u32,
    /// How many failures in a row end the container.
    pub failures: u32,
}

/// What a probe or a lifecycle hook does. Without a `host`, it goes to the pod's address.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Action {
    Exec(Vec<Text>),
    Http { uses_tls: bool, host: Option<String>, port: u16, path: String, headers: Vec<(String, String)> },
    Tcp { host: Option<String>, port: u16 },
    Grpc { port: u16, service: String },
    Sleep { seconds: u32 },
}

impl fmt::Display for ObjectId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => write!(out, "{} {}", self.kind, self.name),
            namespace => write!(out, "{} {namespace}/{}", self.kind, self.name),
        }
    }
}

impl Plan {
    pub fn has_object(&self, id: &ObjectId) -> bool {
        self.objects.iter().any(|object| object.id == *id)
    }

    pub fn require_complete(&self) -> Result<(), Invalid> {
        if self.missing.is_empty() {
            return Ok(());
        }
        Err(Invalid(format!(
            "the manifests need {}; write what the vendor's instructions ask for in a file, and add that with -f",
            listed(&self.missing)
        )))
    }
}

impl Pod {
    /// The containers that keep running, each of which has a unit.
    pub fn lasting_containers(&self) -> impl Iterator<Item = &Container> {
        self.containers.iter().filter(|container| container.role != Role::Init)
    }
}

impl Container {
    pub fn is_init(&self) -> bool {
        self.role != Role::Main
    }
}

impl Source {
    /// Whether its content must stay off the disk.
    pub fn is_in_memory(&self) -> bool {
        let is_secret = |file: &File| match &file.content {
            Content::Text(text) => text.has_secret(),
            Content::Bytes { is_secret, .. } => *is_secret,
        };
        match self {
            Self::HostPath { .. } => false,
            Self::EmptyDir { in_memory } => *in_memory,
            Self::Files(files) => files.iter().any(is_secret),
        }
    }
}

impl Propagation {
    /// As `mount` names it.
    pub fn option(self) -> &'static str {
        match self {
            Self::None => "rprivate",
            Self::HostToContainer => "rslave",
            Self::Bidirectional => "rshared",
        }
    }
}
