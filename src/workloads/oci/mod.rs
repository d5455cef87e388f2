//! How a container that asks for a grant gets it: through its OCI configuration, with no help from its engine.

mod config;
pub mod protocol;
mod unstarted;

pub use config::Config;
pub use unstarted::kill_if_unstarted;
