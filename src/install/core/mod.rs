//! Turns manifests into a plan. No I/O, clock or channel is used here.
//!
//! Invariant: each object of the manifests, each container and each field of a pod is either used, or is listed as left
//! out with a reason.

mod container;
mod files;
mod manifests;
mod pod;
mod roles;
mod selection;
mod sidecars;
mod spec;
#[cfg(test)]
mod tests;
mod variables;
mod workload;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::plan::{LeftOut, Object, ObjectId, Plan};
use crate::base::error::Invalid;
use crate::base::layout::KUBELET_ROOT;
use crate::kube::Node;
use crate::kube::server::FIXED_NAMESPACES;
use workload::Workload;

pub use manifests::Manifests;

/// The limit on all arguments, variables and files together. References can repeat a small manifest's text many times.
const MAX_PLAN_BYTES: usize = 32 << 20;
const MAX_CONTAINERS: usize = 64;
const APPLIED_KINDS: [&str; 7] =
    ["Namespace", "ConfigMap", "Secret", "CSIDriver", "StorageClass", "VolumeSnapshotClass", "DeviceClass"];

/// Finds a ConfigMap or a Secret that the daemon has already.
pub type StoredObjects<'a> = dyn Fn(&ObjectId) -> Option<Value> + 'a;

/// What a plan depends on, besides the manifests.
pub struct Machine<'a> {
    pub root_dir: PathBuf,
    pub node: Node,
    pub cores: i64,
    pub memory_bytes: i64,
    /// Whether the daemon serves the built-in API.
    pub has_api: bool,
    pub stored: &'a StoredObjects<'a>,
}

/// What the user has asked for.
#[derive(Default)]
pub struct Choices {
    /// The names of the containers and objects to leave out.
    pub without: Vec<String>,
}

struct Planner<'a> {
    manifests: &'a Manifests,
    machine: &'a Machine<'a>,
    choices: &'a Choices,
    /// What takes the place of kubelet's directory.
    root_dir: &'a Path,
    left_out: Vec<LeftOut>,
    missing: BTreeSet<String>,
    /// The accounts, roles and bindings that a pod uses.
    used: BTreeSet<ObjectId>,
    bytes: usize,
}

pub fn plan(manifests: &Manifests, machine: &Machine, choices: &Choices) -> Result<Plan, Invalid> {
    let mut planner = Planner::new(manifests, machine, choices);
    let workloads = manifests.iter().filter(|(id, _)| Workload::is_kind(&id.kind));
    let workloads =
        workloads.map(|(id, content)| Workload::read(id, content)).collect::<Result<Vec<_>, _>>()?;
    planner.check_choices(&workloads)?;
    let chosen = planner.choose(workloads)?;
    if chosen.iter().map(|it| it.workload.containers.len()).sum::<usize>() > MAX_CONTAINERS {
        return Err(Invalid(format!("the manifests have more than {MAX_CONTAINERS} containers; split them")));
    }
    let mut pods = Vec::new();
    for choice in &chosen {
        let pod = planner.pod(choice, &pods);
        pods.push(pod.map_err(|error| Invalid(format!("{}: {error}", choice.workload.id)))?);
    }
    let mut objects = planner.objects();
    if machine.has_api {
        add_namespaces(&mut objects, pods.iter().map(|pod| &pod.workload));
    }
    Ok(Plan { pods, objects, left_out: planner.left_out, missing: planner.missing.into_iter().collect() })
}

impl<'a> Planner<'a> {
    fn new(manifests: &'a Manifests, machine: &'a Machine, choices: &'a Choices) -> Self {
        Self {
            manifests,
            machine,
            choices,
            root_dir: &machine.root_dir,
            left_out: Vec::new(),
            missing: BTreeSet::new(),
            used: BTreeSet::new(),
            bytes: 0,
        }
    }

    /// A misspelt name must not let the thing run that it was to leave out.
    fn check_choices(&self, workloads: &[Workload]) -> Result<(), Invalid> {
        let containers = workloads.iter().flat_map(|workload| &workload.containers).map(|it| &it.spec.name);
        let known: BTreeSet<_> = self.manifests.iter().map(|(id, _)| &id.name).chain(containers).collect();
        match self.choices.without.iter().find(|name| !known.contains(name)) {
            Some(name) => Err(Invalid(format!(
                "--without={name}: no container or object has that name; --dry-run shows the names"
            ))),
            None => Ok(()),
        }
    }

    fn is_unwanted(&self, name: &str) -> bool {
        self.choices.without.iter().any(|unwanted| unwanted == name)
    }

    /// Finds an object of the manifests that is not left out for its name or for being Helm's.
    fn usable(&self, id: &ObjectId) -> Option<&'a Value> {
        self.manifests.get(id).filter(|content| !self.is_unwanted(&id.name) && !is_for_helm_alone(content))
    }

    /// Returns the objects to apply, and notes why each other one is left out.
    fn objects(&mut self) -> Vec<Object> {
        let mut objects = Vec::new();
        for (id, content) in self.manifests.iter().filter(|(id, _)| !Workload::is_kind(&id.kind)) {
            match self.reason_against(id, content) {
                Some(reason) => self.leave_out_object(id, reason),
                None if APPLIED_KINDS.contains(&id.kind.as_str()) => {
                    objects.push(Object { id: id.clone(), content: content.clone() });
                }
                None => {}
            }
        }
        objects
    }

    fn reason_against(&self, id: &ObjectId, content: &Value) -> Option<&'static str> {
        Some(match id.kind.as_str() {
            _ if self.is_unwanted(&id.name) => UNWANTED,
            _ if is_for_helm_alone(content) => FOR_HELM,
            kind if APPLIED_KINDS.contains(&kind) && self.machine.has_api => return None,
            kind if APPLIED_KINDS.contains(&kind) => {
                "the daemon does not serve the built-in API; apply it with kubectl, or with `nodeplug apply`"
            }
            _ if self.used.contains(id) => return None,
            "ServiceAccount" | "Role" | "ClusterRole" | "RoleBinding" | "ClusterRoleBinding" => {
                "no container that runs here uses it"
            }
            "PersistentVolumeClaim" | "PersistentVolume" | "ResourceClaim" | "ResourceClaimTemplate" => {
                "it is not a part of the plugin; apply it with `nodeplug apply`"
            }
            "Pod" | "Job" | "CronJob" => "only DaemonSets, Deployments and StatefulSets are run",
            "CustomResourceDefinition" => {
                "the built-in API has no custom resources, so a plugin that needs them does not work"
            }
            "Service" => "there are no Services, so its name does not resolve",
            _ => "nodeplug has no such kind",
        })
    }

    fn leave_out_object(&mut self, id: &ObjectId, reason: &str) {
        let entry =
            LeftOut { name: id.name.clone(), kind: id.kind.clone(), within: None, reason: reason.to_owned() };
        self.left_out.push(entry);
    }

    fn leave_out_part(&mut self, kind: &str, name: &str, within: &str, reason: &str) {
        let within = Some(within.to_owned());
        self.left_out.push(LeftOut {
            name: name.to_owned(),
            kind: kind.to_owned(),
            within,
            reason: reason.to_owned(),
        });
    }

    fn leave_out_fields(&mut self, fields: &[String], within: &str) {
        for field in fields {
            self.leave_out_part("Field", field, within, spec::reason_against_field(field));
        }
    }

    /// Counts bytes that the plan is about to hold.
    fn count(&mut self, bytes: usize) -> Result<(), Invalid> {
        self.bytes += bytes;
        if self.bytes > MAX_PLAN_BYTES {
            let limit = MAX_PLAN_BYTES >> 20;
            return Err(Invalid(format!(
                "the arguments, variables and files take more than {limit} MiB; make them smaller"
            )));
        }
        Ok(())
    }
}

const UNWANTED: &str = "--without names it";
const FOR_HELM: &str = "it is only for Helm's tests, or for Helm's own uninstall";

fn is_for_helm_alone(content: &Value) -> bool {
    let hooks = content["metadata"]["annotations"]["helm.sh/hook"].as_str();
    hooks.is_some_and(|hooks| !hooks.contains("install") && !hooks.contains("upgrade"))
}

/// Adds the namespaces that the manifests use without defining them, and puts all namespaces first.
fn add_namespaces<'a>(objects: &mut Vec<Object>, workloads: impl Iterator<Item = &'a ObjectId>) {
    let mut lacking: BTreeSet<_> = workloads.map(|id| id.namespace.clone()).collect();
    lacking.extend(objects.iter().map(|object| object.id.namespace.clone()));
    lacking.retain(|name| !name.is_empty() && !FIXED_NAMESPACES.contains(&name.as_str()));
    for object in objects.iter().filter(|object| object.id.kind == "Namespace") {
        lacking.remove(&object.id.name);
    }
    for name in lacking {
        let content = json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name } });
        objects.push(Object { id: ObjectId::new("Namespace", "", &name), content });
    }
    objects.sort_by_key(|object| APPLIED_KINDS.iter().position(|kind| *kind == object.id.kind));
}

impl Planner<'_> {
    /// Replaces kubelet's directory with the daemon's, wherever the text names it.
    fn rerooted(&self, text: &str) -> String {
        let mut pieces = text.split(KUBELET_ROOT);
        let mut result = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let is_longer_name = piece.starts_with(|c: char| c.is_alphanumeric() || "-_.".contains(c));
            let root = if is_longer_name { Path::new(KUBELET_ROOT) } else { self.root_dir };
            result.push_str(&root.to_string_lossy());
            result.push_str(piece);
        }
        result
    }
}
