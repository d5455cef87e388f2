//! The flags of the subcommands that install plugins. The comments on them are the help text.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::cluster::ApiServer;
use super::node::NodeFlags;
use super::values::{duration, grant_name};
use super::{Query, RootDir, RunDir, StateDir, VendorCdiDirs};
use crate::base::error::Invalid;
use crate::install::pod::Step;
use crate::install::{Choices, check_install_name};
use crate::kube::{DEFAULT_NAMESPACE, check_namespace};

#[derive(Args)]
pub struct Install {
    /// A name for the install; installing under the same name again upgrades it
    #[arg(value_parser = check_install_name)]
    pub name: String,
    /// A YAML or JSON file, a directory of them, or - for standard input; repeat it for more
    #[arg(long, short, value_name = "FILE", required = true)]
    pub filename: Vec<PathBuf>,
    /// Show what would run, and with which privileges; this needs neither root, nor Podman, nor the daemon
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub manifests: ManifestFlags,
    /// How long the plugin may take to register, once its images are here
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = duration)]
    pub timeout: Duration,
    #[command(flatten)]
    pub node: NodeFlags,
    #[command(flatten)]
    pub query: Query,
    #[command(flatten)]
    pub root: RootDir,
    #[command(flatten)]
    pub vendors: VendorCdiDirs,
    #[command(flatten)]
    pub server: ApiServer,
}

#[derive(Args)]
pub struct ManifestFlags {
    /// The namespace of the manifests' objects that name none
    #[arg(long, short, value_name = "NAMESPACE", default_value = DEFAULT_NAMESPACE, value_parser = namespace)]
    pub namespace: String,
    /// Leave out the manifests' containers and objects of this name; repeat it for more
    #[arg(long, value_name = "NAME")]
    without: Vec<String>,
}

impl ManifestFlags {
    pub fn choices(&self) -> Choices {
        Choices { without: self.without.clone() }
    }
}

fn namespace(text: &str) -> Result<String, Invalid> {
    check_namespace(text).map(|()| text.to_owned())
}

#[derive(Args)]
pub struct Uninstall {
    /// The install's name
    #[arg(value_parser = check_install_name)]
    pub name: String,
    #[command(flatten)]
    pub daemon: RunDir,
}

#[derive(Args)]
pub struct Logs {
    /// The name of the job or the install
    #[arg(value_parser = grant_name)]
    pub name: String,
    /// Keep printing lines as they come; for a job, until it has ended
    #[arg(long, short)]
    pub follow: bool,
    /// Print only the last N lines
    #[arg(long, value_name = "N")]
    pub tail: Option<u32>,
}

#[derive(Args)]
pub struct Pod {
    pub step: Step,
    #[arg(value_parser = check_install_name)]
    pub install: String,
    pub pod: Option<String>,
    pub container: Option<String>,
    #[command(flatten)]
    pub daemon: RunDir,
    #[command(flatten)]
    pub store: StateDir,
}
