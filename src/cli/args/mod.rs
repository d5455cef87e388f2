//! Subcommands and flags. The comments on them are the help text.

mod check;
mod cluster;
mod devices;
mod grants;
mod groups;
mod hooks;
mod install;
mod listing;
mod node;
mod serve;
mod share;
mod sharing;
mod storage;
mod values;
mod webhooks;

use std::path::PathBuf;

use clap::{ArgAction, Args, Parser, Subcommand, ValueEnum};

use crate::base::layout::{KUBELET_ROOT, USUAL_RUN_DIR};
use crate::telemetry::logging;
use values::{absolute_path, boolean, log_level};

pub use check::{Check, ReportFormat};
pub use grants::{Acquire, OciHook, Release, Request, Run, TimeNotices, Wait};
pub use hooks::Hook;
pub use install::{Install, Logs, ManifestFlags, Pod, Uninstall};
pub use listing::{Choice, Describe, Get, ListFormat, Listing, Scope};
pub use serve::Serve;
pub use share::Share;
pub use sharing::{Cancel, Cordon, Device, History, Move, Period, Place, ReportOutput, Usage};
pub use storage::{Apply, Delete, DryRun, Kept, ObjectKind, Snapshot};

/// The value name that marks a flag as a directory.
pub const DIR: &str = "DIR";
const RUN_DIR_VARIABLE: &str = "NODEPLUG_RUN_DIR";

/// Runs Kubernetes device plugins, CSI drivers and DRA drivers without kubelet.
#[derive(Parser)]
#[command(name = "nodeplug", version, args_override_self = true)]
pub struct Cli {
    /// Read flags from FILE, one --name=value a line; a flag given later wins. The default is
    /// $NODEPLUG_FLAGFILE or /etc/nodeplug/nodeplug.flags, except for check and for serve with a --state-dir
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
    /// Check a flag file and the hooks, starting no daemon
    Validate(Serve),
    /// Make the daemon read its flag file and its hooks again
    Reload(RunDir),
    /// Copy the store to a private file, whether or not the daemon runs
    Backup(Backup),
    /// Replace the store with a backup, keeping the grants that are in use
    Restore(Backup),
    /// Show the daemon's health and whatever needs attention
    Status {
        /// Exit with 1 if anything needs attention
        #[arg(long)]
        check: bool,
        #[command(flatten)]
        query: Query,
    },
    /// Show the devices, their holders, the queue and the last day on a live screen
    Top(RunDir),
    /// Run a plugin from its vendor's Kubernetes manifests, with Podman and systemd, or upgrade it
    Install(Install),
    /// Stop an installed plugin, and remove its units and classes
    Uninstall(Uninstall),
    /// Show the output of a detached job, or the log of an installed plugin
    Logs(Logs),
    /// List installs, plugins, devices, grants, the queue, hooks, events, or storage and DRA objects
    Get(Get),
    /// Show all that is known of such things, with their events
    Describe(Describe),
    /// Show recent events
    Events {
        /// Keep printing events as they happen
        #[arg(long, short, alias = "watch", short_alias = 'w')]
        follow: bool,
        #[command(flatten)]
        query: Query,
    },
    /// Create or update storage and DRA objects, such as classes, claims and secrets, from Kubernetes manifests
    Apply(Apply),
    /// Delete storage and DRA objects, or release grants
    Delete(Delete),
    /// Take a snapshot of a volume claim, and wait until it is ready
    Snapshot(Snapshot),
    /// Reserve devices and volumes under a name, and print the name for a container runtime's --device
    Acquire(Acquire),
    /// End a grant, or withdraw a request that waits
    Release(Release),
    /// Withdraw requests that wait
    Cancel(Cancel),
    /// Wait until grants are ready for containers
    Wait(Wait),
    /// Run a command as a job, which holds devices and volumes until its last process is gone
    Run(Run),
    /// Move a request to the front or the back of the queue
    Move(Move),
    /// Show who has held what, from when to when, and how it ended
    History(History),
    /// Sum the device-hours of each user
    Usage(Usage),
    /// Take a device out of service; a grant that has it keeps it
    Cordon(Cordon),
    /// Put a device back in service
    Uncordon(Device),
    /// Try a hook in the foreground, with no daemon
    #[command(override_usage = "nodeplug hook run [OPTIONS] <NAME>")]
    Hook(Hook),
    /// Run a device plugin that offers this machine's device files
    #[command(override_usage = "nodeplug share [OPTIONS] <RESOURCE> <GLOB>...")]
    Share(Share),
    /// Test a plugin against kubelet's rules, under a throwaway host
    Check(Check),
    /// Tell the daemon that a container starts; container runtimes run this
    #[command(hide = true)]
    OciHook(OciHook),
    /// Print the daemon's --run-dir; nodeplug-runtime runs this
    #[command(hide = true)]
    RunDir(RunDir),
    /// Run a pod or a container of an install; its units run this
    #[command(hide = true)]
    Pod(Pod),
    /// Run a detached job, and keep its log; its unit runs this
    #[command(hide = true)]
    Supervise,
    /// Tell a job when its time is nearly up; `run` starts this
    #[command(hide = true)]
    TimeNotices(TimeNotices),
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Output {
    Text,
    Json,
    Yaml,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Args)]
pub struct RootDir {
    /// The directory that plugins know as kubelet's
    #[arg(long, value_name = DIR, default_value = KUBELET_ROOT, value_parser = absolute_path())]
    pub root_dir: PathBuf,
}

#[derive(Args)]
pub struct RunDir {
    /// The directory of the daemon's control socket
    #[arg(long, value_name = DIR, default_value = USUAL_RUN_DIR, value_parser = absolute_path())]
    #[arg(env = RUN_DIR_VARIABLE, hide_env_values = true)]
    pub run_dir: PathBuf,
}

#[derive(Args)]
pub struct StateDir {
    /// The directory of the store, which holds the grants and the objects, and of the installs
    #[arg(long, value_name = DIR, default_value = "/var/lib/nodeplug", value_parser = absolute_path())]
    pub state_dir: PathBuf,
}

#[derive(Args)]
pub struct Backup {
    /// The backup's file
    pub file: PathBuf,
    #[command(flatten)]
    pub daemon: RunDir,
    #[command(flatten)]
    pub store: StateDir,
}

#[derive(Args)]
pub struct VendorCdiDirs {
    /// A directory of the CDI specs whose devices plugins name; repeat it, with the least important first
    #[arg(long, value_name = DIR, default_values = ["/etc/cdi", "/var/run/cdi"], value_parser = absolute_path())]
    pub vendor_cdi_dir: Vec<PathBuf>,
}

#[derive(Args)]
pub struct Logging {
    /// The least important messages to log
    #[arg(long, value_name = "LEVEL", default_value = "info", value_parser = log_level(), ignore_case = true)]
    log_level: log::LevelFilter,
    /// The format of the log
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

impl Logging {
    pub fn settings(&self) -> logging::Settings {
        logging::Settings { level: self.log_level, as_json: self.log_format == LogFormat::Json }
    }
}

#[derive(Args)]
pub struct Tracing {
    /// Log every gRPC call with its timing and its messages, with secrets hidden
    #[arg(long, value_name = "BOOL", default_value = "false", default_missing_value = "true")]
    #[arg(action = ArgAction::Set, num_args = 0..=1, require_equals = true, value_parser = boolean())]
    pub trace: bool,
}

#[derive(Args)]
pub struct Query {
    #[command(flatten)]
    pub daemon: RunDir,
    /// The format to print
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    pub output: Output,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plugins::registration::Options;

    #[test]
    fn the_daemon_and_the_library_have_the_same_defaults() {
        let Command::Serve(serve) = Cli::parse_from(["nodeplug", "serve"]).command else {
            panic!("not serve")
        };
        assert_eq!(
            format!("{:?}", serve.config(Default::default()).manager),
            format!("{:?}", Options::default())
        );
    }
}
