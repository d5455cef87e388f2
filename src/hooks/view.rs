//! A hook's file and configuration, as clients see them.

use super::config::{Binding, Config, Trigger, Version};
use super::discovery::HookFile;
use crate::views::{BindingView, HookView};

/// The view says nothing about the hook's state or its runs.
pub fn describe(file: &HookFile, config: Option<&Config>) -> HookView {
    HookView {
        name: file.name.clone(),
        path: file.path.display().to_string(),
        config_version: config
            .map(|config| if config.version == Version::V0 { "v0" } else { "v1" }.to_owned()),
        bindings: config.iter().flat_map(|config| &config.bindings).map(|it| describe_binding(it)).collect(),
        ..HookView::default()
    }
}

fn describe_binding(binding: &Binding) -> BindingView {
    let mut view = BindingView {
        name: binding.name.clone(),
        binding_type: binding.kind().to_owned(),
        queue: binding.queue.clone(),
        allow_failure: binding.allow_failure,
        blocking: binding.is_blocking(),
        jq_filter: binding.filter().map(String::from),
        group: binding.group.clone(),
        ..BindingView::default()
    };
    match &binding.trigger {
        Trigger::Startup { order } => view.order = Some(*order),
        Trigger::Schedule { crontab, .. } => view.crontab = Some(crontab.clone()),
        Trigger::Events { types, .. } => view.events.clone_from(types),
        Trigger::Watch(watched) => {
            view.kind = Some(watched.kind.clone());
            view.events = watched.events.iter().map(|event| format!("{event:?}")).collect();
        }
        Trigger::Conversion(conversion) => view.crd_name = Some(conversion.crd.clone()),
        Trigger::Admission(_) => {}
    }
    view
}
