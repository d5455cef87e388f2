//! The plugin manager, and a handler for each type of plugin.
//!
//! `registration` finds the plugins' sockets and does the handshake. `instances` keeps registered plugins
//! connected. `devices`, `csi` and `dra` each hold what is particular to one type.

pub mod csi;
pub mod devices;
pub mod dra;
pub mod instances;
pub mod registration;
