//! What the daemon says about itself: events, metrics and the log.

pub mod events;
pub mod logging;
pub mod metrics;
