//! What `kubernetes` bindings see of the cluster.
//!
//! The hub shares one stream among equal watches, and keeps no objects. Each binding has a follower thread, which
//! lists for itself and runs the filter. The hooks' core keeps the results in the binding's mirror.

mod follower;
mod hub;
mod item;
mod objects;

pub use follower::{Report, WatchState, start as follow};
pub use hub::{Hub, Listener, News, Subscription};
pub use item::Item;
pub use objects::{Difference, Objects, Snapshot};
