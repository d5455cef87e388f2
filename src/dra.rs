//! The handler for DRA drivers.

use std::time::Duration;

use crate::instances::{DialError, Protocol};
use crate::rpc::Connection;
use crate::text::check_driver_name;
use crate::threads::Cancel;

/// Best first. Our order decides, not the plugin's.
const SERVICES: [&str; 2] = ["v1.DRAPlugin", "v1beta1.DRAPlugin"];

pub struct Dra;

impl Protocol for Dra {
    const TYPE: &'static str = "DRAPlugin";
    /// kubelet registers a DRA plugin whose endpoint is not up yet.
    const NEEDS_ENDPOINT: bool = false;

    type Details = ();

    fn negotiate(name: &str, versions: &[String]) -> Result<String, String> {
        check_driver_name(name)?;
        let best = SERVICES.into_iter().find(|service| versions.iter().any(|offered| offered == service));
        best.map(str::to_owned).ok_or_else(|| {
            format!(
                "none of the services {versions:?} is supported; use a driver that offers one of {SERVICES:?}"
            )
        })
    }

    fn greet(connection: &Connection, timeout: Duration, cancel: &Cancel) -> Result<(), DialError> {
        connection.ping(timeout, cancel).map_err(DialError::unanswered)
    }
}
