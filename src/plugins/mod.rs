//! The plugin manager, and a handler for each type of plugin.
//!
//! `registration` finds the plugins' sockets and does the handshake. `instances` keeps registered plugins
//! connected. `devices`, `csi` and `dra` each hold what is particular to one type.

pub mod csi;
pub mod devices;
pub mod dra;
pub mod instances;
pub mod registration;

/// Every error about a CSI or DRA driver that is away has these words.
pub const NOT_RUNNING: &str = "is not running; start it";

pub fn names_absent_driver(error: &str) -> bool {
    error.contains(NOT_RUNNING)
}
