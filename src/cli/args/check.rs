//! The flags of `check`. The comments on them are the help text.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::install::ManifestFlags;
use super::node::NodeFlags;
use super::values::{absolute_path, duration, duration_or_zero, expectation, resource_name};
use super::{DIR, Tracing, VendorCdiDirs};
use crate::check;
use crate::kube::valid_node_name;

#[derive(Clone, Copy, ValueEnum)]
pub enum ReportFormat {
    Text,
    Json,
    Junit,
}

#[derive(Args)]
pub struct Check {
    /// Check the plugin of these manifests in Podman's containers, in place of a command; this needs root. Give a
    /// YAML or JSON file, a directory of them, or - for standard input, and repeat it for more
    #[arg(long, short, value_name = "FILE", conflicts_with = "command")]
    pub filename: Vec<PathBuf>,
    #[command(flatten)]
    pub manifests: ManifestFlags,
    /// The host's root directory; the default is a scratch directory
    #[arg(long, value_name = DIR, value_parser = absolute_path())]
    root_dir: Option<PathBuf>,
    /// Wait until this resource has exactly N healthy devices, and fail otherwise; repeat it for more
    #[arg(long, value_name = "RESOURCE=N", value_parser = expectation)]
    expect: Vec<(String, usize)>,
    /// Say that several IDs of this resource are meant to lead to one device; repeat it for more
    #[arg(long, value_name = "RESOURCE", value_parser = resource_name)]
    replicas: Vec<String>,
    #[command(flatten)]
    vendors: VendorCdiDirs,
    #[command(flatten)]
    pub node: NodeFlags,
    /// Count a rule that could not be checked as failed
    #[arg(long)]
    strict: bool,
    /// How long the plugin may take to register, to answer a call, to register again and to stop
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    timeout: Duration,
    /// How long to wait for a further plugin after each one that comes forward
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = duration_or_zero)]
    settle: Duration,
    /// The format of the report
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    pub output: ReportFormat,
    #[command(flatten)]
    pub tracing: Tracing,
    /// The plugin's command, in which {root} stands for the root directory. Without {root}, the command finds
    /// that directory at /var/lib/kubelet. {kubeconfig} and {node} stand for what it gets in KUBECONFIG and NODE_NAME
    #[arg(last = true, required_unless_present = "filename")]
    command: Vec<OsString>,
}

impl Check {
    pub fn config(&self) -> check::Config {
        check::Config {
            root_dir: self.root_dir.clone(),
            command: self.command.clone(),
            expected: self.expect.iter().cloned().collect(),
            replicated: self.replicas.clone(),
            vendor_cdi_dirs: self.vendors.vendor_cdi_dir.clone(),
            node_name: valid_node_name(&self.node.published().name),
            strict: self.strict,
            timeout: self.timeout,
            settle: self.settle,
        }
    }
}
