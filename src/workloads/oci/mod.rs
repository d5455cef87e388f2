//! How a container that asks for a grant gets it: through its OCI configuration, with no help from its engine.

mod config;
mod podman_image;
mod shared;

pub use config::Config;
pub use podman_image::check_not_from_image;
pub use shared::{REQUEST, find_program, report_refusal};
