//! How a container that asks for a grant gets it: through its OCI configuration, with no help from its engine.

mod config;
pub mod protocol;

pub use config::Config;
