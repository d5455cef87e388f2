//! The daemon's flags for clusters and DRA. The comments on them are the help text.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;

use super::values::{absolute_path, duration, loopback_address, namespaces};
use crate::base::threads::Backoff;
use crate::dra;
use crate::kube;

/// A Node is taken for dead after 50 s without a heartbeat.
const LONGEST_RETRY: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct ApiServer {
    /// The file whose current context names the Kubernetes cluster that the daemon joins; hooks get it as KUBECONFIG
    #[arg(long, value_name = "FILE", value_parser = absolute_path())]
    pub kubeconfig: Option<PathBuf>,
    /// Where the built-in Kubernetes API listens if there is no --kubeconfig: a loopback address, or off; port 0 takes a free one, and keeps it
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:0", value_parser = loopback_address)]
    api_address: AddressOrOff,
}

/// An alias, because clap takes an `Option` for a flag that may be left out.
type AddressOrOff = Option<SocketAddr>;

impl ApiServer {
    /// Returns `None` unless the daemon is to serve the API itself.
    pub fn built_in_address(&self) -> Option<SocketAddr> {
        self.api_address.filter(|_| self.kubeconfig.is_none())
    }

    /// The kubeconfig of whichever server the daemon uses.
    pub fn kubeconfig_for_hooks(&self, run_dir: &Path) -> Option<PathBuf> {
        self.kubeconfig.clone().or_else(|| self.api_address.map(|_| kube::server::kubeconfig_path(run_dir)))
    }
}

#[derive(Args)]
pub struct Cluster {
    #[command(flatten)]
    pub server: ApiServer,
    /// The namespaces whose resource claims and templates, and in a cluster whose volume claims, the members of --control-group may use, as in team-a,team-b; repeat it for more
    #[arg(long, value_name = "NAMESPACE,...", value_parser = namespaces)]
    group_namespaces: Vec<Namespaces>,
    /// The deadline for requests to the API server
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = duration)]
    api_timeout: Duration,
    /// The time between renewals of the Node's Lease, which lasts four times as long
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    heartbeat_period: Duration,
    /// How long one attempt to acquire waits for the cluster to provision and bind its volumes
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = duration)]
    bind_timeout: Duration,
    /// The deadline for NodePrepareResources and NodeUnprepareResources
    #[arg(long, value_name = "TIME", default_value = "45s", value_parser = duration)]
    dra_timeout: Duration,
    /// How long a DRA driver may have no connected plugin before its ResourceSlices on this node are deleted
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    dra_grace_period: Duration,
}

/// An alias, because clap takes a `Vec` in a `Vec` for a flag with several values.
type Namespaces = Vec<String>;

impl Cluster {
    pub fn config(&self, Backoff { first, longest }: Backoff) -> kube::Config {
        kube::Config {
            timeout: self.api_timeout,
            heartbeat_period: self.heartbeat_period,
            bind_timeout: self.bind_timeout,
            group_namespaces: self.group_namespaces.concat(),
            retries: Backoff { first, longest: longest.min(LONGEST_RETRY) },
        }
    }

    pub fn dra(&self) -> dra::Config {
        dra::Config { timeout: self.dra_timeout, grace_period: self.dra_grace_period }
    }
}
