//! A plan and a finished install, as users see them. Their JSON is a promise: add fields, and never change or drop one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Serialize;

use super::installer::Outcome;
use super::plan::{Container, LeftOut, Mount, ObjectId, Plan, Pod, Propagation, Source};
use super::record::Revision;
use super::text::{Fact, Facts};
use crate::kube::server::{Account, Rule};
use crate::plugins::csi::Csi;
use crate::plugins::instances::Protocol;
use crate::views::ResourceView;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PlanView<'a> {
    pub pods: Vec<PodView<'a>>,
    pub containers: Vec<ContainerView<'a>>,
    pub objects: Vec<&'a ObjectId>,
    pub left_out: &'a [LeftOut],
    pub missing: &'a [String],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodView<'a> {
    pub name: &'a str,
    pub workload: &'a ObjectId,
    pub is_controller: bool,
    pub service_account: Option<&'a Account>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerView<'a> {
    pub name: &'a str,
    pub pod: &'a str,
    pub init: bool,
    pub image: &'a str,
    /// If it is set, `command` has only the arguments that follow the image's own program.
    pub uses_image_entrypoint: bool,
    pub command: Vec<String>,
    pub env: BTreeMap<&'a str, String>,
    /// What it may do beyond an ordinary container.
    pub privileges: Vec<String>,
    pub host_paths: Vec<HostPathView>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HostPathView {
    pub host_path: String,
    pub mount_path: String,
    pub read_only: bool,
    pub mount_propagation: Propagation,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Installed {
    pub name: String,
    pub outcome: Outcome,
    pub revision: u64,
    pub offers: Vec<Offer>,
    /// The classes of the manifests.
    pub storage_classes: Vec<String>,
    pub device_classes: Vec<String>,
}

/// A resource or a driver.
#[derive(Serialize)]
pub struct Offer {
    pub name: String,
    #[serde(rename = "type")]
    pub plugin_type: String,
    /// How many are healthy. It is unset for a CSI driver.
    pub devices: Option<usize>,
}

impl Installed {
    pub(super) fn new(name: &str, outcome: Outcome, revision: &Revision, resources: &[ResourceView]) -> Self {
        let of_plugins = revision.plugins.iter().map(|plugin| (&plugin.name, plugin.plugin_type.as_str()));
        let of_controllers = revision.controllers.keys().map(|driver| (driver, Csi::TYPE));
        let offers = of_plugins.chain(of_controllers).collect::<BTreeSet<_>>().into_iter().map(
            |(name, plugin_type)| {
                let resource = resources.iter().find(|it| it.name == *name && it.plugin_type == plugin_type);
                let devices = (plugin_type != Csi::TYPE).then(|| resource.map_or(0, |it| it.allocatable));
                Offer { name: name.clone(), plugin_type: plugin_type.to_owned(), devices }
            },
        );
        let names_of = |kind: &str| {
            let ids = revision.plan.objects.iter().map(|object| &object.id);
            ids.filter(|id| id.kind == kind).map(|id| id.name.clone()).collect()
        };
        Self {
            name: name.to_owned(),
            outcome,
            revision: revision.number,
            offers: offers.collect(),
            storage_classes: names_of("StorageClass"),
            device_classes: names_of("DeviceClass"),
        }
    }
}

impl<'a> PlanView<'a> {
    pub fn of(plan: &'a Plan, node_name: &str) -> Self {
        let facts = Facts::from([(Fact::NodeName, node_name.to_owned())]);
        let pod_view = |pod: &'a Pod| PodView {
            name: &pod.name,
            workload: &pod.workload,
            is_controller: pod.controller.is_some(),
            service_account: pod.account.as_ref(),
        };
        let containers =
            plan.pods.iter().flat_map(|pod| pod.containers.iter().map(move |container| (pod, container)));
        Self {
            pods: plan.pods.iter().map(pod_view).collect(),
            containers: containers
                .map(|(pod, container)| ContainerView::of(pod, container, &facts))
                .collect(),
            objects: plan.objects.iter().map(|object| &object.id).collect(),
            left_out: &plan.left_out,
            missing: &plan.missing,
        }
    }
}

impl<'a> ContainerView<'a> {
    fn of(pod: &'a Pod, container: &'a Container, facts: &Facts) -> Self {
        let host_path = |mount: &Mount| {
            let Source::HostPath { path, .. } = pod.volumes.get(&mount.volume)? else { return None };
            Some(HostPathView {
                host_path: path.iter().chain(&mount.sub_path).collect::<PathBuf>().display().to_string(),
                mount_path: mount.target.display().to_string(),
                read_only: mount.read_only,
                mount_propagation: mount.propagation,
            })
        };
        Self {
            name: &container.name,
            pod: &pod.name,
            init: container.is_init(),
            image: &container.image,
            uses_image_entrypoint: !container.names_program,
            command: container.arguments.iter().map(|argument| argument.shown(facts)).collect(),
            env: container.env.iter().map(|(name, value)| (name.as_str(), value.shown(facts))).collect(),
            privileges: privileges(pod, container),
            host_paths: container.mounts.iter().filter_map(host_path).collect(),
        }
    }
}

fn privileges(pod: &Pod, container: &Container) -> Vec<String> {
    let security = &container.security;
    let switches = [
        ("privileged", security.privileged),
        ("hostNetwork", pod.host_network),
        ("hostPID", pod.host_pid),
        ("hostIPC", pod.host_ipc),
    ];
    let mut privileges: Vec<_> =
        switches.into_iter().filter(|(_, is_on)| *is_on).map(|(name, _)| name.to_owned()).collect();
    privileges.extend(security.added_capabilities.iter().map(|name| format!("CAP_{name}")));
    privileges.extend(pod.published_ports.iter().map(|port| format!("hostPort {port}")));
    privileges.extend(pod.sysctls.iter().map(|setting| format!("sysctl {setting}")));
    privileges
}

/// Such as `get, list: secrets in kube-system`. It returns `None` for a rule that is about no object.
pub fn describe_rule(rule: &Rule) -> Option<String> {
    let mut text = format!("{}: {}", rule.verbs.join(", "), rule.resources.join(", "));
    if !rule.resource_names.is_empty() {
        text += &format!(" named {}", rule.resource_names.join(", "));
    }
    if let Some(namespace) = &rule.namespace {
        text += &format!(" in {namespace}");
    }
    (!rule.resources.is_empty()).then_some(text)
}
