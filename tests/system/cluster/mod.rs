//! Daemons in a real cluster.

mod agreement;
mod claims;
mod classes;
mod daemon_sets;
mod dropped_watches;
mod kubectl;
mod patching;
pub mod plane;
mod publishing;
mod scheduler;
mod slices;
mod volumes;
mod watching;
mod webhooks;
