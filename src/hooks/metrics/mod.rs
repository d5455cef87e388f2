//! The metrics that hooks write, and those about hooks.

mod builtin;
mod operations;
mod series;

pub use builtin::{Builtin, RunLabels};
pub use operations::{Operations, parse_operations};
pub use series::Series;
