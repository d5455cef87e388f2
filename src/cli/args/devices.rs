//! The flags that ask for devices. Their order matters, since each `--where` belongs to the `--device` before it.

use std::collections::BTreeMap;

use clap::error::ErrorKind;
use clap::{ArgMatches, Args, Command, Error, FromArgMatches};

use crate::grants::{narrow, parse_count, parse_id};
use crate::rpc::protos::control::DeviceRequest;

#[derive(Args)]
struct Flags {
    /// Take N free devices of a resource or a DeviceClass, as in example.com/gpu=2; repeat it for more
    #[arg(long, value_name = "RESOURCE=N", value_parser = parse_count)]
    device: Vec<DeviceRequest>,
    /// Narrow the --device before it, which names a DeviceClass, to the devices that satisfy this CEL expression; repeat it for more
    #[arg(long = "where", value_name = "EXPRESSION")]
    selector: Vec<String>,
    /// Take this very device; repeat it for more
    #[arg(long, value_name = "RESOURCE=ID", value_parser = parse_id)]
    device_id: Vec<DeviceRequest>,
}

pub struct Devices(pub Vec<DeviceRequest>);

impl FromArgMatches for Devices {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let Flags { device, selector, device_id } = Flags::from_arg_matches(matches)?;
        let positions = |flag| matches.indices_of(flag).into_iter().flatten();
        let mut requests = BTreeMap::new();
        requests.extend(positions("device").zip(device));
        requests.extend(positions("device_id").zip(device_id));
        for (position, expression) in positions("selector").zip(selector) {
            let latest = requests.range_mut(..position).next_back().map(|(_, request)| request);
            narrow(latest, &expression)
                .map_err(|cause| Error::raw(ErrorKind::ArgumentConflict, format!("{cause}\n")))?;
        }
        Ok(Self(requests.into_values().collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl Args for Devices {
    fn augment_args(command: Command) -> Command {
        Flags::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Flags::augment_args_for_update(command)
    }
}
