//! Hooks, their bindings and their runs.

use serde::{Deserialize, Serialize};

use crate::base::timestamp::Timestamp;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum HookState {
    /// It has not answered `--config` yet.
    #[default]
    Loading,
    Ready,
    Running,
    /// Its watches or webhooks are not in place.
    Waiting,
    /// The latest run for one of its bindings failed, or its filter fails on an object.
    Failing,
    /// It is refused, or gave no valid configuration.
    Broken,
    /// It needs an API server, or to be called by one.
    Inactive,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HookView {
    pub name: String,
    pub path: String,
    pub state: HookState,
    pub config_version: Option<String>,
    pub bindings: Vec<BindingView>,
    /// How many tasks are waiting.
    pub queued: usize,
    pub dropped: Dropped,
    pub running_since: Option<Timestamp>,
    pub last_run: Option<RunView>,
    /// The next scheduled time or retry.
    pub next_run: Option<Timestamp>,
    pub error: Option<String>,
    /// Why something was dropped lately.
    pub warning: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BindingView {
    pub name: String,
    /// The binding's key in the hook's configuration.
    #[serde(rename = "type")]
    pub binding_type: String,
    pub queue: String,
    pub allow_failure: bool,
    pub blocking: bool,
    pub order: Option<i64>,
    pub crontab: Option<String>,
    pub group: Option<String>,
    pub next_run: Option<Timestamp>,
    pub events: Vec<String>,
    pub jq_filter: Option<String>,
    /// The kind of object that a `kubernetes` binding watches.
    pub kind: Option<String>,
    /// How many such objects the binding has.
    pub objects: Option<usize>,
    pub crd_name: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Dropped {
    pub tasks: u64,
    /// Lines of the hook's output.
    pub lines: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunResult {
    Succeeded,
    Failed,
    AllowedToFail,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunView {
    /// The binding of the run's first context.
    pub binding: String,
    pub queue: String,
    pub contexts: usize,
    pub started: Timestamp,
    pub seconds: f64,
    pub result: RunResult,
    pub error: Option<String>,
    /// This field and the next two are unset if the hook could not be started.
    pub user_cpu_seconds: Option<f64>,
    pub system_cpu_seconds: Option<f64>,
    pub max_rss_bytes: Option<u64>,
}
