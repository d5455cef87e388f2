//! The flags of `share`. The comments on them are the help text.

use std::time::Duration;

use clap::{ArgGroup, Args, value_parser};
use glob::Pattern;

use super::values::{device_glob, duration, resource_name};
use super::{Logging, RootDir};
use crate::base::layout::Layout;
use crate::share;

#[derive(Args)]
#[command(group = ArgGroup::new("name").args(["resource", "resource_flag"]).required(true))]
#[command(group = ArgGroup::new("files").args(["globs", "path"]).required(true).multiple(true))]
pub struct Share {
    /// The name to offer the devices under, such as example.com/serial
    #[arg(value_parser = resource_name)]
    resource: Option<String>,
    /// The device files, such as /dev/fuse or '/dev/ttyUSB*'; quote a glob so that it follows hot-plug
    #[arg(value_name = "GLOB", value_parser = device_glob)]
    globs: Vec<Pattern>,
    /// RESOURCE, for a flag file
    #[arg(long = "resource", value_name = "RESOURCE", value_parser = resource_name)]
    resource_flag: Option<String>,
    /// GLOB, for a flag file; repeat it for more
    #[arg(long, value_name = "GLOB", value_parser = device_glob)]
    path: Vec<Pattern>,
    /// How many holders each device file may have at once
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u32).range(1..=10_000))]
    count: u32,
    /// The time between looks at the device files and at the host's socket
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = duration)]
    rescan_period: Duration,
    /// Check the flags and say which device files match, offering nothing
    #[arg(long)]
    pub check: bool,
    #[command(flatten)]
    root: RootDir,
    #[command(flatten)]
    pub logging: Logging,
}

impl Share {
    pub fn config(self) -> share::Config {
        let layout = Layout::new(&self.root.root_dir);
        share::Config {
            // The parser demands one of the two.
            resource: self.resource.or(self.resource_flag).unwrap_or_default(),
            globs: [self.globs, self.path].concat(),
            count: self.count,
            host_socket: layout.register_socket(),
            device_plugins_dir: layout.device_plugins,
            period: self.rescan_period,
        }
    }
}
