//! The flags of the subcommands that act on grants. The comments on them are the help text.

use std::ffi::OsString;
use std::time::Duration;

use clap::{ArgGroup, Args};

use super::devices::Devices;
use super::values::{duration_or_zero, grant_name, resource_claim, time_to_wait};
use super::{Query, RunDir};
use crate::grants::{parse_group, parse_time, parse_volume};
use crate::rpc::protos::control::VolumeRequest;

#[derive(Args)]
#[command(group = ArgGroup::new("wants").args(["device", "device_id", "claim", "claim_template", "volume"]).multiple(true).required(true))]
pub struct Request {
    #[command(flatten)]
    pub devices: Devices,
    /// Take the devices of a ResourceClaim, which is allocated if need be; repeat it for more
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = resource_claim)]
    pub claim: Vec<String>,
    /// Take the devices of a new ResourceClaim from this ResourceClaimTemplate, which lives as long as the grant; repeat it for more
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = resource_claim)]
    pub claim_template: Vec<String>,
    /// Mount the volume of a PersistentVolumeClaim at PATH in containers, as in data:/var/lib/db; repeat it for more
    #[arg(long, value_name = "PVC:PATH[:ro]", value_parser = parse_volume)]
    pub volume: Vec<VolumeRequest>,
    /// Give the files on the volumes to this group, by name or number, for containers that do not run as root
    #[arg(long, value_name = "GROUP", value_parser = parse_group)]
    pub fs_group: Option<u32>,
    /// How long to wait for devices, claims, their plugins or the daemon; up to a year if TIME is left out
    #[arg(long, value_name = "TIME", value_parser = time_to_wait, num_args = 0..=1, default_missing_value = "365d")]
    pub wait: Option<Duration>,
    /// End the grant, and what runs with it, after this time; a short request may then pass others in the queue
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub time: Option<Duration>,
}

#[derive(Args)]
pub struct Acquire {
    /// The grant's name
    #[arg(value_parser = grant_name)]
    pub name: String,
    #[command(flatten)]
    pub request: Request,
    #[command(flatten)]
    pub query: Query,
}

#[derive(Args)]
pub struct Release {
    /// The grant's name
    #[arg(value_parser = grant_name)]
    pub name: String,
    /// First kill its job and its containers, and wait until they are gone
    #[arg(long)]
    pub force: bool,
    /// Forget the volumes that a driver cannot unmount or detach, if nothing is mounted at their paths, the claims that one cannot unprepare, and with --force the processes that do not end
    #[arg(long)]
    pub abandon: bool,
    /// Free its devices though blocking hooks have not succeeded, and end those that run for it; only for root and the daemon's user
    #[arg(long)]
    pub skip_hooks: bool,
    #[command(flatten)]
    pub daemon: RunDir,
}

#[derive(Args)]
pub struct Wait {
    /// The grants to wait for; without any, all that are held or standing
    #[arg(value_name = "NAME", value_parser = grant_name)]
    pub names: Vec<String>,
    /// How long to wait for the grants and the daemon
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = duration_or_zero)]
    pub timeout: Duration,
    #[command(flatten)]
    pub daemon: RunDir,
}

#[derive(Args)]
pub struct Run {
    /// The grant's name; one is made up if it is left out
    #[arg(value_parser = grant_name)]
    pub name: Option<String>,
    #[command(flatten)]
    pub request: Request,
    /// Wait and run in the background, past the end of your login; `nodeplug logs NAME` shows the output
    #[arg(long, short)]
    pub detach: bool,
    #[command(flatten)]
    pub daemon: RunDir,
    /// The command and its arguments, in which {cdi} stands for the grant's CDI name
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct TimeNotices {
    pub name: String,
    /// The process of the job's command
    pub pid: i32,
    #[command(flatten)]
    pub daemon: RunDir,
}

/// Containers keep these arguments for life, so every later release must accept them.
#[derive(Args)]
pub struct OciHook {
    pub name: String,
    pub id: u64,
    #[command(flatten)]
    pub daemon: RunDir,
}
