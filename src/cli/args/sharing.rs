//! The flags of the subcommands for a machine that a team shares. The comments on them are the help text.

use clap::{Args, ValueEnum, value_parser};

use super::RunDir;
use super::values::{grant_name, past_time};
use crate::base::timestamp::Timestamp;

#[derive(Args)]
pub struct Cancel {
    /// The names of the requests
    #[arg(value_name = "NAME", required = true, value_parser = grant_name)]
    pub names: Vec<String>,
    /// Also end those that have been met, and kill their jobs
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub daemon: RunDir,
}

#[derive(Args)]
pub struct Move {
    /// The name of the request
    #[arg(value_parser = grant_name)]
    pub name: String,
    /// Where it goes
    pub place: Place,
    #[command(flatten)]
    pub daemon: RunDir,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Place {
    #[value(alias = "front")]
    First,
    #[value(alias = "back")]
    Last,
}

#[derive(Args)]
pub struct Device {
    /// The resource, DRA driver or DeviceClass
    pub resource: String,
    /// The device, as `nodeplug get devices RESOURCE` shows it
    pub id: String,
    #[command(flatten)]
    pub daemon: RunDir,
}

#[derive(Args)]
pub struct Cordon {
    #[command(flatten)]
    pub device: Device,
    /// Why, for the users who miss it
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
}

#[derive(Args)]
pub struct History {
    /// Only the grants of this name
    #[arg(value_parser = grant_name)]
    pub name: Option<String>,
    #[command(flatten)]
    pub period: Period,
    /// Only the grants that had the device with this ID
    #[arg(long, value_name = "ID")]
    pub id: Option<String>,
    /// How many grants that have ended to show, beside those that are held
    #[arg(long, value_name = "N", default_value = "100", value_parser = value_parser!(u32).range(1..=100_000))]
    pub last: u32,
    /// Show the next page: the grants that ended before the one with this number
    #[arg(long, value_name = "NUMBER")]
    pub before: Option<i64>,
}

#[derive(Args)]
#[command(mut_arg("since", |since| since.help("From this time on, by default 30 days before --until: so long ago, as in 7d, or a local time, as in 2026-03-01")))]
pub struct Usage {
    #[command(flatten)]
    pub period: Period,
}

#[derive(Args)]
pub struct Period {
    /// Only this user's, by name or number
    #[arg(long, short, value_name = "USER")]
    pub user: Option<String>,
    /// Only those of this resource or DRA driver
    #[arg(long, value_name = "NAME")]
    pub resource: Option<String>,
    /// From this time on: so long ago, as in 24h or 7d, or a local time, as in today, 2026-03-01 or "2026-03-01 08:00"
    #[arg(long, value_name = "WHEN", value_parser = past_time)]
    pub since: Option<Timestamp>,
    /// Up to this time
    #[arg(long, value_name = "WHEN", value_parser = past_time)]
    pub until: Option<Timestamp>,
    /// The format to print
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    pub output: ReportOutput,
    #[command(flatten)]
    pub daemon: RunDir,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ReportOutput {
    Text,
    Json,
    Yaml,
    Csv,
}
