//! Subcommands and flags. The comments on them are the help text.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{ArgAction, Args, Parser, Subcommand, ValueEnum, value_parser};
use glob::Pattern;

use crate::devices::check_resource_name;
use crate::instances::Settings;
use crate::layout::Layout;
use crate::registration::Options;
use crate::{daemon, share};

/// The value name that marks a flag as a directory.
pub const DIR: &str = "DIR";

/// Runs Kubernetes device plugins, CSI drivers and DRA drivers without kubelet.
#[derive(Parser)]
#[command(name = "nodeplug", version, args_override_self = true)]
pub struct Cli {
    /// Read flags from FILE, one --name=value a line; a flag given later wins
    // Declared for the help text: flag files are expanded before parsing.
    #[arg(long, global = true, value_name = "FILE")]
    flagfile: Option<PathBuf>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the daemon
    Serve(Serve),
    /// Check a flag file, starting nothing
    Validate(Serve),
    /// Show the daemon's health and whatever needs attention
    Status(Query),
    /// List plugins or devices
    Get {
        kind: Kind,
        /// Show only this plugin (by name or socket) or resource
        name: Option<String>,
        #[command(flatten)]
        query: Query,
    },
    /// Show recent events
    Events {
        /// Keep printing events as they happen
        #[arg(long, short)]
        follow: bool,
        #[command(flatten)]
        query: Query,
    },
    /// Run a device plugin that offers this machine's device files
    Share(Share),
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Kind {
    #[value(alias = "plugin")]
    Plugins,
    #[value(alias = "device")]
    Devices,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Output {
    Text,
    Json,
}

#[derive(Args)]
struct RootDir {
    /// The directory that plugins know as kubelet's
    #[arg(long, value_name = DIR, default_value = "/var/lib/kubelet", value_parser = directory())]
    root_dir: PathBuf,
}

#[derive(Args)]
pub struct RunDir {
    /// The directory of the daemon's control socket
    #[arg(long, value_name = DIR, default_value = "/run/nodeplug", value_parser = directory())]
    pub run_dir: PathBuf,
}

#[derive(Args)]
pub struct Logging {
    /// The least important messages to log: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info", value_parser = log_level)]
    pub log_level: log::LevelFilter,
}

#[derive(Args)]
pub struct Query {
    #[command(flatten)]
    pub daemon: RunDir,
    /// The format to print
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    pub output: Output,
}

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    root: RootDir,
    #[command(flatten)]
    run: RunDir,
    /// The directory reserved for the daemon's stored state
    #[arg(long, value_name = DIR, default_value = "/var/lib/nodeplug", value_parser = directory())]
    state_dir: PathBuf,
    /// The directory reserved for CDI specs
    #[arg(long, value_name = DIR, default_value = "/var/run/cdi", value_parser = directory())]
    cdi_dir: PathBuf,
    /// The directory reserved for hooks
    #[arg(long, value_name = DIR, default_value = "/etc/nodeplug/hooks", value_parser = directory())]
    hooks_dir: PathBuf,
    #[command(flatten)]
    pub logging: Logging,
    /// The time between full passes, in which retries and repairs happen
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = duration)]
    reconcile_period: Duration,
    /// Deal with a new or removed socket at once, ahead of the next pass
    #[arg(long, value_name = "BOOL", default_value = "true", default_missing_value = "true")]
    #[arg(action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    reconcile_on_event: bool,
    /// How long one attempt waits for a plugin's socket to accept a connection
    #[arg(long, value_name = "TIME", default_value = "250ms", value_parser = duration)]
    connect_timeout: Duration,
    /// The deadline for GetInfo
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = duration)]
    get_info_timeout: Duration,
    /// The deadline for NotifyRegistrationStatus
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = duration)]
    notify_timeout: Duration,
    /// The deadline for GetDevicePluginOptions, a first device list and a liveness probe
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    call_timeout: Duration,
    /// The deadline for calls to CSI drivers
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = duration)]
    csi_timeout: Duration,
    /// How long a fault that may pass is retried before the plugin is refused
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration_or_zero)]
    refuse_after: Duration,
    /// The wait after a first failed handshake; it doubles with each further one
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = duration)]
    initial_backoff: Duration,
    /// The longest wait between handshakes
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = duration)]
    max_backoff: Duration,
    /// The time between checks that each plugin still answers
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    probe_period: Duration,
    /// How long a resource is kept, with its devices unhealthy, after its last plugin has gone
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = duration)]
    device_grace_period: Duration,
    /// The most threads in the handshake pool, and in each handler's pool
    #[arg(long, value_name = "N", default_value = "256", value_parser = value_parser!(u32).range(1..=4096))]
    max_pool_threads: u32,
}

#[derive(Args)]
pub struct Share {
    /// The name to offer the devices under, such as example.com/serial
    #[arg(value_parser = resource_name)]
    resource: String,
    /// The device files, such as /dev/fuse or '/dev/ttyUSB*'; quote a glob so that it follows hot-plug
    #[arg(value_name = "GLOB", required = true, value_parser = device_glob)]
    globs: Vec<Pattern>,
    /// How many holders each device file may have at once
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u32).range(1..=10_000))]
    count: u32,
    /// The time between looks at the device files and at the host's socket
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = duration)]
    rescan_period: Duration,
    #[command(flatten)]
    root: RootDir,
    #[command(flatten)]
    pub logging: Logging,
}

impl Serve {
    pub fn directories(&self) -> [(&'static str, &PathBuf); 5] {
        [
            ("--root-dir", &self.root.root_dir),
            ("--run-dir", &self.run.run_dir),
            ("--state-dir", &self.state_dir),
            ("--cdi-dir", &self.cdi_dir),
            ("--hooks-dir", &self.hooks_dir),
        ]
    }

    pub fn config(&self) -> daemon::Config {
        daemon::Config {
            root_dir: self.root.root_dir.clone(),
            run_dir: self.run.run_dir.clone(),
            manager: Options {
                reconcile_period: self.reconcile_period,
                reconcile_on_event: self.reconcile_on_event,
                connect_timeout: self.connect_timeout,
                get_info_timeout: self.get_info_timeout,
                notify_timeout: self.notify_timeout,
                refuse_after: self.refuse_after,
                initial_backoff: self.initial_backoff,
                max_backoff: self.max_backoff,
                max_pool_threads: self.max_pool_threads,
                ..Options::default()
            },
            handlers: Settings {
                connect_timeout: self.connect_timeout,
                greeting_timeout: self.call_timeout,
                probe_period: self.probe_period,
                probe_timeout: self.call_timeout,
                grace_period: self.device_grace_period,
            },
            csi_timeout: self.csi_timeout,
        }
    }
}

impl Share {
    pub fn config(self) -> share::Config {
        let device_plugins_dir = Layout::new(&self.root.root_dir).device_plugins;
        let Self { resource, globs, count, rescan_period: period, .. } = self;
        share::Config { resource, globs, count, device_plugins_dir, period }
    }
}

fn directory() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(std::path::absolute)
}

fn duration_or_zero(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text)
        .map_err(|cause| format!("{cause}; write it like 500ms, 10s or 2m"))?;
    if duration > Duration::from_secs(24 * 3600) {
        return Err("the longest allowed is 24h".to_owned());
    }
    Ok(duration)
}

fn duration(text: &str) -> Result<Duration, String> {
    let duration = duration_or_zero(text)?;
    if duration < Duration::from_millis(10) {
        return Err("the shortest allowed is 10ms".to_owned());
    }
    Ok(duration)
}

fn log_level(text: &str) -> Result<log::LevelFilter, &'static str> {
    text.parse().map_err(|_| "use error, warn, info or debug")
}

fn resource_name(text: &str) -> Result<String, String> {
    check_resource_name(text).map(|()| text.to_owned())
}

fn device_glob(text: &str) -> Result<Pattern, String> {
    if !text.starts_with('/') {
        return Err("use an absolute path, such as /dev/fuse".to_owned());
    }
    Pattern::new(text).map_err(|cause| cause.to_string())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_daemon_and_the_library_have_the_same_defaults() {
        let Command::Serve(serve) = Cli::parse_from(["nodeplug", "serve"]).command else {
            panic!("not serve")
        };
        assert_eq!(format!("{:?}", serve.config().manager), format!("{:?}", Options::default()));
    }

    #[test]
    fn the_manual_lists_every_flag_with_its_default() {
        let manual = include_str!("../../docs/configuration.md");
        for flag in Cli::command().get_subcommands().flat_map(clap::Command::get_arguments) {
            if let (Some(name), [default]) = (flag.get_long(), flag.get_default_values()) {
                let row = format!("| `--{name}` | `{}` |", default.display());
                assert!(manual.contains(&row), "docs/configuration.md lacks {row}");
            }
        }
    }
}
