//! The daemon's health, and what needs attention.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::{Control, engines, installs, socket_path};
use crate::base::files::full_disk;
use crate::base::layout::USUAL_RUN_DIR;
use crate::base::linux::mount_table::MountTable;
use crate::base::text::nearest;
use crate::base::threads::NoAnswer;
use crate::dra::no_driver;
use crate::grants::Limits;
use crate::kube::Cluster;
use crate::kube::server::Server;
use crate::plugins::devices::no_plugin;
use crate::plugins::dra::Dra;
use crate::plugins::instances::Protocol;
use crate::storage::objects::Kind;
use crate::telemetry::metrics::SlowCall;
use crate::views::{ClusterView, GrantState, GrantView, PluginState, PluginView, ResourceView, StatusView};
use crate::volume_driver::VolumeDriver;
use crate::workloads::jobs;

impl Control {
    /// `uid` is the user who asks.
    pub(super) fn status(&self, uid: u32) -> Result<StatusView, NoAnswer> {
        let survey = self.manager.survey()?;
        let plugins = self.plugins(survey.ignored)?;
        self.grants.look_for_outsiders(None);
        let withheld = self.grants.withheld()?;
        let outsiders: Vec<_> = withheld.outsiders().iter().map(|outsider| outsider.view.clone()).collect();
        let resources = self.supplies()?;
        let cluster = self.cluster_view()?;
        let api = self.cluster.as_ref().and_then(Cluster::built_in).map(Server::view).transpose()?;
        let grants = self.grants.list(None)?;
        let storage = self.storage.binder.summary()?;
        let hooks = self.hooks.report()?;
        let claims = |phase| storage.phases[&(Kind::Claim, phase)];

        let mut attention = survey.problems;
        attention.extend(self.own_problems().chain(self.flag_report()?.problems));
        let dirs = [&self.state_dir, &self.cdi_dir, &self.layout.root];
        attention.extend(dirs.into_iter().filter_map(|dir| full_disk(dir)));
        attention.extend(disks_of_volumes(&grants).iter().filter_map(|disk| full_disk(disk)));
        attention.extend(self.recorder.slow_calls()?.iter().map(|call| describe_slow_call(call, &plugins)));
        attention.extend(self.storage.volumes.problems()?);
        attention.extend(self.volume_driver.iter().flat_map(VolumeDriver::problems));
        // Engines run the runtime with no flags, so no other daemon is theirs.
        let serves_engines = self.socket == socket_path(USUAL_RUN_DIR.as_ref());
        let engines =
            if serves_engines { engines::views(self.volume_driver_socket.as_deref()) } else { Vec::new() };
        let jobs_limitation = jobs::limitation();
        let has_job = grants.iter().any(|grant| grant.pid.is_some() || !grant.lingering.is_empty());
        attention.extend(
            jobs_limitation.iter().filter(|_| has_job).map(|limitation| format!("jobs: {limitation}")),
        );
        let troubles = cluster.iter().flat_map(|cluster| cluster.error.iter().chain(&cluster.problems));
        attention.extend(troubles.map(|trouble| format!("cluster: {trouble}")));
        attention.extend(api.iter().flat_map(|api| &api.problems).map(|problem| format!("API: {problem}")));
        attention.extend(self.claims.report()?.problems);
        attention.extend(installs::troubles(&self.state_dir, &plugins));
        attention.extend(resources.iter().filter_map(resource_trouble));
        attention.extend(outsiders.iter().map(|outsider| {
            format!("{outsider}; end it, or restart the daemon with --ignore-process={}", outsider.name)
        }));
        attention.extend(limit_troubles(&self.grants.limits()?, &resources, |name| self.is_class(name)));
        attention.extend(self.history.problem());
        attention.extend(plugins.iter().filter_map(plugin_trouble));
        attention.extend(
            grants
                .iter()
                .filter_map(|grant| Some(format!("grant {}: {}", grant.name, grant.error.as_ref()?))),
        );
        attention.extend(storage.problems.iter().map(|(object, problem)| format!("{object}: {problem}")));
        attention.extend(hooks.problems);
        attention.extend(hooks.hooks.iter().flat_map(|hook| {
            hook.error.iter().chain(&hook.warning).map(|problem| format!("hook {}: {problem}", hook.name))
        }));
        Ok(StatusView {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            started: self.started,
            root_dir: self.layout.root.display().to_string(),
            state_dir: self.state_dir.display().to_string(),
            registered_plugins: plugins
                .iter()
                .filter(|plugin| plugin.state == PluginState::Registered)
                .count(),
            resources: resources.len(),
            capacity: resources.iter().map(|resource| resource.capacity).sum(),
            allocatable: resources.iter().map(|resource| resource.allocatable).sum(),
            grants: grants.iter().filter(|grant| grant.state != GrantState::Waiting).count(),
            waiting: grants.iter().filter(|grant| grant.state == GrantState::Waiting).count(),
            limits: self.grants.describe_limits(uid)?,
            cordons: withheld.cordons().cloned().collect(),
            outsiders,
            claims: claims("Pending") + claims("Bound"),
            bound_claims: claims("Bound"),
            hooks: hooks.hooks.len(),
            jobs_limitation,
            cluster,
            api,
            engines,
            attention,
        })
    }

    fn is_class(&self, name: &str) -> bool {
        self.claims.describe(Some(name)).is_ok_and(|views| !views.is_empty())
    }

    /// Returns `None` unless the daemon has `--kubeconfig`.
    pub(super) fn cluster_view(&self) -> Result<Option<ClusterView>, NoAnswer> {
        self.cluster.as_ref().map_or(Ok(None), Cluster::view)
    }
}

/// The mount points of the volumes that grants may write to. Only local file systems are listed, since a look at
/// any other could hang on a dead server.
fn disks_of_volumes(grants: &[GrantView]) -> BTreeSet<PathBuf> {
    const LOCAL: [&str; 8] = ["btrfs", "ext2", "ext3", "ext4", "f2fs", "tmpfs", "xfs", "zfs"];
    let volumes = grants.iter().flat_map(|grant| &grant.volumes).filter(|volume| !volume.read_only);
    let mut paths = volumes.filter_map(|volume| volume.host_path.as_ref()).peekable();
    let Some(table) = paths.peek().and_then(|_| MountTable::read().ok()) else { return BTreeSet::new() };
    let mounts = paths.filter_map(|path| table.holding(path.as_ref()));
    mounts
        .filter(|mount| LOCAL.contains(&mount.file_system.as_str()))
        .map(|mount| mount.point.clone())
        .collect()
}

/// A limit with a mistyped name would limit nothing.
fn limit_troubles(
    limits: &Limits,
    resources: &[ResourceView],
    is_class: impl Fn(&str) -> bool,
) -> Vec<String> {
    let names = || resources.iter().map(|resource| &resource.name);
    let unknown =
        limits.device_names().into_iter().filter(|name| names().all(|it| it != *name) && !is_class(name));
    let describe = |name: &String| match nearest(name, names()) {
        Some(other) => {
            format!("a --limit is for {name}, which this machine does not have; did you mean {other}?")
        }
        None => format!(
            "a --limit is for {name}, which this machine does not have; start its plugin, or correct the name"
        ),
    };
    unknown.map(describe).chain(limits.unknown_names()).collect()
}

fn resource_trouble(resource: &ResourceView) -> Option<String> {
    let ResourceView { name, capacity, allocatable, .. } = resource;
    match capacity - allocatable {
        _ if !resource.active && resource.plugin_type == Dra::TYPE => Some(no_driver(name)),
        _ if !resource.active => Some(no_plugin(name)),
        0 => None,
        count => {
            let state = if resource.plugin_type == Dra::TYPE { "unhealthy or tainted" } else { "unhealthy" };
            Some(format!(
                "{name} has {count} of {capacity} devices {state}; see `nodeplug get devices {name}`"
            ))
        }
    }
}

fn plugin_trouble(plugin: &PluginView) -> Option<String> {
    let who = if plugin.name.is_empty() { &plugin.socket } else { &plugin.name };
    Some(format!("{who} ({:?}): {}", plugin.state, plugin.error.as_ref()?))
}

fn describe_slow_call(SlowCall { method, socket, began }: &SlowCall, plugins: &[PluginView]) -> String {
    let socket = socket.display().to_string();
    let plugin = plugins.iter().find(|plugin| plugin.endpoint == socket && !plugin.name.is_empty());
    let who = plugin.map_or(&socket, |plugin| &plugin.name);
    format!("{who} has not answered {method} for {} s; check its log", began.elapsed().as_secs())
}
