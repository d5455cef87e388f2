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
    /// The tasks that wait.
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
    /// Its key in the configuration.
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
    /// What a `kubernetes` binding watches, and how many of them it has.
    pub kind: Option<String>,
    pub objects: Option<usize>,
    pub crd_name: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Dropped {
    pub tasks: u64,
    /// Of its output.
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
    /// That of its first context.
    pub binding: String,
    pub queue: String,
    pub contexts: usize,
    pub started: Timestamp,
    pub seconds: f64,
    pub result: RunResult,
    pub error: Option<String>,
    /// These are unset if it could not be started.
    pub user_cpu_seconds: Option<f64>,
    pub system_cpu_seconds: Option<f64>,
    pub max_rss_bytes: Option<u64>,
}
