//! The flags about hooks. The comments on them are the help text.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{ArgAction, Args, ValueEnum, value_parser};
use glob::Pattern;

use super::cluster::ApiServer;
use super::values::{absolute_path, boolean, duration, duration_or_zero, hook_variable, log_key};
use super::{DIR, RUN_DIR_VARIABLE, RunDir};
use crate::hooks::{self, Environment, Means, Policy, Runner, WebhookConfig};

/// The rest of our environment may hold secrets, and systemd's means of speaking for the service.
const INHERITED: [&str; 9] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_*", "TZ", "TZDIR", "TMPDIR"];

#[derive(Clone)]
pub enum Variable {
    Inherited(Pattern),
    Set(String, String),
}

#[derive(Args)]
pub struct Running {
    /// The directory of the hooks
    #[arg(long, value_name = DIR, default_value = "/etc/nodeplug/hooks", value_parser = absolute_path())]
    pub hooks_dir: PathBuf,
    /// How long a hook may run, unless its settings have an executionTimeout
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = duration)]
    hook_timeout: Duration,
    /// Set a variable for hooks, or with no value pass on those that match a name such as AWS_*; repeat it for more
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = hook_variable)]
    hook_env: Vec<Variable>,
    /// Keep the files of each run of a hook, and say where
    #[arg(long, value_name = "BOOL", default_value = "false", default_missing_value = "true")]
    #[arg(action = ArgAction::Set, num_args = 0..=1, require_equals = true, value_parser = boolean())]
    debug_keep_tmp_files: bool,
}

#[derive(Args)]
pub struct Queueing {
    /// The wait after a hook's first failure; further waits grow to 6.4 times this
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = duration)]
    hook_retry_delay: Duration,
    /// How often a hook is tried for an event or a scheduled time; onStartup, Synchronization and blocking bindings have no limit
    #[arg(long, value_name = "N", default_value = "100", value_parser = value_parser!(u32).range(1..))]
    hook_max_attempts: u32,
    /// The most tasks of one hook that wait in a queue, past which its oldest are dropped
    #[arg(long, value_name = "N", default_value = "10000", value_parser = value_parser!(u32).range(1..=1_000_000))]
    hook_queue_limit: u32,
    /// How long a daemon that is told to stop goes on serving, while it waits for the hooks that run
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration_or_zero)]
    hook_stop_timeout: Duration,
    /// The key that marks a log record as made from a hook's JSON
    #[arg(long, value_name = "KEY", default_value = "proxyJsonLog", value_parser = log_key)]
    log_proxy_hook_json_key: String,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Action {
    Run,
}

#[derive(Args)]
pub struct Hook {
    /// What to do
    pub action: Action,
    /// The hook's path below --hooks-dir
    pub name: String,
    /// Read binding contexts, or events as `nodeplug events -o json` prints them, from FILE or from - for standard input
    #[arg(long, value_name = "FILE")]
    pub context: Option<PathBuf>,
    #[command(flatten)]
    pub running: Running,
    #[command(flatten)]
    pub cluster: ApiServer,
    #[command(flatten)]
    pub daemon: RunDir,
}

impl Running {
    pub fn runner(&self, run_dir: &Path, cluster: &ApiServer) -> Runner {
        Runner {
            hooks_dir: self.hooks_dir.clone(),
            tmp_dir: run_dir.join("hook-runs"),
            keep_files: self.debug_keep_tmp_files,
            environment: self.environment(run_dir, cluster.kubeconfig_for_hooks(run_dir).as_deref()),
            secrets: self.secrets(),
            timeout: self.hook_timeout,
        }
    }

    /// A value in a flag is no secret, since every user can read the flags.
    fn secrets(&self) -> Vec<String> {
        let is_passed_on = |name: &OsString| {
            let matches = |it: &Variable| matches!(it, Variable::Inherited(names) if names.matches(&name.to_string_lossy()));
            self.hook_env.iter().any(matches)
        };
        let passed_on = std::env::vars_os().filter(|(name, _)| is_passed_on(name));
        passed_on.map(|(_, value)| value.to_string_lossy().into_owned()).collect()
    }

    fn environment(&self, run_dir: &Path, kubeconfig: Option<&Path>) -> Environment {
        let usual = INHERITED.iter().filter_map(|name| Pattern::new(name).ok()).map(Variable::Inherited);
        let mut environment = Environment::new();
        if let Some(kubeconfig) = kubeconfig {
            // A service has no HOME, so kubectl would keep its cache among the hooks.
            let variables =
                [("KUBECONFIG", kubeconfig.to_owned()), ("KUBECACHEDIR", run_dir.join("kubectl-cache"))];
            environment.extend(variables.map(|(name, path)| (name.into(), path.into())));
        }
        for variable in usual.chain(self.hook_env.clone()) {
            match variable {
                Variable::Inherited(names) => {
                    environment.extend(
                        std::env::vars_os().filter(|(name, _)| names.matches(&name.to_string_lossy())),
                    );
                }
                Variable::Set(name, value) => environment.extend([(name.into(), value.into())]),
            }
        }
        // So that `nodeplug` in a hook talks to the daemon that runs it.
        environment.insert(RUN_DIR_VARIABLE.into(), run_dir.into());
        environment.insert(crate::cli::flagfile::VARIABLE.into(), OsString::new());
        environment
    }
}

impl Queueing {
    pub fn config(
        &self,
        runner: Runner,
        cluster: &ApiServer,
        webhooks: Option<WebhookConfig>,
    ) -> hooks::Config {
        let (limit, retry_delay) = (self.hook_queue_limit as usize, self.hook_retry_delay);
        hooks::Config {
            runner,
            policy: Policy { limit, retry_delay, max_attempts: self.hook_max_attempts },
            means: Means {
                api: cluster.kubeconfig.is_some() || cluster.built_in_address().is_some(),
                cluster: cluster.kubeconfig.is_some(),
                webhooks: webhooks.is_some(),
            },
            webhooks,
            json_key: self.log_proxy_hook_json_key.clone(),
            stop_timeout: self.hook_stop_timeout,
        }
    }
}
