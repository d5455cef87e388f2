//! The daemon's flags. The comments on them are the help text.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, value_parser};
use glob::Pattern;
use rustix::process::Gid;

use super::cluster::Cluster;
use super::node::NodeFlags;
use super::values::{
    absolute_path, boolean, controller_endpoint, default_fs_type, duration, duration_or_zero, group,
    listen_address, socket_or_off,
};
use super::webhooks::Webhooks;
use super::{DIR, Logging, RootDir, RunDir, StateDir, Tracing, VendorCdiDirs, groups, hooks};
use crate::base::installs::controllers_dir;
use crate::base::threads::Backoff;
use crate::daemon::{self, Written};
use crate::grants::{self, Limit, Limits, Wants, parse_limit, parse_standing};
use crate::plugins::csi::ControllerEndpoints;
use crate::plugins::instances::Settings;
use crate::plugins::registration::Options;

/// These are aliases, because clap takes a field of the type `Option` for a flag without a default.
pub type AddressOrOff = Option<SocketAddr>;
type SocketOrOff = Option<PathBuf>;

#[derive(Args)]
#[command(mut_args = groups::with_heading)]
pub struct Serve {
    #[command(flatten)]
    root: RootDir,
    #[command(flatten)]
    run: RunDir,
    #[command(flatten)]
    store: StateDir,
    /// The directory in which each grant has a CDI spec
    #[arg(long, value_name = DIR, default_value = "/var/run/cdi", value_parser = absolute_path())]
    cdi_dir: PathBuf,
    #[command(flatten)]
    vendors: VendorCdiDirs,
    /// Where crun keeps its containers, in which to find those that it has restored from a checkpoint
    #[arg(long, value_name = DIR, default_value = "/run/crun", value_parser = absolute_path())]
    crun_dir: PathBuf,
    /// The group, by name or number, whose members may use the control socket too
    #[arg(long, value_name = "GROUP", value_parser = group)]
    control_group: Option<Gid>,
    /// Keep a standing grant, as in web,device=example.com/gpu=2,volume=data:/var/lib/db; repeat it for more
    #[arg(long, value_name = "NAME,WANT...", value_parser = parse_standing)]
    grant: Vec<(String, Wants)>,
    /// Limit each user's devices, storage or time, as in group=students,device=example.com/gpu=2,storage=100Gi,time=8h; WHO is user=NAME, group=NAME or everyone; repeat it for more
    #[arg(long, value_name = "WHO,LIMIT...", value_parser = parse_limit)]
    limit: Vec<Limit>,
    /// The name of a process that may use devices without a grant, in which * stands for anything; repeat it for more
    #[arg(long, value_name = "NAME", value_parser = Pattern::new)]
    ignore_process: Vec<Pattern>,
    /// Where to serve the volume driver for Docker and Podman, such as /run/docker/plugins/nodeplug.sock
    #[arg(long, value_name = "SOCKET", default_value = "off", value_parser = socket_or_off)]
    volume_driver_socket: SocketOrOff,
    #[command(flatten)]
    node: NodeFlags,
    /// The socket of a CSI driver's controller, if that is another process than its node plugin; repeat it for more
    #[arg(long, value_name = "DRIVER=SOCKET", value_parser = controller_endpoint)]
    controller_endpoint: Vec<(String, PathBuf)>,
    /// The file system of a driver's new volumes if their class names none, as in ebs.csi.aws.com=ext4; repeat it for more
    #[arg(long, value_name = "DRIVER=TYPE", value_parser = default_fs_type)]
    default_fstype: Vec<(String, String)>,
    /// Where to serve /metrics, /healthz and /readyz over HTTP, such as 127.0.0.1:9748
    #[arg(long, value_name = "ADDRESS", default_value = "off", value_parser = listen_address)]
    metrics_address: AddressOrOff,
    #[command(flatten)]
    logging: Logging,
    #[command(flatten)]
    tracing: Tracing,
    #[command(flatten)]
    webhooks: Webhooks,
    /// The time between full passes, in which retries and repairs happen
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = duration)]
    reconcile_period: Duration,
    /// Deal with a new or removed socket at once, ahead of the next pass
    #[arg(long, value_name = "BOOL", default_value = "true", default_missing_value = "true")]
    #[arg(action = ArgAction::Set, num_args = 0..=1, require_equals = true, value_parser = boolean())]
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
    /// The deadline for GetPreferredAllocation, Allocate and PreStartContainer
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    allocate_timeout: Duration,
    /// The deadline for calls to CSI drivers
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = duration)]
    csi_timeout: Duration,
    /// How long a fault that may pass is retried before the plugin is refused
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration_or_zero)]
    refuse_after: Duration,
    /// The first wait before a retry of a handshake, a request to the API server, or a call to create, expand or delete a volume; it doubles with each failure
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = duration)]
    initial_backoff: Duration,
    /// The longest wait before such a retry; for the API server it is at most 10s
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = duration)]
    max_backoff: Duration,
    /// The time between checks that each plugin still answers
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    probe_period: Duration,
    /// How long a resource is kept, with its devices unhealthy, after its last plugin has gone
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = duration)]
    device_grace_period: Duration,
    /// How long to keep what Docker or Podman may have forgotten: a mount that no container has, or a container that is not started
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    engine_grace_period: Duration,
    /// How long after SIGTERM a job or container whose time is up gets SIGKILL
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    time_grace_period: Duration,
    /// How many grants that have ended the history keeps
    #[arg(long, value_name = "N", default_value = "1000000", value_parser = value_parser!(u32).range(1..=100_000_000))]
    history_limit: u32,
    /// The most threads in each pool that calls plugins or runs hooks
    #[arg(long, value_name = "N", default_value = "256", value_parser = value_parser!(u32).range(1..=4096))]
    max_pool_threads: u32,
    #[command(flatten)]
    cluster: Cluster,
    #[command(flatten)]
    hooks: hooks::Running,
    #[command(flatten)]
    hook_queues: hooks::Queueing,
}

impl Serve {
    pub fn directories(&self) -> [(&'static str, &PathBuf); 5] {
        [
            ("--root-dir", &self.root.root_dir),
            ("--run-dir", &self.run.run_dir),
            ("--state-dir", &self.store.state_dir),
            ("--cdi-dir", &self.cdi_dir),
            ("--hooks-dir", &self.hooks.hooks_dir),
        ]
    }

    pub fn config(&self, written: Written) -> daemon::Config {
        let node = self.node.with_platform();
        let webhooks = self.webhooks.config(&node.name);
        daemon::Config {
            root_dir: self.root.root_dir.clone(),
            run_dir: self.run.run_dir.clone(),
            state_dir: self.store.state_dir.clone(),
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
            controller_endpoints: ControllerEndpoints {
                given: self.controller_endpoint.iter().cloned().collect(),
                installed: controllers_dir(&self.store.state_dir),
            },
            default_fs_types: self.default_fstype.iter().cloned().collect(),
            node,
            published_node: self.node.published(),
            kubeconfig: self.cluster.server.kubeconfig.clone(),
            api_address: self.cluster.server.built_in_address(),
            kube: self.cluster.config(Backoff { first: self.initial_backoff, longest: self.max_backoff }),
            dra: self.cluster.dra(),
            grants: grants::Config {
                cdi_dir: self.cdi_dir.clone(),
                vendor_cdi_dirs: self.vendors.vendor_cdi_dir.clone(),
                crun_dir: self.crun_dir.clone(),
                standing: self.grant.clone(),
                control_group: self.control_group.map(|group| group.as_raw()),
                limits: Limits(self.limit.clone()),
                ignored_processes: self.ignore_process.clone(),
                allocate_timeout: self.allocate_timeout,
                time_grace: self.time_grace_period,
            },
            history_limit: self.history_limit,
            hooks: self.hook_queues.config(
                self.hooks.runner(&self.run.run_dir, &self.cluster.server),
                &self.cluster.server,
                webhooks,
            ),
            volume_driver_socket: self.volume_driver_socket.clone(),
            engine_grace_period: self.engine_grace_period,
            control_group: self.control_group,
            metrics_address: self.metrics_address,
            logging: self.logging.settings(),
            trace: self.tracing.trace,
            written,
        }
    }
}
