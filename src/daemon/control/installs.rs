//! Notices the installed plugins that have not registered.

use std::fs;
use std::path::Path;

use serde::Deserialize;

use crate::base::installs::{self, RECORD, current_revision};
use crate::views::{PluginState, PluginView};

/// The part of an install's record that the daemon reads.
#[derive(Deserialize)]
struct Record {
    plugins: Vec<Plugin>,
}

#[derive(Deserialize)]
struct Plugin {
    name: String,
}

/// Returns a line for each install that lacks one of the plugins that it had when it was installed.
pub fn troubles(state_dir: &Path, plugins: &[PluginView]) -> Vec<String> {
    let is_registered = |wanted: &Plugin| {
        plugins.iter().any(|plugin| plugin.name == wanted.name && plugin.state == PluginState::Registered)
    };
    let trouble = |install: String| {
        let bytes = fs::read(current_revision(state_dir, &install).join(RECORD)).ok()?;
        let record: Record = serde_json::from_slice(&bytes).ok()?;
        let absent = record.plugins.iter().find(|plugin| !is_registered(plugin))?;
        Some(format!("install {install}: {} is not registered; see `nodeplug logs {install}`", absent.name))
    };
    installs::names(state_dir).unwrap_or_default().into_iter().filter_map(trouble).collect()
}
