//! Hooks, as real executables.

mod bindings;
mod blocking;
mod commands;
mod contract;
mod faults;
mod finding;
mod metrics;
mod queues;
mod shipped;
mod webhooks;

use serde_json::Value;

use crate::support::on_events;

/// For the events that `Host::signal_hooks` makes.
fn on_signals(rest: &str) -> String {
    on_events("PluginFailed", rest)
}

/// The names in the events of each run, as in `a+b c`.
fn names(runs: &[Vec<Value>]) -> String {
    let name = |context: &Value| context["event"]["name"].as_str().unwrap_or("-").to_owned();
    let runs = runs.iter().map(|run| run.iter().map(name).collect::<Vec<_>>().join("+"));
    runs.collect::<Vec<_>>().join(" ")
}
