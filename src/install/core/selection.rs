//! Decides which workloads run on this machine, and which of their containers.

use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm};

use super::sidecars::Sidecar;
use super::workload::{Container, Workload};
use super::{FOR_HELM, Planner, UNWANTED};
use crate::base::error::Invalid;
use crate::base::layout::Layout;
use crate::base::text::{clipped, listed};
use crate::kube::Node;

const PLATFORM_LABELS: [&str; 2] = ["kubernetes.io/os", "kubernetes.io/arch"];

pub struct Choice {
    pub workload: Workload,
    /// Whether a plugin in it is expected to register.
    pub registers: bool,
    /// What it takes for kubelet's directory, if that is not the daemon's.
    other_root: Option<PathBuf>,
}

impl Planner<'_> {
    pub(super) fn choose(&mut self, workloads: Vec<Workload>) -> Result<Vec<Choice>, Invalid> {
        // A plugin may reach its directory through a mount of a parent. So do programs that only watch the machine,
        // and so a parent counts only if no workload mounts the directory itself.
        let Layout { registry, device_plugins, .. } = Layout::new(self.root_dir);
        let dirs = [registry, device_plugins];
        let mounts_dir = |it: &Workload| self.mounts(it, |path| dirs.iter().any(|dir| path.starts_with(dir)));
        let mounts_parent = |it: &Workload| {
            it.id.kind == "DaemonSet" && self.mounts(it, |path| self.root_dir.starts_with(path))
        };
        let registers: &dyn Fn(&Workload) -> bool =
            if workloads.iter().any(mounts_dir) { &mounts_dir } else { &mounts_parent };
        let choice = |workload: Workload| {
            let registers = registers(&workload);
            Choice { other_root: other_root(&workload, &dirs).filter(|_| !registers), registers, workload }
        };
        let choices: Vec<_> = workloads.into_iter().map(choice).collect();

        let mut chosen = Vec::new();
        let mut obstacles = Vec::new();
        for choice in choices {
            let id = &choice.workload.id;
            let Some(reason) = self.reason_against_workload(&choice) else {
                chosen.push(choice);
                continue;
            };
            if (choice.registers || choice.other_root.is_some()) && !self.is_unwanted(&id.name) {
                obstacles.push(format!("the {id} is left out, since {reason}"));
            }
            self.leave_out_object(id, &reason);
        }
        let has_plugin = chosen.iter().any(|choice| choice.registers);
        if !has_plugin && !obstacles.is_empty() {
            return Err(Invalid(format!("no plugin would run: {}", clipped(&obstacles.join(". Also, ")))));
        }
        if !has_plugin && !chosen.iter().any(|choice| has_controller(&choice.workload)) {
            return Err(Invalid(format!(
                "no plugin would run: no DaemonSet mounts device-plugins or plugins_registry in {}; give the \
                 vendor's manifest for nodes, with that as kubelet's directory",
                self.root_dir.display()
            )));
        }
        Ok(chosen)
    }

    fn mounts(&self, workload: &Workload, is_wanted: impl Fn(&Path) -> bool) -> bool {
        workload.host_paths().any(|path| is_wanted(self.rerooted(&path.to_string_lossy()).as_ref()))
    }

    fn reason_against_workload(&self, Choice { workload, registers, other_root }: &Choice) -> Option<String> {
        if let Some(root) = other_root {
            return Some(format!(
                "it takes {} for kubelet's directory, and the daemon has {}; put that in the manifests",
                clipped(&root.to_string_lossy()),
                self.root_dir.display()
            ));
        }
        let is_for_nodes = *registers || workload.id.kind == "DaemonSet";
        let does_work = |it: &Container| {
            self.reason_against_container(it).is_none()
                && Sidecar::of(&it.spec) != Some(Sidecar::LivenessProbe)
        };
        let reason = match () {
            () if self.is_unwanted(&workload.id.name) => UNWANTED,
            () if workload.is_for_helm_alone => FOR_HELM,
            () if workload.replicas == Some(0) => "it has no replicas",
            () if !is_for_nodes && !has_controller(workload) => {
                "it is neither a node plugin nor a CSI controller"
            }
            () if !workload.containers.iter().any(does_work) => "each of its containers is left out",
            // This machine is all that there is, so a controller runs here whichever nodes it would prefer.
            () => return reason_against_node(workload, &self.machine.node, is_for_nodes),
        };
        Some(reason.to_owned())
    }

    pub(super) fn reason_against_container(&self, container: &Container) -> Option<&'static str> {
        if self.is_unwanted(&container.spec.name) {
            return Some(UNWANTED);
        }
        Sidecar::of(&container.spec)?.reason_against()
    }
}

/// Returns the directory in which a workload has one of `dirs`, as the manifests for some distributions do.
fn other_root(workload: &Workload, dirs: &[PathBuf]) -> Option<PathBuf> {
    let path =
        workload.host_paths().find(|path| dirs.iter().any(|dir| dir.file_name() == path.file_name()))?;
    path.parent().map(Path::to_owned)
}

fn has_controller(workload: &Workload) -> bool {
    workload.containers.iter().any(|it| Sidecar::of(&it.spec).is_some_and(Sidecar::calls_controller))
}

fn is_about_platform(requirement: &NodeSelectorRequirement) -> bool {
    PLATFORM_LABELS.contains(&requirement.key.trim_start_matches("beta."))
}

/// Returns what this node lacks, of the workload's selector and of the nearest term of its affinity.
pub fn unmet_requirements(workload: &Workload, node: &Node) -> Vec<NodeSelectorRequirement> {
    // A cluster's nodes have these labels under their old names too.
    let mut node = node.clone();
    for key in PLATFORM_LABELS {
        node.labels.extend(node.labels.get(key).cloned().map(|value| (format!("beta.{key}"), value)));
    }
    let selected = workload.spec.node_selector.iter().map(|(key, value)| NodeSelectorRequirement {
        key: key.clone(),
        operator: "In".to_owned(),
        values: Some(vec![value.clone()]),
    });
    let selector = NodeSelectorTerm { match_expressions: Some(selected.collect()), match_fields: None };
    let terms = workload.spec.affinity.node_affinity.required.iter().flat_map(|it| &it.node_selector_terms);
    let unmet_by_term = terms.map(|term| node.unmet(term).cloned().collect::<Vec<_>>());
    let nearest = unmet_by_term.min_by_key(|unmet| (unmet.iter().any(is_about_platform), unmet.len()));
    node.unmet(&selector).cloned().chain(nearest.into_iter().flatten()).collect()
}

fn reason_against_node(workload: &Workload, node: &Node, labels_count: bool) -> Option<String> {
    let unmet = unmet_requirements(workload, node);
    if let Some(platform) = unmet.iter().find(|it| is_about_platform(it)) {
        return Some(format!("it is for other machines, with {}", describe(platform)));
    }
    if unmet.is_empty() || !labels_count {
        return None;
    }
    let label_for = |it: &NodeSelectorRequirement| match it.operator.as_str() {
        "In" => Some(format!("{}={}", it.key, it.values.as_ref()?.first()?)),
        "Exists" => Some(format!("{}=true", it.key)),
        _ => None,
    };
    let advice = match unmet.iter().map(label_for).collect::<Option<Vec<_>>>() {
        Some(labels) => format!("add --node-labels={}", labels.join(",")),
        None => "give --node-labels that meet that".to_owned(),
    };
    Some(format!(
        "it selects nodes with {}; if it is right for this machine, {advice}",
        listed(unmet.iter().map(describe))
    ))
}

fn describe(NodeSelectorRequirement { key, operator, values }: &NodeSelectorRequirement) -> String {
    match (operator.as_str(), values.as_deref().unwrap_or_default()) {
        ("In", [value]) => format!("{key}={value}"),
        ("Exists", _) => format!("the label {key}"),
        ("DoesNotExist", _) => format!("no label {key}"),
        (_, values) => format!("{key} {} ({})", operator.to_lowercase(), listed(values)),
    }
}
