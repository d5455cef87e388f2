//! Daemons in a real cluster.

mod claims;
mod plane;
mod publishing;
mod slices;
mod volumes;
