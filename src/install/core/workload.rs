//! A DaemonSet, a Deployment or a StatefulSet, as its manifest has it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{is_for_helm_alone, spec};
use crate::base::error::Invalid;
use crate::base::text::{check_dns_label, clipped};
use crate::install::plan::{ObjectId, PathInVolume, Role};
use crate::kube::check_object_name;
use crate::kube::json::text;

/// The limit on each list in a pod, such as its volumes or one container's variables.
const MAX_ITEMS: usize = 1000;
/// By this annotation, a pod asks Multus for more networks.
const NETWORKS: &str = "k8s.v1.cni.cncf.io/networks";

pub struct Workload {
    pub id: ObjectId,
    pub is_for_helm_alone: bool,
    pub updates_on_delete: bool,
    pub replicas: Option<u64>,
    pub metadata: spec::Metadata,
    pub spec: spec::Pod,
    pub unused_fields: Vec<String>,
    /// Init containers come first.
    pub containers: Vec<Container>,
    /// Each is read only if a container that runs mounts it.
    pub volumes: BTreeMap<String, Value>,
}

pub struct Container {
    pub spec: spec::Container,
    pub role: Role,
    /// Its limits and requests, for the downward API.
    pub resources: Value,
    pub unused_fields: Vec<String>,
}

impl Workload {
    pub fn is_kind(kind: &str) -> bool {
        matches!(kind, "DaemonSet" | "Deployment" | "StatefulSet")
    }

    pub fn read(id: &ObjectId, content: &Value) -> Result<Self, Invalid> {
        Self::parse(id, content).map_err(|error| Invalid(format!("{id}: {error}")))
    }

    fn parse(id: &ObjectId, content: &Value) -> Result<Self, Invalid> {
        check_object_name(&id.name)?;
        let mut outer = content["spec"].clone();
        spec::prune(&mut outer);
        let template = &outer["template"];
        if has_long_list(template) {
            return Err(Invalid(format!("a list in its pod has more than {MAX_ITEMS} items; shorten it")));
        }
        if template["spec"]["containers"].is_null() {
            return Err(Invalid("it has no spec.template.spec.containers; check the indentation".into()));
        }
        let (spec, mut unused_fields): (spec::Pod, _) = spec::read(&template["spec"])?;
        let updates_on_delete = outer["updateStrategy"]["type"] == "OnDelete";
        let is_used = |field: &str| {
            matches!(field, "template" | "selector" | "replicas")
                || field == "updateStrategy" && updates_on_delete
        };
        let outer_fields = outer.as_object().into_iter().flat_map(|fields| fields.keys());
        unused_fields.extend(outer_fields.filter(|field| !is_used(field)).map(|field| clipped(field)));
        if !template["metadata"]["annotations"][NETWORKS].is_null() {
            unused_fields.push(format!("annotations.{NETWORKS}"));
        }
        let metadata = template.get("metadata").map(spec::read).transpose()?.map(|(metadata, _)| metadata);
        let init = spec.init_containers.iter().map(|content| Container::read(content, true));
        let main = spec.containers.iter().map(|content| Container::read(content, false));
        let containers = init.chain(main).collect::<Result<Vec<_>, _>>()?;
        let mut names = BTreeSet::new();
        if let Some(repeated) = containers.iter().map(|it| &it.spec.name).find(|name| !names.insert(*name)) {
            return Err(Invalid(format!("two containers have the name {repeated}; rename one")));
        }
        Ok(Self {
            id: id.clone(),
            is_for_helm_alone: is_for_helm_alone(content),
            updates_on_delete,
            replicas: content["spec"]["replicas"].as_u64(),
            metadata: metadata.unwrap_or_default(),
            volumes: spec.volumes.iter().map(|it| (text(&it["name"]).to_owned(), it.clone())).collect(),
            spec,
            unused_fields,
            containers,
        })
    }

    pub fn account_name(&self) -> &str {
        let names = [&self.spec.service_account_name, &self.spec.service_account];
        names.into_iter().flatten().find(|name| !name.is_empty()).map_or("default", String::as_str)
    }

    /// The paths of the host that the containers mount.
    pub fn host_paths(&self) -> impl Iterator<Item = PathBuf> {
        let mounts = self.containers.iter().flat_map(|container| &container.spec.volume_mounts);
        mounts.filter(|mount| !mount.read_only).filter_map(|mount| {
            let path = self.volumes.get(&mount.name)?["hostPath"]["path"].as_str()?;
            Some(Path::new(path).join(&mount.sub_path))
        })
    }
}

impl Container {
    fn read(content: &Value, is_init: bool) -> Result<Self, Invalid> {
        let name = clipped(text(&content["name"]));
        let within = |error| Invalid(format!("container {name}: {error}"));
        check_dns_label("container name", &name)?;
        let (spec, unused_fields): (spec::Container, _) = spec::read(content).map_err(within)?;
        let role = match (is_init, spec.restart_policy.as_deref()) {
            (true, Some("Always")) => Role::Sidecar,
            (true, _) => Role::Init,
            (false, _) => Role::Main,
        };
        Ok(Self { spec, role, resources: content["resources"].clone(), unused_fields })
    }

    /// Finds the volume behind a path in the container.
    pub fn locate(&self, path: &Path) -> Option<PathInVolume> {
        let mounts = self.spec.volume_mounts.iter().filter(|mount| path.starts_with(&mount.mount_path));
        let mount = mounts.max_by_key(|mount| Path::new(&mount.mount_path).components().count())?;
        let rest = path.strip_prefix(&mount.mount_path).ok()?;
        Some(PathInVolume { volume: mount.name.clone(), path: Path::new(&mount.sub_path).join(rest) })
    }
}

fn has_long_list(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.len() > MAX_ITEMS || items.iter().any(has_long_list),
        Value::Object(fields) => fields.values().any(has_long_list),
        _ => false,
    }
}
