//! Volumes, from a manifest to a mount.
//!
//! `objects` reads and checks Kubernetes' storage objects. `binder` gives each volume claim a volume. `volumes`
//! makes the calls to CSI drivers, and knows how far each volume is mounted.

pub mod binder;
pub mod objects;
pub mod volumes;
