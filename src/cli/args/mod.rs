//! Subcommands and flags. The comments on them are the help text.

mod grants;
mod serve;
mod values;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use glob::Pattern;

use crate::layout::Layout;
use crate::share;
use values::{device_glob, directory, duration, log_level, resource_name};

pub use grants::{Acquire, OciHook, Release, Request, Run, Wait};
pub use serve::Serve;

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
    /// List plugins, devices or grants
    Get {
        kind: Kind,
        /// Show only this plugin (by name or socket), resource or grant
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
    /// Reserve devices under a name, and print the name for a container runtime's --device
    Acquire(Acquire),
    /// End a grant
    Release(Release),
    /// Wait until grants are ready for containers
    Wait(Wait),
    /// Hold devices while a command runs
    Run(Run),
    /// Run a device plugin that offers this machine's device files
    Share(Share),
    /// Tell the daemon that a container starts; container runtimes run this
    #[command(hide = true)]
    OciHook(OciHook),
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Kind {
    #[value(alias = "plugin")]
    Plugins,
    #[value(alias = "device")]
    Devices,
    #[value(alias = "grant")]
    Grants,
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

impl Share {
    pub fn config(self) -> share::Config {
        let device_plugins_dir = Layout::new(&self.root.root_dir).device_plugins;
        let Self { resource, globs, count, rescan_period: period, .. } = self;
        share::Config { resource, globs, count, device_plugins_dir, period }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::registration::Options;

    #[test]
    fn the_daemon_and_the_library_have_the_same_defaults() {
        let Command::Serve(serve) = Cli::parse_from(["nodeplug", "serve"]).command else {
            panic!("not serve")
        };
        assert_eq!(format!("{:?}", serve.config().manager), format!("{:?}", Options::default()));
    }

    #[test]
    fn the_manual_lists_every_flag_with_its_default() {
        let manual = include_str!("../../../docs/configuration.md");
        for flag in Cli::command().get_subcommands().flat_map(clap::Command::get_arguments) {
            if let (Some(name), [default]) = (flag.get_long(), flag.get_default_values()) {
                let row = format!("| `--{name}` | `{}` |", default.display());
                assert!(manual.contains(&row), "docs/configuration.md lacks {row}");
            }
        }
    }
}
