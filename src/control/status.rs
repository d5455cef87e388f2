//! The daemon's health, and what needs attention.

use super::Control;
use crate::devices::{Resource, no_plugin};
use crate::objects::Kind;
use crate::threads::NoAnswer;
use crate::views::{GrantState, PluginState, PluginView, StatusView};

impl Control {
    pub(super) fn status(&self) -> Result<StatusView, NoAnswer> {
        let survey = self.manager.survey()?;
        let plugins = self.plugins(survey.ignored)?;
        let resources = self.devices.resources()?;
        let grants = self.grants.list(None)?;
        let storage = self.storage.binder.summary()?;
        let hooks = self.hooks.report()?;
        let claims = |phase| storage.phases[&(Kind::Claim, phase)];

        let mut attention = survey.problems;
        attention.extend(self.own_problems().chain(self.flag_report()?.problems));
        attention.extend(resources.iter().filter_map(resource_trouble));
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
            registered_plugins: plugins
                .iter()
                .filter(|plugin| plugin.state == PluginState::Registered)
                .count(),
            resources: resources.len(),
            capacity: resources.iter().map(Resource::capacity).sum(),
            allocatable: resources.iter().map(Resource::allocatable).sum(),
            grants: grants.iter().filter(|grant| grant.state != GrantState::Waiting).count(),
            claims: claims("Pending") + claims("Bound"),
            bound_claims: claims("Bound"),
            hooks: hooks.hooks.len(),
            attention,
        })
    }
}

fn resource_trouble(resource: &Resource) -> Option<String> {
    let (name, capacity) = (&resource.name, resource.capacity());
    let unhealthy = capacity - resource.allocatable();
    if resource.is_active() {
        (unhealthy > 0).then(|| {
            format!(
                "{name} has {unhealthy} of {capacity} devices unhealthy; see `nodeplug get devices {name}`"
            )
        })
    } else {
        Some(no_plugin(name))
    }
}

fn plugin_trouble(plugin: &PluginView) -> Option<String> {
    let who = if plugin.name.is_empty() { &plugin.socket } else { &plugin.name };
    Some(format!("{who} ({:?}): {}", plugin.state, plugin.error.as_ref()?))
}
