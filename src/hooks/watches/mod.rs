//! What `kubernetes` bindings see of the cluster.
//!
//! The hub shares one stream among equal watches, and keeps no objects. Each binding has a follower thread, which
//! lists for itself and runs the filter, and a mirror, in which the hooks' owner keeps the results.

mod follower;
mod hub;
mod item;
mod mirror;
mod objects;

pub use follower::Report;
pub use hub::{Hub, Listener, News, Subscription};
pub use item::Item;
pub use mirror::{Mirror, Stage};
pub use objects::{Difference, Snapshot};
